"""Training after snapshots end: for lack of memory, by the job's settings, or because a `state_dict` fails."""

import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.integration.training import scripts
from tests.integration.training.ranks import Attempt, succeed
from tests.integration.training.scripts import train
from tests.integration.training.test_resuming import outcome
from tests.integration.training.test_snapshots import STEPS, copies_in, crash, in_pods
from tests.waiting import wait_for
from trainer_sidecar.checkpoint.memory import planning, writer
from trainer_sidecar.protocol import snapshot_slots
from trainer_sidecar.protocol.rank import Resumed, Saved, SnapshotInterval


@pytest.fixture(scope="module")
def undisturbed():
    return outcome(succeed(train, size=2, path=None, steps=STEPS))


def vote_in_step_6_and_die_in_step_9(training):
    if training.step + 1 == 6:  # rank 1 asks for no save, so it could otherwise finish the step before it has voted
        wait_for(lambda: training._session.membership.consensus._decisions, "the consensus")
    if training.step + 1 == 9:
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


def test_after_an_oom_ranks_resume_from_memory_free_it_and_save(tmp_path, undisturbed):
    crash(tmp_path, after=4, copies=4, size=2)

    arguments = {"root": tmp_path, "pods": "ac", "limit_bytes": 0, "during_step": vote_in_step_6_and_die_in_step_9}
    with Attempt(in_pods, 2, arguments) as second:
        second.wait()

    assert second.supervisor.of(Resumed)[0].step == 4
    assert second.supervisor.of(SnapshotInterval) == [SnapshotInterval(None)]
    assert ([each.step for each in second.supervisor.of(Saved)], list(tmp_path.glob("[ac]/*/*"))) == ([6], [])
    assert outcome(succeed(in_pods, size=2, root=tmp_path, pods="ac", limit_bytes=0)) == undisturbed


def free_a_pod(root, training):
    """Free the slots of pod `a` as its supervisor would, and wait until all ranks have turned snapshots off."""
    writer._POLL_SECONDS = 0.0
    if training.step == 3 and dist.get_rank() == 0:
        snapshot_slots.set_marker(root / "a", snapshot_slots.FREED)
        wait_for(
            lambda: not [snapshot_slots.free_slot(path) for path in snapshot_slots.slots_in(root / "a")], "the slots"
        )
    if training.step == 7:
        consensus = training._session.membership.consensus
        wait_for(
            lambda: planning.NEVER in (consensus.snapshot_interval, *consensus._intervals.values()), "the consensus"
        )
    if training.step == STEPS - 1:
        wait_for(lambda: not copies_in(root), "the other pod to free its own")


def test_when_one_pod_gives_its_memory_back_all_ranks_save_and_train_on(tmp_path, undisturbed):
    attempt = succeed(in_pods, size=2, root=tmp_path, during_step=partial(free_a_pod, tmp_path))

    assert attempt.supervisor.of(SnapshotInterval)[-1] == SnapshotInterval(None)
    assert [each.step < STEPS for each in attempt.supervisor.of(Saved)] == [True, False]
    assert attempt.supervisor.notes("SnapshotsOff") == []
    assert outcome(attempt) == undisturbed


def gather_and_fail(step, ranks, after):
    """Give `state_dict` two collective calls. In the snapshot of `step`, it fails on `ranks` once `after` are made."""
    state_dict, take, taken = scripts.History.state_dict, writer.SnapshotWriter.take, []

    def take_and_record_step(self, fencing_token, number, *arguments):
        taken[:] = [number]
        take(self, fencing_token, number, *arguments)
        taken.clear()

    def gathering(history):
        for calls in range(3):
            if (taken, calls) == ([step], after) and dist.get_rank() in ranks:
                raise ValueError("no memory for the gather")
            if taken and calls < 2:
                dist.all_reduce(torch.ones(1))
        return state_dict(history)

    scripts.History.state_dict, writer.SnapshotWriter.take = gathering, take_and_record_step


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_a_state_dict_that_fails_between_its_collectives_costs_one_restart(tmp_path, undisturbed, step):
    arguments = {"root": tmp_path, "before": partial(gather_and_fail, step, [1], 1)}
    with Attempt(in_pods, 2, arguments) as first:
        first.wait()
    assert "failed between its collective calls" in first.errors[1]
    assert [(tmp_path / pod / snapshot_slots.OFF).exists() for pod in "ab"] == [False, True]

    second = succeed(in_pods, size=2, **arguments)

    assert second.supervisor.of(Resumed)[0].step == step - 1
    assert outcome(second) == undisturbed


@pytest.mark.parametrize(("step", "ranks", "after"), [(1, [0, 1], 1), (4, [1], 2)], ids=["on all", "after both"])
def test_a_state_dict_that_fails_with_its_collectives_matched_only_ends_the_snapshots(
    tmp_path, undisturbed, step, ranks, after
):
    attempt = succeed(in_pods, size=2, root=tmp_path, before=partial(gather_and_fail, step, ranks, after))

    assert "no memory for the gather" in attempt.supervisor.notes("SnapshotsOff")[0]
    assert outcome(attempt) == undisturbed
