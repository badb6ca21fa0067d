"""Resuming from memory. A rank's pod is a folder, and its node is lost when that is deleted."""

import os
import shutil
import signal
from functools import partial

import pytest
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.integration.training import scripts
from tests.integration.training.ranks import Attempt, succeed
from tests.integration.training.scripts import checkpoints_in, signal_at, train
from tests.integration.training.test_resuming import outcome
from tests.waiting import wait_for
from trainer_sidecar.checkpoint.memory import planning
from trainer_sidecar.protocol import constants, snapshot_slots
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.rank import Resumed, SnapshotInterval
from trainer_sidecar.protocol.wire import encode

STEPS = 14


def in_pods(root, pods="abc", limit_bytes=None, **arguments):
    """Train with rank N in the pod `pods[N]`. Every step has a snapshot, so that no result depends on timing."""
    pod = pods[dist.get_rank()]
    config = SnapshotConfig(str(root / pod), f"node-{pod}", limit_bytes=limit_bytes)
    os.environ[constants.SNAPSHOTS_ENV] = encode(config).decode()
    planning.interval_steps = lambda *_: 1
    return train(root / "checkpoints", **{"steps": STEPS, **arguments})


def copies_in(root):
    return [copy for path in root.glob("?/*/*") if (copy := snapshot_slots.read_copy(path))]


def die_once_copied(root, step, copies, training):
    if training.step == step and dist.get_rank() == 1:
        wait_for(lambda: sum(each.header.snapshot_id.step == step for each in copies_in(root)) >= copies, "the copies")
        os.kill(os.getpid(), signal.SIGKILL)


def crash(root, after=8, copies=6, size=3, backend="gloo", **arguments):
    """Kill rank 1 once the pods have `copies` shards of the step `after`, and then the rest, as a supervisor does."""
    arguments = {"root": root, "during_step": partial(die_once_copied, root, after, copies), **arguments}
    with Attempt(in_pods, size, arguments, backend) as attempt:
        attempt.processes[1].join()
    assert attempt.exit_codes[1] == -signal.SIGKILL, attempt.errors
    return attempt


@pytest.fixture(scope="module")
def undisturbed():
    return {
        parallel: outcome(succeed(train, path=None, steps=STEPS, parallel=parallel)) for parallel in ("ddp", "fsdp")
    }


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_kill_and_then_a_lost_node_cost_a_step_each_and_change_no_bit(tmp_path, undisturbed, parallel):
    crash(tmp_path, after=4, parallel=parallel)
    second = crash(tmp_path, after=8, parallel=parallel)
    shutil.rmtree(tmp_path / "b")
    assert checkpoints_in(tmp_path / "checkpoints") == []

    last = succeed(in_pods, root=tmp_path, pods="cda", parallel=parallel)

    resumed = [each.supervisor.of(Resumed)[0] for each in (second, last)]
    assert [(each.step, each.stored_step) for each in resumed] == [(4, 0), (8, 0)]
    assert outcome(last) == undisturbed[parallel]
    assert list(tmp_path.glob("?/*/*")) == []


def die_within_the_update(step):
    def hook(optimizer, *_):
        if dist.get_rank() == 1 and next(iter(optimizer.state.values()))["step"] == step:
            optimizer.param_groups[0]["params"][0].data.fill_(float("nan"))
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(hook)


def test_a_state_that_is_torn_within_an_update_is_never_used(tmp_path, undisturbed):
    crash(tmp_path, during_step=None, before=partial(die_within_the_update, 7))

    resumed = succeed(in_pods, root=tmp_path)

    assert resumed.results[0]["first_step"] in (5, 6)
    assert outcome(resumed) == undisturbed["ddp"]


def test_ddp_ranks_divide_the_state_and_resume_on_fewer_ranks_that_share_a_pod(tmp_path):
    width = 300
    crash(tmp_path, size=4, pods="aabb", copies=8, width=width)
    shards = {each.header.rank: each.header.length for each in copies_in(tmp_path)}
    shutil.rmtree(tmp_path / "a")

    smaller = succeed(in_pods, size=2, root=tmp_path, pods="bb", width=width, steps=8)

    whole = 3 * 4 * width**2  # the weights, and Adam's two moments
    assert whole < sum(shards.values()) < 1.3 * whole
    assert [each["weights"] for each in smaller.results] == [
        succeed(train, size=4, path=None, steps=8, width=width).results[0]["weights"]
    ] * 2


