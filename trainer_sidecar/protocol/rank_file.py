"""The files that one process keeps for the supervisor.

The sheet is a row of numbers in mapped memory: a write costs no system call, and survives SIGKILL. Its times are
`time.monotonic()`, which all processes share. The details are rewritten while the process is quiet.

The files through which a rank hands its timings to the supervisor.

The ring is in mapped memory: a count, then the newest steps as rows of floats. The notes hold what changes seldom.
"""

from __future__ import annotations

import array
import contextlib
import enum
import math
import mmap
import os
import signal
import struct
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from trainer_sidecar.bounded_read import read_at_most
from trainer_sidecar.protocol.heartbeat import CollectiveCounts
from trainer_sidecar.protocol.timings import MAX_SECTIONS, Kernel
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, ProtocolError, decode, encode

DETAILS_SUFFIX = ".details"
CRASH_SUFFIX = ".crash"  # a traceback
DUMP_SUFFIX = ".dump"  # faulthandler's
DUMP_SIGNAL = signal.SIGURG  # ignored by default, so one that goes astray does no harm


class RankEvidence(enum.IntEnum):
    """How sure it is that a process is a rank."""

    NONE = 0  # the sheet is yet to be filled in
    IMPORTED = 1
    TRAINS = 2
    JOINED = 3  # a process group, so its rank is the real one


class LoopPhase(enum.IntEnum):
    NO_SESSION = 0  # there is no `Training`
    STARTING = 1
    STEPPING = 2
    SAVING = 3
    ENDING = 4


@dataclass
class HeartbeatRecord:
    """Each number has one writer. They are all floats, so that each is one aligned word."""

    evidence: float = 0
    rank: float = 0
    created_at: float = 0
    phase: float = 0
    steps: float = 0
    first_step_at: float = 0
    stepped_at: float = 0
    pause_ended_at: float = 0
    first_step_time: float = 0  # these two are Unix times
    last_step_time: float = 0
    world_size: float = 0  # of the largest default process group that it has had
    has_other_peers: float = 0  # see `peers.py`
    main_thread: float = 0  # as `threading.get_ident` has it
    gpu_page_fd: float = 0  # of the page of `device.Marks`, or 0
    timeout_seconds: float = 0  # the longest that the script has set for collectives
    exit_code: float = 0  # with which the script has failed
    # The sampler's.
    socket_bytes: float = 0  # counted only while the process is quiet
    sampler_tid: float = 0
    dump_fd: float = 0  # 0 where faulthandler is not listening
    sampled_at: float = 0
    detailed_at: float = 0
    advances: float = 0  # how many samples found a beat that is no step
    advanced_at: float = 0
    device_waits: float = 0  # whether the last sample found collectives unfinished on a GPU

    @property
    def progress_at(self) -> float:
        return max(self.stepped_at, self.advanced_at)

    @property
    def is_closed(self) -> bool:
        """Whether the sampler has ended, as Python exits."""
        return bool(self.sampled_at and self.phase == LoopPhase.ENDING and not self.sampler_tid)

    @property
    def is_detailed(self) -> bool:
        """Whether the details are of the present quiet spell."""
        return self.detailed_at > self.progress_at


@dataclass(frozen=True)
class StallDetails:
    waiting: bool = False  # the host does. `Sheet.device_waits` is for the GPU
    sequences: tuple[CollectiveCounts, ...] = ()
    stack: str = ""
    is_synchronizing: bool = False
    is_launching: bool = False  # a compiled kernel, without ever letting go of the GIL
    awaits_workers: bool = False  # of a data loader
    has_other_work: bool = False  # than its open collectives: it waits for a thread, or one may issue more
    unrelated_tids: tuple[int, ...] | None = (
        None  # the threads that can't end the main one's wait; None if not looked into
    )
    service_tids: tuple[int, ...] = ()  # of rtj and of loggers. These are kept up to date while steps come too


_NAMES = [field.name for field in fields(HeartbeatRecord)]
_HEARTBEAT_BYTES = 8 * len(_NAMES)


def _shared(index: int) -> property:
    def write(record: MappedHeartbeatRecord, value: float) -> None:
        record.numbers[index] = value

    return property(lambda record: record.numbers[index], write)


class MappedHeartbeatRecord(HeartbeatRecord):
    """A sheet whose fields are in the file."""

    def __init__(self, path: str) -> None:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            os.write(fd, bytes(_HEARTBEAT_BYTES))  # a full disk must show now, not as SIGBUS later
            self.numbers = memoryview(mmap.mmap(fd, _HEARTBEAT_BYTES)).cast("d")
        finally:
            os.close(fd)


for _index, _name in enumerate(_NAMES):
    setattr(MappedHeartbeatRecord, _name, _shared(_index))


