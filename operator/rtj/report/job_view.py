"""`JobView`, the input of every description of a job."""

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
    """What a command has fetched about one job, at the time `now`."""

    job: Job
    created_at: float
    now: float
    history: History = field(default_factory=History)
    warnings: Sequence[Json] = ()  # the job's events of type Warning
    pods: Sequence[Pod] | None = None  # None if they were not fetched
    usual_namespace: str = "default"  # the context's namespace, for which suggested commands need no -n

    @property
    def status(self) -> JobStatus:
        return self.job.status

    @property
    def condition(self) -> Condition | None:
        """The condition that has the name of the job's phase."""
        return next((each for each in self.status.conditions if each.type == self.status.phase), None)

    @cached_property
    def incidents(self) -> list[Incident]:
        """The incidents of the history and of the status, oldest first."""
        return self.history.with_incidents(self.status.incidents)

    @cached_property
    def attempts(self) -> list[int]:
        """The attempt of each incident. One that came before any attempt began is shown under attempt 1."""
        return [each.attempt or 1 for each in self.incidents]

    def attempt_at(self, time: float) -> int:
        """Estimate which attempt was running at `time`: that of the next incident, or else the newest."""
        later = (attempt for each, attempt in zip(self.incidents, self.attempts, strict=True) if each.time > time)
        return next(later, self.status.attempt)
