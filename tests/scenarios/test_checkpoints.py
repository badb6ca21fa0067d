"""Checkpoints that are cut short, damaged or can't be loaded, and weights that must not be saved."""

import pytest

from tests.jobs.steered import KILL, STORAGE_ALONE


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("*/**/*") if path.is_file() and "step" in str(path)}


def test_bad_checkpoints_are_skipped_and_unloadable_ones_fail_the_job(job):
    checkpoints = job.apply(snapshots=STORAGE_ALONE).wait_for_steps().folder / "checkpoints"
    good = job.save()
    older = set(checkpoints.rglob("*.distcp"))
    job.save()
    newest = max(set(checkpoints.rglob("*.distcp")) - older, key=lambda path: path.stat().st_size)
    newest.write_bytes(newest.read_bytes()[:-10])

    job.run_in_rank(1, f"lineage.while_saving = {KILL!r}; training.save()")

    job.wait_for_recovery()
    assert {entry["step"] for entry in job.log("resumed", attempt=2)} == {good}
    assert newest.name in job.wait_for_event("CheckpointSkipped")["message"]

    job.patch(suspend=True)
    job.wait_for_phase("Suspended")
    before = contents(checkpoints)
    job.apply(("python", "trainer.py", "--width=9"), suspend=False)

    status = job.wait_for_phase("Failed")
    assert (status["conditions"][-1]["reason"], status["attempt"]) == ("RestoreFailed", 3)
    assert "weight" in status["conditions"][-1]["message"]
    assert job.log("resumed", attempt=3) == []
    assert before and contents(checkpoints) == before


@pytest.mark.slow
def test_weights_that_keep_turning_non_finite_fail_the_job_and_leave_its_checkpoint(job):
    saved = job.apply(replicas=2).wait_for_steps().save()

    for attempt in (1, 2):
        job.wait_for_steps(attempt).run_in_rank(1, "model.module.bias.data.fill_(float('nan'))")

    assert job.wait_for_phase("Failed")["conditions"][-1]["reason"] == "NonFiniteWeights"
    assert (job.status["attempt"], job.status["checkpointStep"]) == (2, saved)
