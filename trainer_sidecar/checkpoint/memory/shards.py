"""Lays a rank's state out as the body of a slot, and reads it back.

A body has two sections. The *shared* section holds this rank's share of the tensors that DDP keeps equal on all ranks,
and may be empty. The *own* section holds everything else, with checksums of all the tensors that the rank assumes to be
equal: a snapshot is used only if all ranks' checksums agree. Each section is its tensors, a pickle that describes them,
and that pickle's length. Bodies are also written to storage, so the pickles hold only built-in types and keep their
form.

Packing a state dict takes about 6 µs a tensor, which is several percent of a step for a large model. So the layout of
a module or optimizer of torch's own is reused for as long as a much cheaper `_Outline` of it stays the same.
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
from trainer_sidecar.checkpoint.state_dicts import PICKLE_PROTOCOL, PackedState, PickleLoader, Stateful
from trainer_sidecar.distributed.safe_pickle import UnsafePickleError, load_plain_data

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
_CHECKSUM = "checksum."  # begins the key of a checksum; other keys begin with a number

_PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
_PLAIN_VALUES = frozenset((bool, int, float, str, type(None)))
_SAVING_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")

TensorLocation = tuple[int, torch.dtype, Sequence[int]]  # a tensor's offset, dtype and shape


class ReplicatedState(NamedTuple):
    """The parameters that all ranks hold alike. Their optimizer state counts with them."""

    names: Mapping[int, str]  # by address
    kept_here: frozenset[str]  # this rank's share of `names`
    objects: frozenset[str]  # the objects of the state that have the same parameters on every rank
    is_in_sync: Callable[[str], bool] = lambda name: True  # false once one of `objects` has been seen to differ


class SnapshotShard(NamedTuple):
    """A rank's state, by reference, with its layout in a body. It must be copied before training continues."""

    sources: list[torch.Tensor]
    locations: list[tuple[int, list[TensorLocation]]]  # of `sources`, in blocks, each with its offset in the body
    pickles: list[tuple[int, bytes]]  # of the two sections, each with the offset at which it ends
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
    """Lays `state` out for each snapshot, reusing each object's last layout where it still holds."""

    def __init__(self, state: Mapping[str, Stateful], replicated: ReplicatedState) -> None:
        self._state, self._replicated = state, replicated
        self._layouts: dict[str, _ObjectLayout] = {}

    def pack(self, progress: Mapping[str, Any]) -> SnapshotShard:
        layouts, tensors, settings = {}, {}, {}
        for number, name in enumerate(sorted(self._state)):
            stateful, layout = state_dicts.unwrap(self._state[name]), self._layouts.get(name)
            is_replicated = name in self._replicated.objects and self._replicated.is_in_sync(name)
            if layout and layout.is_replicated != is_replicated:
                layout = None
            outline = _outline_of(stateful) if layout and layout.valid_for else None
            if layout and outline and layout.valid_for == (outline.structure, outline.identities):
                tensors[name], settings[name] = outline.tensors, outline.settings
            else:
                shards = state_dicts.unwrap_to_shards(stateful)
                layout = _ObjectLayout(str(number), shards, self._replicated, is_replicated)
                tensors[name], layout.tensors = layout.tensors, []
            layouts[name] = layout
        self._layouts = layouts

        blocks = [(layout.blocks, tensors[name]) for name, layout in layouts.items()]
        replicated = (tensors[name][index] for name in layouts for index in layouts[name].replicated_indices)
        if checksums := dedup.checksums_by_device(replicated):
            indices = {f"{_CHECKSUM}{index}": index for index in range(len(checksums))}
            blocks.append(([_lay_out({}, checksums), _lay_out(indices, checksums)], checksums))
        pickled = {name: layout.pickled for name, layout in layouts.items()}
        return _join_blocks(blocks, (pickled, progress, settings), any(each.is_sharded for each in layouts.values()))


class _Block(NamedTuple):
    """One object's tensors in one section."""

    locations: list[TensorLocation]  # from the block's start
    length: int
    pickled_locations: bytes  # by key
    indices: list[int]  # into the object's list of tensors


