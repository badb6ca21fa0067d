"""The two JSON documents of the format: a checkpoint's manifest and an epoch's pin.

Writing files durably with their checksums, and checking them later.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import stat
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainer_sidecar.errors import DamagedError, RestoreError, SaveError

FORMAT_VERSION = 1
MAX_BYTES = 64 << 20  # a manifest takes about 160 bytes a rank


@dataclass(frozen=True)
class FileRecord:
    name: str
    size: int
    crc32: int


@dataclass(frozen=True)
class Manifest:
    step: int
    world_size: int
    files: tuple[FileRecord, ...]


@dataclass(frozen=True)
class Pin:
    """The checkpoints that an epoch took over: the one that it resumed from, then older ones."""

    inherits: tuple[str, ...]


def encode(document: Manifest | Pin) -> bytes:
    body = {"version": FORMAT_VERSION, **asdict(document)}
    text = json.dumps({**body, "crc32": _checksum(body)}, indent=1).encode() + b"\n"
    if len(text) > MAX_BYTES:  # it could never be read back
        raise SaveError(f"the list of files takes {len(text)} bytes, and the limit is {MAX_BYTES}")
    return text


def decode_manifest(text: bytes) -> Manifest:
    body = _unseal(text)
    try:
        files = tuple(
            FileRecord(_name(file["name"]), _count(file["size"]), _count(file["crc32"]))
            for file in _list(body["files"])
        )
        return Manifest(_count(body["step"]), _count(body["world_size"], least=1), files)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise DamagedError(f"is not a manifest ({error!r:.200})") from None


def decode_pin(text: bytes) -> Pin:
    body = _unseal(text)
    try:
        return Pin(tuple(map(_name, _list(body["inherits"]))))
    except (KeyError, ValueError, RecursionError) as error:
        raise DamagedError(f"is not a pin ({error!r:.200})") from None


def _list(value: object) -> list[Any]:
    if type(value) is not list:
        raise ValueError(f"{value!r:.40} is no list")
    return value


def _count(value: object, least: int = 0) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{value!r:.40} is no whole number from {least} on")
    return value


def _name(value: object) -> str:
    if type(value) is str and b"\0" not in os.fsencode(value) and {"", ".."}.isdisjoint(value.split("/")):
        return value
    raise ValueError(f"{value!r:.40} is no name within the folder")


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def _unseal(text: bytes) -> dict[str, Any]:
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        raise DamagedError("is not valid JSON") from None
    if not isinstance(body, dict) or not isinstance(body.get("version"), int):
        raise DamagedError("names no format version")
    # Before the checksum, which a later format may compute differently: newer work must never pass for damage.
    if body["version"] > FORMAT_VERSION:
        raise RestoreError(
            f"has format version {body['version']}, and this release of rtj reads up to {FORMAT_VERSION}: upgrade rtj"
        )
    with contextlib.suppress(RecursionError):
        if body.pop("crc32", None) == _checksum(body):
            return body
    raise DamagedError("does not match its own checksum")


_READ_BYTES = 1 << 20


class ChecksummingWriter(io.RawIOBase):
    """Sums what passes through it, so that nothing has to be read back."""

    def __init__(self, file: io.BufferedWriter) -> None:
        self._file = file
        self.size = 0
        self.crc32 = 0
        self.error: OSError | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        try:
            written = self._file.write(data)
        except OSError as error:
            self.error = error
            raise
        self.size += written
        self.crc32 = zlib.crc32(data, self.crc32)
        return written


@contextlib.contextmanager
def create_file(path: Path, records: list[FileRecord]) -> Iterator[ChecksummingWriter]:
    """Write a file front to back, sync it, and add it to `records`."""
    with open(path, "wb") as file:
        writer = ChecksummingWriter(file)
        try:
            yield writer
        finally:
            if writer.error:  # torch.save turns a full disk into "unexpected pos 704 vs 598"
                raise writer.error
        file.flush()
        os.fsync(file.fileno())
    records.append(FileRecord(path.name, writer.size, writer.crc32))


def publish(path: Path, *parts: bytes | memoryview) -> None:
    """Make a file appear whole: by a rename, or, on object stores that have none, by closing it."""
    draft = path.with_name(path.name + ".draft")
    try:
        with create_file(draft, []) as file:
            file.writelines(parts)
        try:
            draft.rename(path)
        except OSError:
            with create_file(path, []) as file:
                file.writelines(parts)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # many network and FUSE file systems can't
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def checksum_file(folder: Path, name: str) -> FileRecord:
    """Sync and sum a file that other code has written."""
    size = crc32 = 0
    with open(folder / name, "rb", buffering=0) as file:
        while block := file.read(_READ_BYTES):
            size, crc32 = size + len(block), zlib.crc32(block, crc32)
        with contextlib.suppress(OSError):  # some file systems sync only what is open for writing
            os.fsync(file.fileno())
    return FileRecord(name, size, crc32)


def verify_file(folder: Path, record: FileRecord) -> None:
    """Raise `DamagedError` if the file is wrong. Any other error says nothing about the file, and is passed on."""
    crc32 = 0
    try:
        if not stat.S_ISREG(os.stat(folder / record.name).st_mode):  # a FIFO or a device might never end
            raise DamagedError(f"{record.name} is not a regular file")
        with open(folder / record.name, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size != record.size:
                raise DamagedError(f"{record.name} has {size} bytes instead of {record.size}")
            while block := file.read(_READ_BYTES):
                crc32 = zlib.crc32(block, crc32)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{record.name} is missing") from None
    if crc32 != record.crc32:
        raise DamagedError(f"{record.name} does not match its checksum")
