"""Manifests as people write them."""

import json
import subprocess

import pytest

from rtj.sandbox import WORKSPACE_IMAGE
from tests.e2e import deployment
from tests.e2e.cluster import CommandFailed, wait_for
from tests.e2e.jobs import manifest

SHARED = {"name": "shared", "mountPath": "/shared"}
CLAIM = {"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}


def try_applying(cluster, job):
    """Return whether it was accepted, and what kubectl said."""
    command = ["kubectl", "apply", "--dry-run=server", "--filename=-"]
    result = subprocess.run(command, input=json.dumps(job), env=cluster.env, capture_output=True, text=True)
    return result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ({"replicaz": 2}, "spec.replicaz"),
        ({"replicas": 0}, "spec.replicas"),
        ({"nprocPerNode": "all"}, "spec.nprocPerNode"),
        ({"checkpoint": {"interval": "10 minutes"}}, "spec.checkpoint.interval"),
        ({"checkpoint": {"interval": "0s"}}, "spec.checkpoint.interval"),
        ({"checkpoint": {"path": "relative"}}, "spec.checkpoint.path"),
        ({"preemption": {"signal": "SIGKILL"}}, "spec.preemption.signal"),
        ({"launcher": {"kind": "Ray"}}, '"Auto", "Torch", "Process", "MPI", "XLA"'),
        ({"launcher": {"mpi": {"processes": 3}}}, "mpi needs kind: MPI"),
        ({"profiling": {"workers": ["rank-0"]}}, "workers and steps must be set together"),
        ({"runPolicy": {"backofLimit": 1}}, "spec.runPolicy.backofLimit"),
        ({"container": {"imagePullPolicie": "Never"}}, "spec.template.spec.containers[0].imagePullPolicie"),
        ({"container": {"env": {"A": "b"}}}, "env"),
        ({"container": {"env": [{"name": "A", "value": 1}]}}, "env.value"),
        ({"container": {"volumeMounts": [{"name": "data", "mountPath": "/d"}]}}, "containers[0].volumeMounts[0].name"),
        ({"container": {"volumeMounts": [{"name": "shared", "mountPath": "/rtj"}]}}, "volumeMounts[0].mountPath"),
        ({"pod": {"nodeSelectors": {}}}, "spec.template.spec.nodeSelectors"),
        ({"pod": {"containers": [{"name": "main", "image": "i"}]}}, "must name its command"),
        ({"pod": {"containers": [{"name": n, "image": "i", "command": ["x"]} for n in "ab"]}}, "named trainer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_by_name(cluster, mistake, named):
    accepted, said = try_applying(cluster, manifest("mistaken", **mistake))

    assert not accepted
    assert named in said


def test_a_mistake_that_slips_past_an_absent_webhook_fails_the_job_by_name(job):
    with deployment.stopped(job.cluster):
        job.apply(pod={"nodeSelectors": {}})

    assert "spec.template.spec.nodeSelectors" in job.wait_for_phase("Failed")["conditions"][-1]["message"]


@pytest.mark.parametrize(
    ("path", "warning"), [("/scratch/run", "is on an emptyDir"), ("/sharedish", "is on no volume"), ("/shared/a", None)]
)
def test_checkpoints_that_would_be_lost_get_a_warning(cluster, path, warning):
    job = manifest(
        "warned",
        checkpoint={"path": path},
        pod={"volumes": [CLAIM, {"name": "scratch", "emptyDir": {}}]},
        container={"volumeMounts": [SHARED, {"name": "scratch", "mountPath": "/scratch"}]},
    )

    accepted, said = try_applying(cluster, job)

    assert accepted
    assert f"Warning: spec.checkpoint.path {path} {warning}" in said if warning else said == ""


def test_a_name_of_100_characters_is_refused(cluster):
    accepted, said = try_applying(cluster, manifest("x" * 100))

    assert not accepted
    assert "metadata.name" in said
    assert "63" in said


@pytest.mark.parametrize("job_name", ["9.long-" + "x" * 56])
def test_a_name_of_63_characters_runs_with_a_host_name_each_and_enough_shared_memory(job):
    job.apply(("sh", "-c", "hostname >> hosts && head -c 100000000 /dev/zero > /dev/shm/big"))

    assert job.wait_for_phase("Succeeded")["incidents"] == []
    assert len(set((job.folder / "hosts").read_text().split())) == 3


def test_the_users_own_shared_memory_is_the_only_one(job):
    job.apply(
        ("sh", "-c", "df --output=size -m /dev/shm > size"),
        replicas=1,
        pod={"volumes": [CLAIM, {"name": "mine", "emptyDir": {"medium": "Memory", "sizeLimit": "200Mi"}}]},
        container={"volumeMounts": [SHARED, {"name": "mine", "mountPath": "/dev/shm/"}]},
    ).wait_for_phase("Succeeded")

    mounts = job.pods()[0]["spec"]["containers"][0]["volumeMounts"]
    assert [mount["name"] for mount in mounts if mount["mountPath"].startswith("/dev/shm")] == ["mine"]
    assert (job.folder / "size").read_text().split()[-1] == "200"


def test_a_restricted_namespace_another_user_and_a_read_only_root(job):
    cluster, namespace = job.cluster, f"--namespace={job.name}"
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": job.name, "labels": labels}})
    wait_for(lambda: cluster.kubectl("get", namespace, "serviceaccount/default", "--ignore-not-found"))
    user = {"runAsUser": 12345, "runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    rights = {"readOnlyRootFilesystem": True, "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    document = manifest(
        job.name,
        ("torchrun", "/examples/gpt/train.py", "--steps=5", "--pace=0"),
        replicas=1,
        checkpoint={"path": "/scratch"},
        pod={"securityContext": user, "volumes": [{"name": "scratch", "emptyDir": {}}]},
        container={
            "securityContext": rights,
            "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
            "workingDir": "/",
        },
    )
    cluster.apply(document | {"metadata": {"name": job.name, "namespace": job.name}})

    def ended():
        status = cluster.get("rtj", job.name, namespace=job.name).get("status", {})
        return status.get("phase") in ("Succeeded", "Failed") and status

    try:
        status = wait_for(ended, 90, "the job's end")
        log = cluster.kubectl("logs", namespace, "--selector=rtj.dev/job-name", "--tail=-1")
        assert (status["phase"], status["attempt"], status["checkpointStep"]) == ("Succeeded", 1, 5), log
        assert "rank(s) warm" in log
    finally:
        cluster.kubectl("delete", "namespace", job.name, "--wait=false")


def test_the_templates_own_settings_work_and_a_running_job_can_be_profiled(job):
    """One job serves for both, to spare a start."""
    on_two = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node2", "node4"]}]}
    fetch = {"name": "fetch", "image": WORKSPACE_IMAGE, "command": ["cp", "plain.py", "fetched.py"]}
    pod = {
        "hostNetwork": True,
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_two]}}
        },
        "initContainers": [fetch | {"workingDir": f"/shared/{job.name}", "volumeMounts": [SHARED]}],
    }
    document = manifest(job.name, ("python", "fetched.py"), replicas=2, pod=pod)
    document["spec"]["template"]["metadata"] = {"labels": {"team": "a"}, "annotations": {"note": "kept"}}
    job.cluster.apply(document)
    job.wait_for_steps().run_in_rank(1, "raise ValueError")
    job.wait_for_steps(attempt=2)

    assert job.nodes() == {"node2", "node4"}
    for each in job.pods().values():
        assert (each["metadata"]["labels"]["team"], each["metadata"]["annotations"]["note"]) == ("a", "kept")
        assert each["status"]["podIP"] == each["status"]["hostIP"]

    start = len(job.log("step", rank=0, attempt=2)) + 30
    job.patch(profiling={"workers": ["rank-1*"], "steps": {"start": start, "stop": start + 2}})
    status = job.wait_for_status(lambda status: status.get("profiling", {}).get("phase") == "Done", "a trace")

    [trace] = status["profiling"]["traces"]
    events = json.loads((job.cluster.shared / trace["path"].removeprefix("/shared/")).read_text())["traceEvents"]
    steps = sorted(each["name"] for each in events if each.get("name", "").startswith("ProfilerStep"))
    assert (trace["worker"], status["attempt"]) == ("rank-1", 2)
    assert set(steps) == {f"ProfilerStep#{start}", f"ProfilerStep#{start + 1}"}


def test_what_a_running_job_may_not_change_can_be_changed_while_it_is_suspended(job):
    job.apply(("sleep", "600"), replicas=1)
    changes = {
        "spec.template": {"template": {"spec": {"priorityClassName": "system-node-critical"}}},
        "spec.nprocPerNode": {"nprocPerNode": 2},
        "spec.launcher.kind": {"launcher": {"kind": "Process"}},
        "spec.launcher.warmStart": {"launcher": {"warmStart": False}},
        "spec.checkpoint.path": {"checkpoint": {"path": "/shared/other"}},
    }
    for field, change in changes.items():
        with pytest.raises(CommandFailed, match=f"{field}.*only while the job is suspended"):
            job.patch(**change)
    job.patch(nprocPerNode="auto", checkpoint={"keep": 9}, runPolicy={"backoffLimit": 9})

    job.patch(suspend=True)
    for change in changes.values():
        job.patch(**change)

    assert job.cluster.get("rtj", job.name)["spec"]["nprocPerNode"] == 2


def test_kubectl_explains_the_fields(cluster):
    assert "restarts after crashes" in cluster.kubectl("explain", "rtj.spec.runPolicy.backoffLimit")
