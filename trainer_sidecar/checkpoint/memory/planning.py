"""Who keeps what, where it is sent, how often, and which snapshot to resume from. Pure.

What ranks settle once, before any snapshot: each one's peer, and its share of the state that all of them hold.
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

NEVER = 2**31  # as a pace
MAX_RESTORES = 2  # the state itself, such as a NaN, may be what makes the ranks fail
STORAGE = ""  # stands for a pod, as the holder of the copies on the checkpoint volume
COSTS_KEPT = 5

allow_unpickling(SnapshotId)
allow_unpickling(ShardHeader)
allow_unpickling(ShardCopy)


@allow_unpickling
class RankHost(NamedTuple):
    node: str
    pod: str


@allow_unpickling
class ShardSource(NamedTuple):
    server: int  # the rank that reads the copy
    copy: ShardCopy


@allow_unpickling
class RestorePlan(NamedTuple):
    snapshot_id: SnapshotId
    sources: list[ShardSource]  # by the rank that made the piece


class SnapshotCost(NamedTuple):
    """Of one snapshot, in steps."""

    delay: float  # all that it took from the training, by the clock
    flight: float  # until the peer had it


def assign_parameters(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Deal out what every rank holds, the largest first."""
    loads, chosen = [(0, rank) for rank in range(min(ranks, len(sizes)))], {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        load, chosen[name] = loads[0]
        heapq.heapreplace(loads, (load + sizes[name], chosen[name]))
    return chosen


def choose_peers(places: Sequence[RankHost]) -> list[int | None]:
    """The rank to which each sends its piece: on another node, or if there is just one, in another pod.

    No rank gets two pieces. So where one node has over half of the ranks, some of them have no peer.
    """
    is_one_node = len({place.node for place in places}) == 1
    sites = [place.pod if is_one_node else place.node for place in places]
    order, shift = sorted(range(len(sites)), key=sites.__getitem__), max(Counter(sites).values())
    chosen = {rank: order[(at + shift) % len(order)] for at, rank in enumerate(order)}
    return [chosen[rank] if sites[chosen[rank]] != site else None for rank, site in enumerate(sites)]


def estimate_cost(costs: Sequence[SnapshotCost]) -> SnapshotCost:
    """Estimate one snapshot's cost as the minimum of recent samples: the excess is scheduling noise or allocation."""
    return SnapshotCost(min(cost.delay for cost in costs), min(cost.flight for cost in costs))


def interval_steps(cost_in_steps: float, flight_in_steps: float, overhead: float) -> int:
    """The steps between snapshots. One must have arrived before the next overwrites the one before it."""
    return min(max(1, math.ceil(cost_in_steps / overhead), math.ceil(flight_in_steps)), NEVER - 1)


def choose_snapshot(
    copies_by_pod: Mapping[str, Collection[ShardCopy]], pods: Sequence[str], stored: tuple[int, int], head: int
) -> RestorePlan | None:
    """The newest whole snapshot that is ahead of the `stored` checkpoint's epoch and step. `pods` is by rank.

    A piece comes from its rank's own pod, else from another, else from `STORAGE`, where a later copy is preferred.
    An epoch beyond the folder's `head` means that someone has emptied the folder, to start again.
    """
    held: defaultdict[SnapshotId, defaultdict[int, dict[str, ShardCopy]]] = defaultdict(lambda: defaultdict(dict))
    for pod, copies in copies_by_pod.items():
        for copy in copies:
            held[copy.header.snapshot_id][copy.header.rank][pod] = copy
    ranks_in = defaultdict(list, {STORAGE: [*range(len(pods))]})
    for rank, pod in enumerate(pods):
        ranks_in[pod].append(rank)

    def source(piece: int, copies: Mapping[str, ShardCopy]) -> ShardSource:
        if piece < len(pods) and pods[piece] in copies:
            return ShardSource(piece, copies[pods[piece]])
        pod = min(copies, key=lambda each: each == STORAGE)
        return ShardSource(ranks_in[pod][piece % len(ranks_in[pod])], copies[pod])

    for snapshot_id in sorted(held, reverse=True):
        pieces = held[snapshot_id]
        if snapshot_id[:2] <= stored or any(
            c.recalls >= MAX_RESTORES for each in pieces.values() for c in each.values()
        ):
            return None
        fits = snapshot_id.fencing_token <= head and (snapshot_id.world_size == len(pods) or not snapshot_id.is_sharded)
        if fits and len(pieces) == snapshot_id.world_size:
            return RestorePlan(snapshot_id, [source(piece, pieces[piece]) for piece in range(snapshot_id.world_size)])
    return None


class SnapshotPlacement(NamedTuple):
    sharing: ReplicatedState
    inlet: ReplicaReceiver | None
    peer: ReceiverAddress | None


@allow_unpickling
class _Introduction(NamedTuple):
    place: RankHost
    address: ReceiverAddress | None
    holdings: dict[str, bytes]


@allow_unpickling
class _Answer(NamedTuple):
    local_rank: int
    local_world_size: int
    has_guest: bool
    peer: ReceiverAddress | None
    holders: frozenset[str]


def plan_placement(
    control_group: ControlGroup,
    home: ShmStore | None,
    state: Mapping[str, Stateful],
    replicated: Mapping[int, str],
    are_alike: Callable[[str], bool] = lambda name: True,
) -> SnapshotPlacement | None:
    """A collective call. `replicated` names, by address, the parameters that DDP should keep equal."""
    # Pods may have had their orders before and after an edit of the job.
    if not (control_group.gather_broadcast(lambda: home is not None, all) and home):
        return None
    inlet = None
    with contextlib.suppress(OSError):  # its sender goes without a peer
        inlet = ReplicaReceiver() if control_group.size > 1 else None
    # A name may be of a class of the user's, such as a StrEnum, which can't travel.
    held = {str.__str__(name): _replicated_in(state_dicts.unwrap(holder), replicated) for name, holder in state.items()}
    holdings = {name: hashlib.sha256(repr(sizes).encode()).digest() for name, sizes in held.items() if sizes}
    place = RankHost(home.order.node, home.order.folder)
    answer = control_group.gather_scatter(
        lambda: _Introduction(place, inlet.address if inlet else None, holdings), _answer
    )
    home.local_rank, home.local_world_size = answer.local_rank, answer.local_world_size
    if inlet and not answer.has_guest:
        inlet.close()
    sizes = {parameter: size for name in answer.holders for parameter, size in held[name].items()}
    own = frozenset(
        name for name, rank in assign_parameters(sizes, control_group.size).items() if rank == control_group.rank
    )
    names = {address: name for address, name in replicated.items() if name in sizes}
    return SnapshotPlacement(
        ReplicatedState(names, own, answer.holders, are_alike), inlet if answer.has_guest else None, answer.peer
    )


def _replicated_in(holder: Stateful, replicated: Mapping[int, str]) -> dict[str, int]:
    if not replicated:
        return {}
    parameters = (
        holder.parameters() if isinstance(holder, torch.nn.Module) else state_dicts.replicable_parameters(holder)
    )
    return {replicated[each.data_ptr()]: each.numel() for each in parameters if each.data_ptr() in replicated}


def _answer(ranks: Sequence[_Introduction]) -> list[_Answer]:
    places = [each.place for each in ranks]
    peers = [peer if peer is not None and ranks[peer].address else None for peer in choose_peers(places)]
    # Under ZeRO, each rank's optimizer has other parameters.
    holders = frozenset(
        name for name, digest in ranks[0].holdings.items() if all(each.holdings.get(name) == digest for each in ranks)
    )
    hosts, sizes, seen = set(peers), Counter(places), Counter[RankHost]()
    answers = []
    for rank, (place, peer) in enumerate(zip(places, peers, strict=True)):
        address = None if peer is None else ranks[peer].address
        answers.append(_Answer(seen[place], sizes[place], rank in hosts, address, holders))
        seen[place] += 1
    return answers
