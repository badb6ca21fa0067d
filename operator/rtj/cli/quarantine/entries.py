"""What stands against each node. Pure: the operator's own cache and policy are given what the user could read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum

from rtj.api.model import Json, Model, Timestamp
from rtj.api.status import Strike
from rtj.cluster.jobs import Job
from rtj.cluster.signals import SignalClass, SignalKind
from rtj.control.cache import Cache
from rtj.policy import preemption, quarantine
from rtj.policy.observed_state import ObservedState, PolicySettings


class State(StrEnum):
    QUARANTINED = "Quarantined"
    OVER_CAP = "OverCap"  # it would be quarantined, if newer ones did not fill the cap
    SUSPECT = "Suspect"
    NOTICE = "UnderNotice"
    UNHEALTHY = "Unhealthy"
    DOWN = "Down"


_STATES = {SignalClass.DOWN: State.DOWN, SignalClass.DEADLINE: State.NOTICE, SignalClass.UNHEALTHY: State.UNHEALTHY}


class Entry(Model):
    node: str
    state: State
    namespace: str | None = None  # a sign on the node itself counts for all
    jobs: list[str]
    strikes: int = 0
    until: Timestamp | None = None
    reason: str


def entries_of(
    job_bodies: Sequence[Json],
    nodes: Sequence[Json] | None,
    events: Sequence[Json],
    settings: PolicySettings,
    now: float,
) -> list[Entry]:
    """Without `nodes` the cap is unknown, and is taken to exclude none."""
    cache = Cache(settings.signals, lambda uid: None)
    for store, bodies in ((cache.jobs, job_bodies), (cache.nodes.nodes, nodes or ()), (cache.nodes.events, events)):
        for body in bodies:
            store.put(body)
    by_namespace = defaultdict(list)
    for job in filter(None, (cache.jobs.get(body["metadata"]["uid"]) for body in job_bodies)):
        by_namespace[job.namespace].append(job)
    entries: list[Entry] = []
    for jobs in by_namespace.values():
        excluded = None if nodes is None else _excluded(cache, jobs, settings, now)
        entries += [*_struck(jobs, excluded, settings, now), *_doomed(jobs, now)]
    existing = {each["metadata"]["name"] for each in nodes or ()}
    entries += [each for each in _marked(cache) if each.node in existing]  # events outlast their nodes
    return sorted(entries, key=lambda each: (list(State).index(each.state), each.namespace or "", each.node))


def _excluded(cache: Cache, jobs: Sequence[Job], settings: PolicySettings, now: float) -> set[str]:
    """The cap goes by the nodes that a job could use. A job that is over stands for the next one of its kind."""
    if not any(job.strikes for job in jobs):
        return set()
    excluded: set[str] = set()
    covered: set[str] = set()
    for is_over in (False, True):
        pools: set[str] = set()
        for job in (job for job in jobs if job.status.is_over == is_over and (job.strikes or not is_over)):
            observed = ObservedState(job, (), now, cluster=cache.cluster_around(job, 0.0), settings=settings)
            status = job.status.model_copy(update={"strikes": job.strikes})
            excluded |= quarantine.quarantined_nodes(observed, status) - covered
            pools |= cache.nodes.pool_of(job.spec)
        covered = pools
    return excluded


def _struck(jobs: Sequence[Job], excluded: set[str] | None, settings: PolicySettings, now: float) -> Iterator[Entry]:
    by_node: dict[str, list[tuple[Job, Strike]]] = defaultdict(list)
    for job in jobs:
        for strike in job.strikes:
            if now < quarantine.expiry_of(strike, settings):
                by_node[strike.node].append((job, strike))
    for node, struck in by_node.items():
        _, last = max(struck, key=lambda each: (each[1].quarantined_until or 0, each[1].time))
        is_capped = excluded is not None and node not in excluded
        names = sorted({job.name for job, _ in struck})
        yield Entry(
            node=node,
            state=(State.OVER_CAP if is_capped else State.QUARANTINED) if last.quarantined_until else State.SUSPECT,
            namespace=jobs[0].namespace,
            jobs=names,
            strikes=quarantine.count_faults([each.time for job, each in struck if job.name == name] for name in names),
            until=quarantine.expiry_of(last, settings),
            reason=last.reason,
        )


def _doomed(jobs: Sequence[Job], now: float) -> Iterator[Entry]:
    by_node = defaultdict(list)
    for job in jobs:
        for each in job.status.doomed_nodes:
            if now < each.until:
                by_node[each.node].append((job.name, each.until))
    for node, notices in by_node.items():
        yield Entry(
            node=node,
            state=State.NOTICE,
            namespace=jobs[0].namespace,
            jobs=sorted(name for name, _ in notices),
            until=max(until for _, until in notices),
            reason="Its cloud gave notice to a pod on it.",
        )


def _marked(cache: Cache) -> Iterator[Entry]:
    for node, found in cache.nodes.findings.items():
        # A node that never had such a device is not sick.
        telling = [
            each for each in found if (each.signal.kind, each.signal.value) != (SignalKind.ALLOCATABLE, "0 of 0")
        ]
        for meaning, state in _STATES.items():
            if signals := [each.signal for each in telling if each.meaning is meaning]:
                shown = ", ".join(
                    dict.fromkeys(f"{each.kind.lower()} {preemption.signal_name(each)}" for each in signals)
                )
                yield Entry(node=node, state=state, jobs=[], reason=f"It shows the {shown}.")
                break
