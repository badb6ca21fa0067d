"""Which checkpoints count, and how starts of training fence each other off in a folder."""

import errno
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer_sidecar.checkpoint import newest_checkpoint
from trainer_sidecar.checkpoint.commit import (
    CheckpointFolder,
    Listing,
    has_lost_lineage,
    interrupted,
    lineage,
    next_id,
    prunable,
)
from trainer_sidecar.checkpoint.commit import CheckpointId as Id
from trainer_sidecar.checkpoint.manifest import Manifest
from trainer_sidecar.errors import SaveError

ids = st.builds(Id, st.integers(1, 4), st.integers(0, 9), st.integers(0, 1))


def listing(committed=(), unfinished=(), pins=None):
    return Listing(frozenset(committed), frozenset(unfinished), pins or {})


@given(st.builds(Id, st.integers(0, 10**7), st.integers(0, 10**10), st.integers(0, 20)))
def test_names_read_back(checkpoint):
    assert Id.parse(str(checkpoint)) == checkpoint


def test_other_peoples_folders_are_not_checkpoints():
    assert not any(map(Id.parse, ["epochs", "epoch-1-step-2", "epoch-000001-step-000000002.bak", "logs"]))


def test_a_late_commit_of_an_older_token_does_not_count():
    found = listing([Id(1, 10), Id(1, 20), Id(1, 99), Id(2, 30)], pins={2: [Id(1, 20), Id(1, 10)]})
    assert lineage(found) == [Id(2, 30), Id(1, 20), Id(1, 10)]


def test_a_late_commit_does_not_count_when_the_new_start_began_at_step_0():
    found = listing([Id(1, 99)], pins={2: []})
    assert lineage(found) == [] and not has_lost_lineage(found)


def test_checkpoints_that_were_copied_without_their_pins_count():
    assert lineage(listing([Id(3, 5), Id(7, 9)])) == [Id(7, 9), Id(3, 5)]


def test_an_inherited_checkpoint_that_lost_its_manifest_is_damaged_not_absent():
    assert lineage(listing(unfinished=[Id(1, 5)], pins={2: [Id(1, 5)]})) == [Id(1, 5)]


def test_deleting_every_checkpoint_starts_at_step_0_but_deleting_only_the_pinned_ones_does_not():
    assert not has_lost_lineage(listing(pins={2: [Id(1, 5)]}))
    assert has_lost_lineage(listing([Id(1, 2)], pins={2: [Id(1, 5)]}))


def test_a_resumed_run_whose_only_checkpoint_lost_its_manifest_does_not_start_at_step_0():
    assert has_lost_lineage(listing(unfinished=[Id(2, 9)], pins={2: [Id(1, 5)]}))


def test_only_interrupted_saves_that_would_have_been_the_newest_are_reported():
    found = listing([Id(2, 5)], [Id(1, 9), Id(2, 3), Id(2, 7)], {2: []})
    assert interrupted(found) == [Id(2, 7)]


@given(st.frozensets(ids), st.integers(1, 4), st.integers(0, 9))
def test_no_folder_is_written_twice(taken, fencing_token, step):
    assert next_id(fencing_token, step, taken) not in taken


@st.composite
def listings(draw):
    committed = draw(st.frozensets(ids))
    fencing_token = draw(st.integers(1, 4))
    inherits = sorted(
        (each for each in committed if each.fencing_token < fencing_token and draw(st.booleans())), reverse=True
    )
    return listing(committed, draw(st.frozensets(ids)) - committed, {fencing_token: inherits})


@given(listings(), st.integers(1, 4))
def test_pruning_leaves_exactly_the_newest_of_the_lineage(found, keep):
    pruned = prunable(found, found.head, found.head, keep)
    assert found.committed - set(pruned) == set(lineage(found)[:keep])
    assert all(checkpoint.fencing_token <= found.head for checkpoint in pruned)


@given(listings(), st.integers(1, 4))
def test_a_token_prunes_nothing_once_a_later_one_is_claimed(found, fencing_token):
    assert prunable(found, fencing_token, fencing_token + 1, keep=1) == []


def start_training(path):
    folder = CheckpointFolder(path)
    folder.take_over(lineage(folder.claim_and_list()))
    return folder


def save(folder, step, keep=9):
    checkpoint = folder.begin(step)
    folder.commit(checkpoint, Manifest(step, 1, ()))
    folder.prune(keep)
    return folder.path_of(checkpoint)


def test_fencing_tokens_continue_from_whatever_the_folder_holds(tmp_path):
    save(start_training(tmp_path), 1)
    start_training(tmp_path)
    assert save(start_training(tmp_path), 2).name == "epoch-000003-step-000000002"
    shutil.rmtree(tmp_path / "epochs")
    assert save(start_training(tmp_path), 3).name == "epoch-000004-step-000000003"


def test_a_checkpoint_that_a_new_start_is_reading_is_not_pruned(tmp_path):
    old = start_training(tmp_path)
    being_read = save(old, 1)
    new = CheckpointFolder(tmp_path)
    inherits = lineage(new.claim_and_list())
    save(old, 2, keep=1)
    new.take_over(inherits)
    assert newest_checkpoint(tmp_path) == being_read


def test_a_save_that_was_begun_before_the_new_start_cannot_commit(tmp_path):
    old = start_training(tmp_path)
    checkpoint = old.begin(5)
    start_training(tmp_path)
    with pytest.raises(SaveError, match="taken over"):
        old.commit(checkpoint, Manifest(5, 1, ()))


def test_a_start_that_fails_does_not_disturb_the_running_one(tmp_path):
    running = start_training(tmp_path)
    pruned = save(running, 1)
    failing = CheckpointFolder(tmp_path)
    failing.claim_and_list()
    failing.release_claim()
    assert save(running, 2, keep=1) == newest_checkpoint(tmp_path)
    assert not pruned.exists()


def test_a_damaged_pin_loses_no_checkpoint(tmp_path):
    saved = save(start_training(tmp_path), 1)
    start_training(tmp_path)
    (tmp_path / "epochs/000002.pin").write_text("{")
    assert newest_checkpoint(tmp_path) == saved


def test_pruning_leaves_other_files_alone(tmp_path):
    (tmp_path / "epoch-notes").mkdir()
    folder = start_training(tmp_path)
    for step in (1, 2):
        save(folder, step, keep=1)
    assert {child.name for child in tmp_path.iterdir()} == {"epoch-notes", "epochs", "epoch-000001-step-000000002"}


def test_a_volume_without_rename_works(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(Path, "rename", refuse)
    saved = save(start_training(tmp_path), 1)
    assert newest_checkpoint(tmp_path) == saved
    assert [file.name for file in saved.iterdir()] == ["manifest.json"]


def test_a_folder_without_checkpoints_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no intact checkpoint"):
        newest_checkpoint(tmp_path)
