"""Saves a checkpoint on all ranks together: every rank writes its files, then rank 0 commits them with the manifest.

`Save` plans a checkpoint over the control group, and `Save.finish` writes it while training waits. `BackgroundSave`
instead copies the tensors and writes them in a thread. Those threads report to rank 0 through the process group's
store, because a thread can abandon a wait on the store but not a collective call.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import pickle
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
from trainer_sidecar.errors import SaveError, describe

_MAX_TRIAL_LOAD_BYTES = 1 << 20  # up to this size, the pickle of a user's object is loaded again before it is written
_STAGING_SHARE = 0.5  # of the pod's spare memory
_MIN_POLL_SECONDS = 0.02
_MAX_POLL_SECONDS = 1.0
_SIGNATURE_BYTES = 32

WrittenFiles = tuple[list[WriteResult], list[FileRecord]]  # by one rank
SaveOutcome = Path | SaveError | None  # the checkpoint, why there is none, or None if the save was cancelled

# Registered here, since the supervisor imports their modules and has no use for the unpickler.
safe_pickle.allow_unpickling(CheckpointId)
safe_pickle.allow_unpickling(FileRecord)


def rank_file(rank: int) -> str:
    """Return the name of the file that holds all of a rank's state except its tensors."""
    return f"rank-{rank:05d}.pickle"


