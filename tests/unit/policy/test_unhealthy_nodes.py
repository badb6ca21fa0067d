"""Warning and health signals, preflight checks and quarantine."""

from dataclasses import replace

import pytest

from rtj.api.status import Strike
from rtj.cluster.signals import NodeSignal, SignalKind
from tests.unit.policy.simulation import ECC, TEMPLATE, Simulation
from trainer_sidecar.protocol.pod import CloudNotice, Health, HealthVerdict

SICK = NodeSignal(SignalKind.CONDITION, "AcceleratedHardwareReady", "False", "NvidiaXID79Error")
CORDON = NodeSignal(SignalKind.TAINT, "node.kubernetes.io/unschedulable", text="NoSchedule")
ADVICE = "aws-node-termination-handler/rebalance-recommendation"
BROKEN = Health(HealthVerdict.UNHEALTHY, "GPU 3 does not answer")


def save_request(sim):
    [request] = {sim.desired[pod.uid].checkpointing.request for pod in sim.running()}
    return request


def test_an_unhealthy_node_means_save_now_move_when_warm_and_avoid():
    sim = Simulation.training()
    sick = sim.pod(1)
    sim.signals[sick.node] = [SICK]

    sim.wait(600)
    assert save_request(sim) and sim.told_to_stop() == [False] * 3, "with nowhere to go, it trains on"
    assert [pod.avoided_nodes for pod in sim.pending()] == [{sick.node}]

    sim.warm_up()
    sim.save_and_stop()
    sim.reconcile()
    sim.step()

    [incident] = sim.status.incidents
    assert (incident.kind, incident.node, incident.steps_lost, incident.counted) == (
        "NodeUnhealthy",
        sick.node,
        0,
        False,
    )
    assert "NvidiaXID79Error" in incident.message
    assert sim.pods[sick.uid].deleting


@pytest.mark.parametrize(("limits", "moves"), [({"nvidia.com/gpu": 8}, True), ({"cpu": 1}, False)])
def test_a_drop_in_allocatable_gpus_concerns_only_jobs_that_use_them(limits, moves):
    trainer = {**TEMPLATE["spec"]["containers"][0], "resources": {"limits": limits}}
    sim = Simulation.training(template={"spec": {"containers": [trainer]}})
    sim.signals[sim.pod(1).node] = [NodeSignal(SignalKind.ALLOCATABLE, "nvidia.com/gpu", "7 of 8")]

    sim.reconcile()

    assert bool(sim.pending()) == moves


def test_a_crash_on_an_unhealthy_node_is_the_nodes_and_one_elsewhere_is_the_jobs():
    for node_rank, kind in ((1, "NodeUnhealthy"), (0, "Crash")):
        sim = Simulation.training()
        sim.signals[sim.pod(1).node] = [SICK]
        sim.reconcile()

        sim.crash(node_rank, 1)

        assert sim.kinds() == [kind]


def test_a_deadline_on_a_node_that_has_long_been_unhealthy_still_gets_its_handover():
    sim = Simulation.training()
    sick = sim.pod(1)
    sim.signals[sick.node] = [SICK]
    sim.wait(600)

    sim.delete(sick)
    sim.wait(4)
    assert sim.told_to_stop() == [False] * 3

    sim.wait(4)
    assert sim.told_to_stop() == [True] * 3


def test_a_fault_that_most_nodes_are_said_to_have_moves_and_excludes_nothing():
    sim = Simulation.training()
    for node in (*(pod.node for pod in sim.running()), "a", "b"):
        sim.signals[node] = [SICK]
    sim.reconcile()
    assert save_request(sim) and sim.pending() == []

    sim.remove(sim.pod(0))
    sim.reconcile()

    assert sim.pod(0).avoided_nodes == set()


def test_a_cordon_asks_for_one_save_and_restarts_nothing():
    sim = Simulation.training()
    sim.signals[sim.pod(1).node] = [CORDON]
    sim.reconcile()
    request = save_request(sim)

    sim.wait(600)
    sim.restart_operator()
    sim.signals.clear()
    sim.reconcile()

    assert request and save_request(sim) == request
    assert (sim.reasons().count("SaveAdvised"), sim.kinds(), len(sim.pods)) == (1, [], 3)


