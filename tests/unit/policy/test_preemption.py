"""Preemption notices: the handover, the stop and the save."""

import pytest

from rtj.policy.observed_state import PodLink
from tests.unit.policy.world import TEMPLATE, VICTIM, World
from trainer_sidecar.protocol.pod import PodReport, RankFailure

NOTICE_TAINTS = [
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/scheduled-maintenance",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    "ToBeDeletedByClusterAutoscaler",
    "cloud.google.com/impending-node-termination",
    "remediator.kubernetes.azure.com/unschedulable",
    "sagemaker.amazonaws.com/node-health-status",
]


def preempt(world, pod):
    world.taint(pod)
    world.settle()
    world.warm_up()
    world.save_and_stop()
    world.settle()
    world.step()


@pytest.mark.parametrize("key", NOTICE_TAINTS)
def test_any_notice_taint_stops_the_ranks_well_within_15_seconds(key):
    world = World.training()
    world.taint(world.pod(1), key)

    world.wait(8)

    assert world.told_to_stop() == [True] * 3
    assert key in world.status.incidents[0].message


@pytest.mark.parametrize(
    "key", ["DeletionCandidateOfClusterAutoscaler", "aws-node-termination-handler/rebalance-recommendation"]
)
def test_advice_is_no_notice(key):
    world = World.training()
    world.taint(world.pod(1), key)

    world.wait(600)

    assert (world.told_to_stop(), len(world.pods)) == ([False] * 3, 3)


@pytest.mark.parametrize("node_rank", [0, 1])
def test_training_goes_on_until_the_replacement_is_warm_and_loses_no_step(node_rank):
    world = World.training()
    doomed, survivor = world.pod(node_rank), world.pod(2)
    world.delete(doomed)
    world.step(2)
    assert world.told_to_stop() == [False] * 3
    assert world.orders[doomed.uid].hold_seconds > 2

    world.warm_up()
    assert world.told_to_stop() == [True] * 3
    world.save_and_stop()
    world.settle()
    world.step()

    [incident] = world.status.incidents
    assert (incident.kind, incident.rank, incident.node, incident.steps_lost) == (
        "Preemption",
        node_rank,
        doomed.node,
        0,
    )
    assert incident.message.endswith("All ranks saved at step 12.")
    assert doomed.uid in world.pods, "nothing waits for a Terminating pod"
    assert (world.orders[doomed.uid].attempt, world.orders[doomed.uid].leave) == (None, True)
    assert world.orders[survivor.uid].attempt.master_addr == world.pod(0).ip
    assert (world.status.attempt, world.status.restarts_counted) == (2, 0)


@pytest.mark.parametrize(("grace", "save_seconds"), [(3, 0.1), (120, 60)])
def test_the_stop_is_immediate_when_the_notice_barely_fits_a_save(grace, save_seconds):
    world = World.training()
    world.save(save_seconds)
    world.delete(world.pod(1), grace)

    world.settle()

    assert world.told_to_stop() == [True] * 3


def test_a_long_save_gets_the_whole_grace_period():
    world = World.training()
    world.delete(world.pod(1))

    world.wait(115)

    assert len(world.running()) == 3


def test_a_stop_that_comes_too_late_falls_back_and_says_so():
    world = World.training()
    world.save()
    world.step(5)
    doomed = world.pod(1)
    world.delete(doomed, grace=10)
    world.wait(10)
    world.remove(doomed)
    world.wait(5)
    world.warm_up()
    world.step()

    [incident] = world.status.incidents
    assert incident.message.endswith("falls back to the checkpoint of step 10.")
    assert (incident.steps_lost, world.status.restarts_counted) == (5, 0)
    assert "SaveMissed" in world.reasons()


def test_a_tainted_node_that_goes_silent_is_not_waited_for():
    world = World.training()
    doomed = world.pod(1)
    world.taint(doomed)
    world.settle()
    world.warm_up()
    world.silence(doomed)

    world.wait(21)

    assert world.status.attempt == 2


def test_an_eviction_that_the_operator_missed_is_a_free_preemption():
    world = World.training()
    world.step(3, settle=False)
    world.save_and_stop()
    world.remove(world.pod(1))

    world.restart_operator()
    world.warm_up()
    world.step()

    [incident] = world.status.incidents
    assert (incident.kind, incident.steps_lost, world.status.restarts_counted) == ("Preemption", 0, 0)
    assert "SaveMissed" not in world.reasons()


