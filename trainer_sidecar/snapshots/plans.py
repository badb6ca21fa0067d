"""Who keeps what, where it is sent, how often, and which snapshot to resume from. Pure."""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from trainer_sidecar.checkpoint.parcels import carried
from trainer_sidecar.snapshots.slots import Copy, Header, Moment

NEVER = 2**31  # as a pace
MAX_RECALLS = 2  # the state itself, such as a NaN, may be what makes the ranks fail
STORAGE = ""  # stands for a pod, as the holder of the copies on the checkpoint volume
COSTS_KEPT = 5

carried(Moment)
carried(Header)
carried(Copy)


@carried
class Place(NamedTuple):
    node: str
    pod: str


@carried
class Source(NamedTuple):
    server: int  # the rank that reads the copy
    copy: Copy


@carried
class Recall(NamedTuple):
    moment: Moment
    sources: list[Source]  # by the rank that made the piece


class Cost(NamedTuple):
    """Of one snapshot, in steps."""

    delay: float  # all that it took from the training, by the clock
    flight: float  # until the peer had it


def owners(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Deal out what every rank holds, the largest first."""
    loads, chosen = [(0, rank) for rank in range(min(ranks, len(sizes)))], {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        load, chosen[name] = loads[0]
        heapq.heapreplace(loads, (load + sizes[name], chosen[name]))
    return chosen


def peers(places: Sequence[Place]) -> list[int | None]:
    """The rank to which each sends its piece: on another node, or if there is just one, in another pod.

    No rank gets two pieces. So where one node has over half of the ranks, some of them have no peer.
    """
    is_one_node = len({place.node for place in places}) == 1
    sites = [place.pod if is_one_node else place.node for place in places]
    order, shift = sorted(range(len(sites)), key=sites.__getitem__), max(Counter(sites).values())
    chosen = {rank: order[(at + shift) % len(order)] for at, rank in enumerate(order)}
    return [chosen[rank] if sites[chosen[rank]] != site else None for rank, site in enumerate(sites)]


def usual(costs: Sequence[Cost]) -> Cost:
    """Estimate one snapshot's cost as the minimum of recent samples: the excess is scheduling noise or allocation."""
    return Cost(min(cost.delay for cost in costs), min(cost.flight for cost in costs))


def pace(cost_in_steps: float, flight_in_steps: float, overhead: float) -> int:
    """The steps between snapshots. One must have arrived before the next overwrites the one before it."""
    return min(max(1, math.ceil(cost_in_steps / overhead), math.ceil(flight_in_steps)), NEVER - 1)


def choose(
    copies_by_pod: Mapping[str, Collection[Copy]], pods: Sequence[str], stored: tuple[int, int], head: int
) -> Recall | None:
    """The newest whole snapshot that is ahead of the `stored` checkpoint's epoch and step. `pods` is by rank.

    A piece comes from its rank's own pod, else from another, else from `STORAGE`, where a later copy is preferred.
    An epoch beyond the folder's `head` means that someone has emptied the folder, to start again.
    """
    held: defaultdict[Moment, defaultdict[int, dict[str, Copy]]] = defaultdict(lambda: defaultdict(dict))
    for pod, copies in copies_by_pod.items():
        for copy in copies:
            held[copy.header.moment][copy.header.rank][pod] = copy
    ranks_in = defaultdict(list, {STORAGE: [*range(len(pods))]})
    for rank, pod in enumerate(pods):
        ranks_in[pod].append(rank)

    def source(piece: int, copies: Mapping[str, Copy]) -> Source:
        if piece < len(pods) and pods[piece] in copies:
            return Source(piece, copies[pods[piece]])
        pod = min(copies, key=lambda each: each == STORAGE)
        return Source(ranks_in[pod][piece % len(ranks_in[pod])], copies[pod])

    for moment in sorted(held, reverse=True):
        pieces = held[moment]
        if moment[:2] <= stored or any(c.recalls >= MAX_RECALLS for each in pieces.values() for c in each.values()):
            return None
        fits = moment.epoch <= head and (moment.world_size == len(pods) or not moment.is_sharded)
        if fits and len(pieces) == moment.world_size:
            return Recall(moment, [source(piece, pieces[piece]) for piece in range(moment.world_size)])
    return None
