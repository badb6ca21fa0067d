"""Guards against losing saved work: lost or shared folders, long saves, non-finite weights and fixed sizes."""

from dataclasses import replace

import pytest

from rtj.api.spec import JobSpec
from rtj.api.status import JobStatus
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.cluster.signals import NodeSignal, SignalKind
from rtj.policy.desired_state import desired_states_of_orphans
from tests.unit.policy.simulation import TEMPLATE, Simulation

PATH = {"checkpoint": {"path": "/data/run"}}


def ending(sim):
    return sim.status.phase, sim.status.conditions[-1].reason


def report_progress(sim, **progress):
    for pod in sim.running():
        sim._advance(pod, **progress)
    sim.reconcile()


def other_job(created_at, **status):
    spec = JobSpec.model_validate({"replicas": 1, "template": TEMPLATE, **PATH})
    return Job("ns", "first", "first-uid", spec, JobStatus(**status), created_at=created_at)


@pytest.mark.parametrize("names_its_folder", [False, True])
def test_checkpoints_that_are_gone_stop_the_job(names_its_folder):
    sim = Simulation.training(**PATH)
    sim.save()
    report_progress(sim, saved_steps={"/data/run": 10} if names_its_folder else {})
    sim.crash()
    sim.restart_operator()

    sim.saved_step = 0
    report_progress(sim, fresh_folders=("/data/run",) if names_its_folder else ())

    assert ending(sim) == ("Failed", "RestoreFailed")
    assert "had saved step 10 in /data/run" in sim.status.conditions[-1].message
    assert (sim.status.checkpoint_step, sim.status.incidents[0].steps_lost, sim.running()) == (None, 10, [])


def test_a_new_path_or_a_later_training_may_start_from_nothing():
    sim = Simulation.training(**PATH)
    report_progress(sim, fresh_folders=("/data/run",), saved_steps={"/data/run": 10})
    sim.step(10)
    sim.crash()

    report_progress(sim, fresh_folders=("/data/run/2",), saved_steps={"/data/run": 10}, training=2)
    sim.step()

    assert sim.status.phase == "Running"


def test_a_later_training_takes_back_no_step_of_an_earlier_one():
    sim = Simulation.training()
    sim.save()
    sim.step()
    report_progress(sim, training=2, resumed_step=0, first=None, latest=None, saved_step=None, saved_steps={"/a": 11})
    sim.step(10)

    assert (sim.status.step, sim.status.seconds.redone, sim.status.goodput) == (10, 0, 1)

    sim.crash()
    report_progress(sim, training=1, resumed_step=11, saved_steps={"/a": 11})
    assert sim.status.step == 10
    report_progress(sim, training=2, resumed_step=8)
    sim.step()
    assert sim.status.incidents[0].steps_lost == 2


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
    sim = Simulation(**PATH)
    sim.path_sharers = [other]

    sim.reconcile()

    assert (sim.status.phase, bool(sim.pods)) == (phase, phase == "Pending")
    assert phase == "Pending" or "belongs to the job first" in sim.status.conditions[-1].message


def test_the_job_that_trains_in_a_path_keeps_it():
    sim = Simulation.training(**PATH)
    sim.path_sharers = [other_job(0, attempt=3)]

    sim.step()

    assert sim.status.phase == "Running"


@pytest.mark.parametrize("ends", [True, False])
def test_a_job_that_is_made_again_waits_for_the_last_save_of_its_predecessor(ends):
    sim = Simulation(**PATH)
    old = Pod("ns", "old", "old", "old-job", 0, 1, "", 0, started_at=0, kill_time=sim.now + 120)
    sim.predecessors = [old]
    sim.reconcile()
    sim.warm_up()
    sim.wait(100)
    assert sim.status.attempt == 0

    if ends:
        sim.predecessors = [replace(old, started_at=None)]
    sim.wait(1 if ends else 30)

    assert sim.status.attempt == 1


def test_the_mpi_pods_of_a_deleted_job_leave_once_all_have_saved():
    sim = Simulation.training()
    for pod in sim.running():
        sim.report(pod, leaving=True, shell_port=2222)

    for pod in sim.running():
        assert desired_states_of_orphans(list(sim.pods.values()), sim.links) == {}
        sim.exit(pod, 3)

    assert [each.leave for each in desired_states_of_orphans(list(sim.pods.values()), sim.links).values()] == [True] * 3


def test_a_deleted_jobs_pod_that_has_run_nothing_is_told_to_leave():
    sim = Simulation.training()
    trains, missed_sigterm, kept = sim.running()
    for pod in missed_sigterm, kept:
        sim.report(pod, run=None)
    for pod in trains, missed_sigterm:
        sim.delete(pod)

    desired = desired_states_of_orphans(list(sim.pods.values()), sim.links)
    sim.silence(missed_sigterm)  # it may have begun since

    assert {uid: each.leave for uid, each in desired.items()} == {missed_sigterm.uid: True}
    assert desired_states_of_orphans(list(sim.pods.values()), sim.links) == {}


