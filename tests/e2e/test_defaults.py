"""At the defaults, no work is lost and no healthy job is failed."""

import pytest

from rtj.sandbox import WORKSPACE_IMAGE
from tests.e2e.cluster import wait_for
from tests.e2e.jobs import manifest

LATE_PROXY = """
import socket, time
time.sleep(20)
server = socket.create_server(("", 15001))
while True:
    server.accept()[0].close()
"""


def ending(job):
    return job.wait_for_phase("Failed")["conditions"][-1]


def test_a_copy_of_a_job_is_refused_and_the_same_job_goes_on_from_its_predecessors_slow_save(job):
    job.apply(replicas=1).wait_for_steps()
    copy = job.another("copy").apply(replicas=1, checkpoint={"path": f"/shared/{job.name}/checkpoints"})
    assert ending(copy)["reason"] == "PathInUse"
    assert (copy.all_pods(), job.status["incidents"]) == ([], [])

    job.run_in_rank(0, "lineage.while_saving = 'time.sleep(3)'")
    job.cluster.kubectl("delete", "rtj", job.name)
    job.apply(replicas=1)

    [resumed] = wait_for(lambda: job.log("resumed")[1:], 90, "the new job to resume")
    assert resumed["step"] > 0
    wait_for(lambda: job.log("step")[-1]["step"] > resumed["step"], what="a step")
    job.assert_no_step_lost()


def train_beyond_a_checkpoint(job, **spec):
    """Return the checkpoint's step. A snapshot follows each step, however busy the machine is."""
    saved = job.apply(replicas=2, snapshots={"overhead": 1}, **spec).wait_for_steps().save()
    job.wait_for_more_steps(count=10)
    return saved


def test_a_job_that_has_failed_goes_on_from_its_last_snapshot_when_it_is_applied_again(job):
    saved = train_beyond_a_checkpoint(job, runPolicy={"backoffLimit": 0, "cleanPodPolicy": "All"})

    job.run_in_rank(1, "raise ValueError('bad batch')")
    wait_for(lambda: not job.all_pods(), what="the pods to be cleaned up")
    status = job.status
    assert (status["phase"], status["checkpointStep"]) == ("Failed", saved)
    job.cluster.kubectl("delete", "rtj", job.name)
    job.apply(replicas=2)

    [resumed] = wait_for(lambda: job.log("resumed", rank=0)[1:], 90, "the new job to resume")
    assert resumed["step"] == status["storedSnapshotStep"] > saved + 5
    job.finish()
    assert not (job.folder / "checkpoints/epochs/snapshots").exists()


@pytest.mark.slow
def test_a_job_that_is_suspended_while_it_lacks_a_pod_keeps_its_last_snapshot(job):
    saved = train_beyond_a_checkpoint(job)

    job.cluster.faults.power_off(job.node(0))
    job.patch(suspend=True)
    status = job.wait_for_phase("Suspended")
    wait_for(lambda: not job.pods(), what="the pods to be given back")
    job.patch(suspend=False)

    [resumed] = wait_for(lambda: job.log("resumed", rank=0)[1:], 90, "new pods to resume")
    assert resumed["step"] == status["storedSnapshotStep"] > saved + 5
    assert job.events("SnapshotWritten") and not job.events("SnapshotsLost")


@pytest.mark.slow
def test_a_job_whose_checkpoints_went_with_its_pod_says_so(job):
    job.apply(replicas=1, checkpoint={"path": "/tmp/run"}).wait_for_steps()

    job.evict(0)

    condition = ending(job)
    assert condition["reason"] == "RestoreFailed"
    assert "had saved step" in condition["message"] and "/tmp/run" in condition["message"]


@pytest.mark.slow
def test_a_proxy_that_listens_late_is_waited_for(job):
    dial = "import socket; socket.create_connection(('127.0.0.1', 15001))"
    document = manifest(job.name, ("python", "-c", dial), replicas=1, pod={"terminationGracePeriodSeconds": 1})
    proxy = {"name": "proxy", "image": WORKSPACE_IMAGE, "command": ["python", "-c", LATE_PROXY]}
    document["spec"]["template"]["spec"]["containers"].append(proxy)
    job.cluster.apply(document)

    assert job.wait_for_phase("Succeeded")["restartsCounted"] == 3


@pytest.mark.slow
def test_the_pods_of_a_deleted_mpi_job_go_once_it_has_saved(job):
    job.apply(("python", "messaging.py"), replicas=2, launcher={"kind": "MPI"}).wait_for_steps()

    job.cluster.kubectl("delete", "rtj", job.name)

    wait_for(lambda: not job.all_pods(), what="the pods to go before their grace period ends")
    assert int((job.folder / "saved").read_text()) == job.log("step")[-1]["step"]
