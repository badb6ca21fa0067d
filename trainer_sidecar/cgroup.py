"""Reads this container's memory cgroup, of version 1 or 2: its limit, its use and its count of OOM kills.

The cgroup is found through /proc/self/cgroup and /proc/self/mountinfo. `proc` stands for /proc/self, so that tests can
use files of their own.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from trainer_sidecar.procfs import read_text

SELF = Path("/proc/self")
_EVENTS = ("memory.events", "memory.oom_control")  # in version 2, and in version 1
_USE = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_RECLAIMABLE = (("active_file", "inactive_file", "slab_reclaimable"), ("total_active_file", "total_inactive_file"))
_NO_LIMIT = 1 << 62  # version 1 shows "no limit" as a number above this


class ContainerMemory(NamedTuple):
    limit: int | None
    used: int  # without the caches that the kernel drops before it kills


class NodeMemory(NamedTuple):
    total: int
    available: int


def oom_kills(proc: Path = SELF) -> int | None:
    """Return the container's count of OOM kills, or None if it can't be read."""
    events = _find_events_file(proc)
    return _number("oom_kill", read_text(events)) if events else None


def spare_bytes(proc: Path = SELF) -> int:
    """Return how much more memory this container can take, within its limit and the node's."""
    spare = node_memory(proc).available
    if events := _find_events_file(proc):
        limit_name, use_name, cache_name = _USE[_EVENTS.index(events.name)]
        limit, use = (read_text(events.with_name(name)).strip() for name in (limit_name, use_name))
        if limit.isdecimal() and use.isdecimal():
            cache = _number(cache_name, read_text(events.with_name("memory.stat"))) or 0
            spare = min(spare, int(limit) - int(use) + cache)
    return max(spare, 0)


def node_memory(proc: Path = SELF) -> NodeMemory:
    text = read_text(proc.parent / "meminfo")
    return NodeMemory(*(1024 * (_number(name, text) or 0) for name in ("MemTotal:", "MemAvailable:")))


def container_memory(proc: Path = SELF) -> ContainerMemory | None:
    if (events := _find_events_file(proc)) is None:
        return None
    version = _EVENTS.index(events.name)
    limit, use = (read_text(events.with_name(name)).strip() for name in _USE[version][:2])
    if not use.isdecimal():
        return None
    statistics = read_text(events.with_name("memory.stat"))
    used = int(use) - sum(_number(name, statistics) or 0 for name in _RECLAIMABLE[version])
    return ContainerMemory(int(limit) if limit.isdecimal() and int(limit) < _NO_LIMIT else None, max(used, 0))


def _number(name: str, text: str) -> int | None:
    found = re.search(rf"^{name} +(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None


@functools.cache
def _find_events_file(proc: Path) -> Path | None:
    """Return the file that counts OOM kills. Another cgroup may be mounted, so its folder must list this process."""
    for events in _candidate_events_files(read_text(proc / "cgroup"), read_text(proc / "mountinfo")):
        if read_text(events) and str(os.getpid()) in read_text(events.with_name("cgroup.procs")).split():
            return events
    return None


def _candidate_events_files(cgroups: str, mounts: str) -> Iterator[Path]:
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", cgroups, re.MULTILINE):
        for root, mount, kind, options in re.findall(
            r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", mounts, re.MULTILINE
        ):
            if kind == "cgroup2" and not controllers:
                name = "memory.events"
            elif "memory" in controllers.split(",") and "memory" in options.split(","):
                name = "memory.oom_control"
            else:
                continue
            if PurePosixPath(path).is_relative_to(root):
                yield Path(mount, PurePosixPath(path).relative_to(root), name)
