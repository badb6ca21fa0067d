"""The thread in each rank that notices progress between steps, and describes the rank when it has stalled.

It polls the flight recorder for finished collectives. During a stall it publishes `StallDetails`: the main thread's
stack and the open collectives, and after some seconds the other threads and the traffic on the process's sockets. The
supervisor combines these with what /proc shows. While steps keep coming, a sample does next to nothing.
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

from trainer_sidecar import torch_compat
from trainer_sidecar.protocol import stacks
from trainer_sidecar.protocol.heartbeat import sampling_period
from trainer_sidecar.protocol.telemetry_file import (
    DUMP_SIGNAL,
    DUMP_SUFFIX,
    CrashTraceback,
    RankCertainty,
    StallDetails,
    TelemetryFile,
    create_file,
)
from trainer_sidecar.telemetry import cuda, threads
from trainer_sidecar.telemetry.flight_recorder import FlightRecorder
from trainer_sidecar.telemetry.steps import CompiledUpdateFlag

_PERIODS_BEFORE_DETAILS = 3
_LONG_STALL_SECONDS = 4.0  # after which the sockets and the other threads are read too
_COUNTING_SHARE = 0.002  # of a core, for counting TCP bytes: a rank may have thousands of sockets
_STOP_SECONDS = 2.0
_BLOCKED_SIGNALS = signal.valid_signals() - {DUMP_SIGNAL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT}
_TCP_INFO = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received
_TCP_ESTABLISHED = "01"
_LIBRARIES_WITH_OWN_TRANSPORT = ("horovod", "mpi4py.MPI", "torch_xla", "torchft", "hivemind", "byteps")


class HeartbeatSampler:
    """Starts the thread, which runs until `stop` is called."""

    def __init__(self, file: TelemetryFile, compiled: CompiledUpdateFlag, hang_seconds: float = math.inf) -> None:
        self._period = sampling_period(hang_seconds)
        self._file = file
        self._record = file.record
        self._compiled = compiled
        self._recorder = FlightRecorder.of_torch()
        self.marks: cuda.GpuMarks | None = None
        self._tcp_bytes = TcpByteCounter()
        self._counted_stall: float | None = None  # the `progress_at` with which it began
        self._next_count = 0.0
        self._published = StallDetails()
        self._skipped_last_poll = False
        self._stop_requested, self._has_ended = _thread.allocate_lock(), _thread.allocate_lock()  # each when released
        self._stop_requested.acquire()
        self._has_ended.acquire()
        with contextlib.suppress(OSError, RuntimeError):
            self._listen_for_dumps()
        if sys.version_info >= (3, 12):  # this thread holds no lock that a forked child could need
            warnings.filterwarnings("ignore", rf"This process \(pid={os.getpid()}\) is multi-", DeprecationWarning)
        _thread.start_new_thread(self._run, ())  # unknown to `threading`, so a script that joins all its threads ends

    def stop(self) -> None:
        """Call this once. A thread that is in torch's code while Python shuts down would abort the process."""
        self._stop_requested.release()
        self._has_ended.acquire(timeout=_STOP_SECONDS)

    def publish_crash(self, crash: threads.Crash | None) -> None:
        if crash and not self._record.exit_code:
            with contextlib.suppress(Exception):
                self._file.publish(CrashTraceback(crash.render()))
            self._record.exit_code = crash.exit_code

    def _listen_for_dumps(self) -> None:
        """Let the supervisor get a stack when the GIL is never released.

        The supervisor aims the signal at the sampler's thread, so it interrupts none of the script's calls.
        """
        if signal.getsignal(DUMP_SIGNAL) == signal.SIG_DFL:
            fd = create_file(self._file.path + DUMP_SUFFIX, os.O_WRONLY | os.O_APPEND)
            faulthandler.register(DUMP_SIGNAL, fd, all_threads=True)
            self._record.dump_fd = fd

    def _run(self) -> None:
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, _BLOCKED_SIGNALS)  # those are for the script's threads
            self._record.sampler_tid = _thread.get_native_id()
            self._record.sampled_at = time.monotonic()
            while not self._stop_requested.acquire(timeout=self._period):
                with contextlib.suppress(Exception):
                    self._sample(time.monotonic())
        finally:
            self._record.sampler_tid = 0
            self._has_ended.release()

    def _sample(self, now: float) -> None:
        record = self._record
        before, record.sampled_at = record.sampled_at, now
        self.publish_crash(threads.find_crash(int(record.main_thread)))
        if (tids := threads.service_tids()) != self._published.service_tids:  # now, as the GIL may not come back
            self._publish(replace(self._published, service_tids=tids))
        # A step is progress already, and a poll is most of this thread's cost. The next poll makes up for this one.
        was_skipped, self._skipped_last_poll = self._skipped_last_poll, record.stepped_at > before
        if self._skipped_last_poll:
            return
        has_peers = record.evidence == RankCertainty.JOINED
        # The first poll freezes the recorder's settings, which the script may change until it makes its group.
        if (has_peers and self._recorder.poll()) or self._compiled.has_updated:
            self._compiled.has_updated = False
            record.advances += 1
            record.advanced_at = before if was_skipped else now
        record.device_waits = self._recorder.device_waits
        if (stalled := now - max(record.progress_at, record.created_at)) >= _PERIODS_BEFORE_DETAILS * self._period:
            is_long = stalled >= _LONG_STALL_SECONDS
            if is_long and now >= self._next_count:
                self._count_tcp_bytes(now)
            self._publish(self._describe_stall(now, has_peers, is_long))
            record.detailed_at = now
            if self.marks:
                cuda.allow_calls_during_captures()
                self.marks.check()

    def _count_tcp_bytes(self, now: float) -> None:
        """Add the bytes that have moved during this stall to the record."""
        began = time.thread_time()
        moved, is_same_stall = self._tcp_bytes.new_bytes(), self._counted_stall == self._record.progress_at
        self._record.socket_bytes += moved if is_same_stall else 0
        self._counted_stall = self._record.progress_at
        self._next_count = now + min((time.thread_time() - began) / _COUNTING_SHARE, _LONG_STALL_SECONDS)

    def _describe_stall(self, now: float, has_peers: bool, is_long: bool) -> StallDetails:
        waiting, sequences = self._recorder.describe(now)
        main, others = threads.read_stacks(int(self._record.main_thread), with_others=False)
        stack, unrelated_tids = stacks.render(main.frames), None
        if is_long and stack == self._published.stack:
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
            service_tids=self._published.service_tids,
        )

    def _publish(self, details: StallDetails) -> None:
        if details != self._published:
            self._file.publish(details)
            self._published = details


