"""A rank's slots, and when a snapshot in them counts."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.waiting import wait_for
from trainer_sidecar.checkpoint.memory import writer
from trainer_sidecar.checkpoint.memory.planning import SnapshotPlacement
from trainer_sidecar.checkpoint.memory.shards import ReplicatedState
from trainer_sidecar.checkpoint.memory.writer import SlotTransfer
from trainer_sidecar.protocol import snapshot_slots
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.snapshot_memory import ShmStore, SnapshotTooLargeError


def test_memory_is_bounded_by_the_limit_and_shared_by_a_pods_ranks(tmp_path):
    shm = ShmStore(SnapshotConfig(str(tmp_path / "pod"), "node", limit_bytes=10 << 20), Path("/checkpoints"))
    shm.local_world_size = 2

    for pair in (shm.own_slots(), shm.replica_slots()):
        pair.make_room(1 << 20)
    with pytest.raises(SnapshotTooLargeError, match=r"need 8\.5 MiB a rank, and may take 5\.0 MiB"):
        shm.own_slots().make_room(2 << 20)

    assert sum(path.stat().st_size for path in shm.path.iterdir()) <= 5 << 20


class DelayedTransfer:
    """Stands in for a transfer on a GPU. It copies once the test sets `outcome` to "done" or "aborted"."""

    is_queued = True

    def __init__(self, *arguments):
        self.copy = lambda: SlotTransfer(*arguments)
        self.outcome = None
        DelayedTransfer.newest = self

    def finish(self):
        wait_for(lambda: self.outcome, "the device")
        self.copy()
        return 0.0 if self.outcome == "done" else None


def test_a_snapshot_counts_only_once_the_device_has_finished_it_with_no_error(shm, monkeypatch):
    monkeypatch.setattr(writer, "SlotTransfer", DelayedTransfer)
    alone = SnapshotPlacement(ReplicatedState({}, frozenset(), frozenset()), None, None)
    rank = writer.SnapshotWriter(SimpleNamespace(rank=0, size=1), shm, alone, {"model": torch.nn.Linear(2, 2)}, print)

    rank.take(1, 1, 60.0, dict)
    assert shm.copies() == []
    DelayedTransfer.newest.outcome = "done"
    rank.take(1, 2, 60.0, dict)
    DelayedTransfer.newest.outcome = "aborted"
    rank.close(is_needed=True, has_failed=False)

    [kept] = shm.copies()
    assert kept.header.snapshot_id.step == 1
    assert snapshot_slots.open_for_restore(shm.path, kept) is not None
