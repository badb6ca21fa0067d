"""A pod that holds a snapshot newer than the checkpoint writes it out before it is deleted."""

import pytest

from tests.unit.policy.simulation import Simulation
from trainer_sidecar.protocol.pod import HeldSnapshot


def with_unsaved_steps(**spec):
    """Step 10 is saved, and each pod has a snapshot of step 20."""
    sim = Simulation.training(**spec)
    sim.save()
    sim.take_snapshots()
    sim.step(10)
    return sim


def suspended_without_a_pod():
    sim = with_unsaved_steps()
    sim.remove(sim.pod(2))
    sim.reconcile()
    assert not any(desired.write_snapshot for desired in sim.desired.values())
    sim.spec["suspend"] = True
    sim.reconcile()
    return sim, [sim.pod(0), sim.pod(1)]


def are_kept(sim, pods):
    return [not sim.pods[pod.uid].deleting for pod in pods]


def test_a_suspension_waits_for_every_pod_to_write_and_then_names_that_step():
    sim, pods = suspended_without_a_pod()
    assert [sim.desired[pod.uid].write_snapshot for pod in pods] == [True, True]

    sim.report(pods[0], snapshot=HeldSnapshot.NONE)
    sim.wait(600)
    assert (sim.status.phase, are_kept(sim, pods)) == ("Restarting", [True, True])
    sim.report(pods[1], snapshot=HeldSnapshot.NONE, written_step=19)
    sim.reconcile()

    assert (sim.status.phase, are_kept(sim, pods)) == ("Suspended", [False, False])
    assert (sim.status.checkpoint_step, sim.status.stored_snapshot_step) == (10, 19)
    assert sim.status.conditions[-1].message == "The job is suspended, saved at step 19."
    assert [each for each in sim.reasons() if each.startswith("Snapshot")] == ["SnapshotWritten"]


@pytest.mark.parametrize(
    ("held", "seconds"),
    [(HeldSnapshot.UNWRITABLE, 0), (HeldSnapshot.NONE, 0), (HeldSnapshot.UNWRITTEN, 3600)],
    ids=["the volume refuses", "a piece is missing", "the supervisors are stuck"],
)
def test_a_suspension_that_gets_no_whole_snapshot_says_so(held, seconds):
    sim, pods = suspended_without_a_pod()

    for pod in pods:
        sim.report(pod, snapshot=held)
    sim.wait(seconds)

    assert (sim.status.phase, sim.status.saved_step) == ("Suspended", 10)
    assert "SnapshotsLost" in sim.reasons()


def test_a_suspension_does_not_wait_for_a_pod_that_has_gone_silent():
    sim, pods = suspended_without_a_pod()

    sim.report(pods[0], snapshot=HeldSnapshot.NONE, written_step=20)
    sim.power_off(pods[1])
    sim.reconcile()

    assert (sim.status.phase, sim.status.saved_step) == ("Suspended", 20)


def test_a_failed_job_is_not_cleaned_up_while_its_pods_write():
    sim = with_unsaved_steps(runPolicy={"backoffLimit": 0, "cleanPodPolicy": "All", "ttlSecondsAfterFinished": 0})
    pods = sim.running()

    sim.crash()
    sim.wait(600)
    assert (sim.status.phase, sim.job_deleted, are_kept(sim, pods)) == ("Failed", False, [True] * 3)
    for pod in pods:
        sim.report(pod, snapshot=HeldSnapshot.NONE, written_step=20)
    sim.reconcile()

    assert (sim.status.stored_snapshot_step, sim.job_deleted, are_kept(sim, pods)) == (20, True, [False] * 3)


@pytest.mark.parametrize(
    ("resumed_step", "saves", "stored_step"), [(20, False, 20), (20, True, None), (10, False, None)]
)
def test_the_stored_step_is_shown_until_a_save_or_a_start_that_could_not_use_it(resumed_step, saves, stored_step):
    sim, pods = suspended_without_a_pod()
    for pod in pods:
        sim.report(pod, snapshot=HeldSnapshot.NONE, written_step=20)
    sim.reconcile()
    for pod in pods:
        sim.remove(pod)

    sim.spec["suspend"], sim.saved_step = False, resumed_step
    sim.reconcile()
    sim.warm_up()
    sim.step()
    if saves:
        sim.save()
    sim.wait(10)

    assert (sim.status.phase, sim.status.stored_snapshot_step) == ("Running", stored_step)
