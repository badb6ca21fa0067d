"""The thread that notes finished collectives and, while the process is quiet, where it stands.

The bytes that this process's TCP connections have moved. /proc counts none that go through `send` and `recv`.

Signs that this process works with other pods without a default process group that reaches them.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import faulthandler
import ipaddress
import math
import os
import signal
import socket
import struct
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace

from trainer_sidecar.protocol import stacks
from trainer_sidecar.protocol.rank_file import (
    CRASH_SUFFIX,
    DETAILS_SUFFIX,
    DUMP_SIGNAL,
    DUMP_SUFFIX,
    HeartbeatRecord,
    RankEvidence,
    StallDetails,
)
from trainer_sidecar.protocol.wire import encode
from trainer_sidecar.telemetry import cuda, threads
from trainer_sidecar.telemetry.cuda import GpuMarks
from trainer_sidecar.telemetry.flight_recorder import FlightRecorder, live_groups
from trainer_sidecar.telemetry.steps import CompiledUpdateFlag

_PERIOD_SECONDS = 0.5
_SHORTEST_PERIOD_SECONDS = 0.1
_PERIODS_TO_DETAIL = 3
_PERIODS_IN_A_TIMEOUT = 6  # at least, so that the details are there when it runs out
_LOOK_CLOSER_SECONDS = 4.0  # of quiet, after which the sockets and the other threads are read too
_COUNTING_SHARE = 0.002  # of a core: a rank may have thousands of sockets
_LEAVE_SECONDS = 2.0
_LEFT_TO_THE_SCRIPT = signal.valid_signals() - {DUMP_SIGNAL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT}


class HeartbeatSampler:
    def __init__(
        self, path: str, record: HeartbeatRecord, compiled: CompiledUpdateFlag, hang_seconds: float = math.inf
    ) -> None:
        self._period = min(_PERIOD_SECONDS, max(_SHORTEST_PERIOD_SECONDS, hang_seconds / _PERIODS_IN_A_TIMEOUT))
        self._path = path
        self._record = record
        self._compiled = compiled
        self._recorder = FlightRecorder(
            sys.modules.get("torch._C._distributed_c10d"),
            lambda: live_groups(getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)),
        )
        self.marks: GpuMarks | None = None
        self._traffic = TcpByteCounter()
        self._counted_after: float | None = None  # the beat
        self._next_count = 0.0
        self._written = StallDetails()
        self._is_skipped = False
        self._goes_on, self._running = _thread.allocate_lock(), _thread.allocate_lock()
        self._goes_on.acquire()
        self._running.acquire()
        with contextlib.suppress(OSError, RuntimeError):
            self._listen_for_dumps()
        if sys.version_info >= (3, 12):  # this thread holds no lock that a child could need
            warnings.filterwarnings("ignore", rf"This process \(pid={os.getpid()}\) is multi-", DeprecationWarning)
        _thread.start_new_thread(self._run, ())  # unknown to `threading`, so a script that joins all its threads ends

    def stop(self) -> None:
        """Call this once. A thread that is in torch's code while Python shuts down would abort the process."""
        self._goes_on.release()
        self._running.acquire(timeout=_LEAVE_SECONDS)

    def note_crash(self, crash: threads.Crash | None) -> None:
        if crash and not self._record.exit_code:
            with contextlib.suppress(Exception), open(self._path + CRASH_SUFFIX, "w", errors="replace") as file:
                file.write(crash.render())
            self._record.exit_code = crash.exit_code

    def _listen_for_dumps(self) -> None:
        """For when the GIL is never let go. The signal is aimed at the sampler, so it cuts no call short."""
        if signal.getsignal(DUMP_SIGNAL) == signal.SIG_DFL:
            fd = os.open(self._path + DUMP_SUFFIX, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
            faulthandler.register(DUMP_SIGNAL, fd, all_threads=True)
            self._record.dump_fd = fd

    def _run(self) -> None:
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, _LEFT_TO_THE_SCRIPT)
            self._record.sampler_tid = _thread.get_native_id()
            self._record.sampled_at = time.monotonic()
            while not self._goes_on.acquire(timeout=self._period):
                with contextlib.suppress(Exception):
                    self._sample(time.monotonic())
        finally:
            self._record.sampler_tid = 0
            self._running.release()

    def _sample(self, now: float) -> None:
        record = self._record
        before, record.sampled_at = record.sampled_at, now
        self.note_crash(threads.find_crash(int(record.main_thread)))
        if (services := threads.service_tids()) != self._written.service_tids:  # the GIL may not come back
            self._write(replace(self._written, service_tids=services))
        # A step is a beat already, and a poll is most of this thread's cost. The next one makes up for it.
        was_skipped, self._is_skipped = self._is_skipped, record.stepped_at > before
        if self._is_skipped:
            return
        has_peers = record.evidence == RankEvidence.JOINED
        # The first poll fixes the recorder's settings, which the script may yet want to make.
        if (has_peers and self._recorder.poll()) or self._compiled.has_updated:
            self._compiled.has_updated = False
            record.advances += 1
            record.advanced_at = before if was_skipped else now
        record.device_waits = self._recorder.device_waits
        if (quiet := now - max(record.progress_at, record.created_at)) >= _PERIODS_TO_DETAIL * self._period:
            if quiet >= _LOOK_CLOSER_SECONDS and now >= self._next_count:
                self._count_traffic(now)
            self._write(self._describe(now, has_peers, looks_closer=quiet >= _LOOK_CLOSER_SECONDS))
            record.detailed_at = now
            if self.marks:
                cuda.allow_calls_during_captures()
                self.marks.check()

    def _count_traffic(self, now: float) -> None:
        """What moved before this quiet spell is left out."""
        began = time.thread_time()
        moved, is_same_spell = self._traffic.new_bytes(), self._counted_after == self._record.progress_at
        self._record.socket_bytes += moved if is_same_spell else 0
        self._counted_after = self._record.progress_at
        self._next_count = now + min((time.thread_time() - began) / _COUNTING_SHARE, _LOOK_CLOSER_SECONDS)

    def _describe(self, now: float, has_peers: bool, looks_closer: bool) -> StallDetails:
        waiting, sequences = self._recorder.describe(now)
        main, others = threads.read_stacks(int(self._record.main_thread), with_others=False)
        stack, unrelated_tids = stacks.render(main.frames), None
        if looks_closer and stack == self._written.stack:
            main, others = threads.read_stacks(int(self._record.main_thread), with_others=True)
            if not threads.has_waking_handler():
                tids = [int(each) for each in os.listdir("/proc/self/task")]
                unrelated_tids = tuple(sorted(threads.unrelated_threads(main, others, tids)))
        return StallDetails(
            waiting=waiting or stacks.is_waiting(main.frames, has_peers),
            sequences=sequences,
            stack=stack,
            is_synchronizing=stacks.is_synchronizing(main.frames),
            awaits_workers=threads.awaits_workers(main),
            has_other_work=any(map(stacks.is_stdlib, main.frames[-1:])) or threads.may_communicate(others),
            unrelated_tids=unrelated_tids,
            service_tids=self._written.service_tids,
        )

    def _write(self, details: StallDetails) -> None:
        if details != self._written:
            with open(self._path + ".new", "wb") as file:
                file.write(encode(details))
            os.replace(self._path + ".new", self._path + DETAILS_SUFFIX)
            self._written = details


