"""Starting attempts, and restarting them after a crash."""

import pytest

from rtj.api.history import History
from tests.unit.policy.simulation import VICTIM, Simulation
from trainer_sidecar.protocol.pod import Diagnostic


def test_no_rank_starts_before_every_pod_is_ready_and_waiting_is_free():
    sim = Simulation()
    sim.reconcile()
    sim.warm_up(sim.pod(1), sim.pod(2))

    sim.wait(70)
    assert (sim.status.phase, sim.status.attempt, sim.running()) == ("Pending", 0, [])

    sim.warm_up(sim.pod(0))
    assert (sim.status.phase, sim.status.attempt, sim.status.restarts_counted) == ("Running", 1, 0)
    assert {desired.attempt.master_addr for desired in sim.desired.values()} == {sim.pod(0).ip}


def test_ranks_wait_for_a_slow_preamble():
    sim = Simulation()
    sim.reconcile()
    sim.warm_up()
    for node_rank in (1, 2):
        sim.report(sim.pod(node_rank), reaches_torchrun=True)
    sim.reconcile()
    assert not any(desired.attempt.may_start for desired in sim.desired.values())

    sim.report(sim.pod(0), reaches_torchrun=True)
    sim.reconcile()
    assert all(desired.attempt.may_start for desired in sim.desired.values())


def test_each_crash_is_one_restart_in_the_same_pods_on_a_fresh_port():
    sim = Simulation.training(runPolicy={"backoffLimit": 5})
    pods, ports = set(sim.pods), {sim.status.current.master_port}

    for crashes in range(1, 6):
        sim.crash(crashes % 3)
        assert (sim.status.attempt, sim.status.restarts_counted) == (crashes + 1, crashes)
        ports.add(sim.status.current.master_port)
        sim.step()

    assert (set(sim.pods), len(ports), sim.status.phase) == (pods, 6, "Running")


def test_a_crash_is_recorded_and_the_next_attempt_begun_in_one_write_without_waiting_for_victims():
    sim = Simulation.training()
    sim.exit(sim.pod(1), 137)

    sim.reconcile_once()

    assert (sim.status.attempt, len(sim.status.incidents), sim.status.phase) == (2, 1, "Restarting")


@pytest.mark.parametrize("victims_first", [False, True])
def test_the_culprit_is_named_and_counted_once(victims_first):
    sim = Simulation.training()
    if victims_first:
        sim.exit(sim.pod(0), 1, VICTIM)
        sim.wait(1)
        assert sim.status.incidents == []
    sim.exit(sim.pod(1), 42, "Traceback (most recent call last):\nValueError: bad batch")
    sim.exit(sim.pod(2), 1, VICTIM)
    sim.reconcile()
    for node_rank in (0, 2):
        sim.step()
        sim.crash(node_rank)

    first = sim.status.incidents[0]
    assert (first.kind, first.rank, first.node, first.exit_code) == ("Crash", 1, sim.pod(1).node, 42)
    assert first.message.endswith("ValueError: bad batch")
    assert sim.status.restarts_counted == 3


def test_victims_alone_restart_the_job_in_the_end():
    sim = Simulation.training()
    sim.exit(sim.pod(2), 1, VICTIM)

    sim.wait(6)

    [incident] = sim.status.incidents
    assert "losing touch with a peer" in incident.message
    assert sim.status.attempt == 2


@pytest.mark.parametrize("killed_after_status", [False, True])
def test_a_limit_of_two_is_three_attempts_wherever_the_operator_dies(killed_after_status):
    sim = Simulation.training(runPolicy={"backoffLimit": 2})

    for _ in range(3):
        assert sim.status.phase != "Failed"
        sim.exit(sim.pod(1), 1)
        sim.reconcile_once(killed_after_status)
        sim.restart_operator()
        sim.step()

    assert (sim.status.phase, sim.status.attempt, sim.status.restarts_counted) == ("Failed", 3, 2)
    assert [incident.action for incident in sim.status.incidents] == ["Restart", "Restart", "Fail"]
    assert sim.status.conditions[-1].reason == "BackoffLimitExceeded"
    assert sim.running() == []


def test_a_killed_container_is_blamed_before_its_victims_and_replaced():
    sim = Simulation.training()
    dead = sim.pod(1)
    sim.exit(sim.pod(0), 134, "some error that rtj has never seen")
    sim.report(dead, gone=True)
    sim.wait(1)
    sim.end(dead, 137, "OOMKilled")
    sim.reconcile()
    sim.warm_up()

    [incident] = sim.status.incidents
    assert (incident.rank, incident.exit_code, incident.action) == (1, 137, "Replace")
    assert "OOMKilled" in incident.message
    assert sim.pod(1).name != dead.name
    assert (sim.status.attempt, sim.status.restarts_counted) == (2, 1)


