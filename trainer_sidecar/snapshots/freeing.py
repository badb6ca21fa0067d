"""Freeing slots that other processes have mapped. The supervisor does it too, so this imports no torch.

Whoever reads or writes a slot holds a shared lock on its file. A slot that nobody holds can lose its pages and its name
at any time, and the next attempt to lock it then fails.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path

# Empty files in a pod's folder of snapshots.
OFF = "off"  # ranks that start take no snapshots, though they may resume from one
FREED = "freed"  # neither do those that are running, and what is left is being freed


class Freed(Exception):
    """The pod's snapshots have given their memory back. The supervisor has said why."""


def mark(folder: Path, name: str) -> None:
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        if is_private(folder):
            (folder / name).touch(0o600)


def is_marked(folder: Path, name: str) -> bool:
    return os.path.exists(folder / name)


def is_private(folder: Path) -> bool:
    """In the node's /dev/shm it lies among strangers' files, and one of them may have made it first."""
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022


def slots_in(folder: Path) -> list[Path]:
    """Those of every `Training` of the pod."""
    try:
        homes = [each for each in folder.iterdir() if is_private(each)] if is_private(folder) else []
        return [path for home in homes for path in home.iterdir()]
    except OSError:
        return []


def bytes_in(paths: list[Path]) -> int:
    total = 0
    for path in paths:
        with contextlib.suppress(OSError):
            total += 512 * path.lstat().st_blocks
    return total


def lock(descriptor: int) -> None:
    """It lasts for as long as the descriptor, or any mapping made from it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Freed from None
    if not os.fstat(descriptor).st_nlink:
        raise Freed


@contextlib.contextmanager
def in_use(path: Path, create: bool = False) -> Iterator[int]:
    try:
        descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
    except FileNotFoundError:
        raise Freed from None
    try:
        lock(descriptor)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a mapping or a forked child would keep it
        os.close(descriptor)


def free(path: Path) -> None:
    """Do nothing if it is in use. Unlinking alone would free no page while a rank or its loader's workers live."""
    with contextlib.suppress(OSError, ValueError), open(path, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
        with mmap.mmap(file.fileno(), 0) as memory:
            memory.madvise(mmap.MADV_REMOVE)
