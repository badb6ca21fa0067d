"""The judge: reports in, a verdict out. Its state is a few dozen numbers per rank and section.

Steadies a verdict. Naming a rank takes strong evidence, which in a noisy job comes and goes; a move takes time.

Recorded steps, cut into the reports that a running job would have sent.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median, median_low

from rtj.policy.assessment import SlowRank, SlowReason, StragglerVerdict, Thresholds, is_under
from rtj.policy.stragglers.causes import SlownessPattern
from rtj.policy.stragglers.history import WINDOW_REPORTS, RankHistory, SectionHistory

WHOLE_STEP = "step"
"""The only section of a rank that has no others."""
MIN_STEPS = 3
_MIN_STEPS_IN_TWO_REPORTS = 6
_FEW_REPORTS = 7
_MAX_SECTIONS = 16
# A section that takes 3 ms instead of 1 ms has a bad score, and costs a step of 1 s nothing.
_MIN_SHARE_OF_STEP = 0.1
_MAX_MARGIN = -math.log(0.7) / 2
_MIN_MARGIN = 0.01
_SWAP_SHARE_OF_DOUBT = 0.5


@dataclass(frozen=True, slots=True)
class RankInterval:
    """One rank's steps in one interval, without saves and evaluation."""

    node: str
    steps: int
    seconds: Mapping[str, float]
    """The median compute time of each section, without the waits for other ranks."""
    total_seconds: float | None = None
    """For sections that overlap."""
    whole_seconds: float | None = None
    """The median of the steps' whole compute time, which is steadier than any section's."""


