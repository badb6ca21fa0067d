"""Files in shared memory that each hold one piece. A slot counts only while its header is intact."""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trainer_sidecar.snapshots import freeing

_MAGIC = b"rtj-mem1"
_FIELDS = struct.Struct("<8s8Q")
_SEAL = struct.Struct("<I")
HEADER_BYTES = _FIELDS.size + _SEAL.size
_RECALLS_AT = HEADER_BYTES
BODY_AT = 128
_PAGE = 1 << 16


class Moment(NamedTuple):
    """The pieces of one moment make a snapshot. Later moments compare as greater."""

    epoch: int  # of the checkpoint folder
    step: int
    world_size: int
    is_sharded: int


class Header(NamedTuple):
    moment: Moment
    rank: int
    split: int  # the body is the shared section up to here, and then the rank's own
    length: int
    crc32: int

    def encode(self) -> bytes:
        fields = _FIELDS.pack(_MAGIC, *self.moment, *self[1:])
        return fields + _SEAL.pack(zlib.crc32(fields))

    @staticmethod
    def decode(data: bytes) -> Header | None:
        if len(data) < HEADER_BYTES:
            return None
        magic, *numbers = _FIELDS.unpack_from(data)
        is_intact = magic == _MAGIC and _SEAL.unpack_from(data, _FIELDS.size)[0] == zlib.crc32(data[: _FIELDS.size])
        header = Header(Moment(*numbers[:4]), *numbers[4:])
        return (
            header if is_intact and header.rank < header.moment.world_size and header.split <= header.length else None
        )


class Copy(NamedTuple):
    name: str
    header: Header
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
            with freeing.in_use(self.path, create=not self.whole) as descriptor:
                size = max(size_for(length), os.fstat(descriptor).st_size)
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

    def seal(self, header: Header) -> None:
        self.whole[:HEADER_BYTES] = header.encode()


class Pair:
    """Two slots, written in turn, so that one is whole at any time. `reserve` may refuse memory, by raising."""

    def __init__(self, folder: Path, name: str, reserve: Callable[[str, int], None]) -> None:
        self._name, self._reserve = name, reserve
        self.slots = [Slot(folder / each) for each in names_of(name)]
        self.slots.sort(key=lambda slot: read_copy(slot.path) is not None)

    def has_room(self, length: int) -> bool:
        return all(len(slot.body) >= length for slot in self.slots)

    def make_room(self, length: int) -> None:
        self._reserve(self._name, len(self.slots) * size_for(length))
        for slot in self.slots:
            slot.fit(length)

    @property
    def older(self) -> Slot:
        return self.slots[0]

    def take_older(self) -> Slot:
        self.older.unseal()
        return self.older

    def commit(self, header: Header) -> None:
        self.slots[0].seal(header)
        self.slots.reverse()


def names_of(pair: str) -> tuple[str, str]:
    return f"{pair}.a", f"{pair}.b"


def size_for(length: int) -> int:
    """With some slack, since a piece's pickle grows."""
    return (BODY_AT + length) // _PAGE * _PAGE + 2 * _PAGE


def read_copy(path: Path) -> Copy | None:
    try:
        with open(path, "rb", buffering=0) as file:
            start = file.read(BODY_AT)
    except OSError:
        return None
    header = Header.decode(start)
    return Copy(path.name, header, start[_RECALLS_AT]) if header and len(start) == BODY_AT else None


def open_body(folder: Path, copy: Copy) -> memoryview | None:
    """Return None if it is not as it was written. Using a copy counts as a recall, however that ends."""
    if "/" in copy.name:  # rank 0 chose it
        return None
    with contextlib.suppress(OSError, ValueError, freeing.Freed), open(folder / copy.name, "r+b") as file:
        freeing.lock(file.fileno())
        os.pwrite(file.fileno(), bytes([min(copy.recalls + 1, 255)]), _RECALLS_AT)
        body = map_body(folder, copy)
        if is_intact(body, copy.header):
            return body
    return None


def is_intact(body: memoryview, header: Header) -> bool:
    return len(body) == header.length and zlib.crc32(body) == header.crc32


def map_body(folder: Path, copy: Copy) -> memoryview:
    """Unchecked, in any process of the pod. The slot can't be freed while the view lives."""
    with open(folder / os.path.basename(copy.name), "r+b") as file:
        freeing.lock(file.fileno())
        whole = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    return whole[BODY_AT : BODY_AT + copy.header.length]


def discard(path: Path) -> None:
    """The pages stay, for the next piece."""
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        file.write(bytes(BODY_AT))
