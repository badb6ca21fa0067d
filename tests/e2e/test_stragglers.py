"""One job meets each kind of slowness in turn. Each test leaves it healthy."""

import secrets

import pytest

from tests.e2e.cluster import wait_for
from tests.e2e.jobs import Job

HEAVY_RANK = 2
DEFAULTS = dict.fromkeys(("action", "relativeThreshold", "individualThreshold"))


@pytest.fixture(scope="module")
def uneven_job(cluster):
    job = Job(cluster, f"uneven-{secrets.token_hex(2)}")
    set_factors(job, f"3 if RANK == {HEAVY_RANK} else 1")
    job.apply(("python", "uneven.py"), stragglers={"reportInterval": "1s", "action": "Report"}).wait_for_steps()
    yield job
    job.delete()


@pytest.fixture
def job(request, uneven_job):
    failures = request.session.testsfailed
    yield uneven_job
    if request.session.testsfailed > failures:
        print(uneven_job.describe())
    set_factors(uneven_job, "1")
    uneven_job.cluster.heal()
    uneven_job.patch(stragglers=DEFAULTS | {"action": "Report"})


def set_factors(job, expression):
    (job.folder / "draft").write_text(expression)
    (job.folder / "draft").rename(job.folder / "factors")


def wait_for_reports(job, count):
    def reports():
        return {(entry["attempt"], entry["report"]) for entry in job.log("step", rank=0) if entry["report"]}

    before = len(reports())
    wait_for(lambda: len(reports()) >= before + count, 120, f"{count} more reports")


def wait_for_suspects(job, *expected):
    def named(status):
        return [(each["rank"], each["section"]) for each in status["stragglers"]["suspects"]] == list(expected)

    return job.wait_for_status(named, f"the suspects to be {expected}")


def wait_for_review(job):
    before = job.status["attempt"]
    job.patch(stragglers=DEFAULTS)
    status = job.wait_for_status(
        lambda status: status["attempt"] > before and "stepSecondsAfter" in status["incidents"][-1], "a move's result"
    )
    assert status["attempt"] == before + 1
    return status["incidents"][-1]


def test_slowness_that_belongs_to_a_rank_is_the_workloads(job):
    pods, node = job.pod_uids(), job.node(HEAVY_RANK)
    incident = wait_for_review(job)
    assert incident.items() >= {"kind": "Straggler", "rank": HEAVY_RANK, "cause": "Workload", "stepsLost": 0}.items()
    assert "node" not in incident
    assert job.node(HEAVY_RANK) != node
    assert set(job.pod_uids().values()) == set(pods.values())
    status = job.status
    assert [each["rank"] for each in status["stragglers"]["workload"]] == [HEAVY_RANK]
    assert (status["stragglers"]["suspects"], status["strikes"], status["restartsCounted"]) == ([], [], 0)


def test_a_node_that_gets_slow_is_replaced_with_no_step_lost(job):
    wait_for_reports(job, 3)
    node = job.node(1)
    job.cluster.faults.slow(node, speed=0.25)
    incident = wait_for_review(job)
    assert incident.items() >= {"kind": "Straggler", "rank": 1, "node": node, "action": "Replace"}.items()
    assert incident["stepSecondsAfter"] < incident["stepSecondsBefore"]
    assert node not in job.nodes()
    assert [strike["node"] for strike in job.status["strikes"] if "quarantinedUntil" in strike] == [node]
    job.assert_no_step_lost()


@pytest.mark.parametrize("section", ["data", "forward", "backward"])
def test_the_rank_and_the_section_are_named(job, section):
    set_factors(job, f"5 if (RANK, section) == (0, {section!r}) else 1")
    status = wait_for_suspects(job, (0, section))
    assert (status["stragglers"]["scores"][0]["rank"], status["stragglers"]["scores"][0]["section"]) == (0, section)
    assert f"worst scores: rank 0 on {job.node(0)} in {section}" in job.cluster.kubectl("logs", job.pod_name(0))
    set_factors(job, "1")
    wait_for_suspects(job)


@pytest.mark.slow
def test_a_pause_a_rotating_delay_and_a_slowdown_of_all_restart_nothing(job):
    set_factors(job, "1")  # the job starts with a heavy rank, which it still has if no test ran before
    wait_for_reports(job, 2)
    wait_for_suspects(job)
    before = job.status
    job.patch(stragglers=DEFAULTS)
    job.tell(1, "time.sleep(5)")
    wait_for_reports(job, 2)
    for factors in ("3 if step // 4 % 3 == RANK else 1", "2"):
        set_factors(job, factors)
        wait_for_reports(job, 5)
    assert (job.status["attempt"], job.status["incidents"]) == (before["attempt"], before["incidents"])


def test_a_patched_threshold_or_action_applies_to_the_same_pods(job):
    pods = job.pod_uids()
    wait_for_reports(job, 1)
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
    assert job.cluster.get("rtj", job.name)["spec"]["suspend"]
