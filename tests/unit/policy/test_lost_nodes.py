"""Silent pods, and what confirms that their node is lost."""

import pytest

from rtj.cluster.signals import NodeSignal, SignalKind
from rtj.policy.observed_state import PodLink
from tests.unit.policy.simulation import VICTIM, Simulation

NOT_READY = [NodeSignal(SignalKind.CONDITION, "Ready", "Unknown")]
SHUTTING_DOWN = NodeSignal(SignalKind.CONDITION, "Ready", "False", "node is shutting down")
SHUT_DOWN = (NodeSignal(SignalKind.POD_REASON, "Terminated"),)


def shut_down(sim, pod):
    sim.end(pod, 137, "Terminated", "Pod was terminated in response to imminent node shutdown.")
    sim.change_pod(pod, signals=SHUT_DOWN)


def test_a_node_that_its_peers_cannot_reach_is_left_and_avoided_until_it_is_back():
    sim = Simulation.training()
    lost = sim.pod(1)
    sim.power_off(lost)

    sim.wait(4)

    [incident] = sim.status.incidents
    assert (incident.kind, incident.cause, incident.node, incident.counted) == ("NodeLost", "Node", lost.node, False)
    assert sim.pods[lost.uid].deleting
    assert sim.pod(1).avoided_nodes == {lost.node}

    sim.remove(lost)
    sim.wait(5)
    assert sim.pod(1).avoided_nodes == set(), "with no other node free, the job can use it again"


def test_nothing_waits_for_the_old_pod_and_it_is_told_to_leave_if_it_returns():
    sim = Simulation.training()
    lost = sim.pod(0)
    sim.power_off(lost)
    sim.wait(4)
    sim.warm_up()
    assert sim.status.attempt == 2

    sim.links[lost.uid] = PodLink(sim.links[lost.uid].report)
    sim.step()

    assert (sim.desired[lost.uid].attempt, sim.desired[lost.uid].leave) == (None, True)
    assert (lost.uid in {pod.uid for pod in sim.running()}, sim.kinds()) == (False, ["NodeLost"])


def test_a_cut_link_restarts_nothing_even_in_a_long_pause():
    sim = Simulation.training()
    sim.silence(sim.pod(1))

    sim.wait(900)

    assert sim.pod(1).ip in sim.desired[sim.pod(0).uid].probe
    assert (sim.kinds(), len(sim.pods)) == ([], 3)


def test_nothing_is_touched_while_training_advances_whatever_probes_and_kubernetes_say():
    sim = Simulation.training()
    sim.power_off(sim.pod(1))
    sim.signals[sim.pod(1).node] = NOT_READY

    sim.step(120)

    assert (sim.kinds(), len(sim.pods)) == ([], 3)


def test_a_firewall_that_drops_every_probe_confirms_nothing():
    sim = Simulation.training()
    sim.cut_off = {pod.ip for pod in sim.running()}
    sim.silence(sim.pod(1))

    sim.wait(900)

    assert sim.kinds() == []


@pytest.mark.parametrize("node_ranks", [[1], [0, 1, 2]])
def test_a_loss_that_no_peer_confirms_needs_two_minutes_of_silence(node_ranks):
    sim = Simulation.training()
    for pod in map(sim.pod, node_ranks):
        sim.silence(pod)
        sim.signals[pod.node] = NOT_READY

    sim.wait(115)
    assert sim.kinds() == []

    sim.wait(10)
    assert sim.kinds() == ["NodeLost"]


def test_one_peer_that_can_reach_it_clears_the_node():
    sim = Simulation.training()
    sim.silence(sim.pod(1))
    sim.now += 10
    sim.report(sim.pod(0), unreachable=(sim.pod(1).ip,))

    sim.reconcile_once()

    assert sim.kinds() == []


def test_an_operator_that_has_no_connection_touches_nothing():
    sim = Simulation.training()
    for pod in sim.running():
        sim.power_off(pod)

    sim.wait(900)

    assert (sim.kinds(), len(sim.pods)) == ([], 3)


def test_a_pod_without_peers_is_lost_when_kubernetes_says_so():
    sim = Simulation.training(replicas=1)
    sim.power_off(sim.pod(0))
    sim.wait(50)
    assert sim.kinds() == []

    sim.signals[sim.pod(0).node] = NOT_READY
    sim.reconcile()

    assert sim.kinds() == ["NodeLost"]


def test_a_node_that_died_while_the_operator_was_away_is_found():
    sim = Simulation.training()
    sim.power_off(sim.pod(2))
    sim.now += 20

    sim.restart_operator()

    assert sim.kinds() == ["NodeLost"]


