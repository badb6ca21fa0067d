"""A new operator reconciles a job that an earlier release started, under the new CRD and under that release's."""

import asyncio
import base64
import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rtj.api import names
from rtj.api.model import format_time
from rtj.api.status import JobStatus
from rtj.cluster.signals import SignalTable
from rtj.control import reconciler
from rtj.control.cache import Cache
from rtj.control.pod_writer import NetworkPolicies, PodCreator, PodGroups, PodPatcher
from rtj.control.reconciler import JobReconciler, ReconcileContext, infer_pruned_fields
from rtj.control.straggler_analyzer import StragglerAnalyzer
from rtj.control.webhooks import SidecarInjector
from rtj.kube.errors import ApiError
from rtj.manifests.injection import inject
from rtj.policy.observed_state import PolicySettings
from tests.unit.control.bodies import metadata
from tests.unit.policy.simulation import Simulation
from tests.unit.stored.record import DEFAULTS, SIDECAR
from tests.unit.stored.releases import load

OLD_IMAGE, NEW_IMAGE = SIDECAR.image, "registry.example.com/rtj:0.2.0"
NEW_SIDECAR = replace(SIDECAR, image=NEW_IMAGE)
FIELDS_THAT_THE_OLD_CRD_LACKS = ("commands", "sidecarImage", "savedFolders", "stepsFromOptimizer")


class Cluster:
    """An API server with one stored job, and an operator of the new release."""

    def __init__(self, monkeypatch, pruned_fields=()):
        stored = load("cdfe312", "running")
        self.job, self.now = stored["job"], stored["time"] + 1
        self.pods = {pod["metadata"]["name"]: pod for pod in stored["pods"]}
        self.pruned_fields, self.status_writes, self.events = pruned_fields, 0, []
        self._versions = itertools.count(100)
        monkeypatch.setattr(reconciler, "time", SimpleNamespace(time=lambda: self.now))
        self.restart_operator()

    def restart_operator(self):
        cache = self.cache = Cache(SignalTable(), lambda key: None)
        cache.jobs.put(self.job)
        for pod in self.pods.values():
            cache.pods.put(pod)
        events = SimpleNamespace(emit=lambda job, event, **_: self.events.append(event), emit_for_pods=lambda *_: None)
        sidecars = SimpleNamespace(listening_since=self.now, links_of=lambda pods: {}, send=lambda states: None)
        patcher, stragglers = PodPatcher(self, cache, SIDECAR.operator_ca), StragglerAnalyzer(lambda key: None)
        settings = PolicySettings()
        context = ReconcileContext(self, cache, sidecars, events, stragglers, patcher, settings, DEFAULTS, NEW_IMAGE)
        creator = PodCreator(self, cache, events, PodGroups(self, None), NetworkPolicies(self, None), NEW_SIDECAR)
        scanner = SimpleNamespace(capacity=None, request_scan=lambda uid: None)
        self.reconciler = JobReconciler(context, scanner, creator)

    def reconcile(self, times=5):
        async def run():
            for _ in range(times):
                await self.reconciler.reconcile(self.job["metadata"]["uid"])

        asyncio.run(run())

    def patch_spec(self, **spec):
        self.job = self._new_version(self.job | {"spec": self.job["spec"] | spec})
        self.cache.jobs.put(self.job)

    def lose(self, *pod_names):
        for name in pod_names:
            self.cache.pods.remove(self.pods.pop(name)["metadata"]["uid"])

    def images(self):
        return [pod["spec"]["initContainers"][0]["image"] for pod in self.pods.values()]

    def warnings(self, reason):
        return {event.message for event in self.events if event.reason == reason}

    async def apply(self, path, body):
        return body

    async def request(self, method, path, body=None, **query):
        if method == "PUT" and path.endswith("/status"):
            self.status_writes += 1
            status = {key: value for key, value in body["status"].items() if key not in self.pruned_fields}
            self.job = self._new_version(self.job | {"status": status})
            return self.job
        if method == "POST" and path.endswith("/pods"):
            body["metadata"] |= {"uid": f"uid-{next(self._versions)}", "creationTimestamp": format_time(self.now)}
            pod = self.pods[body["metadata"]["name"]] = self._new_version(body)
            return pod
        if method == "DELETE" and "/pods/" in path:
            return self.pods.pop(path.rpartition("/")[2])
        raise ApiError(404, {})

    def _new_version(self, body):
        return body | {"metadata": body["metadata"] | {"resourceVersion": str(next(self._versions))}}


@pytest.fixture(params=[(), FIELDS_THAT_THE_OLD_CRD_LACKS], ids=["new CRD", "old CRD"])
def cluster(request, monkeypatch):
    return Cluster(monkeypatch, request.param)


def test_an_upgrade_replaces_no_pod_and_the_writes_stop(cluster):
    pods = dict(cluster.pods)
    cluster.now += 60  # progress is due to be written

    cluster.restart_operator()
    cluster.reconcile(times=20)

    assert (cluster.pods, cluster.status_writes) == (pods, 1)
    assert cluster.job["status"].get("sidecarImage") == (None if cluster.pruned_fields else OLD_IMAGE)
    warnings = cluster.warnings("StatusRefused")
    assert ["status.sidecarImage" in each for each in warnings] == ([True] if cluster.pruned_fields else [])


