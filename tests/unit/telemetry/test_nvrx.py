"""The real NVRx, with a stand-in for its CUPTI extension that is modelled on that extension's source."""

import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.unit.telemetry.rig import Rig
from trainer_sidecar.telemetry import patches
from trainer_sidecar.telemetry.nvrx import KernelSampler, NvrxReportForwarder

NVRX = Path(sys.prefix) / "nvrx"
pytestmark = pytest.mark.skipif(not NVRX.exists(), reason="`make test` installs NVRx")


class Cupti:
    def __init__(self):
        self.profiler = lambda: None
        self.calls = []

    def CuptiProfiler(self, **sizes):
        if self.profiler():
            raise RuntimeError("Only one CuptiProfiler instance is allowed.")
        profiler = Profiler(self.calls)
        self.profiler = weakref.ref(profiler)
        return profiler


class Profiler:
    def __init__(self, calls):
        self._calls = calls

    def __getattr__(self, name):
        return lambda: self._calls.append(name)

    def get_stats(self):
        self._calls.append("get_stats")
        stats = SimpleNamespace(min=1.0, max=900.0, median=200.0, avg=250.0, stddev=1.0, num_calls=8)
        return {"gemm_blk_1_1_1_grid_2_2_2": stats, "ncclDevKernel_AllReduce": stats, "ncclKernel_AllGather": stats}


@pytest.fixture
def cupti(monkeypatch):
    monkeypatch.syspath_prepend(NVRX)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(patches, "PATCHES", [each for each in patches.PATCHES if "nvidia" in each.target.module])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setitem(sys.modules, "nvrx_cupti_module", Cupti())
    yield sys.modules["nvrx_cupti_module"]
    for name in [name for name in sys.modules if name.startswith("nvidia_resiliency_ext")]:
        del sys.modules[name]


@pytest.fixture
def rig(tmp_path, cupti):
    rig = Rig(tmp_path, on_gpu=True)
    rig.sampler = KernelSampler(SimpleNamespace(cuda=rig.gpu), lambda: rig.now)
    rig.sampler.install(rig.timer)
    NvrxReportForwarder(rig.timer).install()
    return rig


def train(rig, until):
    while rig.timer.finished_steps < until:
        rig.step()
        rig.idle(1000)


def kernels_of(rig):
    return [(kernel.median_seconds, kernel.total_seconds) for kernel in rig.metadata().kernels]


def test_a_few_steps_are_profiled_and_read_without_waiting_or_nccls_kernels(rig, cupti):
    train(rig, 25)
    for _ in range(3):
        rig.step()
    assert cupti.calls == ["initialize", "start", "stop"]  # the device is still at it

    train(rig, 60)
    assert cupti.calls[1:] == ["start", "stop", "get_stats", "reset"] * 2
    assert (kernels_of(rig), rig.gpu.synchronisations) == ([(200e-6, 2e-3)], 0)
    assert [step.number for step in rig.reader.new_timed_steps() if step.is_disturbed] == [26, 51]


def test_the_kernels_of_a_step_that_evaluates_are_thrown_away(rig):
    train(rig, 25)
    rig.timer.begin_evaluation()
    train(rig, 30)
    assert kernels_of(rig) == []


def test_cupti_is_released_for_good(rig, cupti):
    train(rig, 25)
    rig.sampler.release_cupti()
    train(rig, 60)
    assert cupti.calls == ["initialize", "start", "stop", "reset", "shutdown"]


def test_nsight_has_it_from_the_start(rig, cupti, monkeypatch):
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    train(rig, 30)
    assert cupti.calls == []


def test_without_the_extension_sections_go_on_in_silence(rig, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "nvrx_cupti_module", None)
    train(rig, 30)
    assert (len(rig.published()), capsys.readouterr().err) == (27, "")


def test_an_extension_that_cannot_load_is_one_line_in_the_log(rig, monkeypatch, tmp_path, capsys):
    monkeypatch.delitem(sys.modules, "nvrx_cupti_module", raising=False)
    (tmp_path / "nvrx_cupti_module.py").write_text("raise ImportError('libcupti.so.12: cannot open shared object')")
    monkeypatch.syspath_prepend(tmp_path)
    train(rig, 60)
    [line] = capsys.readouterr().err.splitlines()
    assert (len(rig.published()), "kernels are not timed" in line, "libcupti.so.12" in line) == (57, True, True)


@pytest.mark.parametrize("begins_at", [2, 25])
def test_a_scripts_detector_gets_cupti_and_its_reports_are_forwarded(rig, cupti, begins_at):
    train(rig, begins_at)
    from nvidia_resiliency_ext.straggler import Detector, Statistic

    Detector.initialize()
    cupti.calls.clear()
    train(rig, 50)
    Detector.generate_report()
    train(rig, 54)
    with Detector.detection_section("load"), Detector.detection_section("/a/long/path" * 9 + "/train.py:12"):
        pass
    report = Detector.generate_report()

    metadata = rig.metadata()
    seconds = report.local_section_summaries["load"][Statistic.MED] / 1000
    assert metadata.forwarded["nvrx/load"] == pytest.approx(seconds, abs=1e-7)
    assert [(len(name), name[-11:]) for name in metadata.forwarded] == [(64, "train.py:12"), (9, "nvrx/load")]
    assert (kernels_of(rig), metadata.kernels_step, metadata.forwarded_step) == ([(200e-6, 2e-3 / 4)], 55, 55)
    assert cupti.calls.count("start") == 1
    Detector.shutdown()


def test_figures_that_are_no_numbers_are_left_out(rig):
    from nvidia_resiliency_ext.straggler import Statistic
    from nvidia_resiliency_ext.straggler.reporting import ReportGenerator

    summaries = {"good": {Statistic.MED: 1500.0}, "bad": {Statistic.MED: float("nan")}}
    ReportGenerator(["individual_perf_scores"]).generate_report(section_summaries=summaries, kernel_summaries={})
    assert rig.metadata().forwarded == {"nvrx/good": 1.5}
