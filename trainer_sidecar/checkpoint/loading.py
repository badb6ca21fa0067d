"""Whether saved state fits the objects of this run, and the tensors that it is to be read into.

Loading an optimizer so that its state is as it was saved, and lies where it lay.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch.distributed import tensor as distributed_tensor
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parameter import is_lazy

from trainer_sidecar.checkpoint import dedup, inventory, state_dicts
from trainer_sidecar.checkpoint.dtensors import MeshRegistry
from trainer_sidecar.checkpoint.state_dicts import KeyPath, PackedState, PickleLoader, Stateful, TensorRecord
from trainer_sidecar.errors import RestoreError, describe

_MISMATCHES_SHOWN = 5


def check_fit(state: Mapping[str, Stateful], entries: Mapping[str, PackedState]) -> None:
    """Raise `RestoreError` if the checkpoint is of another model. Changes nothing."""
    names = ([name for name in each if not name.startswith(state_dicts.RTJ_PREFIX)] for each in (state, entries))
    problems = list(_missing_or_extra("state", *names))
    for name, holder in state.items():
        if name in entries:
            problems += _module_mismatches(name, holder, entries[name])
            problems += _optimizer_mismatches(name, holder, entries[name])
    if problems:
        more = len(problems) - _MISMATCHES_SHOWN
        raise RestoreError("; ".join(problems[:_MISMATCHES_SHOWN]) + (f"; and {more} more" if more > 0 else ""))


def allocate_destinations(
    state: Mapping[str, Stateful], entries: Mapping[str, PackedState], accelerator: torch.device | None
) -> dict[str, torch.Tensor]:
    """A tensor for each key, laid out for this run's ranks. A module's own are used, to spare the memory."""
    state = {name: holder for name, holder in state.items() if name in entries}
    live = {name: _live_tensors(holder) if entries[name]["tensors"] else {} for name, holder in state.items()}
    allocator = _Allocator(state, entries, live, accelerator)
    found = {}
    for name, holder in state.items():
        parameters = state_dicts.optimized_parameters(holder)
        for record in entries[name]["tensors"]:
            key, like = record["key"], live[name].get(record["place"])
            if isinstance(holder, torch.nn.Module) and like is not None and _can_hold(like, record):
                found[key] = like
            else:
                found[key] = allocator.allocate(record, like, state_dicts.owning_parameter(parameters, record["place"]))
            if dedup.is_local_key(key) and allocator.layouts.of(found[key]) != record.get("layout"):
                raise RestoreError(f"{key} differs from rank to rank, so it can't be spread over the ranks otherwise")
    return found


def first_resharded_tensor(entries: Mapping[str, PackedState], tensors: Mapping[str, torch.Tensor]) -> str | None:
    """The name of a tensor that is spread over the ranks otherwise than it was saved."""
    known = MeshRegistry()
    for name, entry in entries.items():
        for record in entry["tensors"]:
            if (tensor := tensors.get(record["key"])) is not None and known.of(tensor) != record.get("layout"):
                return ".".join(map(str, (name, *record["place"])))
    return None


class _Allocator:
    """While the model lies on the ranks as it did, so does everything else. Otherwise all follows the model."""

    def __init__(
        self,
        state: Mapping[str, Stateful],
        entries: Mapping[str, PackedState],
        live: Mapping[str, Mapping[KeyPath, torch.Tensor]],
        accelerator: torch.device | None,
    ) -> None:
        self._accelerator = accelerator
        self.layouts = MeshRegistry(tensor for tensors in live.values() for tensor in tensors.values())
        for holder in state.values():
            for parameter in state_dicts.optimized_parameters(holder):
                self.layouts.of(parameter)
        self._state = state
        # For each shape and layout in the saved model, one live tensor of each layout that has taken its place.
        self._successors: dict[object, dict[object, torch.Tensor]] = {}
        self._has_moved = self._has_model = False
        for name, holder in state.items():
            for record in entries[name]["tensors"]:
                if (like := live[name].get(record["place"])) is not None and _can_hold(like, record):
                    self._successors.setdefault(_layout_key(record), {})[layout := self.layouts.of(like)] = like
                    if isinstance(holder, torch.nn.Module):
                        self._has_model = True
                        self._has_moved |= layout != record.get("layout") or _is_of_unknown_layout(record)

    def allocate(self, record: TensorRecord, like: torch.Tensor | None, owner: torch.Tensor | None) -> torch.Tensor:
        shape, dtype, layout = record["shape"], getattr(torch, record["dtype"]), record.get("layout")
        if not self._has_moved:
            if layout and self.layouts.find(layout[0]):
                local = torch.empty(record["local_shape"], dtype=dtype, device=self._device(record))
                return self.layouts.assemble(local, layout, shape, record["stride"])
            if record["shard_dims"] is None and self._has_model:
                return self._plain(record)
        like = owner if like is None else like
        if like is None and len(successors := self._successors.get(_layout_key(record), {})) == 1:
            [like] = successors.values()
        if isinstance(like, DTensor) and tuple(like.shape) == shape:
            return torch.empty_like(like, dtype=dtype, requires_grad=False)
        if record["shard_dims"] is None or not (like is None or isinstance(like, DTensor)):
            return self._plain(record)
        return self._on_a_similar_mesh(record, record["shard_dims"], like)

    def _on_a_similar_mesh(self, record: TensorRecord, dims: list[int | None], like: DTensor | None) -> torch.Tensor:
        known = self.layouts if like is None else MeshRegistry([like])
        if not known.meshes:  # they may be behind a wrapper
            known = MeshRegistry(inventory.take_inventory(self._state).parameters())
        if not known.meshes:
            return self._plain(record)
        layout = record.get("layout")
        similar = [mesh for mesh in known.meshes if len(mesh[1]) == len(dims)]
        if layout and len(similar) > 1:
            similar = [mesh for mesh in similar if mesh[2] == layout[0][2]]
        if layout and (len(similar) != 1 or any(each[0] == "strided" for each in layout[1])):
            raise RestoreError(
                f"{record['key']} was spread over a mesh of shape {list(layout[0][1])}, and nothing in this run shows "
                "how to spread it now. Run it with the meshes that it had"
            )
        if not similar:
            return self._plain(record)
        placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
        dtype, mesh = getattr(torch, record["dtype"]), known.meshes[similar[0]]
        return distributed_tensor.empty(record["shape"], dtype=dtype, device_mesh=mesh, placements=placements)

    def _plain(self, record: TensorRecord) -> torch.Tensor:
        shape, dtype, device = record["shape"], getattr(torch, record["dtype"]), self._device(record)
        if "stride" in record and "layout" not in record:
            return torch.empty_strided(shape, record["stride"], dtype=dtype, device=device)
        return torch.empty(shape, dtype=dtype, device=device)

    def _device(self, record: TensorRecord) -> torch.device:
        return state_dicts.device_for(record["device"], self._accelerator)


def _layout_key(record: TensorRecord) -> object:
    return record["shape"], record.get("layout") or repr(record["shard_dims"])


def _is_of_unknown_layout(record: TensorRecord) -> bool:
    return record["shard_dims"] is not None and "layout" not in record


def _live_tensors(holder: Stateful) -> dict[KeyPath, torch.Tensor]:
    if isinstance(holder, torch.optim.Optimizer):
        return {}
    try:
        return dict(state_dicts.tensors_in(holder.state_dict()))
    except Exception:  # some objects have no state to give until they have been used or loaded
        return {}


def _can_hold(tensor: torch.Tensor, record: TensorRecord) -> bool:
    if (
        is_lazy(tensor)
        or (not isinstance(tensor, ShardedTensor) and tensor.is_meta)
        or _is_extra_state(record["place"])
    ):
        return False
    return tuple(tensor.shape) == record["shape"]


def _is_extra_state(place: KeyPath) -> bool:
    return bool(place) and str(place[0]).endswith("_extra_state")


def _missing_or_extra(owner: str, live: Iterable[str], saved: Iterable[str]) -> Iterator[str]:
    live, saved = dict.fromkeys(live), dict.fromkeys(saved)
    yield from (f"{owner} has {key!r}, which the checkpoint lacks" for key in live if key not in saved)
    yield from (f"the checkpoint has {key!r}, which {owner} lacks" for key in saved if key not in live)


def _module_mismatches(name: str, holder: Stateful, entry: PackedState) -> Iterator[str]:
    # A module that loads in its own way is its own judge.
    if not isinstance(holder, torch.nn.Module) or type(holder).load_state_dict is not torch.nn.Module.load_state_dict:
        return
    tensors = dict(state_dicts.tensors_in(holder.state_dict()))
    has_shards_by_name = not any(str(record["place"][:1]).startswith("('#") for record in entry["tensors"])
    live = {
        place[0]: tensor
        for place, tensor in tensors.items()
        if len(place) == 1 and not _is_extra_state(place)
        if is_lazy(tensor)
        or state_dicts.is_dense_tensor(tensor)
        or (has_shards_by_name and isinstance(tensor, ShardedTensor))
    }
    saved = {
        record["place"][0]: record["shape"]
        for record in entry["tensors"]
        if len(record["place"]) == 1 and not _is_extra_state(record["place"]) and record["place"][0][0] != "#"
        if record["place"][0] in live or record["place"] not in tensors  # which then loads in its own way
    }
    yield from _missing_or_extra(name, live, saved)
    for key, tensor in live.items():
        # Lazy modules and quantization's observers start empty, and take their shape from what they load.
        if key in saved and not is_lazy(tensor) and tensor.shape.numel() and tuple(tensor.shape) != saved[key]:
            yield f"{name}.{key} has shape {list(tensor.shape)}, but {list(saved[key])} in the checkpoint"


def _optimizer_mismatches(name: str, holder: Stateful, entry: PackedState) -> Iterator[str]:
    live, saved = state_dicts.optimizer_signature(holder), entry["optimizer"]
    if live is None or saved is None:
        return
    if live[0] != saved[0]:
        yield f"{name} is {live[0]}, but {saved[0]} in the checkpoint"
    elif [*map(len, live[1])] != [*map(len, saved[1])] or any(
        shape not in (other, state_dicts.LAZY_SHAPE)
        for shape, other in zip(chain(*live[1]), chain(*saved[1]), strict=True)
    ):
        yield f"{name} optimizes other parameters, or groups them otherwise, than in the checkpoint"


@contextlib.contextmanager
def _preserving_dtypes(optimizers: Iterable[Any]) -> Iterator[None]:
    """torch casts all that it loads to the weight's dtype and device, such as an fp32 copy of a bf16 weight.

    With hooks, this also undoes that for an optimizer that a wrapper loads.
    """
    loading: dict[int, Any] = {}

    def note(optimizer: Any, saved: Any) -> None:
        loading[id(optimizer)] = saved

    def put_back(optimizer: Any) -> None:
        saved = loading.pop(id(optimizer))
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        for index, parameter in zip(indices, state_dicts.optimized_parameters(optimizer), strict=True):
            values, loaded = saved["state"].get(index), optimizer.state.get(parameter)
            if isinstance(values, dict) and isinstance(loaded, dict):
                # Where `step` must lie depends on settings, which torch knows.
                same = (key for key in loaded if key != "step" and type(values.get(key)) is type(loaded[key]))
                loaded.update(
                    {key: values[key] for key in same if key in values and _was_cast(values[key], loaded[key])}
                )
            elif values is not None and type(values) is type(loaded):
                optimizer.state[parameter] = values

    with contextlib.ExitStack() as hooks:
        for optimizer in optimizers:
            if "_optimizer_load_state_dict_post_hooks" in vars(optimizer):  # a wrapper may not have run `__init__`
                hooks.enter_context(optimizer.register_load_state_dict_pre_hook(note))
                hooks.enter_context(optimizer.register_load_state_dict_post_hook(put_back, prepend=True))
        yield


def _was_cast(saved: Any, loaded: Any) -> bool:
    return not isinstance(saved, torch.Tensor) or (saved.dtype, saved.device) != (loaded.dtype, loaded.device)


@contextlib.contextmanager
def _preserving_addresses(holder: Stateful) -> Iterator[None]:
    """Loading replaces an optimizer's tensors, and a CUDA graph that was captured before would go on with the old."""
    if not isinstance(holder, torch.optim.Optimizer):
        yield
        return

    def dicts() -> dict[int, Any]:
        states = {id(parameter): state for parameter, state in getattr(holder, "state", {}).items()}
        return {**dict(enumerate(holder.param_groups)), **states}

    before = {owner: dict(values) for owner, values in dicts().items() if isinstance(values, dict)}
    yield
    # Memory that several values shared before may have to hold different ones now.
    taken = {each.data_ptr() for each in state_dicts.optimized_parameters(holder) if _is_plain(each)}
    for owner, values in dicts().items():
        for key, old in before.get(owner, {}).items():
            new = values.get(key)
            if _is_plain(old) and _is_plain(new) and _kind(old) == _kind(new) and old.data_ptr() not in taken:
                taken.add(old.data_ptr())
                old.detach().copy_(new.detach())
                values[key] = old


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and state_dicts.is_dense_tensor(value)
        and value.is_contiguous()
    )


