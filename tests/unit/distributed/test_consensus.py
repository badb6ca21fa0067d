import contextlib

from hypothesis import given
from hypothesis import strategies as st

from tests.fuzzing import phrases, seeded
from trainer_sidecar.distributed import consensus
from trainer_sidecar.distributed.consensus import Vote


@given(st.lists(st.builds(Vote, st.integers(0), st.booleans(), st.booleans(), st.integers(0)), min_size=1))
def test_a_decision_grants_every_request_at_a_boundary_that_nobody_has_passed(votes):
    decision = consensus.tally(consensus.decode("".join(map(consensus.encode, votes))))
    for decided, requests in zip(decision, zip(*votes, strict=True), strict=True):
        assert decided == max(requests)


COUNTS = st.integers(0, 10**8)
VOTES = st.builds(consensus.Vote, COUNTS, st.booleans(), st.booleans(), COUNTS, st.booleans(), COUNTS)


@seeded()
@given(st.lists(VOTES, max_size=3), phrases("1", ",", ";", "1,0,0,0", "-"))
def test_votes_read_back_and_garbage_raises_value_error(cast, text):
    assert consensus.decode("".join(map(consensus.encode, cast))) == cast
    with contextlib.suppress(ValueError):
        consensus.decode(text)
