from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.waiting import wait_for
from trainer_sidecar.checkpoint import state_dicts
from trainer_sidecar.checkpoint.memory import planning, shards, writer
from trainer_sidecar.checkpoint.memory.planning import RankHost, SnapshotPlacement
from trainer_sidecar.checkpoint.memory.shards import ReplicatedState, ShardPacker
from trainer_sidecar.checkpoint.memory.writer import SlotTransfer
from trainer_sidecar.distributed import safe_pickle
from trainer_sidecar.protocol import snapshot_slots
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.snapshot_memory import ShmStore, SnapshotTooLargeError
from trainer_sidecar.protocol.snapshot_slots import ShardCopy, ShardHeader, SnapshotId


def copy(rank, step, fencing_token=1, size=2, is_sharded=0, restores=0):
    return ShardCopy(
        f"{rank}-{step}", ShardHeader(SnapshotId(fencing_token, step, size, is_sharded), rank, 0, 0, 0), restores
    )


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40))
def test_a_peer_is_on_another_node_and_has_one_replica(nodes):
    peers = planning.choose_peers([RankHost(str(node), f"pod-{node}") for node in nodes])

    chosen = [peer for peer in peers if peer is not None]
    assert len(chosen) == len(set(chosen)) == min(len(nodes), 2 * (len(nodes) - max(map(nodes.count, nodes))))
    assert all(peer is None or nodes[peer] != node for node, peer in zip(nodes, peers, strict=True))


def test_on_one_node_a_peer_is_in_another_pod():
    assert planning.choose_peers([RankHost("node", pod) for pod in "aabb"]) == [2, 3, 0, 1]


def test_shared_state_is_divided_evenly():
    assert planning.assign_parameters({"a": 5, "b": 3, "c": 2, "d": 1}, 2) == {"a": 0, "b": 1, "c": 1, "d": 0}


@pytest.mark.parametrize(
    ("delay", "latency", "interval"), [(0.002, 0.1, 1), (0.011, 0.1, 2), (0.035, 0.1, 4), (0.002, 4.5, 5)]
)
def test_the_interval_fits_the_budget_and_the_network(delay, latency, interval):
    assert planning.interval_steps(planning.SnapshotCost(delay, latency), 0.01) == interval


def test_a_snapshot_is_estimated_at_the_least_of_its_recent_costs():
    assert planning.estimate_cost(
        [planning.SnapshotCost(9, 1), planning.SnapshotCost(5, 4), planning.SnapshotCost(7, 2)]
    ) == (5, 1)


@pytest.mark.parametrize(
    ("copies", "pods", "stored", "head", "step", "servers"),
    [
        ({"a": [copy(0, 9), copy(1, 9)], "b": [copy(1, 9), copy(0, 9)]}, "ab", (1, 5), 1, 9, [0, 1]),
        ({"b": [copy(1, 9), copy(0, 9)]}, "cb", (1, 5), 1, 9, [1, 1]),
        ({"a": [copy(0, 9), copy(0, 10)], "b": [copy(1, 9)]}, "ab", (0, 0), 1, 9, [0, 1]),
        ({"b": [copy(1, 9), copy(0, 9)]}, "b", (1, 5), 2, 9, [0, 0]),
        ({"a": [copy(0, 9)], "b": [copy(1, 9, fencing_token=2)]}, "ab", (1, 5), 2, None, None),
        ({"a": [copy(0, 9), copy(1, 9)]}, "ab", (1, 9), 1, None, None),
        ({"a": [copy(0, 9), copy(1, 9)]}, "ab", (2, 6), 2, None, None),
        ({"a": [copy(0, 9), copy(1, 9)]}, "ab", (0, 0), 0, None, None),
        ({"a": [copy(0, 9, is_sharded=1), copy(1, 9, is_sharded=1)]}, "a", (1, 5), 1, None, None),
        ({"a": [copy(0, 9, restores=2), copy(1, 9), copy(0, 8), copy(1, 8)]}, "ab", (1, 5), 3, None, None),
    ],
    ids=[
        "own pods",
        "a peer",
        "the newest is not whole",
        "shrunk",
        "two starts are never mixed",
        "storage is as new",
        "storage went another way",
        "the folder was emptied",
        "shards at another size",
        "it failed twice",
    ],
)
def test_the_nearest_copies_of_the_newest_whole_snapshot_are_chosen(copies, pods, stored, head, step, servers):
    plan = planning.choose_snapshot(copies, list(pods), stored, head)

    assert (plan and plan.snapshot_id.step, plan and [each.server for each in plan.sources]) == (step, servers)


