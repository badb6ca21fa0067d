"""At the defaults, no work is lost and no healthy job is failed."""

import pytest

from rtj.sandbox import WORKSPACE_IMAGE
from tests.e2e.cluster import wait_for
from tests.e2e.jobs import manifest

ALONE = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""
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

    job.tell(0, "lineage.while_saving = 'time.sleep(3)'")
    job.cluster.kubectl("delete", "rtj", job.name)
    job.apply(replicas=1)

    [resumed] = wait_for(lambda: job.log("resumed")[1:], 90, "the new job to resume")
    assert resumed["step"] > 0
    wait_for(lambda: job.log("step")[-1]["step"] > resumed["step"], what="a step")
    job.assert_no_step_lost()


@pytest.mark.slow
def test_a_job_whose_checkpoints_went_with_its_pod_says_so(job):
    job.apply(replicas=1, checkpoint={"path": "/tmp/run"}).wait_for_steps()

    job.evict(0)

    condition = ending(job)
    assert condition["reason"] == "RestoreFailed"
    assert "had saved step" in condition["message"] and "/tmp/run" in condition["message"]


@pytest.mark.slow
def test_weights_that_keep_turning_non_finite_fail_the_job_and_leave_its_checkpoint(job):
    saved = job.apply(replicas=2).wait_for_steps().save()

    for attempt in (1, 2):
        job.wait_for_steps(attempt).tell(1, "model.module.bias.data.fill_(float('nan'))")

    assert ending(job)["reason"] == "NonFiniteWeights"
    assert (job.status["attempt"], job.status["checkpointStep"]) == (2, saved)


@pytest.mark.slow
@pytest.mark.parametrize("is_meant", [False, True])
def test_pods_that_each_train_alone_fail_the_job_unless_it_means_it(job, is_meant):
    job.apply(("python", "-c", ALONE), replicas=2, launcher={"independentPods": is_meant})

    status = job.wait_for_phase("Succeeded" if is_meant else "Failed")

    assert status["conditions"][-1]["reason"] == ("Completed" if is_meant else "PodsTrainAlone")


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
