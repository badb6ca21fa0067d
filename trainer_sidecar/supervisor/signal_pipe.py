"""A named pipe that a rank's Python makes its wake-up file, and so writes the number of each signal it handles.

Without it, a script that is signalled, saves and exits 0 would look finished.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path


class SignalPipe:
    def __init__(self, path: Path, on_signal: Callable[[int], None]) -> None:
        self.path = path
        self._on_signal = on_signal
        path.unlink(missing_ok=True)
        os.mkfifo(path)
        self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        asyncio.get_running_loop().add_reader(self._fd, self.drain)

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for number in os.read(self._fd, 4096):
                self._on_signal(number)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._fd)
        os.close(self._fd)
        self.path.unlink(missing_ok=True)
