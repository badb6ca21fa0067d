"""Telling the supervisor, if there is one, and the log what happens.

The rank's end of the socket to its supervisor. Nothing here blocks training or raises into it.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable

from trainer_sidecar.protocol import constants, wire
from trainer_sidecar.protocol.rank import Fatal, Hello, RankWarning, SaveSettings, Stepped, Stopping
from trainer_sidecar.protocol.timings import Scores

_MAX_MESSAGE_CHARACTERS = 2000
_REPEAT_SECONDS = 60.0


class SupervisorClient:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._link: SupervisorConnection | None = None
        self._last_said: dict[str, float] = {}

    def connect(self, on_settings: Callable[[SaveSettings], None]) -> None:
        path = os.environ.get(constants.SUPERVISOR_SOCKET_ENV)
        if not path:
            return
        attempt = os.environ.get(constants.ATTEMPT_ENV, "")
        try:
            self._link = SupervisorConnection(
                path, Hello(int(attempt) if attempt.isdecimal() else 0, self.rank, os.getpid()), on_settings
            )
        except OSError as error:
            _print(f"Rank {self.rank} cannot reach its supervisor at {path}: {error}. Training goes on")

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    @property
    def scores(self) -> Scores | None:
        """The operator's newest report. Only the first pod's ranks get it."""
        return link.scores if (link := self._link) else None

    def send(self, message: object) -> None:
        if link := self._link:
            link.send(message)

    def log(self, text: str) -> None:
        if self.rank == 0:
            _print(text)

    def warn(self, reason: str, message: str, *, topic: str | None = None) -> None:
        """Rank 0 speaks for all. Warnings with the same `topic` are sent at most once a minute."""
        if self.rank != 0:
            return
        if topic is not None:
            now = time.monotonic()
            if now < self._last_said.get(topic, -_REPEAT_SECONDS) + _REPEAT_SECONDS:
                return
            self._last_said[topic] = now
        _print(message)
        self.send(RankWarning(reason, message[:_MAX_MESSAGE_CHARACTERS]))

    def warn_from_any_rank(self, reason: str, message: str) -> None:
        _print(f"Rank {self.rank}: {message}")
        self.send(RankWarning(reason, message[:_MAX_MESSAGE_CHARACTERS]))

    def fatal(self, reason: str, message: str) -> None:
        self.send(Fatal(reason, message[:_MAX_MESSAGE_CHARACTERS]))


def _print(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the reader of a pipe may have died of the same signal
        sys.stderr.write(f"rtj: {text}\n")
        sys.stderr.flush()


_PATIENCE_SECONDS = 1.0  # for connecting, and for the last messages
_MAX_BACKLOG_BYTES = 1 << 20
# `json` would take 50 µs of every step.
_STEPPED = (
    f'{{"version":{wire.VERSION},"type":"Stepped","step":%d,"seconds":%r,"saving_seconds":%r,"sent_at":%.6f}}\n'
).encode()


class SupervisorConnection:
    """Raises `OSError` if it cannot connect. `on_settings` is called, and `scores` is set, from a thread."""

    def __init__(self, path: str, hello: Hello, on_settings: Callable[[SaveSettings], None]) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.settimeout(_PATIENCE_SECONDS)
            self._socket.connect(path)
        except OSError:
            self._socket.close()
            raise
        self._socket.setblocking(False)
        self._path, self._on_settings = path, on_settings
        self.scores: Scores | None = None
        self._lock = threading.Lock()
        self._backlog = bytearray()
        self._unsent_step = b""  # while the supervisor isn't reading, only the newest step is kept
        self._is_open = True
        self._nudged, self._nudge = os.pipe()
        self.send(hello)
        self._thread = threading.Thread(target=self._serve, name="rtj-link", daemon=True)
        self._thread.start()

    def send(self, message: object) -> None:
        if isinstance(message, Stepped):
            line = _STEPPED % (message.step, message.seconds, message.saving_seconds, time.time())
        else:
            line = wire.encode(message)
        with self._lock:
            if not self._is_open:
                return
            if not self._backlog:
                self._backlog += line
                self._flush()
                if self._backlog:
                    os.write(self._nudge, b".")
            elif isinstance(message, Stepped):
                self._unsent_step = line
            elif len(self._backlog) < _MAX_BACKLOG_BYTES:
                self._backlog += self._unsent_step + line
                self._unsent_step = b""
        if isinstance(message, Stopping):
            self._knock()

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            os.write(self._nudge, b".")
        self._thread.join(_PATIENCE_SECONDS)
        with contextlib.suppress(OSError):
            if rest := self._backlog + self._unsent_step:
                self._socket.settimeout(_PATIENCE_SECONDS)
                self._socket.sendall(rest, socket.MSG_NOSIGNAL)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # forked children hold the descriptor too
        self._socket.close()
        os.close(self._nudge)
        os.close(self._nudged)

    def _knock(self) -> None:
        """The operator must hear who got the signal before it hears of another pod's exit."""
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as door:
            door.setblocking(False)
            door.connect(self._path)

    def _flush(self) -> None:
        try:
            while self._backlog:
                del self._backlog[: self._socket.send(self._backlog, socket.MSG_NOSIGNAL)]
                if not self._backlog and self._unsent_step:
                    self._backlog += self._unsent_step
                    self._unsent_step = b""
        except BlockingIOError:
            pass
        except OSError:
            self._is_open = False

    def _serve(self) -> None:
        poll = select.poll()
        poll.register(self._nudged, select.POLLIN)
        received = b""
        while self._is_open:
            poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._backlog else 0))
            if self._nudged in dict(poll.poll()):
                os.read(self._nudged, 4096)
            with self._lock:
                self._flush()
            try:
                chunk = self._socket.recv(65536)
            except BlockingIOError:
                continue
            except OSError:
                chunk = b""
            if not chunk:
                self._is_open = False
            *lines, received = (received + chunk).split(b"\n")
            if len(received) > wire.MAX_MESSAGE_BYTES:
                received = b"?"  # so that the rest of the line is no message either
            for line in lines:
                with contextlib.suppress(wire.ProtocolError):  # a newer supervisor may say more than we know
                    self._hear(wire.decode(line, SaveSettings, Scores))

    def _hear(self, message: object) -> None:
        if isinstance(message, SaveSettings):
            self._on_settings(message)
        elif isinstance(message, Scores):
            self.scores = message
