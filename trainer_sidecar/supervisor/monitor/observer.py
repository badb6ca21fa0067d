"""Follows one rank's process from sample to sample, and says for how long each thing has been true of it.

Gets a quiet rank's `Details`: from its sampler, or from faulthandler if the sampler can't get the GIL.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable
from dataclasses import replace

from trainer_sidecar.bounded_read import read_at_most
from trainer_sidecar.protocol import stacks
from trainer_sidecar.protocol.heartbeat import Blocker, RankState
from trainer_sidecar.protocol.rank_file import (
    CRASH_SUFFIX,
    DETAILS_SUFFIX,
    DUMP_SIGNAL,
    DUMP_SUFFIX,
    HeartbeatRecord,
    StallDetails,
)
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, ProtocolError, decode
from trainer_sidecar.supervisor.monitor import usage
from trainer_sidecar.supervisor.monitor.ranks import TorchProcess
from trainer_sidecar.supervisor.monitor.usage import (
    ProcessUsage,
    deadlock_fingerprint,
    did_move_data,
    did_work,
    find_blocked_worker,
    gil_waiters,
    is_in_host_collective,
)
from trainer_sidecar.supervisor.processes import send_signal
from trainer_sidecar.telemetry import cuda


class _Stopwatch:
    """Times how long a mark has stayed the same. None is no mark."""

    def __init__(self) -> None:
        self._mark: object = None
        self._since = 0.0

    def read(self, mark: object, now: float) -> float:
        if mark is None or mark != self._mark:
            self._mark, self._since = mark, now
        return now - self._since


class RankObserver:
    """`elapsed` is always the watched time since the last sample: 0 if the supervisor itself was held up."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._details = DetailsReader(pid)
        self.stopped_seconds = self._failed_seconds = 0.0
        self._stop: object = None
        self._record = HeartbeatRecord()
        self._silent_seconds = 0.0  # how long the process has been free to run, and its sampler has not
        self._gil_waiters: set[int] = set()
        self._transfers = 0  # samples at which it had moved data in bulk
        self.forget_spell()

    def forget_spell(self) -> None:
        self._usage: dict[int, ProcessUsage] = {}
        self._idle_seconds = 0.0
        self._wait, self._standstill, self._blockage = _Stopwatch(), _Stopwatch(), _Stopwatch()

    def look(self, life: usage.Liveness, record: HeartbeatRecord, elapsed: float) -> None:
        is_still_stopped = life.stop is not None and life.stop == self._stop
        self.stopped_seconds = self.stopped_seconds + elapsed if is_still_stopped else 0.0
        if record.sampled_at != self._record.sampled_at or life.stop is not None:
            self._silent_seconds, self._gil_waiters = 0.0, set()
            self._details.forget_dump()
        elif self._stop is None:
            self._silent_seconds += elapsed
        self._failed_seconds += elapsed if self._record.exit_code else 0.0
        self._stop, self._record = life.stop, record

    def measure(self, pids: Iterable[int], samplers: Collection[int], elapsed: float) -> None:
        before = self._usage
        self._usage = {pid: usage.usage_of(pid, samplers, before.get(pid)) for pid in pids}
        if own := self._usage.get(self._pid):
            self._usage[self._pid] = replace(own, socket_bytes=int(self._record.socket_bytes))
        if elapsed and not did_work(before, self._usage, elapsed, self._pid if self._silent_seconds else None):
            self._idle_seconds += elapsed
        else:
            self._idle_seconds = 0.0
        if did_move_data(before, self._usage, elapsed):  # after a crash, it may be the script's own save
            self._transfers, self._failed_seconds = self._transfers + 1, 0.0

    def state(self, rank: int, member: TorchProcess | None, now: float, quiet: float) -> RankState:
        state = RankState(rank, round(self.stopped_seconds, 1), round(self._idle_seconds, 1))
        if member is None:
            return state
        record, details = member.record, self._details.read(member, now, self._silent_seconds)
        position = cuda.read_gpu_position(self._pid, int(record.gpu_page_fd)) if record.gpu_page_fd else None
        on_gpu, stalled_seconds = self._judge_gpu(record, position, details, quiet)
        waiting = on_gpu or details.waiting
        may_go_on = waiting and self._may_go_on(details, on_gpu)
        # A host that moves on is not stuck. One that only runs ahead of its GPU is soon blocked.
        main = self._usage.get(self._pid, ProcessUsage()).threads.get(self._pid)
        wakes = main.wakes if main and not (on_gpu or may_go_on) else 0
        waited = self._wait.read((details.stack, may_go_on, wakes, self._transfers) if waiting else None, quiet)
        blocker, mark = (None, None) if position and position.is_behind else self._find_blocker(record, details)
        return replace(
            state,
            waiting=waiting,
            sequences=details.sequences,
            stack=details.stack,
            waiting_from=round(quiet - waited, 1) if waiting else 0.0,
            waits_on_gpu=on_gpu,
            may_go_on=may_go_on,
            stalled_seconds=0.0 if may_go_on else round(stalled_seconds, 1),
            blocked_seconds=round(self._blockage.read(mark, quiet), 1),
            blocker=blocker or Blocker.LOCK,
            exit_code=int(record.exit_code),
            failed_seconds=round(self._failed_seconds, 1),
        )

    def _judge_gpu(
        self, record: HeartbeatRecord, position: cuda.GpuPosition | None, details: StallDetails, quiet: float
    ) -> tuple[bool, float]:
        """Return whether the rank waits for another on its GPU, and for how long it is stalled outside such a wait."""
        has_open_work = bool(record.device_waits)
        if position is None:
            return has_open_work, 0.0
        standstill = (position, details.stack) if position.is_behind or details.is_launching else None
        if not (seconds := self._standstill.read(standstill, quiet)):
            # A pipeline posts its receives ahead, and works meanwhile.
            return has_open_work and bool(self._idle_seconds or details.is_synchronizing), 0.0
        # A collective is known to have started only under TORCH_NCCL_ENABLE_TIMING.
        is_in_wait = position.is_in_wait or any(each.started > each.finished for each in details.sequences)
        return (True, 0.0) if is_in_wait else (has_open_work, seconds)

    def _may_go_on(self, details: StallDetails, on_gpu: bool) -> bool:
        """Say whether a rank with a collective open is held up by something else, such as a sleep or a read."""
        usage = self._usage.get(self._pid, ProcessUsage())
        if details.has_other_work or (main := usage.threads.get(self._pid)) is None:
            return details.has_other_work
        if on_gpu:  # CUDA spins, or else blocks on a lock. torch's own waits may sleep in a loop
            return not (main.state == "R" or main.futex or details.waiting or details.is_synchronizing)
        is_recorded = any(each.queued > each.finished for each in details.sequences)
        return not is_in_host_collective(main, usage, is_recorded)

    def _find_blocker(self, record: HeartbeatRecord, details: StallDetails) -> tuple[Blocker | None, object]:
        usage = self._usage.get(self._pid, ProcessUsage())
        if details.awaits_workers:
            workers = {pid: each for pid, each in self._usage.items() if pid != self._pid}
            return find_blocked_worker(workers) or (None, None)
        if details.unrelated_tids is not None:
            return Blocker.LOCK, deadlock_fingerprint(self._pid, usage, details.unrelated_tids)
        if self._silent_seconds >= FRESH_SECONDS and not record.is_closed:  # native code has kept the GIL
            self._gil_waiters |= gil_waiters(usage, int(record.sampler_tid))  # they wake all the time
            if self._gil_waiters:
                return Blocker.LOCK, deadlock_fingerprint(self._pid, usage, {*self._gil_waiters, *details.service_tids})
        return None, None


