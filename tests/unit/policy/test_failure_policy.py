"""How a fault is classified, and whether it costs a retry, a backoff or the job."""

import pytest

from tests.unit.policy.world import VICTIM, World
from trainer_sidecar.protocol.pod import RankFailure

SAVING = {"checkpoint": {"path": "/shared"}}


def fail(world, code, error, node_rank=1):
    world.exit(world.pod(node_rank), code, f"Traceback (most recent call last):\n{error}")
    world.wait(6)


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
    world = World.training()

    fail(world, code, error)

    [incident] = world.status.incidents
    assert (incident.cause, incident.victim, incident.counted) == (cause, None, cause != "Node")
    assert advice in incident.message.partition("\n")[0]


@pytest.mark.parametrize("whole_container", [True, False])
def test_an_oom_kill_is_named_as_memory(whole_container):
    world = World.training()
    if whole_container:
        world.end(world.pod(1), 137, "OOMKilled")
    else:
        world.report_run(world.pod(1), failures=(RankFailure(1, 137, world.now, out_of_memory=True),))

    world.settle()

    [incident] = world.status.incidents
    assert (incident.kind, incident.cause, incident.counted) == ("Crash", "Memory", True)
    assert "resources.limits.memory" in incident.message


def test_an_unclear_error_yields_to_a_culprit_and_comes_before_a_victim():
    for last_error, rank in (("ValueError", 2), (VICTIM, 1)):
        world = World.training()
        world.exit(world.pod(0), 1, VICTIM)
        world.exit(world.pod(1), 1, "ncclSystemError")
        world.wait(2)

        fail(world, 1, last_error, node_rank=2)

        assert [incident.rank for incident in world.status.incidents] == [rank]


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
    world = World.training(runPolicy={"rules": RULES})

    fail(world, code, error)

    assert (world.status.phase, world.status.restarts_counted) == (phase, counted)
    assert (world.status.conditions[-1].reason == "FailedByRule") == (phase == "Failed")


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
    world = World.training(runPolicy={"failOnRepeatedError": True} if enabled else {})
    fail(world, 1, "[rank1]: ValueError: loss is nan at 0x7f12\nWARNING: a process group was not destroyed")
    world.step(steps)

    fail(world, 1, error)

    assert (world.status.conditions[-1].reason == "RepeatedError") == fails


def test_crashes_days_apart_with_progress_between_them_do_not_add_up():
    world = World.training(runPolicy={"backoffLimit": 1}, **SAVING)
    for _ in range(5):
        world.save()
        world.crash()
        assert (world.status.phase, world.status.restarts_counted) == ("Restarting", 1)
        world.step(2, seconds=86400)
        world.save()
        world.settle()
        assert world.status.restarts_counted == 0


def test_neither_time_without_a_checkpoint_past_the_crash_nor_a_quick_one_resets_the_count():
    world = World.training(**SAVING)
    world.crash()
    world.step(9, seconds=86400)
    world.save()
    world.crash()
    world.step(5)
    world.save()
    world.settle()

    assert world.status.restarts_counted == 2


@pytest.mark.parametrize(
    ("steps", "phase"),
    [([900, 400, 700, 200], "Running"), ([500, 501, 470, 520], "Failed")],
    ids=["resumes", "starts afresh"],
)
def test_a_script_with_its_own_checkpoints_resets_the_count_by_training_unless_it_dies_at_the_same_place(steps, phase):
    world = World.training(uses_training=False, runPolicy={"backoffLimit": 2})
    for count in steps:
        if not world.status.is_over:
            world.heartbeat(world.pod(0), steps=count, training_seconds=86400)
            world.wait(6)
            world.crash()

    assert world.status.phase == phase


def test_a_job_that_uses_training_and_saves_nothing_does_not_reset_the_count_by_starting_afresh():
    world = World.training(runPolicy={"backoffLimit": 2})
    for steps in (1, 12, 6):
        world.step(steps, seconds=3600)
        world.crash()

    assert world.status.phase == "Failed"


@pytest.mark.parametrize(("hours", "phase"), [([72, 20, 40, 90], "Running"), ([5, 5.1], "Failed")])
def test_where_steps_cannot_be_seen_time_stands_in_for_them(hours, phase):
    world = World.training(uses_training=False, runPolicy={"backoffLimit": 1, "failOnRepeatedError": True})
    for each in hours:
        world.now += each * 3600
        world.crash(1, 139)

    assert world.status.phase == phase


def seconds_to_next_attempt(world):
    start = world.now
    while not world.status.live and not world.status.is_over:
        world.wait(5)
        if any(pod.node is None for pod in world.pods.values()):
            world.warm_up()
    return world.now - start


def test_free_restarts_without_progress_back_off_and_are_counted_in_the_end():
    world = World.training(runPolicy={"backoffLimit": 1, "rules": [{"action": "RestartFree", "exitCodes": [7]}]})
    waits = []
    while not world.status.is_over:
        world.crash(1, 7)
        world.restart_operator()
        waits.append(seconds_to_next_attempt(world))

    assert waits == [0, 0, 5, 10, 20, 40, 80, 160, 300, 300, 300, 0]


def test_a_script_that_always_signals_itself_does_not_loop_for_ever():
    world = World.training(uses_training=False)
    for _ in range(14):
        assert not world.status.is_over
        for pod in world.running():
            world.report_run(pod, stopping=True, signalled_rank=pod.node_rank, alive=0)
        world.settle()
        seconds_to_next_attempt(world)

    assert world.status.conditions[-1].reason == "BackoffLimitExceeded"


def test_a_preamble_that_always_exits_143_does_not_loop_for_ever():
    world = World()
    for _ in range(14):
        assert not world.status.is_over
        world.wait(300)
        for pod in world.pods.values():
            world.end(pod, 143)
        world.settle()

    assert world.status.conditions[-1].reason == "BackoffLimitExceeded"


def test_faults_from_outside_back_off_a_little_and_are_never_counted_and_progress_ends_the_wait():
    world = World.training(runPolicy={"backoffLimit": 0}, **SAVING)
    for _ in range(15):
        world.remove(world.pod(1))
        world.settle()
        waited = seconds_to_next_attempt(world)
    assert (waited, world.status.restarts_counted) == (60, 0)

    world.step()
    world.save()
    world.remove(world.pod(1))
    world.settle()

    assert world.status.retries.retry_time is None
