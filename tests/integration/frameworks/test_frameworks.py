"""What only the adapters of Lightning and of the Hugging Face Trainer do, on real gloo ranks."""

import importlib.util
import json
import pickle
import shutil

import pytest

from trainer_sidecar.checkpoint import manifest
from trainer_sidecar.checkpoint.storage import LocalStorage
from trainer_sidecar.integrations import newest_checkpoint
from trainer_sidecar.protocol.rank import (
    Fatal,
    LoopInfo,
    Resumed,
    Saved,
    Stepped,
    Stopped,
)

both = pytest.mark.parametrize("job", ["lightning", "huggingface"], indirect=True)
only_lightning = pytest.mark.parametrize("job", ["lightning"], indirect=True)
only_huggingface = pytest.mark.parametrize("job", ["huggingface"], indirect=True)


# Stopping.


@both
def test_one_process_with_loader_workers_resumes_its_shuffled_epoch_also_when_given_more_steps(job):
    job.stop({"batch 3": "stop_with_workers"}, 1, workers=1)
    job.finish(1, workers=1, steps=7)
    job.finish(1, workers=1, steps=12)
    batches = [batch for _, batch in job.logged("batch")]
    for epoch in (batches[:12], batches[12:]):
        assert sorted(sample for batch in epoch for sample in batch) == list(range(24))


@both
def test_a_signal_in_validation_ends_it_and_the_restart_does_it_again(job):
    stopped = job.stop({"validation batch 1": "stop"}, validate=True, steps=6)
    assert (stopped.steps(Saved), stopped.steps(Stopped), job.logged("validated")) == ([3], [3], [])

    last = job.finish(validate=True, steps=6, options={"keep": 1})

    assert job.logged("validated") == [3, 6]
    assert set(job.logged("validation batch")) == {False}, "outside the loop, for those who watch for hangs"
    assert list((job.folder / "own").rglob("*6*")), "the framework's own checkpoint"
    assert len(job.saved()) == 1
    job.assert_as_if_undisturbed(last, validate=True, steps=6)


@both
def test_a_signal_during_a_periodic_save_stops_when_it_ends(job):
    stopped = job.stop({"save 2": "signal"}, 1, options={"interval": 1e-6})
    assert (stopped.steps(Saved), stopped.steps(Stopped)) == ([1, 2], [2])


# Storage.


@both
def test_a_failed_save_is_reported_and_training_goes_on(job):
    outcome = job.finish(events={"save 1": "fill_the_disk"}, validate=True, steps=4)
    assert "No space left on device (on rank 1)" in outcome.supervisor.notes("CheckpointFailed")[0]
    assert [info.saves_on_stop for info in outcome.supervisor.of(LoopInfo)] == [True, False, True]
    assert len(job.saved()) == 1


@only_huggingface
def test_a_write_that_fails_before_a_collective_call_of_the_save_holds_no_rank_up(job):
    outcome = job.finish(gathers="after a failed write", options={"interval": 1e-6}, steps=4)
    assert (outcome.steps(Stepped), outcome.steps(Saved)[-1]) == ([1, 2, 3, 4], 4)
    assert "No space left on device (on rank 0)" in outcome.supervisor.notes("CheckpointFailed")[0]

    crashed = job.another().run(gathers="after another failure", options={"interval": 1e-6})
    assert "failed halfway" in crashed.errors[0] and "No space left" in crashed.errors[0]
    assert crashed.exit_codes == [1, 1]


@both
def test_unfinished_damaged_and_late_saves_are_passed_over(job):
    job.run(1, events={"save 4": "die"}, options={"interval": 1e-6})
    first, _, third, unfinished = job.saved()
    assert not (unfinished / "manifest.json").exists()
    late = shutil.copytree(third, job.folder / third.name)
    next(third.glob("checkpoint-*/optimizer.pt"), third / "checkpoint.ckpt").write_bytes(b"rot")

    killed = job.run(1, events={"batch 1": "die"})
    assert (killed.steps(Resumed), len(killed.supervisor.notes("CheckpointSkipped"))) == ([2], 2)

    shutil.rmtree(third)
    late.rename(third)  # as a rank of the first start would, had it only been cut off
    assert job.finish(1, steps=3).steps(Resumed) == [2]
    assert first.exists()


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


