"""The supervisor's end of a Unix socket, which carries lines of JSON and open file descriptors.

Its peers are the ranks, the fork server and the sidecar. They run other people's code or may die at any moment, so a
message that is invalid is ignored, and a peer that exceeds a limit is disconnected.
"""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trainer_sidecar.protocol.wire import ProtocolError, decode
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.output import log

_MAX_FILES = 64  # received, and not yet taken
_SEND_TIMEOUT_SECONDS = 2.0


class Channel:
    """Calls `on_message` for each message of an `expected` type, and `on_close` once, when either side has closed."""

    def __init__(
        self,
        connection: socket.socket,
        expected: Sequence[type],
        on_message: Callable[[Channel, Any], None],
        on_close: Callable[[Channel], None],
    ) -> None:
        self._connection = connection
        self._expected = expected
        self._on_message = on_message
        self._on_close = on_close
        self._received = b""
        self._fds: list[int] = []
        self.closed = False
        connection.setblocking(False)
        asyncio.get_running_loop().add_reader(connection, self.drain)

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """Send `message`. A peer that has stopped reading is disconnected, so that it can't block the supervisor."""
        if self.closed:
            return
        try:
            self._connection.settimeout(_SEND_TIMEOUT_SECONDS)
            messages.send(self._connection, message, fds)
        except TimeoutError:
            self.close()
        except OSError:
            pass  # the peer is gone, which `drain` will find once it has read the peer's last messages
        finally:
            if not self.closed:
                self._connection.setblocking(False)

    def take_fds(self) -> list[int]:
        """Return the descriptors that have been received. The caller must close them."""
        fds, self._fds = self._fds, []
        return fds

    def drain(self) -> None:
        """Handle every message that has arrived. The event loop calls this, as may code that can't wait for it."""
        while not self.closed:
            try:
                data, fds, _, _ = socket.recv_fds(self._connection, 65536, 4)
            except BlockingIOError:
                return
            except OSError:
                data, fds = b"", []
            for fd in fds:
                os.set_inheritable(fd, False)
            self._fds += fds
            *lines, self._received = (self._received + data).split(b"\n")
            if max(map(len, (*lines, self._received))) > messages.MAX_LINE_BYTES or len(self._fds) > _MAX_FILES:
                log(f"hung up on a message beyond the limits of {messages.MAX_LINE_BYTES} bytes and {_MAX_FILES} files")
                data = b""
            if not data:
                self.close()
                return
            for line in lines:
                try:
                    message: object = decode(line, *self._expected)
                except ProtocolError as error:
                    log(f"ignored a message: {error}")
                else:
                    self._on_message(self, message)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        asyncio.get_running_loop().remove_reader(self._connection)
        self._connection.close()
        for fd in self.take_fds():
            os.close(fd)
        self._on_close(self)


def listen(path: Path, on_connection: Callable[[socket.socket], None]) -> None:
    """Accept connections on the Unix socket `path`, for as long as the event loop runs."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o666)  # the command may switch user
    listener.listen(128)
    asyncio.get_running_loop().add_reader(listener, lambda: on_connection(listener.accept()[0]))
