"""Stuck GPUs under a host that spins, and healthy jobs that look like them. On CPUs, the same scripts only sleep."""

import re
from pathlib import Path

import pytest
import torch

from tests.gpu.machine import ON_GPU, needs_gpu

SCRIPT = Path(__file__).with_name("stuck.py")
HANGS = {} if ON_GPU else {"timeout": "3s"}  # at the defaults, a rank that sleeps gets ten minutes
needs_nccl2 = pytest.mark.skipif(not hasattr(torch.distributed, "ProcessGroupNCCL2"), reason="needs torch 2.14")


def hang_of(job, record_property, limit=60):
    """Return the incident, once it is known to have come in time."""
    [incident] = job.wait(lambda: job.status.incidents, "the hang", timeout=150)
    assert incident.kind == "Hang", incident.message
    seconds = incident.time - float(re.search(r"stuck since (\S+)", job.log)[1])
    record_property("seconds_to_name", round(seconds, 1))
    assert seconds < limit
    assert "rtj: this rank's" not in job.log
    return incident


@pytest.mark.parametrize(
    ("case", "ranks", "seconds"),
    [
        pytest.param("receive", 2, 150, id="a rank computes with a receive open"),
        pytest.param("ahead", 1, 50, id="the host is many replays ahead"),
    ],
)
def test_a_healthy_job_is_left_alone(start_job, case, ranks, seconds):
    job = start_job("python", SCRIPT, case, seconds if ON_GPU else 5, replicas=1, nprocPerNode=ranks)

    job.wait(lambda: job.status.is_over, "the end", incidents=0, timeout=seconds + 120)

    assert job.status.phase == "Succeeded"
    [node] = job.nodes.values()
    heartbeats = [report.run.heartbeat for _, report in node.reports if report.run and report.run.heartbeat]
    first_rank = [state for heartbeat in heartbeats if heartbeat.steps for state in heartbeat.ranks if state.rank == 0]
    assert not ON_GPU or max(heartbeat.quiet_seconds for heartbeat in heartbeats) > 0.8 * seconds
    assert max((state.stalled_seconds for state in first_rank), default=0) < 10


@pytest.mark.parametrize(
    ("case", "ranks", "env"),
    [
        pytest.param("compiled", 2, {}, id="in a compiled launch, which holds the GIL"),
        pytest.param("item", 2, {}, id="before it queues a collective"),
        pytest.param("graph", 2, {}, id="in a graph with a collective"),
        pytest.param("item", 1, {}, id="alone"),
        pytest.param("graph", 1, {}, id="alone in a graph"),
        pytest.param("queued", 2, {"TORCH_FR_BUFFER_SIZE": "0"}, id="without the flight recorder", marks=needs_gpu),
        pytest.param("queued", 2, {"TORCH_DIST_USE_NCCL2": "1"}, id="under NCCL2", marks=needs_nccl2),
    ],
)
def test_a_rank_whose_gpu_is_stuck_is_named(start_job, record_property, case, ranks, env):
    job = start_job("python", SCRIPT, case, env=env, replicas=1, nprocPerNode=ranks, hangs=HANGS)

    incident = hang_of(job, record_property)

    assert incident.rank == ranks - 1, incident.message
    assert not ON_GPU or "its GPU has been stuck" in incident.message
    assert "stuck.py" in incident.message


def test_one_of_four_ranks_is_idle_and_deadlocked_although_nccls_threads_poll(start_job, record_property):
    job = start_job("python", SCRIPT, "deadlock", replicas=1, nprocPerNode=4)

    incident = hang_of(job, record_property, limit=30)

    assert (incident.rank, "it is deadlocked" in incident.message) == (3, True), incident.message
    assert "3 ranks wait for it" in incident.message
    [node] = job.nodes.values()
    heartbeats = [report.run.heartbeat for _, report in node.reports if report.run and report.run.heartbeat]
    assert (
        max(
            state.idle_seconds
            for heartbeat in heartbeats
            if heartbeat.steps
            for state in heartbeat.ranks
            if state.rank == 3
        )
        > 10
    )


def test_a_frozen_pod_is_named_and_replaced(start_job):
    job = start_job("python", SCRIPT, "steady", replicas=2, hangs=HANGS)

    def trains(attempt):
        return (run := job.run) and run.attempt == attempt and run.heartbeat and run.heartbeat.steps > 10

    job.wait(lambda: trains(1), "training", incidents=0)
    (frozen := job.node(1)).freeze()
    job.wait(lambda: trains(2), "training on a new pod", incidents=1)

    [incident] = job.status.incidents
    assert (incident.kind, incident.rank, incident.node, incident.counted) == ("Hang", 1, frozen.name, False)
    assert job.node(1) is not frozen
