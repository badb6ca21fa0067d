"""Checkpoints whose files a framework writes and reads, in folders that are committed and fenced as our own are."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainer_sidecar.checkpoint import manifest
from trainer_sidecar.checkpoint.commit import CheckpointFolder, CheckpointId
from trainer_sidecar.checkpoint.manifest import FileRecord, Manifest
from trainer_sidecar.checkpoint.restoring import CandidateCheckpoint, CheckpointSelector, Restored
from trainer_sidecar.checkpoint.saving import rank_file
from trainer_sidecar.checkpoint.state_dicts import PICKLE_PROTOCOL
from trainer_sidecar.distributed.control_group import ControlGroup, RankError
from trainer_sidecar.errors import RestoreError, SaveError

FORMAT_VERSION = 1  # of the ranks' files; the manifest has its own


class NativeCheckpoints:
    """`find`, `take_over` and `save` are collective calls."""

    def __init__(
        self, control_group: ControlGroup, folder: CheckpointFolder, framework: str, warn: Callable[[str, str], None]
    ) -> None:
        self.folder = folder
        self._control_group = control_group
        self._framework = framework
        self._choice = CheckpointSelector(control_group, folder, warn)

    def find(self, recall: Callable[[CheckpointSelector], Restored | None] = lambda _: None) -> Restored | None:
        """Return the newest intact checkpoint, for the framework to load. Raises as `restoring.restore` does."""
        with self._choice.withdrawing_on_error():
            if snapshot := recall(self._choice):
                return snapshot
            candidate = self._choice.choose()
            if candidate is None:
                return None
            progress: dict[str, Any] = {}
            self._control_group.gather_broadcast(
                lambda: progress.update(self._read_progress(candidate)), lambda _: None
            )
        return Restored(candidate.path, candidate.step, candidate.world_size, progress)

    def take_over(self) -> None:
        """Call this when the framework has loaded what `find` returned."""
        self._control_group.gather_broadcast(lambda: None, self._choice.pin)

    def save(self, step: int, write: Callable[[Path], Exception | None], progress: Mapping[str, Any]) -> Path:
        """Commit what all ranks `write` into a new folder, or raise `SaveError` on every rank.

        `write` returns the error that all ranks are to hear of. One that it raises is for this rank alone.
        `progress` is what this rank needs and the framework doesn't save, in built-in types.
        """
        checkpoint: CheckpointId | None = None
        try:
            checkpoint = begun = self._control_group.gather_broadcast(lambda: None, lambda _: self.folder.begin(step))
            path = self.folder.path_of(begun)
            failure = write(path)
            share = self._control_group.gather_scatter(
                lambda: self._write(path, failure, progress), lambda _: self._deal(path)
            )
            self._control_group.gather_broadcast(
                lambda: [manifest.checksum_file(path, name) for name in share], lambda sent: self._commit(begun, sent)
            )
        except RankError as error:
            if checkpoint:
                with contextlib.suppress(OSError):  # on every rank, in case they don't share the volume
                    self.folder.remove(checkpoint)
            raise SaveError(str(error)) from error
        return path

    def _write(self, path: Path, failure: Exception | None, progress: Mapping[str, Any]) -> None:
        if failure:
            raise failure
        # With an empty `state`, `Training` says that this checkpoint doesn't fit it.
        content = {"framework": self._framework, "version": FORMAT_VERSION, "state": {}, "progress": progress}
        (path / rank_file(self._control_group.rank)).write_bytes(pickle.dumps(content, PICKLE_PROTOCOL))

    def _deal(self, path: Path) -> list[list[str]]:
        """Divide the files among the ranks, to be summed."""
        own = [rank_file(rank) for rank in range(self._control_group.size)]
        found = {os.path.relpath(Path(parent, name), path) for parent, _, names in os.walk(path) for name in names}
        others = sorted(found - set(own))
        if not others:
            raise SaveError(f"{self._framework} wrote no file to {path}")
        return [[name, *others[rank :: self._control_group.size]] for rank, name in enumerate(own)]

    def _commit(self, checkpoint: CheckpointId, shares: list[list[FileRecord]]) -> None:
        records = sorted((record for share in shares for record in share), key=lambda record: record.name)
        for parent in {Path(record.name).parent for record in records}:
            manifest.sync_folder(self.folder.path_of(checkpoint) / parent)
        self.folder.commit(checkpoint, Manifest(checkpoint.step, self._control_group.size, tuple(records)))

    def _read_progress(self, candidate: CandidateCheckpoint) -> Any:
        saved = pickle.loads((candidate.path / rank_file(self._control_group.rank % candidate.world_size)).read_bytes())
        writer = saved.get("framework", "Training")
        if writer != self._framework:
            raise RestoreError(f"{candidate.path} was saved by {writer}, not {self._framework}: use another path")
        if saved["version"] > FORMAT_VERSION:
            raise RestoreError(
                f"{candidate.path} has format version {saved['version']}, and this release of rtj reads up to "
                f"{FORMAT_VERSION}: upgrade rtj"
            )
        return saved["progress"]
