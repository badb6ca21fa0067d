"""Warning and health signals, preflight checks and quarantine."""

from dataclasses import replace

import pytest

from rtj.api.status import Strike
from rtj.cluster.signals import NodeSignal, SignalKind
from tests.unit.policy.world import ECC, TEMPLATE, World
from trainer_sidecar.protocol.pod import CloudNotice, Health, HealthVerdict

SICK = NodeSignal(SignalKind.CONDITION, "AcceleratedHardwareReady", "False", "NvidiaXID79Error")
CORDON = NodeSignal(SignalKind.TAINT, "node.kubernetes.io/unschedulable", text="NoSchedule")
ADVICE = "aws-node-termination-handler/rebalance-recommendation"
BROKEN = Health(HealthVerdict.UNHEALTHY, "GPU 3 does not answer")


def save_request(world):
    [request] = {world.orders[pod.uid].checkpointing.request for pod in world.running()}
    return request


def test_an_unhealthy_node_means_save_now_move_when_warm_and_avoid():
    world = World.training()
    sick = world.pod(1)
    world.signals[sick.node] = [SICK]

    world.wait(600)
    assert save_request(world) and world.told_to_stop() == [False] * 3, "with nowhere to go, it trains on"
    assert [pod.avoided_nodes for pod in world.pending()] == [{sick.node}]

    world.warm_up()
    world.save_and_stop()
    world.settle()
    world.step()

    [incident] = world.status.incidents
    assert (incident.kind, incident.node, incident.steps_lost, incident.counted) == (
        "NodeUnhealthy",
        sick.node,
        0,
        False,
    )
    assert "NvidiaXID79Error" in incident.message
    assert world.pods[sick.uid].deleting


@pytest.mark.parametrize(("limits", "moves"), [({"nvidia.com/gpu": 8}, True), ({"cpu": 1}, False)])
def test_a_drop_in_allocatable_gpus_concerns_only_jobs_that_use_them(limits, moves):
    trainer = {**TEMPLATE["spec"]["containers"][0], "resources": {"limits": limits}}
    world = World.training(template={"spec": {"containers": [trainer]}})
    world.signals[world.pod(1).node] = [NodeSignal(SignalKind.ALLOCATABLE, "nvidia.com/gpu", "7 of 8")]

    world.settle()

    assert bool(world.pending()) == moves


def test_a_crash_on_an_unhealthy_node_is_the_nodes_and_one_elsewhere_is_the_jobs():
    for node_rank, kind in ((1, "NodeUnhealthy"), (0, "Crash")):
        world = World.training()
        world.signals[world.pod(1).node] = [SICK]
        world.settle()

        world.crash(node_rank, 1)

        assert world.kinds() == [kind]


def test_a_deadline_on_a_node_that_has_long_been_unhealthy_still_gets_its_handover():
    world = World.training()
    sick = world.pod(1)
    world.signals[sick.node] = [SICK]
    world.wait(600)

    world.delete(sick)
    world.wait(4)
    assert world.told_to_stop() == [False] * 3

    world.wait(4)
    assert world.told_to_stop() == [True] * 3


def test_a_fault_that_most_nodes_are_said_to_have_moves_and_excludes_nothing():
    world = World.training()
    for node in (*(pod.node for pod in world.running()), "a", "b"):
        world.signals[node] = [SICK]
    world.settle()
    assert save_request(world) and world.pending() == []

    world.remove(world.pod(0))
    world.settle()

    assert world.pod(0).avoided_nodes == set()


def test_a_cordon_asks_for_one_save_and_restarts_nothing():
    world = World.training()
    world.signals[world.pod(1).node] = [CORDON]
    world.settle()
    request = save_request(world)

    world.wait(600)
    world.restart_operator()
    world.signals.clear()
    world.settle()

    assert request and save_request(world) == request
    assert (world.reasons().count("SaveAdvised"), world.kinds(), len(world.pods)) == (1, [], 3)


