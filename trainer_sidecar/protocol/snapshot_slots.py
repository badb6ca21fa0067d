"""Freeing slots that other processes have mapped. The supervisor does it too, so this imports no torch.

Whoever reads or writes a slot holds a shared lock on its file. A slot that nobody holds can lose its pages and its name
at any time, and the next attempt to lock it then fails.

Files in shared memory that each hold one piece. A slot counts only while its header is intact.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import stat
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

# Empty files in a pod's folder of snapshots.
OFF = "off"  # ranks that start take no snapshots, though they may resume from one
FREED = "freed"  # neither do those that are running, and what is left is being freed


class SnapshotsFreedError(Exception):
    """The pod's snapshots have given their memory back. The supervisor has said why."""


def set_marker(folder: Path, name: str) -> None:
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        if is_private(folder):
            (folder / name).touch(0o600)


def has_marker(folder: Path, name: str) -> bool:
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


def allocated_bytes(paths: list[Path]) -> int:
    total = 0
    for path in paths:
        with contextlib.suppress(OSError):
            total += 512 * path.lstat().st_blocks
    return total


def _lock_shared(descriptor: int) -> None:
    """It lasts for as long as the descriptor, or any mapping made from it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SnapshotsFreedError from None
    if not os.fstat(descriptor).st_nlink:
        raise SnapshotsFreedError


@contextlib.contextmanager
def in_use(path: Path, create: bool = False) -> Iterator[int]:
    try:
        descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
    except FileNotFoundError:
        raise SnapshotsFreedError from None
    try:
        _lock_shared(descriptor)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a mapping or a forked child would keep it
        os.close(descriptor)


def free_slot(path: Path) -> None:
    """Do nothing if it is in use. Unlinking alone would free no page while a rank or its loader's workers live."""
    with contextlib.suppress(OSError, ValueError), open(path, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
        with mmap.mmap(file.fileno(), 0) as memory:
            memory.madvise(mmap.MADV_REMOVE)


_MAGIC = b"rtj-mem1"
_FIELDS = struct.Struct("<8s8Q")
_SEAL = struct.Struct("<I")
HEADER_BYTES = _FIELDS.size + _SEAL.size
_RECALLS_AT = HEADER_BYTES
BODY_AT = 128
_PAGE = 1 << 16


class SnapshotId(NamedTuple):
    """The pieces of one moment make a snapshot. Later moments compare as greater."""

    fencing_token: int  # of the checkpoint folder
    step: int
    world_size: int
    is_sharded: int


class ShardHeader(NamedTuple):
    snapshot_id: SnapshotId
    rank: int
    split: int  # the body is the shared section up to here, and then the rank's own
    length: int
    crc32: int

    def encode(self) -> bytes:
        fields = _FIELDS.pack(_MAGIC, *self.snapshot_id, *self[1:])
        return fields + _SEAL.pack(zlib.crc32(fields))

    @staticmethod
    def decode(data: bytes) -> ShardHeader | None:
        if len(data) < HEADER_BYTES:
            return None
        magic, *numbers = _FIELDS.unpack_from(data)
        is_intact = magic == _MAGIC and _SEAL.unpack_from(data, _FIELDS.size)[0] == zlib.crc32(data[: _FIELDS.size])
        header = ShardHeader(SnapshotId(*numbers[:4]), *numbers[4:])
        return (
            header
            if is_intact and header.rank < header.snapshot_id.world_size and header.split <= header.length
            else None
        )


class ShardCopy(NamedTuple):
    name: str
    header: ShardHeader
    recalls: int  # how often training has resumed from it


class Slot:
    """Its memory may be touched only within `freeing.in_use(path)`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.body = memoryview(b"")
        self.whole = memoryview(b"")

    def fit(self, length: int) -> None:
        """Every page is taken now: touching one that a full /dev/shm can't give would kill the rank."""
        if len(self.body) < length:
            with in_use(self.path, create=not self.whole) as descriptor:
                size = max(slot_size(length), os.fstat(descriptor).st_size)
                os.posix_fallocate(descriptor, 0, size)
                memory = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self.whole = memoryview(memory)
            self.body = self.whole[BODY_AT:]

    @property
    def head(self) -> memoryview:
        """Zeros in it unseal the slot."""
        return self.whole[:BODY_AT]

    def unseal(self) -> None:
        self.head[:] = bytes(BODY_AT)

    def seal(self, header: ShardHeader) -> None:
        self.whole[:HEADER_BYTES] = header.encode()


class SlotPair:
    """Two slots, written in turn, so that one is whole at any time. `reserve` may refuse memory, by raising."""

    def __init__(self, folder: Path, name: str, reserve: Callable[[str, int], None]) -> None:
        self._name, self._reserve = name, reserve
        self.slots = [Slot(folder / each) for each in slot_names(name)]
        self.slots.sort(key=lambda slot: read_copy(slot.path) is not None)

    def has_room(self, length: int) -> bool:
        return all(len(slot.body) >= length for slot in self.slots)

    def make_room(self, length: int) -> None:
        self._reserve(self._name, len(self.slots) * slot_size(length))
        for slot in self.slots:
            slot.fit(length)

    @property
    def older(self) -> Slot:
        return self.slots[0]

    def take_older(self) -> Slot:
        self.older.unseal()
        return self.older

    def commit(self, header: ShardHeader) -> None:
        self.slots[0].seal(header)
        self.slots.reverse()


def slot_names(pair: str) -> tuple[str, str]:
    return f"{pair}.a", f"{pair}.b"


def slot_size(length: int) -> int:
    """With some slack, since a piece's pickle grows."""
    return (BODY_AT + length) // _PAGE * _PAGE + 2 * _PAGE


def read_copy(path: Path) -> ShardCopy | None:
    try:
        with open(path, "rb", buffering=0) as file:
            start = file.read(BODY_AT)
    except OSError:
        return None
    header = ShardHeader.decode(start)
    return ShardCopy(path.name, header, start[_RECALLS_AT]) if header and len(start) == BODY_AT else None


def open_body(folder: Path, copy: ShardCopy) -> memoryview | None:
    """Return None if it is not as it was written. Using a copy counts as a recall, however that ends."""
    if "/" in copy.name:  # rank 0 chose it
        return None
    with contextlib.suppress(OSError, ValueError, SnapshotsFreedError), open(folder / copy.name, "r+b") as file:
        _lock_shared(file.fileno())
        os.pwrite(file.fileno(), bytes([min(copy.recalls + 1, 255)]), _RECALLS_AT)
        body = map_body(folder, copy)
        if is_intact(body, copy.header):
            return body
    return None


def is_intact(body: memoryview, header: ShardHeader) -> bool:
    return len(body) == header.length and zlib.crc32(body) == header.crc32


def map_body(folder: Path, copy: ShardCopy) -> memoryview:
    """Unchecked, in any process of the pod. The slot can't be freed while the view lives."""
    with open(folder / os.path.basename(copy.name), "r+b") as file:
        _lock_shared(file.fileno())
        whole = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    return whole[BODY_AT : BODY_AT + copy.header.length]


def invalidate_slot(path: Path) -> None:
    """The pages stay, for the next piece."""
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        file.write(bytes(BODY_AT))
