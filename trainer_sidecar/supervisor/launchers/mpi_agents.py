"""The two programs that MPI runs: `remote_shell` in the place of ssh, and `rank_proxy` in the place of each rank.

Each runs as a process of its own. `remote_shell` talks to another pod's `CommandServer` over TCP: it receives a
`Challenge`, sends a `SignedCommand`, and waits for the `CommandResult`. `mpi.py` has the whole picture.
"""

from __future__ import annotations

import hmac
import os
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from trainer_sidecar.bounded_read import read_at_most
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, ProtocolError, decode
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.environment import VolumeLayout


@dataclass(frozen=True)
class HostDirectory:
    """The file from which `remote_shell`, in the first pod, learns each pod's port."""

    key: str
    ports: dict[str, int]  # by host


@dataclass(frozen=True)
class Challenge:
    nonce: str


@dataclass(frozen=True)
class SignedCommand:
    text: str
    signature: str


@dataclass(frozen=True)
class CommandResult:
    """The answer to a command that was run. If it is refused, the connection is closed instead."""

    exit_code: int
    log_tail: str


def sign(key: str, challenge: Challenge, text: str) -> str:
    """Sign one command for one connection, so that the key never crosses the network and nothing can be replayed."""
    return hmac.new(key.encode(), f"{challenge.nonce}\n{text}".encode(errors="backslashreplace"), "sha256").hexdigest()


_RETRY_FOR_SECONDS = 60.0  # the other pod may not have heard of the attempt yet
_CONNECT_SECONDS = 10.0
_RETRY_SECONDS = 0.05
_LAYOUT = VolumeLayout(library=Path(__file__).parents[3])


def remote_shell() -> None:
    """Run a command in another pod. The arguments are those of ssh."""
    directory = decode(read_at_most(_LAYOUT.mpi_directory, messages.MAX_LINE_BYTES), HostDirectory)
    # Options that were meant for ssh may come first.
    at = next((at for at, word in enumerate(sys.argv) if word in directory.ports), None)
    if at is None:
        sys.exit("rtj: mpirun was given a host that is not one of the job's pods: leave out --host and --hostfile")
    host, text = sys.argv[at], " ".join(sys.argv[at + 1 :])
    deadline = time.monotonic() + _RETRY_FOR_SECONDS
    while True:
        try:
            result = run_remotely(host, directory.ports[host], directory.key, text)
            break
        except ConnectionRefusedError as error:
            if time.monotonic() > deadline:
                sys.exit(f"rtj: the pod at {host} did not take mpirun's command: {error}")
            time.sleep(_RETRY_SECONDS)
        except (OSError, ValueError) as error:
            sys.exit(f"rtj: mpirun lost its connection to the pod at {host}: {error}")
    sys.stderr.write(result.log_tail)
    sys.exit(result.exit_code)


def run_remotely(host: str, port: int, key: str, text: str) -> CommandResult:
    with socket.create_connection((host, port), _CONNECT_SECONDS) as connection, connection.makefile("rb") as lines:
        if line := _read_line(lines):
            messages.send(connection, SignedCommand(text, sign(key, decode(line, Challenge), text)))
            connection.settimeout(None)
            line = _read_line(lines)
        if not line:
            raise ConnectionRefusedError("it closed the connection")
        return decode(line, CommandResult)


def _read_line(lines: BinaryIO) -> bytes:
    line = lines.readline(MAX_MESSAGE_BYTES + 1)
    if len(line) > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"its answer is beyond the limit of {MAX_MESSAGE_BYTES} bytes")
    return line


def rank_proxy() -> None:
    """Hand the rank in the arguments to this pod's supervisor, and exit once that rank has succeeded."""
    cpus = tuple(os.sched_getaffinity(0))
    nproc = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1"))
    call = messages.Handoff(tuple(sys.argv[1:]), dict(os.environ), os.getcwd(), nproc, "default", sys.executable, cpus)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(_LAYOUT.supervisor_socket))
        messages.send(connection, call, fds=[1, 2])
        sys.exit(0 if connection.recv(4096) else "rtj: this rank was not started")
