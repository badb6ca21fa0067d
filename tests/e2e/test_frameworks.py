"""The examples for Lightning and the Hugging Face Trainer, side by side through a preemption, and the one for NVRx."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import yaml

from tests.e2e.cluster import REPOSITORY

STEPS = 250  # of 0.1 s: the job that starts first must still be training when the other has caught up


def apply_example(job, example):
    manifest = yaml.safe_load((REPOSITORY / "examples" / example / "job.yaml").read_text())
    manifest["metadata"]["name"] = job.name
    spec = manifest["spec"]
    spec["checkpoint"]["path"] = f"/shared/{job.name}/checkpoints"
    spec["stragglers"] = {"reportInterval": "1s", "action": "Report"}
    (trainer,) = spec["template"]["spec"]["containers"]
    trainer["command"] += [f"--steps={STEPS}", "--log-every=1"]
    del trainer["resources"]  # with a GPU each, the four pods would leave no node for a replacement
    job.cluster.apply(manifest)


@contextmanager
def following(job, pod):
    """Keep the pod's log, which an eviction would take with it."""
    with (job.folder / "first.log").open("w") as file:
        command = ["kubectl", "logs", "--follow", pod, "--container=trainer"]
        follower = subprocess.Popen(command, stdout=file, env=job.cluster.env)
    try:
        yield
    finally:
        follower.kill()
        follower.wait()


def log_of_rank_0(job, first_pod):
    last_pod = job.pod_name(0)
    log = job.cluster.kubectl("logs", last_pod, "--container=trainer")
    return log if last_pod == first_pod else (job.folder / "first.log").read_text() + log


@pytest.mark.slow  # tests/integration/frameworks runs both under real supervisors
def test_both_examples_lose_no_step_to_a_preemption_and_log_their_scores(job):
    jobs = [job, job.another("hf")]
    for each, example in zip(jobs, ["lightning", "huggingface"], strict=True):
        apply_example(each, example)
    for each in jobs:
        each.wait_for_status(lambda status: status.get("step"), "a first step")
    first_pods = [each.pod_name(0) for each in jobs]
    shared = sorted(jobs[0].nodes() & jobs[1].nodes())
    doomed = shared[:1] or [each.node(1) for each in jobs]

    with ExitStack() as stack:
        for each, pod in zip(jobs, first_pods, strict=True):
            stack.enter_context(following(each, pod))
        pool = stack.enter_context(ThreadPoolExecutor())
        preemptions = [pool.submit(job.cluster.faults.preempt, node, notice=20) for node in doomed]
        statuses = [each.wait_for_phase("Succeeded") for each in jobs]
        assert all(preemption.result() for preemption in preemptions)

    for each, pod, status in zip(jobs, first_pods, statuses, strict=True):
        log = log_of_rank_0(each, pod)
        assert {(incident["kind"], incident["stepsLost"]) for incident in status["incidents"]} == {("Preemption", 0)}
        assert (status["step"], status["checkpointStep"], status["restartsCounted"]) == (STEPS, STEPS, 0)
        assert "goodput" in status
        assert [int(step) for step in re.findall(r"^step (\d+) loss=", log, re.MULTILINE)] == [*range(1, STEPS + 1)]
        assert re.search(r"^step \d+ .*stragglers/relative_min=", log, re.MULTILINE)
        assert log.count("finished after") == 1


def test_a_scripts_own_nvrx_sections_reach_the_status(job):
    manifest = yaml.safe_load((REPOSITORY / "examples/nvrx/job.yaml").read_text())
    manifest["metadata"]["name"] = job.name
    manifest["spec"]["stragglers"]["reportInterval"] = "1s"
    job.cluster.apply(manifest)

    def has_them(status):
        worst = status.get("stragglers", {}).get("sections", ())
        return {"forward", "nvrx/forward"} <= {each["section"] for each in worst}

    job.wait_for_status(has_them, "NVRx's sections")
