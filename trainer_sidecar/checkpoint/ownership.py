"""Which job a checkpoint path belongs to, and which folder under it each of the job's trainings has. No I/O.

A file by which rank 0 shows that it is training on a path. It needs no locks, and lapses when it isn't renewed.
"""

from __future__ import annotations

import contextlib
import enum
import json
import os
import random
import socket
import threading
import time
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from trainer_sidecar.bounded_read import read_at_most

OWNER_FILE = "owner.json"
_MAX_OWNER_BYTES = 16 << 20
_MOST_FORMER_JOBS = 100

Record = TypeVar("Record")


@dataclass(frozen=True)
class TrainingStart:
    """One start of one training: a `Training` block, or a framework's call of `fit` or `train`."""

    job: str = ""  # namespace/name; empty outside a job, as are the next two
    uid: str = ""
    attempt: str = ""
    stage: str = ""  # empty unless torchrun started the rank
    script: str = ""
    arguments: str = ""  # a digest of them
    ordinal: int = 1  # among its process's trainings on this path
    traits: str = ""  # see `callback.traits`


@dataclass(frozen=True)
class TrainingRecord:
    """One of the path's trainings, as it was last started."""

    number: int
    start: TrainingStart
    is_finished: bool = False


@dataclass(frozen=True)
class PathOwner:
    job: str = ""
    is_from_spec: bool = False  # the path is the job's `checkpoint.path`, and not the script's
    path: str = ""  # with `inode`, it tells the folder from a copy of it
    inode: int = 0
    former_uids: tuple[str, ...] = ()  # of the jobs whose path it was before
    entries: tuple[TrainingRecord, ...] = ()


def subfolder(number: int) -> str:
    return "" if number == 1 else f"training-{number}"


def reason_to_refuse(owner: PathOwner, start: TrainingStart, is_from_spec: bool, is_copy: bool) -> str | None:
    """Why this job may not use the path, if it may not. Whether the owner's ranks are running is for `lease`."""
    if not start.job or owner.job in ("", start.job) or is_copy:
        return None
    if start.uid in owner.former_uids:
        return f"was taken over by the job {owner.job} while this one was not training"
    # The operator lets no two unfinished jobs of a namespace have one `checkpoint.path`.
    is_known_to_be_over = is_from_spec and owner.is_from_spec and _namespace(owner.job) == _namespace(start.job)
    if is_known_to_be_over or all(entry.is_finished for entry in owner.entries):
        return None
    return f"belongs to the job {owner.job}, which has not finished its training"


def find_training(owner: PathOwner, start: TrainingStart) -> TrainingRecord | None:
    """The training that `start` goes on with. A command runs its trainings in the same order each time."""
    ahead = [entry for entry in owner.entries if entry.start.ordinal >= start.ordinal and _is_free(entry, start)]
    free = [entry for entry in ahead if entry.start.ordinal == start.ordinal]
    same_script = [entry for entry in free if entry.start.script == start.script]
    same_call = [entry for entry in same_script if entry.start.arguments == start.arguments]
    # A script may have been renamed, but one that follows a finished script in the same command is another training.
    renamed = [entry for entry in free if not entry.is_finished or (start.job and entry.start.uid != start.uid)]
    if (found := next(iter(same_call + same_script + renamed), None)) is None:
        return None
    # The script may have skipped those that it had finished.
    later = [entry for entry in ahead if entry.start.ordinal > start.ordinal and _call(entry) == _call(found)]
    return max([found, *later], key=lambda entry: _likeness(entry.start, start))


def next_training_number(owner: PathOwner, start: TrainingStart) -> int:
    """The ordinal counts too, for a record that could not be written."""
    return max(start.ordinal, *(entry.number + 1 for entry in owner.entries), 1)


def foreign_origin(entry: TrainingRecord | None, start: TrainingStart) -> str | None:
    """Whose checkpoints a job would resume from, unless they are its own."""
    if entry is None or not start.job or not entry.start.job:
        return None
    if entry.start.job != start.job:
        return f"the job {entry.start.job}"
    return f"the script {entry.start.script}" if entry.is_finished and entry.start.script != start.script else None


