"""A training session's connection to its supervisor, and its lines in the log.

`protocol/rank.py` lists the messages. Nothing here blocks training or raises into it: a job must go on even if its
supervisor has stopped reading, or is gone.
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
from trainer_sidecar.protocol.rank import Fatal, Hello, RankWarning, SaveSettings
from trainer_sidecar.protocol.timings import Scores

_MAX_MESSAGE_CHARACTERS = 2000
_REPEAT_SECONDS = 60.0
_TIMEOUT_SECONDS = 1.0  # for connecting, and for sending the last messages
_MAX_BACKLOG_BYTES = 1 << 20


class SupervisorClient:
    """Sends one session's messages and warnings. Without a supervisor it only writes to the log."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._connection: SupervisorConnection | None = None
        self._last_warned_at: dict[str, float] = {}

    def connect(self, on_settings: Callable[[SaveSettings], None]) -> None:
        """Say hello to the supervisor, if there is one. `on_settings` is then called from another thread."""
        path = os.environ.get(constants.SUPERVISOR_SOCKET_ENV)
        if not path:
            return
        attempt = os.environ.get(constants.ATTEMPT_ENV, "")
        try:
            self._connection = SupervisorConnection(
                path, Hello(int(attempt) if attempt.isdecimal() else 0, self.rank, os.getpid()), on_settings
            )
        except OSError as error:
            _print(f"Rank {self.rank} cannot reach its supervisor at {path}: {error}. Training goes on")

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    @property
    def scores(self) -> Scores | None:
        """The operator's newest straggler scores. Only the first pod's ranks get them."""
        return connection.scores if (connection := self._connection) else None

    def send(self, message: object) -> None:
        if connection := self._connection:
            connection.send(message)

    def log(self, text: str) -> None:
        """Print `text` on rank 0."""
        if self.rank == 0:
            _print(text)

    def warn(self, reason: str, message: str, *, topic: str | None = None) -> None:
        """On rank 0, print `message` and raise a warning event. Those with one `topic` come at most once a minute."""
        if self.rank != 0:
            return
        if topic is not None:
            now = time.monotonic()
            if now < self._last_warned_at.get(topic, -_REPEAT_SECONDS) + _REPEAT_SECONDS:
                return
            self._last_warned_at[topic] = now
        _print(message)
        self.send(RankWarning(reason, message[:_MAX_MESSAGE_CHARACTERS]))

    def warn_from_any_rank(self, reason: str, message: str) -> None:
        _print(f"Rank {self.rank}: {message}")
        self.send(RankWarning(reason, message[:_MAX_MESSAGE_CHARACTERS]))

    def fatal(self, reason: str, message: str) -> None:
        """Ask for the job to be failed instead of restarted. The caller then raises."""
        self.send(Fatal(reason, message[:_MAX_MESSAGE_CHARACTERS]))


def _print(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the reader of a pipe may have died of the same signal
        sys.stderr.write(f"rtj: {text}\n")
        sys.stderr.flush()


class SupervisorConnection:
    """The socket. A thread receives, and sends whatever the socket had no room for, so `send` never blocks.

    The constructor raises `OSError` if it cannot connect.
    """

    def __init__(self, path: str, hello: Hello, on_settings: Callable[[SaveSettings], None]) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.settimeout(_TIMEOUT_SECONDS)
            self._socket.connect(path)
        except OSError:
            self._socket.close()
            raise
        self._socket.setblocking(False)
        self._on_settings = on_settings
        self.scores: Scores | None = None
        self._lock = threading.Lock()
        self._backlog = bytearray()
        self._is_open = True
        self._wakeup_reader, self._wakeup_writer = os.pipe()
        self.send(hello)
        self._thread = threading.Thread(target=self._run, name="rtj-supervisor-client", daemon=True)
        self._thread.start()

    def send(self, message: object) -> None:
        line = wire.encode(message)
        with self._lock:
            if not self._is_open or len(self._backlog) >= _MAX_BACKLOG_BYTES:
                return
            was_empty = not self._backlog
            self._backlog += line
            if was_empty:
                self._flush()
                if self._backlog:
                    os.write(self._wakeup_writer, b".")

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            os.write(self._wakeup_writer, b".")
        self._thread.join(_TIMEOUT_SECONDS)
        with contextlib.suppress(OSError):
            if self._backlog:
                self._socket.settimeout(_TIMEOUT_SECONDS)
                self._socket.sendall(self._backlog, socket.MSG_NOSIGNAL)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # forked children hold the descriptor too
        self._socket.close()
        os.close(self._wakeup_writer)
        os.close(self._wakeup_reader)

    def _flush(self) -> None:
        try:
            while self._backlog:
                del self._backlog[: self._socket.send(self._backlog, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._is_open = False

    def _run(self) -> None:
        poll = select.poll()
        poll.register(self._wakeup_reader, select.POLLIN)
        received = b""
        while self._is_open:
            poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._backlog else 0))
            if self._wakeup_reader in dict(poll.poll()):
                os.read(self._wakeup_reader, 4096)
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
                received = b"?"  # so that the rest of the long line is not taken for a message
            for line in lines:
                with contextlib.suppress(wire.ProtocolError):
                    self._handle(wire.decode(line, SaveSettings, Scores))

    def _handle(self, message: object) -> None:
        if isinstance(message, SaveSettings):
            self._on_settings(message)
        elif isinstance(message, Scores):
            self.scores = message