def _kind(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


_TRANSIENT = (OSError, MemoryError, torch.cuda.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError)
# By their text too, since `Module.load_state_dict` gathers errors into a RuntimeError of its own.
_OF_A_PEER_OR_DEVICE = re.compile(r"(?i)gloo/transport|closed by peer|reset by peer|NCCL error|CUDA (driver )?error")


def load_state_dicts(
    state: Mapping[str, Stateful],
    entries: Mapping[str, PackedState],
    loaded: Mapping[str, torch.Tensor],
    source: str,
    load: PickleLoader,
    uncast: Sequence[Any] = (),
) -> None:
    accelerator = state_dicts.accelerator_of(state)
    with _preserving_dtypes(uncast):
        for name, holder in state.items():
            if (entry := entries.get(name)) is None:  # one that rtj added
                continue
            try:
                own = [loaded[record["key"]] for record in entry["tensors"]]
                with _preserving_addresses(holder):
                    holder.load_state_dict(state_dicts.unpack(entry, own, accelerator, load))
            except Exception as error:
                if is_transient(error):
                    raise
                raise RestoreError(f"{name!r} cannot load its state from {source}: {describe(error)}") from error


def is_transient(error: BaseException) -> bool:
    """Say whether a restart, perhaps on another node, may get past this error in loading."""
    return isinstance(error, _TRANSIENT) or bool(_OF_A_PEER_OR_DEVICE.search(str(error)))
