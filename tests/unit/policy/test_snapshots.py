"""A pod that holds a snapshot newer than the checkpoint writes it out before it is deleted."""

import pytest

from tests.unit.policy.world import World
from trainer_sidecar.protocol.pod import HeldSnapshot


def with_unsaved_steps(**spec):
    """Step 10 is saved, and each pod has a snapshot of step 20."""
    world = World.training(**spec)
    world.save()
    world.take_snapshots()
    world.step(10)
    return world


def suspended_without_a_pod():
    world = with_unsaved_steps()
    world.remove(world.pod(2))
    world.settle()
    assert not any(orders.write_snapshot for orders in world.orders.values())
    world.spec["suspend"] = True
    world.settle()
    return world, [world.pod(0), world.pod(1)]


def are_kept(world, pods):
    return [not world.pods[pod.uid].deleting for pod in pods]


def test_a_suspension_waits_for_every_pod_to_write_and_then_names_that_step():
    world, pods = suspended_without_a_pod()
    assert [world.orders[pod.uid].write_snapshot for pod in pods] == [True, True]

    world.report(pods[0], snapshot=HeldSnapshot.NONE)
    world.wait(600)
    assert (world.status.phase, are_kept(world, pods)) == ("Restarting", [True, True])
    world.report(pods[1], snapshot=HeldSnapshot.NONE, written_step=19)
    world.settle()

    assert (world.status.phase, are_kept(world, pods)) == ("Suspended", [False, False])
    assert (world.status.checkpoint_step, world.status.stored_snapshot_step) == (10, 19)
    assert world.status.conditions[-1].message == "The job is suspended, saved at step 19."
    assert [each for each in world.reasons() if each.startswith("Snapshot")] == ["SnapshotWritten"]


@pytest.mark.parametrize(
    ("held", "seconds"),
    [(HeldSnapshot.UNWRITABLE, 0), (HeldSnapshot.NONE, 0), (HeldSnapshot.UNWRITTEN, 3600)],
    ids=["the volume refuses", "a piece is missing", "the supervisors are stuck"],
)
def test_a_suspension_that_gets_no_whole_snapshot_says_so(held, seconds):
    world, pods = suspended_without_a_pod()

    for pod in pods:
        world.report(pod, snapshot=held)
    world.wait(seconds)

    assert (world.status.phase, world.status.saved_step) == ("Suspended", 10)
    assert "SnapshotsLost" in world.reasons()


def test_a_suspension_does_not_wait_for_a_pod_that_has_gone_silent():
    world, pods = suspended_without_a_pod()

    world.report(pods[0], snapshot=HeldSnapshot.NONE, written_step=20)
    world.power_off(pods[1])
    world.settle()

    assert (world.status.phase, world.status.saved_step) == ("Suspended", 20)


def test_a_failed_job_is_not_cleaned_up_while_its_pods_write():
    world = with_unsaved_steps(runPolicy={"backoffLimit": 0, "cleanPodPolicy": "All", "ttlSecondsAfterFinished": 0})
    pods = world.running()

    world.crash()
    world.wait(600)
    assert (world.status.phase, world.job_deleted, are_kept(world, pods)) == ("Failed", False, [True] * 3)
    for pod in pods:
        world.report(pod, snapshot=HeldSnapshot.NONE, written_step=20)
    world.settle()

    assert (world.status.stored_snapshot_step, world.job_deleted, are_kept(world, pods)) == (20, True, [False] * 3)


@pytest.mark.parametrize(
    ("resumed_step", "saves", "stored_step"), [(20, False, 20), (20, True, None), (10, False, None)]
)
def test_the_stored_step_is_shown_until_a_save_or_a_start_that_could_not_use_it(resumed_step, saves, stored_step):
    world, pods = suspended_without_a_pod()
    for pod in pods:
        world.report(pod, snapshot=HeldSnapshot.NONE, written_step=20)
    world.settle()
    for pod in pods:
        world.remove(pod)

    world.spec["suspend"], world.saved_step = False, resumed_step
    world.settle()
    world.warm_up()
    world.step()
    if saves:
        world.save()
    world.wait(10)

    assert (world.status.phase, world.status.stored_snapshot_step) == ("Running", stored_step)
