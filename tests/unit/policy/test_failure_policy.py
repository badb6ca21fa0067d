"""How a fault is classified, and whether it costs a retry, a backoff or the job."""

import pytest

from tests.unit.policy.simulation import VICTIM, Simulation
from trainer_sidecar.protocol.pod import RankFailure

SAVING = {"checkpoint": {"path": "/shared"}}


def fail(sim, code, error, node_rank=1):
    sim.exit(sim.pod(node_rank), code, f"Traceback (most recent call last):\n{error}")
    sim.wait(6)


@pytest.mark.parametrize(
    ("code", "error", "cause", "advice"),
    [
        (1, "ValueError: bad batch", "Code", ""),
        (135, "", "Memory", "/dev/shm"),
        (1, "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.", "Memory", "/dev/shm"),
        (1, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "Memory", "batch size"),
        (1, "RuntimeError: CUDA error: device-side assert triggered", "Code", ""),
        (1, "NVRM: Xid (PCI:0000:3b:00): 79, pid=1", "Node", ""),
        (1, "NVRM: Xid (PCI:0000:3b:00): 13, pid=1", "Code", ""),
        (137, "warning: Connection reset by peer", "Unknown", ""),
        (1, "no CUDA-capable device is detected", "Unknown", ""),
        (1, "DistBackendError: ncclSystemError", "Unknown", ""),
    ],
)
def test_the_cause_is_named_with_what_to_change(code, error, cause, advice):
    sim = Simulation.training()

    fail(sim, code, error)

    [incident] = sim.status.incidents
    assert (incident.cause, incident.victim, incident.counted) == (cause, None, cause != "Node")
    assert advice in incident.message.partition("\n")[0]


@pytest.mark.parametrize("whole_container", [True, False])
def test_an_oom_kill_is_named_as_memory(whole_container):
    sim = Simulation.training()
    if whole_container:
        sim.end(sim.pod(1), 137, "OOMKilled")
    else:
        sim.report_run(sim.pod(1), failures=(RankFailure(1, 137, sim.now, out_of_memory=True),))

    sim.reconcile()

    [incident] = sim.status.incidents
    assert (incident.kind, incident.cause, incident.counted) == ("Crash", "Memory", True)
    assert "resources.limits.memory" in incident.message


def test_an_unclear_error_yields_to_a_culprit_and_comes_before_a_victim():
    for last_error, rank in (("ValueError", 2), (VICTIM, 1)):
        sim = Simulation.training()
        sim.exit(sim.pod(0), 1, VICTIM)
        sim.exit(sim.pod(1), 1, "ncclSystemError")
        sim.wait(2)

        fail(sim, 1, last_error, node_rank=2)

        assert [incident.rank for incident in sim.status.incidents] == [rank]


RULES = [
    {"action": "Fail", "exitCodes": [42]},
    {"action": "RestartFree", "exitCodes": [1], "message": "503 Slow Down"},
    {"action": "Restart", "message": "ECC"},
    {"action": "Fail", "exitCodes": [1]},
]


@pytest.mark.parametrize(
    ("code", "error", "phase", "counted"),
    [
        (42, "", "Failed", 0),
        (1, "503 Slow Down\n" + "noise\n" * 400, "Restarting", 0),
        (2, "503 Slow Down", "Restarting", 1),
        (1, "uncorrectable ECC error", "Restarting", 1),
        (1, "ValueError", "Failed", 0),
        (1, VICTIM, "Restarting", 1),
        (42, VICTIM, "Failed", 0),
        (1, f"{VICTIM} after 503 Slow Down", "Restarting", 0),
    ],
)
def test_the_first_rule_that_matches_the_culprit_counts(code, error, phase, counted):
    sim = Simulation.training(runPolicy={"rules": RULES})

    fail(sim, code, error)

    assert (sim.status.phase, sim.status.restarts_counted) == (phase, counted)
    assert (sim.status.conditions[-1].reason == "FailedByRule") == (phase == "Failed")


@pytest.mark.parametrize(
    ("enabled", "steps", "error", "fails"),
    [
        (True, 10, "[rank2]: ValueError: loss is nan at 0x7f99", True),
        (True, 11, "[rank1]: ValueError: loss is nan at 0x7f12", False),
        (True, 10, "[rank1]: KeyError: 'x'", False),
        (False, 10, "[rank1]: ValueError: loss is nan at 0x7f12", False),
    ],
)
def test_the_same_error_at_the_same_step_twice_fails_the_job_if_asked(enabled, steps, error, fails):
    sim = Simulation.training(runPolicy={"failOnRepeatedError": True} if enabled else {})
    fail(sim, 1, "[rank1]: ValueError: loss is nan at 0x7f12\nWARNING: a process group was not destroyed")
    sim.step(steps)

    fail(sim, 1, error)

    assert (sim.status.conditions[-1].reason == "RepeatedError") == fails


