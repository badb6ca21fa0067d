"""Splits an object's state dict into its tensors and a pickle of everything around them, and joins the two again.

Checkpoints and snapshots both begin with `pack` and end with `unpack`. The pickle keeps the state dict's exact
structure, so a restore needs no template of it: an optimizer that has not stepped yet, or a list that has grown, comes
back as it was saved.

FSDP1's `state_dict` gathers the whole model on every rank unless it is told otherwise. So a snapshot takes each rank's
flat shards as they are (`FlatShards`), and a checkpoint takes ShardedTensors under the model's own names
(`sharded_state_dicts`).
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypedDict

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from trainer_sidecar.checkpoint.dtensors import Layout, MeshRegistry, local_part, local_tensor, plain_local_tensor

PICKLE_PROTOCOL = 5
RTJ_PREFIX = "rtj-"  # begins the name of an object that rtj itself has put in `state`, and that a checkpoint may lack
LAZY_SHAPE = (-1,)  # stands for the shape of a lazy parameter, which takes it from what it loads
_DENSE_TYPES = frozenset((torch.Tensor, torch.nn.Parameter, DTensor))

KeyPath = tuple[Any, ...]  # the keys and indices that lead to a value in a state dict


class PickleLoader(Protocol):
    """A function that unpickles `content`. `resolve` turns persistent ids into tensors."""

    def __call__(self, content: bytes | memoryview, resolve: Callable[[Any], Any] | None = None, /) -> Any: ...


class Stateful(Protocol):
    """An object of the training's `state`."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


# These are stored, so their keys must not change. They are plain dicts, so that no stored pickle names a class of ours.
class _OptionalTensorFields(TypedDict, total=False):
    layout: Layout  # of a DTensor, though earlier checkpoints have only `shard_dims`
    local_shape: tuple[int, ...]  # of a DTensor
    stride: tuple[int, ...]  # of a DTensor, and of a tensor that has another memory format


class TensorRecord(_OptionalTensorFields):
    """Describes one tensor that `pack` has taken out of a state dict."""

    key: str  # in the torch.distributed.checkpoint files
    place: KeyPath  # or `("#N",)` for a tensor that is inside some other object
    shape: tuple[int, ...]
    dtype: str
    device: str
    shard_dims: list[int | None] | None  # of a DTensor, for each dimension of its mesh


class PackedState(TypedDict):
    """One object's state dict, without its tensors."""

    tensors: list[TensorRecord]
    # In the pickle, a tensor is a persistent id: its index in `tensors`, a scalar's (dtype, device, bytes), or, for a
    # DTensor whose local part is encoded, (that part, layout, shape, stride).
    pickle: bytes
    optimizer: tuple[str, list[list[tuple[int, ...]]]] | None  # see `optimizer_signature`


def unwrap(stateful: Any) -> Any:
    """Strip DDP and torch.compile, so that a checkpoint fits the model with or without them.

    A ZeroRedundancyOptimizer gives its local optimizer, so that each rank saves its own part.
    """
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    while True:
        if isinstance(stateful, DistributedDataParallel):
            stateful = stateful.module
        elif dynamo and isinstance(stateful, dynamo.OptimizedModule):
            stateful = stateful._orig_mod
        elif is_zero_optimizer(stateful) and hasattr(stateful, "optim"):
            return stateful.optim
        else:
            return stateful


def is_zero_optimizer(stateful: object) -> bool:
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return zero is not None and issubclass(type(stateful), zero.ZeroRedundancyOptimizer)


def tensors_in(value: Any, place: KeyPath = ()) -> Iterator[tuple[KeyPath, torch.Tensor]]:
    """Yield each tensor in nested dicts, lists and tuples, with its path."""
    if isinstance(value, torch.Tensor):
        yield place, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, (*place, key if type(key) in (str, int) else str(key)))
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from tensors_in(item, (*place, index))


def optimizer_signature(stateful: object) -> tuple[str, list[list[tuple[int, ...]]]] | None:
    """Return an optimizer's class and the shapes of each group's parameters, since its state dict has neither."""
    if not isinstance(stateful, torch.optim.Optimizer):
        return None
    groups = [group["params"] for group in stateful.param_groups]
    return type(stateful).__name__, [
        [LAZY_SHAPE if is_lazy(each) else tuple(each.shape) for each in group] for group in groups
    ]


def owning_parameter(parameters: Sequence[torch.Tensor], place: KeyPath) -> torch.Tensor | None:
    """Return the parameter that the optimizer state at `place` belongs to, if any."""
    if len(place) > 2 and place[0] == "state" and isinstance(place[1], int) and place[1] < len(parameters):
        return parameters[place[1]]
    return None


