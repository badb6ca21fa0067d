"""Guards against losing saved work: lost or shared folders, long saves, non-finite weights and fixed sizes."""

from dataclasses import replace

import pytest

from rtj.api.spec import JobSpec
from rtj.api.status import JobStatus
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.cluster.signals import NodeSignal, SignalKind
from rtj.policy.desired_state import desired_states_of_orphans
from tests.unit.policy.world import TEMPLATE, World

PATH = {"checkpoint": {"path": "/data/run"}}


def ending(world):
    return world.status.phase, world.status.conditions[-1].reason


def tell(world, **progress):
    for pod in world.running():
        world._advance(pod, **progress)
    world.settle()


def other_job(created_at, **status):
    spec = JobSpec.model_validate({"replicas": 1, "template": TEMPLATE, **PATH})
    return Job("ns", "first", "first-uid", spec, JobStatus(**status), created_at=created_at)


@pytest.mark.parametrize("names_its_folder", [False, True])
def test_checkpoints_that_are_gone_stop_the_job(names_its_folder):
    world = World.training(**PATH)
    world.save()
    tell(world, saved_steps={"/data/run": 10} if names_its_folder else {})
    world.crash()
    world.restart_operator()

    world.saved_step = 0
    tell(world, fresh_folders=("/data/run",) if names_its_folder else ())

    assert ending(world) == ("Failed", "RestoreFailed")
    assert "had saved step 10 in /data/run" in world.status.conditions[-1].message
    assert (world.status.checkpoint_step, world.status.incidents[0].steps_lost, world.running()) == (None, 10, [])


def test_a_new_path_or_a_later_training_may_start_from_nothing():
    world = World.training(**PATH)
    tell(world, fresh_folders=("/data/run",), saved_steps={"/data/run": 10})
    world.step(10)
    world.crash()

    tell(world, fresh_folders=("/data/run/2",), saved_steps={"/data/run": 10}, training=2)
    world.step()

    assert world.status.phase == "Running"


def test_a_later_training_takes_back_no_step_of_an_earlier_one():
    world = World.training()
    world.save()
    world.step()
    tell(world, training=2, resumed_step=0, first=None, latest=None, saved_step=None, saved_steps={"/a": 11})
    world.step(10)

    assert (world.status.step, world.status.seconds.redone, world.status.goodput) == (10, 0, 1)

    world.crash()
    tell(world, training=1, resumed_step=11, saved_steps={"/a": 11})
    assert world.status.step == 10
    tell(world, training=2, resumed_step=8)
    world.step()
    assert world.status.incidents[0].steps_lost == 2


@pytest.mark.parametrize(
    ("other", "phase"),
    [
        (other_job(0), "Failed"),
        (other_job(2e6, attempt=1, replicas=1), "Failed"),
        (other_job(2e6, attempt=1, phase="Suspended"), "Failed"),
        (other_job(2e6), "Pending"),
    ],
)
def test_a_path_belongs_to_one_job(other, phase):
    world = World(**PATH)
    world.path_sharers = [other]

    world.settle()

    assert (world.status.phase, bool(world.pods)) == (phase, phase == "Pending")
    assert phase == "Pending" or "belongs to the job first" in world.status.conditions[-1].message


def test_the_job_that_trains_in_a_path_keeps_it():
    world = World.training(**PATH)
    world.path_sharers = [other_job(0, attempt=3)]

    world.step()

    assert world.status.phase == "Running"


@pytest.mark.parametrize("ends", [True, False])
def test_a_job_that_is_made_again_waits_for_the_last_save_of_its_predecessor(ends):
    world = World(**PATH)
    old = Pod("ns", "old", "old", "old-job", 0, 1, "", 0, started_at=0, kill_time=world.now + 120)
    world.predecessors = [old]
    world.settle()
    world.warm_up()
    world.wait(100)
    assert world.status.attempt == 0

    if ends:
        world.predecessors = [replace(old, started_at=None)]
    world.wait(1 if ends else 30)

    assert world.status.attempt == 1


def test_the_mpi_pods_of_a_deleted_job_leave_once_all_have_saved():
    world = World.training()
    for pod in world.running():
        world.report(pod, leaving=True, shell_port=2222)

    for pod in world.running():
        assert desired_states_of_orphans(list(world.pods.values()), world.links) == {}
        world.exit(pod, 3)

    assert [each.leave for each in desired_states_of_orphans(list(world.pods.values()), world.links).values()] == [
        True
    ] * 3


