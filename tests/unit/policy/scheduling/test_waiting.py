"""A job that says why it is waiting, and gives back what it can't use."""

from dataclasses import replace

import pytest

from rtj.api.status import Strike
from rtj.api.units import amounts_in
from rtj.cluster.nodes import ClusterCapacity, NodeCapacity
from rtj.cluster.pods import PendingReason, PendingStage
from rtj.cluster.signals import NodeSignal, SignalKind
from tests.unit.policy.shared_cluster import NO_ROOM, SharedCluster, template
from tests.unit.policy.simulation import Simulation
from trainer_sidecar.protocol.pod import HeldSnapshot

BIG = {"nvidia.com/gpu": 8, "cpu": 96}
BAD_IMAGE = PendingReason(PendingStage.IMAGE, "typo:1", "not found")


def node(name, used=None, taint=None):
    taints = [NodeSignal(SignalKind.TAINT, taint, text="NoSchedule")] if taint else []
    has = {"nvidia.com/gpu": 8, "cpu": 128, "memory": "1Ti", "pods": 110}
    return NodeCapacity(name, amounts_in(has), amounts_in(used), {}, taints)


def explained(nodes=(), pending_reason=NO_ROOM, placed=0, sim=None, capacity=None, **spec):
    sim = sim or Simulation(**{"replicas": 4, "template": template(BIG), **spec})
    sim.reconcile()
    for pod in list(sim.pods.values()):
        if pod.node_rank < placed:
            sim.warm_up(pod, node=nodes[pod.node_rank].name)
        else:
            sim.change_pod(pod, pending_reason=pending_reason)
    sim.capacity = ClusterCapacity(sim.now + 10, nodes, **(capacity or {}))
    sim.wait(11)
    return sim


def test_the_nodes_are_counted_by_what_is_wrong_with_them():
    nodes = [node(f"n{number}", used=BIG) for number in range(10)] + [node("t", taint="team"), node("q")]
    sim = Simulation(replicas=4, template=template(BIG))
    sim.other_strikes = [[Strike(node="q", time=sim.now, reason="", quarantined_until=sim.now + 999)]]

    waiting = explained(nodes, placed=3, sim=sim).status.waiting

    assert (waiting.reason, waiting.message) == (
        "ClusterBusy",
        "The job asks for 4 pods of 8 GPUs and 96 CPUs; 3 of 12 nodes fit: 7 are full, 1 is tainted, 1 is quarantined. "
        "The cluster is busy now: 1 more pod must fit. The full nodes lack GPUs and CPUs. It doesn't tolerate team. "
        "Wait, or free nodes, or allow fewer pods with elasticPolicy.",
    )


@pytest.mark.parametrize(
    ("pod", "one_node", "reason", "said"),
    [
        (template({"nvidia.com/gpu": 16}), {}, "NeverFits", "No node has over 8 GPUs. Add nodes or ask for less"),
        (template({"cpu": "200"}), {}, "NeverFits", "4 are too small. It can never fit"),
        (template({"memory": "1536Gi"}), {}, "NeverFits", "of 1.5Ti of memory; 0 of 4 nodes fit"),
        (template(BIG, nodeSelector={"pool": "a"}), {}, "NeverFits", "4 don't match its node selector"),
        (template(BIG), {"taint": "team"}, "NeverFits", "add a toleration"),
        (template(BIG), {"taint": "node.kubernetes.io/unschedulable"}, "ClusterBusy", "4 are cordoned"),
        (template(BIG), {"taint": "node.kubernetes.io/not-ready"}, "ClusterBusy", "4 are not ready"),
        (template({"memory": "600Gi"}), {"used": {"memory": "500Gi"}}, "ClusterBusy", "full nodes lack memory"),
        (template({"cpu": 1}), {"used": {"pods": 110}}, "ClusterBusy", "lack pod slots"),
        (template(BIG, tolerations=[{"operator": "Exists"}]), {"taint": "team"}, "Unschedulable", NO_ROOM.text),
    ],
)
def test_a_job_that_can_never_fit_is_distinguished_from_a_busy_cluster(pod, one_node, reason, said):
    waiting = explained([node(f"n{number}", **one_node) for number in range(4)], template=pod).status.waiting

    assert waiting.reason == reason
    assert said in waiting.message


