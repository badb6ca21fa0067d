"""Restarts that users ask for, and nodes that they release."""

import pytest

from rtj.api import names
from rtj.cluster.jobs import releases_to_annotation
from tests.unit.policy.annotated import AnnotatedSimulation
from tests.unit.policy.simulation import ECC


def asked_to_restart(at_once=False, **options):
    sim = AnnotatedSimulation.training(runPolicy={"backoffLimit": 0}, **options)
    if options.get("uses_training", True):
        sim.can_save()
    sim.ask_to_restart(at_once)
    return sim


def assert_restarted_once(sim, pods):
    sim.step(30)
    status = sim.status
    assert (status.phase, status.attempt, status.restarts_counted, status.incidents) == ("Running", 2, 0, [])
    assert sim.pods.keys() == pods and sim.told_to_stop() == [False] * 3


def test_a_restart_saves_keeps_the_pods_and_costs_no_retry():
    sim = asked_to_restart()
    pods = set(sim.pods)
    sim.reconcile()
    assert sim.told_to_stop() == [True] * 3

    sim.save_and_stop()
    sim.reconcile()

    assert_restarted_once(sim, pods)
    [condition] = [each for each in sim.status.conditions if each.type == "Restarting"]
    assert (condition.reason, condition.message) == (
        "Requested",
        "A user asked for a restart. All ranks saved at step 10.",
    )
    assert sim.run(sim.pod(0)).progress.latest.step == 40 and sim.reasons().count("RestartRequested") == 1


@pytest.mark.parametrize("passes", range(4))
def test_it_happens_once_wherever_the_operator_is_killed(passes):
    sim = asked_to_restart()
    pods = set(sim.pods)
    for number in range(passes):
        sim.reconcile_once(killed_after_status=number == passes - 1)
        if any(sim.told_to_stop()):
            sim.save_and_stop()
    sim.restart_operator()
    if any(sim.told_to_stop()):
        sim.save_and_stop()
    sim.restart_operator()

    assert_restarted_once(sim, pods)


def test_a_long_save_is_waited_for_even_by_a_new_operator_until_the_user_asks_to_restart_at_once():
    sim = asked_to_restart(hangs={"timeout": "never"})
    pods = set(sim.pods)
    sim.restart_operator()
    sim.wait(1000)
    assert sim.status.attempt == 1

    sim.ask_to_restart(at_once=True)
    sim.reconcile()

    assert_restarted_once(sim, pods)
    assert "SaveMissed" in sim.reasons()


def test_a_script_without_training_gets_its_grace_period_and_its_exit_is_no_crash():
    sim = asked_to_restart(uses_training=False, hangs={"timeout": "never"})
    pods = set(sim.pods)
    sim.reconcile()
    sim.exit(sim.pod(0), 143)
    sim.wait(119)
    assert sim.status.attempt == 1

    sim.wait(2)

    assert_restarted_once(sim, pods)


def test_a_crash_that_comes_first_meets_the_request():
    sim = AnnotatedSimulation.training()
    sim.ask_to_restart()

    sim.crash()
    sim.step(30)

    assert (sim.status.attempt, sim.kinds(), sim.told_to_stop()) == (2, ["Crash"], [False] * 3)


def test_a_pod_under_notice_moves_with_the_restart_and_has_its_incident():
    sim = asked_to_restart()
    doomed = sim.pod(1)
    sim.taint(doomed)
    sim.reconcile()
    sim.save_and_stop()
    sim.reconcile()
    sim.warm_up()
    sim.step(5)

    assert (sim.status.attempt, sim.kinds(), sim.status.incidents[0].steps_lost) == (2, ["Preemption"], 0)
    assert sim.pod(1).node != doomed.node


def test_a_node_that_dies_during_the_save_is_replaced():
    sim = asked_to_restart()
    sim.reconcile()
    dead = sim.pod(1)

    sim.power_off(dead)
    sim.wait(30)
    sim.warm_up()
    sim.step()

    assert (sim.status.phase, sim.status.attempt) == ("Running", 2) and sim.pod(1).node != dead.node


def test_a_suspension_wins_and_the_resumed_job_is_not_restarted():
    sim = asked_to_restart()
    sim.reconcile()
    sim.spec["suspend"] = True
    sim.save_and_stop()
    sim.reconcile()
    assert sim.status.phase == "Suspended"

    sim.spec["suspend"] = False
    sim.reconcile()
    sim.warm_up()
    sim.step(5)

    assert (sim.status.attempt, sim.status.live.stop) == (2, None)


@pytest.mark.parametrize("value", ["1@the-uid-of-the-original", "1", "now", ""])
def test_a_copied_or_garbled_request_restarts_nothing(value):
    sim = AnnotatedSimulation.training()
    sim.annotations = {names.RESTART_REQUEST_ANNOTATION: value, names.RELEASED_NODES_ANNOTATION: value}

    sim.step()

    assert sim.told_to_stop() == [False] * 3


def test_the_pause_is_counted_as_restarting():
    sim = asked_to_restart()
    sim.reconcile()
    starting = sim.status.seconds.starting
    sim.save_and_stop()
    sim.reconcile()
    sim.wait(7)

    sim.step(10)

    assert sim.status.seconds.starting == starting and sim.status.seconds.restarting >= 7


def test_a_released_node_is_used_again_until_it_fails_anew():
    sim = AnnotatedSimulation.training()
    node = sim.pod(1).node
    sim.exit(sim.pod(1), 1, ECC)
    sim.wait(10)
    assert sim.pod(1).avoided_nodes == {node}

    releases = {node: sim.status.strikes[-1].time}
    sim.annotations[names.RELEASED_NODES_ANNOTATION] = releases_to_annotation(releases)
    sim.reconcile()
    assert (sim.pod(1).avoided_nodes, sim.status.strikes) == (set(), [])
    assert sim.reasons().count("NodeReleased") == 1

    sim.warm_up(sim.pod(1), node=node)
    sim.step(5)
    sim.exit(sim.pod(1), 1, ECC)
    sim.wait(10)
    assert sim.pod(1).avoided_nodes == {node}
