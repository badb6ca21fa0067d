"""Lists all nodes and pods when a job is waiting. Watching every pod of a cluster would cost memory all the time."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from rtj.api.units import ONE
from rtj.cluster.nodes import AUTOSCALERS, SCHEDULED_PODS_SELECTOR, ClusterCapacity, NodeCapacity, requests_of
from rtj.cluster.pods import shortened
from rtj.kube import protocol
from rtj.kube.async_client import AsyncClient
from rtj.kube.errors import ApiError

log = logging.getLogger(__name__)

_SHORTEST_PAUSE_SECONDS = 3.0
_PAUSE_SECONDS_PER_OBJECT = 0.005  # not by the time taken, or one slow answer would hold up every reason for minutes
_COMPLAINTS = ("FailedCreatePodSandBox", "FailedMount", "FailedAttachVolume")  # the most telling last


def pause_after(survey: ClusterCapacity) -> float:
    objects = sum(1 + room.used["pods"] // ONE for room in survey.nodes or ())
    return max(_SHORTEST_PAUSE_SECONDS, _PAUSE_SECONDS_PER_OBJECT * objects)


class CapacityScanner:
    def __init__(self, api: AsyncClient, mark_job: Callable[[str], None], namespaces: Sequence[str] = ()) -> None:
        self._api = api
        self._mark_job = mark_job
        self._namespaces = namespaces
        self._askers: set[str] = set()
        self._asked = asyncio.Event()
        self.capacity: ClusterCapacity | None = None

    def request_scan(self, job_uid: str) -> None:
        """The job gets another pass when the survey is there. All waiting jobs share one."""
        self._askers.add(job_uid)
        self._asked.set()

    async def survey_for_ever(self) -> None:
        while await self._asked.wait():
            self._asked.clear()
            askers, self._askers, began = self._askers, set(), time.time()
            try:
                self.capacity = ClusterCapacity(
                    began, await self._rooms(), await self._autoscales(), await self._complaints()
                )
            except Exception as error:
                log.warning("The cluster's room is unknown, so waiting jobs can only quote the scheduler: %r", error)
                self.capacity = ClusterCapacity(began)
            for job_uid in askers:
                self._mark_job(job_uid)
            await asyncio.sleep(pause_after(self.capacity))

    async def _rooms(self) -> list[NodeCapacity] | None:
        if self._namespaces:  # others' pods take room too, and may not be read
            return None
        rooms = {
            body["metadata"]["name"]: NodeCapacity.from_json(body) async for body in self._api.each(protocol.NODES)
        }
        async for pod in self._api.each(protocol.PODS, fieldSelector=SCHEDULED_PODS_SELECTOR):
            if room := rooms.get(pod["spec"]["nodeName"]):
                room.used.update(requests_of(pod["spec"]), pods=ONE)
        return list(rooms.values())

    async def _complaints(self) -> dict[str, str]:
        return {
            event["involvedObject"].get("uid", ""): shortened(event.get("message", ""))
            for path in [protocol.within(scope, protocol.EVENTS) for scope in protocol.scopes(self._namespaces)]
            for reason in _COMPLAINTS
            async for event in self._api.each(path, fieldSelector=f"involvedObject.kind=Pod,reason={reason}")
        }

    async def _autoscales(self) -> bool:
        for path in AUTOSCALERS:
            try:
                await self._api.request("GET", path)
                return True
            except ApiError as error:
                if error.code not in (403, 404):
                    raise
        return False