def with_training(owner: PathOwner, entry: TrainingRecord) -> PathOwner:
    """A run outside a job leaves the path to the job that has it."""
    start = entry.start
    earlier = next((each.start for each in owner.entries if each.number == entry.number), None)
    if earlier and not start.job:
        entry = replace(entry, start=replace(start, job=earlier.job, uid=earlier.uid, stage=earlier.stage))
    former = set(owner.former_uids)
    if start.job and start.job != owner.job:
        former |= {each.start.uid for each in owner.entries if each.start.job == owner.job} - {""}
    entries = sorted([entry, *(each for each in owner.entries if each.number != entry.number)], key=_number)
    uids = tuple(sorted(former)[:_MOST_FORMER_JOBS])
    return replace(owner, job=start.job or owner.job, former_uids=uids, entries=tuple(entries))


def encode_record(record: Any) -> bytes:
    return json.dumps(asdict(record), indent=1).encode() + b"\n"


def decode_owner(text: bytes) -> PathOwner:
    """A damaged record is as good as none."""
    try:
        body = json.loads(text)
        entries = tuple(
            TrainingRecord(
                max(int(each["number"]), 1), plain_fields(TrainingStart, each["start"]), each["is_finished"] is True
            )
            for each in body["entries"]
        )
        return replace(plain_fields(PathOwner, body), former_uids=tuple(map(str, body["former_uids"])), entries=entries)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError):
        return PathOwner()


def plain_fields(kind: type[Record], body: Any) -> Record:
    """Read the fields that have the type of their default, and ignore all others."""
    defaults = {field.name: field.default for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: body[name] for name, each in defaults.items() if type(body.get(name)) is type(each)})


def _is_free(entry: TrainingRecord, start: TrainingStart) -> bool:
    """Whether it can't be an earlier training of the command that is running now."""
    earlier = entry.start
    if not start.uid or earlier.uid != start.uid:
        return True
    if earlier.stage != start.stage:
        return False
    is_retried = not entry.is_finished and (earlier.script, earlier.arguments) == (start.script, start.arguments)
    return earlier.attempt != start.attempt or is_retried


def _call(entry: TrainingRecord) -> tuple[str, str, str]:
    return entry.start.stage, entry.start.script, entry.start.arguments


def _likeness(one: TrainingStart, other: TrainingStart) -> list[bool]:
    return [ours == theirs for ours, theirs in zip(one.traits.split(), other.traits.split(), strict=False)]


def _namespace(job: str) -> str:
    return job.partition("/")[0]


def _number(entry: TrainingRecord) -> int:
    return entry.number


RENEW_SECONDS = 3.0
LAPSE_SECONDS = 15.0
_LAST_LAPSE_SECONDS = 30.0  # a last save keeps the volume busy
_PATIENCE_SECONDS = 60.0  # for the ranks of a deleted job to get their signal
_GLANCE_SECONDS = 0.2  # a lease that is gone again by then was another start's first move
_LEAVE_SECONDS = 1.0
_MAX_LEASE_BYTES = 1 << 16


@dataclass(frozen=True)
class LeaseHolder:
    job: str = ""
    uid: str = ""
    host: str = ""
    is_injected: bool = False  # its pod's controller gives a replacement the same host name
    spawned_by: int = 0  # the parent of ranks that had no process group yet, and so each took the path
    pid_space: str = ""  # processes with the same can see each other
    pid: int = 0
    born: str = ""  # tells the process from a later one with its pid
    is_stopping: bool = False
    renewed_at: float = 0.0

    def __str__(self) -> str:
        return f"the job {self.job}" if self.job else f"process {self.pid} on {self.host}"


class LeaseStatus(enum.IntEnum):
    GONE = 0
    WAIT = 1
    IN_USE = 2


@dataclass(frozen=True)
class ObservedPathLease:
    """What a start knows of another's lease."""

    holder: LeaseHolder
    is_running: bool | None  # None if the process can't be seen from here
    age: float  # of its last renewal
    watched_seconds: float
    was_renewed: bool  # while it was watched


def lease_status(me: LeaseHolder, seen: ObservedPathLease) -> LeaseStatus:
    other = seen.holder
    is_my_process = (other.host, other.pid_space, other.pid, other.born) == (me.host, me.pid_space, me.pid, me.born)
    if is_my_process or (me.uid and me.uid == other.uid):  # an earlier attempt's saves are fenced
        return LeaseStatus.GONE
    if me.spawned_by and (other.spawned_by, other.pid_space) == (me.spawned_by, me.pid_space):
        return LeaseStatus.GONE
    lapse = 2 * RENEW_SECONDS if me.host == other.host else LAPSE_SECONDS  # as for a pod that replaces its namesake
    if seen.is_running is False or (
        not seen.is_running and seen.age > (_LAST_LAPSE_SECONDS if other.is_stopping else lapse)
    ):
        return LeaseStatus.GONE
    if other.is_stopping:
        return LeaseStatus.WAIT
    if me.job and me.job == other.job:
        return LeaseStatus.WAIT if seen.watched_seconds < _PATIENCE_SECONDS else LeaseStatus.GONE
    if me.is_injected and other.is_injected and me.host == other.host:
        return LeaseStatus.GONE
    is_alive = seen.was_renewed or (seen.is_running and seen.watched_seconds > _GLANCE_SECONDS)
    return LeaseStatus.IN_USE if is_alive else LeaseStatus.WAIT


