"""Success, suspension, deadlines and cleaning up."""

import pytest

from tests.unit.policy.simulation import TEMPLATE, Simulation


def test_success_waits_for_the_last_rank():
    sim = Simulation.training()
    sim.exit(sim.pod(0))
    sim.exit(sim.pod(2))
    sim.wait(20)
    assert sim.status.phase == "Running"

    sim.finish()

    assert [(each.type, each.status) for each in sim.status.conditions][-2:] == [
        ("Running", "False"),
        ("Succeeded", "True"),
    ]


def test_the_last_rank_can_still_crash_the_job():
    sim = Simulation.training()
    sim.exit(sim.pod(0))
    sim.wait(20)

    sim.crash(1, code=1)

    assert (sim.status.attempt, sim.status.restarts_counted) == (2, 1)


def test_success_waits_for_the_rest_of_the_command_even_on_a_tainted_node():
    sim = Simulation.training(reaches_torchrun=True)
    pods = set(sim.pods)
    sim.finish()
    assert {desired.stages_done for desired in sim.desired.values()} == {1}
    sim.taint(sim.pod(1))
    for node_rank in (0, 2):
        sim.report(sim.pod(node_rank), done=True, ready_stage=None)
    sim.wait(600)
    assert (sim.status.phase, set(sim.pods)) == ("Running", pods)

    sim.report(sim.pod(1), done=True, ready_stage=None)
    sim.reconcile()

    assert sim.status.phase == "Succeeded"


def test_a_failed_upload_is_a_crash():
    sim = Simulation.training(reaches_torchrun=True, runPolicy={"backoffLimit": 0})
    sim.finish()

    sim.end(sim.pod(0), 9, message="no bucket")
    sim.reconcile()

    assert (sim.status.phase, sim.status.incidents[0].exit_code) == ("Failed", 9)


def test_a_second_torchrun_is_a_new_attempt_and_no_incident():
    sim = Simulation.training(reaches_torchrun=True)
    sim.finish()

    for pod in list(sim.pods.values()):
        sim.report(pod, ready_stage=2)
    sim.reconcile()

    assert (sim.status.attempt, sim.status.incidents, len(sim.running())) == (2, [], 3)


def test_a_torchrun_that_only_some_pods_call_fails_the_job_instead_of_hanging():
    sim = Simulation.training(reaches_torchrun=True)
    sim.finish()

    sim.report(sim.pod(0), ready_stage=2)
    sim.report(sim.pod(1), done=True, ready_stage=None)
    sim.reconcile()

    assert sim.status.conditions[-1].reason == "CommandsDiffer"


def test_suspend_saves_first_and_its_time_is_not_held_against_the_job():
    sim = Simulation.training(runPolicy={"activeDeadlineSeconds": 100})
    sim.spec["suspend"] = True
    sim.reconcile()
    assert sim.told_to_stop() == [True] * 3
    assert not any(pod.deleting for pod in sim.pods.values())

    sim.save_and_stop()
    sim.wait(1000)
    assert (sim.status.phase, sim.status.checkpoint_step) == ("Suspended", 10)
    assert all(pod.deleting for pod in sim.pods.values())

    sim.spec["suspend"] = False
    sim.reconcile()
    sim.warm_up()
    sim.step(10)
    sim.finish()
    assert (sim.status.phase, sim.status.step, sim.status.incidents) == ("Succeeded", 20, [])
    assert sim.status.goodput == pytest.approx(1.0, abs=0.002)


def test_a_job_created_suspended_has_no_pods():
    sim = Simulation(suspend=True)
    sim.wait(100)
    assert (sim.status.phase, sim.pods) == ("Suspended", {})


def test_a_template_edited_during_a_brief_suspension_gets_new_pods():
    """So brief that the operator sees only the edit."""
    sim = Simulation.training()
    old = set(sim.pods)
    sim.spec["template"] = {**TEMPLATE, "metadata": {"labels": {"new": "yes"}}}
    sim.reconcile()
    sim.save_and_stop()
    sim.reconcile()
    sim.warm_up()

    assert len(sim.running()) == 3
    assert old.isdisjoint(pod.uid for pod in sim.running())


@pytest.mark.parametrize("replicas", [2, 4])
def test_a_change_of_size_saves_first(replicas):
    sim = Simulation.training()
    sim.spec["replicas"] = replicas
    sim.wait(60 if replicas > 3 else 0)
    assert sim.told_to_stop() == [replicas < 3] * 3, "growing waits for the new pod"

    sim.warm_up()
    sim.save_and_stop()
    sim.reconcile()
    sim.step()

    [incident] = sim.status.incidents
    assert (incident.kind, incident.steps_lost, sim.status.replicas) == ("Rescale", 0, replicas)
    assert len(sim.running()) == replicas


def test_the_deadline_fails_the_job_and_lets_it_save():
    sim = Simulation.training(runPolicy={"activeDeadlineSeconds": 60})

    sim.wait(51)

    assert sim.status.conditions[-1].reason == "DeadlineExceeded"
    assert sim.told_to_stop() == [True] * 3
    assert all(desired.leave for desired in sim.desired.values())


