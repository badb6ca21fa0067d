"""The telemetry file: the one mapped file in which a process publishes its telemetry for the supervisor.

A write to mapped memory costs no system call, wakes nobody and survives SIGKILL, so a rank can write at every step, and
the supervisor still knows the last step of a rank that has died. The file has three parts:

- The `HeartbeatRecord`: a row of numbers that are overwritten in place.
- Two rings of rows: the steps that training sessions have finished, and the steps whose sections were timed.
- One slot for each kind of message that changes seldom, such as `StallDetails`. A checksum exposes a torn read.

The file is in the rank's own memory, so the reader trusts nothing in it. Two things can't live in this file:
faulthandler's dump, which needs a descriptor, and the page that a GPU writes to, which the driver must pin.
"""

from __future__ import annotations

import binascii
import contextlib
import enum
import math
import mmap
import os
import signal
import struct
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from trainer_sidecar import procfs
from trainer_sidecar.protocol.heartbeat import CollectiveCounts
from trainer_sidecar.protocol.profiling import Trace
from trainer_sidecar.protocol.rank import Stepped
from trainer_sidecar.protocol.timings import MAX_SECTIONS, Kernel
from trainer_sidecar.protocol.wire import ProtocolError, decode, encode

DUMP_SUFFIX = ".dump"  # of faulthandler's file, which lies beside the telemetry file
DUMP_SIGNAL = signal.SIGURG  # ignored by default, so one that goes astray does no harm
GPU_PAGE_NAME = "rtj-device"
BUILT_IN_SECTIONS = ("data", "forward", "backward", "optimizer")

_Message = TypeVar("_Message")


class RankCertainty(enum.IntEnum):
    """How sure it is that a process is a rank."""

    NONE = 0  # the record has not been filled in yet
    IMPORTED = 1  # it has imported torch
    TRAINS = 2  # it has run an optimizer or begun a training session
    JOINED = 3  # it has joined a process group, so its rank number is the real one


class LoopPhase(enum.IntEnum):
    NO_SESSION = 0  # the steps are the optimizer's
    STARTING = 1
    STEPPING = 2
    SAVING = 3  # or any other announced pause
    ENDING = 4


@dataclass
class HeartbeatRecord:
    """A process's counters. Each is a float, and so one aligned word, and has one thread that writes it.

    Fields that end in `_at` are `time.monotonic()`, which all processes share. Those in `_time` are Unix times.
    """

    evidence: float = 0
    rank: float = 0
    created_at: float = 0
    phase: float = 0
    steps: float = 0  # finished by this process: its sessions' if it has had any, and otherwise its optimizers'
    first_step_at: float = 0
    stepped_at: float = 0
    pause_ended_at: float = 0
    first_step_time: float = 0
    last_step_time: float = 0
    world_size: float = 0  # of the largest default process group that it has had
    has_other_peers: float = 0  # it works with other pods without a process group that reaches them
    main_thread: float = 0  # as `threading.get_ident` has it
    gpu_page_fd: float = 0  # see `GpuPosition`; 0 if there is none
    timeout_seconds: float = 0  # the longest that the script has set for collectives
    exit_code: float = 0  # with which the script has failed
    # The sampler thread writes the rest.
    socket_bytes: float = 0  # counted only during a stall
    sampler_tid: float = 0
    dump_fd: float = 0  # 0 if faulthandler is not listening
    sampled_at: float = 0
    detailed_at: float = 0  # when `StallDetails` were last brought up to date
    advances: float = 0  # how many samples found progress other than a step, such as a finished collective
    advanced_at: float = 0
    device_waits: float = 0  # whether the last sample found unfinished collectives on a GPU

    @property
    def progress_at(self) -> float:
        return max(self.stepped_at, self.advanced_at)

    @property
    def is_closed(self) -> bool:
        """Whether the sampler has ended, as it does when Python exits."""
        return bool(self.sampled_at and self.phase == LoopPhase.ENDING and not self.sampler_tid)

    @property
    def is_detailed(self) -> bool:
        """Whether the published `StallDetails` describe the present stall."""
        return self.detailed_at > self.progress_at


class TimedStep(NamedTuple):
    number: int
    ended_at: float  # `time.monotonic()`
    is_disturbed: bool  # by a save or an evaluation, whose own time is left out, but not that of preparing for it
    seconds: float
    sections: tuple[float, ...]  # in the order of `TimingMetadata.sections`; NaN for one that did not run


@dataclass(frozen=True)
class StallDetails:
    """Where a stalled process stands, as its sampler sees it."""

    waiting: bool = False  # the host waits for another rank. `HeartbeatRecord.device_waits` is for the GPU
    sequences: tuple[CollectiveCounts, ...] = ()
    stack: str = ""
    is_synchronizing: bool = False
    is_launching: bool = False  # a compiled kernel, without ever releasing the GIL
    awaits_workers: bool = False  # of a data loader
    has_other_work: bool = False  # besides its open collectives: it waits for a thread, or a thread may issue more
    unrelated_tids: tuple[int, ...] | None = None  # threads that can't end the main thread's wait; None if not known
    service_tids: tuple[int, ...] = ()  # rtj's and loggers' threads, which are kept up to date outside stalls too


