"""Resuming, on all ranks together: find the newest intact checkpoint, see that it fits, load it, and pin it."""

from __future__ import annotations

import contextlib
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainer_sidecar.checkpoint import fitting, packing, tensors
from trainer_sidecar.checkpoint.choosing import Candidate, Choice
from trainer_sidecar.checkpoint.errors import RestoreError, describe
from trainer_sidecar.checkpoint.folder import Folder
from trainer_sidecar.checkpoint.packing import Entry, Loader, Stateful
from trainer_sidecar.checkpoint.saving import rank_file
from trainer_sidecar.checkpoint.team import Team

_TRANSIENT = (OSError, MemoryError, torch.cuda.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError)
# By their text too, since `Module.load_state_dict` gathers errors into a RuntimeError of its own.
_OF_A_PEER_OR_DEVICE = re.compile(r"(?i)gloo/transport|closed by peer|reset by peer|NCCL error|CUDA (driver )?error")


@dataclass(frozen=True)
class Restored:
    path: Path
    step: int
    world_size: int
    progress: Mapping[str, Any]  # this rank's, or that of `rank % world_size` if the checkpoint had fewer ranks
    stored_step: int | None = None  # of the newest checkpoint, if this is a snapshot


def restore(
    team: Team,
    folder: Folder,
    state: Mapping[str, Stateful],
    before_loading: Callable[[Mapping[str, Any]], None],
    warn: Callable[[str, str], None],
    recall: Callable[[Choice], Restored | None] = lambda choice: None,
) -> Restored | None:
    """Load `state`, or return None if nothing was ever saved.

    Raises `RestoreError` on every rank if no restart can help, and another error if one might. `before_loading` gets
    the saved progress once the checkpoint is known to fit. `warn` is called on rank 0. `recall` may load a newer
    state from elsewhere.
    """
    choice = Choice(team, folder, warn)
    with choice.withdrawing_on_error():
        return recall(choice) or _Restore(team, choice, state).run(before_loading)


class _Restore:
    def __init__(self, team: Team, choice: Choice, state: Mapping[str, Stateful]) -> None:
        self._team = team
        self._choice = choice
        self._state = {name: packing.unwrap(holder) for name, holder in state.items()}
        self._entries: Mapping[str, Entry] = {}
        self._progress: Mapping[str, Any] = {}

    def run(self, before_loading: Callable[[Mapping[str, Any]], None]) -> Restored | None:
        candidate = self._choice.choose()
        if candidate is None:
            self._team.agree(lambda: None, self._choice.pin)
            return None
        self._team.agree(lambda: self._check_fit(candidate), lambda _: None)
        before_loading(self._progress)
        self._team.agree(lambda: self._load(candidate.path), self._choice.pin)
        return Restored(candidate.path, candidate.step, candidate.world_size, self._progress)

    def _check_fit(self, candidate: Candidate) -> None:
        saved = pickle.loads((candidate.path / rank_file(self._team.rank % candidate.world_size)).read_bytes())
        self._entries, self._progress = saved["state"], saved["progress"]
        try:
            fitting.check_fit(self._state, self._entries)
        except RestoreError as error:
            raise RestoreError(f"{candidate.path} does not fit this run: {error}") from None

    def _load(self, path: Path) -> None:
        loaded = fitting.destinations(self._state, self._entries, packing.accelerator_of(self._state))
        tensors.read_into(loaded, path)
        load_holders(self._state, self._entries, loaded, str(path), packing.load_trusted)


def load_holders(
    state: Mapping[str, Stateful],
    entries: Mapping[str, Entry],
    loaded: Mapping[str, torch.Tensor],
    source: str,
    load: Loader,
) -> None:
    accelerator = packing.accelerator_of(state)
    for name, holder in state.items():
        entry = entries[name]
        try:
            own = [loaded[record["key"]] for record in entry["tensors"]]
            with _keeping_addresses(holder):
                holder.load_state_dict(packing.unpack(entry, own, accelerator, load))
        except Exception as error:
            if is_transient(error):
                raise
            raise RestoreError(f"{name!r} cannot load its state from {source}: {describe(error)}") from error


def is_transient(error: BaseException) -> bool:
    """Say whether a restart, perhaps on another node, may get past this error in loading."""
    return isinstance(error, _TRANSIENT) or bool(_OF_A_PEER_OR_DEVICE.search(str(error)))


@contextlib.contextmanager
def _keeping_addresses(holder: Stateful) -> Iterator[None]:
    """Loading replaces an optimizer's tensors, and a CUDA graph that was captured before would go on with the old."""
    if not isinstance(holder, torch.optim.Optimizer):
        yield
        return

    def dicts() -> dict[int, Any]:
        states = {id(parameter): state for parameter, state in getattr(holder, "state", {}).items()}
        return {**dict(enumerate(holder.param_groups)), **states}

    before = {owner: dict(values) for owner, values in dicts().items() if isinstance(values, dict)}
    yield
    # Memory that several values shared before may have to hold different ones now.
    taken = {each.data_ptr() for each in packing.optimized_parameters(holder) if _is_plain(each)}
    for owner, values in dicts().items():
        for key, old in before.get(owner, {}).items():
            new = values.get(key)
            if _is_plain(old) and _is_plain(new) and _kind(old) == _kind(new) and old.data_ptr() not in taken:
                taken.add(old.data_ptr())
                old.detach().copy_(new.detach())
                values[key] = old


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter) and packing.is_dense_tensor(value) and value.is_contiguous()
    )


def _kind(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device
