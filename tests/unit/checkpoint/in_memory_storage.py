"""A `Storage` in a dict, which behaves as an object store does: no folders, and files that appear when closed."""

import contextlib
import io
import tempfile
import threading
from pathlib import Path

from trainer_sidecar.checkpoint.storage import Storage


class Bucket:
    """Holds the files of every path. Local folders for uploads and downloads are made under `scratch`."""

    def __init__(self, scratch):
        self.files, self.lock, self.scratch = {}, threading.Lock(), scratch

    def storage_at(self, path):
        return InMemoryStorage(path, self)


class InMemoryStorage(Storage):
    def __init__(self, path, bucket):
        super().__init__(path)
        self._bucket = bucket

    @contextlib.contextmanager
    def create(self, key):
        with io.BytesIO() as file:
            yield file
            self.put(key, file.getvalue())

    def put(self, key, *parts, durable=True):
        with self._bucket.lock:
            self._bucket.files[self.path / key] = b"".join(parts)

    def create_if_absent(self, key):
        with self._bucket.lock:
            is_absent = self.path / key not in self._bucket.files
            self._bucket.files.setdefault(self.path / key, b"")
        return is_absent

    def open(self, key):
        if (content := self._bucket.files.get(self.path / key)) is None:
            raise FileNotFoundError(key)
        return io.BytesIO(content)

    def size(self, key):
        content = self._bucket.files.get(self.path / key)
        return None if content is None else len(content)

    def list(self, prefix=""):
        parent = self.path / prefix
        with self._bucket.lock:
            return [*{path.relative_to(parent).parts[0] for path in self._bucket.files if parent in path.parents}]

    def delete(self, key):
        with self._bucket.lock:
            self._bucket.files.pop(self.path / key, None)

    @contextlib.contextmanager
    def upload_folder(self):
        with tempfile.TemporaryDirectory(dir=self._bucket.scratch) as folder:
            yield Path(folder)
            for path in filter(Path.is_file, Path(folder).rglob("*")):
                self.put(path.relative_to(folder).as_posix(), path.read_bytes())

    def download_folder(self):
        folder = Path(tempfile.mkdtemp(dir=self._bucket.scratch))
        for key in self.walk():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.open(key).read())
        return folder
