"""`Training`: the context manager and the generators through which a plain loop runs on a `TrainingSession`.

A step is one pass through the body of the script's `for` loop. So the generator does the session's work between two
`yield`s, and learns of a `break` or an exception when it is closed. `LoopAdapter` has the state and the position.
"""

from __future__ import annotations

import atexit
import contextlib
import operator
import os
import signal
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch

from trainer_sidecar.checkpoint.state_dicts import Stateful
from trainer_sidecar.distributed.control_group import has_process_group, world_size
from trainer_sidecar.distributed.membership import RendezvousInfo
from trainer_sidecar.protocol.timings import Scores
from trainer_sidecar.telemetry.sections import section
from trainer_sidecar.training import settings
from trainer_sidecar.training.adapter import Place
from trainer_sidecar.training.data.micro_batches import MicroBatches, count_replicas
from trainer_sidecar.training.ddp import find_wrappers
from trainer_sidecar.training.loop_adapter import LoopAdapter
from trainer_sidecar.training.session import TrainingSession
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
        self._was_entered = self._is_open = False
        self._pid = os.getpid()
        self._session: TrainingSession  # from entry on
        self._adapter: LoopAdapter | None = None  # once the session has resumed
        self._loop: Generator[Any, None, None] | None = None  # until it has run to its end
        self._micro_batches: MicroBatches | None = None  # of the step that is under way
        self._is_in_step = self._has_optimizer_stepped = self._has_warned_of_weights = False

    def __enter__(self) -> Training:
        if self._was_entered:
            raise RuntimeError("a Training can be entered only once: make a new one")
        self._session = TrainingSession(self._settings, [*self._state.values()], self._data)
        self._was_entered = self._is_open = True
        self._pid = os.getpid()
        atexit.register(self._close)  # for a script that never leaves the block
        try:
            self._session.open()
            if has_process_group() or settings.launched_world_size(os.environ) == 1:
                self._ensure_resumed()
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
                    self._save_and_finish()
                error = None
        except BaseException as later:
            error = later
            raise
        finally:
            self._close(error, has_left_block=True)
        if error_type is None:
            self._session.forward_late_signal()

    @property
    def step(self) -> int:
        """How many steps are finished, those of earlier starts included."""
        if self._adapter is None:
            self._ensure_resumed()
        return self._session.step

    @property
    def scores(self) -> Scores | None:
        """The newest straggler report of the job, on the ranks of its first pod. `scores.metrics()` suits a logger."""
        return self._session.client.scores if self._is_open else None

    def section(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Time a part of each step under a name of your own: `with training.section("augment"):`."""
        return section(name)

    def batches(self, steps: int) -> Iterator[Any]:
        """Yield a batch for each step until `steps` are finished in all. Without `data`, yield `self.step`.

        Saves at the end, or raises `SaveError`. On a stop, saves and raises `SystemExit`.
        """
        steps = _whole_number("steps", steps, least=0)
        self._ensure_resumed()
        return self._run_loop(steps, None)

    def steps(
        self, steps: int, *, global_batch: int, sync_once: bool = True, replicas: int | None = None
    ) -> Iterator[MicroBatches]:
        """Like `batches`, but yield each step's micro-batches: `global_batch` samples over all ranks, at any size.

        With `sync_once`, DDP exchanges gradients only after a step's last micro-batch. `replicas` is how many
        different batches the ranks take at once, where neither the sampler nor the model says so.
        """
        steps, global_batch = _whole_number("steps", steps, least=0), _whole_number("global_batch", global_batch, 1)
        if (loader := self._ensure_resumed().loader) is None:
            raise ValueError("steps() needs data to draw samples from: pass Training a DataLoader")
        if replicas is None:
            replicas = loader.replicas or count_replicas(self._state, self._session.control_group.size)
        split = loader.plan_split(global_batch, _whole_number("replicas", replicas, 1))
        wrappers = find_wrappers(self._state).values() if sync_once and len(split.sizes) > 1 else ()
        deferring = [each for each in wrappers if not each.static_graph]  # its first pass must exchange gradients
        return self._run_loop(steps, lambda: MicroBatches(loader, split, deferring))

    def save(self) -> None:
        """In the loop, on any rank: save when this step is finished. Outside it, on every rank: save now."""
        self._ensure_resumed()
        if self._is_in_step:
            self._session.request_save()
        else:
            self._session.pass_boundary_together(force_save=True)

    def _ensure_resumed(self) -> LoopAdapter:
        """Join the other ranks and resume, unless that is done. A rank that began alone does so again in a group."""
        if not self._is_open:
            raise RuntimeError("use Training in a with statement: `with Training(...) as training:`")
        session = self._session
        if self._adapter and (session.control_group.size > 1 or world_size() == 1):
            return self._adapter
        launched = settings.launched_world_size(os.environ)
        if launched > 1 and not has_process_group() and self._settings.path:
            raise RuntimeError(f"{launched} ranks were started: call init_process_group before Training's first step")
        check_state(self._state)
        self._adapter = None
        session.join(RendezvousInfo.from_default_group())
        adapter = LoopAdapter(session, self._state, self._data)
        session.resume(adapter)
        session.begin(adapter.resumed_step)
        for holder in self._state.values():
            if isinstance(holder, torch.optim.Optimizer) and hasattr(holder, "_optimizer_step_post_hooks"):
                session.membership.close_with(holder.register_step_post_hook(self._on_optimizer_step).remove)
        self._adapter = adapter
        return adapter

    def _save_and_finish(self) -> None:
        """The script is done with training, so save what is unsaved."""
        if self._adapter is None:
            return
        session = self._session
        if self._loop is not None or session.is_unsaved:
            self._close_loop()
            requests = session.gather_requests()
            if not (requests.stop or requests.blocking):  # or the script left the loop meaning to come back to it
                self._adapter.end_at_break()
            session.save(stop=requests.stop, is_last=True)
        session.finish()

    def _close(self, error: BaseException | None = None, has_left_block: bool = False) -> None:
        if os.getpid() == self._pid:
            atexit.unregister(self._close)
            self._is_open = False
            try:
                self._close_loop()
            finally:
                self._session.close(error, has_failed=not has_left_block)

    def _run_loop(self, steps: int, make_micro_batches: Callable[[], MicroBatches] | None) -> Iterator[Any]:
        """Wrap `_generate_steps` in a generator that only the script holds, so that a `break` closes both at once."""
        self._close_loop()
        self._loop = loop = self._generate_steps(steps, make_micro_batches)
        try:
            yield from loop
        finally:
            if self._loop is loop:
                self._session.leave_loop()
        if self._loop is loop:
            self._loop = None

    def _close_loop(self) -> None:
        if self._loop is not None:
            self._loop.close()

    def _generate_steps(
        self, steps: int, make_micro_batches: Callable[[], MicroBatches] | None
    ) -> Generator[Any, None, None]:
        adapter, session = self._ensure_resumed(), self._session
        last_step = adapter.last_step_of_loop(steps)
        adapter.enter_loop(last_step)
        session.enter_loop(last_step, has_constant_batch=make_micro_batches is not None)
        if adapter.loader and not make_micro_batches:
            adapter.loader.use_split(None)
        session.pass_boundary_together()
        while session.step < last_step:
            session.begin_step()
            batch: Any
            if make_micro_batches:
                batch = self._micro_batches = make_micro_batches()
            else:
                batch = adapter.loader.peek() if adapter.loader else session.step
            self._is_in_step, self._has_optimizer_stepped = True, False
            try:
                yield batch
            except GeneratorExit:
                # The step counts if the script left the loop below its update.
                if self._has_optimizer_stepped and (self._micro_batches is None or self._micro_batches.is_last):
                    self._finish_step(adapter)
                elif self._micro_batches is not None:
                    self._micro_batches.abandon()
                    self._micro_batches = None
                adapter.record_break(last_step)
                raise
            finally:
                self._is_in_step = False
            del batch
            self._finish_step(adapter)
            if session.step == last_step:
                session.pass_boundary_together(Place.END)
            else:
                session.pass_boundary()

    def _finish_step(self, adapter: LoopAdapter) -> None:
        if self._micro_batches is not None:
            self._finish_micro_batches()
        elif adapter.loader:
            adapter.loader.advance()
        adapter.finish_step()
        self._session.finish_step(self._session.step + 1)

    def _finish_micro_batches(self) -> None:
        micro_batches, self._micro_batches = self._micro_batches, None
        assert micro_batches is not None
        micro_batches.finish()
        if micro_batches.is_weight_ignored and not self._has_warned_of_weights:
            self._has_warned_of_weights = True
            self._session.client.warn(
                "UnevenMicroBatches",
                "At this size the micro-batches are not all alike, so some samples count more than others. "
                "Multiply each loss by micro_batches.weight",
            )

    def _on_optimizer_step(self, *_: object) -> None:
        if self._micro_batches is not None and self._micro_batches.defers_gradient_sync:
            raise RuntimeError(
                "an optimizer stepped before the last micro-batch, with gradients that the ranks have not exchanged: "
                "step after the inner loop, or pass sync_once=False to steps()"
            )
        self._has_optimizer_stepped = True


def _is_from_signal_handler(error: BaseException) -> bool:
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _whole_number(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return operator.index(value)
