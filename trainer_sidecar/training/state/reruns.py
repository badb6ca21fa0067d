"""Undoes what the code before and between the loops does to restored state when a restart runs that code again.

The checkpoint already includes that code's effect, such as the update of an average at each epoch's end. So a restarted
rank keeps a host copy of the objects that such code changes, and loads it again once the script reaches the saved loop.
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

_MAX_SHARE_OF_SPARE_MEMORY = 0.5


class _Copy(NamedTuple):
    entry: PackedState
    checksums: list[int]
    tensors: dict[str, torch.Tensor] | None  # None if there was no room


class RerunUndo:
    """Copies restored objects, and loads the copies again if the rerun code has changed the objects.

    Modules and optimizers with torch's own `state_dict` are large, so the run uses checksums to record which of them
    change outside the loops, and only those are copied. All other objects are copied whenever a loop is skipped.
    """

    def __init__(
        self, state: Mapping[str, Stateful], optimizers: Sequence[Any], reattach_groups: Callable[[], None]
    ) -> None:
        holders = {name: state_dicts.unwrap(holder) for name, holder in state.items()}
        self._state, self._optimizers, self._reattach_groups = state, optimizers, reattach_groups
        self._others = [name for name, holder in holders.items() if not inventory.has_torch_state_dict(holder)]
        kinds = (torch.nn.Module, torch.optim.Optimizer)
        self._watched = [
            name for name, holder in holders.items() if isinstance(holder, kinds) and name not in self._others
        ]
        self._checksums: dict[str, list[int] | None] | None = None  # set while outside a loop
        self._changed: set[str] = set()
        self._saves = 0  # made since the last loop ended
        self._copies: dict[str, _Copy] | None = None  # after a restart, until the script reaches the saved point
        self._saves_left: int | None = None  # between the saved loop and the saved point

    def record(self) -> dict[str, Any]:
        return {"changed": sorted(map(str.__str__, self._changed)), "saves": self._saves}

    def resume(self, saved: Mapping[str, Any] | None) -> None:
        if saved is None:
            self._checksums = {name: self._checksum(name) for name in self._watched}
        else:
            self._changed, self._saves, self._copies = set(saved["changed"]), saved["saves"], {}
            self._take_copies(name for name in self._watched if name in self._changed)

    def skip_loop(self, is_saved_loop: bool) -> None:
        """Call this for a loop that has no step left to run."""
        if self._copies is None:
            return
        if self._saves or not is_saved_loop:
            self._take_copies(self._others)
        if is_saved_loop:
            self._saves_left = self._saves
            self._load_copies(is_last=not self._saves)

    def enter_loop(self) -> None:
        """Call this for a loop that will train."""
        self._load_copies(is_last=True)
        self._record_changes()
        self._checksums, self._saves = None, 0

    def leave_loop(self, is_early: bool) -> None:
        """Take the checksums. An early exit may be a device's error, so it reads nothing and assumes all changes."""
        self._checksums, self._saves = {name: None if is_early else self._checksum(name) for name in self._watched}, 0

    def before_save(self) -> None:
        """Undo the rerun code's changes before a save on the way to the saved point, or else record changes."""
        if self._copies is not None:
            if self._saves_left:
                self._saves_left -= 1
            self._load_copies(is_last=self._saves_left == 0)
        elif self._checksums is not None:
            self._record_changes()
            self._saves += 1

    def _record_changes(self) -> None:
        for name, checksums in (self._checksums or {}).items():
            if name not in self._changed and (checksums is None or checksums != self._checksum(name)):
                self._changed.add(name)

    def _checksum(self, name: str) -> list[int]:
        return _checksums_of(
            tensor for _, tensor in state_dicts.tensors_in(unwrap_to_shards(self._state[name]).state_dict())
        )

    def _take_copies(self, names: Iterable[str]) -> None:
        assert self._copies is not None
        for name in [name for name in names if name not in self._copies]:
            if name in self._others:
                self._reattach_groups()
            entry, taken = self._pack(name)
            ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
            room = _MAX_SHARE_OF_SPARE_MEMORY * cgroup.spare_bytes() / (int(ranks) if ranks.isdecimal() else 1)
            parts = {key: local_part(tensor).detach() for key, tensor in taken.items()}
            has_room = sum(each.nbytes for each in parts.values()) <= room
            copies = {key: each.to("cpu", copy=True) for key, each in parts.items()} if has_room else None
            self._copies[name] = _Copy(entry, _checksums_of(taken.values()), copies)

    def _load_copies(self, is_last: bool) -> None:
        if self._copies is None:
            return
        if any(not isinstance(self._state[name], torch.nn.Module) for name in self._copies):
            self._reattach_groups()
        for name, copy in self._copies.items():
            entry, taken = self._pack(name)
            # Only the tensors of a watched object count: `HyperparameterTracker` restores an optimizer's settings.
            if _checksums_of(taken.values()) == copy.checksums and (name in self._watched or entry == copy.entry):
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
                self._checksums = {name: self._checksum(name) for name in self._watched}

    def _pack(self, name: str) -> tuple[PackedState, dict[str, torch.Tensor]]:
        taken: dict[str, torch.Tensor] = {}
        return state_dicts.pack(name, unwrap_to_shards(self._state[name]), taken), taken


def _checksums_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    parts = (local_part(each) for each in tensors if state_dicts.is_dense_tensor(each))
    return [*map(int, dedup.checksums_by_device(each for each in parts if each.is_cpu or each.is_cuda))]
