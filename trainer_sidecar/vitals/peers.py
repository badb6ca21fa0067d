"""Signs that this process works with other pods without a default process group that reaches them."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import struct
import sys
from collections.abc import Iterator

# They exchange data over connections of their own.
_LIBRARIES = ("horovod", "mpi4py.MPI", "torch_xla", "torchft", "hivemind", "byteps")
_ESTABLISHED = "01"


def has_own_transport() -> bool:
    rpc = sys.modules.get("torch._C._distributed_rpc")
    return any(name in sys.modules for name in _LIBRARIES) or bool(rpc and rpc._is_current_rpc_agent_set())


def is_connected_to(address: str) -> bool:
    """Say whether this process has a TCP connection to that IP address, from another one."""
    wanted = ipaddress.ip_address(address)
    own = set(_descriptors())
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/self/net/{table}") as file:
            for row in map(str.split, file):
                is_ours = row[3] == _ESTABLISHED and f"socket:[{row[9]}]" in own
                if is_ours and _address(row[2]) == wanted != _address(row[1]):
                    return True
    return False


def _descriptors() -> Iterator[str]:
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/self/fd/{fd}")


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The kernel prints each word of an address in the host's byte order."""
    digits = text.partition(":")[0]
    packed = b"".join(struct.pack("=I", int(digits[at : at + 8], 16)) for at in range(0, len(digits), 8))
    address = ipaddress.ip_address(packed)
    return getattr(address, "ipv4_mapped", None) or address
