"""Hosts one attempt's torch store on a socket that is already listening, until the supervisor kills it."""

from __future__ import annotations

import signal
import socket
import sys
from typing import NoReturn


def host(fd: int) -> NoReturn:
    try:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]
    except ImportError:
        sys.exit(0)  # without torch the ranks have no use for a store, and may want the port
    listener = socket.socket(fileno=fd)
    port = listener.getsockname()[1]
    _store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    while True:
        signal.pause()


if __name__ == "__main__":
    host(int(sys.argv[1]))
