"""The states that an attempt goes through. `test_state_machine.py` checks that no other transition ever occurs."""

from rtj.policy.attempt import TRANSITIONS, AttemptState, Trigger, state_of
from tests.unit.policy.simulation import VICTIM, Simulation


def test_the_table_has_every_state_and_trigger_and_no_state_is_a_dead_end():
    assert set(TRANSITIONS) == set(AttemptState)
    assert {trigger for row in TRANSITIONS.values() for trigger in row} == set(Trigger)
    assert all(set(row.values()) - {state} for state, row in TRANSITIONS.items())


def test_an_attempt_starts_when_its_pods_are_warm_and_finishes_with_its_ranks():
    sim = Simulation()
    sim.reconcile()
    assert state_of(sim.status) is AttemptState.NOT_STARTED

    sim.warm_up()
    assert state_of(sim.status) is AttemptState.RUNNING

    sim.finish()
    assert state_of(sim.status) is AttemptState.FINISHED


def test_a_rank_that_only_lost_a_peer_makes_the_attempt_wait_for_a_culprit():
    sim = Simulation.training()

    sim.exit(sim.pod(0), 1, VICTIM)
    sim.reconcile()
    assert state_of(sim.status) is AttemptState.AWAITING_CULPRIT

    sim.crash(node_rank=1)
    assert (state_of(sim.status), sim.status.attempt) == (AttemptState.RUNNING, 2)


def test_a_suspension_stops_the_attempt_and_then_ends_it():
    sim = Simulation.training()

    sim.spec["suspend"] = True
    sim.reconcile()
    assert state_of(sim.status) is AttemptState.STOPPING

    sim.save_and_stop()
    sim.reconcile()
    assert state_of(sim.status) is AttemptState.ENDED
