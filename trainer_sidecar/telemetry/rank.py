"""The telemetry of this process: the one object that torch's hooks and the training session report to.

There is one source of steps. Until a training session begins, a step is an optimizer's update. From then on it is what
the session's `StepTimer` says. Either way `_finish_step` counts it in the telemetry file, ends it in the section timer
and marks it on the GPU.

The topmost process to import torch creates its telemetry file at once. A process below it creates one only when it acts
as a rank, which a data loader's worker never does. Nothing here raises, and without a supervisor nothing is published.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from trainer_sidecar import torch_compat
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.profiling import read_request
from trainer_sidecar.protocol.rank import FirstStep, Stepped
from trainer_sidecar.protocol.telemetry_file import (
    HeartbeatRecord,
    LoopPhase,
    MissingPatches,
    RankCertainty,
    RecentTraces,
    TelemetryFile,
    path_of_this_process,
)
from trainer_sidecar.telemetry import cuda, flight_recorder, patches, sampler, steps, threads, timing_hooks
from trainer_sidecar.telemetry.patches import Function, Purpose
from trainer_sidecar.telemetry.profiler import BackendSelector, StepProfiler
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
    """Owns the process's telemetry file, sampler thread, GPU marks and profiler, and connects them to torch."""

    def __init__(self) -> None:
        self.paused_seconds = 0.0  # in all pauses so far
        self.saving_seconds = 0.0  # in those that were saves or snapshots
        self._pause_depth = 0
        self._compiled = steps.CompiledUpdateFlag()
        self._timing: timing_hooks.TimingHooks | None = None
        self._backends: BackendSelector | None = None
        self._profiler: StepProfiler | None = None
        self._reset()
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.file: TelemetryFile | None = None
        self.record = HeartbeatRecord()  # nobody reads this one
        self._sampler: sampler.HeartbeatSampler | None = None
        self._marks: cuda.GpuMarks | None = None
        self._has_tried_to_open = self._has_looked_for_gpu = self._is_outside_loop = False
        self._parents_profiler, self._profiler = self._profiler, None  # a child must not destroy its parent's capture

    def close(self) -> None:
        """Write any open profile and stop the sampler. The process will create no file after this."""
        self._end_profile()
        self._detect_other_peers()
        stopping, self._sampler = self._sampler, None
        self._has_tried_to_open = True
        self.record.phase = LoopPhase.ENDING
        if stopping:
            stopping.stop()
            with contextlib.suppress(Exception):  # the exit may yet hang, and the supervisor must then know why
                stopping.publish_crash(threads.find_crash(int(self.record.main_thread)))

    # Called by the supervisor's bootstrap code.

    def install_hooks(self) -> None:
        """Hook and patch torch, which must have been imported."""
        torch = sys.modules["torch"]
        flight_recorder.set_env_defaults(os.environ)
        patches.missing.on_change = self._publish_missing_patches
        with _reporting_failure("the hooks that time steps"):
            self._timing = timing_hooks.install(torch, timer)
        with _reporting_failure("the optimizer hooks"):
            steps.install_optimizer_hooks(torch, self._compiled, self._before_update, self._after_update)
        with _reporting_failure("torch.cuda.CUDAGraph"):
            self._patch_cuda_graphs()
        with _reporting_failure("torch.distributed"):
            flight_recorder.patch_process_groups(torch.distributed, self._on_default_group, self._on_timeout)
        with _reporting_failure("torch.profiler"):
            self._patch_profilers()
        with contextlib.suppress(Exception):
            if (request := read_request(os.environ[constants.PROFILE_ENV])) and request.start == 1:
                timer.call_before_next_forward(self._before_first_forward)  # no update comes before that step

    def record_torch_import(self) -> None:
        if constants.TELEMETRY_FILE_ENV in os.environ and constants.TELEMETRY_FILE_TAKEN_ENV not in os.environ:
            self._record_evidence(RankCertainty.IMPORTED)

    def record_failure(self, exit_code: int, error: BaseException | None = None) -> None:
        """Publish the failure of a forked rank, whose errors don't reach the interpreter."""
        if self._sampler:
            self._sampler.publish_crash(threads.Crash(exit_code, error))

    # Called by the training session, directly or through its `StepTimer`.

    def begin_session(self) -> None:
        """From now on, the session says what a step is. Earlier updates of optimizers no longer count."""
        self._record_evidence(RankCertainty.TRAINS)
        if self.record.phase == LoopPhase.NO_SESSION:
            self.record.steps = self.record.first_step_at = self.record.first_step_time = 0
            timer.call_before_next_forward(None)
            if self._profiler:
                self._profiler.discard_all()
        self.set_phase(LoopPhase.STARTING)

    def end_session(self) -> None:
        self._end_profile()
        self.set_phase(LoopPhase.ENDING)

    def set_phase(self, phase: LoopPhase) -> None:
        self.record.phase = phase
        if phase != LoopPhase.STEPPING:
            self._is_outside_loop = self._is_outside_loop or timer.begin_excluded()
        elif self._is_outside_loop:
            self._is_outside_loop = False
            timer.end_excluded()

    def begin_step(self, number: int) -> None:
        if self._profiler:
            self._profiler.begin_step(number, int(self.record.rank))

    def finish_session_step(self, session: int, step: Stepped) -> None:
        self.set_phase(LoopPhase.STEPPING)
        if self.file:
            self.file.add_session_step(session, step)
        self._finish_step()

    def end_profiled_step(self, number: int) -> None:
        if self._profiler:
            self._profiler.end_step(number)

    @contextlib.contextmanager
    def paused(self, pause: Pause) -> Iterator[None]:
        """Announce a pause, which hang detection allows for and step times leave out. Pauses may be nested."""
        began, phase = time.monotonic(), self.record.phase
        self.record.phase = LoopPhase.SAVING
        self._pause_depth += 1
        # A step with a snapshot still counts for the rank's speed, since every step may have one.
        is_excluded = timer.begin_excluded(disturbs=pause is not Pause.SNAPSHOT)
        try:
            yield
        finally:
            if is_excluded:
                timer.end_excluded()
            self.record.pause_ended_at = now = time.monotonic()
            if pause is Pause.PROFILER:  # the other pauses end in a collective, which counts as progress
                self.record.stepped_at = now
            self.record.phase = phase
            self._pause_depth -= 1
            if not self._pause_depth:
                self.paused_seconds += now - began
                self.saving_seconds += now - began if pause in (Pause.SAVE, Pause.SNAPSHOT) else 0.0

    # Steps.

    def _before_update(self, optimizer: object) -> None:
        if self._timing:
            self._timing.begin_update(optimizer)

    def _after_update(self, is_new_step: bool, is_step_over: bool) -> None:
        """The order matters: an update is timed before it ends its step, and the profiler needs the new count."""
        timer.end_update()
        if self.record.evidence < RankCertainty.TRAINS:
            self._record_evidence(RankCertainty.TRAINS)
        if self.record.phase == LoopPhase.NO_SESSION and is_new_step:
            self._finish_step()
        elif self.record.phase in (LoopPhase.NO_SESSION, LoopPhase.ENDING):
            self.record.stepped_at = time.monotonic()  # it is progress, though not a step
        if is_step_over:
            self._advance_profiler()

    def _finish_step(self) -> None:
        record = self.record
        record.stepped_at = now = time.monotonic()
        record.last_step_time = time.time()
        if not record.first_step_at:
            record.first_step_at, record.first_step_time = now, record.last_step_time
            self._detect_other_peers()
        record.steps += 1
        timer.end_step(int(record.steps))
        self._mark_step_on_gpu()

    # Profilers.

    def _patch_profilers(self) -> BackendSelector:
        if self._backends:
            return self._backends
        backends = self._backends = BackendSelector(sys.modules["torch"])

        def before_start() -> None:
            """Any profiler of torch's is about to start. It may be rtj's own, which has no capture yet."""
            self._end_profile("the script started a profiler of its own")
            backends.is_torch_profiler_busy = True
            if self._timing and self._timing.kernels:
                self._timing.kernels.release_cupti()

        def after_stop() -> None:
            backends.is_torch_profiler_busy = False

        patches.call_before(Purpose.PROFILER_START, before_start)
        patches.bracket(Purpose.PROFILER_STOP, lambda: True, after_stop)
        return backends

    def _advance_profiler(self) -> None:
        """Without a session, move the profiler from one step to the next."""
        if not (self._profiler and self.record.phase == LoopPhase.NO_SESSION):
            return
        if timing_hooks.is_in_backward():  # autograd would undo what a profiler does to this thread
            timer.call_before_next_forward(self._advance_profiler)
            return
        if timer.on_next_forward:
            timer.call_before_next_forward(None)
        finished = int(self.record.steps)
        self._profiler.end_step(finished)
        self.begin_step(finished + 1)

    def _before_first_forward(self) -> None:
        self._record_evidence(RankCertainty.IMPORTED)
        self._advance_profiler()

    def _end_profile(self, note: str = "") -> None:
        if self._profiler:
            self._profiler.finish(note)

    # GPUs.

    def _mark_step_on_gpu(self) -> None:
        if not self._has_looked_for_gpu:
            self._start_gpu_marks(sys.modules["torch"])
        if self._marks:
            self._marks.after_step()

    def _start_gpu_marks(self, torch: Any) -> None:
        if self._sampler is None or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return
        self._has_looked_for_gpu = True
        try:
            if (gpu := cuda.gpu_in_use(torch)) is None or (driver := cuda.loaded_driver()) is None:
                return
            self._marks = self._sampler.marks = cuda.GpuMarks(torch, driver, gpu)
        except Exception as error:
            print_warning(f"this rank's GPU is not watched for hangs: {error!r}")
            return
        self.record.gpu_page_fd = self._marks.fd
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            timer.on_wait = self._marks.set_waiting if torch.distributed.get_world_size() > 1 else None

    def _patch_cuda_graphs(self) -> None:
        def wrap_capture_begin(original: Function) -> Function:
            def capture_begin(*arguments: Any, **options: Any) -> None:
                before_capture()
                try:
                    original(*arguments, **options)
                except BaseException:
                    timer.set_capturing(False)
                    raise

            return capture_begin

        def before_capture() -> None:
            if self._marks:
                self._marks.before_capture()
            if self._timing:
                self._timing.begin_capture()

        def before_replay() -> bool:
            if self._timing:
                self._timing.begin_replay()
            return True

        def after_replay() -> None:
            self._compiled.has_updated = True
            self._mark_step_on_gpu()

        for function in (before_capture, before_replay, after_replay):
            torch_compat.hide_from_dynamo(function, with_callees=True)
        patches.install(Purpose.GRAPH_CAPTURE_BEGIN, wrap_capture_begin)
        patches.bracket(Purpose.GRAPH_REPLAY, before_replay, after_replay)

    # Other ranks.

    def _on_default_group(self, rank: int, size: int) -> None:
        self._record_evidence(RankCertainty.JOINED, rank)
        self.record.world_size = max(self.record.world_size, size)

    def _on_timeout(self, seconds: float) -> None:
        self._record_evidence(RankCertainty.IMPORTED)  # a timeout comes before its group, so there may be no file yet
        self.record.timeout_seconds = max(self.record.timeout_seconds, min(seconds, _LONGEST_TIMEOUT_SECONDS))

    def _detect_other_peers(self) -> None:
        if self._sampler and not self.record.has_other_peers:
            with contextlib.suppress(Exception):
                self.record.has_other_peers = sampler.has_own_transport() or (
                    not self.record.world_size and sampler.is_connected_to(os.environ["MASTER_ADDR"])
                )

    # The telemetry file.

    def _record_evidence(self, evidence: RankCertainty, rank: int | None = None) -> None:
        """Record a sign that this process is a rank. The first one creates the telemetry file."""
        if not self._has_tried_to_open:
            self._has_tried_to_open = True
            try:
                self._open()
            except FileNotFoundError:
                pass  # the folder is an earlier attempt's, as for a command that runs on after its torchrun
            except Exception as error:
                with contextlib.suppress(Exception):
                    print_warning(f"this rank may not be timed, or watched for hangs: {error!r}")
        if rank is not None:
            self.record.rank = rank
        self.record.evidence = max(self.record.evidence, evidence)

    def _open(self) -> None:
        if constants.TELEMETRY_FILE_ENV not in os.environ or _is_loader_worker():
            return
        self.file = file = TelemetryFile(path_of_this_process(os.environ[constants.TELEMETRY_FILE_ENV]))
        self.record = record = file.record
        os.environ[constants.TELEMETRY_FILE_TAKEN_ENV] = "1"
        rank = os.environ.get("RANK", "")
        record.rank = int(rank) if rank.isdecimal() else 0
        record.created_at = time.monotonic()
        record.main_thread = threading.main_thread().ident or 0
        if self._timing:
            timer.attach(file, float(os.environ.get(constants.REPORT_SECONDS_ENV, "0")))
        self._publish_missing_patches()
        hang_seconds = float(os.environ.get(constants.HANG_SECONDS_ENV, "inf"))
        self._sampler = sampler.HeartbeatSampler(file, self._compiled, hang_seconds)
        if folder := os.environ.get(constants.PROFILE_ENV):
            self._profiler = StepProfiler(
                functools.partial(read_request, folder),
                lambda traces: file.publish(RecentTraces(traces)),
                self._patch_profilers(),
                timer,
                functools.partial(self.paused, Pause.PROFILER),
            )

    def _publish_missing_patches(self) -> None:
        if self.file and (targets := tuple(patches.missing.names)):
            version = torch_compat.torch_version()
            self.file.publish(MissingPatches(version, targets))
            timer.mark_unreliable(f"rtj could not patch {targets[0]} under torch {version}")


