"""An event on a job, or on the owner of guests.

Emits events in the background: they are never worth delaying a restart for.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Mapping

from rtj.api import names
from rtj.api.model import Json, format_time
from rtj.api.status import IncidentKind
from rtj.cluster.jobs import Job, Owner
from rtj.control import logs
from rtj.kube import protocol
from rtj.kube.async_client import AsyncClient
from rtj.kube.errors import ApiError
from rtj.policy.decision import Event

_MAX_MESSAGE_CHARACTERS = 1024


def build_event(job: Job, key: str, reason: str, message: str, warning: bool, now: float) -> Json:
    """`key` goes into the name, so that the API server refuses a repeat."""
    if len(message) > _MAX_MESSAGE_CHARACTERS:  # a traceback's point is at its end
        half = _MAX_MESSAGE_CHARACTERS // 2 - 3
        message = f"{message[:half]} ... {message[-half:]}"
    time, about = format_time(now), job.injected_owner or Owner(names.API_VERSION, names.KIND, job.name, job.uid)
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{job.name[:200].rstrip('.-')}.{key}", "namespace": job.namespace},
        "involvedObject": {
            "apiVersion": about.api_version,
            "kind": about.kind,
            "namespace": job.namespace,
            "name": about.name,
            "uid": about.uid,
        },
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": "rtj"},
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    }


log = logging.getLogger(__name__)

_BACKLOG = 1000
_REMEMBERED = 10_000
_PODS_ONE_BY_ONE = 16
_INCIDENTS = frozenset(kind.value for kind in IncidentKind)


class EventRecorder:
    def __init__(self, api: AsyncClient) -> None:
        self._api = api
        self._backlog: asyncio.Queue[tuple[Json, Json]] = asyncio.Queue(_BACKLOG)
        self._emitted: OrderedDict[str, bool] = OrderedDict()  # whether it was sent

    def emit(self, job: Job, event: Event, occasion: object = None) -> None:
        """Emit the event once for each `occasion`, however many pods report it and however often."""
        key = names.digest(job.uid, event, occasion, length=16)
        if self._emitted.get(key):
            return
        body = build_event(job, key, event.reason, event.message, event.warning, time.time())
        fields = _subject(job, event).fields
        # One that finds the backlog full is logged all the same, and is sent if it comes up again.
        if key not in self._emitted:
            level = logging.WARNING if event.warning else logging.INFO
            log.log(level, "%s", body["message"], extra={"fields": {**fields, "event": event.reason}})
        self._emitted[key] = not self._backlog.full()
        if self._emitted[key]:
            self._backlog.put_nowait((body, fields))
        if len(self._emitted) > _REMEMBERED:
            self._emitted.popitem(last=False)

    def emit_for_pods(self, job: Job, verb: str, names_by_uid: Mapping[str, str]) -> None:
        """An event for each of thousands of pods would crowd out those that matter."""
        if len(names_by_uid) > _PODS_ONE_BY_ONE:
            self.emit(job, Event(f"Pod{verb}", f"{verb} {len(names_by_uid)} pods."), occasion=min(names_by_uid))
        else:
            for uid, name in names_by_uid.items():
                self.emit(job, Event(f"Pod{verb}", f"{verb} pod {name}."), occasion=uid)

    async def send_for_ever(self) -> None:
        while True:
            body, fields = await self._backlog.get()
            try:
                await self._api.request("POST", protocol.within(body["metadata"]["namespace"], protocol.EVENTS), body)
            except Exception as error:
                if not (isinstance(error, ApiError) and error.code == 409):
                    log.warning("Event %s was not stored: %r", body["reason"], error, extra={"fields": fields})


def _subject(job: Job, event: Event) -> logs.JobLogFields:
    """One write may record an incident and open the next attempt. The incident belongs to the one that it ended."""
    at_the_start = logs.current_job()
    if event.reason in _INCIDENTS and at_the_start and at_the_start.uid == job.uid:
        return at_the_start
    return logs.JobLogFields.of(job)
