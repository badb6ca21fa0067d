"""A training's hold on its checkpoint path: finding its own folder there, and keeping other jobs out of it.

`checkpoint.owners` decides whose a path is, and `checkpoint.lease` whether someone is training on it now.

What tells a script's trainings apart, for one that skips those it has finished when it starts again.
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

from trainer_sidecar.checkpoint import manifest, ownership
from trainer_sidecar.checkpoint.commit import CheckpointFolder, read_owner
from trainer_sidecar.checkpoint.ownership import (
    OWNER_FILE,
    LeaseStatus,
    PathLease,
    PathOwner,
    TrainingRecord,
    TrainingStart,
)
from trainer_sidecar.distributed.control_group import ControlGroup, RankError, has_process_group
from trainer_sidecar.errors import PathInUseError
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.rank import Resumed
from trainer_sidecar.telemetry.rank import telemetry
from trainer_sidecar.training.settings import Settings
from trainer_sidecar.training.supervisor_client import SupervisorClient

_LOOK_SECONDS = 0.25
_REMEDY = "Give this run a checkpoint path of its own"


@dataclass
class _Trainings:
    """This process's, on one path."""

    count: int = 0
    open: set[int] = field(default_factory=set)
    interrupted: tuple[int, list[weakref.ref[object]] | None] | None = None  # its ordinal, and its objects


_trainings: defaultdict[Path | None, _Trainings] = defaultdict(_Trainings)
_serials = itertools.count(1)  # of all of this process's trainings, and the same on all ranks


class PathOwnership:
    """Call `acquire`, restore from the folder, and then `resumed`, `enter_loop`, `finish` and `release`, on all ranks.

    Only `acquire` is a collective call. `objects` are what is trained, by which a retry in one process is known.
    """

    def __init__(
        self, settings: Settings, reporter: SupervisorClient, objects: Collection[object] = (), data: object = None
    ) -> None:
        self._settings, self._reporter, self._objects = settings, reporter, objects
        self._trainings = _trainings[settings.path]
        job = os.environ.get(constants.JOB_ENV, "")
        # Outside a job, a script that names one path twice is taken to mean the same checkpoints.
        self._is_one_of_many = bool(job) or not settings.path_is_fixed
        self._start = _this_start(os.environ, self._take_ordinal())
        self._serial = next(_serials)
        self._ordinal = self._start.ordinal  # until it is released
        if self._is_one_of_many and settings.path and reporter.rank == 0:
            self._start = replace(self._start, traits=traits_of(objects, data))
        self._folder: CheckpointFolder | None = None
        self._lease: PathLease | None = None  # on rank 0
        parent = multiprocessing.parent_process()
        self._spawned_by = (parent.pid or 0) if parent and not has_process_group() else 0
        self._number = 1
        self._origin = ""  # of the checkpoints, while they are another's and we have trained no step on them
        self._is_leader = self._is_recorded = self._has_looped = False

    def acquire(self, control_group: ControlGroup) -> CheckpointFolder | None:
        """Wait for a predecessor's last save. Raises `PathInUseError` on all ranks if the path is another's."""
        if (path := self._settings.path) is None:
            return None
        self._is_leader = control_group.rank == 0
        if self._lease:  # of the time before there was a process group
            self._lease.release()
            self._lease = None
        try:
            with telemetry.saving():
                while (answer := control_group.gather_broadcast(lambda: None, lambda _: self._try(path))) is None:
                    time.sleep(_LOOK_SECONDS)
        except RankError as error:
            kind = OSError if issubclass(error.kind, OSError) else RuntimeError
            raise kind(f"could not read the checkpoints in {path}: {error}") from error.__cause__
        if isinstance(answer, str):
            raise self._refuse(answer)
        self._number, self._origin = int(answer[0]), answer[1]
        self._folder = CheckpointFolder(path / ownership.subfolder(self._number), self._start.job, self._start.uid)
        return self._folder

    def report_resumed(
        self, step: int, seconds: float = 0.0, stored_step: int | None = None, *, is_fresh: bool
    ) -> None:
        """The state is restored, or `is_fresh`. This tells the supervisor too."""
        if is_fresh:
            self._origin = ""
        if not self._origin:
            self._record(is_finished=False)
        folder = str(self._folder.path) if self._folder else ""
        name = f"{self._start.script} {self._serial}"  # not its arguments, which may differ by rank
        self._reporter.send(Resumed(step, seconds, stored_step, folder, name, is_fresh))

    def enter_loop(self, has_steps_to_do: bool) -> None:
        self._has_looped = True
        if self._origin and has_steps_to_do and self._folder:
            self._reporter.warn(
                "ResumedFromAnother", f"Training goes on from the checkpoints of {self._origin} in {self._folder.path}"
            )
            self._origin = ""
            self._record(is_finished=False)

    def finish(self) -> None:
        """The training has ended well, and is saved. Raises `PathInUseError` if all of it was another's work."""
        if self._origin and self._has_looped and self._folder:
            raise self._refuse(
                f"{self._folder.path} holds the finished training of {self._origin}, so this run would succeed "
                f"without training a step. {_REMEDY}"
            )
        if self._is_recorded:
            self._record(is_finished=True)

    def mark_stopping(self) -> None:
        """From any thread."""
        if self._lease:
            self._lease.mark_stopping()

    def release(self, error: BaseException | None = None) -> None:
        """After an `error`, this process's next training may be the same one again."""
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
        if not self._is_one_of_many:
            ordinal = max(trainings.open, default=0) + 1
        elif interrupted and (interrupted[1] is None or all(id(each()) in ours for each in interrupted[1])):
            ordinal = interrupted[0]
        else:
            ordinal = trainings.count + 1
        trainings.count = max(trainings.count, ordinal)
        trainings.open.add(ordinal)
        return ordinal

    def _try(self, path: Path) -> tuple[int, str] | str | None:
        """On rank 0: the training's number and its origin, or why it is refused, or None while it must wait."""
        if refusal := self._refusal(path, read_owner(path)):
            return refusal
        start = self._start
        if is_first_look := self._lease is None:
            is_injected = not start.job and constants.SUPERVISOR_SOCKET_ENV in os.environ
            self._lease = PathLease(
                path, ownership.holder_for_this_process(start.job, start.uid, is_injected, self._spawned_by)
            )
        assert self._lease
        verdict, other = self._lease.try_acquire()
        if verdict is LeaseStatus.IN_USE:
            return f"{path} is in use by {other}, which is training now. {_REMEDY}"
        if verdict is LeaseStatus.WAIT:
            if is_first_look:
                self._reporter.log(f"Waiting to see {other} leave {path}")
            return None
        owner = read_owner(path)  # its last holder may have written it since
        if refusal := self._refusal(path, owner):
            return refusal
        if not self._is_one_of_many:
            return start.ordinal, ""
        if entry := ownership.find_training(owner, start):
            self._start = replace(start, ordinal=entry.start.ordinal)
            self._trainings.count = max(self._trainings.count, entry.start.ordinal)
        return entry.number if entry else ownership.next_training_number(owner, start), ownership.foreign_origin(
            entry, start
        ) or ""

    def _refusal(self, path: Path, owner: PathOwner) -> str | None:
        is_copy = bool(owner.job) and owner.path != str(path) and owner.inode != path.stat().st_ino
        why = ownership.reason_to_refuse(owner, self._start, not self._settings.path_is_fixed, is_copy)
        if why is None or not any(
            CheckpointFolder(path / ownership.subfolder(each.number)).list().committed for each in owner.entries
        ):
            return None
        return (
            f"{path} {why}. {_REMEDY}. If that job is gone and this one is to go on from it, delete {path / OWNER_FILE}"
        )

    def _record(self, is_finished: bool) -> None:
        if not (self._is_leader and self._is_one_of_many and (path := self._settings.path)):
            return
        self._is_recorded = True
        with contextlib.suppress(OSError):  # the saves will say what is wrong with the volume
            owner = ownership.with_training(read_owner(path), TrainingRecord(self._number, self._start, is_finished))
            if self._start.job:
                is_from_spec = not self._settings.path_is_fixed
                owner = replace(owner, is_from_spec=is_from_spec, path=str(path), inode=path.stat().st_ino)
            manifest.publish(path / OWNER_FILE, ownership.encode_record(owner))

    def _refuse(self, message: str) -> PathInUseError:
        self._reporter.fatal("PathInUse", message)
        return PathInUseError(message)


