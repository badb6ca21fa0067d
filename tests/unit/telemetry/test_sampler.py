"""The sampler thread, as far as it can be tested without torch."""

import math
import socket

import pytest

from trainer_sidecar.protocol.telemetry_file import RankCertainty, TelemetryFile
from trainer_sidecar.telemetry import sampler, steps
from trainer_sidecar.telemetry.flight_recorder import FlightRecorder, GroupBackend


def test_a_connection_to_the_first_pod_is_a_sign_of_peers():
    with socket.create_server(("127.0.0.77", 0)) as server:
        assert not sampler.is_connected_to("127.0.0.77")
        with socket.create_connection(server.getsockname(), source_address=("127.0.0.78", 0)):
            assert sampler.is_connected_to("127.0.0.77")


def test_a_send_on_gloo_is_progress_and_entering_a_collective_is_not():
    status, issued = '{"pg_status": {}}', 0
    recorder = FlightRecorder(lambda *_: status, None, lambda: [GroupBackend("0", 0, issued, None)])
    assert not recorder.poll()
    issued += 1
    assert [recorder.poll(), recorder.poll()] == [True, False]
    issued += 1
    status = """{"pg_status": {"0":
        {"last_enqueued_collective": 1, "last_started_collective": -1, "last_completed_collective": -1}}}"""
    assert not recorder.poll()


@pytest.fixture
def sampled(tmp_path, monkeypatch):
    """A heartbeat record, and a way to sample it in which every poll finds progress."""
    monkeypatch.setattr(FlightRecorder, "poll", lambda _: True)
    monkeypatch.setattr(sampler.HeartbeatSampler, "_listen_for_dumps", lambda _: None)
    file = TelemetryFile(str(tmp_path / "rank"))
    record, file.record.evidence = file.record, RankCertainty.TRAINS
    thread = sampler.HeartbeatSampler(file, steps.CompiledUpdateFlag())
    thread.stop()
    record.sampled_at = 0.0
    return record, thread._sample


def test_the_recorder_is_left_alone_until_there_is_a_process_group(sampled):
    record, sample = sampled

    sample(1.0)
    assert not record.advances
    record.evidence = RankCertainty.JOINED
    sample(1.0)
    assert record.advances


def test_the_recorder_is_left_alone_while_steps_come_and_that_delays_no_timeout(sampled):
    record, sample = sampled
    record.evidence, record.stepped_at = RankCertainty.JOINED, 0.9

    sample(1.0)
    assert (record.advances, record.sampled_at) == (0, 1.0)
    sample(1.5)
    assert record.progress_at == 1.0
    sample(2.0)
    assert record.progress_at == 2.0


@pytest.mark.parametrize(("timeout", "seconds"), [(math.inf, 1.5), (60, 1.5), (1.5, 0.75)])
def test_a_stalled_rank_publishes_its_details_well_before_its_timeout(tmp_path, monkeypatch, timeout, seconds):
    monkeypatch.setattr(sampler.HeartbeatSampler, "_listen_for_dumps", lambda _: None)
    file = TelemetryFile(str(tmp_path / "rank"))
    record, file.record.evidence = file.record, RankCertainty.TRAINS
    thread = sampler.HeartbeatSampler(file, steps.CompiledUpdateFlag(), timeout)
    thread.stop()
    record.stepped_at, record.sampled_at, record.detailed_at = 100.0, 100.0, 0.0

    thread._sample(100 + seconds - 0.01)
    assert not record.is_detailed
    thread._sample(100 + seconds)
    assert record.is_detailed
