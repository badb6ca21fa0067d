"""Carries connections from a loopback port of the host to the API server.

A socket stays in the network in which it was made. So the hub accepts on one that `up` opened, and dials from inside.
"""

import contextlib
import socket
import threading


def start_relay(listener: socket.socket, target: tuple[str, int]) -> None:
    def accept() -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                threading.Thread(target=_relay, args=(listener.accept()[0], target), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def _relay(client: socket.socket, target: tuple[str, int]) -> None:
    with contextlib.suppress(OSError), client, socket.create_connection(target) as server:
        for side in (client, server):
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_copy, args=(server, client), daemon=True)
        replies.start()
        _copy(client, server)
        replies.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(65536):
            sink.sendall(chunk)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
