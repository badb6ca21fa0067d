"""Decides who holds which part of a snapshot, how often snapshots are taken, and which one to resume from.

The decisions are pure functions. `plan_placement` is the one collective call: it runs before the first snapshot, and
applies `choose_peers` and `assign_parameters` to what the ranks report.
"""

from __future__ import annotations

import contextlib
import hashlib
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from trainer_sidecar.checkpoint import state_dicts
from trainer_sidecar.checkpoint.memory.replication import ReceiverAddress, ReplicaReceiver
from trainer_sidecar.checkpoint.memory.shards import ReplicatedState
from trainer_sidecar.checkpoint.state_dicts import Stateful
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.distributed.safe_pickle import allow_unpickling
from trainer_sidecar.protocol.snapshot_memory import ShmStore
from trainer_sidecar.protocol.snapshot_slots import ShardCopy, ShardHeader, SnapshotId

NEVER = 2**31  # as an interval in steps
MAX_RESTORES = 2  # from one snapshot, since the state itself, such as a NaN, may be what makes the ranks fail
STORAGE = ""  # stands in for a pod's name, as the holder of the shards in checkpoint storage

# Registered here, since `protocol` lies below the unpickler.
allow_unpickling(SnapshotId)
allow_unpickling(ShardHeader)
allow_unpickling(ShardCopy)


# Who holds what.


@allow_unpickling
class RankHost(NamedTuple):
    node: str
    pod: str  # the pod's folder of snapshots, which no other pod has


class SnapshotPlacement(NamedTuple):
    """One rank's part in every snapshot."""

    replicated: ReplicatedState
    receiver: ReplicaReceiver | None  # listening, if a peer sends to this rank
    peer: ReceiverAddress | None  # where this rank sends


@allow_unpickling
class _RankInfo(NamedTuple):
    host: RankHost
    address: ReceiverAddress | None
    replicated_digests: dict[str, bytes]  # for each object of the state, a digest of its replicated parameters' sizes


@allow_unpickling
class _RankAssignment(NamedTuple):
    local_rank: int
    local_world_size: int
    holds_replica: bool
    peer: ReceiverAddress | None
    replicated_objects: frozenset[str]


def plan_placement(
    control_group: ControlGroup,
    shm: ShmStore | None,
    state: Mapping[str, Stateful],
    replicated: Mapping[int, str],
    is_in_sync: Callable[[str], bool] = lambda name: True,
) -> SnapshotPlacement | None:
    """A collective call. Return this rank's placement, and set its local rank in `shm`.

    Return None unless every rank has an `shm`: pods may have got their desired state before and after an edit of the
    job. `replicated` names, by address, the parameters that DDP should keep equal. See `ReplicatedState.is_in_sync`.
    """
    if not (control_group.gather_broadcast(lambda: shm is not None, all) and shm):
        return None
    receiver = None
    with contextlib.suppress(OSError):  # the rank that would have sent here goes without a peer
        receiver = ReplicaReceiver() if control_group.size > 1 else None
    try:
        # A name may be of a user's class, such as a StrEnum, which can't be sent.
        sizes_by_object = {str.__str__(name): _replicated_sizes(each, replicated) for name, each in state.items()}
        digests = {name: hashlib.sha256(repr(each).encode()).digest() for name, each in sizes_by_object.items() if each}
        info = _RankInfo(RankHost(shm.config.node, shm.config.folder), receiver.address if receiver else None, digests)
        assigned = control_group.gather_scatter(lambda: info, _assign_ranks)
    except BaseException:
        if receiver:
            receiver.close()
        raise
    shm.local_rank, shm.local_world_size = assigned.local_rank, assigned.local_world_size
    if receiver and not assigned.holds_replica:
        receiver.close()
        receiver = None
    objects = assigned.replicated_objects
    sizes = {parameter: size for name in objects for parameter, size in sizes_by_object[name].items()}
    owners = assign_parameters(sizes, control_group.size)
    kept_here = frozenset(name for name, rank in owners.items() if rank == control_group.rank)
    names = {address: name for address, name in replicated.items() if name in sizes}
    return SnapshotPlacement(ReplicatedState(names, kept_here, objects, is_in_sync), receiver, assigned.peer)


def _replicated_sizes(wrapped: Stateful, replicated: Mapping[int, str]) -> dict[str, int]:
    """Return the number of elements of each replicated parameter that a module has or an optimizer updates."""
    if not replicated:
        return {}
    stateful = state_dicts.unwrap(wrapped)
    is_module = isinstance(stateful, torch.nn.Module)
    parameters = stateful.parameters() if is_module else state_dicts.replicable_parameters(stateful)
    return {replicated[each.data_ptr()]: each.numel() for each in parameters if each.data_ptr() in replicated}


