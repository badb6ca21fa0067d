import pytest

from rtj.cluster.signals import SignalTable
from rtj.control.cache import Cache
from tests.unit.control.bodies import GPU, job, metadata

DEADLOCK = {"type": "KernelDeadlock", "status": "True"}


def node(name, gpus="8", conditions=(), **labels):
    status = {"capacity": {GPU: gpus}, "conditions": list(conditions)}
    return {"metadata": metadata(name, labels=labels), "status": status}


@pytest.fixture
def cache():
    cache = Cache(SignalTable(), lambda uid: None)
    for each in (node("n1", pool="x", age="1"), node("n2", pool="y", age="9"), node("n3"), node("cpu", gpus="0")):
        cache.nodes.nodes.put(each)
    return cache


def cluster_state(cache, body):
    cache.jobs.put(body)
    return cache.cluster_state_for(cache.jobs.get(body["metadata"]["uid"]), 0)


def requiring(*terms):
    required = {"nodeSelectorTerms": list(terms)}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}}


def label(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("pod", "pool"),
    [
        ({}, "n1 n2 n3"),
        ({"nodeSelector": {"pool": "x"}}, "n1"),
        ({"nodeName": "n2"}, "n2"),
        (requiring(label("pool", "NotIn", "x")), "n2 n3"),
        (requiring(label("pool", "In", "x"), label("pool", "DoesNotExist")), "n1 n3"),
        (requiring(label("age", "Gt", "5")), "n2"),
        (requiring({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n3"]}]}), "n3"),
        ({"nodeSelector": ["not a map"]}, "n1 n2 n3"),
    ],
)
def test_a_jobs_pool_is_the_nodes_that_have_its_devices_and_that_its_template_admits(cache, pod, pool):
    cache.jobs.put(job("j", **pod))

    assert cache.nodes.pool_of(cache.jobs.get("j").spec) == set(pool.split())


def test_the_pool_follows_nodes_that_change_and_go(cache):
    picky = job("j", nodeSelector={"pool": "x"})
    assert cluster_state(cache, picky).node_count == 1

    cache.nodes.nodes.put(node("n3", pool="x"))
    assert cluster_state(cache, picky).node_count == 2

    cache.nodes.nodes.remove("n1")
    assert cluster_state(cache, picky).node_count == 1


def test_a_job_sees_the_signals_and_events_of_its_own_pool_while_they_last(cache):
    for name, gpus in (("n1", "8"), ("cpu", "0")):
        cache.nodes.nodes.put(node(name, gpus, [DEADLOCK]))
    cache.nodes.events.put({"metadata": metadata("e"), "involvedObject": {"name": "n2"}, "reason": "SpotInterrupted"})
    assert cluster_state(cache, job("j")).node_signals.keys() == {"n1", "n2"}

    cache.nodes.nodes.put(node("n1"))
    cache.nodes.events.remove("e")

    assert cluster_state(cache, job("j")).node_signals == {}


def test_strikes_stay_within_their_namespace(cache):
    cache.jobs.put(job("neighbour", struck=["n1", "cpu"]))
    cache.jobs.put(job("stranger", namespace="b", struck=["n2"]))

    strikes = cluster_state(cache, job("j", struck=["n3"])).strikes

    assert [[strike.node for strike in each] for each in strikes] == [["n1"]]


def saving(name, path="/data/run", claim="shared", namespace="a", **mount):
    body = job(name, namespace, volumes=[{"name": f"of-{name}", "persistentVolumeClaim": {"claimName": claim}}])
    mounts = [{"name": f"of-{name}", "mountPath": "/data", **mount}]
    body["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] = mounts
    body["spec"]["checkpoint"] = {"path": path}
    return body


def test_jobs_share_a_path_if_it_is_the_same_folder_of_the_same_volume(cache):
    others = [
        saving("copy", "/data/run/"),
        saving("mounted-otherwise", "/out", mountPath="/out", subPath="run"),
        saving("other-folder", subPath="mine"),
        saving("other-claim", claim="mine"),
        saving("other-namespace", namespace="b"),
        saving("by-variable", subPathExpr="$(NAME)"),
        {**saving("over"), "status": {"phase": "Succeeded"}},
        saving("deleted"),
    ]
    for each in others:
        cache.jobs.put(each)
    cache.jobs.remove("deleted")

    assert [each.name for each in cluster_state(cache, saving("own")).path_sharers] == ["copy", "mounted-otherwise"]
