"""Which job may use a checkpoint path, and which folder under it each of that job's trainings has.

Two things in storage answer that. `owner.json` is lasting: it names the job and lists its trainings, so that another
job is refused even while the owner is suspended. A lease shows that some rank 0 is training right now: it is a file
that a thread rewrites, so it needs no locks, and lapses when its process dies.

The decisions are pure functions. `training.path_ownership` applies them as a training starts and ends. The names of
the dataclasses' fields are the stored JSON keys, so they must not change.
"""

from __future__ import annotations

import contextlib
import enum
import fnmatch
import json
import os
import random
import socket
import threading
import time
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from trainer_sidecar import procfs
from trainer_sidecar.bounded_read import FileRejected
from trainer_sidecar.checkpoint.storage import Storage

OWNER_FILE = "owner.json"
_MAX_OWNER_BYTES = 16 << 20
_MAX_FORMER_JOBS = 100

_MAX_LEASE_BYTES = 1 << 16
RENEW_SECONDS = 3.0
LAPSE_SECONDS = 15.0
_STOPPING_LAPSE_SECONDS = 30.0  # a last save keeps the volume busy
_PREDECESSOR_SECONDS = 60.0  # for the ranks of a deleted job to get their stop signal
_RACE_SECONDS = 0.2  # a lease that is gone again within this belonged to a start that raced with ours
_RELEASE_SECONDS = 1.0

_Record = TypeVar("_Record")


@dataclass(frozen=True)
class TrainingStart:
    """Identifies one start of one training: a `Training` block, or a framework's call of `fit` or `train`."""

    job: str = ""  # namespace/name; empty outside a job, as are the next two
    uid: str = ""
    attempt: str = ""
    stage: str = ""  # which of the command's calls of torchrun this is; empty without torchrun
    script: str = ""
    arguments: str = ""  # a digest of them
    ordinal: int = 1  # among its process's trainings on this path
    traits: str = ""  # digests that tell one script's trainings apart, the most reliable first


@dataclass(frozen=True)
class TrainingRecord:
    """One of the path's trainings, as it was last started."""

    number: int  # see `subfolder`
    start: TrainingStart
    is_finished: bool = False


@dataclass(frozen=True)
class PathOwner:
    """The content of `owner.json`."""

    job: str = ""
    is_from_spec: bool = False  # the path is the job's `checkpoint.path`, and not one that the script chose
    path: str = ""  # with `inode`, this tells the folder from a copy of it
    inode: int = 0  # `Storage.identity`
    former_uids: tuple[str, ...] = ()  # of the jobs that owned the path before
    entries: tuple[TrainingRecord, ...] = ()


def subfolder(number: int) -> str:
    """Return the folder of a training's checkpoints, relative to the checkpoint path."""
    return "" if number == 1 else f"training-{number}"


def reason_to_refuse(owner: PathOwner, start: TrainingStart, is_from_spec: bool, is_copy: bool) -> str | None:
    """Return why the job of `start` may not use the path, or None. Leases are checked separately."""
    if not start.job or owner.job in ("", start.job) or is_copy:
        return None
    if start.uid in owner.former_uids:
        return f"was taken over by the job {owner.job} while this one was not training"
    # The operator lets no two unfinished jobs of a namespace have the same `checkpoint.path`.
    is_known_to_be_over = is_from_spec and owner.is_from_spec and _namespace(owner.job) == _namespace(start.job)
    if is_known_to_be_over or all(record.is_finished for record in owner.entries):
        return None
    return f"belongs to the job {owner.job}, which has not finished its training"


def find_training(owner: PathOwner, start: TrainingStart) -> TrainingRecord | None:
    """Return the training that `start` resumes, given that a command runs its trainings in the same order each time."""
    ahead = [each for each in owner.entries if each.start.ordinal >= start.ordinal and _may_resume(start, each)]
    same_ordinal = [each for each in ahead if each.start.ordinal == start.ordinal]
    same_script = [each for each in same_ordinal if each.start.script == start.script]
    same_arguments = [each for each in same_script if each.start.arguments == start.arguments]
    # A script may have been renamed, but one that follows a finished script in the same command is another training.
    renamed = [each for each in same_ordinal if not each.is_finished or (start.job and each.start.uid != start.uid)]
    if (found := next(iter(same_arguments + same_script + renamed), None)) is None:
        return None
    # The script may have skipped the trainings that it had finished.
    later = [each for each in ahead if each.start.ordinal > start.ordinal and _invocation(each) == _invocation(found)]
    return max([found, *later], key=lambda each: _matching_traits(each.start, start))


def next_training_number(owner: PathOwner, start: TrainingStart) -> int:
    """The number is at least the ordinal, in case an earlier training's record could not be written."""
    return max(start.ordinal, *(record.number + 1 for record in owner.entries), 1)


def foreign_origin(record: TrainingRecord | None, start: TrainingStart) -> str | None:
    """Name the other job or script whose checkpoints `start` would resume from. Return None if they are its own."""
    if record is None or not start.job or not record.start.job:
        return None
    if record.start.job != start.job:
        return f"the job {record.start.job}"
    return f"the script {record.start.script}" if record.is_finished and record.start.script != start.script else None


