"""Whether processes did any work between two looks at them. In doubt they did. Pure.

Reads what /proc knows of single processes. Any of them may end at any moment.

Whether a rank's threads are in waits that can't end by themselves. In doubt they can. Pure.

One look proves nothing, since threads are read one after another. So these functions return a mark, which stays
equal only for as long as none of the threads concerned has run.
"""

from __future__ import annotations

import enum
import os
import re
import signal
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from trainer_sidecar.protocol.heartbeat import Blocker

# Each is per second.
_CPU_SECONDS = 0.02
_RUNNABLE_SECONDS = 0.3  # of one thread, which a loaded machine may give very little
_WAKES = 4.0  # of one thread: libraries have many that poll once or twice a second
_BYTES = 1024
_BULK_BYTES = 16 * 1024  # more than logs and keep-alives


class WaitKind(enum.Enum):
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
    pollers: frozenset[int] = frozenset()  # those that have no name to be known by
    written_bytes: int = 0  # these are among `io_bytes`
    socket_bytes: int = 0  # these need not be
    handles_alarms: bool = False  # then a timer may end any wait
    sampler_futex: int = 0


def did_work(
    before: Mapping[int, ProcessUsage], after: Mapping[int, ProcessUsage], seconds: float, gil_held_in: int | None
) -> bool:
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


def did_move_data(before: Mapping[int, ProcessUsage], after: Mapping[int, ProcessUsage], seconds: float) -> bool:
    pairs = [(before[pid], new) for pid, new in after.items() if pid in before]
    moved = sum(new.written_bytes - old.written_bytes + new.socket_bytes - old.socket_bytes for old, new in pairs)
    return moved >= _BULK_BYTES * max(seconds, 1.0)


# They poll, whatever the rank is doing.
_BACKGROUND = re.compile(r"gloo_tcp_loop|pt_nccl_|pt_tcpstore|NCCL |cuda-EvtHandlr|cuda[0-9a-f]{6}")
_GLOO_POLL = ["0x40", "0xa"]  # in older releases of torch its loop has no name. It waits for 64 events, for 10 ms
# The numbers of futex, rt_sigtimedwait and accept4.
_CALLS = {"x86_64": (202, 128, 288), "aarch64": (98, 137, 242), "ppc64le": (221, 176, 344)}
_FUTEX, _SIGWAIT, _ACCEPT = _CALLS.get(os.uname().machine, (-1, -1, -1))
_PRIVATE_WAITS = (0x80, 0x89)  # FUTEX_WAIT and FUTEX_WAIT_BITSET, with FUTEX_PRIVATE_FLAG
_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = 4096


@dataclass(frozen=True)
class Liveness:
    started: int
    stop: object  # None unless it is stopped by a signal; it changes whenever the process has run


def liveness_of(pid: int) -> Liveness | None:
    fields = _stat(f"/proc/{pid}")[1]
    if not fields or fields[0] in "ZX":
        return None
    if fields[0] != "T":  # a debugger's stop is `t`
        return Liveness(int(fields[19]), None)
    switches = re.findall(r"ctxt_switches:\s*(\d+)", _read(f"/proc/{pid}/status"))
    return Liveness(int(fields[19]), (switches, fields[11:13]))


def usage_of(pid: int, samplers: Collection[int], earlier: ProcessUsage | None) -> ProcessUsage:
    """`samplers` are the thread ids of rtj's own."""
    folder = f"/proc/{pid}"
    try:
        tids = [int(entry) for entry in os.listdir(f"{folder}/task")]
    except OSError:
        return ProcessUsage()
    threads, background, pollers, sampler_futex = {}, [], set(), 0
    for tid in tids:
        task = f"{folder}/task/{tid}"
        ran, queued, wakes = map(int, _read(f"{task}/schedstat").split() or (0, 0, 0))
        known = earlier.threads.get(tid) if earlier else None
        if known and known.wakes == wakes and known.state == "S" and tid != pid:
            threads[tid] = known  # most threads sleep on, and one file is enough to show it
            continue
        name, fields = _stat(task)
        call = _read(f"{task}/syscall").split()
        wait, futex = _wait_in(task, call)
        if tid != pid and (tid in samplers or _BACKGROUND.match(name)):
            background.append(task)
            sampler_futex = futex if tid in samplers and wait is WaitKind.TIMED else sampler_futex
        elif tid != pid and ((earlier and tid in earlier.pollers) or call[3:5] == _GLOO_POLL):
            pollers.add(tid)
            background.append(task)
        elif fields:
            threads[tid] = ThreadUsage(ran / 1e9, queued / 1e9, wakes, fields[0], name, wait, futex)
    if not (fields := _stat(folder)[1]):
        return ProcessUsage()
    (read, written), of_background = _io_bytes(folder), [_io_bytes(task) for task in background]
    return ProcessUsage(
        threads,
        children_cpu_seconds=(int(fields[13]) + int(fields[14])) / _TICKS,
        io_bytes=read + written + int(fields[9]) * _PAGE_BYTES - sum(map(sum, of_background)),
        pollers=frozenset(pollers),
        written_bytes=written - sum(each[1] for each in of_background),
        handles_alarms=bool(int(fields[31]) & (1 << (signal.SIGALRM - 1))),
        sampler_futex=sampler_futex,
    )


