"""Slow starts, steps, saves and endings restart nothing, and real hangs do. These tests mostly wait."""

from tests.jobs.steered import STORAGE_ALONE

# Each pause is longer than what an idle rank gets in an ordinary step. By the export the others have exited.
FIRST_STEP_EVALUATION_AND_EXPORT = """
def rest():
    time.sleep(24)
    log_event("rested")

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
log_event("ended", uploads=os.path.exists("uploads"))
sys.exit(1 if ATTEMPT == 1 else 0)
"""


def run(job, line):
    return job.apply(("sh", "-c", line), snapshots=STORAGE_ALONE)


def test_the_rest_wait_for_a_pod_that_is_70_seconds_late(job):
    run(job, '[ "$RANK" != 0 ] || sleep 70; torchrun trainer.py --timeouts 20 20 20')

    status = job.wait_for_steps().finish()

    assert (status["attempt"], status["restartsCounted"], status["incidents"]) == (1, 0, [])


def test_a_long_first_step_evaluation_and_export_restart_nothing(job):
    (job.folder / "do-0").write_text(FIRST_STEP_EVALUATION_AND_EXPORT)
    (job.folder / "epilogue-0").write_text("rest()")
    run(job, "python trainer.py")

    status = job.wait_for_phase("Succeeded")

    assert (len(job.log("rested")), status["attempt"], status["incidents"]) == (3, 1, [])


def test_a_save_of_45_seconds_completes(job):
    run(job, "python trainer.py").wait_for_steps().run_in_rank(1, "lineage.while_saving = 'time.sleep(45)'")
    job.evict(1)

    incident = job.wait_for_recovery()

    assert "All ranks saved" in incident["message"]
    job.assert_no_step_lost()
    job.finish()


def test_a_deadlocked_rank_and_a_stopped_one_are_named_in_an_unmodified_script(job):
    run(job, "python plain.py").wait_for_steps(count=10).run_in_rank(1, DEADLOCK)

    hang = job.wait_for_recovery()
    job.wait_for_steps(attempt=2).run_in_rank(2, "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)")
    stopped = job.wait_for_recovery(2)

    assert (hang["kind"], hang["rank"], hang["node"], hang["action"]) == ("Hang", 1, job.node(1), "Restart")
    assert "never entered collective" in hang["message"]
    assert "in fetch_batch" in hang["message"]
    assert (stopped["kind"], stopped["rank"]) == ("Hang", 2)
    assert "stopped by a signal" in stopped["message"]
    job.wait_for_steps(attempt=3)


def test_success_waits_for_the_last_rank_and_then_for_the_upload(job):
    (job.folder / "epilogue-1").write_text(ENDS_LATE_AND_FAILS_ONCE)
    run(job, "torchrun trainer.py; echo begin $RANK >> uploads; sleep 2; echo end $RANK >> uploads").wait_for_steps()
    (job.folder / "finish").touch()

    status = job.wait_for_phase("Succeeded")

    assert [(incident["rank"], incident["exitCode"]) for incident in status["incidents"]] == [(1, 1)]
    assert [entry["uploads"] for entry in job.log("ended")] == [False, False]
    uploads = sorted((job.folder / "uploads").read_text().splitlines())
    assert uploads == [f"{edge} {rank}" for edge in ("begin", "end") for rank in range(3)]
    job.wait_for(lambda: job.exit_codes() == [0] * 3, "the pods to end")
