"""Starting attempts, and restarting them after a crash."""

import pytest

from tests.unit.policy.world import VICTIM, World
from trainer_sidecar.protocol.pod import Diagnostic


def test_no_rank_starts_before_every_pod_is_ready_and_waiting_is_free():
    world = World()
    world.settle()
    world.warm_up(world.pod(1), world.pod(2))

    world.wait(70)
    assert (world.status.phase, world.status.attempt, world.running()) == ("Pending", 0, [])

    world.warm_up(world.pod(0))
    assert (world.status.phase, world.status.attempt, world.status.restarts_counted) == ("Running", 1, 0)
    assert {orders.attempt.master_addr for orders in world.orders.values()} == {world.pod(0).ip}


def test_ranks_wait_for_a_slow_preamble():
    world = World()
    world.settle()
    world.warm_up()
    for node_rank in (1, 2):
        world.report(world.pod(node_rank), reaches_torchrun=True)
    world.settle()
    assert not any(orders.attempt.may_start for orders in world.orders.values())

    world.report(world.pod(0), reaches_torchrun=True)
    world.settle()
    assert all(orders.attempt.may_start for orders in world.orders.values())


def test_each_crash_is_one_restart_in_the_same_pods_on_a_fresh_port():
    world = World.training(runPolicy={"backoffLimit": 5})
    pods, ports = set(world.pods), {world.status.current.master_port}

    for crashes in range(1, 6):
        world.crash(crashes % 3)
        assert (world.status.attempt, world.status.restarts_counted) == (crashes + 1, crashes)
        ports.add(world.status.current.master_port)
        world.step()

    assert (set(world.pods), len(ports), world.status.phase) == (pods, 6, "Running")


def test_a_crash_is_recorded_and_the_next_attempt_begun_in_one_write_without_waiting_for_victims():
    world = World.training()
    world.exit(world.pod(1), 137)

    world.run_pass()

    assert (world.status.attempt, len(world.status.incidents), world.status.phase) == (2, 1, "Restarting")


@pytest.mark.parametrize("victims_first", [False, True])
def test_the_culprit_is_named_and_counted_once(victims_first):
    world = World.training()
    if victims_first:
        world.exit(world.pod(0), 1, VICTIM)
        world.wait(1)
        assert world.status.incidents == []
    world.exit(world.pod(1), 42, "Traceback (most recent call last):\nValueError: bad batch")
    world.exit(world.pod(2), 1, VICTIM)
    world.settle()
    for node_rank in (0, 2):
        world.step()
        world.crash(node_rank)

    first = world.status.incidents[0]
    assert (first.kind, first.rank, first.node, first.exit_code) == ("Crash", 1, world.pod(1).node, 42)
    assert first.message.endswith("ValueError: bad batch")
    assert world.status.restarts_counted == 3


def test_victims_alone_restart_the_job_in_the_end():
    world = World.training()
    world.exit(world.pod(2), 1, VICTIM)

    world.wait(6)

    [incident] = world.status.incidents
    assert "losing touch with a peer" in incident.message
    assert world.status.attempt == 2


@pytest.mark.parametrize("killed_after_status", [False, True])
def test_a_limit_of_two_is_three_attempts_wherever_the_operator_dies(killed_after_status):
    world = World.training(runPolicy={"backoffLimit": 2})

    for _ in range(3):
        assert world.status.phase != "Failed"
        world.exit(world.pod(1), 1)
        world.run_pass(killed_after_status)
        world.restart_operator()
        world.step()

    assert (world.status.phase, world.status.attempt, world.status.restarts_counted) == ("Failed", 3, 2)
    assert [incident.action for incident in world.status.incidents] == ["Restart", "Restart", "Fail"]
    assert world.status.conditions[-1].reason == "BackoffLimitExceeded"
    assert world.running() == []


