"""Ranks that are signalled stop at one step and save, or are left behind at the deadline."""

import pytest

from tests.jobs.steered import STORAGE_ALONE


@pytest.mark.slow
def test_twenty_signals_to_single_ranks_lose_no_step(job):
    job.apply(preemption={"signal": "SIGUSR1"}, runPolicy={"backoffLimit": 0}).wait_for_steps()

    for signals in range(1, 21):
        rank = 1 + signals % 2
        job.run_in_rank(rank, "__import__('threading').Timer(random.random() / 10, os.kill, [os.getpid(), 10]).start()")
        assert job.wait_for_recovery(signals)["rank"] == rank
        assert len({entry["step"] for entry in job.log("resumed", attempt=signals + 1)}) == 1

    job.assert_no_step_lost()


def test_a_rank_that_outlasts_the_notice_is_left_behind(job):
    job.apply(pod={"terminationGracePeriodSeconds": 5}, snapshots=STORAGE_ALONE).wait_for_steps()
    saved = job.save()
    job.wait_for_more_steps()
    job.run_in_rank(1, "signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)")

    job.evict(1)

    incident = job.wait_for_recovery()
    assert f"falls back to the checkpoint of step {saved}" in incident["message"]
    assert incident["stepsLost"] == job.log("step", attempt=1)[-1]["step"] - saved
    assert {entry["step"] for entry in job.log("resumed", attempt=2)} == {saved}
    assert job.wait_for_event("SaveMissed")["type"] == "Warning"


def test_a_script_that_saves_and_exits_0_on_sigterm_is_resumed(job):
    job.apply(("python", "own_logic.py"))
    job.wait_for(lambda: len(list(job.folder.glob("at-step-10-*"))) == 3, "step 10")

    job.evict(1)

    status = job.wait_for_phase("Succeeded")
    assert (status["attempt"], [incident["kind"] for incident in status["incidents"]]) == (2, ["Preemption"])
    assert [(job.folder / f"steps-{rank}").read_text() for rank in range(3)] == ["100"] * 3
