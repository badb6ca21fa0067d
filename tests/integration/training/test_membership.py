"""Closing a session's membership and building it again, in the same two processes."""

import contextlib
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

from tests.integration.training.ranks import host_store, succeed
from tests.waiting import wait_for
from trainer_sidecar.checkpoint.memory import planning
from trainer_sidecar.distributed.membership import RendezvousInfo
from trainer_sidecar.protocol import constants, snapshot_slots
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.rank import Hello, Resumed, Stopped
from trainer_sidecar.protocol.wire import encode
from trainer_sidecar.training import settings
from trainer_sidecar.training.loop_adapter import LoopAdapter
from trainer_sidecar.training.session import TrainingSession

ENDINGS = ["leave", "vote", "leave", "leave", "vote", "signal"]  # one for each attempt


def resources():
    """The names of this process's threads, and its numbers of descriptors and of mapped snapshot files."""
    threads = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # it has just ended
            threads.append(path.read_text().strip())
    return sorted(threads), len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("/pod-")


def has_replica(pod, step):
    copies = (snapshot_slots.read_copy(path) for path in pod.glob("*/*"))
    return {each.header.rank for each in copies if each and each.header.snapshot_id.step == step} == {0, 1}


def train_through_attempts(root, ports):
    rank = int(os.environ["RANK"])
    pod, model = root / f"pod-{rank}", torch.nn.Linear(1, 1, bias=False)
    os.environ[constants.SNAPSHOTS_ENV] = encode(SnapshotConfig(str(pod), f"node-{rank}")).decode()
    planning.interval_steps = lambda *_: 1
    session = TrainingSession(settings.resolve(os.environ, root / "checkpoints", "1h"))
    session.open()

    def train_step():
        session.begin_step()
        session.control_group.barrier()  # in place of the training's own collectives
        model.weight.data += 1 + rank
        session.finish_step(session.step + 1)
        session.pass_boundary()

    def run_attempt(attempt, ending):
        session.join(RendezvousInfo(attempt, dist.TCPStore("127.0.0.1", ports[attempt]), rank, 2))
        model.weight.data.zero_()  # only the resume can bring it back
        adapter = LoopAdapter(session, {"model": model}, None)
        session.resume(adapter)
        session.begin(adapter.resumed_step)
        session.enter_loop(None)
        assert model.weight.item() == session.step * (1 + rank)
        for _ in range(2):
            train_step()
            wait_for(lambda: has_replica(pod, session.step), "the peer's shard")
        session.control_group.barrier()
        if rank == 1 and ending == "vote":
            session.membership.consensus.request_stop()
        if rank == 1 and ending == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        with contextlib.suppress(SystemExit):
            while ending != "leave":
                train_step()
        session.leave()
        return session.step

    last_steps, held = [], []
    for attempt, ending in enumerate(ENDINGS):
        last_steps.append(run_attempt(attempt, ending))
        held.append(resources())
    session.close(None)
    return last_steps, held


def test_a_membership_is_built_again_and_again_and_leaks_nothing(tmp_path):
    stores = [host_store() for _ in ENDINGS]

    attempt = succeed(train_through_attempts, 2, None, root=tmp_path, ports=[store.port for store in stores])

    (last_steps, _), (others, _) = attempt.results
    assert last_steps == others
    for rank, (_, held) in enumerate(attempt.results):
        assert len(attempt.supervisor.of(Hello, rank)) == 1
        resumed = attempt.supervisor.of(Resumed, rank)
        assert [each.step for each in resumed] == [0, *last_steps[:-1]]
        assert [each.stored_step is not None for each in resumed[1:]] == [each == "leave" for each in ENDINGS[:-1]]
        stops = [step for step, ending in zip(last_steps, ENDINGS, strict=True) if ending != "leave"]
        assert [each.step for each in attempt.supervisor.of(Stopped, rank)] == stops
        threads, descriptors, mappings = zip(*held, strict=True)
        assert not [name for names in threads for name in names if "gloo" in name]
        assert ([*map(len, threads)], descriptors) == ([len(threads[0])] * len(held), (descriptors[0],) * len(held))
        assert mappings == (0,) * len(held)
