"""Saves and restores on real ranks, with storage that is full, read-only, damaged or not shared."""

import ctypes
import errno
import json
import os
import resource
import shutil
import signal
from functools import partial

import pytest
import torch.distributed as dist

from tests.integration.training.ranks import Attempt, run, succeed
from tests.integration.training.scripts import checkpoints_in, contents_of, save_every_step, train
from tests.waiting import wait_for
from trainer_sidecar.checkpoint import manifest, newest_checkpoint
from trainer_sidecar.checkpoint.commit import CheckpointFolder
from trainer_sidecar.protocol.rank import Fatal, Resumed, Saved
from trainer_sidecar.training import checkpointer


@pytest.fixture(scope="module")
def saved_once(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    succeed(train, path=path, steps=3, during_step=save_every_step)
    return path


@pytest.fixture
def saved(saved_once, tmp_path):
    """A folder with checkpoints of steps 1, 2 and 3."""
    return shutil.copytree(saved_once, tmp_path, dirs_exist_ok=True)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def die_before_committing():
    CheckpointFolder.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_a_save_that_was_killed_is_skipped_and_deleted(saved):
    assert run(train, path=saved, steps=4, before=die_before_committing).exit_codes[0] == -signal.SIGKILL
    attempt = succeed(train, path=saved, steps=5)
    assert attempt.results[0]["first_step"] == 3
    (note,) = attempt.supervisor.notes("CheckpointSkipped")
    assert "step-000000004" in note and "interrupted" in note
    assert "epoch-000002-step-000000004" not in checkpoints_in(saved)


@pytest.mark.parametrize(
    ("damage", "name"),
    [(truncate, "__1_0.distcp"), (flip_a_bit, "__2_0.distcp"), (os.unlink, ".metadata"), (truncate, "manifest.json")],
)
def test_a_damaged_checkpoint_is_skipped_by_all_ranks(saved, damage, name):
    damage(newest_checkpoint(saved) / name)
    attempt = succeed(train, path=saved, steps=4)
    assert [result["first_step"] for result in attempt.results] == [2] * 3
    (note,) = attempt.supervisor.notes("CheckpointSkipped")
    assert "step-000000003" in note and name in note


def fill_volume_in_step_4(rank, training):
    limit = 4096 if training.step == 3 and dist.get_rank() == rank else resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    training.save()


@pytest.mark.parametrize("rank", [0, 2])
def test_a_write_that_fails_on_one_rank_fails_only_that_save(saved, rank):
    before = contents_of(saved)
    attempt = succeed(train, path=saved, steps=5, keep=9, during_step=partial(fill_volume_in_step_4, rank))
    (note,) = attempt.supervisor.notes("CheckpointFailed")
    assert os.strerror(errno.EFBIG) in note and f"rank {rank}" in note
    assert [[message.step for message in attempt.supervisor.of(Saved, rank)] for rank in range(3)] == [[5]] * 3
    assert checkpoints_in(saved)[3:] == ["epoch-000002-step-000000005"]
    assert all(contents_of(saved)[name] == content for name, content in before.items() if "step-" in name)


def drop_root_capabilities():
    """Drop this thread's capabilities, with which root writes anywhere."""
    version_3_for_this_thread, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(version_3_for_this_thread, none) == 0
    checkpointer.RETRY_SECONDS = 0.1


def set_folder_modes(path, mode):
    for folder in [path, *(child for child in path.iterdir() if child.is_dir())]:
        folder.chmod(mode)


def make_writable_in_step_5(path, training):
    if training.step == 4 and dist.get_rank() == 0:
        set_folder_modes(path, 0o755)
    training.save()


def test_a_folder_that_is_read_only_from_the_start_is_restored_from_and_used_once_it_is_writable(saved):
    before = contents_of(saved)
    set_folder_modes(saved, 0o555)
    attempt = run(train, path=saved, steps=5, keep=1, before=drop_root_capabilities, during_step=save_every_step)
    assert attempt.supervisor.of(Resumed) == [Resumed(3)]
    assert all(error.startswith("SaveError: Training has ended at step 5") for error in attempt.errors)
    assert all(os.strerror(errno.EACCES) in note for note in attempt.supervisor.notes("CheckpointFailed"))
    assert attempt.supervisor.notes("CheckpointFailed") and not attempt.supervisor.of(Saved)
    assert contents_of(saved) == before
    succeed(
        train,
        path=saved,
        steps=5,
        keep=2,
        before=drop_root_capabilities,
        during_step=partial(make_writable_in_step_5, saved),
    )
    assert checkpoints_in(saved) == ["epoch-000001-step-000000003", "epoch-000002-step-000000005"]


def on_a_volume_of_its_own(path):
    return train(path / str(dist.get_rank()), 2)


def test_a_folder_that_ranks_do_not_share_is_named_as_the_cause(tmp_path):
    attempt = run(on_a_volume_of_its_own, path=tmp_path)
    assert attempt.exit_codes == [1] * 3
    (note,) = attempt.supervisor.notes("CheckpointFailed")
    assert "all ranks share" in note
    assert not list(tmp_path.glob("*/epoch-*"))


def damage_all(path):
    for checkpoint in checkpoints_in(path):
        flip_a_bit(path / checkpoint / "__0_0.distcp")


def set_a_newer_format_version(path):
    manifest = newest_checkpoint(path) / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2}))


