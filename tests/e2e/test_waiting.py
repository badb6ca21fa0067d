"""Jobs whose pods can't start."""

import json

import pytest

from tests.e2e.cluster import CommandFailed, wait_for
from tests.e2e.jobs import IDLE, manifest

SOON = {"placementTimeout": "4s"}


def placed(job):
    return [pod for pod in job.pods().values() if "nodeName" in pod["spec"]]


@pytest.mark.slow
def test_two_three_pod_jobs_on_four_slots_both_finish(job):
    jobs = [job, job.another("b")]
    for each in jobs:
        each.apply(IDLE, pod={"schedulingGates": [{"name": "rtj.dev/test"}]})
    assert "rtj.dev/test" in job.wait_for_reason("SchedulingGated")
    ungate = '--patch={"spec": {"schedulingGates": null}}'
    for each in jobs:
        each.cluster.kubectl("patch", "pods", each.pod_name(0), each.pod_name(1), "--type=merge", ungate)
    wait_for(lambda: [len(placed(each)) for each in jobs] == [2, 2], what="each job to hold two slots")
    for each in jobs:
        each.cluster.kubectl("patch", "pods", each.pod_name(2), "--type=merge", ungate)

    assert "2 of 5 nodes fit: 2 are full, 1 is too small" in job.wait_for_reason("ClusterBusy")
    assert not any(list(each.folder.glob("started-*")) for each in jobs)
    for each in jobs:
        each.patch(runPolicy=SOON)
        (each.folder / "finish").touch()

    def both_finish():
        for pod in [pod for each in jobs for pod in each.pods().values() if pod["spec"].get("schedulingGates")]:
            job.cluster.kubectl("patch", "pod", pod["metadata"]["name"], "--type=merge", ungate, check=False)
        return all(each.status["phase"] == "Succeeded" for each in jobs)

    wait_for(both_finish, 180, "both jobs to finish")
    assert any(each.events("PodsReleased") for each in jobs)


def test_the_reason_is_in_status_and_idle_gpus_are_given_back(job):
    unpullable, unclaimed = job.another("image"), job.another("claim")
    unpullable.apply(IDLE, replicas=1, container={"image": "rtj.local/typo:1", "imagePullPolicy": "Never"})
    wait_for(lambda: placed(unpullable), what="the first job to take a GPU")
    job.apply(IDLE, replicas=4)
    unclaimed.apply(IDLE, pod={"volumes": [{"name": "shared", "persistentVolumeClaim": {"claimName": "typo"}}]})

    assert "asks for 4 pods of 1 GPU; 3 of 5 nodes fit: 1 is full" in job.wait_for_reason("ClusterBusy")
    assert "rtj.local/typo:1" in unpullable.wait_for_reason("ImagePullFailed")
    assert '"typo" not found' in unclaimed.wait_for_reason("ClaimNotReady")
    job.patch(replicas=5)
    assert "can never fit" in job.wait_for_reason("NeverFits")

    for each in (job, unpullable):
        each.patch(runPolicy=SOON)
    for each in (job, unpullable):
        wait_for(lambda each=each: not placed(each), what="the GPUs to be given back")
        assert (each.waiting is not None, len(each.events("Waiting")), each.status["attempt"]) == (True, 1, 0)


@pytest.mark.slow
def test_a_quotas_refusal_is_in_status_and_the_job_starts_when_it_is_raised(job, job_name):
    kubectl = job.cluster.kubectl
    namespace = f"--namespace={job_name}"
    kubectl("create", "namespace", job_name)
    try:
        kubectl("create", "quota", "two", "--hard=pods=2", namespace)
        kubectl("wait", "--for=jsonpath={.status.used.pods}=0", "quota/two", namespace)
        document = manifest(job_name, ("true",), pod={"volumes": []}, container={"volumeMounts": [], "workingDir": "/"})
        kubectl("apply", namespace, "--filename=-", stdin=json.dumps(document))

        kubectl("wait", "--for=condition=Waiting", f"rtj/{job_name}", namespace, "--timeout=60s")
        waiting = job.cluster.get("rtj", job_name, job_name)["status"]["conditions"][0]
        assert waiting["reason"] == "QuotaExceeded"
        assert "exceeded quota: two, requested: pods=1, used: pods=2, limited: pods=2" in waiting["message"]

        kubectl("patch", "quota", "two", namespace, '--patch={"spec": {"hard": {"pods": 3}}}')
        kubectl("wait", "--for=condition=Succeeded", f"rtj/{job_name}", namespace, "--timeout=60s")
    finally:
        kubectl("delete", "namespace", job_name, "--wait=false")


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"elasticPolicy": {"minReplicas": 4}}, "spec.replicas.*must be at least elasticPolicy.minReplicas"),
        ({"elasticPolicy": {"multipleOf": 2}}, "must be a multiple of elasticPolicy.multipleOf"),
        ({"elasticPolicy": {"sizes": [3], "multipleOf": 3}}, "takes multipleOf or sizes, not both"),
        ({"runPolicy": {"schedulingPolicy": {"queue": "q"}}}, "Volcano is not installed"),
        ({"runPolicy": {"schedulingPolicy": {"minAvailable": 3}}}, "needs spec.template.spec.schedulerName"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_at_apply(cluster, spec, said):
    with pytest.raises(CommandFailed, match=said):
        cluster.apply(manifest("refused", **spec))


def test_scaling_to_a_size_that_is_not_allowed_is_refused(job):
    job.apply(replicas=4, elasticPolicy={"sizes": [2, 4]}, suspend=True)

    with pytest.raises(CommandFailed, match=r"must be one of elasticPolicy\.sizes"):
        job.cluster.kubectl("scale", f"rtj/{job.name}", "--replicas=3")