def test_a_signal_to_one_rank_restarts_in_place():
    world = World.training()
    pods = set(world.pods)
    world.report_run(world.pod(0), stopping=True)
    world.settle()
    world.report_run(world.pod(2), stopping=True, signalled_rank=2)
    world.settle()
    world.save_and_stop()
    world.settle()

    [incident] = world.status.incidents
    assert (incident.kind, incident.rank, incident.action) == ("Preemption", 2, "Restart")
    assert (set(world.pods), world.status.attempt) == (pods, 2)


def test_preemptions_are_free():
    world = World.training(runPolicy={"backoffLimit": 1})
    for node_rank in (0, 1, 2, 1, 0):
        preempt(world, world.pod(node_rank))

    world.finish()

    assert (world.status.phase, world.status.restarts_counted, len(world.status.incidents)) == ("Succeeded", 0, 5)


def test_an_exit_0_after_a_stop_is_not_success_and_a_slow_saver_is_waited_for():
    world = World.training(uses_training=False)
    world.taint(world.pod(1))
    world.settle()
    world.warm_up()
    saver, *others = world.running()
    for pod in others:
        world.report_run(pod, stopping=True, alive=0)
    world.wait(60)
    assert world.running() == [saver]

    world.report_run(saver, stopping=True, alive=0)
    world.settle()

    assert (world.status.phase, world.status.attempt) == ("Running", 2)


def test_victims_of_a_pod_under_notice_are_not_counted():
    world = World.training()
    world.taint(world.pod(1))
    world.settle()

    world.exit(world.pod(0), 1, VICTIM)
    world.settle()

    assert ([incident.kind for incident in world.status.incidents], world.status.restarts_counted) == (
        ["Preemption"],
        0,
    )


def test_a_withdrawn_taint_costs_nothing():
    world = World.training()
    pods = set(world.pods)
    world.taint(world.pod(1), "karpenter.sh/disrupted")
    world.wait(1)
    assert len(world.pods) == 4

    world.signals.clear()
    world.wait(60)

    assert (set(world.pods), world.status.attempt, world.status.incidents) == (pods, 1, [])


def test_a_template_that_tolerates_everything_is_kept_off_the_node_while_it_is_tainted():
    world = World.training(template={"spec": {**TEMPLATE["spec"], "tolerations": [{"operator": "Exists"}]}})
    doomed = world.pod(1)
    world.taint(doomed)
    world.wait(8)
    world.save_and_stop()
    world.settle()
    assert world.pod(1).avoided_nodes == {doomed.node}

    world.signals.clear()
    world.settle()

    assert world.pod(1).avoided_nodes == set()


def test_a_replacement_is_not_warm_until_its_command_has_reached_torchrun():
    world = World.training(reaches_torchrun=True)
    world.taint(world.pod(1))
    world.settle()
    [replacement] = world.pending()
    world.change_pod(replacement, node="new", ip="10.0.1.1")
    world.links[replacement.uid] = PodLink(PodReport(ready_stage=1))
    world.settle()
    assert world.told_to_stop() == [False] * 3

    world.report(replacement, reaches_torchrun=True)
    world.settle()

    assert world.told_to_stop() == [True] * 3


def test_a_replacement_that_is_under_notice_from_its_start_is_not_replaced_at_once():
    world = World.training()
    doomed = world.pod(1)
    world.taint(doomed)
    world.settle()
    [replacement] = world.pending()

    world.change_pod(replacement, node=doomed.node)
    world.wait(4)
    assert len(world.pods) == 4

    world.wait(2)
    assert world.pods[replacement.uid].deleting


def test_a_link_that_was_down_before_the_notice_does_not_cut_the_save_short():
    world = World.training()
    doomed = world.pod(1)
    world.silence(doomed)
    world.wait(60)

    world.delete(doomed)
    world.wait(100)

    assert len(world.running()) == 3


def test_a_rank_that_dies_during_the_stop_ends_the_wait_though_its_pod_has_others():
    world = World.training()
    world.delete(world.pod(1))
    world.wait(8)

    world.report_run(world.pod(0), failures=(RankFailure(0, 137, world.now),))
    world.wait(6)

    assert world.running() == []
