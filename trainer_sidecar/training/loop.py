"""`Training`: the loop's steps, and what happens between them."""

from __future__ import annotations

import atexit
import contextlib
import operator
import os
import signal
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch

from trainer_sidecar.checkpoint.state_dicts import Stateful
from trainer_sidecar.distributed.control_group import has_process_group, world_size
from trainer_sidecar.protocol.rank import SessionEnded, Stepped
from trainer_sidecar.protocol.rank_file import LoopPhase
from trainer_sidecar.protocol.timings import Scores
from trainer_sidecar.telemetry.rank import telemetry
from trainer_sidecar.telemetry.sections import section
from trainer_sidecar.training import settings
from trainer_sidecar.training.checkpointer import Progress
from trainer_sidecar.training.data.micro_batches import MicroBatches, count_replicas
from trainer_sidecar.training.ddp import find_wrappers
from trainer_sidecar.training.session import Coordinator
from trainer_sidecar.training.snapshot_scheduler import SnapshotScheduler
from trainer_sidecar.training.state.tracked import check_state


class Training:
    """Resumes on entry, saves between steps, and stops all ranks at one step when any of them gets the stop signal.

        with Training(state={"model": model, "optimizer": optimizer}, data=loader) as training:
            for batch in training.batches(steps=10_000):
                ...

    `state` maps names to anything with `state_dict` and `load_state_dict`. `data` is a DataLoader or another iterable.
    The other arguments override the job's settings: the checkpoint folder; the time between saves ("auto", "90s" or
    seconds); how many checkpoints to keep; and the signal that asks for a stop.
    """

    def __init__(
        self,
        state: Mapping[str, Stateful],
        data: Iterable[Any] | None = None,
        *,
        path: str | os.PathLike[str] | None = None,
        interval: str | float | timedelta | None = None,
        keep: int | None = None,
        stop_signal: str | int | None = None,
    ) -> None:
        check_state(state)
        if data is not None and not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
            raise TypeError(f"data must be a DataLoader or another iterable, not {type(data).__name__}")
        self._state = state
        self._data = data
        self._settings = settings.resolve(os.environ, path, interval, keep, stop_signal)
        self._cleanup = contextlib.ExitStack()
        self._was_entered = self._is_open = False
        self._pid = os.getpid()
        self._coordinator: Coordinator  # from entry on
        self._progress: Progress | None = None
        self._memory: SnapshotScheduler | None = None
        self._saving_seconds = 0.0  # for which saves and snapshots have held training up
        self._has_failed = True
        self._error: BaseException | None = None  # while the block is being left
        self._loop: Generator[Any, None, None] | None = None  # until it has run to its end
        self._last_step: int | None = None
        self._has_constant_batch = self._has_warned_of_weights = False
        self._micro_batches: MicroBatches | None = None  # of the step that is under way
        self._loop_phase = LoopPhase.STARTING
        self._is_in_step = self._optimizer_stepped = False

    def __enter__(self) -> Training:
        if self._was_entered:
            raise RuntimeError("a Training can be entered only once: make a new one")
        self._was_entered = self._is_open = True
        self._pid = os.getpid()
        atexit.register(self._close)  # for a script that never leaves the block
        telemetry.begin_session()
        self._coordinator = Coordinator(self._settings, [*self._state.values()], self._data)
        self._cleanup.callback(lambda: self._coordinator.close(self._error))
        try:
            self._coordinator.listen()
            if has_process_group() or settings.launched_world_size(os.environ) == 1:
                self._start()
        except BaseException as error:
            self._close(error)
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        if os.getpid() != self._pid:
            return  # a forked child, on its way out
        try:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                if not (error and _is_from_signal_handler(error)):  # which may have cut an update short
                    self._finish()
                self._has_failed, error = False, None
                self._coordinator.reporter.send(SessionEnded())
        except BaseException as later:
            error = later
            raise
        finally:
            self._close(error)
        if error_type is None:
            self._coordinator.pass_on_signal()

    @property
    def step(self) -> int:
        """How many steps are finished, those of earlier starts included."""
        return (self._progress or self._start()).step

    @property
    def scores(self) -> Scores | None:
        """The newest straggler report of the job, on the ranks of its first pod. `scores.metrics()` suits a logger."""
        return self._coordinator.reporter.scores if self._is_open else None

    def section(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Time a part of each step under a name of your own: `with training.section("augment"):`."""
        return section(name)

    def batches(self, steps: int) -> Iterator[Any]:
        """Yield a batch for each step until `steps` are finished in all. Without `data`, yield `self.step`.

        Saves at the end, or raises `SaveError`. On a stop, saves and raises `SystemExit`.
        """
        steps = _whole_number("steps", steps, least=0)
        return self._run(self._start(), steps, None)

    def steps(
        self, steps: int, *, global_batch: int, sync_once: bool = True, replicas: int | None = None
    ) -> Iterator[MicroBatches]:
        """Like `batches`, but yield each step's micro-batches: `global_batch` samples over all ranks, at any size.

        With `sync_once`, DDP exchanges gradients only after a step's last micro-batch. `replicas` is how many
        different batches the ranks take at once, where neither the sampler nor the model says so.
        """
        steps, global_batch = _whole_number("steps", steps, least=0), _whole_number("global_batch", global_batch, 1)
        progress = self._start()
        if (feed := progress.feed) is None:
            raise ValueError("steps() needs data to draw samples from: pass Training a DataLoader")
        if replicas is None:
            replicas = feed.replicas or count_replicas(self._state, self._coordinator.control_group.size)
        deal = feed.plan_split(global_batch, _whole_number("replicas", replicas, 1))
        wrappers = find_wrappers(self._state).values() if sync_once and len(deal.sizes) > 1 else ()
        deferring = [each for each in wrappers if not each.static_graph]  # its first pass must exchange them
        return self._run(progress, steps, lambda: MicroBatches(feed, deal, deferring))

    def save(self) -> None:
        """In the loop, on any rank: save when this step is finished. Outside it, on every rank: save now."""
        self._start()
        if not self._is_in_step:
            self._meet(save=True)
        elif self._settings.path:
            self._coordinator.ask_to_save_after_this_step()

    def _start(self) -> Progress:
        """Join the other ranks and resume, as soon as there is a process group to do it on."""
        if not self._is_open:
            raise RuntimeError("use Training in a with statement: `with Training(...) as training:`")
        coordinator = self._coordinator
        if self._progress and (world_size() == coordinator.control_group.size or coordinator.control_group.size > 1):
            return self._progress
        launched = settings.launched_world_size(os.environ)
        if launched > 1 and not has_process_group() and self._settings.path:
            raise RuntimeError(f"{launched} ranks were started: call init_process_group before Training's first step")
        check_state(self._state)
        control_group = coordinator.form_team()
        progress = Progress(
            control_group,
            coordinator.reporter,
            coordinator.ownership,
            self._settings.path,
            self._state,
            self._data,
            self._settings.stop_signal,
            self._settings.snapshots,
        )
        self._cleanup.callback(lambda: progress.close(self._has_failed))
        progress.resume()
        coordinator.join()
        self._memory = SnapshotScheduler(coordinator, progress.keeper) if progress.keeper else None
        for holder in self._state.values():
            if isinstance(holder, torch.optim.Optimizer) and hasattr(holder, "_optimizer_step_post_hooks"):
                self._cleanup.callback(holder.register_step_post_hook(self._on_optimizer_step).remove)
        self._progress = progress
        coordinator.restart_interval()
        return progress

    def _finish(self) -> None:
        """The script is done with training, so what is unsaved must be saved."""
        if (progress := self._progress) is None:
            return
        if self._loop is not None or progress.is_unsaved:
            self._leave_loop()
            agreed = self._coordinator.meet()
            if not (agreed.stop or agreed.waits):  # else the loop was left to be taken up again
                progress.end_at_break()
            self._act(stop=agreed.stop, is_last=True)
        self._coordinator.ownership.finish()

    def _close(self, error: BaseException | None = None) -> None:
        if os.getpid() == self._pid:
            atexit.unregister(self._close)
            self._is_open = False
            self._leave_loop()
            telemetry.end_session()
            self._error = error
            try:
                self._cleanup.close()
            finally:
                self._error = None  # its traceback holds the script's tensors

    def _run(self, progress: Progress, steps: int, split: Callable[[], MicroBatches] | None) -> Iterator[Any]:
        self._leave_loop()
        self._loop = loop = self._steps(progress, steps, split)
        self._coordinator.is_looping = True
        telemetry.enter(self._loop_phase)
        # Through this outer generator, which the script alone holds, a `break` closes the loop at once.
        try:
            yield from loop
        finally:
            if self._loop is loop:
                telemetry.enter(LoopPhase.ENDING)
        if self._loop is loop:
            self._loop, self._coordinator.is_looping = None, False

    def _leave_loop(self) -> None:
        if self._loop is not None:
            self._loop.close()

    def _steps(
        self, progress: Progress, steps: int, split: Callable[[], MicroBatches] | None
    ) -> Generator[Any, None, None]:
        self._start()
        steps = progress.end_of(steps)
        progress.enter_loop(steps)
        self._last_step, self._has_constant_batch = steps, split is not None
        self._tell_outlook(self._settings.path is not None)
        if progress.feed and not split:
            progress.feed.use_split(None)
        self._meet()
        seconds = 0.0
        while progress.step < steps:
            telemetry.begin_step(progress.step + 1)
            began = time.monotonic()
            # An interval that the user chose is kept, even if training must wait for the save before.
            if self._coordinator.settings.interval_seconds is not None or not progress.is_saving():
                self._coordinator.ask_if_due(seconds, progress.cost_seconds)
            batch: Any
            if split:
                batch = self._micro_batches = split()
            else:
                batch = progress.feed.peek() if progress.feed else progress.step
            self._is_in_step, self._optimizer_stepped = True, False
            try:
                yield batch
            except GeneratorExit:
                # The script may have left the loop below its update, or above it.
                if self._optimizer_stepped and (self._micro_batches is None or self._micro_batches.is_last):
                    self._finish_step(progress, began)
                elif self._micro_batches is not None:
                    self._micro_batches.abandon()
                    self._micro_batches = None
                progress.note_break(steps)
                raise
            finally:
                self._is_in_step = False
            del batch
            seconds = self._finish_step(progress, began)
            if progress.step == steps:
                self._meet(at_loop_end=True)
            else:
                self._pass_boundary(progress, seconds)

    def _pass_boundary(self, progress: Progress, step_seconds: float) -> None:
        if progress.suspects_weights():
            self._coordinator.ask_to_save_soon()  # before which all ranks check theirs
        decision, began = self._coordinator.pass_boundary(), time.monotonic()
        if self._memory:  # first, for a stop whose save runs out of time
            self._memory.finish_step(progress, step_seconds)
        if decision and (decision.stop or decision.waits):
            self._act(stop=decision.stop)
        elif decision:
            with telemetry.saving():
                progress.check_weights()
                self._settle(progress)
                progress.begin_save(self._coordinator.settings.keep, self._on_save_ended)
        self._saving_seconds += time.monotonic() - began

    def _on_save_ended(self, is_saved: bool) -> None:
        self._coordinator.restart_interval()
        self._tell_outlook(is_saved)

    def _settle(self, progress: Progress, is_stopping: bool = False) -> None:
        if (is_saved := progress.settle(self._coordinator.calls_off_older_save if is_stopping else None)) is not None:
            self._tell_outlook(is_saved)

    def _finish_step(self, progress: Progress, began: float) -> float:
        seconds = time.monotonic() - began
        if self._micro_batches is not None:
            self._finish_micro_batches()
        elif progress.feed:
            progress.feed.advance()
        progress.finish_step()
        telemetry.finish_step(progress.step)
        self._loop_phase = LoopPhase.STEPPING
        self._coordinator.reporter.send(Stepped(progress.step, seconds, self._saving_seconds))
        return seconds

    def _finish_micro_batches(self) -> None:
        micro_batches, self._micro_batches = self._micro_batches, None
        assert micro_batches is not None
        micro_batches.finish()
        if micro_batches.is_weight_ignored and not self._has_warned_of_weights:
            self._has_warned_of_weights = True
            self._coordinator.reporter.warn(
                "UnevenMicroBatches",
                "At this size the micro-batches are not all alike, so some samples count more than others. "
                "Multiply each loss by micro_batches.weight",
            )

    def _tell_outlook(self, can_save: bool) -> None:
        fixes_size = self._progress is not None and self._progress.fixes_size
        self._coordinator.tell_outlook(can_save, self._last_step, self._has_constant_batch, fixes_size)

    def _meet(self, *, save: bool = False, at_loop_end: bool = False) -> None:
        agreed = self._coordinator.meet()
        if self._progress and not agreed.stop:
            with telemetry.saving():
                self._settle(self._progress)
        if agreed.stop or agreed.save or save or at_loop_end:
            self._act(stop=agreed.stop, even_if_saved=save, at_loop_end=at_loop_end, is_last=at_loop_end)

    def _act(
        self, *, stop: bool, even_if_saved: bool = False, at_loop_end: bool = False, is_last: bool = False
    ) -> None:
        """Save what is unsaved, and stop if that was agreed or if a signal came during the save.

        A save that `is_last` is tried again, as is a stop's, and raises `SaveError` if it still fails.
        """
        assert self._progress is not None
        progress, coordinator = self._progress, self._coordinator

        def save() -> None:
            self._tell_outlook(progress.save(coordinator.settings.keep, at_loop_end))
            coordinator.restart_interval()

        if stop:
            coordinator.begin_stopping()
        with telemetry.saving():
            progress.check_weights()
            self._settle(progress, is_stopping=stop)
            if progress.is_unsaved or even_if_saved:
                save()
                coordinator.retry_last_save(progress, save, is_last=stop or is_last)
        coordinator.stop_if_signalled(progress.step, progress.saved_step, is_agreed=stop)
        if is_last and progress.is_unsaved:
            coordinator.require_saved(progress, progress.step)

    def _on_optimizer_step(self, *_: object) -> None:
        if self._micro_batches is not None and self._micro_batches.defers_gradient_sync:
            raise RuntimeError(
                "an optimizer stepped before the last micro-batch, with gradients that the ranks have not exchanged: "
                "step after the inner loop, or pass sync_once=False to steps()"
            )
        self._optimizer_stepped = True


def _is_from_signal_handler(error: BaseException) -> bool:
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _whole_number(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return operator.index(value)