class _ObjectLayout:
    """The layout of one object of the state. The caller takes `tensors` away, so that their memory can be freed."""

    def __init__(self, prefix: str, stateful: Stateful, replicated: ReplicatedState, is_replicated: bool) -> None:
        by_key: dict[str, torch.Tensor] = {}
        packed = state_dicts.pack(prefix, stateful, by_key, avoid_device_reads=True)
        parameters = state_dicts.optimized_parameters(stateful)
        shared_keys, kept_keys = [], []
        for record in packed["tensors"] if is_replicated else ():
            owner = state_dicts.owning_parameter(parameters, record["place"])
            if name := replicated.names.get((by_key[record["key"]] if owner is None else owner).data_ptr()):
                shared_keys.append(record["key"])
                if name in replicated.kept_here:
                    kept_keys.append(record["key"])
        self.is_replicated = is_replicated
        has_dtensors = any(isinstance(each, DTensor) for each in by_key.values())
        self.is_sharded = has_dtensors or isinstance(stateful, state_dicts.FlatShards)
        self.tensors = [*map(local_part, by_key.values())]
        indices = {key: index for index, key in enumerate(by_key)}
        self.valid_for: tuple[object, list[object]] | None = None  # the outline under which it can be used again
        with contextlib.suppress(Exception):  # as with TorchScript, which only looks like a module
            if _saves_as_torch_does(stateful) and (outline := _outline_of(stateful)):
                in_outline = {identity: index for index, identity in enumerate(outline.identities)}
                indices = {key: in_outline[_identity(tensor)] for key, tensor in by_key.items()}
                self.tensors, self.valid_for = outline.tensors, (outline.structure, outline.identities)
        self.replicated_indices = [indices[key] for key in sorted(shared_keys)]
        own_keys = sorted(by_key.keys() - shared_keys)
        self.blocks = [_lay_out({key: indices[key] for key in keys}, self.tensors) for keys in (kept_keys, own_keys)]
        self.pickled = pickle.dumps((packed, shared_keys), PICKLE_PROTOCOL)


def _lay_out(indices: Mapping[str, int], tensors: Sequence[torch.Tensor]) -> _Block:
    locations: dict[str, TensorLocation] = {}
    end = 0
    for key, index in indices.items():
        locations[key] = end, tensors[index].dtype, tuple(tensors[index].shape)
        end = _aligned(end + tensors[index].nbytes)
    return _Block([*locations.values()], end, pickle.dumps(locations, PICKLE_PROTOCOL), [*indices.values()])


def _join_blocks(
    blocks: Sequence[tuple[list[_Block], list[torch.Tensor]]], description: object, is_sharded: bool
) -> SnapshotShard:
    """`blocks` has each object's two blocks and its tensors. `description` goes into the own section's pickle."""
    shard = SnapshotShard([], [], [], is_sharded)
    start = 0
    for section, extra in enumerate((None, description)):
        end, listed = start, []
        for by_section, tensors in blocks:
            if (block := by_section[section]).indices:
                shard.sources.extend([tensors[index] for index in block.indices])
                shard.locations.append((end, block.locations))
                listed.append((end - start, block.pickled_locations))
                end += block.length
        tail = _encode_tail((listed, extra)) if listed or extra else b""
        start = _aligned(end + len(tail))
        shard.pickles.append((start, tail))
    return shard


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def _encode_tail(value: object) -> bytes:
    content = pickle.dumps(value, PICKLE_PROTOCOL)
    return content + _LENGTH.pack(len(content))


# Reading.


class ShardContents(NamedTuple):
    """What a rank's own section holds."""

    packed: dict[str, PackedState]
    progress: Mapping[str, Any]
    locations: dict[str, TensorLocation]  # by key, from the section's start
    shared_keys: list[str]  # those whose tensors are in some rank's shared section
    settings: dict[str, list[dict[str, Any]]]  # of optimizers' groups, newer than those in `packed`
    checksums: list[int]  # of the shared tensors, as this rank had them


def read_locations(section: memoryview, load: PickleLoader = load_plain_data) -> dict[str, TensorLocation]:
    """Return where each of a section's tensors lies in it, by key."""
    blocks = ((start, load(pickled)) for start, pickled in _read_tail(section, load)[0])
    return {key: (start + at, dtype, shape) for start, block in blocks for key, (at, dtype, shape) in block.items()}


