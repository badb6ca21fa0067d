"""Reconciles a group of injected pods: the pods of one owner, such as a JobSet, that have had the sidecar injected.

Their own controller creates and restarts them. So there is no status to write and no pod to create: rtj emits events,
asks for saves, and may evict a straggler.
"""

import time

from rtj.api import names
from rtj.cluster.injected import JOBSET_API_VERSION, controller_of
from rtj.cluster.jobs import Job, Owner
from rtj.cluster.pods import Pod
from rtj.control.cache import InjectedGroup
from rtj.control.reconciler import ReconcileContext, requeue_seconds
from rtj.kube import protocol
from rtj.kube.errors import ApiError
from rtj.policy.decision import Event
from rtj.policy.injected import as_job, decide_for_group

_JOBSETS = f"/apis/{JOBSET_API_VERSION}/jobsets"


class InjectedPodReconciler:
    def __init__(self, context: ReconcileContext) -> None:
        self._context, self._api, self._patcher = context, context.api, context.patcher

    async def reconcile(self, key: str) -> float | None:
        """Return in how many seconds to reconcile the group again, if nothing changes before."""
        context = self._context
        group = context.cache.groups.by_key.get(key)
        if group is None or not group.injected_pods:
            context.stragglers.forget(key)
            return context.cache.groups.forget_if_idle(key)
        injected = list(group.injected_pods.values())
        owner = group.owner = group.owner or await self._top_owner(injected[0].owner, injected[0].pod.namespace)
        job = as_job(injected[0], owner, group.record, context.job_defaults)
        observed = context.observe(job, [each.pod for each in injected])
        outcome = decide_for_group(observed, injected, group.record)

        if outcome.members_changed:
            context.stragglers.forget(key)
        group.record, group.job = outcome.record, as_job(injected[0], owner, outcome.record, context.job_defaults)
        context.publish(job, observed, outcome.decision)
        for event in dict.fromkeys(outcome.ongoing_events):
            context.events.emit(job, event)
        if outcome.evict:
            await self._evict(job, group, outcome.evict)
        await self._patcher.update_operator_ca(observed.pods)
        return requeue_seconds(outcome.decision)

    async def _top_owner(self, owner: Owner, namespace: str) -> Owner:
        """Return the object to emit events on. A TrainJob's pods name only its JobSet, so look up who owns that."""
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
        # Annotate first: the pod's replacement may be admitted before the eviction returns, and by another replica.
        await self._patcher.patch(pod, annotations={names.SLOW_NODE_ANNOTATION: pod.node})
        try:
            await self._api.request("POST", protocol.within(pod.namespace, protocol.PODS, pod.name, "eviction"), body)
        except ApiError as error:
            await self._patcher.patch(pod, annotations={names.SLOW_NODE_ANNOTATION: None})
            event = Event("EvictionRefused", f"Pod {pod.name} stays on {pod.node}: {error.message}", warning=True)
        else:
            event = Event("StragglerEvicted", f"Evicted pod {pod.name}, since {pod.node} is slow.", warning=True)
            group.record.evictions[pod.node] = time.time()
            group.record.counts[event.reason] += 1
        self._context.events.emit(job, event, occasion=pod.uid)
