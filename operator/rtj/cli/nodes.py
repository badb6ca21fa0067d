"""What stands against each node. Pure: the operator's own cache and policy are given what the user could read.

Fetching for `rtj nodes`, and the annotation that releases a node.
"""

import difflib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum

from rtj.api import names
from rtj.api.model import Json, Model, Timestamp
from rtj.api.status import Strike
from rtj.cli import output
from rtj.cli.actions import read_job
from rtj.cli.installation import ChartValues, find_operators, list_if_allowed
from rtj.cli.options import Format
from rtj.cluster.jobs import Job, releases_to_annotation
from rtj.cluster.signals import SignalClass, SignalKind
from rtj.control.cache import Cache
from rtj.errors import RtjError
from rtj.kube.errors import ApiError
from rtj.kube.protocol import EVENTS, JOBS, NODES
from rtj.kube.sync_client import SyncClient
from rtj.policy import preemption, quarantine
from rtj.policy.observed_state import ObservedState, PolicySettings
from rtj.text import Tone, duration, listing, table

_TRIES = 5  # the operator writes a running job every few seconds


class NodeState(StrEnum):
    QUARANTINED = "Quarantined"
    OVER_CAP = "OverCap"  # it would be quarantined, if newer ones did not fill the cap
    SUSPECT = "Suspect"
    NOTICE = "UnderNotice"
    UNHEALTHY = "Unhealthy"
    DOWN = "Down"


_STATES = {
    SignalClass.DOWN: NodeState.DOWN,
    SignalClass.DEADLINE: NodeState.NOTICE,
    SignalClass.UNHEALTHY: NodeState.UNHEALTHY,
}


class NodeEntry(Model):
    node: str
    state: NodeState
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
) -> list[NodeEntry]:
    """Without `nodes` the cap is unknown, and is taken to exclude none."""
    cache = Cache(settings.signals, lambda uid: None)
    for store, bodies in ((cache.jobs, job_bodies), (cache.nodes.nodes, nodes or ()), (cache.nodes.events, events)):
        for body in bodies:
            store.put(body)
    by_namespace = defaultdict(list)
    for job in filter(None, (cache.jobs.get(body["metadata"]["uid"]) for body in job_bodies)):
        by_namespace[job.namespace].append(job)
    entries: list[NodeEntry] = []
    for jobs in by_namespace.values():
        excluded = None if nodes is None else _excluded(cache, jobs, settings, now)
        entries += [*_strike_entries(jobs, excluded, settings, now), *_notice_entries(jobs, now)]
    existing = {each["metadata"]["name"] for each in nodes or ()}
    entries += [each for each in _signal_entries(cache) if each.node in existing]  # events outlast their nodes
    return sorted(entries, key=lambda each: (list(NodeState).index(each.state), each.namespace or "", each.node))


def _excluded(cache: Cache, jobs: Sequence[Job], settings: PolicySettings, now: float) -> set[str]:
    """The cap goes by the nodes that a job could use. A job that is over stands for the next one of its kind."""
    if not any(job.strikes for job in jobs):
        return set()
    excluded: set[str] = set()
    covered: set[str] = set()
    for is_over in (False, True):
        pools: set[str] = set()
        for job in (job for job in jobs if job.status.is_over == is_over and (job.strikes or not is_over)):
            observed = ObservedState(job, (), now, cluster=cache.cluster_state_for(job, 0.0), settings=settings)
            status = job.status.model_copy(update={"strikes": job.strikes})
            excluded |= quarantine.quarantined_nodes(observed, status) - covered
            pools |= cache.nodes.pool_of(job.spec)
        covered = pools
    return excluded


def _strike_entries(
    jobs: Sequence[Job], excluded: set[str] | None, settings: PolicySettings, now: float
) -> Iterator[NodeEntry]:
    by_node: dict[str, list[tuple[Job, Strike]]] = defaultdict(list)
    for job in jobs:
        for strike in job.strikes:
            if now < quarantine.expiry_of(strike, settings):
                by_node[strike.node].append((job, strike))
    for node, struck in by_node.items():
        _, last = max(struck, key=lambda each: (each[1].quarantined_until or 0, each[1].time))
        is_capped = excluded is not None and node not in excluded
        names = sorted({job.name for job, _ in struck})
        yield NodeEntry(
            node=node,
            state=(NodeState.OVER_CAP if is_capped else NodeState.QUARANTINED)
            if last.quarantined_until
            else NodeState.SUSPECT,
            namespace=jobs[0].namespace,
            jobs=names,
            strikes=quarantine.count_faults([each.time for job, each in struck if job.name == name] for name in names),
            until=quarantine.expiry_of(last, settings),
            reason=last.reason,
        )


def _notice_entries(jobs: Sequence[Job], now: float) -> Iterator[NodeEntry]:
    by_node = defaultdict(list)
    for job in jobs:
        for each in job.status.doomed_nodes:
            if now < each.until:
                by_node[each.node].append((job.name, each.until))
    for node, notices in by_node.items():
        yield NodeEntry(
            node=node,
            state=NodeState.NOTICE,
            namespace=jobs[0].namespace,
            jobs=sorted(name for name, _ in notices),
            until=max(until for _, until in notices),
            reason="Its cloud gave notice to a pod on it.",
        )