def with_training(owner: PathOwner, record: TrainingRecord) -> PathOwner:
    """Return `owner` with `record` added or replaced. A job takes the path over, and a run outside a job does not."""
    start = record.start
    earlier = next((each.start for each in owner.entries if each.number == record.number), None)
    if earlier and not start.job:
        record = replace(record, start=replace(start, job=earlier.job, uid=earlier.uid, stage=earlier.stage))
    former = set(owner.former_uids)
    if start.job and start.job != owner.job:
        former |= {each.start.uid for each in owner.entries if each.start.job == owner.job} - {""}
    others = (each for each in owner.entries if each.number != record.number)
    entries = tuple(sorted([record, *others], key=lambda each: each.number))
    uids = tuple(sorted(former)[:_MAX_FORMER_JOBS])
    return replace(owner, job=start.job or owner.job, former_uids=uids, entries=entries)


def _may_resume(start: TrainingStart, record: TrainingRecord) -> bool:
    """False if `record` may be an earlier training of the command that is running now."""
    earlier = record.start
    if not start.uid or earlier.uid != start.uid:
        return True
    if earlier.stage != start.stage:
        return False
    is_retried = not record.is_finished and (earlier.script, earlier.arguments) == (start.script, start.arguments)
    return earlier.attempt != start.attempt or is_retried


def _invocation(record: TrainingRecord) -> tuple[str, str, str]:
    return record.start.stage, record.start.script, record.start.arguments


def _matching_traits(one: TrainingStart, other: TrainingStart) -> list[bool]:
    return [ours == theirs for ours, theirs in zip(one.traits.split(), other.traits.split(), strict=False)]


def _namespace(job: str) -> str:
    return job.partition("/")[0]


def read_owner(storage: Storage) -> PathOwner:
    """A record that is missing or damaged reads as an empty one."""
    try:
        body = json.loads(storage.read(OWNER_FILE, _MAX_OWNER_BYTES))
        entries = tuple(
            TrainingRecord(
                max(int(each["number"]), 1), _from_json(TrainingStart, each["start"]), each["is_finished"] is True
            )
            for each in body["entries"]
        )
        return replace(_from_json(PathOwner, body), former_uids=tuple(map(str, body["former_uids"])), entries=entries)
    except (FileNotFoundError, FileRejected):
        return PathOwner()
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError):
        return PathOwner()


def write_owner(storage: Storage, owner: PathOwner) -> None:
    storage.put(OWNER_FILE, _to_json(owner))


def _to_json(record: Any) -> bytes:
    return json.dumps(asdict(record), indent=1).encode() + b"\n"


def _from_json(kind: type[_Record], body: Any) -> _Record:
    """Take the fields whose value has the type of their default, and ignore all others."""
    defaults = {field.name: field.default for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: body[name] for name, each in defaults.items() if type(body.get(name)) is type(each)})


@dataclass(frozen=True)
class LeaseHolder:
    """The content of a lease file."""

    job: str = ""
    uid: str = ""
    host: str = ""
    is_injected: bool = False  # its pod's controller gives a replacement the same host name
    spawned_by: int = 0  # the parent of ranks that had no process group yet, each of which took a lease
    pid_space: str = ""  # processes with the same value can see each other in /proc
    pid: int = 0
    born: str = ""  # the process's start time, which tells it from a later one with its pid
    is_stopping: bool = False
    renewed_at: float = 0.0

    def __str__(self) -> str:
        return f"the job {self.job}" if self.job else f"process {self.pid} on {self.host}"


class LeaseStatus(enum.IntEnum):
    """What another process's lease means for this one. Of several leases, the greatest status counts."""

    FREE = 0
    WAIT = 1
    IN_USE = 2


@dataclass(frozen=True)
class ObservedPathLease:
    """What a starting process knows of another's lease."""

    holder: LeaseHolder
    is_running: bool | None  # None if the process can't be seen from here
    age: float  # seconds since its last renewal
    watched_seconds: float
    was_renewed: bool  # while it was watched


def lease_status(me: LeaseHolder, seen: ObservedPathLease) -> LeaseStatus:
    """Decide whether `me` may ignore the lease, must wait and check again, or is refused."""
    other = seen.holder
    is_my_process = (other.host, other.pid_space, other.pid, other.born) == (me.host, me.pid_space, me.pid, me.born)
    if is_my_process or (me.uid and me.uid == other.uid):  # an earlier attempt's saves are fenced
        return LeaseStatus.FREE
    if me.spawned_by and (other.spawned_by, other.pid_space) == (me.spawned_by, me.pid_space):
        return LeaseStatus.FREE
    lapse = 2 * RENEW_SECONDS if me.host == other.host else LAPSE_SECONDS  # sooner for a pod that replaces its namesake
    has_lapsed = seen.age > (_STOPPING_LAPSE_SECONDS if other.is_stopping else lapse)
    if seen.is_running is False or (seen.is_running is None and has_lapsed):
        return LeaseStatus.FREE
    if other.is_stopping:
        return LeaseStatus.WAIT
    if me.job and me.job == other.job:  # a deleted job of the same name
        return LeaseStatus.WAIT if seen.watched_seconds < _PREDECESSOR_SECONDS else LeaseStatus.FREE
    if me.is_injected and other.is_injected and me.host == other.host:
        return LeaseStatus.FREE
    is_alive = seen.was_renewed or (seen.is_running and seen.watched_seconds > _RACE_SECONDS)
    return LeaseStatus.IN_USE if is_alive else LeaseStatus.WAIT