@both
def test_the_users_checkpoint_counts_on_the_first_start_only(job):
    earlier = job.another()
    earlier.finish(1, steps=2)
    theirs = str(newest_checkpoint(earlier.checkpoints))

    assert job.stop({"batch 1": "stop"}, 1, start_from=theirs).steps(Resumed) == [2]
    assert job.finish(1, start_from=theirs).steps(Resumed) == [3]


@only_huggingface
def test_resume_from_checkpoint_true_needs_no_checkpoint_and_the_best_model_is_kept(job):
    (job.folder / "own/checkpoint-99").mkdir(parents=True)  # unfinished
    arguments = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    same = {"start_from": True, "validate": True, "steps": 12, "arguments": arguments, "options": {"keep": 1}}

    assert job.stop({"batch 14": "stop"}, 1, **same).steps(Resumed) == [0]

    best = job.finish(1, **same).results
    assert best in [job.finish(1, load=job.folder / f"own/checkpoint-{step}").results for step in (6, 12)]


@only_huggingface
def test_a_new_best_model_is_saved_at_once_and_one_that_is_gone_sets_no_bar(job):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    same = {"validate": True, "steps": 12, "arguments": best | {"save_total_limit": 1}}
    job.run(1, events={"batch 15": "die"}, **same)
    shutil.rmtree(job.folder / "own/checkpoint-6")

    job.finish(1, **same)

    assert job.logged("validated") == [6, 12]
    assert json.loads((job.folder / "own/checkpoint-12/trainer_state.json").read_text())["best_global_step"] == 12


@only_lightning
def test_a_finder_that_loads_its_own_checkpoint_does_not_undo_the_resumption(job):
    job.stop({"batch 7": "stop"}, 1, finder=True)
    assert job.finish(1, finder=True).steps(Stepped) == [4, 5, 6, 7, 8]


@only_lightning
def test_what_a_callback_switched_in_an_earlier_epoch_stays_so(job):
    same = {"thaw": True, "steps": 12}
    job.stop({"batch 14": "stop"}, 1, **same)
    job.kill(batch=4, after_step=8, pods="a", **same)
    job.assert_as_if_undisturbed(job.finish(1, pods="a", **same), 1, kills=1, **same)


@only_huggingface
@pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs peft")
@pytest.mark.parametrize("peft_route", ["added", "wrapped"])
def test_adapters_resume_exactly_with_any_other_weights_that_are_trained(job, peft_route):
    job.stop({"batch 3": "stop"}, 1, peft_route=peft_route)
    job.kill(batch=5, after_step=4, pods="a", peft_route=peft_route)
    job.assert_as_if_undisturbed(job.finish(1, pods="a", peft_route=peft_route), 1, kills=1, peft_route=peft_route)


# Snapshots.


@both
def test_a_snapshot_that_is_newer_than_a_validations_checkpoint_is_used(job):
    same = {"validate": True, "steps": 6}
    job.kill(batch=9, after_step=4, pods="ab", **same)

    last = job.finish(pods="ab", **same)

    assert last.supervisor.of(Resumed) == [Resumed(4, stored_step=3)]
    job.assert_as_if_undisturbed(last, kills=1, **same)


@both
def test_early_stopping_and_validation_within_an_epoch_go_on_from_a_snapshot(job):
    arguments = {
        "lightning": {"val_check_interval": 3},  # every other one is in the middle of a step
        "huggingface": {
            "eval_strategy": "steps",
            "eval_steps": 2,
            "metric_for_best_model": "loss",
            "restore_callback_states_from_checkpoint": True,
        },
    }
    same = {"validate": True, "steps": 20, "stateful_callbacks": True, "arguments": arguments[job.adapter]}
    job.kill(batch=11, after_step=5, pods="ab", **same)
    job.lose_pods("b")

    last = job.finish(pods="ac", **same)

    assert last.steps(Resumed) == [5]
    assert len(job.logged("validated")) == 4
    job.assert_as_if_undisturbed(last, kills=1, **same)