class Save:
    """One save of `state`. The constructor takes the state dicts and plans which rank writes what.

    The constructor and `finish` are collective calls. Both may raise `SaveError` on every rank, and then leave no file.
    `progress` is what this rank needs besides `state`, in built-in types. `replicated` names, by address, the
    parameters that DDP should keep equal.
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
        self._state = {name: state_dicts.unwrap(stateful) for name, stateful in state.items()}
        self._replicated = replicated
        self._checkpoint: CheckpointId | None = None
        self._packed: dict[str, PackedState] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._written: list[FileRecord] = []
        self._pickle = b""
        self.diverged: set[str] = set()  # the objects that differ between ranks, though DDP should keep them equal
        self.rank_specific_weight: str | None = None  # on rank 0: a weight that differs, which fixes the world size
        with self._discarding_on_error():
            self._checkpoint, renames = control_group.gather_scatter(self._pack, self._begin)
            self.path = folder.path_of(self._checkpoint)
            self._storage = folder.storage_of(self._checkpoint)
            self._writer = TensorWriter(self._storage, control_group.rank, self._written)
            self._plan = control_group.gather_scatter(
                lambda: self._plan_local(renames, progress), self._writer.plan_global
            )

    def finish(self) -> Path:
        """Write and commit the checkpoint, and return its path."""
        with self._discarding_on_error():
            self._control_group.gather_broadcast(self.write, self.commit)
        return self.path

    def stage(self, max_bytes: int) -> bool:
        """Copy this rank's tensors, so that `write` can run beside training. Return False if they are too large."""
        return self._writer.stage(self._plan, max_bytes)

    def cancel(self) -> None:
        self._writer.cancel()

    def write(self) -> WrittenFiles:
        """Write this rank's files."""
        results = self._writer.write(self._plan)
        with manifest.create_file(self._storage, rank_file(self._control_group.rank), self._written) as file:
            file.write(self._pickle)
        return results, self._written

    def commit(self, reports: list[WrittenFiles]) -> None:
        """On rank 0: write DCP's metadata and then the manifest."""
        assert self._checkpoint is not None
        self._writer.write_metadata([results for results, _ in reports])
        records = {record for _, written in reports for record in written} | set(self._written)
        by_name = tuple(sorted(records, key=lambda record: record.name))
        self._folder.commit(self._checkpoint, Manifest(self._step, self._control_group.size, by_name))

    def discard(self) -> None:
        """On rank 0: delete whatever has been written."""
        if self._checkpoint:
            with contextlib.suppress(OSError):
                self._folder.remove(self._checkpoint)

    def discard_unshared_files(self) -> None:
        """On the other ranks: delete what `discard` could not see, if the ranks don't share the volume."""
        if self._checkpoint and self._control_group.rank:
            with contextlib.suppress(OSError):
                self._folder.storage.delete_prefix(str(self._checkpoint))

    @contextlib.contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        try:
            yield
        except RankError as error:
            self._control_group.gather_broadcast(lambda: None, lambda _: self.discard())
            self.discard_unshared_files()
            raise SaveError(str(error)) from error

    def _pack(self) -> dict[str, bytes]:
        """Take each object's state dict, and return the fingerprints of this rank's tensors, by key."""
        fingerprints: dict[str, bytes] = {}
        size = self._control_group.size
        for name, stateful in self._state.items():
            try:
                with state_dicts.sharded_state_dicts([stateful], size) as is_sharded:
                    packed = state_dicts.pack(name, stateful, self._tensors, extract_sharded=is_sharded)
                is_users = not (is_sharded or inventory.has_torch_state_dict(stateful))
                if is_users and len(packed["pickle"]) <= _MAX_TRIAL_LOAD_BYTES:
                    tensors = [self._tensors[record["key"]] for record in packed["tensors"]]
                    accelerator = state_dicts.accelerator_of({name: stateful})
                    state_dicts.unpack(packed, tensors, accelerator, state_dicts.load_trusted)
            except Exception as error:
                raise SaveError(f"cannot take the state of {name!r}: {type(error).__name__}: {error}") from error
            self._packed[name] = packed
            if size > 1:
                fingerprints |= dedup.fingerprints(stateful, packed, self._tensors, self._replicated, size)
        return fingerprints

    def _begin(self, fingerprints: list[dict[str, bytes]]) -> list[tuple[CheckpointId, dict[str, str]]]:
        """On rank 0: name the checkpoint, and tell each rank which of its keys to rename.

        A key that any rank renames is in every rank's answer, so that all ranks know what differs.
        """
        renames_by_rank = dedup.plan_key_renames(fingerprints)
        differing = {key: key for renames in renames_by_rank for key in renames}
        if differing or any(each.keys() != fingerprints[0].keys() for each in fingerprints):
            for name, record in inventory.WeightFilter(self._state).weights_in(self._packed):
                if record["key"] in differing or not all(record["key"] in each for each in fingerprints):
                    self.rank_specific_weight = name
                    break
        self._checkpoint = checkpoint = self._folder.begin(self._step)
        return [(checkpoint, differing | renames) for renames in renames_by_rank]

    def _plan_local(self, renames: Mapping[str, str], progress: Mapping[str, Any]) -> SavePlan:
        """Give each tensor its final key, pickle the rest of the state, and return this rank's plan for DCP."""
        by_old_key, self._tensors = self._tensors, {}
        tensors = {}
        for name, packed in self._packed.items():
            parameters = state_dicts.replicable_parameters(self._state[name])
            for record in packed["tensors"]:
                tensor = by_old_key[record["key"]]
                if record["key"] in renames:
                    owner = state_dicts.owning_parameter(parameters, record["place"])
                    if self._replicated and (tensor if owner is None else owner).data_ptr() in self._replicated:
                        self.diverged.add(name)
                    record["key"] = renames[record["key"]]
                global_key = dedup.global_key(record["key"])
                if dtensors.is_partial(record.get("layout")):  # DCP can't store such a DTensor as a whole
                    record["key"] = dedup.local_key(global_key, self._control_group.rank)
                else:
                    tensors[global_key] = tensor  # even beside each rank's part, for other programs to load
                if dedup.is_local_key(record["key"]):
                    tensors[record["key"]] = dtensors.local_part(tensor)
        progress = {**progress, "fixes_size": self.rank_specific_weight is not None}
        self._pickle = pickle.dumps({"state": self._packed, "progress": progress}, state_dicts.PICKLE_PROTOCOL)
        return self._writer.plan_local(tensors)


