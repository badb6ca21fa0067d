"""Slow ranks are named by section, and told apart from pauses and from a slow workload."""

import pytest

from tests.jobs.stragglers import (
    DEFAULTS,
    set_factors,
    start,
    start_healthy,
    wait_for_reports,
    wait_for_review,
    wait_for_suspects,
)

HEAVY_RANK = 2


def test_slowness_that_belongs_to_a_rank_is_the_workloads(job):
    start(job, f"3 if RANK == {HEAVY_RANK} else 1")
    pods, node = job.pod_uids(), job.node(HEAVY_RANK)
    incident = wait_for_review(job)
    assert incident.items() >= {"kind": "Straggler", "rank": HEAVY_RANK, "cause": "Workload", "stepsLost": 0}.items()
    assert "node" not in incident
    assert job.node(HEAVY_RANK) != node
    assert set(job.pod_uids().values()) == set(pods.values())
    status = job.status
    assert [each["rank"] for each in status["stragglers"]["workload"]] == [HEAVY_RANK]
    assert (status["stragglers"]["suspects"], status["strikes"], status["restartsCounted"]) == ([], [], 0)


def test_the_rank_and_the_section_are_named(job):
    start_healthy(job)
    for section in ("data", "forward", "backward"):
        set_factors(job, f"5 if (RANK, section) == (0, {section!r}) else 1")
        status = wait_for_suspects(job, (0, section))
        assert (status["stragglers"]["scores"][0]["rank"], status["stragglers"]["scores"][0]["section"]) == (0, section)
        assert f"worst scores: rank 0 on {job.node(0)} in {section}" in job.output(0)
        set_factors(job, "1")
        wait_for_suspects(job)


@pytest.mark.slow
def test_a_pause_a_rotating_delay_and_a_slowdown_of_all_restart_nothing(job):
    start_healthy(job)
    wait_for_suspects(job)
    before = job.status
    job.patch(stragglers=DEFAULTS)
    job.run_in_rank(1, "time.sleep(5)")
    wait_for_reports(job, 2)
    for factors in ("3 if step // 4 % 3 == RANK else 1", "2"):
        set_factors(job, factors)
        wait_for_reports(job, 5)
    assert (job.status["attempt"], job.status["incidents"]) == (before["attempt"], before["incidents"])


def test_a_patched_threshold_or_action_applies_to_the_same_pods(job):
    pods = start_healthy(job).pod_uids()
    set_factors(job, "5 if (RANK, section) == (0, 'forward') else 1")
    wait_for_suspects(job, (0, "forward"))
    job.patch(stragglers={"relativeThreshold": 0.05, "individualThreshold": 0.05})
    wait_for_suspects(job)
    assert job.pod_uids() == pods

    job.patch(stragglers=DEFAULTS | {"action": "Report"})
    wait_for_suspects(job, (0, "forward"))
    set_factors(job, "1")
    wait_for_suspects(job)
    job.patch(stragglers={"action": "Stop"})
    wait_for_reports(job, 2)
    assert job.pod_uids() == pods
    set_factors(job, "5 if (RANK, section) == (0, 'forward') else 1")
    status = job.wait_for_phase("Suspended")
    assert status["incidents"][-1].items() >= {"action": "Stop", "rank": 0, "stepsLost": 0}.items()
    assert status["checkpointStep"] == job.log("step", rank=0)[-1]["step"]
    assert job.rig.spec.suspend