def test_an_advisory_taint_on_every_new_node_causes_no_churn():
    world = World()
    world.settle()
    for number, pod in enumerate(list(world.pods.values())):
        world.signals[f"n{number}"] = [NodeSignal(SignalKind.TAINT, ADVICE, text="NoSchedule")]
        world.warm_up(pod, node=f"n{number}")

    world.step(100)
    world.wait(5)

    assert (world.status.step, world.status.attempt, len(world.pods), save_request(world)) == (100, 1, 3, "")


@pytest.mark.parametrize(
    ("notice", "stops"),
    [(CloudNotice("aws/spot", "terminate"), True), (CloudNotice("azure/scheduled-event", "Freeze"), False)],
)
def test_a_notice_that_the_sidecar_fetched_counts_as_a_taint_would(notice, stops):
    world = World.training()
    world.report(world.pod(1), cloud_notices=(notice,))

    world.wait(8)

    assert world.told_to_stop() == [stops] * 3
    assert [pod.avoided_nodes for pod in world.pending()] == [{world.pod(1).node}] * stops


def test_a_node_under_a_clouds_notice_is_avoided_after_its_pod_is_gone_until_the_notice_is_over():
    world = World.training()
    doomed = world.pod(1)
    world.report(doomed, cloud_notices=(CloudNotice("aws/spot", "terminate"),))
    world.wait(8)
    world.save_and_stop()
    world.settle()
    world.remove(doomed)

    world.wait(100)
    assert world.pod(1).avoided_nodes == {doomed.node}

    world.wait(100)
    assert world.pod(1).avoided_nodes == set()


def test_a_job_says_which_nodes_it_keeps_off_and_why():
    world = World()
    world.signals["n1"] = [SICK]

    world.settle()

    assert "New pods keep off n1 (AcceleratedHardwareReady=False)." in [event.message for event in world.events]


def test_a_job_that_is_pinned_to_an_unhealthy_node_saves_and_trains_on():
    world = World.training(replicas=1, template={"spec": {**TEMPLATE["spec"], "nodeName": "only"}})
    world.signals[world.pod(0).node] = [SICK]

    world.wait(60)

    assert save_request(world) and len(world.pods) == 1


def test_kueues_condition_is_a_notice_before_the_pod_is_deleted():
    world = World.training()
    signal = NodeSignal(SignalKind.POD_CONDITION, "TerminationTarget", "WorkloadEvictedDueToPreempted")
    world.change_pod(world.pod(1), signals=(signal,))

    world.wait(8)

    assert "WorkloadEvictedDueToPreempted" in world.status.incidents[0].message


def reject(world, node):
    pod = world.pod(0)
    world.change_pod(pod, node=node)
    world.end(pod, None, "UnexpectedAdmissionError")
    world.wait(20)


def test_a_node_that_rejects_pods_is_suspect_at_once_and_then_avoided_for_free():
    world = World(runPolicy={"backoffLimit": 0})
    world.settle()

    reject(world, "bad")
    assert (world.suspect_nodes, world.pod(0).avoided_nodes) == ({"bad"}, set())
    reject(world, "bad")
    reject(world, "bad")
    assert world.pod(0).avoided_nodes == {"bad"}

    world.warm_up()
    assert (world.status.phase, world.status.restarts_counted) == ("Running", 0)


def test_no_rank_starts_until_the_checks_have_passed_and_unknown_health_is_said():
    world = World(preflight={"command": ["check", "-v"], "timeout": "30s"})
    world.settle()
    world.warm_up(health=Health(HealthVerdict.CHECKING))
    assert world.status.attempt == 0
    assert {(each.preflight.command, each.preflight.timeout_seconds) for each in world.orders.values()} == {
        (("check", "-v"), 30)
    }

    for pod in world.pods.values():
        world.report(pod, health=Health(HealthVerdict.UNKNOWN, "no NVML"))
    world.settle()

    assert world.events[-1].message.endswith("The health of the GPUs is unknown on 3: no NVML.")


