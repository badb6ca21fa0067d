from hypothesis import given
from hypothesis import strategies as st

from trainer_sidecar.distributed import consensus
from trainer_sidecar.distributed.consensus import Vote


@given(st.lists(st.builds(Vote, st.integers(0), st.booleans(), st.booleans(), st.integers(0)), min_size=1))
def test_a_decision_grants_every_request_at_a_boundary_that_nobody_has_passed(votes):
    decision = consensus.tally(consensus.decode("".join(map(consensus.encode, votes))))
    for decided, requests in zip(decision, zip(*votes, strict=True), strict=True):
        assert decided == max(requests)