def test_a_node_that_dies_in_the_middle_of_a_restart_is_not_waited_for():
    sim = Simulation.training()
    sim.remove(sim.pod(0))
    sim.reconcile()
    sim.power_off(sim.pod(1))
    sim.reconcile()

    sim.warm_up()

    assert (sim.status.attempt, sim.kinds()) == (2, ["Preemption"])


def test_a_pod_that_cannot_be_reached_is_replaced_once_a_restart_needs_it():
    sim = Simulation.training()
    deaf = sim.pod(1)
    sim.silence(deaf)
    sim.wait(100)

    sim.crash(0)

    assert sim.pods[deaf.uid].deleting


def test_a_replacement_that_was_bound_to_a_dead_node_is_replaced():
    sim = Simulation()
    sim.reconcile()
    stuck = sim.pod(0)
    sim.change_pod(stuck, node="dead")

    sim.signals["dead"] = NOT_READY
    sim.reconcile()

    assert sim.pod(0).uid != stuck.uid


def test_a_node_that_dies_during_a_stop_does_not_use_up_the_grace_period():
    sim = Simulation.training()
    sim.spec["suspend"] = True
    sim.reconcile()
    sim.power_off(sim.pod(1))

    sim.wait(10)

    assert sim.status.phase == "Suspended"


def test_errors_of_peers_that_come_before_the_shutdown_is_known_are_not_counted():
    sim = Simulation.training()
    sim.exit(sim.pod(0), 1, VICTIM)
    sim.exit(sim.pod(2), 1, VICTIM)
    sim.wait(3)

    shut_down(sim, sim.pod(1))
    sim.reconcile()

    [incident] = sim.status.incidents
    assert (incident.kind, incident.rank, sim.status.restarts_counted) == ("Preemption", 1, 0)


def test_a_pod_that_falls_silent_explains_its_peers_errors_even_unknown_ones():
    for error in (VICTIM, "RuntimeError: never seen before"):
        sim = Simulation.training()
        sim.silence(sim.pod(1))
        sim.exit(sim.pod(0), 1, error)
        sim.wait(2)

        sim.cut_off.add(sim.pod(1).ip)
        sim.wait(6)

        assert (sim.kinds(), sim.status.restarts_counted) == (["NodeLost"], 0)


def test_a_counted_restart_without_a_culprit_is_refunded_when_the_shutdown_shows_late():
    sim = Simulation.training()
    sim.exit(sim.pod(0), 1, VICTIM)
    sim.wait(20)
    assert sim.status.restarts_counted == 1

    shut_down(sim, sim.pod(1))
    sim.reconcile()

    assert (sim.status.restarts_counted, [each.counted for each in sim.status.incidents]) == (0, [False, False])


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
    sim = Simulation.training()
    sim.exit(sim.pod(1), code, error)
    sim.wait(6)
    sim.step(2)
    assert sim.status.restarts_counted == 1

    sim.signals[sim.pod(1).node] = [signal]
    sim.reconcile()

    assert sim.status.restarts_counted == counted


def test_the_last_retry_waits_longer_for_a_culprit():
    sim = Simulation.training(runPolicy={"backoffLimit": 0})
    sim.exit(sim.pod(0), 1, VICTIM)
    sim.wait(20)

    shut_down(sim, sim.pod(1))
    sim.reconcile()

    assert (sim.status.phase, sim.kinds()) == ("Restarting", ["Preemption"])


def test_thirty_of_32_pods_that_vanish_are_one_incident_and_are_replaced_together():
    sim = Simulation.training(replicas=32)
    doomed = [sim.pod(node_rank) for node_rank in range(1, 31)]
    for wave in (doomed[:2], doomed[2:]):
        for pod in wave:
            sim.remove(pod)
        sim.reconcile_once()
        assert len(sim.pods) == 32

    sim.warm_up()

    assert (sim.kinds(), sim.status.attempt, len(sim.running())) == (["Preemption"], 2, 32)


def test_thirty_nodes_that_lose_power_are_one_incident_and_no_strike():
    sim = Simulation.training(replicas=32)
    for node_rank in range(30):
        sim.power_off(sim.pod(node_rank))
    sim.wait(4)

    sim.warm_up()

    assert (sim.kinds(), sim.status.attempt, sim.status.strikes) == (["NodeLost"], 2, [])
    assert "30 nodes were lost in all" in sim.status.incidents[0].message
