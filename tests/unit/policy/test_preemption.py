"""Preemption notices: the handover, the stop and the save."""

import pytest

from rtj.policy.observed_state import PodLink
from tests.unit.policy.simulation import TEMPLATE, VICTIM, Simulation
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


def preempt(sim, pod):
    sim.taint(pod)
    sim.reconcile()
    sim.warm_up()
    sim.save_and_stop()
    sim.reconcile()
    sim.step()


@pytest.mark.parametrize("key", NOTICE_TAINTS)
def test_any_notice_taint_stops_the_ranks_well_within_15_seconds(key):
    sim = Simulation.training()
    sim.taint(sim.pod(1), key)

    sim.wait(8)

    assert sim.told_to_stop() == [True] * 3
    assert key in sim.status.incidents[0].message


@pytest.mark.parametrize(
    "key", ["DeletionCandidateOfClusterAutoscaler", "aws-node-termination-handler/rebalance-recommendation"]
)
def test_advice_is_no_notice(key):
    sim = Simulation.training()
    sim.taint(sim.pod(1), key)

    sim.wait(600)

    assert (sim.told_to_stop(), len(sim.pods)) == ([False] * 3, 3)


@pytest.mark.parametrize("node_rank", [0, 1])
def test_training_goes_on_until_the_replacement_is_warm_and_loses_no_step(node_rank):
    sim = Simulation.training()
    doomed, survivor = sim.pod(node_rank), sim.pod(2)
    sim.delete(doomed)
    sim.step(2)
    assert sim.told_to_stop() == [False] * 3
    assert sim.desired[doomed.uid].hold_seconds > 2

    sim.warm_up()
    assert sim.told_to_stop() == [True] * 3
    sim.save_and_stop()
    sim.reconcile()
    sim.step()

    [incident] = sim.status.incidents
    assert (incident.kind, incident.rank, incident.node, incident.steps_lost) == (
        "Preemption",
        node_rank,
        doomed.node,
        0,
    )
    assert incident.message.endswith("All ranks saved at step 12.")
    assert doomed.uid in sim.pods, "nothing waits for a Terminating pod"
    assert (sim.desired[doomed.uid].attempt, sim.desired[doomed.uid].leave) == (None, True)
    assert sim.desired[survivor.uid].attempt.master_addr == sim.pod(0).ip
    assert (sim.status.attempt, sim.status.restarts_counted) == (2, 0)


@pytest.mark.parametrize(("grace", "save_seconds"), [(3, 0.1), (120, 60)])
def test_the_stop_is_immediate_when_the_notice_barely_fits_a_save(grace, save_seconds):
    sim = Simulation.training()
    sim.save(save_seconds)
    sim.delete(sim.pod(1), grace)

    sim.reconcile()

    assert sim.told_to_stop() == [True] * 3


def test_a_long_save_gets_the_whole_grace_period():
    sim = Simulation.training()
    sim.delete(sim.pod(1))

    sim.wait(115)

    assert len(sim.running()) == 3


def test_a_stop_that_comes_too_late_falls_back_and_says_so():
    sim = Simulation.training()
    sim.save()
    sim.step(5)
    doomed = sim.pod(1)
    sim.delete(doomed, grace=10)
    sim.wait(10)
    sim.remove(doomed)
    sim.wait(5)
    sim.warm_up()
    sim.step()

    [incident] = sim.status.incidents
    assert incident.message.endswith("falls back to the checkpoint of step 10.")
    assert (incident.steps_lost, sim.status.restarts_counted) == (5, 0)
    assert "SaveMissed" in sim.reasons()


def test_a_tainted_node_that_goes_silent_is_not_waited_for():
    sim = Simulation.training()
    doomed = sim.pod(1)
    sim.taint(doomed)
    sim.reconcile()
    sim.warm_up()
    sim.silence(doomed)

    sim.wait(21)

    assert sim.status.attempt == 2


def test_an_eviction_that_the_operator_missed_is_a_free_preemption():
    sim = Simulation.training()
    sim.step(3, reconcile=False)
    sim.save_and_stop()
    sim.remove(sim.pod(1))

    sim.restart_operator()
    sim.warm_up()
    sim.step()

    [incident] = sim.status.incidents
    assert (incident.kind, incident.steps_lost, sim.status.restarts_counted) == ("Preemption", 0, 0)
    assert "SaveMissed" not in sim.reasons()


