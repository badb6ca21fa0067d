"""Reads processes from /proc. This is the pod's one parser of `/proc/PID/stat`, whose fields proc(5) describes.

Any process may end at any moment, so a file that can't be read gives None or an empty string instead of an error.
"""

from __future__ import annotations

import os
from typing import NamedTuple

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


class Stat(NamedTuple):
    """The fields of a process's or a thread's `stat` that rtj uses. Times are in clock ticks."""

    pid: int
    name: str
    state: str  # R, S, D, T (stopped by a signal), t (stopped by a debugger), Z or X
    parent: int
    major_faults: int
    cpu_ticks: int
    children_cpu_ticks: int  # of the children that it has waited for
    threads: int
    start_ticks: int  # since the node booted
    caught_signals: int  # a mask, in which signal N is bit N - 1
    argv_addresses: tuple[int, int]  # where its command line starts and ends in its memory

    @property
    def identity(self) -> tuple[int, int]:
        """Unlike the pid alone, this is never reused for another process."""
        return self.pid, self.start_ticks

    @property
    def is_zombie(self) -> bool:
        """Whether its main thread has exited. Its other threads may still be running."""
        return self.state in ("Z", "X")

    def catches(self, signal_number: int) -> bool:
        return bool(self.caught_signals >> (signal_number - 1) & 1)


def read_stat(pid: int | str = "self", tid: int | None = None) -> Stat | None:
    """Return the `stat` of the process `pid`, or of its thread `tid`. Return None if it has gone."""
    return parse_stat(read_text(f"/proc/{pid}/stat" if tid is None else f"/proc/{pid}/task/{tid}/stat"))


def parse_stat(text: str) -> Stat | None:
    head, _, rest = text.rpartition(") ")  # the name may hold spaces and parentheses
    pid, _, name = head.partition(" (")
    fields = rest.split()  # `fields[0]` is the third field of proc(5)
    try:
        return Stat(
            pid=int(pid),
            name=name,
            state=fields[0],
            parent=int(fields[1]),
            major_faults=int(fields[9]),
            cpu_ticks=int(fields[11]) + int(fields[12]),
            children_cpu_ticks=int(fields[13]) + int(fields[14]),
            threads=int(fields[17]),
            start_ticks=int(fields[19]),
            caught_signals=int(fields[31]),
            argv_addresses=(int(fields[45]), int(fields[46])),
        )
    except (ValueError, IndexError):
        return None


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the content of a file in /proc or /sys, or an empty string if it can't be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""
