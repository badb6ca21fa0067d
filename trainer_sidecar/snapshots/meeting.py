"""What ranks settle once, before any snapshot: each one's peer, and its share of the state that all of them hold."""

from __future__ import annotations

import contextlib
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from trainer_sidecar.checkpoint import packing
from trainer_sidecar.checkpoint.packing import Stateful
from trainer_sidecar.checkpoint.parcels import carried
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.snapshots import plans
from trainer_sidecar.snapshots.home import Home
from trainer_sidecar.snapshots.pieces import Sharing
from trainer_sidecar.snapshots.plans import Place
from trainer_sidecar.snapshots.ring import Address, Inlet


class Arrangement(NamedTuple):
    sharing: Sharing
    inlet: Inlet | None
    peer: Address | None


@carried
class _Introduction(NamedTuple):
    place: Place
    address: Address | None
    holdings: dict[str, bytes]


@carried
class _Answer(NamedTuple):
    seat: int
    neighbours: int
    has_guest: bool
    peer: Address | None
    holders: frozenset[str]


def arrange(
    control_group: ControlGroup,
    home: Home | None,
    state: Mapping[str, Stateful],
    replicated: Mapping[int, str],
    are_alike: Callable[[str], bool] = lambda name: True,
) -> Arrangement | None:
    """A collective call. `replicated` names, by address, the parameters that DDP should keep equal."""
    # Pods may have had their orders before and after an edit of the job.
    if not (control_group.gather_broadcast(lambda: home is not None, all) and home):
        return None
    inlet = None
    with contextlib.suppress(OSError):  # its sender goes without a peer
        inlet = Inlet() if control_group.size > 1 else None
    # A name may be of a class of the user's, such as a StrEnum, which can't travel.
    held = {str.__str__(name): _replicated_in(packing.unwrap(holder), replicated) for name, holder in state.items()}
    holdings = {name: hashlib.sha256(repr(sizes).encode()).digest() for name, sizes in held.items() if sizes}
    place = Place(home.order.node, home.order.folder)
    answer = control_group.gather_scatter(
        lambda: _Introduction(place, inlet.address if inlet else None, holdings), _answer
    )
    home.seat, home.neighbours = answer.seat, answer.neighbours
    if inlet and not answer.has_guest:
        inlet.close()
    sizes = {parameter: size for name in answer.holders for parameter, size in held[name].items()}
    own = frozenset(
        name for name, rank in plans.owners(sizes, control_group.size).items() if rank == control_group.rank
    )
    names = {address: name for address, name in replicated.items() if name in sizes}
    return Arrangement(Sharing(names, own, answer.holders, are_alike), inlet if answer.has_guest else None, answer.peer)


def _replicated_in(holder: Stateful, replicated: Mapping[int, str]) -> dict[str, int]:
    if not replicated:
        return {}
    parameters = holder.parameters() if isinstance(holder, torch.nn.Module) else packing.optimized_alike(holder)
    return {replicated[each.data_ptr()]: each.numel() for each in parameters if each.data_ptr() in replicated}


def _answer(ranks: Sequence[_Introduction]) -> list[_Answer]:
    places = [each.place for each in ranks]
    peers = [peer if peer is not None and ranks[peer].address else None for peer in plans.peers(places)]
    # Under ZeRO, each rank's optimizer has other parameters.
    holders = frozenset(
        name for name, digest in ranks[0].holdings.items() if all(each.holdings.get(name) == digest for each in ranks)
    )
    hosts, sizes, seen = set(peers), Counter(places), Counter[Place]()
    answers = []
    for rank, (place, peer) in enumerate(zip(places, peers, strict=True)):
        address = None if peer is None else ranks[peer].address
        answers.append(_Answer(seen[place], sizes[place], rank in hosts, address, holders))
        seen[place] += 1
    return answers