def test_a_signal_to_one_rank_restarts_in_place():
    sim = Simulation.training()
    pods = set(sim.pods)
    sim.report_run(sim.pod(0), stopping=True)
    sim.reconcile()
    sim.report_run(sim.pod(2), stopping=True, signalled_rank=2)
    sim.reconcile()
    sim.save_and_stop()
    sim.reconcile()

    [incident] = sim.status.incidents
    assert (incident.kind, incident.rank, incident.action) == ("Preemption", 2, "Restart")
    assert (set(sim.pods), sim.status.attempt) == (pods, 2)


def test_preemptions_are_free():
    sim = Simulation.training(runPolicy={"backoffLimit": 1})
    for node_rank in (0, 1, 2, 1, 0):
        preempt(sim, sim.pod(node_rank))

    sim.finish()

    assert (sim.status.phase, sim.status.restarts_counted, len(sim.status.incidents)) == ("Succeeded", 0, 5)


def test_an_exit_0_after_a_stop_is_not_success_and_a_slow_saver_is_waited_for():
    sim = Simulation.training(uses_training=False)
    sim.taint(sim.pod(1))
    sim.reconcile()
    sim.warm_up()
    saver, *others = sim.running()
    for pod in others:
        sim.report_run(pod, stopping=True, alive=0)
    sim.wait(60)
    assert sim.running() == [saver]

    sim.report_run(saver, stopping=True, alive=0)
    sim.reconcile()

    assert (sim.status.phase, sim.status.attempt) == ("Running", 2)


def test_victims_of_a_pod_under_notice_are_not_counted():
    sim = Simulation.training()
    sim.taint(sim.pod(1))
    sim.reconcile()

    sim.exit(sim.pod(0), 1, VICTIM)
    sim.reconcile()

    assert ([incident.kind for incident in sim.status.incidents], sim.status.restarts_counted) == (["Preemption"], 0)


def test_a_withdrawn_taint_costs_nothing():
    sim = Simulation.training()
    pods = set(sim.pods)
    sim.taint(sim.pod(1), "karpenter.sh/disrupted")
    sim.wait(1)
    assert len(sim.pods) == 4

    sim.signals.clear()
    sim.wait(60)

    assert (set(sim.pods), sim.status.attempt, sim.status.incidents) == (pods, 1, [])


def test_a_template_that_tolerates_everything_is_kept_off_the_node_while_it_is_tainted():
    sim = Simulation.training(template={"spec": {**TEMPLATE["spec"], "tolerations": [{"operator": "Exists"}]}})
    doomed = sim.pod(1)
    sim.taint(doomed)
    sim.wait(8)
    sim.save_and_stop()
    sim.reconcile()
    assert sim.pod(1).avoided_nodes == {doomed.node}

    sim.signals.clear()
    sim.reconcile()

    assert sim.pod(1).avoided_nodes == set()


def test_a_replacement_is_not_warm_until_its_command_has_reached_torchrun():
    sim = Simulation.training(reaches_torchrun=True)
    sim.taint(sim.pod(1))
    sim.reconcile()
    [replacement] = sim.pending()
    sim.change_pod(replacement, node="new", ip="10.0.1.1")
    sim.links[replacement.uid] = PodLink(PodReport(ready_stage=1))
    sim.reconcile()
    assert sim.told_to_stop() == [False] * 3

    sim.report(replacement, reaches_torchrun=True)
    sim.reconcile()

    assert sim.told_to_stop() == [True] * 3


def test_a_replacement_that_is_under_notice_from_its_start_is_not_replaced_at_once():
    sim = Simulation.training()
    doomed = sim.pod(1)
    sim.taint(doomed)
    sim.reconcile()
    [replacement] = sim.pending()

    sim.change_pod(replacement, node=doomed.node)
    sim.wait(4)
    assert len(sim.pods) == 4

    sim.wait(2)
    assert sim.pods[replacement.uid].deleting


def test_a_link_that_was_down_before_the_notice_does_not_cut_the_save_short():
    sim = Simulation.training()
    doomed = sim.pod(1)
    sim.silence(doomed)
    sim.wait(60)

    sim.delete(doomed)
    sim.wait(100)

    assert len(sim.running()) == 3


def test_a_rank_that_dies_during_the_stop_ends_the_wait_though_its_pod_has_others():
    sim = Simulation.training()
    sim.delete(sim.pod(1))
    sim.wait(8)

    sim.report_run(sim.pod(0), failures=(RankFailure(0, 137, sim.now),))
    sim.wait(6)

    assert sim.running() == []
