"""One call of `fit` or `train`: what is done between its steps and around its validations, in either framework."""

from __future__ import annotations

import contextlib
import enum
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from trainer_sidecar.checkpoint.restoring import Restored
from trainer_sidecar.errors import describe
from trainer_sidecar.integrations.archive import Archive
from trainer_sidecar.integrations.writing import Writer
from trainer_sidecar.protocol.rank import SessionEnded, Stepped
from trainer_sidecar.telemetry.rank import telemetry
from trainer_sidecar.training.session import Coordinator
from trainer_sidecar.training.settings import Settings, launched_world_size
from trainer_sidecar.training.state.finite import FiniteCheck

_SHORT_VALIDATION_SECONDS = 3.0  # a stop can wait this long, even with the shortest notice


class Place(str, enum.Enum):
    """Where in the loop a checkpoint was saved. The values are stored."""

    BEFORE_STEP = "before_step"
    BEFORE_VALIDATION = "before_validation"
    END = "end"


def place_of(found: Restored) -> Place:
    return Place(found.progress["place"])


class Framework(Protocol):
    name: str  # is stored
    how_to_distribute: str

    @property
    def model(self) -> object: ...

    def local_writes(self) -> Iterable[tuple[object, str]]:
        """The methods that `write` calls on some ranks only, and that may be followed by collective calls."""

    def write(self, folder: Path) -> None:
        """Save in the framework's own format, under a name that starts with `checkpoint`. All ranks are called."""

    def progress(self) -> Mapping[str, Any]:
        """What this rank needs to resume and `write` leaves out, in built-in types."""

    def log(self, metrics: dict[str, float]) -> None:
        """Called on rank 0 alone."""


