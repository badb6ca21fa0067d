"""How jobs pause, change and end."""

import pytest

from rtj.sandbox import WORKSPACE_IMAGE
from tests.e2e.cluster import wait_for
from tests.e2e.jobs import IDLE, manifest


def test_suspending_and_scaling_lose_no_step(job):
    kubectl = job.apply().wait_for_steps().cluster.kubectl

    job.patch(suspend=True)
    kubectl("wait", "--for=condition=Suspended", f"rtj/{job.name}", "--timeout=60s")
    wait_for(lambda: not job.all_pods(), what="no pods")
    job.patch(suspend=False)
    job.wait_for_steps(attempt=2)
    kubectl("scale", f"rtj/{job.name}", "--replicas=2")

    assert job.wait_for_recovery()["kind"] == "Rescale"
    job.assert_no_step_lost()
    status = job.finish()
    assert 0 < status["goodput"] < 1
    header, row = (line.split() for line in kubectl("get", "rtj", job.name).splitlines())
    assert header == ["NAME", "PHASE", "SIZE", "STEP", "RESTARTS", "GOODPUT", "AGE"]
    assert row[1:6] == ["Succeeded", "2", str(job.log("step")[-1]["step"]), "0", str(status["goodput"])]
    job.wait_for_event("Succeeded")
    happenings = "Created PodCreated AttemptStarted Suspending CheckpointSaved Suspended Resumed Rescale Recovered"
    assert set(happenings.split()) <= {event["reason"] for event in job.events()}


def test_the_deadline_saves_and_fails_the_job_and_the_ttl_deletes_it(job):
    job.apply(replicas=1).wait_for_steps()

    job.patch(runPolicy={"activeDeadlineSeconds": 1})

    assert job.wait_for_phase("Failed")["conditions"][-1]["reason"] == "DeadlineExceeded"
    wait_for(lambda: job.pods()[0]["status"]["phase"] == "Failed", what="the pod to end")
    assert list((job.folder / "checkpoints").rglob("manifest*"))
    job.patch(runPolicy={"ttlSecondsAfterFinished": 1})
    job.cluster.kubectl("wait", "--for=delete", f"rtj/{job.name}", "--timeout=60s")
    wait_for(lambda: not job.pods(), what="its pods to go with it")


def test_clean_pod_policy_all_deletes_the_pods(job):
    job.apply(IDLE, runPolicy={"cleanPodPolicy": "All"}).wait_for_phase("Running")

    job.finish()

    wait_for(lambda: not job.pods(), what="the pods to go")


def test_a_bad_flag_to_torchrun_fails_the_job_in_torchruns_words(job):
    job.apply(("torchrun", "--nproc-per-node=many", "trainer.py"), replicas=1, runPolicy={"backoffLimit": 0})

    assert "Unsupported nproc_per_node value: many" in job.wait_for_phase("Failed")["conditions"][-1]["message"]


@pytest.mark.slow
def test_a_job_ends_and_frees_its_gpus_while_a_proxy_runs_on(job):
    document = manifest(job.name, ("true",), pod={"terminationGracePeriodSeconds": 1}, container={"resources": {}})
    proxy = {"name": "proxy", "image": WORKSPACE_IMAGE, "command": ["sleep", "infinity"]}
    document["spec"]["template"]["spec"]["containers"].append(proxy | {"resources": {"limits": {"nvidia.com/gpu": 1}}})
    job.cluster.apply(document)

    assert job.wait_for_phase("Succeeded")["attempt"] == 1

    wait_for(lambda: not job.all_pods(), what="no pods")
