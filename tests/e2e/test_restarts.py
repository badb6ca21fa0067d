"""Restarts that involve the kubelet or the operator: killed containers, deleted pods, partitions and memory."""

import pytest

from tests.e2e import deployment
from tests.e2e.cluster import wait_for
from tests.jobs.steered import KILL, STORAGE_ALONE

# The kernel keeps a container's own processes from killing its PID 1, but not a fault of PID 1's own making.
KILL_PID_1 = "import resource; resource.prlimit(1, resource.RLIMIT_CPU, (0, 0))"


@pytest.mark.slow
def test_nothing_that_a_stale_rank_saves_is_restored(job):
    often = {"path": f"/shared/{job.name}/checkpoints", "interval": "200ms"}
    job.apply(replicas=1, checkpoint=often).wait_for_steps()
    job.run_in_rank(0, "signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    job.wait_for_status(lambda status: status.get("checkpointStep"), "a checkpoint")
    node, stale = job.node(0), job.pod_name(0)

    job.cluster.faults.partition(node)
    job.cluster.kubectl("cordon", node)
    job.cluster.kubectl("delete", "pod", stale, "--force")
    job.wait_for_steps(attempt=2, count=20)
    job.wait_for_more_steps(attempt=1, count=20)  # it trains and saves on, ahead of the real job
    job.cluster.kubectl("exec", job.pod_name(0), "--", "pkill", "-KILL", "--full", "trainer.py")

    [resumed] = wait_for(lambda: job.log("resumed", attempt=3), what="attempt 3")
    assert resumed["lineage"] == [1, 2, 3]


class TestOneJob:
    SPEC = {"runPolicy": {"backoffLimit": 9}}  # noqa: RUF012

    def test_a_killed_container_is_replaced_and_a_killed_sidecar_goes_unnoticed(self, running_job):
        job, before = running_job, running_job.pod_uids()

        with job.recovering() as incident:
            job.run_in_rank(1, KILL_PID_1)

        assert incident.items() >= {"kind": "Crash", "rank": 1, "exitCode": 137, "action": "Replace"}.items()
        after, recovered = job.pod_uids(), job.status
        assert [after[node_rank] == before[node_rank] for node_rank in range(3)] == [True, False, True]

        job.cluster.faults.kill_container(job.node(0), job.pod_name(0), "rtj-sidecar")

        def sidecar_is_back():
            [sidecar] = job.pods()[0]["status"]["initContainerStatuses"]
            return sidecar["restartCount"] == 1 and "running" in sidecar["state"]

        wait_for(sidecar_is_back, what="the sidecar's restart")
        job.wait_for_more_steps(recovered["attempt"]).save()  # which goes through the new sidecar
        assert (job.status["attempt"], job.status["incidents"]) == (recovered["attempt"], recovered["incidents"])

    def test_a_second_fault_in_the_middle_of_a_restart(self, running_job):
        job = running_job
        job.cluster.kubectl("delete", "pod", job.pod_name(1), "--force")
        job.wait_for_phase("Restarting")

        job.cluster.kubectl("delete", "pod", job.pod_name(0), "--force")
        attempt = job.wait_for_phase("Running")["attempt"]
        (job.folder / "do-2").write_text(KILL)
        job.run_in_rank(1, KILL)
        job.wait_for_status(
            lambda status: status["attempt"] > attempt and status["phase"] == "Running", "a further attempt"
        )

        job.finish()
        attempts = [entry["attempt"] for entry in job.log("step")]
        assert attempts == sorted(attempts)


@pytest.mark.slow
def test_a_limit_of_two_is_three_attempts_through_an_operator_kill(job):
    crash = "echo $RTJ_ATTEMPT >> attempts; while [ $RTJ_ATTEMPT = 2 -a ! -e go ]; do sleep 0.1; done; exit 3"
    job.apply(("sh", "-c", crash), runPolicy={"backoffLimit": 2})
    job.wait_for_status(lambda status: status.get("attempt") == 2, "attempt 2")

    with deployment.stopped(job.cluster):
        (job.folder / "go").touch()

    status = job.wait_for_phase("Failed")
    assert (status["attempt"], status["conditions"][-1]["reason"]) == (3, "BackoffLimitExceeded")
    assert set((job.folder / "attempts").read_text().split()) == {"1", "2", "3"}


@pytest.mark.slow
def test_want_of_memory_is_named_progress_earns_the_retry_back_and_a_rule_ends_the_job(job):
    rules = [{"action": "Fail", "exitCodes": [1], "message": "loss is NaN"}]
    policy = {"backoffLimit": 1, "backoffResetAfter": "1s", "rules": rules}
    job.apply(replicas=1, runPolicy=policy, snapshots=STORAGE_ALONE).wait_for_steps()

    def make_progress(attempt):
        job.wait_for_steps(attempt, count=len(job.log("step")) + 10).save()
        job.wait_for_status(lambda status: status["restartsCounted"] == 0, "the retry to be earned back")

    job.cluster.faults.kill_for_memory(job.node(0), job.pod_name(0), "trainer")
    killed = job.wait_for_recovery()
    make_progress(attempt=2)
    job.run_in_rank(0, "os.kill(os.getpid(), signal.SIGBUS)")
    bus_error = job.wait_for_recovery(2)
    make_progress(attempt=3)
    job.run_in_rank(0, "raise ValueError('loss is NaN')")

    assert [(each["cause"], each["counted"]) for each in (killed, bus_error)] == [("Memory", True)] * 2
    assert "resources.limits.memory" in killed["message"]
    assert "/dev/shm is full" in bus_error["message"]
    assert job.wait_for_phase("Failed")["conditions"][-1]["reason"] == "FailedByRule"
