"""Success, suspension, deadlines and cleaning up."""

import pytest

from tests.unit.policy.world import TEMPLATE, World


def test_success_waits_for_the_last_rank():
    world = World.training()
    world.exit(world.pod(0))
    world.exit(world.pod(2))
    world.wait(20)
    assert world.status.phase == "Running"

    world.finish()

    assert [(each.type, each.status) for each in world.status.conditions][-2:] == [
        ("Running", "False"),
        ("Succeeded", "True"),
    ]


def test_the_last_rank_can_still_crash_the_job():
    world = World.training()
    world.exit(world.pod(0))
    world.wait(20)

    world.crash(1, code=1)

    assert (world.status.attempt, world.status.restarts_counted) == (2, 1)


def test_success_waits_for_the_rest_of_the_command_even_on_a_tainted_node():
    world = World.training(reaches_torchrun=True)
    pods = set(world.pods)
    world.finish()
    assert {orders.stages_done for orders in world.orders.values()} == {1}
    world.taint(world.pod(1))
    for node_rank in (0, 2):
        world.report(world.pod(node_rank), done=True, ready_stage=None)
    world.wait(600)
    assert (world.status.phase, set(world.pods)) == ("Running", pods)

    world.report(world.pod(1), done=True, ready_stage=None)
    world.settle()

    assert world.status.phase == "Succeeded"


def test_a_failed_upload_is_a_crash():
    world = World.training(reaches_torchrun=True, runPolicy={"backoffLimit": 0})
    world.finish()

    world.end(world.pod(0), 9, message="no bucket")
    world.settle()

    assert (world.status.phase, world.status.incidents[0].exit_code) == ("Failed", 9)


def test_a_second_torchrun_is_a_new_attempt_and_no_incident():
    world = World.training(reaches_torchrun=True)
    world.finish()

    for pod in list(world.pods.values()):
        world.report(pod, ready_stage=2)
    world.settle()

    assert (world.status.attempt, world.status.incidents, len(world.running())) == (2, [], 3)


def test_a_torchrun_that_only_some_pods_call_fails_the_job_instead_of_hanging():
    world = World.training(reaches_torchrun=True)
    world.finish()

    world.report(world.pod(0), ready_stage=2)
    world.report(world.pod(1), done=True, ready_stage=None)
    world.settle()

    assert world.status.conditions[-1].reason == "CommandsDiffer"


def test_suspend_saves_first_and_its_time_is_not_held_against_the_job():
    world = World.training(runPolicy={"activeDeadlineSeconds": 100})
    world.spec["suspend"] = True
    world.settle()
    assert world.told_to_stop() == [True] * 3
    assert not any(pod.deleting for pod in world.pods.values())

    world.save_and_stop()
    world.wait(1000)
    assert (world.status.phase, world.status.checkpoint_step) == ("Suspended", 10)
    assert all(pod.deleting for pod in world.pods.values())

    world.spec["suspend"] = False
    world.settle()
    world.warm_up()
    world.step(10)
    world.finish()
    assert (world.status.phase, world.status.step, world.status.incidents) == ("Succeeded", 20, [])
    assert world.status.goodput == pytest.approx(1.0, abs=0.002)


def test_a_job_created_suspended_has_no_pods():
    world = World(suspend=True)
    world.wait(100)
    assert (world.status.phase, world.pods) == ("Suspended", {})


def test_a_template_edited_during_a_brief_suspension_gets_new_pods():
    """So brief that the operator sees only the edit."""
    world = World.training()
    old = set(world.pods)
    world.spec["template"] = {**TEMPLATE, "metadata": {"labels": {"new": "yes"}}}
    world.settle()
    world.save_and_stop()
    world.settle()
    world.warm_up()

    assert len(world.running()) == 3
    assert old.isdisjoint(pod.uid for pod in world.running())


@pytest.mark.parametrize("replicas", [2, 4])
def test_a_change_of_size_saves_first(replicas):
    world = World.training()
    world.spec["replicas"] = replicas
    world.wait(60 if replicas > 3 else 0)
    assert world.told_to_stop() == [replicas < 3] * 3, "growing waits for the new pod"

    world.warm_up()
    world.save_and_stop()
    world.settle()
    world.step()

    [incident] = world.status.incidents
    assert (incident.kind, incident.steps_lost, world.status.replicas) == ("Rescale", 0, replicas)
    assert len(world.running()) == replicas


def test_the_deadline_fails_the_job_and_lets_it_save():
    world = World.training(runPolicy={"activeDeadlineSeconds": 60})

    world.wait(51)

    assert world.status.conditions[-1].reason == "DeadlineExceeded"
    assert world.told_to_stop() == [True] * 3
    assert all(orders.leave for orders in world.orders.values())