def _wait_in(task: str, call: Sequence[str]) -> tuple[WaitKind, int]:
    """Return the kind of a wait, and its futex. `call` is a system call's number and arguments, as /proc has them."""
    if len(call) < 5 or not call[0].isdecimal():
        return WaitKind.OTHER, 0
    if int(call[0]) == _FUTEX and int(call[2], 16) & 0xFF in _PRIVATE_WAITS:
        return WaitKind.TIMED if int(call[4], 16) else WaitKind.LOCK, int(call[1], 16)
    is_listening = int(call[0]) == _SIGWAIT or (
        int(call[0]) == _ACCEPT and _is_multiprocessings(task, int(call[1], 16))
    )
    return WaitKind.LISTENING if is_listening else WaitKind.OTHER, 0


def _is_multiprocessings(task: str, fd: int) -> bool:
    """Its Unix sockets are in a folder named `pymp-*`, or are abstract and named `listener-*`."""
    try:
        inode = os.stat(f"{task}/fd/{fd}").st_ino
    except OSError:
        return False
    return bool(re.search(rf" {inode} (@listener-|.*/pymp-)", _read(f"{task}/net/unix")))


def has_open(pid: int, fd: int, path: str) -> bool:
    try:
        return os.path.samefile(f"/proc/{pid}/fd/{fd}", path)
    except OSError:
        return False


def _stat(folder: str) -> tuple[str, list[str]]:
    head, _, rest = _read(f"{folder}/stat").rpartition(") ")
    return head.partition("(")[2], rest.split()


def _io_bytes(folder: str) -> tuple[int, int]:
    """Return the bytes read, and those written."""
    counts = {name: int(count) for name, count in re.findall(r"(\w+): (\d+)", _read(f"{folder}/io"))}
    return counts.get("rchar", 0) + counts.get("read_bytes", 0), counts.get("wchar", 0)


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


_WORKER = "pt_data_worker"
_GLOO_WORKER = "pt_gloo_runloop"
_FUTEX_SPAN_BYTES = 48  # a condition variable has several words to wait on


def deadlock_fingerprint(pid: int, usage: ProcessUsage, unrelated_tids: Collection[int]) -> object:
    """Return a mark if every thread that matters waits, with no timeout, for another thread of this process."""
    threads = {tid: each for tid, each in usage.threads.items() if tid == pid or tid not in unrelated_tids}
    if pid not in threads or usage.handles_alarms or any(each.wait is not WaitKind.LOCK for each in threads.values()):
        return None
    return {tid: each.wakes for tid, each in threads.items()} if threads[pid].wakes else None


def find_blocked_worker(usages: Mapping[int, ProcessUsage]) -> tuple[Blocker, object] | None:
    """Return what blocks a data loader's worker among these processes, and a mark."""
    for pid, usage in sorted(usages.items()):
        if (main := usage.threads.get(pid)) and main.name == _WORKER:
            if main.state == "T":
                return Blocker.STOPPED_WORKER, (pid, main.wakes)
            # One thread hands out the descriptors of shared tensors, and one of rtj's waits for signals.
            listeners = [tid for tid, each in usage.threads.items() if each.wait is WaitKind.LISTENING]
            if mark := deadlock_fingerprint(pid, usage, listeners):
                return Blocker.DEADLOCKED_WORKER, mark
    return None


def gil_waiters(usage: ProcessUsage, sampler: int) -> set[int]:
    """Call this only while the sampler can't run. Where it waits shows where the GIL is."""
    if not (gil := usage.sampler_futex):
        return set()
    return {sampler, *(tid for tid, each in usage.threads.items() if abs(each.futex - gil) < _FUTEX_SPAN_BYTES)}


def is_in_host_collective(main: ThreadUsage, usage: ProcessUsage, is_recorded: bool) -> bool:
    """gloo waits on a condition variable: with its timeout, or for a thread of its own that does."""
    is_gloo_at_work = any(each.name == _GLOO_WORKER and each.wait is WaitKind.TIMED for each in usage.threads.values())
    return main.wait is WaitKind.TIMED or (main.wait is WaitKind.LOCK and (is_recorded or is_gloo_at_work))
