"""All that a decision may depend on.

Who belongs to the live attempt.

The list is not stored, since status must stay small. It follows from a rule: an attempt starts only when each node
rank has exactly one pod that is not being deleted, and a pod made later is labelled with a later attempt. Node
ranks change only between attempts.

Routine traffic is thinned as a cluster grows, so that the operator's load stays level. News is never held back.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from rtj.api.status import JobStatus, Strike
from rtj.api.units import Amounts
from rtj.cluster.error_patterns import ErrorPatternTable
from rtj.cluster.jobs import Job
from rtj.cluster.nodes import ClusterCapacity
from rtj.cluster.pods import Pod
from rtj.cluster.signals import ClassifiedSignal, SignalClass, SignalTable
from rtj.policy.assessment import Assessment
from trainer_sidecar.protocol.heartbeat import Heartbeat
from trainer_sidecar.protocol.pod import AttemptReport, HealthVerdict, PodReport, TrainingProgress

_UNVERIFIED_HEALTH = (HealthVerdict.CHECKING, HealthVerdict.UNHEALTHY)


@dataclass(frozen=True)
class PolicySettings:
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
    error_patterns: ErrorPatternTable = field(default=ErrorPatternTable())


@dataclass(frozen=True, slots=True)
class PodLink:
    """What the operator has heard from a pod. A new leader has none until the sidecar dials it."""

    report: PodReport
    lost_at: float | None = None


@dataclass(frozen=True)
class ClusterState:
    """The job's surroundings."""

    node_signals: Mapping[str, Sequence[ClassifiedSignal]] = field(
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
        signals = (classified for signals in self.node_signals.values() for classified in signals)
        return Counter(classified.signal.key for classified in signals if classified.meaning is SignalClass.UNHEALTHY)


@dataclass(frozen=True)
class ObservedState:
    job: Job
    pods: Sequence[Pod]
    now: float
    links: Mapping[str, PodLink] = field(default_factory=dict)  # by pod uid
    cluster: ClusterState = field(default_factory=ClusterState)
    template_error: str | None = None  # why the API server will not accept the job's pods
    settings: PolicySettings = field(default_factory=PolicySettings)
    assessment: Assessment | None = None  # of the newest round of timings
    create_error: str | None = None  # why the API server last refused a pod, whatever the reason, until it takes one

    @cached_property
    def pods_with_signals(self) -> dict[str, Pod]:
        """The few pods with a sign on them, on their node or from their cloud, by uid."""
        noticed = {uid for uid, link in self.links.items() if link.report.cloud_notices}
        return {
            pod.uid: pod
            for pod in self.pods
            if pod.signals or pod.node in self.cluster.node_signals or pod.uid in noticed
        }

    @cached_property
    def may_have_notice(self) -> set[str]:
        """The uids of the marked pods, and of those on their way out."""
        leaving = (uid for uid, link in self.links.items() if link.report.leaving)
        return {*self.pods_with_signals, *leaving, *(pod.uid for pod in self.pods if pod.deleting)}

    @cached_property
    def oldest_first(self) -> list[Pod]:
        return sorted(self.pods, key=attrgetter("first_attempt", "node_rank"))

    @cached_property
    def memberships(self) -> dict[tuple[int, int], list[Pod | None]]:
        """By attempt and size. `members_of` fills it, since a pass asks many times."""
        return {}

    @cached_property
    def _runs(self) -> dict[int, dict[str, AttemptReport]]:
        runs: dict[int, dict[str, AttemptReport]] = defaultdict(dict)
        for pod in self.pods:
            if (link := self.links.get(pod.uid)) and (run := link.report.run):
                runs[run.attempt][pod.uid] = run
        return runs

    @cached_property
    def _progresses(self) -> dict[int, list[TrainingProgress]]:
        return {attempt: self._of_newest_training(runs.values()) for attempt, runs in self._runs.items()}

    def _of_newest_training(self, runs: Iterable[AttemptReport]) -> list[TrainingProgress]:
        """A restarted script passes through its finished `Training`s again, which is no step back."""
        progresses = [run.progress for run in runs if run.progress]
        newest = max((each.training for each in progresses), default=0)
        reached = self.job.status.goodput_inputs.training
        return [each for each in progresses if each.training == newest and (newest >= reached or each.latest)]

    @cached_property
    def _readiness(self) -> dict[str, tuple[int | None, bool]]:
        """Of the pods that are heard and cleared: the stage that each is ready for, and whether it hands off."""
        return {
            uid: (link.report.ready_stage, link.report.reaches_torchrun)
            for uid, link in self.links.items()
            if link.lost_at is None and link.report.health.verdict not in _UNVERIFIED_HEALTH
        }

    def is_connected(self, pod: Pod) -> bool:
        link = self.links.get(pod.uid)
        return link is not None and link.lost_at is None

    def report(self, pod: Pod | None) -> PodReport | None:
        link = self.links.get(pod.uid) if pod else None
        return link.report if link else None

    def run(self, pod: Pod | None, attempt: int) -> AttemptReport | None:
        return self._runs[attempt].get(pod.uid) if pod else None

    def runs(self, attempt: int) -> list[AttemptReport]:
        return list(self._runs[attempt].values())

    def progresses(self, attempt: int) -> list[TrainingProgress]:
        return list(self._progresses.get(attempt, ()))

    def heartbeats(self, attempt: int) -> list[Heartbeat]:
        return [run.heartbeat for run in self.runs(attempt) if run.heartbeat]

    def failed_preflight(self, pod: Pod) -> bool:
        report = self.report(pod)
        return report is not None and report.health.verdict is HealthVerdict.UNHEALTHY

    def is_ready(self, pod: Pod | None, status: JobStatus) -> bool:
        """Say whether the pod would start its ranks the moment that it was told to."""
        stage, reaches_torchrun = self._readiness.get(pod.uid if pod and pod.ip else "", (None, False))
        # A new pod calls itself ready until it is told that its command can run ahead and warm up.
        return stage == status.stages_done + 1 and (reaches_torchrun or not status.reaches_torchrun)


Members = list[Pod | None]  # by node rank; None where the pod is no more


def members_of(observed: ObservedState, status: JobStatus) -> Members:
    if status.live is None:
        return []
    key = status.attempt, status.live.size
    if key not in observed.memberships:
        observed.memberships[key] = _find_members(observed, *key)
    return observed.memberships[key]


def _find_members(observed: ObservedState, attempt: int, size: int) -> Members:
    members: Members = [None] * size
    best: dict[int, tuple[bool, bool, bool, int]] = {}
    for pod in observed.pods:
        if pod.node_rank >= size or pod.first_attempt > attempt:
            continue
        took_part = observed.run(pod, attempt) is not None
        # A deleted pod that has not been heard from may be a member that is saving.
        if pod.deleting and not took_part and (observed.report(pod) or pod.termination):
            continue
        # A pod whose creation was seen late may turn up beside the spare that took its place.
        claim = (not pod.deleting, took_part, pod.started_at is not None, pod.first_attempt)
        if claim > best.get(pod.node_rank, (False, False, False, -1)):
            members[pod.node_rank], best[pod.node_rank] = pod, claim
    return members


def first_rank(observed: ObservedState, node_rank: int, attempt: int) -> int:
    """A flag to torchrun may have overridden the spec's ranks per pod, so what the pods report comes first."""
    reported = max((run.ranks for run in observed.runs(attempt)), default=0)
    return node_rank * (reported or observed.job.spec.ranks_per_pod)


_REPORTS_A_SECOND = 1000
_WRITES_A_SECOND = 10
_PODS_RECONCILED_A_SECOND = 400


def report_every(observed: ObservedState) -> int:
    """Each interval of timings must be reported before the next one replaces it."""
    wanted = math.ceil(observed.cluster.pod_count / _REPORTS_A_SECOND)
    interval = observed.job.spec.stragglers.report_seconds
    return max(1, min(wanted, int(interval / 2) if interval else wanted))


def status_seconds(observed: ObservedState) -> float:
    writing = observed.cluster.training_jobs / _WRITES_A_SECOND
    return max(observed.settings.status_seconds, writing, min_requeue_seconds(observed))


def min_requeue_seconds(observed: ObservedState) -> float:
    """The shortest time between passes that nothing has called for."""
    return observed.cluster.pod_count / _PODS_RECONCILED_A_SECOND
