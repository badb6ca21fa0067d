"""Decides which ranks are persistently slow, from one report of their compute times after another.

A low score in a single report means little: pauses and uneven batches cause those all the time. `StragglerDetector`
keeps a short `history` of each section, names a rank only if its slowness lasts and exceeds the noise, and has `causes`
explain it. `SuspectHysteresis` keeps the verdict from flapping. `replay` runs the detector over recorded steps, for
`rtj stragglers`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median, median_low

from rtj.policy.assessment import SlowRank, SlowReason, StragglerVerdict, Thresholds
from rtj.policy.stragglers.causes import SlownessPattern
from rtj.policy.stragglers.history import WINDOW_REPORTS, RankHistory, SectionHistory

WHOLE_STEP = "step"
"""The section that stands for the whole step, as in recorded steps."""
MIN_STEPS = 3
_MIN_STEPS_IN_TWO_REPORTS = 6
_FEW_REPORTS = 7
_MAX_SECTIONS = 16
# A section that takes 3 ms instead of 1 ms has a bad score, and costs a step of 1 s nothing.
_MIN_SHARE_OF_STEP = 0.1
_MAX_MARGIN = -math.log(0.7) / 2
_MIN_MARGIN = 0.01
_SWAP_SHARE_OF_UNCERTAINTY = 0.5
_MIN_LAG_TO_KEEP = 1.1
_REPORT_SECONDS = 10.0
_MIN_REPORTS = 12

RecordedStep = Mapping[int, tuple[str, float]]
"""Each rank's node and compute seconds."""


@dataclass(frozen=True, slots=True)
class RankInterval:
    """One rank's steps in one interval, without saves and evaluation."""

    node: str
    steps: int
    seconds: Mapping[str, float]
    """The median compute time of each section, without the waits for other ranks."""
    total_seconds: float | None = None
    """The compute time of a step, if that is not the sum of the sections because they overlap."""
    whole_seconds: float | None = None
    """The median of the steps' whole compute time, which is steadier than any section's."""


