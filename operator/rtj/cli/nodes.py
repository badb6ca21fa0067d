"""`rtj nodes`: lists the nodes that jobs avoid and why, and releases a node from quarantine.

The operator stores no such list. Strikes are in the jobs' statuses, and node signals are on the nodes. So `entries_of`
fills the operator's own cache with what the user may read, and asks the operator's own policy. `release` annotates each
job that has a strike against the node.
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
from rtj.cli.installation import ChartValues, find_operators, list_if_allowed
from rtj.cli.jobs import parse as parse_job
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

_TRIES = 5  # a patch may conflict with the operator, which writes a running job every few seconds


class NodeState(StrEnum):
    """Why jobs avoid a node, in the order of the listing."""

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
    """One row of `rtj nodes`, and one item of its JSON."""

    node: str
    state: NodeState
    namespace: str | None = None  # None for a node signal, which applies to all namespaces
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
    """Return the sorted entries. `nodes` is None if the user may not list them; the cap is then not applied."""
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
    """Return the nodes that the cap on quarantines lets the jobs avoid.

    The cap is a share of the nodes that a job could use. A finished job stands in for the next job that will use the
    same nodes, unless an unfinished job covers them.
    """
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
    """Yield the nodes on which a pod got a preemption notice from its cloud."""
    by_node = defaultdict(list)
    for job in jobs:
        for each in job.status.noticed_nodes:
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
    """Yield each node that has a node signal, under the most serious class of its signals."""
    for node, found in cache.nodes.signals_by_node.items():
        # A node that never had such a device is not unhealthy.
        relevant = [
            each for each in found if (each.signal.kind, each.signal.value) != (SignalKind.ALLOCATABLE, "0 of 0")
        ]
        for meaning, state in _STATES.items():
            if signals := [each.signal for each in relevant if each.meaning is meaning]:
                shown = ", ".join(
                    dict.fromkeys(f"{each.kind.lower()} {preemption.signal_name(each)}" for each in signals)
                )
                yield NodeEntry(node=node, state=state, jobs=[], reason=f"It shows the {shown}.")
                break


_STRIKE_STATES = (NodeState.QUARANTINED, NodeState.OVER_CAP, NodeState.SUSPECT)


def show(cluster: SyncClient, all_namespaces: bool, fmt: Format) -> None:
    now = time.time()
    entries, notes = _fetch_entries(cluster, list(cluster.each(JOBS if all_namespaces else cluster.within(JOBS))), now)
    if fmt is not Format.TEXT:
        output.dump({"items": [each.to_json() for each in entries]}, fmt)
    elif entries:
        rows = [("NAMESPACE", "NODE", "STATE", "STRIKES", "ENDS IN", "JOBS", "WHY"), *(_row(e, now) for e in entries)]
        for line in table([row[not all_namespaces :] for row in rows]):
            output.stdout(line)
    else:
        where = "any namespace" if all_namespaces else f"the namespace {cluster.namespace}"
        output.stderr(f"No node is quarantined, suspected or under notice for {where}.")
    for note in notes:
        output.stderr(note, Tone.FAINT)


def release(cluster: SyncClient, node: str) -> None:
    """Release the node from its strikes in every job of the namespace."""
    bodies = list(cluster.each(cluster.within(JOBS)))
    entries, _ = _fetch_entries(cluster, bodies, time.time())
    struck = {each.node: each for each in entries if each.state in _STRIKE_STATES}
    other_entries = [each for each in entries if each.node == node and each.state not in _STRIKE_STATES]
    if node not in struck:
        if other_entries:
            remedy = f"it is {other_entries[0].state}, which ends when its cause is gone (`rtj nodes` shows it)."
        elif near := difflib.get_close_matches(node, struck):
            remedy = f"did you mean {listing(near, 'or')}?"
        else:
            remedy = "`rtj nodes -A` lists the nodes that have strikes."
        raise RtjError(f"Node {node} has no strikes in the namespace {cluster.namespace}: {remedy}")
    for body in bodies:
        if body["metadata"]["name"] in struck[node].jobs:
            _release_from(cluster, body, node)
    output.stdout(f"Released {node}: its faults no longer keep the jobs of the namespace {cluster.namespace} off it.")
    for entry in other_entries:
        output.stderr(f"It is still {entry.state}, so they may go on avoiding it. {entry.reason}", Tone.WARNING)


def _fetch_entries(cluster: SyncClient, jobs: Sequence[Json], now: float) -> tuple[list[NodeEntry], list[str]]:
    """Return the entries, and notes on what they may lack or how to read them."""
    nodes, values = list_if_allowed(cluster, NODES), ChartValues.of(find_operators(cluster))
    about_nodes = cluster.within(EVENTS, namespace="default")
    events = nodes and list_if_allowed(cluster, about_nodes, fieldSelector="involvedObject.kind=Node")
    entries, notes = entries_of(jobs, nodes, events or (), values.settings, now), []
    if nodes is None:
        notes.append("You may not list nodes, so node signals and the cap on quarantines are left out.")
    if entries and not values.are_known:
        notes.append("The operator's settings can't be read, so the chart's defaults are assumed.")
    if any(each.state is NodeState.OVER_CAP for each in entries):
        notes.append("OverCap nodes may be used, since only a share of the nodes can be quarantined, the newest first.")
    return entries, notes


def _row(entry: NodeEntry, now: float) -> tuple[str, ...]:
    left = duration(entry.until - now) if entry.until else "-"
    jobs = ",".join(entry.jobs) or "-"
    return entry.namespace or "*", entry.node, entry.state, str(entry.strikes or "-"), left, jobs, entry.reason


def _release_from(cluster: SyncClient, body: Json, node: str) -> None:
    """Add the node to the job's annotation of released nodes, retrying on a conflict."""
    path = cluster.within(JOBS, body["metadata"]["name"])
    for tries_left in reversed(range(_TRIES)):
        job = parse_job(body)
        releases = {each.node: each.time for each in job.status.strikes if each.node == node or job.has_released(each)}
        # With the resourceVersion, two users who release nodes at once can't undo each other's change.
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
