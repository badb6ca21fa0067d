"""Groups the ranks' timed steps into intervals, and reduces each interval to the medians that the operator scores.

Intervals end at whole multiples of their length after the first step. That step ends on all ranks at once, so pods cut
at nearly the same steps without a common clock.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import median
from typing import Generic, TypeVar

from trainer_sidecar.protocol.telemetry_file import (
    BUILT_IN_SECTIONS,
    StepReader,
    TimedStep,
    TimingMetadata,
    read_message,
)
from trainer_sidecar.protocol.timings import MAX_SECTIONS, Kernel, RankScore, RankTimings, Scores, Timings
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, encode
from trainer_sidecar.supervisor.monitor.ranks import TorchProcess, ranks_among

_MAX_STEPS = 1024  # of a rank in one interval: the newest
_LEAST_DISTURBED_STEPS = 3  # that make a report, if every step saves or evaluates
_SLACK_SECONDS = 0.01  # for ranks to publish a step that ended just in time
_MAX_BYTES = MAX_MESSAGE_BYTES // 2  # the rest of a report is for log tails and stacks


_Value = TypeVar("_Value")


class _Occasional(Generic[_Value]):
    """A measurement that a rank publishes now and then, and that belongs in the interval of that step alone."""

    def __init__(self) -> None:
        self._unreported: deque[tuple[int, _Value]] = deque(maxlen=8)
        self._newest_step = 0

    def add(self, step: int, value: _Value) -> None:
        if value and step != self._newest_step:
            self._newest_step = step
            self._unreported.append((step, value))

    def take(self, last_step: int) -> _Value | None:
        value = None
        while self._unreported and self._unreported[0][0] <= last_step:
            value = self._unreported.popleft()[1]
        return value


class _RankSteps:
    """One rank's steps that are in no interval yet."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._reader = StepReader(path)
        self.steps: deque[TimedStep] = deque(maxlen=_MAX_STEPS)
        self.metadata = TimingMetadata()
        self._kernels: _Occasional[tuple[Kernel, ...]] = _Occasional()
        self._forwarded: _Occasional[dict[str, float]] = _Occasional()

    def read(self, earlier_steps: int) -> bool:
        """Read the rank's new steps, and return whether the rank is timed at all."""
        new = self._reader.new_timed_steps()
        for step in new or ():
            if self.steps and step.number + earlier_steps <= self.steps[-1].number:  # a session has begun to count
                self.steps.clear()
            self.steps.append(step._replace(number=step.number + earlier_steps) if earlier_steps else step)
        # After the steps, so that it names all their sections.
        self.metadata = metadata = read_message(self._path, TimingMetadata) or self.metadata
        self._kernels.add(metadata.kernels_step + earlier_steps, metadata.kernels)
        self._forwarded.add(metadata.forwarded_step + earlier_steps, metadata.forwarded)
        return new is not None

    def report(self, rank: int, steps: Sequence[TimedStep], last_step: int) -> RankTimings:
        sections = {}
        for index, name in enumerate(self.metadata.sections[:MAX_SECTIONS]):
            if known := [step.sections[index] for step in steps if math.isfinite(step.sections[index])]:
                sections[name] = _rounded_median(known)
        sections |= list((self._forwarded.take(last_step) or {}).items())[: MAX_SECTIONS - len(sections)]
        kernels = self._kernels.take(last_step) or ()
        compute = _rounded_median([sum(step.sections[: len(BUILT_IN_SECTIONS)]) for step in steps])
        return RankTimings(
            rank, len(steps), _rounded_median([step.seconds for step in steps]), compute, sections, kernels
        )


