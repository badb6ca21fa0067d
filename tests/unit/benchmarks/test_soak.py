"""The soak's schedule, and that its verdicts can fail."""

import math
from collections import Counter

import pytest

from benchmarks.soak import checks, manifests, report, schedule
from benchmarks.soak.checks import Commit, Life, Resume, Sample
from rtj.api.spec import JobSpec

HOUR = 3600


def life(sizes, role="leader", seconds=HOUR / 2):
    return Life(role, "pod", [Sample(seconds * index / len(sizes), size) for index, size in enumerate(sizes)])


def test_the_seed_alone_decides_the_schedule():
    assert schedule.plan(1, 200, HOUR) == schedule.plan(1, 200, HOUR) != schedule.plan(2, 200, HOUR)


@pytest.mark.parametrize("count", [len(schedule.KINDS), 200, 207])
def test_every_kind_gets_its_share_and_the_operator_is_spared_in_the_second_half(count):
    faults = schedule.plan(3, count, HOUR)

    shares = Counter(fault.kind for fault in faults)
    assert set(shares) == set(schedule.KINDS)
    assert max(shares.values()) - min(shares.values()) <= 1
    assert [int(fault.due * count / HOUR) for fault in faults] == list(range(count))
    assert max(fault.due for fault in faults if fault.kind in schedule.CONTROL_FAULTS) < HOUR / 2


@pytest.mark.parametrize("is_reference", [True, False])
@pytest.mark.parametrize("kind", [kind for lane in manifests.LANES for kind in lane])
def test_each_kind_of_job_is_valid(kind, is_reference):
    JobSpec.model_validate(manifests.manifest("job", kind, 100, is_reference)["spec"])


@pytest.mark.parametrize(
    ("second", "resized", "is_wrong"),
    [
        (1.0, False, False),
        (math.nextafter(1, 2), False, True),
        (1 + 9e-7, True, False),
        (1 + 2e-6, True, True),
        (math.nan, True, True),
    ],
)
def test_one_ranks_weights_may_differ_only_after_a_resize_and_only_a_little(second, resized, is_wrong):
    assert bool(checks.wrong_weights([[0.5, 1.0], [0.5, second]], [0.5, 1.0], resized)) == is_wrong


def test_no_weights_are_wrong_weights():
    assert checks.wrong_weights([], [0.5], resized=False)


@pytest.mark.parametrize(
    ("resume", "is_lost"),
    [(Resume(5, 0), False), (Resume(15, 0), True), (Resume(25, 199), True), (Resume(25, 200), False)],
)
def test_a_start_may_not_go_back_behind_an_earlier_commit(resume, is_lost):
    commits = [Commit(10, 1, 100), Commit(20, 1, 200), Commit(40, 2, 300)]

    assert bool(checks.lost_checkpoints(commits, {1: 0, 2: 26}, [resume])) == is_lost


def test_a_commit_that_is_fenced_off_binds_nobody():
    assert not checks.lost_checkpoints([Commit(10, 1, 100), Commit(27, 1, 200)], {1: 0, 2: 26}, [Resume(30, 100)])


@pytest.mark.parametrize(
    ("sizes", "grows"),
    [
        ([100] * 40, False),
        ([60, 70, 80, 90] + [100] * 36, False),
        ([100] * 38 + [150, 100], False),
        ([100 + index / 3 for index in range(40)], True),
    ],
)
def test_a_leak_is_told_from_warming_up_and_from_a_spike(sizes, grows):
    assert bool(checks.growing_memory([life(sizes)], HOUR)) == grows


def test_a_sidecar_that_grows_counts_too():
    [complaint] = checks.growing_memory([life([100] * 40), life(range(20, 40), "sidecar", 60)], HOUR)

    assert "sidecar" in complaint


def test_memory_is_not_called_flat_unless_a_leader_lived_long():
    assert checks.growing_memory([life([100] * 40, seconds=600), life([100] * 40, "standby")], HOUR)


def test_faults_that_missed_are_named():
    assert checks.missing_faults(["drain", "drain", "rank-kill"], ["rank-kill", "drain"]) == ["1 of drain never hit"]


def test_one_complaint_fails_the_soak():
    assert report.checks({"a": [], "b": []}).endswith("The soak passed.")
    assert report.checks({"a": [], "b": ["why"]}).endswith("- FAILED: b\n  - why\n\nThe soak FAILED.")
