"""Requests to profile ranks, and what became of their traces.

The operator puts a `ProfileRequest` in the desired state. The supervisor writes it to a file, which the ranks poll,
since a script without a training session has no socket. Each rank publishes its `Trace` in its telemetry file.
"""

from __future__ import annotations

import contextlib
import enum
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from trainer_sidecar.bounded_read import read_at_most
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, decode, encode

NSYS_REPORT_ENV = "RTJ_NSYS_REPORT"  # set under nsys: the report's path, with any of nsys's patterns but %p
_REQUEST_FILE = "request"
_LONG_FLAGS = {
    "b": "backtrace",
    "c": "capture-range",
    "d": "duration",
    "e": "env-var",
    "f": "force-overwrite",
    "n": "inherit-environment",
    "o": "output",
    "p": "nvtx-capture",
    "s": "sample",
    "t": "trace",
    "w": "show-output",
    "x": "stop-on-exit",
    "y": "delay",
}


@dataclass(frozen=True)
class ProfileRequest:
    """Asks the ranks that match `workers` to profile a range of steps."""

    workers: tuple[str, ...]  # glob patterns over rank-N
    start: int  # the first profiled step, from 1
    stop: int  # the first step after them
    path: str
    options: dict[str, str] = field(default_factory=dict)  # flags of nsys
    may_wrap: bool = True  # whether ranks that start now may be started under nsys
    is_retry: bool = False  # an earlier attempt was interrupted in this range

    def file_stem(self, rank: int, pid: object) -> str:
        """Return the trace's name. A new pod often repeats the old one's pids, so a retry gets a suffix."""
        return f"{worker_name(rank)}_{self.start}-{self.stop}_{pid}{'_retry' if self.is_retry else ''}"


class TraceState(str, enum.Enum):
    CAPTURING = "Capturing"
    WRITTEN = "Written"
    FAILED = "Failed"


@dataclass(frozen=True)
class Trace:
    """What became of one rank's trace of the steps from `start` up to `stop`."""

    rank: int
    start: int
    stop: int
    path: str = ""
    state: TraceState = TraceState.WRITTEN
    first_step: int = 0
    last_step: int = 0  # the last that was captured to its end
    is_cut_short: bool = False  # training ended or stopped within the range
    note: str = ""  # why it failed, or what it lacks


def worker_name(rank: int) -> str:
    return f"rank-{rank}"


def matches(patterns: Iterable[str], rank: int) -> bool:
    return any(fnmatchcase(worker_name(rank), pattern) for pattern in patterns)


def long_flag(name: str) -> str:
    """Return `trace` for `t`, `-t` or `--trace`."""
    return _LONG_FLAGS.get(name.lstrip("-"), name.lstrip("-"))


def breaks_the_rank(name: str, value: str) -> bool:
    """Whether this flag would make nsys kill the rank, exit while the rank runs on, or withhold its variables."""
    flag = long_flag(name)
    return flag in ("duration", "kill", "inherit-environment") or (flag == "capture-range-end" and "shutdown" in value)


def write_request(folder: str, request: ProfileRequest | None) -> None:
    """Replace the request in `folder` atomically. None withdraws it."""
    path = os.path.join(folder, _REQUEST_FILE)
    if request is None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        return
    with open(f"{path}.new", "wb") as file:
        file.write(encode(request))
    os.replace(f"{path}.new", path)


def read_request(folder: str) -> ProfileRequest | None:
    path = os.path.join(folder, _REQUEST_FILE)
    if not os.access(path, os.F_OK):  # the usual case, and cheaper than an exception
        return None
    try:
        return decode(read_at_most(path, MAX_MESSAGE_BYTES), ProfileRequest)
    except FileNotFoundError:
        return None
