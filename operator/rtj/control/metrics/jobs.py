"""The metrics of jobs, read from their status."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rtj.api.status import IncidentKind, Phase
from rtj.cluster.jobs import Job
from rtj.control.metrics.tally import Measure, Totals

FINISHED_SECONDS = 3600.0
MAX_FINISHED = 100

_LABELS = ("namespace", "job_name")  # `job` is the scrape's own
# By name: the text, and any label beside the job's.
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


class Tallied(NamedTuple):
    job: Job
    totals: Totals


def families(jobs: Sequence[Tallied], now: float) -> Iterator[Metric]:
    """`jobs` are oldest first."""
    kinds = ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS))
    by_name = {
        name: family(f"rtj_job_{name}", text, labels=(*_LABELS, *own_label))
        for family, table in kinds
        for name, (text, *own_label) in table.items()
    }
    shown = _to_show(jobs, now)
    for job, totals in shown:
        for name, value in (_state(job) | _counts(job, totals)).items():
            if isinstance(value, Mapping):
                for label, each in value.items():
                    by_name[name].add_metric((job.namespace, job.name, label), each)
            elif value is not None:
                by_name[name].add_metric((job.namespace, job.name), value)
    yield from by_name.values()
    yield _phases(each.job for each in jobs)
    yield _quarantines((each.job for each in jobs), {each.job.namespace for each in shown}, now)


def _to_show(jobs: Sequence[Tallied], now: float) -> list[Tallied]:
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
