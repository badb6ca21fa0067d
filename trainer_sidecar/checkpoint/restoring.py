"""Restores a checkpoint on all ranks together.

`CheckpointSelector` claims the folder and finds the newest intact checkpoint of its lineage, with the ranks dividing
the verifying among them. `restore` then checks that the checkpoint fits the script's objects, loads it, and pins it.
Nothing is loaded before every rank has passed its checks, and a failed restore deletes nothing.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer_sidecar.checkpoint import commit, dcp_io, dedup, dtensors, inventory, loading, manifest, state_dicts
from trainer_sidecar.checkpoint.commit import EPOCHS, CheckpointFolder, CheckpointId
from trainer_sidecar.checkpoint.manifest import FileRecord
from trainer_sidecar.checkpoint.saving import rank_file
from trainer_sidecar.checkpoint.state_dicts import PackedState, Stateful
from trainer_sidecar.checkpoint.storage import Storage
from trainer_sidecar.distributed.control_group import ControlGroup, RankError
from trainer_sidecar.distributed.safe_pickle import allow_unpickling
from trainer_sidecar.errors import DamagedError, RestoreError, SaveError

# Takes the saved progress and packed state before they are checked, and reshapes the live objects as the saving run
# had. It may be called again for an older state. It returns the optimizers whose state is to load without a cast,
# because their weights have the dtypes and devices that they had.
Prepare = Callable[[Mapping[str, Any], Mapping[str, PackedState]], Sequence[Any]]


@dataclass(frozen=True)
class Restored:
    """The checkpoint or snapshot that training resumes from."""

    path: Path
    step: int
    world_size: int  # of the ranks that saved it
    progress: Mapping[str, Any]  # this rank's, or that of `rank % world_size` if there were fewer ranks
    stored_step: int | None = None  # the newest checkpoint's step, if this is a snapshot


@allow_unpickling
@dataclass(frozen=True)
class _Offer:
    """Rank 0's proposal to one rank. It names no path, so that no message can point a rank at other pickles."""

    checkpoint: CheckpointId
    step: int
    world_size: int
    to_verify: Sequence[FileRecord]  # this rank's share


@dataclass(frozen=True)
class VerifiedCheckpoint:
    """A checkpoint whose files all match its manifest."""

    storage: Storage
    step: int
    world_size: int

    def read_rank_file(self, rank: int) -> Any:
        """Unpickle what `rank` saved. A rank that the checkpoint lacks gets the file of `rank % world_size`."""
        with self.storage.open(rank_file(rank % self.world_size)) as file:
            return pickle.load(file)


class CheckpointSelector:
    """Chooses the checkpoint to resume from. `warn` takes an event's reason and message, and is called on rank 0."""

    def __init__(self, control_group: ControlGroup, folder: CheckpointFolder, warn: Callable[[str, str], None]) -> None:
        self._control_group = control_group
        self.folder = folder
        self._warn = warn
        # The rest is for rank 0.
        self._remaining: list[CheckpointId] = []  # the lineage, from the present candidate on
        self._after_break: list[CheckpointId] = []  # stays in the lineage until this run saves, but is not resumed from
        self._damage: list[str] = []
        self._head: int | None = None

    @contextlib.contextmanager
    def releasing_claim_on_error(self) -> Iterator[None]:
        """On an error, release the claim. A rank's failure becomes `RestoreError` only if no restart can help."""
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

    def scan(self) -> tuple[int, CheckpointId | None]:
        """On rank 0: return `Listing.head` and the newest checkpoint, which may yet prove damaged.

        The first call claims the folder.
        """
        if self._head is None:
            self._head = self._claim_and_list()
        return self._head, next(iter(self._remaining), None)

    def choose(self) -> VerifiedCheckpoint | None:
        """A collective call. Return the newest intact checkpoint, or None if nothing was ever saved."""
        damage: str | None = None
        while offer := self._control_group.gather_scatter(lambda: None, lambda _: self._offer_next(damage)):
            if not isinstance(offer.checkpoint, CheckpointId) or CheckpointId.parse(str(offer.checkpoint)) is None:
                raise ValueError(f"rank 0 offered {offer.checkpoint!r}, which is not a checkpoint")
            storage = self.folder.storage_of(offer.checkpoint)
            if (damage := self._find_damage(storage, offer.to_verify)) is None:
                return VerifiedCheckpoint(storage, offer.step, offer.world_size)
        return None

    def pin(self, _: object) -> None:
        """On rank 0, once all ranks have loaded: take the folder over. It fits `gather_broadcast`'s `decide`."""
        try:
            self.folder.take_over([*self._after_break, *self._remaining])
        except (OSError, SaveError) as error:
            self._warn("CheckpointFailed", f"Cannot write to {self.folder.path}: {error}. Training goes on")

    def _claim_and_list(self) -> int:
        folder = self.folder
        listing = folder.claim_and_list()
        if commit.has_lost_lineage(listing):
            raise RestoreError(
                f"the checkpoints that this run continued from are gone from {folder.path}. To resume from the "
                f"newest committed one that is left, or else from step 0, delete {folder.path / EPOCHS}"
            )
        self._remaining = commit.lineage(listing)
        if not self._remaining and folder.has_saved():
            raise RestoreError(
                f"checkpoints were saved in {folder.path}, and all of them are gone. Put them back or, to start "
                f"over from step 0, delete {folder.path / EPOCHS}"
            )
        for checkpoint in commit.interrupted(listing):
            self._warn_skipped(checkpoint, "its save was interrupted")
        for copy in sorted(listing.committed - set(self._remaining) - folder.written_by_this_job()):
            self._warn_skipped(
                copy, "this run did not come from it. To resume from a copy, put it in a folder that has not been used"
            )
        if self._remaining and self._remaining[0] == folder.break_of_earlier_run():
            self._after_break.append(self._remaining.pop(0))
        return listing.head

    def _offer_next(self, damage: str | None) -> Sequence[_Offer | None]:
        """On rank 0: offer the newest checkpoint with an intact manifest. `damage` is what the last offer had."""
        self.scan()
        if damage:
            self._skip_damaged(damage)
        size = self._control_group.size
        while self._remaining:
            checkpoint = self._remaining[0]
            try:
                contents = self.folder.read_manifest(checkpoint)
            except DamagedError as error:
                self._skip_damaged(str(error))
                continue
            by_size = sorted(contents.files, key=lambda record: -record.size)
            return [_Offer(checkpoint, contents.step, contents.world_size, by_size[rank::size]) for rank in range(size)]
        if self._damage:
            raise RestoreError(f"every checkpoint in {self.folder.path} is damaged: {'; '.join(self._damage)}")
        return [None] * size

    def _find_damage(self, storage: Storage, records: Sequence[FileRecord]) -> str | None:
        """A collective call. Verify this rank's `records`, and return the first damage that any rank has found."""

        def verify() -> str | None:
            try:
                for record in records:
                    manifest.verify_file(storage, record)
            except DamagedError as error:
                if not storage.list():  # rank 0 has just read the manifest, so this rank's mount is at fault
                    raise OSError(f"{storage.path} is not visible: all ranks must share the volume") from None
                return str(error)
            return None

        return self._control_group.gather_broadcast(verify, lambda found: next(filter(None, found), None))

    def _skip_damaged(self, damage: str) -> None:
        checkpoint = self._remaining.pop(0)
        self._damage.append(f"{checkpoint}: {damage}")
        self._warn_skipped(checkpoint, damage)

    def _warn_skipped(self, checkpoint: CheckpointId, why: str) -> None:
        self._warn("CheckpointSkipped", f"Skipped {self.folder.path_of(checkpoint)}: {why}")


