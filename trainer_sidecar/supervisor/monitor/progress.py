"""One pod's progress in one attempt, as told by its ranks' callbacks. No I/O."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Hashable
from dataclasses import replace

from trainer_sidecar.protocol.pod import StepMark, TrainingProgress
from trainer_sidecar.protocol.rank import (
    LoopInfo,
    NonFinite,
    ProgressMessage,
    Resumed,
    Saved,
    SnapshotInterval,
    Stepped,
    Stopped,
)

_WINDOW_STEPS = 201
_MOST_FOLDERS = 200  # they must fit a message

_Training = tuple[str, str]  # its folder and its name


class ProgressTracker:
    """Follows the newest of the run's `Training`s, and keeps the newest checkpoint of each."""

    def __init__(self) -> None:
        self._progress: TrainingProgress | None = None
        self._latest: StepMark | None = None
        self._step_seconds: deque[float] = deque(maxlen=_WINDOW_STEPS)
        self._numbers: dict[_Training, int] = {}
        self._senders: dict[Hashable, _Training] = {}
        self._saved_steps: dict[str, int] = {}
        self._fresh_folders: list[str] = []
        self._non_finite_step: int | None = None

    def record(self, message: ProgressMessage, now: float, sender: Hashable = None) -> bool:
        """Take in a message, and say whether the operator should hear of it at once.

        `sender` is its connection, of which a rank has one for each `Training`.
        """
        if isinstance(message, Resumed):
            return self._begin(message, now, sender)
        if isinstance(message, NonFinite):
            self._non_finite_step = message.step
            self._progress = self._progress or TrainingProgress(message.step)  # found as it resumed
            return True
        progress, training = self._progress, self._senders.get(sender)
        if progress is None or training is None:
            return False
        is_first_save = isinstance(message, Saved) and self._note_checkpoint(training[0], message.step)
        if self._numbers[training] != progress.training:  # a rank that is behind the others
            return is_first_save
        if isinstance(message, Stepped) and (self._latest is None or message.step > self._latest.step):
            self._latest = StepMark(message.step, now, message.saving_seconds)
            if progress.first is None:
                self._progress = replace(progress, first=self._latest)
            else:  # the first step pays for warming up
                self._step_seconds.append(message.seconds)
        elif isinstance(message, Saved):
            self._progress = replace(progress, saved_step=message.step, save_seconds=message.seconds)
            return is_first_save
        elif isinstance(message, LoopInfo | SnapshotInterval):
            self._progress = replace(progress, **vars(message))
            return False
        elif isinstance(message, Stopped):
            self._progress = replace(progress, stopped_step=message.step)
        return self._progress is not progress

    def report(self) -> TrainingProgress | None:
        if self._progress is None:
            return None
        return replace(
            self._progress,
            latest=self._latest,
            step_seconds=statistics.median(self._step_seconds) if self._step_seconds else None,
            saved_steps=dict([*self._saved_steps.items()][-_MOST_FOLDERS:]),
            fresh_folders=tuple(self._fresh_folders[-_MOST_FOLDERS:]),
            non_finite_step=self._non_finite_step,
        )

    def _begin(self, message: Resumed, now: float, sender: Hashable) -> bool:
        training = self._senders[sender] = message.folder, message.name
        if training in self._numbers:
            return False
        number = self._numbers[training] = len(self._numbers) + 1
        self._progress = TrainingProgress(
            message.step,
            resumed_at=now,
            load_seconds=message.load_seconds,
            stored_step=message.stored_step,
            training=number,
        )
        self._latest = None
        self._step_seconds.clear()
        self._note_checkpoint(message.folder, message.step if message.stored_step is None else message.stored_step)
        if message.folder and message.is_fresh and message.folder not in self._fresh_folders:
            self._fresh_folders.append(message.folder)
        return True

    def _note_checkpoint(self, folder: str, step: int) -> bool:
        """Say whether it is the folder's first, from which on an empty folder means that work was lost."""
        if not (folder and step):
            return False
        is_first = folder not in self._saved_steps
        self._saved_steps[folder] = max(step, self._saved_steps.get(folder, 0))
        return is_first
