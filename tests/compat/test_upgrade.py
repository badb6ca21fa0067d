"""An upgrade from an earlier commit's chart and image. RTJ_TEST_RELEASE names the commit."""

import json
import os
from pathlib import Path

import pytest

from rtj.sandbox import Sandbox
from rtj.sandbox.chart import VALUES
from tests.e2e import deployment
from tests.e2e.cluster import REAL_IMAGE, Cluster
from tests.e2e.deployment import NAMESPACE
from tests.e2e.jobs import KILL, Job
from tests.packages import REPOSITORY, run, unpacked

WAIT = (NAMESPACE, "--wait", "--timeout=120s", "--values=-")


def release() -> str:
    """By default the last commit that had one replica and one CRD."""
    adding = ("git", "log", "--diff-filter=A", "--format=%H", "--", "crds/traininghistories.yaml")
    return os.environ.get("RTJ_TEST_RELEASE") or f"{run(*adding, cwd=REPOSITORY).split()[-1]}~"


@pytest.fixture
def cluster(tmp_path):
    sandbox = Sandbox(tmp_path / "sandbox")
    sandbox.up(chart=None)
    yield Cluster(sandbox)
    sandbox.down(purge=True)


def test_a_job_trains_through_an_upgrade_and_then_with_pods_of_both_releases(cluster: Cluster, tmp_path: Path) -> None:
    run("git", "archive", "--prefix=old/", f"--output={tmp_path}/old.tar.gz", release(), cwd=REPOSITORY)
    old = unpacked(tmp_path / "old.tar.gz", tmp_path / "release")
    run(old / ".ci/build-image", tmp_path / "image.tar", cwd=old)
    cluster.sandbox.load(tmp_path / "image.tar")
    image = dict(zip(("repository", "tag"), REAL_IMAGE.split(":"), strict=True), pullPolicy="Never")
    values = json.dumps(VALUES | {"image": image})
    cluster.helm("install", "rtj", old / "charts/rtj", "--create-namespace", *WAIT, stdin=values)
    job = Job(cluster, "lasting").apply().wait_for_steps()
    saved, pods = job.save(), job.pod_uids()

    cluster.kubectl("apply", "--filename=crds")
    cluster.helm("upgrade", "rtj", "charts/rtj", "--reuse-values", *WAIT, stdin=json.dumps(VALUES))

    deployment.wait_for_leader(cluster)
    assert job.save() > saved
    assert (job.status["attempt"], job.pod_uids()) == (1, pods)
    job.run_in_rank(1, KILL)
    assert job.wait_for_recovery()["stepsLost"] <= 2
    for incidents, node_rank in ((2, 2), (4, 0)):  # a new pod follows an old rank 0, and then leads an old pod
        job.wait_for_more_steps(incidents).evict(node_rank)
        assert job.wait_for_recovery(incidents)["stepsLost"] == 0
        job.wait_for_more_steps(incidents + 1, count=20)
        job.run_in_rank(1, KILL)
        job.wait_for_recovery(incidents + 1)
    sidecars = [pod["spec"]["initContainers"][0]["image"] for _, pod in sorted(job.pods().items())]
    assert [each == REAL_IMAGE for each in sidecars] == [False, True, False]
    assert job.finish()["attempt"] == 6
    assert not [each["message"] for each in job.events() if each["reason"].startswith(("Snapshot", "Save"))]
