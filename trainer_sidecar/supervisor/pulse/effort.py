"""Whether processes did any work between two looks at them. In doubt they did. Pure."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

# Each is per second.
_CPU_SECONDS = 0.02
_RUNNABLE_SECONDS = 0.3  # of one thread, which a loaded machine may give very little
_WAKES = 4.0  # of one thread: libraries have many that poll once or twice a second
_BYTES = 1024
_BULK_BYTES = 16 * 1024  # more than logs and keep-alives


class Wait(enum.Enum):
    LOCK = enum.auto()  # with no timeout, on a futex that only the process's own threads can wake
    TIMED = enum.auto()  # on such a futex, with a timeout
    LISTENING = enum.auto()  # for a signal, or a connection to one of multiprocessing's sockets
    OTHER = enum.auto()  # it runs, sleeps or reads, or the kernel doesn't say


@dataclass(frozen=True)
class ThreadUsage:
    cpu_seconds: float = 0.0
    queued_seconds: float = 0.0
    wakes: int = 0
    state: str = "S"
    name: str = ""
    wait: Wait = Wait.OTHER
    futex: int = 0  # its address


@dataclass(frozen=True)
class Usage:
    """One process's counters, without the threads that poll in the background."""

    threads: Mapping[int, ThreadUsage] = field(default_factory=dict)
    children_cpu_seconds: float = 0.0  # of those that have ended
    io_bytes: int = 0
    pollers: frozenset[int] = frozenset()  # those that have no name to be known by
    written_bytes: int = 0  # these are among `io_bytes`
    socket_bytes: int = 0  # these need not be
    handles_alarms: bool = False  # then a timer may end any wait
    sampler_futex: int = 0


def did_work(before: Mapping[int, Usage], after: Mapping[int, Usage], seconds: float, gil_held_in: int | None) -> bool:
    """Both are by pid. Threads that wait for a GIL wake all the time, so theirs count for nothing in `gil_held_in`."""
    if before.keys() != after.keys():
        return True
    cpu = io_bytes = 0.0
    for pid, new in after.items():
        old = before[pid]
        if pid not in new.threads or not new.threads[pid].wakes:  # this kernel doesn't count
            return True
        cpu += new.children_cpu_seconds - old.children_cpu_seconds
        io_bytes += max(0, new.io_bytes - old.io_bytes) + new.socket_bytes - old.socket_bytes
        for tid, thread in new.threads.items():
            earlier = old.threads.get(tid, ThreadUsage())
            ran, queued = thread.cpu_seconds - earlier.cpu_seconds, thread.queued_seconds - earlier.queued_seconds
            if pid == gil_held_in and tid != pid and ran < _CPU_SECONDS * seconds:
                continue
            cpu += ran
            if (
                thread.wakes - earlier.wakes >= _WAKES * max(seconds, 1.0)
                or ran + queued >= _RUNNABLE_SECONDS * seconds
                or (thread.state == "R" and thread == earlier)  # it has not had its turn
            ):
                return True
    return cpu >= _CPU_SECONDS * seconds or io_bytes >= _BYTES * seconds


def did_move_data(before: Mapping[int, Usage], after: Mapping[int, Usage], seconds: float) -> bool:
    pairs = [(before[pid], new) for pid, new in after.items() if pid in before]
    moved = sum(new.written_bytes - old.written_bytes + new.socket_bytes - old.socket_bytes for old, new in pairs)
    return moved >= _BULK_BYTES * max(seconds, 1.0)