class Session:
    """All ranks must make the same calls in the same order."""

    def __init__(self, settings: Settings, framework: Framework) -> None:
        self.archive: Archive  # from `open` on
        self._writer: Writer
        self._finite: FiniteCheck  # from `begin` on
        self._framework = framework
        self._coordinator = Coordinator(settings, [framework.model])
        self._error: BaseException | None = None  # while closing
        self.reporter = self._coordinator.reporter
        self._cleanup = contextlib.ExitStack()
        self._step = 0
        self._last_step: int | None = None
        self._step_began = self._step_seconds = 0.0
        self._validation_seconds: float | None = None
        self._is_saved = True
        self._boundary_is_due = self._can_leave_validation = False
        self._logged_report: int | None = None

    def open(self, world_size: int) -> None:
        """Join the other ranks, and find the checkpoint to load. `world_size` is what the framework takes it for."""
        telemetry.begin_session()
        self._cleanup.callback(telemetry.end_session)
        self._cleanup.callback(lambda: self._coordinator.close(self._error))
        self._coordinator.listen()
        path, launched = self._coordinator.settings.path, launched_world_size(os.environ)
        if path and launched > 1 and world_size == 1:
            message = f"{launched} ranks were started, but each would train alone: {self._framework.how_to_distribute}"
            self.reporter.fatal("NotDistributed", message)
            raise RuntimeError(message)
        control_group = self._coordinator.form_team()
        self._coordinator.join()
        self._writer = Writer(control_group, self._framework.write, self._framework.local_writes())
        self.archive = Archive(control_group, self.reporter, self._coordinator.ownership, self._framework.name)
        self._cleanup.callback(self.archive.close)
        self.archive.find()

    def close(self, error: BaseException | None) -> None:
        self._coordinator.is_looping, self._error = False, error
        if error is None:
            self.reporter.send(SessionEnded())
        try:
            self._cleanup.close()
        finally:
            self._error = None  # its traceback holds the script's tensors
        if error is None:
            self._coordinator.pass_on_signal()

    def begin(self, step: int) -> None:
        """The framework has restored itself, and `step` steps are finished."""
        self._step = step
        self._finite = FiniteCheck(self._coordinator.control_group, self.reporter, {"model": self._framework.model})
        self.archive.take_over(step)
        self._coordinator.ownership.enter_loop(has_steps_to_do=False)  # only its first step will tell
        self._coordinator.is_looping = self._boundary_is_due = True
        self._stop_if_signalled()

    def enter_loop(self, last_step: int | None) -> None:
        self._last_step = last_step
        self._coordinator.tell_outlook(self._coordinator.settings.path is not None, last_step)
        self._coordinator.restart_interval()
        self._step_began = time.monotonic()

    def note_step(self, step: int) -> None:
        """`step` is the framework's count of optimizer steps. It stands still while gradients are accumulated."""
        if step == self._step:
            return
        now = time.monotonic()
        self._step_seconds = (now - self._step_began) / max(step - self._step, 1)  # Lightning counts each optimizer
        self._step, self._step_began = step, now
        self._is_saved, self._boundary_is_due = False, True
        telemetry.finish_step(step)
        self.reporter.send(Stepped(step, self._step_seconds))
        self._coordinator.ownership.enter_loop(has_steps_to_do=True)
        if self._finite.sample(step):
            self._coordinator.ask_to_save_soon()  # before which all ranks check theirs

    def save_before_next_step(self) -> None:
        if self._coordinator.settings.path:
            self._coordinator.ask_to_save_after_this_step()

    def pass_boundary(self) -> None:
        """Call before each batch, once all that belongs to the batch before is done. No collective, as a rule."""
        if not self._boundary_is_due:
            return
        self._boundary_is_due = False
        self._log_new_scores()
        if self._coordinator.pass_boundary():
            self._save(Place.BEFORE_STEP)
            self._stop_if_signalled()
        self._coordinator.ask_if_due(self._step_seconds, self.archive.save_seconds)
        telemetry.begin_step(self._step + 1)

    @contextlib.contextmanager
    def validating(self, *, mid_step: bool = False) -> Iterator[None]:
        """Save before a validation that may outlast a notice. Within it, the model may hold averaged weights."""
        if not mid_step and self._coordinator.control_group.gather_broadcast(self._expects_long_validation, any):
            self._save(Place.BEFORE_VALIDATION)
            self._stop_if_signalled()
        self._can_leave_validation = self._is_saved and not mid_step
        began = time.monotonic()
        try:
            with telemetry.saving():  # a pause that is no hang, and no part of a step
                yield
        finally:
            self._can_leave_validation = False
        self._validation_seconds = time.monotonic() - began
        self._step_began += self._validation_seconds
        self._is_saved = False  # schedulers and callbacks have learnt from it

    def compare_validation_batches(self, count: float) -> None:
        """Ranks can agree on a batch to leave the validation at only if all have as many."""
        if self._can_leave_validation:
            counts = self._coordinator.control_group.gather_broadcast(lambda: count, set)
            self._can_leave_validation = len(counts) == 1 and count != float("inf")

    def pass_validation_batch(self) -> None:
        if self._can_leave_validation and self._coordinator.pass_boundary():
            self._stop_if_signalled()

    def finish(self) -> None:
        """The loop has ended. Save, so that a restart runs only the code after it, or raise `SaveError`."""
        self._save(Place.END)
        self._stop_if_signalled()
        self._coordinator.require_saved(self.archive, self._step)
        self._coordinator.ownership.finish()
        self._coordinator.is_looping = False
        telemetry.end_session()

    def _expects_long_validation(self) -> bool:
        worth_a_save = max(_SHORT_VALIDATION_SECONDS, 2 * (self.archive.save_seconds or 0))
        return self._validation_seconds is None or self._validation_seconds > worth_a_save

    def _save(self, place: Place) -> None:
        if self._is_saved:
            return
        coordinator, began = self._coordinator, time.monotonic()

        def save() -> None:
            progress = {**self._framework.progress(), "place": place.value}
            self._is_saved = self.archive.save(self._step, self._writer, progress, coordinator.settings.keep)
            coordinator.tell_outlook(self._is_saved, self._last_step)
            coordinator.restart_interval()

        with telemetry.saving():
            self._finite.check(self._step)
            if coordinator.settings.path:
                save()
                coordinator.retry_last_save(self.archive, save, is_last=place is Place.END)
        self._step_began += time.monotonic() - began

    def _stop_if_signalled(self) -> None:
        self._coordinator.stop_if_signalled(self._step, self.archive.saved_step)

    def _log_new_scores(self) -> None:
        scores = self.reporter.scores
        if scores is None or scores.number == self._logged_report or self.reporter.rank != 0:
            return
        self._logged_report = scores.number
        try:
            self._framework.log(scores.metrics())
        except Exception as error:  # telemetry never stops training
            self.reporter.warn("LoggingFailed", f"Could not log straggler scores: {describe(error)}", topic="scores")
