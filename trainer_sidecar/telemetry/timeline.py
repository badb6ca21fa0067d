"""The marks of one timed step, the clocks that make them, and the publisher that turns them into a `TimedStep`.

On a GPU the host runs ahead, so only events in the stream tell how long things took. They are read later, with no
synchronisation. A section then lasts as long as the device worked on it or stood idle for it. So `data` is what the
loader cost the step, which is nothing if the loader kept ahead.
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

from trainer_sidecar.protocol.telemetry_file import BUILT_IN_SECTIONS, TelemetryFile, TimedStep, TimingMetadata
from trainer_sidecar.protocol.timings import MAX_SECTIONS

DATA, FORWARD, BACKWARD, OPTIMIZER, WAITING, EXCLUDED = range(6)

_MAX_PENDING = 64  # timed steps that the host may be ahead of the device
_STEPS_PER_REPORT = 16  # enough for a report's medians
_STEP_COST_IN_MARKS = 10  # a timed step's hooks and sums take about 150 µs, as much as ten CUDA events
_LEAST_SHARE = 1 / 50  # so that a rank notices when its steps have become long
_GOLDEN_RATIO = 0.6180339887498949


def print_warning(message: str) -> None:
    print(f"rtj: {message}", file=sys.stderr)


class Span:
    """What the time after a mark was spent on. That may show only at the span's end, so `kind` can be changed."""

    __slots__ = ("kind",)

    def __init__(self, kind: int) -> None:
        self.kind = kind


class Timeline:
    """One step. From `stamps[i]` to `stamps[i + 1]`, the rank was in `spans[i]` and in the sections `named[i]`."""

    __slots__ = ("ended_at", "is_disturbed", "is_profiled", "named", "number", "spans", "stamps")

    def __init__(self, is_profiled: bool = False) -> None:
        self.is_profiled = is_profiled  # by CUPTI, which slows the step
        self.stamps: list[Any] = []
        self.spans: list[Span] = []
        self.named: list[tuple[int, ...]] = []  # the user's, as indices into `TimingMetadata.sections`
        self.number = 0
        self.ended_at = 0.0
        self.is_disturbed = False

    def add_up(self, durations: Sequence[float], section_count: int) -> TimedStep:
        totals = [0.0] * (EXCLUDED + 1)
        by_index: dict[int, float] = {}
        for seconds, span, named in zip(durations, self.spans, self.named, strict=False):
            totals[span.kind] += seconds
            if named and span.kind < WAITING:
                for index in set(named):
                    by_index[index] = by_index.get(index, 0.0) + seconds
        users = [by_index.get(index, math.nan) for index in range(len(BUILT_IN_SECTIONS), section_count)]
        is_disturbed = self.is_disturbed or self.is_profiled
        return TimedStep(self.number, self.ended_at, is_disturbed, sum(totals[:EXCLUDED]), (*totals[:WAITING], *users))


class Clock(Protocol):
    max_marks_per_second: int  # as many as take about 0.15% of the host's time

    def stamp(self) -> Any: ...

    def use_current_stream(self) -> None:
        """Call this on the training thread, at a point where its current stream is the one that it computes on."""

    def durations(self, stamps: Sequence[Any]) -> list[float] | None:
        """Return the seconds from each stamp to the next, or None until they are known. Never waits."""

    def release(self, stamps: Sequence[Any]) -> None:
        """Take back stamps that have been read, to be used again."""


class HostClock:
    max_marks_per_second = 400  # at about 4 µs each

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.stamp = now

    def use_current_stream(self) -> None:
        pass

    def durations(self, stamps: Sequence[float]) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(stamps)]

    def release(self, stamps: Sequence[float]) -> None:
        pass


class DeviceClock:
    """Its stamps are CUDA events. `cuda` is `torch.cuda`. No method may be called while a CUDA graph is captured."""

    max_marks_per_second = 100  # at about 15 µs each

    def __init__(self, cuda: Any, device: int) -> None:
        self._cuda = cuda
        self.device = device
        self._stream = cuda.current_stream(device)
        self._pool: list[Any] = []

    def stamp(self) -> Any:
        event = self._pool.pop() if self._pool else self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def use_current_stream(self) -> None:
        self._stream = self._cuda.current_stream(self.device)

    def durations(self, stamps: Sequence[Any]) -> list[float] | None:
        # The last event nearly always decides, but the script may have changed streams on the way.
        if not all(event.query() for event in reversed(stamps)):
            return None
        return [max(0.0, earlier.elapsed_time(later)) / 1000 for earlier, later in itertools.pairwise(stamps)]

    def release(self, stamps: Sequence[Any]) -> None:
        self._pool += stamps


class TimingPublisher:
    """Chooses the steps to time, and writes each finished timeline to the telemetry file once its clock can be read."""

    def __init__(self) -> None:
        self.metadata = TimingMetadata()
        self.report_seconds = 0.0  # 0 if it is not known
        self._file: TelemetryFile | None = None
        self._pending: deque[tuple[Clock, Timeline]] = deque()
        self._share = 1.0  # of the steps, that are timed
        self._has_warned_of_sections = False

    def open(self, file: TelemetryFile) -> None:
        self._file = file
        file.publish(self.metadata)
        file.set_timed(True)

    def close(self) -> None:
        self._pending.clear()
        if self._file:
            self._file.set_timed(False)
        self._file = None

    def pending(self) -> list[Timeline]:
        return [timeline for _, timeline in self._pending]

    def update_metadata(self, **changes: Any) -> None:
        self.metadata = dataclasses.replace(self.metadata, **changes)
        if self._file:
            self._file.publish(self.metadata)

    def register_section(self, name: str) -> int | None:
        """Return the index of the section, which is added if it is new. Return None if there are too many."""
        if name not in self.metadata.sections:
            if len(self.metadata.sections) == MAX_SECTIONS:
                if not self._has_warned_of_sections:
                    print_warning(f"section {name!r} and any further ones are not timed: the limit is {MAX_SECTIONS}")
                self._has_warned_of_sections = True
                return None
            self.update_metadata(sections=(*self.metadata.sections, name))
        return self.metadata.sections.index(name)

    def should_time(self, step: int) -> bool:
        """With the golden ratio, all ranks choose the same steps, and the choice matches no period of the script's."""
        return step * _GOLDEN_RATIO % 1 < self._share and len(self._pending) < _MAX_PENDING

    def add(self, clock: Clock, timeline: Timeline) -> None:
        self._pending.append((clock, timeline))

    def publish_ready(self) -> None:
        while self._pending and self._file:
            clock, timeline = self._pending[0]
            if (durations := clock.durations(timeline.stamps)) is None:
                return
            self._pending.popleft()
            clock.release(timeline.stamps)
            step = timeline.add_up(durations, len(self.metadata.sections))
            self._file.add_timed_step(step)
            self._update_share(clock, timeline, step.seconds)

    def _update_share(self, clock: Clock, timeline: Timeline, step_seconds: float) -> None:
        """Aim at `_STEPS_PER_REPORT` timed steps in each report, within the clock's `max_marks_per_second`."""
        marks = sum(span.kind != EXCLUDED for span in timeline.spans)  # an evaluation's say nothing of later steps
        steps_per_second = clock.max_marks_per_second / (marks + _STEP_COST_IN_MARKS)
        if self.report_seconds:
            steps_per_second = min(steps_per_second, _STEPS_PER_REPORT / self.report_seconds)
        # The share falls by half at most, since one short step says little.
        self._share = min(1.0, max(steps_per_second * step_seconds, self._share / 2, _LEAST_SHARE))
