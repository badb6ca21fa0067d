"""The examples of both callbacks, on two ranks."""

import re
from pathlib import Path

import pytest

from tests.gpu.machine import ON_GPU

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("example", ["lightning", "huggingface"])
def test_a_framework_saves_at_a_preemption_and_goes_on_from_that_step(start_job, folder, example):
    command = ("python", EXAMPLES / example / "train.py", "--steps=100000", "--log-every=1", "--pace=0.05")
    job = start_job(*command, env={"NCCL_DEBUG": "VERSION"}, replicas=2, checkpoint={"path": str(folder / "saved")})
    job.wait(lambda: job.step >= 3, "some steps", incidents=0, timeout=150)

    job.preempt(1)
    job.wait(lambda: job.status.attempt == 2 and job.step, "a step of the next attempt", incidents=1, timeout=150)

    stopped_at = int(re.search(r"Stopped on request at step (\d+)$", job.log, re.MULTILINE)[1])
    assert job.run.progress.resumed_step == stopped_at > 0
    job.wait(lambda: f"step {stopped_at + 2} loss=" in job.log, "its losses", incidents=1)
    losses = {int(step): float(loss) for step, loss in re.findall(r"^step (\d+) loss=(\S+)", job.log, re.MULTILINE)}
    assert losses[stopped_at + 1] < 0.9 * losses[1]
    assert ("NCCL version" in job.log) == ON_GPU
    assert "ColdStart" not in job.warnings


@pytest.mark.slow
@pytest.mark.parametrize("example", ["lightning", "huggingface"])
def test_a_framework_resumes_from_a_peers_memory_after_a_pod_is_killed(start_job, folder, example):
    command = ("python", EXAMPLES / example / "train.py", "--steps=100000", "--log-every=1", "--pace=0.05")
    checkpoint = {"path": str(folder / "saved"), "interval": "1h", "snapshots": {"overhead": 0.5}}
    job = start_job(*command, replicas=2, checkpoint=checkpoint)
    job.wait(lambda: job.step >= 20, "some steps", incidents=0, timeout=150)

    job.node(1).kill()
    job.wait(lambda: job.status.attempt == 2 and job.step, "a step of the next attempt", incidents=1, timeout=150)

    assert int(re.search(r"Resumed at step (\d+) from memory", job.log)[1]) >= 10
    assert not [reason for reason in job.warnings if "Snapshot" in reason]
