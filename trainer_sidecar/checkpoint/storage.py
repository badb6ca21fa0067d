"""`Storage`, the interface behind which all checkpoint I/O goes, and `LocalStorage`, its backend for a mounted volume.

A storage maps keys such as `epochs/000001.pin` to files. The interface asks only for what an object store can do: it
has no renames, locks or appends, and a prefix needs no creating. A checkpoint is committed by writing its manifest
last, and attempts are fenced with `create_if_absent`.

To add a backend, subclass `Storage`, return it from `storage_at`, and add it to the contract tests in
tests/unit/checkpoint/test_storage.py. docs/checkpoints.md lists the places that refuse a URL.
"""

from __future__ import annotations

import abc
import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from trainer_sidecar.bounded_read import FileRejected

_READ_BYTES = 1 << 16
_CANNOT_OVERWRITE = (errno.EPERM, errno.EACCES, errno.EEXIST, errno.ENOSYS, errno.EOPNOTSUPP)


def storage_at(path: Path) -> Storage:
    """Return the storage whose keys are relative to `path`. This is the only place that chooses a backend.

    It is called for each checkpoint and does no I/O.
    """
    return LocalStorage(path)


class Storage(abc.ABC):
    """The files under one path. Keys and prefixes are relative to it, with `/` between their parts and not at the end.

    A write is visible to every rank as soon as it returns. Methods may be called from any thread. They raise `OSError`
    when storage fails, and never report a failure as a missing key, since that would restart training at step 0.
    A storage that is full raises ENOSPC or EDQUOT.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @abc.abstractmethod
    def create(self, key: str) -> contextlib.AbstractContextManager[BinaryIO]:
        """Stream a file of any size, from front to back. It is durable once the block has ended without an error.

        Until then, and after an error, readers may see a part of it.
        """

    @abc.abstractmethod
    def put(self, key: str, *parts: bytes | memoryview, durable: bool = True) -> None:
        """Write or replace a file in one step, so that no reader sees a part of it.

        Without `durable`, the call need not wait for the disk, and the file may be lost with the machine.
        """

    @abc.abstractmethod
    def create_if_absent(self, key: str) -> bool:
        """Create an empty file, and return whether this call did. Of callers that race, exactly one gets True."""

    @abc.abstractmethod
    def open(self, key: str) -> BinaryIO:
        """Open a file for reading and seeking. Raises `FileNotFoundError` if there is none."""

    @abc.abstractmethod
    def size(self, key: str) -> int | None:
        """Return the length of a file, or None if `key` names no file."""

    @abc.abstractmethod
    def list(self, prefix: str = "") -> Sequence[str]:
        """Return the names of the files and prefixes directly under `prefix`, in any order."""

    @abc.abstractmethod
    def delete(self, key: str) -> None:
        """Delete a file, if it exists."""

    @abc.abstractmethod
    def upload_folder(self) -> contextlib.AbstractContextManager[Path]:
        """Yield a local folder for code that can write only to paths, such as a framework's save.

        When the block ends, the files that this process wrote there can be read under their relative paths.
        `sync` makes them durable.
        """

    @abc.abstractmethod
    def download_folder(self) -> Path:
        """Return a local folder that has all of this storage's files, for code that can read only from paths."""

    # A backend overrides the following where it can do better.

    def create_root(self) -> None:  # noqa: B027
        """Create `path` now, on a backend that has folders. If it is deleted later, writes through this object fail.

        That keeps a late writer from bringing back a checkpoint that has been discarded.
        """

    def sync(self, key: str) -> None:  # noqa: B027
        """Make a file that came through `upload_folder` durable. An object store has done so already."""

    def delete_prefix(self, prefix: str) -> None:
        """Delete every file under `prefix`. Raises `OSError` if any is left."""
        for key in self.walk(prefix):
            self.delete(key)

    def free_bytes(self) -> int | None:
        """Return how much more fits, or None if that is unknown."""
        return None

    def identity(self) -> int | None:
        """Return a number that is the same by whatever path the files are reached, and differs for a copy of them.

        None means that they have only one path.
        """
        return None

    def walk(self, prefix: str = "") -> dict[str, int]:
        """Return the key and the length of every file under `prefix`, at any depth."""
        files = {}
        for name in self.list(prefix):
            key = f"{prefix}/{name}" if prefix else name
            size = self.size(key)
            files.update(self.walk(key) if size is None else {key: size})
        return files

    def read(self, key: str, max_bytes: int) -> bytes:
        """Return a small file's content. Raises `FileRejected` if it is longer than `max_bytes`."""
        with self.open(key) as file:
            size, content = file.seek(0, os.SEEK_END), bytearray()
            file.seek(0)
            while max(size, len(content)) <= max_bytes:  # it may be growing
                if not (block := file.read(_READ_BYTES)):
                    return bytes(content)
                content += block
        raise FileRejected(f"is longer than the limit of {max_bytes} bytes")


