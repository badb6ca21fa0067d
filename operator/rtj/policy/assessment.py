"""Scores from 0 to 1, as NVRx's `ReportGenerator` defines them: a reference median over the rank's own median.

What the judge says.

How a job's ranks stand after a round of timings.
"""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from trainer_sidecar.protocol.timings import RankScore

Medians = Mapping[int, Mapping[str, float]]
"""Seconds, by rank and section."""


@dataclass(frozen=True)
class Thresholds:
    """A score under its threshold is low. None, like 0, switches that score off."""

    relative: float | None = 0.7
    individual: float | None = 0.7


@dataclass(frozen=True, slots=True)
class SectionScore:
    relative: float | None
    """Against the fastest rank. None, where NVRx has NaN, for a section that some rank did not run."""
    individual: float
    """Against the rank's own fastest report so far."""

    def is_low(self, thresholds: Thresholds) -> bool:
        """The plain NVRx rule."""
        return is_under(self.relative, thresholds.relative) or is_under(self.individual, thresholds.individual)


class SectionScorer:
    """Scores one report after another. It remembers one number per rank and section."""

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


def is_under(score: float | None, threshold: float | None) -> bool:
    return score is not None and threshold is not None and score < threshold


def _ratio(reference: float, seconds: float) -> float:
    return reference / seconds if seconds else 1.0


class SlowReason(enum.Enum):
    GOT_SLOWER = enum.auto()
    """It fell behind its own past, and no other node did."""
    STAYS_WITH_NODE = enum.auto()
    """It got slower on coming to its node, and a rank that left that node got faster."""
    GOT_SLOWER_WITH_OTHERS = enum.auto()
    """It fell behind its own past, and so did ranks on other nodes, in no pattern."""
    STANDS_OUT = enum.auto()
    """It is slower than any ranks that could be doing the same work. A swap of ranks would prove it."""
    STAGE = enum.auto()
    """It is one of a regular set of slow ranks, as a pipeline stage is."""
    STAGE_OR_NODE = enum.auto()
    """It is in a likely pipeline stage that fills exactly one node, or is one rank. Only a swap can tell."""
    SHARED = enum.auto()
    """Too many other nodes are just as slow for that to be a coincidence of faults."""
    FOLLOWS_RANK = enum.auto()
    """It was as slow on its previous node."""

    @property
    def blames_node(self) -> bool:
        return self in (SlowReason.GOT_SLOWER, SlowReason.STAYS_WITH_NODE)

    @property
    def is_change(self) -> bool:
        return self.blames_node or self is SlowReason.GOT_SLOWER_WITH_OTHERS

    @property
    def suspects_node(self) -> bool:
        return self.is_change or self is SlowReason.STANDS_OUT

    @property
    def may_be_node(self) -> bool:
        return self.suspects_node or self is SlowReason.STAGE_OR_NODE


@dataclass(frozen=True)
class SlowRank:
    rank: int
    node: str
    section: str
    reason: SlowReason
    relative: float
    """Its speed against the fastest rank's. Unlike NVRx's score, this is taken over several reports."""
    individual: float
    """Its speed against its own usual speed, leaving out what all ranks lost alike."""
    lost_seconds: float
    """Per step, against its own past if it got slower, and otherwise against the fastest rank."""
    is_of_whole_step: bool = False
    """The figures are the whole step's, and `section` is only where the rank lags most."""


@dataclass(frozen=True)
class StragglerVerdict:
    """The ranks that are persistently slow now, in order. None is in both lists."""

    suspects: tuple[SlowRank, ...] = ()
    workload: tuple[SlowRank, ...] = ()


@dataclass(frozen=True)
class Assessment:
    attempt: int
    rounds: int
    """In this attempt."""
    rounds_known: int
    """In all attempts. It starts again with the operator, and at a new size."""
    step_seconds: float
    """Over the last two rounds, with the waits."""
    verdict: StragglerVerdict = field(default_factory=StragglerVerdict)
    compute_seconds: Mapping[int, float] = field(default_factory=dict)
    node_ranks: Mapping[int, int] = field(default_factory=dict)
    """Of each rank's pod."""
    scores: Sequence[RankScore] = ()
    """One for each rank, the worst first."""
    sections: Sequence[RankScore] = ()
    """The worst of each section."""
    blind: str = ""
    """Why no rank can be named, if so."""
    thresholds: Thresholds = field(default_factory=Thresholds)
    """Those that the verdict was reached under."""

    @cached_property
    def slow_ranks(self) -> list[SlowRank]:
        """The slowest first."""
        ranks = self.verdict.suspects + self.verdict.workload
        return sorted(ranks, key=lambda slow: (-self.compute_seconds[slow.rank], slow.rank))
