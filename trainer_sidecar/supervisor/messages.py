"""Between the supervisor and its own helpers in the trainer container: the fork server and the hooks."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from dataclasses import dataclass

from trainer_sidecar.protocol.wire import encode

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


@dataclass(frozen=True)
class Release:
    """Training has finished on every pod."""


@dataclass(frozen=True)
class Warm:
    """The fork server has done its imports, and its canary lived."""


@dataclass(frozen=True)
class Cold:
    """Forked ranks would not behave as fresh ones do."""

    reason: str


@dataclass(frozen=True)
class ForkRank:
    """Comes with the rank's stdout and stderr. `env` holds only what differs from the fork server's."""

    argv: tuple[str, ...]
    env: dict[str, str]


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
