"""Running a program to its end, and waiting for a condition.

The long-running programs of the hub or of one node.

A durable handle on the sandbox's first process. When that process ends, the kernel ends everything else.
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


def run(*command: str | Path, stdin: str = "", cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Return the command's output, or raise with its last words."""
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


_START_TIMEOUT_SECONDS = 120


class Daemons:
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
        """Kill the program now, which does not count as a death, and start it again in the background."""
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
        wait_until(lambda: not self._exits.empty() or condition(), _START_TIMEOUT_SECONDS, what)
        if not self._exits.empty():
            self.raise_on_first_exit()

    def raise_on_first_exit(self) -> NoReturn:
        raise SandboxError(self._exits.get())


def spawn(*command: str | Path, log: Path) -> subprocess.Popen[bytes]:
    """Linux shares time between sessions first. Each container is one, so busy pods would starve a shared one."""
    with log.open("ab") as output:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True)


def last_log_line(log: Path) -> str:
    return last_lines(log.read_text(errors="replace") if log.exists() else "")


_EXIT_TIMEOUT_SECONDS = 60


def identity(pid: int) -> str | None:
    """Return a text that no other process ever has, even with the same pid. None if the process has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    state, start_time = fields[0], fields[19]
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None if state == "Z" else f"{pid} {start_time} {boot}"


def live_pid(record: Path) -> int | None:
    try:
        recorded = record.read_text()
        pid = int(recorded.split()[0])
    except (OSError, ValueError, IndexError):
        return None
    return pid if identity(pid) == recorded else None


def kill_recorded(record: Path) -> None:
    """End the recorded process, if it still lives, and wait until it is gone."""
    if (pid := live_pid(record)) is None:
        return
    with contextlib.suppress(ProcessLookupError), os.fdopen(os.pidfd_open(pid)) as handle:
        # Checked again now that the handle pins one process.
        if live_pid(record) is None:
            return
        signal.pidfd_send_signal(handle.fileno(), signal.SIGKILL)
        if not select.select([handle], [], [], _EXIT_TIMEOUT_SECONDS)[0]:
            raise SandboxError(f"The sandbox's process {pid} does not end: look for a hung disk, then try again.")
