"""Derives Prometheus metrics from the status of jobs, and of groups of injected pods.

A series belongs to a job or an owner, never to a pod, a rank or a node, so their number does not grow with a job's
size.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rtj.api.status import MAX_INCIDENTS, Incident, IncidentKind, JobStatus, Phase
from rtj.cluster.jobs import Job
from rtj.control.cache import InjectedGroups


class Measure(Enum):
    INCIDENTS = auto()
    DOWNTIME_MILLISECONDS = auto()  # whole numbers: a sum that rounds down would look like a counter reset
    STEPS_LOST = auto()


Totals = Counter[tuple[Measure, IncidentKind]]


class IncidentCounters:
    """A job's incidents as counters, though its status lists only the newest and the leader may change.

    A new leader continues the last one's totals if the status still lists every incident. Otherwise it starts from 0,
    which Prometheus takes for a counter reset. Starting anywhere in between would count those incidents twice.
    """

    def __init__(self, status: JobStatus) -> None:
        self._listed = _final_incidents(status)
        self._unlisted = Totals()
        if len(status.incidents) >= MAX_INCIDENTS - 1:  # a full list may have had one taken back
            self._unlisted.subtract(_sum(self._listed))
        self.totals = _sum(self._listed) + self._unlisted

    def update(self, status: JobStatus) -> None:
        """`totals` is replaced, never changed, so another thread may read it."""
        listed = _final_incidents(status)
        if listed == self._listed:
            return
        if len(status.incidents) >= MAX_INCIDENTS:  # otherwise, what has gone is a report that a newer one replaced
            staying = {(each.time, each.kind) for each in listed}
            self._unlisted.update(_sum(each for each in self._listed if (each.time, each.kind) not in staying))
        self._listed = listed
        self.totals = self.totals | (_sum(listed) + self._unlisted)


def _final_incidents(status: JobStatus) -> list[Incident]:
    """Leave out the incident of a stop that is under way, which may yet turn out to be a crash."""
    is_open = status.live and status.live.stop and status.live.stop.incident
    return status.incidents[:-1] if is_open else status.incidents


def _sum(incidents: Iterable[Incident]) -> Totals:
    totals = Totals()
    for each in incidents:
        totals[Measure.INCIDENTS, each.kind] += 1
        totals[Measure.DOWNTIME_MILLISECONDS, each.kind] += round(1000 * (each.downtime_seconds or 0))
        totals[Measure.STEPS_LOST, each.kind] += each.steps_lost or 0
    return totals


FINISHED_SECONDS = 3600.0
MAX_FINISHED = 100

_LABELS = ("namespace", "job_name")  # `job` is the scrape's own
# By metric name: its help text, and any label beside the job's.
_GAUGES = {
    "phase": ("1 for the phase that the job is in", "phase"),
    "waiting": ("1 while pods of the job can't start", "reason"),
    "replicas": ("Pods that are training",),
    "wanted_replicas": ("spec.replicas",),
    "spares": ("Warm pods that are not training",),
    "step": ("Finished steps",),
    "final_step": ("The step at which the script's loop ends",),
    "checkpoint_step": ("The step of the newest checkpoint",),
    "goodput_ratio": ("Goodput since the job first ran, from 0 to 1",),
    "time_seconds": ("Where the time has gone. A fault moves some from kept to redone", "use"),
    "stragglers": ("Nodes that are persistently slow",),
    "relative_score": ("The worst relative score, from 0 to 1",),
    "individual_score": ("The worst individual score, from 0 to 1",),
}
_COUNTERS = {
    "attempts": ("Starts of the ranks",),
    "incidents": ("Incidents", "kind"),
    "downtime_seconds": ("Time from the last step before an incident to the first after it", "kind"),
    "steps_lost": ("Finished steps that had to be done again",),
}

_Value = float | Mapping[str, float] | None  # a mapping is by the metric's own label


class JobWithTotals(NamedTuple):
    job: Job
    totals: Totals


def job_families(jobs: Sequence[JobWithTotals], now: float) -> Iterator[Metric]:
    """`jobs` are oldest first."""
    kinds = ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS))
    by_name = {
        name: family(f"rtj_job_{name}", text, labels=(*_LABELS, *own_label))
        for family, table in kinds
        for name, (text, *own_label) in table.items()
    }
    exported = _jobs_to_export(jobs, now)
    for job, totals in exported:
        for name, value in (_state(job) | _counts(job, totals)).items():
            if isinstance(value, Mapping):
                for label, each in value.items():
                    by_name[name].add_metric((job.namespace, job.name, label), each)
            elif value is not None:
                by_name[name].add_metric((job.namespace, job.name), value)
    yield from by_name.values()
    yield _phases(each.job for each in jobs)
    yield _quarantines((each.job for each in jobs), {each.job.namespace for each in exported}, now)


def _jobs_to_export(jobs: Sequence[JobWithTotals], now: float) -> list[JobWithTotals]:
    # A job that is made again under its name may briefly overlap with the last one.
    newest = {(each.job.namespace, each.job.name): each for each in jobs}.values()
    finished = [each for each in newest if each.job.status.is_over and now < _end(each.job) + FINISHED_SECONDS]
    # A sweep of successes must not hide a failure from its alert.
    finished.sort(key=lambda each: (each.job.status.phase is Phase.FAILED, _end(each.job)), reverse=True)
    return [*(each for each in newest if not each.job.status.is_over), *finished[:MAX_FINISHED]]


def _end(job: Job) -> float:
    return job.status.completion_time or 0.0


def _phase(job: Job) -> Phase:
    return job.status.phase or Phase.PENDING


def _state(job: Job) -> dict[str, _Value]:
    status = job.status
    scores = status.stragglers.scores if status.live else []
    return {
        "phase": {_phase(job).value: 1},
        "waiting": {status.waiting.reason: 1} if status.waiting else None,
        "replicas": status.replicas if status.live else 0,
        "wanted_replicas": job.spec.replicas,
        "spares": status.spares or 0,
        "step": status.step,
        "final_step": status.total_steps,
        "checkpoint_step": status.checkpoint_step,
        "goodput_ratio": status.goodput,
        "time_seconds": dict(status.seconds) if status.seconds else None,
        "stragglers": len(status.stragglers.suspects) if status.live else 0,
        "relative_score": min((each.relative for each in scores if each.relative is not None), default=None),
        "individual_score": min((each.individual for each in scores if each.individual is not None), default=None),
    }


def _counts(job: Job, totals: Totals) -> dict[str, _Value]:
    """Each kind is there from the start, or `increase` would miss its first incident."""
    return {
        "attempts": job.status.attempt,
        "incidents": {kind.value: totals[Measure.INCIDENTS, kind] for kind in IncidentKind},
        "downtime_seconds": {kind.value: totals[Measure.DOWNTIME_MILLISECONDS, kind] / 1000 for kind in IncidentKind},
        "steps_lost": sum(totals[Measure.STEPS_LOST, kind] for kind in IncidentKind),
    }


def _phases(jobs: Iterable[Job]) -> Metric:
    family = GaugeMetricFamily("rtj_jobs", "Jobs, also those that finished long ago", labels=("phase",))
    counts = Counter(map(_phase, jobs))
    for phase in Phase:
        family.add_metric((phase.value,), counts[phase])
    return family


def _quarantines(jobs: Iterable[Job], namespaces: set[str], now: float) -> Metric:
    family = GaugeMetricFamily("rtj_quarantined_nodes", "Nodes that the namespace's jobs avoid", labels=("namespace",))
    nodes: dict[str, set[str]] = {namespace: set() for namespace in namespaces}
    for job in jobs:
        for strike in job.strikes:
            if (strike.quarantined_until or 0) > now:
                nodes.setdefault(job.namespace, set()).add(strike.node)
    for namespace, names in sorted(nodes.items()):
        family.add_metric((namespace,), len(names))
    return family


_INJECTED_LABELS = ("namespace", "owner_kind", "owner")
_INJECTED_GAUGES = {
    "pods": "Pods in which torch is running",
    "step": "Finished steps",
    "checkpoint_step": "The step of the newest checkpoint",
    "hung": "1 while training looks hung",
    "stragglers": "Nodes that are persistently slow",
    "worst_rank": "The rank with the worst score",
    "relative_score": "The worst relative score, from 0 to 1",
    "individual_score": "The worst individual score, from 0 to 1",
}


def injected_families(groups: InjectedGroups) -> Iterator[Metric]:
    gauges = {
        name: GaugeMetricFamily(f"rtj_injected_{name}", text, labels=_INJECTED_LABELS)
        for name, text in _INJECTED_GAUGES.items()
    }
    events = CounterMetricFamily("rtj_injected_events", "Events, by reason", labels=(*_INJECTED_LABELS, "reason"))
    # An owner that is made again under its name may overlap with the last one's pods.
    newest = {
        (group.job.namespace, group.owner.kind, group.owner.name): group.record
        for group in groups.by_key.values()
        if group.job and group.owner
    }
    for labels, record in newest.items():
        status, scores = record.status, record.status.stragglers.scores
        values = {
            "pods": status.replicas,
            "step": status.step,
            "checkpoint_step": status.checkpoint_step,
            "hung": record.is_hung,
            "stragglers": len(status.stragglers.suspects),
            "worst_rank": scores[0].rank if scores else None,
            "relative_score": min((each.relative for each in scores if each.relative is not None), default=None),
            "individual_score": min((e.individual for e in scores if e.individual is not None), default=None),
        }
        for name, value in values.items():
            if value is not None:
                gauges[name].add_metric(labels, value)
        for reason, count in record.counts.items():
            events.add_metric((*labels, reason), count)
    yield from (*gauges.values(), events)
