"""A file by which rank 0 shows that it is training on a path. It needs no locks, and lapses when it isn't renewed."""

from __future__ import annotations

import contextlib
import enum
import json
import os
import random
import socket
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from trainer_sidecar.checkpoint import owners
from trainer_sidecar.reading import read_at_most

RENEW_SECONDS = 3.0
LAPSE_SECONDS = 15.0
_LAST_LAPSE_SECONDS = 30.0  # a last save keeps the volume busy
_PATIENCE_SECONDS = 60.0  # for the ranks of a deleted job to get their signal
_GLANCE_SECONDS = 0.2  # a lease that is gone again by then was another start's first move
_LEAVE_SECONDS = 1.0
_MAX_BYTES = 1 << 16


@dataclass(frozen=True)
class Holder:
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


class Verdict(enum.IntEnum):
    GONE = 0
    WAIT = 1
    IN_USE = 2


@dataclass(frozen=True)
class Sighting:
    """What a start knows of another's lease."""

    holder: Holder
    is_running: bool | None  # None if the process can't be seen from here
    age: float  # of its last renewal
    watched_seconds: float
    was_renewed: bool  # while it was watched


def judge(me: Holder, seen: Sighting) -> Verdict:
    other = seen.holder
    is_my_process = (other.host, other.pid_space, other.pid, other.born) == (me.host, me.pid_space, me.pid, me.born)
    if is_my_process or (me.uid and me.uid == other.uid):  # an earlier attempt's saves are fenced
        return Verdict.GONE
    if me.spawned_by and (other.spawned_by, other.pid_space) == (me.spawned_by, me.pid_space):
        return Verdict.GONE
    lapse = 2 * RENEW_SECONDS if me.host == other.host else LAPSE_SECONDS  # as for a pod that replaces its namesake
    if seen.is_running is False or (
        not seen.is_running and seen.age > (_LAST_LAPSE_SECONDS if other.is_stopping else lapse)
    ):
        return Verdict.GONE
    if other.is_stopping:
        return Verdict.WAIT
    if me.job and me.job == other.job:
        return Verdict.WAIT if seen.watched_seconds < _PATIENCE_SECONDS else Verdict.GONE
    if me.is_injected and other.is_injected and me.host == other.host:
        return Verdict.GONE
    is_alive = seen.was_renewed or (seen.is_running and seen.watched_seconds > _GLANCE_SECONDS)
    return Verdict.IN_USE if is_alive else Verdict.WAIT


def this_process(job: str, uid: str, is_injected: bool, spawned_by: int = 0) -> Holder:
    pid_space = ""
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):
            pid_space = Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
            pid_space += f"/{os.geteuid()}"  # another user's processes may be hidden
    pid = os.getpid()
    return Holder(job, uid, socket.gethostname(), is_injected, spawned_by, pid_space, pid, _birth_of(pid))


class Lease:
    """A path that can't be written is used without one."""

    def __init__(self, path: Path, me: Holder) -> None:
        self._file = path / f"lease-{os.urandom(8).hex()}.json"
        self._me = me
        self._watched: dict[Path, tuple[float, float, float]] = {}  # since when; its last renewal; when that was seen
        self._wake = threading.Event()
        self._is_released = False
        self._thread = threading.Thread(target=self._renew, name="rtj-lease", daemon=True)

    def try_to_take(self) -> tuple[Verdict, Holder | None]:
        """Call it again for as long as it says `WAIT`. With `GONE`, the path is ours."""
        verdict, other = self._look()
        if verdict is Verdict.GONE:
            with contextlib.suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
            self._write()
            verdict, other = self._look()
            if verdict is Verdict.GONE:
                self._thread.start()
            else:  # two began at once
                self._remove(self._file)
                time.sleep(random.SystemRandom().uniform(0, _GLANCE_SECONDS))
        return verdict, other

    def say_stopping(self) -> None:
        self._me = replace(self._me, is_stopping=True)
        self._wake.set()

    def release(self) -> None:
        self._is_released = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(_LEAVE_SECONDS)  # the volume may be stuck

    def _look(self) -> tuple[Verdict, Holder | None]:
        worst: tuple[Verdict, Holder | None] = Verdict.GONE, None
        for file in self._file.parent.glob("lease-*.json"):
            if file == self._file or (seen := self._see(file)) is None:
                continue
            verdict = judge(self._me, seen)
            if verdict is Verdict.GONE and not (seen.is_running and seen.holder.pid == self._me.pid):
                self._remove(file)
            elif verdict > worst[0]:
                worst = verdict, seen.holder
        return worst

    def _see(self, file: Path) -> Sighting | None:
        try:
            other = owners.plain_fields(Holder, json.loads(read_at_most(file, _MAX_BYTES)))
        except (OSError, ValueError, AttributeError, RecursionError):
            return None
        now = time.monotonic()
        since, renewed_at, seen_at = self._watched.setdefault(file, (now, other.renewed_at, now))
        if other.renewed_at != renewed_at:
            self._watched[file] = since, other.renewed_at, (seen_at := now)
        was_renewed = seen_at > since
        age = now - seen_at if was_renewed else max(now - seen_at, time.time() - other.renewed_at)  # clocks differ
        is_near = bool(other.pid_space) and other.pid_space == self._me.pid_space
        return Sighting(other, _birth_of(other.pid) == other.born if is_near else None, age, now - since, was_renewed)

    def _renew(self) -> None:
        while True:
            self._wake.wait(RENEW_SECONDS)
            self._wake.clear()
            if self._is_released:
                self._remove(self._file)
                return
            self._write()

    def _write(self) -> None:
        content, draft = owners.encode(replace(self._me, renewed_at=time.time())), self._file.with_suffix(".draft")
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
