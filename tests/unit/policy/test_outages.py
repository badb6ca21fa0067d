"""Faults that a restart in place does not fix at once, and evictions that the job causes itself."""

import pytest

from rtj.cluster.signals import NodeSignal, SignalKind
from tests.unit.policy.simulation import Simulation

DEAD_MOUNT = "OSError: [Errno 107] Transport endpoint is not connected: '/data/shard-3'"
TOO_MUCH = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi."


def run_with(sim, is_broken, seconds=300):
    """Ranks fail after 2 s in the pods that `is_broken` names. If there are none, they step."""
    end = sim.now + seconds
    while sim.now < end and not sim.status.is_over:
        sim.warm_up()
        sim.wait(2)
        if broken := [pod for pod in sim.running() if is_broken(pod)]:
            sim.exit(broken[0], 1, DEAD_MOUNT)
            sim.reconcile()
        else:
            sim.step()


@pytest.mark.parametrize("replicas", [1, 3])
def test_an_outage_of_a_minute_does_not_use_up_the_retries(replicas):
    sim = Simulation.training(replicas=replicas)
    end = sim.now + 60

    run_with(sim, lambda pod: sim.now < end, seconds=100)

    assert (sim.status.phase, sim.status.restarts_counted) == ("Running", 3)


def test_a_dead_mount_gets_a_new_pod_at_the_second_restart_and_blames_no_node():
    sim = Simulation.training()
    old, others = sim.pod(1), {sim.pod(0).uid, sim.pod(2).uid}

    run_with(sim, lambda pod: pod.uid == old.uid, seconds=30)

    assert [each.action for each in sim.status.incidents] == ["Restart", "Replace"]
    assert (sim.status.phase, sim.status.strikes) == ("Running", [])
    assert others < {pod.uid for pod in sim.running()}


def test_the_pod_with_the_only_snapshot_is_replaced_only_for_the_last_retry():
    sim = Simulation.training(replicas=1)
    old = sim.pod(0)
    sim._advance(old, snapshot_steps=1)
    sim.step(10)

    run_with(sim, lambda pod: pod.uid == old.uid, seconds=100)

    assert [each.action for each in sim.status.incidents] == ["Restart", "Restart", "Replace"]
    assert sim.status.phase == "Running"


def test_an_error_that_always_comes_fails_the_job_in_under_two_minutes():
    sim = Simulation.training()
    start = sim.now

    run_with(sim, lambda pod: True)

    assert sim.status.conditions[-1].reason == "BackoffLimitExceeded" and sim.now - start < 120


def evict(sim, message, signals=(), is_quick=False):
    pod = sim.pod(1)
    sim.report(pod, leaving=True)
    sim.reconcile()
    if not is_quick:
        sim.wait(2)
        sim.save_and_stop()
        sim.reconcile()
    sim.change_pod(pod, signals=(*signals, NodeSignal(SignalKind.POD_REASON, "Evicted", text=message)))
    sim.end(pod, 143, "Evicted", message)
    sim.wait(10)
    sim.pods.pop(pod.uid, None)
    sim.wait(70)
    sim.warm_up()


@pytest.mark.parametrize("is_quick", [False, True])
def test_an_eviction_for_the_pods_own_limit_is_counted_in_the_kubelets_words(is_quick):
    sim = Simulation.training()

    for _ in range(4):
        assert not sim.status.is_over
        evict(sim, TOO_MUCH, is_quick=is_quick)
        sim.step()

    assert (sim.kinds(), sim.status.conditions[-1].reason) == (["Crash"] * 4, "BackoffLimitExceeded")
    assert TOO_MUCH in sim.status.conditions[-1].message


def test_evictions_under_pressure_are_free_until_they_keep_the_job_from_getting_anywhere():
    sim, words = Simulation.training(), "The node was low on resource: memory."
    pressure = [NodeSignal(SignalKind.POD_CONDITION, "DisruptionTarget", "TerminationByKubelet")]

    evict(sim, words, pressure, is_quick=True)
    assert (sim.kinds(), sim.status.restarts_counted) == (["Preemption"], 0)
    assert words in sim.status.incidents[0].message

    for _ in range(20):
        if not sim.status.is_over:
            evict(sim, words, pressure, is_quick=True)
    assert sim.status.conditions[-1].reason == "BackoffLimitExceeded"


@pytest.mark.parametrize(("error", "goes_off"), [("MemoryError", True), ("CUDA out of memory", False)])
def test_snapshots_go_off_when_a_pod_runs_out_of_memory_and_that_restart_is_free(error, goes_off):
    sim = Simulation.training()
    sim._advance(sim.pod(0), snapshot_steps=5)

    for _ in range(2):
        sim.step(10)
        sim.exit(sim.pod(1), 1, error)
        sim.reconcile()

    assert [each.counted for each in sim.status.incidents] == [not goes_off, True]
    assert {sim.desired[pod.uid].snapshots.limit_bytes for pod in sim.running()} == {0 if goes_off else None}


def test_snapshots_are_told_what_the_pod_asked_for():
    trainer = {"name": "trainer", "resources": {"requests": {"memory": "1Gi"}, "limits": {"memory": "2Gi"}}}
    sim = Simulation.training(template={"spec": {"containers": [trainer]}})

    assert sim.desired[sim.pod(0).uid].snapshots.request_bytes == 2**30


def test_a_later_preemption_does_not_refund_a_kill_that_the_job_has_trained_on_from():
    sim = Simulation.training()
    sim.crash(1)
    sim.step(40)

    sim.taint(sim.pod(1))
    sim.wait(10)

    assert (sim.kinds(), sim.status.restarts_counted) == (["Crash", "Preemption"], 1)
