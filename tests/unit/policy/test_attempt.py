"""The states that an attempt goes through. `test_state_machine.py` checks that no other transition ever occurs."""

from rtj.policy.attempt import TRANSITIONS, AttemptState, Trigger, state_of
from tests.unit.policy.world import VICTIM, World


def test_the_table_has_every_state_and_trigger_and_no_state_is_a_dead_end():
    assert set(TRANSITIONS) == set(AttemptState)
    assert {trigger for row in TRANSITIONS.values() for trigger in row} == set(Trigger)
    assert all(set(row.values()) - {state} for state, row in TRANSITIONS.items())


def test_an_attempt_starts_when_its_pods_are_warm_and_finishes_with_its_ranks():
    world = World()
    world.settle()
    assert state_of(world.status) is AttemptState.NOT_STARTED

    world.warm_up()
    assert state_of(world.status) is AttemptState.RUNNING

    world.finish()
    assert state_of(world.status) is AttemptState.FINISHED


def test_a_rank_that_only_lost_a_peer_makes_the_attempt_wait_for_a_culprit():
    world = World.training()

    world.exit(world.pod(0), 1, VICTIM)
    world.settle()
    assert state_of(world.status) is AttemptState.AWAITING_CULPRIT

    world.crash(node_rank=1)
    assert (state_of(world.status), world.status.attempt) == (AttemptState.RUNNING, 2)


def test_a_suspension_stops_the_attempt_and_then_ends_it():
    world = World.training()

    world.spec["suspend"] = True
    world.settle()
    assert state_of(world.status) is AttemptState.STOPPING

    world.save_and_stop()
    world.settle()
    assert state_of(world.status) is AttemptState.ENDED
