"""Removes the lock file that a killed process of this pod left as it built a torch extension.

torch guards a build with a plain file, and waits for ever for it to go. So each holder is recorded in the pod's runtime
folder. A lock that anyone else made, as on a shared volume, is left alone.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
from typing import Any, TextIO

from trainer_sidecar.supervisor.monitor.usage import liveness_of


def watch(baton_class: Any, folder: str) -> None:
    acquire = baton_class.try_acquire

    @functools.wraps(acquire)
    def try_acquire(baton: Any) -> Any:
        lock = os.path.realpath(baton.lock_file_path)
        name = f"build-lock-{hashlib.sha256(os.fsencode(lock)).hexdigest()[:16]}"
        with contextlib.ExitStack() as opened:
            try:
                record = opened.enter_context(open(os.path.join(folder, name), "a+"))
                fcntl.flock(record, fcntl.LOCK_EX)  # or a rank could take the removal for the end of a build
                _remove_if_abandoned(lock, record)
            except OSError:
                return acquire(baton)
            if is_acquired := acquire(baton):
                with contextlib.suppress(OSError):
                    record.truncate(0)
                    print(os.getpid(), _start_of(os.getpid()), _identity(lock), file=record, flush=True)
            return is_acquired

    baton_class.try_acquire = try_acquire


def _remove_if_abandoned(lock: str, record: TextIO) -> None:
    record.seek(0)
    with contextlib.suppress(ValueError, FileNotFoundError):  # no holder so far, or it has released the lock
        pid, started, identity = record.read().split()
        if _start_of(int(pid)) != started and _identity(lock) == identity:
            os.unlink(lock)


def _start_of(pid: int) -> str | None:
    life = liveness_of(pid)
    return str(life.started) if life else None


def _identity(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_ino}-{status.st_mtime_ns}"
