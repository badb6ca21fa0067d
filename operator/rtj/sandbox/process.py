"""A durable handle on the sandbox's first process. When that process ends, the kernel ends everything else."""

import contextlib
import os
import select
import signal
from pathlib import Path

from rtj.sandbox.errors import SandboxError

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


def kill(record: Path) -> None:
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
