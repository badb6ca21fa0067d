"""Writing files durably with their checksums, and checking them later."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer_sidecar.checkpoint.errors import DamagedError
from trainer_sidecar.checkpoint.manifest import FileRecord

_READ_BYTES = 1 << 20


class SummingWriter(io.RawIOBase):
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
def create(path: Path, records: list[FileRecord]) -> Iterator[SummingWriter]:
    """Write a file front to back, sync it, and add it to `records`."""
    with open(path, "wb") as file:
        writer = SummingWriter(file)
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
        with create(draft, []) as file:
            file.writelines(parts)
        try:
            draft.rename(path)
        except OSError:
            with create(path, []) as file:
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


def adopt(folder: Path, name: str) -> FileRecord:
    """Sync and sum a file that other code has written."""
    size = crc32 = 0
    with open(folder / name, "rb", buffering=0) as file:
        while block := file.read(_READ_BYTES):
            size, crc32 = size + len(block), zlib.crc32(block, crc32)
        with contextlib.suppress(OSError):  # some file systems sync only what is open for writing
            os.fsync(file.fileno())
    return FileRecord(name, size, crc32)


def verify(folder: Path, record: FileRecord) -> None:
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
