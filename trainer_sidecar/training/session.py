"""The one engine behind `Training` and the frameworks' callbacks: resuming, the step boundary, saving and stopping.

A session lasts for one training in one rank, and has two lifetimes in it. The stop signal's handler, the supervisor
client and the hold on the checkpoint path last from `open` to `close`. Everything that involves other ranks belongs
to a `Membership`, and lasts from `join` to `leave`, which may be repeated.

An ordinary step makes no collective call. Whatever must happen on all ranks, such as a save or a stop, is first
requested from the consensus, which picks a step boundary. `pass_boundary` then acts on the decision.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Collection, Iterator

import torch.distributed as dist

from trainer_sidecar.checkpoint.restoring import Restored
from trainer_sidecar.distributed.consensus import Vote, tally
from trainer_sidecar.distributed.control_group import ControlGroup, has_process_group
from trainer_sidecar.distributed.membership import Membership, RendezvousInfo
from trainer_sidecar.errors import RestoreError, SaveError
from trainer_sidecar.protocol.rank import STOPPED_EXIT_CODE, LoopInfo, SaveSettings, SessionEnded, Stopped, Stopping
from trainer_sidecar.protocol.snapshot_memory import ShmStore
from trainer_sidecar.telemetry.rank import Pause, StepTimer, telemetry
from trainer_sidecar.training import rng
from trainer_sidecar.training.adapter import Adapter, Place
from trainer_sidecar.training.checkpointer import (
    Checkpointer,
    may_be_transient,
    pause_before_retry,
    seconds_after_failed_save,
    seconds_between_saves,
    should_cancel_older_save,
)
from trainer_sidecar.training.data.workers import WorkerSignalBlocker
from trainer_sidecar.training.path_ownership import PathOwnership
from trainer_sidecar.training.settings import Settings
from trainer_sidecar.training.snapshot_scheduler import SnapshotScheduler
from trainer_sidecar.training.state.finite import FiniteCheck
from trainer_sidecar.training.stop_signal import StopSignalHandler
from trainer_sidecar.training.supervisor_client import SupervisorClient


class TrainingSession:
    """An adapter makes these calls, in the same order on all ranks:

        open()
        join(info)
        resume(adapter)
        begin(step)                # once the state is loaded
        enter_loop(last_step)
        for each step:
            begin_step()
            finish_step(step)
            pass_boundary()        # may snapshot, save, or raise SystemExit
        save(Place.END, is_last=True)
        finish()
        close(error)               # whatever happened

    `trained` and `data` serve to tell this training from the script's others on the same checkpoint path.
    """

    def __init__(self, settings: Settings, trained: Collection[object] = (), data: object = None) -> None:
        self.settings = settings
        self.step = 0  # how many steps are finished, those of earlier attempts included
        self.client = SupervisorClient(dist.get_rank() if has_process_group() else _rank_from_launcher())
        self.ownership = PathOwnership(settings, self.client, trained, data)
        self._timer = StepTimer(self.client.send)
        self._process_resources = contextlib.ExitStack()
        self._stop_signal: StopSignalHandler | None = None
        self._from_supervisor = SaveSettings()
        self._has_reported_stopping = threading.Lock()  # a flag that only one thread can set
        self._has_stopped = self._has_failed = self._is_closed = False
        self._is_memory_usable = True  # unless an earlier membership has left a snapshot thread behind

        self._membership: Membership | None = None
        self.checkpointer: Checkpointer  # these four from `resume` on
        self._adapter: Adapter
        self._finite: FiniteCheck
        self._snapshots: SnapshotScheduler
        self._restored: Restored | None = None  # from `resume` to `begin`
        self._load_seconds = 0.0

        self._last_step: int | None = None
        self._has_constant_batch = self._is_looping = False
        self._step_seconds = 0.0
        self._has_new_step = False  # since the last boundary
        self._has_changed_since_save = self._has_last_save_failed = self._has_requested_save = False
        self._interval_began = time.monotonic()

    # The process.

    def open(self) -> None:
        """Take over the stop signal, and connect to the supervisor."""
        telemetry.begin_session()
        resources = self._process_resources
        resources.callback(self.client.close)
        resources.callback(WorkerSignalBlocker(self.settings.stop_signal).close)
        if threading.current_thread() is threading.main_thread():
            self._stop_signal = StopSignalHandler(self.settings.stop_signals, self._on_signal)
            resources.callback(self._stop_signal.close)
        self.client.connect(self._on_settings)  # only now, since hello tells the supervisor that it may send the signal
        if self._stop_signal is None:
            self.client.warn("SignalsNotHeard", "Training is not on the main thread, so no signal can make it save")

    def close(self, error: BaseException | None, *, has_failed: bool = False) -> None:
        """Undo `join` and `open`. The training has failed if there is an `error`, or if the caller says so."""
        if self._is_closed:
            return
        self._is_closed, self._has_failed = True, has_failed or error is not None
        if not self._has_failed:
            self.client.send(SessionEnded())
        telemetry.end_session()
        try:
            with self._process_resources:
                self.leave()
        finally:
            self.ownership.release(error)

    def forward_late_signal(self) -> None:
        """After `close`: pass a stop signal that came too late for this session on to its earlier handler."""
        if self._is_signalled and self._stop_signal and self._stop_signal.received:
            signal.raise_signal(self._stop_signal.received)

    # The membership.

    @property
    def membership(self) -> Membership:
        assert self._membership is not None, "call join first"
        return self._membership

    @property
    def control_group(self) -> ControlGroup:
        return self.membership.control_group

    def join(self, info: RendezvousInfo) -> None:
        """Connect to the other ranks, after leaving any earlier membership. A collective call; `resume` must follow."""
        self.leave()
        self._membership = Membership(info, self._report_stopping, self._on_store_lost)
        if info.world_size > 1:
            self.client.rank = info.rank
        if self._is_signalled:
            self._membership.consensus.request_stop()
        self._membership.consensus.request_saves_up_to(self._from_supervisor.requests)

    def leave(self) -> None:
        """Close the membership, with its checkpointer and its snapshots' threads. This is not a collective call."""
        membership, self._membership, self._is_looping = self._membership, None, False
        if membership:
            membership.close()

    # Resuming.

    def resume(self, adapter: Adapter) -> None:
        """Take the checkpoint path, and hand `adapter` the newest snapshot or checkpoint. A collective call."""
        membership, group = self.membership, self.control_group
        self._adapter, self._finite = adapter, FiniteCheck(group, self.client, adapter.trained())
        folder = self.ownership.acquire(group)
        if folder is None:
            self.client.warn(
                "NoCheckpointPath",
                "No checkpoint path is set, so rtj saves nothing and every restart begins anew. "
                f"Set checkpoint.path in the job, RTJ_CHECKPOINT_PATH, or {adapter.path_argument}",
            )
        self._load_seconds, random_state = 0.0, rng.capture()
        with self.loading():
            config = self.settings.snapshots if self._is_memory_usable else None
            store = ShmStore(config, folder.path) if folder and config else None
            self._snapshots = SnapshotScheduler(membership, self.client, store, adapter, self.request_save)
            self.checkpointer = Checkpointer(group, self.client, folder, adapter)
            membership.close_with(self._close_snapshots)
            membership.close_with(lambda: self.checkpointer.close(self._has_failed))
            self._restored = self.checkpointer.restore(lambda selector: self._snapshots.restore(selector, self._finite))
            adapter.load(self._restored)
        if self._restored is None:  # a `state_dict` may have drawn random numbers
            rng.restore(random_state)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Count the block as time spent loading. A `RestoreError` in it fails the job, since no restart would help."""
        began = time.monotonic()
        try:
            yield
        except RestoreError as error:
            self.client.fatal("RestoreFailed", str(error))
            raise
        finally:
            self._load_seconds += time.monotonic() - began

    def begin(self, step: int) -> None:
        """Start from `step`, now that all state is loaded, and tell the supervisor. A collective call.

        If `resume` found nothing, `step` may still be above 0: a framework may have loaded the user's own checkpoint.
        """
        restored, self._restored = self._restored, None
        checkpointer, is_native = self.checkpointer, self._adapter.native_format is not None
        stored_step = restored.stored_step if restored else None  # None unless it is a snapshot
        with self.loading():
            if restored and restored.step != step:
                raise RestoreError(f"{restored.path} is of step {restored.step}, but training would go on from {step}")
            if is_native:  # since `resume`, the framework may have wrapped, moved or replaced the model
                self._finite = FiniteCheck(self.control_group, self.client, self._adapter.trained())
            elif restored and stored_step is None:
                self._finite.check(step)
            checkpointer.take_over()
            if checkpointer.folder:
                self._snapshots.start(checkpointer.folder, step)
        self.step, checkpointer.saved_step = step, step if stored_step is None else stored_step
        self._has_new_step = self._has_changed_since_save = False
        self._interval_began = time.monotonic()
        self._log_resume(restored)
        earlier_step = None if checkpointer.saved_step == step else checkpointer.saved_step
        self.ownership.report_resumed(step, self._load_seconds, earlier_step, is_fresh=restored is None)

    def _log_resume(self, restored: Restored | None) -> None:
        if restored:
            is_in_memory = self.settings.snapshots and restored.path.is_relative_to(self.settings.snapshots.folder)
            source = "memory" if is_in_memory else restored.path
            self.client.log(f"Resumed at step {self.step} from {source} in {self._load_seconds:.2f} s")
        elif self.checkpointer.folder:
            self.client.log(f"No checkpoint in {self.checkpointer.folder.path}: starting at step {self.step}")

    # Steps.

    def enter_loop(self, last_step: int | None, *, has_constant_batch: bool = False) -> None:
        """Tell the supervisor of a loop that ends at `last_step`, if that is known. A script may run several."""
        self._last_step, self._has_constant_batch = last_step, has_constant_batch
        self._is_looping, self._step_seconds = True, 0.0
        self._timer.enter_loop()
        self._report_loop_info(can_save=self.settings.path is not None)

    def leave_loop(self) -> None:
        self._is_looping = False
        self._timer.leave_loop()

    def begin_step(self) -> None:
        """Start timing a step. Rank 0 requests a periodic save now, so that the vote is over when the step is."""
        self._timer.begin(self.step + 1)
        if self.control_group.rank != 0 or not self.settings.path:
            return
        checkpointer, interval = self.checkpointer, self.settings.interval_seconds
        # An interval that the user chose holds, even if training must then wait for the save before.
        if interval is None and checkpointer.is_saving:
            checkpointer.warn_if_save_is_stuck()
            return
        seconds = seconds_between_saves(interval, checkpointer.cost_seconds, self._from_supervisor.fault_seconds)
        if self._has_last_save_failed:
            seconds = seconds_after_failed_save(seconds)
        if time.monotonic() + self._step_seconds >= self._interval_began + seconds:
            self._interval_began = time.monotonic()
            self.membership.consensus.request_save()

    def finish_step(self, step: int) -> None:
        """Record that `step` steps are finished, and report it."""
        self.step, self._step_seconds = step, self._timer.finish(step)
        self._has_new_step = True
        self.ownership.enter_loop(has_steps_to_do=True)

    def pass_boundary(self) -> None:
        """Between two steps: take a snapshot if one is due, and save or stop if the ranks have decided to here."""
        has_new_step, self._has_new_step = self._has_new_step, False
        if has_new_step and self._finite.sample(self.step):
            self.membership.consensus.request_save()  # all ranks check their weights before a save
        decision = self._take_decision()
        if has_new_step:  # before any save, in case a stop runs out of time
            self._snapshots.snapshot_if_due(self.step, self._step_seconds, self.checkpointer.saved_step)
        if decision is None:
            return
        if decision.stop or decision.blocking or not self.checkpointer.can_save_in_background:
            self.save(stop=decision.stop)
        else:
            with telemetry.paused(Pause.SAVE):
                self._check_weights()
                self._wait_for_background_save()
                self.checkpointer.start_background_save(self.step, self.settings.keep, self._on_save_ended)

    def pass_boundary_without_saving(self) -> None:
        """Stop here if the ranks have decided to. For a boundary at which the state is saved, but can't be again."""
        if self._take_decision():
            self.stop_if_signalled()

    def pass_boundary_together(self, place: Place = Place.BEFORE_STEP, *, force_save: bool = False) -> None:
        """Pass a boundary that all ranks are known to reach, as at either end of a loop. A collective call."""
        decision, is_end = self.gather_requests(), place is Place.END
        if not decision.stop:
            with telemetry.paused(Pause.SAVE):
                self._wait_for_background_save()
        if decision.stop or decision.save or force_save or is_end:
            self.save(place, stop=decision.stop, force=force_save, is_last=is_end)

    def gather_requests(self) -> Vote:
        """Pass a boundary, and return what any rank wants there, without waiting for a vote. A collective call."""
        decision = self.membership.consensus.pass_boundary()
        has_requested_save, self._has_requested_save = self._has_requested_save, False
        stop = self._is_signalled or bool(decision and decision.stop)
        own = Vote(0, stop, save=has_requested_save or decision is not None, blocking=has_requested_save)
        return self.control_group.gather_broadcast(lambda: own, tally)

    def finish(self) -> None:
        """Record on the checkpoint path that this training has ended well. Call it after the last save."""
        self.ownership.finish()
        self._is_looping = False
        telemetry.end_session()

    def _take_decision(self) -> Vote | None:
        consensus = self.membership.consensus
        if self.control_group.size == 1 and self._is_signalled:
            consensus.request_stop()  # without waiting for the signal's thread to be scheduled
        decision = consensus.pass_boundary()
        if decision and decision.blocking:
            self._has_requested_save = False
        return decision

    # Saving.

    @property
    def is_unsaved(self) -> bool:
        """Whether a save would keep anything new. The same on all ranks, unless a background save is under way."""
        checkpointer = self.checkpointer
        has_failed = bool(self.step and checkpointer.failure)
        is_newer = self.step != checkpointer.saved_step or self._has_changed_since_save
        return checkpointer.folder is not None and (is_newer or has_failed)

    def mark_unsaved(self) -> None:
        """Note that the state has changed without a step, as in a validation."""
        self._has_changed_since_save = True

    def request_save(self) -> None:
        """From any one rank: have all ranks save at the next boundary that none has passed, and wait for the commit."""
        if self.settings.path:
            self._has_requested_save = True
            self.membership.consensus.request_save(blocking=True)

    def save(
        self, place: Place = Place.BEFORE_STEP, *, stop: bool = False, force: bool = False, is_last: bool = False
    ) -> None:
        """Save what is unsaved, or with `force` in any case, and wait for the commit. A collective call.

        It then stops if the ranks have agreed to `stop`, or if a signal came meanwhile. The save of a stop is retried,
        and so is one that `is_last`, which raises `SaveError` if it still fails.
        """
        if stop:
            self._begin_stopping()
        with telemetry.paused(Pause.SAVE):
            self._check_weights()
            self._wait_for_background_save(is_stopping=stop)
            if self.is_unsaved or force:
                self._save_once(place)
                if self.checkpointer.failure and (stop or is_last or self._is_any_rank_signalled()):
                    self._retry_save(place)
        self.stop_if_signalled(is_agreed=stop)
        if is_last and self.is_unsaved and (failure := self.checkpointer.failure):
            message = f"Training has ended at step {self.step}, which could not be saved to {self.settings.path}"
            self.client.warn("LastSaveFailed", f"{message}: {failure}")
            raise SaveError(f"{message}: {failure}")

    def _save_once(self, place: Place) -> None:
        is_saved = self.checkpointer.save(self.step, place, self.settings.keep)
        self._has_changed_since_save &= not is_saved
        self._on_save_ended(is_saved)

    def _retry_save(self, place: Place) -> None:
        checkpointer, began, tries = self.checkpointer, time.monotonic(), 1

        def choose_pause(seconds_left: list[float | None]) -> float | None:
            assert checkpointer.failure is not None
            is_transient = may_be_transient(checkpointer.failure)
            return pause_before_retry(tries, time.monotonic() - began, _least(seconds_left), is_transient)

        while checkpointer.failure:
            if (pause := self.control_group.gather_broadcast(self._seconds_left, choose_pause)) is None:
                return
            time.sleep(pause)
            self._save_once(place)
            tries += 1

    def _wait_for_background_save(self, is_stopping: bool = False) -> None:
        def should_cancel(step: int, running_seconds: float, save_seconds: float | None) -> bool:
            return step != self.step and self.control_group.gather_broadcast(
                self._seconds_left,
                lambda left: should_cancel_older_save(running_seconds, save_seconds, _least(left)),
            )

        is_saved = self.checkpointer.wait_for_background_save(should_cancel if is_stopping else None)
        if is_saved is not None:
            self._report_loop_info(can_save=is_saved)

    def _check_weights(self) -> None:
        """Raise `NonFiniteError` on all ranks if any has such weights, once the save of an earlier step has ended."""
        if fault := self._finite.find(self.step):
            self.checkpointer.wait_for_background_save()
            self._snapshots.close(keep_snapshots=False, has_failed=True)
            self.control_group.barrier()  # the first rank's report gets all ranks killed
            raise self._finite.report(*fault)

    def _on_save_ended(self, is_saved: bool) -> None:
        self._interval_began = time.monotonic()
        self._report_loop_info(can_save=is_saved)

    def _report_loop_info(self, can_save: bool) -> None:
        self._has_last_save_failed = not can_save
        saves_on_stop = can_save and self._stop_signal is not None
        fixes_size = self._adapter.fixes_world_size()
        self.client.send(LoopInfo(saves_on_stop, self._last_step, self._has_constant_batch, fixes_size))

    def _close_snapshots(self) -> None:
        # A rank that leaves without ending its session may resume from its snapshot in the next membership.
        is_needed = not self._is_closed or self.checkpointer.saved_step != self.step
        self._is_memory_usable &= self._snapshots.close(keep_snapshots=is_needed, has_failed=self._has_failed)

    # Stopping.

    def stop_if_signalled(self, *, is_agreed: bool = False) -> None:
        """Raise `SystemExit` on all ranks if any has had the stop signal. A collective call, which does not save."""
        if not self.control_group.gather_broadcast(lambda: is_agreed or self._is_signalled, any):
            return
        self._begin_stopping()
        saved_step = self.checkpointer.saved_step
        unsaved = "" if saved_step == self.step else f", but only {saved_step} steps are saved"
        self.client.log(f"Stopped on request at step {self.step}{unsaved}")
        self.client.send(Stopped(self.step))
        self._has_stopped = True
        raise SystemExit(STOPPED_EXIT_CODE)

    @property
    def _is_signalled(self) -> bool:
        return self._stop_signal is not None and self._stop_signal.received is not None and not self._has_stopped

    def _is_any_rank_signalled(self) -> bool:
        return self.control_group.gather_broadcast(lambda: self._is_signalled, any)

    def _begin_stopping(self) -> None:
        self._report_stopping()
        self.membership.consensus.close()

    def _seconds_left(self) -> float | None:
        """Until this rank is killed, if the supervisor knows."""
        deadline = self._from_supervisor.deadline
        return None if deadline is None else deadline - time.time()

    # Called from other threads.

    def _report_stopping(self) -> None:
        if self._has_reported_stopping.acquire(blocking=False):
            self.ownership.mark_stopping()
            self.client.send(Stopping(self._is_signalled))

    def _on_signal(self) -> None:
        if self._stop_signal and not self._is_closed:
            self._report_stopping()
        if membership := self._membership:
            membership.consensus.request_stop()

    def _on_settings(self, spec: SaveSettings) -> None:
        self.settings, self._from_supervisor = self.settings.updated(spec), spec
        if membership := self._membership:
            membership.consensus.request_saves_up_to(spec.requests)

    def _on_store_lost(self, error: Exception) -> None:
        if self._is_looping:  # after the loop, a lost store only means that rank 0 was the first to exit
            cause = str(error).partition("\n")[0]
            self.client.warn("StoreLost", f"Ranks can no longer agree on a step to save or stop at: {cause}")


def _least(values: list[float | None]) -> float | None:
    return min((each for each in values if each is not None), default=None)


def _rank_from_launcher() -> int:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0
