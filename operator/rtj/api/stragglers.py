"""`spec.stragglers` and `status.stragglers`."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from rtj.api.model import Model
from rtj.api.policy_state import PodRank
from rtj.api.units import DurationField, bounded_seconds
from trainer_sidecar.protocol.timings import RankScore

MAX_LISTED_RANKS = 5
_SHORTEST_REPORT_SECONDS = 1.0


class StragglerAction(StrEnum):
    REPLACE = "Replace"
    RESTART = "Restart"
    STOP = "Stop"
    REPORT = "Report"


class StragglerPolicy(Model):
    action: StragglerAction = StragglerAction.REPLACE
    """What to do about a slow node, after a save: Replace it, Restart in place, Stop (suspend the job), or Report."""

    relative_threshold: float = Field(0.7, ge=0, le=0.95)
    """A rank is slow if its speed is below this share of the fastest rank's."""

    individual_threshold: float = Field(0.7, ge=0, le=0.95)
    """A rank is slow if its speed is below this share of its own earlier speed."""

    relative_scores: bool = True
    """Score each rank against the fastest."""

    individual_scores: bool = True
    """Score each rank against its own past."""

    report_interval: Annotated[str, DurationField()] = "10s"
    """The time that one report covers: at least 1s, and at least one step. A slowdown must last two reports."""

    scores_to_log: int = Field(5, ge=0, le=100)
    """How many of the worst scores, and of the best, the first pod logs for each report."""

    @property
    def is_scoring(self) -> bool:
        return self.relative_scores or self.individual_scores

    @property
    def report_seconds(self) -> float:
        """The report interval, or 0 if nothing is scored."""
        return max(_SHORTEST_REPORT_SECONDS, bounded_seconds(self.report_interval)) if self.is_scoring else 0.0


class RankSection(Model):
    rank: int
    """The rank."""

    node: str
    """The rank's node."""

    section: str
    """The part of the step: data, forward, backward, optimizer, gpu, or one that the script has named."""


class Score(RankSection):
    relative: float | None = None
    """From 0 to 1: the fastest rank's time in that section, divided by this rank's."""

    individual: float | None = None
    """From 0 to 1: this rank's best time in that section, divided by its present time."""


def lowest(score: Score | RankScore) -> float:
    """Return the lower of the two scores, or 1 if there is none."""
    return min(each for each in (score.relative, score.individual, 1.0) if each is not None)


class Suspect(RankSection):
    proven: bool = False
    """Whether the node is to blame: it alone got slower, or it stayed slow when its ranks were swapped."""


class Baseline(Model):
    step_seconds: float
    """The step time before the move."""

    cured_lag: float
    """The move has helped if the rank's compute time, divided by the typical rank's, falls below this."""


class ScaleDown(Model):
    size: int
    """The number of pods that keep training."""

    from_size: int | None = None
    """The number of pods before the move."""

    even_step_seconds: float
    """The step time at which the smaller job is as fast as the job was with the slow node."""


class Move(RankSection):
    action: StragglerAction
    """What is done about the rank."""

    node_rank: int
    """The node rank of its pod."""

    proven: bool
    """Whether the node is known to be slow. If not, the move is a test of the node."""

    attempt: int
    """The attempt that the move ends."""

    partner: int | None = None
    """In a swap, the node rank of the other pod."""

    before: Baseline | None = None
    """The figures before the move. Set once the ranks have been asked to save and stop."""

    scale_down: ScaleDown | None = Field(default=None, alias="drop")
    """Set if the job trains with fewer pods until the node is replaced."""

    swap: list[PodRank] = Field(default_factory=list)
    """In a swap, the node ranks that the two pods get once the ranks have stopped."""


class StragglerStatus(Model):
    scores: list[Score] = Field(default_factory=list)
    """The five ranks with the worst scores in the newest report, each in its worst section."""

    sections: list[Score] = Field(default_factory=list)
    """The worst rank of each section."""

    suspects: list[Suspect] = Field(default_factory=list)
    """Up to five nodes that are persistently slow, each with its slowest rank."""

    workload: list[RankSection] = Field(default_factory=list)
    """Up to five ranks that are persistently slow because they have more work."""

    message: str | None = None
    """Why rtj only reports a suspect, or can't name one."""

    move: Move | None = None
    """What rtj is doing about a slow node. Set from the decision to act until the result is known."""

    futile_moves: int = 0
    """How many moves in a row have not helped. After two, rtj only reports until the job is resumed or resized."""

    cleared_node_ranks: list[int] = Field(default_factory=list)
    """The node ranks that stayed slow on another node, so that their workload is the cause."""