@pytest.mark.parametrize("killed_after_status", [False, True])
def test_a_new_pod_that_fails_its_checks_is_replaced_on_another_node(killed_after_status):
    world = World()
    world.settle()
    bad = world.pod(1)
    world.warm_up(health=Health(HealthVerdict.CHECKING))
    world.report(bad, health=BROKEN)
    world.run_pass(killed_after_status)

    world.wait(6)

    [incident], [strike] = world.status.incidents, world.status.strikes
    assert (incident.kind, incident.counted) == ("NodeUnhealthy", False)
    assert incident.message.endswith("GPU 3 does not answer")
    assert world.pod(1).avoided_nodes == {world.pods[bad.uid].node} == {strike.node}


def test_a_crash_is_refunded_when_the_checks_then_find_its_gpu_broken():
    world = World.training()
    bad = world.pod(1)
    world.crash(1, 1)
    assert world.status.restarts_counted == 1

    world.report(bad, health=BROKEN)
    world.settle()

    assert (world.kinds(), world.status.restarts_counted) == (["Crash", "NodeUnhealthy"], 0)
    assert world.pod(1).avoided_nodes == {bad.node}


def test_a_check_that_fails_everywhere_excludes_few_nodes_and_fails_the_job_in_the_end():
    world = World(preflight={"command": ["typo"]})
    start = world.now
    while not world.status.is_over and world.now < start + 4 * 3600:
        world.wait(20)
        assert all(len(pod.avoided_nodes) <= 2 for pod in world.pods.values())
        if world.pending():
            world.warm_up(health=BROKEN)

    assert world.status.conditions[-1].reason == "BackoffLimitExceeded"
    assert "preflight" in world.status.conditions[-1].message


def test_a_hardware_error_is_free_and_quarantines_the_node_until_that_expires():
    world = World.training(runPolicy={"backoffLimit": 0})
    bad = world.pod(1)
    world.exit(bad, 1, ECC)
    world.settle()

    [incident] = world.status.incidents
    assert (incident.kind, incident.cause, incident.action) == ("NodeUnhealthy", "Node", "Replace")
    assert "NodeQuarantined" in world.reasons()
    world.wait(3590)
    assert world.pod(1).avoided_nodes == {bad.node}

    world.wait(20)
    assert (world.pod(1).avoided_nodes, world.status.strikes) == (set(), [])


def test_plain_crashes_say_nothing_against_a_node():
    world = World.training(runPolicy={"backoffLimit": 9})
    for code in (1, 137, 139, 1, 137):
        world.crash(1, code)

    assert (world.status.strikes, len(world.pods)) == ([], 3)


def test_a_node_that_is_only_suspected_is_left_when_a_replacement_is_warm_and_not_before():
    world = World.training(runPolicy={"backoffLimit": 9})
    suspect = world.pod(1)
    for _ in range(3):
        assert world.pending() == []
        world.exit(suspect, 1, "CUDA error: unspecified launch failure")
        world.wait(6)
        world.step(world.status.attempt)
    assert len(world.running()) == 3
    assert [pod.avoided_nodes for pod in world.pending()] == [{suspect.node}]

    world.warm_up()
    world.save_and_stop()
    world.settle()

    assert world.kinds() == ["Crash"] * 3 + ["NodeUnhealthy"]
    assert (world.pods[suspect.uid].deleting, len(world.running()), len(world.status.strikes)) == (True, 3, 3)


def strike(world, node, age, quarantined=False):
    time = world.now - age
    return Strike(node=node, time=time, reason="", quarantined_until=time + 3600 if quarantined else None)


