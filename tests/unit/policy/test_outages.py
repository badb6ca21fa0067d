"""Faults that a restart in place does not fix at once, and evictions that the job causes itself."""

import pytest

from rtj.cluster.signals import NodeSignal, SignalKind
from tests.unit.policy.world import World

DEAD_MOUNT = "OSError: [Errno 107] Transport endpoint is not connected: '/data/shard-3'"
TOO_MUCH = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi."


def run_with(world, is_broken, seconds=300):
    """Ranks fail after 2 s in the pods that `is_broken` names. If there are none, they step."""
    end = world.now + seconds
    while world.now < end and not world.status.is_over:
        world.warm_up()
        world.wait(2)
        if broken := [pod for pod in world.running() if is_broken(pod)]:
            world.exit(broken[0], 1, DEAD_MOUNT)
            world.settle()
        else:
            world.step()


@pytest.mark.parametrize("replicas", [1, 3])
def test_an_outage_of_a_minute_does_not_use_up_the_retries(replicas):
    world = World.training(replicas=replicas)
    end = world.now + 60

    run_with(world, lambda pod: world.now < end, seconds=100)

    assert (world.status.phase, world.status.restarts_counted) == ("Running", 3)


def test_a_dead_mount_gets_a_new_pod_at_the_second_restart_and_blames_no_node():
    world = World.training()
    old, others = world.pod(1), {world.pod(0).uid, world.pod(2).uid}

    run_with(world, lambda pod: pod.uid == old.uid, seconds=30)

    assert [each.action for each in world.status.incidents] == ["Restart", "Replace"]
    assert (world.status.phase, world.status.strikes) == ("Running", [])
    assert others < {pod.uid for pod in world.running()}


def test_the_pod_with_the_only_snapshot_is_replaced_only_for_the_last_retry():
    world = World.training(replicas=1)
    old = world.pod(0)
    world._advance(old, snapshot_steps=1)
    world.step(10)

    run_with(world, lambda pod: pod.uid == old.uid, seconds=100)

    assert [each.action for each in world.status.incidents] == ["Restart", "Restart", "Replace"]
    assert world.status.phase == "Running"


def test_an_error_that_always_comes_fails_the_job_in_under_two_minutes():
    world = World.training()
    start = world.now

    run_with(world, lambda pod: True)

    assert world.status.conditions[-1].reason == "BackoffLimitExceeded" and world.now - start < 120


def evict(world, message, signals=(), is_quick=False):
    pod = world.pod(1)
    world.report(pod, leaving=True)
    world.settle()
    if not is_quick:
        world.wait(2)
        world.save_and_stop()
        world.settle()
    world.change_pod(pod, signals=(*signals, NodeSignal(SignalKind.POD_REASON, "Evicted", text=message)))
    world.end(pod, 143, "Evicted", message)
    world.wait(10)
    world.pods.pop(pod.uid, None)
    world.wait(70)
    world.warm_up()


@pytest.mark.parametrize("is_quick", [False, True])
def test_an_eviction_for_the_pods_own_limit_is_counted_in_the_kubelets_words(is_quick):
    world = World.training()

    for _ in range(4):
        assert not world.status.is_over
        evict(world, TOO_MUCH, is_quick=is_quick)
        world.step()

    assert (world.kinds(), world.status.conditions[-1].reason) == (["Crash"] * 4, "BackoffLimitExceeded")
    assert TOO_MUCH in world.status.conditions[-1].message


def test_evictions_under_pressure_are_free_until_they_keep_the_job_from_getting_anywhere():
    world, words = World.training(), "The node was low on resource: memory."
    pressure = [NodeSignal(SignalKind.POD_CONDITION, "DisruptionTarget", "TerminationByKubelet")]

    evict(world, words, pressure, is_quick=True)
    assert (world.kinds(), world.status.restarts_counted) == (["Preemption"], 0)
    assert words in world.status.incidents[0].message

    for _ in range(20):
        if not world.status.is_over:
            evict(world, words, pressure, is_quick=True)
    assert world.status.conditions[-1].reason == "BackoffLimitExceeded"


@pytest.mark.parametrize(("error", "goes_off"), [("MemoryError", True), ("CUDA out of memory", False)])
def test_snapshots_go_off_when_a_pod_runs_out_of_memory_and_that_restart_is_free(error, goes_off):
    world = World.training()
    world._advance(world.pod(0), snapshot_steps=5)

    for _ in range(2):
        world.step(10)
        world.exit(world.pod(1), 1, error)
        world.settle()

    assert [each.counted for each in world.status.incidents] == [not goes_off, True]
    assert {world.orders[pod.uid].snapshots.limit_bytes for pod in world.running()} == {0 if goes_off else None}


def test_snapshots_are_told_what_the_pod_asked_for():
    trainer = {"name": "trainer", "resources": {"requests": {"memory": "1Gi"}, "limits": {"memory": "2Gi"}}}
    world = World.training(template={"spec": {"containers": [trainer]}})

    assert world.orders[world.pod(0).uid].snapshots.request_bytes == 2**30


def test_a_later_preemption_does_not_refund_a_kill_that_the_job_has_trained_on_from():
    world = World.training()
    world.crash(1)
    world.step(40)

    world.taint(world.pod(1))
    world.wait(10)

    assert (world.kinds(), world.status.restarts_counted) == (["Crash", "Preemption"], 1)