def damage_copies(root, step, rank, pods):
    for path in root.glob(f"[{pods}]/*/*"):
        if (copy := snapshot_slots.read_copy(path)) and (copy.header.snapshot_id.step, copy.header.rank) == (
            step,
            rank,
        ):
            with path.open("r+b") as file:
                file.seek(200)
                file.write(b"damaged")


def save_at(step, then, training):
    if training.step + 1 == step:
        training.save()
    then(training)


@pytest.mark.parametrize(("damaged", "first_step"), [("a", 8), ("abc", 3)], ids=["the peer's", "storage"])
def test_a_damaged_copy_is_replaced_by_the_next_nearest(tmp_path, undisturbed, damaged, first_step):
    crash(tmp_path, during_step=partial(save_at, 3, partial(die_once_copied, tmp_path, 8, 6)))
    for step in (7, 8):
        damage_copies(tmp_path, step, 0, damaged)

    resumed = succeed(in_pods, root=tmp_path)

    assert resumed.results[0]["first_step"] == first_step
    assert "checksum" in resumed.supervisor.notes("SnapshotSkipped")[0]
    assert outcome(resumed) == undisturbed["ddp"]


class UserClass:
    pass


def add_a_users_object_to_the_state():
    state_dict = scripts.History.state_dict
    scripts.History.state_dict = lambda history: {**state_dict(history), "extra": UserClass()}


def test_an_object_of_the_users_comes_back_from_its_own_pod_and_else_from_storage(tmp_path, undisturbed):
    saving = partial(save_at, 2, partial(die_once_copied, tmp_path, 4, 6))
    first = crash(tmp_path, during_step=saving, before=add_a_users_object_to_the_state)
    second = crash(tmp_path, after=8, before=add_a_users_object_to_the_state)
    shutil.rmtree(tmp_path / "b")

    last = succeed(in_pods, root=tmp_path, pods="adc", before=add_a_users_object_to_the_state)

    assert [each.supervisor.of(Resumed)[0].step for each in (second, last)] == [4, 2]
    for note in (first.supervisor.notes("SnapshotsNotShared")[0], last.supervisor.notes("SnapshotSkipped")[0]):
        assert f"'history' holds a {__name__}.UserClass" in note
    assert outcome(last) == undisturbed["ddp"]


def test_a_snapshot_that_the_ranks_fail_from_twice_is_given_up(tmp_path):
    crash(tmp_path)

    tries = [crash(tmp_path, during_step=die_at_once) for _ in range(3)]

    assert [each.supervisor.of(Resumed)[0].step for each in tries] == [8, 8, 0]


def die_at_once(training):
    signal_at(training.step + 1, 1, training, signal.SIGKILL)


def test_snapshots_that_do_not_fit_are_reported_and_turned_off_on_all_ranks(tmp_path, undisturbed):
    attempt = succeed(in_pods, root=tmp_path, limit_bytes=100_000, during_step=wait_for_consensus_on_no_snapshots)

    assert "may take 0.1 MiB. Give the trainer more memory" in attempt.supervisor.notes("SnapshotsOff")[0]
    assert attempt.supervisor.of(SnapshotInterval)[-1] == SnapshotInterval(None)
    assert outcome(attempt) == undisturbed["ddp"]


def wait_for_consensus_on_no_snapshots(training):
    if training.step == 10:
        consensus = training._session.membership.consensus
        wait_for(
            lambda: planning.NEVER in (consensus.snapshot_interval, *consensus._intervals.values()), "the consensus"
        )


def give_rank_2_a_longer_interval():
    planning.interval_steps = lambda *_: 4 if dist.get_rank() == 2 else 1


def test_all_ranks_keep_the_interval_of_the_one_that_can_afford_least(tmp_path):
    crashed = crash(tmp_path, after=24, steps=99, before=give_rank_2_a_longer_interval)

    assert crashed.supervisor.of(SnapshotInterval)[-1] == SnapshotInterval(4)
    assert {each.header.snapshot_id.step for each in copies_in(tmp_path)} == {20, 24}
