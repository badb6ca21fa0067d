"""The live processes below the supervisor."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    name: str
    started: int

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.started


def scan() -> list[Process]:
    found = []
    for entry in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{entry}/stat", errors="replace") as file:
                head, _, rest = file.read().rpartition(") ")
        except OSError:
            continue
        fields = rest.split()
        # A zombie holds its GPU memory until the last of its threads has gone.
        if fields and (fields[0] not in "ZX" or int(fields[17]) > 1):
            found.append(Process(int(entry), int(fields[1]), head.partition("(")[2], int(fields[19])))
    return found


def below(processes: Sequence[Process], root: int, skip: Collection[int] = ()) -> Iterator[Process]:
    """Yield the descendants of `root`, parents first, without the pids in `skip` and all below them."""
    for process in processes:
        if process.parent == root and process.pid not in skip:
            yield process
            yield from below(processes, process.pid, skip)


def main_processes(processes: Sequence[Process], root: int, known: Collection[int]) -> list[int]:
    """Return the processes that stand for the rank that was started as `root`, which may be a shell.

    They are the processes that are `known` to train, or else the topmost Python ones.
    """
    tree = [process for process in processes if process.pid == root] + list(below(processes, root))
    if training := [process.pid for process in tree if process.pid in known]:
        return training
    pythons = [process.pid for process in tree if is_python(process)]
    workers = {process.pid for pid in pythons for process in below(processes, pid)}
    return [pid for pid in pythons if pid not in workers] or [root]


def is_python(process: Process) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{process.pid}/exe")).startswith("python")
    except OSError:
        return process.name.startswith("python")
