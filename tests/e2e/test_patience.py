"""Scenarios that are mostly waiting. Their jobs ask for no GPU and run side by side, so the waits overlap."""

import secrets

import pytest

from tests.e2e.cluster import wait_for
from tests.e2e.jobs import Job

NO_GPU = {"resources": {}}
COMMANDS = {
    "late": '[ "$RANK" != 0 ] || sleep 70; torchrun trainer.py --timeouts 20 20 20',
    "saving": "python trainer.py",
    "uploading": "torchrun trainer.py; echo begin $RANK >> uploads; sleep 2; echo end $RANK >> uploads",
}


@pytest.fixture(scope="module")
def jobs(cluster):
    jobs = {name: Job(cluster, f"{name}-{secrets.token_hex(2)}") for name in COMMANDS}
    for name, job in jobs.items():
        job.apply(("sh", "-c", COMMANDS[name]), container=NO_GPU)
    jobs["saving"].wait_for_steps().tell(1, "lineage.while_saving = 'time.sleep(45)'")
    jobs["saving"].evict(1)
    yield jobs
    for job in jobs.values():
        print(job.describe())
        job.delete()


def test_d6_success_waits_for_the_last_rank_and_then_for_the_upload(jobs):
    job = jobs["uploading"].wait_for_steps()
    (job.folder / "epilogue-1").write_text(
        "time.sleep(20 if ATTEMPT == 1 else 2); note('ended', uploads=os.path.exists('uploads'))\n"
        "sys.exit(1 if ATTEMPT == 1 else 0)"
    )

    status = job.finish()

    assert [(incident["rank"], incident["exitCode"]) for incident in status["incidents"]] == [(1, 1)]
    assert [entry["uploads"] for entry in job.log("ended")] == [False, False]
    uploads = sorted((job.folder / "uploads").read_text().splitlines())
    assert uploads == [f"{edge} {rank}" for edge in ("begin", "end") for rank in range(3)]
    wait_for(lambda: [pod["status"]["phase"] for pod in job.pods().values()] == ["Succeeded"] * 3, what="pods to end")


def test_b4_a_save_of_45_seconds_completes(jobs):
    job = jobs["saving"]

    incident = job.wait_for_recovery()

    assert "All ranks saved" in incident["message"]
    job.assert_no_step_lost()
    job.finish()


def test_a5_the_rest_wait_for_a_pod_that_is_70_seconds_late(jobs):
    status = jobs["late"].wait_for_steps().finish()

    assert (status["attempt"], status["restartsCounted"], status["incidents"]) == (1, 0, [])
