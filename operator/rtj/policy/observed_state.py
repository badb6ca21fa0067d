"""The policy's input: everything that one reconcile of a job may depend on.

`ObservedState` holds the job, its pods, the pods' newest reports, the state of the cluster and the time. It is
immutable, so its indexes are computed once and shared by all policies.

The members of an attempt are not stored, since the status must stay small. `members_of` derives them from three rules:
an attempt starts only when each node rank has exactly one pod that is not being deleted, a pod that is created later is
labelled with a later attempt, and node ranks change only between attempts.

The functions at the end slow routine traffic down as the cluster grows, so that the operator's load stays level. They
never delay anything urgent, such as the report of a failed rank.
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

_REPORTS_A_SECOND = 1000
_WRITES_A_SECOND = 10
_PODS_RECONCILED_A_SECOND = 400


@dataclass(frozen=True)
class PolicySettings:
    """The operator's configuration, as far as the policy depends on it."""

    handover_seconds: float = 8.0  # the longest that a pod under notice trains on while its replacement warms up
    status_seconds: float = 5.0  # the shortest time between writes that carry only progress
    quarantine_strikes: int = 3
    quarantine_seconds: float = 3600.0  # also how long a strike counts
    quarantine_share: float = 0.25
    explain_seconds: float = 10.0  # without progress in starting pods, before a job says why it waits
    explain_seconds_with_autoscaler: float = 60.0
    release_seconds: float = 60.0  # the same, before a job deletes its idle pods
    patient_release_seconds: float = 900.0  # `release_seconds` with an autoscaler, and for a job that has been training
    autoscaler: bool | None = None  # None means: detect it
    sidecar_requests: Amounts = field(default_factory=Amounts)
    secret: bytes = field(default=b"", repr=False)  # from which each attempt's MPI key is derived
    signals: SignalTable = field(default=SignalTable())
    error_patterns: ErrorPatternTable = field(default=ErrorPatternTable())


@dataclass(frozen=True, slots=True)
class PodLink:
    """A pod's newest report. A new leader has none until the pod's sidecar has connected to it."""

    report: PodReport
    lost_at: float | None = None  # when the connection was lost, if it is down