@pytest.mark.parametrize("why", ["suspension", "sick node", "active deadline"])
def test_a_stop_without_a_notice_waits_for_a_long_save(why):
    sim = Simulation.training(spares=1)
    if why == "sick node":
        sim.signals[sim.pod(1).node] = [NodeSignal(SignalKind.CONDITION, "KernelDeadlock", "True")]
    else:
        sim.spec |= {"suspend": True} if why == "suspension" else {"runPolicy": {"activeDeadlineSeconds": 1}}

    sim.wait(300)
    assert sim.told_to_stop() == [True] * 3 and not any(pod.deleting for pod in sim.running())
    assert sim.desired[sim.pod(0).uid].checkpointing.deadline is None
    sim.save_and_stop()
    sim.reconcile()

    assert "SaveMissed" not in sim.reasons() and sim.status.attempt == 1 + (why == "sick node")


def test_ranks_are_told_when_a_notice_ends():
    sim = Simulation.training()
    sim.delete(sim.pod(1), grace=30)
    end = sim.now + 30

    sim.wait(10)

    assert {sim.desired[pod.uid].checkpointing.deadline for pod in sim.running()} == {end}


@pytest.mark.parametrize(("steps_on", "phase"), [(True, "Suspended"), (False, "Running")])
def test_a_script_without_training_is_waited_for_unless_it_ignores_the_signal(steps_on, phase):
    sim = Simulation.training(uses_training=False)
    sim.step_optimizer(10)
    sim.spec["suspend"] = True
    sim.reconcile()

    sim.step_optimizer(125) if steps_on else sim.wait(125)

    assert sim.status.phase == phase


def test_a_suspension_in_the_middle_of_a_restart_saves_the_snapshot_first():
    sim = Simulation.training()
    report_progress(sim, snapshot_steps=1)
    sim.step(10)
    sim.spec["suspend"] = True
    sim.exit(sim.pod(1), 137)
    sim.reconcile()
    assert sim.told_to_stop() == [False] * 3

    report_progress(sim, resumed_step=20, stored_step=0)
    assert sim.told_to_stop() == [True] * 3
    sim.step()
    sim.save_and_stop()
    sim.reconcile()

    assert (sim.status.phase, sim.status.checkpoint_step) == ("Suspended", 21)


def test_weights_that_are_not_finite_send_the_job_back_once_even_without_retries():
    sim = Simulation.training(runPolicy={"backoffLimit": 0})
    sim.save()
    sim.step(10)

    report_progress(sim, non_finite_step=20)
    assert (sim.status.attempt, sim.status.restarts_counted, sim.status.strikes) == (2, 0, [])
    sim.step(10)
    report_progress(sim, non_finite_step=20)

    assert ending(sim) == ("Failed", "NonFiniteWeights")
    assert "by step 20" in sim.status.conditions[-1].message and "step 10 is kept" in sim.events[-1].message


def test_a_job_that_has_got_well_past_weights_that_were_not_finite_may_go_back_again():
    sim = Simulation.training()
    report_progress(sim, non_finite_step=10)
    sim.step(20, seconds=60)
    sim.save()

    report_progress(sim, non_finite_step=20)

    assert (sim.status.phase, sim.status.attempt) == ("Restarting", 3)


@pytest.mark.parametrize("change", ["a pod is lost", "it is scaled", "it is scaled while suspended"])
def test_a_job_whose_ranks_have_weights_of_their_own_keeps_its_size(change):
    sim = Simulation.training(elasticPolicy={"minReplicas": 1}, **PATH)
    report_progress(sim, fixes_size=True)
    if change == "a pod is lost":
        sim.remove(sim.pod(2))
        sim.wait(60)
        assert sim.running() == []
    elif change == "it is scaled while suspended":
        sim.spec["suspend"] = True
        sim.reconcile()
        sim.save_and_stop()
        sim.reconcile()
    sim.spec |= {"suspend": False, "replicas": 3 if change == "a pod is lost" else 2}
    sim.reconcile()
    sim.warm_up()
    sim.step()

    assert (sim.status.phase, len(sim.running())) == ("Running", 3)
    assert sim.reasons().count("SizeFixed") == 1 + (change != "a pod is lost")


def test_a_new_operator_that_has_no_report_from_rank_0_forgets_no_checkpoint():
    sim = Simulation.training()
    sim._advance(sim.pod(0), saved_step=10)
    sim.step(10)

    del sim.links[sim.pod(0).uid]
    sim.wait(70)

    assert sim.status.checkpoint_step == 10
