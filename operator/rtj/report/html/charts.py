"""The geometry of the page's SVG charts: the axes, the timeline of steps, pods and incidents, and the heat map.

Positions are in percent, so that a chart stretches with the window while its text does not. The heat map has one path
for each shade, which keeps thousands of cells small.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rtj.api.history import NO_SCORE, ScoreFrame
from rtj.api.status import IncidentKind
from rtj.api.stragglers import Score, lowest
from rtj.report.html import formats
from rtj.report.html.formats import DAY
from rtj.report.html.record import KIND_NAMES, JobRecord, NumberedIncident, count_kind
from rtj.text import duration

_TICK_SECONDS = [
    *(unit * factor for unit in (1, 60) for factor in (1, 2, 3, 5, 10, 15, 20, 30)),
    *(3600 * factor for factor in (1, 2, 3, 4, 6, 8, 12, 24, 48, 72, 96)),
]
_WEEK = 7 * DAY

_MAX_INCIDENT_LINES = 20  # more would hide the curve

SHADES = ("under 0.3", "0.3 to 0.5", "0.5 to 0.7", "0.7 to 0.8", "0.8 to 0.9", "0.9 to 1")
_FLOORS = (30, 50, 70, 80, 90)  # the lowest percent of each shade but the first
_COLUMNS = 1000
_NARROWEST = 3  # columns; a narrower frame would be invisible
_MAX_LOW_SCORES = 5
_MAX_RANKS_WITH_SEPARATORS = 32


class ChartWidth(NamedTuple):
    """A wide or a narrow layout. The page has ticks and marks for both, and its style sheet shows one set."""

    name: str
    most_ticks: int
    mark_gap: float  # the percent of the width that a mark needs when this layout is at its narrowest


WIDTHS = (ChartWidth("wide", 8, 3.6), ChartWidth("narrow", 3, 10.0))


class Tick(NamedTuple):
    place: float
    label: str


@dataclass(frozen=True)
class Scale:
    """Maps values from `low` to `high` onto 0 to 100 percent."""

    low: float
    high: float

    def place(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.0
        return round(100 * min(max(share, 0.0), 1.0), 2)

    def height(self, value: float) -> float:
        """Return the position from the top, as SVG counts it."""
        return round(100 - self.place(value), 2)


def time_ticks(scale: Scale, most: int) -> list[Tick]:
    """Return at most `most` ticks at round times."""
    lengths = itertools.chain(_TICK_SECONDS, (_WEEK * 2**power for power in itertools.count()))
    every = next(each for each in lengths if scale.high // each - math.ceil(scale.low / each) < most)
    times = range(math.ceil(scale.low / every) * every, int(scale.high) + 1, every)
    return [Tick(scale.place(time), _time_label(time, every)) for time in times]


def count_axis(low: int, high: int, most: int) -> tuple[Scale, list[Tick]]:
    """Return a scale from one round number to another that covers `low` to `high`, and its ticks."""
    strides = (factor * 10**power for power in itertools.count() for factor in (1, 2, 5))
    every = next(each for each in strides if math.ceil(high / each) - low // each <= most)
    bottom = low // every * every
    top = max(math.ceil(high / every) * every, bottom + every)
    scale = Scale(bottom, top)
    return scale, [Tick(scale.height(value), _count_label(value, every)) for value in range(bottom, top + 1, every)]


def rank_ticks(ranks: int, most: int) -> list[Tick]:
    """Return the ticks of the heat map, with rank 0 at the top."""
    every = next(2**power for power in itertools.count() if ranks <= most * 2**power)
    return [Tick(Scale(0, ranks).place(rank + 0.5), f"{rank}") for rank in range(0, ranks, every)]


def _time_label(time: int, every: int) -> str:
    if time % DAY == 0:
        return formats.day(time)
    return formats.clock(time, "%H:%M" if every >= 60 else "%H:%M:%S")


def _count_label(value: int, every: int) -> str:
    return f"{value // 10**6:,}M" if value and every >= 10**6 else f"{value:,}"


class Curve(NamedTuple):
    line: str  # path data, in a box of 100 by 100
    area: str
    ticks: list[Tick]


class IncidentMark(NamedTuple):
    """The mark of one incident, or of several that are too close to draw apart."""

    place: float
    size: int
    anchor: str
    title: str


class Lane(NamedTuple):
    """The row of marks for one kind of incident."""

    kind: IncidentKind
    name: str
    marks: dict[str, list[IncidentMark]]  # by the name of the width


class IncidentLine(NamedTuple):
    """A vertical line through the charts at an incident's time."""

    place: float
    kind: IncidentKind


