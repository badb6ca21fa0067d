"""The exact place in Lightning's loop and in its data.

Left to itself, Lightning resumes mid-epoch with the epoch's first batches and ends the epoch early. It saves no random
state, and guesses from its counters whether a validation is due.
"""

from __future__ import annotations

import itertools
import math
import signal
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from trainer_sidecar.checkpoint.restoring import Restored
from trainer_sidecar.errors import describe
from trainer_sidecar.integrations.patches import Patches
from trainer_sidecar.integrations.session import Place, place_of
from trainer_sidecar.training import rng
from trainer_sidecar.training.data.loader import ResumableLoader
from trainer_sidecar.training.data.sampling import DataPosition
from trainer_sidecar.training.supervisor_client import SupervisorClient

_NOT_RESUMABLE = "You're resuming from a checkpoint that ended before the epoch ended"


class LoopPosition:
    def __init__(self, trainer: Any, stop_signal: signal.Signals, reporter: SupervisorClient, patches: Patches) -> None:
        self._trainer = trainer
        self._stop_signal = stop_signal
        self._reporter = reporter
        self._patches = patches
        self._position = DataPosition()  # only for the random state from which the epoch's order was drawn
        self._found: Restored | None = None  # until the loop is back there
        self._place = Place.END
        self._is_mid_epoch = False

    def mark(self) -> Mapping[str, Any]:
        metrics = self._trainer._logger_connector._callback_metrics  # the public property may run collectives
        return {
            "random": rng.capture(self._accelerator),
            "epoch_random": self._position.random_state,
            "epoch_generators": self._position.generator_states,
            "epoch_data": self._position.at_start,
            "metrics": {name: value.item() for name, value in metrics.items() if _is_scalar(value)},
        }

    def return_to(self, found: Restored) -> None:
        """Call as training starts. `open_epoch` and `arrive` do the rest."""
        self._found = found
        self._place = place = place_of(found)
        fit_loop = self._trainer.fit_loop
        self._is_mid_epoch = place is not Place.END or not fit_loop.epoch_loop._num_ready_batches_reached()
        warnings.filterwarnings("ignore", message=_NOT_RESUMABLE)
        if not self._is_mid_epoch:
            self._end_restart()
            self._restore_random_state(found)
        elif place is Place.END:  # `max_steps` cut the epoch short, and has been raised since
            for tracker in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
                tracker.processed -= 1
                tracker.completed -= 1
            fit_loop.restarting = True
            fit_loop.update_restart_stage()

    def open_epoch(self, open_as_usual: Callable[[Any], None], fetcher: Any) -> None:
        fit_loop = self._trainer.fit_loop
        loaders = fit_loop._combined_loader.flattened
        if self._found and self._is_mid_epoch and self._found.world_size != self._trainer.world_size:
            self._rescale(self._found.world_size)
        epoch, done = self._trainer.current_epoch, fit_loop.epoch_loop.batch_progress.current.ready
        feed = ResumableLoader(loaders[0], self._trainer.global_rank, self._stop_signal) if _can_seek(loaders) else None
        saved = self._found.progress if self._found and self._is_mid_epoch else None
        if saved:
            self._position = DataPosition(epoch, done, None, saved["epoch_random"], saved["epoch_generators"])
            self._position.at_start = saved.get("epoch_data")
        else:
            self._position = DataPosition(epoch, done)
        if feed:
            feed.position = self._position
            # Lightning opened the first epoch long ago, under a random state that nobody kept.
            if saved or (epoch == 0 and not done and not _has_fixed_order(loaders[0])):
                fetcher.iterator._iterator.iterators[0] = feed.rest_of_epoch()
            else:
                feed.record_epoch_start()
        elif saved and not any(hasattr(loader, "load_state_dict") for loader in loaders):
            _drop_batches(fetcher, loaders, done)
        open_as_usual(fetcher)

    def arrive(self) -> Place | None:
        """Call before each batch. The first time after a resume, return the place of the save."""
        found, self._found = self._found, None
        if found is None:
            return None
        if self._is_mid_epoch:
            self._end_restart()
            self._restore_random_state(found)
        # Schedulers and callbacks may monitor these before a batch has logged them again.
        metrics = {name: torch.tensor(value) for name, value in found.progress["metrics"].items()}
        self._trainer._logger_connector._callback_metrics.update(metrics)
        if self._is_mid_epoch:
            self._excuse_epoch_end(found.step)
        return self._place

    @property
    def _accelerator(self) -> torch.device | None:
        device: torch.device = self._trainer.strategy.root_device
        return None if device.type == "cpu" else device

    def _restore_random_state(self, found: Restored) -> None:
        state, rank = found.progress["random"], self._trainer.global_rank
        rng.resume(state, found.step, rank, found.world_size, self._accelerator)

    def _rescale(self, saved_world_size: int) -> None:
        """Stand as far into the epoch as before, at the start of a step: more ranks have fewer batches each."""
        trainer = self._trainer
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if trainer.num_training_batches == math.inf:
            return
        done = min(progress.current.ready * saved_world_size // trainer.world_size, trainer.num_training_batches - 1)
        done = trainer.num_training_batches if progress.is_last_batch else done - done % trainer.accumulate_grad_batches
        progress.current.increment_by(done - progress.current.ready)

    def _end_restart(self) -> None:
        """From here on the loops must do as if they had never stopped."""
        fit_loop = self._trainer.fit_loop
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            loop.on_iteration_done()

    def _excuse_epoch_end(self, step: int) -> None:
        """If no batch of the epoch is left, a hook that averages their outputs would fail every restart."""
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
                self._reporter.warn("EpochEndFailed", message)

        once.wrap(self._trainer.lightning_module, "on_train_epoch_end", end_epoch)


def _can_seek(loaders: list[Any]) -> bool:
    loader = loaders[0]
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    keeps_its_place = hasattr(loader, "load_state_dict")
    return len(loaders) == 1 and is_plain and not keeps_its_place and not isinstance(loader.dataset, IterableDataset)


def _has_fixed_order(loader: Any) -> bool:
    return type(getattr(loader.batch_sampler, "sampler", loader.sampler)) in (DistributedSampler, SequentialSampler)


def _drop_batches(fetcher: Any, loaders: list[Any], count: int) -> None:
    if all(isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset) for loader in loaders):
        iter(fetcher)  # Lightning opened them before it told their samplers the epoch
    if hasattr(fetcher, "batches"):  # the other kind leaves fetching to `training_step`
        next(itertools.islice(fetcher, count, count), None)
        fetcher.fetched = max(fetcher.fetched - count, 0)  # Lightning is about to add them


def _is_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1
