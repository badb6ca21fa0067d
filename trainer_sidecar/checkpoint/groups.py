"""A further gloo group over all ranks, which costs nothing while it is idle.

The thread of a gloo device wakes a hundred times a second. Where CPUs train, a second one takes 0.1% from them.
"""

from __future__ import annotations

import ipaddress
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from trainer_sidecar.network import address_towards

_Gloo: Any = c10d.ProcessGroupGloo
# With these, a device tells connections apart by rank alone. With the first, a group that ends also shuts it down.
_ONE_GROUP_PER_DEVICE = ("TORCH_GLOO_LAZY_INIT", "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER")


def gloo_group(store: Any, store_host: str | None, rank: int, size: int, timeout: timedelta) -> Any:
    """A collective call. Its connections are its own, so ranks need not agree on whether they share a device."""
    options = _options_with_the_scripts_devices(timeout) or _options_with_a_reachable_device(store_host, timeout)
    return _Gloo(store, rank, size, options or timeout)


def _options_with_the_scripts_devices(timeout: timedelta) -> Any:
    if any(name in os.environ for name in _ONE_GROUP_PER_DEVICE):
        return None
    try:
        backend: Any = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
        options = _Gloo._Options()
        options._devices, options._threads = backend.options._devices, backend.options._threads
        options._timeout = timeout
    except (AttributeError, RuntimeError):  # the script's group has no gloo, or this private API has changed
        return None
    return options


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
