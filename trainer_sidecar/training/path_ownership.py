"""Takes a training's checkpoint path: finds the training's own folder under it, and keeps other jobs out.

`checkpoint.ownership` has the rules and the stored records. This module describes the running process to those rules,
applies them on rank 0, and updates the record as the training starts and finishes.

A script may run several trainings on one path, as for folds. Each is known by its script, its arguments and its
ordinal in the process. A script that skips its finished trainings on a restart changes the ordinals, so each training
also has *traits* by which it can be recognised.
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import itertools
import multiprocessing
import os
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from trainer_sidecar.checkpoint import ownership
from trainer_sidecar.checkpoint.commit import CheckpointFolder
from trainer_sidecar.checkpoint.dtensors import local_tensor
from trainer_sidecar.checkpoint.ownership import (
    OWNER_FILE,
    LeaseStatus,
    PathLease,
    PathOwner,
    TrainingRecord,
    TrainingStart,
)
from trainer_sidecar.checkpoint.storage import Storage, storage_at
from trainer_sidecar.distributed.control_group import ControlGroup, RankError, has_process_group
from trainer_sidecar.errors import PathInUseError
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.rank import Resumed
from trainer_sidecar.telemetry.rank import Pause, telemetry
from trainer_sidecar.training.settings import Settings
from trainer_sidecar.training.supervisor_client import SupervisorClient

_POLL_SECONDS = 0.25
_SAMPLE_SIZE = 64  # of the indices and of the weights in a trait
_REMEDY = "Give this run a checkpoint path of its own"


@dataclass
class _ProcessTrainings:
    """The trainings that this process has started on one path."""

    count: int = 0
    open: set[int] = field(default_factory=set)  # the ordinals of those that have not been released
    # The ordinal of the last one, if it ended with an error, and the objects that a retry must have.
    interrupted: tuple[int, list[weakref.ref[object]] | None] | None = None


_trainings: defaultdict[Path | None, _ProcessTrainings] = defaultdict(_ProcessTrainings)
_serials = itertools.count(1)  # numbers this process's trainings on all paths, alike on all ranks


class PathOwnership:
    """One training's hold on its checkpoint path. `objects` and `data` are what is trained, and identify the training.

    On all ranks, call `acquire`, restore from the folder, and then call `report_resumed`, `enter_loop`, `finish` and
    `release`. Only `acquire` is a collective call.
    """

    def __init__(
        self, settings: Settings, supervisor: SupervisorClient, objects: Collection[object] = (), data: object = None
    ) -> None:
        self._settings, self._supervisor, self._objects = settings, supervisor, objects
        self._trainings = _trainings[settings.path]
        job = os.environ.get(constants.JOB_ENV, "")
        # Outside a job, a script that names one path twice means the same checkpoints, so no record is kept.
        self._has_own_folder = bool(job) or not settings.path_is_fixed
        self._start = _describe_start(os.environ, self._take_ordinal())
        self._serial = next(_serials)
        self._ordinal = self._start.ordinal  # as taken, while that of `_start` may change to a record's
        if self._has_own_folder and settings.path and supervisor.rank == 0:
            self._start = replace(self._start, traits=_traits(objects, data))
        self._folder: CheckpointFolder | None = None
        self._lease: PathLease | None = None  # on rank 0
        parent = multiprocessing.parent_process()
        self._spawned_by = (parent.pid or 0) if parent and not has_process_group() else 0
        self._number = 1
        self._origin = ""  # the other job or script that made the checkpoints, until this one trains on them
        self._is_rank_0 = self._has_recorded = self._has_entered_loop = False

    def acquire(self, control_group: ControlGroup) -> CheckpointFolder | None:
        """Take the lease, after any predecessor's last save, and return this training's folder, or None without a path.

        Raises `PathInUseError` on all ranks if the path belongs to another job or run.
        """
        if (path := self._settings.path) is None:
            return None
        self._is_rank_0, storage = control_group.rank == 0, storage_at(path)
        if self._lease:  # from an earlier call, before there was a process group
            self._lease.release()
            self._lease = None

        def try_acquire(_: object) -> tuple[int, str] | str | None:
            return self._try_acquire(storage)

        try:
            with telemetry.paused(Pause.SAVE):
                while (answer := control_group.gather_broadcast(lambda: None, try_acquire)) is None:
                    time.sleep(_POLL_SECONDS)
        except RankError as error:
            kind = OSError if issubclass(error.kind, OSError) else RuntimeError
            raise kind(f"could not read the checkpoints in {path}: {error}") from error.__cause__
        if isinstance(answer, str):
            raise self._report_refusal(answer)
        self._number, self._origin = int(answer[0]), answer[1]
        self._folder = CheckpointFolder(path / ownership.subfolder(self._number), self._start.job, self._start.uid)
        return self._folder

    def report_resumed(
        self, step: int, seconds: float = 0.0, stored_step: int | None = None, *, is_fresh: bool
    ) -> None:
        """Record the training in `owner.json`, and tell the supervisor that its state is restored or `is_fresh`."""
        if is_fresh:
            self._origin = ""
        if not self._origin:
            self._write_record(is_finished=False)
        folder = str(self._folder.path) if self._folder else ""
        name = f"{self._start.script} {self._serial}"  # not its arguments, which may differ by rank
        self._supervisor.send(Resumed(step, seconds, stored_step, folder, name, is_fresh))

    def enter_loop(self, has_steps_to_do: bool) -> None:
        """Once there are steps to do on another job's checkpoints, warn, and record the path as this job's."""
        self._has_entered_loop = True
        if self._origin and has_steps_to_do and self._folder:
            self._supervisor.warn(
                "ResumedFromAnother", f"Training goes on from the checkpoints of {self._origin} in {self._folder.path}"
            )
            self._origin = ""
            self._write_record(is_finished=False)

    def finish(self) -> None:
        """Record that the training is finished and saved. Raises `PathInUseError` if all of it was another's work."""
        if self._origin and self._has_entered_loop and self._folder:
            raise self._report_refusal(
                f"{self._folder.path} holds the finished training of {self._origin}, so this run would succeed "
                f"without training a step. {_REMEDY}"
            )
        if self._has_recorded:
            self._write_record(is_finished=True)

    def mark_stopping(self) -> None:
        """Make a successor wait for the last save. Any thread may call this."""
        if self._lease:
            self._lease.mark_stopping()

    def release(self, error: BaseException | None = None) -> None:
        """Give up the lease. After an `error`, this process's next training may be a retry of this one."""
        if self._lease:
            self._lease.release()
        trainings, ordinal = self._trainings, self._start.ordinal
        if error is not None and self._ordinal in trainings.open:
            # The next trial of a sweep also follows an exception, but has objects of its own.
            references = [weakref.ref(each) for each in self._objects if hasattr(each, "__weakref__")]
            trainings.interrupted = ordinal, references if isinstance(error, Exception) else None
        trainings.open.discard(self._ordinal)

    def _take_ordinal(self) -> int:
        trainings = self._trainings
        interrupted, trainings.interrupted = trainings.interrupted, None
        ours = set(map(id, self._objects))
        if not self._has_own_folder:
            ordinal = max(trainings.open, default=0) + 1
        elif interrupted and (interrupted[1] is None or all(id(each()) in ours for each in interrupted[1])):
            ordinal = interrupted[0]
        else:
            ordinal = trainings.count + 1
        trainings.count = max(trainings.count, ordinal)
        trainings.open.add(ordinal)
        return ordinal

    def _try_acquire(self, storage: Storage) -> tuple[int, str] | str | None:
        """On rank 0: return the training's number and `_origin`, or why it is refused, or None while it must wait."""
        path = storage.path
        if refusal := self._reason_to_refuse(storage, ownership.read_owner(storage)):
            return refusal
        start = self._start
        if is_first_try := self._lease is None:
            is_injected = not start.job and constants.SUPERVISOR_SOCKET_ENV in os.environ
            self._lease = PathLease(
                storage, ownership.holder_for_this_process(start.job, start.uid, is_injected, self._spawned_by)
            )
        assert self._lease
        status, other = self._lease.try_acquire()
        if status is LeaseStatus.IN_USE:
            return f"{path} is in use by {other}, which is training now. {_REMEDY}"
        if status is LeaseStatus.WAIT:
            if is_first_try:
                self._supervisor.log(f"Waiting for {other} to release {path}")
            return None
        owner = ownership.read_owner(storage)  # its last holder may have written it since
        if refusal := self._reason_to_refuse(storage, owner):
            return refusal
        if not self._has_own_folder:
            return start.ordinal, ""
        if record := ownership.find_training(owner, start):
            self._start = replace(start, ordinal=record.start.ordinal)
            self._trainings.count = max(self._trainings.count, record.start.ordinal)
        number = record.number if record else ownership.next_training_number(owner, start)
        return number, ownership.foreign_origin(record, start) or ""

    def _reason_to_refuse(self, storage: Storage, owner: PathOwner) -> str | None:
        """A path that has no checkpoints is free, whoever owns it."""
        path = storage.path
        is_copy = bool(owner.job) and owner.path != str(path) and owner.inode != storage.identity()
        why = ownership.reason_to_refuse(owner, self._start, not self._settings.path_is_fixed, is_copy)
        if why is None or not any(
            CheckpointFolder(path / ownership.subfolder(each.number)).list().committed for each in owner.entries
        ):
            return None
        return (
            f"{path} {why}. {_REMEDY}. If that job is gone and this one is to go on from it, delete {path / OWNER_FILE}"
        )

    def _write_record(self, is_finished: bool) -> None:
        if not (self._is_rank_0 and self._has_own_folder and (path := self._settings.path)):
            return
        self._has_recorded = True
        with contextlib.suppress(OSError):  # the saves will say what is wrong with the volume
            storage = storage_at(path)
            owner = ownership.with_training(
                ownership.read_owner(storage), TrainingRecord(self._number, self._start, is_finished)
            )
            if self._start.job:
                is_from_spec = not self._settings.path_is_fixed
                owner = replace(owner, is_from_spec=is_from_spec, path=str(path), inode=storage.identity() or 0)
            ownership.write_owner(storage, owner)

    def _report_refusal(self, message: str) -> PathInUseError:
        self._supervisor.fatal("PathInUse", message)
        return PathInUseError(message)


