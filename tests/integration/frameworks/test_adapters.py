"""Both frameworks' callbacks, on real gloo ranks. One file, so that few workers import the frameworks."""

import importlib.util
import json
import pickle
import shutil

import pytest

from tests.waiting import wait_for
from trainer_sidecar import Training
from trainer_sidecar.checkpoint import manifest
from trainer_sidecar.checkpoint.storage import LocalStorage
from trainer_sidecar.integrations import newest_checkpoint
from trainer_sidecar.protocol.rank import (
    Fatal,
    LoopInfo,
    NonFinite,
    Resumed,
    Saved,
    SaveSettings,
    SessionEnded,
    Stepped,
    Stopped,
    Stopping,
)
from trainer_sidecar.protocol.timings import RankScore, Scores

only_lightning = pytest.mark.parametrize("job", ["lightning"], indirect=True)
only_huggingface = pytest.mark.parametrize("job", ["huggingface"], indirect=True)


def steps(outcome, kind, rank=0):
    return [message.step for message in outcome.supervisor.of(kind, rank)]


def assert_as_if_undisturbed(job, outcome, size=2, **arguments):
    calm = job.another()
    weights = calm.finish(size, **arguments).results
    for kind in ("batch", "validated", "finished"):
        assert job.diary(kind, size - 1) == calm.diary(kind, size - 1)
    assert outcome.results == weights


# Stopping.


def test_a_signal_to_one_rank_stops_all_after_a_whole_step_and_training_ends_as_if_undisturbed(job):
    mid_step = job.stop({"batch 3": "stop"})
    for rank in (0, 1):
        resumed, *outlooks = [each for each in mid_step.supervisor.heard[rank] if isinstance(each, Resumed | LoopInfo)]
        assert (resumed.step, resumed.folder, outlooks) == (0, str(job.checkpoints), [LoopInfo(True, 8)] * 2)
        assert [steps(mid_step, kind, rank) for kind in (Stepped, Saved, Stopped)] == [[1, 2], [2], [2]]
        assert mid_step.supervisor.of(Stopping, rank) == [Stopping(signalled=rank == 1)]
    assert not mid_step.supervisor.of(SessionEnded)

    at_epoch_end = job.stop({"batch 2": "stop"})
    in_second_epoch = job.stop({"batch 1": "stop"})
    in_last_step = job.stop({"batch 8": "stop"})
    assert [steps(outcome, Stopped) for outcome in (at_epoch_end, in_second_epoch, in_last_step)] == [[3], [4], [8]]
    assert not job.diary("finished")

    last = job.finish()
    assert (steps(last, Resumed), steps(last, Stepped), last.supervisor.of(SessionEnded)) == ([8], [], [SessionEnded()])
    assert len(job.saved()) == 3
    assert_as_if_undisturbed(job, last)
    assert job.finish(1, load=newest_checkpoint(job.checkpoints)).results[0] == last.results[0]


def test_one_process_with_loader_workers_resumes_its_shuffled_epoch_also_when_given_more_steps(job):
    job.stop({"batch 3": "stop_with_workers"}, 1, workers=1)
    job.finish(1, workers=1, steps=7)
    job.finish(1, workers=1, steps=12)
    batches = [batch for _, batch in job.diary("batch")]
    for epoch in (batches[:12], batches[12:]):
        assert sorted(sample for batch in epoch for sample in batch) == list(range(24))


def test_a_signal_in_validation_ends_it_and_the_restart_does_it_again(job):
    stopped = job.stop({"validation batch 1": "stop"}, validate=True, steps=6)
    assert (steps(stopped, Saved), steps(stopped, Stopped), job.diary("validated")) == ([3], [3], [])

    last = job.finish(validate=True, steps=6, options={"keep": 1})

    assert job.diary("validated") == [3, 6]
    assert set(job.diary("validation batch")) == {False}, "outside the loop, for those who watch for hangs"
    assert list((job.folder / "own").rglob("*6*")), "the framework's own checkpoint"
    assert len(job.saved()) == 1
    assert_as_if_undisturbed(job, last, validate=True, steps=6)


def test_a_signal_during_start_up_stops_before_the_first_step(job):
    stopped = job.stop({"start 1": "signal"})
    assert (steps(stopped, Stopped), job.diary("batch"), job.saved()) == ([0], [], [])