def read_heartbeat(path: str) -> HeartbeatRecord | None:
    try:
        with open(path, "rb", buffering=0) as file:
            data = file.read(_HEARTBEAT_BYTES)
    except OSError:
        return None
    numbers = array.array("d", data) if len(data) == _HEARTBEAT_BYTES else ()
    record = (
        HeartbeatRecord(*numbers) if numbers and all(map(math.isfinite, numbers)) else None
    )  # a rank's stray write is no beat
    return record if record and record.evidence else None


def path_of_this_process(prefix: str) -> str:
    """Return `prefix-pid-start`. With the start time, a pid that is used again is another name."""
    with open("/proc/self/stat", "rb") as file:
        started = int(file.read().rpartition(b") ")[2].split()[19])
    return f"{prefix}-{os.getpid()}-{started}"


RING_SUFFIX = ".ring"
NOTES_SUFFIX = ".notes"
BUILT_IN_SECTIONS = ("data", "forward", "backward", "optimizer")

_ROWS = 256
_ROWS_IN_FLUX = 16  # the oldest, which the rank may overwrite while they are read
_COUNT = struct.Struct("d")
_ROW = struct.Struct(f"{4 + MAX_SECTIONS}d")
_BYTES = _COUNT.size + _ROWS * _ROW.size


class TimedStep(NamedTuple):
    number: int
    ended_at: float  # `time.monotonic()`
    is_disturbed: bool  # by a save or an evaluation. That time is left out, but not what prepared for it
    seconds: float
    sections: tuple[float, ...]  # in the order of `Notes.sections`; NaN for one that did not run


@dataclass(frozen=True)
class TimingMetadata:
    sections: tuple[str, ...] = BUILT_IN_SECTIONS
    unreliable_reason: str = ""
    kernels: tuple[Kernel, ...] = ()
    kernels_step: int = 0  # during which they were noted
    forwarded: dict[str, float] = field(default_factory=dict)  # the sections of the script's own NVRx
    forwarded_step: int = 0


class Writer:
    def __init__(self, path: str) -> None:
        self._path = path
        self._count = 0
        fd = os.open(path + RING_SUFFIX, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            if os.write(fd, bytes(_BYTES)) < _BYTES:  # a full disk must show now, not as SIGBUS later
                raise OSError(f"no room for {path}{RING_SUFFIX}")
            self._memory = mmap.mmap(fd, _BYTES)
        finally:
            os.close(fd)
        self._published = memoryview(self._memory).cast("d")  # unlike `pack_into`, this stores in one go

    def add(self, step: TimedStep) -> None:
        padding = (math.nan,) * (MAX_SECTIONS - len(step.sections))
        _ROW.pack_into(self._memory, _offset(self._count), *step[:4], *step.sections, *padding)
        self._count += 1
        self._published[0] = self._count

    def note(self, notes: TimingMetadata) -> None:
        with open(self._path + NOTES_SUFFIX + ".new", "wb") as file:
            file.write(encode(notes))
        os.replace(self._path + NOTES_SUFFIX + ".new", self._path + NOTES_SUFFIX)

    def withdraw(self) -> None:
        """Tell the supervisor not to wait for more steps."""
        with contextlib.suppress(OSError):
            os.unlink(self._path + RING_SUFFIX)


class Reader:
    def __init__(self, path: str) -> None:
        self._path = path
        self._count = 0
        self._notes, self._encoded_notes = TimingMetadata(), b""

    def new_steps(self) -> list[TimedStep] | None:
        """Return None if the rank is not timed."""
        try:
            with open(self._path + RING_SUFFIX, "rb", buffering=0) as file:
                data = file.read(_BYTES)
        except OSError:
            return None
        # A rank that corrupts its own memory must not take the supervisor with it.
        if len(data) < _BYTES or not 0 <= (published := _COUNT.unpack_from(data)[0]) < math.inf:
            return None
        count = int(published)
        first, self._count = max(self._count, count - _ROWS + _ROWS_IN_FLUX), count
        rows = (_ROW.unpack_from(data, _offset(index)) for index in range(first, count))
        sound = (row for row in rows if all(map(math.isfinite, row[:4])))
        return [TimedStep(int(row[0]), row[1], bool(row[2]), row[3], row[4:]) for row in sound]

    def notes(self) -> TimingMetadata:
        with contextlib.suppress(OSError, ProtocolError):
            if (encoded := read_at_most(self._path + NOTES_SUFFIX, MAX_MESSAGE_BYTES)) != self._encoded_notes:
                self._notes, self._encoded_notes = decode(encoded, TimingMetadata), encoded
        return self._notes


def _offset(index: int) -> int:
    return _COUNT.size + index % _ROWS * _ROW.size
