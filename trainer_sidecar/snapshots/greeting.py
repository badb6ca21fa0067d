"""How the two ends of a snapshot's connection show each other that they hold the secret of that port.

The receiver made the secret, and it is good for one connection, so neither proof needs a nonce. The sender needs one
too: by the time it dials, its peer may be dead and the address another job's.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import selectors
import socket

_BYTES = 32
_MAX_STRANGERS = 64
_LOOK_SECONDS = 1.0  # closing the listener need not wake a wait for it


def new_secret() -> bytes:
    return os.urandom(_BYTES)


def introduce(connection: socket.socket, secret: bytes) -> None:
    """Raise `OSError` unless pieces may be sent."""
    connection.sendall(_proof(secret, b"sender"), socket.MSG_NOSIGNAL)
    answer = b""
    while len(answer) < _BYTES and (more := connection.recv(_BYTES - len(answer))):
        answer += more
    if not hmac.compare_digest(answer, _proof(secret, b"receiver")):
        raise ConnectionRefusedError("the peer's address is not the peer's")


def admit(listener: socket.socket, secret: bytes) -> socket.socket:
    """Return the sender's connection. All callers are heard at once, so a silent one holds nobody up."""
    heard: dict[socket.socket, bytes] = {}  # the oldest first

    def forget(connection: socket.socket) -> socket.socket:
        selector.unregister(connection)
        del heard[connection]
        return connection

    def turn_all_away() -> None:
        for each in heard:
            each.close()

    with selectors.PollSelector() as selector, contextlib.ExitStack() as cleanup:
        cleanup.callback(turn_all_away)
        listener.setblocking(False)
        with contextlib.suppress(ValueError):  # it is closed already
            selector.register(listener, selectors.EVENT_READ)
        while listener.fileno() >= 0:
            ready = {key.fileobj for key, _ in selector.select(_LOOK_SECONDS)}
            for connection in [each for each in heard if each in ready]:
                more = _receive(connection, _BYTES - len(heard[connection]))
                said = heard[connection] = heard[connection] + more
                if not more or len(said) == _BYTES:
                    if _is_sender(forget(connection), said, secret):
                        return connection
                    connection.close()
            if listener in ready:
                with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
                    connection = listener.accept()[0]
                    connection.settimeout(None)  # whatever default the script has set
                    heard[connection] = b""
                    selector.register(connection, selectors.EVENT_READ)
            if len(heard) > _MAX_STRANGERS:
                forget(next(iter(heard))).close()
    raise ConnectionAbortedError("the port was closed")


def _receive(connection: socket.socket, most_bytes: int) -> bytes:
    try:
        return connection.recv(most_bytes, socket.MSG_DONTWAIT)
    except OSError:
        return b""


def _is_sender(connection: socket.socket, said: bytes, secret: bytes) -> bool:
    if hmac.compare_digest(said, _proof(secret, b"sender")):
        with contextlib.suppress(OSError):  # the first read will show it
            connection.sendall(_proof(secret, b"receiver"), socket.MSG_NOSIGNAL)
        return True
    return False


def _proof(secret: bytes, role: bytes) -> bytes:
    return hmac.digest(secret, role, "sha256")
