"""The report's GPU-hours."""

import pytest

from rtj.api.history import History
from rtj.api.policy_state import CurrentAttempt, StoredAttemptState, TimeBucket, TimeCursor
from rtj.api.status import TimeBreakdown
from rtj.report.html.costs import costs_of
from rtj.report.html.record import JobRecord
from tests.unit.report.runs import HOUR, START, point, running

HALF_LOST = TimeBreakdown(kept=HOUR / 2, restarting=HOUR / 4, saving=HOUR / 4)


def costs(points=(), seconds=HALF_LOST, **more):
    return costs_of(JobRecord.of(running(seconds=seconds, **more), History(points=list(points)), START))


def test_all_time_but_kept_steps_and_waiting_is_lost():
    seconds = TimeBreakdown(**dict.fromkeys(TimeBreakdown.model_fields, HOUR))
    spent = costs(seconds=seconds)
    assert (spent.seconds, spent.hours, spent.lost_hours) == (9 * HOUR, 8 * 32, 7 * 32)
    assert [each.hours for each in spent.losses] == [5 * 32, 2 * 32]
    assert sum(each.share for each in spent.groups) == pytest.approx(1)
    assert spent.waiting_hours == 3 * 8


def test_the_size_is_the_mean_over_time_and_what_was_missing_is_apart():
    spent = costs([point(0, 4), point(HOUR / 4, 2)], spec={"elasticPolicy": {"minReplicas": 2}})
    assert (spent.mean_pods, spent.lost_hours, spent.missing_hours) == (2.5, 10, 12)


def test_a_job_that_was_scaled_up_misses_nothing():
    assert costs([point(0, 2), point(HOUR / 2, 4)]).missing_hours == 0


def test_a_suspension_does_not_lower_the_size():
    assert costs([point(0, 4), point(10, 0), point(HOUR - 10, 4)]).mean_pods == 4


def test_without_a_history_the_latest_size_is_assumed():
    spent = costs(current=CurrentAttempt(state=StoredAttemptState.LIVE, size=3, master_addr="", master_port=1))
    assert (spent.mean_pods, spent.is_size_known) == (3, False)


def test_a_wait_is_counted_up_to_now_although_the_operator_does_not_write_it():
    job = running(
        10,
        seconds=TimeBreakdown(waiting=10),
        time_cursor=TimeCursor(until=START, bucket=TimeBucket.WAITING, open_seconds=10),
    )
    run = JobRecord.of(job, History(), START + HOUR)
    assert (costs_of(run).seconds, run.end) == (HOUR, START + HOUR)


def test_spares_are_listed_apart():
    spent = costs(spec={"spares": 2})
    assert (spent.lost_hours, spent.spare_hours) == (16, 16)


@pytest.mark.parametrize(
    ("devices", "unit", "lost"),
    [
        ({"vpc.amazonaws.com/efa": 32, "nvidia.com/gpu": "2"}, "GPU", 4),
        ({"nvidia.com/mig-1g.10gb": 1}, "GPU slice", 2),
        ({"google.com/tpu": 4}, "TPU", 8),
        ({"cpu": 8, "rdma/hca": 1}, "pod", 2),
    ],
)
def test_only_accelerators_are_counted_or_else_pods(devices, unit, lost):
    spent = costs(devices=devices)
    assert (spent.unit, spent.lost_hours) == (unit, lost)


@pytest.mark.parametrize("seconds", [None, TimeBreakdown()])
def test_no_counted_time_has_no_cost(seconds):
    assert costs(seconds=seconds) is None
