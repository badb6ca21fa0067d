"""Turns the timings that a job's pods send into an `Assessment`.

`RoundCollector` groups the pods' timings into rounds that cover the same steps. `StragglerScorer` takes one round after
another. It computes the scores that users see, from 0 to 1 and defined as in NVRx's `ReportGenerator`, and asks the
detector which ranks are persistently slow.

A pod marks its timings unreliable if it can't separate computing from waiting, as when a torch patch is missing. A
healthy rank that waits for a straggler would then look slow, so in such a round only GPU kernel times count.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median

from rtj.api.stragglers import StragglerPolicy
from rtj.policy.assessment import Assessment, SlowRank, StragglerVerdict, Thresholds
from rtj.policy.stragglers.detector import RankInterval, StragglerDetector, SuspectHysteresis
from trainer_sidecar.protocol.timings import (
    GPU_SECTION,
    MAX_KERNELS,
    MAX_SECTION_CHARACTERS,
    MAX_SECTIONS,
    Kernel,
    RankScore,
    RankTimings,
    Timings,
)

_MAX_KERNEL_KEYS = 8 * MAX_KERNELS  # changing tensor shapes keep producing new keys
_NVRX_PREFIX = "nvrx/"
_MIN_SHARE_OF_STEP = 0.1  # a shorter section's score is mostly noise
_MIN_LAG = 1.05
_MAX_SECTION_NAMES = 4 * MAX_SECTIONS

Medians = Mapping[int, Mapping[str, float]]
"""Seconds, by rank and section."""
Kernels = Mapping[int, Sequence[Kernel]]
"""By rank."""


@dataclass(frozen=True)
class PodTimings:
    node: str
    node_rank: int
    timings: Timings


class RoundCollector:
    """Groups the timings of one attempt's pods, which arrive independently, into rounds."""

    def __init__(self, attempt: int, pods: int) -> None:
        self.attempt = attempt
        self._pods = pods
        self._ranks_per_pod = 0
        self._last_steps: dict[int, int] = {}
        self._entries: dict[int, PodTimings] = {}

    def offer(self, entry: PodTimings) -> list[PodTimings]:
        """Take a pod's timings, which it repeats until it has newer ones. Return any round that they end."""
        if entry.timings.last_step <= self._last_steps.get(entry.node_rank, -1):
            return []
        self._last_steps[entry.node_rank] = entry.timings.last_step
        entry = self._without_unknown_ranks(entry)
        ended: list[PodTimings] = []
        if entry.node_rank in self._entries:  # another pod has been silent for a whole interval
            overlapping, self._entries = self._overlapping(), {}
            ended = overlapping if 2 * len(overlapping) > self._pods else []
        self._entries[entry.node_rank] = entry
        if len(self._entries) == self._pods:
            overlapping = self._overlapping()
            if len(overlapping) == self._pods:
                ended, overlapping = overlapping, []
            self._entries = {each.node_rank: each for each in overlapping}
        return ended

    def _without_unknown_ranks(self, entry: PodTimings) -> PodTimings:
        """Drop ranks that the job can't have, or a faulty pod could grow the history without bound."""
        self._ranks_per_pod = max(self._ranks_per_pod, len(entry.timings.ranks))
        ranks = tuple(each for each in entry.timings.ranks if 0 <= each.rank < self._pods * self._ranks_per_pod)
        return replace(entry, timings=replace(entry.timings, ranks=ranks))

    def _overlapping(self) -> list[PodTimings]:
        """Return the collected timings, except those that ended before another began."""
        start = max(entry.timings.first_step for entry in self._entries.values())
        return [entry for entry in self._entries.values() if entry.timings.last_step >= start]


@dataclass(frozen=True, slots=True)
class SectionScore:
    relative: float | None
    """The fastest rank's median over this rank's. None, where NVRx has NaN, if some rank did not run the section."""
    individual: float
    """The rank's best median so far over its present one."""


class SectionScorer:
    """Computes NVRx's section scores, report after report. It remembers each rank's best time in each section."""

    def __init__(self) -> None:
        self._own_best: dict[tuple[int, str], float] = {}

    def score(self, medians: Medians) -> dict[int, dict[str, SectionScore]]:
        sections = {section for own in medians.values() for section in own}
        fastest = {
            section: min(own[section] for own in medians.values())
            for section in sections
            if all(section in own for own in medians.values())
        }
        return {
            rank: {section: self._score(rank, section, own[section], fastest.get(section)) for section in own}
            for rank, own in medians.items()
        }

    def _score(self, rank: int, section: str, seconds: float, fastest: float | None) -> SectionScore:
        best = self._own_best[rank, section] = min(seconds, self._own_best.get((rank, section), math.inf))
        return SectionScore(None if fastest is None else _ratio(fastest, seconds), _ratio(best, seconds))