def _describe_start(environment: Mapping[str, str], ordinal: int) -> TrainingStart:
    words = sys.argv or [""]
    module = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", None)
    script = os.path.basename(words[0])
    start = TrainingStart(
        script=module if module and script == "__main__.py" else script,
        arguments=hashlib.sha256(os.fsencode("\0".join(map(str, words)))).hexdigest()[:12],
        ordinal=ordinal,
    )
    if not (job := environment.get(constants.JOB_ENV)):
        return start
    uid, attempt = environment.get(constants.JOB_UID_ENV, ""), environment.get(constants.ATTEMPT_ENV, "")
    stage = environment.get(constants.STAGE_ENV, "") if "TORCHELASTIC_RUN_ID" in environment else ""
    return replace(start, job=job, uid=uid, attempt=attempt, stage=stage)


def _traits(objects: Collection[object], data: object) -> str:
    """Return digests, the most reliable first. Any may differ between starts, or be the same for all trainings."""
    traits = (
        _lines_of_script,
        lambda: _indices(data),
        lambda: _optimizer_settings(objects),
        lambda: _first_weights(objects),
    )
    return " ".join(map(_digest, traits))


def _digest(trait: Callable[[], object]) -> str:
    value = None
    with contextlib.suppress(Exception):  # the objects are the user's, and may be of any kind
        value = trait()
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _lines_of_script() -> list[int]:
    """Return the lines of the main script that are on the call stack."""
    script, frame, lines = vars(sys.modules["__main__"]), inspect.currentframe(), []
    while frame:
        lines += [frame.f_lineno] * (frame.f_globals is script)
        frame = frame.f_back
    return lines


def _indices(data: Any) -> list[list[int]]:
    """Sample the indices of a `Subset` or a `SubsetRandomSampler`, which differ from fold to fold."""
    parts = (getattr(getattr(data, name, None), "indices", None) for name in ("dataset", "sampler"))
    return [[len(each), *map(int, each[:: len(each) // _SAMPLE_SIZE + 1])] for each in parts if each is not None]


def _optimizer_settings(objects: Collection[object]) -> list[object]:
    groups = [group for each in objects if isinstance(each, torch.optim.Optimizer) for group in each.param_groups]
    return [value for group in groups for value in group.values() if isinstance(value, int | float)]


def _first_weights(objects: Collection[object]) -> object:
    weight = next(next(each for each in objects if isinstance(each, torch.nn.Module)).parameters())
    local = (local_tensor(weight) if isinstance(weight, DTensor) else weight).detach()
    if not (local.is_cpu or local.is_cuda):
        return tuple(weight.shape), ()
    return tuple(weight.shape), local[(0,) * (local.dim() - 1)][:_SAMPLE_SIZE].tolist()
