"""Reads and watches jobs and their histories, and turns failures into messages with a remedy.

A watch may last for days, so `retry_stream` carries it through restarts of the API server and a laptop's sleep.
"""

import difflib
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from pydantic import ValidationError

from rtj.api import history, names
from rtj.api.history import History
from rtj.api.model import Json, parse_time
from rtj.api.status import JobStatus
from rtj.cli import output
from rtj.cluster.jobs import Job
from rtj.errors import RtjError
from rtj.kube.errors import ApiError, is_transient
from rtj.kube.protocol import JOBS
from rtj.kube.sync_client import SyncClient
from rtj.text import Tone, listing

HISTORIES = f"/apis/{names.API_VERSION}/{history.PLURAL}"
_NAME = re.compile(r"[a-z0-9.-]+")

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 8.0
RENEW_SECONDS = 10  # a stalled stream looks like a quiet one, so cheap ones are reopened this often

Item = TypeVar("Item")


def fetch(cluster: SyncClient, name: str) -> Json:
    """Return the job's object. If there is none, raise with a hint about what the user may have meant."""
    try:
        return cluster.get(cluster.within(JOBS, name))
    except ApiError as error:
        if error.code == 404 and error.about_object:
            raise RtjError(
                f"There is no job {name} in the namespace {cluster.namespace}: {_hint(cluster, name)}"
            ) from None
        raise


def parse(job: Json) -> Job:
    """Return the object as a `Job`. One that this release can't read was probably written by a newer operator."""
    try:
        return Job.from_json(job)
    except ValidationError as error:
        section = "status" if error.title == JobStatus.__name__ else "spec"
        field, name = ".".join(map(str, [section, *error.errors()[0]["loc"]])), job["metadata"]["name"]
        raise RtjError(f"This rtj can't read {field} of {name}: upgrade it to the operator's version.") from None


def created_at(job: Json) -> float:
    return parse_time(job["metadata"]["creationTimestamp"])


def namespace_of(cluster: SyncClient, name: str) -> str:
    """Return the one namespace that has a job of this name, for `-A` with a name."""
    found = [each["metadata"]["namespace"] for each in cluster.each(JOBS, fieldSelector=f"metadata.name={name}")]
    if not found:
        raise RtjError(f"There is no job {name} in any namespace: `rtj status -A` lists them.")
    if len(found) > 1:
        raise RtjError(f"Several namespaces have a job {name}: pass -n with {listing(found, 'or')}.")
    return str(found[0])


def history_of(cluster: SyncClient, job: Json) -> History:
    """Return the job's TrainingHistory, or an empty one if it is missing, forbidden or unreadable."""
    metadata = job["metadata"]
    body = cluster.find(cluster.within(HISTORIES, metadata["name"], namespace=metadata["namespace"]))
    if body is None or all(each["uid"] != metadata["uid"] for each in body["metadata"].get("ownerReferences", ())):
        return History()  # any that is there belongs to an earlier job of that name
    try:
        return History.model_validate(body.get("history", {}))
    except ValidationError:
        return History()


def _hint(cluster: SyncClient, name: str) -> str:
    everywhere = cluster.find(JOBS, fieldSelector=f"metadata.name={name}") if _NAME.fullmatch(name) else None
    if elsewhere := [f"-n {each['metadata']['namespace']}" for each in (everywhere or {}).get("items", ())]:
        return f"pass {listing(elsewhere, 'or')}, where there is one."
    try:
        known = cluster.names(cluster.within(JOBS))
    except ApiError:
        return "check the name, and -n."
    if near := difflib.get_close_matches(name, known) or [each for each in known if name in each]:
        return f"did you mean {listing(near, 'or')}?"
    return f"it has {listing(known)}." if known else "it has none at all, so look for yours with `rtj status -A`."


def retry_stream(once: Callable[[], Iterator[Item]], is_quiet: bool = False) -> Iterator[Item]:
    """Yield the items of `once()` for ever. Call it again when it ends, and with backoff after a transient error."""
    pause = FIRST_PAUSE_SECONDS
    while True:
        try:
            for item in once():
                pause = FIRST_PAUSE_SECONDS
                yield item
        except RtjError as error:
            if not is_transient(error):
                raise
            if pause == 4 * FIRST_PAUSE_SECONDS and not is_quiet:  # only once, at the third failure in a row
                output.stderr("rtj: lost the connection to the cluster; still trying.", Tone.WARNING)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        time.sleep(pause)


def watch_job(cluster: SyncClient, job: Json) -> Iterator[Json]:
    """Yield the job's object whenever it changes, until the job is deleted."""
    name, uid = job["metadata"]["name"], job["metadata"]["uid"]

    def once() -> Iterator[Json | None]:
        try:
            yield cluster.get(cluster.within(JOBS, name))  # a new watch would miss an earlier deletion
        except ApiError as error:
            if error.code != 404:
                raise
            yield None
        for event in cluster.watch(cluster.within(JOBS), RENEW_SECONDS, fieldSelector=f"metadata.name={name}"):
            yield None if event["type"] == "DELETED" else event["object"]

    for version in retry_stream(once):
        if version is None or version["metadata"]["uid"] != uid:
            return
        if version != job:
            yield (job := version)
