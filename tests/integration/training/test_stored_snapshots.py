"""Snapshots that pods write to the checkpoint volume as they go, and resuming from those in new pods."""

import os
import shutil
from functools import partial

import pytest

from tests.integration.training.ranks import run, succeed
from tests.integration.training.scripts import checkpoints_in
from tests.integration.training.test_resuming import outcome
from tests.integration.training.test_snapshots import (
    crash,
    die_once_copied,
    in_pods,
    save_at,
    undisturbed,  # noqa: F401
)
from trainer_sidecar.checkpoint.commit import CheckpointFolder
from trainer_sidecar.checkpoint.memory import flush
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.rank import Resumed
from trainer_sidecar.protocol.snapshot_memory import ShmStore


def flush_and_delete_pods(root, pods, lost=""):
    """Flush `pods` in turn, and delete them and the `lost` ones. Return the complete step that each flush reports."""
    steps = []
    for pod in pods:
        shm = ShmStore(SnapshotConfig(str(root / pod), "node"), root / "checkpoints")
        steps.append(
            flush.write_shards(shm.path, shm.copies(), CheckpointFolder(root / "checkpoints"), lambda length: None)
        )
    for pod in pods + lost:
        shutil.rmtree(root / pod)
    return steps


def stored_snapshot_files(root):
    return sorted(CheckpointFolder(root / "checkpoints").snapshots_path.glob("*"))


def crash_after_a_save(root, **arguments):
    """Step 3 is saved, and the pods have snapshots of steps 7 and 8."""
    crash(root, during_step=partial(save_at, 3, partial(die_once_copied, root, 8, 6)), **arguments)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_new_pods_resume_from_what_two_of_three_wrote_and_change_no_bit(tmp_path, undisturbed, parallel):  # noqa: F811
    crash_after_a_save(tmp_path, parallel=parallel)
    assert flush_and_delete_pods(tmp_path, "ac", lost="b") == [None, 8]

    resumed = succeed(in_pods, root=tmp_path, pods="xyz", parallel=parallel)

    assert [(each.step, each.stored_step) for each in resumed.supervisor.of(Resumed)] == [(8, 3)]
    assert outcome(resumed) == undisturbed[parallel]
    assert stored_snapshot_files(tmp_path) == []


def test_shards_in_memory_and_on_the_volume_make_one_snapshot(tmp_path, undisturbed):  # noqa: F811
    crash(tmp_path)
    assert flush_and_delete_pods(tmp_path, "a", lost="b") == [None]

    resumed = succeed(in_pods, root=tmp_path, pods="xyc")

    assert (resumed.results[0]["first_step"], outcome(resumed)) == (8, undisturbed["ddp"])


def test_one_pod_of_fewer_ranks_resumes_ddp_from_the_volume(tmp_path):
    crash(tmp_path)
    flush_and_delete_pods(tmp_path, "abc")

    smaller = succeed(in_pods, size=2, root=tmp_path, pods="xx", steps=8)

    reference = succeed(in_pods, root=tmp_path / "reference", steps=8).results[0]
    assert [(each["first_step"], each["weights"]) for each in smaller.results] == [(8, reference["weights"])] * 2


def delete_the_checkpoint(root):
    shutil.rmtree(root / "checkpoints" / checkpoints_in(root / "checkpoints")[-1])


def damage_rank_0(root):
    for path in stored_snapshot_files(root):
        if "-00000." in path.name:
            os.truncate(path, 200)


def save_twice(root, training):
    save_at(3, partial(save_at, 5, partial(die_once_copied, root, 8, 6)), training)


@pytest.mark.parametrize(("change", "first_step"), [(delete_the_checkpoint, 3), (damage_rank_0, 5)])
def test_a_snapshot_is_not_used_if_damaged_or_if_its_checkpoint_is_gone(tmp_path, undisturbed, change, first_step):  # noqa: F811
    crash(tmp_path, during_step=partial(save_twice, tmp_path))
    flush_and_delete_pods(tmp_path, "abc")
    change(tmp_path)

    resumed = succeed(in_pods, root=tmp_path, pods="xyz")

    assert (resumed.results[0]["first_step"], outcome(resumed)) == (first_step, undisturbed["ddp"])


def fail(training):
    raise ValueError("bad batch")


def as_job(uid):
    os.environ.update({constants.JOB_ENV: "team/job", constants.JOB_UID_ENV: uid})


def test_a_job_resumes_from_a_stored_snapshot_twice_at_most_for_each_uid(tmp_path):
    crash_after_a_save(tmp_path)
    flush_and_delete_pods(tmp_path, "abc")

    starts = []
    for uid, pods in (("one", "def"), ("one", "ghi"), ("one", "jkl"), ("two", "mno")):
        attempt = run(in_pods, root=tmp_path, pods=pods, before=partial(as_job, uid), during_step=fail)
        starts.append(attempt.supervisor.of(Resumed)[0].step)

    assert starts == [8, 8, 3, 8]
