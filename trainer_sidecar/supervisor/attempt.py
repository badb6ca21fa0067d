"""The port of the next attempt's store."""

from __future__ import annotations

import socket


class StorePort:
    """A port that is listening before the operator hears of it.

    So it can't be taken by a neighbour on the host's network, and a rank that dials early waits in the backlog instead
    of backing off for a second. No port is offered twice, so a rank of an old attempt can't reach a new store.
    """

    def __init__(self) -> None:
        self._offered: set[int] = set()
        self._listener = self._fresh()

    @property
    def number(self) -> int:
        return int(self._listener.getsockname()[1])

    def take(self, number: int) -> socket.socket | None:
        if number != self.number:
            return None
        taken, self._listener = self._listener, self._fresh()
        return taken

    def _fresh(self) -> socket.socket:
        if len(self._offered) > 4096:
            self._offered.clear()
        while (listener := listen_on(0)).getsockname()[1] in self._offered:
            listener.close()
        self._offered.add(listener.getsockname()[1])
        return listener


def listen_on(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=65535)
    return socket.create_server(("", port), backlog=65535)
