"""Noticing the stop signal at once, even while the main thread is inside a collective call.

Python runs a signal's handler only when the main thread is back in the interpreter, but it writes the signal's number
to the wakeup descriptor immediately. So a thread reads that descriptor, and passes other signals on to its last owner.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Collection
from typing import Any

_END = 0  # no signal has this number

_open_handlers: list[StopSignalHandler] = []
_forking = threading.local()


class StopSignalHandler:
    """Takes over the signals `numbers` until `close`. `on_signal` is called once, from a thread."""

    def __init__(self, numbers: Collection[signal.Signals], on_signal: Callable[[], None]) -> None:
        self.numbers = numbers
        self.received: int | None = None
        self._on_signal = on_signal
        self._previous_handlers: dict[int, Any] = {each: signal.getsignal(each) or signal.SIG_DFL for each in numbers}
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        for number in numbers:
            signal.signal(number, self._handle)
        self._previous_wakeup = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        _open_handlers.append(self)
        self._thread = threading.Thread(target=self._read_signals, name="rtj-signals", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._restore_previous_handlers()
        _open_handlers.remove(self)
        os.write(self._writer, bytes([_END]))
        self._thread.join(timeout=2)
        if not self._thread.is_alive():
            os.close(self._reader)
            os.close(self._writer)

    def _restore_previous_handlers(self) -> None:
        try:
            signal.set_wakeup_fd(self._previous_wakeup)
        except (OSError, ValueError):  # its owner has closed it
            signal.set_wakeup_fd(-1)
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: object) -> None:
        # Takes no lock: the thread that it interrupts may hold it.
        self.received = number
        with contextlib.suppress(OSError):  # for when a library has taken the wakeup descriptor
            os.write(self._writer, bytes([number]))

    def _read_signals(self) -> None:
        has_notified = False
        while True:
            for number in os.read(self._reader, 256):
                if number == _END:
                    return
                if number not in self.numbers:
                    with contextlib.suppress(OSError):
                        os.write(self._previous_wakeup, bytes([number]))
                elif not has_notified:
                    self.received, has_notified = number, True
                    self._on_signal()


# A forked child shares the pipe, so a signal to the child would look like one to the rank. The stop signals are blocked
# across a fork, until the child has restored the previous handlers.
def _before_fork() -> None:
    numbers = {number for handler in _open_handlers for number in handler.numbers}
    _forking.blocked = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _forking.blocked)


def _after_fork_in_child() -> None:
    while _open_handlers:
        _open_handlers.pop()._restore_previous_handlers()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
