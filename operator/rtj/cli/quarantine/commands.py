"""Fetching for `rtj nodes`, and the annotation that releases a node."""

import difflib
import time
from collections.abc import Sequence

from rtj.api import names
from rtj.api.model import Json
from rtj.cli import output
from rtj.cli.acting.handle import read_job
from rtj.cli.installation import Values, find_operators, items_or_none
from rtj.cli.options import Format
from rtj.cli.quarantine.entries import Entry, State, entries_of
from rtj.cluster.jobs import releases_to_annotation
from rtj.errors import RtjError
from rtj.kube.errors import ApiError
from rtj.kube.protocol import EVENTS, JOBS, NODES
from rtj.kube.sync_client import SyncClient
from rtj.text import Tone, duration, listing, table

_TRIES = 5  # the operator writes a running job every few seconds
_STRUCK = (State.QUARANTINED, State.OVER_CAP, State.SUSPECT)


def show(cluster: SyncClient, everywhere: bool, form: Format) -> None:
    now = time.time()
    entries, doubts = _survey(cluster, list(cluster.each(JOBS if everywhere else cluster.within(JOBS))), now)
    if form is not Format.TEXT:
        output.dump({"items": [each.to_json() for each in entries]}, form)
    elif entries:
        rows = [("NAMESPACE", "NODE", "STATE", "STRIKES", "ENDS IN", "JOBS", "WHY"), *(_row(e, now) for e in entries)]
        for line in table([row[not everywhere :] for row in rows]):
            output.say(line)
    else:
        where = "any namespace" if everywhere else f"the namespace {cluster.namespace}"
        output.note(f"No node is quarantined, suspected or under notice for {where}.")
    for doubt in doubts:
        output.note(doubt, Tone.FAINT)


def release(cluster: SyncClient, node: str) -> None:
    bodies = list(cluster.each(cluster.within(JOBS)))
    entries, _ = _survey(cluster, bodies, time.time())
    struck = {each.node: each for each in entries if each.state in _STRUCK}
    marks = [each for each in entries if each.node == node and each.state not in _STRUCK]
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
    output.say(f"Released {node}: its faults no longer keep the jobs of the namespace {cluster.namespace} off it.")
    for mark in marks:
        output.note(f"It is still {mark.state}, so they may go on avoiding it. {mark.reason}", Tone.WARY)


def _survey(cluster: SyncClient, jobs: Sequence[Json], now: float) -> tuple[list[Entry], list[str]]:
    """Return the entries, and what they may lack."""
    nodes, values = items_or_none(cluster, NODES), Values.of(find_operators(cluster))
    about_nodes = cluster.within(EVENTS, namespace="default")
    events = nodes and items_or_none(cluster, about_nodes, fieldSelector="involvedObject.kind=Node")
    entries, doubts = entries_of(jobs, nodes, events or (), values.settings, now), []
    if nodes is None:
        doubts.append("You may not list nodes, so their own signs are left out, and so is the cap on quarantines.")
    if entries and not values.are_known:
        doubts.append("The operator's settings can't be read, so this goes by the chart's defaults.")
    if any(each.state is State.OVER_CAP for each in entries):
        doubts.append("OverCap nodes may be used, since only a share of the nodes is kept off, the newest first.")
    return entries, doubts


def _row(entry: Entry, now: float) -> tuple[str, ...]:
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