def test_a_signal_during_a_periodic_save_stops_when_it_ends(job):
    stopped = job.stop({"save 2": "signal"}, 1, options={"interval": 1e-6})
    assert (steps(stopped, Saved), steps(stopped, Stopped)) == ([1, 2], [2])


# The supervisor's word.


def test_a_request_saves_and_each_report_reaches_the_logger_once(job):
    scores = Scores(7, 1, worst=(RankScore(1, "node2", "forward", 0.5, 0.6),))
    with job.running(2, events={"batch 3": "await_decision"}) as outcome:
        wait_for(lambda: len(job.diary("batch", 1)) == 3, "the second step")
        for rank in (0, 1):
            outcome.supervisor.tell(rank, scores)
        outcome.supervisor.tell(0, SaveSettings(requests=1))

    assert outcome.exit_codes == [0, 0], outcome.errors
    assert steps(outcome, Saved) == [2, 8]
    assert (job.diary("scores"), job.diary("scores", 1)) == ([scores.metrics()], [])


# Storage.


def test_a_failed_save_is_reported_and_training_goes_on(job):
    outcome = job.finish(events={"save 1": "fill_the_disk"}, validate=True, steps=4)
    assert "No space left on device (on rank 1)" in outcome.supervisor.notes("CheckpointFailed")[0]
    assert [outlook.saves_on_stop for outlook in outcome.supervisor.of(LoopInfo)] == [True, False, True]
    assert len(job.saved()) == 1


def test_the_last_save_is_tried_again_and_without_it_training_fails(job):
    assert steps(job.finish(1, events={"save 1": "fill_the_disk"}, steps=1), Saved) == [1]

    outcome = job.run(1, events={"batch 1": "fill_the_disk_for_good"}, steps=2)

    assert "SaveError: Training has ended at step 2, which could not be saved" in outcome.errors[0]
    assert not outcome.supervisor.of(SessionEnded)


def test_weights_that_are_not_finite_are_not_saved(job):
    job.finish(1, steps=1)
    before = job.saved()

    outcome = job.run(1, events={"batch 1": "spoil"}, steps=2)

    assert (outcome.exit_codes, steps(outcome, NonFinite), job.saved()) == ([1], [2], before)


def test_a_path_that_another_run_trains_on_is_refused(job):
    with Training({}, path=job.checkpoints):
        outcome = job.run(1)

    assert [fatal.reason for fatal in outcome.supervisor.of(Fatal)] == ["PathInUse"]


@only_huggingface
def test_a_write_that_fails_before_a_collective_call_of_the_save_holds_no_rank_up(job):
    outcome = job.finish(gathers="after a failed write", options={"interval": 1e-6}, steps=4)
    assert (steps(outcome, Stepped), steps(outcome, Saved)[-1]) == ([1, 2, 3, 4], 4)
    assert "No space left on device (on rank 0)" in outcome.supervisor.notes("CheckpointFailed")[0]

    crashed = job.another().run(gathers="after another failure", options={"interval": 1e-6})
    assert "failed halfway" in crashed.errors[0] and "No space left" in crashed.errors[0]
    assert crashed.exit_codes == [1, 1]


def test_unfinished_damaged_and_late_saves_are_passed_over(job):
    job.run(1, events={"save 4": "die"}, options={"interval": 1e-6})
    first, _, third, unfinished = job.saved()
    assert not (unfinished / "manifest.json").exists()
    late = shutil.copytree(third, job.folder / third.name)
    next(third.glob("checkpoint-*/optimizer.pt"), third / "checkpoint.ckpt").write_bytes(b"rot")

    killed = job.run(1, events={"batch 1": "die"})
    assert (steps(killed, Resumed), len(killed.supervisor.notes("CheckpointSkipped"))) == ([2], 2)

    shutil.rmtree(third)
    late.rename(third)  # as a rank of the first start would, had it only been cut off
    assert steps(job.finish(1, steps=3), Resumed) == [2]
    assert first.exists()


def test_a_checkpoint_that_does_not_load_fails_the_job(job):
    job.finish(1, steps=1)
    before = job.saved()

    outcome = job.run(1, width=5)

    (fatal,) = outcome.supervisor.of(Fatal)
    assert fatal.reason == "RestoreFailed"
    assert str(before[0]) in fatal.message and "size mismatch" in fatal.message
    assert (outcome.exit_codes, steps(outcome, Resumed), job.saved()) == ([1], [], before)


