"""`status.seconds` and goodput, measured against the simulation's clock."""

import pytest

from tests.unit.policy.simulation import Simulation
from tests.unit.policy.timed import TimedSimulation
from trainer_sidecar.protocol.pod import StepMark

BEGINNING = Simulation().now


def used(sim):
    sim.wait(61)  # for a write
    assert sum(value for _, value in sim.status.seconds) == pytest.approx(sim.status.update_time - BEGINNING)
    seconds = dict(sim.status.seconds)
    seconds["kept"] -= sim.status.time_cursor.open_seconds if sim.status.time_cursor else 0
    return {name: pytest.approx(value, abs=0.01) for name, value in seconds.items() if abs(value) > 0.001}


def resume(sim, after, load_seconds=0.0, **fields):
    sim.now += after
    for pod in sim.running():
        sim._advance(pod, resumed_at=sim.now, load_seconds=load_seconds, **fields)
    sim.reconcile()


def started(**spec):
    sim = Simulation(checkpoint={"path": "/shared"}, **spec)
    sim.wait(20)
    for pod in list(sim.pods.values()):
        sim.change_pod(pod, node="placed")
    sim.wait(7)
    sim.warm_up(*sim.pods.values())
    resume(sim, after=3)
    sim.step(10)
    return sim


@pytest.mark.parametrize("restarts_operator", [False, True])
def test_a_crash_is_noticing_restarting_loading_and_steps_done_again(restarts_operator):
    sim = started()
    sim.step(20)
    sim.now += 0.5
    sim.crash()
    if restarts_operator:
        sim.restart_operator()
    resume(sim, after=4, load_seconds=1.5, resumed_step=28, stored_step=0)
    sim.step(10)
    if restarts_operator:
        sim.restart_operator()
    sim.step(10)

    assert used(sim) == {
        "waiting": 20,
        "starting": 10,
        "kept": 48,
        "redone": 2,
        "noticing": 0.51,
        "restarting": 2.5,
        "loading": 1.5,
    }
    assert (sim.status.checkpoint_step, sim.status.incidents[0].steps_lost) == (None, 2)


def test_a_lost_node_is_also_a_wait_for_capacity():
    sim = started()
    sim.saved_step = 10
    sim.remove(sim.pod(1))
    sim.wait(40)
    sim.warm_up()
    resume(sim, after=2)
    sim.step(5)

    assert used(sim) == {"waiting": 60, "starting": 10, "kept": 15, "restarting": 2}


def test_saves_are_what_the_ranks_say_and_a_suspension_is_left_out():
    sim = started()
    sim.now += 12
    for pod in sim.running():
        sim._advance(pod, latest=StepMark(20, sim.now, saving_seconds=2))
    sim.spec["suspend"] = True
    sim.reconcile()
    sim.now += 0.75
    sim.save_and_stop()
    sim.reconcile()
    seconds = sim.status.seconds
    sim.wait(1000)

    assert (seconds.kept, seconds.saving, seconds.restarting, seconds.redone) == (20, 2.5, 0.25, 0)
    assert (sim.status.seconds, sim.status.time_cursor) == (seconds, None)


def test_a_stragglers_lag_counts_from_before_it_was_named():
    sim = TimedSimulation.healthy(stragglers={"action": "Report"})
    sim.rounds(45)
    assert sim.status.seconds.slowed == 0

    sim.slow[sim.pod(1).node] = 2
    sim.rounds(10)

    assert used(sim)["slowed"].expected == pytest.approx(50, rel=0.05)


def test_slow_steps_with_no_straggler_are_kept():
    sim = started()
    sim.step(10, seconds=3)

    assert used(sim) == {"waiting": 20, "starting": 10, "kept": 40}


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_pods_wrong_clock_cannot_make_or_lose_time(skew):
    sim = started()
    sim.now += 10
    for pod in sim.running():
        sim._advance(pod, latest=StepMark(20, sim.now + skew))
    sim.reconcile()
    sim.step(10)

    assert used(sim) == {"waiting": 20, "starting": 10, "kept": 30}


def test_the_time_of_a_job_in_a_queue_keeps_up_for_few_writes():
    sim = Simulation()
    sim.wait(360)
    assert 320 <= sim.status.seconds.waiting <= 360

    sim.wait(7200 - 360)
    assert sim.status.seconds.waiting > 0.9 * 7200 and sim.writes < 60
    sim.warm_up()
    assert sim.status.seconds.waiting == 7200


def test_pods_are_told_how_often_the_job_has_faults():
    sim = started(runPolicy={"backoffLimit": 100})

    def told():
        return sim.desired[sim.pod(0).uid].checkpointing.fault_seconds

    assert told() == 3600
    for stored_step in (None, 0, None, 0, None):  # two of them resume from a snapshot
        sim.crash()
        resume(sim, after=1, stored_step=stored_step)
        sim.step(10)
    assert told() == 900
    sim.step(1, seconds=7 * 3600)
    assert told() == 7200


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_job_with_snapshots_expects_to_need_its_checkpoints_less_often(replicas):
    sim = started(replicas=replicas)
    sim._advance(sim.pod(0), snapshot_steps=2)
    sim.step(10)
    assert sim.desired[sim.pod(0).uid].checkpointing.fault_seconds == 8 * 3600

    sim.crash(node_rank=0)
    resume(sim, after=1, stored_step=0)

    assert sim.status.snapshot_steps == 2  # until the new ranks have told theirs
