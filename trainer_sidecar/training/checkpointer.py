"""What follows any save, whoever writes it: the supervisor and the log hear of it, and old checkpoints go.

One rank's progress through training, and its way into and out of checkpoints.
"""

from __future__ import annotations

import contextlib
import errno
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from trainer_sidecar.checkpoint import restoring
from trainer_sidecar.checkpoint.commit import CheckpointFolder
from trainer_sidecar.checkpoint.memory import planning, reader
from trainer_sidecar.checkpoint.memory.writer import SnapshotWriter
from trainer_sidecar.checkpoint.restoring import CheckpointSelector, Restored
from trainer_sidecar.checkpoint.saving import BackgroundSave, Save, SaveOutcome
from trainer_sidecar.checkpoint.state_dicts import Stateful, accelerator_of
from trainer_sidecar.distributed.control_group import ControlGroup, RankError
from trainer_sidecar.errors import RestoreError, SaveError
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.rank import Saved
from trainer_sidecar.protocol.snapshot_memory import ShmStore
from trainer_sidecar.training import rng
from trainer_sidecar.training.data.loader import ResumableLoader
from trainer_sidecar.training.path_ownership import PathOwnership
from trainer_sidecar.training.rng import RandomState
from trainer_sidecar.training.state.finite import FiniteCheck
from trainer_sidecar.training.state.tracked import TrackedState
from trainer_sidecar.training.supervisor_client import SupervisorClient

_NO_ROOM = tuple(f"[Errno {number}]" for number in (errno.ENOSPC, errno.EDQUOT))


class Saver:
    def __init__(self, control_group: ControlGroup, reporter: SupervisorClient) -> None:
        self.saved_step = 0
        self.save_seconds: float | None = None  # from a save's beginning to its commit
        self.whole_save_seconds: float | None = None  # of the last one that was committed
        self.failure: SaveError | None = None  # of the last save, unless it worked
        self._control_group = control_group
        self._reporter = reporter

    def _save_with(self, write: Callable[[], Path], folder: CheckpointFolder, step: int, keep: int) -> bool:
        began, folder.keep = time.monotonic(), keep
        try:
            path = write()
        except SaveError as error:
            self._note_failure(error, folder, step, began)
            return False
        self._note_commit(path, folder, step, keep, began)
        return True

    def _note_failure(self, error: SaveError, folder: CheckpointFolder, step: int, began: float) -> None:
        self.save_seconds = self.save_seconds or time.monotonic() - began
        self.failure = error
        if any(text in str(error) for text in _NO_ROOM):
            folder.handle_full_storage()
        self._reporter.warn("CheckpointFailed", f"Could not save step {step} to {folder.path}: {error}", topic="save")

    def _note_commit(self, path: Path, folder: CheckpointFolder, step: int, keep: int, began: float) -> None:
        self.saved_step, self.save_seconds = step, time.monotonic() - began
        self.whole_save_seconds, self.failure = self.save_seconds, None
        self._reporter.send(Saved(step, self.save_seconds))
        self._reporter.log(f"Saved step {step} to {path} in {self.save_seconds:.2f} s")
        if self._control_group.rank == 0:
            try:
                folder.prune(keep)
            except (OSError, RestoreError) as error:
                self._reporter.warn("PruningFailed", f"Could not delete old checkpoints: {error}", topic="prune")


def may_pass(error: SaveError) -> bool:
    """Whether the volume may be to blame, and not what rtj itself has found wrong with the state or the folder."""
    cause = error.__cause__
    return not (isinstance(cause, RankError) and cause.kind is SaveError) or "[Errno" in str(error)


_SLOW_SECONDS = 600.0
_LEAVE_SECONDS = 600.0  # for the save that is under way when a script exits in the middle of its loop


