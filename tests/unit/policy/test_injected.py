"""Injected pods. The simulation's own job supplies their reports."""

from dataclasses import replace

import pytest

from rtj.cluster.injected import InjectedPod, owner_of
from rtj.cluster.jobs import Owner
from rtj.policy.injected import InjectedGroupState, as_job, decide_for_group
from tests.unit.policy.timed import TimedSimulation
from trainer_sidecar.protocol.timings import RankTimings, Timings

OWNER = Owner("batch/v1", "Job", "theirs", "uid")


class InjectedSimulation(TimedSimulation):
    """Once `record` is set, nothing but the policy for injected pods runs."""

    record = None

    @classmethod
    def watched(cls, **injected):
        sim = cls.training()
        sim.injected, sim.record, sim.events, sim.evicted = injected, InjectedGroupState(), [], []
        for pod in sim.running():
            sim.heartbeat(pod)
            sim.report_run(pod, timings=Timings(0, 0, (RankTimings(pod.node_rank, 5, 1.0, 1.0, {}),)))
        sim.rounds(4)
        return sim

    def reconcile_once(self, killed_after_status=False):
        if self.record is None:
            return super().reconcile_once()
        injected_pods = [InjectedPod(pod, OWNER, {}, **self.injected) for pod in self.pods.values()]
        observed = replace(self.observed(), job=as_job(injected_pods[0], OWNER, self.record, {}))
        outcome = decide_for_group(observed, injected_pods, self.record)
        self.record, self.desired, self.requeue_time = (
            outcome.record,
            outcome.decision.desired_states,
            outcome.decision.requeue_time,
        )
        self.events += outcome.decision.events + [each for each in outcome.ongoing_events if each not in self.events]
        if outcome.evict:
            self.evicted.append(outcome.evict.name)
            self.record.evictions[outcome.evict.node] = self.now
        return False

    def told_to_stop(self):
        return [desired.attempt is not None for desired in self.desired.values()] if self.record else []


@pytest.mark.parametrize("evicts", [False, True])
def test_a_straggler_is_reported_and_evicted_only_on_request(evicts):
    sim = InjectedSimulation.watched(evicts_stragglers=evicts)
    assert (sim.events, sim.record.status.replicas) == ([], 3)

    sim.slow[sim.pod(1).node] = 2
    sim.rounds(8)

    assert sim.reasons() == ["StragglerFound"]
    assert sim.evicted == [sim.pod(1).name] * evicts
    assert [bool(sim.desired[sim.pod(rank).uid].scores) for rank in range(3)] == [True, False, False]


def test_a_hang_is_reported_once_and_so_is_its_end():
    sim = InjectedSimulation.watched()

    sim.stall(590, culprit=2)
    assert (sim.reasons(), sim.record.is_hung) == (["Stalled"], False)
    sim.stall(120, culprit=2, states={2: {"blocked_seconds": float}})
    assert (sim.reasons()[-1], sim.record.is_hung) == ("Hang", True)
    assert all("Rank 2" in event.message for event in sim.events)
    for pod in sim.running():
        sim.heartbeat(pod, steps=11)
    sim.reconcile()

    assert sim.reasons() == ["Stalled", "Hang", "HangEnded"]
    assert not any(sim.told_to_stop())


def test_a_notice_asks_every_pod_for_one_save():
    sim = InjectedSimulation.watched()

    sim.taint(sim.pod(0))
    sim.reconcile()
    [request] = {desired.checkpointing.request for desired in sim.desired.values()}
    sim.wait(30)

    assert request
    assert {desired.checkpointing.request for desired in sim.desired.values()} == {request}
    assert sim.reasons() == ["NodeNotice"]


def test_pods_that_train_apart_are_not_compared():
    sim = InjectedSimulation.watched(evicts_stragglers=True)
    sim.report_run(sim.pod(1), timings=sim.run(sim.pod(0)).timings)

    sim.slow[sim.pod(2).node] = 2
    sim.rounds(8)

    assert (sim.reasons(), sim.evicted) == (["SeparateRuns"], [])


def test_a_pod_that_never_reports_is_said_to_be_unwatched():
    sim = InjectedSimulation.watched()

    del sim.links[sim.pod(2).uid]
    sim.wait(100)

    assert sim.reasons() == ["NotWatched"]


@pytest.mark.parametrize("kind", ["Job", "StatefulSet", "PyTorchJob"])
def test_pods_are_grouped_by_their_controller_or_their_jobset(kind):
    owner = {"apiVersion": "a/v1", "kind": kind, "name": "own", "uid": "1"}
    metadata = {"name": "pod", "uid": "2", "ownerReferences": [owner | {"uid": "0"}, owner | {"controller": True}]}

    assert owner_of(metadata) == Owner("a/v1", kind, "own", "1")
    assert owner_of(metadata | {"labels": {"jobset.sigs.k8s.io/jobset-name": "set"}}).kind == "JobSet"
    assert owner_of(metadata | {"ownerReferences": None}) == Owner("v1", "Pod", "pod", "2")
