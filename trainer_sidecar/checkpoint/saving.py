"""One save, on all ranks together: every rank writes its files, then rank 0 commits them with the manifest."""

from __future__ import annotations

import contextlib
import pickle
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult

from trainer_sidecar.checkpoint import files, packing, sharing
from trainer_sidecar.checkpoint.errors import SaveError
from trainer_sidecar.checkpoint.folder import Folder
from trainer_sidecar.checkpoint.lineage import CheckpointId
from trainer_sidecar.checkpoint.manifest import FileRecord, Manifest
from trainer_sidecar.checkpoint.packing import Entry, Stateful
from trainer_sidecar.checkpoint.team import RankError, Team
from trainer_sidecar.checkpoint.tensors import TensorWriter


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.pickle"


def save(
    team: Team,
    folder: Folder,
    step: int,
    state: Mapping[str, Stateful],
    progress: Mapping[str, Any],
    replicated: Mapping[int, str],
) -> Path:
    """Commit a checkpoint, or raise `SaveError` on every rank and leave nothing behind.

    `progress` is what this rank needs besides `state`, in built-in types.
    """
    return _Save(team, folder, step).run(state, progress, replicated)


class _Save:
    def __init__(self, team: Team, folder: Folder, step: int) -> None:
        self._team = team
        self._folder = folder
        self._step = step
        self._checkpoint: CheckpointId | None = None
        self._entries: dict[str, Entry] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._written: list[FileRecord] = []

    def run(self, state: Mapping[str, Stateful], progress: Mapping[str, Any], replicated: Mapping[int, str]) -> Path:
        try:
            self._checkpoint, renames = self._team.exchange(lambda: self._pack(state, replicated), self._begin)
            path = self._folder.path_of(self._checkpoint)
            writer = TensorWriter(path, self._team.rank, self._written)
            plan = self._team.exchange(lambda: writer.plan(self._renamed(renames)), writer.plan_all)
            self._team.agree(lambda: self._write(path, writer, plan, progress), lambda sent: self._commit(writer, sent))
        except RankError as error:
            self._team.agree(lambda: None, lambda _: self._discard())
            if self._checkpoint and self._team.rank:  # only finds anything if the ranks don't share the volume
                shutil.rmtree(self._folder.path_of(self._checkpoint), ignore_errors=True)
            raise SaveError(str(error)) from error
        return path

    def _pack(self, state: Mapping[str, Stateful], replicated: Mapping[int, str]) -> dict[str, bytes]:
        fingerprints = {}
        for name, wrapped in state.items():
            holder = packing.unwrap(wrapped)
            try:
                self._entries[name] = packing.pack(name, holder, self._tensors)
            except Exception as error:
                raise SaveError(f"cannot take the state of {name!r}: {type(error).__name__}: {error}") from error
            if self._team.size > 1:
                fingerprints.update(sharing.fingerprints(holder, self._entries[name], self._tensors, replicated))
        return fingerprints

    def _begin(self, fingerprints: list[dict[str, bytes]]) -> list[tuple[CheckpointId, dict[str, str]]]:
        self._checkpoint = checkpoint = self._folder.begin(self._step)
        return [(checkpoint, renames) for renames in sharing.renames(fingerprints)]

    def _renamed(self, renames: Mapping[str, str]) -> dict[str, torch.Tensor]:
        for entry in self._entries.values():
            for record in entry["tensors"]:
                record["key"] = renames.get(record["key"], record["key"])
        return {renames.get(key, key): tensor for key, tensor in self._tensors.items()}

    def _write(
        self, path: Path, writer: TensorWriter, plan: SavePlan, progress: Mapping[str, Any]
    ) -> tuple[list[WriteResult], list[FileRecord]]:
        results = writer.write(plan)
        with files.create(path / rank_file(self._team.rank), self._written) as file:
            file.write(pickle.dumps({"state": self._entries, "progress": progress}, packing.PICKLE_PROTOCOL))
        return results, self._written

    def _commit(self, writer: TensorWriter, reports: list[tuple[list[WriteResult], list[FileRecord]]]) -> None:
        assert self._checkpoint is not None
        writer.finish([results for results, _ in reports])
        records = {record for _, written in reports for record in written} | set(self._written)
        by_name = tuple(sorted(records, key=lambda record: record.name))
        self._folder.commit(self._checkpoint, Manifest(self._step, self._team.size, by_name))

    def _discard(self) -> None:
        if self._checkpoint:
            with contextlib.suppress(OSError):
                self._folder.remove(self._checkpoint)
