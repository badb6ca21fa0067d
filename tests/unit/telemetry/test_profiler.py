"""nsys's command line, and a rank under it on a simulated GPU."""

import contextlib
from types import SimpleNamespace

import pytest

from trainer_sidecar.protocol.profiling import NSYS_REPORT_ENV, ProfileRequest, TraceState, read_request, write_request
from trainer_sidecar.supervisor.monitor import profiling
from trainer_sidecar.telemetry import profiler
from trainer_sidecar.telemetry.sections import SectionTimer


def flags(**options):
    return profiling.nsys_flags(ProfileRequest(("*",), 10, 15, "/traces", options), rank=3)


def test_the_flags_trace_one_range_of_cudas_profiler():
    assert flags().items() >= {
        ("trace", "cuda,cudnn,cublas,nvtx"),
        ("capture-range", "cudaProfilerApi"),
        ("capture-range-end", "stop"),
        ("stop-on-exit", "true"),
        ("output", "/traces/rank-3_10-15_%p.nsys-rep"),
    }


def test_options_replace_add_and_remove_single_flags_but_never_end_the_rank():
    changed = flags(t="cuda", o="{range}/{worker}", sample="", duration="5", **{"--gpu-metrics-devices": "all"})
    assert dict(changed.items() - flags().items()) == {
        "trace": "cuda",
        "output": "/traces/10-15/rank-3.nsys-rep",
        "gpu-metrics-devices": "all",
    }
    assert flags().keys() - changed.keys() == {"sample"}
    assert "capture-range-end" not in flags(c="none")


@pytest.fixture
def rank(tmp_path, monkeypatch):
    monkeypatch.setenv(NSYS_REPORT_ENV, str(tmp_path / "%h.nsys-rep"))
    monkeypatch.setattr(profiler, "_POLL_SECONDS", 0)
    calls, traces, folder = [], [], str(tmp_path)

    def stop():
        calls.append("stop")
        (tmp_path / "host.nsys-rep").touch()

    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: 2,
        memory_allocated=[0, 1 << 30].__getitem__,  # the model is on cuda:1, and the script has set no device
        synchronize=lambda gpu=0: calls.append("wait" if gpu == 1 else "wait for another GPU"),
        profiler=SimpleNamespace(start=lambda: calls.append("start"), stop=stop),
        nvtx=SimpleNamespace(range_start=lambda name: 0, range_end=lambda opened: None),
    )

    def publish(newest):
        traces[:] = newest

    backends = profiler.BackendSelector(SimpleNamespace(cuda=cuda))
    step_profiler = profiler.StepProfiler(
        lambda: read_request(folder), publish, backends, SectionTimer(), contextlib.nullcontext
    )

    def run(*numbers):
        for number in numbers:
            step_profiler.begin_step(number, 0)
            calls.append(number)
            step_profiler.end_step(number)

    write_request(folder, ProfileRequest(("rank-0",), 2, 4, str(tmp_path)))
    return SimpleNamespace(calls=calls, traces=traces, folder=folder, cuda=cuda, backends=backends, run=run)


def test_the_range_holds_the_devices_work_of_just_those_steps(rank, tmp_path):
    rank.run(1, 2, 3, 4, 5)
    [trace] = rank.traces
    assert rank.calls == [1, "wait", "start", 2, 3, "wait", "stop", 4, 5]
    assert (trace.state, trace.path) == (TraceState.WRITTEN, str(tmp_path / "host.nsys-rep"))
    assert "no kernels" in rank.backends.choose("later").note  # nsys has CUPTI still


def test_a_withdrawn_request_ends_the_capture(rank):
    rank.run(1, 2)
    write_request(rank.folder, None)
    rank.run(3, 4)
    [trace] = rank.traces
    assert (rank.calls[-3:], trace.last_step, trace.is_cut_short) == (["stop", 3, 4], 2, False)


@pytest.mark.parametrize("call", ["start", "stop"])
def test_an_error_of_cudas_profiler_is_reported_and_training_goes_on(rank, call):
    setattr(rank.cuda.profiler, call, lambda: 1 / 0)
    rank.run(1, 2, 3, 4)
    [trace] = rank.traces
    assert (trace.state, trace.note) == (TraceState.FAILED, "ZeroDivisionError: division by zero")


def test_a_report_that_nsys_did_not_write_is_not_claimed(rank, monkeypatch):
    monkeypatch.setattr(profiler, "_NSYS_REPORT_SECONDS", -1)
    rank.cuda.profiler.stop = lambda: None
    rank.run(1, 2, 3)
    [trace] = rank.traces
    assert (trace.state, trace.path) == (TraceState.FAILED, "")