class StragglerDetector:
    """Keep one for as long as rank numbers mean the same work: across restarts and swaps, but not across sizes."""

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
        """Each slow rank is named once: as a suspect if any section says so, and for the section that costs most."""
        found = [
            slow
            for name, section in self._sections.items()
            for slow in _SectionAnalysis(name, section, self._thresholds).slow_ranks()
            if self._matters(slow, section)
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
        """Half way to the more sensitive threshold."""
        highest = max(self._thresholds.relative or 0, self._thresholds.individual or 0)
        return min(_MAX_MARGIN, max(_MIN_MARGIN, -math.log(highest) / 2)) if highest else _MAX_MARGIN

    def _slowed_as_a_whole(self) -> Iterator[SlowRank]:
        """A slow node slows every section, which shows in their sum before any of them proves it."""
        if not any(history.spell or history.on_previous_node for history in self._whole.ranks.values()):
            return
        for slow in _SectionAnalysis(WHOLE_STEP, self._whole, self._thresholds).slow_ranks():
            if slow.reason.blames_node and self._matters(slow, self._whole):
                yield replace(slow, section=self._lagging_section(slow.rank), is_of_whole_step=True)

    def _lagging_section(self, rank: int) -> str:
        own = self._newest[rank].seconds if rank in self._newest else {}

        def lag(name: str) -> float:
            return own[name] - median_low(each.seconds[name] for each in self._newest.values() if name in each.seconds)

        return max(own, key=lag, default=WHOLE_STEP)

    def _matters(self, slow: SlowRank, section: SectionHistory) -> bool:
        if section.ranks[slow.rank].last_report < self._reports - 1:
            return False
        return slow.lost_seconds >= self._totals[slow.rank] * _MIN_SHARE_OF_STEP * self._margin / _MAX_MARGIN


class _SectionAnalysis:
    """The ranks of one section, at one moment."""

    def __init__(self, name: str, section: SectionHistory, thresholds: Thresholds) -> None:
        self._name, self._section, self._thresholds = name, section, thresholds
        self._ranks = section.ranks
        self._nodes = {rank: history.node for rank, history in self._ranks.items()}
        self._lasting = {rank for rank, history in self._ranks.items() if section.has_lasting_spell(history)}
        self._levels = {rank: median_low(self._evidence(rank)) for rank in self._ranks}
        self._fastest = min(self._levels.values())

    def slow_ranks(self) -> Iterator[SlowRank]:
        arrivals = self._slowed_by_their_new_node()
        changed = self._that_got_slower() | dict.fromkeys(arrivals, SlowReason.STAYS_WITH_NODE)
        for rank, reason in (self._that_are_slower() | changed).items():
            history = self._ranks[rank]
            relative, individual = self._relative(rank), arrivals.get(rank) or self._individual(rank)
            seconds = math.exp(self._levels[rank] + self._section.pace)
            lost = seconds * (1 - (individual if rank in changed else relative))
            yield SlowRank(rank, history.node, self._name, reason, relative, individual, lost)

    def _that_got_slower(self) -> dict[int, SlowReason]:
        ranks = [rank for rank in self._lasting if is_under(self._individual(rank), self._thresholds.individual)]
        if not ranks:
            return {}
        changes = {
            rank: median_low(history.spell or [history.recent[-1]]) - history.usual
            for rank, history in self._ranks.items()
        }
        return SlownessPattern(changes, self._nodes, self._section.margin).explain_changes(ranks)

    def _slowed_by_their_new_node(self) -> dict[int, float]:
        """The swap test. Return the speed that each such rank has kept. Few ranks are tested, so less doubt will do."""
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
            doubt = _SWAP_SHARE_OF_DOUBT * math.hypot(*map(section.doubt, samples))
            floor = median(history.on_previous_node) + section.margin
            evidence = changes[rank] - changes[other]
            if evidence > doubt and math.exp(-evidence / 2) < threshold and max(list(history.recent)[-2:]) > floor:
                arrivals[rank] = math.exp(-changes[rank])
        return arrivals

    def _that_are_slower(self) -> dict[int, SlowReason]:
        threshold = self._thresholds.relative
        doubts = {
            rank: self._section.doubt(self._evidence(rank))
            for rank in self._ranks
            if is_under(self._relative(rank), threshold) and (rank in self._lasting or self._has_stayed_slow(rank))
        }
        # The fastest rank's level is as uncertain as this one's.
        doubts = {rank: doubt for rank, doubt in doubts.items() if self._levels[rank] - self._fastest > 1.5 * doubt}
        if not (doubts and threshold):
            return {}
        pattern = SlownessPattern(self._levels, self._nodes, max(_MIN_MARGIN, -math.log(threshold) / 2))
        reasons = {}
        for rank, reason in pattern.explain_levels(doubts).items():
            if self._was_as_slow_elsewhere(rank):
                reasons[rank] = SlowReason.FOLLOWS_RANK
            elif reason is not SlowReason.STANDS_OUT or self._stands_out_steadily(rank, pattern.typical, doubts[rank]):
                reasons[rank] = reason
        return reasons

    def _evidence(self, rank: int) -> Sequence[float]:
        history = self._ranks[rank]
        return history.spell if rank in self._lasting else history.recent

    def _relative(self, rank: int) -> float:
        return math.exp(self._fastest - self._levels[rank])

    def _individual(self, rank: int) -> float:
        """A rank whose peers sped up has risen in level, but has not got slower."""
        history = self._ranks[rank]
        sped_up = max(0.0, median_low(history.calm_paces) - self._section.pace)
        return min(1.0, math.exp(history.usual - self._levels[rank] + sped_up))

    def _has_stayed_slow(self, rank: int) -> bool:
        history = self._ranks[rank]
        reports = len(history.recent)
        enough = reports >= MIN_STEPS or (reports == 2 and history.recent_steps >= _MIN_STEPS_IN_TWO_REPORTS)
        return enough and _stays_above(history, self._fastest + self._section.margin)

    def _stands_out_steadily(self, rank: int, typical: float, doubt: float) -> bool:
        history = self._ranks[rank]
        if self._levels[rank] - typical <= doubt:
            return False
        if rank in self._lasting:
            return True
        # Pauses can hit a rank several times in a row, but they differ in length. A slow device is steady.
        recent = list(history.recent)[1:] if len(history.recent) > MIN_STEPS else history.recent
        if len(recent) < _FEW_REPORTS and max(recent) - min(recent) > self._section.margin:
            return False
        patient = len(history.recent) >= min(self._section.patience(history.node), WINDOW_REPORTS)
        return patient and _stays_above(history, typical + self._section.margin)

    def _was_as_slow_elsewhere(self, rank: int) -> bool:
        before = self._ranks[rank].on_previous_node
        return bool(before) and abs(self._levels[rank] - median(before)) < self._section.margin


def _stays_above(history: RankHistory, floor: float) -> bool:
    """In three reports of four, and in one of the last two."""
    above = [level > floor for level in history.recent]
    return above.count(False) <= len(above) // 4 and any(above[-2:])


_MIN_LAG_TO_KEEP = 1.1


class SuspectHysteresis:
    def __init__(self) -> None:
        self._thresholds: Thresholds | None = None
        self._named: dict[int, tuple[SlowRank, float]] = {}  # each with how far it then lagged the typical rank

    def steady(
        self, verdict: StragglerVerdict, compute: Mapping[int, float], thresholds: Thresholds
    ) -> StragglerVerdict:
        """A suspect stays one until it has made up half of its lag, or its work is found to explain that."""
        if thresholds != self._thresholds:
            self._thresholds, self._named = thresholds, {}
        typical = median_low(compute.values()) if compute else 0.0
        if typical <= 0:
            return verdict
        judged = {slow.rank for slow in verdict.suspects + verdict.workload}
        kept = {
            rank: (slow, lag)
            for rank, (slow, lag) in self._named.items()
            if rank not in judged and lag > _MIN_LAG_TO_KEEP and compute.get(rank, 0.0) / typical > math.sqrt(lag)
        }
        named = {}
        for slow in verdict.suspects:
            lag = compute[slow.rank] / typical
            named[slow.rank] = slow, max(lag, self._named[slow.rank][1]) if slow.rank in self._named else lag
        self._named = kept | named
        return StragglerVerdict(tuple(self._named[rank][0] for rank in sorted(self._named)), verdict.workload)


RecordedStep = Mapping[int, tuple[str, float]]
"""Each rank's node and compute seconds."""

_REPORT_SECONDS = 10.0
_MIN_REPORTS = 12


def replay(steps: Sequence[RecordedStep], thresholds: Thresholds) -> StragglerVerdict:
    """The verdict after the last step."""
    judge = StragglerDetector(thresholds)
    for reports in _intervals(steps):
        judge.observe(reports)
    return judge.verdict()


def _intervals(steps: Sequence[RecordedStep]) -> Iterator[dict[int, RankInterval]]:
    """A short trace gets shorter intervals, since the judge learns the noise from one report to the next."""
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
