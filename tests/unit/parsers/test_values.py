"""Durations, quantities, times, annotations and options."""

import math

import typer
from hypothesis import example, given
from hypothesis import strategies as st

from rtj.api import names, units
from rtj.api.model import format_time, parse_time
from rtj.api.profiling import ProfilingSpec
from rtj.api.spec import ElasticPolicy
from rtj.cli import actions, main, options, profile
from rtj.cluster import injected, jobs
from rtj.cluster.jobs import RestartRequest
from rtj.errors import RtjError
from tests.fuzzing import seeded, spliced

DURATIONS = spliced("1", "30", ".", "ms", "s", "m", "h", "1h", "\n", max_size=4)
TIMES = st.integers(0, 2**42).map(lambda milliseconds: milliseconds / 1000)


@seeded(20)
@given(hours=st.integers(0, 9999), minutes=st.integers(0, 999), milliseconds=st.integers(0, 10**6))
def test_a_duration_is_the_sum_of_its_parts(hours, minutes, milliseconds):
    seconds = units.seconds_in(f"{hours}h{minutes}m{milliseconds}ms")
    assert math.isclose(seconds, 3600 * hours + 60 * minutes + milliseconds / 1000)


@seeded(40)
@given(text=DURATIONS)
@example(text="9" * 31 + "h")
def test_any_text_is_a_usable_duration_or_is_named(text):
    try:
        assert 0 <= units.bounded_seconds(text) <= units.MAX_SECONDS
    except ValueError as error:
        assert "is not a duration" in str(error)
    try:
        assert actions.parse_timeout(text) > 0
    except RtjError as error:
        assert "is not a duration" in str(error)
    policies, problems = injected.policies_in({names.REPORT_INTERVAL_ANNOTATION: text})
    assert (bool(policies), bool(problems)) == (units.is_duration(text), not units.is_duration(text))


@seeded(20)
@given(amount=st.integers(0, 2**70))
def test_a_quantity_comes_back(amount):
    assert units.amounts_in({"cpu": units.as_quantity(amount)}) == {"cpu": amount}


@seeded(40)
@given(text=spliced("1", "25", ".", "+", "e", "E", "-", "Ki", "Ei", "m", "n", "99", max_size=4))
@example(text="9" * 5000)
@example(text="9" * 400)
def test_any_text_is_a_quantity_that_can_be_described_or_is_left_out(text):
    for name, amount in units.amounts_in(dict.fromkeys(("cpu", "memory", "a/b"), text)).items():
        assert amount >= 0 and units.describe_amount(name, amount)


@seeded(30)
@given(replicas=st.integers(1, 64), least=st.integers(1, 64), step=st.integers(1, 9), data=st.data())
def test_sizes_rise_to_replicas(replicas, least, step, data):
    sizes = data.draw(st.none() | st.lists(st.integers(1, 99), min_size=1))
    *smaller, last = ElasticPolicy(min_replicas=least, multiple_of=step, sizes=sizes).sizes_up_to(replicas)
    allowed = sizes or range(0, replicas, step)
    assert (smaller, last) == ([size for size in range(least, replicas) if size in allowed], replicas)


@seeded(20)
@given(releases=st.dictionaries(st.text(max_size=5), TIMES, max_size=3))
def test_times_and_released_nodes_come_back(releases):
    assert [parse_time(format_time(time)) for time in releases.values()] == list(releases.values())
    assert jobs.releases_from_annotation(jobs.releases_to_annotation(releases)) == releases


@seeded(20)
@given(attempt=st.integers(0, 10**9 - 1), at_once=st.booleans(), uid=st.uuids().map(str))
def test_a_request_to_restart_comes_back_for_its_job_alone(attempt, at_once, uid):
    text = (request := RestartRequest(attempt, at_once)).to_annotation(uid)
    assert (RestartRequest.from_annotation(text, uid), RestartRequest.from_annotation(text, "copy")) == (request, None)


@seeded(40)
@given(text=spliced('{"n": ', '"2026-01-01T00:00:00Z"', '"0001-01-01"', "}", "[", "null", "7", "@uid", " now"))
@example(text='{"n": "9999-12-31T23:59:59-23:59"}')
@example(text="[" * 100_000)
def test_any_annotation_is_understood_or_ignored(text):
    RestartRequest.from_annotation(text, "uid")
    jobs.releases_to_annotation(jobs.releases_from_annotation(text))  # as `rtj nodes release` adds to them


@seeded(40)
@given(text=spliced("0", "12", ",", "*", "[0-3]", "rank-", "-", "/", "rtj/", ".", max_size=4))
def test_any_option_is_usable_or_refused(text):
    try:
        ProfilingSpec(workers=profile.parse_ranks([text]))
    except RtjError as error:
        assert "names no rank" in str(error)
    try:
        assert "/" not in options.job_name(text)
    except typer.BadParameter as error:
        assert "give" in str(error)


@seeded(40)
@given(words=st.lists(st.sampled_from(["-n", "-nx", "-A", "--", "-h", "nodes", "status", "x", ""]), max_size=6))
def test_moving_options_loses_no_word_of_a_command(words):
    moved = main.move_global_options(words, ["nodes"])
    assert sorted(moved) == sorted(words) or not moved or moved[0].startswith("-")