def _signal_entries(cache: Cache) -> Iterator[NodeEntry]:
    for node, found in cache.nodes.signals_by_node.items():
        # A node that never had such a device is not sick.
        telling = [
            each for each in found if (each.signal.kind, each.signal.value) != (SignalKind.ALLOCATABLE, "0 of 0")
        ]
        for meaning, state in _STATES.items():
            if signals := [each.signal for each in telling if each.meaning is meaning]:
                shown = ", ".join(
                    dict.fromkeys(f"{each.kind.lower()} {preemption.signal_name(each)}" for each in signals)
                )
                yield NodeEntry(node=node, state=state, jobs=[], reason=f"It shows the {shown}.")
                break


_STRIKE_STATES = (NodeState.QUARANTINED, NodeState.OVER_CAP, NodeState.SUSPECT)


def show(cluster: SyncClient, everywhere: bool, form: Format) -> None:
    now = time.time()
    entries, doubts = _fetch_entries(cluster, list(cluster.each(JOBS if everywhere else cluster.within(JOBS))), now)
    if form is not Format.TEXT:
        output.dump({"items": [each.to_json() for each in entries]}, form)
    elif entries:
        rows = [("NAMESPACE", "NODE", "STATE", "STRIKES", "ENDS IN", "JOBS", "WHY"), *(_row(e, now) for e in entries)]
        for line in table([row[not everywhere :] for row in rows]):
            output.stdout(line)
    else:
        where = "any namespace" if everywhere else f"the namespace {cluster.namespace}"
        output.stderr(f"No node is quarantined, suspected or under notice for {where}.")
    for doubt in doubts:
        output.stderr(doubt, Tone.FAINT)


def release(cluster: SyncClient, node: str) -> None:
    bodies = list(cluster.each(cluster.within(JOBS)))
    entries, _ = _fetch_entries(cluster, bodies, time.time())
    struck = {each.node: each for each in entries if each.state in _STRIKE_STATES}
    marks = [each for each in entries if each.node == node and each.state not in _STRIKE_STATES]
    if node not in struck:
        if marks:
            remedy = f"it is {marks[0].state}, which ends when that sign goes (`rtj nodes` shows it)."
        elif near := difflib.get_close_matches(node, struck):
            remedy = f"did you mean {listing(near, 'or')}?"
        else:
            remedy = "`rtj nodes -A` lists the nodes that have some."
        raise RtjError(f"Node {node} has no strikes in the namespace {cluster.namespace}: {remedy}")
    for body in bodies:
        if body["metadata"]["name"] in struck[node].jobs:
            _release_from(cluster, body, node)
    output.stdout(f"Released {node}: its faults no longer keep the jobs of the namespace {cluster.namespace} off it.")
    for mark in marks:
        output.stderr(f"It is still {mark.state}, so they may go on avoiding it. {mark.reason}", Tone.WARY)


def _fetch_entries(cluster: SyncClient, jobs: Sequence[Json], now: float) -> tuple[list[NodeEntry], list[str]]:
    """Return the entries, and what they may lack."""
    nodes, values = list_if_allowed(cluster, NODES), ChartValues.of(find_operators(cluster))
    about_nodes = cluster.within(EVENTS, namespace="default")
    events = nodes and list_if_allowed(cluster, about_nodes, fieldSelector="involvedObject.kind=Node")
    entries, doubts = entries_of(jobs, nodes, events or (), values.settings, now), []
    if nodes is None:
        doubts.append("You may not list nodes, so their own signs are left out, and so is the cap on quarantines.")
    if entries and not values.are_known:
        doubts.append("The operator's settings can't be read, so this goes by the chart's defaults.")
    if any(each.state is NodeState.OVER_CAP for each in entries):
        doubts.append("OverCap nodes may be used, since only a share of the nodes is kept off, the newest first.")
    return entries, doubts


def _row(entry: NodeEntry, now: float) -> tuple[str, ...]:
    left = duration(entry.until - now) if entry.until else "-"
    jobs = ",".join(entry.jobs) or "-"
    return entry.namespace or "*", entry.node, entry.state, str(entry.strikes or "-"), left, jobs, entry.reason


def _release_from(cluster: SyncClient, body: Json, node: str) -> None:
    path = cluster.within(JOBS, body["metadata"]["name"])
    for tries_left in reversed(range(_TRIES)):
        job = read_job(body)
        releases = {each.node: each.time for each in job.status.strikes if each.node == node or job.has_released(each)}
        # The version keeps two users' releases from undoing each other.
        metadata = {
            "resourceVersion": body["metadata"]["resourceVersion"],
            "annotations": {names.RELEASED_NODES_ANNOTATION: releases_to_annotation(releases)},
        }
        try:
            cluster.request("PATCH", path, {"metadata": metadata})
            return
        except ApiError as error:
            if error.code == 404:  # its strikes went with it
                return
            if error.code != 409 or not tries_left:
                raise
        body = cluster.get(path)