@dataclass(frozen=True)
class TimelineChart:
    steps: Curve | None
    pods: Curve | None
    lanes: list[Lane]
    incident_lines: list[IncidentLine]

    @property
    def has_clusters(self) -> bool:
        return any(mark.size > 1 for lane in self.lanes for marks in lane.marks.values() for mark in marks)


def timeline_of(record: JobRecord, times: Scale) -> TimelineChart:
    steps = _steps_curve(record, times)
    varies = (
        len({point.replicas for point in record.points if point.time < record.end}) > 1
    )  # a suspension counts as a change
    lanes = []
    for kind, (name, _) in KIND_NAMES.items():
        if entries := [each for each in record.entries if each.incident.kind is kind]:
            marks = {width.name: _marks(entries, times, width.mark_gap) for width in WIDTHS}
            lanes.append(Lane(kind, name.capitalize(), marks))
    lined = record.entries if len(record.entries) <= _MAX_INCIDENT_LINES else []
    incident_lines = [IncidentLine(times.place(each.incident.time), each.incident.kind) for each in lined]
    return TimelineChart(
        steps, _pods_curve(record, times) if record.points and (varies or not steps) else None, lanes, incident_lines
    )


def _steps_curve(record: JobRecord, times: Scale) -> Curve | None:
    steps = [(point.time, point.step) for point in record.points if point.step is not None]
    if len(steps) < 2:
        return None
    scale, ticks = count_axis(min(step for _, step in steps), max(step for _, step in steps), most=5)
    return _curve(((times.place(time), scale.height(step)) for time, step in steps), ticks)


def _pods_curve(record: JobRecord, times: Scale) -> Curve:
    largest = max(1, *(point.replicas for point in record.points))
    scale = Scale(0, largest)
    ends = [*(point.time for point in record.points[1:]), record.end]
    corners = (
        (times.place(time), scale.height(point.replicas))
        for point, end in zip(record.points, ends, strict=True)
        for time in (point.time, end)
    )
    return _curve(corners, [Tick(0, f"{largest:,}"), Tick(100, "0")])


def _curve(corners: Iterable[tuple[float, float]], ticks: list[Tick]) -> Curve:
    """Return the path through `corners`, without the inner points of level stretches."""
    kept: list[tuple[float, float]] = []
    for _, level in itertools.groupby(corners, key=lambda corner: corner[1]):
        first, *rest = level
        kept += [first, *rest[-1:]]
    line = "M" + " ".join(f"{x:g},{y:g}" for x, y in kept)
    return Curve(line, f"{line}V100H{kept[0][0]:g}Z", ticks)


def _marks(entries: Sequence[NumberedIncident], times: Scale, gap: float) -> list[IncidentMark]:
    groups: list[tuple[float, list[NumberedIncident]]] = []
    for entry in entries:
        place = times.place(entry.incident.time)
        if groups and place - groups[-1][0] < gap:
            groups[-1][1].append(entry)
        else:
            groups.append((place, [entry]))
    return [IncidentMark(place, len(group), group[0].anchor, _mark_title(group)) for place, group in groups]