class KernelScorer:
    """Computes NVRx's GPU scores: the mean of the kernels' scores, weighted by the time that each took."""

    def __init__(self) -> None:
        self._scorer = SectionScorer()
        self._keys: dict[int, set[str]] = {}

    def score(self, kernels: Kernels) -> dict[int, SectionScore]:
        kernels = {rank: _valid_kernels(own) for rank, own in kernels.items()}
        if any(len(keys) > _MAX_KERNEL_KEYS for keys in self._keys.values()):
            self._scorer, self._keys = SectionScorer(), {}
        scores = self._scorer.score(
            {rank: {each.key: each.median_seconds for each in own} for rank, own in kernels.items()}
        )
        means = {}
        for rank, own in kernels.items():
            self._keys.setdefault(rank, set()).update(scores[rank])
            weighted = [(scores[rank][each.key], each.total_seconds) for each in own]
            if individual := _mean([(score.individual, weight) for score, weight in weighted]):
                shared = [(score.relative, weight) for score, weight in weighted if score.relative is not None]
                means[rank] = SectionScore(_mean(shared), individual)
        return means


def _common_kernel_seconds(kernels: Kernels) -> dict[int, float]:
    """Return how long each rank's GPU takes for the kernel calls that all ranks make.

    Kernel times include no waits, whatever the parallelism, and a heavier pipeline stage only makes more calls.
    """
    by_key = {rank: {each.key: each for each in _valid_kernels(own)} for rank, own in kernels.items()}
    shared = set.intersection(*map(set, by_key.values())) if by_key else set()
    calls = {key: min(own[key].total_seconds / own[key].median_seconds for own in by_key.values()) for key in shared}
    if not calls:
        return {}
    return {rank: sum(own[key].median_seconds * count for key, count in calls.items()) for rank, own in by_key.items()}


def _ratio(reference: float, seconds: float) -> float:
    return reference / seconds if seconds else 1.0


def _valid_kernels(kernels: Sequence[Kernel]) -> list[Kernel]:
    return [each for each in kernels[:MAX_KERNELS] if each.median_seconds > 0 and each.total_seconds > 0]


def _mean(weighted: Sequence[tuple[float, float]]) -> float | None:
    return (
        sum(value * weight for value, weight in weighted) / sum(weight for _, weight in weighted) if weighted else None
    )


def thresholds_of(policy: StragglerPolicy) -> Thresholds:
    return Thresholds(
        relative=policy.relative_threshold if policy.relative_scores else None,
        individual=policy.individual_threshold if policy.individual_scores else None,
    )


def _last_three() -> deque[float]:
    return deque(maxlen=3)


@dataclass
class _AttemptTimings:
    """The newest figures of one attempt. A round may lack a pod, and most lack the kernels and NVRx's sections."""

    attempt: int
    rounds: int = 0
    step_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=2))
    nodes: dict[int, str] = field(default_factory=dict)
    node_ranks: dict[int, int] = field(default_factory=dict)
    compute_seconds: defaultdict[int, deque[float]] = field(default_factory=lambda: defaultdict(_last_three))
    gpu_seconds: dict[int, float] = field(default_factory=dict)
    hysteresis: SuspectHysteresis = field(default_factory=SuspectHysteresis)
    worst_by_section: dict[str, RankScore] = field(default_factory=dict)

    def add(self, entries: Sequence[PodTimings], ranks: Mapping[int, RankTimings]) -> None:
        self.rounds += 1
        self.step_seconds.append(median(each.step_seconds for each in ranks.values()))
        for rank, each in ranks.items():
            self.compute_seconds[rank].append(each.compute_seconds)
        for entry in entries:
            for each in entry.timings.ranks:
                self.nodes[each.rank], self.node_ranks[each.rank] = entry.node, entry.node_rank


