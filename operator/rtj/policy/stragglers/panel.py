"""Scores and judges one round of a job's timings after another."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from rtj.api.stragglers import StragglerPolicy
from rtj.policy.stragglers.assessment import Assessment
from rtj.policy.stragglers.docket import Docket
from rtj.policy.stragglers.judge import Judge, Report
from rtj.policy.stragglers.kernels import KernelScorer, basket_seconds
from rtj.policy.stragglers.rounds import Entry
from rtj.policy.stragglers.scores import Score, Scorer, Thresholds
from rtj.policy.stragglers.verdict import SlowRank, Verdict
from trainer_sidecar.protocol.timings import GPU_SECTION, MAX_SECTION_CHARACTERS, MAX_SECTIONS, RankScore, RankTimings

_NVRX_PREFIX = "nvrx/"
_MIN_SHARE_OF_STEP = 0.1  # a shorter section's score is mostly noise
_MIN_LAG = 1.05
_MAX_SECTIONS_EVER = 4 * MAX_SECTIONS


def thresholds_of(policy: StragglerPolicy) -> Thresholds:
    return Thresholds(
        relative=policy.relative_threshold if policy.relative_scores else None,
        individual=policy.individual_threshold if policy.individual_scores else None,
    )


def _last_three() -> deque[float]:
    return deque(maxlen=3)


@dataclass
class _Latest:
    """The newest figures of one attempt. A round may lack a pod, and most lack the kernels and NVRx's sections."""

    attempt: int
    rounds: int = 0
    step_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=2))
    nodes: dict[int, str] = field(default_factory=dict)
    node_ranks: dict[int, int] = field(default_factory=dict)
    compute_seconds: defaultdict[int, deque[float]] = field(default_factory=lambda: defaultdict(_last_three))
    gpu_seconds: dict[int, float] = field(default_factory=dict)
    docket: Docket = field(default_factory=Docket)
    worst_by_section: dict[str, RankScore] = field(default_factory=dict)

    def add(self, entries: Sequence[Entry], ranks: Mapping[int, RankTimings]) -> None:
        self.rounds += 1
        self.step_seconds.append(median(each.step_seconds for each in ranks.values()))
        for rank, each in ranks.items():
            self.compute_seconds[rank].append(each.compute_seconds)
        for entry in entries:
            for each in entry.timings.ranks:
                self.nodes[each.rank], self.node_ranks[each.rank] = entry.node, entry.node_rank


