"""The address at which other pods reach this one. With `hostNetwork`, the host name may resolve to loopback."""

from __future__ import annotations

import socket


def address_towards(host: str) -> tuple[str, socket.AddressFamily]:
    """The address from which `host` is reached. Connecting a datagram socket sends nothing."""
    family, kind, _, _, remote = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(remote)
        return probe.getsockname()[0], family
