"""A job that says why it is waiting, and gives back what it can't use."""

from dataclasses import replace

import pytest

from rtj.api.status import Strike
from rtj.api.units import amounts_in
from rtj.cluster.nodes import ClusterCapacity, NodeCapacity
from rtj.cluster.pods import PendingReason, PendingStage
from rtj.cluster.signals import NodeSignal, SignalKind
from tests.unit.policy.crowded import NO_ROOM, Crowd, template
from tests.unit.policy.world import World
from trainer_sidecar.protocol.pod import HeldSnapshot

BIG = {"nvidia.com/gpu": 8, "cpu": 96}
BAD_IMAGE = PendingReason(PendingStage.IMAGE, "typo:1", "not found")


def node(name, used=None, taint=None):
    taints = [NodeSignal(SignalKind.TAINT, taint, text="NoSchedule")] if taint else []
    has = {"nvidia.com/gpu": 8, "cpu": 128, "memory": "1Ti", "pods": 110}
    return NodeCapacity(name, amounts_in(has), amounts_in(used), {}, taints)


def explained(nodes=(), pending_reason=NO_ROOM, placed=0, world=None, survey=None, **spec):
    world = world or World(**{"replicas": 4, "template": template(BIG), **spec})
    world.settle()
    for pod in list(world.pods.values()):
        if pod.node_rank < placed:
            world.warm_up(pod, node=nodes[pod.node_rank].name)
        else:
            world.change_pod(pod, pending_reason=pending_reason)
    world.survey = ClusterCapacity(world.now + 10, nodes, **(survey or {}))
    world.wait(11)
    return world


def test_the_nodes_are_counted_by_what_is_wrong_with_them():
    nodes = [node(f"n{number}", used=BIG) for number in range(10)] + [node("t", taint="team"), node("q")]
    world = World(replicas=4, template=template(BIG))
    world.other_strikes = [[Strike(node="q", time=world.now, reason="", quarantined_until=world.now + 999)]]

    waiting = explained(nodes, placed=3, world=world).status.waiting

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
    world = World(replicas=1, template=template({"cpu": 128}))
    world.settings = replace(world.settings, sidecar_requests=amounts_in({"cpu": "50m"}))

    message = explained([node("n")], world=world).status.waiting.message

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
    world = explained(pending_reason=pending_reason)
    writes = world.writes
    world.wait(1000)

    assert (world.status.waiting.reason, world.status.conditions[-1].type) == (reason, "Pending")
    assert said in world.status.waiting.message
    assert world.reasons().count("Waiting") == 1
    assert world.writes - writes < 35, "only its time is written, ever more seldom"


def test_a_volume_that_cannot_be_mounted_is_reported_and_a_long_pull_is_not():
    world = World()
    world.settle()
    for pod in list(world.pods.values()):
        world.change_pod(pod, node=f"n{pod.node_rank}", scheduled_at=world.now)
    world.survey = ClusterCapacity(world.now + 10, [])
    world.wait(3000)
    assert (world.status.waiting, len(world.pods)) == (None, 3)

    world.survey = ClusterCapacity(world.now, [], setup_errors={world.pod(2).uid: "Multi-Attach error"})
    world.settle()

    assert "n2 says: Multi-Attach error" in world.status.waiting.message


def test_nothing_is_said_while_pods_keep_being_placed():
    world = World(replicas=6)
    world.settle()
    for pod in list(world.pods.values()):
        world.change_pod(pod, pending_reason=NO_ROOM)
    for node_rank in range(6):
        world.survey = ClusterCapacity(world.now + 9, [])
        world.wait(9)
        world.warm_up(world.pod(node_rank))

    assert [each.type for each in world.status.conditions] == ["Pending", "Running"]


@pytest.mark.parametrize(("found", "value"), [(True, None), (False, True)])
def test_an_autoscaler_gets_a_minute(found, value):
    world = World(replicas=4, template=template(BIG))
    world.settings = replace(world.settings, autoscaler=value)
    explained([], world=world, survey={"has_autoscaler": found}).wait(48)
    assert world.status.waiting is None

    world.wait(2)

    assert "An autoscaler may yet add nodes" in world.status.waiting.message


def test_without_a_list_of_nodes_the_scheduler_is_quoted():
    assert NO_ROOM.text in explained(None).status.waiting.message


def test_a_refusal_by_quota_is_quoted_until_the_pods_are_made():
    world = World()
    world.settle()
    world._create = lambda *_: None
    world.remove(world.pod(2))
    world.create_error = 'pods "job-2-abcde" is forbidden: exceeded quota: two, requested: pods=1, limited: pods=2'
    world.survey, world.now = ClusterCapacity(world.now + 10, []), world.now + 10
    world.run_pass()

    assert world.status.waiting.reason == "QuotaExceeded"
    assert "2 of the 3 pods that it needs, and the API server refuses more: exceeded" in world.status.waiting.message

    del world._create
    world.create_error = None
    world.settle()
    world.warm_up()
    assert (world.status.phase, world.status.conditions[0].status) == ("Running", "False")


