"""Silent pods, and what confirms that their node is lost."""

import pytest

from rtj.cluster.signals import NodeSignal, SignalKind
from rtj.policy.observed_state import PodLink
from tests.unit.policy.world import VICTIM, World

NOT_READY = [NodeSignal(SignalKind.CONDITION, "Ready", "Unknown")]
SHUTTING_DOWN = NodeSignal(SignalKind.CONDITION, "Ready", "False", "node is shutting down")
SHUT_DOWN = (NodeSignal(SignalKind.POD_REASON, "Terminated"),)


def shut_down(world, pod):
    world.end(pod, 137, "Terminated", "Pod was terminated in response to imminent node shutdown.")
    world.change_pod(pod, signals=SHUT_DOWN)


def test_a_node_that_its_peers_cannot_reach_is_left_and_avoided_until_it_is_back():
    world = World.training()
    lost = world.pod(1)
    world.power_off(lost)

    world.wait(4)

    [incident] = world.status.incidents
    assert (incident.kind, incident.cause, incident.node, incident.counted) == ("NodeLost", "Node", lost.node, False)
    assert world.pods[lost.uid].deleting
    assert world.pod(1).avoided_nodes == {lost.node}

    world.remove(lost)
    world.wait(5)
    assert world.pod(1).avoided_nodes == set(), "with no other node free, the job can use it again"


def test_nothing_waits_for_the_old_pod_and_it_is_told_to_leave_if_it_returns():
    world = World.training()
    lost = world.pod(0)
    world.power_off(lost)
    world.wait(4)
    world.warm_up()
    assert world.status.attempt == 2

    world.links[lost.uid] = PodLink(world.links[lost.uid].report)
    world.step()

    assert (world.orders[lost.uid].attempt, world.orders[lost.uid].leave) == (None, True)
    assert (lost.uid in {pod.uid for pod in world.running()}, world.kinds()) == (False, ["NodeLost"])


def test_a_cut_link_restarts_nothing_even_in_a_long_pause():
    world = World.training()
    world.silence(world.pod(1))

    world.wait(900)

    assert world.pod(1).ip in world.orders[world.pod(0).uid].probe
    assert (world.kinds(), len(world.pods)) == ([], 3)


def test_nothing_is_touched_while_training_advances_whatever_probes_and_kubernetes_say():
    world = World.training()
    world.power_off(world.pod(1))
    world.signals[world.pod(1).node] = NOT_READY

    world.step(120)

    assert (world.kinds(), len(world.pods)) == ([], 3)


def test_a_firewall_that_drops_every_probe_confirms_nothing():
    world = World.training()
    world.cut_off = {pod.ip for pod in world.running()}
    world.silence(world.pod(1))

    world.wait(900)

    assert world.kinds() == []


@pytest.mark.parametrize("node_ranks", [[1], [0, 1, 2]])
def test_a_loss_that_no_peer_confirms_needs_two_minutes_of_silence(node_ranks):
    world = World.training()
    for pod in map(world.pod, node_ranks):
        world.silence(pod)
        world.signals[pod.node] = NOT_READY

    world.wait(115)
    assert world.kinds() == []

    world.wait(10)
    assert world.kinds() == ["NodeLost"]


def test_one_peer_that_can_reach_it_clears_the_node():
    world = World.training()
    world.silence(world.pod(1))
    world.now += 10
    world.report(world.pod(0), unreachable=(world.pod(1).ip,))

    world.run_pass()

    assert world.kinds() == []


def test_an_operator_that_has_no_connection_touches_nothing():
    world = World.training()
    for pod in world.running():
        world.power_off(pod)

    world.wait(900)

    assert (world.kinds(), len(world.pods)) == ([], 3)


def test_a_pod_without_peers_is_lost_when_kubernetes_says_so():
    world = World.training(replicas=1)
    world.power_off(world.pod(0))
    world.wait(50)
    assert world.kinds() == []

    world.signals[world.pod(0).node] = NOT_READY
    world.settle()

    assert world.kinds() == ["NodeLost"]


def test_a_node_that_died_while_the_operator_was_away_is_found():
    world = World.training()
    world.power_off(world.pod(2))
    world.now += 20

    world.restart_operator()

    assert world.kinds() == ["NodeLost"]


