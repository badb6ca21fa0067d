"""One pod's progress in one attempt, as its ranks' training sessions report it.

Events, such as a resume or a save, arrive as messages. Steps are read from the ranks' telemetry files whenever a report
is made. Those files outlive their ranks, so the report of a failure has the exact last step.
"""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Hashable
from dataclasses import replace

from trainer_sidecar.protocol.pod import StepMark, TrainingProgress
from trainer_sidecar.protocol.rank import (
    FirstStep,
    LoopInfo,
    NonFinite,
    ProgressMessage,
    Resumed,
    Saved,
    SnapshotInterval,
    Stepped,
    Stopped,
)
from trainer_sidecar.protocol.telemetry_file import StepReader

_WINDOW_STEPS = 201  # for the median step time
_MAX_FOLDERS = 200  # they must fit a message

_SessionKey = tuple[str, str]  # its checkpoint folder and its name, which are the same on all ranks


class ProgressTracker:
    """Tracks the attempt's newest session, and the newest checkpoint of every session."""

    def __init__(self) -> None:
        self._progress: TrainingProgress | None = None
        self._latest: StepMark | None = None
        self._step_seconds: deque[float] = deque(maxlen=_WINDOW_STEPS)
        self._step_readers: list[tuple[StepReader, int]] = []  # of the newest session's ranks, with its number in each
        self._numbers: dict[_SessionKey, int] = {}
        self._senders: dict[Hashable, _SessionKey] = {}
        self._saved_steps: dict[str, int] = {}
        self._fresh_folders: list[str] = []
        self._non_finite_step: int | None = None

    def record(self, message: ProgressMessage, now: float, sender: Hashable = None) -> bool:
        """Take in a message, and return whether the operator should get a report at once.

        `sender` is the message's connection. A rank has one for each session.
        """
        if isinstance(message, Resumed):
            return self._begin(message, now, sender)
        if isinstance(message, NonFinite):
            self._non_finite_step = message.step
            self._progress = self._progress or TrainingProgress(message.step)  # it was found while resuming
            return True
        progress, session = self._progress, self._senders.get(sender)
        if progress is None or session is None:
            return False
        is_first_save = isinstance(message, Saved) and self._record_checkpoint(session[0], message.step)
        if self._numbers[session] != progress.training:  # this rank is still in an earlier session
            return is_first_save
        if isinstance(message, FirstStep):
            self._step_readers.append((StepReader(message.path), message.session))
            if progress.first is None:  # its time is no sample, since it pays for warming up
                self._latest = _mark_of(message.first)
                self._progress = replace(progress, first=self._latest)
        elif isinstance(message, Stepped):
            self._record_step(message)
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
        """Read the ranks' new steps, and return the progress up to this moment."""
        if self._progress is None:
            return None
        self._read_steps()
        return replace(
            self._progress,
            latest=self._latest,
            step_seconds=statistics.median(self._step_seconds) if self._step_seconds else None,
            saved_steps=dict([*self._saved_steps.items()][-_MAX_FOLDERS:]),
            fresh_folders=tuple(self._fresh_folders[-_MAX_FOLDERS:]),
            non_finite_step=self._non_finite_step,
        )

    def _read_steps(self) -> None:
        steps = [step for reader, session in self._step_readers for step in reader.new_session_steps(session)]
        for step in sorted(steps, key=lambda each: (each.step, each.time)):
            self._record_step(step)

    def _record_step(self, step: Stepped) -> None:
        """Each step counts once, as reported by the rank that finished it first."""
        if self._latest and step.step > self._latest.step:
            self._latest = _mark_of(step)
            self._step_seconds.append(step.seconds)

    def _begin(self, message: Resumed, now: float, sender: Hashable) -> bool:
        session = self._senders[sender] = message.folder, message.name
        if session in self._numbers:
            return False
        number = self._numbers[session] = len(self._numbers) + 1
        self._progress = TrainingProgress(
            message.step,
            resumed_at=now,
            load_seconds=message.load_seconds,
            stored_step=message.stored_step,
            training=number,
        )
        self._latest = None
        self._step_seconds.clear()
        self._step_readers.clear()
        self._record_checkpoint(message.folder, message.step if message.stored_step is None else message.stored_step)
        if message.folder and message.is_fresh and message.folder not in self._fresh_folders:
            self._fresh_folders.append(message.folder)
        return True

    def _record_checkpoint(self, folder: str, step: int) -> bool:
        """Return whether it is the folder's first. From then on, an empty folder means that work was lost."""
        if not (folder and step):
            return False
        is_first = folder not in self._saved_steps
        self._saved_steps[folder] = max(step, self._saved_steps.get(folder, 0))
        return is_first


def _mark_of(step: Stepped) -> StepMark:
    return StepMark(step.step, step.time, step.saving_seconds)
