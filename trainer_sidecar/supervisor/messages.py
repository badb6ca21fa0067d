"""What ranks inherit from torchrun besides its environment: the work of `ulimit`, `umask`, `taskset` and `nice`.

Between the supervisor and its own helpers in the trainer container: the fork server and the hooks.
"""

from __future__ import annotations

import contextlib
import os
import resource
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainer_sidecar.protocol.wire import encode

_LIMITS = [name for name in dir(resource) if name.startswith("RLIMIT_")]
_UNLIMITED_FROM = 2**53  # a message holds no larger number


@dataclass(frozen=True)
class ProcessAttributes:
    """What is left at its default stays as it is."""

    limits: dict[str, tuple[int, ...]] = field(default_factory=dict)
    umask: int | None = None
    cpus: tuple[int, ...] = ()
    niceness: int | None = None

    def beyond(self, base: ProcessAttributes) -> ProcessAttributes:
        return ProcessAttributes(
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


def own_attributes() -> ProcessAttributes:
    limits = {
        name: tuple(each if abs(each) < _UNLIMITED_FROM else -1 for each in resource.getrlimit(getattr(resource, name)))
        for name in _LIMITS
    }
    os.umask(umask := os.umask(0o077))
    return ProcessAttributes(limits, umask, tuple(sorted(os.sched_getaffinity(0))), os.getpriority(os.PRIO_PROCESS, 0))


MAX_LINE_BYTES = 4 * 1024 * 1024  # a hand-off carries a whole environment


@dataclass(frozen=True)
class Handoff:
    """A call of torchrun, or a rank that MPI has launched, with its stdout and stderr. It blocks until `Release`."""

    argv: tuple[str, ...]
    env: dict[str, str]
    cwd: str
    nproc: int
    role: str
    python: str
    cpus: tuple[int, ...] = ()  # to which MPI has bound the rank
    virtual_local_rank: bool = False  # torchrun's option: each rank sees its own GPU alone
    rank_cpus: tuple[tuple[int, ...], ...] = ()  # by local rank, from torchrun's `--numa-binding`
    inheritance: ProcessAttributes = field(default_factory=ProcessAttributes)


@dataclass(frozen=True)
class Release:
    """Go on: training has finished on every pod, or it is too late for a `pod.FalseStart`."""


@dataclass(frozen=True)
class Warm:
    """The fork server has done its imports, and its canary lived."""

    variables: tuple[str, ...] = ()  # that the imports read
    files: tuple[str, ...] = ()  # that they loaded


@dataclass(frozen=True)
class Cold:
    """Forked ranks would not behave as fresh ones do."""

    reason: str


@dataclass(frozen=True)
class ForkRank:
    """Comes with the rank's stdout and stderr. `env` holds only what differs from the fork server's."""

    argv: tuple[str, ...]
    env: dict[str, str]
    cwd: str  # the command may have made the folder anew
    unset: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class ForkStore:
    """Comes with the listening socket."""


@dataclass(frozen=True)
class Forked:
    pid: int


@dataclass(frozen=True)
class Exited:
    pid: int
    status: int  # as from waitpid


def send(connection: socket.socket, message: object, fds: Sequence[int] = ()) -> None:
    """Send on a blocking socket, with open files attached."""
    data = encode(message)
    if fds:
        data = data[socket.send_fds(connection, [data], fds) :]
    if data:
        connection.sendall(data)


def ask(path: str, message: object) -> None:
    """Tell the supervisor, and wait for `Release`. It may kill this process instead."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(None)  # whatever the script's default
        connection.connect(path)
        send(connection, message)
        connection.recv(4096)