_TCP_INFO = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received


class TcpByteCounter:
    def __init__(self) -> None:
        self._getsockopt = ctypes.PyDLL(None).getsockopt  # a `socket` object would take the descriptor over
        self._counts: dict[int, int] = {}

    def new_bytes(self) -> int:
        """Return how many have moved since the last call."""
        before = self._counts
        self._counts = {fd: count for fd in map(int, os.listdir("/proc/self/fd")) if (count := self._count(fd))}
        # A count that has fallen is another connection's.
        return sum(
            count - before[fd] if count >= before.get(fd, count + 1) else count for fd, count in self._counts.items()
        )

    def _count(self, fd: int) -> int:
        info, size = ctypes.create_string_buffer(_TCP_INFO.size), ctypes.c_uint(_TCP_INFO.size)
        has_failed = self._getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
        return 0 if has_failed else sum(_TCP_INFO.unpack(info.raw))


# They exchange data over connections of their own.
_LIBRARIES = ("horovod", "mpi4py.MPI", "torch_xla", "torchft", "hivemind", "byteps")
_ESTABLISHED = "01"


def has_own_transport() -> bool:
    rpc = sys.modules.get("torch._C._distributed_rpc")
    return any(name in sys.modules for name in _LIBRARIES) or bool(rpc and rpc._is_current_rpc_agent_set())


def is_connected_to(address: str) -> bool:
    """Say whether this process has a TCP connection to that IP address, from another one."""
    wanted = ipaddress.ip_address(address)
    own = set(_descriptors())
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/self/net/{table}") as file:
            for row in map(str.split, file):
                is_ours = row[3] == _ESTABLISHED and f"socket:[{row[9]}]" in own
                if is_ours and _address(row[2]) == wanted != _address(row[1]):
                    return True
    return False


def _descriptors() -> Iterator[str]:
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/self/fd/{fd}")


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The kernel prints each word of an address in the host's byte order."""
    digits = text.partition(":")[0]
    packed = b"".join(struct.pack("=I", int(digits[at : at + 8], 16)) for at in range(0, len(digits), 8))
    address = ipaddress.ip_address(packed)
    return getattr(address, "ipv4_mapped", None) or address
