"""Lists all nodes and pods when a job is waiting, to tell a full cluster from one that can never fit the job.

Watching every pod of the cluster instead would cost memory all the time.
"""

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
_PAUSE_SECONDS_PER_OBJECT = 0.005  # not a multiple of the time taken, or one slow answer would delay scans for minutes
_SETUP_ERROR_REASONS = ("FailedCreatePodSandBox", "FailedMount", "FailedAttachVolume")  # later ones win


def pause_after(capacity: ClusterCapacity) -> float:
    objects = sum(1 + node.used["pods"] // ONE for node in capacity.nodes or ())
    return max(_SHORTEST_PAUSE_SECONDS, _PAUSE_SECONDS_PER_OBJECT * objects)


class CapacityScanner:
    def __init__(self, api: AsyncClient, enqueue: Callable[[str], None], namespaces: Sequence[str] = ()) -> None:
        self._api = api
        self._enqueue = enqueue
        self._namespaces = namespaces
        self._waiting_jobs: set[str] = set()
        self._requested = asyncio.Event()
        self.capacity: ClusterCapacity | None = None

    def request_scan(self, job_uid: str) -> None:
        """Have the job reconciled again after the next scan. All waiting jobs share that scan."""
        self._waiting_jobs.add(job_uid)
        self._requested.set()

    async def scan_forever(self) -> None:
        while await self._requested.wait():
            self._requested.clear()
            waiting_jobs, self._waiting_jobs, began = self._waiting_jobs, set(), time.time()
            try:
                self.capacity = ClusterCapacity(
                    began, await self._list_nodes(), await self._has_autoscaler(), await self._list_setup_errors()
                )
            except Exception as error:
                log.warning(
                    "The cluster's capacity is unknown, so waiting jobs can only quote the scheduler: %r", error
                )
                self.capacity = ClusterCapacity(began)
            for job_uid in waiting_jobs:
                self._enqueue(job_uid)
            await asyncio.sleep(pause_after(self.capacity))

    async def _list_nodes(self) -> list[NodeCapacity] | None:
        if self._namespaces:  # the pods of other namespaces use resources too, and can't be read
            return None
        nodes = {
            body["metadata"]["name"]: NodeCapacity.from_json(body) async for body in self._api.each(protocol.NODES)
        }
        async for pod in self._api.each(protocol.PODS, fieldSelector=SCHEDULED_PODS_SELECTOR):
            if node := nodes.get(pod["spec"]["nodeName"]):
                node.used.update(requests_of(pod["spec"]), pods=ONE)
        return list(nodes.values())

    async def _list_setup_errors(self) -> dict[str, str]:
        return {
            event["involvedObject"].get("uid", ""): shortened(event.get("message", ""))
            for path in [protocol.within(scope, protocol.EVENTS) for scope in protocol.scopes(self._namespaces)]
            for reason in _SETUP_ERROR_REASONS
            async for event in self._api.each(path, fieldSelector=f"involvedObject.kind=Pod,reason={reason}")
        }

    async def _has_autoscaler(self) -> bool:
        for path in AUTOSCALERS:
            try:
                await self._api.request("GET", path)
                return True
            except ApiError as error:
                if error.code not in (403, 404):
                    raise
        return False
