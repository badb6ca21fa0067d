"""`Training`, without a supervisor."""

import os
import shutil
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.gpu.machine import BACKEND, DEVICE, needs_gpu
from tests.integration.training.ranks import Attempt, run, succeed
from tests.integration.training.scripts import checkpoints_in, signal_at, train
from tests.integration.training.test_resuming import outcome
from tests.integration.training.test_snapshots import STEPS, crash, in_pods
from tests.waiting import wait_for
from trainer_sidecar.protocol.rank import STOPPED_EXIT_CODE, Saved

HERE = {"backend": BACKEND, "device": DEVICE}


@pytest.mark.parametrize(("parallel", "size"), [("ddp", 3), ("fsdp", 3), ("hsdp", 4), ("fsdp1", 2)])
def test_resuming_is_bit_identical_with_dropout_on_the_device(tmp_path, parallel, size):
    undisturbed = succeed(train, size, path=None, steps=5, parallel=parallel, **HERE)
    for steps in (2, 5):
        resumed = succeed(train, size, path=tmp_path, steps=steps, parallel=parallel, **HERE)
    assert (resumed.results[0]["first_step"], outcome(resumed)) == (2, outcome(undisturbed))


def test_a_signal_to_the_last_rank_stops_all_at_one_step(tmp_path):
    attempt = run(train, 3, path=tmp_path, steps=10**9, during_step=partial(signal_at, 5, 2), **HERE)
    assert attempt.exit_codes == [STOPPED_EXIT_CODE] * 3
    assert len({attempt.supervisor.of(Saved, rank)[-1].step for rank in range(3)}) == 1


def die_once_saved(path, training):
    if training.step == 6 and dist.get_rank() == 1:
        wait_for(lambda: list(path.glob("epoch-*/manifest.json")), "a checkpoint")
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_save_in_the_background_resumes_bit_identically(tmp_path):
    arguments = {"path": tmp_path, "steps": 8, "device": DEVICE}
    dying = {"interval": 1e-6, "during_step": partial(die_once_saved, tmp_path)}
    with Attempt(train, 2, arguments | dying, BACKEND) as attempt:
        attempt.processes[1].join()
    assert checkpoints_in(tmp_path), attempt.errors

    resumed = succeed(train, 2, BACKEND, **arguments)

    assert resumed.results[0]["first_step"] > 0
    assert outcome(resumed) == outcome(succeed(train, 2, BACKEND, **arguments | {"path": None}))


def train_without_gpus(**arguments):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    dist.init_process_group("gloo")
    assert not torch.cuda.is_available()
    return train(**arguments)


@needs_gpu
def test_a_checkpoint_from_gpus_resumes_on_cpus(tmp_path):
    on_gpus = succeed(train, 2, path=tmp_path, steps=3, **HERE)
    on_cpus = succeed(train_without_gpus, 2, backend=None, path=tmp_path, steps=3)
    assert on_cpus.results[0]["weights"] == on_gpus.results[0]["weights"]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_snapshot_resumes_bit_identically_from_a_peer(shm_path, parallel):
    undisturbed = succeed(train, path=None, steps=STEPS, parallel=parallel, **HERE)
    crashed = crash(shm_path, parallel=parallel, **HERE)
    shutil.rmtree(shm_path / "b")

    resumed = succeed(in_pods, root=shm_path, parallel=parallel, **HERE)

    assert (resumed.results[0]["first_step"], outcome(resumed)) == (8, outcome(undisturbed))
    assert crashed.supervisor.notes("SnapshotsNotPinned") == []
