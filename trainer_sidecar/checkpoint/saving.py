"""One save, on all ranks together: every rank writes its files, then rank 0 commits them with the manifest.

A save that is written while training goes on. Its threads meet on the store, since a collective can't be left.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import pickle
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult

from trainer_sidecar import cgroup
from trainer_sidecar.checkpoint import dedup, dtensors, inventory, manifest, state_dicts
from trainer_sidecar.checkpoint.commit import CheckpointFolder, CheckpointId
from trainer_sidecar.checkpoint.dcp_io import TensorWriter
from trainer_sidecar.checkpoint.manifest import FileRecord, Manifest
from trainer_sidecar.checkpoint.state_dicts import PackedState, Stateful
from trainer_sidecar.distributed import safe_pickle
from trainer_sidecar.distributed.control_group import ControlGroup, RankError
from trainer_sidecar.distributed.safe_pickle import allow_unpickling
from trainer_sidecar.errors import SaveError, describe

_TRIED_BYTES = 1 << 20  # up to this, a pickle of the user's own objects is read back before it is written

WrittenFiles = tuple[list[WriteResult], list[FileRecord]]

allow_unpickling(CheckpointId)
allow_unpickling(FileRecord)


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.pickle"


class Save:
    """Creating one is a collective call, as is `finish`. Both may raise `SaveError` on every rank, leaving no file.

    `progress` is what this rank needs besides `state`, in built-in types. `commit` and `discard` are for rank 0.
    """

    def __init__(
        self,
        control_group: ControlGroup,
        folder: CheckpointFolder,
        step: int,
        state: Mapping[str, Stateful],
        progress: Mapping[str, Any],
        replicated: Mapping[int, str],
    ) -> None:
        self._control_group = control_group
        self._folder = folder
        self._step = step
        self._checkpoint: CheckpointId | None = None
        self._entries: dict[str, PackedState] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._written: list[FileRecord] = []
        self._pickle = b""
        self._state = {name: state_dicts.unwrap(holder) for name, holder in state.items()}
        self._replicated = replicated
        self.diverged: set[str] = set()  # the objects that ranks differ in, though DDP should have kept them equal
        self.rank_specific_weight: str | None = (
            None  # on rank 0: one that ranks differ in, so that the size can't change
        )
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

    def write(self) -> WrittenFiles:
        results = self._writer.write(self._plan)
        with manifest.create_file(self.path / rank_file(self._control_group.rank), self._written) as file:
            file.write(self._pickle)
        return results, self._written

    def commit(self, reports: list[WrittenFiles]) -> None:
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
                with state_dicts.sharded_state_dicts([holder], self._control_group.size) as sharded:
                    self._entries[name] = entry = state_dicts.pack(name, holder, self._tensors, takes_shards=sharded)
                if not (sharded or inventory.has_torch_state_dict(holder)) and len(entry["pickle"]) <= _TRIED_BYTES:
                    own = [self._tensors[record["key"]] for record in entry["tensors"]]
                    state_dicts.unpack(entry, own, state_dicts.accelerator_of({name: holder}), state_dicts.load_trusted)
            except Exception as error:
                raise SaveError(f"cannot take the state of {name!r}: {type(error).__name__}: {error}") from error
            if self._control_group.size > 1:
                fingerprints |= dedup.fingerprints(
                    holder, entry, self._tensors, self._replicated, self._control_group.size
                )
        return fingerprints

    def _begin(self, fingerprints: list[dict[str, bytes]]) -> list[tuple[CheckpointId, dict[str, str]]]:
        """A key that any rank changes is in every rank's answer, so that all know what differs."""
        changes = dedup.plan_key_renames(fingerprints)
        differing = {key: key for renames in changes for key in renames}
        if differing or any(each.keys() != fingerprints[0].keys() for each in fingerprints):
            for name, record in inventory.WeightFilter(self._state).weights_in(self._entries):
                if record["key"] in differing or not all(record["key"] in each for each in fingerprints):
                    self.rank_specific_weight = name
                    break
        self._checkpoint = checkpoint = self._folder.begin(self._step)
        return [(checkpoint, differing | renames) for renames in changes]

    def _make_plan(self, renames: Mapping[str, str], progress: Mapping[str, Any]) -> SavePlan:
        taken, self._tensors = self._tensors, {}
        tensors = {}
        for name, entry in self._entries.items():
            parameters = state_dicts.replicable_parameters(self._state[name])
            for record in entry["tensors"]:
                tensor = taken[record["key"]]
                if record["key"] in renames:
                    owner = state_dicts.owning_parameter(parameters, record["place"])
                    if self._replicated and (tensor if owner is None else owner).data_ptr() in self._replicated:
                        self.diverged.add(name)
                    record["key"] = renames[record["key"]]
                whole = dedup.global_key(record["key"])
                if dtensors.is_partial(record.get("layout")):  # the format has no place for it as a whole
                    record["key"] = dedup.local_key(whole, self._control_group.rank)
                else:
                    tensors[whole] = tensor  # even beside each rank's part, for other programs to load
                if dedup.is_local_key(record["key"]):
                    tensors[record["key"]] = dtensors.local_part(tensor)
        progress = {**progress, "fixes_size": self.rank_specific_weight is not None}
        self._pickle = pickle.dumps({"state": self._entries, "progress": progress}, state_dicts.PICKLE_PROTOCOL)
        return self._writer.plan(tensors)


