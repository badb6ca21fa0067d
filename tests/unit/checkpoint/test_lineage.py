from hypothesis import given
from hypothesis import strategies as st

from trainer_sidecar.checkpoint.commit import CheckpointId as Id
from trainer_sidecar.checkpoint.commit import Listing, has_lost_lineage, interrupted, lineage, next_id, prunable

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


def test_nor_does_it_when_the_new_start_began_at_step_0():
    found = listing([Id(1, 99)], pins={2: []})
    assert lineage(found) == [] and not has_lost_lineage(found)


def test_checkpoints_that_were_copied_without_their_pins_count():
    assert lineage(listing([Id(3, 5), Id(7, 9)])) == [Id(7, 9), Id(3, 5)]


def test_an_inherited_checkpoint_that_lost_its_manifest_is_damaged_not_absent():
    assert lineage(listing(unfinished=[Id(1, 5)], pins={2: [Id(1, 5)]})) == [Id(1, 5)]


def test_deleting_every_checkpoint_starts_afresh_but_deleting_only_the_pinned_ones_does_not():
    assert not has_lost_lineage(listing(pins={2: [Id(1, 5)]}))
    assert has_lost_lineage(listing([Id(1, 2)], pins={2: [Id(1, 5)]}))


def test_a_resumed_run_whose_only_checkpoint_lost_its_manifest_does_not_start_afresh():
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
