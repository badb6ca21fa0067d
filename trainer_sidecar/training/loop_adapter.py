"""The adapter of a plain loop: the script's `state`, and its position in the data and in its random numbers.

A script may run several loops, and code between them, and a restart runs all of that code again. So the position also
says whether a loop had ended, and the random state is set again in the loop that saved it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from trainer_sidecar.checkpoint.restoring import Restored
from trainer_sidecar.checkpoint.saving import Save
from trainer_sidecar.checkpoint.state_dicts import PackedState, Stateful, accelerator_of
from trainer_sidecar.training import rng
from trainer_sidecar.training.adapter import Adapter, Place
from trainer_sidecar.training.data.loader import ResumableLoader
from trainer_sidecar.training.ddp import DdpWrappers
from trainer_sidecar.training.rng import RandomState
from trainer_sidecar.training.session import TrainingSession
from trainer_sidecar.training.state.tracked import TrackedState


class LoopAdapter(Adapter):
    """Made by `Training` once `session` has joined the other ranks, and closed with that membership."""

    path_argument = "Training(path=...)"

    def __init__(self, session: TrainingSession, state: Mapping[str, Stateful], data: Iterable[Any] | None) -> None:
        client, group, has_path = session.client, session.control_group, session.settings.path is not None
        self._session, self._given = session, state
        self.resumed_step = 0
        self.loader: ResumableLoader | None = None
        if data is not None:
            stop_signal, warn = session.settings.stop_signal, client.warn_from_any_rank
            try:
                self.loader = ResumableLoader(data, group.rank, stop_signal, state.values(), warn, must_resume=has_path)
            except ValueError as error:
                client.fatal("DataNotResumable", str(error))
                raise
            session.membership.close_with(self.loader.close)
        self._state = TrackedState(state, group.size, client, is_checkpointed=has_path)
        session.membership.close_with(self._state.close)
        self._accelerator: torch.device | None = None  # cached, since looking for it would slow each snapshot
        self._resumed_random_state: RandomState | None = None  # until the loop that saved it is entered
        # These three last until the next step is finished.
        self._loop_end_random_state: RandomState | None = None
        self._break: tuple[int, RandomState] | None = None  # the last step of a loop that was left early
        self._ended_total: int | None = None  # loops up to this step have none left, since the script left one early

    # For `Training`.

    def last_step_of_loop(self, steps: int) -> int:
        """The step at which a loop to `steps` ends. That is the present one, if the script had left that loop early."""
        step = self._session.step
        return step if step < steps <= (self._ended_total or 0) else steps

    def enter_loop(self, last_step: int) -> None:
        """If this is the loop that was saved, set the random state again: the script may have drawn numbers since."""
        step = self._session.step
        self._session.ownership.enter_loop(has_steps_to_do=last_step > step)
        self._state.enter_loop(last_step, step)
        self._accelerator = accelerator_of(self._state)
        is_saved_loop = last_step > step or (last_step == step and self._loop_end_random_state is not None)
        if self._resumed_random_state and is_saved_loop:
            rng.restore(self._resumed_random_state, self._accelerator)
            self._resumed_random_state = None

    def finish_step(self) -> None:
        self._state.finish_step()
        self._loop_end_random_state = self._break = self._ended_total = None

    def record_break(self, last_step: int) -> None:
        """The script has left a loop to `last_step` early, by `break` or by an exception."""
        with contextlib.suppress(RuntimeError):  # it may be a failed device that ended the loop
            self._break = last_step, rng.capture(self._accelerator)
            self._state.leave_loop(self._session.step, is_early=True)

    def end_at_break(self) -> None:
        """Have the next save say that the loop ended at the break, so that a restart does not train beyond it."""
        folder = self._session.checkpointer.folder
        if self._break and folder and self._session.step < self._break[0]:
            self._ended_total, self._loop_end_random_state = self._break
            folder.is_after_break = True

    # For the session.

    def trained(self) -> Mapping[str, object]:
        return self._given

    def state(self) -> Mapping[str, Stateful]:
        return self._state

    def position(self, place: Place) -> Mapping[str, Any]:
        """This is a collective call if DDP is due to lay out its buckets again."""
        orders = self._state.ddp.gradient_orders()
        random_state = self._resumed_random_state or rng.capture(self._accelerator)
        if place is Place.END:  # a later save of this step keeps it, since a restart reruns the code after the loop
            self._loop_end_random_state = random_state
            self._state.leave_loop(self._session.step)
        return {
            "random": self._loop_end_random_state or random_state,
            "data": self.loader.record() if self.loader else None,
            "gradient_orders": orders,
            "script": self._state.record(),
            "at_loop_end": self._loop_end_random_state is not None,
            "ended_total": self._ended_total,
        }

    def load(self, restored: Restored | None) -> None:
        if self._session.settings.path:
            self._state.resume(restored)
        if restored is None:
            return
        group, position, accelerator = self._session.control_group, restored.progress, accelerator_of(self._state)
        self.resumed_step = restored.step
        rng.resume(position["random"], restored.step, group.rank, restored.world_size, accelerator)
        self._resumed_random_state = rng.capture(accelerator)
        self._loop_end_random_state = self._resumed_random_state if position["at_loop_end"] else None
        self._ended_total = position.get("ended_total")
        if self.loader and position["data"]:
            self.loader.restore(position["data"], restored.world_size, group.size)
            if restored.world_size != group.size and not self.loader.survives_resizing:
                self._session.client.warn(
                    "DataOrderChanged",
                    f"Resumed on {group.size} ranks instead of {restored.world_size} without a plain "
                    "DistributedSampler, so the rest of this epoch may repeat or skip samples",
                )

    def ddp_wrappers(self) -> DdpWrappers:
        return self._state.ddp

    def fixes_world_size(self) -> bool:
        return self._state.fixes_size

    def prepare_to_load(self, position: Mapping[str, Any], entries: Mapping[str, PackedState]) -> Sequence[Any]:
        return self._state.prepare(position, entries)

    def before_load(self, position: Mapping[str, Any]) -> None:
        self._state.ddp.replay(position["gradient_orders"])

    def before_save(self) -> None:
        self._accelerator = accelerator_of(self._state)
        self._state.before_save()

    def after_save(self, save: Save) -> None:
        self._state.after_save(save)
