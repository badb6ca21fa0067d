"""Lost and unhealthy nodes."""

import pytest

from tests.e2e.cluster import wait_for
from tests.e2e.jobs import IDLE
from tests.jobs.steered import KILL, STORAGE_ALONE

ADVISORY_TAINT = "aws-node-termination-handler/rebalance-recommendation:PreferNoSchedule"
HEALTH_LABEL = "sagemaker.amazonaws.com/node-health-status"
NODE_NAME = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}


def is_ready(cluster, node):
    conditions = cluster.get("nodes", node)["status"]["conditions"]
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def least_suspected(job):
    """Return a node rank and its node. Three strikes would quarantine the node, and leave the next test no spare."""
    strikes = [strike["node"] for strike in job.status["strikes"]]
    placed = [(node_rank, pod["spec"]["nodeName"]) for node_rank, pod in sorted(job.pods().items())]
    return min(placed, key=lambda item: strikes.count(item[1]))


class TestOneJob:
    SPEC = {"runPolicy": {"backoffLimit": 1}, "snapshots": STORAGE_ALONE}  # noqa: RUF012

    def test_a_cut_link_advice_a_cordon_and_a_withdrawn_taint_restart_nothing(self, running_job):
        job, kubectl, before = running_job, running_job.cluster.kubectl, running_job.status
        pods, disrupted = job.pod_uids(), job.node(2)
        [spare] = set(job.cluster.workers) - job.nodes()
        job.cluster.faults.cut_from_operator(job.node(1))

        kubectl("cordon", job.node(0), spare)
        job.wait_for_status(lambda status: status.get("checkpointStep") != before.get("checkpointStep"), "a save")
        kubectl("taint", "nodes", *job.cluster.workers, ADVISORY_TAINT)
        kubectl("taint", "node", disrupted, "karpenter.sh/disrupted:NoSchedule")
        job.wait_for_event("PreemptionNotice")
        kubectl("taint", "node", disrupted, "karpenter.sh/disrupted-")
        job.wait_for_more_steps(before["attempt"], count=150)  # longer than a handover, or than finding a dead node
        kubectl("taint", "nodes", *job.cluster.workers, f"{ADVISORY_TAINT}-")

        assert (job.status["incidents"], job.pod_uids()) == (before["incidents"], pods)

    def test_training_goes_on_elsewhere_long_before_a_powered_off_node_is_not_ready(self, running_job):
        job, cluster = running_job, running_job.cluster
        rank, node = least_suspected(job)
        old_pod = job.pod_name(rank)

        with job.recovering() as incident:
            cluster.faults.power_off(node)

        assert is_ready(cluster, node)
        assert "deletionTimestamp" in cluster.get("pods", old_pod)["metadata"]
        assert (incident["kind"], incident["rank"], incident["node"]) == ("NodeLost", rank, node)
        assert not incident["counted"]

    def test_the_ranks_of_a_node_that_returns_stop_and_leave_no_trace(self, running_job):
        job, cluster = running_job, running_job.cluster
        rank, node = least_suspected(job)
        old_pod, saved = job.pod_name(rank), job.save()
        job.run_in_rank(rank, "signal.signal(signal.SIGTERM, signal.SIG_IGN); lineage.attempts.append('stale')")

        with job.recovering() as incident:
            cluster.faults.partition(node)
        attempt = job.status["attempt"]
        cluster.faults.heal(node)
        cluster.kubectl("wait", "--for=delete", f"pod/{old_pod}", "--timeout=60s")
        assert job.wait_for_more_steps(attempt).status["attempt"] == attempt
        with job.recovering():
            job.run_in_rank(rank, KILL)

        assert (incident["kind"], incident["node"]) == ("NodeLost", node)
        resumed = job.log("resumed", attempt=attempt + 1)
        assert [(entry["step"], "stale" in entry["lineage"]) for entry in resumed] == [(saved, False)] * 3

    @pytest.mark.parametrize("sign", ["condition", "label"])
    def test_a_sick_node_is_left_with_no_step_lost(self, request, running_job, sign):
        job, cluster = running_job, running_job.cluster
        request.addfinalizer(lambda: cluster.kubectl("label", "nodes", "--all", f"{HEALTH_LABEL}-"))
        rank, node = least_suspected(job)
        for other in job.nodes() - {node}:  # these two say that all is well
            cluster.faults.set_condition(other, "AcceleratedHardwareReady", True)
            cluster.faults.set_condition(other, "GpuMemWatch", False)

        with job.recovering() as incident:
            if sign == "condition":
                cluster.faults.set_condition(node, "AcceleratedHardwareReady", False, "NvidiaXID79Error")
            else:
                cluster.kubectl("label", "node", node, f"{HEALTH_LABEL}=Unschedulable")

        assert (incident["kind"], incident["rank"], incident["node"]) == ("NodeUnhealthy", rank, node)
        assert (incident["stepsLost"], incident["counted"]) == (0, False)
        assert job.nodes() == set(cluster.workers) - {node}

    def test_a_node_that_shows_no_gpu_for_a_while_causes_only_a_save(self, running_job):
        job, before, pods = running_job, running_job.status, running_job.pod_uids()

        job.cluster.faults.drop_gpus(job.node(0))

        job.wait_for_status(lambda status: status.get("checkpointStep") != before.get("checkpointStep"), "a save")
        assert (job.status["incidents"], job.pod_uids()) == (before["incidents"], pods)

    def test_a_shutdown_that_the_peers_notice_first_is_charged_to_the_infrastructure(self, running_job):
        job, cluster = running_job, running_job.cluster
        rank, node = least_suspected(job)
        survivors = job.pod_name((rank + 1) % 3), job.pod_name((rank + 2) % 3)

        def failures():
            return sum(cluster.kubectl("logs", name).count("exited with code 1") for name in survivors)

        before = failures()
        with job.recovering() as incident:
            cluster.faults.stop_containers(node)
            wait_for(lambda: failures() > before, what="a peer's error")
            cluster.faults.announce_shutdown(node)
            cluster.faults.finish_shutdown(node)

        assert (incident["rank"], incident["node"], incident["counted"]) == (rank, node, False)
        assert incident["cause"] in ("Node", "Preemption")


