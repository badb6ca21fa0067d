"""Reads from /proc what a stalled rank's threads are doing, and judges whether they work, idle or are deadlocked.

In doubt a process is working, and a wait can end by itself, since a wrong answer would restart a healthy job.
One reading proves nothing, because threads are read one after another. So the deadlock checks return a *fingerprint*,
which stays equal only for as long as none of the threads concerned has run. The judgements are pure.
"""

from __future__ import annotations

import enum
import os
import re
import signal
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from trainer_sidecar import procfs
from trainer_sidecar.protocol.heartbeat import Blocker

# A process that reaches any of these in a second is working.
_CPU_SECONDS = 0.02
_RUNNABLE_SECONDS = 0.3  # of one thread, which a loaded machine may give very little
_WAKES = 4.0  # of one thread: libraries have many that poll once or twice a second
_BYTES = 1024
_BULK_BYTES = 16 * 1024  # more than logs and keep-alives


class WaitKind(enum.Enum):
    """What a thread is blocked in, by its system call."""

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
    wait: WaitKind = WaitKind.OTHER
    futex: int = 0  # its address


@dataclass(frozen=True)
class ProcessUsage:
    """One process's counters, without the threads that poll in the background."""

    threads: Mapping[int, ThreadUsage] = field(default_factory=dict)
    children_cpu_seconds: float = 0.0  # of those that have ended
    io_bytes: int = 0
    pollers: frozenset[int] = frozenset()  # background threads that were recognised by their system call
    written_bytes: int = 0  # included in `io_bytes`
    socket_bytes: int = 0  # may or may not be included in `io_bytes`
    handles_alarms: bool = False  # then a timer may end any wait
    sampler_futex: int = 0  # the address on which the sampler thread waits, with a timeout


def did_work(
    before: Mapping[int, ProcessUsage], after: Mapping[int, ProcessUsage], seconds: float, gil_held_in: int | None
) -> bool:
    """Whether the processes worked between two readings, which are by pid and `seconds` apart.

    Threads that wait for the GIL wake all the time, so wake-ups don't count in the process `gil_held_in`.
    """
    if before.keys() != after.keys():
        return True
    cpu = io_bytes = 0.0
    for pid, new in after.items():
        old = before[pid]
        if pid not in new.threads or not new.threads[pid].wakes:  # this kernel keeps no scheduler statistics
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
                or (thread.state == "R" and thread == earlier)  # it is runnable, and has had no CPU
            ):
                return True
    return cpu >= _CPU_SECONDS * seconds or io_bytes >= _BYTES * seconds


def did_move_data(before: Mapping[int, ProcessUsage], after: Mapping[int, ProcessUsage], seconds: float) -> bool:
    """Whether the processes wrote or exchanged data in bulk between two readings."""
    pairs = [(before[pid], new) for pid, new in after.items() if pid in before]
    moved = sum(new.written_bytes - old.written_bytes + new.socket_bytes - old.socket_bytes for old, new in pairs)
    return moved >= _BULK_BYTES * max(seconds, 1.0)


# Reading /proc.

_BACKGROUND_THREAD = re.compile(r"gloo_tcp_loop|pt_nccl_|pt_tcpstore|NCCL |cuda-EvtHandlr|cuda[0-9a-f]{6}")  # they poll
# In torch 2.10 and earlier, gloo's polling thread has no name, and would make every rank look busy. It is recognised by
# the arguments of its epoll_wait: 64 events, and 10 ms.
_GLOO_POLL = ["0x40", "0xa"]
# The numbers of futex, rt_sigtimedwait and accept4.
_CALLS = {"x86_64": (202, 128, 288), "aarch64": (98, 137, 242), "ppc64le": (221, 176, 344)}
_FUTEX, _SIGWAIT, _ACCEPT = _CALLS.get(os.uname().machine, (-1, -1, -1))
_PRIVATE_WAITS = (0x80, 0x89)  # FUTEX_WAIT and FUTEX_WAIT_BITSET, with FUTEX_PRIVATE_FLAG
_PAGE_BYTES = 4096


@dataclass(frozen=True)
class Liveness:
    started: int  # in clock ticks since the node booted
    stop: object  # None unless the process is stopped by a signal. It changes whenever the process has run


def liveness_of(pid: int) -> Liveness | None:
    """Return None if the process has exited."""
    if (stat := procfs.read_stat(pid)) is None or stat.is_zombie:
        return None
    if stat.state != "T":  # a debugger's stop is `t`
        return Liveness(stat.start_ticks, None)
    switches = re.findall(r"ctxt_switches:\s*(\d+)", procfs.read_text(f"/proc/{pid}/status"))
    return Liveness(stat.start_ticks, (switches, stat.cpu_ticks))


