from dataclasses import replace
from types import SimpleNamespace

import pytest

from trainer_sidecar.protocol.heartbeat import Heartbeat, RankState
from trainer_sidecar.protocol.pod import AttemptReport, Diagnostic, PodReport, RankFailure
from trainer_sidecar.protocol.profiling import Trace
from trainer_sidecar.protocol.timings import RankTimings, Timings
from trainer_sidecar.protocol.wire import encode
from trainer_sidecar.supervisor import base
from trainer_sidecar.supervisor.base import SidecarClient
from trainer_sidecar.supervisor.monitor.stalls import shortlist
from trainer_sidecar.supervisor.monitor.timings import shrink_to_fit


@pytest.fixture
def sent_for(tmp_path, monkeypatch):
    monkeypatch.setattr(SidecarClient, "_connect", lambda _: None)

    def send_all(*reports):
        client, sent = SidecarClient(tmp_path, print), []
        client._channel = SimpleNamespace(send=sent.append)
        for report in reports:
            client.send(report)
        return sent

    return send_all


def test_only_a_report_with_a_live_heartbeat_is_repeated(sent_for):
    live = PodReport(run=AttemptReport(1, alive=1, heartbeat=Heartbeat()))

    assert sent_for(PodReport(), PodReport(), live, live) == [PodReport(), live, live]


def crowded(letter):
    """The report of a pod with 1,024 ranks, each part of it as large as it may be."""
    ranks, sections = range(1024), {f"section {number}": 0.1234567 for number in range(15)}
    timings = shrink_to_fit(Timings(1, 9, tuple(RankTimings(rank, 9, 0.1234567, 0.1, sections) for rank in ranks)))
    heartbeat = Heartbeat(ranks=shortlist([RankState(rank, stack=letter * 1500) for rank in ranks]))
    failures = tuple(RankFailure(rank, 1, 0.0, f"{letter * 2990}the error") for rank in range(8))
    run = AttemptReport(1, ranks=1024, alive=1016, failures=failures, heartbeat=heartbeat, timings=timings)
    return PodReport(run=run, warnings=(Diagnostic("Reason", letter * 1000),) * 10)


def test_timings_are_dropped_before_the_output_of_failed_ranks(sent_for):
    report = replace(crowded("\x1b"), warnings=())

    assert sent_for(report) == [replace(report, run=replace(report.run, timings=None))]


def test_the_largest_report_fits_a_message_and_still_has_every_failure(sent_for):
    report = crowded("\N{COLLISION SYMBOL}")
    traces = tuple(Trace(rank, 1, 2, "/long" * 800) for rank in range(1024))

    [sent] = sent_for(replace(report, run=replace(report.run, traces=traces)))

    assert len(encode(sent)) <= base.MAX_REPORT_BYTES
    assert [(each.rank, each.log_tail[-9:]) for each in sent.run.failures] == [(n, "the error") for n in range(8)]
    assert sent.run.heartbeat == report.run.heartbeat
