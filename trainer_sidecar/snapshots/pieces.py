"""A rank's state as the body of a slot, and back.

A body has two sections, of which the shared one may be empty. Each is tensors, a pickle that says what they are,
and that pickle's length. The own section also has checksums of all that the rank takes to be shared: only a snapshot
whose ranks agree in those is used.
"""

from __future__ import annotations

import contextlib
import pickle
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from trainer_sidecar.checkpoint import checksums, fsdp1, packing
from trainer_sidecar.checkpoint.layouts import local_part
from trainer_sidecar.checkpoint.packing import Entry, Loader, Stateful
from trainer_sidecar.snapshots import outlines, plain

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
_CHECKSUM = "checksum."  # other keys begin with a number

Spot = tuple[int, torch.dtype, Sequence[int]]  # a tensor's offset in its section, its dtype and its shape


class Sharing(NamedTuple):
    """The parameters that all ranks hold alike, and with them their optimizer state."""

    names: Mapping[int, str]  # by address
    kept_here: frozenset[str]
    holders: frozenset[str]  # those of `state` that have the same ones on every rank
    are_alike: Callable[[str], bool] = lambda name: True  # whether one of `holders` has not been seen to differ


class Contents(NamedTuple):
    """What a rank's own section holds."""

    entries: dict[str, Entry]
    progress: Mapping[str, Any]
    spots: dict[str, Spot]  # by key
    shared: list[str]  # the keys whose tensors are in some rank's shared section
    settings: dict[str, list[dict[str, Any]]]  # of optimizers' groups, newer than those in their entries
    checksums: list[int]  # of the shared tensors, as this rank had them


class _Run(NamedTuple):
    """One object's tensors in one section."""

    spots: list[Spot]  # from the run's start
    length: int
    listing: bytes  # a pickle of the spots, by key
    picks: list[int]  # which of the object's tensors they are


class _Part:
    """One object of `state`, laid out. It keeps no tensor, since the script may want its memory back."""

    def __init__(self, prefix: str, holder: Stateful, sharing: Sharing, is_replicated: bool) -> None:
        taken: dict[str, torch.Tensor] = {}
        entry = packing.pack(prefix, holder, taken, spares_the_device=True)
        parameters = packing.optimized_parameters(holder)
        shared, kept = [], []
        for record in entry["tensors"] if is_replicated else ():
            owner = packing.owning_parameter(parameters, record["place"])
            if name := sharing.names.get((taken[record["key"]] if owner is None else owner).data_ptr()):
                shared.append(record["key"])
                kept += [record["key"]] * (name in sharing.kept_here)
        self.is_replicated = is_replicated
        self.is_sharded = isinstance(holder, fsdp1.FlatShards) or any(isinstance(t, DTensor) for t in taken.values())
        self.tensors = [*map(local_part, taken.values())]  # until the first use
        picks = {key: pick for pick, key in enumerate(taken)}
        self.layout: tuple[object, list[object]] | None = None  # under which it can be used again
        with contextlib.suppress(Exception):  # as with TorchScript, which only looks like a module
            if outlines.saves_as_stock(holder) and (outline := outlines.outline_of(holder)):
                live = {identity: pick for pick, identity in enumerate(outline.identities)}
                picks = {key: live[outlines.identity(tensor)] for key, tensor in taken.items()}
                self.tensors, self.layout = outline.tensors, (outline.structure, outline.identities)
        self.shared_picks = [picks[key] for key in sorted(shared)]
        own = sorted(taken.keys() - shared)
        self.runs = [_run({key: picks[key] for key in keys}, self.tensors) for keys in (kept, own)]
        self.entry = pickle.dumps((entry, shared), packing.PICKLE_PROTOCOL)


class Piece(NamedTuple):
    """The state as it is now, by reference: it must be copied before training goes on."""

    sources: list[torch.Tensor]
    spots: list[tuple[int, list[Spot]]]  # where they go: runs, each with its start in the body
    pickles: list[tuple[int, bytes]]  # each with its end
    is_sharded: bool

    @property
    def split(self) -> int:
        return self.pickles[0][0]

    @property
    def length(self) -> int:
        return self.pickles[1][0]

    def write_pickles(self, body: memoryview) -> None:
        for end, content in self.pickles:
            body[end - len(content) : end] = content


