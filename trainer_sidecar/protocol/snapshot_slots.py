"""Slots: the files in shared memory that hold snapshots, and the locks by which the supervisor can free them.

A slot holds one shard, behind a header with its own checksum. The header is zeroed before the body is written and is
written last ("sealed"), so a slot counts only while it is whole. The files outlive the ranks that wrote them. A slot's
bytes are also the format of the snapshots in storage, so the header must not change.

Whoever reads or writes a slot holds a shared lock on its file. The supervisor may take the pages and the name of any
slot that nobody holds, at any time, and the next attempt to lock it then raises `SnapshotsFreedError`.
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

# Markers: empty files in a pod's folder of snapshots.
OFF = "off"  # ranks that start take no snapshots, though they may resume from one
FREED = "freed"  # running ranks take none either, and the supervisor is freeing the slots

_MAGIC = b"rtj-mem1"
_FIELDS = struct.Struct("<8s8Q")
_HEADER_CRC = struct.Struct("<I")
HEADER_BYTES = _FIELDS.size + _HEADER_CRC.size
_RESTORES_AT = HEADER_BYTES  # one byte, outside the header's checksum
BODY_AT = 128
_SIZE_STEP = 1 << 16


class SnapshotsFreedError(Exception):
    """The supervisor has freed the pod's snapshots, and has reported why."""


class SnapshotId(NamedTuple):
    """The shards with the same id make one snapshot. Later snapshots compare as greater."""

    fencing_token: int
    step: int
    world_size: int
    is_sharded: int  # whether it has DTensors or FSDP shards, and so fits only this world size


class ShardHeader(NamedTuple):
    snapshot_id: SnapshotId
    rank: int
    split: int  # the body's shared section ends here, and the rank's own section begins
    length: int
    crc32: int  # of the body

    def encode(self) -> bytes:
        fields = _FIELDS.pack(_MAGIC, *self.snapshot_id, *self[1:])
        return fields + _HEADER_CRC.pack(zlib.crc32(fields))

    @staticmethod
    def decode(data: bytes) -> ShardHeader | None:
        """Return None unless `data` begins with an intact and possible header."""
        if len(data) < HEADER_BYTES:
            return None
        magic, *numbers = _FIELDS.unpack_from(data)
        if magic != _MAGIC or _HEADER_CRC.unpack_from(data, _FIELDS.size)[0] != zlib.crc32(data[: _FIELDS.size]):
            return None
        header = ShardHeader(SnapshotId(*numbers[:4]), *numbers[4:])
        return header if header.rank < header.snapshot_id.world_size and header.split <= header.length else None

    def matches(self, body: memoryview) -> bool:
        return len(body) == self.length and zlib.crc32(body) == self.crc32


class ShardCopy(NamedTuple):
    """A sealed copy of a shard, in a slot or in storage."""

    name: str  # of its file
    header: ShardHeader
    restores: int  # how often training has resumed from it

    @property
    def is_own(self) -> bool:
        """Whether the shard's rank wrote it, so that it has never been on the network. Any other is a replica."""
        return self.name.startswith("own-")


class Slot:
    """A mapped slot. Its memory may be touched only within `locked(path)`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.body = self.whole = memoryview(b"")

    def grow_to(self, length: int) -> None:
        """Map a body of `length` bytes. Every page is allocated now, since a fault on a full volume kills the rank."""
        if len(self.body) < length:
            with locked(self.path, create=not self.whole) as descriptor:
                size = max(slot_size(length), os.fstat(descriptor).st_size)
                os.posix_fallocate(descriptor, 0, size)
                memory = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self.whole = memoryview(memory)
            self.body = self.whole[BODY_AT:]

    def unmap(self) -> None:
        """Drop the mapping, which ends with its last view. The file stays."""
        self.body = self.whole = memoryview(b"")

    @property
    def head(self) -> memoryview:
        """The bytes before the body. Zeroing them unseals the slot."""
        return self.whole[:BODY_AT]

    def unseal(self) -> None:
        self.head[:] = bytes(BODY_AT)

    def seal(self, header: ShardHeader) -> None:
        self.whole[:HEADER_BYTES] = header.encode()


class SlotPair:
    """Two slots that are written in turn, so that one is whole at any time.

    `reserve` takes the pair's name and its size in bytes before it grows, and may refuse by raising.
    """

    def __init__(self, folder: Path, name: str, reserve: Callable[[str, int], None]) -> None:
        self._name, self._reserve = name, reserve
        self.slots = [Slot(folder / each) for each in slot_names(name)]  # the next to be written is first
        self.slots.sort(key=lambda slot: read_copy(slot.path) is not None)

    def has_room(self, length: int) -> bool:
        return all(len(slot.body) >= length for slot in self.slots)

    def make_room(self, length: int) -> None:
        self._reserve(self._name, len(self.slots) * slot_size(length))
        for slot in self.slots:
            slot.grow_to(length)

    @property
    def older(self) -> Slot:
        return self.slots[0]

    def unseal_older(self) -> Slot:
        self.older.unseal()
        return self.older

    def commit(self, header: ShardHeader) -> None:
        """Seal the older slot, which makes it the newer."""
        self.older.seal(header)
        self.slots.reverse()


def slot_names(pair: str) -> tuple[str, str]:
    return f"{pair}.a", f"{pair}.b"


def slot_size(length: int) -> int:
    """Return the file size for a body of `length` bytes, with slack for a shard's pickle to grow."""
    return (BODY_AT + length) // _SIZE_STEP * _SIZE_STEP + 2 * _SIZE_STEP


