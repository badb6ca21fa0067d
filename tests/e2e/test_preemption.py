"""The stop must produce a checkpoint."""

import pytest

from rtj.api.model import parse_time
from tests.e2e import deployment
from tests.e2e.cluster import TAINT, wait_for
from tests.e2e.jobs import STORAGE_ALONE


@pytest.mark.parametrize(
    "ending", [pytest.param("", marks=pytest.mark.slow), "; echo done >> done"], ids=["alone", "followed"]
)
def test_an_eviction_through_a_shell_with_loader_workers_loses_no_step(job, ending):
    job.apply(("sh", "-c", f"torchrun trainer.py --workers 2{ending}")).wait_for_steps()

    job.evict(1)

    incident = job.wait_for_recovery()
    assert (incident["kind"], incident["rank"], incident["action"]) == ("Preemption", 1, "Replace")
    job.assert_no_step_lost()
    assert not (job.folder / "done").exists()
    assert job.finish()["restartsCounted"] == 0


@pytest.mark.slow
def test_twenty_signals_to_single_ranks_lose_no_step(job):
    job.apply(preemption={"signal": "SIGUSR1"}, runPolicy={"backoffLimit": 0}).wait_for_steps()

    for signals in range(1, 21):
        rank = 1 + signals % 2
        job.tell(rank, "__import__('threading').Timer(random.random() / 10, os.kill, [os.getpid(), 10]).start()")
        assert job.wait_for_recovery(signals)["rank"] == rank
        assert len({entry["step"] for entry in job.log("resumed", attempt=signals + 1)}) == 1

    job.assert_no_step_lost()


def test_a_rank_that_outlasts_the_notice_is_left_behind(job):
    job.apply(pod={"terminationGracePeriodSeconds": 5}, snapshots=STORAGE_ALONE).wait_for_steps()
    saved = job.save()
    job.wait_for_more_steps()
    job.tell(1, "signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)")

    job.evict(1)

    incident = job.wait_for_recovery()
    assert f"falls back to the checkpoint of step {saved}" in incident["message"]
    assert incident["stepsLost"] == job.log("step", attempt=1)[-1]["step"] - saved
    assert {entry["step"] for entry in job.log("resumed", attempt=2)} == {saved}
    assert job.wait_for_event("SaveMissed")["type"] == "Warning"


class TestOneJob:
    SPEC = {"runPolicy": {"backoffLimit": 1}}  # noqa: RUF012

    def test_an_eviction_saves_while_the_operator_is_away(self, veteran):
        job = veteran

        with job.recovering() as incident, deployment.stopped(job.cluster):
            job.wait_for_more_steps()
            evicted = job.pod_name(2)
            job.evict(2)
            job.cluster.kubectl("wait", "--for=delete", f"pod/{evicted}", "--timeout=60s")
            assert list((job.folder / "checkpoints").rglob("manifest*"))

        assert incident["kind"] == "Preemption"
        job.assert_no_step_lost()

    def test_a_node_tainted_15_seconds_before_it_loses_power_loses_no_step(self, veteran):
        job, node = veteran, veteran.node(0)

        with job.recovering() as incident:
            job.cluster.kubectl("taint", "node", node, TAINT)
            job.cluster.run("sleep", "15")  # the notice itself
            job.cluster.faults.power_off(node)

        assert incident["node"] == node
        job.assert_no_step_lost()

    @pytest.mark.slow
    def test_any_pod_can_be_deleted_five_times_fit_a_limit_of_one_and_all_the_time_is_counted(self, veteran):
        job = veteran

        for node_rank in (1, 0, 2, 0, 1):
            before = job.pod_uids()
            with job.recovering() as incident:
                job.cluster.kubectl("delete", "pod", job.pod_name(node_rank), "--wait=false")
            assert incident["rank"] == node_rank
            assert [rank for rank, uid in job.pod_uids().items() if uid != before[rank]] == [node_rank]

        job.assert_no_step_lost()
        status = job.finish()
        seconds, (begun, ended) = (
            status["seconds"],
            (parse_time(status[key]) for key in ("startTime", "completionTime")),
        )
        assert status["restartsCounted"] == 0
        assert sum(seconds.values()) == pytest.approx(ended - begun, abs=0.05)
        assert min(seconds[name] for name in ("kept", "starting", "restarting", "saving", "loading")) > 0
        assert (seconds["redone"], seconds["slowed"]) == (0, 0)


def test_a_script_that_saves_and_exits_0_on_sigterm_is_resumed(job):
    job.apply(("python", "own_logic.py"))
    wait_for(lambda: len(list(job.folder.glob("at-step-10-*"))) == 3, 120, "step 10")

    job.evict(1)

    status = job.wait_for_phase("Succeeded")
    assert (status["attempt"], [incident["kind"] for incident in status["incidents"]]) == (2, ["Preemption"])
    assert [(job.folder / f"steps-{rank}").read_text() for rank in range(3)] == ["100"] * 3