@pytest.mark.slow
def test_a_node_that_rejects_pods_is_avoided_free_of_charge(job):
    job.cluster.faults.reject_pods("node2")
    job.apply(IDLE, replicas=4, runPolicy={"backoffLimit": 0})

    assert "node2" in job.wait_for_event("NodeQuarantined")["message"]
    job.patch(replicas=3)

    status = job.wait_for_phase("Running")
    assert (status["restartsCounted"], job.nodes()) == (0, {"node1", "node3", "node4"})
    assert "OutOfnvidia.com/gpu" in job.events("PodFailed")[0]["message"]


def test_a_crash_on_a_node_that_then_fails_the_users_check_is_refunded_and_the_namespace_avoids_it(job):
    check = ["sh", "-c", "if [ -e broken-$NODE ]; then echo link is down; exit 1; fi"]
    script = 'until [ "$RANK" = 1 -a -e broken-$NODE ]; do sleep 0.1; done; exit 1'
    job.apply(("sh", "-c", script), container={"env": [NODE_NAME]}, preflight={"command": check})
    job.wait_for_phase("Running")
    node = job.node(1)

    (job.folder / f"broken-{node}").touch()

    job.wait_for_event("NodeQuarantined")
    assert any("link is down" in event["message"] for event in job.events())
    status = job.wait_for_phase("Running")
    assert (status["restartsCounted"], node in job.nodes()) == (0, False)
    neighbour = job.another("next").apply(IDLE, replicas=1)
    assert wait_for(neighbour.pods)[0]["metadata"]["annotations"]["rtj.dev/avoided-nodes"] == node


@pytest.mark.slow
def test_thirty_of_32_pods_that_vanish_are_one_incident(job):
    job.apply(("sleep", "infinity"), replicas=32, container={"resources": {}}).wait_for_phase("Running")
    before = job.pod_uids()

    doomed = f"--selector=rtj.dev/job-name={job.name},rtj.dev/node-rank notin (0,1)"
    job.cluster.kubectl("delete", "pods", doomed, "--force", "--wait=false")

    job.wait_for_recovery(1)
    assert (job.status["attempt"], job.status["restartsCounted"]) == (2, 0)
    assert [rank for rank, uid in sorted(job.pod_uids().items()) if uid == before[rank]] == [0, 1]
