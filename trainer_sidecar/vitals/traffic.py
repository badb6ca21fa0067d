"""The bytes that this process's TCP connections have moved. /proc counts none that go through `send` and `recv`."""

from __future__ import annotations

import ctypes
import os
import socket
import struct

_TCP_INFO = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received


class Traffic:
    def __init__(self) -> None:
        self._getsockopt = ctypes.PyDLL(None).getsockopt  # a `socket` object would take the descriptor over
        self._counts: dict[int, int] = {}

    def new_bytes(self) -> int:
        """Return how many have moved since the last call."""
        before = self._counts
        self._counts = {fd: count for fd in map(int, os.listdir("/proc/self/fd")) if (count := self._count(fd))}
        # A count that has fallen is another connection's.
        return sum(
            count - before[fd] if count >= before.get(fd, count + 1) else count for fd, count in self._counts.items()
        )

    def _count(self, fd: int) -> int:
        info, size = ctypes.create_string_buffer(_TCP_INFO.size), ctypes.c_uint(_TCP_INFO.size)
        has_failed = self._getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
        return 0 if has_failed else sum(_TCP_INFO.unpack(info.raw))
