"""Removes the lock file that a killed process of this pod left while it was building a torch extension.

torch guards a build with a plain file, and waits for ever for that file to go. So each holder of a lock is recorded in
the pod's runtime folder, and a lock whose holder is dead is removed. A lock that another pod made, as on a shared
volume, is left alone.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
from typing import Any, TextIO

from trainer_sidecar import procfs
from trainer_sidecar.telemetry import patches
from trainer_sidecar.telemetry.patches import Function, Purpose

_BEING_TAKEN, _NOT_TAKEN = "taking", "none"  # recorded in place of a lock file's identity


def install(folder: str) -> None:
    """Patch torch's `FileBaton`. `folder` is where the holders are recorded."""
    patches.install(Purpose.BUILD_LOCK, lambda original: _wrap_try_acquire(original, folder))


def _wrap_try_acquire(acquire: Function, folder: str) -> Function:
    def try_acquire(baton: Any) -> Any:
        lock = os.path.realpath(baton.lock_file_path)
        name = f"build-lock-{hashlib.sha256(os.fsencode(lock)).hexdigest()[:16]}"
        with contextlib.ExitStack() as opened:
            try:
                record = opened.enter_context(open(os.path.join(folder, name), "a+"))
                fcntl.flock(record, fcntl.LOCK_EX)  # or a rank could mistake the removal for the end of a build
                _remove_if_abandoned(lock, record)
                if os.path.exists(lock):
                    return False
                _record_holder(record, _BEING_TAKEN)  # first, since this process may be killed as it takes the lock
            except OSError:
                return acquire(baton)
            is_acquired = acquire(baton)
            with contextlib.suppress(OSError):
                _record_holder(record, _file_identity(lock) if is_acquired else _NOT_TAKEN)
            return is_acquired

    return try_acquire


def _record_holder(record: TextIO, lock_identity: str) -> None:
    """Append one line, so that a kill at any moment leaves the last line whole."""
    print(os.getpid(), _start_time(os.getpid()), lock_identity, file=record, flush=True)


def _remove_if_abandoned(lock: str, record: TextIO) -> None:
    record.seek(0)
    with contextlib.suppress(ValueError, FileNotFoundError):  # no holder so far, or it has released the lock
        pid, started, identity = record.read().split()[-3:]
        if _start_time(int(pid)) != started and identity in (_BEING_TAKEN, _file_identity(lock)):
            os.unlink(lock)


def _start_time(pid: int) -> str | None:
    stat = procfs.read_stat(pid)
    return str(stat.start_ticks) if stat and not stat.is_zombie else None


def _file_identity(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_ino}-{status.st_mtime_ns}"
