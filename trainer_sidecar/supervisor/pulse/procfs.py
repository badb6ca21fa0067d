"""Reads what /proc knows of single processes. Any of them may end at any moment."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trainer_sidecar.supervisor.pulse.effort import ThreadUsage, Usage, Wait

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
class Life:
    started: int
    stop: object  # None unless it is stopped by a signal; it changes whenever the process has run


def life_of(pid: int) -> Life | None:
    fields = _stat(f"/proc/{pid}")[1]
    if not fields or fields[0] in "ZX":
        return None
    if fields[0] != "T":  # a debugger's stop is `t`
        return Life(int(fields[19]), None)
    switches = re.findall(r"ctxt_switches:\s*(\d+)", _read(f"/proc/{pid}/status"))
    return Life(int(fields[19]), (switches, fields[11:13]))


def usage_of(pid: int, samplers: Collection[int], earlier: Usage | None) -> Usage:
    """`samplers` are the thread ids of rtj's own."""
    folder = f"/proc/{pid}"
    try:
        tids = [int(entry) for entry in os.listdir(f"{folder}/task")]
    except OSError:
        return Usage()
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
            sampler_futex = futex if tid in samplers and wait is Wait.TIMED else sampler_futex
        elif tid != pid and ((earlier and tid in earlier.pollers) or call[3:5] == _GLOO_POLL):
            pollers.add(tid)
            background.append(task)
        elif fields:
            threads[tid] = ThreadUsage(ran / 1e9, queued / 1e9, wakes, fields[0], name, wait, futex)
    if not (fields := _stat(folder)[1]):
        return Usage()
    (read, written), of_background = _io_bytes(folder), [_io_bytes(task) for task in background]
    return Usage(
        threads,
        children_cpu_seconds=(int(fields[13]) + int(fields[14])) / _TICKS,
        io_bytes=read + written + int(fields[9]) * _PAGE_BYTES - sum(map(sum, of_background)),
        pollers=frozenset(pollers),
        written_bytes=written - sum(each[1] for each in of_background),
        handles_alarms=bool(int(fields[31]) & (1 << (signal.SIGALRM - 1))),
        sampler_futex=sampler_futex,
    )


def _wait_in(task: str, call: Sequence[str]) -> tuple[Wait, int]:
    """Return the kind of a wait, and its futex. `call` is a system call's number and arguments, as /proc has them."""
    if len(call) < 5 or not call[0].isdecimal():
        return Wait.OTHER, 0
    if int(call[0]) == _FUTEX and int(call[2], 16) & 0xFF in _PRIVATE_WAITS:
        return Wait.TIMED if int(call[4], 16) else Wait.LOCK, int(call[1], 16)
    is_listening = int(call[0]) == _SIGWAIT or (
        int(call[0]) == _ACCEPT and _is_multiprocessings(task, int(call[1], 16))
    )
    return Wait.LISTENING if is_listening else Wait.OTHER, 0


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