class Panel:
    """Keep one for as long as rank numbers mean the same work."""

    def __init__(self) -> None:
        self._judge, self._scorer, self._kernel_scorer = Judge(Thresholds()), Scorer(), KernelScorer()
        self._rounds_known = 0
        self._names: set[str] = set()
        self._latest = _Latest(attempt=0)

    def assess(self, attempt: int, entries: Sequence[Entry], policy: StragglerPolicy) -> Assessment | None:
        ranks = {each.rank: each for entry in entries for each in entry.timings.ranks if each.steps > 0}
        if not ranks:
            return None
        latest = self._latest = self._latest if self._latest.attempt == attempt else _Latest(attempt)
        latest.add(entries, ranks)
        self._rounds_known += 1
        blind = next((entry.timings.blind for entry in entries if entry.timings.blind), "")
        sections = {rank: self._sections_of(each, bool(blind)) for rank, each in ranks.items()}
        gpu_seconds = basket_seconds({rank: each.kernels for rank, each in ranks.items()})
        latest.gpu_seconds |= gpu_seconds
        smoothed = {rank: median(seconds) for rank, seconds in latest.compute_seconds.items()}
        nodes, compute = latest.nodes, dict(latest.gpu_seconds) if blind else smoothed

        reports = {
            rank: Report(
                nodes[rank],
                each.steps,
                _evidence(sections[rank], gpu_seconds.get(rank)),
                total_seconds=compute.get(rank),
                whole_seconds=None if blind else each.compute_seconds,
            )
            for rank, each in ranks.items()
        }
        self._judge.set_thresholds(thresholds_of(policy))
        self._judge.observe(reports)
        verdict = self._judge.verdict()
        verdict = Verdict(_lagging(verdict.suspects, nodes, compute), _lagging(verdict.workload, nodes, compute))
        scores = self._score(ranks, sections, policy)
        return Assessment(
            attempt=attempt,
            rounds=latest.rounds,
            rounds_known=self._rounds_known,
            step_seconds=fmean(latest.step_seconds),
            verdict=latest.docket.steady(verdict, compute, thresholds_of(policy)),
            compute_seconds=compute,
            node_ranks=dict(latest.node_ranks),
            scores=scores,
            sections=sorted(latest.worst_by_section.values(), key=_lowest)[: MAX_SECTIONS + 1],
            blind="" if latest.gpu_seconds else blind[:200].encode(errors="replace").decode(),
            thresholds=thresholds_of(policy),
        )

    def _sections_of(self, timings: RankTimings, is_blind: bool) -> dict[str, float]:
        """A script that makes up new names for ever gets no more than so many."""
        kept = {}
        for name, seconds in timings.sections.items():
            if len(name) <= MAX_SECTION_CHARACTERS and name.isprintable() and len(self._names) < _MAX_SECTIONS_EVER:
                self._names.add(name)
            if name in self._names and seconds >= 0 and (name.startswith(_NVRX_PREFIX) or not is_blind):
                kept[name] = seconds
        return kept

    def _score(
        self, ranks: Mapping[int, RankTimings], sections: Mapping[int, Mapping[str, float]], policy: StragglerPolicy
    ) -> list[RankScore]:
        """Return each rank's worst, and note each section's."""
        scores, nodes = self._scorer.score(sections), self._latest.nodes
        for rank, score in self._kernel_scorer.score({rank: each.kernels for rank, each in ranks.items()}).items():
            scores[rank][GPU_SECTION] = score
        by_rank: list[RankScore] = []
        by_section: dict[str, RankScore] = {}
        for rank, own in scores.items():
            shown = [each for name, score in own.items() if (each := _shown(rank, nodes[rank], name, score, policy))]
            for each in shown:
                by_section[each.section] = min(by_section.get(each.section, each), each, key=_lowest)
            shortest = _MIN_SHARE_OF_STEP * ranks[rank].compute_seconds
            if weighty := [each for each in shown if sections[rank].get(each.section, shortest) >= shortest]:
                by_rank.append(min(weighty, key=_lowest))
        self._latest.worst_by_section |= by_section
        return sorted(by_rank, key=_lowest)


def _evidence(sections: Mapping[str, float], gpu_seconds: float | None) -> dict[str, float]:
    """NVRx's sections hold the waits too, so they are scored, but prove nothing."""
    evidence = {name: seconds for name, seconds in sections.items() if not name.startswith(_NVRX_PREFIX)}
    return evidence if gpu_seconds is None else {GPU_SECTION: gpu_seconds, **evidence}


def _lagging(slow: Sequence[SlowRank], nodes: Mapping[int, str], compute: Mapping[int, float]) -> tuple[SlowRank, ...]:
    """A rank that computes no longer in all than the fastest holds none up. It may be waiting where we can't see."""
    floor = _MIN_LAG * min(compute.values(), default=0.0)
    return tuple(each for each in slow if nodes.get(each.rank) == each.node and compute.get(each.rank, 0.0) > floor)


def _shown(rank: int, node: str, section: str, score: Score, policy: StragglerPolicy) -> RankScore | None:
    relative = round(score.relative, 3) if policy.relative_scores and score.relative is not None else None
    individual = round(score.individual, 3) if policy.individual_scores else None
    return None if relative is None and individual is None else RankScore(rank, node, section, relative, individual)


def _lowest(score: RankScore) -> float:
    return min(value for value in (score.relative, score.individual) if value is not None)