class BackgroundSave:
    """Writes and commits a planned `Save` in a thread, while training continues.

    A rank that lacks the memory for a copy of its tensors writes them in the constructor instead. The constructor and
    `wait` are collective calls. On rank 0, the thread ends by calling `on_end` with the outcome and its CPU seconds.
    """

    def __init__(self, control_group: ControlGroup, save: Save, on_end: Callable[[SaveOutcome, float], None]) -> None:
        self._control_group, self._store, self._save, self._on_end = control_group, control_group.store, save, on_end
        # Reports are signed, since anyone can write to the store.
        self._secret = control_group.gather_broadcast(lambda: None, lambda _: os.urandom(_SIGNATURE_BYTES))
        self.began = time.monotonic()
        self._prefix = f"save/{save.path.name}"
        self._no_more_reports = threading.Event()
        self._is_cancelled = False
        self._outcome: SaveOutcome = None
        self._report = None if self._stage() else self._write()
        self._thread = threading.Thread(target=self._run, name="rtj-save", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait(self, cancel: bool) -> SaveOutcome:
        """Wait for every rank's thread, and return the same outcome on all ranks."""
        if cancel:
            self._cancel()

        def join_rank_0(_: object) -> SaveOutcome:
            self._no_more_reports.set()
            self._thread.join()
            return self._outcome

        if self._control_group.rank:
            self._thread.join()
        outcome = self._control_group.gather_broadcast(lambda: None, join_rank_0)
        if not isinstance(outcome, Path):
            self._save.discard_unshared_files()
        return outcome

    def abandon(self, timeout_seconds: float) -> None:
        """For a rank that exits without the others: wait up to `timeout_seconds`, and then cancel the save."""
        self._thread.join(timeout_seconds)
        self._cancel()
        self._no_more_reports.set()
        self._thread.join(1.0)

    def _cancel(self) -> None:
        self._is_cancelled = True
        self._save.cancel()

    def _stage(self) -> bool:
        local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        max_bytes = _STAGING_SHARE * cgroup.spare_bytes() / (int(local_ranks) if local_ranks.isdecimal() else 1)
        try:
            return self._save.stage(int(max_bytes))
        except (MemoryError, RuntimeError):
            return False

    def _write(self) -> WrittenFiles | str:
        """Return this rank's report: its files, or what went wrong."""
        try:
            return self._save.write()
        except Exception as error:
            return f"{describe(error)} (on rank {self._control_group.rank})"

    def _run(self) -> None:
        report = self._report or self._write()
        if self._control_group.rank:
            self._send_report(report)
            return
        try:
            reports: list[Any] = [report, *self._gather_reports()]
            if problem := next((each for each in reports if isinstance(each, str)), None):
                raise SaveError(problem)
            self._save.commit(reports)
            self._outcome = self._save.path
        except Exception as error:
            self._save.discard()
            self._outcome = None if self._is_cancelled else SaveError(describe(error))
        self._on_end(self._outcome, time.thread_time())

    def _send_report(self, report: WrittenFiles | str) -> None:
        content = zlib.compress(safe_pickle.dump_message(report), 1)
        with contextlib.suppress(Exception):  # rank 0 fails the save if a report is missing
            self._store.set(f"{self._prefix}/{self._control_group.rank}", self._sign(content) + content)
            self._store.add(self._prefix, 1)

    def _gather_reports(self) -> list[Any]:
        keys = [f"{self._prefix}/{rank}" for rank in range(1, self._control_group.size)]
        if not keys:
            return []
        began, is_last_poll = time.monotonic(), False
        while self._store.add(self._prefix, 0) < len(keys):
            if is_last_poll:
                raise SaveError("a rank could not report its files")
            pause = min(_MIN_POLL_SECONDS + (time.monotonic() - began) / 20, _MAX_POLL_SECONDS)
            is_last_poll = self._no_more_reports.wait(pause)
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
        return hmac.digest(self._secret, content, "sha256")
