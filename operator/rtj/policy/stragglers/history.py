"""The recent times of one section on all ranks, and whether a rank's slowdown in it is persistent.

Times are stored as *levels*: the logarithm of the seconds, less the job's *drift*, which is how much the typical rank's
time has changed. So a difference of levels is a ratio of times, and a slowdown of all ranks changes no level.

A *slowdown* is a run of reports in which a rank is above its usual level. It counts as persistent once it is longer
than the slowdowns that have ended by themselves on other nodes, and too large to be noise.
"""

import math
from array import array
from collections import deque
from collections.abc import Iterable, Mapping, MutableSequence, Sequence
from itertools import chain, pairwise
from statistics import median, median_low

WINDOW_REPORTS = 32
_USUAL_REPORTS = 16
_MIN_SLOWDOWN_REPORTS = 2
_MIN_SLOWDOWN_STEPS = 5
_ENDED_SLOWDOWN_REPORTS = 4 * WINDOW_REPORTS
_SHORTEST_SECONDS = 1e-6
# Thousands of ranks are tested at every report, and the noise is itself only an estimate.
_SIGMAS = 6.0
# For standard normal noise: the median absolute deviation, and the upper quartile of the distance between two draws.
_MEDIAN_DEVIATION = 0.674
_UPPER_QUARTILE_JUMP = 1.627


def _window(values: Sequence[float] = ()) -> MutableSequence[float]:
    """Return an array, since a deque for each section of each rank would take six times the memory."""
    return array("d", values)


def _push(window: MutableSequence[float], value: float, length: int) -> None:
    window.append(value)
    del window[:-length]


class RankHistory:
    """One rank's levels: all `recent` ones, the `normal` ones whose median is `usual`, and the current `slowdown`."""

    def __init__(self, node: str) -> None:
        self.node = node
        self.last_report = 0
        self.recent = _window()
        self.recent_steps = 0
        self.normal = _window()
        self.usual = 0.0
        self.slowdown = _window()
        self.slowdown_steps = 0
        self.normal_drifts = _window()
        self.previous_node: str | None = None
        self.on_previous_node: Sequence[float] = ()
        self._had_good_report = False

    def add(self, level: float, steps: int, drift: float, margin: float) -> Sequence[float]:
        """Add a report's level. If that ends a slowdown, return the slowdown's levels."""
        _push(self.recent, level, WINDOW_REPORTS)
        self.recent_steps += steps
        has_past = len(self.recent) > 2 or bool(self.on_previous_node)
        if has_past and level - self.usual > margin:
            _push(self.slowdown, level, 2 * WINDOW_REPORTS)
            self.slowdown_steps += steps
            self._had_good_report = False
            return ()
        if self.slowdown and self._may_ignore_good_report(margin):
            self._had_good_report = True
            return ()
        ended = self._end_slowdown() if self.slowdown else ()
        if len(self.recent) == 2 and not self.on_previous_node:  # drop the first report, which includes warm-up
            del self.normal[:]
            del self.normal_drifts[:]
        _push(self.normal, level, _USUAL_REPORTS)
        _push(self.normal_drifts, drift, _USUAL_REPORTS)
        self.usual = median(self.normal)
        return ended

    def move(self, node: str) -> None:
        """Move the rank to `node`. Its levels on the old node become the baseline for the new one."""
        left, self.node = self.node, node
        if self.recent:
            slowdown = self._end_slowdown()
            self.previous_node, self.on_previous_node = left, slowdown if len(slowdown) > 1 else list(self.recent)
            self.normal = _window(self.on_previous_node[-_USUAL_REPORTS:])
            self.usual = median(self.normal)
            del self.recent[:]
            self.recent_steps = 0

    def _may_ignore_good_report(self, margin: float) -> bool:
        """One good report in five does not end a slowdown."""
        before = list(self.recent)[-5:-1]
        return (
            not self._had_good_report
            and len(self.slowdown) >= 4
            and all(level - self.usual > margin for level in before)
        )

    def _end_slowdown(self) -> list[float]:
        ended = list(self.slowdown)
        del self.slowdown[:]
        self.slowdown_steps, self._had_good_report = 0, False
        return ended