def _this_start(environment: Mapping[str, str], ordinal: int) -> TrainingStart:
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


_SAMPLE = 64


def traits_of(objects: Collection[object], data: object) -> str:
    """Digests, the most telling first. Any of them may differ from start to start, or be the same for all trainings."""
    traits = _lines_of_script, lambda: _indices(data), lambda: _settings(objects), lambda: _first_weights(objects)
    return " ".join(map(_digest, traits))


def _digest(trait: Callable[[], object]) -> str:
    value = None
    with contextlib.suppress(Exception):  # the objects are the user's, and may be of any kind
        value = trait()
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _lines_of_script() -> list[int]:
    script, frame, lines = vars(sys.modules["__main__"]), inspect.currentframe(), []
    while frame:
        lines += [frame.f_lineno] * (frame.f_globals is script)
        frame = frame.f_back
    return lines


def _indices(data: Any) -> list[list[int]]:
    """Of a `Subset` or a `SubsetRandomSampler`, as for a fold."""
    parts = (getattr(getattr(data, name, None), "indices", None) for name in ("dataset", "sampler"))
    return [[len(each), *map(int, each[:: len(each) // _SAMPLE + 1])] for each in parts if each is not None]


def _settings(objects: Collection[object]) -> list[object]:
    groups = [group for each in objects if isinstance(each, torch.optim.Optimizer) for group in each.param_groups]
    return [value for group in groups for value in group.values() if isinstance(value, int | float)]


def _first_weights(objects: Collection[object]) -> object:
    weight = next(next(each for each in objects if isinstance(each, torch.nn.Module)).parameters())
    local = getattr(weight, "_local_tensor", weight).detach()
    return tuple(weight.shape), local[(0,) * (local.dim() - 1)][
        :_SAMPLE
    ].tolist() if local.is_cpu or local.is_cuda else ()
