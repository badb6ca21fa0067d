"""One call of `Trainer.fit`.

No hook of Lightning's comes after all that belongs to one batch and before the next is fetched, and none can choose the
checkpoint. So this wraps methods of the trainer's loops and connectors.
"""

from __future__ import annotations

import inspect
import math
import signal
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from trainer_sidecar.integrations.lightning.modes import Modes
from trainer_sidecar.integrations.lightning.position import LoopPosition
from trainer_sidecar.integrations.patches import Patches
from trainer_sidecar.integrations.session import Place, Session
from trainer_sidecar.training.settings import Settings

_FILE = "checkpoint.ckpt"  # a folder, under a strategy that shards it


class LightningAdapter:
    name = "lightning"
    how_to_distribute = "pass `**job_size()` to the Trainer, which sets num_nodes and devices"

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer = trainer
        self.session = Session(settings, self)
        self._modes: Modes  # from `enter_loop` on
        self._signals = {signal.SIGTERM, settings.stop_signal}
        self._patches = Patches()
        self._bookmark = LoopPosition(trainer, settings.stop_signal, self.session.reporter, self._patches)
        self._is_mid_step = False

    def open(self) -> None:
        trainer = self._trainer
        self.session.open(trainer.world_size)
        self._patches.wrap(trainer._signal_connector, "_register_signal", self._register_signal)
        self._patches.wrap(trainer, "_run_stage", self._run)
        if self.session.archive.found:
            self._patches.wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._load)
            self._patches.wrap(trainer._checkpoint_connector, "restore_training_state", self._load_training_state)

    def enter_loop(self) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        self._patches.wrap(loop, "on_run_start", self._bookmark.open_epoch)
        self._patches.wrap(loop, "advance", self._advance)
        self._patches.wrap(loop.val_loop, "run", self._validate)
        if hasattr(loop, "_broadcast_sigterm_tensor"):  # a collective in every step, for a handler that is now unused
            self._patches.wrap(loop, "_broadcast_sigterm_tensor", lambda _: None)
        self._modes = Modes(self._trainer)
        if found := self.session.archive.found:
            self._modes.apply(found.progress.get("modes", {}))
            self._bookmark.return_to(found)
        last_step = self._trainer.estimated_stepping_batches
        is_known = 0 < last_step < math.inf and self._trainer.lightning_module.automatic_optimization
        self.session.enter_loop(int(last_step) if is_known else None)

    def close(self, error: BaseException | None) -> None:
        self._patches.close()
        for number in self._signals:  # or Lightning's teardown would bring our handler back
            self._trainer._signal_connector._original_handlers.pop(number, None)
        self.session.close(error)

    # For the session.

    @property
    def model(self) -> object:
        return self._trainer.lightning_module

    def local_writes(self) -> Iterable[tuple[object, str]]:
        return ()

    def write(self, folder: Path) -> None:
        # Not `trainer.save_checkpoint`: its barrier would hold the other ranks for ever if rank 0 could not write.
        strategy = self._trainer.strategy
        strategy.save_checkpoint(self._trainer._checkpoint_connector.dump_checkpoint(False), folder / _FILE)
        if executor := getattr(strategy.checkpoint_io, "_executor", None):  # AsyncCheckpointIO's one thread
            executor.submit(int).result()
            if error := strategy.checkpoint_io._error:
                raise error

    def progress(self) -> Mapping[str, Any]:
        stopped_early = bool(self._trainer.should_stop)
        return {**self._bookmark.mark(), "modes": self._modes.changes(), "stopped_early": stopped_early}

    def log(self, metrics: dict[str, float]) -> None:
        for logger in self._trainer.loggers:
            logger.log_metrics(metrics, step=self._trainer.global_step)

    # In place of Lightning's methods.

    def _register_signal(self, register: Callable[..., None], number: int, handler: object) -> None:
        # Its handler for SIGTERM runs a collective on the signalled rank alone, and ends training with exit code 0.
        if number not in self._signals:
            register(number, handler)

    def _load(self, load: Callable[..., None], *_: object, **__: object) -> None:
        """Load ours, whatever `ckpt_path` was."""
        found = self.session.archive.found
        assert found is not None
        # The file is the job's own, and its hyperparameters may be any objects.
        options = {"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {}
        self.session.archive.load(load, str(found.path / _FILE), **options)

    def _load_training_state(self, load: Callable[[], None]) -> None:
        connector = self._trainer._checkpoint_connector
        if not connector._loaded_checkpoint:  # a finder of the learning rate or batch size has loaded one of its own
            connector._restore_modules_and_callbacks()
        self.session.archive.load(load)

    def _run(self, run: Callable[[], None]) -> None:
        self.session.begin(self._trainer.global_step)
        if found := self.session.archive.found:
            self._trainer.should_stop = found.progress["stopped_early"]
        run()
        self.session.finish()

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if self._bookmark.arrive() is Place.BEFORE_VALIDATION:
            return  # the loop goes on to that validation
        self.session.pass_boundary()
        before = self._trainer.global_step
        advance(fetcher)
        self._is_mid_step = self._trainer.global_step == before
        self.session.note_step(self._trainer.global_step)

    def _validate(self, validate: Callable[[], Any]) -> Any:
        with self.session.validating(mid_step=self._is_mid_step):
            return validate()