def test_an_advisory_taint_on_every_new_node_causes_no_churn():
    sim = Simulation()
    sim.reconcile()
    for number, pod in enumerate(list(sim.pods.values())):
        sim.signals[f"n{number}"] = [NodeSignal(SignalKind.TAINT, ADVICE, text="NoSchedule")]
        sim.warm_up(pod, node=f"n{number}")

    sim.step(100)
    sim.wait(5)

    assert (sim.status.step, sim.status.attempt, len(sim.pods), save_request(sim)) == (100, 1, 3, "")


@pytest.mark.parametrize(
    ("notice", "stops"),
    [(CloudNotice("aws/spot", "terminate"), True), (CloudNotice("azure/scheduled-event", "Freeze"), False)],
)
def test_a_notice_that_the_sidecar_fetched_counts_as_a_taint_would(notice, stops):
    sim = Simulation.training()
    sim.report(sim.pod(1), cloud_notices=(notice,))

    sim.wait(8)

    assert sim.told_to_stop() == [stops] * 3
    assert [pod.avoided_nodes for pod in sim.pending()] == [{sim.pod(1).node}] * stops


def test_a_node_under_a_clouds_notice_is_avoided_after_its_pod_is_gone_until_the_notice_is_over():
    sim = Simulation.training()
    doomed = sim.pod(1)
    sim.report(doomed, cloud_notices=(CloudNotice("aws/spot", "terminate"),))
    sim.wait(8)
    sim.save_and_stop()
    sim.reconcile()
    sim.remove(doomed)

    sim.wait(100)
    assert sim.pod(1).avoided_nodes == {doomed.node}

    sim.wait(100)
    assert sim.pod(1).avoided_nodes == set()


def test_a_job_says_which_nodes_it_keeps_off_and_why():
    sim = Simulation()
    sim.signals["n1"] = [SICK]

    sim.reconcile()

    assert "New pods keep off n1 (AcceleratedHardwareReady=False)." in [event.message for event in sim.events]


def test_a_job_that_is_pinned_to_an_unhealthy_node_saves_and_trains_on():
    sim = Simulation.training(replicas=1, template={"spec": {**TEMPLATE["spec"], "nodeName": "only"}})
    sim.signals[sim.pod(0).node] = [SICK]

    sim.wait(60)

    assert save_request(sim) and len(sim.pods) == 1


def test_kueues_condition_is_a_notice_before_the_pod_is_deleted():
    sim = Simulation.training()
    signal = NodeSignal(SignalKind.POD_CONDITION, "TerminationTarget", "WorkloadEvictedDueToPreempted")
    sim.change_pod(sim.pod(1), signals=(signal,))

    sim.wait(8)

    assert "WorkloadEvictedDueToPreempted" in sim.status.incidents[0].message


def reject(sim, node):
    pod = sim.pod(0)
    sim.change_pod(pod, node=node)
    sim.end(pod, None, "UnexpectedAdmissionError")
    sim.wait(20)


def test_a_node_that_rejects_pods_is_suspect_at_once_and_then_avoided_for_free():
    sim = Simulation(runPolicy={"backoffLimit": 0})
    sim.reconcile()

    reject(sim, "bad")
    assert (sim.suspect_nodes, sim.pod(0).avoided_nodes) == ({"bad"}, set())
    reject(sim, "bad")
    reject(sim, "bad")
    assert sim.pod(0).avoided_nodes == {"bad"}

    sim.warm_up()
    assert (sim.status.phase, sim.status.restarts_counted) == ("Running", 0)


def test_no_rank_starts_until_the_checks_have_passed_and_unknown_health_is_said():
    sim = Simulation(preflight={"command": ["check", "-v"], "timeout": "30s"})
    sim.reconcile()
    sim.warm_up(health=Health(HealthVerdict.CHECKING))
    assert sim.status.attempt == 0
    assert {(each.preflight.command, each.preflight.timeout_seconds) for each in sim.desired.values()} == {
        (("check", "-v"), 30)
    }

    for pod in sim.pods.values():
        sim.report(pod, health=Health(HealthVerdict.UNKNOWN, "no NVML"))
    sim.reconcile()

    assert sim.events[-1].message.endswith("The health of the GPUs is unknown on 3: no NVML.")