def optimized_parameters(stateful: object) -> list[torch.Tensor]:
    """Return an optimizer's parameters in the order of its state dict, and nothing for any other object."""
    if not isinstance(stateful, torch.optim.Optimizer):
        return []
    return [parameter for group in stateful.param_groups for parameter in group["params"]]


def replicable_parameters(stateful: object) -> list[torch.Tensor]:
    """Return the parameters whose optimizer state is equal on all ranks whenever the parameters are."""
    # Optimizers other than torch's may keep rank-specific state, such as the error of a compression.
    return optimized_parameters(stateful) if type(stateful).__module__.startswith("torch.optim.") else []


def pack(
    name: str,
    stateful: Stateful,
    tensors_by_key: dict[str, torch.Tensor],
    avoid_device_reads: bool = False,
    extract_sharded: bool = False,
) -> PackedState:
    """Take the state dict of `stateful`, and add its tensors to `tensors_by_key`, under keys that begin with `name`.

    Scalars outside modules are stored in the pickle, unless `avoid_device_reads`, since reading one waits for its
    device. ShardedTensors are pickled too, unless `extract_sharded`.
    """
    state = stateful.state_dict()
    places = {id(tensor): place for place, tensor in tensors_in(state)}
    records: list[TensorRecord] = []
    indices: dict[int, int] = {}
    kinds = _DENSE_TYPES | {ShardedTensor} if extract_sharded else _DENSE_TYPES
    is_module, registry = isinstance(stateful, torch.nn.Module), MeshRegistry()

    class TensorExtractor(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if type(value) not in kinds:  # this runs for every object of every snapshot
                return None
            if type(value) is not ShardedTensor and not is_dense_tensor(value):
                if not isinstance(value, DTensor):
                    return None
                return local_tensor(value), registry.layout_of(value), tuple(value.shape), value.stride()
            if not (is_module or isinstance(value, DTensor) or avoid_device_reads) and value.dim() == 0:
                return _dtype_name(value), value.device.type, to_bytes(value)  # too small to be worth a key
            if id(value) not in indices:
                indices[id(value)] = len(records)
                place = places.get(id(value), (f"#{len(records)}",))
                key = ".".join(map(str, (name, *place)))
                while key in tensors_by_key:
                    key += "+"
                tensors_by_key[key] = value
                records.append(_describe_tensor(key, place, value, registry))
            return indices[id(value)]

    buffer = io.BytesIO()
    TensorExtractor(buffer, PICKLE_PROTOCOL).dump(state)
    return PackedState(tensors=records, pickle=buffer.getvalue(), optimizer=optimizer_signature(stateful))


def load_trusted(content: bytes | memoryview, resolve: Callable[[Any], Any] | None = None) -> Any:
    """Unpickle without restrictions. This can run any code, so it is only for what has never been on the network."""

    class TensorInserter(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            return resolve(reference) if resolve else super().persistent_load(reference)

    return TensorInserter(io.BytesIO(content)).load()


def unpack(
    packed: PackedState, tensors: Sequence[torch.Tensor], accelerator: torch.device | None, load: PickleLoader
) -> Any:
    """Rebuild a state dict. `tensors` has one tensor for each of `packed["tensors"]`."""
    registry = MeshRegistry()

    def resolve(reference: Any) -> torch.Tensor:
        if isinstance(reference, int):
            return tensors[reference]
        if isinstance(reference[0], torch.Tensor):
            return registry.assemble(*reference)
        dtype, device, content = reference
        return from_bytes(content, getattr(torch, dtype)).reshape(()).to(device_for(device, accelerator))

    return load(packed["pickle"], resolve)


def accelerator_of(state: Mapping[str, Stateful]) -> torch.device | None:
    """Return the device on which this rank trains, or None for the CPU."""
    for stateful in state.values():
        parameters = stateful.parameters() if isinstance(stateful, torch.nn.Module) else optimized_parameters(stateful)
        for parameter in parameters:
            if parameter.device.type not in ("cpu", "meta"):
                return parameter.device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None


def device_for(saved_type: str, accelerator: torch.device | None) -> torch.device:
    """Return where to load a tensor that was saved from a device of `saved_type`."""
    if saved_type == "cuda" and accelerator is None and torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("cpu") if saved_type == "cpu" or accelerator is None else accelerator


def is_dense_tensor(value: object) -> bool:
    """Whether `pack` extracts `value`. Sparse and quantized tensors, and other subclasses, pickle themselves."""
    if not isinstance(value, torch.Tensor) or type(value) not in _DENSE_TYPES:
        return False
    if isinstance(value, DTensor) and plain_local_tensor(value) is None:
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested or value.is_meta)


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _describe_tensor(key: str, place: KeyPath, tensor: torch.Tensor, registry: MeshRegistry) -> TensorRecord:
    shard_dims = [getattr(each, "dim", None) for each in tensor.placements] if isinstance(tensor, DTensor) else None
    record = TensorRecord(
        key=key,
        place=place,
        shape=tuple(tensor.shape),
        dtype=_dtype_name(tensor),
        device=tensor.device.type,
        shard_dims=shard_dims,
    )
    if layout := registry.layout_of(tensor):
        record["layout"], record["local_shape"] = layout, tuple(local_part(tensor).shape)
        record["stride"] = tensor.stride()
    elif type(tensor) is not ShardedTensor and not tensor.is_contiguous():
        # Fused optimizers walk a weight and its state in memory order, so both must get their strides back.
        record["stride"] = torch.empty_like(tensor, device="meta").stride()
    return record


def to_bytes(tensor: torch.Tensor) -> bytes:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return bytes((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())) if dense.nbytes else b""


def from_bytes(content: bytes, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=dtype).clone()


class FlatShards:
    """Stands in for an FSDP1 model, with this rank's flat shards as its state dict. It makes no collective call."""

    def __init__(self, root: torch.nn.Module, handles: list[Any]) -> None:
        self._root, self._handles = root, handles

    def state_dict(self) -> dict[str, torch.Tensor]:
        flat = [handle.flat_param for handle in self._handles]
        # After a forward pass with no backward one, the root's `flat_param` is still whole.
        state = {f"flat.{index}": getattr(each, "_local_shard", each) for index, each in enumerate(flat)}
        within = {id(each) for one in flat for each in (one, *(one._params or ()), *(one._shared_params or ()))}
        state |= {name: each for name, each in self._root.named_parameters() if id(each) not in within}
        for prefix, module in self._root.named_modules():
            kept = module._buffers.keys() - module._non_persistent_buffers_set
            state |= {
                f"{prefix}.{key}": each for key, each in module._buffers.items() if key in kept and each is not None
            }
        return {name: each.detach() for name, each in state.items()}

    def fits(self, packed: PackedState) -> bool:
        """Whether the saved shards have the names and shapes of the live ones."""
        live = {(name,): tuple(tensor.shape) for name, tensor in self.state_dict().items()}
        return live == {record["place"]: record["shape"] for record in packed["tensors"]}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        for handle in self._handles:
            if hasattr(handle.flat_param, "_local_shard") and not handle.needs_unshard():
                handle.reshard(True)  # or the next forward pass would use what it gathered before
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])


