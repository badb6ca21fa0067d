"""Saving and restoring the exact position in Lightning's loop and in its data.

Left to itself, Lightning resumes mid-epoch with the epoch's first batches and ends the epoch early. It saves no random
state, and guesses from its counters whether a validation is due.

Lightning's checkpoints also leave out what hooks and callbacks have switched since training began. They switch it once,
as an epoch starts, so without `Modes` nothing would unfreeze a backbone or change a dropout rate again after a resume.
"""

from __future__ import annotations

import itertools
import math
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from trainer_sidecar.checkpoint.restoring import Restored
from trainer_sidecar.errors import describe
from trainer_sidecar.integrations.framework import place_of
from trainer_sidecar.integrations.patches import Patches
from trainer_sidecar.training import rng
from trainer_sidecar.training.adapter import Place
from trainer_sidecar.training.data.loader import ResumableLoader
from trainer_sidecar.training.data.sampling import DataPosition
from trainer_sidecar.training.supervisor_client import SupervisorClient

_NOT_RESUMABLE = "You're resuming from a checkpoint that ended before the epoch ended"
# Other flags and whole numbers often describe a cache, which a new process doesn't have.
_FLAGS = ("training", "track_running_stats")


class LoopPosition:
    """Captures the position. After a resume, `begin_restore`, `open_epoch` and `finish_restore` return to it."""

    def __init__(self, trainer: Any, stop_signal: signal.Signals, client: SupervisorClient, patches: Patches) -> None:
        self._trainer = trainer
        self._stop_signal = stop_signal
        self._client = client
        self._patches = patches
        self._data_position = DataPosition()  # only for the random state from which the epoch's order was drawn
        self._restored: Restored | None = None  # until the loop is back there
        self._place = Place.END
        self._is_mid_epoch = False

    def capture(self) -> Mapping[str, Any]:
        metrics = self._trainer._logger_connector._callback_metrics  # the public property may run collectives
        return {
            "random": rng.capture(self._accelerator),
            "epoch_random": self._data_position.random_state,
            "epoch_generators": self._data_position.generator_states,
            "epoch_data": self._data_position.at_start,
            "metrics": {name: value.item() for name, value in metrics.items() if _is_scalar(value)},
        }

    def begin_restore(self, restored: Restored) -> None:
        """Call as training starts. `open_epoch` and `finish_restore` do the rest."""
        self._restored = restored
        self._place = place = place_of(restored)
        fit_loop = self._trainer.fit_loop
        self._is_mid_epoch = place is not Place.END or not fit_loop.epoch_loop._num_ready_batches_reached()
        warnings.filterwarnings("ignore", message=_NOT_RESUMABLE)
        if not self._is_mid_epoch:
            self._end_restart()
            self._restore_random_state(restored)
        elif place is Place.END:  # `max_steps` cut the epoch short, and has been raised since
            for tracker in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
                tracker.processed -= 1
                tracker.completed -= 1
            fit_loop.restarting = True
            fit_loop.update_restart_stage()

    def open_epoch(self, on_run_start: Callable[[Any], None], fetcher: Any) -> None:
        """In place of the epoch loop's `on_run_start`: record how the epoch began, or skip what is done of it."""
        fit_loop = self._trainer.fit_loop
        loaders = fit_loop._combined_loader.flattened
        if self._restored and self._is_mid_epoch and self._restored.world_size != self._trainer.world_size:
            self._rescale(self._restored.world_size)
        epoch, done = self._trainer.current_epoch, fit_loop.epoch_loop.batch_progress.current.ready
        loader = (
            ResumableLoader(loaders[0], self._trainer.global_rank, self._stop_signal) if _can_seek(loaders) else None
        )
        saved = self._restored.progress if self._restored and self._is_mid_epoch else None
        if saved:
            self._data_position = DataPosition(epoch, done, None, saved["epoch_random"], saved["epoch_generators"])
            self._data_position.at_start = saved.get("epoch_data")
        else:
            self._data_position = DataPosition(epoch, done)
        if loader:
            loader.position = self._data_position
            # Lightning has opened the first epoch before any hook could record the random state, so reopen it.
            if saved or (epoch == 0 and not done and not _has_fixed_order(loaders[0])):
                fetcher.iterator._iterator.iterators[0] = loader.rest_of_epoch()
            else:
                loader.record_epoch_start()
        elif saved and not any(hasattr(loader, "load_state_dict") for loader in loaders):
            _drop_batches(fetcher, loaders, done)
        on_run_start(fetcher)

    def finish_restore(self) -> Place | None:
        """Call before each batch. The first time after a resume, return the place of the save."""
        restored, self._restored = self._restored, None
        if restored is None:
            return None
        if self._is_mid_epoch:
            self._end_restart()
            self._restore_random_state(restored)
        # Schedulers and callbacks may monitor these before a batch has logged them again.
        metrics = {name: torch.tensor(value) for name, value in restored.progress["metrics"].items()}
        self._trainer._logger_connector._callback_metrics.update(metrics)
        if self._is_mid_epoch:
            self._tolerate_failing_epoch_end(restored.step)
        return self._place

    @property
    def _accelerator(self) -> torch.device | None:
        device: torch.device = self._trainer.strategy.root_device
        return None if device.type == "cpu" else device

    def _restore_random_state(self, restored: Restored) -> None:
        state, rank = restored.progress["random"], self._trainer.global_rank
        rng.resume(state, restored.step, rank, restored.world_size, self._accelerator)

    def _rescale(self, saved_world_size: int) -> None:
        """Go to the same fraction of the epoch, rounded down to a step. More ranks have fewer batches each."""
        trainer = self._trainer
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if trainer.num_training_batches == math.inf:
            return
        done = min(progress.current.ready * saved_world_size // trainer.world_size, trainer.num_training_batches - 1)
        done = trainer.num_training_batches if progress.is_last_batch else done - done % trainer.accumulate_grad_batches
        progress.current.increment_by(done - progress.current.ready)

    def _end_restart(self) -> None:
        """Clear the loops' restart flags, so that they go on as if they had never stopped."""
        fit_loop = self._trainer.fit_loop
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            loop.on_iteration_done()

    def _tolerate_failing_epoch_end(self, step: int) -> None:
        """If no batch of the epoch is left, a hook that averages the batches' outputs would fail every restart."""
        once = self._patches.enter_context(Patches())

        def end_epoch(hook: Callable[[], None]) -> None:
            once.close()
            try:
                hook()
            except (ArithmeticError, AttributeError, LookupError, RuntimeError, ValueError) as error:
                if self._trainer.global_step != step:
                    raise
                message = (
                    f"on_train_epoch_end failed for an epoch whose batches ran before the restart: {describe(error)}"
                )
                self._client.warn("EpochEndFailed", message)

        once.wrap(self._trainer.lightning_module, "on_train_epoch_end", end_epoch)


def _can_seek(loaders: list[Any]) -> bool:
    """Whether the finished batches of an epoch can be skipped without loading them."""
    loader = loaders[0]
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    is_stateful = hasattr(loader, "load_state_dict")
    return len(loaders) == 1 and is_plain and not is_stateful and not isinstance(loader.dataset, IterableDataset)


def _has_fixed_order(loader: Any) -> bool:
    return type(getattr(loader.batch_sampler, "sampler", loader.sampler)) in (DistributedSampler, SequentialSampler)


def _drop_batches(fetcher: Any, loaders: list[Any], count: int) -> None:
    """Load and discard the first `count` batches of the epoch."""
    if all(isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset) for loader in loaders):
        iter(fetcher)  # Lightning opened them before it told their samplers the epoch
    if hasattr(fetcher, "batches"):  # the other kind leaves fetching to `training_step`
        next(itertools.islice(fetcher, count, count), None)
        fetcher.fetched = max(fetcher.fetched - count, 0)  # Lightning is about to add them


def _is_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


class Modes:
    """Tracks `requires_grad`, train and eval modes, public floats of modules, and `accumulate_grad_batches`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._initial = self._values()

    def changes(self) -> dict[str, Any]:
        return {key: value for key, value in self._values().items() if self._initial.get(key, value) != value}

    def apply(self, changes: Mapping[str, Any]) -> None:
        for key, owner, name in self._attributes():
            if key in changes:
                setattr(owner, name, changes[key])

    def _values(self) -> dict[str, Any]:
        return {key: getattr(owner, name) for key, owner, name in self._attributes()}

    def _attributes(self) -> Iterator[tuple[str, object, str]]:
        yield "accumulate_grad_batches", self._trainer, "accumulate_grad_batches"
        model = self._trainer.lightning_module
        for path, parameter in model.named_parameters():
            yield f"{path}.requires_grad", parameter, "requires_grad"
        for path, module in model.named_modules():
            for name, value in list(vars(module).items()):
                if name in _FLAGS or (type(value) is float and not name.startswith("_")):
                    yield f"{path}.{name}", module, name