def test_a_killed_container_is_blamed_before_its_victims_and_replaced():
    world = World.training()
    dead = world.pod(1)
    world.exit(world.pod(0), 134, "some error that rtj has never seen")
    world.report(dead, gone=True)
    world.wait(1)
    world.end(dead, 137, "OOMKilled")
    world.settle()
    world.warm_up()

    [incident] = world.status.incidents
    assert (incident.rank, incident.exit_code, incident.action) == (1, 137, "Replace")
    assert "OOMKilled" in incident.message
    assert world.pod(1).name != dead.name
    assert (world.status.attempt, world.status.restarts_counted) == (2, 1)


def test_a_silent_sidecar_changes_nothing():
    world = World.training()
    world.silence(world.pod(1))

    world.wait(3600)

    assert (world.status.attempt, world.status.incidents, len(world.running())) == (1, [], 3)


def test_a_second_fault_during_a_restart_converges():
    world = World.training()
    world.remove(world.pod(1))
    world.settle()
    world.end(world.pod(2), 137)
    world.settle()
    assert world.running() == []

    world.warm_up()
    world.step()

    assert (world.status.phase, world.status.attempt, len(world.running())) == ("Running", 2, 3)


def test_an_incident_gets_its_cost_when_training_goes_on():
    world = World.training()
    world.save()
    world.step(4)
    world.crash()
    assert world.status.incidents[0].steps_lost is None

    world.wait(2)
    world.step()

    [incident] = world.status.incidents
    assert (incident.steps_lost, incident.downtime_seconds) == (4, pytest.approx(3.01))
    assert (world.status.step, world.status.phase) == (11, "Running")


def test_a_failed_restore_ends_the_job_without_a_retry():
    world = World.training()
    world.report_run(world.pod(0), fatal=Diagnostic("RestoreFailed", "model.weight has another shape"))

    world.settle()

    condition = world.status.conditions[-1]
    assert (condition.type, condition.reason, world.status.attempt) == ("Failed", "RestoreFailed", 1)
    assert "another shape" in condition.message


def test_commands_that_fail_before_any_attempt_are_counted_once_a_round():
    world = World(runPolicy={"backoffLimit": 1})
    for _ in range(2):
        world.settle()
        assert world.status.phase != "Failed"
        for pod in list(world.pods.values()):
            world.end(pod, 2, message="torchrun: error: unrecognized arguments")
        world.run_pass(killed_after_status=True)
    world.settle()

    assert (world.status.phase, len(world.status.incidents)) == ("Failed", 2)
    assert "unrecognized arguments" in world.status.conditions[-1].message
    assert len(world.pods) == 3, "their logs are kept"


def test_a_pod_that_the_kubelet_rejects_is_replaced_for_free_and_not_at_once():
    world = World()
    world.settle()
    rejected = world.pod(0)
    world.end(rejected, None, "UnexpectedAdmissionError")
    world.settle()
    assert world.pod(0).uid == rejected.uid

    world.wait(6)

    assert world.pod(0).uid != rejected.uid
    assert world.status.restarts_counted == 0


def test_status_stays_small():
    world = World.training(replicas=200, runPolicy={"backoffLimit": 100})
    for _ in range(25):
        world.exit(world.pod(7), 1, "x" * 4096)
        world.settle()
        world.step()

    assert len(world.status.incidents) == 20
    assert len(world.status.model_dump_json()) < 50_000


def test_an_attempt_that_its_first_pod_never_learned_of_does_not_block_the_next():
    world = World.training()
    world.exit(world.pod(1), 1)
    world.run_pass(killed_after_status=True)
    world.remove(world.pod(2))

    world.restart_operator()
    world.warm_up()

    assert (world.status.attempt, len(world.running())) == (3, 3)


def test_a_crash_is_counted_though_its_launcher_signals_the_other_ranks():
    world = World.training()
    world.report_run(world.pod(1), stopping=True, signalled_rank=1)
    world.settle()

    world.exit(world.pod(1), 1, "Traceback (most recent call last):\nValueError: bad batch")
    world.wait(6)

    assert ([incident.kind for incident in world.status.incidents], world.status.restarts_counted) == (["Crash"], 1)
