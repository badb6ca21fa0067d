"""`status.seconds` and goodput, measured against the simulation's clock."""

import pytest

from tests.unit.policy.timed import TimedWorld
from tests.unit.policy.world import World
from trainer_sidecar.protocol.pod import StepMark

BEGINNING = World().now


def used(world):
    world.wait(61)  # for a write
    assert sum(value for _, value in world.status.seconds) == pytest.approx(world.status.update_time - BEGINNING)
    seconds = dict(world.status.seconds)
    seconds["kept"] -= world.status.time_cursor.open_seconds if world.status.time_cursor else 0
    return {name: pytest.approx(value, abs=0.01) for name, value in seconds.items() if abs(value) > 0.001}


def resume(world, after, load_seconds=0.0, **fields):
    world.now += after
    for pod in world.running():
        world._advance(pod, resumed_at=world.now, load_seconds=load_seconds, **fields)
    world.settle()


def started(**spec):
    world = World(checkpoint={"path": "/shared"}, **spec)
    world.wait(20)
    for pod in list(world.pods.values()):
        world.change_pod(pod, node="placed")
    world.wait(7)
    world.warm_up(*world.pods.values())
    resume(world, after=3)
    world.step(10)
    return world


@pytest.mark.parametrize("restarts_operator", [False, True])
def test_a_crash_is_noticing_restarting_loading_and_steps_done_again(restarts_operator):
    world = started()
    world.step(20)
    world.now += 0.5
    world.crash()
    if restarts_operator:
        world.restart_operator()
    resume(world, after=4, load_seconds=1.5, resumed_step=28, stored_step=0)
    world.step(10)
    if restarts_operator:
        world.restart_operator()
    world.step(10)

    assert used(world) == {
        "waiting": 20,
        "starting": 10,
        "kept": 48,
        "redone": 2,
        "noticing": 0.51,
        "restarting": 2.5,
        "loading": 1.5,
    }
    assert (world.status.checkpoint_step, world.status.incidents[0].steps_lost) == (None, 2)


def test_a_lost_node_is_also_a_wait_for_capacity():
    world = started()
    world.saved_step = 10
    world.remove(world.pod(1))
    world.wait(40)
    world.warm_up()
    resume(world, after=2)
    world.step(5)

    assert used(world) == {"waiting": 60, "starting": 10, "kept": 15, "restarting": 2}


def test_saves_are_what_the_ranks_say_and_a_suspension_is_left_out():
    world = started()
    world.now += 12
    for pod in world.running():
        world._advance(pod, latest=StepMark(20, world.now, saving_seconds=2))
    world.spec["suspend"] = True
    world.settle()
    world.now += 0.75
    world.save_and_stop()
    world.settle()
    seconds = world.status.seconds
    world.wait(1000)

    assert (seconds.kept, seconds.saving, seconds.restarting, seconds.redone) == (20, 2.5, 0.25, 0)
    assert (world.status.seconds, world.status.time_cursor) == (seconds, None)


def test_a_stragglers_lag_counts_from_before_it_was_named():
    world = TimedWorld.healthy(stragglers={"action": "Report"})
    world.rounds(45)
    assert world.status.seconds.slowed == 0

    world.slow[world.pod(1).node] = 2
    world.rounds(10)

    assert used(world)["slowed"].expected == pytest.approx(50, rel=0.05)


def test_slow_steps_with_no_straggler_are_kept():
    world = started()
    world.step(10, seconds=3)

    assert used(world) == {"waiting": 20, "starting": 10, "kept": 40}


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_pods_wrong_clock_cannot_make_or_lose_time(skew):
    world = started()
    world.now += 10
    for pod in world.running():
        world._advance(pod, latest=StepMark(20, world.now + skew))
    world.settle()
    world.step(10)

    assert used(world) == {"waiting": 20, "starting": 10, "kept": 30}


def test_the_time_of_a_job_in_a_queue_keeps_up_for_few_writes():
    world = World()
    world.wait(360)
    assert 320 <= world.status.seconds.waiting <= 360

    world.wait(7200 - 360)
    assert world.status.seconds.waiting > 0.9 * 7200 and world.writes < 60
    world.warm_up()
    assert world.status.seconds.waiting == 7200


def test_pods_are_told_how_often_the_job_has_faults():
    world = started(runPolicy={"backoffLimit": 100})

    def told():
        return world.orders[world.pod(0).uid].checkpointing.fault_seconds

    assert told() == 3600
    for stored_step in (None, 0, None, 0, None):  # two of them resume from a snapshot
        world.crash()
        resume(world, after=1, stored_step=stored_step)
        world.step(10)
    assert told() == 900
    world.step(1, seconds=7 * 3600)
    assert told() == 7200


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_job_with_snapshots_expects_to_need_its_checkpoints_less_often(replicas):
    world = started(replicas=replicas)
    world._advance(world.pod(0), snapshot_steps=2)
    world.step(10)
    assert world.orders[world.pod(0).uid].checkpointing.fault_seconds == 8 * 3600

    world.crash(node_rank=0)
    resume(world, after=1, stored_step=0)

    assert world.status.snapshot_steps == 2  # until the new ranks have told theirs
