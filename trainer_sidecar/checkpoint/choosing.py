"""Choosing the checkpoint to resume from, on all ranks together: the newest intact one of the folder's lineage."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trainer_sidecar.checkpoint import files, lineage
from trainer_sidecar.checkpoint.errors import DamagedError, RestoreError, SaveError
from trainer_sidecar.checkpoint.folder import EPOCHS, Folder
from trainer_sidecar.checkpoint.lineage import CheckpointId
from trainer_sidecar.checkpoint.manifest import FileRecord
from trainer_sidecar.checkpoint.parcels import carried
from trainer_sidecar.distributed.control_group import ControlGroup, RankError


@carried
@dataclass(frozen=True)
class Candidate:
    path: Path
    step: int
    world_size: int
    to_verify: Sequence[FileRecord]  # this rank's share


class Choice:
    """`choose` is a collective call. Rank 0 calls `pin` once all ranks have loaded, and is the one to `warn`."""

    def __init__(self, control_group: ControlGroup, folder: Folder, warn: Callable[[str, str], None]) -> None:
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
            self.folder.withdraw()
            if not isinstance(error, RankError):
                raise
            if error.kind is RestoreError:
                raise RestoreError(error.reason) from error.__cause__
            kind = OSError if issubclass(error.kind, OSError) else RuntimeError
            raise kind(f"could not read the checkpoints in {self.folder.path}: {error}") from error.__cause__

    def choose(self) -> Candidate | None:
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

    def survey(self) -> tuple[int, CheckpointId | None]:
        """On rank 0: the newest epoch that has trained, and the newest checkpoint, which may yet prove damaged."""
        if self._head is None:
            self._head = self._list()
        return self._head, next(iter(self._remaining), None)

    def _open(self, _: object) -> Sequence[Candidate | None]:
        self.survey()
        return self._offer()

    def _list(self) -> int:
        listing = self.folder.open()
        if lineage.is_severed(listing):
            raise RestoreError(
                f"the checkpoints that this run continued from are gone from {self.folder.path}. To resume from the "
                f"newest committed one that is left, or else from step 0, delete {self.folder.path / EPOCHS}"
            )
        if not lineage.lineage(listing) and self.folder.has_saved():
            raise RestoreError(
                f"checkpoints were saved in {self.folder.path}, and all of them are gone. Put them back or, to start "
                f"over from step 0, delete {self.folder.path / EPOCHS}"
            )
        for checkpoint in lineage.interrupted(listing):
            self._warn("CheckpointSkipped", f"Skipped {self.folder.path_of(checkpoint)}: its save was interrupted")
        self._remaining = lineage.lineage(listing)
        for copy in sorted(listing.committed - set(self._remaining) - self.folder.own()):
            why = "this run did not come from it. To resume from a copy, put it in a folder that has not been used"
            self._warn("CheckpointSkipped", f"Skipped {self.folder.path_of(copy)}: {why}")
        if self._remaining and self._remaining[0] == self.folder.break_of_earlier_run():
            self._passed_over.append(self._remaining.pop(0))
        return listing.head

    def _offer(self, after_damage: str | None = None) -> Sequence[Candidate | None]:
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
            return [Candidate(path, manifest.step, manifest.world_size, by_size[rank::size]) for rank in range(size)]
        if self._damage:
            raise RestoreError(f"every checkpoint in {self.folder.path} is damaged: {'; '.join(self._damage)}")
        return [None] * size

    def _skip(self, damage: str) -> None:
        checkpoint = self._remaining.pop(0)
        self._damage.append(f"{checkpoint}: {damage}")
        self._warn("CheckpointSkipped", f"Skipped {self.folder.path_of(checkpoint)}: {damage}")

    def _verify(self, candidate: Candidate) -> str | None:
        def find_damage() -> str | None:
            try:
                for record in candidate.to_verify:
                    files.verify(candidate.path, record)
            except DamagedError as error:
                if not candidate.path.is_dir():  # rank 0 has just read its manifest, so the fault is this rank's mount
                    raise OSError(f"{candidate.path} is not visible: all ranks must share the volume") from None
                return str(error)
            return None

        return self._control_group.gather_broadcast(find_damage, lambda found: next(filter(None, found), None))
