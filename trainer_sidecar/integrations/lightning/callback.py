"""The callback, which makes an adapter for each call of `fit` and passes Lightning's hooks on to it."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from datetime import timedelta
from typing import Any

from trainer_sidecar.integrations.lightning.adapter import LightningAdapter
from trainer_sidecar.training import settings


def job_size() -> dict[str, int]:
    """`num_nodes` and `devices` for `Trainer(**job_size())`, under rtj or torchrun. Elsewhere, nothing."""
    ranks, local_ranks = os.environ.get("WORLD_SIZE", ""), os.environ.get("LOCAL_WORLD_SIZE", "")
    if not (ranks.isdecimal() and local_ranks.isdecimal()):
        return {}
    if not int(local_ranks) or int(ranks) % int(local_ranks):
        raise ValueError(
            f"Lightning needs as many ranks on every node, but WORLD_SIZE is {ranks} and LOCAL_WORLD_SIZE {local_ranks}"
        )
    return {"num_nodes": int(ranks) // int(local_ranks), "devices": int(local_ranks)}


_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def _callback_classes() -> tuple[type, ...]:
    """The `Callback` class of each of Lightning's two packages, or only of those that the script has imported."""
    names = [name for name in _PACKAGES.values() if name in sys.modules]
    names = names or [name for top, name in _PACKAGES.items() if importlib.util.find_spec(top)]
    if not names:
        raise ModuleNotFoundError("this ResilienceCallback needs the package lightning or pytorch_lightning")
    return tuple(importlib.import_module(name).Callback for name in names)


class ResilienceCallback(*_callback_classes()):  # type: ignore[misc]
    """Makes `fit` resume, save as it goes, stop all ranks at one step on the stop signal, and log straggler scores.

        Trainer(callbacks=[ResilienceCallback()], **job_size()).fit(model)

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
        self._adapter: LightningAdapter | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if sum(isinstance(callback, ResilienceCallback) for callback in trainer.callbacks) > 1:
            raise ValueError("a Trainer takes only one ResilienceCallback")
        is_tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)  # `Tuner` calls fit
        if stage == "fit" and not (trainer.fast_dev_run or is_tuning):
            self._adapter = LightningAdapter(trainer, self._settings)
            self._adapter.attach()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._adapter:
            self._adapter.enter_loop()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._adapter and not trainer.sanity_checking:
            self._adapter.compare_validation_batches(sum(trainer.num_val_batches))

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._adapter:
            self._adapter.after_validation_batch()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        adapter, self._adapter = self._adapter, None
        if adapter:
            adapter.close(error)
