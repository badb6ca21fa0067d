"""The callback, which makes an adapter for each call of `train` and passes the Trainer's events on to it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from transformers import Trainer, TrainerCallback

from trainer_sidecar.integrations.huggingface.adapter import HuggingFaceAdapter
from trainer_sidecar.training import settings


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
