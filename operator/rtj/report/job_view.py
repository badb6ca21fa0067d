"""All that is known of a job at one moment."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rtj.api.history import History
from rtj.api.model import Json
from rtj.api.status import Condition, Incident, JobStatus
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod


@dataclass(frozen=True)
class JobView:
    job: Job
    created_at: float
    now: float
    history: History = field(default_factory=History)
    warnings: Sequence[Json] = ()  # its events
    pods: Sequence[Pod] | None = None  # if they were looked at
    usual_namespace: str = "default"  # the one that needs no -n

    @property
    def status(self) -> JobStatus:
        return self.job.status

    @property
    def condition(self) -> Condition | None:
        return next((each for each in self.status.conditions if each.type == self.status.phase), None)

    @cached_property
    def incidents(self) -> list[Incident]:
        return self.history.with_incidents(self.status.incidents)

    @cached_property
    def attempts(self) -> list[int]:
        """The attempt of each incident. One that came before any attempt began is shown under attempt 1."""
        return [each.attempt or 1 for each in self.incidents]

    def attempt_at(self, time: float) -> int:
        """Go by the incidents alone."""
        later = (attempt for each, attempt in zip(self.incidents, self.attempts, strict=True) if each.time > time)
        return next(later, self.status.attempt)
