"""Restarts that users ask for, and nodes that they release."""

import pytest

from rtj.api import names
from rtj.cluster.jobs import releases_to_annotation
from tests.unit.policy.asked import Asked
from tests.unit.policy.world import ECC


def asked_to_restart(at_once=False, **options):
    world = Asked.training(runPolicy={"backoffLimit": 0}, **options)
    if options.get("uses_training", True):
        world.can_save()
    world.ask_to_restart(at_once)
    return world


def assert_restarted_once(world, pods):
    world.step(30)
    status = world.status
    assert (status.phase, status.attempt, status.restarts_counted, status.incidents) == ("Running", 2, 0, [])
    assert world.pods.keys() == pods and world.told_to_stop() == [False] * 3


def test_a_restart_saves_keeps_the_pods_and_costs_no_retry():
    world = asked_to_restart()
    pods = set(world.pods)
    world.settle()
    assert world.told_to_stop() == [True] * 3

    world.save_and_stop()
    world.settle()

    assert_restarted_once(world, pods)
    [condition] = [each for each in world.status.conditions if each.type == "Restarting"]
    assert (condition.reason, condition.message) == (
        "Requested",
        "A user asked for a restart. All ranks saved at step 10.",
    )
    assert world.run(world.pod(0)).progress.latest.step == 40 and world.reasons().count("RestartRequested") == 1


@pytest.mark.parametrize("passes", range(4))
def test_it_happens_once_wherever_the_operator_is_killed(passes):
    world = asked_to_restart()
    pods = set(world.pods)
    for number in range(passes):
        world.run_pass(killed_after_status=number == passes - 1)
        if any(world.told_to_stop()):
            world.save_and_stop()
    world.restart_operator()
    if any(world.told_to_stop()):
        world.save_and_stop()
    world.restart_operator()

    assert_restarted_once(world, pods)


def test_a_long_save_is_waited_for_even_by_a_new_operator_until_the_user_asks_to_restart_at_once():
    world = asked_to_restart(hangs={"timeout": "never"})
    pods = set(world.pods)
    world.restart_operator()
    world.wait(1000)
    assert world.status.attempt == 1

    world.ask_to_restart(at_once=True)
    world.settle()

    assert_restarted_once(world, pods)
    assert "SaveMissed" in world.reasons()


def test_a_script_without_training_gets_its_grace_period_and_its_exit_is_no_crash():
    world = asked_to_restart(uses_training=False, hangs={"timeout": "never"})
    pods = set(world.pods)
    world.settle()
    world.exit(world.pod(0), 143)
    world.wait(119)
    assert world.status.attempt == 1

    world.wait(2)

    assert_restarted_once(world, pods)


def test_a_crash_that_comes_first_meets_the_request():
    world = Asked.training()
    world.ask_to_restart()

    world.crash()
    world.step(30)

    assert (world.status.attempt, world.kinds(), world.told_to_stop()) == (2, ["Crash"], [False] * 3)


def test_a_pod_under_notice_moves_with_the_restart_and_has_its_incident():
    world = asked_to_restart()
    doomed = world.pod(1)
    world.taint(doomed)
    world.settle()
    world.save_and_stop()
    world.settle()
    world.warm_up()
    world.step(5)

    assert (world.status.attempt, world.kinds(), world.status.incidents[0].steps_lost) == (2, ["Preemption"], 0)
    assert world.pod(1).node != doomed.node


def test_a_node_that_dies_during_the_save_is_replaced():
    world = asked_to_restart()
    world.settle()
    dead = world.pod(1)

    world.power_off(dead)
    world.wait(30)
    world.warm_up()
    world.step()

    assert (world.status.phase, world.status.attempt) == ("Running", 2) and world.pod(1).node != dead.node


def test_a_suspension_wins_and_the_resumed_job_is_not_restarted():
    world = asked_to_restart()
    world.settle()
    world.spec["suspend"] = True
    world.save_and_stop()
    world.settle()
    assert world.status.phase == "Suspended"

    world.spec["suspend"] = False
    world.settle()
    world.warm_up()
    world.step(5)

    assert (world.status.attempt, world.status.live.stop) == (2, None)


@pytest.mark.parametrize("value", ["1@the-uid-of-the-original", "1", "now", ""])
def test_a_copied_or_garbled_request_restarts_nothing(value):
    world = Asked.training()
    world.annotations = {names.RESTART_REQUEST_ANNOTATION: value, names.RELEASED_NODES_ANNOTATION: value}

    world.step()

    assert world.told_to_stop() == [False] * 3


def test_the_pause_is_counted_as_restarting():
    world = asked_to_restart()
    world.settle()
    starting = world.status.seconds.starting
    world.save_and_stop()
    world.settle()
    world.wait(7)

    world.step(10)

    assert world.status.seconds.starting == starting and world.status.seconds.restarting >= 7


def test_a_released_node_is_used_again_until_it_fails_anew():
    world = Asked.training()
    node = world.pod(1).node
    world.exit(world.pod(1), 1, ECC)
    world.wait(10)
    assert world.pod(1).avoided_nodes == {node}

    releases = {node: world.status.strikes[-1].time}
    world.annotations[names.RELEASED_NODES_ANNOTATION] = releases_to_annotation(releases)
    world.settle()
    assert (world.pod(1).avoided_nodes, world.status.strikes) == (set(), [])
    assert world.reasons().count("NodeReleased") == 1

    world.warm_up(world.pod(1), node=node)
    world.step(5)
    world.exit(world.pod(1), 1, ECC)
    world.wait(10)
    assert world.pod(1).avoided_nodes == {node}