def test_crashes_days_apart_with_progress_between_them_do_not_add_up():
    sim = Simulation.training(runPolicy={"backoffLimit": 1}, **SAVING)
    for _ in range(5):
        sim.save()
        sim.crash()
        assert (sim.status.phase, sim.status.restarts_counted) == ("Restarting", 1)
        sim.step(2, seconds=86400)
        sim.save()
        sim.reconcile()
        assert sim.status.restarts_counted == 0


def test_neither_time_without_a_checkpoint_past_the_crash_nor_a_quick_one_resets_the_count():
    sim = Simulation.training(**SAVING)
    sim.crash()
    sim.step(9, seconds=86400)
    sim.save()
    sim.crash()
    sim.step(5)
    sim.save()
    sim.reconcile()

    assert sim.status.restarts_counted == 2


@pytest.mark.parametrize(
    ("steps", "phase"),
    [([900, 400, 700, 200], "Running"), ([500, 501, 470, 520], "Failed")],
    ids=["resumes", "starts afresh"],
)
def test_a_script_with_its_own_checkpoints_resets_the_count_by_training_unless_it_dies_at_the_same_place(steps, phase):
    sim = Simulation.training(uses_training=False, runPolicy={"backoffLimit": 2})
    for count in steps:
        if not sim.status.is_over:
            sim.heartbeat(sim.pod(0), steps=count, training_seconds=86400)
            sim.wait(6)
            sim.crash()

    assert sim.status.phase == phase


def test_a_job_that_uses_training_and_saves_nothing_does_not_reset_the_count_by_starting_afresh():
    sim = Simulation.training(runPolicy={"backoffLimit": 2})
    for steps in (1, 12, 6):
        sim.step(steps, seconds=3600)
        sim.crash()

    assert sim.status.phase == "Failed"


@pytest.mark.parametrize(("hours", "phase"), [([72, 20, 40, 90], "Running"), ([5, 5.1], "Failed")])
def test_where_steps_cannot_be_seen_time_stands_in_for_them(hours, phase):
    sim = Simulation.training(uses_training=False, runPolicy={"backoffLimit": 1, "failOnRepeatedError": True})
    for each in hours:
        sim.now += each * 3600
        sim.crash(1, 139)

    assert sim.status.phase == phase


def seconds_to_next_attempt(sim):
    start = sim.now
    while not sim.status.live and not sim.status.is_over:
        sim.wait(5)
        if any(pod.node is None for pod in sim.pods.values()):
            sim.warm_up()
    return sim.now - start


def test_free_restarts_without_progress_back_off_and_are_counted_in_the_end():
    sim = Simulation.training(runPolicy={"backoffLimit": 1, "rules": [{"action": "RestartFree", "exitCodes": [7]}]})
    waits = []
    while not sim.status.is_over:
        sim.crash(1, 7)
        sim.restart_operator()
        waits.append(seconds_to_next_attempt(sim))

    assert waits == [0, 0, 5, 10, 20, 40, 80, 160, 300, 300, 300, 0]


def test_a_script_that_always_signals_itself_does_not_loop_for_ever():
    sim = Simulation.training(uses_training=False)
    for _ in range(14):
        assert not sim.status.is_over
        for pod in sim.running():
            sim.report_run(pod, stopping=True, signalled_rank=pod.node_rank, alive=0)
        sim.reconcile()
        seconds_to_next_attempt(sim)

    assert sim.status.conditions[-1].reason == "BackoffLimitExceeded"


def test_a_preamble_that_always_exits_143_does_not_loop_for_ever():
    sim = Simulation()
    for _ in range(14):
        assert not sim.status.is_over
        sim.wait(300)
        for pod in sim.pods.values():
            sim.end(pod, 143)
        sim.reconcile()

    assert sim.status.conditions[-1].reason == "BackoffLimitExceeded"


def test_faults_from_outside_back_off_a_little_and_are_never_counted_and_progress_ends_the_wait():
    sim = Simulation.training(runPolicy={"backoffLimit": 0}, **SAVING)
    for _ in range(15):
        sim.remove(sim.pod(1))
        sim.reconcile()
        waited = seconds_to_next_attempt(sim)
    assert (waited, sim.status.restarts_counted) == (60, 0)

    sim.step()
    sim.save()
    sim.remove(sim.pod(1))
    sim.reconcile()

    assert sim.status.retries.retry_time is None
