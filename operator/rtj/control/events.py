"""Emits Kubernetes events, and logs them. They are sent in the background, so that none delays a restart."""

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

log = logging.getLogger(__name__)

_MAX_MESSAGE_CHARACTERS = 1024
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
        body = _build_event(job, key, event.reason, event.message, event.warning, time.time())
        fields = _log_fields(job, event).fields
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
        """Emit an event for each pod, or one for all if they are many: thousands would crowd out those that matter."""
        if len(names_by_uid) > _PODS_ONE_BY_ONE:
            self.emit(job, Event(f"Pod{verb}", f"{verb} {len(names_by_uid)} pods."), occasion=min(names_by_uid))
        else:
            for uid, name in names_by_uid.items():
                self.emit(job, Event(f"Pod{verb}", f"{verb} pod {name}."), occasion=uid)

    async def send_forever(self) -> None:
        while True:
            body, fields = await self._backlog.get()
            try:
                await self._api.request("POST", protocol.within(body["metadata"]["namespace"], protocol.EVENTS), body)
            except Exception as error:
                if not (isinstance(error, ApiError) and error.code == 409):
                    log.warning("Event %s was not stored: %r", body["reason"], error, extra={"fields": fields})


def _log_fields(job: Job, event: Event) -> logs.JobLogFields:
    """Log an incident with the attempt that it ended, though the same status write may have started the next."""
    at_the_start = logs.current_job()
    if event.reason in _INCIDENTS and at_the_start and at_the_start.uid == job.uid:
        return at_the_start
    return logs.JobLogFields.of(job)


def _build_event(job: Job, key: str, reason: str, message: str, warning: bool, now: float) -> Json:
    """Build an event on the job, or on injected pods' owner. `key` is in its name, so that a repeat is refused."""
    if len(message) > _MAX_MESSAGE_CHARACTERS:  # keep the end too, which in a traceback has the error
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
