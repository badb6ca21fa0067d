"""`rtj nodes`, and that the operator honours a release."""

import json
import time

import pytest

from rtj.api.model import format_time
from rtj.cluster.signals import SignalTable
from rtj.control.cache import Cache
from tests.unit.cli.fake_cluster import FORBIDDEN, merge, run

GPU = "nvidia.com/gpu"


def metadata(name, **more):
    return {"name": name, "uid": name, "resourceVersion": "1", **more}


def node(name, gpus="8", taint=None):
    spec = {"taints": [{"key": taint, "effect": "NoSchedule"}]} if taint else {}
    return {"metadata": metadata(name), "spec": spec, "status": {"capacity": {GPU: gpus}}}


def strike(node, age, quarantined=True):
    then = time.time() - age
    until = {"quarantinedUntil": format_time(then + 3600)} if quarantined else {}
    return {"node": node, "time": format_time(then), "reason": f"\x1b[2JFault of {node}.", **until}


def job(name, *strikes, namespace="ns", **status):
    trainer = {"name": "trainer", "resources": {"limits": {GPU: 1}}}
    spec = {"replicas": 1, "template": {"spec": {"containers": [trainer]}}}
    return {"metadata": metadata(name, namespace=namespace), "spec": spec, "status": {"strikes": strikes, **status}}


class NodesCluster:
    """A cluster of five nodes with the given jobs. The next `conflicts` patches fail with 409."""

    def __init__(self, *jobs, policy=None):
        self.jobs = {each["metadata"]["name"]: each for each in jobs}
        self.nodes = [*(node(f"n{number}") for number in range(4)), node("cpu", gpus="0")]
        env = [{"name": "RTJ_POLICY", "value": json.dumps(policy or {"quarantine_share": 0.25})}]
        self.operators = [{"spec": {"template": {"spec": {"containers": [{"env": env}]}}}}]
        self.conflicts = 0

    def rtj(self, *arguments):
        return run(self._answer, "nodes", *arguments)

    def listed(self, *arguments):
        return json.loads(self.rtj("-o", "json", *arguments).out)["items"]

    def states(self, *arguments):
        return {each["node"]: each["state"] for each in self.listed(*arguments)}

    def _answer(self, method, path, body, query):
        last = path.rpartition("/")[2]
        if last == "resilienttrainingjobs":
            namespace = path.partition("/namespaces/")[2].partition("/")[0]
            return [each for each in self.jobs.values() if namespace in ("", each["metadata"]["namespace"])]
        if method == "PATCH" and self.conflicts:
            self.conflicts -= 1
            return 409, "the object has been modified"
        if last in self.jobs:
            return merge(self.jobs[last], body or {})
        return {"nodes": self.nodes, "deployments": self.operators, "events": []}[last]


def test_it_lists_each_node_with_its_jobs_reason_and_end():
    noticed = [{"node": "n3", "until": format_time(time.time() + 100)}]
    fake = NodesCluster(
        job("a", strike("n0", 600), strike("n1", 5, quarantined=False), strike("n2", 4000), doomedNodes=noticed),
        job("b", strike("n0", 590, quarantined=False), strike("n0", 300, quarantined=False), phase="Failed"),
    )
    fake.nodes[2] = node("n2", taint="aws-node-termination-handler/spot-itn")

    assert fake.states() == {"n0": "Quarantined", "n1": "Suspect", "n2": "UnderNotice", "n3": "UnderNotice"}
    first = fake.listed()[0]
    assert (first["jobs"], first["strikes"]) == (["a", "b"], 2), "one fault that hits two jobs strikes once"
    assert first["until"] == fake.jobs["a"]["status"]["strikes"][0]["quarantinedUntil"]
    text = fake.rtj().out
    assert text.startswith("NODE ") and "Fault of n0." in text and "\x1b" not in text


@pytest.mark.parametrize("phase", ["Running", "Failed"])
@pytest.mark.parametrize(("share", "states"), [(0.25, "OverCap Quarantined"), (0.5, "Quarantined Quarantined")])
def test_the_operators_cap_applies_to_the_nodes_that_jobs_could_use(share, states, phase):
    fake = NodesCluster(job("a", strike("n0", 600), strike("n1", 5), phase=phase), policy={"quarantine_share": share})

    assert fake.states() == dict(zip(("n0", "n1"), states.split(), strict=True))


def test_a_user_of_one_namespace_is_told_what_is_not_known():
    fake = NodesCluster(job("a", strike("n0", 600), strike("n1", 5)))
    fake.nodes = fake.operators = FORBIDDEN

    assert fake.states() == {"n0": "Quarantined", "n1": "Quarantined"}
    assert "the cap" in fake.rtj().err and "chart's defaults" in fake.rtj().err
    assert fake.rtj("release", "n0").code == 0


def test_namespaces_have_their_own_quarantines():
    fake = NodesCluster(job("a", strike("n0", 5)), job("b", strike("n0", 5), strike("n1", 9), namespace="other"))

    assert fake.rtj("-n", "other", "release", "node/n0").code == 0

    listed = [(each["namespace"], each["node"], each["state"]) for each in fake.listed("-A")]
    assert listed == [("ns", "n0", "Quarantined"), ("other", "n1", "Quarantined")]
    assert (fake.rtj("-n", "empty").out, fake.listed("-n", "empty")) == ("", [])


def test_a_release_reaches_the_operator_through_finished_jobs_and_keeps_earlier_ones():
    over = job("over", strike("n0", 9), strike("n0", 5), strike("n1", 7), strike("n2", 8), phase="Failed")
    fake = NodesCluster(over, job("running"))
    fake.conflicts = 2

    assert [fake.rtj("release", name).code for name in ("n0", "n1")] == [0, 0]

    cache = Cache(SignalTable(), lambda uid: None)
    for each in fake.nodes:
        cache.nodes.nodes.put(each)
    for each in fake.jobs.values():
        cache.jobs.put(each)
    [strikes] = cache.cluster_state_for(cache.jobs.get("running"), 0).strikes
    assert [each.node for each in strikes] == ["n2"]
    assert fake.states() == {"n2": "Quarantined"}


def test_releasing_a_node_without_strikes_fails_with_a_hint():
    fake = NodesCluster(job("a", strike("n0", 5)))
    fake.nodes[2] = node("n2", taint="aws-node-termination-handler/spot-itn")

    assert "did you mean n0?" in fake.rtj("release", "n00").err
    assert "it is UnderNotice" in fake.rtj("release", "n2").err
    assert fake.rtj("release", "elsewhere").code == 1
