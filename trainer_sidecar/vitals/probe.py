"""This process's sheet: when it gets one, and what goes on it. Nothing here raises, or acts without a supervisor.

The topmost process to import torch gets a sheet at once. One below it gets one only when it acts as a rank, which a
data loader's worker never does.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from trainer_sidecar import cuda
from trainer_sidecar.profiling.mailbox import Mailbox
from trainer_sidecar.profiling.profiler import Profiler
from trainer_sidecar.profiling.tools import Toolbox
from trainer_sidecar.protocol import places
from trainer_sidecar.timing import hooks
from trainer_sidecar.timing.ledger import complain
from trainer_sidecar.timing.patching import bracket, hide
from trainer_sidecar.timing.timer import timer
from trainer_sidecar.vitals import crashes, groups, optimizers, peers, recorder
from trainer_sidecar.vitals.device import Marks
from trainer_sidecar.vitals.sampler import Sampler
from trainer_sidecar.vitals.sheet import Phase, SharedSheet, Sheet, Standing, path_of_this_process

_LONGEST_TIMEOUT_SECONDS = 1e9


class Probe:
    def __init__(self) -> None:
        self._compiled = optimizers.Compiled()
        self._is_timed = False
        self._toolbox: Toolbox | None = None
        self._profiler: Profiler | None = None
        self._forget()
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._sheet = Sheet()  # nobody reads this one
        self._sampler: Sampler | None = None
        self._marks: Marks | None = None
        self._has_tried = self._has_looked_for_gpu = self._is_aside = False
        self._inherited, self._profiler = self._profiler, None  # a child must not destroy its parent's capture

    def close(self) -> None:
        self._end_profile()
        self._look_for_peers()
        sampler, self._sampler = self._sampler, None
        self._has_tried = True
        self._sheet.phase = Phase.ENDING
        if sampler:
            sampler.stop()
            with contextlib.suppress(Exception):  # the exit may yet hang
                sampler.note_crash(crashes.find(int(self._sheet.main_thread)))

    # From the start-up hook.

    def watch_torch(self) -> None:
        recorder.set_defaults(os.environ)
        with contextlib.suppress(Exception):  # first, so that an update is timed before it ends its step
            self._is_timed = hooks.install(sys.modules["torch"], timer)
        with contextlib.suppress(Exception):
            optimizers.watch(sys.modules["torch"], self._on_update, self._compiled, self._between_steps)
        with contextlib.suppress(Exception):
            self._watch_graphs(sys.modules["torch"].cuda.CUDAGraph)
        with contextlib.suppress(Exception):
            groups.watch_default_group(sys.modules["torch.distributed.distributed_c10d"], self._on_group)
            groups.watch_timeouts(sys.modules["torch.distributed"], self._on_timeout)
        with contextlib.suppress(Exception):
            self._watch_profilers()

    def note_import(self) -> None:
        if places.PULSE_ENV in os.environ and places.PULSE_TAKEN_ENV not in os.environ:
            self._enlist(Standing.IMPORTED)

    def note_failure(self, exit_code: int, error: BaseException | None = None) -> None:
        """For a forked rank, whose errors don't reach the interpreter."""
        if self._sampler:
            self._sampler.note_crash(crashes.Crash(exit_code, error))

    # From `Training`.

    def begin_training(self) -> None:
        self._enlist(Standing.TRAINS)
        if self._sheet.phase == Phase.UNTOLD:  # what optimizers did before was no step
            self._sheet.steps = self._sheet.first_step_at = self._sheet.first_step_time = 0
            timer.await_forward(None)
            if self._profiler:
                self._profiler.start_over()
        self.enter(Phase.STARTING)

    def end_training(self) -> None:
        self._end_profile()
        self.enter(Phase.ENDING)

    def enter(self, phase: Phase) -> None:
        self._sheet.phase = phase
        if phase != Phase.STEPPING:
            self._is_aside = self._is_aside or timer.begin_aside()
        elif self._is_aside:
            self._is_aside = False
            timer.end_aside()

    def begin_step(self, number: int) -> None:
        """`number` counts from 1, and goes on from the checkpoint's."""
        if self._profiler:
            self._profiler.begin_step(number, int(self._sheet.rank))

    def finish_step(self, number: int) -> None:
        self.enter(Phase.STEPPING)
        self._count(True)
        if self._profiler:
            self._profiler.end_step(number)

    @contextlib.contextmanager
    def saving(self, is_snapshot: bool = False) -> Iterator[None]:
        """A step with a snapshot still counts for the rank's speed, since every step may have one."""
        before, self._sheet.phase = self._sheet.phase, Phase.SAVING
        is_aside = timer.begin_aside(disturbs=not is_snapshot)
        try:
            yield
        finally:
            if is_aside:
                timer.end_aside()
            self._sheet.saved_at = time.monotonic()
            self._sheet.phase = before

    # Inside.

    def _on_update(self, is_new_step: bool) -> None:
        if self._sheet.standing < Standing.TRAINS:
            self._enlist(Standing.TRAINS)
        if self._sheet.phase == Phase.UNTOLD:
            self._count(is_new_step)
        elif self._sheet.phase == Phase.ENDING:
            self._count(False)

    def _between_steps(self) -> None:
        if not (self._profiler and self._toolbox and self._sheet.phase == Phase.UNTOLD):
            return
        if self._toolbox.is_in_backward:  # autograd would undo what a profiler does to this thread
            timer.await_forward(self._between_steps)
            return
        if timer.on_next_forward:
            timer.await_forward(None)
        finished = int(self._sheet.steps)
        self._profiler.end_step(finished)
        self.begin_step(finished + 1)

    def _before_first_forward(self) -> None:
        self._enlist(Standing.IMPORTED)
        self._between_steps()

    def _watch_profilers(self) -> None:
        if folder := os.environ.get(places.PROFILE_ENV):
            self._open_toolbox()
            if (order := Mailbox(folder).order()) and order.start == 1:  # no update comes before that step
                timer.await_forward(self._before_first_forward)

    def _open_toolbox(self) -> Toolbox:
        if self._toolbox is None:
            self._toolbox = Toolbox(sys.modules["torch"])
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
        sheet = self._sheet
        sheet.stepped_at = now = time.monotonic()
        if is_new_step:
            sheet.last_step_time = time.time()
            if not sheet.first_step_at:
                sheet.first_step_at, sheet.first_step_time = now, sheet.last_step_time
                self._look_for_peers()
            sheet.steps += 1
            timer.end_step(int(sheet.steps))
            self._mark_step()

    def _look_for_peers(self) -> None:
        if self._sampler and not self._sheet.has_other_peers:
            with contextlib.suppress(Exception):
                self._sheet.has_other_peers = peers.has_own_transport() or (
                    not self._sheet.world_size and peers.is_connected_to(os.environ["MASTER_ADDR"])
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
            self._marks = self._sampler.marks = Marks(torch, driver, gpu)
        except Exception as error:
            complain(f"this rank's GPU is not watched for hangs: {error!r}")
            return
        self._sheet.device_fd = self._marks.fd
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
        self._enlist(Standing.JOINED, rank)
        self._sheet.world_size = max(self._sheet.world_size, size)

    def _on_timeout(self, seconds: float) -> None:
        """It comes before its group, and so perhaps before the sheet."""
        self._enlist(Standing.IMPORTED)
        self._sheet.timeout_seconds = max(self._sheet.timeout_seconds, min(seconds, _LONGEST_TIMEOUT_SECONDS))

    def _enlist(self, standing: Standing, rank: int | None = None) -> None:
        if not self._has_tried:
            self._has_tried = True
            with contextlib.suppress(Exception):
                self._open()
        if rank is not None:
            self._sheet.rank = rank
        self._sheet.standing = max(self._sheet.standing, standing)

    def _open(self) -> None:
        if places.PULSE_ENV not in os.environ or _is_loader_worker():
            return
        path = path_of_this_process(os.environ[places.PULSE_ENV])
        self._sheet = sheet = SharedSheet(path)
        os.environ[places.PULSE_TAKEN_ENV] = "1"
        rank = os.environ.get("RANK", "")
        sheet.rank = int(rank) if rank.isdecimal() else 0
        sheet.born_at = time.monotonic()
        sheet.main_thread = threading.main_thread().ident or 0
        if self._is_timed:
            timer.attach(path, float(os.environ.get(places.REPORT_SECONDS_ENV, "0")))
        self._sampler = Sampler(path, sheet, self._compiled, float(os.environ.get(places.HANG_SECONDS_ENV, "inf")))
        if folder := os.environ.get(places.PROFILE_ENV):
            self._profiler = Profiler(Mailbox(folder), self._open_toolbox(), timer, self._pausing)


def _is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


probe = Probe()