class TimingAggregator:
    """Collects the timed steps of a pod's ranks. `newest` is the last interval that it finished."""

    def __init__(self) -> None:
        self.newest: Timings | None = None
        self._sources: dict[str, _RankSteps] = {}
        self._last_end = 0.0

    def advance(self, processes: Collection[TorchProcess], now: float, seconds: float) -> float:
        """Read the ranks' new steps, finish an interval of `seconds` if one is due, and return when the next is."""
        ranks = self._read(processes)
        if not seconds > 0:
            self.newest = None
            for _, source in ranks:
                source.steps.clear()
        elif ranks:
            origin = min((each.record.first_step_at for each in processes if each.record.first_step_at), default=now)
            end = origin + (now - origin) // seconds * seconds
            if end > self._last_end:
                self._last_end = end
                self.newest = self._finish_interval(ranks, end) or self.newest
            return end + seconds + _SLACK_SECONDS
        return math.inf

    def _read(self, processes: Collection[TorchProcess]) -> list[tuple[int, _RankSteps]]:
        earlier: Counter[tuple[int, int]] = Counter()  # a shell may have run other scripts as this rank
        for process in processes:
            earlier[process.spawned_rank, process.rank] += 0 if process.alive else int(process.record.steps)
        ranks = sorted(ranks_among(processes), key=lambda process: process.rank)
        self._sources = {each.path: self._sources.get(each.path) or _RankSteps(each.path) for each in ranks}
        return [
            (each.rank, self._sources[each.path])
            for each in ranks
            if self._sources[each.path].read(earlier[each.spawned_rank, each.rank])
        ]

    def _finish_interval(self, ranks: Sequence[tuple[int, _RankSteps]], end: float) -> Timings | None:
        """Return the interval that ends at `end`. Return None, and so lengthen it, if a rank has no step in it."""
        taken = [[step for step in source.steps if step.ended_at <= end] for _, source in ranks]
        if not all(taken):
            return None
        last = min(steps[-1].number for steps in taken)
        for steps in taken:
            if steps[-1].number == last + 1:  # it ended just in time on this rank alone
                steps.pop()
        usable = [_usable(steps) for steps in taken]
        if not all(usable):
            return None
        reports = []
        for (rank, source), steps, counted in zip(ranks, taken, usable, strict=True):
            reports.append(source.report(rank, counted, last))
            for _ in steps:
                source.steps.popleft()
        first = min(steps[0].number for steps in taken)
        if self.newest:
            first = min(first, self.newest.last_step + 1)  # not every step is timed
        reasons = (source.metadata.unreliable_reason for _, source in ranks)
        return shrink_to_fit(Timings(first, last, tuple(reports), next(filter(None, reasons), "")))


def shrink_to_fit(timings: Timings) -> Timings:
    """Drop the lightest kernels, and then the last sections, until the timings fit a report."""
    while len(encode(timings)) > _MAX_BYTES:
        ranks = timings.ranks
        if kernels := max(len(each.kernels) for each in ranks):
            ranks = tuple(replace(each, kernels=each.kernels[: kernels * 3 // 4]) for each in ranks)
        elif sections := max(len(each.sections) for each in ranks):
            ranks = tuple(replace(each, sections=dict(list(each.sections.items())[: sections - 1])) for each in ranks)
        else:
            break
        timings = replace(timings, ranks=ranks)
    return timings


def _usable(steps: list[TimedStep]) -> list[TimedStep]:
    """Return the undisturbed steps, or else the disturbed ones if there are enough."""
    undisturbed = [step for step in steps if not step.is_disturbed]
    return undisturbed or (steps if len(steps) >= _LEAST_DISTURBED_STEPS else [])


def _rounded_median(values: Sequence[float]) -> float:
    middle = median(values)
    return round(middle, 7) if math.isfinite(middle) else 0.0


def format_scores(scores: Scores) -> list[str]:
    """Return the operator's scores as lines for the pod's log."""
    lists = (("worst", scores.worst), ("best", scores.best))
    return [f"{name} scores: {'; '.join(map(_format_score, ranks))}" for name, ranks in lists if ranks]


def _format_score(score: RankScore) -> str:
    values = (("relative", score.relative), ("individual", score.individual))
    known = ", ".join(f"{name} {value:.2f}" for name, value in values if value is not None)
    return f"rank {score.rank} on {score.node} in {score.section}: {known}"
