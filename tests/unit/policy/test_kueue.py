"""Jobs in a Kueue queue."""

from rtj.api.names import KUEUE_GATE, KUEUE_QUEUE_LABEL
from rtj.cluster.nodes import ClusterCapacity
from rtj.cluster.pods import PendingReason, PendingStage
from rtj.policy.kueue import pods_to_retire
from tests.unit.policy.simulation import Simulation


def queued():
    sim = Simulation()
    sim.labels = {KUEUE_QUEUE_LABEL: "team"}
    sim.reconcile()
    return sim


def training():
    sim = queued()
    sim.warm_up()
    sim.step(10)
    return sim


def retired(sim):
    return {pod.uid for pod in pods_to_retire(sim.observed().job, sim.pods.values())}


def test_a_job_that_is_not_admitted_names_its_queue_and_workload_and_keeps_its_place():
    sim = queued()
    pods = set(sim.pods)
    for pod in list(sim.pods.values()):
        sim.change_pod(pod, pending_reason=PendingReason(PendingStage.GATE, KUEUE_GATE))
    sim.capacity = ClusterCapacity(sim.now + 10, [])

    sim.wait(5000)

    assert "The queue team has not admitted them" in sim.status.waiting.message
    assert sim.status.waiting.message.endswith(f"workload {sim.pod(0).queue_group}")
    assert set(sim.pods) == pods


def test_a_replacement_joins_the_group_only_when_the_old_pod_has_ended():
    sim = training()
    old = sim.pod(1)

    sim.taint(old)
    sim.reconcile()
    assert sim.told_to_stop() == [True] * 3
    sim.save_and_stop()
    sim.reconcile()
    assert len(sim.pods) == 3

    sim.end(old, 143)
    sim.reconcile()
    sim.warm_up()
    assert (len(sim.running()), sim.pod(1).queue_group, retired(sim)) == (3, old.queue_group, set())


def test_a_pod_on_a_dead_node_is_named_as_what_holds_up_its_replacement():
    sim = training()
    old = sim.pod(1)
    sim.power_off(old)
    sim.capacity = ClusterCapacity(sim.now + 100, [])

    sim.wait(30)

    assert (sim.status.waiting.reason, old.node in sim.status.waiting.message) == ("QueueHoldsPod", True)


def test_scaling_saves_and_makes_a_new_group():
    sim = training()
    old = dict(sim.pods)

    sim.spec["replicas"] = 4
    sim.reconcile()
    assert (len(sim.pods), sim.told_to_stop()) == (3, [True] * 3)
    sim.save_and_stop()
    sim.reconcile()
    sim.warm_up()
    sim.step()

    assert (len(sim.running()), sim.status.incidents[0].steps_lost, retired(sim)) == (4, 0, set(old))
    assert {pod.queue_group for pod in sim.running()} == {sim.status.scheduling.queue_group.name}


def test_the_quota_is_given_back_on_suspension_failure_and_deletion():
    suspended, failed, deleted = training(), training(), training()
    suspended.spec["suspend"] = True
    suspended.reconcile()
    assert retired(suspended) == set()
    suspended.save_and_stop()
    suspended.reconcile()
    failed.spec["runPolicy"] = {"backoffLimit": 0}
    failed.crash()

    assert [len(retired(sim)) for sim in (suspended, failed)] == [3, 3]
    assert len(pods_to_retire(None, deleted.pods.values())) == 3


def test_a_label_that_is_added_to_a_running_job_moves_no_pod():
    sim = Simulation.training()
    pods = set(sim.pods)

    sim.labels = {KUEUE_QUEUE_LABEL: "team"}
    sim.crash()

    assert ({pod.uid for pod in sim.running()}, sim.status.scheduling.queue_group) == (pods, None)