class SectionHistory:
    """All ranks' histories in one section, with the job's drift and noise."""

    def __init__(self, margin: float) -> None:
        """Levels that are less than `margin` apart count as equal."""
        self.margin = margin
        self.ranks: dict[int, RankHistory] = {}
        self.drift = 0.0
        self._noise = 0.0
        self._jumps: deque[float] = deque(maxlen=_USUAL_REPORTS)
        self._ended: deque[list[tuple[str, int]]] = deque(maxlen=_ENDED_SLOWDOWN_REPORTS)
        self._longest_ended: list[tuple[str, int]] = []

    def add(self, report: int, timings: Mapping[int, tuple[str, int, float]]) -> None:
        """Add report number `report`. `timings` has each rank's node, number of steps and median seconds."""
        logs = {}
        for rank, (node, _, seconds) in timings.items():
            history = self.ranks.get(rank) or self.ranks.setdefault(rank, RankHistory(node))
            if history.node != node:
                history.move(node)
            history.last_report = report
            logs[rank] = math.log(max(seconds, _SHORTEST_SECONDS))
        if changes := [log - self.ranks[rank].usual for rank, log in logs.items() if self.ranks[rank].normal]:
            # Leave out outliers: slow ranks would bias a plain median, and the bias would add up over the reports.
            middle, reach = median_low(changes), max(self.margin, 3 * self._noise)
            self.drift = median(change for change in changes if abs(change - middle) <= reach)
        levels = [(self.ranks[rank], log - self.drift, timings[rank][1]) for rank, log in logs.items()]

        if jumps := sorted(abs(level - history.recent[-1]) for history, level, _ in levels if history.recent):
            self._jumps.append(jumps[len(jumps) * 3 // 4])
            self._noise = median(self._jumps) / _UPPER_QUARTILE_JUMP
        margin, ended_now = max(self.margin, self._noise), []
        for history, level, steps in levels:
            usual, known_from = history.usual, len(history.normal)
            ended = history.add(level, steps, self.drift, margin)
            # A slowdown that barely passed the margin says nothing about how long real ones last.
            if ended and median(ended) - usual > max(1.5 * margin, 3 * self._noise / math.sqrt(known_from)):
                ended_now.append((history.node, min(len(ended), WINDOW_REPORTS)))
        self._ended.append(_longest_of_two_nodes(ended_now))
        self._longest_ended = _longest_of_two_nodes(chain.from_iterable(self._ended))

    def forget_before(self, report: int) -> None:
        self.ranks = {rank: history for rank, history in self.ranks.items() if history.last_report >= report}

    def reports_needed(self, node: str) -> int:
        """Return how many reports a slowdown on `node` must last. Only other nodes' ended slowdowns raise that."""
        longest = next((length for other, length in self._longest_ended if other != node), 0)
        return _MIN_SLOWDOWN_REPORTS + longest * 3 // 2

    def has_lasting_slowdown(self, history: RankHistory) -> bool:
        if history.slowdown_steps < _MIN_SLOWDOWN_STEPS or len(history.slowdown) < self.reports_needed(history.node):
            return False
        uncertainty = math.hypot(self.uncertainty(history.slowdown), self.uncertainty(history.normal))
        return median_low(history.slowdown) - history.usual > uncertainty

    def uncertainty(self, levels: Sequence[float]) -> float:
        """Return how far noise could have moved the median of one rank's `levels`."""
        own = 0.0
        if len(levels) > 2:
            centre = median(levels)
            own = median(abs(level - centre) for level in levels) / _MEDIAN_DEVIATION
            own = max(own, median_low(abs(after - before) for before, after in pairwise(levels)))
        return _SIGMAS * max(self._noise, own) / math.sqrt(len(levels))


def _longest_of_two_nodes(slowdowns: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    """Return the longest slowdown of each of two nodes, so that every node has another's to compare with."""
    longest: dict[str, int] = {}
    for node, length in sorted(slowdowns, key=lambda slowdown: -slowdown[1]):
        longest.setdefault(node, length)
    return list(longest.items())[:2]
