"""Cuts the ranks' timed steps into intervals.

Intervals end at whole multiples of their length after the first step. That step ends everywhere at once, so pods cut
at nearly the same steps without a common clock.

A report of scores, as lines of the job's log.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import median
from typing import Generic, TypeVar

from trainer_sidecar.protocol.rank_file import BUILT_IN_SECTIONS, Reader, TimedStep, TimingMetadata
from trainer_sidecar.protocol.timings import MAX_SECTIONS, Kernel, RankScore, RankTimings, Scores, Timings
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, encode
from trainer_sidecar.supervisor.monitor.ranks import TorchProcess, ranks_among

_MAX_STEPS = 1024  # of a rank in one interval: the newest
_DISTURBED_STEPS_THAT_DO = 3  # if every step saves or evaluates
_SLACK_SECONDS = 0.01  # for ranks to note a step that ended just in time
_MAX_BYTES = MAX_MESSAGE_BYTES // 2  # the rest is for log tails and stacks


_Value = TypeVar("_Value")


class _News(Generic[_Value]):
    """Something that a rank notes now and then, and that goes into the interval of that step alone."""

    def __init__(self) -> None:
        self._unreported: deque[tuple[int, _Value]] = deque(maxlen=8)
        self._newest_step = 0

    def note(self, step: int, value: _Value) -> None:
        if value and step != self._newest_step:
            self._newest_step = step
            self._unreported.append((step, value))

    def take(self, last_step: int) -> _Value | None:
        value = None
        while self._unreported and self._unreported[0][0] <= last_step:
            value = self._unreported.popleft()[1]
        return value


class _Source:
    """One rank's steps that are in no interval yet."""

    def __init__(self, path: str) -> None:
        self.reader = Reader(path)
        self.steps: deque[TimedStep] = deque(maxlen=_MAX_STEPS)
        self.notes = TimingMetadata()
        self._kernels: _News[tuple[Kernel, ...]] = _News()
        self._forwarded: _News[dict[str, float]] = _News()

    def read(self, earlier_steps: int) -> bool:
        """Say whether the rank is timed."""
        new = self.reader.new_steps()
        for step in new or ():
            if self.steps and step.number + earlier_steps <= self.steps[-1].number:  # `Training` has begun to count
                self.steps.clear()
            self.steps.append(step._replace(number=step.number + earlier_steps) if earlier_steps else step)
        self.notes = notes = self.reader.notes()  # after the steps, so that it names all their sections
        self._kernels.note(notes.kernels_step + earlier_steps, notes.kernels)
        self._forwarded.note(notes.forwarded_step + earlier_steps, notes.forwarded)
        return new is not None

    def report(self, rank: int, steps: Sequence[TimedStep], last_step: int) -> RankTimings:
        sections = {}
        for place, name in enumerate(self.notes.sections[:MAX_SECTIONS]):
            if known := [step.sections[place] for step in steps if math.isfinite(step.sections[place])]:
                sections[name] = _typical(known)
        sections |= list((self._forwarded.take(last_step) or {}).items())[: MAX_SECTIONS - len(sections)]
        kernels = self._kernels.take(last_step) or ()
        compute = _typical([sum(step.sections[: len(BUILT_IN_SECTIONS)]) for step in steps])
        return RankTimings(rank, len(steps), _typical([step.seconds for step in steps]), compute, sections, kernels)


class TimingAggregator:
    def __init__(self) -> None:
        self.newest: Timings | None = None
        self._sources: dict[str, _Source] = {}
        self._looked_until = 0.0

    def advance(self, members: Collection[TorchProcess], now: float, seconds: float) -> float:
        """Return when the next interval can be cut."""
        ranks = self._read(members)
        if not seconds > 0:
            self.newest = None
            for _, source in ranks:
                source.steps.clear()
        elif ranks:
            origin = min((each.record.first_step_at for each in members if each.record.first_step_at), default=now)
            end = origin + (now - origin) // seconds * seconds
            if end > self._looked_until:
                self._looked_until = end
                self.newest = self._cut(ranks, end) or self.newest
            return end + seconds + _SLACK_SECONDS
        return math.inf

    def _read(self, members: Collection[TorchProcess]) -> list[tuple[int, _Source]]:
        earlier: Counter[tuple[int, int]] = Counter()  # a shell may have run other scripts as this rank
        for member in members:
            earlier[member.slot, member.rank] += 0 if member.alive else int(member.record.steps)
        ranks = sorted(ranks_among(members), key=lambda member: member.rank)
        self._sources = {each.path: self._sources.get(each.path) or _Source(each.path) for each in ranks}
        return [
            (each.rank, self._sources[each.path])
            for each in ranks
            if self._sources[each.path].read(earlier[each.slot, each.rank])
        ]

    def _cut(self, ranks: Sequence[tuple[int, _Source]], end: float) -> Timings | None:
        """Return None, and so lengthen the interval, unless every rank has something to show."""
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
        unreliable_reason = next(
            (source.notes.unreliable_reason for _, source in ranks if source.notes.unreliable_reason), ""
        )
        return fit(Timings(first, last, tuple(reports), unreliable_reason))


def fit(timings: Timings) -> Timings:
    """Shed the least of the kernels, and then the last of the sections, until the report is small enough."""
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
    calm = [step for step in steps if not step.is_disturbed]
    return calm or (steps if len(steps) >= _DISTURBED_STEPS_THAT_DO else [])


def _typical(values: Sequence[float]) -> float:
    middle = median(values)
    return round(middle, 7) if math.isfinite(middle) else 0.0


def format_scores(scores: Scores) -> list[str]:
    lists = (("worst", scores.worst), ("best", scores.best))
    return [f"{name} scores: {'; '.join(map(_describe, ranks))}" for name, ranks in lists if ranks]


def _describe(score: RankScore) -> str:
    values = (("relative", score.relative), ("individual", score.individual))
    known = ", ".join(f"{name} {value:.2f}" for name, value in values if value is not None)
    return f"rank {score.rank} on {score.node} in {score.section}: {known}"
