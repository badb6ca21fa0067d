"""A cheap look at a stock module or optimizer, which shows whether its `state_dict` would be laid out as before.

For a small model, packing the state anew is three quarters of a snapshot's cost.

A rank's state as the body of a slot, and back.

A body has two sections, of which the shared one may be empty. Each is tensors, a pickle that says what they are,
and that pickle's length. The own section also has checksums of all that the rank takes to be shared: only a snapshot
whose ranks agree in those is used.
"""

from __future__ import annotations

import contextlib
import pickle
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.nn import Module

from trainer_sidecar.checkpoint import dedup, state_dicts
from trainer_sidecar.checkpoint.dtensors import local_part
from trainer_sidecar.checkpoint.state_dicts import PackedState, PickleLoader, Stateful
from trainer_sidecar.distributed import safe_pickle

_PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
_PLAIN_VALUES = frozenset((bool, int, float, str, type(None)))
_SAVING_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")


class Outline(NamedTuple):
    structure: object
    tensors: list[torch.Tensor]
    identities: list[object]  # one for each tensor
    settings: list[dict[str, Any]] | None = None  # of an optimizer's groups, which a schedule changes at every step


def outline_of(holder: object) -> Outline | None:
    if isinstance(holder, Module):
        return _of_module(holder)
    if isinstance(holder, torch.optim.Optimizer):
        return _of_optimizer(holder)
    return None


def saves_as_stock(holder: object) -> bool:
    """This is too slow for every snapshot, and holds for as long as the outline does."""
    if isinstance(holder, Module):
        return all(_inherits(module, Module, _SAVING_METHODS) for module in holder.modules())
    return isinstance(holder, torch.optim.Optimizer) and _inherits(holder, torch.optim.Optimizer, ["state_dict"])


def identity(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _of_module(root: Module) -> Outline | None:
    structure: list[object] = []
    tensors: list[Any] = []
    modules: list[Any] = [root]
    for module in modules:
        if module._state_dict_hooks or module._state_dict_pre_hooks:
            return None
        structure += type(module), *module._parameters, *module._buffers, *module._modules
        structure += module._non_persistent_buffers_set
        tensors += *module._parameters.values(), *module._buffers.values()
        modules += [child for child in module._modules.values() if child is not None]
    return _outline(structure, [tensor for tensor in tensors if tensor is not None])


def _of_optimizer(optimizer: Any) -> Outline | None:
    if optimizer._optimizer_state_dict_pre_hooks or optimizer._optimizer_state_dict_post_hooks:
        return None
    structure: list[object] = []
    tensors = []
    for parameter, state in optimizer.state.items():
        structure += id(parameter), *state
        tensors += state.values()
    structure += ([*map(id, group["params"])] for group in optimizer.param_groups)
    settings = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    outline = _outline(structure, tensors)
    return outline._replace(settings=settings) if outline and all(map(_is_plain, settings)) else None


def _outline(structure: object, tensors: list[Any]) -> Outline | None:
    if all(type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided for tensor in tensors):
        return Outline(structure, tensors, [*map(identity, tensors)])
    return None


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, tuple, list):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return type(value) in _PLAIN_VALUES


def _inherits(holder: object, base: type, methods: Iterable[str]) -> bool:
    return all(getattr(type(holder), name) is getattr(base, name) and name not in vars(holder) for name in methods)


_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
_CHECKSUM = "checksum."  # other keys begin with a number

TensorLocation = tuple[int, torch.dtype, Sequence[int]]  # a tensor's offset in its section, its dtype and its shape


class ReplicatedState(NamedTuple):
    """The parameters that all ranks hold alike, and with them their optimizer state."""

    names: Mapping[int, str]  # by address
    kept_here: frozenset[str]
    holders: frozenset[str]  # those of `state` that have the same ones on every rank
    are_alike: Callable[[str], bool] = lambda name: True  # whether one of `holders` has not been seen to differ


class ShardContents(NamedTuple):
    """What a rank's own section holds."""

    entries: dict[str, PackedState]
    progress: Mapping[str, Any]
    spots: dict[str, TensorLocation]  # by key
    shared: list[str]  # the keys whose tensors are in some rank's shared section
    settings: dict[str, list[dict[str, Any]]]  # of optimizers' groups, newer than those in their entries
    checksums: list[int]  # of the shared tensors, as this rank had them


class _Run(NamedTuple):
    """One object's tensors in one section."""

    spots: list[TensorLocation]  # from the run's start
    length: int
    listing: bytes  # a pickle of the spots, by key
    picks: list[int]  # which of the object's tensors they are