def test_the_sidecar_is_named_when_it_is_what_does_not_fit():
    sim = Simulation(replicas=1, template=template({"cpu": 128}))
    sim.settings = replace(sim.settings, sidecar_requests=amounts_in({"cpu": "50m"}))

    message = explained([node("n")], sim=sim).status.waiting.message

    assert "No node has over 128 CPUs, and rtj's sidecar takes 0.05 CPUs." in message


@pytest.mark.parametrize(
    ("pending_reason", "reason", "said"),
    [
        (
            PendingReason(PendingStage.SCHEDULER, text='persistentvolumeclaim "data" not found'),
            "ClaimNotReady",
            '"data" not found',
        ),
        (BAD_IMAGE, "ImagePullFailed", "4 pods can't pull the image typo:1: not found"),
        (
            PendingReason(PendingStage.CONTAINER, "trainer", 'secret "key" not found'),
            "ContainerNotStarted",
            'secret "key"',
        ),
        (PendingReason(PendingStage.GATE, "kueue.x-k8s.io/admission"), "NotAdmitted", "kubectl describe workloads"),
        (PendingReason(PendingStage.GATE, "example.com/hold"), "SchedulingGated", "example.com/hold"),
        (None, "NoScheduler", "had no answer from the scheduler"),
    ],
)
def test_each_pending_reason_has_its_waiting_reason_and_one_event(pending_reason, reason, said):
    sim = explained(pending_reason=pending_reason)
    writes = sim.writes
    sim.wait(1000)

    assert (sim.status.waiting.reason, sim.status.conditions[-1].type) == (reason, "Pending")
    assert said in sim.status.waiting.message
    assert sim.reasons().count("Waiting") == 1
    assert sim.writes - writes < 35, "only its time is written, ever more seldom"


def test_a_volume_that_cannot_be_mounted_is_reported_and_a_long_pull_is_not():
    sim = Simulation()
    sim.reconcile()
    for pod in list(sim.pods.values()):
        sim.change_pod(pod, node=f"n{pod.node_rank}", scheduled_at=sim.now)
    sim.capacity = ClusterCapacity(sim.now + 10, [])
    sim.wait(3000)
    assert (sim.status.waiting, len(sim.pods)) == (None, 3)

    sim.capacity = ClusterCapacity(sim.now, [], setup_errors={sim.pod(2).uid: "Multi-Attach error"})
    sim.reconcile()

    assert "n2 says: Multi-Attach error" in sim.status.waiting.message


def test_nothing_is_said_while_pods_keep_being_placed():
    sim = Simulation(replicas=6)
    sim.reconcile()
    for pod in list(sim.pods.values()):
        sim.change_pod(pod, pending_reason=NO_ROOM)
    for node_rank in range(6):
        sim.capacity = ClusterCapacity(sim.now + 9, [])
        sim.wait(9)
        sim.warm_up(sim.pod(node_rank))

    assert [each.type for each in sim.status.conditions] == ["Pending", "Running"]


@pytest.mark.parametrize(("found", "value"), [(True, None), (False, True)])
def test_an_autoscaler_gets_a_minute(found, value):
    sim = Simulation(replicas=4, template=template(BIG))
    sim.settings = replace(sim.settings, autoscaler=value)
    explained([], sim=sim, capacity={"has_autoscaler": found}).wait(48)
    assert sim.status.waiting is None

    sim.wait(2)

    assert "An autoscaler may yet add nodes" in sim.status.waiting.message


def test_without_a_list_of_nodes_the_scheduler_is_quoted():
    assert NO_ROOM.text in explained(None).status.waiting.message


def test_a_refusal_by_quota_is_quoted_until_the_pods_are_made():
    sim = Simulation()
    sim.reconcile()
    sim._create = lambda *_: None
    sim.remove(sim.pod(2))
    sim.create_error = 'pods "job-2-abcde" is forbidden: exceeded quota: two, requested: pods=1, limited: pods=2'
    sim.capacity, sim.now = ClusterCapacity(sim.now + 10, []), sim.now + 10
    sim.reconcile_once()

    assert sim.status.waiting.reason == "QuotaExceeded"
    assert "2 of the 3 pods that it needs, and the API server refuses more: exceeded" in sim.status.waiting.message

    del sim._create
    sim.create_error = None
    sim.reconcile()
    sim.warm_up()
    assert (sim.status.phase, sim.status.conditions[0].status) == ("Running", "False")