@pytest.mark.parametrize("jobs", [2, 3])
def test_three_pod_jobs_on_four_slots_all_finish(jobs):
    crowd = Crowd(4)
    worlds = [crowd.submit() for _ in range(jobs)]
    crowd.run(30)
    assert all(crowd.held(world) and world.status.attempt == 0 for world in worlds)

    for _ in worlds:
        assert crowd.run(200, until=lambda: any(world.running() for world in worlds)) < 100
        winner = next(world for world in worlds if world.running())
        crowd.run(300)
        winner.finish()
        for pod in list(winner.pods.values()):
            winner.remove(pod)

    assert [(world.status.phase, world.status.attempt) for world in worlds] == [("Succeeded", 1)] * jobs


@pytest.mark.parametrize(("nodes", "broken", "reason"), [(3, None, "NeverFits"), (4, BAD_IMAGE, "ImagePullFailed")])
def test_idle_gpus_are_given_back_and_the_reason_stays(nodes, broken, reason):
    crowd = Crowd(nodes)
    crowd.broken = broken
    world = crowd.submit(replicas=4)
    crowd.run(15)

    held = []
    for _ in range(1500):
        crowd.run(1)
        held.append(crowd.held(world) > 0)
        assert world.status.waiting.reason == reason

    assert 45 <= held.index(False) <= 65
    assert sum(held) < len(held) / 2
    assert (world.reasons().count("Waiting"), world.reasons().count("PodsReleased")) == (1, 1)


def test_a_job_that_has_given_its_pods_back_asks_again_as_soon_as_there_is_room():
    crowd = Crowd(3)
    world = crowd.submit(replicas=4)
    assert crowd.run(2000, until=lambda: world.status.scheduling.releases == 5) < 2000
    crowd.run(10)

    crowd.nodes.append("node4")

    assert crowd.run(100, until=world.running) < 5


@pytest.mark.parametrize(
    ("policy", "seconds"),
    [({}, 900), ({"placementTimeout": "30s"}, 30), ({"schedulingPolicy": {"scheduleTimeoutSeconds": 50}}, 50)],
)
def test_survivors_wait_long_for_a_replacement_but_not_for_ever(policy, seconds):
    crowd = Crowd(3)
    world = crowd.submit(runPolicy=policy)
    crowd.run(10)
    crowd.preempt("node1")

    assert seconds < crowd.run(2000, until=lambda: not crowd.held(world)) < 1.25 * seconds + 15

    crowd.heal("node1")
    crowd.run(15)
    assert (world.status.phase, world.status.incidents[0].steps_lost) == ("Running", 0)


@pytest.mark.parametrize("held", [HeldSnapshot.UNWRITTEN, HeldSnapshot.UNWRITABLE])
def test_survivors_are_kept_until_they_have_written_out_a_snapshot_that_is_newer_than_the_checkpoint(held):
    crowd = Crowd(3)
    world = crowd.submit(runPolicy={"placementTimeout": "30s"})
    crowd.run(10)
    world.take_snapshots()
    world.step(10)
    world.save = lambda: None  # the notice is too short
    survivors = [pod for pod in world.running() if pod.node != "node1"]
    crowd.preempt("node1")
    for pod in survivors:
        world.report(pod, snapshot=held)

    assert crowd.run(200, until=lambda: not crowd.held(world)) == 200
    assert [world.orders[pod.uid].write_snapshot for pod in survivors] == [True, True]
    for pod in survivors:
        world.report(pod, snapshot=HeldSnapshot.NONE, written_step=20)
    assert crowd.run(200, until=lambda: not crowd.held(world)) < 15


def test_a_timeout_of_never_keeps_the_pods():
    crowd = Crowd(2)
    world = crowd.submit(runPolicy={"placementTimeout": "never"})
    crowd.run(2)

    assert crowd.run(1200, until=lambda: not crowd.held(world)) == 1200


def test_a_shrunken_job_gives_back_only_the_pod_that_it_cannot_use_and_survives_a_crash_meanwhile():
    crowd = Crowd(3)
    world = crowd.submit(replicas=4, elasticPolicy={"sizes": [2, 4]}, runPolicy={"placementTimeout": "30s"})
    crowd.run(5)
    trainers = {pod.uid for pod in world.running()}

    assert crowd.run(100, until=lambda: crowd.held(world) == 2) < 100
    world.crash()

    assert (world.status.attempt, {pod.uid for pod in world.running()}) == (2, trainers)


def test_suspending_ends_the_wait():
    world = explained(pending_reason=BAD_IMAGE)

    world.spec["suspend"] = True
    world.settle()

    assert (world.status.phase, world.status.waiting) == ("Suspended", None)
