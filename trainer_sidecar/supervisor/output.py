"""The supervisor's log, and the passing on of a child's stderr."""

from __future__ import annotations

import contextlib
import os
import select
import threading
import time

_TAIL_BYTES = 3000
_CATCH_UP_SECONDS = 0.2


def log(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"rtj: {text}\n".encode(errors="replace"))


class Tee:
    """A pipe that is copied to `target`, with its last lines kept.

    It has a thread of its own, so that a slow reader of `target` holds up the child and not the supervisor.
    """

    def __init__(self, target: int) -> None:
        self._target = os.dup(target)
        self._source, self.inlet = os.pipe()
        self._readable = select.poll()
        self._readable.register(self._source, select.POLLIN)
        self._lock = threading.Lock()
        self._tail = b""
        self._ended = False
        self._copied = threading.Event()
        threading.Thread(target=self._copy, daemon=True).start()

    def close_inlet(self) -> None:
        os.close(self.inlet)

    def tail(self) -> str:
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while True:
            with self._lock:
                if self._ended or not self._readable.poll(0) or time.monotonic() > deadline:
                    return self._tail.decode(errors="replace")
            time.sleep(0.001)

    def flush(self) -> None:
        """Give the last output of an ended child a moment to get out."""
        self._copied.wait(_CATCH_UP_SECONDS)

    def _copy(self) -> None:
        waiter = select.poll()
        waiter.register(self._source, select.POLLIN)
        while not self._ended:
            waiter.poll()
            with self._lock:
                data = os.read(self._source, 65536)
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
                self._ended = not data
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(self._target, data) :]
        os.close(self._source)
        os.close(self._target)
        self._copied.set()