class Packer:
    def __init__(self, state: Mapping[str, Stateful], sharing: Sharing) -> None:
        self._state, self._sharing = state, sharing
        self._parts: dict[str, _Part] = {}

    def pack(self, progress: Mapping[str, Any]) -> Piece:
        parts, tensors, settings = {}, {}, {}
        for number, name in enumerate(sorted(self._state)):
            holder, part = packing.unwrap(self._state[name]), self._parts.get(name)
            is_replicated = name in self._sharing.holders and self._sharing.are_alike(name)
            if part and part.is_replicated != is_replicated:
                part = None
            outline = outlines.outline_of(holder) if part and part.layout else None
            if part and outline and part.layout == (outline.structure, outline.identities):
                tensors[name], settings[name] = outline.tensors, outline.settings
            else:
                part = _Part(str(number), fsdp1.holder_of(holder), self._sharing, is_replicated)
                tensors[name], part.tensors = part.tensors, []
            parts[name] = part
        self._parts = parts
        piece = Piece([], [], [], any(part.is_sharded for part in parts.values()))
        entries = {name: part.entry for name, part in parts.items()}
        runs = [(part.runs, tensors[name]) for name, part in parts.items()]
        if sums := checksums.by_device(tensors[name][pick] for name in parts for pick in parts[name].shared_picks):
            picks = {f"{_CHECKSUM}{pick}": pick for pick in range(len(sums))}
            runs.append(([_run({}, sums), _run(picks, sums)], sums))
        start = 0
        for section, extra in enumerate((None, (entries, progress, settings))):
            end, indices = start, []
            for by_section, sources in runs:
                if (run := by_section[section]).picks:
                    piece.sources.extend([sources[pick] for pick in run.picks])
                    piece.spots.append((end, run.spots))
                    indices.append((end - start, run.listing))
                    end += run.length
            tail = _tail((indices, extra)) if indices or extra else b""
            start = _aligned(end + len(tail))
            piece.pickles.append((start, tail))
        return piece


def read_spots(section: memoryview, load: Loader = plain.loads) -> dict[str, Spot]:
    runs = ((start, load(index)) for start, index in _read_tail(section, load)[0])
    return {key: (start + at, dtype, shape) for start, spots in runs for key, (at, dtype, shape) in spots.items()}


def read_contents(own_section: memoryview, load: Loader = plain.loads) -> Contents:
    pickled, progress, settings = _read_tail(own_section, load)[1]
    parts = {name: load(content) for name, content in pickled.items()}
    entries = {name: entry for name, (entry, _) in parts.items()}
    shared = [key for _, keys in parts.values() for key in keys]
    settings = {name: groups for name, groups in settings.items() if groups}
    spots = read_spots(own_section, load)
    sums = [int(view(own_section, spots.pop(key))) for key in list(spots) if key.startswith(_CHECKSUM)]
    return Contents(entries, progress, spots, shared, settings, sums)


def check_is_data(entries: Mapping[str, Entry], tensor_of: Callable[[str], torch.Tensor]) -> None:
    """Raise `plain.Refused` unless another pod could load these entries."""
    for name, entry in entries.items():
        try:
            packing.unpack(entry, [tensor_of(record["key"]) for record in entry["tensors"]], None, plain.loads)
        except plain.Refused as error:
            raise type(error)(f"{name!r} {error}") from None


def view(section: memoryview, spot: Spot) -> torch.Tensor:
    offset, dtype, shape = spot
    count = torch.Size(shape).numel()
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(section, dtype=dtype, count=count, offset=offset).view(shape)


def _run(picks: Mapping[str, int], tensors: Sequence[torch.Tensor]) -> _Run:
    spots: dict[str, Spot] = {}
    end = 0
    for key, pick in picks.items():
        spots[key] = end, tensors[pick].dtype, tuple(tensors[pick].shape)
        end = _aligned(end + tensors[pick].nbytes)
    return _Run([*spots.values()], end, pickle.dumps(spots, packing.PICKLE_PROTOCOL), [*picks.values()])


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def _tail(value: object) -> bytes:
    content = pickle.dumps(value, packing.PICKLE_PROTOCOL)
    return content + _LENGTH.pack(len(content))


def _read_tail(section: memoryview, load: Loader) -> Any:
    end = len(section) - _LENGTH.size
    if end < 0 or (length := _LENGTH.unpack_from(section, end)[0]) > end:
        raise plain.Refused("is shorter than it says")
    return load(section[end - length : end])
