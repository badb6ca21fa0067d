"""Requests to profile, and `status.profiling`."""

import json

import pytest

from rtj.api.profiling import MAX_LISTED_TRACES
from tests.unit.policy.world import World
from trainer_sidecar.protocol.profiling import ProfileRequest, Trace, TraceState

ASKED = {"workers": ["rank-0", "rank-2*"], "steps": {"start": 20, "stop": 25}}


def training(profiling=ASKED, **spec):
    return World.training(profiling=profiling, checkpoint={"path": "/shared/job"}, **spec)


def order(world):
    [order] = {repr(orders.profiling): orders.profiling for orders in world.orders.values()}.values()
    return order


def tell(world, *ranks, state=TraceState.WRITTEN, last_step=24, **fields):
    for rank in ranks:
        path = f"/traces/{rank}-{world.status.attempt}" if state is TraceState.WRITTEN else ""
        world.report_run(world.pod(rank), traces=(Trace(rank, 20, 25, path, state, 20, last_step, **fields),))
    world.settle()


def events(world):
    return [(event.reason, event.message) for event in world.events if event.reason.startswith("Profile")]


@pytest.mark.parametrize("profiling", [{}, {"path": "/traces", "options": {"t": "cuda"}}, {"workers": ["*"]}])
def test_nothing_is_requested_without_workers_and_steps(profiling):
    world = training(profiling)
    assert (order(world), world.status.profiling) == (None, None)


def test_a_running_job_is_profiled_without_a_restart_and_status_says_where_the_traces_are():
    world = training({})
    world.spec["profiling"] = {**ASKED, "options": {"t": "cuda"}}
    world.settle()
    assert order(world) == ProfileRequest(("rank-0", "rank-2*"), 20, 25, "/shared/job/profiles", {"t": "cuda"})
    assert world.status.profiling.phase == "Waiting"

    tell(world, 0)
    assert world.status.profiling.phase == "Capturing"
    tell(world, 2)

    profiles = world.status.profiling.to_json()
    assert (world.status.attempt, profiles["phase"], profiles["tracedWorkers"]) == (1, "Done", 2)
    assert profiles["traces"][1] == {
        "worker": "rank-2",
        "pod": world.pod(2).name,
        "path": "/traces/2-1",
        "firstStep": 20,
        "lastStep": 24,
    }
    assert events(world) == [("ProfileWritten", "2 workers wrote a trace of steps 20 to 24 to /shared/job/profiles.")]


def test_a_finished_range_outlasts_restarts_and_is_not_requested_again_but_a_new_one_is():
    world = training()
    tell(world, 0, 2)
    done = world.status.profiling
    world.restart_operator()
    world.crash()
    assert (world.status.attempt, order(world), world.status.profiling) == (2, None, done)

    world.spec["profiling"] = {}
    world.settle()
    assert world.status.profiling.traces == done.traces

    world.spec["profiling"] = {**ASKED, "steps": {"start": 30, "stop": 31}}
    world.settle()
    assert (order(world).start, order(world).is_retry, world.status.profiling.traces) == (30, False, [])


def test_an_interrupted_range_is_tried_once_more():
    world = training()
    tell(world, 0, 2, state=TraceState.CAPTURING)
    world.restart_operator()
    assert world.status.profiling.phase == "Capturing"
    world.crash()
    assert (world.status.profiling.phase, order(world).is_retry) == ("Interrupted", True)

    tell(world, 0, 2, last_step=22, is_cut_short=True)
    assert order(world).is_retry
    world.step()
    world.crash()

    profiles = world.status.profiling
    assert (order(world), profiles.phase, len(profiles.traces)) == (None, "Interrupted", 2)
    assert profiles.message == "Attempt 2 ended within these steps. They are not tried again."


def test_a_range_that_is_past_fails_with_the_ranks_words():
    world = training()
    tell(world, 0, 2, state=TraceState.FAILED, note="too late")
    assert events(world) == [("ProfileFailed", "There is no trace of steps 20 to 24. rank-0 (and 1 more): too late.")]
    world.crash()
    assert order(world) is None


def test_ranks_are_not_wrapped_for_steps_before_the_checkpoint_or_on_the_jobs_last_restart():
    world = training(runPolicy={"backoffLimit": 2})
    world.crash()
    assert order(world).may_wrap
    world.crash()
    assert not order(world).may_wrap

    world = training({**ASKED, "steps": {"start": 5, "stop": 11}})
    world.save()
    world.wait(10)
    assert not order(world).may_wrap


def test_patterns_that_match_nobody_are_pointed_out():
    world = training({**ASKED, "workers": ["worker-0"]})
    assert world.status.profiling.message == "No pattern matches a worker: they are rank-0 to rank-2."


def test_many_traces_take_few_writes_and_little_room():
    world = training({**ASKED, "workers": ["*"]}, replicas=30)
    writes = world.writes
    for rank in reversed(range(30)):
        tell(world, rank)

    profiles = world.status.profiling
    assert (profiles.phase, profiles.traced_workers, world.writes - writes) == ("Done", 30, 2)
    assert [each.worker for each in profiles.traces] == [f"rank-{rank}" for rank in range(MAX_LISTED_TRACES)]
    assert len(json.dumps(profiles.to_json())) < 2500