def usage_of(pid: int, sampler_tids: Collection[int], earlier: ProcessUsage | None) -> ProcessUsage:
    """Read the process's counters. With the `earlier` reading, a thread that has slept since then takes one file."""
    folder = f"/proc/{pid}"
    try:
        tids = [int(entry) for entry in os.listdir(f"{folder}/task")]
    except OSError:
        return ProcessUsage()
    threads, background, pollers, sampler_futex = {}, [], set(), 0
    for tid in tids:
        task = f"{folder}/task/{tid}"
        ran, queued, wakes = map(int, procfs.read_text(f"{task}/schedstat").split() or (0, 0, 0))
        known = earlier.threads.get(tid) if earlier else None
        if known and known.wakes == wakes and known.state == "S" and tid != pid:
            threads[tid] = known
            continue
        stat, call = procfs.read_stat(pid, tid), procfs.read_text(f"{task}/syscall").split()
        wait, futex = _wait_in(task, call)
        if tid != pid and (tid in sampler_tids or (stat and _BACKGROUND_THREAD.match(stat.name))):
            background.append(task)
            sampler_futex = futex if tid in sampler_tids and wait is WaitKind.TIMED else sampler_futex
        elif tid != pid and ((earlier and tid in earlier.pollers) or call[3:5] == _GLOO_POLL):
            pollers.add(tid)
            background.append(task)
        elif stat:
            threads[tid] = ThreadUsage(ran / 1e9, queued / 1e9, wakes, stat.state, stat.name, wait, futex)
    if (stat := procfs.read_stat(pid)) is None:
        return ProcessUsage()
    (read, written), of_background = _io_bytes(folder), [_io_bytes(task) for task in background]
    return ProcessUsage(
        threads,
        children_cpu_seconds=stat.children_cpu_ticks / procfs.TICKS_PER_SECOND,
        io_bytes=read + written + stat.major_faults * _PAGE_BYTES - sum(map(sum, of_background)),
        pollers=frozenset(pollers),
        written_bytes=written - sum(each[1] for each in of_background),
        handles_alarms=stat.catches(signal.SIGALRM),
        sampler_futex=sampler_futex,
    )


def _wait_in(task: str, call: Sequence[str]) -> tuple[WaitKind, int]:
    """Return the kind of a wait, and its futex. `call` is a system call's number and arguments, as /proc has them."""
    if len(call) < 5 or not call[0].isdecimal():
        return WaitKind.OTHER, 0
    if int(call[0]) == _FUTEX and int(call[2], 16) & 0xFF in _PRIVATE_WAITS:
        return WaitKind.TIMED if int(call[4], 16) else WaitKind.LOCK, int(call[1], 16)
    is_listening = int(call[0]) == _SIGWAIT or (
        int(call[0]) == _ACCEPT and _is_multiprocessing_socket(task, int(call[1], 16))
    )
    return WaitKind.LISTENING if is_listening else WaitKind.OTHER, 0


def _is_multiprocessing_socket(task: str, fd: int) -> bool:
    """multiprocessing's Unix sockets are in a folder named `pymp-*`, or are abstract and named `listener-*`."""
    try:
        inode = os.stat(f"{task}/fd/{fd}").st_ino
    except OSError:
        return False
    return bool(re.search(rf" {inode} (@listener-|.*/pymp-)", procfs.read_text(f"{task}/net/unix")))


def has_open(pid: int, fd: int, path: str) -> bool:
    try:
        return os.path.samefile(f"/proc/{pid}/fd/{fd}", path)
    except OSError:
        return False


def _io_bytes(folder: str) -> tuple[int, int]:
    """Return the bytes read, and those written."""
    counts = {name: int(count) for name, count in re.findall(r"(\w+): (\d+)", procfs.read_text(f"{folder}/io"))}
    return counts.get("rchar", 0) + counts.get("read_bytes", 0), counts.get("wchar", 0)


# Deadlocks.

_LOADER_WORKER = "pt_data_worker"
_GLOO_WORKER = "pt_gloo_runloop"
_FUTEX_SPAN_BYTES = 48  # a condition variable has several words to wait on


def deadlock_fingerprint(pid: int, usage: ProcessUsage, unrelated_tids: Collection[int]) -> object:
    """Return a fingerprint if every thread that matters waits, with no timeout, for another in this process."""
    threads = {tid: each for tid, each in usage.threads.items() if tid == pid or tid not in unrelated_tids}
    if pid not in threads or usage.handles_alarms or any(each.wait is not WaitKind.LOCK for each in threads.values()):
        return None
    return {tid: each.wakes for tid, each in threads.items()} if threads[pid].wakes else None


def find_blocked_worker(usages: Mapping[int, ProcessUsage]) -> tuple[Blocker, object] | None:
    """Return what blocks a data loader's worker among these processes, and a fingerprint."""
    for pid, usage in sorted(usages.items()):
        if (main := usage.threads.get(pid)) and main.name == _LOADER_WORKER:
            if main.state == "T":
                return Blocker.STOPPED_WORKER, (pid, main.wakes)
            # One thread hands out the descriptors of shared tensors, and one of rtj's waits for signals.
            listeners = [tid for tid, each in usage.threads.items() if each.wait is WaitKind.LISTENING]
            if fingerprint := deadlock_fingerprint(pid, usage, listeners):
                return Blocker.DEADLOCKED_WORKER, fingerprint
    return None


def gil_waiters(usage: ProcessUsage, sampler: int) -> set[int]:
    """Return the threads that wait for the GIL. Call this only while the sampler does, as its futex shows the GIL's."""
    if not (gil := usage.sampler_futex):
        return set()
    return {sampler, *(tid for tid, each in usage.threads.items() if abs(each.futex - gil) < _FUTEX_SPAN_BYTES)}


def is_in_host_collective(main: ThreadUsage, usage: ProcessUsage, is_recorded: bool) -> bool:
    """Whether `main` waits as gloo does: on a condition variable with a timeout, or for a gloo thread that does."""
    is_gloo_at_work = any(each.name == _GLOO_WORKER and each.wait is WaitKind.TIMED for each in usage.threads.values())
    return main.wait is WaitKind.TIMED or (main.wait is WaitKind.LOCK and (is_recorded or is_gloo_at_work))