def read_copy(path: Path) -> ShardCopy | None:
    """Return what a slot holds, or None if it is not sealed."""
    try:
        with open(path, "rb", buffering=0) as file:
            head = file.read(BODY_AT)
    except OSError:
        return None
    header = ShardHeader.decode(head)
    return ShardCopy(path.name, header, head[_RESTORES_AT]) if header and len(head) == BODY_AT else None


def open_for_restore(folder: Path, copy: ShardCopy) -> memoryview | None:
    """Count a restore from `copy`, however that ends, and return its body. Return None if it is gone or damaged."""
    if "/" in copy.name:  # the name came in a message from rank 0
        return None
    with contextlib.suppress(OSError, ValueError, SnapshotsFreedError), open(folder / copy.name, "r+b") as file:
        _lock_shared(file.fileno())
        os.pwrite(file.fileno(), bytes([min(copy.restores + 1, 255)]), _RESTORES_AT)
        body = map_body(folder, copy)
        if copy.header.matches(body):
            return body
    return None


def map_body(folder: Path, copy: ShardCopy) -> memoryview:
    """Map a slot's body without verifying it. The slot can't be freed while the view lives."""
    with open(folder / os.path.basename(copy.name), "r+b") as file:
        _lock_shared(file.fileno())
        whole = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    return whole[BODY_AT : BODY_AT + copy.header.length]


def invalidate_slot(path: Path) -> None:
    """Unseal a slot that is not mapped. Its pages stay, for the next shard."""
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        file.write(bytes(BODY_AT))


@contextlib.contextmanager
def locked(path: Path, create: bool = False) -> Iterator[int]:
    """Keep a slot from being freed, and yield its descriptor. Raises `SnapshotsFreedError` if that is too late."""
    try:
        descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
    except FileNotFoundError:
        raise SnapshotsFreedError from None
    try:
        _lock_shared(descriptor)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a mapping or a forked child would keep the lock
        os.close(descriptor)


def _lock_shared(descriptor: int) -> None:
    """The lock lasts as long as the descriptor, or any mapping made from it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SnapshotsFreedError from None
    if not os.fstat(descriptor).st_nlink:
        raise SnapshotsFreedError


def free_slot(path: Path) -> None:
    """Delete a slot and release its pages, unless it is locked.

    Unlinking alone would free no page while a rank or its loader's workers have the slot mapped.
    """
    with contextlib.suppress(OSError, ValueError), open(path, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
        with mmap.mmap(file.fileno(), 0) as memory:
            memory.madvise(mmap.MADV_REMOVE)


def slots_in(pod_folder: Path) -> list[Path]:
    """Return the slots of all of the pod's trainings."""
    try:
        folders = [each for each in pod_folder.iterdir() if is_private(each)] if is_private(pod_folder) else []
        return [path for folder in folders for path in folder.iterdir()]
    except OSError:
        return []


def allocated_bytes(paths: list[Path]) -> int:
    total = 0
    for path in paths:
        with contextlib.suppress(OSError):
            total += 512 * path.lstat().st_blocks
    return total


def set_marker(pod_folder: Path, name: str) -> None:
    with contextlib.suppress(OSError):
        pod_folder.mkdir(0o700, exist_ok=True)
        if is_private(pod_folder):
            (pod_folder / name).touch(0o600)


def has_marker(pod_folder: Path, name: str) -> bool:
    return os.path.exists(pod_folder / name)


def is_private(folder: Path) -> bool:
    """Whether only this user can write to `folder`. In a node's shared /dev/shm, another may have made it first."""
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022
