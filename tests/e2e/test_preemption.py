"""Evictions, taints and deleted pods end in a checkpoint, and lose no step."""

import pytest

from rtj.api.model import parse_time
from tests.e2e import deployment
from tests.e2e.cluster import TAINT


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


class TestOneJob:
    SPEC = {"runPolicy": {"backoffLimit": 1}}  # noqa: RUF012

    def test_an_eviction_saves_while_the_operator_is_away(self, running_job):
        job = running_job

        with job.recovering() as incident, deployment.stopped(job.cluster):
            job.wait_for_more_steps()
            evicted = job.pod_name(2)
            job.evict(2)
            job.cluster.kubectl("wait", "--for=delete", f"pod/{evicted}", "--timeout=60s")
            assert list((job.folder / "checkpoints").rglob("manifest*"))

        assert incident["kind"] == "Preemption"
        job.assert_no_step_lost()

    def test_a_node_tainted_15_seconds_before_it_loses_power_loses_no_step(self, running_job):
        job, node = running_job, running_job.node(0)

        with job.recovering() as incident:
            job.cluster.kubectl("taint", "node", node, TAINT)
            job.cluster.run("sleep", "15")  # the notice itself
            job.cluster.faults.power_off(node)

        assert incident["node"] == node
        job.assert_no_step_lost()

    @pytest.mark.slow
    def test_any_pod_can_be_deleted_five_times_fit_a_limit_of_one_and_all_the_time_is_counted(self, running_job):
        job = running_job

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
