"""The group must form again, and crashes must be counted honestly."""

import pytest

from tests.e2e import deployment
from tests.e2e.cluster import wait_for
from tests.e2e.jobs import KILL, STORAGE_ALONE

# The kernel keeps a container's own processes from killing its PID 1, but not a fault of PID 1's own making.
KILL_PID_1 = "import resource; resource.prlimit(1, resource.RLIMIT_CPU, (0, 0))"

# The rank closes its connections first, so its peers fail well before it does. It does that after the step's first
# collective: until then they may be between steps, where they would wait for its vote and notice nothing.
FAIL_AFTER_THE_VICTIMS = """
import traceback
model(batch).sum().backward()
try:
    raise ValueError("bad batch")
except ValueError:
    traceback.print_exc()
os.execvp("python", ["python", "-c", "import os, time; os.closerange(3, 1024); time.sleep(3); exit(42)"])
"""


def test_five_killed_ranks_are_five_warm_restarts_in_the_same_pods(job):
    job.apply(
        ("sh", "-c", "echo once >> preamble; torchrun trainer.py"), runPolicy={"backoffLimit": 5}
    ).wait_for_steps()
    pods = job.pod_uids()

    for kills, rank in enumerate((1, 0, 2, 1, 0), start=1):
        job.tell(rank, KILL)
        incident = job.wait_for_recovery(kills)
        assert (incident["kind"], incident["rank"], incident["exitCode"]) == ("Crash", rank, 137)

    assert job.pod_uids() == pods
    status = job.finish()
    assert (status["attempt"], status["restartsCounted"]) == (6, 5)
    stores = [{start["store"] for start in job.log("start", attempt=attempt)} for attempt in range(1, 7)]
    assert [len(each) for each in stores] == [1] * 6
    assert len(set.union(*stores)) == 6
    assert {start["warm"] for start in job.log("start")} == {True}
    assert (job.folder / "preamble").read_text() == "once\n" * 3


def test_a_restart_waits_for_no_collective_timeout(job):
    job.apply(("python", "trainer.py", "--timeouts", "20", "5", "60")).wait_for_steps()

    job.tell(1, "note('frozen', pid=os.getpid()); os.kill(os.getpid(), signal.SIGSTOP)")
    [frozen] = wait_for(lambda: job.log("frozen"))
    job.cluster.kubectl("exec", job.pod_name(1), "--", "sh", "-c", f"kill -KILL {frozen['pid']}")

    assert job.wait_for_recovery()["rank"] == 1
    assert job.finish()["attempt"] == 2
    logs = job.cluster.kubectl("logs", f"--selector=rtj.dev/job-name={job.name}", "--tail=-1")
    assert "Timed out" not in logs


def test_nothing_that_a_stale_rank_saves_is_restored(job):
    often = {"path": f"/shared/{job.name}/checkpoints", "interval": "200ms"}
    job.apply(replicas=1, checkpoint=often).wait_for_steps()
    job.tell(0, "signal.signal(signal.SIGTERM, signal.SIG_IGN)")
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

    def test_the_culprit_is_on_record_two_restarts_later(self, veteran):
        job, before = veteran, veteran.status
        with job.recovering():
            job.tell(1, FAIL_AFTER_THE_VICTIMS)
        assert job.status["restartsCounted"] == before["restartsCounted"] + 1

        for _ in range(2):
            with job.recovering():
                job.tell(2, KILL)

        first = job.status["incidents"][-3]
        assert (first["kind"], first["rank"], first["node"], first["exitCode"]) == ("Crash", 1, job.node(1), 42)
        assert "Traceback" in first["message"]
        assert "ValueError: bad batch" in first["message"]
        logs = job.cluster.kubectl("logs", f"--selector=rtj.dev/job-name={job.name}", "--tail=-1")
        assert "exited with code 1\n" in logs, "it had a victim; on gloo the other may stay blocked"
        assert "exited with code 42" in " ".join(event["message"] for event in job.events("Crash"))

    def test_a_killed_container_is_replaced_and_a_killed_sidecar_goes_unnoticed(self, veteran):
        job, before = veteran, veteran.pod_uids()

        with job.recovering() as incident:
            job.tell(1, KILL_PID_1)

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

    def test_a_second_fault_in_the_middle_of_a_restart(self, veteran):
        job = veteran
        job.cluster.kubectl("delete", "pod", job.pod_name(1), "--force")
        job.wait_for_phase("Restarting")

        job.cluster.kubectl("delete", "pod", job.pod_name(0), "--force")
        attempt = job.wait_for_phase("Running")["attempt"]
        (job.folder / "do-2").write_text(KILL)
        job.tell(1, KILL)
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
    job.tell(0, "os.kill(os.getpid(), signal.SIGBUS)")
    bus_error = job.wait_for_recovery(2)
    make_progress(attempt=3)
    job.tell(0, "raise ValueError('loss is NaN')")

    assert [(each["cause"], each["counted"]) for each in (killed, bus_error)] == [("Memory", True)] * 2
    assert "resources.limits.memory" in killed["message"]
    assert "/dev/shm is full" in bus_error["message"]
    assert job.wait_for_phase("Failed")["conditions"][-1]["reason"] == "FailedByRule"