class _Part:
    """One object of `state`, laid out. It keeps no tensor, since the script may want its memory back."""

    def __init__(self, prefix: str, holder: Stateful, sharing: ReplicatedState, is_replicated: bool) -> None:
        taken: dict[str, torch.Tensor] = {}
        entry = state_dicts.pack(prefix, holder, taken, avoid_device_reads=True)
        parameters = state_dicts.optimized_parameters(holder)
        shared, kept = [], []
        for record in entry["tensors"] if is_replicated else ():
            owner = state_dicts.owning_parameter(parameters, record["place"])
            if name := sharing.names.get((taken[record["key"]] if owner is None else owner).data_ptr()):
                shared.append(record["key"])
                kept += [record["key"]] * (name in sharing.kept_here)
        self.is_replicated = is_replicated
        self.is_sharded = isinstance(holder, state_dicts.FlatShards) or any(
            isinstance(t, DTensor) for t in taken.values()
        )
        self.tensors = [*map(local_part, taken.values())]  # until the first use
        picks = {key: pick for pick, key in enumerate(taken)}
        self.layout: tuple[object, list[object]] | None = None  # under which it can be used again
        with contextlib.suppress(Exception):  # as with TorchScript, which only looks like a module
            if saves_as_stock(holder) and (outline := outline_of(holder)):
                live = {identity: pick for pick, identity in enumerate(outline.identities)}
                picks = {key: live[identity(tensor)] for key, tensor in taken.items()}
                self.tensors, self.layout = outline.tensors, (outline.structure, outline.identities)
        self.shared_picks = [picks[key] for key in sorted(shared)]
        own = sorted(taken.keys() - shared)
        self.runs = [_run({key: picks[key] for key in keys}, self.tensors) for keys in (kept, own)]
        self.entry = pickle.dumps((entry, shared), state_dicts.PICKLE_PROTOCOL)


class SnapshotShard(NamedTuple):
    """The state as it is now, by reference: it must be copied before training goes on."""

    sources: list[torch.Tensor]
    spots: list[tuple[int, list[TensorLocation]]]  # where they go: runs, each with its start in the body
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


class ShardPacker:
    def __init__(self, state: Mapping[str, Stateful], sharing: ReplicatedState) -> None:
        self._state, self._sharing = state, sharing
        self._parts: dict[str, _Part] = {}

    def pack(self, progress: Mapping[str, Any]) -> SnapshotShard:
        parts, tensors, settings = {}, {}, {}
        for number, name in enumerate(sorted(self._state)):
            holder, part = state_dicts.unwrap(self._state[name]), self._parts.get(name)
            is_replicated = name in self._sharing.holders and self._sharing.are_alike(name)
            if part and part.is_replicated != is_replicated:
                part = None
            outline = outline_of(holder) if part and part.layout else None
            if part and outline and part.layout == (outline.structure, outline.identities):
                tensors[name], settings[name] = outline.tensors, outline.settings
            else:
                part = _Part(str(number), state_dicts.unwrap_to_shards(holder), self._sharing, is_replicated)
                tensors[name], part.tensors = part.tensors, []
            parts[name] = part
        self._parts = parts
        piece = SnapshotShard([], [], [], any(part.is_sharded for part in parts.values()))
        entries = {name: part.entry for name, part in parts.items()}
        runs = [(part.runs, tensors[name]) for name, part in parts.items()]
        if sums := dedup.checksums_by_device(
            tensors[name][pick] for name in parts for pick in parts[name].shared_picks
        ):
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


def read_locations(section: memoryview, load: PickleLoader = safe_pickle.load_plain_data) -> dict[str, TensorLocation]:
    runs = ((start, load(index)) for start, index in _read_tail(section, load)[0])
    return {key: (start + at, dtype, shape) for start, spots in runs for key, (at, dtype, shape) in spots.items()}


def read_contents(own_section: memoryview, load: PickleLoader = safe_pickle.load_plain_data) -> ShardContents:
    pickled, progress, settings = _read_tail(own_section, load)[1]
    parts = {name: load(content) for name, content in pickled.items()}
    entries = {name: entry for name, (entry, _) in parts.items()}
    shared = [key for _, keys in parts.values() for key in keys]
    settings = {name: groups for name, groups in settings.items() if groups}
    spots = read_locations(own_section, load)
    sums = [int(view_tensor(own_section, spots.pop(key))) for key in list(spots) if key.startswith(_CHECKSUM)]
    return ShardContents(entries, progress, spots, shared, settings, sums)


def check_is_plain_data(entries: Mapping[str, PackedState], tensor_of: Callable[[str], torch.Tensor]) -> None:
    """Raise `plain.Refused` unless another pod could load these entries."""
    for name, entry in entries.items():
        try:
            state_dicts.unpack(
                entry, [tensor_of(record["key"]) for record in entry["tensors"]], None, safe_pickle.load_plain_data
            )
        except safe_pickle.UnsafePickleError as error:
            raise type(error)(f"{name!r} {error}") from None


def view_tensor(section: memoryview, spot: TensorLocation) -> torch.Tensor:
    offset, dtype, shape = spot
    count = torch.Size(shape).numel()
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(section, dtype=dtype, count=count, offset=offset).view(shape)


def _run(picks: Mapping[str, int], tensors: Sequence[torch.Tensor]) -> _Run:
    spots: dict[str, TensorLocation] = {}
    end = 0
    for key, pick in picks.items():
        spots[key] = end, tensors[pick].dtype, tuple(tensors[pick].shape)
        end = _aligned(end + tensors[pick].nbytes)
    return _Run([*spots.values()], end, pickle.dumps(spots, state_dicts.PICKLE_PROTOCOL), [*picks.values()])


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def _tail(value: object) -> bytes:
    content = pickle.dumps(value, state_dicts.PICKLE_PROTOCOL)
    return content + _LENGTH.pack(len(content))


def _read_tail(section: memoryview, load: PickleLoader) -> Any:
    end = len(section) - _LENGTH.size
    if end < 0 or (length := _LENGTH.unpack_from(section, end)[0]) > end:
        raise safe_pickle.UnsafePickleError("is shorter than it says")
    return load(section[end - length : end])