FRESH_SECONDS = 2.0


class DetailsReader:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._has_asked = False

    def read(self, member: TorchProcess, now: float, silent_seconds: float) -> StallDetails:
        """`silent_seconds` is how long the process has been free to run, and its sampler has not."""
        record, last = member.record, StallDetails()
        with contextlib.suppress(OSError, ProtocolError):
            last = decode(read_at_most(member.path + DETAILS_SUFFIX, MAX_MESSAGE_BYTES), StallDetails)
        if not record.is_detailed or record.is_closed:
            last = StallDetails(service_tids=last.service_tids)
        elif now - record.detailed_at < FRESH_SECONDS:
            return last
        frames = self._dump(member) if silent_seconds >= FRESH_SECONDS else []
        if not frames:
            return replace(last, sequences=(), unrelated_tids=None)
        waiting = last.waiting or stacks.is_waiting(frames, has_peers=False)
        launching = stacks.is_launching(frames)
        return StallDetails(waiting, (), stacks.render(frames), is_launching=launching, service_tids=last.service_tids)

    def forget_dump(self) -> None:
        self._has_asked = False

    def _dump(self, member: TorchProcess) -> list[stacks.Frame]:
        """Ask once, and read from the next sample on: no frame can change until the GIL is let go."""
        record, path = member.record, member.path + DUMP_SUFFIX
        with contextlib.suppress(OSError):
            if self._has_asked:
                dump = read_at_most(path, stacks.MAX_DUMP_BYTES).decode(errors="replace")
                return stacks.parse_dump(dump, int(record.main_thread))
            tid = int(record.sampler_tid)
            if os.path.exists(f"/proc/{self._pid}/task/{tid}") and usage.has_open(self._pid, int(record.dump_fd), path):
                os.truncate(path, 0)
                send_signal(tid, DUMP_SIGNAL)  # Linux offers it to that thread first
                self._has_asked = True
        return []


def traceback_of(member: TorchProcess) -> str:
    try:
        return read_at_most(member.path + CRASH_SUFFIX, MAX_MESSAGE_BYTES).decode(errors="replace")
    except OSError:
        return ""
