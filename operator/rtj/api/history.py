"""A TrainingHistory: what a report needs of a job beyond its status.

Its size is bounded, however long the job runs and however many ranks it has. It has its job's name, and is deleted with
the job. No decision depends on it.
"""

from pydantic import Field

from rtj.api.model import Model, Timestamp
from rtj.api.status import Incident, IncidentKind
from rtj.api.stragglers import Score

KIND = "TrainingHistory"
PLURAL = "traininghistories"

MAX_POINTS = 1000
MAX_INCIDENTS = 200
MAX_FRAMES = 96
MAX_BANDS = 128
NO_SCORE = -1


class ProgressPoint(Model):
    time: Timestamp
    """When the operator recorded the point."""

    attempt: int
    """The newest attempt."""

    replicas: int
    """The number of pods that were training."""

    step: int | None = None
    """The number of finished steps, for scripts that use `Training`."""


class ScoreFrame(Model):
    since: Timestamp
    """The time of the first round of scores in the frame."""

    until: Timestamp
    """The time of the last round of scores in the frame."""

    ranks: int
    """The number of ranks."""

    scores: list[int]
    """The lowest score in each band of neighbouring ranks, in percent, or -1. Of n bands, rank r is in r*n//ranks."""

    worst: Score
    """The rank with the lowest score in the frame."""


class IncidentTotal(Model):
    kind: IncidentKind
    """The kind of incident."""

    count: int = 0
    """The number of incidents."""

    downtime_seconds: float = 0.0
    """Their total downtime."""


class History(Model):
    version: int = 1
    """The format of this record."""

    points: list[ProgressPoint] = Field(default_factory=list)
    """The job's progress, oldest first. The points are thinned evenly as the job grows older."""

    frames: list[ScoreFrame] = Field(default_factory=list)
    """The ranks' scores, oldest first. Neighbouring frames are merged as the job grows older."""

    incidents: list[Incident] = Field(default_factory=list)
    """The newest incidents, oldest first. The job's status may have newer ones, or more details of the last."""

    earlier_incidents: list[IncidentTotal] = Field(default_factory=list)
    """The totals, by kind, of the incidents that no longer fit in the list."""

    def with_incidents(self, newest: list[Incident]) -> list[Incident]:
        """Return the incidents, brought up to date with those of the job's status."""
        if not newest:
            return list(self.incidents)
        return [*(each for each in self.incidents if round(each.time, 3) < round(newest[0].time, 3)), *newest]
