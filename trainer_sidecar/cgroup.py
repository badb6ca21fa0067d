"""This container's memory cgroup. It only reads."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

SELF = Path("/proc/self")
_EVENTS = ("memory.events", "memory.oom_control")  # in version 2, and in version 1
_USE = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_RECLAIMABLE = (("active_file", "inactive_file", "slab_reclaimable"), ("total_active_file", "total_inactive_file"))
_NO_LIMIT = 1 << 62  # version 1 has no word for that


class ContainerMemory(NamedTuple):
    limit: int | None
    used: int  # without the caches that the kernel drops before it kills


class NodeMemory(NamedTuple):
    total: int
    available: int


def oom_kills(proc: Path = SELF) -> int | None:
    """How many processes the kernel has killed for want of memory, or None where that can't be known."""
    counter = _find_counter(proc)
    return _number("oom_kill", _read(counter)) if counter else None


def spare_bytes(proc: Path = SELF) -> int:
    """How much more memory this container can take, within its limit and the node's."""
    spare = node_memory(proc).available
    if counter := _find_counter(proc):
        limit_name, use_name, cache_name = _USE[_EVENTS.index(counter.name)]
        limit, use = (_read(counter.with_name(name)).strip() for name in (limit_name, use_name))
        if limit.isdecimal() and use.isdecimal():
            cache = _number(cache_name, _read(counter.with_name("memory.stat"))) or 0
            spare = min(spare, int(limit) - int(use) + cache)
    return max(spare, 0)


def node_memory(proc: Path = SELF) -> NodeMemory:
    text = _read(proc.parent / "meminfo")
    return NodeMemory(*(1024 * (_number(name, text) or 0) for name in ("MemTotal:", "MemAvailable:")))


def container_memory(proc: Path = SELF) -> ContainerMemory | None:
    if (counter := _find_counter(proc)) is None:
        return None
    version = _EVENTS.index(counter.name)
    limit, use = (_read(counter.with_name(name)).strip() for name in _USE[version][:2])
    if not use.isdecimal():
        return None
    statistics = _read(counter.with_name("memory.stat"))
    used = int(use) - sum(_number(name, statistics) or 0 for name in _RECLAIMABLE[version])
    return ContainerMemory(int(limit) if limit.isdecimal() and int(limit) < _NO_LIMIT else None, max(used, 0))


def _number(name: str, text: str) -> int | None:
    found = re.search(rf"^{name} +(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None


@functools.cache
def _find_counter(proc: Path) -> Path | None:
    """What is mounted may be another cgroup's tree, so only a folder that lists this process will do."""
    for counter in _candidates(_read(proc / "cgroup"), _read(proc / "mountinfo")):
        if _read(counter) and str(os.getpid()) in _read(counter.with_name("cgroup.procs")).split():
            return counter
    return None


def _candidates(cgroups: str, mounts: str) -> Iterator[Path]:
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


def _read(path: Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""