@dataclass(frozen=True)
class TimingMetadata:
    """What is needed to read the `TimedStep`s, and the newest measurements by CUPTI and NVRx."""

    sections: tuple[str, ...] = BUILT_IN_SECTIONS
    unreliable_reason: str = ""
    kernels: tuple[Kernel, ...] = ()
    kernels_step: int = 0  # the step during which they were published
    forwarded: dict[str, float] = field(default_factory=dict)  # the sections of the script's own NVRx
    forwarded_step: int = 0


@dataclass(frozen=True)
class CrashTraceback:
    text: str = ""


@dataclass(frozen=True)
class RecentTraces:
    traces: tuple[Trace, ...] = ()


@dataclass(frozen=True)
class MissingPatches:
    """The targets in `telemetry/patches.py` that the process could not patch."""

    torch_version: str = ""
    targets: tuple[str, ...] = ()


# The layout.

_FIELDS = [each.name for each in fields(HeartbeatRecord)]
_HEARTBEAT = struct.Struct(f"{len(_FIELDS)}d")
_COUNT = struct.Struct("d")
_RING_ROWS = 256
_RING_CLOSED = -1
_SLOT_HEADER = struct.Struct("II")  # the message's length and CRC-32
_SLOT_READ_TRIES = 3


class _Ring(NamedTuple):
    """The count of all rows written so far, followed by the newest rows."""

    offset: int
    row: struct.Struct

    @property
    def size(self) -> int:
        return _COUNT.size + _RING_ROWS * self.row.size

    def position_of(self, index: int) -> int:
        return _COUNT.size + index % _RING_ROWS * self.row.size


_SESSION_STEPS = _Ring(_HEARTBEAT.size, struct.Struct("5d"))
_TIMED_STEPS = _Ring(_SESSION_STEPS.offset + _SESSION_STEPS.size, struct.Struct(f"{4 + MAX_SECTIONS}d"))
_SLOTS_OFFSET = _TIMED_STEPS.offset + _TIMED_STEPS.size
_SLOT_BYTES = 56 * 1024  # enough for the longest traceback, with every character escaped
_SLOTS: tuple[type, ...] = (StallDetails, TimingMetadata, CrashTraceback, RecentTraces, MissingPatches)
FILE_BYTES = _SLOTS_OFFSET + len(_SLOTS) * _SLOT_BYTES


def _slot_offset(kind: type) -> int:
    return _SLOTS_OFFSET + _SLOTS.index(kind) * _SLOT_BYTES


def path_of_this_process(prefix: str) -> str:
    """Return `prefix-pid-start`. With the start time in it, a pid that is used again gives another name."""
    if (stat := procfs.read_stat()) is None:
        raise OSError("/proc/self/stat can't be read")
    return f"{prefix}-{os.getpid()}-{stat.start_ticks}"


# The rank's side.