def _mark_title(group: Sequence[NumberedIncident]) -> str:
    first, downtime = group[0], sum(each.downtime for each in group)
    what = first.explanation.title if len(group) == 1 else count_kind(len(group), first.incident.kind)
    when = f"{'at' if len(group) == 1 else 'from'} {formats.day_and_time(first.incident.time)}"
    return f"{what} {when}" + (f": {duration(downtime)} without training" if downtime else "")


class LowScore(NamedTuple):
    """A rank's lowest score, and when it had it. The times are None without a history."""

    score: Score
    value: float
    since: float | None
    until: float | None


@dataclass(frozen=True)
class HeatMap:
    ranks: int
    ranks_per_row: int
    rows: int
    paths: dict[int, str]  # by shade, the healthiest first, so that a low score is never drawn over
    ticks: list[Tick]
    columns: int = _COLUMNS

    @property
    def pixels(self) -> int:
        return min(max(24 * self.rows, 48), 384)

    @property
    def separators(self) -> range:
        """The ranks above which a line is drawn. There are none if the rows are too thin."""
        return range(1, self.ranks if self.ranks <= _MAX_RANKS_WITH_SEPARATORS else 0)


def heat_map_of(record: JobRecord, times: Scale) -> HeatMap | None:
    if not record.frames:
        return None
    largest = max(record.frames, key=lambda frame: frame.ranks)
    paths: dict[int, str] = dict.fromkeys(reversed(range(len(SHADES))), "")
    for frame, (left, right) in zip(record.frames, _extents(record, times), strict=True):
        for shade, top, bottom in _stripes(frame):
            paths[shade] += f"M{left} {top}H{right}V{bottom}H{left}"
    rows = len(largest.scores)
    drawn = {shade: path for shade, path in paths.items() if path}
    return HeatMap(largest.ranks, -(-largest.ranks // rows), rows, drawn, rank_ticks(largest.ranks, most=8))


def lowest_scores(record: JobRecord) -> list[LowScore]:
    """Return the lowest score of each of the worst ranks, the worst first."""
    lows = [LowScore(frame.worst, lowest(frame.worst), frame.since, frame.until) for frame in record.frames]
    lows += [
        LowScore(score, lowest(score), None, None) for score in record.job.status.stragglers.scores if not record.frames
    ]
    worst: dict[int, LowScore] = {}
    for low in sorted(lows, key=lambda low: low.value):
        worst.setdefault(low.score.rank, low)
    return list(worst.values())[:_MAX_LOW_SCORES]


def shade_of(percent: float) -> int:
    """Return the index in `SHADES` of a score in percent."""
    return bisect.bisect_right(_FLOORS, round(percent))


def _extents(record: JobRecord, times: Scale) -> Iterator[tuple[int, int]]:
    """Yield each frame's first and last column. A frame covers the time before it, so only missing ones leave gaps."""
    usual = max(record.job.spec.stragglers.report_seconds, _usual_gap(record.frames))
    previous = None
    for frame in record.frames:
        start = previous if previous is not None and frame.since - previous <= 2 * usual else frame.since - usual
        left, right = (round(times.place(time) * _COLUMNS / 100) for time in (start, frame.until))
        right = max(right, _NARROWEST)
        yield min(left, right - _NARROWEST), right
        previous = frame.until


def _usual_gap(frames: Sequence[ScoreFrame]) -> float:
    gaps = [later.since - earlier.until for earlier, later in itertools.pairwise(frames)]
    return statistics.median_low(gaps) if len(gaps) > 2 else 0.0


def _stripes(frame: ScoreFrame) -> Iterator[tuple[int, int, int]]:
    """Yield the shade, the first rank and the end rank of each run of rows that have the same shade."""
    bands, band = len(frame.scores), 0
    for shade, alike in itertools.groupby(None if each == NO_SCORE else shade_of(each) for each in frame.scores):
        first, band = band, band + len(list(alike))
        if shade is not None:
            yield shade, -(-first * frame.ranks // bands), -(-band * frame.ranks // bands)
