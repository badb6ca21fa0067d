"""How many processes the kernel has killed for want of memory in this container's cgroup. It only reads."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_SELF = Path("/proc/self")


def oom_kills(proc: Path = _SELF) -> int | None:
    """Return None where that can't be known."""
    counter = _find_counter(proc)
    found = re.search(r"^oom_kill (\d+)$", _read(counter), re.MULTILINE) if counter else None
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
        return path.read_text(errors="replace")
    except OSError:
        return ""
