"""How the two ends of a snapshot's connection show each other that they hold the secret of that port.

The receiver made the secret, and it is good for one connection, so neither proof needs a nonce. The sender needs one
too: by the time it dials, its peer may be dead and the address another job's.

A rank's two connections: on one it sends its pieces, and on the other it takes in a guest's.

The port takes one connection, after `greeting`. No piece is ever read out of it.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import selectors
import socket
import threading
from typing import NamedTuple

from trainer_sidecar.distributed.control_group import address_towards
from trainer_sidecar.distributed.safe_pickle import allow_unpickling
from trainer_sidecar.protocol import snapshot_slots
from trainer_sidecar.protocol.snapshot_memory import SnapshotTooLargeError
from trainer_sidecar.protocol.snapshot_slots import HEADER_BYTES, ShardHeader, SlotPair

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


_STALL_SECONDS = 60.0


@allow_unpickling
class ReceiverAddress(NamedTuple):
    host: str
    port: int
    secret: bytes


class ReplicaReceiver:
    def __init__(self) -> None:
        host, family = address_towards(os.environ.get("MASTER_ADDR", "localhost"))
        self._listener = socket.create_server((host, 0), family=family)
        self._connection: socket.socket | None = None
        self._is_closed = False
        self.address = ReceiverAddress(host, self._listener.getsockname()[1], new_secret())

    def start(self, pair: SlotPair) -> None:
        threading.Thread(target=self._serve, args=(pair,), name="rtj-guest", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        for each in filter(None, (self._listener, self._connection)):
            _hang_up(each)

    def _serve(self, pair: SlotPair) -> None:
        with (
            contextlib.closing(self),
            contextlib.suppress(OSError, SnapshotTooLargeError, snapshot_slots.SnapshotsFreedError),
        ):  # the sender says so
            self._connection = connection = admit(self._listener, self.address.secret)
            _hang_up(self._listener)
            start = memoryview(bytearray(HEADER_BYTES))
            while not self._is_closed and (header := ShardHeader.decode(bytes(_fill(connection, start)))):
                if not pair.has_room(header.length):
                    pair.make_room(header.length)
                with snapshot_slots.in_use(pair.older.path):
                    _fill(connection, pair.take_older().body[: header.length])
                    pair.commit(header)


class ReplicaSender:
    def __init__(self, address: ReceiverAddress) -> None:
        self._address = address
        self._connection: socket.socket | None = None

    def send(self, header: ShardHeader, body: memoryview) -> None:
        if self._connection is None:
            self._connection = socket.create_connection(self._address[:2], _STALL_SECONDS)
            try:
                self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                introduce(self._connection, self._address.secret)
            except OSError:
                self.close()  # so that no later piece goes to whoever that was
                raise
        self._connection.sendall(header.encode(), socket.MSG_NOSIGNAL | socket.MSG_MORE)
        while body:  # the timeout of `sendall` would be for the whole
            body = body[self._connection.send(body, socket.MSG_NOSIGNAL) :]

    def close(self) -> None:
        if self._connection:
            _hang_up(self._connection)


def _fill(connection: socket.socket, buffer: memoryview) -> memoryview:
    rest = buffer
    while rest:
        if not (count := connection.recv_into(rest, min(len(rest), 1 << 30), socket.MSG_WAITALL)):
            raise ConnectionResetError
        rest = rest[count:]
    return buffer


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # which wakes its thread, and holds for a loader's workers too
    connection.close()
