"""One rank's part in saving checkpoints and restoring from them, in rtj's format or in a framework's.

The session decides when. This module calls `trainer_sidecar.checkpoint` for the I/O, and does what follows every
save: it tells the supervisor and the log, prunes old checkpoints, and remembers what was saved and how long it took.
A periodic save in rtj's format is written in the background. Training waits for every other save.

The functions at the top do no I/O. They tell the session how often to save, and how to use the time for a last save.
"""

from __future__ import annotations

import errno
import math
import time
from collections.abc import Callable
from pathlib import Path

from trainer_sidecar.checkpoint import restoring
from trainer_sidecar.checkpoint.commit import CheckpointFolder
from trainer_sidecar.checkpoint.native import NativeCheckpoints
from trainer_sidecar.checkpoint.restoring import CheckpointSelector, Restored
from trainer_sidecar.checkpoint.saving import BackgroundSave, Save, SaveOutcome
from trainer_sidecar.checkpoint.state_dicts import accelerator_of
from trainer_sidecar.distributed.control_group import ControlGroup, RankError
from trainer_sidecar.errors import RestoreError, SaveError
from trainer_sidecar.protocol.rank import Saved
from trainer_sidecar.training.adapter import Adapter, Place
from trainer_sidecar.training.supervisor_client import SupervisorClient

ASSUMED_SECONDS_BETWEEN_FAULTS = 3600.0  # where no operator counts them
FIRST_SAVE_SECONDS = 5.0  # early, to learn what a save costs and whether it works
SHORTEST_SECONDS = 10.0
LONGEST_SECONDS = 3600.0
RETRY_SECONDS = 75.0  # long enough for a last save to outlast an outage of a minute
LONGEST_PAUSE_SECONDS = 4.0
_SHARE_AFTER_FAILURE = 0.1  # of the interval, until the next try
_TRIES_FOR_PERMANENT_ERRORS = 3
_ASSUMED_NOTICE_SECONDS = 30.0  # torchrun's grace period, and Kubernetes' default
_OUT_OF_SPACE = tuple(f"[Errno {number}]" for number in (errno.ENOSPC, errno.EDQUOT))
_SLOW_SAVE_SECONDS = 600.0
_CLOSE_SECONDS = 600.0  # for the background save, when a script exits in the middle of its loop


def seconds_between_saves(interval_seconds: float | None, cost: float | None, fault_seconds: float | None) -> float:
    """The user's interval, or for `auto` (None) the one that loses least time to saves and faults together.

    That is Young's square root (1974) with Daly's further terms (2006). `cost` is the seconds that a save takes from
    training, and `fault_seconds` the mean time between faults.
    """
    if interval_seconds is not None:
        return interval_seconds
    if cost is None:
        return FIRST_SAVE_SECONDS
    between = fault_seconds or ASSUMED_SECONDS_BETWEEN_FAULTS
    ratio = cost / (2 * between)
    best = math.sqrt(2 * cost * between) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost if ratio < 1 else between
    return min(max(best, SHORTEST_SECONDS), LONGEST_SECONDS)


def seconds_after_failed_save(interval_seconds: float) -> float:
    """How soon to try again after a periodic save has failed, given the usual interval."""
    return min(interval_seconds, max(_SHARE_AFTER_FAILURE * interval_seconds, SHORTEST_SECONDS))


def pause_before_retry(
    tries: int, spent_seconds: float, seconds_left: float | None, is_transient: bool
) -> float | None:
    """The seconds to wait after a last save has failed `tries` times, or None to give it up.

    `spent_seconds` are since the first failure, and `seconds_left` until the ranks are killed, if that is known.
    """
    pause = min(0.25 * 2.0 ** min(tries - 1, 10), LONGEST_PAUSE_SECONDS)
    is_too_late = seconds_left is not None and pause >= seconds_left
    if is_too_late or spent_seconds >= RETRY_SECONDS or (not is_transient and tries >= _TRIES_FOR_PERMANENT_ERRORS):
        return None
    return pause


