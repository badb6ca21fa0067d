"""This process's sheet: when it gets one, and what goes on it. Nothing here raises, or acts without a supervisor.

The topmost process to import torch gets a sheet at once. One below it gets one only when it acts as a rank, which a
data loader's worker never does.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.profiling import Mailbox
from trainer_sidecar.protocol.rank import Stepped
from trainer_sidecar.protocol.rank_file import (
    HeartbeatRecord,
    LoopPhase,
    MappedHeartbeatRecord,
    RankEvidence,
    path_of_this_process,
)
from trainer_sidecar.telemetry import cuda, flight_recorder, sampler, steps, threads, timing_hooks
from trainer_sidecar.telemetry.cuda import GpuMarks
from trainer_sidecar.telemetry.patches import bracket, hide
from trainer_sidecar.telemetry.profiler import BackendSelector, StepProfiler
from trainer_sidecar.telemetry.sampler import HeartbeatSampler
from trainer_sidecar.telemetry.sections import timer
from trainer_sidecar.telemetry.timeline import print_warning

_LONGEST_TIMEOUT_SECONDS = 1e9


class Pause(enum.Enum):
    """Why training is paused. A pause is not a stall, and is not part of any step's time."""

    SAVE = enum.auto()
    SNAPSHOT = enum.auto()
    VALIDATION = enum.auto()
    PROFILER = enum.auto()


