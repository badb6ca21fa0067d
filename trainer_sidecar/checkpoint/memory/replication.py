"""Sends each shard to a peer rank on another node, over one TCP connection, so that it survives the loss of its pod.

Each rank has a `ReplicaSender` to one peer and a `ReplicaReceiver` for another. A receiver's port takes one
connection, and no shard is ever read out of it: restores use the control group.

Both ends first prove that they hold the secret which the receiver made, and which reached the sender over the control
group. The sender needs that proof too, since by the time it connects, its peer may be dead and the address another
job's. A secret is good for one connection, so neither proof needs a nonce.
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
from trainer_sidecar.protocol.snapshot_slots import HEADER_BYTES, ShardHeader, SlotPair, SnapshotsFreedError

_SECRET_BYTES = 32  # a proof has as many
_MAX_UNAUTHENTICATED = 64
_POLL_SECONDS = 1.0  # on some kernels, shutting a listener down doesn't wake a wait for it
_STALL_SECONDS = 60.0


@allow_unpickling
class ReceiverAddress(NamedTuple):
    host: str
    port: int
    secret: bytes


class ReplicaReceiver:
    """Listens from the time it is made. After `start`, a thread writes the peer's shards into a pair of slots."""

    def __init__(self) -> None:
        host, family = address_towards(os.environ.get("MASTER_ADDR", "localhost"))
        self._listener = socket.create_server((host, 0), family=family)
        self._connection: socket.socket | None = None
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self.address = ReceiverAddress(host, self._listener.getsockname()[1], os.urandom(_SECRET_BYTES))

    def start(self, slots: SlotPair) -> None:
        self._thread = threading.Thread(target=self._receive, args=(slots,), name="rtj-replica", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop receiving, without waiting. The thread closes the sockets and unmaps the slots as it ends."""
        self._is_closed = True
        for each in filter(None, (self._listener, self._connection)):
            _shut_down(each)
        if self._thread is None:
            self._listener.close()

    def join(self, timeout_seconds: float) -> bool:
        """After `close`, wait for the thread, and return whether it has ended."""
        if self._thread:
            self._thread.join(timeout_seconds)
        return not (self._thread and self._thread.is_alive())

    def _receive(self, slots: SlotPair) -> None:
        try:
            self._connection = connection = self._accept_sender()
            _close(self._listener)
            head = memoryview(bytearray(HEADER_BYTES))
            while not self._is_closed and (header := ShardHeader.decode(bytes(_receive_into(connection, head)))):
                if not slots.has_room(header.length):
                    slots.make_room(header.length)
                with snapshot_slots.locked(slots.older.path):
                    _receive_into(connection, slots.unseal_older().body[: header.length])
                    slots.commit(header)
        except (OSError, SnapshotTooLargeError, SnapshotsFreedError):
            pass  # the sender warns when its connection ends
        finally:
            for each in filter(None, (self._listener, self._connection)):
                _close(each)

    def _accept_sender(self) -> socket.socket:
        """Return the first connection with a valid proof. All are read at once, so a silent one holds nobody up."""
        listener = self._listener
        pending: dict[socket.socket, bytes] = {}  # what each has sent so far, the oldest first

        def stop_reading(connection: socket.socket) -> socket.socket:
            selector.unregister(connection)
            del pending[connection]
            return connection

        def close_pending() -> None:
            for each in pending:
                each.close()

        with selectors.PollSelector() as selector, contextlib.ExitStack() as cleanup:
            cleanup.callback(close_pending)
            listener.setblocking(False)
            selector.register(listener, selectors.EVENT_READ)
            while not self._is_closed:
                ready = {key.fileobj for key, _ in selector.select(_POLL_SECONDS)}
                for connection in [each for each in pending if each in ready]:
                    more = _receive_available(connection, _SECRET_BYTES - len(pending[connection]))
                    proof = pending[connection] = pending[connection] + more
                    if not more or len(proof) == _SECRET_BYTES:
                        if _authenticate_sender(stop_reading(connection), proof, self.address.secret):
                            return connection
                        connection.close()
                if listener in ready:
                    with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
                        connection = listener.accept()[0]
                        connection.settimeout(None)  # whatever default the script has set
                        pending[connection] = b""
                        selector.register(connection, selectors.EVENT_READ)
                if len(pending) > _MAX_UNAUTHENTICATED:
                    stop_reading(next(iter(pending))).close()
        raise ConnectionAbortedError("the port was closed")


class ReplicaSender:
    """Connects at the first `send`. `close` may come from another thread, and makes a blocked `send` raise."""

    def __init__(self, address: ReceiverAddress) -> None:
        self._address = address
        self._connection: socket.socket | None = None
        self._is_closed = False

    def send(self, header: ShardHeader, body: memoryview) -> None:
        """Raises `OSError` if the peer is gone, has no room, or takes nothing for a minute."""
        connection = self._connection or self._connect()
        connection.sendall(header.encode(), socket.MSG_NOSIGNAL | socket.MSG_MORE)
        while body:  # the timeout of `sendall` would be for the whole body
            body = body[connection.send(body, socket.MSG_NOSIGNAL) :]

    def close(self) -> None:
        self._is_closed = True
        if self._connection:
            _close(self._connection)

    def _connect(self) -> socket.socket:
        host, port, secret = self._address
        # Not `create_connection`, which would leave `close` no socket to interrupt.
        self._connection = connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        try:
            if self._is_closed:
                raise ConnectionAbortedError("the sender was closed")
            connection.settimeout(_STALL_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.connect((host, port))
            _authenticate_receiver(connection, secret)
        except OSError:
            self.close()  # so that no later shard goes to whoever that was
            raise
        return connection


def _authenticate_receiver(connection: socket.socket, secret: bytes) -> None:
    """Send the sender's proof, and raise `OSError` unless the receiver answers with its own."""
    connection.sendall(_proof(secret, b"sender"), socket.MSG_NOSIGNAL)
    answer = b""
    while len(answer) < _SECRET_BYTES and (more := connection.recv(_SECRET_BYTES - len(answer))):
        answer += more
    if not hmac.compare_digest(answer, _proof(secret, b"receiver")):
        raise ConnectionRefusedError("something other than the peer listens at its address")


def _authenticate_sender(connection: socket.socket, proof: bytes, secret: bytes) -> bool:
    """Return whether `proof` is valid, and if so answer with the receiver's."""
    if not hmac.compare_digest(proof, _proof(secret, b"sender")):
        return False
    with contextlib.suppress(OSError):  # the first read will fail too
        connection.sendall(_proof(secret, b"receiver"), socket.MSG_NOSIGNAL)
    return True


def _proof(secret: bytes, role: bytes) -> bytes:
    return hmac.digest(secret, role, "sha256")


def _receive_available(connection: socket.socket, max_bytes: int) -> bytes:
    try:
        return connection.recv(max_bytes, socket.MSG_DONTWAIT)
    except OSError:
        return b""


def _receive_into(connection: socket.socket, buffer: memoryview) -> memoryview:
    rest = buffer
    while rest:
        if not (count := connection.recv_into(rest, min(len(rest), 1 << 30), socket.MSG_WAITALL)):
            raise ConnectionResetError
        rest = rest[count:]
    return buffer


def _shut_down(connection: socket.socket) -> None:
    """Unlike closing, this wakes a blocked thread, and also ends the copies that a loader's workers have inherited."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _close(connection: socket.socket) -> None:
    _shut_down(connection)
    connection.close()