def restore(
    control_group: ControlGroup,
    folder: CheckpointFolder,
    state: Mapping[str, Stateful],
    before_loading: Callable[[Mapping[str, Any]], None],
    warn: Callable[[str, str], None],
    try_snapshot: Callable[[CheckpointSelector], Restored | None] = lambda selector: None,
    prepare: Prepare = lambda progress, packed: (),
) -> Restored | None:
    """A collective call. Load `state` and take the folder over. Return None if nothing was ever saved.

    `try_snapshot` may load a newer state from memory first. `before_loading` gets the saved progress once the
    checkpoint is known to fit. Raises `RestoreError` on every rank if no restart can help, and another error if one
    might.
    """
    selector = CheckpointSelector(control_group, folder, warn)
    with selector.releasing_claim_on_error():
        if snapshot := try_snapshot(selector):
            return snapshot
        checkpoint = selector.choose()
        if checkpoint is None:
            control_group.gather_broadcast(lambda: None, selector.pin)
            return None
        reader = _CheckpointReader(checkpoint, state, control_group.rank, control_group.size)
        with state_dicts.sharded_state_dicts(reader.state.values(), control_group.size):
            control_group.gather_broadcast(lambda: reader.check_fit(prepare), lambda _: None)
            before_loading(reader.progress)
            control_group.gather_broadcast(reader.load, selector.pin)
        return Restored(checkpoint.storage.path, checkpoint.step, checkpoint.world_size, reader.progress)


class _CheckpointReader:
    """One rank's part in loading a checkpoint: `check_fit`, then `load`."""

    def __init__(self, checkpoint: VerifiedCheckpoint, state: Mapping[str, Stateful], rank: int, size: int) -> None:
        self._checkpoint, self._path, self._rank, self._size = checkpoint, checkpoint.storage.path, rank, size
        self.state = {name: state_dicts.unwrap(stateful) for name, stateful in state.items()}
        self.progress: Mapping[str, Any] = {}
        self._packed: Mapping[str, PackedState] = {}
        self._uncast_optimizers: Sequence[Any] = ()

    def check_fit(self, prepare: Prepare) -> None:
        saved = self._checkpoint.read_rank_file(self._rank)
        self._packed, self.progress = saved["state"], saved["progress"]
        self._uncast_optimizers = prepare(self.progress, self._packed)
        if self._checkpoint.world_size != self._size:
            self._check_resize()
        try:
            loading.check_fit(self.state, self._packed)
        except RestoreError as error:
            raise RestoreError(f"{self._path} does not fit this run: {error}") from None

    def _check_resize(self) -> None:
        """Raise if ranks had weights of their own. Each rank checks its own file, and a share of dropped ranks'."""
        weights, saved_size = inventory.WeightFilter(self.state), self._checkpoint.world_size
        kept = {record["key"] for _, record in weights.weights_in(self._packed)}
        dropped_ranks = range(self._rank + self._size, saved_size, self._size)
        dropped = (self._checkpoint.read_rank_file(rank)["state"] for rank in dropped_ranks)
        for packed in itertools.chain([self._packed], dropped):
            for name, record in weights.weights_in(packed):
                if dedup.is_rank_specific_key(record["key"]) or record["key"] not in kept:
                    raise inventory.resize_error(self._path, name, saved_size, self._size)

    def load(self) -> None:
        state, packed = self.state, self._packed
        tensors = loading.allocate_destinations(state, packed, state_dicts.accelerator_of(state))
        parts = {key: dtensors.local_part(each) if dedup.is_local_key(key) else each for key, each in tensors.items()}
        dcp_io.read_tensors(self._checkpoint.storage, parts)
        loading.load_state_dicts(
            state, packed, tensors, str(self._path), state_dicts.load_trusted, self._uncast_optimizers
        )