def create_file(path: str, flags: int) -> int:
    """Return a descriptor of a new file. Any user can write to the folder, so what is at `path` is never opened."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)  # a process keeps its file's name across an `exec`
    return os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o644)


class _MappedHeartbeatRecord(HeartbeatRecord):
    """A record whose fields are properties that read and write the file."""

    def __init__(self, words: memoryview[Any]) -> None:
        self.words = words


def _mapped_field(index: int) -> property:
    def write(record: _MappedHeartbeatRecord, value: float) -> None:
        record.words[index] = value

    return property(lambda record: record.words[index], write)


for _index, _name in enumerate(_FIELDS):
    setattr(_MappedHeartbeatRecord, _name, _mapped_field(_index))


class TelemetryFile:
    """Creates the file and writes to it. Raises `OSError` if it can't be created."""

    def __init__(self, path: str) -> None:
        self.path = path
        fd = create_file(path, os.O_RDWR)
        try:
            if os.write(fd, bytes(FILE_BYTES)) < FILE_BYTES:  # a full disk must show now, not as SIGBUS later
                raise OSError(f"there is no room for {path}")
            self._memory = mmap.mmap(fd, FILE_BYTES)
        finally:
            os.close(fd)
        self._words: memoryview[Any] = memoryview(self._memory).cast("d")  # unlike `pack_into`, it stores whole words
        self.record: HeartbeatRecord = _MappedHeartbeatRecord(self._words)
        self.set_timed(False)

    def add_session_step(self, session: int, step: Stepped) -> None:
        self._append(_SESSION_STEPS, session, step.step, step.seconds, step.saving_seconds, step.time)

    def set_timed(self, is_timed: bool) -> None:
        """Empty the ring of timed steps, and say whether the supervisor should wait for rows in it."""
        self._words[_TIMED_STEPS.offset // _COUNT.size] = 0 if is_timed else _RING_CLOSED

    def add_timed_step(self, step: TimedStep) -> None:
        self._append(_TIMED_STEPS, *step[:4], *step.sections, *(math.nan,) * (MAX_SECTIONS - len(step.sections)))

    def publish(self, message: object) -> None:
        """Replace the message of this type. Raises `ValueError` if it is too long for its slot."""
        line, offset = encode(message), _slot_offset(type(message))
        content = _SLOT_HEADER.pack(len(line), binascii.crc32(line)) + line
        if len(content) > _SLOT_BYTES:
            raise ValueError(f"{type(message).__name__} takes {len(content)} bytes, and the limit is {_SLOT_BYTES}")
        self._memory[offset : offset + len(content)] = content

    def _append(self, ring: _Ring, *values: float) -> None:
        word = ring.offset // _COUNT.size
        count = int(self._words[word])
        ring.row.pack_into(self._memory, ring.offset + ring.position_of(count), *values)
        self._words[word] = count + 1


# The supervisor's side.


def read_heartbeat(path: str) -> HeartbeatRecord | None:
    """Return the record, or None if the file is missing, not filled in yet, or damaged."""
    if not (data := _read_exactly(path, 0, _HEARTBEAT.size)):
        return None
    record = HeartbeatRecord(*(numbers := _HEARTBEAT.unpack(data)))
    return record if record.evidence and all(map(math.isfinite, numbers)) else None


def read_message(path: str, kind: type[_Message]) -> _Message | None:
    """Return the newest message of this type, or None if there is none, or if it is damaged."""
    offset = _slot_offset(kind)
    for _ in range(_SLOT_READ_TRIES):  # the rank may be writing it
        header = _read_exactly(path, offset, _SLOT_HEADER.size)
        length, checksum = _SLOT_HEADER.unpack(header) if header else (0, 0)
        if not 0 < length <= _SLOT_BYTES:
            break
        if binascii.crc32(line := _read_exactly(path, offset + _SLOT_HEADER.size, length)) == checksum:
            with contextlib.suppress(ProtocolError):
                return decode(line, kind)
    return None


class StepReader:
    """Reads a file's rings. Each call returns the rows that were added since the last call, or the newest of them."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._counts = {_SESSION_STEPS: 0, _TIMED_STEPS: 0}

    def new_session_steps(self, session: int) -> list[Stepped]:
        rows = self._new_rows(_SESSION_STEPS) or ()
        valid = (row for row in rows if row[0] == session and all(0 <= each < 2**53 for each in row))
        return [Stepped(int(row[1]), *row[2:]) for row in valid]

    def new_timed_steps(self) -> list[TimedStep] | None:
        """Return None if the process is not timed."""
        if (rows := self._new_rows(_TIMED_STEPS)) is None:
            return None
        valid = (row for row in rows if all(map(math.isfinite, row[:4])))
        return [TimedStep(int(row[0]), row[1], bool(row[2]), row[3], row[4:]) for row in valid]

    def _new_rows(self, ring: _Ring) -> list[tuple[float, ...]] | None:
        """Rows are whole if they were counted before the ring was read, and not overwritten until after that."""
        count = self._read_count(ring)
        data = _read_exactly(self._path, ring.offset, ring.size)
        later_count = self._read_count(ring)
        if count is None or later_count is None or not data:
            return None
        oldest_whole = max(count, later_count) + 1 - _RING_ROWS  # one more row may be half written
        first, self._counts[ring] = max(self._counts[ring], oldest_whole), count
        return [ring.row.unpack_from(data, ring.position_of(index)) for index in range(first, count)]

    def _read_count(self, ring: _Ring) -> int | None:
        data = _read_exactly(self._path, ring.offset, _COUNT.size)
        return int(count) if data and 0 <= (count := _COUNT.unpack(data)[0]) < math.inf else None


def _read_exactly(path: str, offset: int, size: int) -> bytes:
    """Return no bytes unless all are there."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)  # opening a FIFO would wait for a writer
        try:
            data = os.pread(fd, size, offset)
        finally:
            os.close(fd)
    except (OSError, ValueError):
        return b""
    return data if len(data) == size else b""


# The GPU's page.


class GpuPosition(NamedTuple):
    """The words of the page that `telemetry.cuda.GpuMarks` maps.

    The host writes the first word of each pair, and the GPU repeats it in the second when it gets there.
    """

    steps_queued: int = 0
    steps_done: int = 0
    checks_queued: int = 0
    checks_done: int = 0
    is_in_wait: int = 0

    @property
    def is_behind(self) -> bool:
        return self.steps_queued != self.steps_done or self.checks_queued != self.checks_done


_GPU_PAGE = struct.Struct(f"{len(GpuPosition._fields)}I")


def read_gpu_position(pid: int, fd: int) -> GpuPosition | None:
    path = f"/proc/{pid}/fd/{fd}"
    with contextlib.suppress(OSError, struct.error):
        if GPU_PAGE_NAME in os.readlink(path):  # the script may have closed the descriptor, and opened a pipe
            with open(path, "rb", buffering=0) as page:
                return GpuPosition(*_GPU_PAGE.unpack(page.read(_GPU_PAGE.size)))
    return None