@pytest.mark.parametrize(("policy", "left"), [("None", {0, 1, 2}), ("Running", {0, 2}), ("All", set())])
def test_clean_pod_policy(policy, left):
    sim = Simulation.training(runPolicy={"cleanPodPolicy": policy})
    pods = [sim.pod(node_rank) for node_rank in range(3)]
    sim.finish()
    for pod in (pods[0], pods[2]):  # pod 1 has a container that keeps running
        sim.end(pod, 0, "Completed")

    sim.wait(60)

    assert {pod.node_rank for pod in sim.pods.values() if not pod.deleting} == left


def test_a_pod_whose_sidecar_has_gone_is_not_deleted_while_its_kubelet_is_late():
    sim = Simulation.training()
    pods = [sim.pod(node_rank) for node_rank in range(3)]
    sim.finish()
    for pod in pods[1:]:
        sim.silence(pod)

    sim.wait(16)
    assert [pod.node_rank for pod in sim.pods.values() if pod.deleting] == [0]
    sim.end(pods[1], 0, "Completed")
    sim.wait(45)
    assert [pod.node_rank for pod in sim.pods.values() if not pod.deleting] == [1]


def test_a_new_leader_gives_an_ended_jobs_pods_their_time_to_exit():
    sim = Simulation.training()
    sim.finish()
    sim.now += 100
    sim.links, sim.listening_since = {}, sim.now

    sim.wait(59)
    assert [pod.deleting for pod in sim.pods.values()] == [False] * 3
    sim.wait(2)
    assert all(pod.deleting for pod in sim.pods.values())


def test_ttl_deletes_the_job_when_it_is_due():
    sim = Simulation.training(runPolicy={"ttlSecondsAfterFinished": 100})
    sim.finish()

    sim.wait(99)
    assert not sim.job_deleted
    sim.wait(2)
    assert sim.job_deleted


def test_an_invalid_template_fails_a_new_job_but_not_one_that_has_trained():
    new, old = Simulation(), Simulation.training()
    for sim in (new, old):
        sim.template_error = 'unknown field "spec.template.spec.volume"'
        sim.reconcile()

    assert (new.status.conditions[-1].reason, old.status.phase) == ("InvalidTemplate", "Running")


def test_goodput_counts_waiting_and_redone_steps_as_loss():
    sim = Simulation.training()
    sim.step(40)
    sim.save()
    sim.step(20)
    sim.crash()
    sim.wait(10)
    sim.step(20)
    sim.finish()

    assert (sim.status.step, sim.status.goodput) == (70, pytest.approx(70 / 100, abs=0.001))


def test_goodput_counts_slow_steps_as_loss():
    sim = Simulation.training()
    sim.step(290)
    sim.step(300, seconds=2.0)
    sim.finish()

    assert sim.status.goodput == pytest.approx(600 / 900, abs=0.001)


def test_steps_are_written_at_a_fixed_pace():
    sim = Simulation.training()
    writes = sim.writes

    sim.step(1000, seconds=0.01)

    assert sim.writes - writes == 2


def test_what_was_known_of_the_command_is_forgotten_when_the_template_changes():
    sim = Simulation.training(reaches_torchrun=True)
    sim.finish()
    sim.spec["suspend"] = True
    sim.reconcile()

    sim.spec.update(suspend=False, template={**TEMPLATE, "metadata": {"labels": {"new": "yes"}}})
    sim.reconcile()

    assert (sim.status.reaches_torchrun, sim.status.stages_done, sim.status.phase) == (False, 0, "Pending")


def test_an_evicted_pod_may_finish_its_upload():
    sim = Simulation.training(reaches_torchrun=True)
    sim.finish()
    pods = list(sim.pods.values())
    sim.delete(pods[0])
    sim.wait(60)
    assert (len(sim.pods), sim.desired[pods[0].uid].leave) == (3, False)

    for pod in pods:
        sim.report(pod, done=True)
    sim.reconcile()

    assert sim.status.phase == "Succeeded"


def test_an_extra_pod_that_fails_is_tried_again_and_never_counted():
    sim = Simulation.training(reaches_torchrun=True, runPolicy={"backoffLimit": 0})
    sim.spec["replicas"] = 4
    sim.reconcile()
    first = sim.pod(3)
    sim.end(first, 1, "InitContainerError")
    sim.wait(6)
    assert sim.pod(3).uid != first.uid
    assert "PodFailed" in sim.reasons()

    sim.end(sim.pod(3), 1, "InitContainerError")
    sim.finish()

    assert (sim.status.phase, sim.status.incidents) == ("Running", [])


def test_ranks_that_never_end_their_save_after_the_deadline_are_killed():
    sim = Simulation.training(runPolicy={"activeDeadlineSeconds": 60, "cleanPodPolicy": "None"})

    sim.wait(200)
    assert len(sim.running()) == 3
    sim.wait(3600)

    assert sim.running() == []