@pytest.mark.parametrize(("policy", "left"), [("None", {0, 1, 2}), ("Running", {0, 2}), ("All", set())])
def test_clean_pod_policy(policy, left):
    world = World.training(runPolicy={"cleanPodPolicy": policy})
    pods = [world.pod(node_rank) for node_rank in range(3)]
    world.finish()
    for pod in (pods[0], pods[2]):  # pod 1 has a container that keeps running
        world.end(pod, 0, "Completed")

    world.wait(60)

    assert {pod.node_rank for pod in world.pods.values() if not pod.deleting} == left


def test_a_pod_whose_sidecar_has_gone_is_not_deleted_while_its_kubelet_is_late():
    world = World.training()
    pods = [world.pod(node_rank) for node_rank in range(3)]
    world.finish()
    for pod in pods[1:]:
        world.silence(pod)

    world.wait(16)
    assert [pod.node_rank for pod in world.pods.values() if pod.deleting] == [0]
    world.end(pods[1], 0, "Completed")
    world.wait(45)
    assert [pod.node_rank for pod in world.pods.values() if not pod.deleting] == [1]


def test_a_new_leader_gives_an_ended_jobs_pods_their_time_to_exit():
    world = World.training()
    world.finish()
    world.now += 100
    world.links, world.listening_since = {}, world.now

    world.wait(59)
    assert [pod.deleting for pod in world.pods.values()] == [False] * 3
    world.wait(2)
    assert all(pod.deleting for pod in world.pods.values())


def test_ttl_deletes_the_job_when_it_is_due():
    world = World.training(runPolicy={"ttlSecondsAfterFinished": 100})
    world.finish()

    world.wait(99)
    assert not world.job_deleted
    world.wait(2)
    assert world.job_deleted


def test_an_invalid_template_fails_a_new_job_but_not_one_that_has_trained():
    new, old = World(), World.training()
    for world in (new, old):
        world.template_error = 'unknown field "spec.template.spec.volume"'
        world.settle()

    assert (new.status.conditions[-1].reason, old.status.phase) == ("InvalidTemplate", "Running")


def test_goodput_counts_waiting_and_redone_steps_as_loss():
    world = World.training()
    world.step(40)
    world.save()
    world.step(20)
    world.crash()
    world.wait(10)
    world.step(20)
    world.finish()

    assert (world.status.step, world.status.goodput) == (70, pytest.approx(70 / 100, abs=0.001))


def test_goodput_counts_slow_steps_as_loss():
    world = World.training()
    world.step(290)
    world.step(300, seconds=2.0)
    world.finish()

    assert world.status.goodput == pytest.approx(600 / 900, abs=0.001)


def test_steps_are_written_at_a_fixed_pace():
    world = World.training()
    writes = world.writes

    world.step(1000, seconds=0.01)

    assert world.writes - writes == 2


def test_what_was_known_of_the_command_is_forgotten_when_the_template_changes():
    world = World.training(reaches_torchrun=True)
    world.finish()
    world.spec["suspend"] = True
    world.settle()

    world.spec.update(suspend=False, template={**TEMPLATE, "metadata": {"labels": {"new": "yes"}}})
    world.settle()

    assert (world.status.reaches_torchrun, world.status.stages_done, world.status.phase) == (False, 0, "Pending")


def test_an_evicted_pod_may_finish_its_upload():
    world = World.training(reaches_torchrun=True)
    world.finish()
    pods = list(world.pods.values())
    world.delete(pods[0])
    world.wait(60)
    assert (len(world.pods), world.orders[pods[0].uid].leave) == (3, False)

    for pod in pods:
        world.report(pod, done=True)
    world.settle()

    assert world.status.phase == "Succeeded"


def test_an_extra_pod_that_fails_is_tried_again_and_never_counted():
    world = World.training(reaches_torchrun=True, runPolicy={"backoffLimit": 0})
    world.spec["replicas"] = 4
    world.settle()
    first = world.pod(3)
    world.end(first, 1, "InitContainerError")
    world.wait(6)
    assert world.pod(3).uid != first.uid
    assert "PodFailed" in world.reasons()

    world.end(world.pod(3), 1, "InitContainerError")
    world.finish()

    assert (world.status.phase, world.status.incidents) == ("Running", [])


def test_ranks_that_never_end_their_save_after_the_deadline_are_killed():
    world = World.training(runPolicy={"activeDeadlineSeconds": 60, "cleanPodPolicy": "None"})

    world.wait(200)
    assert len(world.running()) == 3
    world.wait(3600)

    assert world.running() == []
