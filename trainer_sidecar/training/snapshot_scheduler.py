"""A rank's part in keeping all ranks' snapshots on the same steps, at a pace that each of them can afford."""

from __future__ import annotations

import math
import time

from trainer_sidecar.checkpoint.memory.planning import NEVER
from trainer_sidecar.checkpoint.memory.writer import SnapshotWriter
from trainer_sidecar.protocol.rank import SnapshotInterval
from trainer_sidecar.telemetry.rank import telemetry
from trainer_sidecar.training.checkpointer import Progress
from trainer_sidecar.training.session import Coordinator

_EARLY_SNAPSHOTS = 10  # the first ones cost more than the rest
_CALM_SECONDS = 30.0  # between later requests for a quicker pace, since each is a vote


class SnapshotScheduler:
    def __init__(self, coordinator: Coordinator, keeper: SnapshotWriter) -> None:
        self._coordinator, self._keeper = coordinator, keeper
        self._taken = self._steps = self._told = 0
        self._seconds = 0.0
        self._quickened_at = -math.inf
        self._has_asked_to_save = False

    def finish_step(self, progress: Progress, seconds: float) -> None:
        """Call this after the step's boundary, where a new pace takes effect."""
        coordinator, pace = self._coordinator, NEVER if self._keeper.is_off else self._coordinator.pace
        self._steps, self._seconds = self._steps + 1, self._seconds + seconds
        if coordinator.control_group.rank == 0 and pace != self._told:
            self._told = pace
            coordinator.reporter.send(SnapshotInterval(None if pace == NEVER else pace))
        if pace == NEVER:
            self._hand_over_to_storage(progress)
            return
        if self._taken:  # the cost of the last one is known by now
            self._ask_for_pace(pace)
        if progress.step % pace == 0:
            self._keeper.saves_share = coordinator.share_of_saves(progress.cost_seconds)
            with telemetry.saving(is_snapshot=True):
                self._keeper.take(progress.epoch, progress.step, self._seconds / self._steps, progress.record)
            self._taken, self._steps, self._seconds = self._taken + 1, 0, 0.0

    def _hand_over_to_storage(self, progress: Progress) -> None:
        """Saves were rare because of the snapshots, so one is due now. After it, they are of no more use."""
        self._coordinator.wish_pace(NEVER, is_urgent=False)
        if self._keeper.newest_step <= progress.saved_step:
            self._keeper.free_memory()
        elif not self._has_asked_to_save:
            self._has_asked_to_save = True
            self._coordinator.ask_to_save_after_this_step()

    def _ask_for_pace(self, pace: int) -> None:
        """The slowest wish wins a vote, so any rank may ask to slow down, and it is enough for one to ask otherwise."""
        wish, now = self._keeper.affordable_interval, time.monotonic()
        may_quicken = self._steps == 1 and (
            self._taken <= _EARLY_SNAPSHOTS or now >= self._quickened_at + _CALM_SECONDS
        )
        quickens = wish < pace and self._coordinator.control_group.rank == 0 and may_quicken
        if quickens:
            self._quickened_at = now
        self._coordinator.wish_pace(wish, is_urgent=quickens or wish > pace)