def read_contents(own_section: memoryview, load: PickleLoader = load_plain_data) -> ShardContents:
    pickled, progress, settings = _read_tail(own_section, load)[1]
    objects = {name: load(content) for name, content in pickled.items()}
    packed = {name: each for name, (each, _) in objects.items()}
    shared_keys = [key for _, keys in objects.values() for key in keys]
    settings = {name: groups for name, groups in settings.items() if groups}
    locations = read_locations(own_section, load)
    checksum_keys = [key for key in locations if key.startswith(_CHECKSUM)]
    checksums = [int(view_tensor(own_section, locations.pop(key))) for key in checksum_keys]
    return ShardContents(packed, progress, locations, shared_keys, settings, checksums)


def check_is_plain_data(packed: Mapping[str, PackedState], tensor_of: Callable[[str], torch.Tensor]) -> None:
    """Raise `UnsafePickleError` unless another pod could load `packed`. `tensor_of` gives a tensor for a key."""
    for name, each in packed.items():
        try:
            state_dicts.unpack(each, [tensor_of(record["key"]) for record in each["tensors"]], None, load_plain_data)
        except UnsafePickleError as error:
            raise type(error)(f"{name!r} {error}") from None


def view_tensor(section: memoryview, location: TensorLocation) -> torch.Tensor:
    """Return a tensor that shares its memory with `section`."""
    offset, dtype, shape = location
    count = torch.Size(shape).numel()
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(section, dtype=dtype, count=count, offset=offset).view(shape)


def _read_tail(section: memoryview, load: PickleLoader) -> Any:
    end = len(section) - _LENGTH.size
    if end < 0 or (length := _LENGTH.unpack_from(section, end)[0]) > end:
        raise UnsafePickleError("is shorter than it says")
    return load(section[end - length : end])


# Outlines. These read torch's private attributes, since the public iterators cost as much as `state_dict` does.


class _Outline(NamedTuple):
    """While `structure` and `identities` stay equal, so does the layout of the object's state dict."""

    structure: object
    tensors: list[torch.Tensor]
    identities: list[object]  # one for each tensor
    settings: list[dict[str, Any]] | None = None  # of an optimizer's groups, which a schedule changes at every step


def _outline_of(stateful: object) -> _Outline | None:
    """Return None for an object whose state dict can't be predicted, such as one with hooks."""
    if isinstance(stateful, Module):
        return _outline_module(stateful)
    if isinstance(stateful, torch.optim.Optimizer):
        return _outline_optimizer(stateful)
    return None


def _outline_module(root: Module) -> _Outline | None:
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
    return _outline_tensors(structure, [tensor for tensor in tensors if tensor is not None])


def _outline_optimizer(optimizer: Any) -> _Outline | None:
    if optimizer._optimizer_state_dict_pre_hooks or optimizer._optimizer_state_dict_post_hooks:
        return None
    structure: list[object] = []
    tensors = []
    for parameter, state in optimizer.state.items():
        structure += id(parameter), *state
        tensors += state.values()
    structure += ([*map(id, group["params"])] for group in optimizer.param_groups)
    settings = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    outline = _outline_tensors(structure, tensors)
    return outline._replace(settings=settings) if outline and all(map(_is_plain_value, settings)) else None


def _outline_tensors(structure: object, tensors: list[Any]) -> _Outline | None:
    if all(type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided for tensor in tensors):
        return _Outline(structure, tensors, [*map(_identity, tensors)])
    return None


def _identity(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _is_plain_value(value: Any) -> bool:
    if type(value) in (dict, tuple, list):
        return all(map(_is_plain_value, value.values() if type(value) is dict else value))
    return type(value) in _PLAIN_VALUES


def _saves_as_torch_does(stateful: object) -> bool:
    """Whether no saving method is overridden. This is too slow for every snapshot, and holds while the outline does."""
    if isinstance(stateful, Module):
        return all(_inherits(module, Module, _SAVING_METHODS) for module in stateful.modules())
    return isinstance(stateful, torch.optim.Optimizer) and _inherits(stateful, torch.optim.Optimizer, ["state_dict"])


def _inherits(value: object, base: type, methods: Iterable[str]) -> bool:
    return all(getattr(type(value), name) is getattr(base, name) and name not in vars(value) for name in methods)