def test_a_deleted_jobs_pod_that_has_run_nothing_is_told_to_leave():
    world = World.training()
    trains, missed_sigterm, kept = world.running()
    for pod in missed_sigterm, kept:
        world.report(pod, run=None)
    for pod in trains, missed_sigterm:
        world.delete(pod)

    orders = desired_states_of_orphans(list(world.pods.values()), world.links)
    world.silence(missed_sigterm)  # it may have begun since

    assert {uid: each.leave for uid, each in orders.items()} == {missed_sigterm.uid: True}
    assert desired_states_of_orphans(list(world.pods.values()), world.links) == {}


@pytest.mark.parametrize("why", ["suspension", "sick node", "active deadline"])
def test_a_stop_without_a_notice_waits_for_a_long_save(why):
    world = World.training(spares=1)
    if why == "sick node":
        world.signals[world.pod(1).node] = [NodeSignal(SignalKind.CONDITION, "KernelDeadlock", "True")]
    else:
        world.spec |= {"suspend": True} if why == "suspension" else {"runPolicy": {"activeDeadlineSeconds": 1}}

    world.wait(300)
    assert world.told_to_stop() == [True] * 3 and not any(pod.deleting for pod in world.running())
    assert world.orders[world.pod(0).uid].checkpointing.deadline is None
    world.save_and_stop()
    world.settle()

    assert "SaveMissed" not in world.reasons() and world.status.attempt == 1 + (why == "sick node")


def test_ranks_are_told_when_a_notice_ends():
    world = World.training()
    world.delete(world.pod(1), grace=30)
    end = world.now + 30

    world.wait(10)

    assert {world.orders[pod.uid].checkpointing.deadline for pod in world.running()} == {end}


@pytest.mark.parametrize(("steps_on", "phase"), [(True, "Suspended"), (False, "Running")])
def test_a_script_without_training_is_waited_for_unless_it_ignores_the_signal(steps_on, phase):
    world = World.training(uses_training=False)
    world.step_optimizer(10)
    world.spec["suspend"] = True
    world.settle()

    world.step_optimizer(125) if steps_on else world.wait(125)

    assert world.status.phase == phase


def test_a_suspension_in_the_middle_of_a_restart_saves_the_snapshot_first():
    world = World.training()
    tell(world, snapshot_steps=1)
    world.step(10)
    world.spec["suspend"] = True
    world.exit(world.pod(1), 137)
    world.settle()
    assert world.told_to_stop() == [False] * 3

    tell(world, resumed_step=20, stored_step=0)
    assert world.told_to_stop() == [True] * 3
    world.step()
    world.save_and_stop()
    world.settle()

    assert (world.status.phase, world.status.checkpoint_step) == ("Suspended", 21)


def test_weights_that_are_not_finite_send_the_job_back_once_even_without_retries():
    world = World.training(runPolicy={"backoffLimit": 0})
    world.save()
    world.step(10)

    tell(world, non_finite_step=20)
    assert (world.status.attempt, world.status.restarts_counted, world.status.strikes) == (2, 0, [])
    world.step(10)
    tell(world, non_finite_step=20)

    assert ending(world) == ("Failed", "NonFiniteWeights")
    assert "by step 20" in world.status.conditions[-1].message and "step 10 is kept" in world.events[-1].message


def test_a_job_that_has_got_well_past_weights_that_were_not_finite_may_go_back_again():
    world = World.training()
    tell(world, non_finite_step=10)
    world.step(20, seconds=60)
    world.save()

    tell(world, non_finite_step=20)

    assert (world.status.phase, world.status.attempt) == ("Restarting", 3)


@pytest.mark.parametrize("change", ["a pod is lost", "it is scaled", "it is scaled while suspended"])
def test_a_job_whose_ranks_have_weights_of_their_own_keeps_its_size(change):
    world = World.training(elasticPolicy={"minReplicas": 1}, **PATH)
    tell(world, fixes_size=True)
    if change == "a pod is lost":
        world.remove(world.pod(2))
        world.wait(60)
        assert world.running() == []
    elif change == "it is scaled while suspended":
        world.spec["suspend"] = True
        world.settle()
        world.save_and_stop()
        world.settle()
    world.spec |= {"suspend": False, "replicas": 3 if change == "a pod is lost" else 2}
    world.settle()
    world.warm_up()
    world.step()

    assert (world.status.phase, len(world.running())) == ("Running", 3)
    assert world.reasons().count("SizeFixed") == 1 + (change != "a pod is lost")


def test_a_new_operator_that_has_no_report_from_rank_0_forgets_no_checkpoint():
    world = World.training()
    world._advance(world.pod(0), saved_step=10)
    world.step(10)

    del world.links[world.pod(0).uid]
    world.wait(70)

    assert world.status.checkpoint_step == 10
