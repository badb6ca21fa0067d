import errno
import shutil
from pathlib import Path

import pytest

from trainer_sidecar.checkpoint import newest_checkpoint
from trainer_sidecar.checkpoint.commit import CheckpointFolder, lineage
from trainer_sidecar.checkpoint.manifest import Manifest
from trainer_sidecar.errors import SaveError


def started(path):
    folder = CheckpointFolder(path)
    folder.take_over(lineage(folder.claim_and_list()))
    return folder


def save(folder, step, keep=9):
    checkpoint = folder.begin(step)
    folder.commit(checkpoint, Manifest(step, 1, ()))
    folder.prune(keep)
    return folder.path_of(checkpoint)


def test_fencing_tokens_continue_from_whatever_the_folder_holds(tmp_path):
    save(started(tmp_path), 1)
    started(tmp_path)
    assert save(started(tmp_path), 2).name == "epoch-000003-step-000000002"
    shutil.rmtree(tmp_path / "epochs")
    assert save(started(tmp_path), 3).name == "epoch-000004-step-000000003"


def test_a_checkpoint_that_a_new_start_is_reading_is_not_pruned(tmp_path):
    old = started(tmp_path)
    being_read = save(old, 1)
    new = CheckpointFolder(tmp_path)
    inherits = lineage(new.claim_and_list())
    save(old, 2, keep=1)
    new.take_over(inherits)
    assert newest_checkpoint(tmp_path) == being_read


def test_a_save_that_was_begun_before_the_new_start_cannot_commit(tmp_path):
    old = started(tmp_path)
    checkpoint = old.begin(5)
    started(tmp_path)
    with pytest.raises(SaveError, match="taken over"):
        old.commit(checkpoint, Manifest(5, 1, ()))


def test_a_start_that_fails_does_not_disturb_the_running_one(tmp_path):
    running = started(tmp_path)
    pruned = save(running, 1)
    failing = CheckpointFolder(tmp_path)
    failing.claim_and_list()
    failing.release_claim()
    assert save(running, 2, keep=1) == newest_checkpoint(tmp_path)
    assert not pruned.exists()


def test_a_damaged_pin_loses_no_checkpoint(tmp_path):
    saved = save(started(tmp_path), 1)
    started(tmp_path)
    (tmp_path / "epochs/000002.pin").write_text("{")
    assert newest_checkpoint(tmp_path) == saved


def test_pruning_leaves_other_files_alone(tmp_path):
    (tmp_path / "epoch-notes").mkdir()
    folder = started(tmp_path)
    for step in (1, 2):
        save(folder, step, keep=1)
    assert {child.name for child in tmp_path.iterdir()} == {"epoch-notes", "epochs", "epoch-000001-step-000000002"}


def test_a_volume_without_rename_works(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(Path, "rename", refuse)
    saved = save(started(tmp_path), 1)
    assert newest_checkpoint(tmp_path) == saved
    assert [file.name for file in saved.iterdir()] == ["manifest.json"]


def test_a_folder_without_checkpoints_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no intact checkpoint"):
        newest_checkpoint(tmp_path)
