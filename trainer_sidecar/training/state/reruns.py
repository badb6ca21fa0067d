"""Undoing what the code before and between the loops does to restored state, since a restart runs that code again.

The checkpoint already has its effect, such as an update of an average at each epoch's end. So a restart keeps a copy
of the objects that such code changes, and loads it again where the script had got to.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from trainer_sidecar import cgroup
from trainer_sidecar.checkpoint import dedup, inventory, loading, state_dicts
from trainer_sidecar.checkpoint.dtensors import local_part
from trainer_sidecar.checkpoint.loading import load_state_dicts
from trainer_sidecar.checkpoint.state_dicts import PackedState, Stateful, unwrap_to_shards
from trainer_sidecar.training.state.unsaved import StateError

_SHARE_OF_SPARE = 0.5


class _Copy(NamedTuple):
    entry: PackedState
    sums: list[int]
    tensors: dict[str, torch.Tensor] | None  # None if there was no room


class RerunUndo:
    """The run notes which of torch's own objects such code changes. Any other is copied whenever a loop is skipped."""

    def __init__(
        self, state: Mapping[str, Stateful], optimizers: Sequence[Any], complete_optimizers: Callable[[], None]
    ) -> None:
        holders = {name: state_dicts.unwrap(holder) for name, holder in state.items()}
        self._state, self._optimizers, self._complete_optimizers = state, optimizers, complete_optimizers
        self._others = [name for name, holder in holders.items() if not inventory.has_torch_state_dict(holder)]
        kinds = (torch.nn.Module, torch.optim.Optimizer)
        self._watched = [
            name for name, holder in holders.items() if isinstance(holder, kinds) and name not in self._others
        ]
        self._sums: dict[str, list[int] | None] | None = None  # outside the loops
        self._changed: set[str] = set()
        self._saves = 0  # since the loop's own last
        self._copies: dict[str, _Copy] | None = None  # until the script is where it saved
        self._saves_left: int | None = None  # once it has passed the loop that saved

    def record(self) -> dict[str, Any]:
        return {"changed": sorted(map(str.__str__, self._changed)), "saves": self._saves}

    def resume(self, saved: Mapping[str, Any] | None) -> None:
        if saved is None:
            self._sums = {name: self._sum(name) for name in self._watched}
        else:
            self._changed, self._saves, self._copies = set(saved["changed"]), saved["saves"], {}
            self._copy(name for name in self._watched if name in self._changed)

    def skip_loop(self, is_the_saved_one: bool) -> None:
        if self._copies is None:
            return
        if self._saves or not is_the_saved_one:
            self._copy(self._others)
        if is_the_saved_one:
            self._saves_left = self._saves
            self._load(is_last=not self._saves)

    def enter_loop(self) -> None:
        self._load(is_last=True)
        self._note_changes()
        self._sums, self._saves = None, 0

    def leave_loop(self, is_early: bool) -> None:
        """An error may be what ends a loop early, so nothing is read then, and all is taken to change."""
        self._sums, self._saves = {name: None if is_early else self._sum(name) for name in self._watched}, 0

    def before_save(self) -> None:
        if self._copies is not None:
            if self._saves_left:
                self._saves_left -= 1
            self._load(is_last=self._saves_left == 0)
        elif self._sums is not None:
            self._note_changes()
            self._saves += 1

    def _note_changes(self) -> None:
        for name, sums in (self._sums or {}).items():
            if name not in self._changed and (sums is None or sums != self._sum(name)):
                self._changed.add(name)

    def _sum(self, name: str) -> list[int]:
        return _sums_of(
            tensor for _, tensor in state_dicts.tensors_in(unwrap_to_shards(self._state[name]).state_dict())
        )

    def _copy(self, names: Iterable[str]) -> None:
        assert self._copies is not None
        for name in [name for name in names if name not in self._copies]:
            if name in self._others:
                self._complete_optimizers()
            entry, taken = self._pack(name)
            ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
            room = _SHARE_OF_SPARE * cgroup.spare_bytes() / (int(ranks) if ranks.isdecimal() else 1)
            parts = {key: local_part(tensor).detach() for key, tensor in taken.items()}
            has_room = sum(each.nbytes for each in parts.values()) <= room
            copies = {key: each.to("cpu", copy=True) for key, each in parts.items()} if has_room else None
            self._copies[name] = _Copy(entry, _sums_of(taken.values()), copies)

    def _load(self, is_last: bool) -> None:
        if self._copies is None:
            return
        if any(not isinstance(self._state[name], torch.nn.Module) for name in self._copies):
            self._complete_optimizers()
        for name, copy in self._copies.items():
            entry, taken = self._pack(name)
            # An optimizer's settings are for `Schedules`.
            if _sums_of(taken.values()) == copy.sums and (name in self._watched or entry == copy.entry):
                continue
            if copy.tensors is None:
                raise StateError(
                    f"Code before or between the loops has changed state[{name!r}] again after the restart, and there "
                    "is no memory for a copy to undo that with. Move that code into a step, or add memory"
                )
            state, entries = {name: unwrap_to_shards(self._state[name])}, {name: copy.entry}
            loaded = loading.allocate_destinations(state, entries, state_dicts.accelerator_of(state))
            with torch.no_grad():
                for key, tensor in loaded.items():
                    local_part(tensor).copy_(copy.tensors[key])
            load_state_dicts(state, entries, loaded, "its copy", state_dicts.load_trusted, self._optimizers)
        if is_last:
            self._copies = None
            if self._saves_left is not None:  # between loops
                self._sums = {name: self._sum(name) for name in self._watched}

    def _pack(self, name: str) -> tuple[PackedState, dict[str, torch.Tensor]]:
        taken: dict[str, torch.Tensor] = {}
        return state_dicts.pack(name, unwrap_to_shards(self._state[name]), taken), taken


def _sums_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    parts = (local_part(each) for each in tensors if state_dicts.is_dense_tensor(each))
    return [*map(int, dedup.checksums_by_device(each for each in parts if each.is_cpu or each.is_cuda))]
