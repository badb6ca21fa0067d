"""One pass over one group of guests."""

import time

from rtj.api import names
from rtj.api.guests import JOBSET_API_VERSION, controller_of
from rtj.api.model import Json
from rtj.cluster.jobs import Job, Owner
from rtj.cluster.pods import Pod
from rtj.control.cache import Cache, InjectedGroup
from rtj.control.events import EventRecorder
from rtj.control.pod_writer import PodPatcher
from rtj.control.sidecar_server import SidecarServer
from rtj.control.straggler_analyzer import StragglerAnalyzer
from rtj.kube import protocol
from rtj.kube.async_client import AsyncClient
from rtj.kube.errors import ApiError
from rtj.policy.decision import Event
from rtj.policy.injected import as_job, decide_for_group
from rtj.policy.observed_state import ObservedState, PolicySettings

_JOBSETS = f"/apis/{JOBSET_API_VERSION}/jobsets"


class InjectedPodReconciler:
    def __init__(
        self,
        api: AsyncClient,
        cache: Cache,
        hub: SidecarServer,
        events: EventRecorder,
        speeds: StragglerAnalyzer,
        patches: PodPatcher,
        settings: PolicySettings,
        defaults: Json,
    ) -> None:
        self._api = api
        self._cache = cache
        self._hub = hub
        self._events = events
        self._speeds = speeds
        self._patches = patches
        self._settings = settings
        self._defaults = defaults

    async def run_pass(self, key: str) -> float | None:
        group = self._cache.groups.by_key.get(key)
        if group is None or not group.guests:
            self._speeds.forget(key)
            return self._cache.groups.forget_if_idle(key)
        guests = list(group.guests.values())
        owner = group.owner = group.owner or await self._topmost(guests[0].owner, guests[0].pod.namespace)
        job, now = as_job(guests[0], owner, group.record, self._defaults), time.time()
        pods = [guest.pod for guest in guests]
        cluster = self._cache.cluster_around(job, self._hub.listening_since)
        assessment = self._speeds.assessment_of(job)
        observed = ObservedState(job, pods, now, self._hub.links_of(pods), cluster, None, self._settings, assessment)
        outcome = decide_for_group(observed, guests, group.record)

        if outcome.record.status.template_hash != group.record.status.template_hash:
            self._speeds.forget(key)
        group.record, group.job = outcome.record, as_job(guests[0], owner, outcome.record, self._defaults)
        self._hub.send(outcome.decision.desired_states)
        for event in dict.fromkeys(outcome.ongoing_events):
            self._events.emit(job, event)
        for event in outcome.decision.events:
            self._events.emit(job, event, occasion=now)
        if outcome.evict:
            await self._evict(job, group, outcome.evict)
        await self._patches.hand_over_ca(pods)
        return None if outcome.decision.requeue_time is None else max(0.0, outcome.decision.requeue_time - time.time())

    async def _topmost(self, owner: Owner, namespace: str) -> Owner:
        """A TrainJob's pods name only its JobSet."""
        if owner.api_version != JOBSET_API_VERSION:
            return owner
        try:
            metadata = (await self._api.request("GET", protocol.within(namespace, _JOBSETS, owner.name)))["metadata"]
        except ApiError as error:
            if error.code not in (403, 404):
                raise
            return owner
        return controller_of(metadata) or Owner(owner.api_version, owner.kind, owner.name, metadata["uid"])

    async def _evict(self, job: Job, group: InjectedGroup, pod: Pod) -> None:
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        }
        assert pod.node
        # First: its replacement may be admitted before the answer, and by another replica.
        await self._patches.patch(pod, annotations={names.SLOW_NODE_ANNOTATION: pod.node})
        try:
            await self._api.request("POST", protocol.within(pod.namespace, protocol.PODS, pod.name, "eviction"), body)
        except ApiError as error:
            await self._patches.patch(pod, annotations={names.SLOW_NODE_ANNOTATION: None})
            event = Event("EvictionRefused", f"Pod {pod.name} stays on {pod.node}: {error.message}", warning=True)
        else:
            event = Event("StragglerEvicted", f"Evicted pod {pod.name}, since {pod.node} is slow.", warning=True)
            group.record.evictions[pod.node] = time.time()
            group.record.counts[event.reason] += 1
        self._events.emit(job, event, occasion=pod.uid)