def test_a_replacement_and_a_new_spare_get_the_old_image(cluster):
    before = set(cluster.pods)
    cluster.lose(min(before))
    cluster.patch_spec(spares=2)

    cluster.reconcile()

    assert len(set(cluster.pods) - before) == 2
    assert cluster.images() == [OLD_IMAGE] * 5
    assert not cluster.warnings("SidecarImagesDiffer")


@pytest.mark.parametrize("operator_restarts", [False, True])
def test_a_job_that_loses_all_pods_gets_one_image_for_all(cluster, operator_restarts):
    cluster.now += 60
    cluster.restart_operator()
    cluster.reconcile()
    cluster.lose(*cluster.pods)
    if operator_restarts:
        cluster.restart_operator()

    cluster.reconcile()

    assert cluster.images() == [NEW_IMAGE if cluster.pruned_fields and operator_restarts else OLD_IMAGE] * 4


def test_a_resumed_job_gets_the_new_image(cluster):
    cluster.patch_spec(suspend=True)
    cluster.lose(*cluster.pods)
    cluster.reconcile()
    assert (cluster.job["status"]["phase"], cluster.pods) == ("Suspended", {})

    cluster.patch_spec(suspend=False)
    cluster.reconcile()

    assert cluster.images() == [NEW_IMAGE] * 4
    assert cluster.job["status"].get("sidecarImage") == (None if cluster.pruned_fields else NEW_IMAGE)


def test_pods_with_different_images_are_reported(cluster):
    cluster.pods[min(cluster.pods)]["spec"]["initContainers"][0]["image"] = NEW_IMAGE

    cluster.restart_operator()
    cluster.reconcile()

    [message] = cluster.warnings("SidecarImagesDiffer")
    assert OLD_IMAGE in message and NEW_IMAGE in message


@pytest.mark.parametrize(
    ("container", "image", "is_reported"),
    [
        (names.SIDECAR_CONTAINER, OLD_IMAGE, True),
        (names.SIDECAR_CONTAINER, NEW_IMAGE, False),
        ("own", OLD_IMAGE, False),
    ],
)
def test_a_pinned_image_that_cannot_be_pulled_is_reported_with_the_remedy(cluster, container, image, is_reported):
    pod = cluster.pods[min(cluster.pods)]
    pod["spec"]["initContainers"][0]["image"] = image
    state = {"waiting": {"reason": "ImagePullBackOff"}}
    pod["status"] = {"initContainerStatuses": [{"name": container, "image": image, "state": state}]}

    cluster.restart_operator()
    cluster.reconcile()

    messages = cluster.warnings("SidecarImageUnavailable")
    assert [OLD_IMAGE in each and "Suspend the job" in each for each in messages] == [True] * is_reported


def fail_over_under_the_old_crd(sim):
    stored = {key: value for key, value in sim.status.to_json().items() if key not in FIELDS_THAT_THE_OLD_CRD_LACKS}
    sim.status = infer_pruned_fields(JobStatus.model_validate(stored))
    sim.restart_operator()


@pytest.mark.parametrize("reaches_torchrun", [False, True])
@pytest.mark.parametrize("uses_training", [False, True])
def test_a_job_trains_on_and_recovers_after_a_failover_under_the_old_crd(uses_training, reaches_torchrun):
    sim = Simulation.training(uses_training=uses_training, reaches_torchrun=reaches_torchrun)
    step = sim.step if uses_training else sim.step_optimizer
    step(10)

    fail_over_under_the_old_crd(sim)
    step(10)
    assert (sim.status.attempt, sim.kinds(), sim.status.has_training) == (1, [], uses_training)

    sim.crash()
    fail_over_under_the_old_crd(sim)
    step(10)
    assert (sim.status.phase, sim.status.attempt, sim.kinds()) == ("Running", 2, ["Crash"])


def test_a_failover_under_the_old_crd_repeats_no_round_of_the_commands():
    sim = Simulation.training(uses_training=False, reaches_torchrun=True)

    for _ in range(2):
        sim.wait(1)
        sim.crash()
        last_round = sim.status.commands.round
        fail_over_under_the_old_crd(sim)
        assert sim.status.commands.round > last_round


def test_an_injected_pod_gets_the_image_of_its_owners_other_pods():
    def pod_of(owner):
        reference = {"apiVersion": "batch/v1", "kind": "Job", "name": owner, "uid": owner, "controller": True}
        about = metadata(f"{owner}-0", namespace="a", ownerReferences=[reference], creationTimestamp=format_time(0))
        return {"metadata": about, "spec": {"containers": [{"name": "trainer", "command": ["python", "train.py"]}]}}

    def injected_image(owner):
        request = {"namespace": "a", "object": pod_of(owner)}
        patch = asyncio.run(SidecarInjector(cache.groups, NEW_SIDECAR).respond(request))["patch"]
        return json.loads(base64.b64decode(patch))[-1]["value"]["initContainers"][0]["image"]

    cache = Cache(SignalTable(), lambda key: None)
    cache.groups.injected_pods.put(inject(pod_of("running"), SIDECAR)[0])

    assert (injected_image("running"), injected_image("new")) == (OLD_IMAGE, NEW_IMAGE)