def test_a_silent_sidecar_changes_nothing():
    sim = Simulation.training()
    sim.silence(sim.pod(1))

    sim.wait(3600)

    assert (sim.status.attempt, sim.status.incidents, len(sim.running())) == (1, [], 3)


def test_a_second_fault_during_a_restart_converges():
    sim = Simulation.training()
    sim.remove(sim.pod(1))
    sim.reconcile()
    sim.end(sim.pod(2), 137)
    sim.reconcile()
    assert sim.running() == []

    sim.warm_up()
    sim.step()

    assert (sim.status.phase, sim.status.attempt, len(sim.running())) == ("Running", 2, 3)


def test_an_incident_gets_its_cost_when_training_goes_on():
    sim = Simulation.training()
    sim.save()
    sim.step(4)
    sim.crash()
    assert sim.status.incidents[0].steps_lost is None

    sim.wait(2)
    sim.step()

    [incident] = sim.status.incidents
    assert (incident.steps_lost, incident.downtime_seconds) == (4, pytest.approx(3.01))
    assert (sim.status.step, sim.status.phase) == (11, "Running")


def test_a_failed_restore_ends_the_job_without_a_retry():
    sim = Simulation.training()
    sim.report_run(sim.pod(0), fatal=Diagnostic("RestoreFailed", "model.weight has another shape"))

    sim.reconcile()

    condition = sim.status.conditions[-1]
    assert (condition.type, condition.reason, sim.status.attempt) == ("Failed", "RestoreFailed", 1)
    assert "another shape" in condition.message


def test_commands_that_fail_before_any_attempt_are_counted_once_a_round():
    sim = Simulation(runPolicy={"backoffLimit": 1})
    for _ in range(2):
        sim.reconcile()
        assert sim.status.phase != "Failed"
        for pod in list(sim.pods.values()):
            sim.end(pod, 2, message="torchrun: error: unrecognized arguments")
        sim.reconcile_once(killed_after_status=True)
    sim.reconcile()

    assert (sim.status.phase, len(sim.status.incidents)) == ("Failed", 2)
    assert "unrecognized arguments" in sim.status.conditions[-1].message
    assert len(sim.pods) == 3, "their logs are kept"


def test_a_pod_that_the_kubelet_rejects_is_replaced_for_free_and_not_at_once():
    sim = Simulation()
    sim.reconcile()
    rejected = sim.pod(0)
    sim.end(rejected, None, "UnexpectedAdmissionError")
    sim.reconcile()
    assert sim.pod(0).uid == rejected.uid

    sim.wait(6)

    assert sim.pod(0).uid != rejected.uid
    assert sim.status.restarts_counted == 0


def test_status_stays_small():
    sim = Simulation.training(replicas=200, runPolicy={"backoffLimit": 100})
    for _ in range(25):
        sim.exit(sim.pod(7), 1, "x" * 4096)
        sim.reconcile()
        sim.step()

    assert len(sim.status.incidents) == 20
    assert len(sim.status.model_dump_json()) < 50_000


def test_an_attempt_that_its_first_pod_never_learned_of_does_not_block_the_next():
    sim = Simulation.training()
    sim.exit(sim.pod(1), 1)
    sim.reconcile_once(killed_after_status=True)
    sim.remove(sim.pod(2))

    sim.restart_operator()
    sim.warm_up()

    assert (sim.status.attempt, len(sim.running())) == (3, 3)


def test_a_crash_is_counted_though_its_launcher_signals_the_other_ranks():
    sim = Simulation.training()
    sim.report_run(sim.pod(1), stopping=True, signalled_rank=1)
    sim.reconcile()

    sim.exit(sim.pod(1), 1, "Traceback (most recent call last):\nValueError: bad batch")
    sim.wait(6)

    assert ([incident.kind for incident in sim.status.incidents], sim.status.restarts_counted) == (["Crash"], 1)


def test_a_preemption_that_turns_out_to_be_a_crash_is_one_incident_in_the_history():
    sim = Simulation.training()
    sim.report_run(sim.pod(1), stopping=True, signalled_rank=1)
    sim.reconcile()
    history = History(incidents=sim.status.incidents)

    sim.wait(1)
    sim.exit(sim.pod(1), 1, "Traceback (most recent call last):\nValueError: bad batch")
    sim.wait(6)

    assert [incident.kind for incident in history.incidents] == ["Preemption"]
    assert [incident.kind for incident in history.with_incidents(sim.status.incidents)] == ["Crash"]
