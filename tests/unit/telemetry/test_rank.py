"""A process's telemetry as a whole: its step timer, and the hooks that several parts share."""

from types import SimpleNamespace

import pytest
import torch

from trainer_sidecar.protocol.rank import FirstStep, Stepped
from trainer_sidecar.protocol.telemetry_file import StepReader, TelemetryFile
from trainer_sidecar.telemetry import patches, rank
from trainer_sidecar.telemetry.rank import Pause, RankTelemetry, StepTimer
from trainer_sidecar.telemetry.sections import SectionTimer


@pytest.fixture
def telemetry(monkeypatch, tmp_path):
    telemetry = RankTelemetry()
    telemetry.file = TelemetryFile(str(tmp_path / "rank"))
    monkeypatch.setattr(rank, "telemetry", telemetry)
    monkeypatch.setattr(rank, "timer", SectionTimer())
    monkeypatch.setattr(patches, "missing", patches.MissingTargets())
    return telemetry


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr(rank, "time", clock)
    return clock


def test_steps_are_timed_without_pauses_and_only_the_first_is_a_message(telemetry, clock):
    def pause(kind, seconds):
        with telemetry.paused(kind), telemetry.paused(Pause.SAVE):
            clock.now += seconds

    timer = StepTimer((sent := []).append)
    pause(Pause.SAVE, 64)  # while the session starts
    clock.now += 128
    for number, kind in enumerate([Pause.SNAPSHOT, Pause.VALIDATION, Pause.SAVE], start=5):
        timer.begin(number)
        clock.now += 1
        timer.finish(number)
        pause(kind, 8)
        clock.now += 2  # a framework fetches its next batch
    timer.begin(8)
    timer.finish(9)  # Lightning counts each of two optimizers

    [first] = sent
    assert first == FirstStep(Stepped(5, 1, 0), telemetry.file.path, first.session)
    steps = StepReader(first.path).new_session_steps(first.session)
    assert steps == [Stepped(5, 1, 0), Stepped(6, 3, 8), Stepped(7, 3, 8), Stepped(9, 1, 16)]


def test_every_step_is_a_message_if_there_is_no_telemetry_file(telemetry, clock):
    telemetry.file = None
    timer = StepTimer((sent := []).append)
    for number in (1, 2, 3):
        timer.begin(number)
        clock.now += 1
        timer.finish(number)
    assert [sent[0].first, *sent[1:]] == [Stepped(1, 1), Stepped(2, 1), Stepped(3, 1)]


def test_the_time_between_two_loops_is_in_no_step(telemetry, clock):
    timer, seconds = StepTimer(lambda _: None), []
    for number in (1, 2):
        clock.now += 64
        timer.enter_loop()
        timer.begin(number)
        clock.now += 1
        seconds.append(timer.finish(number))
        timer.leave_loop()
    assert seconds == [1, 1]


def test_the_optimizers_steps_count_until_a_session_begins(telemetry):
    for _ in range(3):
        telemetry._after_update(is_new_step=True, is_step_over=True)
    assert telemetry.record.steps == 3

    telemetry.begin_session()
    telemetry._after_update(is_new_step=True, is_step_over=True)
    StepTimer(lambda _: None).finish(41)
    assert telemetry.record.steps == 1


def test_the_replay_of_a_graph_is_progress(telemetry, monkeypatch):
    class Graph:
        def replay(self):
            return self

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    telemetry._patch_cuda_graphs()

    graph = Graph()
    assert graph.replay() is graph
    assert telemetry._compiled.has_updated


def test_cupti_is_released_before_torchs_profiler_starts(telemetry, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.autograd.profiler, "_prepare_profiler", lambda: calls.append("kineto"))
    monkeypatch.setattr(torch.autograd.profiler, "_disable_profiler", lambda: None)
    telemetry._timing = SimpleNamespace(kernels=SimpleNamespace(release_cupti=lambda: calls.append("released")))
    backends = telemetry._patch_profilers()

    torch.autograd.profiler._prepare_profiler()
    assert (calls, backends.is_torch_profiler_busy) == (["released", "kineto"], True)
    torch.autograd.profiler._disable_profiler()
    assert not backends.is_torch_profiler_busy
