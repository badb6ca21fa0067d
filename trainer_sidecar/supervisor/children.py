"""Starting child processes, and reaping them and every orphan."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence

from trainer_sidecar.supervisor.inheritance import Inheritance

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
        inheritance: Inheritance | None = None,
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
                preexec_fn=inheritance.apply if inheritance and inheritance != Inheritance() else None,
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
