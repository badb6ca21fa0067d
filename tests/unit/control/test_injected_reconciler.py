"""What every replica knows of the nodes that injected pods were evicted from."""

import asyncio
import time
from types import SimpleNamespace

from aiohttp import web

from rtj.api import names
from rtj.control.cache import InjectedGroups
from rtj.control.injected_reconciler import InjectedPodReconciler
from rtj.control.pod_writer import PodPatcher
from rtj.control.reconciler import ReconcileContext
from rtj.manifests.injection import inject
from tests.unit.control.api_server import answering, in_turn, refusal
from tests.unit.control.bodies import metadata
from tests.unit.stored.record import SIDECAR


def injected_pod(version, **annotations):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "gpt", "uid": "owner", "controller": True}
    about = metadata("gpt-0", namespace="a") | {"ownerReferences": [owner], "resourceVersion": str(version)}
    about |= {"creationTimestamp": "2026-01-01T00:00:00Z", "labels": {}, "annotations": annotations}
    spec = {"nodeName": "slow", "containers": [{"name": "trainer", "command": ["python", "train.py"]}]}
    return inject({"metadata": about, "spec": spec}, SIDECAR, ())[0] | {"status": {}}


def test_a_slow_node_is_known_from_an_evicted_pods_annotation_and_after_the_pod_is_gone():
    groups = InjectedGroups(lambda key: None, lambda uid: None)
    groups.injected_pods.put(injected_pod(1))
    [(key, group)] = groups.by_key.items()
    assert group.slow_nodes(time.time()) == []

    groups.injected_pods.put(injected_pod(2, **{names.SLOW_NODE_ANNOTATION: "slow"}))
    groups.injected_pods.remove(*groups.injected_pods.uids())

    assert groups.forget_if_idle(key) > 0
    assert [groups.by_key[key].slow_nodes(time.time() + later) for later in (0, 7200)] == [["slow"], []]


def test_a_node_is_not_avoided_after_an_eviction_that_a_disruption_budget_refused():
    groups, reasons, versions = InjectedGroups(lambda key: None, lambda uid: None), [], iter((2, 3))
    groups.injected_pods.put(injected_pod(1))
    [group] = groups.by_key.values()

    async def annotate(request):
        annotations = (await request.json())["metadata"]["annotations"]
        return web.json_response(
            injected_pod(next(versions), **{key: value for key, value in annotations.items() if value})
        )

    async def refuse(request):
        reasons.append(group.slow_nodes(time.time()))
        return refusal(429)

    async def evict():
        async with answering(in_turn(annotate, refuse, annotate)[0]) as api:
            cache = SimpleNamespace(pods=groups.injected_pods, groups=groups)
            events = SimpleNamespace(emit=lambda job, event, occasion: reasons.append(event.reason))
            reconciler = InjectedPodReconciler(
                ReconcileContext(api, cache, None, events, None, PodPatcher(api, cache, ""), None, {}, "")
            )
            await reconciler._evict(None, group, groups.pod(*groups.injected_pods.uids()))

    asyncio.run(evict())

    assert reasons == [["slow"], "EvictionRefused"]
    assert group.slow_nodes(time.time()) == []