def unwrap_to_shards(wrapped: Stateful) -> Any:
    """Like `unwrap`, but return `FlatShards` for an FSDP1 model that has no extra state."""
    stateful = unwrap(wrapped)
    handles = [each._handle for each in _fsdp1_units(stateful) if each._handle]
    if handles and all(type(each).get_extra_state is torch.nn.Module.get_extra_state for each in stateful.modules()):
        return FlatShards(stateful, handles)
    return stateful


@contextlib.contextmanager
def sharded_state_dicts(objects: Iterable[Any], world_size: int) -> Iterator[bool]:
    """Switch the FSDP1 models among `objects` to sharded state dicts, and yield whether there were any.

    A model whose shards have replicas keeps its full state dict, so that `dedup` can compare the ranks' copies.
    """
    with contextlib.ExitStack() as stack:
        switched = False
        for stateful in objects:
            if (units := _fsdp1_units(stateful)) and all(_can_shard(each, world_size) for each in units):
                fsdp = sys.modules["torch.distributed.fsdp"]
                kind = fsdp.StateDictType.SHARDED_STATE_DICT
                stack.enter_context(fsdp.FullyShardedDataParallel.state_dict_type(stateful, kind))
                switched = True
        yield switched


def _can_shard(unit: Any, world_size: int) -> bool:
    is_on_all = unit.sharding_strategy.name in ("FULL_SHARD", "SHARD_GRAD_OP") and unit.world_size == world_size
    return is_on_all and unit._state_dict_type.name == "FULL_STATE_DICT" and unit._device_mesh is None


def _fsdp1_units(stateful: object) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(stateful, torch.nn.Module):
        return []
    return [each for each in stateful.modules() if isinstance(each, fsdp.FullyShardedDataParallel)]
