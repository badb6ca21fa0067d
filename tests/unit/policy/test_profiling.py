"""Requests to profile, and `status.profiling`."""

import json

import pytest

from rtj.api.profiling import MAX_LISTED_TRACES
from tests.unit.policy.simulation import Simulation
from trainer_sidecar.protocol.profiling import ProfileRequest, Trace, TraceState

ASKED = {"workers": ["rank-0", "rank-2*"], "steps": {"start": 20, "stop": 25}}


def training(profiling=ASKED, **spec):
    return Simulation.training(profiling=profiling, checkpoint={"path": "/shared/job"}, **spec)


def profile_request(sim):
    [profile_request] = {repr(desired.profiling): desired.profiling for desired in sim.desired.values()}.values()
    return profile_request


def report_traces(sim, *ranks, state=TraceState.WRITTEN, last_step=24, **fields):
    for rank in ranks:
        path = f"/traces/{rank}-{sim.status.attempt}" if state is TraceState.WRITTEN else ""
        sim.report_run(sim.pod(rank), traces=(Trace(rank, 20, 25, path, state, 20, last_step, **fields),))
    sim.reconcile()


def events(sim):
    return [(event.reason, event.message) for event in sim.events if event.reason.startswith("Profile")]


@pytest.mark.parametrize("profiling", [{}, {"path": "/traces", "options": {"t": "cuda"}}, {"workers": ["*"]}])
def test_nothing_is_requested_without_workers_and_steps(profiling):
    sim = training(profiling)
    assert (profile_request(sim), sim.status.profiling) == (None, None)


def test_a_running_job_is_profiled_without_a_restart_and_status_says_where_the_traces_are():
    sim = training({})
    sim.spec["profiling"] = {**ASKED, "options": {"t": "cuda"}}
    sim.reconcile()
    assert profile_request(sim) == ProfileRequest(("rank-0", "rank-2*"), 20, 25, "/shared/job/profiles", {"t": "cuda"})
    assert sim.status.profiling.phase == "Waiting"

    report_traces(sim, 0)
    assert sim.status.profiling.phase == "Capturing"
    report_traces(sim, 2)

    profiles = sim.status.profiling.to_json()
    assert (sim.status.attempt, profiles["phase"], profiles["tracedWorkers"]) == (1, "Done", 2)
    assert profiles["traces"][1] == {
        "worker": "rank-2",
        "pod": sim.pod(2).name,
        "path": "/traces/2-1",
        "firstStep": 20,
        "lastStep": 24,
    }
    assert events(sim) == [("ProfileWritten", "2 workers wrote a trace of steps 20 to 24 to /shared/job/profiles.")]


def test_a_finished_range_outlasts_restarts_and_is_not_requested_again_but_a_new_one_is():
    sim = training()
    report_traces(sim, 0, 2)
    done = sim.status.profiling
    sim.restart_operator()
    sim.crash()
    assert (sim.status.attempt, profile_request(sim), sim.status.profiling) == (2, None, done)

    sim.spec["profiling"] = {}
    sim.reconcile()
    assert sim.status.profiling.traces == done.traces

    sim.spec["profiling"] = {**ASKED, "steps": {"start": 30, "stop": 31}}
    sim.reconcile()
    assert (profile_request(sim).start, profile_request(sim).is_retry, sim.status.profiling.traces) == (30, False, [])


def test_an_interrupted_range_is_tried_once_more():
    sim = training()
    report_traces(sim, 0, 2, state=TraceState.CAPTURING)
    sim.restart_operator()
    assert sim.status.profiling.phase == "Capturing"
    sim.crash()
    assert (sim.status.profiling.phase, profile_request(sim).is_retry) == ("Interrupted", True)

    report_traces(sim, 0, 2, last_step=22, is_cut_short=True)
    assert profile_request(sim).is_retry
    sim.step()
    sim.crash()

    profiles = sim.status.profiling
    assert (profile_request(sim), profiles.phase, len(profiles.traces)) == (None, "Interrupted", 2)
    assert profiles.message == "Attempt 2 ended within these steps. They are not tried again."


def test_a_range_that_is_past_fails_with_the_ranks_words():
    sim = training()
    report_traces(sim, 0, 2, state=TraceState.FAILED, note="too late")
    assert events(sim) == [("ProfileFailed", "There is no trace of steps 20 to 24. rank-0 (and 1 more): too late.")]
    sim.crash()
    assert profile_request(sim) is None


def test_ranks_are_not_wrapped_for_steps_before_the_checkpoint_or_on_the_jobs_last_restart():
    sim = training(runPolicy={"backoffLimit": 2})
    sim.crash()
    assert profile_request(sim).may_wrap
    sim.crash()
    assert not profile_request(sim).may_wrap

    sim = training({**ASKED, "steps": {"start": 5, "stop": 11}})
    sim.save()
    sim.wait(10)
    assert not profile_request(sim).may_wrap


def test_patterns_that_match_nobody_are_pointed_out():
    sim = training({**ASKED, "workers": ["worker-0"]})
    assert sim.status.profiling.message == "No pattern matches a worker: they are rank-0 to rank-2."


def test_many_traces_take_few_writes_and_little_room():
    sim = training({**ASKED, "workers": ["*"]}, replicas=30)
    writes = sim.writes
    for rank in reversed(range(30)):
        report_traces(sim, rank)

    profiles = sim.status.profiling
    assert (profiles.phase, profiles.traced_workers, sim.writes - writes) == ("Done", 30, 2)
    assert [each.worker for each in profiles.traces] == [f"rank-{rank}" for rank in range(MAX_LISTED_TRACES)]
    assert len(json.dumps(profiles.to_json())) < 2500
