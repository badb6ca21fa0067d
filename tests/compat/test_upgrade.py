"""An upgrade from a released chart and image. RTJ_TEST_RELEASE names another commit to start from."""

import json
import os
from pathlib import Path

import pytest

from rtj.sandbox import WORKSPACE_IMAGE, Sandbox
from rtj.sandbox.chart import VALUES
from tests.e2e import deployment
from tests.e2e.cluster import REAL_IMAGE, Cluster
from tests.e2e.deployment import NAMESPACE
from tests.e2e.jobs import Job
from tests.jobs.steered import KILL
from tests.packages import REPOSITORY, run, unpacked

RELEASE = os.environ.get("RTJ_TEST_RELEASE", "cdfe312")
OLD_IMAGE, NEW_IMAGE = REAL_IMAGE, WORKSPACE_IMAGE
HELM_OPTIONS = (NAMESPACE, "--wait", "--timeout=120s", "--values=-")


@pytest.fixture
def cluster(tmp_path):
    sandbox = Sandbox(tmp_path / "sandbox")
    sandbox.up(chart=None)
    yield Cluster(sandbox)
    sandbox.down(purge=True)


def install_release(cluster: Cluster, folder: Path) -> None:
    run("git", "archive", "--prefix=old/", f"--output={folder}/old.tar.gz", RELEASE, cwd=REPOSITORY)
    old = unpacked(folder / "old.tar.gz", folder / "release")
    run(old / ".ci/build-image", folder / "image.tar", cwd=old)
    cluster.sandbox.load(folder / "image.tar")
    image = dict(zip(("repository", "tag"), OLD_IMAGE.split(":"), strict=True), pullPolicy="Never")
    values = json.dumps(VALUES | {"image": image})
    cluster.helm("install", "rtj", old / "charts/rtj", "--create-namespace", *HELM_OPTIONS, stdin=values)


def sidecar_images(job: Job) -> list[str]:
    return [pod["spec"]["initContainers"][0]["image"] for pod in job.pods().values()]


def test_a_running_job_keeps_its_release_through_an_upgrade_until_it_is_resumed(
    cluster: Cluster, tmp_path: Path
) -> None:
    install_release(cluster, tmp_path)
    at_every_step = {"overhead": 1}  # however busy the machine is
    job = Job(cluster, "lasting").apply(snapshots=at_every_step).wait_for_steps()
    saved, pods = job.save(), job.pod_uids()

    # Helm alone, which leaves the old CRD in place.
    cluster.helm("upgrade", "rtj", "charts/rtj", "--reuse-values", *HELM_OPTIONS, stdin=json.dumps(VALUES))
    deployment.wait_for_leader(cluster)

    assert job.save() > saved
    assert (job.status["attempt"], job.pod_uids()) == (1, pods)
    assert "apply its CRD" in job.wait_for_event("StatusRefused")["message"]

    job.wait_for_more_steps(1, count=20).run_in_rank(1, KILL)
    assert job.wait_for_recovery(1)["stepsLost"] <= 2
    assert job.pod_uids() == pods

    job.wait_for_more_steps(2).evict(2)
    assert job.wait_for_recovery(2)["stepsLost"] == 0
    assert job.pod_uids()[2] != pods[2]
    assert sidecar_images(job) == [OLD_IMAGE] * 3
    assert "sidecarImage" not in job.status
    assert not job.events("SaveMissed")

    # With the new CRD, the image is pinned in status too. This time the pod is lost without a save.
    cluster.kubectl("apply", "--filename=crds")
    job.wait_for_status(lambda status: status.get("sidecarImage") == OLD_IMAGE, "the pin")
    job.wait_for_more_steps(3)
    cluster.kubectl("delete", "pod", job.pod_name(0), "--force", "--grace-period=0")
    job.wait_for_recovery(3)
    job.wait_for_more_steps(4)
    assert job.pod_uids()[0] != pods[0]
    assert sidecar_images(job) == [OLD_IMAGE] * 3

    newer = job.another("new").apply(replicas=1, container={"resources": {}}).wait_for_steps()
    assert (sidecar_images(newer), newer.status["sidecarImage"]) == ([NEW_IMAGE], NEW_IMAGE)
    newer.finish()

    job.patch(suspend=True)
    suspended_at = job.wait_for_phase("Suspended")["checkpointStep"]
    job.wait_for(lambda: not job.pods(), "the pods to be deleted")
    job.patch(suspend=False)
    job.wait_for_steps(attempt=5)

    assert (sidecar_images(job), job.status["sidecarImage"]) == ([NEW_IMAGE] * 3, NEW_IMAGE)
    assert job.log("step", rank=0, attempt=5)[0]["step"] == suspended_at + 1
    assert job.finish()["attempt"] == 5
    suspect = [each for each in job.events() if each["reason"].startswith(("Snapshot", "Save", "SidecarImagesDiffer"))]
    assert [each["reason"] for each in suspect] in ([], ["SaveMissed"])  # for the pod that was deleted by force