def test_memory_is_bounded_by_the_limit_and_shared_by_a_pods_ranks(tmp_path):
    shm = ShmStore(SnapshotConfig(str(tmp_path / "pod"), "node", limit_bytes=10 << 20), Path("/checkpoints"))
    shm.local_world_size = 2

    for pair in (shm.own_slots(), shm.replica_slots()):
        pair.make_room(1 << 20)
    with pytest.raises(SnapshotTooLargeError, match=r"need 8\.5 MiB a rank, and may take 5\.0 MiB"):
        shm.own_slots().make_room(2 << 20)

    assert sum(path.stat().st_size for path in shm.path.iterdir()) <= 5 << 20


class LateDevice:
    """Copies happen when the test lets the device catch up, and a collective before them may have been aborted."""

    is_queued = True

    def __init__(self, *arguments):
        self.copy = lambda: SlotTransfer(*arguments)
        self.outcome = None
        LateDevice.newest = self

    def finish(self):
        wait_for(lambda: self.outcome, "the device")
        self.copy()
        return 0.0 if self.outcome == "done" else None


def test_a_snapshot_counts_only_once_the_device_has_finished_it_with_no_error(shm, monkeypatch):
    monkeypatch.setattr(writer, "SlotTransfer", LateDevice)
    alone = SnapshotPlacement(ReplicatedState({}, frozenset(), frozenset()), None, None)
    rank = writer.SnapshotWriter(SimpleNamespace(rank=0, size=1), shm, alone, {"model": torch.nn.Linear(2, 2)}, print)

    rank.take(1, 1, 60.0, dict)
    assert shm.copies() == []
    LateDevice.newest.outcome = "done"
    rank.take(1, 2, 60.0, dict)
    LateDevice.newest.outcome = "aborted"
    rank.close(is_needed=True, has_failed=False)

    [kept] = shm.copies()
    assert kept.header.snapshot_id.step == 1
    assert snapshot_slots.open_for_restore(shm.path, kept) is not None


def through_memory(packer):
    """Return each object's state, as a restore would put it together."""
    shard = packer.pack({})
    body = memoryview(bytearray(shard.length))
    shard.write_pickles(body)
    views = [
        shards.view_tensor(body[start:], location) for start, locations in shard.locations for location in locations
    ]
    writer.SlotTransfer(SimpleNamespace(unseal=lambda: None), views, shard.sources)
    contents = shards.read_contents(own := body[shard.split :])
    views = {key: shards.view_tensor(own, location) for key, location in contents.locations.items()}
    states = {
        name: state_dicts.unpack(
            entry, [views[each["key"]] for each in entry["tensors"]], None, safe_pickle.load_plain_data
        )
        for name, entry in contents.packed.items()
    }
    for name, groups in contents.settings.items():
        for group, settings in zip(states[name]["param_groups"], groups, strict=True):
            group.update(settings)
    return states


@pytest.mark.parametrize(
    "change",
    [
        "pass",
        "optimizer.param_groups[0]['lr'] = 0.5",
        "optimizer.param_groups[0]['lr'] = torch.tensor(0.5)",
        "model[0].weight.data = torch.ones(2, 2)",
        "model[0].weight.data = model[0].weight.data.t()",
        "model[1].running_mean = torch.ones(2)",
        "model[1].register_buffer('new', torch.ones(0))",
        "model[1]._non_persistent_buffers_set.add('running_var')",
        "model[0] = torch.nn.Linear(2, 2, bias=False)",
        "model.register_state_dict_post_hook(lambda _, state, *__: state.update(extra=torch.ones(1)))",
        "optimizer.add_param_group({'params': [torch.nn.Parameter(torch.ones(1))]})",
        "optimizer.state[model[0].bias]['count'] = 7",
        "optimizer.state.clear()",
    ],
)
def test_a_layout_that_is_used_again_follows_any_change_of_the_state(change):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    packer = ShardPacker(state, ReplicatedState({}, frozenset(), frozenset()))
    for _ in range(2):
        model(torch.randn(4, 2)).sum().backward()
        optimizer.step()
        through_memory(packer)

    exec(change)

    for _ in range(2):
        assert repr(through_memory(packer)) == repr({name: each.state_dict() for name, each in state.items()})
