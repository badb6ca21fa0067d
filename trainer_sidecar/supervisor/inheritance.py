"""What ranks inherit from torchrun besides its environment: the work of `ulimit`, `umask`, `taskset` and `nice`."""

from __future__ import annotations

import contextlib
import os
import resource
from dataclasses import dataclass, field

_LIMITS = [name for name in dir(resource) if name.startswith("RLIMIT_")]
_UNLIMITED_FROM = 2**53  # a message holds no larger number


@dataclass(frozen=True)
class Inheritance:
    """What is left at its default stays as it is."""

    limits: dict[str, tuple[int, ...]] = field(default_factory=dict)
    umask: int | None = None
    cpus: tuple[int, ...] = ()
    niceness: int | None = None

    def beyond(self, base: Inheritance) -> Inheritance:
        return Inheritance(
            {name: limit for name, limit in self.limits.items() if limit != base.limits.get(name)},
            None if self.umask == base.umask else self.umask,
            () if self.cpus == base.cpus else self.cpus,
            None if self.niceness == base.niceness else self.niceness,
        )

    def apply(self) -> None:
        """Call this in the new process. What only a more privileged one could do is left undone."""
        for name, (soft, hard) in self.limits.items():
            with contextlib.suppress(OSError, ValueError, AttributeError):
                resource.setrlimit(getattr(resource, name), (soft, hard))
        if self.umask is not None:
            os.umask(self.umask)
        with contextlib.suppress(OSError):
            if self.cpus:
                os.sched_setaffinity(0, self.cpus)
        with contextlib.suppress(OSError):
            if self.niceness is not None:
                os.setpriority(os.PRIO_PROCESS, 0, self.niceness)


def of_this_process() -> Inheritance:
    limits = {
        name: tuple(each if abs(each) < _UNLIMITED_FROM else -1 for each in resource.getrlimit(getattr(resource, name)))
        for name in _LIMITS
    }
    os.umask(umask := os.umask(0o077))
    return Inheritance(limits, umask, tuple(sorted(os.sched_getaffinity(0))), os.getpriority(os.PRIO_PROCESS, 0))