class RankTelemetry:
    def __init__(self) -> None:
        self.paused_seconds = self.saving_seconds = 0.0
        self._pause_depth = 0
        self._compiled = steps.CompiledUpdateFlag()
        self._is_timed = False
        self._toolbox: BackendSelector | None = None
        self._profiler: StepProfiler | None = None
        self._forget()
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self.record = HeartbeatRecord()  # nobody reads this one
        self._sampler: HeartbeatSampler | None = None
        self._marks: GpuMarks | None = None
        self._has_tried = self._has_looked_for_gpu = self._is_aside = False
        self._inherited, self._profiler = self._profiler, None  # a child must not destroy its parent's capture

    def close(self) -> None:
        self._end_profile()
        self._look_for_peers()
        sampler, self._sampler = self._sampler, None
        self._has_tried = True
        self.record.phase = LoopPhase.ENDING
        if sampler:
            sampler.stop()
            with contextlib.suppress(Exception):  # the exit may yet hang
                sampler.note_crash(threads.find_crash(int(self.record.main_thread)))

    # From the start-up hook.

    def install_hooks(self) -> None:
        flight_recorder.set_env_defaults(os.environ)
        with contextlib.suppress(Exception):  # first, so that an update is timed before it ends its step
            self._is_timed = timing_hooks.install(sys.modules["torch"], timer)
        with contextlib.suppress(Exception):
            steps.watch(sys.modules["torch"], self._on_update, self._compiled, self._between_steps)
        with contextlib.suppress(Exception):
            self._watch_graphs(sys.modules["torch"].cuda.CUDAGraph)
        with contextlib.suppress(Exception):
            flight_recorder.watch_default_group(sys.modules["torch.distributed.distributed_c10d"], self._on_group)
            flight_recorder.watch_timeouts(sys.modules["torch.distributed"], self._on_timeout)
        with contextlib.suppress(Exception):
            self._watch_profilers()

    def record_torch_import(self) -> None:
        if constants.RANK_FILE_ENV in os.environ and constants.RANK_FILE_TAKEN_ENV not in os.environ:
            self._enlist(RankEvidence.IMPORTED)

    def record_failure(self, exit_code: int, error: BaseException | None = None) -> None:
        """For a forked rank, whose errors don't reach the interpreter."""
        if self._sampler:
            self._sampler.note_crash(threads.Crash(exit_code, error))

    # From `Training`.

    def begin_session(self) -> None:
        self._enlist(RankEvidence.TRAINS)
        if self.record.phase == LoopPhase.NO_SESSION:  # what optimizers did before was no step
            self.record.steps = self.record.first_step_at = self.record.first_step_time = 0
            timer.await_forward(None)
            if self._profiler:
                self._profiler.start_over()
        self.enter(LoopPhase.STARTING)

    def end_session(self) -> None:
        self._end_profile()
        self.enter(LoopPhase.ENDING)

    def enter(self, phase: LoopPhase) -> None:
        self.record.phase = phase
        if phase != LoopPhase.STEPPING:
            self._is_aside = self._is_aside or timer.begin_excluded()
        elif self._is_aside:
            self._is_aside = False
            timer.end_excluded()

    def begin_step(self, number: int) -> None:
        """`number` counts from 1, and goes on from the checkpoint's."""
        if self._profiler:
            self._profiler.begin_step(number, int(self.record.rank))

    def finish_step(self, number: int) -> None:
        self.enter(LoopPhase.STEPPING)
        self._count(True)
        if self._profiler:
            self._profiler.end_step(number)

    @contextlib.contextmanager
    def saving(self, is_snapshot: bool = False) -> Iterator[None]:
        """A step with a snapshot still counts for the rank's speed, since every step may have one."""
        before, self.record.phase = self.record.phase, LoopPhase.SAVING
        is_aside = timer.begin_excluded(disturbs=not is_snapshot)
        try:
            yield
        finally:
            if is_aside:
                timer.end_excluded()
            self.record.pause_ended_at = time.monotonic()
            self.record.phase = before

    @contextlib.contextmanager
    def paused(self, pause: Pause) -> Iterator[None]:
        began = time.monotonic()
        self._pause_depth += 1
        try:
            with self.saving(is_snapshot=pause is Pause.SNAPSHOT):
                yield
        finally:
            self._pause_depth -= 1
            if not self._pause_depth:
                seconds = time.monotonic() - began
                self.paused_seconds += seconds
                self.saving_seconds += seconds if pause in (Pause.SAVE, Pause.SNAPSHOT) else 0.0

    # Inside.

    def _on_update(self, is_new_step: bool) -> None:
        if self.record.evidence < RankEvidence.TRAINS:
            self._enlist(RankEvidence.TRAINS)
        if self.record.phase == LoopPhase.NO_SESSION:
            self._count(is_new_step)
        elif self.record.phase == LoopPhase.ENDING:
            self._count(False)

    def _between_steps(self) -> None:
        if not (self._profiler and self._toolbox and self.record.phase == LoopPhase.NO_SESSION):
            return
        if self._toolbox.is_in_backward:  # autograd would undo what a profiler does to this thread
            timer.await_forward(self._between_steps)
            return
        if timer.on_next_forward:
            timer.await_forward(None)
        finished = int(self.record.steps)
        self._profiler.end_step(finished)
        self.begin_step(finished + 1)

    def _before_first_forward(self) -> None:
        self._enlist(RankEvidence.IMPORTED)
        self._between_steps()

    def _watch_profilers(self) -> None:
        if folder := os.environ.get(constants.PROFILE_ENV):
            self._open_toolbox()
            if (order := Mailbox(folder).order()) and order.start == 1:  # no update comes before that step
                timer.await_forward(self._before_first_forward)

    def _open_toolbox(self) -> BackendSelector:
        if self._toolbox is None:
            self._toolbox = BackendSelector(sys.modules["torch"])
            self._toolbox.watch_script(lambda: self._end_profile("the script started a profiler of its own"))
        return self._toolbox

    def _end_profile(self, note: str = "") -> None:
        if self._profiler:
            self._profiler.finish(note)

    @contextlib.contextmanager
    def _pausing(self) -> Iterator[None]:
        """Like a save, but that ends in a collective, whereas this needs a beat of its own."""
        with self.saving():
            try:
                yield
            finally:
                self._count(False)

    def _count(self, is_new_step: bool) -> None:
        record = self.record
        record.stepped_at = now = time.monotonic()
        if is_new_step:
            record.last_step_time = time.time()
            if not record.first_step_at:
                record.first_step_at, record.first_step_time = now, record.last_step_time
                self._look_for_peers()
            record.steps += 1
            timer.end_step(int(record.steps))
            self._mark_step()

    def _look_for_peers(self) -> None:
        if self._sampler and not self.record.has_other_peers:
            with contextlib.suppress(Exception):
                self.record.has_other_peers = sampler.has_own_transport() or (
                    not self.record.world_size and sampler.is_connected_to(os.environ["MASTER_ADDR"])
                )

    def _mark_step(self) -> None:
        if not self._has_looked_for_gpu:
            self._look_for_gpu(sys.modules["torch"])
        if self._marks:
            self._marks.after_step()

    def _look_for_gpu(self, torch: Any) -> None:
        if self._sampler is None or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return
        self._has_looked_for_gpu = True
        try:
            if (gpu := cuda.gpu_in_use(torch)) is None or (driver := cuda.loaded_driver()) is None:
                return
            self._marks = self._sampler.marks = GpuMarks(torch, driver, gpu)
        except Exception as error:
            print_warning(f"this rank's GPU is not watched for hangs: {error!r}")
            return
        self.record.gpu_page_fd = self._marks.fd
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            timer.on_wait = self._marks.set_waiting if torch.distributed.get_world_size() > 1 else None

    def _watch_graphs(self, graph: type) -> None:
        def before_capture() -> bool:
            if self._marks:
                self._marks.before_capture()
            return False

        def after_replay() -> None:
            """A graph may hold a whole step, and its replay calls no hook and records no collective."""
            self._compiled.has_updated = True
            self._mark_step()

        def always() -> bool:
            return True

        for each in (before_capture, after_replay, always):
            hide(each, with_callees=True)
        bracket(graph, "capture_begin", before_capture, lambda: None)
        bracket(graph, "replay", always, after_replay)

    def _on_group(self, rank: int, size: int) -> None:
        self._enlist(RankEvidence.JOINED, rank)
        self.record.world_size = max(self.record.world_size, size)

    def _on_timeout(self, seconds: float) -> None:
        """It comes before its group, and so perhaps before the sheet."""
        self._enlist(RankEvidence.IMPORTED)
        self.record.timeout_seconds = max(self.record.timeout_seconds, min(seconds, _LONGEST_TIMEOUT_SECONDS))

    def _enlist(self, evidence: RankEvidence, rank: int | None = None) -> None:
        if not self._has_tried:
            self._has_tried = True
            with contextlib.suppress(Exception):
                self._open()
        if rank is not None:
            self.record.rank = rank
        self.record.evidence = max(self.record.evidence, evidence)

    def _open(self) -> None:
        if constants.RANK_FILE_ENV not in os.environ or _is_loader_worker():
            return
        path = path_of_this_process(os.environ[constants.RANK_FILE_ENV])
        self.record = record = MappedHeartbeatRecord(path)
        os.environ[constants.RANK_FILE_TAKEN_ENV] = "1"
        rank = os.environ.get("RANK", "")
        record.rank = int(rank) if rank.isdecimal() else 0
        record.created_at = time.monotonic()
        record.main_thread = threading.main_thread().ident or 0
        if self._is_timed:
            timer.attach(path, float(os.environ.get(constants.REPORT_SECONDS_ENV, "0")))
        self._sampler = HeartbeatSampler(
            path, record, self._compiled, float(os.environ.get(constants.HANG_SECONDS_ENV, "inf"))
        )
        if folder := os.environ.get(constants.PROFILE_ENV):
            self._profiler = StepProfiler(Mailbox(folder), self._open_toolbox(), timer, self._pausing)


def _is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


telemetry = RankTelemetry()


class StepTimer:
    """Counts and times the steps of one training session, and reports them to the supervisor."""

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._phase = LoopPhase.STARTING
        self._finished: int | None = None
        self._began = self._clock()
        self._earlier_saving_seconds = telemetry.saving_seconds

    def enter_loop(self) -> None:
        telemetry.enter(self._phase)

    def leave_loop(self) -> None:
        telemetry.enter(LoopPhase.ENDING)

    def begin(self, number: int) -> None:
        """Start step `number`. Steps count from 1, and go on from the checkpoint's."""
        telemetry.begin_step(number)
        self._finished, self._began = number - 1, self._clock()

    def finish(self, number: int) -> float:
        """Record that `number` steps are finished, and return the seconds that the last one took, without pauses."""
        now, count = self._clock(), 1 if self._finished is None else max(number - self._finished, 1)
        seconds = max(now - self._began, 0.0) / count
        self._finished, self._began, self._phase = number, now, LoopPhase.STEPPING
        telemetry.finish_step(number)
        self._send(Stepped(number, seconds, telemetry.saving_seconds - self._earlier_saving_seconds))
        return seconds

    @staticmethod
    def _clock() -> float:
        return time.monotonic() - telemetry.paused_seconds