class TcpByteCounter:
    """Counts the bytes of this process's TCP connections. /proc counts none that go through `send` and `recv`."""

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


def has_own_transport() -> bool:
    """Whether this process uses a library that reaches other pods without a process group."""
    has_rpc_agent = torch_compat.HAS_RPC_AGENT.find()
    return any(name in sys.modules for name in _LIBRARIES_WITH_OWN_TRANSPORT) or bool(has_rpc_agent and has_rpc_agent())


def is_connected_to(address: str) -> bool:
    """Whether this process has a TCP connection to the IP address `address`, from a different address."""
    wanted = ipaddress.ip_address(address)
    own = set(_descriptors())
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/self/net/{table}") as file:
            for row in map(str.split, file):
                is_ours = row[3] == _TCP_ESTABLISHED and f"socket:[{row[9]}]" in own
                if is_ours and _parse_address(row[2]) == wanted != _parse_address(row[1]):
                    return True
    return False


def _descriptors() -> Iterator[str]:
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/self/fd/{fd}")


def _parse_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Parse an address in /proc/net/tcp, where each word is in the host's byte order."""
    digits = text.partition(":")[0]
    packed = b"".join(struct.pack("=I", int(digits[at : at + 8], 16)) for at in range(0, len(digits), 8))
    address = ipaddress.ip_address(packed)
    return getattr(address, "ipv4_mapped", None) or address