def test_a_node_that_dies_in_the_middle_of_a_restart_is_not_waited_for():
    world = World.training()
    world.remove(world.pod(0))
    world.settle()
    world.power_off(world.pod(1))
    world.settle()

    world.warm_up()

    assert (world.status.attempt, world.kinds()) == (2, ["Preemption"])


def test_a_pod_that_cannot_be_reached_is_replaced_once_a_restart_needs_it():
    world = World.training()
    deaf = world.pod(1)
    world.silence(deaf)
    world.wait(100)

    world.crash(0)

    assert world.pods[deaf.uid].deleting


def test_a_replacement_that_was_bound_to_a_dead_node_is_replaced():
    world = World()
    world.settle()
    stuck = world.pod(0)
    world.change_pod(stuck, node="dead")

    world.signals["dead"] = NOT_READY
    world.settle()

    assert world.pod(0).uid != stuck.uid


def test_a_node_that_dies_during_a_stop_does_not_use_up_the_grace_period():
    world = World.training()
    world.spec["suspend"] = True
    world.settle()
    world.power_off(world.pod(1))

    world.wait(10)

    assert world.status.phase == "Suspended"


def test_errors_of_peers_that_come_before_the_shutdown_is_known_are_not_counted():
    world = World.training()
    world.exit(world.pod(0), 1, VICTIM)
    world.exit(world.pod(2), 1, VICTIM)
    world.wait(3)

    shut_down(world, world.pod(1))
    world.settle()

    [incident] = world.status.incidents
    assert (incident.kind, incident.rank, world.status.restarts_counted) == ("Preemption", 1, 0)


def test_a_pod_that_falls_silent_explains_its_peers_errors_even_unknown_ones():
    for error in (VICTIM, "RuntimeError: never seen before"):
        world = World.training()
        world.silence(world.pod(1))
        world.exit(world.pod(0), 1, error)
        world.wait(2)

        world.cut_off.add(world.pod(1).ip)
        world.wait(6)

        assert (world.kinds(), world.status.restarts_counted) == (["NodeLost"], 0)


def test_a_counted_restart_without_a_culprit_is_refunded_when_the_shutdown_shows_late():
    world = World.training()
    world.exit(world.pod(0), 1, VICTIM)
    world.wait(20)
    assert world.status.restarts_counted == 1

    shut_down(world, world.pod(1))
    world.settle()

    assert (world.status.restarts_counted, [each.counted for each in world.status.incidents]) == (0, [False, False])


@pytest.mark.parametrize(
    ("code", "error", "signal", "counted"),
    [
        (137, "", SHUTTING_DOWN, 0),
        (1, "ValueError", SHUTTING_DOWN, 1),
        (
            1,
            "CUDA error: unspecified launch failure",
            NodeSignal(SignalKind.CONDITION, "SysLogsGPUFallenOff", "True"),
            0,
        ),
    ],
)
def test_a_signal_that_comes_after_training_has_gone_on_refunds_what_it_explains(code, error, signal, counted):
    world = World.training()
    world.exit(world.pod(1), code, error)
    world.wait(6)
    world.step(2)
    assert world.status.restarts_counted == 1

    world.signals[world.pod(1).node] = [signal]
    world.settle()

    assert world.status.restarts_counted == counted


def test_the_last_retry_waits_longer_for_a_culprit():
    world = World.training(runPolicy={"backoffLimit": 0})
    world.exit(world.pod(0), 1, VICTIM)
    world.wait(20)

    shut_down(world, world.pod(1))
    world.settle()

    assert (world.status.phase, world.kinds()) == ("Restarting", ["Preemption"])


def test_thirty_of_32_pods_that_vanish_are_one_incident_and_are_replaced_together():
    world = World.training(replicas=32)
    doomed = [world.pod(node_rank) for node_rank in range(1, 31)]
    for wave in (doomed[:2], doomed[2:]):
        for pod in wave:
            world.remove(pod)
        world.run_pass()
        assert len(world.pods) == 32

    world.warm_up()

    assert (world.kinds(), world.status.attempt, len(world.running())) == (["Preemption"], 2, 32)


def test_thirty_nodes_that_lose_power_are_one_incident_and_no_strike():
    world = World.training(replicas=32)
    for node_rank in range(30):
        world.power_off(world.pod(node_rank))
    world.wait(4)

    world.warm_up()

    assert (world.kinds(), world.status.attempt, world.status.strikes) == (["NodeLost"], 2, [])
    assert "29 more" in world.status.incidents[0].message
