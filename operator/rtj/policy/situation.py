"""All that a decision may depend on."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from rtj.api.status import JobStatus, Strike
from rtj.api.units import Amounts
from rtj.cluster.error_patterns import ErrorPatterns
from rtj.cluster.jobs import Job
from rtj.cluster.nodes import ClusterCapacity
from rtj.cluster.pods import Pod
from rtj.cluster.signals import ClassifiedSignal, SignalClass, SignalTable
from rtj.policy.assessment import Assessment
from trainer_sidecar.protocol.health import Verdict
from trainer_sidecar.protocol.heartbeat import Heartbeat
from trainer_sidecar.protocol.pod import Progress, Report, Run

_NOT_CLEARED = (Verdict.CHECKING, Verdict.UNHEALTHY)


@dataclass(frozen=True)
class Settings:
    handover_seconds: float = 8.0  # the longest that a pod under notice trains on while its replacement warms up
    status_seconds: float = 5.0  # the shortest time between writes that carry only progress
    quarantine_strikes: int = 3
    quarantine_seconds: float = 3600.0  # also how long a strike counts
    quarantine_share: float = 0.25
    explain_seconds: float = 10.0  # without headway, before a job says why it waits
    explain_seconds_with_autoscaler: float = 60.0
    release_seconds: float = 60.0  # without headway, before a job gives its idle pods back
    patient_release_seconds: float = 900.0  # the same with an autoscaler, and for a job that has been training
    autoscaler: bool | None = None  # None leaves it to the survey
    sidecar_requests: Amounts = field(default_factory=Amounts)
    secret: bytes = field(default=b"", repr=False)  # jobs' keys are derived from it
    signals: SignalTable = field(default=SignalTable())
    error_patterns: ErrorPatterns = field(default=ErrorPatterns())


@dataclass(frozen=True, slots=True)
class Link:
    """What the operator has heard from a pod. A new leader has none until the sidecar dials it."""

    report: Report
    lost_at: float | None = None


@dataclass(frozen=True)
class Cluster:
    """The job's surroundings."""

    findings: Mapping[str, Sequence[ClassifiedSignal]] = field(
        default_factory=dict
    )  # by node; only nodes that have some
    node_count: int = 0  # of the nodes that the job could use
    strikes: Sequence[Sequence[Strike]] = ()  # of each other job in the namespace
    listening_since: float = 0.0  # when sidecars could first reach this operator
    survey: ClusterCapacity | None = None  # the newest, however old
    pod_count: int = 0  # of all that report to this operator
    training_jobs: int = 0
    path_sharers: Sequence[Job] = ()  # the namespace's other unfinished jobs with the same checkpoint folder
    predecessors: Sequence[Pod] = ()  # of a deleted job of the same name; looked for only before the first attempt

    @cached_property
    def unhealthy_counts(self) -> Counter[str]:
        """How many nodes each key calls unhealthy."""
        findings = (finding for findings in self.findings.values() for finding in findings)
        return Counter(finding.signal.key for finding in findings if finding.meaning is SignalClass.UNHEALTHY)


@dataclass(frozen=True)
class Situation:
    job: Job
    pods: Sequence[Pod]
    now: float
    links: Mapping[str, Link] = field(default_factory=dict)  # by pod uid
    cluster: Cluster = field(default_factory=Cluster)
    refusal: str | None = None  # why the API server will not accept the job's pods
    settings: Settings = field(default_factory=Settings)
    assessment: Assessment | None = None  # of the newest round of timings
    denial: str | None = None  # why the API server last refused a pod, whatever the reason, until it takes one

    @cached_property
    def marked(self) -> dict[str, Pod]:
        """The few pods with a sign on them, on their node or from their cloud, by uid."""
        noticed = {uid for uid, link in self.links.items() if link.report.cloud_notices}
        return {
            pod.uid: pod for pod in self.pods if pod.signals or pod.node in self.cluster.findings or pod.uid in noticed
        }

    @cached_property
    def may_have_notice(self) -> set[str]:
        """The uids of the marked pods, and of those on their way out."""
        leaving = (uid for uid, link in self.links.items() if link.report.leaving)
        return {*self.marked, *leaving, *(pod.uid for pod in self.pods if pod.deleting)}

    @cached_property
    def oldest_first(self) -> list[Pod]:
        return sorted(self.pods, key=attrgetter("first_attempt", "node_rank"))

    @cached_property
    def memberships(self) -> dict[tuple[int, int], list[Pod | None]]:
        """By attempt and size. `members_of` fills it, since a pass asks many times."""
        return {}

    @cached_property
    def _runs(self) -> dict[int, dict[str, Run]]:
        runs: dict[int, dict[str, Run]] = defaultdict(dict)
        for pod in self.pods:
            if (link := self.links.get(pod.uid)) and (run := link.report.run):
                runs[run.attempt][pod.uid] = run
        return runs

    @cached_property
    def _progresses(self) -> dict[int, list[Progress]]:
        return {attempt: self._of_newest_training(runs.values()) for attempt, runs in self._runs.items()}

    def _of_newest_training(self, runs: Iterable[Run]) -> list[Progress]:
        """A restarted script passes through its finished `Training`s again, which is no step back."""
        progresses = [run.progress for run in runs if run.progress]
        newest = max((each.training for each in progresses), default=0)
        reached = self.job.status.ledger.training
        return [each for each in progresses if each.training == newest and (newest >= reached or each.latest)]

    @cached_property
    def _readiness(self) -> dict[str, tuple[int | None, bool]]:
        """Of the pods that are heard and cleared: the stage that each is ready for, and whether it hands off."""
        return {
            uid: (link.report.ready_stage, link.report.hands_off)
            for uid, link in self.links.items()
            if link.lost_at is None and link.report.health.verdict not in _NOT_CLEARED
        }

    def is_heard(self, pod: Pod) -> bool:
        link = self.links.get(pod.uid)
        return link is not None and link.lost_at is None

    def report(self, pod: Pod | None) -> Report | None:
        link = self.links.get(pod.uid) if pod else None
        return link.report if link else None

    def run(self, pod: Pod | None, attempt: int) -> Run | None:
        return self._runs[attempt].get(pod.uid) if pod else None

    def runs(self, attempt: int) -> list[Run]:
        return list(self._runs[attempt].values())

    def progresses(self, attempt: int) -> list[Progress]:
        return list(self._progresses.get(attempt, ()))

    def pulses(self, attempt: int) -> list[Heartbeat]:
        return [run.pulse for run in self.runs(attempt) if run.pulse]

    def failed_preflight(self, pod: Pod) -> bool:
        report = self.report(pod)
        return report is not None and report.health.verdict is Verdict.UNHEALTHY

    def is_ready(self, pod: Pod | None, status: JobStatus) -> bool:
        """Say whether the pod would start its ranks the moment that it was told to."""
        stage, hands_off = self._readiness.get(pod.uid if pod and pod.ip else "", (None, False))
        # A new pod calls itself ready until it is told that its command can run ahead and warm up.
        return stage == status.stages_done + 1 and (hands_off or not status.hands_off)
