"""Copies containers' logs from the nodes' disks as they grow. When a job fails, the pods that tell why may be gone."""

import contextlib
import os
import shutil
import threading
from pathlib import Path
from typing import BinaryIO

from rtj.sandbox import Sandbox
from rtj.sandbox.layout import SandboxFolder


class Logs:
    def __init__(self, sandbox: Sandbox, folder: Path) -> None:
        self._disks, self._folder = SandboxFolder(sandbox.path).state.path / "disks", folder
        self._open: dict[int, tuple[BinaryIO, Path]] = {}  # by inode, since the kubelet rotates logs
        self._lock = threading.Lock()
        folder.mkdir()

    def copy(self) -> None:
        with self._lock:
            with contextlib.suppress(OSError):  # the kubelet is deleting a folder: the next round will do
                for path in self._disks.glob("*/var/log/pods/*/*/*.log"):
                    if (inode := path.stat().st_ino) not in self._open:
                        pod = path.parents[1].name.split("_")[1]
                        self._open[inode] = path.open("rb"), self._folder / f"{pod}.{path.parent.name}.{path.name}"
            for inode, (source, copy) in list(self._open.items()):
                is_deleted = os.fstat(source.fileno()).st_nlink == 0
                if news := source.read():
                    with copy.open("ab") as file:
                        file.write(news)
                if is_deleted:
                    source.close()
                    del self._open[inode]

    def move_or_drop(self, job: str, folder: Path | None) -> None:
        """Move a job's logs to the folder, or drop them."""
        self.copy()
        for path in self._folder.glob(f"{job}-*"):
            if folder:
                shutil.move(path, folder / path.name)
            else:
                path.unlink()
