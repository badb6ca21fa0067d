"""Scripts without `Training`, of which rtj sees only the optimizer's steps."""

import pytest

from rtj.report.incidents import explain
from tests.unit.policy.world import World
from trainer_sidecar.protocol.heartbeat import Activity


def stepping(count=10, **options):
    world = World.training(uses_training=False, **options)
    world.step_optimizer(count)
    return world


def test_downtime_is_from_step_to_step_and_a_resume_is_not_claimed():
    world = stepping()

    world.wait(3)
    world.crash()
    assert (world.status.step, world.status.has_training) == (10, False)
    for pod in world.running():
        world.heartbeat(pod, activity=Activity.STARTING, steps=0)
    world.wait(56)
    assert world.status.phase == "Restarting"
    world.step_optimizer()

    [incident] = world.status.incidents
    assert (incident.downtime_seconds, incident.steps_lost) == (pytest.approx(60, abs=0.1), None)
    assert (world.status.phase, world.status.step, world.status.goodput) == ("Running", 1, None)
    assert "can't tell whether the script resumed" in world.events[-1].message
    assert "can't tell how many steps were lost" in explain(incident).cost
    assert world.status.seconds.restarting == pytest.approx(57, abs=0.1)


def test_the_time_to_notice_the_dead_node_of_a_job_of_one_pod_is_counted():
    world = stepping(replicas=1)
    pod = world.pod(0)
    world.power_off(pod)
    world.wait(45)

    world.taint(pod, "node.kubernetes.io/unreachable")
    world.settle()
    world.wait(2)
    world.warm_up()
    world.step_optimizer()

    assert [(each.kind, each.downtime_seconds) for each in world.status.incidents] == [("NodeLost", 48)]


@pytest.mark.parametrize("ending", ["trains on", "finishes"])
def test_pods_that_each_train_alone_fail_the_job(ending):
    world = stepping(0)
    world.step_optimizer(5 if ending == "finishes" else 35, spans_pods=False, world_size=1)
    world.finish()

    condition = world.status.conditions[-1]
    assert (world.status.phase, condition.reason) == ("Failed", "PodsTrainAlone")
    assert "independentPods" in condition.message


@pytest.mark.parametrize(
    "spec", [{"replicas": 1}, {"launcher": {"independentPods": True}}, {"launcher": {"kind": "MPI"}}, {}]
)
def test_pods_may_train_apart_if_the_job_means_it_or_before_they_join(spec):
    world = stepping(0, **spec)
    world.step_optimizer(60 if spec else 20, spans_pods=False)
    world.step_optimizer(20, spans_pods=not spec)
    world.finish()

    assert world.status.phase == "Succeeded"