class LocalStorage(Storage):
    """A folder on a volume that all ranks have mounted. Keys are paths in it, and new files follow the umask.

    It also works on FUSE mounts of object stores, which can't rename, overwrite or sync a folder. `list` includes empty
    folders, and the drafts of any `put` that is under way or was killed.
    """

    _has_created_root = False

    @contextlib.contextmanager
    def create(self, key: str) -> Iterator[BinaryIO]:
        path = self._make_parents(key)
        with _writing(path, durable=True) as file:
            yield file
        _sync(path.parent)

    def put(self, key: str, *parts: bytes | memoryview, durable: bool = True) -> None:
        path = self._make_parents(key)
        draft = path.with_name(path.name + ".draft")
        try:
            _write(draft, parts, durable)
            try:
                draft.rename(path)
            except OSError:  # on a mounted object store, a file appears whole when it is closed
                _overwrite(path, parts, durable)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        if durable:
            _sync(path.parent)

    def create_if_absent(self, key: str) -> bool:
        path = self._make_parents(key)
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def open(self, key: str) -> BinaryIO:
        """Raises `FileRejected` for a FIFO or a device, since reading one might never end."""
        descriptor = os.open(self.path / key, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO would wait for a writer
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise FileRejected("is not a regular file")
            os.set_blocking(descriptor, True)
        except BaseException:
            os.close(descriptor)
            raise
        return os.fdopen(descriptor, "rb")

    # `size` and `list` avoid pathlib's `exists` and `glob`, which take some errors for an empty folder.
    def size(self, key: str) -> int | None:
        try:
            status = os.stat(self.path / key)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return None if stat.S_ISDIR(status.st_mode) else status.st_size

    def list(self, prefix: str = "") -> Sequence[str]:
        try:
            return os.listdir(self.path / prefix)
        except FileNotFoundError:
            return []

    def delete(self, key: str) -> None:
        (self.path / key).unlink(missing_ok=True)

    @contextlib.contextmanager
    def upload_folder(self) -> Iterator[Path]:
        self.create_root()
        yield self.path

    def download_folder(self) -> Path:
        return self.path

    def create_root(self) -> None:
        _make_folder(self.path)
        self._has_created_root = True

    def sync(self, key: str) -> None:
        for each in (Path(key), *Path(key).parents):
            _sync(self.path / each)

    def delete_prefix(self, prefix: str) -> None:
        folder = self.path / prefix
        shutil.rmtree(folder, ignore_errors=True)  # as much as can be, also while another rank deletes it too
        with contextlib.suppress(FileNotFoundError):
            folder.rmdir()

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def identity(self) -> int:
        return self.path.stat().st_ino

    def walk(self, prefix: str = "") -> dict[str, int]:
        """Links to folders are not followed."""
        return {} if prefix and os.path.islink(self.path / prefix) else super().walk(prefix)

    def _make_parents(self, key: str) -> Path:
        """Create the folder that is to hold `key`, and return the file's path."""
        path = self.path / key
        _make_folder(path.parent, below=self.path if self._has_created_root else None)
        return path


@contextlib.contextmanager
def _writing(path: Path, durable: bool) -> Iterator[BinaryIO]:
    with open(path, "wb") as file:
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _write(path: Path, parts: Sequence[bytes | memoryview], durable: bool) -> None:
    with _writing(path, durable) as file:
        file.writelines(parts)


def _overwrite(path: Path, parts: Sequence[bytes | memoryview], durable: bool) -> None:
    """Delete the old file first only if the mount requires that, since a failure would then leave neither."""
    try:
        _write(path, parts, durable)
    except OSError as error:
        if error.errno not in _CANNOT_OVERWRITE:
            raise
        path.unlink(missing_ok=True)
        _write(path, parts, durable)


def _make_folder(path: Path, below: Path | None = None) -> None:
    """Create `path` and any missing parents, durably, but not the folder `below` or any above it."""
    if path != below and not os.path.isdir(path):
        _make_folder(path.parent, below)
        path.mkdir(exist_ok=True)
        _sync(path.parent)


def _sync(path: Path) -> None:
    """Sync a folder, or a file that is already closed. Many network and FUSE file systems can do neither."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
