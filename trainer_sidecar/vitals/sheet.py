"""The files that one process keeps for the supervisor.

The sheet is a row of numbers in mapped memory: a write costs no system call, and survives SIGKILL. Its times are
`time.monotonic()`, which all processes share. The details are rewritten while the process is quiet.
"""

from __future__ import annotations

import array
import enum
import math
import mmap
import os
import signal
from dataclasses import dataclass, fields

from trainer_sidecar.protocol.pulse import Sequence

DETAILS_SUFFIX = ".details"
CRASH_SUFFIX = ".crash"  # a traceback
DUMP_SUFFIX = ".dump"  # faulthandler's
DUMP_SIGNAL = signal.SIGURG  # ignored by default, so one that goes astray does no harm


class Standing(enum.IntEnum):
    """How sure it is that a process is a rank."""

    NONE = 0  # the sheet is yet to be filled in
    IMPORTED = 1
    TRAINS = 2
    JOINED = 3  # a process group, so its rank is the real one


class Phase(enum.IntEnum):
    UNTOLD = 0  # there is no `Training`
    STARTING = 1
    STEPPING = 2
    SAVING = 3
    ENDING = 4


@dataclass
class Sheet:
    """Each number has one writer. They are all floats, so that each is one aligned word."""

    standing: float = 0
    rank: float = 0
    born_at: float = 0
    phase: float = 0
    steps: float = 0
    first_step_at: float = 0
    stepped_at: float = 0
    saved_at: float = 0
    first_step_time: float = 0  # these two are Unix times
    last_step_time: float = 0
    world_size: float = 0  # of the largest default process group that it has had
    has_other_peers: float = 0  # see `peers.py`
    main_thread: float = 0  # as `threading.get_ident` has it
    device_fd: float = 0  # of the page of `device.Marks`, or 0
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
    def beat_at(self) -> float:
        return max(self.stepped_at, self.advanced_at)

    @property
    def is_closed(self) -> bool:
        """Whether the sampler has ended, as Python exits."""
        return bool(self.sampled_at and self.phase == Phase.ENDING and not self.sampler_tid)

    @property
    def is_detailed(self) -> bool:
        """Whether the details are of the present quiet spell."""
        return self.detailed_at > self.beat_at


@dataclass(frozen=True)
class Details:
    waiting: bool = False  # the host does. `Sheet.device_waits` is for the GPU
    sequences: tuple[Sequence, ...] = ()
    stack: str = ""
    is_synchronizing: bool = False
    is_launching: bool = False  # a compiled kernel, without ever letting go of the GIL
    awaits_workers: bool = False  # of a data loader
    has_other_work: bool = False  # than its open collectives: it waits for a thread, or one may issue more
    bystanders: tuple[int, ...] | None = None  # the threads that can't end the main one's wait; None if not looked into
    service_threads: tuple[int, ...] = ()  # of rtj and of loggers. These are kept up to date while steps come too


_NAMES = [field.name for field in fields(Sheet)]
_BYTES = 8 * len(_NAMES)


def _shared(index: int) -> property:
    def write(sheet: SharedSheet, value: float) -> None:
        sheet.numbers[index] = value

    return property(lambda sheet: sheet.numbers[index], write)


class SharedSheet(Sheet):
    """A sheet whose fields are in the file."""

    def __init__(self, path: str) -> None:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            os.write(fd, bytes(_BYTES))  # a full disk must show now, not as SIGBUS later
            self.numbers = memoryview(mmap.mmap(fd, _BYTES)).cast("d")
        finally:
            os.close(fd)


for _index, _name in enumerate(_NAMES):
    setattr(SharedSheet, _name, _shared(_index))


def read(path: str) -> Sheet | None:
    try:
        with open(path, "rb", buffering=0) as file:
            data = file.read(_BYTES)
    except OSError:
        return None
    numbers = array.array("d", data) if len(data) == _BYTES else ()
    sheet = Sheet(*numbers) if numbers and all(map(math.isfinite, numbers)) else None  # a rank's stray write is no beat
    return sheet if sheet and sheet.standing else None


def path_of_this_process(prefix: str) -> str:
    """Return `prefix-pid-start`. With the start time, a pid that is used again is another name."""
    with open("/proc/self/stat", "rb") as file:
        started = int(file.read().rpartition(b") ")[2].split()[19])
    return f"{prefix}-{os.getpid()}-{started}"
