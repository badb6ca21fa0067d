"""Between the supervisor and its own helpers in the trainer container: the fork server and the hooks."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainer_sidecar.protocol.wire import encode
from trainer_sidecar.supervisor.inheritance import Inheritance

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
    inheritance: Inheritance = field(default_factory=Inheritance)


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
