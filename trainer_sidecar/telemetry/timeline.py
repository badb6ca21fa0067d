"""The marks of one step, and their sums. Pure.

Where marks are made: on the host, or in a GPU's queue of work.

On a GPU the host runs ahead, so only events in the stream tell how long things took. A section then lasts as long as
the device worked on it or stood idle for it. So `data` is what the loader cost the step: nothing, if it kept ahead.

Takes finished timelines, and publishes each one once its clock can be read.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from trainer_sidecar.protocol.rank_file import BUILT_IN_SECTIONS, TimedStep, TimingMetadata, Writer
from trainer_sidecar.protocol.timings import MAX_SECTIONS

DATA, FORWARD, BACKWARD, OPTIMIZER, WAITING, EXCLUDED = range(6)


class Span:
    """What some time was spent on. That may show only at its end, so `kind` can be changed after it is marked."""

    __slots__ = ("kind",)

    def __init__(self, kind: int) -> None:
        self.kind = kind


class Timeline:
    """From each stamp to the next, the rank was in a stretch and in some of the user's sections, given by place."""

    __slots__ = ("ended_at", "is_disturbed", "is_profiled", "named", "number", "spans", "stamps")

    def __init__(self, is_profiled: bool = False) -> None:
        self.is_profiled = is_profiled  # which slows it
        self.stamps: list[Any] = []
        self.spans: list[Span] = []
        self.named: list[tuple[int, ...]] = []
        self.number = 0
        self.ended_at = 0.0
        self.is_disturbed = False

    def add_up(self, gaps: Sequence[float], sections: int) -> TimedStep:
        totals = [0.0] * (EXCLUDED + 1)
        own: dict[int, float] = {}
        for seconds, span, named in zip(gaps, self.spans, self.named, strict=False):
            totals[span.kind] += seconds
            if named and span.kind < WAITING:
                for place in set(named):
                    own[place] = own.get(place, 0.0) + seconds
        values = totals[:WAITING] + [own.get(place, math.nan) for place in range(len(BUILT_IN_SECTIONS), sections)]
        is_disturbed = self.is_disturbed or self.is_profiled
        return TimedStep(self.number, self.ended_at, is_disturbed, sum(totals[:EXCLUDED]), tuple(values))


class Clock(Protocol):
    seconds_per_mark: float  # a rough cost to the host, all told

    def stamp(self) -> Any: ...

    def follow(self) -> None:
        """Call this on the training thread, where it uses the stream that it computes on."""

    def gaps(self, stamps: Sequence[Any]) -> list[float] | None:
        """Return the seconds from each stamp to the next, or None until they are known. Never waits."""

    def release(self, stamps: Sequence[Any]) -> None: ...


class HostClock:
    seconds_per_mark = 4e-6

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.stamp = now

    def follow(self) -> None:
        pass

    def gaps(self, stamps: Sequence[float]) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(stamps)]

    def release(self, stamps: Sequence[float]) -> None:
        pass


class DeviceClock:
    """`cuda` is `torch.cuda`. Nothing here may be called while a CUDA graph is captured."""

    seconds_per_mark = 15e-6

    def __init__(self, cuda: Any, device: int) -> None:
        self._cuda = cuda
        self.device = device
        self._stream = cuda.current_stream(device)
        self._pool: list[Any] = []

    def stamp(self) -> Any:
        event = self._pool.pop() if self._pool else self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def follow(self) -> None:
        self._stream = self._cuda.current_stream(self.device)

    def gaps(self, stamps: Sequence[Any]) -> list[float] | None:
        # The last one nearly always decides, but the script may have changed streams on the way.
        if not all(event.query() for event in reversed(stamps)):
            return None
        return [max(0.0, earlier.elapsed_time(later)) / 1000 for earlier, later in itertools.pairwise(stamps)]

    def release(self, stamps: Sequence[Any]) -> None:
        self._pool += stamps


_MAX_UNREAD = 64  # steps that the host is ahead of the device
_SECONDS_PER_TIMELINE = 150e-6  # its hooks and sums, which run from cold caches
_FREE_SECONDS = 100e-6  # what timing may cost in any step,
_FREE_SHARE = 0.001  # or this share of a longer one
_LEAST_SHARE = 1 / 50
_STEPS_IN_A_REPORT = 16  # enough for its medians
_GOLDEN_RATIO = 0.6180339887498949


class TimingPublisher:
    def __init__(self) -> None:
        self.notes = TimingMetadata()
        self.report_seconds = 0.0  # if known
        self._writer: Writer | None = None
        self._unread: deque[tuple[Clock, Timeline]] = deque()
        self._share = self._needed_share = 1.0
        self._has_complained = False

    def open(self, path: str) -> None:
        self._writer = Writer(path)
        if self.notes != TimingMetadata():
            self._writer.note(self.notes)

    def close(self) -> None:
        self._unread.clear()
        if self._writer:
            self._writer.withdraw()
        self._writer = None

    def unread(self) -> list[Timeline]:
        return [timeline for _, timeline in self._unread]

    def update_metadata(self, **changes: Any) -> None:
        self.notes = dataclasses.replace(self.notes, **changes)
        if self._writer:
            self._writer.note(self.notes)

    def section_index(self, name: str) -> int | None:
        if name not in self.notes.sections:
            if len(self.notes.sections) == MAX_SECTIONS:
                if not self._has_complained:
                    print_warning(f"section {name!r} and any further ones are not timed: {MAX_SECTIONS} is the most")
                self._has_complained = True
                return None
            self.update_metadata(sections=(*self.notes.sections, name))
        return self.notes.sections.index(name)

    def wants(self, step: int) -> bool:
        """Where steps are short or marks many, some are timed. Ranks pick the same, in step with no period."""
        return step * _GOLDEN_RATIO % 1 < self._share and len(self._unread) < _MAX_UNREAD

    def add(self, clock: Clock, timeline: Timeline) -> None:
        self._unread.append((clock, timeline))

    def publish(self) -> None:
        while self._unread and self._writer:
            clock, timeline = self._unread[0]
            if (gaps := clock.gaps(timeline.stamps)) is None:
                return
            self._unread.popleft()
            clock.release(timeline.stamps)
            step = timeline.add_up(gaps, len(self.notes.sections))
            self._writer.add(step)
            # An evaluation makes many marks, which say nothing of the steps to come.
            marks = sum(span.kind != EXCLUDED for span in timeline.spans)
            cost = _SECONDS_PER_TIMELINE + marks * clock.seconds_per_mark
            allowed = max(_FREE_SECONDS, _FREE_SHARE * step.seconds)
            needed = _STEPS_IN_A_REPORT * step.seconds / self.report_seconds if self.report_seconds else 1.0
            self._needed_share = min(1.0, max(needed, self._needed_share / 2))  # one short step says little
            self._share = max(_LEAST_SHARE, min(self._needed_share, allowed / max(cost, allowed)))


def print_warning(message: str) -> None:
    print(f"rtj: {message}", file=sys.stderr)
