"""Resuming, on all ranks together: find the newest intact checkpoint, see that it fits, load it, and pin it."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainer_sidecar.checkpoint import files, fitting, lineage, packing, tensors
from trainer_sidecar.checkpoint.errors import DamagedError, RestoreError, SaveError, describe
from trainer_sidecar.checkpoint.folder import EPOCHS, Folder
from trainer_sidecar.checkpoint.lineage import CheckpointId
from trainer_sidecar.checkpoint.manifest import FileRecord
from trainer_sidecar.checkpoint.packing import Entry, Stateful
from trainer_sidecar.checkpoint.saving import rank_file
from trainer_sidecar.checkpoint.team import RankError, Team


@dataclass(frozen=True)
class Restored:
    path: Path
    step: int
    world_size: int
    progress: Mapping[str, Any]  # this rank's, or that of `rank % world_size` if the checkpoint had fewer ranks


@dataclass(frozen=True)
class _Candidate:
    path: Path
    step: int
    world_size: int
    to_verify: Sequence[FileRecord]  # this rank's share


def restore(
    team: Team,
    folder: Folder,
    state: Mapping[str, Stateful],
    before_loading: Callable[[Mapping[str, Any]], None],
    warn: Callable[[str, str], None],
) -> Restored | None:
    """Load `state`, or return None if nothing was ever saved.

    Raises `RestoreError` on every rank if no restart can help, and another error if one might. `before_loading` gets
    the saved progress once the checkpoint is known to fit. `warn` is called on rank 0.
    """
    try:
        return _Restore(team, folder, state, warn).run(before_loading)
    except BaseException as error:
        folder.withdraw()
        if not isinstance(error, RankError):
            raise
        if error.kind is RestoreError:
            raise RestoreError(error.reason) from error.__cause__
        kind = OSError if issubclass(error.kind, OSError) else RuntimeError
        raise kind(f"could not read the checkpoints in {folder.path}: {error}") from error.__cause__


class _Restore:
    def __init__(
        self, team: Team, folder: Folder, state: Mapping[str, Stateful], warn: Callable[[str, str], None]
    ) -> None:
        self._team = team
        self._folder = folder
        self._state = {name: packing.unwrap(holder) for name, holder in state.items()}
        self._warn = warn
        self._remaining: list[CheckpointId] = []  # on rank 0: the lineage, from the candidate on
        self._damage: list[str] = []
        self._entries: Mapping[str, Entry] = {}
        self._progress: Mapping[str, Any] = {}

    def run(self, before_loading: Callable[[Mapping[str, Any]], None]) -> Restored | None:
        candidate = self._choose()
        if candidate is None:
            self._team.agree(lambda: None, self._pin)
            return None
        self._team.agree(lambda: self._check_fit(candidate), lambda _: None)
        before_loading(self._progress)
        self._team.agree(lambda: self._load(candidate.path), self._pin)
        return Restored(candidate.path, candidate.step, candidate.world_size, self._progress)

    def _choose(self) -> _Candidate | None:
        candidate = self._team.exchange(lambda: None, self._open)
        while candidate is not None:
            damage = self._verify(candidate)
            if damage is None:
                break
            candidate = self._team.exchange(lambda: None, lambda _: self._offer(after_damage=damage))  # noqa: B023
        return candidate

    def _open(self, _: object) -> Sequence[_Candidate | None]:
        listing = self._folder.open()
        if lineage.is_severed(listing):
            raise RestoreError(
                f"the checkpoints that this run continued from are gone from {self._folder.path}. To resume from the "
                f"newest committed one that is left, or else from step 0, delete {self._folder.path / EPOCHS}"
            )
        for checkpoint in lineage.interrupted(listing):
            self._warn("CheckpointSkipped", f"Skipped {self._folder.path_of(checkpoint)}: its save was interrupted")
        self._remaining = lineage.lineage(listing)
        return self._offer()

    def _offer(self, after_damage: str | None = None) -> Sequence[_Candidate | None]:
        if after_damage:
            self._skip(after_damage)
        size = self._team.size
        while self._remaining:
            try:
                manifest = self._folder.read_manifest(self._remaining[0])
            except DamagedError as error:
                self._skip(str(error))
                continue
            path = self._folder.path_of(self._remaining[0])
            by_size = sorted(manifest.files, key=lambda record: -record.size)
            return [_Candidate(path, manifest.step, manifest.world_size, by_size[rank::size]) for rank in range(size)]
        if self._damage:
            raise RestoreError(f"every checkpoint in {self._folder.path} is damaged: {'; '.join(self._damage)}")
        return [None] * size

    def _skip(self, damage: str) -> None:
        checkpoint = self._remaining.pop(0)
        self._damage.append(f"{checkpoint}: {damage}")
        self._warn("CheckpointSkipped", f"Skipped {self._folder.path_of(checkpoint)}: {damage}")

    def _verify(self, candidate: _Candidate) -> str | None:
        def find_damage() -> str | None:
            try:
                for record in candidate.to_verify:
                    files.verify(candidate.path, record)
            except DamagedError as error:
                if not candidate.path.is_dir():  # rank 0 has just read its manifest, so the fault is this rank's mount
                    raise OSError(f"{candidate.path} is not visible: all ranks must share the volume") from None
                return str(error)
            return None

        return self._team.agree(find_damage, lambda found: next(filter(None, found), None))

    def _check_fit(self, candidate: _Candidate) -> None:
        saved = pickle.loads((candidate.path / rank_file(self._team.rank % candidate.world_size)).read_bytes())
        self._entries, self._progress = saved["state"], saved["progress"]
        try:
            fitting.check_fit(self._state, self._entries)
        except RestoreError as error:
            raise RestoreError(f"{candidate.path} does not fit this run: {error}") from None

    def _load(self, path: Path) -> None:
        accelerator = packing.accelerator_of(self._state)
        loaded = fitting.destinations(self._state, self._entries, accelerator)
        tensors.read_into(loaded, path)
        for name, holder in self._state.items():
            entry = self._entries[name]
            try:
                own = [loaded[record["key"]] for record in entry["tensors"]]
                holder.load_state_dict(packing.unpack(entry, own, accelerator))
            except (OSError, MemoryError, torch.cuda.OutOfMemoryError, torch.distributed.DistError):
                raise  # these may pass
            except Exception as error:
                raise RestoreError(f"{name!r} cannot load its state from {path}: {describe(error)}") from error

    def _pin(self, _: object) -> None:
        try:
            self._folder.take_over(self._remaining)
        except (OSError, SaveError) as error:
            self._warn("CheckpointFailed", f"Cannot write to {self._folder.path}: {error}. Training goes on")
