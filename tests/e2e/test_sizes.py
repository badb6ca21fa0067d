"""Shrinking, growing and spares, with real ranks."""

import pytest

from tests.e2e.cluster import wait_for
from tests.jobs.scripts.accumulating import GLOBAL_BATCH, SAMPLES, weights_after


def sizes(job):
    return [entry["size"] for entry in job.log("resumed", rank=0)]


def test_four_two_and_four_pods_use_each_sample_once_an_epoch_and_end_with_the_same_weights(job):
    job.apply(("python", "accumulating.py"), replicas=4, elasticPolicy={"sizes": [2, 4]}).wait_for_steps()
    node, before = job.node(0), job.pod_uids()

    job.cluster.faults.announce_preemption(node)
    assert "1 is tainted" in job.wait_for_reason("ClusterBusy")
    shrink = job.wait_for_recovery()
    assert (shrink["kind"], shrink["replicas"], job.status["replicas"]) == ("Preemption", 2, 2)
    assert [job.pod_uids()[node_rank] for node_rank in (0, 1)] == [before[2], before[1]]

    job.cluster.faults.heal(node)
    growth = job.wait_for_recovery(2)
    assert (growth["kind"], growth["replicas"], job.waiting) == ("Rescale", 4, None)
    job.wait_for_steps(attempt=3).finish()

    assert sizes(job) == [4, 2, 4]
    job.assert_no_step_lost()
    steps = job.log("step", rank=0)[-1]["step"]
    whole = SAMPLES // GLOBAL_BATCH
    for epoch in range(steps // whole):
        entries = [entry for entry in job.log("step") if (entry["step"] - 1) // whole == epoch]
        assert sorted(sample for entry in entries for sample in entry["samples"]) == list(range(SAMPLES))
    assert job.log("trained", rank=0)[0]["weights"] == pytest.approx(weights_after(steps), abs=1e-5)


@pytest.mark.slow
def test_a_spare_dies_unnoticed_and_its_successor_replaces_a_node_that_returns_at_once(job):
    job.apply(("sh", "-c", "torchrun trainer.py && touch uploaded-$HOSTNAME"), spares=1).wait_for_steps()
    job.cluster.kubectl("delete", "pod", job.pod_name(3), "--wait=false")
    wait_for(lambda: 3 in job.pods() and job.pods()[3]["status"]["phase"] == "Running", what="another spare")
    job.wait_for_status(lambda status: status.get("spares") == 1, "a warm spare")
    spare, node = job.pod_name(3), job.node(0)
    assert job.status["attempt"] == 1

    job.cluster.faults.power_off(node)
    job.wait_for_status(lambda status: status["incidents"], "the loss")
    job.cluster.faults.heal(node)

    assert job.wait_for_recovery()["kind"] == "NodeLost"
    assert (job.pod_name(0), job.log("start", rank=0, attempt=2)[0]["warm"]) == (spare, True)
    job.wait_for_status(lambda status: status.get("spares") == 1, "the spare's refill")
    trainers = {job.pod_name(node_rank) for node_rank in range(3)}
    job.finish()
    assert sizes(job) == [3, 3]
    assert {path.name.removeprefix("uploaded-") for path in job.folder.glob("uploaded-*")} == trainers
