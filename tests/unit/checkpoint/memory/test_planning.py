"""Peers, shares, the interval, and the choice of a snapshot to resume from."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer_sidecar.checkpoint.memory import planning
from trainer_sidecar.checkpoint.memory.planning import RankHost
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