@contextlib.contextmanager
def _reporting_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        patches.missing.add(what)


def _is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


telemetry = RankTelemetry()
_session_numbers = itertools.count(1)


class StepTimer:
    """Counts and times the steps of one training session. Its clock stands still during `telemetry.paused`.

    Every step goes into the telemetry file. The first is also announced with `send`, so that the supervisor learns at
    once that training has begun, and where to read the later steps. Without a file, every step is sent.
    """

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._session = next(_session_numbers)
        self._has_stepped = False
        self._finished: int | None = None
        self._began = self._clock()
        self._earlier_saving_seconds = telemetry.saving_seconds

    def enter_loop(self) -> None:
        self._finished = None
        telemetry.set_phase(LoopPhase.STEPPING if self._has_stepped else LoopPhase.STARTING)

    def leave_loop(self) -> None:
        telemetry.set_phase(LoopPhase.ENDING)

    def begin(self, number: int) -> None:
        """Start step `number`. Steps count from 1, and go on from the checkpoint's.

        Within a loop a step is timed from the end of the one before, since frameworks fetch their batches in between.
        """
        telemetry.begin_step(number)
        if not self._has_stepped:  # pauses during the session's start did not hold training up
            self._earlier_saving_seconds = telemetry.saving_seconds
        if self._finished != number - 1:
            self._finished, self._began = number - 1, self._clock()

    def finish(self, number: int) -> float:
        """Record that `number` steps are finished, and return the seconds that the last one took, without pauses."""
        now = self._clock()
        count = 1 if self._finished is None else max(number - self._finished, 1)  # Lightning counts each optimizer
        saving_seconds = telemetry.saving_seconds - self._earlier_saving_seconds
        step = Stepped(number, max(now - self._began, 0.0) / count, saving_seconds, time.time())
        self._finished, self._began = number, now
        telemetry.finish_session_step(self._session, step)
        if not self._has_stepped:
            self._has_stepped = True
            self._send(FirstStep(step, telemetry.file.path if telemetry.file else "", self._session))
        elif not telemetry.file:
            self._send(step)
        telemetry.end_profiled_step(number)  # last, since writing a trace may take long
        return step.seconds

    @staticmethod
    def _clock() -> float:
        return time.monotonic() - telemetry.paused_seconds
