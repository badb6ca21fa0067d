"""The operator's leader or the API server fails, and the job is none the worse."""

import signal

import pytest

from tests.e2e import deployment
from tests.e2e.cluster import TAINT, wait_for


class TestOneJob:
    SPEC = {"runPolicy": {"backoffLimit": 0}}  # noqa: RUF012

    def test_a_leader_that_is_killed_during_a_preemption_makes_for_one_new_attempt(self, running_job):
        job, cluster = running_job, running_job.cluster
        leader, node, attempt = deployment.wait_for_leader(cluster), job.node(1), job.status["attempt"]
        before = job.pod_uids()

        cluster.kubectl("taint", "node", node, TAINT)
        wait_for(lambda: len(job.all_pods()) > len(before), what="the replacement, with which the preemption begins")
        cluster.faults.kill_operator(leader)

        assert job.wait_for_recovery()["node"] == node
        assert job.wait_for_more_steps(attempt + 1).status["attempt"] == attempt + 1
        assert [rank for rank, uid in job.pod_uids().items() if uid != before.get(rank)] == [1]
        job.assert_no_step_lost()

    @pytest.mark.slow
    def test_a_silent_leader_is_replaced_with_no_restart_and_stands_by_when_it_wakes(self, running_job):
        job, cluster = running_job, running_job.cluster
        leader, before, pods = deployment.wait_for_leader(cluster), job.status, job.pod_uids()

        cluster.faults.kill_operator(leader, signal.SIGSTOP)
        try:
            job.save()  # which takes a leader, and its link to rank 0's pod
            successor = cluster.faults.leader()
        finally:
            cluster.faults.kill_operator(leader, signal.SIGCONT)

        wait_for(
            lambda: "Leadership was lost" in cluster.kubectl("logs", deployment.NAMESPACE, leader), what="its waking"
        )
        job.save()
        assert deployment.wait_for_leader(cluster) == successor != leader
        after = job.status
        assert (after["attempt"], after.get("incidents")) == (before["attempt"], before.get("incidents"))
        assert job.pod_uids() == pods

    def test_a_taint_is_acted_on_after_the_api_server_was_killed(self, running_job):
        job, node, attempt = running_job, running_job.node(2), running_job.status["attempt"]

        with job.recovering() as incident:
            job.cluster.sandbox.restart_api_server()
            job.cluster.kubectl("taint", "node", node, TAINT)

        assert (incident["kind"], incident["node"], job.status["attempt"]) == ("Preemption", node, attempt + 1)
        job.assert_no_step_lost()
