"""One save, on all ranks together: every rank writes its files, then rank 0 commits them with the manifest."""

from __future__ import annotations

import contextlib
import pickle
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult

from trainer_sidecar.checkpoint import files, fsdp1, inventory, layouts, packing, resizing, sharing
from trainer_sidecar.checkpoint.errors import SaveError
from trainer_sidecar.checkpoint.folder import Folder
from trainer_sidecar.checkpoint.lineage import CheckpointId
from trainer_sidecar.checkpoint.manifest import FileRecord, Manifest
from trainer_sidecar.checkpoint.packing import Entry, Stateful
from trainer_sidecar.checkpoint.parcels import carried
from trainer_sidecar.checkpoint.tensors import TensorWriter
from trainer_sidecar.distributed.control_group import ControlGroup, RankError

_TRIED_BYTES = 1 << 20  # up to this, a pickle of the user's own objects is read back before it is written

Written = tuple[list[WriteResult], list[FileRecord]]

carried(CheckpointId)
carried(FileRecord)


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.pickle"


class Save:
    """Creating one is a collective call, as is `finish`. Both may raise `SaveError` on every rank, leaving no file.

    `progress` is what this rank needs besides `state`, in built-in types. `commit` and `discard` are for rank 0.
    """

    def __init__(
        self,
        control_group: ControlGroup,
        folder: Folder,
        step: int,
        state: Mapping[str, Stateful],
        progress: Mapping[str, Any],
        replicated: Mapping[int, str],
    ) -> None:
        self._control_group = control_group
        self._folder = folder
        self._step = step
        self._checkpoint: CheckpointId | None = None
        self._entries: dict[str, Entry] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._written: list[FileRecord] = []
        self._pickle = b""
        self._state = {name: packing.unwrap(holder) for name, holder in state.items()}
        self._replicated = replicated
        self.unlike: set[str] = set()  # the objects that ranks differ in, though DDP should have kept them equal
        self.own_weight: str | None = None  # on rank 0: one that ranks differ in, so that the size can't change
        with self._undoing_on_error():
            self._checkpoint, renames = control_group.gather_scatter(self._pack, self._begin)
            self.path = folder.path_of(self._checkpoint)
            self._writer = TensorWriter(self.path, control_group.rank, self._written)
            self._plan = control_group.gather_scatter(lambda: self._make_plan(renames, progress), self._writer.plan_all)

    def finish(self) -> Path:
        with self._undoing_on_error():
            self._control_group.gather_broadcast(self.write, self.commit)
        return self.path

    def stage(self, most_bytes: int) -> bool:
        return self._writer.stage(self._plan, most_bytes)

    def call_off(self) -> None:
        self._writer.call_off()

    def write(self) -> Written:
        results = self._writer.write(self._plan)
        with files.create(self.path / rank_file(self._control_group.rank), self._written) as file:
            file.write(self._pickle)
        return results, self._written

    def commit(self, reports: list[Written]) -> None:
        assert self._checkpoint is not None
        self._writer.finish([results for results, _ in reports])
        records = {record for _, written in reports for record in written} | set(self._written)
        by_name = tuple(sorted(records, key=lambda record: record.name))
        self._folder.commit(self._checkpoint, Manifest(self._step, self._control_group.size, by_name))

    def discard(self) -> None:
        if self._checkpoint:
            with contextlib.suppress(OSError):
                self._folder.remove(self._checkpoint)

    def remove_strays(self) -> None:
        """After `discard`, this only finds anything if the ranks don't share the volume."""
        if self._checkpoint and self._control_group.rank:
            shutil.rmtree(self._folder.path_of(self._checkpoint), ignore_errors=True)

    @contextlib.contextmanager
    def _undoing_on_error(self) -> Iterator[None]:
        try:
            yield
        except RankError as error:
            self._control_group.gather_broadcast(lambda: None, lambda _: self.discard())
            self.remove_strays()
            raise SaveError(str(error)) from error

    def _pack(self) -> dict[str, bytes]:
        fingerprints: dict[str, bytes] = {}
        for name, holder in self._state.items():
            try:
                with fsdp1.sharded_state_dicts([holder], self._control_group.size) as sharded:
                    self._entries[name] = entry = packing.pack(name, holder, self._tensors, takes_shards=sharded)
                if not (sharded or inventory.is_stock(holder)) and len(entry["pickle"]) <= _TRIED_BYTES:
                    own = [self._tensors[record["key"]] for record in entry["tensors"]]
                    packing.unpack(entry, own, packing.accelerator_of({name: holder}), packing.load_trusted)
            except Exception as error:
                raise SaveError(f"cannot take the state of {name!r}: {type(error).__name__}: {error}") from error
            if self._control_group.size > 1:
                fingerprints |= sharing.fingerprints(
                    holder, entry, self._tensors, self._replicated, self._control_group.size
                )
        return fingerprints

    def _begin(self, fingerprints: list[dict[str, bytes]]) -> list[tuple[CheckpointId, dict[str, str]]]:
        """A key that any rank changes is in every rank's answer, so that all know what differs."""
        changes = sharing.renames(fingerprints)
        differing = {key: key for renames in changes for key in renames}
        if differing or any(each.keys() != fingerprints[0].keys() for each in fingerprints):
            for name, record in resizing.Weights(self._state).among(self._entries):
                if record["key"] in differing or not all(record["key"] in each for each in fingerprints):
                    self.own_weight = name
                    break
        self._checkpoint = checkpoint = self._folder.begin(self._step)
        return [(checkpoint, differing | renames) for renames in changes]

    def _make_plan(self, renames: Mapping[str, str], progress: Mapping[str, Any]) -> SavePlan:
        taken, self._tensors = self._tensors, {}
        tensors = {}
        for name, entry in self._entries.items():
            parameters = packing.optimized_alike(self._state[name])
            for record in entry["tensors"]:
                tensor = taken[record["key"]]
                if record["key"] in renames:
                    owner = packing.owning_parameter(parameters, record["place"])
                    if self._replicated and (tensor if owner is None else owner).data_ptr() in self._replicated:
                        self.unlike.add(name)
                    record["key"] = renames[record["key"]]
                whole = sharing.of_the_whole(record["key"])
                if layouts.is_partial(record.get("layout")):  # the format has no place for it as a whole
                    record["key"] = sharing.local_key(whole, self._control_group.rank)
                else:
                    tensors[whole] = tensor  # even beside each rank's part, for other programs to load
                if sharing.is_local(record["key"]):
                    tensors[record["key"]] = layouts.local_part(tensor)
        progress = {**progress, "fixes_size": self.own_weight is not None}
        self._pickle = pickle.dumps({"state": self._entries, "progress": progress}, packing.PICKLE_PROTOCOL)
        return self._writer.plan(tensors)
