"""Jobs in a Kueue queue."""

from rtj.api.names import KUEUE_GATE, KUEUE_QUEUE_LABEL
from rtj.cluster.nodes import ClusterCapacity
from rtj.cluster.pods import PendingReason, PendingStage
from rtj.policy.kueue import pods_to_retire
from tests.unit.policy.world import World


def queued():
    world = World()
    world.labels = {KUEUE_QUEUE_LABEL: "team"}
    world.settle()
    return world


def training():
    world = queued()
    world.warm_up()
    world.step(10)
    return world


def retired(world):
    return {pod.uid for pod in pods_to_retire(world.observed().job, world.pods.values())}


def test_a_job_that_is_not_admitted_names_its_queue_and_workload_and_keeps_its_place():
    world = queued()
    pods = set(world.pods)
    for pod in list(world.pods.values()):
        world.change_pod(pod, pending_reason=PendingReason(PendingStage.GATE, KUEUE_GATE))
    world.survey = ClusterCapacity(world.now + 10, [])

    world.wait(5000)

    assert "The queue team has not admitted them" in world.status.waiting.message
    assert world.status.waiting.message.endswith(f"workload {world.pod(0).queue_group}")
    assert set(world.pods) == pods


def test_a_replacement_joins_the_group_only_when_the_old_pod_has_ended():
    world = training()
    old = world.pod(1)

    world.taint(old)
    world.settle()
    assert world.told_to_stop() == [True] * 3
    world.save_and_stop()
    world.settle()
    assert len(world.pods) == 3

    world.end(old, 143)
    world.settle()
    world.warm_up()
    assert (len(world.running()), world.pod(1).queue_group, retired(world)) == (3, old.queue_group, set())


def test_a_pod_on_a_dead_node_is_named_as_what_holds_up_its_replacement():
    world = training()
    old = world.pod(1)
    world.power_off(old)
    world.survey = ClusterCapacity(world.now + 100, [])

    world.wait(30)

    assert (world.status.waiting.reason, old.node in world.status.waiting.message) == ("QueueHoldsPod", True)


def test_scaling_saves_and_makes_a_new_group():
    world = training()
    old = dict(world.pods)

    world.spec["replicas"] = 4
    world.settle()
    assert (len(world.pods), world.told_to_stop()) == (3, [True] * 3)
    world.save_and_stop()
    world.settle()
    world.warm_up()
    world.step()

    assert (len(world.running()), world.status.incidents[0].steps_lost, retired(world)) == (4, 0, set(old))
    assert {pod.queue_group for pod in world.running()} == {world.status.scheduling.queue_group.name}


def test_the_quota_is_given_back_on_suspension_failure_and_deletion():
    suspended, failed, deleted = training(), training(), training()
    suspended.spec["suspend"] = True
    suspended.settle()
    assert retired(suspended) == set()
    suspended.save_and_stop()
    suspended.settle()
    failed.spec["runPolicy"] = {"backoffLimit": 0}
    failed.crash()

    assert [len(retired(world)) for world in (suspended, failed)] == [3, 3]
    assert len(pods_to_retire(None, deleted.pods.values())) == 3


def test_a_label_that_is_added_to_a_running_job_moves_no_pod():
    world = World.training()
    pods = set(world.pods)

    world.labels = {KUEUE_QUEUE_LABEL: "team"}
    world.crash()

    assert ({pod.uid for pod in world.running()}, world.status.scheduling.queue_group) == (pods, None)