def _assign_ranks(ranks: Sequence[_RankInfo]) -> list[_RankAssignment]:
    hosts = [each.host for each in ranks]
    peers = [peer if peer is not None and ranks[peer].address else None for peer in choose_peers(hosts)]
    # Under ZeRO, each rank's optimizer has other parameters, so the optimizer is not replicated.
    objects = frozenset(
        name
        for name, digest in ranks[0].replicated_digests.items()
        if all(each.replicated_digests.get(name) == digest for each in ranks)
    )
    receivers, ranks_on, seen_on = set(peers), Counter(hosts), Counter[RankHost]()
    assignments = []
    for rank, (host, peer) in enumerate(zip(hosts, peers, strict=True)):
        address = None if peer is None else ranks[peer].address
        assignments.append(_RankAssignment(seen_on[host], ranks_on[host], rank in receivers, address, objects))
        seen_on[host] += 1
    return assignments


def assign_parameters(sizes: Mapping[str, int], world_size: int) -> dict[str, int]:
    """Divide the replicated parameters among the ranks: the largest first, each to the rank that has least so far."""
    loads, owners = [(0, rank) for rank in range(min(world_size, len(sizes)))], {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        load, owners[name] = loads[0]
        heapq.heapreplace(loads, (load + sizes[name], owners[name]))
    return owners


def choose_peers(hosts: Sequence[RankHost]) -> list[int | None]:
    """Return the rank to which each rank sends its shard: on another node or, if there is only one, in another pod.

    No rank receives two shards. So where one node has over half of the ranks, some of them have no peer.
    """
    is_one_node = len({host.node for host in hosts}) == 1
    domains = [host.pod if is_one_node else host.node for host in hosts]
    order, shift = sorted(range(len(domains)), key=domains.__getitem__), max(Counter(domains).values())
    peers = {rank: order[(index + shift) % len(order)] for index, rank in enumerate(order)}
    return [peers[rank] if domains[peers[rank]] != domain else None for rank, domain in enumerate(domains)]


# How often.


class SnapshotCost(NamedTuple):
    """What one snapshot took, in units of a step's time."""

    delay: float  # what it took from the training
    latency: float  # until the peer had the replica


def estimate_cost(costs: Sequence[SnapshotCost]) -> SnapshotCost:
    """Take the minimum of recent samples, since the excess is scheduling noise or the first use of a slot."""
    return SnapshotCost(min(cost.delay for cost in costs), min(cost.latency for cost in costs))


def interval_steps(cost: SnapshotCost, overhead: float) -> int:
    """Return the fewest steps between snapshots that stay within `overhead`.

    A replica must also have arrived before the next snapshot overwrites the one before it.
    """
    return min(max(1, math.ceil(cost.delay / overhead), math.ceil(cost.latency)), NEVER - 1)


# Which snapshot to resume from.


@allow_unpickling
class ShardSource(NamedTuple):
    server: int  # the rank that reads the copy, and sends it to the ranks that need it
    copy: ShardCopy


@allow_unpickling
class RestorePlan(NamedTuple):
    snapshot_id: SnapshotId
    sources: list[ShardSource]  # by the rank that made the shard


def choose_snapshot(
    copies_by_pod: Mapping[str, Collection[ShardCopy]], pods: Sequence[str], saved: tuple[int, int], head: int
) -> RestorePlan | None:
    """Choose the newest complete snapshot that is ahead of the `saved` checkpoint's fencing token and step.

    `pods` has each rank's pod. A shard comes from its rank's own pod, else from another pod, else from `STORAGE`. Of a
    pod's copies of one shard, the last is used. A fencing token beyond the folder's `head` means that someone has
    emptied the folder to start over, so such a snapshot is not used.
    """
    held: defaultdict[SnapshotId, defaultdict[int, dict[str, ShardCopy]]] = defaultdict(lambda: defaultdict(dict))
    for pod, copies in copies_by_pod.items():
        for copy in copies:
            held[copy.header.snapshot_id][copy.header.rank][pod] = copy
    ranks_in = defaultdict(list, {STORAGE: [*range(len(pods))]})
    for rank, pod in enumerate(pods):
        ranks_in[pod].append(rank)

    def nearest_source(shard: int, copies: Mapping[str, ShardCopy]) -> ShardSource:
        if shard < len(pods) and pods[shard] in copies:
            return ShardSource(shard, copies[pods[shard]])
        pod = min(copies, key=lambda each: each == STORAGE)
        return ShardSource(ranks_in[pod][shard % len(ranks_in[pod])], copies[pod])

    for snapshot_id in sorted(held, reverse=True):
        shards, size = held[snapshot_id], snapshot_id.world_size
        is_suspect = any(copy.restores >= MAX_RESTORES for each in shards.values() for copy in each.values())
        if snapshot_id[:2] <= saved or is_suspect:
            return None
        fits = snapshot_id.fencing_token <= head and (size == len(pods) or not snapshot_id.is_sharded)
        if fits and len(shards) == size:
            return RestorePlan(snapshot_id, [nearest_source(shard, shards[shard]) for shard in range(size)])
    return None