def holder_for_this_process(job: str, uid: str, is_injected: bool, spawned_by: int = 0) -> LeaseHolder:
    pid_space = ""
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):
            pid_space = Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
            pid_space += f"/{os.geteuid()}"  # another user's processes may be hidden
    pid = os.getpid()
    return LeaseHolder(job, uid, socket.gethostname(), is_injected, spawned_by, pid_space, pid, _birth_of(pid))


class PathLease:
    """A path that can't be written is used without one."""

    def __init__(self, path: Path, me: LeaseHolder) -> None:
        self._file = path / f"lease-{os.urandom(8).hex()}.json"
        self._me = me
        self._watched: dict[Path, tuple[float, float, float]] = {}  # since when; its last renewal; when that was seen
        self._wake = threading.Event()
        self._is_released = False
        self._thread = threading.Thread(target=self._renew, name="rtj-lease", daemon=True)

    def try_acquire(self) -> tuple[LeaseStatus, LeaseHolder | None]:
        """Call it again for as long as it says `WAIT`. With `GONE`, the path is ours."""
        verdict, other = self._look()
        if verdict is LeaseStatus.GONE:
            with contextlib.suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
            self._write()
            verdict, other = self._look()
            if verdict is LeaseStatus.GONE:
                self._thread.start()
            else:  # two began at once
                self._remove(self._file)
                time.sleep(random.SystemRandom().uniform(0, _GLANCE_SECONDS))
        return verdict, other

    def mark_stopping(self) -> None:
        self._me = replace(self._me, is_stopping=True)
        self._wake.set()

    def release(self) -> None:
        self._is_released = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(_LEAVE_SECONDS)  # the volume may be stuck

    def _look(self) -> tuple[LeaseStatus, LeaseHolder | None]:
        worst: tuple[LeaseStatus, LeaseHolder | None] = LeaseStatus.GONE, None
        for file in self._file.parent.glob("lease-*.json"):
            if file == self._file or (seen := self._see(file)) is None:
                continue
            verdict = lease_status(self._me, seen)
            if verdict is LeaseStatus.GONE and not (seen.is_running and seen.holder.pid == self._me.pid):
                self._remove(file)
            elif verdict > worst[0]:
                worst = verdict, seen.holder
        return worst

    def _see(self, file: Path) -> ObservedPathLease | None:
        try:
            other = plain_fields(LeaseHolder, json.loads(read_at_most(file, _MAX_LEASE_BYTES)))
        except (OSError, ValueError, AttributeError, RecursionError):
            return None
        now = time.monotonic()
        since, renewed_at, seen_at = self._watched.setdefault(file, (now, other.renewed_at, now))
        if other.renewed_at != renewed_at:
            self._watched[file] = since, other.renewed_at, (seen_at := now)
        was_renewed = seen_at > since
        age = now - seen_at if was_renewed else max(now - seen_at, time.time() - other.renewed_at)  # clocks differ
        is_near = bool(other.pid_space) and other.pid_space == self._me.pid_space
        return ObservedPathLease(
            other, _birth_of(other.pid) == other.born if is_near else None, age, now - since, was_renewed
        )

    def _renew(self) -> None:
        while True:
            self._wake.wait(RENEW_SECONDS)
            self._wake.clear()
            if self._is_released:
                self._remove(self._file)
                return
            self._write()

    def _write(self) -> None:
        content, draft = encode_record(replace(self._me, renewed_at=time.time())), self._file.with_suffix(".draft")
        try:
            draft.write_bytes(content)
            try:
                draft.replace(self._file)
            except OSError:  # an object store
                self._remove(draft)
                self._remove(self._file)
                self._file.write_bytes(content)
        except OSError:
            self._remove(draft)

    @staticmethod
    def _remove(file: Path) -> None:
        with contextlib.suppress(OSError):
            file.unlink()


def _birth_of(pid: int) -> str:
    """Empty for a process that has ended."""
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return ""
    return "" if len(status) < 20 or status[0] in (b"Z", b"X") else status[19].decode()
