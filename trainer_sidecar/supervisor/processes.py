"""The live processes below the supervisor.

Starting child processes, and reaping them and every orphan.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from trainer_sidecar.supervisor.messages import ProcessAttributes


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


def descendants(processes: Sequence[Process], root: int, skip: Collection[int] = ()) -> Iterator[Process]:
    """Yield the descendants of `root`, parents first, without the pids in `skip` and all below them."""
    for process in processes:
        if process.parent == root and process.pid not in skip:
            yield process
            yield from descendants(processes, process.pid, skip)


def main_processes(processes: Sequence[Process], root: int, known: Collection[int]) -> list[int]:
    """Return the processes that stand for the rank that was started as `root`, which may be a shell.

    They are the processes that are `known` to train, or else the topmost Python ones.
    """
    tree = [process for process in processes if process.pid == root] + list(descendants(processes, root))
    if training := [process.pid for process in tree if process.pid in known]:
        return training
    pythons = [process.pid for process in tree if is_python(process)]
    workers = {process.pid for pid in pythons for process in descendants(processes, pid)}
    return [pid for pid in pythons if pid not in workers] or [root]


def is_python(process: Process) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{process.pid}/exe")).startswith("python")
    except OSError:
        return process.name.startswith("python")


_PR_SET_CHILD_SUBREAPER = 36

OnExit = Callable[[int], None]


def shell_exit_code(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


class Children:
    def __init__(self) -> None:
        self._on_exit: dict[int, OnExit] = {}
        if os.getpid() != 1:  # as with shareProcessNamespace
            _adopt_orphans()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def spawn(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        on_exit: OnExit,
        *,
        stdout: int = 1,
        stderr: int = 2,
        pass_fds: Sequence[int] = (),
        inheritance: ProcessAttributes | None = None,
    ) -> int | None:
        """Return the pid. A program that can't be run fails as it would in a shell, and has none."""
        try:
            process = subprocess.Popen(
                argv,
                env=env,
                cwd=cwd,
                stdout=stdout,
                stderr=stderr,
                pass_fds=pass_fds,
                start_new_session=True,
                preexec_fn=inheritance.apply if inheritance and inheritance != ProcessAttributes() else None,
            )
        except OSError as error:
            os.write(stderr, f"rtj: can't run {argv[0]}: {error.strerror}\n".encode(errors="replace"))
            asyncio.get_running_loop().call_soon(on_exit, 127 if isinstance(error, FileNotFoundError) else 126)
            return None
        process.returncode = 0  # or Popen would do its own reaping
        self.watch(process.pid, on_exit)
        return process.pid

    def watch(self, pid: int, on_exit: OnExit) -> None:
        self._on_exit[pid] = on_exit

    def exited(self, pid: int, status: int) -> None:
        if on_exit := self._on_exit.pop(pid, None):
            on_exit(shell_exit_code(status))

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self.exited(*ended)


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _adopt_orphans() -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
