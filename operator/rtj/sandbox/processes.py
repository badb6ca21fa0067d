"""Runs and tracks processes: short commands, long-running daemons, and the sandbox's PID 1.

`up` records the identity of PID 1 in a file, so that any later command can tell whether the sandbox runs, and can kill
it without hitting a process that has reused the pid. When PID 1 ends, the kernel ends the whole sandbox.
"""

import contextlib
import os
import queue
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from rtj.sandbox.errors import SandboxError
from rtj.sandbox.layout import INNER_STATE

_START_TIMEOUT_SECONDS = 120

_EXIT_TIMEOUT_SECONDS = 60


def run(*command: str | Path, stdin: str = "", cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Run a command to its end and return its stdout. If it fails, raise with the last lines of its output."""
    name = Path(command[0]).name
    try:
        result = subprocess.run(command, input=stdin, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    except OSError as error:
        raise SandboxError(f"Could not run {name}: {error.strerror}.") from error
    if result.returncode:
        raise SandboxError(f"{name} failed: {last_lines(result.stderr or result.stdout, 3)}")
    return result.stdout


def last_lines(text: str, count: int = 1) -> str:
    return " ".join([line.strip() for line in text.splitlines() if line.strip()][-count:]) or "no output"


def wait_until(condition: Callable[[], object], timeout: float, what: str) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise SandboxError(f"Gave up after {timeout:g} s of waiting for {what}.")
        time.sleep(0.1)


class Daemons:
    """The long-running programs of the control plane or of one node. The exit of any of them is an error."""

    def __init__(self, log_prefix: str = "") -> None:
        self._log_prefix = log_prefix
        self._exits: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, *command: str | Path) -> None:
        program = str(command[0])
        log = INNER_STATE.log(f"{self._log_prefix}{program}")
        process = self._processes[program] = spawn(*command, log=log)

        def watch() -> None:
            code = process.wait()
            if self._processes.get(program) is process:
                self._exits.put(f"{program} exited with {code}: {last_log_line(log)}")

        threading.Thread(target=watch, daemon=True).start()

    def restart(self, command: Sequence[str], down_for: float) -> None:
        """Kill the program, and start it again in the background after `down_for` seconds. This exit is no error."""
        if (process := self._processes.pop(command[0], None)) is None:
            raise SandboxError(f"{command[0]} is down already: wait until it is back.")
        process.kill()
        process.wait()
        timer = threading.Timer(down_for, self.start, command)
        timer.daemon = True
        timer.start()

    def send_signal(self, program: str, number: signal.Signals) -> None:
        if process := self._processes.get(program):
            process.send_signal(number)

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        """Wait for `condition`, and raise if a daemon exits first."""
        wait_until(lambda: not self._exits.empty() or condition(), _START_TIMEOUT_SECONDS, what)
        if not self._exits.empty():
            self.raise_on_first_exit()

    def raise_on_first_exit(self) -> NoReturn:
        """Block until a daemon exits, and raise with the last line of its log."""
        raise SandboxError(self._exits.get())


def spawn(*command: str | Path, log: Path) -> subprocess.Popen[bytes]:
    """Start a program in a session of its own, with its output appended to `log`.

    Linux shares CPU time between sessions first. Each container is a session, so busy pods would starve daemons that
    shared one.
    """
    with log.open("ab") as output:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True)


def last_log_line(log: Path) -> str:
    return last_lines(log.read_text(errors="replace") if log.exists() else "")


def identity(pid: int) -> str | None:
    """Return a string that identifies the process even if its pid is reused, or None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    state, start_time = fields[0], fields[19]
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None if state == "Z" else f"{pid} {start_time} {boot}"


def live_pid(record: Path) -> int | None:
    """Return the pid of the process whose identity is in the file `record`, or None if it has ended."""
    try:
        recorded = record.read_text()
        pid = int(recorded.split()[0])
    except (OSError, ValueError, IndexError):
        return None
    return pid if identity(pid) == recorded else None


def kill_recorded(record: Path) -> None:
    """Kill the process whose identity is in the file `record`, if it still runs, and wait until it is gone."""
    if (pid := live_pid(record)) is None:
        return
    with contextlib.suppress(ProcessLookupError), os.fdopen(os.pidfd_open(pid)) as handle:
        # Check again: the pid may have been reused before the pidfd was opened.
        if live_pid(record) is None:
            return
        signal.pidfd_send_signal(handle.fileno(), signal.SIGKILL)
        if not select.select([handle], [], [], _EXIT_TIMEOUT_SECONDS)[0]:
            raise SandboxError(f"The sandbox's process {pid} does not end: look for a hung disk, then try again.")
