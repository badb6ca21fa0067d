"""The messages between the supervisor and `bootstrap/`: the fork server, and the hooks in the user's Python.

Both ends are in one container and of one release, so these may change freely. The user's processes import this module,
so it must not import asyncio.
"""

from __future__ import annotations

import contextlib
import os
import resource
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainer_sidecar.protocol.wire import encode

MAX_LINE_BYTES = 4 * 1024 * 1024  # a `Handoff` carries a whole environment

_LIMITS = [name for name in dir(resource) if name.startswith("RLIMIT_")]
_UNLIMITED_FROM = 2**53  # a message holds no larger number


@dataclass(frozen=True)
class ProcessAttributes:
    """What ranks inherit from torchrun besides its environment: what `ulimit`, `umask`, `taskset` and `nice` set.

    `apply` does not touch an attribute that has its default here.
    """

    limits: dict[str, tuple[int, ...]] = field(default_factory=dict)
    umask: int | None = None
    cpus: tuple[int, ...] = ()
    niceness: int | None = None

    def changed_from(self, base: ProcessAttributes) -> ProcessAttributes:
        return ProcessAttributes(
            {name: limit for name, limit in self.limits.items() if limit != base.limits.get(name)},
            None if self.umask == base.umask else self.umask,
            () if self.cpus == base.cpus else self.cpus,
            None if self.niceness == base.niceness else self.niceness,
        )

    def apply(self) -> None:
        """Set the attributes on this process, except those that it lacks the privilege to set."""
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


@dataclass(frozen=True)
class Handoff:
    """A call of torchrun, or a rank that MPI has launched, for the supervisor to run.

    The sender attaches its stdout and stderr, and blocks until `Release`.
    """

    argv: tuple[str, ...]
    env: dict[str, str]
    cwd: str
    nproc: int
    role: str
    python: str
    cpus: tuple[int, ...] = ()  # the CPUs to which MPI has bound the rank
    virtual_local_rank: bool = False  # torchrun's option: each rank sees its own GPU alone
    rank_cpus: tuple[tuple[int, ...], ...] = ()  # by local rank, from torchrun's `--numa-binding`
    attributes: ProcessAttributes = field(default_factory=ProcessAttributes)


@dataclass(frozen=True)
class Release:
    """Lets a blocked sender go on: training has finished on every pod, or it is too late for a `RelaunchRequest`."""


@dataclass(frozen=True)
class ForkServerReady:
    """The fork server has done its imports, and a test fork could compute."""

    variables: tuple[str, ...] = ()  # the variables that the imports read
    files: tuple[str, ...] = ()  # the files that they loaded


@dataclass(frozen=True)
class NeedsColdStart:
    """Forked ranks would not behave as fresh ones do."""

    reason: str


@dataclass(frozen=True)
class ForkRank:
    """Asks for a rank, with its stdout and stderr attached. `env` has only what differs from the fork server's."""

    argv: tuple[str, ...]
    env: dict[str, str]
    cwd: str  # entered again, since the command may have re-created the folder
    unset: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class ForkStore:
    """Asks for a store, with its listening socket attached."""


@dataclass(frozen=True)
class Forked:
    pid: int


@dataclass(frozen=True)
class Exiting:
    """A forked rank that has failed or stopped has joined its threads and run its exit handlers."""

    pid: int
    code: int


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


def send_and_wait(path: str, message: object) -> None:
    """Send `message` to the supervisor at `path`, and wait for `Release`. It may kill this process instead."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(None)  # the script may have set a default
        connection.connect(path)
        send(connection, message)
        connection.recv(4096)
