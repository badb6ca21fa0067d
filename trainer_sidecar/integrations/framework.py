"""What the adapters of all frameworks share: the loop's calls to the session, native saves, and snapshots.

Checkpoints are in the framework's own format, so that its own functions can load them. A snapshot holds the same state
in three parts: the model, the optimizer, and the rest of what the framework would save. A framework makes its
optimizer only after it has chosen a checkpoint. So a snapshot's weights are loaded straight into the model, and the
other two parts wait in placeholders until the adapter feeds them to the framework in place of a checkpoint's files.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.api import CheckpointException

from trainer_sidecar.checkpoint import state_dicts
from trainer_sidecar.checkpoint.loading import is_transient
from trainer_sidecar.checkpoint.memory.collectives import CollectiveCounter, is_collective_error
from trainer_sidecar.checkpoint.restoring import Restored
from trainer_sidecar.checkpoint.state_dicts import Stateful
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.distributed.membership import RendezvousInfo
from trainer_sidecar.errors import RestoreError, SaveError, describe
from trainer_sidecar.integrations.patches import Patches
from trainer_sidecar.telemetry.rank import Pause, telemetry
from trainer_sidecar.training.adapter import Adapter, Place
from trainer_sidecar.training.ddp import DdpWrappers
from trainer_sidecar.training.session import TrainingSession
from trainer_sidecar.training.settings import Settings, launched_world_size

_SHORT_VALIDATION_SECONDS = 3.0  # a stop can wait this long, even with the shortest notice


class SnapshotContents(NamedTuple):
    """The parts of a restored snapshot that the framework has yet to load."""

    optimizer: dict[str, Any]  # its `state_dict`
    trainer: dict[str, Any]  # from `FrameworkAdapter.trainer_state`


def place_of(restored: Restored) -> Place:
    return Place(restored.progress["place"])


class FrameworkAdapter(Adapter):
    """One call of a trainer's `fit` or `train`. A subclass makes these calls, in the same order on all ranks:

        open(world_size)
        session.resume(self)           # then have the framework load `restored` or `snapshot`, through `call_loader`
        begin(step)                    # once it has loaded, wrapped the model and made the optimizer
        session.enter_loop(last_step)
        before_batch()                 # these two around each batch
        after_batch(step)
        with validating(): ...         # around each validation
        finish()
        close(error)                   # whatever happened

    If `why_no_snapshots` always gives a reason, `optimizer`, `wrapped_model` and `trainer_state` are never used.
    """

    name: str  # stored in checkpoints
    how_to_distribute: str  # the remedy for ranks that would each train alone
    path_argument = "ResilienceCallback(path=...)"

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self.trainer = trainer
        self.session = TrainingSession(settings, [self.model()])
        self.patches = Patches()
        self.restored: Restored | None = None  # the checkpoint or snapshot that the session has found
        self.snapshot: SnapshotContents | None = None  # if it is a snapshot, until `begin`
        self._placeholders = _Placeholder(), _Placeholder()
        self._has_begun = self._is_boundary_due = self._can_leave_validation = False
        self._validation_seconds: float | None = None  # of the last one
        self._logged_report: int | None = None

    # What a subclass provides.

    @abstractmethod
    def model(self) -> Any:
        """The user's module."""

    @abstractmethod
    def wrapped_model(self) -> Any:
        """The module that the trainer calls, which may be a DDP wrapper."""

    @abstractmethod
    def optimizer(self) -> Any:
        """The optimizer, or the first of several, without the framework's wrapper."""

    @abstractmethod
    def trainer_state(self) -> dict[str, Any]:
        """For a snapshot: all that a checkpoint has besides the model and `optimizer`. Make no collective call."""

    @abstractmethod
    def loop_position(self) -> Mapping[str, Any]:
        """What this rank needs to resume and the framework's checkpoint leaves out, in built-in types."""

    @abstractmethod
    def write_checkpoint(self, folder: Path) -> None:
        """On all ranks: save in the framework's own format, under a name that starts with `checkpoint`."""

    def local_writes(self) -> Iterable[tuple[object, str]]:
        """The methods, by owner and name, with which `write_checkpoint` writes files and makes no collective call."""
        return ()

    @abstractmethod
    def log_metrics(self, metrics: dict[str, float]) -> None:
        """On rank 0: hand straggler scores to the framework's loggers."""

    # What a subclass calls.

    def open(self, world_size: int) -> None:
        """Open the session and join the other ranks. `world_size` is how many the framework believes there are."""
        session, launched = self.session, launched_world_size(os.environ)
        session.open()
        if session.settings.path and launched > 1 and world_size == 1:
            message = f"{launched} ranks were started, but each would train alone: {self.how_to_distribute}"
            session.client.fatal("NotDistributed", message)
            raise RuntimeError(message)
        session.join(RendezvousInfo.from_default_group())
        self.native_format = NativeWriter(self.name, session.control_group, self.write_checkpoint, self.local_writes())

    def call_loader(self, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Call a method of the framework's that loads `restored`, and fail the job if no restart would do better."""
        assert self.restored is not None
        with self.session.loading():
            try:
                return method(*arguments, **options)
            except (Exception, CheckpointException) as error:
                # Restarts give up on a snapshot that keeps failing, and turn to the newest checkpoint.
                if self.snapshot or isinstance(error, RestoreError) or _is_transient(error):
                    raise
                raise RestoreError(f"cannot load {self.restored.path}: {describe(error)}") from error

    def begin(self, step: int) -> None:
        """The framework has loaded all that it is going to, and `step` steps are finished."""
        session, size = self.session, self.session.control_group.size
        self._has_begun = self._is_boundary_due = True
        self.snapshot, self._placeholders = None, (_Placeholder(), _Placeholder())  # which frees their tensors
        session.begin(step)
        if self.restored and self.restored.world_size != size:
            session.client.warn(
                "DataOrderChanged",
                f"Resumed on {size} ranks instead of {self.restored.world_size}, so samples may be repeated or "
                "skipped around this step",
            )
        session.ownership.enter_loop(has_steps_to_do=False)  # only a first step shows that there are any
        if not session.is_unsaved:  # a restored snapshot must be saved, so that stop waits for the first boundary
            session.stop_if_signalled()

    def before_batch(self) -> None:
        """Call once all that belongs to the batch before is done. If that batch ended a step, this is the boundary."""
        if self._is_boundary_due:
            self._is_boundary_due = False
            self._log_new_scores()
            self.session.pass_boundary()
            self.session.begin_step()

    def after_batch(self, step: int) -> None:
        """`step` is the framework's count of optimizer steps, which stands still while gradients are accumulated."""
        if step != self.session.step:
            self._is_boundary_due = True
            self.session.finish_step(step)

    @contextlib.contextmanager
    def validating(self, *, can_save: bool = True) -> Iterator[None]:
        """Save before a validation that may outlast a notice. During it, the model may hold averaged weights.

        Without `can_save`, as in the middle of a step, there is no save, and a stop waits for the validation's end.
        """
        session = self.session
        if can_save and session.control_group.gather_broadcast(self._expects_long_validation, any):
            session.save(Place.BEFORE_VALIDATION)
        self._can_leave_validation = can_save and not session.is_unsaved
        began = time.monotonic()
        try:
            with telemetry.paused(Pause.VALIDATION):
                yield
        finally:
            self._can_leave_validation = False
        self._validation_seconds = time.monotonic() - began
        session.mark_unsaved()  # schedulers and callbacks have learnt from it

    def compare_validation_batches(self, count: float) -> None:
        """Call as a validation begins. Ranks can agree on a batch to stop at only if all have as many."""
        if self._can_leave_validation:
            counts = self.session.control_group.gather_broadcast(lambda: count, set)
            self._can_leave_validation = len(counts) == 1 and count != math.inf

    def after_validation_batch(self) -> None:
        if self._can_leave_validation:
            self.session.pass_boundary_without_saving()

    def finish(self) -> None:
        """The loop has ended. Save, so that a restart runs only the code after it, or raise `SaveError`."""
        self.session.save(Place.END, is_last=True)
        self.session.finish()

    def close(self, error: BaseException | None) -> None:
        self.patches.close()
        self.session.close(error)
        if error is None:
            self.session.forward_late_signal()

    # What the session calls.

    def trained(self) -> Mapping[str, object]:
        return {"model": self.model()}

    def state(self) -> Mapping[str, Stateful]:
        model, optimizer = self.model(), self.optimizer()

        def trainer_state() -> dict[str, Any]:
            if self.model() is not model or self.optimizer() is not optimizer:
                raise RuntimeError("the trainer's model or optimizer was replaced during training")
            return self.trainer_state()

        return {"model": model, "optimizer": optimizer, self.name: _Exporter(trainer_state)}

    def state_to_load(self) -> Mapping[str, Stateful]:
        return {"model": self.model(), "optimizer": self._placeholders[0], self.name: self._placeholders[1]}

    def position(self, place: Place) -> Mapping[str, Any]:
        return {"place": place.value, **self.loop_position()}

    def load(self, restored: Restored | None) -> None:
        self.restored = restored
        if restored and restored.stored_step is not None:
            self.snapshot = SnapshotContents(*(each.loaded for each in self._placeholders))

    def ddp_wrappers(self) -> DdpWrappers | None:
        if not self._has_begun:
            return None
        return DdpWrappers({"model": self.wrapped_model()}, self.session.control_group.size)

    def why_no_snapshots(self) -> str | None:
        """A subclass adds the framework's own reasons."""
        model = state_dicts.unwrap(self.model())
        parameters = list(model.parameters())
        devices = {each.device for each in parameters}
        if any(type(each) is not torch.nn.Parameter for each in parameters):
            return "the model's weights are sharded, quantized or lazy"
        if len(devices) > 1 or any(each.type not in ("cpu", "cuda") for each in devices):
            return "the model is not on the CPU or on one CUDA device"
        if name := overridden_method(model, torch.nn.Module, ("state_dict", "load_state_dict")):
            return f"the model has its own {name}"
        if self._has_begun and hasattr(self.optimizer(), "consolidate_state_dict"):
            return "the optimizer's state is sharded"
        return None

    def _expects_long_validation(self) -> bool:
        worth_a_save = max(_SHORT_VALIDATION_SECONDS, 2 * (self.session.checkpointer.save_seconds or 0))
        return self._validation_seconds is None or self._validation_seconds > worth_a_save

    def _log_new_scores(self) -> None:
        client = self.session.client
        if (scores := client.scores) is None or scores.number == self._logged_report or client.rank != 0:
            return
        self._logged_report = scores.number
        try:
            self.log_metrics(scores.metrics())
        except Exception as error:  # telemetry never stops training
            client.warn("LoggingFailed", f"Could not log straggler scores: {describe(error)}", topic="scores")


class NativeWriter:
    """Runs a framework's save, in which collective calls may follow a write that fails on one rank.

    That rank must make those calls too, or the others wait in them while it waits to tell them of the failure. So the
    error of `torch.save`, or of one of `local_writes`, is deferred until the save has ended. After any other error the
    ranks' calls are compared. If they no longer match, the rank crashes and the job restarts.
    """

    def __init__(
        self,
        name: str,
        control_group: ControlGroup,
        write: Callable[[Path], None],
        local_writes: Iterable[tuple[object, str]],
    ) -> None:
        self.name = name
        self._write = write
        self._local_writes = list(local_writes)
        self._collectives = CollectiveCounter(control_group)
        self._saves = 0

    def write(self, folder: Path) -> Exception | None:
        """Return this rank's error, if the other ranks can be told of it. Otherwise raise."""
        errors: list[Exception] = []
        self._saves += 1
        self._collectives.begin(-self._saves)  # snapshots post their counts in the same place, under their steps
        try:
            try:
                self._write_deferring_errors(folder, errors)
            finally:
                self._collectives.end()
        except CheckpointException as error:  # all ranks raise this together, and it is not an `Exception`
            errors.append(SaveError("; ".join(describe(cause) for cause, _ in error.failures.values())))
        except Exception as error:
            if is_collective_error(error):
                raise
            errors.append(error)
            if not self._collectives.are_matched():
                raise RuntimeError(
                    f"the save to {folder} failed halfway, and the other ranks are waiting in collective calls that "
                    f"this rank has skipped: {describe(errors[0])}"
                ) from error
        return errors[0] if errors else None

    def _write_deferring_errors(self, folder: Path, errors: list[Exception]) -> None:
        def defer_error(method: Callable[..., Any], /, *arguments: Any, **options: Any) -> None:
            try:
                method(*arguments, **options)
            except Exception as error:
                errors.append(error)

        def save(method: Callable[..., Any], /, obj: object, f: Any, *others: Any, **options: Any) -> None:
            if isinstance(f, (str, os.PathLike)) and Path(f).is_relative_to(folder):
                defer_error(method, obj, f, *others, **options)
            else:
                method(obj, f, *others, **options)

        with Patches() as patches:
            patches.wrap(torch, "save", save)  # Accelerate and DeepSpeed write with it
            for owner, name in self._local_writes:
                patches.wrap(owner, name, defer_error)
            self._write(folder)


class _Placeholder:
    """Takes the saved state of an object that the framework has yet to make."""

    def __init__(self) -> None:
        self.loaded: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return self.loaded

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state

    @property
    def param_groups(self) -> Any:
        """A snapshot's reader sets an optimizer's newest learning rates here."""
        return self.loaded["param_groups"]


class _Exporter:
    """Lets a snapshot take its state from a function. That state is loaded into a `_Placeholder`."""

    def __init__(self, export: Callable[[], dict[str, Any]]) -> None:
        self._export = export

    def state_dict(self) -> dict[str, Any]:
        return self._export()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        raise TypeError("only the framework can load its trainer's state")


def overridden_method(instance: object, base: type, names: Iterable[str]) -> str | None:
    """The first of `names` that `instance` or its class does not simply inherit from `base`."""
    kind = type(instance)
    for name in names:
        if name in vars(instance) or getattr(kind, name, None) is not getattr(base, name, None):
            return name
    return None


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, CheckpointException):
        return any(_is_transient(cause) for cause, _ in error.failures.values())
    return is_transient(error)
