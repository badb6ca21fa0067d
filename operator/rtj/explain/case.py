"""All that is known of a job at one moment."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rtj.api.history import History
from rtj.api.model import Json
from rtj.api.status import Action, Condition, Incident, JobStatus, Phase
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod


@dataclass(frozen=True)
class Case:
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
        """The attempt that each incident hit. Earlier releases and their CRDs don't record it."""
        return [each.attempt or guess for each, guess in zip(self.incidents, self._counted_back(), strict=True)]

    def attempt_at(self, time: float) -> int:
        """Go by the incidents alone."""
        later = (attempt for each, attempt in zip(self.incidents, self.attempts, strict=True) if each.time > time)
        return next(later, self.status.attempt)

    def _counted_back(self) -> list[int]:
        status, attempts = self.status, list[int]()
        attempt, is_newest = status.attempt, True
        for incident in reversed(self.incidents):
            if _ends_attempt(incident):
                attempt -= not is_newest or _has_gone_on(status, incident)
                is_newest = False
            attempts.append(max(1, attempt))
        return attempts[::-1]


def _ends_attempt(incident: Incident) -> bool:
    return incident.action is not Action.REPORT


def _has_gone_on(status: JobStatus, newest: Incident) -> bool:
    if status.recovery and newest.downtime_seconds is None and not (status.live and status.live.stop):
        return status.recovery.attempt < status.attempt
    if newest.action is Action.STOP:
        return status.phase is not Phase.SUSPENDED and status.live is not None and status.live.stop is None
    return newest.downtime_seconds is not None