_SHARE_OF_SPARE = 0.5
_LOOK_SECONDS = 0.02
_LONGEST_LOOK_SECONDS = 1.0
_SIGNATURE_BYTES = 32

SaveOutcome = Path | SaveError | None  # None if it was called off


class BackgroundSave:
    """Creating one, and `settle`, are collective calls. On rank 0, the thread calls `on_end` with its CPU seconds."""

    def __init__(self, control_group: ControlGroup, save: Save, on_end: Callable[[SaveOutcome, float], None]) -> None:
        self._control_group, self._store, self._save, self._on_end = control_group, control_group.store, save, on_end
        self._key = control_group.gather_broadcast(
            lambda: None, lambda _: os.urandom(_SIGNATURE_BYTES)
        )  # anyone can write to a store
        self.began = time.monotonic()
        self._prefix = f"save/{save.path.name}"
        self._all_have_reported = threading.Event()
        self._is_called_off = False
        self._outcome: SaveOutcome = None
        self._report: WrittenFiles | str | None = None
        if not self._stage():
            self._report = self._write()
        self._thread = threading.Thread(target=self._run, name="rtj-save", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait(self, call_off: bool) -> SaveOutcome:
        if call_off:
            self._call_off()

        def conclude(_: object) -> SaveOutcome:
            self._all_have_reported.set()
            self._thread.join()
            return self._outcome

        if self._control_group.rank:
            self._thread.join()
        outcome = self._control_group.gather_broadcast(lambda: None, conclude)
        if not isinstance(outcome, Path):
            self._save.remove_strays()
        return outcome

    def abandon(self, patience_seconds: float) -> None:
        """For a rank that exits without the others."""
        self._thread.join(patience_seconds)
        self._call_off()
        self._all_have_reported.set()
        self._thread.join(1.0)

    def _call_off(self) -> None:
        self._is_called_off = True
        self._save.call_off()

    def _stage(self) -> bool:
        local_world_size = os.environ.get("LOCAL_WORLD_SIZE", "")
        allowance = (
            _SHARE_OF_SPARE * cgroup.spare_bytes() / (int(local_world_size) if local_world_size.isdecimal() else 1)
        )
        try:
            return self._save.stage(int(allowance))
        except (MemoryError, RuntimeError):
            return False

    def _write(self) -> WrittenFiles | str:
        try:
            return self._save.write()
        except Exception as error:
            return f"{describe(error)} (on rank {self._control_group.rank})"

    def _run(self) -> None:
        report = self._report or self._write()
        if self._control_group.rank:
            content = zlib.compress(safe_pickle.dump_message(report), 1)
            with contextlib.suppress(Exception):  # rank 0 will miss it
                self._store.set(f"{self._prefix}/{self._control_group.rank}", self._sign(content) + content)
                self._store.add(self._prefix, 1)
            return
        try:
            reports: list[Any] = [report, *self._gather()]
            if problem := next((each for each in reports if isinstance(each, str)), None):
                raise SaveError(problem)
            self._save.commit(reports)
            self._outcome = self._save.path
        except Exception as error:
            self._save.discard()
            self._outcome = None if self._is_called_off else SaveError(describe(error))
        self._on_end(self._outcome, time.thread_time())

    def _gather(self) -> list[Any]:
        keys = [f"{self._prefix}/{rank}" for rank in range(1, self._control_group.size)]
        if not keys:
            return []
        began, is_last_look = time.monotonic(), False
        while self._store.add(self._prefix, 0) < len(keys):
            if is_last_look:
                raise SaveError("a rank could not report its files")
            pause = min(_LOOK_SECONDS + (time.monotonic() - began) / 20, _LONGEST_LOOK_SECONDS)
            is_last_look = self._all_have_reported.wait(pause)
        reports = []
        for key in keys:
            signed = self._store.get(key)
            self._store.delete_key(key)
            content = signed[_SIGNATURE_BYTES:]
            if not hmac.compare_digest(signed[:_SIGNATURE_BYTES], self._sign(content)):
                raise SaveError("a rank's report was changed in the store")
            reports.append(safe_pickle.load_message(safe_pickle.decompress_message(content)))
        self._store.delete_key(self._prefix)
        return reports

    def _sign(self, content: bytes) -> bytes:
        return hmac.digest(self._key, content, "sha256")
