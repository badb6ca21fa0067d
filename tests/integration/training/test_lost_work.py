"""Jobs that share a path, a stop during a slow save, and non-finite weights, with real ranks."""

import math
import os
import signal
import time
from functools import partial

import torch
import torch.distributed as dist

from tests.integration.training.ranks import Attempt, run, succeed
from tests.integration.training.scripts import checkpoints_in, train
from tests.integration.training.test_snapshots import copies_in, in_pods
from tests.waiting import wait_for
from trainer_sidecar import Training
from trainer_sidecar.checkpoint.ownership import PathLease
from trainer_sidecar.checkpoint.saving import Save
from trainer_sidecar.protocol.rank import Fatal, NonFinite, Resumed, Saved, SaveSettings, Stepped, Stopping
from trainer_sidecar.training import checkpointer, session
from trainer_sidecar.training.state import finite


def as_job(job, uid, **options):
    os.environ.update(RTJ_JOB=job, RTJ_JOB_UID=uid)
    return train(**options)


def hold_saves(gate):
    write = Save.write

    def held(save):
        gate.with_suffix(".reached").touch()
        wait_for(gate.exists, "the volume")
        return write(save)

    Save.write = held


def open_gate_at_the_second_poll(gate):
    look, looks = PathLease.try_acquire, []

    def counting(lease):
        looks.append(look(lease))
        if len(looks) == 2:
            gate.touch()
        return looks[-1]

    PathLease.try_acquire = counting


def test_a_copied_job_is_refused_and_a_recreated_one_waits_for_the_last_save(tmp_path):
    gate, job = tmp_path / "gate", {"job": "a/first", "path": tmp_path / "run", "steps": 10**6}
    with Attempt(as_job, 1, {**job, "uid": "1", "before": partial(hold_saves, gate)}) as first:
        wait_for(lambda: first.supervisor.of(Stepped), "a step")
        copy = run(as_job, 2, **{**job, "job": "b/copy", "uid": "2"})
        os.kill(first.processes[0].pid, signal.SIGTERM)
        wait_for(gate.with_suffix(".reached").exists, "the last save")
        with Attempt(as_job, 2, {**job, "uid": "3", "before": partial(open_gate_at_the_second_poll, gate)}) as again:
            wait_for(lambda: again.supervisor.of(Stepped), "a step")
        first.wait()

    assert [copy.supervisor.of(Fatal, rank)[0].reason for rank in (0, 1)] == ["PathInUse"] * 2
    assert all("in use by the job a/first" in error for error in copy.errors)
    assert first.exit_codes == [75]
    assert again.supervisor.of(Resumed)[0].step == first.supervisor.of(Saved)[-1].step


def hold_a_save_of_40_seconds(gate):
    """The stop finds it 79% written, and lets it go."""
    decide, checkpointer.FIRST_SAVE_SECONDS = checkpointer.should_cancel_older_save, 0.001

    def aged(running_seconds, save_seconds, seconds_left):
        gate.write_text(str(seconds_left))
        return decide(running_seconds + 31.6, save_seconds, seconds_left)

    session.should_cancel_older_save = aged
    hold_saves(gate)


def test_a_stop_lets_the_save_finish_that_can_finish_by_the_deadline(tmp_path):
    gate = tmp_path / "gate"
    options = {"path": tmp_path, "steps": 10**6, "interval": "auto", "before": partial(hold_a_save_of_40_seconds, gate)}
    with Attempt(train, 2, options) as attempt:
        heard = attempt.supervisor
        wait_for(gate.with_suffix(".reached").exists, "the save")
        heard.tell(1, SaveSettings(deadline=time.time() + 30))
        told_at = heard.of(Stepped, 1)[-1].step
        wait_for(lambda: heard.of(Stepped, 1)[-1].step > told_at + 10, "more steps")
        os.kill(attempt.processes[1].pid, signal.SIGTERM)
        attempt.wait()

    older, last = heard.of(Saved)
    assert heard.of(Stopping) and attempt.exit_codes == [75, 75] and float(gate.read_text()) < 30
    assert older.step <= told_at < last.step


def check_weights_at_every_step(looks):
    finite._SAMPLING_SHARE = math.inf
    if not looks:
        finite.FiniteCheck.sample = lambda *_: False


def put_nan_in_a_shard_in_step_5(root, dies, training):
    if training.step == 1:
        training.save()
    if training.step == 4 and dist.get_rank() == 1:
        training._state["model"].middle.bias.data.to_local()[0] = math.nan
    if training.step == 5 and dies and dist.get_rank() == 1:
        wait_for(lambda: sum(each.header.snapshot_id.step == 5 for each in copies_in(root)) >= 4, "the copies")
        os.kill(os.getpid(), signal.SIGKILL)


def test_non_finite_weights_come_back_neither_from_a_snapshot_nor_from_a_checkpoint(tmp_path):
    options = {"root": tmp_path, "parallel": "fsdp", "keep": 1, "steps": 99}
    spoil = partial(put_nan_in_a_shard_in_step_5, tmp_path)
    killed = {**options, "before": partial(check_weights_at_every_step, False), "during_step": partial(spoil, True)}
    with Attempt(in_pods, 2, killed) as attempt:
        attempt.processes[1].join()
    assert attempt.exit_codes[1] == -signal.SIGKILL, attempt.errors

    found = run(
        in_pods, 2, before=partial(check_weights_at_every_step, True), during_step=partial(spoil, False), **options
    )

    assert found.supervisor.of(Resumed) == [Resumed(2)]
    assert "step 5 is not used" in found.supervisor.notes("SnapshotSkipped")[0]
    assert all(error.startswith("NonFiniteError") for error in found.errors)
    assert all(5 <= found.supervisor.of(NonFinite, rank)[0].step < 20 for rank in (0, 1))
    assert (copies_in(tmp_path), checkpoints_in(tmp_path / "checkpoints")) == ([], ["epoch-000001-step-000000002"])


def break_and_destroy_the_group(path):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Training({"model": model, "optimizer": optimizer}, path=path) as training:
        for step in training.batches(9):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 3:
                break
        dist.destroy_process_group()


def test_the_steps_before_a_break_are_saved_even_once_the_process_group_is_gone(tmp_path):
    succeed(break_and_destroy_the_group, 2, path=tmp_path)
    assert checkpoints_in(tmp_path) == ["epoch-000001-step-000000004"]
