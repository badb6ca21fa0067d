"""The Hugging Face `Trainer.train` on a training session.

Where no event of the Trainer's comes at the right moment, the adapter wraps one of its methods. To resume from a
snapshot, the Trainer is given a temporary checkpoint folder that holds only `trainer_state.json`, and its methods that
would read the other files take their state from the snapshot.

`ResilienceCallback` makes an adapter for each call of `train`, and passes the Trainer's events on to it.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState

from trainer_sidecar.checkpoint.restoring import Restored
from trainer_sidecar.integrations.framework import FrameworkAdapter, overridden_method, place_of
from trainer_sidecar.integrations.huggingface import checkpoints
from trainer_sidecar.training import rng, settings
from trainer_sidecar.training.adapter import Place
from trainer_sidecar.training.settings import Settings

_LOADING_METHODS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state")


class HuggingFaceAdapter(FrameworkAdapter):
    """One call of `Trainer.train`."""

    name = "transformers"
    how_to_distribute = "without a GPU, set `use_cpu=True` in the TrainingArguments"

    def __init__(self, trainer: Any, settings: Settings) -> None:
        super().__init__(trainer, settings)
        self._own_loader = overridden_method(trainer, Trainer, _LOADING_METHODS)  # before they are wrapped
        self._checkpoint: Path  # the folder that the Trainer resumes from, if the session has found anything
        self._snapshot_random_state: rng.RandomState | None = None  # until the Trainer would load it from a file
        self._ignored_keys: list[str] | None = None

    def run(
        self,
        train: Callable[..., Any],
        resume_from_checkpoint: str | bool | None = None,
        trial: object = None,
        ignore_keys_for_eval: list[str] | None = None,
        **options: Any,
    ) -> Any:
        """Call `train`, which is `Trainer.train`, in a session. The other arguments are the script's."""
        if trial is not None:
            raise ValueError("ResilienceCallback can't be used in a search, whose trials would resume one another")
        self._ignored_keys = ignore_keys_for_eval
        try:
            self.open(self.trainer.args.world_size)
            self._wrap_loop()
            self.session.resume(self)
            result = train(self._choose_checkpoint(resume_from_checkpoint), None, ignore_keys_for_eval, **options)
        except BaseException as error:
            self.close(error)
            raise
        self.close(None)
        return result

    def before_batch(self) -> None:
        if not self.trainer.control.should_training_stop:
            super().before_batch()

    # What `FrameworkAdapter` needs.

    def model(self) -> Any:
        return self.trainer.model

    def wrapped_model(self) -> Any:
        return self.trainer.model_wrapped

    def optimizer(self) -> Any:
        optimizer = self.trainer.optimizer
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        return optimizer

    def trainer_state(self) -> dict[str, Any]:
        trainer, scaler = self.trainer, self._scaler()
        callbacks = (*trainer.callback_handler.callbacks, trainer.control)
        exported = TrainerState(stateful_callbacks=[each for each in callbacks if isinstance(each, ExportableState)])
        # Only the fields: a script may have set other attributes, which `TrainerState` would refuse to load.
        state = {field.name: getattr(trainer.state, field.name) for field in dataclasses.fields(trainer.state)}
        return {
            "json": json.dumps({**state, "stateful_callbacks": exported.stateful_callbacks}),
            "current_flos": trainer.current_flos,  # a save adds it to the state, with a collective call
            "scheduler": trainer.lr_scheduler.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
            "random": rng.capture(self._accelerator()),
        }

    def loop_position(self) -> Mapping[str, Any]:
        state, control = self.trainer.state, self.trainer.control
        return {
            "stopped_early": control.should_training_stop and state.global_step < state.max_steps,
            "own_save_is_due": control.should_save,
        }

    def write_checkpoint(self, folder: Path) -> None:
        self._set_snapshot_random_state()  # for a save before the first step
        checkpoints.write(self.trainer, folder)

    def local_writes(self) -> Iterable[tuple[object, str]]:
        return [(self.trainer, "_save")]

    def log_metrics(self, metrics: dict[str, float]) -> None:
        # Not `trainer.log`, in which subclasses gather from all ranks.
        trainer = self.trainer
        trainer.callback_handler.call_event("on_log", trainer.args, trainer.state, trainer.control, logs=metrics)

    def why_no_snapshots(self) -> str | None:
        trainer = self.trainer
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            return "FSDP and DeepSpeed save and load in their own ways"
        if trainer.model_init is not None:
            return "model_init makes a new model after the checkpoint is chosen"
        if trainer.args.auto_find_batch_size:
            return "auto_find_batch_size may start the training over"
        if self._own_loader:
            return f"{type(trainer).__name__} has its own {self._own_loader}, which needs a checkpoint's files"
        return super().why_no_snapshots()

    # Resuming.

    def _choose_checkpoint(self, asked: str | bool | None) -> str | None:
        """Return what the session has found, and prepare to load it. Otherwise return what the script `asked` for."""
        trainer, wrap = self.trainer, self.patches.wrap
        if self.restored is None:
            return checkpoints.newest_in(trainer.args.output_dir) if asked is True else asked or None
        if self.snapshot:
            self._checkpoint = Path(self.patches.enter_context(tempfile.TemporaryDirectory(prefix="rtj-snapshot-")))
            (self._checkpoint / checkpoints.STATE_FILE).write_text(self.snapshot.trainer["json"])
            self._snapshot_random_state = self.snapshot.trainer["random"]
            wrap(trainer, "_load_from_checkpoint", lambda *_: None)  # the model already holds the snapshot's weights
            wrap(trainer, "_load_optimizer_and_scheduler", lambda *_: self.call_loader(self._load_rest_of_snapshot))
            wrap(trainer, "_load_rng_state", lambda *_: self._restore_snapshot_random_state())
        else:
            self._checkpoint = checkpoints.trainer_folder(self.restored)
            wrap(trainer, "_load_from_checkpoint", functools.partial(self.call_loader, self._load_weights))
            wrap(trainer, "_load_optimizer_and_scheduler", self.call_loader)
            wrap(trainer, "_load_scaler", self.call_loader)
            wrap(trainer, "_issue_warnings_after_load", self._check_fit)
        return str(self._checkpoint)

    def _load_weights(self, load: Callable[..., None], checkpoint: str, *others: Any, **options: Any) -> None:
        if Path(checkpoint, checkpoints.TRAINED_WEIGHTS_FILE).exists():
            checkpoints.load_trained_weights(self.trainer, Path(checkpoint))
        else:
            load(checkpoint, *others, **options)

    def _check_fit(self, warn: Callable[[Any], None], result: Any) -> None:
        if self._has_begun:  # it is the best model that was loaded
            warn(result)
        else:
            checkpoints.check_fit(self.model(), result)

    def _load_rest_of_snapshot(self) -> None:
        assert self.snapshot is not None
        trainer, saved = self.trainer, self.snapshot.trainer
        trainer.optimizer.load_state_dict(self.snapshot.optimizer)
        trainer.lr_scheduler.load_state_dict(saved["scheduler"])
        trainer.current_flos = saved["current_flos"]
        if (scaler := self._scaler()) and saved["scaler"]:
            scaler.load_state_dict(saved["scaler"])

    def _restore_snapshot_random_state(self) -> None:
        self._set_snapshot_random_state()
        self._snapshot_random_state = None

    def _set_snapshot_random_state(self) -> None:
        if (state := self._snapshot_random_state) and (restored := self.restored):
            rng.resume(state, restored.step, self.session.control_group.rank, restored.world_size, self._accelerator())

    def _redo_evaluation(self, restored: Restored) -> None:
        """Do the evaluation that the checkpoint came before, and the Trainer's own save if one was to follow."""
        trainer = self.trainer
        trainer._load_rng_state(str(self._checkpoint))
        trainer.control.should_evaluate, trainer.control.should_save = True, restored.progress["own_save_is_due"]
        epoch = int(trainer.state.epoch or 0)
        trainer._maybe_log_save_evaluate(
            None, None, trainer.model_wrapped, None, epoch, self._ignored_keys, time.time()
        )
        state = rng.capture(self._accelerator())
        self.patches.wrap(trainer, "_load_rng_state", lambda *_: rng.restore(state, self._accelerator()))

    def _accelerator(self) -> torch.device | None:
        device: torch.device = self.trainer.args.device
        return None if device.type == "cpu" else device

    def _scaler(self) -> Any:
        return getattr(self.trainer.accelerator, "scaler", None)

    # In place of the methods of the Trainer's loop.

    def _wrap_loop(self) -> None:
        trainer, wrap = self.trainer, self.patches.wrap
        wrap(trainer.callback_handler, "on_train_begin", self._on_train_begin)
        wrap(trainer, "_run_epoch", self._run_epoch)
        wrap(trainer, "_evaluate", self._evaluate)
        wrap(trainer, "_finalize_training", self._finalize_training)

    def _on_train_begin(self, call_callbacks: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        trainer, restored = self.trainer, self.restored
        if not self._has_begun:  # `auto_find_batch_size` begins again and again
            self.begin(trainer.state.global_step)
            if restored and checkpoints.is_best_model_gone(self._checkpoint):
                # Or no later model that scores less would be kept.
                trainer.state.best_metric = trainer.state.best_global_step = None
        trainer.control = call_callbacks(*arguments, **options)
        self.session.enter_loop(trainer.state.max_steps)
        if restored:
            if place_of(restored) is Place.BEFORE_VALIDATION:
                self._redo_evaluation(restored)
            if restored.progress["stopped_early"] or restored.step >= trainer.state.max_steps:
                trainer.control.should_training_stop = True
        return trainer.control

    def _run_epoch(self, run: Callable[..., None], *arguments: Any, **options: Any) -> None:
        # The Trainer looks only after a step, so it would add one to a training that was already finished.
        if not self.trainer.control.should_training_stop:
            run(*arguments, **options)

    def _evaluate(self, evaluate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # A resume must not take the evaluation of `eval_on_start` for one that is due after the snapshot's step.
        with self.validating(can_save=self._snapshot_random_state is None):
            return evaluate(*arguments, **options)

    def _finalize_training(self, finalize: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self.finish()  # first, or the best model's weights would be saved with the last step's optimizer
        return finalize(*arguments, **options)


class ResilienceCallback(TrainerCallback):  # type: ignore[misc]
    """Makes `train` resume, save as it goes, stop all ranks at one step on the stop signal, and log straggler scores.

        Trainer(model, args, train_dataset=dataset, callbacks=[ResilienceCallback()]).train()

    The arguments override the job's settings, as those of `Training` do.
    """

    def __init__(
        self,
        *,
        path: str | os.PathLike[str] | None = None,
        interval: str | float | timedelta | None = None,
        keep: int | None = None,
        stop_signal: str | int | None = None,
    ) -> None:
        self._settings = settings.resolve(os.environ, path, interval, keep, stop_signal)
        self._adapter: HuggingFaceAdapter | None = None
        _intercept_train()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._adapter is None:
            raise RuntimeError(
                "ResilienceCallback cannot resume this training: make it before `train` is called, and have a "
                "subclass's `train` call `super().train`"
            )

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._adapter:
            self._adapter.before_batch()

    on_step_begin = on_epoch_begin

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._adapter:
            self._adapter.after_batch(state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The Trainer may just have deleted the best checkpoint that rtj's newest one names.
        if self._adapter and args.save_total_limit and state.best_global_step == state.global_step:
            self._adapter.session.request_save()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._adapter:
            self._adapter.after_validation_batch()

    def _run(self, trainer: Any, train: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        self._adapter = HuggingFaceAdapter(trainer, self._settings)
        try:
            return self._adapter.run(train, *arguments, **options)
        finally:
            self._adapter = None


@functools.cache
def _intercept_train() -> None:
    """Wrap `Trainer.train` on the class, once. It is unchanged for a trainer that has no `ResilienceCallback`.

    A callback is never shown its trainer, and its first event of a training comes after the checkpoint is chosen.
    """
    train = Trainer.train

    @functools.wraps(train)
    def train_resiliently(trainer: Any, *arguments: Any, **options: Any) -> Any:
        ours = [each for each in trainer.callback_handler.callbacks if isinstance(each, ResilienceCallback)]
        if not ours:
            return train(trainer, *arguments, **options)
        if len(ours) > 1:
            raise ValueError("a Trainer takes only one ResilienceCallback")
        return ours[0]._run(trainer, functools.partial(train, trainer), *arguments, **options)

    Trainer.train = train_resiliently
