"""The supervisor's descendants: listing them from /proc, starting and signalling them, and reaping them.

As PID 1, or else as a subreaper, the supervisor inherits every orphan in the container. So whatever a rank starts stays
among its descendants, and `Children` does all the reaping in place of `subprocess`.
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

from trainer_sidecar import procfs
from trainer_sidecar.supervisor.messages import ProcessAttributes
from trainer_sidecar.supervisor.output import log


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    name: str
    started: int  # in clock ticks since the node booted

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.started


def scan() -> list[Process]:
    """Return every live process. A zombie counts until its last thread has gone, as it holds GPU memory till then."""
    stats = filter(None, map(procfs.read_stat, filter(str.isdigit, os.listdir("/proc"))))
    live = (stat for stat in stats if not stat.is_zombie or stat.threads > 1)
    return [Process(stat.pid, stat.parent, stat.name, stat.start_ticks) for stat in live]


def own_descendants(skip: Collection[int] = ()) -> list[Process]:
    return list(descendants(scan(), os.getpid(), skip))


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


TEARDOWN_SECONDS = 3.0  # ten times what Python needs to unload torch and transformers

_PR_SET_CHILD_SUBREAPER = 36

OnExit = Callable[[int], None]


@dataclass(frozen=True)
class PodExit:
    code: int
    message: str = ""  # for the pod's termination log, if the pod is given up


def shell_exit_code(status: int) -> int:
    """Turn a status from `waitpid` into an exit code, which is 128 + N for signal N."""
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


class Children:
    """Starts processes, and calls back with the exit code of each."""

    def __init__(self) -> None:
        self._callbacks: dict[int, OnExit] = {}
        if os.getpid() != 1:  # as with shareProcessNamespace
            _become_subreaper()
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
        attributes: ProcessAttributes | None = None,
    ) -> int | None:
        """Start a process and return its pid. If it can't be run, return None, and fail it as a shell would."""
        try:
            process = subprocess.Popen(
                argv,
                env=env,
                cwd=cwd,
                stdout=stdout,
                stderr=stderr,
                pass_fds=pass_fds,
                start_new_session=True,
                preexec_fn=attributes.apply if attributes and attributes != ProcessAttributes() else None,
            )
        except OSError as error:
            os.write(stderr, f"rtj: can't run {argv[0]}: {error.strerror}\n".encode(errors="replace"))
            asyncio.get_running_loop().call_soon(on_exit, 127 if isinstance(error, FileNotFoundError) else 126)
            return None
        process.returncode = 0  # or Popen would reap the process itself
        self.watch(process.pid, on_exit)
        return process.pid

    def watch(self, pid: int, on_exit: OnExit) -> None:
        self._callbacks[pid] = on_exit

    def limit_teardown(self, pid: int, code: int) -> None:
        """Kill a process that is exiting with `code` if it is still there after `TEARDOWN_SECONDS`.

        A destructor may wait for a dead peer or a stuck GPU, as NCCL's can. The callback gets `code` even so.
        """
        if (callback := self._callbacks.get(pid)) is None:
            return

        def kill() -> None:
            if self._callbacks.get(pid) is callback:
                log(f"killing process {pid}, which is stuck in a destructor after its script has exited")
                self._callbacks[pid] = lambda _: callback(code)
                send_signal(pid, signal.SIGKILL)

        asyncio.get_running_loop().call_later(TEARDOWN_SECONDS, kill)

    def on_exit(self, pid: int, status: int) -> None:
        """Run the callback of a process that has exited. The fork server reports its own children's exits here."""
        if callback := self._callbacks.pop(pid, None):
            callback(shell_exit_code(status))

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self.on_exit(*ended)


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _become_subreaper() -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
