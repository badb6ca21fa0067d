"""CUDA events and CUPTI, which the other tests only model."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.gpu.machine import POD_ENV, needs_gpu

pytestmark = needs_gpu

NVRX = Path(os.environ.get("RTJ_TEST_NVRX", Path(sys.prefix) / "nvrx"))
NVRX_FITS = (torch.version.cuda or "").startswith("12.")  # NVRx 0.4.1 links libcupti.so.12
needs_nvrx = pytest.mark.skipif(not (NVRX.exists() and NVRX_FITS), reason="needs NVRx, and a torch for CUDA 12")

SLOW = 0.05
PRELUDE = f"""
import itertools, os, time, torch, torch.distributed as dist
from torch import nn

rank = int(os.environ["RANK"])
torch.cuda.set_device(0)
dist.init_process_group("nccl")

began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
for _ in range(3):
    began.record(); torch.cuda._sleep(10**8); ended.record(); ended.synchronize()
CYCLES = int(10**8 * {SLOW} * 1000 / began.elapsed_time(ended))
slow_in = os.environ["SLOW_IN"] if rank == dist.get_world_size() - 1 else None

class Delay(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        if slow_in == "forward": torch.cuda._sleep(CYCLES)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        if slow_in == "backward": torch.cuda._sleep(CYCLES)
        return gradient

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(256, 256), nn.BatchNorm1d(256), nn.Linear(256, 256)

    def forward(self, x):
        return self.last(self.norm(Delay.apply(self.first(x))))

model, x = Model().cuda(), torch.randn(64, 256, device="cuda")

def train(steps=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for _ in itertools.islice(itertools.count(), steps):
        if slow_in == "data": time.sleep({SLOW})
        model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
"""
WRAP = {
    "ddp": "model = nn.parallel.DistributedDataParallel(model)\n",
    "fsdp2": "from torch.distributed.fsdp import fully_shard\n"
    "for part in (model.first, model.last, model): fully_shard(part)\n",
}
CAPTURES = """
train(5)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph), torch.no_grad():
    model(x)
graph.replay()
train()
"""
PROFILES = """
train(40)
with torch.profiler.profile() as profile:
    train(30)
assert any(event.device_time_total for event in profile.key_averages())
open("profiled", "w").close()
train()
"""
DETECTS = """
train(40)
try:
    from nvidia_resiliency_ext.attribution.straggler import Detector
except ImportError:
    from nvidia_resiliency_ext.straggler import Detector
Detector.initialize()
while True:
    with Detector.detection_section("five"):
        train(5)
    Detector.generate_report()
"""


@pytest.fixture
def run(start_pod, folder):
    def run(script, slow_in="forward", ranks=1, until=lambda timings: True, warnings=(), **env):
        (folder / "train.py").write_text(PRELUDE + script)
        env = {**POD_ENV, "PYTHONPATH": str(NVRX) if NVRX_FITS else "", **env}
        pod = start_pod("python", "train.py", SLOW_IN=slow_in, RTJ_NPROC_PER_NODE=str(ranks), **env)
        pod.send_desired(report_seconds=2.0)
        pod.wait_until_ready()
        pod.begin(1)

        def wanted():
            assert not pod.report.run.failures
            return [
                each.run.timings for each in pod.reports if each.run and each.run.timings and until(each.run.timings)
            ]

        pod.wait(lambda _: wanted(), "an interval")
        assert re.findall(r"rtj: this rank's ([^:]*)", pod.log) == list(warnings)
        return wanted()[0]

    return run


def slow_sections(timings):
    assert not timings.unreliable_reason
    return {(each.rank, name) for each in timings.ranks for name, took in each.sections.items() if took > SLOW / 2}


@pytest.mark.parametrize("place", ["data", "forward", "backward"])
def test_the_devices_time_is_measured_though_the_host_runs_ahead(run, place):
    assert slow_sections(run("train()", place, RTJ_TIMING="sections")) == {(0, place)}


@pytest.mark.parametrize("place", ["data", "forward", "backward"])
@pytest.mark.parametrize("wrapper", WRAP)
def test_waits_for_nccl_are_in_no_section(run, wrapper, place):
    assert slow_sections(run(WRAP[wrapper] + "train()", place, ranks=2)) == {(1, place)}


def test_nothing_synchronises(run):
    run("train(1)\ntorch.cuda.set_sync_debug_mode('error')\ntrain()", until=lambda timings: timings.last_step > 60)


def test_a_graph_can_be_captured_between_timed_steps(run):
    assert slow_sections(run(CAPTURES, until=lambda timings: timings.first_step > 10)) == {(0, "forward")}


@pytest.mark.skipif(not NVRX.exists() or NVRX_FITS, reason="needs NVRx, and a torch that is not for CUDA 12")
def test_an_nvrx_that_cannot_load_is_one_line_in_the_log(run):
    options = {"until": lambda timings: timings.last_step > 60, "warnings": ["kernels are not timed"]}
    assert slow_sections(run("train()", PYTHONPATH=str(NVRX), **options)) == {(0, "forward")}


@needs_nvrx
def test_cupti_times_kernels_in_seconds(run):
    [rank] = run("train()", until=lambda timings: timings.ranks[0].kernels).ranks
    assert rank.kernels[0].median_seconds == pytest.approx(SLOW, rel=0.5)


@needs_nvrx
def test_torchs_profiler_works_after_rtj_had_cupti(run, folder):
    timings = run(PROFILES, until=lambda timings: timings.first_step > 70)
    assert (folder / "profiled").exists()
    assert timings.ranks[0].kernels == ()


@needs_nvrx
def test_a_scripts_detector_works_after_rtj_had_cupti(run):
    [rank] = run(DETECTS, until=lambda timings: "nvrx/five" in timings.ranks[0].sections).ranks
    assert rank.kernels[0].total_seconds == pytest.approx(SLOW, rel=0.5)
