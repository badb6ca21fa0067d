"""Injected pods. The simulation's own job supplies their reports."""

from dataclasses import replace

import pytest

from rtj.cluster.injected import InjectedPod, owner_of
from rtj.cluster.jobs import Owner
from rtj.policy.injected import InjectedGroupState, as_job, decide_for_group
from tests.unit.policy.timed import TimedWorld
from trainer_sidecar.protocol.timings import RankTimings, Timings

OWNER = Owner("batch/v1", "Job", "theirs", "uid")


class GuestWorld(TimedWorld):
    """Once `record` is set, nothing but the policy for injected pods runs."""

    record = None

    @classmethod
    def watched(cls, **injected):
        world = cls.training()
        world.injected, world.record, world.events, world.evicted = injected, InjectedGroupState(), [], []
        for pod in world.running():
            world.heartbeat(pod)
            world.report_run(pod, timings=Timings(0, 0, (RankTimings(pod.node_rank, 5, 1.0, 1.0, {}),)))
        world.rounds(4)
        return world

    def run_pass(self, killed_after_status=False):
        if self.record is None:
            return super().run_pass()
        injected_pods = [InjectedPod(pod, OWNER, {}, **self.injected) for pod in self.pods.values()]
        observed = replace(self.observed(), job=as_job(injected_pods[0], OWNER, self.record, {}))
        outcome = decide_for_group(observed, injected_pods, self.record)
        self.record, self.orders, self.requeue_time = (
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
        return [orders.attempt is not None for orders in self.orders.values()] if self.record else []


@pytest.mark.parametrize("evicts", [False, True])
def test_a_straggler_is_reported_and_evicted_only_on_request(evicts):
    world = GuestWorld.watched(evicts_stragglers=evicts)
    assert (world.events, world.record.status.replicas) == ([], 3)

    world.slow[world.pod(1).node] = 2
    world.rounds(8)

    assert world.reasons() == ["StragglerFound"]
    assert world.evicted == [world.pod(1).name] * evicts
    assert [bool(world.orders[world.pod(rank).uid].scores) for rank in range(3)] == [True, False, False]


def test_a_hang_is_reported_once_and_so_is_its_end():
    world = GuestWorld.watched()

    world.stall(590, culprit=2)
    assert (world.reasons(), world.record.is_hung) == (["Stalled"], False)
    world.stall(120, culprit=2, states={2: {"blocked_seconds": float}})
    assert (world.reasons()[-1], world.record.is_hung) == ("Hang", True)
    assert all("Rank 2" in event.message for event in world.events)
    for pod in world.running():
        world.heartbeat(pod, steps=11)
    world.settle()

    assert world.reasons() == ["Stalled", "Hang", "HangEnded"]
    assert not any(world.told_to_stop())


def test_a_notice_asks_every_pod_for_one_save():
    world = GuestWorld.watched()

    world.taint(world.pod(0))
    world.settle()
    [request] = {orders.checkpointing.request for orders in world.orders.values()}
    world.wait(30)

    assert request
    assert {orders.checkpointing.request for orders in world.orders.values()} == {request}
    assert world.reasons() == ["NodeNotice"]


def test_pods_that_train_apart_are_not_compared():
    world = GuestWorld.watched(evicts_stragglers=True)
    world.report_run(world.pod(1), timings=world.run(world.pod(0)).timings)

    world.slow[world.pod(2).node] = 2
    world.rounds(8)

    assert (world.reasons(), world.evicted) == (["SeparateRuns"], [])


def test_a_pod_that_never_reports_is_said_to_be_unwatched():
    world = GuestWorld.watched()

    del world.links[world.pod(2).uid]
    world.wait(100)

    assert world.reasons() == ["NotWatched"]


@pytest.mark.parametrize("kind", ["Job", "StatefulSet", "PyTorchJob"])
def test_pods_are_grouped_by_their_controller_or_their_jobset(kind):
    owner = {"apiVersion": "a/v1", "kind": kind, "name": "own", "uid": "1"}
    metadata = {"name": "pod", "uid": "2", "ownerReferences": [owner | {"uid": "0"}, owner | {"controller": True}]}

    assert owner_of(metadata) == Owner("a/v1", kind, "own", "1")
    assert owner_of(metadata | {"labels": {"jobset.sigs.k8s.io/jobset-name": "set"}}).kind == "JobSet"
    assert owner_of(metadata | {"ownerReferences": None}) == Owner("v1", "Pod", "pod", "2")