def test_other_jobs_of_the_namespace_keep_new_pods_off_the_node_and_move_no_running_one():
    world = World.training()
    world.other_strikes = [[strike(world, world.pod(1).node, 5, quarantined=True)]]
    world.settle()
    assert world.pending() == []

    world.remove(world.pod(0))
    world.settle()

    assert world.pod(0).avoided_nodes == {world.pod(1).node}


@pytest.mark.parametrize(("ages", "quarantined"), [((2000, 1000), True), ((2, 1), False), ((4000, 1000), False)])
def test_strikes_add_up_across_jobs_unless_they_are_one_fault_or_too_old(ages, quarantined):
    world = World.training()
    world.other_strikes = [[strike(world, world.pod(1).node, age)] for age in ages]

    world.power_off(world.pod(1))
    world.wait(4)

    assert ("NodeQuarantined" in world.reasons()) == quarantined


@pytest.mark.parametrize(
    ("nodes", "share", "avoided"), [(40, 0.25, 10), (3, 0.25, 1), (1, 1, 0), (4, 1, 3), (40, 0, 0)]
)
def test_a_burst_of_faults_excludes_only_a_share_of_the_nodes_the_newest_first(nodes, share, avoided):
    world = World()
    world.node_count, world.settings = nodes, replace(world.settings, quarantine_share=share)
    world.other_strikes = [[strike(world, f"n{age}", age, quarantined=True)] for age in range(nodes)]

    world.settle()

    assert world.pod(0).avoided_nodes == {f"n{age}" for age in range(avoided)}
    assert len(world.suspect_nodes) == nodes - avoided


def test_a_restart_of_the_device_plugin_moves_no_job_and_keeps_its_spare():
    trainer = {**TEMPLATE["spec"]["containers"][0], "resources": {"limits": {"nvidia.com/gpu": 8}}}
    world = World.training(template={"spec": {"containers": [trainer]}}, spares=1)
    pods = set(world.pods)

    for pod in list(world.pods.values()):
        world.signals = {pod.node: [NodeSignal(SignalKind.ALLOCATABLE, "nvidia.com/gpu", "0 of 8")]}
        world.step(30)

    assert (world.kinds(), world.status.strikes, world.status.attempt) == ([], [], 1)
    assert {uid for uid, pod in world.pods.items() if not pod.deleting} == pods


@pytest.mark.parametrize("job", ["has no Training", "cannot save", "saves in its only pod"])
def test_a_job_that_a_move_would_cost_steps_stays_on_an_unhealthy_node(job):
    options = {"replicas": 1, "checkpoint": {"path": "/local"}} if job == "saves in its only pod" else {}
    world = World.training(uses_training=job != "has no Training", spares=1, **options)
    if job == "cannot save":
        world.can_save(False)
    elif options:
        world.save()
    world.step(10)
    world.signals[world.pod(0).node] = [SICK]

    world.wait(3600)

    assert (world.kinds(), world.pending(), any(world.told_to_stop())) == ([], [], False)
    assert next(each.message for each in world.events if each.reason == "NodeSick").endswith("`rtj restart` moves it.")


def test_gpus_that_a_container_has_lost_cost_the_pod_and_one_strike():
    world = World.training()
    pod = world.pod(1)

    world.report(pod, health=Health(HealthVerdict.UNHEALTHY, "the GPUs are gone", may_be_transient=True))
    world.settle()

    assert world.pods[pod.uid].deleting
    assert [(each.node, each.quarantined_until) for each in world.status.strikes] == [(pod.node, None)]


@pytest.mark.parametrize(("seconds", "kinds"), [(9, []), (70, ["NodeLost"])])
def test_an_announced_freeze_is_waited_out(seconds, kinds):
    world = World.training()
    frozen = world.pod(1)
    world.signals[frozen.node] = [NodeSignal(SignalKind.CONDITION, "VMEventScheduled", "True", "Freeze Started")]

    world.power_off(frozen)
    world.wait(seconds)

    assert world.kinds() == kinds
