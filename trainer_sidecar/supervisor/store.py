"""The port and the process of an attempt's torch store.

The store runs in the pod of node rank 0, in a process of its own (`bootstrap/store.py`). Every supervisor listens on a
free port ahead of time and reports it, and the operator names that port in the next attempt. So no neighbour on the
host's network can take the port, and a rank that connects early waits in the backlog instead of backing off for a
second.

A command that runs once per pod may host the store itself, or call torchrun after minutes of set-up. Meanwhile the port
stays bound, without listening. Linux then hands it to nobody else, and torch can still listen on it, since it asks for
it by number and with SO_REUSEADDR.
"""

from __future__ import annotations

import signal
import socket

from trainer_sidecar.supervisor.processes import send_signal

_MAX_REMEMBERED_PORTS = 4096


class NextStorePort:
    """The port that the pod offers. None is offered twice, so a rank of an old attempt can't reach a new store."""

    def __init__(self) -> None:
        self._offered: set[int] = set()
        self._listener = self._listen_on_new_port()

    @property
    def number(self) -> int:
        return int(self._listener.getsockname()[1])

    def take(self, number: int) -> socket.socket | None:
        """If `number` is the port on offer, return its listening socket and offer another."""
        if number != self.number:
            return None
        taken, self._listener = self._listener, self._listen_on_new_port()
        return taken

    def _listen_on_new_port(self) -> socket.socket:
        if len(self._offered) > _MAX_REMEMBERED_PORTS:
            self._offered.clear()
        while (listener := listen_on(0)).getsockname()[1] in self._offered:
            listener.close()
        self._offered.add(listener.getsockname()[1])
        return listener


class AttemptStore:
    """Holds an attempt's port until a store is started on it, and then that store's process."""

    def __init__(self, port: int, listener: socket.socket | None) -> None:
        self._port = port
        self._listener = listener
        self._reservation: socket.socket | None = None
        self._pid: int | None = None
        self._is_closed = False

    def take_listener(self) -> socket.socket:
        listener, self._listener = self._listener, None
        return listener or listen_on(self._port)

    def reserve_port(self) -> None:
        """Stop listening, so that a store of the script's own can, but keep the port bound."""
        if self._listener:
            self._reservation = socket.socket()
            self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.take_listener().close()
            self._reservation.bind(("", self._port))

    def release_port(self) -> None:
        """Give the port up, so that the script can bind it in any way."""
        for held in (self._listener, self._reservation):
            if held:
                held.close()
        self._listener = self._reservation = None

    def on_started(self, pid: int | None) -> None:
        self._pid = pid
        if self._is_closed:  # the attempt ended before the fork server answered
            self.close()

    def on_exit(self, code: int) -> None:
        self._pid = None

    def close(self) -> None:
        self._is_closed = True
        self.release_port()
        if self._pid:
            send_signal(self._pid, signal.SIGKILL)
            self._pid = None


def listen_on(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=65535)
    return socket.create_server(("", port), backlog=65535)