def holder_for_this_process(job: str, uid: str, is_injected: bool, spawned_by: int = 0) -> LeaseHolder:
    pid, pid_space = os.getpid(), ""
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self") == str(pid):
            pid_space = Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
            pid_space += f"/{os.geteuid()}"  # another user's processes may be hidden
    return LeaseHolder(job, uid, socket.gethostname(), is_injected, spawned_by, pid_space, pid, _start_time(pid))


def _start_time(pid: int) -> str:
    """Return an empty string for a process that has ended."""
    stat = procfs.read_stat(pid)
    return "" if stat is None or stat.is_zombie else str(stat.start_ticks)


class _LeaseHistory(NamedTuple):
    first_seen_at: float  # by this process's monotonic clock
    renewed_at: float  # by the holder's wall clock
    renewal_seen_at: float  # monotonic


class PathLease:
    """This process's lease on a checkpoint path. A path that can't be written is used without one."""

    def __init__(self, storage: Storage, me: LeaseHolder) -> None:
        self._storage, self._me = storage, me
        self._key = f"lease-{os.urandom(8).hex()}.json"
        self._histories: dict[str, _LeaseHistory] = {}  # of other leases, by key
        self._wake = threading.Event()
        self._is_released = False
        self._thread = threading.Thread(target=self._renew_until_released, name="rtj-lease", daemon=True)

    def try_acquire(self) -> tuple[LeaseStatus, LeaseHolder | None]:
        """Return `FREE` if the lease is now held, or else who is in the way. After `WAIT`, call it again."""
        status, other = self._check_others()
        if status is LeaseStatus.FREE:
            with contextlib.suppress(OSError):
                self._storage.create_root()
            self._write()
            status, other = self._check_others()
            if status is LeaseStatus.FREE:
                self._thread.start()
            else:  # two began at once, so both back off
                self._delete(self._key)
                time.sleep(random.SystemRandom().uniform(0, _RACE_SECONDS))
        return status, other

    def mark_stopping(self) -> None:
        """Make a successor wait for the last save instead of being refused."""
        self._me = replace(self._me, is_stopping=True)
        self._wake.set()

    def release(self) -> None:
        self._is_released = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(_RELEASE_SECONDS)  # storage may be stuck

    def _check_others(self) -> tuple[LeaseStatus, LeaseHolder | None]:
        """Return the greatest status of the other leases, with its holder, and delete those that no longer count."""
        worst: tuple[LeaseStatus, LeaseHolder | None] = LeaseStatus.FREE, None
        try:
            keys = fnmatch.filter(self._storage.list(), "lease-*.json")
        except (PermissionError, NotADirectoryError):  # the restore reports it
            return worst
        for key in keys:
            if key == self._key or (seen := self._observe(key)) is None:
                continue
            status = lease_status(self._me, seen)
            if status is LeaseStatus.FREE and not (seen.is_running and seen.holder.pid == self._me.pid):
                self._delete(key)
            elif status > worst[0]:
                worst = status, seen.holder
        return worst

    def _observe(self, key: str) -> ObservedPathLease | None:
        try:
            other = _from_json(LeaseHolder, json.loads(self._storage.read(key, _MAX_LEASE_BYTES)))
        except (OSError, ValueError, AttributeError, RecursionError):
            return None
        now = time.monotonic()
        history = self._histories.setdefault(key, _LeaseHistory(now, other.renewed_at, now))
        if other.renewed_at != history.renewed_at:
            history = self._histories[key] = _LeaseHistory(history.first_seen_at, other.renewed_at, now)
        was_renewed = history.renewal_seen_at > history.first_seen_at
        age = now - history.renewal_seen_at
        if not was_renewed:  # clocks differ, so the holder's counts only until a renewal has been seen
            age = max(age, time.time() - other.renewed_at)
        is_visible = bool(other.pid_space) and other.pid_space == self._me.pid_space
        is_running = _start_time(other.pid) == other.born if is_visible else None
        return ObservedPathLease(other, is_running, age, now - history.first_seen_at, was_renewed)

    def _renew_until_released(self) -> None:
        while True:
            self._wake.wait(RENEW_SECONDS)
            self._wake.clear()
            if self._is_released:
                self._delete(self._key)
                return
            self._write()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            # Not durable: a sync would wait behind a large save, and the lease would lapse.
            self._storage.put(self._key, _to_json(replace(self._me, renewed_at=time.time())), durable=False)

    def _delete(self, key: str) -> None:
        with contextlib.suppress(OSError):
            self._storage.delete(key)
