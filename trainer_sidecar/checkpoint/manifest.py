"""The manifest, which lists a checkpoint's files with their checksums, and the writing and verifying of those files.

A manifest and a pin (see `commit`) are JSON documents with a format version and a checksum of their own. The decoders
trust nothing in them: any content is either a valid document or a `DamagedError`, so that a restore can fall back to an
older checkpoint.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO

from trainer_sidecar.bounded_read import FileRejected
from trainer_sidecar.checkpoint.storage import Storage
from trainer_sidecar.errors import DamagedError, RestoreError, SaveError

FORMAT_VERSION = 1
MAX_BYTES = 64 << 20  # a manifest takes about 160 bytes a rank
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class FileRecord:
    name: str  # relative to the checkpoint
    size: int
    crc32: int


@dataclass(frozen=True)
class Manifest:
    step: int
    world_size: int
    files: tuple[FileRecord, ...]


@dataclass(frozen=True)
class Pin:
    """The checkpoints that a start of training took over: the one that it resumed from, then older ones."""

    inherits: tuple[str, ...]


def encode(document: Manifest | Pin) -> bytes:
    body = {"version": FORMAT_VERSION, **asdict(document)}
    text = json.dumps({**body, "crc32": _checksum(body)}, indent=1).encode() + b"\n"
    if len(text) > MAX_BYTES:  # it could never be read back
        raise SaveError(f"the list of files takes {len(text)} bytes, and the limit is {MAX_BYTES}")
    return text


def decode_manifest(text: bytes) -> Manifest:
    """Raises `DamagedError`, or `RestoreError` for a newer format. Their messages follow the file's name."""
    body = _decode_document(text)
    try:
        files = tuple(
            FileRecord(_as_name(file["name"]), _as_count(file["size"]), _as_count(file["crc32"]))
            for file in _as_list(body["files"])
        )
        return Manifest(_as_count(body["step"]), _as_count(body["world_size"], least=1), files)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise DamagedError(f"is not a manifest ({error!r:.200})") from None


def decode_pin(text: bytes) -> Pin:
    """Raises as `decode_manifest` does."""
    body = _decode_document(text)
    try:
        return Pin(tuple(map(_as_name, _as_list(body["inherits"]))))
    except (KeyError, ValueError, RecursionError) as error:
        raise DamagedError(f"is not a pin ({error!r:.200})") from None


def _decode_document(text: bytes) -> dict[str, Any]:
    """Parse a document, and check its version and its checksum."""
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        raise DamagedError("is not valid JSON") from None
    if not isinstance(body, dict) or not isinstance(body.get("version"), int):
        raise DamagedError("names no format version")
    # The version comes first: a later format may compute its checksum differently, and must never pass for damage.
    if body["version"] > FORMAT_VERSION:
        raise RestoreError(
            f"has format version {body['version']}, and this release of rtj reads up to {FORMAT_VERSION}: upgrade rtj"
        )
    with contextlib.suppress(RecursionError):
        if body.pop("crc32", None) == _checksum(body):
            return body
    raise DamagedError("does not match its own checksum")


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def _as_list(value: object) -> list[Any]:
    if type(value) is not list:
        raise ValueError(f"{value!r:.40} is not a list")
    return value


def _as_count(value: object, least: int = 0) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{value!r:.40} is not a whole number of {least} or more")
    return value


def _as_name(value: object) -> str:
    if type(value) is str and b"\0" not in os.fsencode(value) and {"", ".."}.isdisjoint(value.split("/")):
        return value
    raise ValueError(f"{value!r:.40} is not a path inside the folder")


class ChecksummingWriter(io.RawIOBase):
    """Checksums what is written through it, so that the file need not be read back. Closing it leaves `file` open."""

    def __init__(self, file: BinaryIO) -> None:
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
def create_file(storage: Storage, name: str, records: list[FileRecord]) -> Iterator[ChecksummingWriter]:
    """Stream a file to `storage`, and append its record to `records` once it is durable."""
    with storage.create(name) as file:
        writer = ChecksummingWriter(file)
        try:
            yield writer
        finally:
            if writer.error:  # torch.save turns a full disk into "unexpected pos 704 vs 598"
                raise writer.error
    records.append(FileRecord(name, writer.size, writer.crc32))


def checksum_file(storage: Storage, name: str) -> FileRecord:
    """Read a whole file, and return its record."""
    size = crc32 = 0
    with storage.open(name) as file:
        while block := file.read(_READ_BYTES):
            size, crc32 = size + len(block), zlib.crc32(block, crc32)
    return FileRecord(name, size, crc32)


def verify_file(storage: Storage, record: FileRecord) -> None:
    """Raise `DamagedError` unless the file matches `record`. Any other error says nothing about the file."""
    try:
        with storage.open(record.name) as file:  # on NFS, `Storage.size` may give a cached length
            size = file.seek(0, os.SEEK_END)
        if size != record.size:
            raise DamagedError(f"{record.name} has {size} bytes instead of {record.size}")
        if checksum_file(storage, record.name) != record:
            raise DamagedError(f"{record.name} does not match its checksum")
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{record.name} is missing") from None
    except FileRejected as error:
        raise DamagedError(f"{record.name} {error}") from None