@dataclass(frozen=True)
class ClusterState:
    """What the policy knows of the nodes, and of the other jobs."""

    node_signals: Mapping[str, Sequence[ClassifiedSignal]] = field(default_factory=dict)  # of the nodes that have any
    node_count: int = 0  # of the nodes that the job could use
    strikes: Sequence[Sequence[Strike]] = ()  # of each other job in the namespace
    listening_since: float = 0.0  # when sidecars could first reach this operator
    capacity: ClusterCapacity | None = None  # of the newest scan, however old
    pod_count: int = 0  # of all jobs that this operator serves
    training_jobs: int = 0
    path_sharers: Sequence[Job] = ()  # the namespace's other unfinished jobs with the same checkpoint folder
    predecessors: Sequence[Pod] = ()  # of a deleted job of the same name; listed only before the first attempt

    @cached_property
    def unhealthy_counts(self) -> Counter[str]:
        """For each signal key, the number of nodes that it marks as unhealthy."""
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
    create_error: str | None = None  # the API server's last error in creating a pod, until it accepts one

    @cached_property
    def pods_with_signals(self) -> dict[str, Pod]:
        """By uid, the few pods that have a node signal: on the pod, on its node, or from its cloud."""
        noticed = {uid for uid, link in self.links.items() if link.report.cloud_notices}
        return {
            pod.uid: pod
            for pod in self.pods
            if pod.signals or pod.node in self.cluster.node_signals or pod.uid in noticed
        }

    @cached_property
    def may_have_notice(self) -> set[str]:
        """The uids of the pods that have a node signal, are being deleted or have had SIGTERM."""
        leaving = (uid for uid, link in self.links.items() if link.report.leaving)
        return {*self.pods_with_signals, *leaving, *(pod.uid for pod in self.pods if pod.deleting)}

    @cached_property
    def oldest_first(self) -> list[Pod]:
        return sorted(self.pods, key=attrgetter("first_attempt", "node_rank"))

    @cached_property
    def memberships(self) -> dict[tuple[int, int], list[Pod | None]]:
        """The cache of `members_of`, by attempt and size."""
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
        """Leave out the finished `Training`s that a restarted script enters again, whose steps are old."""
        progresses = [run.progress for run in runs if run.progress]
        newest = max((each.training for each in progresses), default=0)
        reached = self.job.status.goodput_inputs.training
        return [each for each in progresses if each.training == newest and (newest >= reached or each.latest)]

    @cached_property
    def _readiness(self) -> dict[str, tuple[int | None, bool]]:
        """For each connected pod that has passed its checks: its ready stage, and whether it reaches torchrun."""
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
        """Return what the pod reports of its part in `attempt`, if it has one."""
        return self._runs[attempt].get(pod.uid) if pod else None

    def runs(self, attempt: int) -> list[AttemptReport]:
        return list(self._runs[attempt].values())

    def progresses(self, attempt: int) -> list[TrainingProgress]:
        """Return the pods' progress in the script's newest `Training`. A script without `Training` has none."""
        return list(self._progresses.get(attempt, ()))

    def reported_step(self, attempt: int) -> int | None:
        """Return the furthest step: that of `Training`, or else the optimizer's steps since the attempt began."""
        steps = [each.latest.step if each.latest else each.resumed_step for each in self.progresses(attempt)]
        return max(steps or [heartbeat.steps for heartbeat in self.heartbeats(attempt)], default=None)

    def heartbeats(self, attempt: int) -> list[Heartbeat]:
        return [run.heartbeat for run in self.runs(attempt) if run.heartbeat]

    def failed_preflight(self, pod: Pod) -> bool:
        report = self.report(pod)
        return report is not None and report.health.verdict is HealthVerdict.UNHEALTHY

    def is_ready(self, pod: Pod | None, status: JobStatus) -> bool:
        """Return whether the pod is warm: it would start its ranks as soon as an attempt began."""
        stage, reaches_torchrun = self._readiness.get(pod.uid if pod and pod.ip else "", (None, False))
        # A new pod calls itself ready until it is told that its command can run ahead and warm up.
        return stage == status.stages_done + 1 and (reaches_torchrun or not status.reaches_torchrun)


Members = list[Pod | None]  # by node rank; None where the pod is gone


def members_of(observed: ObservedState, status: JobStatus) -> Members:
    """Return the pods of the live attempt by node rank, or nothing if no attempt is live."""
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
        # A deleted pod that has not reported yet may be a member that is saving.
        if pod.deleting and not took_part and (observed.report(pod) or pod.termination):
            continue
        # A pod whose creation was seen late may turn up beside the spare that took its place.
        claim = (not pod.deleting, took_part, pod.started_at is not None, pod.first_attempt)
        if claim > best.get(pod.node_rank, (False, False, False, -1)):
            members[pod.node_rank], best[pod.node_rank] = pod, claim
    return members


def first_rank(observed: ObservedState, node_rank: int, attempt: int) -> int:
    """Return a pod's first global rank. The pods' reports win over the spec, which torchrun's flags may override."""
    reported = max((run.ranks for run in observed.runs(attempt)), default=0)
    return node_rank * (reported or observed.job.spec.ranks_per_pod)


def report_every(observed: ObservedState) -> int:
    """Return the seconds between a pod's reports. Each interval of timings must be sent before the next replaces it."""
    wanted = math.ceil(observed.cluster.pod_count / _REPORTS_A_SECOND)
    interval = observed.job.spec.stragglers.report_seconds
    return max(1, min(wanted, int(interval / 2) if interval else wanted))


def status_seconds(observed: ObservedState) -> float:
    """Return the shortest time between two writes of a status that differ only in progress."""
    writing = observed.cluster.training_jobs / _WRITES_A_SECOND
    return max(observed.settings.status_seconds, writing, min_requeue_seconds(observed))


def min_requeue_seconds(observed: ObservedState) -> float:
    """Return the shortest time between two reconciles that no event has called for."""
    return observed.cluster.pod_count / _PODS_RECONCILED_A_SECOND
