"""The result of analysing one round of a job's timings: its scores, and which ranks are slow and why.

`rtj.policy.stragglers.scorer` produces an `Assessment` outside the reconcile, which gets the newest one as part of its
observed state.
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from trainer_sidecar.protocol.timings import RankScore


@dataclass(frozen=True)
class Thresholds:
    """A score under its threshold is low. A threshold of None or 0 turns that score off."""

    relative: float | None = 0.7
    individual: float | None = 0.7


class SlowReason(enum.Enum):
    """Why a rank counts as slow, which says how likely its node is the cause."""

    GOT_SLOWER = enum.auto()
    """The rank got slower than it was, and no rank on another node did."""
    STAYS_WITH_NODE = enum.auto()
    """The rank got slower when it moved to its node, and a rank that left that node got faster."""
    GOT_SLOWER_WITH_OTHERS = enum.auto()
    """The rank got slower than it was, and so did ranks on other nodes, in no regular pattern."""
    STANDS_OUT = enum.auto()
    """The rank is slower than any that could be doing the same work. A swap test would prove its node slow."""
    STAGE = enum.auto()
    """The rank is one of a regular set of slow ranks, such as a pipeline stage."""
    STAGE_OR_NODE = enum.auto()
    """The rank may be in a heavy stage that is exactly one node or one rank. Only a swap test can tell."""
    SHARED = enum.auto()
    """So many other nodes are equally slow that they must have a common cause."""
    FOLLOWS_RANK = enum.auto()
    """The rank was just as slow on its previous node."""

    @property
    def blames_node(self) -> bool:
        """Whether this proves that the node is slow."""
        return self in (SlowReason.GOT_SLOWER, SlowReason.STAYS_WITH_NODE)

    @property
    def is_change(self) -> bool:
        """Whether the rank is slow compared with its own past, rather than with other ranks."""
        return self.blames_node or self is SlowReason.GOT_SLOWER_WITH_OTHERS

    @property
    def suspects_node(self) -> bool:
        """Whether the node is the likeliest cause."""
        return self.is_change or self is SlowReason.STANDS_OUT

    @property
    def may_be_node(self) -> bool:
        """Whether the node is a possible cause."""
        return self.suspects_node or self is SlowReason.STAGE_OR_NODE


@dataclass(frozen=True)
class SlowRank:
    rank: int
    node: str
    section: str
    reason: SlowReason
    relative: float
    """Its speed as a share of the fastest rank's. Unlike NVRx's score, this is taken over several reports."""
    individual: float
    """Its speed as a share of its usual speed, not counting any slowdown that all ranks share."""
    lost_seconds: float
    """Per step: compared with its usual time if it got slower, and otherwise with the fastest rank's."""
    is_of_whole_step: bool = False
    """If set, the figures are the whole step's, and `section` is only where the rank lags most."""


@dataclass(frozen=True)
class StragglerVerdict:
    """The ranks that are persistently slow now, by rank. No rank is in both lists."""

    suspects: tuple[SlowRank, ...] = ()
    workload: tuple[SlowRank, ...] = ()


@dataclass(frozen=True)
class Assessment:
    attempt: int
    rounds: int
    """How many rounds of this attempt have been analysed."""
    total_rounds: int
    """The same over all attempts. The count starts again when the operator restarts or the job is resized."""
    step_seconds: float
    """The mean step time of the last two rounds, including waits for other ranks."""
    verdict: StragglerVerdict = field(default_factory=StragglerVerdict)
    compute_seconds: Mapping[int, float] = field(default_factory=dict)
    node_ranks: Mapping[int, int] = field(default_factory=dict)
    """The node rank of each rank's pod."""
    scores: Sequence[RankScore] = ()
    """Each rank's worst score, the worst first."""
    sections: Sequence[RankScore] = ()
    """Each section's worst score."""
    unreliable_reason: str = ""
    """If set, why the timings can't show which rank is slow."""
    thresholds: Thresholds = field(default_factory=Thresholds)
    """The thresholds that the verdict is based on."""

    @cached_property
    def slow_ranks(self) -> list[SlowRank]:
        """The suspects and the ranks with more work together, the slowest first."""
        ranks = self.verdict.suspects + self.verdict.workload
        return sorted(ranks, key=lambda slow: (-self.compute_seconds[slow.rank], slow.rank))
