"""What the judge says."""

import enum
from dataclasses import dataclass


class Reason(enum.Enum):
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
        return self in (Reason.GOT_SLOWER, Reason.STAYS_WITH_NODE)

    @property
    def is_change(self) -> bool:
        return self.blames_node or self is Reason.GOT_SLOWER_WITH_OTHERS

    @property
    def suspects_node(self) -> bool:
        return self.is_change or self is Reason.STANDS_OUT

    @property
    def may_be_node(self) -> bool:
        return self.suspects_node or self is Reason.STAGE_OR_NODE


@dataclass(frozen=True)
class SlowRank:
    rank: int
    node: str
    section: str
    reason: Reason
    relative: float
    """Its speed against the fastest rank's. Unlike NVRx's score, this is taken over several reports."""
    individual: float
    """Its speed against its own usual speed, leaving out what all ranks lost alike."""
    lost_seconds: float
    """Per step, against its own past if it got slower, and otherwise against the fastest rank."""
    is_of_whole_step: bool = False
    """The figures are the whole step's, and `section` is only where the rank lags most."""


@dataclass(frozen=True)
class Verdict:
    """The ranks that are persistently slow now, in order. None is in both lists."""

    suspects: tuple[SlowRank, ...] = ()
    workload: tuple[SlowRank, ...] = ()