class Progress(Saver):
    """`resume`, `save`, `begin_save` and `settle` are collective calls."""

    def __init__(
        self,
        control_group: ControlGroup,
        reporter: SupervisorClient,
        ownership: PathOwnership,
        path: Path | None,
        state: Mapping[str, Stateful],
        data: Iterable[Any] | None,
        stop_signal: signal.Signals,
        snapshots: SnapshotConfig | None = None,
    ) -> None:
        super().__init__(control_group, reporter)
        self.step = 0
        self.feed: ResumableLoader | None = None
        if data is not None:
            try:
                warn = reporter.warn_from_any_rank
                self.feed = ResumableLoader(
                    data, control_group.rank, stop_signal, state.values(), warn, must_resume=path is not None
                )
            except ValueError as error:
                reporter.fatal("DataNotResumable", str(error))
                raise
        self._state = TrackedState(state, control_group.size, reporter, is_checkpointed=path is not None)
        self._ownership = ownership
        self._folder: CheckpointFolder | None = None  # from `resume` on
        self._finite = FiniteCheck(control_group, reporter, state)
        self._break: tuple[int, RandomState] | None = None  # the total of the loop that was left, until the next step
        self._ended_total: int | None = None  # loops up to this total have no step left, since the script left one
        self._replicas = self._state.ddp
        self._resumed_random_state: RandomState | None = None
        self._loop_end_random_state: RandomState | None = None  # until the next step is finished
        self._snapshots = snapshots
        self._accelerator: torch.device | None = None  # kept, since looking for it would slow each snapshot
        self.epoch = 0  # of the folder
        self.keeper: SnapshotWriter | None = None  # from `resume` on
        self._pending: tuple[int, BackgroundSave] | None = None
        self._pause_seconds: float | None = None  # of a periodic save
        self._writing_seconds = 0.0

    @property
    def cost_seconds(self) -> float | None:
        """What a periodic save takes from training. Where the CPUs train, that includes its thread's work."""
        if self._pause_seconds is None or self._accelerator:
            return self._pause_seconds
        return self._pause_seconds + self._writing_seconds

    @property
    def fixes_size(self) -> bool:
        """On rank 0: whether the state could not be restored at another size."""
        return self._state.fixes_size

    @property
    def is_unsaved(self) -> bool:
        """The same on all ranks, unless a save is under way."""
        return self._folder is not None and (self.step != self.saved_step or bool(self.step and self.failure))

    def is_saving(self) -> bool:
        """Training goes on through a stuck volume, so nothing else would show one."""
        if self._pending is None or not self._pending[1].is_running:
            return False
        if time.monotonic() > self._pending[1].began + _SLOW_SECONDS:
            message = (
                f"The save of step {self._pending[0]} has taken over 10 minutes, and no other begins before it ends"
            )
            self._reporter.warn("CheckpointSlow", message, topic="slow")
        return True

    def resume(self) -> None:
        self._folder = self._ownership.acquire(self._control_group)
        began, is_fresh, random_state = time.monotonic(), True, rng.capture()
        if self._folder is None:
            self._reporter.warn(
                "NoCheckpointPath",
                "No checkpoint path is set, so nothing is saved and every restart begins at step 0. "
                "Set checkpoint.path in the job, RTJ_CHECKPOINT_PATH, or Training(path=...)",
            )
        else:
            is_fresh = not self._restore(self._folder)
        if is_fresh:  # a `state_dict` may have drawn numbers
            rng.restore(random_state)
        stored_step = None if self.saved_step == self.step else self.saved_step
        self._ownership.report_resumed(self.step, time.monotonic() - began, stored_step, is_fresh=is_fresh)

    def end_of(self, steps: int) -> int:
        """The step at which a loop to `steps` ends."""
        return self.step if self.step < steps <= (self._ended_total or 0) else steps

    def enter_loop(self, steps: int) -> None:
        """Set the random state again in the loop that saved it: the script may have drawn numbers on its way there."""
        self._ownership.enter_loop(has_steps_to_do=steps > self.step)
        self._state.enter_loop(steps, self.step)
        self._accelerator = accelerator_of(self._state)
        is_that_loop = steps > self.step or (steps == self.step and self._loop_end_random_state is not None)
        if self._resumed_random_state and is_that_loop:
            rng.restore(self._resumed_random_state, self._accelerator)
            self._resumed_random_state = None

    def finish_step(self) -> None:
        self._state.finish_step()
        self.step += 1
        self._loop_end_random_state = self._break = self._ended_total = None

    def note_break(self, steps: int) -> None:
        with contextlib.suppress(RuntimeError):  # it may be a failed device that ended the loop
            self._break = steps, rng.capture(self._accelerator)
            self._state.leave_loop(self.step, is_early=True)

    def end_at_break(self) -> None:
        """A restart from the next save must not train on beyond the step at which the script left its loop."""
        if self._break and self._folder and self.step < self._break[0]:
            self._ended_total, self._loop_end_random_state = self._break
            self._folder.is_after_break = True

    def suspects_weights(self) -> bool:
        return self._finite.sample(self.step)

    def check_weights(self) -> None:
        """Before each save. Raises `NonFiniteError` on all ranks, once the save of an earlier step has ended."""
        if found := self._finite.find(self.step):
            self.settle()
            if self.keeper:
                self.keeper.close(is_needed=False, has_failed=True)
                self.keeper = None
            self._control_group.gather_broadcast(
                lambda: None, lambda _: None
            )  # the first rank's report has all of them killed
            raise self._finite.report(*found)

    def save(self, keep: int, at_loop_end: bool) -> bool:
        if (folder := self._folder) is None:
            return False
        keep = max(keep, 2) if folder.is_after_break else keep  # a new run resumes from the one before
        is_saved = self._save_with(lambda: self._prepare(folder, at_loop_end).finish(), folder, self.step, keep)
        self._pause_seconds = self._pause_seconds or self.save_seconds
        return is_saved

    def begin_save(self, keep: int, on_end: Callable[[bool], None]) -> None:
        """Save while training goes on. On rank 0, `on_end` hears from a thread whether it worked."""
        if (folder := self._folder) is None:
            return
        step, began, folder.keep = self.step, time.monotonic(), keep

        def end(outcome: SaveOutcome, cpu_seconds: float = 0.0) -> None:
            self._writing_seconds = cpu_seconds
            if isinstance(outcome, Path):
                self._note_commit(outcome, folder, step, keep, began)
            elif outcome:
                self._note_failure(outcome, folder, step, began)
            if outcome:
                on_end(isinstance(outcome, Path))

        try:
            self._pending = step, BackgroundSave(self._control_group, self._prepare(folder, False), end)
        except SaveError as error:
            end(error)
        self._pause_seconds = time.monotonic() - began

    def settle(self, calls_off: Callable[[float, float | None], bool] | None = None) -> bool | None:
        """Wait for the save that is under way, and say whether it worked.

        One of an earlier step is given up if `calls_off` says so, from its seconds so far and those of the last one.
        """
        if self._pending is None:
            return None
        (step, save), self._pending = self._pending, None
        running_seconds = time.monotonic() - save.began
        outcome = save.wait(
            bool(calls_off and step != self.step and calls_off(running_seconds, self.whole_save_seconds))
        )
        if isinstance(outcome, Path):
            self.saved_step, self.failure = step, None
            if self._control_group.rank:
                self._reporter.send(Saved(step, self._pause_seconds or 0.0))
        return None if outcome is None else isinstance(outcome, Path)

    def close(self, has_failed: bool) -> None:
        self._state.close()
        if self._pending:
            self._pending[1].abandon(0.0 if has_failed else _LEAVE_SECONDS)
        if self.keeper:
            self.keeper.close(is_needed=self.saved_step != self.step, has_failed=has_failed)
        if self.feed:
            self.feed.close()

    def record(self, at_loop_end: bool = False) -> dict[str, Any]:
        """What this rank needs besides its state. It may be a collective call."""
        orders = self._replicas.gradient_orders()
        random_state = self._resumed_random_state or rng.capture(self._accelerator)
        if at_loop_end:  # a later save of this step keeps it, since a restart runs all the code after the loop again
            self._loop_end_random_state = random_state
            self._state.leave_loop(self.step)
        return {
            "random": self._loop_end_random_state or random_state,
            "data": self.feed.record() if self.feed else None,
            "gradient_orders": orders,
            "script": self._state.record(),
            "at_loop_end": self._loop_end_random_state is not None,
            "ended_total": self._ended_total,
        }

    def _prepare(self, folder: CheckpointFolder, at_loop_end: bool) -> Save:
        self._accelerator = accelerator_of(self._state)
        self._state.before_save()
        save = Save(
            self._control_group, folder, self.step, self._state, self.record(at_loop_end), self._replicas.addresses()
        )
        self._state.after_save(save)
        return save

    def _restore(self, folder: CheckpointFolder) -> bool:
        began, control_group, warn = time.monotonic(), self._control_group, self._reporter.warn
        home = ShmStore(self._snapshots, folder.path) if self._snapshots else None
        arrangement = planning.plan_placement(
            control_group, home, self._state, self._replicas.addresses(), self._replicas.are_alike
        )
        home, prepare = home if arrangement else None, self._state.prepare

        def replay(progress: Mapping[str, Any]) -> None:
            self._replicas.replay(progress["gradient_orders"])

        def recall(choice: CheckpointSelector) -> Restored | None:
            recalled = (
                reader.restore_snapshot(control_group, home, choice, self._state, replay, warn, prepare)
                if home
                else None
            )
            return recalled if home and recalled and self._is_sound(recalled, home, choice) else None

        try:
            restored = restoring.restore(control_group, folder, self._state, replay, warn, recall, prepare)
        except RestoreError as error:
            self._reporter.fatal("RestoreFailed", str(error))
            raise
        self._state.resume(restored)
        if home and arrangement:
            self.epoch = control_group.gather_broadcast(lambda: None, lambda _: folder.fencing_token or 0)
            self.keeper = SnapshotWriter(
                control_group, home, arrangement, self._state, self._reporter.warn_from_any_rank
            )
        if restored is None:
            self._reporter.log(f"No checkpoint in {folder.path}: starting at step 0")
        else:
            if restored.stored_step is None:
                self._finite.check(restored.step)
            self._continue_from(restored)
            source = "memory" if home and restored.path == home.path else restored.path
            self._reporter.log(f"Resumed at step {self.step} from {source} in {time.monotonic() - began:.2f} s")
        return restored is not None

    def _is_sound(self, snapshot: Restored, home: ShmStore, choice: CheckpointSelector) -> bool:
        """Ranks may have been killed before they found their weights non-finite."""
        if (found := self._finite.find(snapshot.step)) is None:
            return True
        if home.local_rank == 0:
            home.invalidate_all_except(None)
        choice.folder.remove_snapshots()
        if not self._control_group.gather_broadcast(lambda: None, lambda _: choice.scan()[1] is not None):
            raise self._finite.report(*found)  # only a new start has the first weights again
        self._reporter.warn("SnapshotSkipped", f"The snapshot of step {snapshot.step} is not used: {found[1]}")
        return False

    def _continue_from(self, restored: Restored) -> None:
        self.step = restored.step
        self.saved_step = restored.step if restored.stored_step is None else restored.stored_step
        saved, accelerator = restored.progress, accelerator_of(self._state)
        rng.resume(saved["random"], self.step, self._control_group.rank, restored.world_size, accelerator)
        self._resumed_random_state = rng.capture(accelerator)
        self._loop_end_random_state = self._resumed_random_state if saved["at_loop_end"] else None
        self._ended_total = saved.get("ended_total")
        if self.feed and saved["data"]:
            self.feed.restore(saved["data"], restored.world_size, self._control_group.size)
            if restored.world_size != self._control_group.size and not self.feed.survives_resizing:
                self._reporter.warn(
                    "DataOrderChanged",
                    f"Resumed on {self._control_group.size} ranks instead of {restored.world_size} without a plain "
                    "DistributedSampler, so the rest of this epoch may repeat or skip samples",
                )
