"""Periodic saves in the background. A test stands in for a slow volume by blocking the first one."""

import os
import signal
from functools import partial

import pytest
import torch.distributed as dist

from tests.integration.training.ranks import run, succeed
from tests.integration.training.scripts import checkpoints_in, train
from tests.integration.training.test_resuming import outcome
from tests.waiting import wait_for
from trainer_sidecar import cgroup
from trainer_sidecar.checkpoint import manifest, newest_checkpoint
from trainer_sidecar.checkpoint.saving import Save
from trainer_sidecar.protocol.rank import Saved
from trainer_sidecar.training import checkpointer

BLOCKED_SAVES = []


def block_the_first_save(until):
    write, checkpointer.FIRST_SAVE_SECONDS = Save.write, 0.001

    def blocked(save):
        if not BLOCKED_SAVES:
            BLOCKED_SAVES.append(save)
            wait_for(lambda: until(save), "the volume")
        return write(save)

    Save.write = blocked


def is_released(path, save):
    return (path / "released").exists()


def release_and_die(path, training):
    """Unblock the save several steps after it began, and kill all ranks once it is committed."""
    if training.step == 12 and dist.get_rank() == 0:
        assert BLOCKED_SAVES
        assert not list(path.glob("*/manifest.json"))
        (path / "released").touch()
        wait_for(lambda: list(path.glob("*/manifest.json")), "the commit")
    if training.step == 12:
        dist.barrier()
        os._exit(1)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_training_continues_during_a_save_which_has_the_state_of_its_own_step(tmp_path, parallel):
    blocked = partial(block_the_first_save, partial(is_released, tmp_path))
    options = {"path": tmp_path, "steps": 20, "parallel": parallel}
    crashed = run(train, interval="auto", before=blocked, during_step=partial(release_and_die, tmp_path), **options)
    assert crashed.errors == [None] * 3

    resumed = succeed(train, **options)

    assert 0 < resumed.results[0]["first_step"] < 12
    assert outcome(resumed) == outcome(succeed(train, **options | {"path": None}))


def is_cancelled(save):
    return save._writer._planner.is_cancelled


def stop_during_the_blocked_save(training):
    if BLOCKED_SAVES and training.step >= 8:
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_stop_cancels_an_older_save_instead_of_waiting_for_it(tmp_path):
    blocked = partial(block_the_first_save, is_cancelled)

    stopped = run(
        train, path=tmp_path, steps=10**6, interval="auto", before=blocked, during_step=stop_during_the_blocked_save
    )

    assert stopped.exit_codes == [75] * 3
    [saved] = stopped.supervisor.of(Saved)
    assert (saved.step > 8, checkpoints_in(tmp_path)) == (True, [newest_checkpoint(tmp_path).name])
    assert stopped.supervisor.notes("CheckpointFailed") == []


def fail_once_on_rank_2():
    create = manifest.create_file

    def full(*_):
        manifest.create_file = create
        raise OSError(28, "No space left on device")

    if dist.get_rank() == 2:
        manifest.create_file = full


def test_one_ranks_failure_is_a_warning_that_leaves_nothing_behind(tmp_path):
    attempt = succeed(train, path=tmp_path, steps=20, interval="1ms", keep=99, before=fail_once_on_rank_2)

    assert attempt.supervisor.notes("CheckpointFailed")[0].endswith("No space left on device (on rank 2)")
    assert len(checkpoints_in(tmp_path)) == len(list(tmp_path.glob("*/manifest.json"))) > 0


def without_spare_memory():
    write = Save.write

    def in_the_foreground(save):
        assert save._writer._planner.staged is None or not save._plan.items
        return write(save)

    cgroup.spare_bytes, Save.write = (lambda: 0), in_the_foreground


def test_without_the_memory_for_a_copy_training_waits(tmp_path):
    attempt = succeed(train, path=tmp_path, steps=20, interval="1ms", before=without_spare_memory)

    assert len(attempt.supervisor.of(Saved)) > 1
    assert attempt.supervisor.notes("CheckpointFailed") == []