class StragglerScorer:
    """Assesses one job, round after round. Keep an instance for as long as each rank number does the same work."""

    def __init__(self) -> None:
        self._detector = StragglerDetector(Thresholds())
        self._scorer = SectionScorer()
        self._kernel_scorer = KernelScorer()
        self._total_rounds = 0
        self._names: set[str] = set()
        self._latest = _AttemptTimings(attempt=0)

    def assess(self, attempt: int, entries: Sequence[PodTimings], policy: StragglerPolicy) -> Assessment | None:
        """Add a round to the history, and return the job's assessment. Return None if the round has no steps."""
        ranks = {each.rank: each for entry in entries for each in entry.timings.ranks if each.steps > 0}
        if not ranks:
            return None
        latest = self._latest = self._latest if self._latest.attempt == attempt else _AttemptTimings(attempt)
        latest.add(entries, ranks)
        self._total_rounds += 1
        unreliable = next((entry.timings.unreliable_reason for entry in entries if entry.timings.unreliable_reason), "")
        sections = {rank: self._sections_of(each, bool(unreliable)) for rank, each in ranks.items()}
        gpu_seconds = _common_kernel_seconds({rank: each.kernels for rank, each in ranks.items()})
        latest.gpu_seconds |= gpu_seconds
        smoothed = {rank: median(seconds) for rank, seconds in latest.compute_seconds.items()}
        nodes, compute = latest.nodes, dict(latest.gpu_seconds) if unreliable else smoothed

        reports = {
            rank: RankInterval(
                nodes[rank],
                each.steps,
                _evidence(sections[rank], gpu_seconds.get(rank)),
                total_seconds=compute.get(rank),
                whole_seconds=None if unreliable else each.compute_seconds,
            )
            for rank, each in ranks.items()
        }
        self._detector.set_thresholds(thresholds_of(policy))
        self._detector.observe(reports)
        verdict = self._detector.verdict()
        verdict = StragglerVerdict(
            _lagging(verdict.suspects, nodes, compute), _lagging(verdict.workload, nodes, compute)
        )
        scores = self._score(ranks, sections, policy)
        return Assessment(
            attempt=attempt,
            rounds=latest.rounds,
            total_rounds=self._total_rounds,
            step_seconds=fmean(latest.step_seconds),
            verdict=latest.hysteresis.apply(verdict, compute, thresholds_of(policy)),
            compute_seconds=compute,
            node_ranks=dict(latest.node_ranks),
            scores=scores,
            sections=sorted(latest.worst_by_section.values(), key=_lowest)[: MAX_SECTIONS + 1],
            unreliable_reason="" if latest.gpu_seconds else unreliable[:200].encode(errors="replace").decode(),
            thresholds=thresholds_of(policy),
        )

    def _sections_of(self, timings: RankTimings, is_unreliable: bool) -> dict[str, float]:
        """Return the rank's usable sections. Their names are capped, since a script may keep making up new ones."""
        kept = {}
        for name, seconds in timings.sections.items():
            if len(name) <= MAX_SECTION_CHARACTERS and name.isprintable() and len(self._names) < _MAX_SECTION_NAMES:
                self._names.add(name)
            if name in self._names and seconds >= 0 and (name.startswith(_NVRX_PREFIX) or not is_unreliable):
                kept[name] = seconds
        return kept

    def _score(
        self, ranks: Mapping[int, RankTimings], sections: Mapping[int, Mapping[str, float]], policy: StragglerPolicy
    ) -> list[RankScore]:
        """Return each rank's worst score, and update the worst score of each section."""
        scores, nodes = self._scorer.score(sections), self._latest.nodes
        for rank, score in self._kernel_scorer.score({rank: each.kernels for rank, each in ranks.items()}).items():
            scores[rank][GPU_SECTION] = score
        by_rank: list[RankScore] = []
        by_section: dict[str, RankScore] = {}
        for rank, own in scores.items():
            shown = [
                each for name, score in own.items() if (each := _to_rank_score(rank, nodes[rank], name, score, policy))
            ]
            for each in shown:
                by_section[each.section] = min(by_section.get(each.section, each), each, key=_lowest)
            shortest = _MIN_SHARE_OF_STEP * ranks[rank].compute_seconds
            if significant := [each for each in shown if sections[rank].get(each.section, shortest) >= shortest]:
                by_rank.append(min(significant, key=_lowest))
        self._latest.worst_by_section |= by_section
        return sorted(by_rank, key=_lowest)


def _evidence(sections: Mapping[str, float], gpu_seconds: float | None) -> dict[str, float]:
    """Return the times for the detector. NVRx's sections include waits, so they are scored but prove nothing."""
    evidence = {name: seconds for name, seconds in sections.items() if not name.startswith(_NVRX_PREFIX)}
    return evidence if gpu_seconds is None else {GPU_SECTION: gpu_seconds, **evidence}


def _lagging(slow: Sequence[SlowRank], nodes: Mapping[int, str], compute: Mapping[int, float]) -> tuple[SlowRank, ...]:
    """Keep only ranks that compute longer in total than the fastest. Any other delays nobody, and may be waiting."""
    floor = _MIN_LAG * min(compute.values(), default=0.0)
    return tuple(each for each in slow if nodes.get(each.rank) == each.node and compute.get(each.rank, 0.0) > floor)


def _to_rank_score(
    rank: int, node: str, section: str, score: SectionScore, policy: StragglerPolicy
) -> RankScore | None:
    relative = round(score.relative, 3) if policy.relative_scores and score.relative is not None else None
    individual = round(score.individual, 3) if policy.individual_scores else None
    return None if relative is None and individual is None else RankScore(rank, node, section, relative, individual)


def _lowest(score: RankScore) -> float:
    return min(value for value in (score.relative, score.individual) if value is not None)
