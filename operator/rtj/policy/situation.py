"""All that a decision may depend on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rtj.api.objects import Job, Pod, Taint
from rtj.api.status import JobStatus
from trainer_sidecar.protocol.pod import Progress, Report, Run


@dataclass(frozen=True)
class Settings:
    handover_seconds: float = 8.0  # the longest that a pod under notice trains on while its replacement warms up
    status_seconds: float = 5.0  # the shortest time between writes that carry only progress


@dataclass(frozen=True, slots=True)
class Link:
    """What the operator has heard from a pod. After an operator restart there is none until the sidecar dials again."""

    report: Report
    lost_at: float | None = None


@dataclass(frozen=True)
class Situation:
    job: Job
    pods: Sequence[Pod]
    now: float
    links: Mapping[str, Link] = field(default_factory=dict)  # by pod uid
    taints: Mapping[str, Sequence[Taint]] = field(default_factory=dict)  # by node; untainted nodes may be left out
    refusal: str | None = None  # why the API server will not accept the job's pods
    settings: Settings = field(default_factory=Settings)

    def report(self, pod: Pod | None) -> Report | None:
        link = self.links.get(pod.uid) if pod else None
        return link.report if link else None

    def run(self, pod: Pod | None, attempt: int) -> Run | None:
        report = self.report(pod)
        return report.run if report and report.run and report.run.attempt == attempt else None

    def runs(self, attempt: int) -> list[Run]:
        return [run for pod in self.pods if (run := self.run(pod, attempt))]

    def progresses(self, attempt: int) -> list[Progress]:
        return [run.progress for run in self.runs(attempt) if run.progress]

    def is_ready(self, pod: Pod | None, status: JobStatus) -> bool:
        """Say whether the pod would start its ranks the moment that it was told to."""
        link = self.links.get(pod.uid) if pod and pod.ip else None
        if link is None or link.lost_at is not None:
            return False
        # A new pod calls itself ready until it is told that its command can run ahead and warm up.
        return link.report.ready_stage == status.stages_done + 1 and (link.report.hands_off or not status.hands_off)
