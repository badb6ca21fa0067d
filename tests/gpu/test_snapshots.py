"""Snapshots beside a GPU that lags behind its host, is stuck, or captures a graph."""

import os

import torch
from torch import nn

from tests.gpu.machine import BACKEND, DEVICE, ON_GPU, needs_gpu
from tests.integration.training.ranks import run, succeed
from tests.integration.training.scripts import digest
from tests.integration.training.test_snapshots import copies_in
from tests.waiting import wait_for
from trainer_sidecar import Training
from trainer_sidecar.checkpoint.memory import planning, writer
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.wire import encode

ENDLESS_CYCLES = 10**13


class Job:
    """One rank with a snapshot at every step, and `gigabytes` of state beside its model's."""

    def __init__(self, root, gigabytes=0, **options):
        config = SnapshotConfig(str(root / "a"), "node", limit_bytes=(4 * gigabytes + 1) << 30)
        os.environ[constants.SNAPSHOTS_ENV] = encode(config).decode()
        planning.interval_steps = lambda *_: 1
        torch.manual_seed(0)
        self.root, self.model, self.x = root, nn.Linear(8, 8, device=DEVICE), torch.ones(8, device=DEVICE)
        padding = nn.Module()
        padding.register_buffer(
            "bytes", torch.ones(gigabytes << (30 if ON_GPU else 20), dtype=torch.uint8, device=DEVICE)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1, **options)
        state = {"model": self.model, "optimizer": self.optimizer, "padding": padding}
        self.training = Training(state, path=root / "checkpoints", interval="1h")

    def step(self):
        self.model(self.x).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)

    def capture(self, meanwhile=lambda: None):
        """Return a function that makes a step. On a GPU it replays a graph over the optimizer's present tensors."""
        if not ON_GPU:
            return self.step
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.step()
            meanwhile()
        return graph.replay

    def sealed_steps(self):
        return sorted(copy.header.snapshot_id.step for copy in copies_in(self.root))

    def train_until_both_slots_are_sealed(self, steps):
        """Return the number of a step that is under way, and whose snapshot will replace the older of the two."""
        for number in steps:
            self.step()
            if self.training._session._snapshots._writer._is_idle.wait(60) and self.sealed_steps() == [
                number - 1,
                number,
            ]:
                return number
        raise AssertionError("there are no snapshots")

    def pinned(self):
        views = self.training._session._snapshots._writer._views.values()
        return {view.is_pinned() for _, each in views for view in each if view.numel()}


def on_one_rank(script, root, **arguments):
    return succeed(script, 1, BACKEND, root=root, **arguments)


def capture_while_slots_are_pinned(root):
    job = Job(root, gigabytes=2, capturable=ON_GPU)
    with job.training as training:
        steps = training.batches(1000)
        next(steps)
        job.step()
        next(steps)
        job.step = job.capture(meanwhile=training._session._snapshots._writer._is_idle.wait)
        job.train_until_both_slots_are_sealed(steps)
        return sorted(job.pinned())


def test_a_graph_is_captured_while_two_gigabytes_are_pinned_for_snapshots(shm_path):
    attempt = on_one_rank(capture_while_slots_are_pinned, shm_path)
    assert attempt.results == [[ON_GPU]]
    assert attempt.supervisor.notes("SnapshotsOff") + attempt.supervisor.notes("SnapshotsNotPinned") == []


def replay_a_graph_from_before_training(root, steps):
    job = Job(root, capturable=ON_GPU)
    job.step()
    step = job.capture()
    with job.training as training:
        for _ in training.batches(steps):
            step()
    return digest(job.model.state_dict(), job.optimizer.state_dict()["state"])


def test_a_graph_that_was_captured_before_the_restore_trains_the_restored_state(shm_path):
    (shm_path / "reference").mkdir()
    undisturbed = on_one_rank(replay_a_graph_from_before_training, shm_path / "reference", steps=8)
    for steps in (4, 8):
        resumed = on_one_rank(replay_a_graph_from_before_training, shm_path, steps=steps)
    assert resumed.results == undisturbed.results


def train_without_synchronising(root):
    job = Job(root)
    with job.training as training:
        steps = training.batches(1000)
        number = job.train_until_both_slots_are_sealed(steps)
        torch.cuda.set_sync_debug_mode("error")
        later = job.train_until_both_slots_are_sealed(steps)
        torch.cuda.set_sync_debug_mode("default")
    return later - number


@needs_gpu
def test_neither_training_nor_a_snapshot_synchronises(shm_path):
    attempt = on_one_rank(train_without_synchronising, shm_path)
    assert (attempt.results, attempt.supervisor.notes("SnapshotsOff")) == ([1], [])


def fail_behind_a_stuck_kernel(root):
    job = Job(root, gigabytes=2)
    with job.training as training:
        steps = training.batches(1000)
        number = job.train_until_both_slots_are_sealed(steps)
        torch.cuda._sleep(0)  # loading a kernel waits for the device
        torch.cuda._sleep(ENDLESS_CYCLES)
        next(steps)
        wait_for(lambda: not training._session._snapshots._writer._is_idle.is_set(), "the snapshot to be queued")
        raise ValueError(job.sealed_steps() == [number - 1, number])


@needs_gpu
def test_both_snapshots_stay_whole_until_the_gpu_gets_to_the_next_and_a_failing_rank_does_not_wait_for_it(shm_path):
    assert run(fail_behind_a_stuck_kernel, 1, BACKEND, root=shm_path).errors == ["ValueError: True"]


def train_where_pinning_is_refused(root):
    writer._HOST_REGISTER_PORTABLE = 1 << 20  # no such flag
    job = Job(root)
    with job.training as training:
        job.train_until_both_slots_are_sealed(training.batches(1000))
        return sorted(job.pinned())


@needs_gpu
def test_a_refusal_to_pin_is_a_warning_and_snapshots_continue(shm_path):
    attempt = on_one_rank(train_where_pinning_is_refused, shm_path)
    [warning] = attempt.supervisor.notes("SnapshotsNotPinned")
    assert (attempt.results, "slower and rarer" in warning) == ([[False]], True)