@pytest.mark.parametrize("jobs", [2, 3])
def test_three_pod_jobs_on_four_slots_all_finish(jobs):
    shared = SharedCluster(4)
    sims = [shared.submit() for _ in range(jobs)]
    shared.run(30)
    assert all(shared.held(sim) and sim.status.attempt == 0 for sim in sims)

    for _ in sims:
        assert shared.run(200, until=lambda: any(sim.running() for sim in sims)) < 100
        winner = next(sim for sim in sims if sim.running())
        shared.run(300)
        winner.finish()
        for pod in list(winner.pods.values()):
            winner.remove(pod)

    assert [(sim.status.phase, sim.status.attempt) for sim in sims] == [("Succeeded", 1)] * jobs


@pytest.mark.parametrize(("nodes", "broken", "reason"), [(3, None, "NeverFits"), (4, BAD_IMAGE, "ImagePullFailed")])
def test_idle_gpus_are_given_back_and_the_reason_stays(nodes, broken, reason):
    shared = SharedCluster(nodes)
    shared.broken = broken
    sim = shared.submit(replicas=4)
    shared.run(15)

    held = []
    for _ in range(1500):
        shared.run(1)
        held.append(shared.held(sim) > 0)
        assert sim.status.waiting.reason == reason

    assert 45 <= held.index(False) <= 65
    assert sum(held) < len(held) / 2
    assert (sim.reasons().count("Waiting"), sim.reasons().count("PodsReleased")) == (1, 1)


def test_a_job_that_has_given_its_pods_back_asks_again_as_soon_as_there_is_room():
    shared = SharedCluster(3)
    sim = shared.submit(replicas=4)
    assert shared.run(2000, until=lambda: sim.status.scheduling.releases == 5) < 2000
    shared.run(10)

    shared.nodes.append("node4")

    assert shared.run(100, until=sim.running) < 5


@pytest.mark.parametrize(
    ("policy", "seconds"),
    [({}, 900), ({"placementTimeout": "30s"}, 30), ({"schedulingPolicy": {"scheduleTimeoutSeconds": 50}}, 50)],
)
def test_survivors_wait_long_for_a_replacement_but_not_for_ever(policy, seconds):
    shared = SharedCluster(3)
    sim = shared.submit(runPolicy=policy)
    shared.run(10)
    shared.preempt("node1")

    assert seconds < shared.run(2000, until=lambda: not shared.held(sim)) < 1.25 * seconds + 15

    shared.heal("node1")
    shared.run(15)
    assert (sim.status.phase, sim.status.incidents[0].steps_lost) == ("Running", 0)


@pytest.mark.parametrize("held", [HeldSnapshot.UNWRITTEN, HeldSnapshot.UNWRITABLE])
def test_survivors_are_kept_until_they_have_written_out_a_snapshot_that_is_newer_than_the_checkpoint(held):
    shared = SharedCluster(3)
    sim = shared.submit(runPolicy={"placementTimeout": "30s"})
    shared.run(10)
    sim.take_snapshots()
    sim.step(10)
    sim.save = lambda: None  # the notice is too short
    survivors = [pod for pod in sim.running() if pod.node != "node1"]
    shared.preempt("node1")
    for pod in survivors:
        sim.report(pod, snapshot=held)

    assert shared.run(200, until=lambda: not shared.held(sim)) == 200
    assert [sim.desired[pod.uid].write_snapshot for pod in survivors] == [True, True]
    for pod in survivors:
        sim.report(pod, snapshot=HeldSnapshot.NONE, written_step=20)
    assert shared.run(200, until=lambda: not shared.held(sim)) < 15


def test_a_timeout_of_never_keeps_the_pods():
    shared = SharedCluster(2)
    sim = shared.submit(runPolicy={"placementTimeout": "never"})
    shared.run(2)

    assert shared.run(1200, until=lambda: not shared.held(sim)) == 1200


def test_a_shrunken_job_gives_back_only_the_pod_that_it_cannot_use_and_survives_a_crash_meanwhile():
    shared = SharedCluster(3)
    sim = shared.submit(replicas=4, elasticPolicy={"sizes": [2, 4]}, runPolicy={"placementTimeout": "30s"})
    shared.run(5)
    trainers = {pod.uid for pod in sim.running()}

    assert shared.run(100, until=lambda: shared.held(sim) == 2) < 100
    sim.crash()

    assert (sim.status.attempt, {pod.uid for pod in sim.running()}) == (2, trainers)


def test_suspending_ends_the_wait():
    sim = explained(pending_reason=BAD_IMAGE)

    sim.spec["suspend"] = True
    sim.reconcile()

    assert (sim.status.phase, sim.status.waiting) == ("Suspended", None)
