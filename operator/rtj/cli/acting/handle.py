"""One job, to change and to wait for."""

import math
import time
from collections.abc import Iterator

from pydantic import ValidationError

from rtj.api.model import Json
from rtj.cli import jobs, output
from rtj.cluster.jobs import Job
from rtj.errors import RtjError
from rtj.kube.errors import ApiError, is_transient
from rtj.kube.protocol import EVENTS, JOBS
from rtj.kube.sync_client import SyncClient
from rtj.text import Tone, duration, one_line
from trainer_sidecar.protocol.durations import parse_duration

_SHORTEST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 2.0
_PAUSE_SHARE = 0.05  # of the time waited so far


def seconds_in(timeout: str) -> float:
    try:
        return (0.0 if timeout == "0" else parse_duration(timeout)) or math.inf
    except ValueError:
        raise RtjError(f"--timeout {timeout} is no duration: write it as 90s, 10m or 1h, or 0 for ever.") from None


def read_job(body: Json) -> Job:
    jobs.status_of(body)
    try:
        return Job.from_json(body)
    except ValidationError:
        name = body["metadata"]["name"]
        raise RtjError(f"This rtj can't read the spec of {name}: upgrade it to the operator's version.") from None


class Handle:
    def __init__(self, cluster: SyncClient, name: str, timeout_seconds: float) -> None:
        self._cluster, self._timeout_seconds = cluster, timeout_seconds
        self._path = cluster.within(JOBS, name)
        self._began, self._has_asked = time.monotonic(), False
        self.job = read_job(jobs.fetch(cluster, name))

    def annotate(self, key: str, value: str) -> None:
        self._patch({"metadata": {"uid": self.job.uid, "annotations": {key: value}}})

    def change(self, **spec: object) -> None:
        self._patch({"metadata": {"uid": self.job.uid}, "spec": spec})

    def messages(self, reason: str) -> dict[str, str]:
        """Of the job's events, by their names. There are none for a user who may not read them."""
        selector = f"involvedObject.uid={self.job.uid},reason={reason}"
        try:
            events = self._cluster.get(self._cluster.within(EVENTS), fieldSelector=selector)["items"]
        except RtjError:
            return {}
        return {each["metadata"]["name"]: each.get("message", "") for each in events}

    def follow(self, goal: str) -> Iterator[Job]:
        """Yield the job as it is, again and again. `goal` completes "has yet to"."""
        reason = None
        while True:
            yield self.job
            waiting = self.job.status.waiting
            if waiting and waiting.reason != reason:
                output.note(f"Waiting: {one_line(waiting.message)}", Tone.WARY)
            reason = waiting and waiting.reason
            waited = time.monotonic() - self._began
            if waited >= self._timeout_seconds:
                request = "the request stands" if self._has_asked else "nothing was changed"
                raise RtjError(
                    f"After {duration(self._timeout_seconds)}, {self.job.name} has yet to {goal}, and {request}: "
                    f"look with `rtj status {self.job.name}`, or with `rtj doctor` if nothing moves."
                )
            time.sleep(min(max(_SHORTEST_PAUSE_SECONDS, _PAUSE_SHARE * waited), _LONGEST_PAUSE_SECONDS))
            self._refresh()

    def _patch(self, patch: Json) -> None:
        self.job = read_job(self._cluster.request("PATCH", self._path, patch))
        self._has_asked = True

    def _refresh(self) -> None:
        try:
            job = read_job(self._cluster.get(self._path))
        except RtjError as error:
            if is_transient(error) and time.monotonic() < self._began + self._timeout_seconds:
                return
            if not (isinstance(error, ApiError) and error.code == 404):
                raise
            job = None
        if job is None or job.uid != self.job.uid:
            raise RtjError(f"{self.job.name} was deleted meanwhile: `rtj status` lists the jobs that there are.")
        self.job = job