@only_lightning
@pytest.mark.parametrize("precision", ["64-true", "bf16-true"])
def test_weights_that_lightning_converts_resume_exactly(job, precision):
    same = {"arguments": {"precision": precision}}
    job.stop({"batch 3": "stop"}, 1, **same)
    job.kill(batch=5, after_step=4, pods="a", **same)
    job.assert_as_if_undisturbed(job.finish(1, pods="a", **same), 1, kills=1, **same)


@only_lightning
def test_weights_that_differ_between_ranks_do_not_fail_a_job_that_changes_size(job):
    """DDP does not exchange the gradients of weights that were frozen when it wrapped the model."""
    job.stop({"batch 7": "stop"}, thaw=True)
    job.kill(batch=4, after_step=5, pods="ab", thaw=True)

    last = job.finish(1, pods="a", thaw=True)

    assert last.supervisor.of(Resumed) == [Resumed(5, stored_step=4)]


@only_huggingface
def test_a_stop_in_the_evaluation_on_start_saves_the_snapshot_as_it_was(job):
    same = {"arguments": {"eval_on_start": True}}
    job.kill(batch=5, after_step=2, pods="ab", **same)
    assert job.stop({"validation batch 1": "stop"}, pods="ab", **same).steps(Saved) == [2]
    assert job.finish(**same).results == job.another().finish(**same).results


@both
def test_a_gradient_scaler_comes_back_from_a_snapshot(job):
    job.kill(batch=7, after_step=3, pods="a", scaler=True)
    job.assert_as_if_undisturbed(job.finish(1, pods="a", scaler=True), 1, kills=1, scaler=True)


@both
def test_a_scripts_second_training_resumes_from_its_own_snapshot(job):
    same, step = {"steps": 3, "more_steps": 6}, 7 if job.adapter == "lightning" else 4
    job.kill(batch=15, after_step=step, pods="ab", **same)

    last = job.finish(pods="ab", **same)

    assert last.steps(Resumed)[-1] == step
    job.assert_as_if_undisturbed(last, kills=1, **same)


@only_lightning
def test_two_optimizers_and_the_hyperparameters_come_back_from_a_snapshot(job):
    job.kill(batch=3, after_step=4, pods="ab", manual=True)
    job.assert_as_if_undisturbed(job.finish(pods="ab", manual=True), kills=1, manual=True)


@pytest.mark.parametrize(
    ("job", "arguments", "reason"),
    [("lightning", {"save_hook": True}, "on_save_checkpoint"), ("huggingface", {"own_loader": True}, "_load_scaler")],
    indirect=["job"],
)
def test_an_adapter_that_cannot_snapshot_exactly_says_why_and_takes_none(job, arguments, reason):
    killed = job.run(1, pods="a", events={"batch 7": "die"}, **arguments)

    (warning,) = killed.supervisor.notes("SnapshotsOff")
    assert reason in warning
    assert (killed.steps(Stepped), list(job.folder.glob("a/*/*"))) == ([1, 2, 3], [])


# Sizes and strategies.


@both
def test_another_world_size_resumes_with_a_warning(job):
    job.stop({"batch 7": "stop"}, 1)
    outcome = job.finish(2)
    assert outcome.steps(Stepped) == [5, 6, 7, 8]
    assert outcome.supervisor.notes("DataOrderChanged")


@both
def test_ranks_that_would_train_alone_fail_the_job(job):
    (fatal,) = job.run(distribute=False).supervisor.of(Fatal)
    assert fatal.reason == "NotDistributed"
    assert ("job_size()" if job.adapter == "lightning" else "use_cpu=True") in fatal.message


@only_lightning
@pytest.mark.parametrize(
    ("size", "arguments"),
    [(2, {"sharded": True}), (1, {"package": "pytorch_lightning"}), (1, {"stream": True})],
    ids=["fsdp2", "pytorch_lightning", "stream"],
)
def test_lightning_resumes_exactly(job, size, arguments):
    stopped = job.stop({"batch 3": "stop"}, size, pods="ab", **arguments)
    assert bool(stopped.supervisor.notes("SnapshotsOff")) == ("sharded" in arguments)
    job.assert_as_if_undisturbed(job.finish(size, **arguments), size, **arguments)