@pytest.mark.parametrize(
    ("modify", "width", "why"),
    [
        (None, 34, "has shape [1, 34], but [1, 33]"),
        (damage_all, 33, "damaged"),
        (set_a_newer_format_version, 33, "upgrade rtj"),
    ],
)
def test_checkpoints_that_cannot_be_loaded_fail_the_job_and_stay(saved, modify, width, why):
    if modify:
        modify(saved)
    before = contents_of(saved)
    attempt = run(train, path=saved, steps=5, keep=1, width=width)
    assert attempt.exit_codes == [1] * 3
    for rank in range(3):
        (fatal,) = attempt.supervisor.of(Fatal, rank)
        assert fatal.reason == "RestoreFailed" and why in fatal.message
        assert attempt.errors[rank].startswith("RestoreError")
        assert not attempt.supervisor.of(Resumed, rank)
    assert contents_of(saved) == before


def fail_reads_on_rank_1():
    def unreadable(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    if dist.get_rank() == 1:
        manifest.verify_file = unreadable


def test_a_transient_read_error_is_neither_fatal_nor_a_reason_to_go_back(saved):
    attempt = run(train, path=saved, steps=5, before=fail_reads_on_rank_1)
    assert all(error.startswith("OSError") and os.strerror(errno.EIO) in error for error in attempt.errors)
    assert not any(attempt.supervisor.of(Fatal, rank) for rank in range(3))
    assert succeed(train, path=saved, steps=3).results[0]["first_step"] == 3


def pause_after_step_2(gate, misses_the_fence, training):
    if training.step == 2:
        wait_for(gate.exists)
        # As when its view of the volume is stale, or it checked just before the new start claimed its token.
        if misses_the_fence:
            CheckpointFolder._raise_if_superseded = lambda _: None
            CheckpointFolder._ensure_pinned = lambda _: 1
    training.save()


@pytest.mark.parametrize("misses_the_fence", [False, True])
def test_nothing_that_an_old_attempt_saves_late_is_restored(tmp_path, misses_the_fence):
    path, gate = tmp_path / "checkpoints", tmp_path / "gate"
    pause = partial(pause_after_step_2, gate, misses_the_fence)
    arguments = {"path": path, "steps": 9, "keep": 1, "during_step": pause}
    with Attempt(train, 2, arguments) as old:
        wait_for(lambda: len(old.supervisor.of(Saved)) == 2 and len(checkpoints_in(path)) == 1)
        succeed(train, path=path, steps=2)  # the new attempt resumes, and has not saved yet
        gate.touch()
        old.wait()
    assert ("epoch-000001-step-000000009" in checkpoints_in(path)) == misses_the_fence
    assert misses_the_fence or "taken over" in old.supervisor.notes("CheckpointFailed")[0]
    assert succeed(train, path=path, steps=3, keep=2).results[0]["first_step"] == 2
    assert checkpoints_in(path) == ["epoch-000001-step-000000002", "epoch-000003-step-000000003"]
