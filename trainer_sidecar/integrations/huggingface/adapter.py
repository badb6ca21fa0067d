"""One call of `Trainer.train`. Where no event comes at the right moment, this wraps the trainer's methods."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from trainer_sidecar.integrations.huggingface import checkpoints
from trainer_sidecar.integrations.patches import Patches
from trainer_sidecar.integrations.session import Place, Session, place_of
from trainer_sidecar.training import rng
from trainer_sidecar.training.settings import Settings

_LOADING_METHODS = ("_load_optimizer_and_scheduler", "_load_scaler")


class HuggingFaceAdapter:
    name = "transformers"
    how_to_distribute = "without a GPU, set `use_cpu=True` in the TrainingArguments"

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer = trainer
        self.session = Session(settings, self)
        self._patches = Patches()
        self._has_begun = False
        self._ignored_keys: list[str] | None = None

    def run(
        self,
        train: Callable[..., Any],
        resume_from_checkpoint: str | bool | None = None,
        trial: object = None,
        ignore_keys_for_eval: list[str] | None = None,
        **options: Any,
    ) -> Any:
        if trial is not None:
            raise ValueError("ResilienceCallback can't be used in a search, whose trials would resume one another")
        self._ignored_keys = ignore_keys_for_eval
        try:
            with self._patches:
                self.session.open(self._trainer.args.world_size)
                self._patch()
                result = train(self._choose(resume_from_checkpoint), None, ignore_keys_for_eval, **options)
        except BaseException as error:
            self.session.close(error)
            raise
        self.session.close(None)
        return result

    def pass_boundary(self) -> None:
        if not self._trainer.control.should_training_stop:
            self.session.pass_boundary()

    # For the session.

    @property
    def model(self) -> object:
        return self._trainer.model

    def local_writes(self) -> Iterable[tuple[object, str]]:
        return [(self._trainer, "_save")]

    def write(self, folder: Path) -> None:
        checkpoints.write(self._trainer, folder)

    def progress(self) -> Mapping[str, Any]:
        state, control = self._trainer.state, self._trainer.control
        return {
            "stopped_early": control.should_training_stop and state.global_step < state.max_steps,
            "own_save_is_due": control.should_save,
        }

    def log(self, metrics: dict[str, float]) -> None:
        # Not `trainer.log`, in which subclasses gather from all ranks.
        trainer = self._trainer
        trainer.callback_handler.call_event("on_log", trainer.args, trainer.state, trainer.control, logs=metrics)

    def _choose(self, asked: str | bool | None) -> str | None:
        if found := self.session.archive.found:
            return str(checkpoints.inside(found))
        return checkpoints.newest_in(self._trainer.args.output_dir) if asked is True else asked or None

    def _patch(self) -> None:
        trainer, wrap = self._trainer, self._patches.wrap
        wrap(trainer.callback_handler, "on_train_begin", self._begin)
        wrap(trainer, "_run_epoch", self._run_epoch)
        wrap(trainer, "_evaluate", self._evaluate)
        wrap(trainer, "_finalize_training", self._finish)
        if self.session.archive.found:
            wrap(trainer, "_load_from_checkpoint", functools.partial(self.session.archive.load, self._load_weights))
            for name in _LOADING_METHODS:
                wrap(trainer, name, self.session.archive.load)
            wrap(trainer, "_issue_warnings_after_load", self._check_fit)

    # In place of the Trainer's methods.

    def _load_weights(self, load: Callable[..., None], checkpoint: str, *others: Any, **options: Any) -> None:
        if Path(checkpoint, checkpoints.TRAINED_WEIGHTS_FILE).exists():
            checkpoints.load_trained_weights(self._trainer, Path(checkpoint))
        else:
            load(checkpoint, *others, **options)

    def _check_fit(self, warn: Callable[[Any], None], result: Any) -> None:
        if self._has_begun:  # it is the best model that was loaded
            warn(result)
        else:
            checkpoints.check_fit(self._trainer.model, result)

    def _begin(self, tell_callbacks: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        trainer, found = self._trainer, self.session.archive.found
        if not self._has_begun:  # `auto_find_batch_size` begins again and again
            self._has_begun = True
            self.session.begin(trainer.state.global_step)
            if found and checkpoints.has_lost_the_best(found):  # or no later model that scores less would be kept
                trainer.state.best_metric = trainer.state.best_global_step = None
        trainer.control = tell_callbacks(*arguments, **options)
        self.session.enter_loop(trainer.state.max_steps)
        if found:
            if place_of(found) is Place.BEFORE_VALIDATION:
                self._catch_up(str(checkpoints.inside(found)), found.progress["own_save_is_due"])
            if found.progress["stopped_early"] or found.step >= trainer.state.max_steps:
                trainer.control.should_training_stop = True
        return trainer.control

    def _catch_up(self, checkpoint: str, own_save_is_due: bool) -> None:
        """Do the evaluation that the checkpoint came before, and what follows from it."""
        trainer = self._trainer
        trainer._load_rng_state(checkpoint)
        trainer.control.should_evaluate, trainer.control.should_save = True, own_save_is_due
        epoch = int(trainer.state.epoch or 0)
        trainer._maybe_log_save_evaluate(
            None, None, trainer.model_wrapped, None, epoch, self._ignored_keys, time.time()
        )
        accelerator = None if trainer.args.device.type == "cpu" else trainer.args.device
        state = rng.capture(accelerator)
        self._patches.wrap(trainer, "_load_rng_state", lambda *_: rng.restore(state, accelerator))

    def _run_epoch(self, run: Callable[..., None], *arguments: Any, **options: Any) -> None:
        # The Trainer looks only after a step, so it would add one to a training that was already finished.
        if not self._trainer.control.should_training_stop:
            run(*arguments, **options)

    def _evaluate(self, evaluate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self.session.validating():
            return evaluate(*arguments, **options)

    def _finish(self, finalize: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self.session.finish()  # first, or the best model's weights would be saved with the last step's optimizer
        return finalize(*arguments, **options)
