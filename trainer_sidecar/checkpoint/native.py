"""Checkpoints in a framework's own format, committed, fenced and pruned as rtj's are.

Lightning and Hugging Face write and read only local paths, so they get a folder from `Storage.upload_folder` or
`Storage.download_folder`. rtj adds one file for each rank, with the progress that the framework doesn't save, and
checksums all files for the manifest afterwards.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainer_sidecar.checkpoint import manifest
from trainer_sidecar.checkpoint.commit import CheckpointFolder, CheckpointId
from trainer_sidecar.checkpoint.manifest import FileRecord, Manifest
from trainer_sidecar.checkpoint.restoring import CheckpointSelector, Restored, VerifiedCheckpoint
from trainer_sidecar.checkpoint.saving import rank_file
from trainer_sidecar.checkpoint.state_dicts import PICKLE_PROTOCOL
from trainer_sidecar.checkpoint.storage import Storage
from trainer_sidecar.distributed.control_group import ControlGroup, RankError
from trainer_sidecar.errors import RestoreError, SaveError

FORMAT_VERSION = 1  # of the ranks' files; the manifest has its own


class NativeCheckpoints:
    """The checkpoints of one `framework` in `folder`. `find`, `take_over` and `save` are collective calls."""

    def __init__(
        self, control_group: ControlGroup, folder: CheckpointFolder, framework: str, warn: Callable[[str, str], None]
    ) -> None:
        self.folder = folder
        self._control_group = control_group
        self._framework = framework
        self._selector = CheckpointSelector(control_group, folder, warn)

    def find(self, try_snapshot: Callable[[CheckpointSelector], Restored | None] = lambda _: None) -> Restored | None:
        """Return what `try_snapshot` has loaded, or else the newest intact checkpoint, for the framework to load.

        A checkpoint's `path` is a local folder. Raises as `restoring.restore` does.
        """
        with self._selector.releasing_claim_on_error():
            if snapshot := try_snapshot(self._selector):
                return snapshot
            checkpoint = self._selector.choose()
            if checkpoint is None:
                return None
            found: list[Restored] = []
            self._control_group.gather_broadcast(lambda: found.append(self._open(checkpoint)), lambda _: None)
        return found[0]

    def take_over(self) -> None:
        """Pin the checkpoint that `find` returned. Call this once the framework has loaded it."""
        self._control_group.gather_broadcast(lambda: None, self._selector.pin)

    def save(self, step: int, write: Callable[[Path], Exception | None], progress: Mapping[str, Any]) -> Path:
        """Commit what all ranks `write` into a new local folder, or raise `SaveError` on every rank.

        An error that `write` returns fails the save on all ranks. One that it raises reaches this rank alone.
        `progress` is what this rank needs and the framework doesn't save, in built-in types.
        """
        group = self._control_group
        checkpoint: CheckpointId | None = None
        try:
            checkpoint = begun = group.gather_broadcast(lambda: None, lambda _: self.folder.begin(step))
            storage = self.folder.storage_of(begun)
            with contextlib.ExitStack() as upload:
                # `write` may make collective calls, so no rank enters it unless every rank has its folder.
                folders: list[Path] = []
                group.gather_broadcast(
                    lambda: folders.append(upload.enter_context(storage.upload_folder())), lambda _: None
                )
                failure = write(folders[0])

                def finish_writing() -> None:
                    if failure:
                        raise failure
                    upload.close()
                    self._write_rank_file(storage, progress)

                share = group.gather_scatter(finish_writing, lambda _: self._divide_files(storage))
            group.gather_broadcast(lambda: _sync_and_checksum(storage, share), lambda sent: self._commit(begun, sent))
        except RankError as error:
            if checkpoint:
                with contextlib.suppress(OSError):  # on every rank, in case they don't share the volume
                    self.folder.remove(checkpoint)
            raise SaveError(str(error)) from error
        return storage.path

    def _write_rank_file(self, storage: Storage, progress: Mapping[str, Any]) -> None:
        # The empty `state` makes `Training` report that this checkpoint doesn't fit it.
        content = {"framework": self._framework, "version": FORMAT_VERSION, "state": {}, "progress": progress}
        with storage.create(rank_file(self._control_group.rank)) as file:
            file.write(pickle.dumps(content, PICKLE_PROTOCOL))

    def _divide_files(self, storage: Storage) -> list[list[str]]:
        """On rank 0: return the files that each rank is to checksum."""
        size = self._control_group.size
        rank_files = [rank_file(rank) for rank in range(size)]
        others = sorted(storage.walk().keys() - set(rank_files))
        if not others:
            raise SaveError(f"{self._framework} wrote no file to {storage.path}")
        return [[name, *others[rank::size]] for rank, name in enumerate(rank_files)]

    def _commit(self, checkpoint: CheckpointId, shares: list[list[FileRecord]]) -> None:
        records = sorted((record for share in shares for record in share), key=lambda record: record.name)
        self.folder.commit(checkpoint, Manifest(checkpoint.step, self._control_group.size, tuple(records)))

    def _open(self, checkpoint: VerifiedCheckpoint) -> Restored:
        saved, path = checkpoint.read_rank_file(self._control_group.rank), checkpoint.storage.path
        saved_by = saved.get("framework", "Training")
        if saved_by != self._framework:
            raise RestoreError(f"{path} was saved by {saved_by}, not {self._framework}: use another path")
        if saved["version"] > FORMAT_VERSION:
            raise RestoreError(
                f"{path} has format version {saved['version']}, and this release of rtj reads up to "
                f"{FORMAT_VERSION}: upgrade rtj"
            )
        return Restored(checkpoint.storage.download_folder(), checkpoint.step, checkpoint.world_size, saved["progress"])


def _sync_and_checksum(storage: Storage, names: list[str]) -> list[FileRecord]:
    for name in names:
        storage.sync(name)
    return [manifest.checksum_file(storage, name) for name in names]
