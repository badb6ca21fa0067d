import pytest

from trainer_sidecar.protocol.heartbeat import Heartbeat
from trainer_sidecar.protocol.pod import AttemptReport, PodReport
from trainer_sidecar.sidecar.latest_report import LatestReport

LIVE = PodReport(run=AttemptReport(1, alive=1, heartbeat=Heartbeat(quiet_seconds=0.5)))


def aged(seconds, report):
    latest = LatestReport()
    latest.set_report(report)
    latest.changed.clear()
    for _ in range(seconds):
        latest.tick()
    return latest


def test_a_heartbeat_ages_until_the_supervisor_reports_again():
    latest = aged(10, LIVE)
    assert latest.changed.is_set()
    assert latest.current().run.heartbeat == Heartbeat(quiet_seconds=10.5, stale_seconds=10)

    latest.set_report(LIVE)
    assert latest.current() == LIVE


@pytest.mark.parametrize(
    ("seconds", "report"),
    [
        (2, LIVE),
        (10, PodReport()),
        (10, PodReport(run=AttemptReport(1, alive=1))),
        (10, PodReport(run=AttemptReport(1, heartbeat=Heartbeat()))),
    ],
    ids=["a little late", "no attempt", "no heartbeat", "no ranks"],
)
def test_any_other_silence_of_the_supervisor_sends_nothing(seconds, report):
    latest = aged(seconds, report)
    assert (latest.current(), latest.changed.is_set()) == (report, False)


def count_forwarded(reports, every):
    latest, count = aged(0, LIVE), 0
    latest.report_every = every
    for report in reports:
        latest.set_report(report)
        count += latest.changed.is_set()
        latest.changed.clear()
    return count


def test_routine_reports_are_thinned_as_desired_and_urgent_ones_never_are():
    steps = [PodReport(run=AttemptReport(1, alive=1, heartbeat=Heartbeat(steps=step))) for step in range(20)]
    attempts = [PodReport(run=AttemptReport(attempt, alive=1, heartbeat=Heartbeat())) for attempt in range(2, 22)]

    assert [count_forwarded(steps, 1), count_forwarded(steps, 5), count_forwarded(attempts, 5)] == [20, 4, 20]


def test_a_heartbeat_that_becomes_overdue_is_urgent():
    overdue = PodReport(run=AttemptReport(1, alive=1, heartbeat=Heartbeat(overdue=True)))

    assert count_forwarded([overdue, LIVE], every=10**9) == 2
