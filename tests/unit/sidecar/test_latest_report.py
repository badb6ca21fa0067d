import pytest

from trainer_sidecar.protocol.heartbeat import Heartbeat
from trainer_sidecar.protocol.pod import AttemptReport, PodReport
from trainer_sidecar.sidecar.latest_report import LatestReport

LIVE = PodReport(run=AttemptReport(1, alive=1, heartbeat=Heartbeat(quiet_seconds=0.5)))


def after(seconds, report):
    bulletin = LatestReport()
    bulletin.set_report(report)
    bulletin.changed.clear()
    for _ in range(seconds):
        bulletin.tick()
    return bulletin


def test_a_pulse_ages_until_the_supervisor_speaks_again():
    bulletin = after(10, LIVE)
    assert bulletin.changed.is_set()
    assert bulletin.current().run.heartbeat == Heartbeat(quiet_seconds=10.5, stale_seconds=10)

    bulletin.set_report(LIVE)
    assert bulletin.current() == LIVE


@pytest.mark.parametrize(
    ("seconds", "report"),
    [
        (2, LIVE),
        (10, PodReport()),
        (10, PodReport(run=AttemptReport(1, alive=1))),
        (10, PodReport(run=AttemptReport(1, heartbeat=Heartbeat()))),
    ],
    ids=["a little late", "no run", "no pulse", "no ranks"],
)
def test_other_silences_are_no_news(seconds, report):
    bulletin = after(seconds, report)
    assert (bulletin.current(), bulletin.changed.is_set()) == (report, False)


def passed_on(reports, every):
    bulletin, count = after(0, LIVE), 0
    bulletin.report_every = every
    for report in reports:
        bulletin.set_report(report)
        count += bulletin.changed.is_set()
        bulletin.changed.clear()
    return count


def test_routine_reports_are_thinned_as_ordered_and_news_never_is():
    steps = [PodReport(run=AttemptReport(1, alive=1, heartbeat=Heartbeat(steps=step))) for step in range(20)]
    attempts = [PodReport(run=AttemptReport(attempt, alive=1, heartbeat=Heartbeat())) for attempt in range(2, 22)]

    assert [passed_on(steps, 1), passed_on(steps, 5), passed_on(attempts, 5)] == [20, 4, 20]


def test_a_timeout_that_runs_out_is_news():
    assert (
        passed_on([PodReport(run=AttemptReport(1, alive=1, heartbeat=Heartbeat(overdue=True))), LIVE], every=10**9) == 2
    )
