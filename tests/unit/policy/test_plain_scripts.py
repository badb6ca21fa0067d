"""Scripts without `Training`, of which rtj sees only the optimizer's steps."""

import pytest

from rtj.report.incidents import explain
from tests.unit.policy.simulation import Simulation
from trainer_sidecar.protocol.heartbeat import Activity


def stepping(count=10, **options):
    sim = Simulation.training(uses_training=False, **options)
    sim.step_optimizer(count)
    return sim


def test_downtime_is_from_step_to_step_and_a_resume_is_not_claimed():
    sim = stepping()

    sim.wait(3)
    sim.crash()
    assert (sim.status.step, sim.status.has_training) == (10, False)
    for pod in sim.running():
        sim.heartbeat(pod, activity=Activity.STARTING, steps=0)
    sim.wait(56)
    assert sim.status.phase == "Restarting"
    sim.step_optimizer()

    [incident] = sim.status.incidents
    assert (incident.downtime_seconds, incident.steps_lost) == (pytest.approx(60, abs=0.1), None)
    assert (sim.status.phase, sim.status.step, sim.status.goodput) == ("Running", 1, None)
    assert "can't tell whether the script resumed" in sim.events[-1].message
    assert "can't tell how many steps were lost" in explain(incident).cost
    assert sim.status.seconds.restarting == pytest.approx(57, abs=0.1)


def test_the_time_to_notice_the_dead_node_of_a_job_of_one_pod_is_counted():
    sim = stepping(replicas=1)
    pod = sim.pod(0)
    sim.power_off(pod)
    sim.wait(45)

    sim.taint(pod, "node.kubernetes.io/unreachable")
    sim.reconcile()
    sim.wait(2)
    sim.warm_up()
    sim.step_optimizer()

    assert [(each.kind, each.downtime_seconds) for each in sim.status.incidents] == [("NodeLost", 48)]


@pytest.mark.parametrize("ending", ["trains on", "finishes"])
def test_pods_that_each_train_alone_fail_the_job(ending):
    sim = stepping(0)
    sim.step_optimizer(5 if ending == "finishes" else 35, spans_pods=False, world_size=1)
    sim.finish()

    condition = sim.status.conditions[-1]
    assert (sim.status.phase, condition.reason) == ("Failed", "PodsTrainAlone")
    assert "independentPods" in condition.message


@pytest.mark.parametrize(
    "spec", [{"replicas": 1}, {"launcher": {"independentPods": True}}, {"launcher": {"kind": "MPI"}}, {}]
)
def test_pods_may_train_apart_if_the_job_means_it_or_before_they_join(spec):
    sim = stepping(0, **spec)
    sim.step_optimizer(60 if spec else 20, spans_pods=False)
    sim.step_optimizer(20, spans_pods=not spec)
    sim.finish()

    assert sim.status.phase == "Succeeded"