@pytest.mark.parametrize("killed_after_status", [False, True])
def test_a_new_pod_that_fails_its_checks_is_replaced_on_another_node(killed_after_status):
    sim = Simulation()
    sim.reconcile()
    bad = sim.pod(1)
    sim.warm_up(health=Health(HealthVerdict.CHECKING))
    sim.report(bad, health=BROKEN)
    sim.reconcile_once(killed_after_status)

    sim.wait(6)

    [incident], [strike] = sim.status.incidents, sim.status.strikes
    assert (incident.kind, incident.counted) == ("NodeUnhealthy", False)
    assert incident.message.endswith("GPU 3 does not answer")
    assert sim.pod(1).avoided_nodes == {sim.pods[bad.uid].node} == {strike.node}


def test_a_crash_is_refunded_when_the_checks_then_find_its_gpu_broken():
    sim = Simulation.training()
    bad = sim.pod(1)
    sim.crash(1, 1)
    assert sim.status.restarts_counted == 1

    sim.report(bad, health=BROKEN)
    sim.reconcile()

    assert (sim.kinds(), sim.status.restarts_counted) == (["Crash", "NodeUnhealthy"], 0)
    assert sim.pod(1).avoided_nodes == {bad.node}


def test_a_check_that_fails_everywhere_excludes_few_nodes_and_fails_the_job_in_the_end():
    sim = Simulation(preflight={"command": ["typo"]})
    start = sim.now
    while not sim.status.is_over and sim.now < start + 4 * 3600:
        sim.wait(20)
        assert all(len(pod.avoided_nodes) <= 2 for pod in sim.pods.values())
        if sim.pending():
            sim.warm_up(health=BROKEN)

    assert sim.status.conditions[-1].reason == "BackoffLimitExceeded"
    assert "preflight" in sim.status.conditions[-1].message


def test_a_hardware_error_is_free_and_quarantines_the_node_until_that_expires():
    sim = Simulation.training(runPolicy={"backoffLimit": 0})
    bad = sim.pod(1)
    sim.exit(bad, 1, ECC)
    sim.reconcile()

    [incident] = sim.status.incidents
    assert (incident.kind, incident.cause, incident.action) == ("NodeUnhealthy", "Node", "Replace")
    assert "NodeQuarantined" in sim.reasons()
    sim.wait(3590)
    assert sim.pod(1).avoided_nodes == {bad.node}

    sim.wait(20)
    assert (sim.pod(1).avoided_nodes, sim.status.strikes) == (set(), [])


def test_plain_crashes_say_nothing_against_a_node():
    sim = Simulation.training(runPolicy={"backoffLimit": 9})
    for code in (1, 137, 139, 1, 137):
        sim.crash(1, code)

    assert (sim.status.strikes, len(sim.pods)) == ([], 3)


def test_a_node_that_is_only_suspected_is_left_when_a_replacement_is_warm_and_not_before():
    sim = Simulation.training(runPolicy={"backoffLimit": 9})
    suspect = sim.pod(1)
    for _ in range(3):
        assert sim.pending() == []
        sim.exit(suspect, 1, "CUDA error: unspecified launch failure")
        sim.wait(6)
        sim.step(sim.status.attempt)
    assert len(sim.running()) == 3
    assert [pod.avoided_nodes for pod in sim.pending()] == [{suspect.node}]

    sim.warm_up()
    sim.save_and_stop()
    sim.reconcile()

    assert sim.kinds() == ["Crash"] * 3 + ["NodeUnhealthy"]
    assert (sim.pods[suspect.uid].deleting, len(sim.running()), len(sim.status.strikes)) == (True, 3, 3)


def strike(sim, node, age, quarantined=False):
    time = sim.now - age
    return Strike(node=node, time=time, reason="", quarantined_until=time + 3600 if quarantined else None)


