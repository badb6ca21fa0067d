"""Kernels in real traces, which the other tests only model."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.gpu.machine import needs_gpu
from trainer_sidecar.protocol.profiling import ProfileRequest, TraceState

pytestmark = needs_gpu

# Step N has N long kernels, so the host runs ahead, and their count tells which steps a trace has.
TRAINS = """
import torch
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for number in range(1, 40):
    loss = model(torch.ones(8, device="cuda")).sum()
    for _ in range(number):
        torch.cuda._sleep(10**6)
    loss.backward()
    optimizer.step()
"""
START, STOP = 26, 29  # where rtj's own timing of kernels has CUPTI


@pytest.fixture
def trace_with(start_pod, folder):
    def run(**fields):
        (folder / "train.py").write_text(TRAINS)
        pod = start_pod(sys.executable, "train.py", PATH=os.environ["PATH"])
        pod.send_desired(profiling=ProfileRequest(("rank-0",), START, STOP, str(folder / "traces"), **fields))
        pod.wait_until_ready()
        run = pod.train()
        [trace] = run.traces
        assert (run.failures, trace.state, trace.note) == ((), TraceState.WRITTEN, "")
        return trace.path

    return run


def test_torchs_profiler_has_the_kernels_of_just_those_steps(trace_with):
    events = json.loads(Path(trace_with(may_wrap=False)).read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel" and "spin_kernel" in event["name"]]
    assert len(kernels) == sum(range(START, STOP))


@pytest.mark.skipif(not shutil.which("nsys"), reason="needs Nsight Systems")
def test_nsys_has_the_kernels_of_just_those_steps(trace_with, folder):
    subprocess.run(["nsys", "export", "--type=sqlite", f"--output={folder}/trace.sqlite", trace_with()], check=True)
    query = "SELECT count(*) FROM CUPTI_ACTIVITY_KIND_KERNEL JOIN StringIds ON shortName = id WHERE value = ?"
    with closing(sqlite3.connect(folder / "trace.sqlite")) as database:
        assert database.execute(query, ["spin_kernel"]).fetchone() == (sum(range(START, STOP)),)
