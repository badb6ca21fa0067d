"""Choosing the checkpoint to resume from, on all ranks together: the newest intact one of the folder's lineage.

Resuming, on all ranks together: find the newest intact checkpoint, see that it fits, load it, and pin it.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer_sidecar.checkpoint import commit, dcp_io, dedup, dtensors, inventory, loading, manifest, state_dicts
from trainer_sidecar.checkpoint.commit import EPOCHS, CheckpointFolder, CheckpointId
from trainer_sidecar.checkpoint.loading import load_state_dicts as load_holders
from trainer_sidecar.checkpoint.manifest import FileRecord
from trainer_sidecar.checkpoint.saving import rank_file
from trainer_sidecar.checkpoint.state_dicts import PackedState, Stateful
from trainer_sidecar.distributed.control_group import ControlGroup, RankError
from trainer_sidecar.distributed.safe_pickle import allow_unpickling
from trainer_sidecar.errors import DamagedError, RestoreError, SaveError


@allow_unpickling
@dataclass(frozen=True)
class CandidateCheckpoint:
    path: Path
    step: int
    world_size: int
    to_verify: Sequence[FileRecord]  # this rank's share


class CheckpointSelector:
    """`choose` is a collective call. Rank 0 calls `pin` once all ranks have loaded, and is the one to `warn`."""

    def __init__(self, control_group: ControlGroup, folder: CheckpointFolder, warn: Callable[[str, str], None]) -> None:
        self._control_group = control_group
        self.folder = folder
        self._warn = warn
        self._remaining: list[CheckpointId] = []  # on rank 0: the lineage, from the candidate on
        self._passed_over: list[CheckpointId] = []  # it counts until this run has saved, but is not resumed from
        self._damage: list[str] = []
        self._head: int | None = None

    @contextlib.contextmanager
    def withdrawing_on_error(self) -> Iterator[None]:
        """Give up the folder, and turn a rank's failure into `RestoreError` only if no restart can help."""
        try:
            yield
        except BaseException as error:
            self.folder.release_claim()
            if not isinstance(error, RankError):
                raise
            if error.kind is RestoreError:
                raise RestoreError(error.reason) from error.__cause__
            kind = OSError if issubclass(error.kind, OSError) else RuntimeError
            raise kind(f"could not read the checkpoints in {self.folder.path}: {error}") from error.__cause__

    def choose(self) -> CandidateCheckpoint | None:
        candidate = self._control_group.gather_scatter(lambda: None, self._open)
        while candidate is not None:
            # Its pickles will be loaded, so no message may point beyond this rank's own folder.
            if CheckpointId.parse(candidate.path.name) is None:
                raise ValueError(f"rank 0 offered {candidate.path}, which is no checkpoint")
            candidate = replace(candidate, path=self.folder.path / candidate.path.name)
            damage = self._verify(candidate)
            if damage is None:
                break
            candidate = self._control_group.gather_scatter(lambda: None, lambda _: self._offer(after_damage=damage))  # noqa: B023
        return candidate

    def pin(self, _: object) -> None:
        try:
            self.folder.take_over([*self._passed_over, *self._remaining])
        except (OSError, SaveError) as error:
            self._warn("CheckpointFailed", f"Cannot write to {self.folder.path}: {error}. Training goes on")

    def scan(self) -> tuple[int, CheckpointId | None]:
        """On rank 0: the newest epoch that has trained, and the newest checkpoint, which may yet prove damaged."""
        if self._head is None:
            self._head = self._list()
        return self._head, next(iter(self._remaining), None)

    def _open(self, _: object) -> Sequence[CandidateCheckpoint | None]:
        self.scan()
        return self._offer()

    def _list(self) -> int:
        listing = self.folder.open()
        if commit.is_severed(listing):
            raise RestoreError(
                f"the checkpoints that this run continued from are gone from {self.folder.path}. To resume from the "
                f"newest committed one that is left, or else from step 0, delete {self.folder.path / EPOCHS}"
            )
        if not commit.lineage(listing) and self.folder.has_saved():
            raise RestoreError(
                f"checkpoints were saved in {self.folder.path}, and all of them are gone. Put them back or, to start "
                f"over from step 0, delete {self.folder.path / EPOCHS}"
            )
        for checkpoint in commit.interrupted(listing):
            self._warn("CheckpointSkipped", f"Skipped {self.folder.path_of(checkpoint)}: its save was interrupted")
        self._remaining = commit.lineage(listing)
        for copy in sorted(listing.committed - set(self._remaining) - self.folder.own()):
            why = "this run did not come from it. To resume from a copy, put it in a folder that has not been used"
            self._warn("CheckpointSkipped", f"Skipped {self.folder.path_of(copy)}: {why}")
        if self._remaining and self._remaining[0] == self.folder.break_of_earlier_run():
            self._passed_over.append(self._remaining.pop(0))
        return listing.head

    def _offer(self, after_damage: str | None = None) -> Sequence[CandidateCheckpoint | None]:
        if after_damage:
            self._skip(after_damage)
        size = self._control_group.size
        while self._remaining:
            try:
                manifest = self.folder.read_manifest(self._remaining[0])
            except DamagedError as error:
                self._skip(str(error))
                continue
            path = self.folder.path_of(self._remaining[0])
            by_size = sorted(manifest.files, key=lambda record: -record.size)
            return [
                CandidateCheckpoint(path, manifest.step, manifest.world_size, by_size[rank::size])
                for rank in range(size)
            ]
        if self._damage:
            raise RestoreError(f"every checkpoint in {self.folder.path} is damaged: {'; '.join(self._damage)}")
        return [None] * size

    def _skip(self, damage: str) -> None:
        checkpoint = self._remaining.pop(0)
        self._damage.append(f"{checkpoint}: {damage}")
        self._warn("CheckpointSkipped", f"Skipped {self.folder.path_of(checkpoint)}: {damage}")

    def _verify(self, candidate: CandidateCheckpoint) -> str | None:
        def find_damage() -> str | None:
            try:
                for record in candidate.to_verify:
                    manifest.verify_file(candidate.path, record)
            except DamagedError as error:
                if not candidate.path.is_dir():  # rank 0 has just read its manifest, so the fault is this rank's mount
                    raise OSError(f"{candidate.path} is not visible: all ranks must share the volume") from None
                return str(error)
            return None

        return self._control_group.gather_broadcast(find_damage, lambda found: next(filter(None, found), None))


