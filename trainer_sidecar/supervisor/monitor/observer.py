"""Turns the samples of one rank's process into its `RankState`: what is true of it, and for how long.

It combines three sources: the `StallDetails` that the rank's sampler publishes, what /proc shows of its threads
(`usage.py`), and the marks of its GPU. If native code keeps the GIL, so that the sampler can't run, faulthandler dumps
the stack instead.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable
from dataclasses import replace

from trainer_sidecar.bounded_read import read_at_most
from trainer_sidecar.protocol import stacks
from trainer_sidecar.protocol.heartbeat import Blocker, RankState
from trainer_sidecar.protocol.telemetry_file import (
    DUMP_SIGNAL,
    DUMP_SUFFIX,
    GpuPosition,
    HeartbeatRecord,
    StallDetails,
    read_gpu_position,
    read_message,
)
from trainer_sidecar.supervisor.monitor import usage
from trainer_sidecar.supervisor.monitor.ranks import TorchProcess
from trainer_sidecar.supervisor.monitor.usage import Liveness, ProcessUsage
from trainer_sidecar.supervisor.processes import send_signal

_STALE_SECONDS = 2.0  # a sampler that has not run for so long is taken to be waiting for the GIL


class _UnchangedTimer:
    """Measures how long a value has stayed the same. None always counts as a change."""

    def __init__(self) -> None:
        self._value: object = None
        self._since = 0.0

    def update(self, value: object, now: float) -> float:
        if value is None or value != self._value:
            self._value, self._since = value, now
        return now - self._since


class RankObserver:
    """Observes one process. `elapsed` is the time since the last sample, or 0 if the supervisor itself was held up."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.stopped_seconds = self._failed_seconds = 0.0
        self._stop: object = None
        self._record = HeartbeatRecord()
        self._details = StallDetails()  # the last that could be read: the rank may be rewriting them
        self._silent_seconds = 0.0  # how long the process has been free to run, and its sampler has not run
        self._gil_waiters: set[int] = set()
        self._has_asked_for_dump = False
        self._transfers = 0  # how many samples found that it had moved data in bulk
        self.reset_stall()

    def reset_stall(self) -> None:
        """Forget what was measured during the last stall, because the pod has made progress."""
        self._usage: dict[int, ProcessUsage] = {}
        self._idle_seconds = 0.0
        self._wait, self._standstill, self._blockage = _UnchangedTimer(), _UnchangedTimer(), _UnchangedTimer()

    def update(self, liveness: Liveness, record: HeartbeatRecord, elapsed: float) -> None:
        """Call this at every sample."""
        is_still_stopped = liveness.stop is not None and liveness.stop == self._stop
        self.stopped_seconds = self.stopped_seconds + elapsed if is_still_stopped else 0.0
        if record.sampled_at != self._record.sampled_at or liveness.stop is not None:
            self._silent_seconds, self._gil_waiters, self._has_asked_for_dump = 0.0, set(), False
        elif self._stop is None:
            self._silent_seconds += elapsed
        self._failed_seconds += elapsed if self._record.exit_code else 0.0
        self._stop, self._record = liveness.stop, record

    def measure(self, pids: Iterable[int], sampler_tids: Collection[int], elapsed: float) -> None:
        """Read the usage of `pids`: the rank and the processes below it. Call this at every sample of a stall."""
        before = self._usage
        self._usage = {pid: usage.usage_of(pid, sampler_tids, before.get(pid)) for pid in pids}
        if own := self._usage.get(self._pid):
            self._usage[self._pid] = replace(own, socket_bytes=int(self._record.socket_bytes))
        if elapsed and not usage.did_work(before, self._usage, elapsed, self._pid if self._silent_seconds else None):
            self._idle_seconds += elapsed
        else:
            self._idle_seconds = 0.0
        if usage.did_move_data(before, self._usage, elapsed):  # after a crash, that may be the script's own save
            self._transfers, self._failed_seconds = self._transfers + 1, 0.0

    def state(self, rank: int, process: TorchProcess | None, now: float, quiet: float) -> RankState:
        """Describe the rank, `quiet` seconds into the pod's stall. This may signal it, to make it dump its stack."""
        state = RankState(rank, round(self.stopped_seconds, 1), round(self._idle_seconds, 1))
        if process is None:
            return state
        record, details = process.record, self._read_details(process, now)
        position = read_gpu_position(self._pid, int(record.gpu_page_fd)) if record.gpu_page_fd else None
        on_gpu, stalled_seconds = self._assess_gpu(record, position, details, quiet)
        waiting = on_gpu or details.waiting
        may_go_on = waiting and self._may_go_on(details, on_gpu)
        # A host that wakes up is not stuck. One that only runs ahead of its GPU is soon blocked.
        main = self._own_usage.threads.get(self._pid)
        wakes = main.wakes if main and not (on_gpu or may_go_on) else 0
        waited = self._wait.update((details.stack, may_go_on, wakes, self._transfers) if waiting else None, quiet)
        blocker, fingerprint = (None, None) if position and position.is_behind else self._find_blocker(record, details)
        return replace(
            state,
            waiting=waiting,
            sequences=details.sequences,
            stack=details.stack,
            waiting_from=round(quiet - waited, 1) if waiting else 0.0,
            waits_on_gpu=on_gpu,
            may_go_on=may_go_on,
            stalled_seconds=0.0 if may_go_on else round(stalled_seconds, 1),
            blocked_seconds=round(self._blockage.update(fingerprint, quiet), 1),
            blocker=blocker or Blocker.LOCK,
            exit_code=int(record.exit_code),
            failed_seconds=round(self._failed_seconds, 1),
        )

    @property
    def _own_usage(self) -> ProcessUsage:
        return self._usage.get(self._pid, ProcessUsage())

    def _assess_gpu(
        self, record: HeartbeatRecord, position: GpuPosition | None, details: StallDetails, quiet: float
    ) -> tuple[bool, float]:
        """Return whether the rank waits for another on its GPU, and how long it has stood still outside such a wait."""
        has_open_work = bool(record.device_waits)
        if position is None:
            return has_open_work, 0.0
        standstill = (position, details.stack) if position.is_behind or details.is_launching else None
        if not (seconds := self._standstill.update(standstill, quiet)):
            # A pipeline posts its receives ahead, and works meanwhile.
            return has_open_work and bool(self._idle_seconds or details.is_synchronizing), 0.0
        # A collective is known to have started only under TORCH_NCCL_ENABLE_TIMING.
        is_in_wait = position.is_in_wait or any(each.started > each.finished for each in details.sequences)
        return (True, 0.0) if is_in_wait else (has_open_work, seconds)

    def _may_go_on(self, details: StallDetails, on_gpu: bool) -> bool:
        """Whether a rank with a collective open is held up by something else, such as a sleep or a read."""
        if details.has_other_work or (main := self._own_usage.threads.get(self._pid)) is None:
            return details.has_other_work
        if on_gpu:  # CUDA spins, or else blocks on a lock. torch's own waits may sleep in a loop
            return not (main.state == "R" or main.futex or details.waiting or details.is_synchronizing)
        is_recorded = any(each.queued > each.finished for each in details.sequences)
        return not usage.is_in_host_collective(main, self._own_usage, is_recorded)

    def _find_blocker(self, record: HeartbeatRecord, details: StallDetails) -> tuple[Blocker | None, object]:
        """Return what may have blocked the rank for good, and a fingerprint that must stay the same to prove it."""
        if details.awaits_workers:
            workers = {pid: each for pid, each in self._usage.items() if pid != self._pid}
            return usage.find_blocked_worker(workers) or (None, None)
        if details.unrelated_tids is not None:
            return Blocker.LOCK, usage.deadlock_fingerprint(self._pid, self._own_usage, details.unrelated_tids)
        if self._silent_seconds >= _STALE_SECONDS and not record.is_closed:  # native code has kept the GIL
            self._gil_waiters |= usage.gil_waiters(self._own_usage, int(record.sampler_tid))  # they wake all the time
            if self._gil_waiters:
                unrelated_tids = {*self._gil_waiters, *details.service_tids}
                return Blocker.LOCK, usage.deadlock_fingerprint(self._pid, self._own_usage, unrelated_tids)
        return None, None

    def _read_details(self, process: TorchProcess, now: float) -> StallDetails:
        """Return the sampler's details if they are fresh, and otherwise what is still true of them, or a dump shows."""
        self._details = read_message(process.path, StallDetails) or self._details
        record, last = process.record, self._details
        if not record.is_detailed or record.is_closed:
            last = StallDetails(service_tids=last.service_tids)
        elif now - record.detailed_at < _STALE_SECONDS:
            return last
        frames = self._dump_stack(process) if self._silent_seconds >= _STALE_SECONDS else []
        if not frames:
            return replace(last, sequences=(), unrelated_tids=None)
        return StallDetails(
            waiting=last.waiting or stacks.is_waiting(frames, has_peers=False),
            stack=stacks.render(frames),
            is_launching=stacks.is_launching(frames),
            service_tids=last.service_tids,
        )

    def _dump_stack(self, process: TorchProcess) -> list[stacks.Frame]:
        """Ask for a dump once, and read it from the next sample on: no frame can change until the GIL is released."""
        record, path = process.record, process.path + DUMP_SUFFIX
        with contextlib.suppress(OSError):
            if self._has_asked_for_dump:
                dump = read_at_most(path, stacks.MAX_DUMP_BYTES).decode(errors="replace")
                return stacks.parse_dump(dump, int(record.main_thread))
            tid = int(record.sampler_tid)
            if os.path.exists(f"/proc/{self._pid}/task/{tid}") and usage.has_open(self._pid, int(record.dump_fd), path):
                os.close(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK))
                send_signal(tid, DUMP_SIGNAL)  # Linux offers it to that thread first
                self._has_asked_for_dump = True
        return []
