"""Which ranks are to be profiled, and what became of their traces.

The folder in the pod through which a run's ranks get their order, and tell what came of it.
"""

from __future__ import annotations

import contextlib
import enum
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from trainer_sidecar.bounded_read import read_at_most
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, ProtocolError, decode, encode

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
    workers: tuple[str, ...]  # glob patterns over rank-N
    start: int  # the first profiled step, from 1
    stop: int  # the first step after them
    path: str
    options: dict[str, str] = field(default_factory=dict)  # flags of nsys
    may_wrap: bool = True  # whether ranks that start now may do so under nsys
    is_retry: bool = False  # an earlier attempt was interrupted in this range

    def file_stem(self, rank: int, pid: object) -> str:
        """A new pod often repeats the old one's pids, so a retry needs a name of its own."""
        return f"{worker_name(rank)}_{self.start}-{self.stop}_{pid}{'_retry' if self.is_retry else ''}"


class TraceState(str, enum.Enum):
    CAPTURING = "Capturing"
    WRITTEN = "Written"
    FAILED = "Failed"


@dataclass(frozen=True)
class Trace:
    """One rank's part in the range from `start` to `stop`."""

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
    """With these nsys would end the rank, or leave it and pass for it, or withhold its variables."""
    flag = long_flag(name)
    return flag in ("duration", "kill", "inherit-environment") or (flag == "capture-range-end" and "shutdown" in value)


NSYS_REPORT_ENV = "RTJ_NSYS_REPORT"  # set under nsys: the report's path, with any of nsys's patterns but %p
_ORDER = "order"
_TRACE_SUFFIX = ".trace"


class Mailbox:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._order_path = os.path.join(folder, _ORDER)

    def post_order(self, order: ProfileRequest | None) -> None:
        if order is None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._order_path)
        else:
            _publish(self._order_path, order)

    def order(self) -> ProfileRequest | None:
        if not os.access(self._order_path, os.F_OK):  # the usual case, and cheaper than an exception
            return None
        try:
            return decode(read_at_most(self._order_path, MAX_MESSAGE_BYTES), ProfileRequest)
        except FileNotFoundError:
            return None

    def post_trace(self, trace: Trace) -> None:
        _publish(self._path_of(trace), trace)

    def withdraw(self, trace: Trace) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path_of(trace))

    def traces(self, start: int, stop: int) -> list[Trace]:
        traces = []
        for name in os.listdir(self._folder):
            if name.endswith(f"_{start}-{stop}{_TRACE_SUFFIX}"):
                with contextlib.suppress(OSError, ProtocolError):
                    traces.append(decode(read_at_most(os.path.join(self._folder, name), MAX_MESSAGE_BYTES), Trace))
        return sorted(traces, key=lambda trace: trace.rank)

    def _path_of(self, trace: Trace) -> str:
        return os.path.join(self._folder, f"{trace.rank}_{trace.start}-{trace.stop}{_TRACE_SUFFIX}")


def _publish(path: str, message: object) -> None:
    draft = f"{path}.{os.getpid()}"
    with open(draft, "wb") as file:
        file.write(encode(message))
    os.replace(draft, path)