def should_cancel_older_save(running_seconds: float, save_seconds: float | None, seconds_left: float | None) -> bool:
    """At a stop: whether to cancel the background save of an earlier step in favour of a new save.

    The new save takes longer than the rest of the old one, so it must be sure to finish in `seconds_left`.
    `save_seconds` is how long the last whole save took.
    """
    expected = 5 * running_seconds if save_seconds is None else 1.5 * max(save_seconds, running_seconds)
    return expected < (_ASSUMED_NOTICE_SECONDS if seconds_left is None else seconds_left)


class Checkpointer:
    """Saves and restores the state of `adapter` in `folder`. Without a folder, nothing is saved.

    `restore`, `take_over`, `save`, `start_background_save` and `wait_for_background_save` are collective calls.
    """

    def __init__(
        self, control_group: ControlGroup, client: SupervisorClient, folder: CheckpointFolder | None, adapter: Adapter
    ) -> None:
        self.folder = folder
        self.saved_step = 0
        self.save_seconds: float | None = None  # of the last commit, or until there is one, of the first failure
        self.failure: SaveError | None = None  # of the last save, unless it worked
        self._control_group, self._client, self._adapter = control_group, client, adapter
        self._native: NativeCheckpoints | None = None
        if folder and adapter.native_format:
            self._native = NativeCheckpoints(control_group, folder, adapter.native_format.name, client.warn)
        self._committed_seconds: float | None = None  # of the last save that was committed
        self._background: tuple[int, BackgroundSave] | None = None  # its step, and the save
        self._pause_seconds: float | None = None  # for which the last periodic save held training up
        self._thread_seconds = 0.0  # the CPU time of the last background save
        self._trains_on_cpu = True

    @property
    def can_save_in_background(self) -> bool:
        return self._adapter.native_format is None

    @property
    def cost_seconds(self) -> float | None:
        """What a periodic save takes from training. Where the CPUs train, that includes its thread's work."""
        if not self.can_save_in_background:
            return self.save_seconds
        if self._pause_seconds is None:
            return None
        return self._pause_seconds + (self._thread_seconds if self._trains_on_cpu else 0.0)

    @property
    def is_saving(self) -> bool:
        return self._background is not None and self._background[1].is_running

    def warn_if_save_is_stuck(self) -> None:
        """Training goes on through a stuck volume, so nothing else would show one."""
        if self._background and time.monotonic() > self._background[1].began + _SLOW_SAVE_SECONDS:
            step = self._background[0]
            message = f"The save of step {step} has taken over 10 minutes, and no other begins before it ends"
            self._client.warn("CheckpointSlow", message, topic="slow")

    def restore(self, restore_snapshot: Callable[[CheckpointSelector], Restored | None]) -> Restored | None:
        """Return what `restore_snapshot` finds, or else the newest intact checkpoint, or None if there is neither.

        A checkpoint in rtj's format is loaded too. A native one is left for the framework to load.
        """
        adapter = self._adapter
        if self._native:
            return self._native.find(restore_snapshot)
        if self.folder is None:
            return None
        return restoring.restore(
            self._control_group,
            self.folder,
            adapter.state_to_load(),
            adapter.before_load,
            self._client.warn,
            restore_snapshot,
            adapter.prepare_to_load,
        )

    def take_over(self) -> None:
        """Fence out earlier attempts' saves, once a framework has loaded. In rtj's format, `restore` has done so."""
        if self._native:
            self._native.take_over()

    def save(self, step: int, place: Place, keep: int) -> bool:
        """Save, wait for the commit, and return whether it worked."""
        if (folder := self.folder) is None:
            return False
        # A new run passes over the checkpoint of a loop that was left early, and needs the one before it.
        folder.keep = keep = max(keep, 2) if folder.is_after_break else keep
        began, native_format = time.monotonic(), self._adapter.native_format
        try:
            if self._native and native_format:
                path = self._native.save(step, native_format.write, self._adapter.position(place))
            else:
                path = self._take_state(folder, step, place).finish()
        except SaveError as error:
            self._handle_failure(error, folder, step, began)
        else:
            self._handle_commit(path, folder, step, keep, began)
        self._pause_seconds = self._pause_seconds or self.save_seconds
        return self.failure is None

    def start_background_save(self, step: int, keep: int, on_end: Callable[[bool], None]) -> None:
        """Copy the state, and write it while training goes on. On rank 0, a thread tells `on_end` whether it worked."""
        if (folder := self.folder) is None:
            return
        began, folder.keep = time.monotonic(), keep

        def handle_outcome(outcome: SaveOutcome, cpu_seconds: float = 0.0) -> None:
            self._thread_seconds = cpu_seconds
            if isinstance(outcome, Path):
                self._handle_commit(outcome, folder, step, keep, began)
            elif outcome:
                self._handle_failure(outcome, folder, step, began)
            if outcome:
                on_end(isinstance(outcome, Path))

        try:
            save = self._take_state(folder, step, Place.BEFORE_STEP)
            self._background = step, BackgroundSave(self._control_group, save, handle_outcome)
        except SaveError as error:
            handle_outcome(error)
        self._pause_seconds = time.monotonic() - began

    def wait_for_background_save(
        self, should_cancel: Callable[[int, float, float | None], bool] | None = None
    ) -> bool | None:
        """Return whether the background save worked, or None if there was none or it was cancelled.

        `should_cancel` is given its step, its seconds so far, and the seconds of the last save that was committed.
        """
        if self._background is None:
            return None
        (step, save), self._background = self._background, None
        running_seconds = time.monotonic() - save.began
        outcome = save.wait(bool(should_cancel and should_cancel(step, running_seconds, self._committed_seconds)))
        if isinstance(outcome, Path):
            self.saved_step, self.failure = step, None
            if self._control_group.rank:  # rank 0's thread has reported it
                self._client.send(Saved(step, self._pause_seconds or 0.0))
        return None if outcome is None else isinstance(outcome, Path)

    def close(self, has_failed: bool) -> None:
        """Give a background save time to end, unless the rank has failed. This is not a collective call."""
        if self._background:
            self._background[1].abandon(0.0 if has_failed else _CLOSE_SECONDS)
        if self._native:
            self._native.folder.release_claim()  # in case the framework never finished loading

    def _take_state(self, folder: CheckpointFolder, step: int, place: Place) -> Save:
        adapter = self._adapter
        self._trains_on_cpu = accelerator_of(adapter.state()) is None
        adapter.before_save()
        position, ddp = adapter.position(place), adapter.ddp_wrappers()
        save = Save(self._control_group, folder, step, adapter.state(), position, ddp.addresses() if ddp else {})
        adapter.after_save(save)
        return save

    def _handle_failure(self, error: SaveError, folder: CheckpointFolder, step: int, began: float) -> None:
        self.save_seconds = self.save_seconds or time.monotonic() - began
        self.failure = error
        if any(text in str(error) for text in _OUT_OF_SPACE):
            folder.handle_full_storage()
        self._client.warn("CheckpointFailed", f"Could not save step {step} to {folder.path}: {error}", topic="save")

    def _handle_commit(self, path: Path, folder: CheckpointFolder, step: int, keep: int, began: float) -> None:
        seconds = time.monotonic() - began
        self.saved_step, self.failure = step, None
        self.save_seconds = self._committed_seconds = seconds
        self._client.send(Saved(step, seconds))
        self._client.log(f"Saved step {step} to {path} in {seconds:.2f} s")
        if self._control_group.rank == 0:
            try:
                folder.prune(keep)
            except (OSError, RestoreError) as error:
                self._client.warn("PruningFailed", f"Could not delete old checkpoints: {error}", topic="prune")


def may_be_transient(error: SaveError) -> bool:
    """Whether storage may have caused `error`, and not something that rtj found wrong with the state or the folder."""
    cause = error.__cause__
    return not (isinstance(cause, RankError) and cause.kind is SaveError) or "[Errno" in str(error)