class StragglerDetector:
    """Takes reports and gives a verdict. Its state is a few dozen numbers per rank and section.

    Keep an instance for as long as each rank number does the same work: across restarts and swaps, but not resizes.
    """

    def __init__(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        self._sections: dict[str, SectionHistory] = {}
        self._whole = SectionHistory(self._margin)
        self._newest: Mapping[int, RankInterval] = {}
        self._totals: dict[int, float] = {}
        self._reports = 0

    def set_thresholds(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        for section in (*self._sections.values(), self._whole):
            section.margin = self._margin

    def observe(self, reports: Mapping[int, RankInterval]) -> None:
        """Take one interval's reports, by rank. They should cover the same steps."""
        timings: dict[str, dict[int, tuple[str, int, float]]] = {}
        for rank, report in reports.items():
            for name, seconds in report.seconds.items():
                if report.steps > 0 and 0 <= seconds < math.inf:
                    timings.setdefault(name, {})[rank] = report.node, report.steps, seconds
        if not timings:
            return
        self._reports += 1
        self._totals |= {rank: each.total_seconds or sum(each.seconds.values()) for rank, each in reports.items()}
        for section in (*self._sections.values(), self._whole):
            section.forget_before(self._reports - WINDOW_REPORTS)
        self._sections = {name: section for name, section in self._sections.items() if section.ranks}
        for name, by_rank in timings.items():
            if name not in self._sections and len(self._sections) < _MAX_SECTIONS:
                self._sections[name] = SectionHistory(self._margin)
            if name in self._sections:
                self._sections[name].add(self._reports, by_rank)
        self._newest = reports
        wholes = {rank: (each.node, each.steps, each.whole_seconds or 0.0) for rank, each in reports.items()}
        if all(0 < seconds < math.inf for _, _, seconds in wholes.values()):
            self._whole.add(self._reports, wholes)

    def verdict(self) -> StragglerVerdict:
        """Return each slow rank once: as a suspect if any section says so, and with its costliest section."""
        found = [
            slow
            for name, section in self._sections.items()
            for slow in _SectionAnalysis(name, section, self._thresholds).slow_ranks()
            if self._is_significant(slow, section)
        ]
        found.sort(key=lambda slow: (slow.rank, slow.reason.suspects_node, slow.lost_seconds))
        by_rank = {slow.rank: slow for slow in found}
        for slow in self._slowed_as_a_whole():
            if slow.rank not in by_rank or not by_rank[slow.rank].reason.blames_node:
                by_rank[slow.rank] = slow
        named = [by_rank[rank] for rank in sorted(by_rank)]
        return StragglerVerdict(
            suspects=tuple(slow for slow in named if slow.reason.suspects_node),
            workload=tuple(slow for slow in named if not slow.reason.suspects_node),
        )

    @property
    def _margin(self) -> float:
        """The difference of levels that counts as a change: half of the more sensitive threshold's."""
        highest = max(self._thresholds.relative or 0, self._thresholds.individual or 0)
        return min(_MAX_MARGIN, max(_MIN_MARGIN, -math.log(highest) / 2)) if highest else _MAX_MARGIN

    def _slowed_as_a_whole(self) -> Iterator[SlowRank]:
        """A slow node slows every section, which shows in their sum before any of them proves it."""
        if not any(history.slowdown or history.on_previous_node for history in self._whole.ranks.values()):
            return
        for slow in _SectionAnalysis(WHOLE_STEP, self._whole, self._thresholds).slow_ranks():
            if slow.reason.blames_node and self._is_significant(slow, self._whole):
                yield replace(slow, section=self._lagging_section(slow.rank), is_of_whole_step=True)

    def _lagging_section(self, rank: int) -> str:
        own = self._newest[rank].seconds if rank in self._newest else {}

        def lag(name: str) -> float:
            return own[name] - median_low(each.seconds[name] for each in self._newest.values() if name in each.seconds)

        return max(own, key=lag, default=WHOLE_STEP)

    def _is_significant(self, slow: SlowRank, section: SectionHistory) -> bool:
        """Whether the rank has reported lately, and loses a noticeable share of its step in `section`."""
        if section.ranks[slow.rank].last_report < self._reports - 1:
            return False
        return slow.lost_seconds >= self._totals[slow.rank] * _MIN_SHARE_OF_STEP * self._margin / _MAX_MARGIN


class _SectionAnalysis:
    """Finds the slow ranks of one section, as of the newest report."""

    def __init__(self, name: str, section: SectionHistory, thresholds: Thresholds) -> None:
        self._name, self._section, self._thresholds = name, section, thresholds
        self._ranks = section.ranks
        self._nodes = {rank: history.node for rank, history in self._ranks.items()}
        self._lasting = {rank for rank, history in self._ranks.items() if section.has_lasting_slowdown(history)}
        self._levels = {rank: median_low(self._evidence(rank)) for rank in self._ranks}
        self._fastest = min(self._levels.values())

    def slow_ranks(self) -> Iterator[SlowRank]:
        arrivals = self._slowed_by_their_new_node()
        changed = self._slower_than_before() | dict.fromkeys(arrivals, SlowReason.STAYS_WITH_NODE)
        for rank, reason in (self._slower_than_others() | changed).items():
            history = self._ranks[rank]
            relative, individual = self._relative(rank), arrivals.get(rank) or self._individual(rank)
            seconds = math.exp(self._levels[rank] + self._section.drift)
            lost = seconds * (1 - (individual if rank in changed else relative))
            yield SlowRank(rank, history.node, self._name, reason, relative, individual, lost)

    def _slower_than_before(self) -> dict[int, SlowReason]:
        ranks = [rank for rank in self._lasting if _is_under(self._individual(rank), self._thresholds.individual)]
        if not ranks:
            return {}
        changes = {
            rank: median_low(history.slowdown or [history.recent[-1]]) - history.usual
            for rank, history in self._ranks.items()
        }
        return SlownessPattern(changes, self._nodes, self._section.margin).explain_changes(ranks)

    def _slowed_by_their_new_node(self) -> dict[int, float]:
        """Return the remaining share of speed of each rank that got slower on a node whose old rank got faster.

        This reads the result of a swap test. Few ranks are tested, so a smaller margin for noise is enough.
        """
        section, threshold = self._section, max(self._thresholds.relative or 0, self._thresholds.individual or 0)
        moved = {rank: each for rank, each in self._ranks.items() if each.on_previous_node and len(each.recent) > 1}
        changes = {rank: median_low(each.recent) - median(each.on_previous_node) for rank, each in moved.items()}
        relieved: dict[str | None, int] = {}
        for rank in sorted(moved, key=changes.__getitem__):
            relieved.setdefault(moved[rank].previous_node, rank)
        arrivals = {}
        for rank, history in moved.items():
            if (other := relieved.get(history.node)) is None or min(changes[rank], -changes[other]) < section.margin:
                continue
            samples = history.recent, history.on_previous_node, moved[other].recent, moved[other].on_previous_node
            uncertainty = _SWAP_SHARE_OF_UNCERTAINTY * math.hypot(*map(section.uncertainty, samples))
            floor = median(history.on_previous_node) + section.margin
            evidence = changes[rank] - changes[other]
            if (
                evidence > uncertainty
                and math.exp(-evidence / 2) < threshold
                and max(list(history.recent)[-2:]) > floor
            ):
                arrivals[rank] = math.exp(-changes[rank])
        return arrivals

    def _slower_than_others(self) -> dict[int, SlowReason]:
        threshold = self._thresholds.relative
        uncertainties = {
            rank: self._section.uncertainty(self._evidence(rank))
            for rank in self._ranks
            if _is_under(self._relative(rank), threshold) and (rank in self._lasting or self._has_stayed_slow(rank))
        }
        # The fastest rank's level is as uncertain as this one's.
        uncertainties = {
            rank: uncertainty
            for rank, uncertainty in uncertainties.items()
            if self._levels[rank] - self._fastest > 1.5 * uncertainty
        }
        if not (uncertainties and threshold):
            return {}
        pattern = SlownessPattern(self._levels, self._nodes, max(_MIN_MARGIN, -math.log(threshold) / 2))
        reasons = {}
        for rank, reason in pattern.explain_levels(uncertainties).items():
            if self._was_as_slow_elsewhere(rank):
                reasons[rank] = SlowReason.FOLLOWS_RANK
            elif reason is not SlowReason.STANDS_OUT or self._stands_out_steadily(
                rank, pattern.typical, uncertainties[rank]
            ):
                reasons[rank] = reason
        return reasons

    def _evidence(self, rank: int) -> Sequence[float]:
        history = self._ranks[rank]
        return history.slowdown if rank in self._lasting else history.recent

    def _relative(self, rank: int) -> float:
        return math.exp(self._fastest - self._levels[rank])

    def _individual(self, rank: int) -> float:
        """Return the rank's share of its usual speed. If the others sped up, its level rose, but it is no slower."""
        history = self._ranks[rank]
        sped_up = max(0.0, median_low(history.normal_drifts) - self._section.drift)
        return min(1.0, math.exp(history.usual - self._levels[rank] + sped_up))

    def _has_stayed_slow(self, rank: int) -> bool:
        history = self._ranks[rank]
        reports = len(history.recent)
        enough = reports >= MIN_STEPS or (reports == 2 and history.recent_steps >= _MIN_STEPS_IN_TWO_REPORTS)
        return enough and _stays_above(history, self._fastest + self._section.margin)

    def _stands_out_steadily(self, rank: int, typical: float, uncertainty: float) -> bool:
        history = self._ranks[rank]
        if self._levels[rank] - typical <= uncertainty:
            return False
        if rank in self._lasting:
            return True
        # Pauses can hit a rank several times in a row, but they differ in length. A slow device is steady.
        recent = list(history.recent)[1:] if len(history.recent) > MIN_STEPS else history.recent
        if len(recent) < _FEW_REPORTS and max(recent) - min(recent) > self._section.margin:
            return False
        is_long_enough = len(history.recent) >= min(self._section.reports_needed(history.node), WINDOW_REPORTS)
        return is_long_enough and _stays_above(history, typical + self._section.margin)

    def _was_as_slow_elsewhere(self, rank: int) -> bool:
        before = self._ranks[rank].on_previous_node
        return bool(before) and abs(self._levels[rank] - median(before)) < self._section.margin


def _stays_above(history: RankHistory, floor: float) -> bool:
    """Whether the rank was above `floor` in three reports out of four, and in one of the last two."""
    above = [level > floor for level in history.recent]
    return above.count(False) <= len(above) // 4 and any(above[-2:])


class SuspectHysteresis:
    """Keeps a suspect named while the evidence comes and goes, as it does in a noisy job, since a move takes time."""

    def __init__(self) -> None:
        self._thresholds: Thresholds | None = None
        self._named: dict[int, tuple[SlowRank, float]] = {}  # each with its largest lag behind the typical rank

    def apply(
        self, verdict: StragglerVerdict, compute: Mapping[int, float], thresholds: Thresholds
    ) -> StragglerVerdict:
        """Add earlier suspects to `verdict`, until they make up half of their lag or their work explains it."""
        if thresholds != self._thresholds:
            self._thresholds, self._named = thresholds, {}
        typical = median_low(compute.values()) if compute else 0.0
        if typical <= 0:
            return verdict
        in_verdict = {slow.rank for slow in verdict.suspects + verdict.workload}
        kept = {
            rank: (slow, lag)
            for rank, (slow, lag) in self._named.items()
            if rank not in in_verdict and lag > _MIN_LAG_TO_KEEP and compute.get(rank, 0.0) / typical > math.sqrt(lag)
        }
        named = {}
        for slow in verdict.suspects:
            lag = compute[slow.rank] / typical
            named[slow.rank] = slow, max(lag, self._named[slow.rank][1]) if slow.rank in self._named else lag
        self._named = kept | named
        return StragglerVerdict(tuple(self._named[rank][0] for rank in sorted(self._named)), verdict.workload)


def replay(steps: Sequence[RecordedStep], thresholds: Thresholds) -> StragglerVerdict:
    """Return the verdict after the last of `steps`, grouped into the reports that a running job would have sent."""
    detector = StragglerDetector(thresholds)
    for reports in _intervals(steps):
        detector.observe(reports)
    return detector.verdict()


def _intervals(steps: Sequence[RecordedStep]) -> Iterator[dict[int, RankInterval]]:
    """Group `steps` into reports. A short trace gets shorter ones, since the noise is learned across reports."""
    if not steps:
        return
    step_seconds = median(max(seconds for _, seconds in step.values()) for step in steps)
    count = int(min(len(steps), max(_MIN_REPORTS, len(steps) * step_seconds / _REPORT_SECONDS)))
    for index in range(count):
        yield _summary(steps[at] for at in range(index * len(steps) // count, (index + 1) * len(steps) // count))


def _summary(steps: Iterable[RecordedStep]) -> dict[int, RankInterval]:
    runs: dict[int, tuple[str, list[float]]] = {}
    for step in steps:
        for rank, (node, seconds) in step.items():
            if rank not in runs or runs[rank][0] != node:
                runs[rank] = node, []
            runs[rank][1].append(seconds)
    return {rank: RankInterval(node, len(times), {WHOLE_STEP: median(times)}) for rank, (node, times) in runs.items()}


def _is_under(score: float | None, threshold: float | None) -> bool:
    return score is not None and threshold is not None and score < threshold
