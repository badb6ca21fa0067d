"""Resuming, on all ranks together: find the newest intact checkpoint, see that it fits, load it, and pin it."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer_sidecar.checkpoint import fitting, fsdp1, layouts, packing, resizing, sharing, tensors
from trainer_sidecar.checkpoint.choosing import Candidate, Choice
from trainer_sidecar.checkpoint.errors import RestoreError
from trainer_sidecar.checkpoint.folder import Folder
from trainer_sidecar.checkpoint.optimizers import is_transient as is_transient
from trainer_sidecar.checkpoint.optimizers import load_holders as load_holders
from trainer_sidecar.checkpoint.packing import Entry, Stateful
from trainer_sidecar.checkpoint.saving import rank_file
from trainer_sidecar.distributed.control_group import ControlGroup

# Gets the saved progress and entries before they are checked, and makes the objects as the run had made them. It may be
# called again for an older state. It returns the optimizers whose weights have the dtypes and devices that they had.
Prepare = Callable[[Mapping[str, Any], Mapping[str, Entry]], Sequence[Any]]


@dataclass(frozen=True)
class Restored:
    path: Path
    step: int
    world_size: int
    progress: Mapping[str, Any]  # this rank's, or that of `rank % world_size` if the checkpoint had fewer ranks
    stored_step: int | None = None  # of the newest checkpoint, if this is a snapshot


def restore(
    control_group: ControlGroup,
    folder: Folder,
    state: Mapping[str, Stateful],
    before_loading: Callable[[Mapping[str, Any]], None],
    warn: Callable[[str, str], None],
    recall: Callable[[Choice], Restored | None] = lambda choice: None,
    prepare: Prepare = lambda progress, entries: (),
) -> Restored | None:
    """Load `state`, or return None if nothing was ever saved.

    Raises `RestoreError` on every rank if no restart can help, and another error if one might. `before_loading` gets
    the saved progress once the checkpoint is known to fit. `warn` is called on rank 0. `recall` may load a newer
    state from elsewhere.
    """
    choice = Choice(control_group, folder, warn)
    with choice.withdrawing_on_error():
        return recall(choice) or _Restore(control_group, choice, state, prepare).run(before_loading)


class _Restore:
    def __init__(
        self, control_group: ControlGroup, choice: Choice, state: Mapping[str, Stateful], prepare: Prepare
    ) -> None:
        self._prepare = prepare
        self._uncast: Sequence[Any] = ()
        self._control_group = control_group
        self._choice = choice
        self._state = {name: packing.unwrap(holder) for name, holder in state.items()}
        self._entries: Mapping[str, Entry] = {}
        self._progress: Mapping[str, Any] = {}

    def run(self, before_loading: Callable[[Mapping[str, Any]], None]) -> Restored | None:
        candidate = self._choice.choose()
        if candidate is None:
            self._control_group.gather_broadcast(lambda: None, self._choice.pin)
            return None
        with fsdp1.sharded_state_dicts(self._state.values(), self._control_group.size):
            self._control_group.gather_broadcast(lambda: self._check_fit(candidate), lambda _: None)
            before_loading(self._progress)
            self._control_group.gather_broadcast(lambda: self._load(candidate.path), self._choice.pin)
        return Restored(candidate.path, candidate.step, candidate.world_size, self._progress)

    def _check_fit(self, candidate: Candidate) -> None:
        saved = _read_rank(candidate, self._control_group.rank % candidate.world_size)
        self._entries, self._progress = saved["state"], saved["progress"]
        self._uncast = self._prepare(self._progress, self._entries)
        if candidate.world_size != self._control_group.size:
            self._check_resize(candidate)
        try:
            fitting.check_fit(self._state, self._entries)
        except RestoreError as error:
            raise RestoreError(f"{candidate.path} does not fit this run: {error}") from None

    def _check_resize(self, candidate: Candidate) -> None:
        """Each rank looks at the saved rank that it becomes, and at its share of those that are gone."""
        weights, size = resizing.Weights(self._state), self._control_group.size
        kept = {record["key"] for _, record in weights.among(self._entries)}
        gone = (
            _read_rank(candidate, rank)["state"]
            for rank in range(self._control_group.rank + size, candidate.world_size, size)
        )
        for entries in itertools.chain([self._entries], gone):
            for name, record in weights.among(entries):
                if sharing.is_own(record["key"]) or record["key"] not in kept:
                    raise resizing.refusal(candidate.path, name, candidate.world_size, size)

    def _load(self, path: Path) -> None:
        loaded = fitting.destinations(self._state, self._entries, packing.accelerator_of(self._state))
        parts = {key: layouts.local_part(each) if sharing.is_local(key) else each for key, each in loaded.items()}
        tensors.read_into(parts, path)
        load_holders(self._state, self._entries, loaded, str(path), packing.load_trusted, self._uncast)


def _read_rank(candidate: Candidate, rank: int) -> Any:
    return pickle.loads((candidate.path / rank_file(rank)).read_bytes())
