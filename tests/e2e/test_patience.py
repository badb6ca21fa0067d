"""Scenarios that are mostly waiting. Their trainers ask for no GPU and run side by side, so the waits overlap.

The first test starts them all, and `conftest.py` has the tests of waiting jobs run before the rest.
"""

import secrets

import pytest

from rtj.sandbox import WORKSPACE_IMAGE
from tests.e2e.cluster import wait_for
from tests.e2e.jobs import STORAGE_ALONE, Job, manifest

NO_GPU = {"resources": {}}
ONE_GPU = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
COMMANDS = {
    "late": '[ "$RANK" != 0 ] || sleep 70; torchrun trainer.py --timeouts 20 20 20',
    "saving": "python trainer.py",
    "uploading": "torchrun trainer.py; echo begin $RANK >> uploads; sleep 2; echo end $RANK >> uploads",
    "hanging": "python plain.py",
    "pausing": "python trainer.py",
    "proxied": "true",
}
PROXY = {"name": "proxy", "image": WORKSPACE_IMAGE, "command": ["sleep", "infinity"]}

# Each pause is longer than what an idle rank gets in an ordinary step. By the export the others have exited.
FIRST_STEP_EVALUATION_AND_EXPORT = """
def rest():
    time.sleep(24)
    note("rested")

def evaluate(*_):
    if training.step == 10:
        rest()
        open("finish", "w")

rest()
optimizer.register_step_post_hook(evaluate)
"""

DEADLOCK = """
def fetch_batch():
    import threading
    with (lock := threading.Lock()):
        lock.acquire()

fetch_batch()
"""

ENDS_LATE_AND_FAILS_ONCE = """
time.sleep(20 if ATTEMPT == 1 else 2)
note("ended", uploads=os.path.exists("uploads"))
sys.exit(1 if ATTEMPT == 1 else 0)
"""


@pytest.fixture(scope="session")
def jobs(cluster):
    jobs = {name: Job(cluster, f"{name}-{secrets.token_hex(2)}") for name in COMMANDS}
    (jobs["pausing"].folder / "do-0").write_text(FIRST_STEP_EVALUATION_AND_EXPORT)
    (jobs["pausing"].folder / "epilogue-0").write_text("rest()")
    for name, job in jobs.items():
        document = manifest(job.name, ("sh", "-c", COMMANDS[name]), container=NO_GPU, snapshots=STORAGE_ALONE)
        if name == "proxied":
            document["spec"]["template"]["spec"]["containers"] += [PROXY | ONE_GPU]
            document["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 1
        cluster.apply(document)
    jobs["saving"].wait_for_steps().tell(1, "lineage.while_saving = 'time.sleep(45)'")
    jobs["saving"].evict(1)
    jobs["hanging"].wait_for_steps(count=10).tell(1, DEADLOCK)
    (jobs["uploading"].folder / "epilogue-1").write_text(ENDS_LATE_AND_FAILS_ONCE)
    (jobs["uploading"].wait_for_steps().folder / "finish").touch()
    return jobs


@pytest.fixture
def take(request, jobs):
    """Return a job, which is deleted after the test."""
    taken, failures = [], request.session.testsfailed
    yield lambda name: taken.append(jobs[name]) or jobs[name]
    for job in taken:
        if request.session.testsfailed > failures:
            print(job.describe())
        job.delete()


def test_a_job_ends_and_frees_its_gpus_while_a_proxy_runs_on(take):
    job = take("proxied")

    assert job.wait_for_phase("Succeeded")["attempt"] == 1

    wait_for(lambda: not job.all_pods(), what="no pods")


def test_a_deadlocked_rank_and_a_stopped_one_are_named_in_an_unmodified_script(take):
    job = take("hanging")

    hang = job.wait_for_recovery()
    job.wait_for_steps(attempt=2).tell(2, "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)")
    stopped = job.wait_for_recovery(2)

    assert (hang["kind"], hang["rank"], hang["node"], hang["action"]) == (
        "Hang",
        1,
        job.node(1),
        "Restart",
    )
    assert "never entered collective" in hang["message"]
    assert "in fetch_batch" in hang["message"]
    assert (stopped["kind"], stopped["rank"]) == ("Hang", 2)
    assert "stopped by a signal" in stopped["message"]
    job.wait_for_steps(attempt=3)


def test_a_save_of_45_seconds_completes(take):
    job = take("saving")

    incident = job.wait_for_recovery()

    assert "All ranks saved" in incident["message"]
    job.assert_no_step_lost()
    job.finish()


def test_the_rest_wait_for_a_pod_that_is_70_seconds_late(take):
    status = take("late").wait_for_steps().finish()

    assert (status["attempt"], status["restartsCounted"], status["incidents"]) == (1, 0, [])


def test_success_waits_for_the_last_rank_and_then_for_the_upload(take):
    job = take("uploading")

    status = job.wait_for_phase("Succeeded")

    assert [(incident["rank"], incident["exitCode"]) for incident in status["incidents"]] == [(1, 1)]
    assert [entry["uploads"] for entry in job.log("ended")] == [False, False]
    uploads = sorted((job.folder / "uploads").read_text().splitlines())
    assert uploads == [f"{edge} {rank}" for edge in ("begin", "end") for rank in range(3)]
    wait_for(lambda: [pod["status"]["phase"] for pod in job.pods().values()] == ["Succeeded"] * 3, what="pods to end")


def test_a_long_first_step_evaluation_and_export_restart_nothing(take):
    job = take("pausing")

    status = job.wait_for_phase("Succeeded")

    assert (len(job.log("rested")), status["attempt"], status["incidents"]) == (3, 1, [])
