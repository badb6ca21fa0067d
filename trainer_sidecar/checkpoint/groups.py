"""A further gloo group over all ranks."""

from __future__ import annotations

import ipaddress
import os
from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d

from trainer_sidecar.network import address_towards

_Gloo: Any = c10d.ProcessGroupGloo


def gloo_group(store: Any, store_host: str | None, rank: int, size: int, timeout: timedelta) -> Any:
    """A collective call."""
    options = _options_with_a_reachable_device(store_host, timeout)
    return _Gloo(store, rank, size, options or timeout)


def _options_with_a_reachable_device(store_host: str | None, timeout: timedelta) -> Any:
    """By itself gloo listens where the host name resolves to, which a job on NCCL has never had to get right."""
    if not store_host or os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    address, _ = address_towards(store_host)
    if ipaddress.ip_address(address).is_loopback:  # the store's own node may know it by another name than the rest do
        return None
    options = _Gloo._Options()
    options._devices, options._timeout = [_Gloo.create_device(hostname=address)], timeout
    return options
