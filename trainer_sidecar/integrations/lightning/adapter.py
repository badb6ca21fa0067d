"""Lightning's `Trainer.fit` on a training session.

No hook of Lightning's comes after all that belongs to one batch and before the next is fetched, and none can choose the
checkpoint. So the adapter wraps methods of the trainer's loops and connectors. A snapshot is loaded by the same code as
a checkpoint: the adapter puts the checkpoint's dict together again, and returns it in place of the file's.

`ResilienceCallback` makes an adapter for each call of `fit`, and passes Lightning's hooks on to it.
"""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import math
import os
import signal
import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from trainer_sidecar.integrations.framework import FrameworkAdapter, SnapshotContents
from trainer_sidecar.integrations.lightning.position import LoopPosition, Modes
from trainer_sidecar.integrations.patches import replaced
from trainer_sidecar.training import settings
from trainer_sidecar.training.adapter import Place
from trainer_sidecar.training.settings import Settings

_FILE = "checkpoint.ckpt"  # a folder, under a strategy that shards it
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_STRATEGIES_WITH_SNAPSHOTS = ("SingleDeviceStrategy", "DDPStrategy")


class LightningAdapter(FrameworkAdapter):
    """One call of `Trainer.fit`."""

    name = "lightning"
    how_to_distribute = "pass `**job_size()` to the Trainer, which sets num_nodes and devices"

    def __init__(self, trainer: Any, settings: Settings) -> None:
        super().__init__(trainer, settings)
        self._signals = {signal.SIGTERM, settings.stop_signal}
        self._position = LoopPosition(trainer, settings.stop_signal, self.session.client, self.patches)
        self._modes: Modes | None = None  # from `enter_loop` on
        self._has_resumed = self._is_mid_step = False

    def attach(self) -> None:
        """Call from the `setup` hook, which is the first to have a process group."""
        trainer, wrap = self.trainer, self.patches.wrap
        self.open(trainer.world_size)
        wrap(trainer._signal_connector, "_register_signal", self._register_signal)
        wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._load_modules)
        wrap(trainer._checkpoint_connector, "restore_training_state", self._load_training_state)
        wrap(trainer, "_run_stage", self._run_stage)

    def enter_loop(self) -> None:
        """Call from `on_train_start`, which Lightning skips if no step is left."""
        trainer, wrap = self.trainer, self.patches.wrap
        loop = trainer.fit_loop.epoch_loop
        wrap(loop, "on_run_start", self._position.open_epoch)
        wrap(loop, "advance", self._advance)
        wrap(loop.val_loop, "run", self._validate)
        if hasattr(loop, "_broadcast_sigterm_tensor"):  # a collective in every step, for a handler that is now unused
            wrap(loop, "_broadcast_sigterm_tensor", lambda _: None)
        self._modes = Modes(trainer)
        if self.restored:
            self._modes.apply(self.restored.progress.get("modes", {}))
            self._position.begin_restore(self.restored)
        last_step = trainer.estimated_stepping_batches
        is_known = 0 < last_step < math.inf and self.model().automatic_optimization
        self.session.enter_loop(int(last_step) if is_known else None)

    def close(self, error: BaseException | None) -> None:
        for number in self._signals:  # or Lightning's teardown would bring our handler back
            self.trainer._signal_connector._original_handlers.pop(number, None)
        super().close(error)

    # What `FrameworkAdapter` needs.

    def model(self) -> Any:
        return self.trainer.lightning_module

    def wrapped_model(self) -> Any:
        return self.trainer.strategy.model

    def optimizer(self) -> Any:
        return self.trainer.optimizers[0]

    def trainer_state(self) -> dict[str, Any]:
        checkpoint: dict[str, Any] = self.trainer._checkpoint_connector.dump_checkpoint(False)
        del checkpoint["state_dict"], checkpoint["optimizer_states"][0]
        for owner in self._owners_of_hyperparameters():  # they may be large, and a restart makes them again
            for key in ("KEY", "NAME", "TYPE"):
                checkpoint.pop(getattr(owner, f"CHECKPOINT_HYPER_PARAMS_{key}"), None)
        return checkpoint

    def loop_position(self) -> Mapping[str, Any]:
        if self._modes is None:  # no step was left after a snapshot, so the loops are still at that snapshot's place
            assert self.restored is not None
            return self.restored.progress
        stopped_early = bool(self.trainer.should_stop)
        return {**self._position.capture(), "modes": self._modes.changes(), "stopped_early": stopped_early}

    def write_checkpoint(self, folder: Path) -> None:
        # Not `trainer.save_checkpoint`: its barrier would hold the other ranks for ever if rank 0 could not write.
        strategy = self.trainer.strategy
        strategy.save_checkpoint(self.trainer._checkpoint_connector.dump_checkpoint(False), folder / _FILE)
        if executor := getattr(strategy.checkpoint_io, "_executor", None):  # AsyncCheckpointIO's one thread
            executor.submit(int).result()
            if error := strategy.checkpoint_io._error:
                raise error

    def log_metrics(self, metrics: dict[str, float]) -> None:
        for logger in self.trainer.loggers:
            logger.log_metrics(metrics, step=self.trainer.global_step)

    def why_no_snapshots(self) -> str | None:
        trainer, strategy = self.trainer, type(self.trainer.strategy)
        if strategy.__name__ not in _STRATEGIES_WITH_SNAPSHOTS:
            return f"{strategy.__name__} saves and loads in its own way"
        if not self.model().strict_loading:
            return "the module's state_dict may be partial: it has turned strict_loading off"
        for each in (self.model(), *trainer.callbacks):
            if _has_own_save_hook(each):  # it may change the weights, write files or make collective calls
                return f"{type(each).__name__} has an on_save_checkpoint hook, which would run at every snapshot"
            if any(kind.__name__ in ("LearningRateFinder", "BatchSizeFinder") for kind in type(each).__mro__):
                return f"{type(each).__name__} loads a checkpoint of its own"
        return super().why_no_snapshots()

    # In place of Lightning's methods.

    def _register_signal(self, register: Callable[..., None], number: int, handler: object) -> None:
        # Its handler for SIGTERM runs a collective on the signalled rank alone, and ends training with exit code 0.
        if number not in self._signals:
            register(number, handler)

    def _load_modules(self, load: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Load what the session finds. Only if it finds nothing, load the script's `ckpt_path`."""
        if not self._has_resumed:
            self._has_resumed = True
            if self.trainer.precision == "64-true":  # Lightning converts only after loading, which rounds the weights
                self.trainer.precision_plugin.convert_module(self.model())
            self.session.resume(self)
        if self.restored is None:
            load(*arguments, **options)
            return
        # The file is the job's own, and its hyperparameters may be any objects.
        options = {"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {}
        path = str(self.restored.path / _FILE)
        if snapshot := self.snapshot:
            with replaced(self.trainer.strategy, "load_checkpoint", lambda *_, **__: self._checkpoint_from(snapshot)):
                self.call_loader(load, path, **options)
        else:
            self.call_loader(load, path, **options)

    def _load_training_state(self, load: Callable[[], None]) -> None:
        if self.restored is None:
            load()
            return
        connector = self.trainer._checkpoint_connector
        if not connector._loaded_checkpoint:  # a finder of the learning rate or batch size has loaded one of its own
            connector._restore_modules_and_callbacks()
        self.call_loader(load)

    def _run_stage(self, run: Callable[[], None]) -> None:
        self.begin(self.trainer.global_step)
        if self.restored:
            self.trainer.should_stop = self.restored.progress["stopped_early"]
        run()
        self.finish()

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if self._position.finish_restore() is Place.BEFORE_VALIDATION:
            return  # the loop goes on to that validation
        self.before_batch()
        step_before = self.trainer.global_step
        advance(fetcher)
        self._is_mid_step = self.trainer.global_step == step_before
        self.after_batch(self.trainer.global_step)

    def _validate(self, validate: Callable[[], Any]) -> Any:
        with self.validating(can_save=not self._is_mid_step):
            return validate()

    def _checkpoint_from(self, snapshot: SnapshotContents) -> dict[str, Any]:
        """Put back what `trainer_state` took out. The model already holds the snapshot's weights."""
        return {
            **snapshot.trainer,
            **{owner.CHECKPOINT_HYPER_PARAMS_KEY: dict(owner.hparams) for owner in self._owners_of_hyperparameters()},
            "state_dict": self.model().state_dict(),
            "optimizer_states": [snapshot.optimizer, *snapshot.trainer["optimizer_states"]],
        }

    def _owners_of_hyperparameters(self) -> list[Any]:
        return [each for each in (self.model(), self.trainer.datamodule) if each is not None and each.hparams]


def _has_own_save_hook(owner: object) -> bool:
    """Whether a module or a callback overrides the empty `on_save_checkpoint` of Lightning's base classes."""
    return getattr(getattr(owner, "on_save_checkpoint", None), "__qualname__", "") not in (
        "CheckpointHooks.on_save_checkpoint",
        "Callback.on_save_checkpoint",
    )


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