@only_huggingface
def test_weights_that_the_checkpoint_lacks_fail_the_job(job):
    job.finish(1, steps=1)
    assert "lacks 2 of the model's weights" in job.run(1, extra_layer=True).supervisor.of(Fatal)[0].message


@only_lightning
def test_another_frameworks_or_a_newer_format_fails_the_job(job):
    job.finish(1, steps=1)
    (folder,) = job.saved()
    own = folder / "rank-00000.pickle"
    saved = pickle.loads(own.read_bytes())
    for change, complaint in (({"framework": "transformers"}, "saved by transformers"), ({"version": 2}, "upgrade")):
        own.write_bytes(pickle.dumps(saved | change))
        (folder / "manifest.json").write_bytes(
            manifest.encode(manifest.Manifest(1, 1, (manifest.checksum_file(LocalStorage(folder), own.name),)))
        )
        assert complaint in job.run(1).supervisor.of(Fatal)[0].message


def test_the_users_checkpoint_counts_on_the_first_start_only(job):
    earlier = job.another()
    earlier.finish(1, steps=2)
    theirs = str(newest_checkpoint(earlier.checkpoints))

    assert steps(job.stop({"batch 1": "stop"}, 1, start_from=theirs), Resumed) == [2]
    assert steps(job.finish(1, start_from=theirs), Resumed) == [3]


@only_huggingface
def test_resume_from_checkpoint_true_needs_no_checkpoint_and_the_best_model_is_kept(job):
    (job.folder / "own/checkpoint-99").mkdir(parents=True)  # unfinished
    arguments = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    same = {"start_from": True, "validate": True, "steps": 12, "arguments": arguments, "options": {"keep": 1}}

    assert steps(job.stop({"batch 14": "stop"}, 1, **same), Resumed) == [0]

    best = job.finish(1, **same).results
    assert best in [job.finish(1, load=job.folder / f"own/checkpoint-{step}").results for step in (6, 12)]


@only_huggingface
def test_a_new_best_model_is_saved_at_once_and_one_that_is_gone_sets_no_bar(job):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    same = {"validate": True, "steps": 12, "arguments": best | {"save_total_limit": 1}}
    job.run(1, events={"batch 15": "die"}, **same)
    shutil.rmtree(job.folder / "own/checkpoint-6")

    job.finish(1, **same)

    assert job.diary("validated") == [6, 12]
    assert json.loads((job.folder / "own/checkpoint-12/trainer_state.json").read_text())["best_global_step"] == 12


@only_lightning
def test_a_finder_that_loads_its_own_checkpoint_does_not_undo_the_resumption(job):
    job.stop({"batch 7": "stop"}, 1, finder=True)
    assert steps(job.finish(1, finder=True), Stepped) == [4, 5, 6, 7, 8]


@only_lightning
def test_what_a_callback_switched_in_an_earlier_epoch_stays_so(job):
    job.stop({"batch 14": "stop"}, 1, thaw=True, steps=12)
    assert_as_if_undisturbed(job, job.finish(1, thaw=True, steps=12), 1, thaw=True, steps=12)


@only_huggingface
@pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs peft")
@pytest.mark.parametrize("adapter", ["added", "wrapped"])
def test_adapters_resume_exactly_with_any_other_weights_that_are_trained(job, adapter):
    job.stop({"batch 3": "stop"}, 1, adapter=adapter)
    assert_as_if_undisturbed(job, job.finish(1, adapter=adapter), 1, adapter=adapter)


# Sizes and strategies.


def test_another_world_size_resumes_with_a_warning(job):
    job.stop({"batch 7": "stop"}, 1)
    outcome = job.finish(2)
    assert steps(outcome, Stepped) == [5, 6, 7, 8]
    assert outcome.supervisor.notes("DataOrderChanged")


def test_ranks_that_would_train_alone_fail_the_job(job):
    (fatal,) = job.run(distribute=False).supervisor.of(Fatal)
    assert fatal.reason == "NotDistributed"
    assert ("job_size()" if job.framework == "lightning" else "use_cpu=True") in fatal.message


@only_lightning
@pytest.mark.parametrize(
    ("size", "arguments"),
    [(2, {"sharded": True}), (1, {"package": "pytorch_lightning"}), (1, {"stream": True})],
    ids=["fsdp2", "pytorch_lightning", "stream"],
)
def test_lightning_resumes_exactly(job, size, arguments):
    job.stop({"batch 3": "stop"}, size, **arguments)
    assert_as_if_undisturbed(job, job.finish(size, **arguments), size, **arguments)
