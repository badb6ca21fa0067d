"""A rank's two connections: on one it sends its pieces, and on the other it takes in a guest's.

The port takes one connection, after `greeting`. No piece is ever read out of it.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from typing import NamedTuple

from trainer_sidecar.checkpoint.parcels import carried
from trainer_sidecar.network import address_towards
from trainer_sidecar.snapshots import freeing, greeting
from trainer_sidecar.snapshots.home import NoRoom
from trainer_sidecar.snapshots.slots import HEADER_BYTES, Header, Pair

_STALL_SECONDS = 60.0


@carried
class Address(NamedTuple):
    host: str
    port: int
    secret: bytes


class Inlet:
    def __init__(self) -> None:
        host, family = address_towards(os.environ.get("MASTER_ADDR", "localhost"))
        self._listener = socket.create_server((host, 0), family=family)
        self._connection: socket.socket | None = None
        self._is_closed = False
        self.address = Address(host, self._listener.getsockname()[1], greeting.new_secret())

    def start(self, pair: Pair) -> None:
        threading.Thread(target=self._serve, args=(pair,), name="rtj-guest", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        for each in filter(None, (self._listener, self._connection)):
            _hang_up(each)

    def _serve(self, pair: Pair) -> None:
        with contextlib.closing(self), contextlib.suppress(OSError, NoRoom, freeing.Freed):  # the sender says so
            self._connection = connection = greeting.admit(self._listener, self.address.secret)
            _hang_up(self._listener)
            start = memoryview(bytearray(HEADER_BYTES))
            while not self._is_closed and (header := Header.decode(bytes(_fill(connection, start)))):
                if not pair.has_room(header.length):
                    pair.make_room(header.length)
                with freeing.in_use(pair.older.path):
                    _fill(connection, pair.take_older().body[: header.length])
                    pair.commit(header)


class Outlet:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._connection: socket.socket | None = None

    def send(self, header: Header, body: memoryview) -> None:
        if self._connection is None:
            self._connection = socket.create_connection(self._address[:2], _STALL_SECONDS)
            try:
                self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                greeting.introduce(self._connection, self._address.secret)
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