def test_other_jobs_of_the_namespace_keep_new_pods_off_the_node_and_move_no_running_one():
    sim = Simulation.training()
    sim.other_strikes = [[strike(sim, sim.pod(1).node, 5, quarantined=True)]]
    sim.reconcile()
    assert sim.pending() == []

    sim.remove(sim.pod(0))
    sim.reconcile()

    assert sim.pod(0).avoided_nodes == {sim.pod(1).node}


@pytest.mark.parametrize(("ages", "quarantined"), [((2000, 1000), True), ((2, 1), False), ((4000, 1000), False)])
def test_strikes_add_up_across_jobs_unless_they_are_one_fault_or_too_old(ages, quarantined):
    sim = Simulation.training()
    sim.other_strikes = [[strike(sim, sim.pod(1).node, age)] for age in ages]

    sim.power_off(sim.pod(1))
    sim.wait(4)

    assert ("NodeQuarantined" in sim.reasons()) == quarantined


@pytest.mark.parametrize(
    ("nodes", "share", "avoided"), [(40, 0.25, 10), (3, 0.25, 1), (1, 1, 0), (4, 1, 3), (40, 0, 0)]
)
def test_a_burst_of_faults_excludes_only_a_share_of_the_nodes_the_newest_first(nodes, share, avoided):
    sim = Simulation()
    sim.node_count, sim.settings = nodes, replace(sim.settings, quarantine_share=share)
    sim.other_strikes = [[strike(sim, f"n{age}", age, quarantined=True)] for age in range(nodes)]

    sim.reconcile()

    assert sim.pod(0).avoided_nodes == {f"n{age}" for age in range(avoided)}
    assert len(sim.suspect_nodes) == nodes - avoided


def test_a_restart_of_the_device_plugin_moves_no_job_and_keeps_its_spare():
    trainer = {**TEMPLATE["spec"]["containers"][0], "resources": {"limits": {"nvidia.com/gpu": 8}}}
    sim = Simulation.training(template={"spec": {"containers": [trainer]}}, spares=1)
    pods = set(sim.pods)

    for pod in list(sim.pods.values()):
        sim.signals = {pod.node: [NodeSignal(SignalKind.ALLOCATABLE, "nvidia.com/gpu", "0 of 8")]}
        sim.step(30)

    assert (sim.kinds(), sim.status.strikes, sim.status.attempt) == ([], [], 1)
    assert {uid for uid, pod in sim.pods.items() if not pod.deleting} == pods


@pytest.mark.parametrize("job", ["has no Training", "cannot save", "saves in its only pod"])
def test_a_job_that_a_move_would_cost_steps_stays_on_an_unhealthy_node(job):
    options = {"replicas": 1, "checkpoint": {"path": "/local"}} if job == "saves in its only pod" else {}
    sim = Simulation.training(uses_training=job != "has no Training", spares=1, **options)
    if job == "cannot save":
        sim.can_save(False)
    elif options:
        sim.save()
    sim.step(10)
    sim.signals[sim.pod(0).node] = [SICK]

    sim.wait(3600)

    assert (sim.kinds(), sim.pending(), any(sim.told_to_stop())) == ([], [], False)
    assert next(each.message for each in sim.events if each.reason == "NodeSick").endswith("`rtj restart` moves it.")


def test_gpus_that_a_container_has_lost_cost_the_pod_and_one_strike():
    sim = Simulation.training()
    pod = sim.pod(1)

    sim.report(pod, health=Health(HealthVerdict.UNHEALTHY, "the GPUs are gone", may_be_transient=True))
    sim.reconcile()

    assert sim.pods[pod.uid].deleting
    assert [(each.node, each.quarantined_until) for each in sim.status.strikes] == [(pod.node, None)]


@pytest.mark.parametrize(("seconds", "kinds"), [(9, []), (70, ["NodeLost"])])
def test_an_announced_freeze_is_waited_out(seconds, kinds):
    sim = Simulation.training()
    frozen = sim.pod(1)
    sim.signals[frozen.node] = [NodeSignal(SignalKind.CONDITION, "VMEventScheduled", "True", "Freeze Started")]

    sim.power_off(frozen)
    sim.wait(seconds)

    assert sim.kinds() == kinds