# Gets the saved progress and entries before they are checked, and makes the objects as the run had made them. It may be
# called again for an older state. It returns the optimizers whose weights have the dtypes and devices that they had.
Prepare = Callable[[Mapping[str, Any], Mapping[str, PackedState]], Sequence[Any]]


@dataclass(frozen=True)
class Restored:
    path: Path
    step: int
    world_size: int
    progress: Mapping[str, Any]  # this rank's, or that of `rank % world_size` if the checkpoint had fewer ranks
    stored_step: int | None = None  # of the newest checkpoint, if this is a snapshot


def restore(
    control_group: ControlGroup,
    folder: CheckpointFolder,
    state: Mapping[str, Stateful],
    before_loading: Callable[[Mapping[str, Any]], None],
    warn: Callable[[str, str], None],
    recall: Callable[[CheckpointSelector], Restored | None] = lambda choice: None,
    prepare: Prepare = lambda progress, entries: (),
) -> Restored | None:
    """Load `state`, or return None if nothing was ever saved.

    Raises `RestoreError` on every rank if no restart can help, and another error if one might. `before_loading` gets
    the saved progress once the checkpoint is known to fit. `warn` is called on rank 0. `recall` may load a newer
    state from elsewhere.
    """
    choice = CheckpointSelector(control_group, folder, warn)
    with choice.withdrawing_on_error():
        return recall(choice) or _Restore(control_group, choice, state, prepare).run(before_loading)


class _Restore:
    def __init__(
        self, control_group: ControlGroup, choice: CheckpointSelector, state: Mapping[str, Stateful], prepare: Prepare
    ) -> None:
        self._prepare = prepare
        self._uncast: Sequence[Any] = ()
        self._control_group = control_group
        self._choice = choice
        self._state = {name: state_dicts.unwrap(holder) for name, holder in state.items()}
        self._entries: Mapping[str, PackedState] = {}
        self._progress: Mapping[str, Any] = {}

    def run(self, before_loading: Callable[[Mapping[str, Any]], None]) -> Restored | None:
        candidate = self._choice.choose()
        if candidate is None:
            self._control_group.gather_broadcast(lambda: None, self._choice.pin)
            return None
        with state_dicts.sharded_state_dicts(self._state.values(), self._control_group.size):
            self._control_group.gather_broadcast(lambda: self._check_fit(candidate), lambda _: None)
            before_loading(self._progress)
            self._control_group.gather_broadcast(lambda: self._load(candidate.path), self._choice.pin)
        return Restored(candidate.path, candidate.step, candidate.world_size, self._progress)

    def _check_fit(self, candidate: CandidateCheckpoint) -> None:
        saved = _read_rank(candidate, self._control_group.rank % candidate.world_size)
        self._entries, self._progress = saved["state"], saved["progress"]
        self._uncast = self._prepare(self._progress, self._entries)
        if candidate.world_size != self._control_group.size:
            self._check_resize(candidate)
        try:
            loading.check_fit(self._state, self._entries)
        except RestoreError as error:
            raise RestoreError(f"{candidate.path} does not fit this run: {error}") from None

    def _check_resize(self, candidate: CandidateCheckpoint) -> None:
        """Each rank looks at the saved rank that it becomes, and at its share of those that are gone."""
        weights, size = inventory.WeightFilter(self._state), self._control_group.size
        kept = {record["key"] for _, record in weights.weights_in(self._entries)}
        gone = (
            _read_rank(candidate, rank)["state"]
            for rank in range(self._control_group.rank + size, candidate.world_size, size)
        )
        for entries in itertools.chain([self._entries], gone):
            for name, record in weights.weights_in(entries):
                if dedup.is_rank_specific_key(record["key"]) or record["key"] not in kept:
                    raise inventory.resize_error(candidate.path, name, candidate.world_size, size)

    def _load(self, path: Path) -> None:
        loaded = loading.allocate_destinations(self._state, self._entries, state_dicts.accelerator_of(self._state))
        parts = {key: dtensors.local_part(each) if dedup.is_local_key(key) else each for key, each in loaded.items()}
        dcp_io.read_tensors(parts, path)
        load_holders(self._state, self._entries, loaded, str(path), state_dicts.load_trusted, self._uncast)


def _read_rank(candidate: CandidateCheckpoint, rank: int) -> Any:
    return pickle.loads((candidate.path / rank_file(rank)).read_bytes())
