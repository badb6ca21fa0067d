"""Loads packed state into the script's live objects, for checkpoints and snapshots alike.

A restore has three steps here. `check_fit` makes sure that the state is of this model. `allocate_destinations` gives
the caller a tensor to fill for each key, laid out for this run's ranks. `load_state_dicts` then calls each object's
`load_state_dict`, and undoes what torch's optimizers would otherwise change in loading.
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
_TRANSIENT = (OSError, MemoryError, torch.cuda.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError)
# Also matched by text, since `Module.load_state_dict` gathers errors into a RuntimeError of its own.
_TRANSIENT_TEXT = re.compile(r"(?i)gloo/transport|closed by peer|reset by peer|NCCL error|CUDA (driver )?error")


def check_fit(state: Mapping[str, Stateful], packed_by_name: Mapping[str, PackedState]) -> None:
    """Raise `RestoreError` if the checkpoint is of another model. Changes nothing."""
    names = ([name for name in each if not name.startswith(state_dicts.RTJ_PREFIX)] for each in (state, packed_by_name))
    problems = list(_missing_or_extra("state", *names))
    for name, stateful in state.items():
        if name in packed_by_name:
            problems += _module_mismatches(name, stateful, packed_by_name[name])
            problems += _optimizer_mismatches(name, stateful, packed_by_name[name])
    if problems:
        more = len(problems) - _MISMATCHES_SHOWN
        raise RestoreError("; ".join(problems[:_MISMATCHES_SHOWN]) + (f"; and {more} more" if more > 0 else ""))


def allocate_destinations(
    state: Mapping[str, Stateful], packed_by_name: Mapping[str, PackedState], accelerator: torch.device | None
) -> dict[str, torch.Tensor]:
    """Return a tensor for each key, laid out for this run's ranks. A module's own are reused, to save memory."""
    state = {name: stateful for name, stateful in state.items() if name in packed_by_name}
    live = {
        name: _live_tensors(stateful) if packed_by_name[name]["tensors"] else {} for name, stateful in state.items()
    }
    allocator = _Allocator(state, packed_by_name, live, accelerator)
    found = {}
    for name, stateful in state.items():
        parameters = state_dicts.optimized_parameters(stateful)
        for record in packed_by_name[name]["tensors"]:
            key, template = record["key"], live[name].get(record["place"])
            if isinstance(stateful, torch.nn.Module) and template is not None and _can_hold(template, record):
                found[key] = template
            else:
                owner = state_dicts.owning_parameter(parameters, record["place"])
                found[key] = allocator.allocate(record, template, owner)
            if dedup.is_local_key(key) and allocator.registry.layout_of(found[key]) != record.get("layout"):
                raise RestoreError(f"{key} differs from rank to rank, so it can't be resharded")
    return found


def first_resharded_tensor(
    packed_by_name: Mapping[str, PackedState], tensors: Mapping[str, torch.Tensor]
) -> str | None:
    """Return the name of the first of `tensors` whose layout differs from the saved one, if any."""
    known = MeshRegistry()
    for name, packed in packed_by_name.items():
        for record in packed["tensors"]:
            if (tensor := tensors.get(record["key"])) is not None and known.layout_of(tensor) != record.get("layout"):
                return ".".join(map(str, (name, *record["place"])))
    return None


class _Allocator:
    """Allocates the tensors that have no live one to be read into, such as an optimizer's state.

    If the model's layout is as it was saved, every tensor gets its saved layout. Otherwise each follows the model: it
    gets the layout of its live counterpart, of its parameter, or of the weights that were saved with its layout.
    """

    def __init__(
        self,
        state: Mapping[str, Stateful],
        packed_by_name: Mapping[str, PackedState],
        live: Mapping[str, Mapping[KeyPath, torch.Tensor]],
        accelerator: torch.device | None,
    ) -> None:
        self._accelerator = accelerator
        self.registry = MeshRegistry(tensor for tensors in live.values() for tensor in tensors.values())
        for stateful in state.values():
            for parameter in state_dicts.optimized_parameters(stateful):
                self.registry.layout_of(parameter)
        self._state = state
        # For each shape and layout in the saved model, one live tensor of each layout that has taken its place.
        self._successors: dict[object, dict[object, torch.Tensor]] = {}
        self._is_resharded = self._has_model = False
        for name, stateful in state.items():
            for record in packed_by_name[name]["tensors"]:
                if (template := live[name].get(record["place"])) is not None and _can_hold(template, record):
                    layout = self.registry.layout_of(template)
                    self._successors.setdefault(_layout_key(record), {})[layout] = template
                    if isinstance(stateful, torch.nn.Module):
                        self._has_model = True
                        self._is_resharded |= layout != record.get("layout") or _is_of_unknown_layout(record)

    def allocate(self, record: TensorRecord, template: torch.Tensor | None, owner: torch.Tensor | None) -> torch.Tensor:
        shape, dtype, layout = record["shape"], getattr(torch, record["dtype"]), record.get("layout")
        if not self._is_resharded:
            if layout and self.registry.find(layout[0]):
                local = torch.empty(record["local_shape"], dtype=dtype, device=self._device(record))
                return self.registry.assemble(local, layout, shape, record["stride"])
            if record["shard_dims"] is None and self._has_model:
                return self._allocate_plain(record)
        template = owner if template is None else template
        if template is None and len(successors := self._successors.get(_layout_key(record), {})) == 1:
            [template] = successors.values()
        if isinstance(template, DTensor) and tuple(template.shape) == shape:
            return torch.empty_like(template, dtype=dtype, requires_grad=False)
        if record["shard_dims"] is None or not (template is None or isinstance(template, DTensor)):
            return self._allocate_plain(record)
        return self._allocate_on_similar_mesh(record, record["shard_dims"], template)

    def _allocate_on_similar_mesh(
        self, record: TensorRecord, dims: list[int | None], template: DTensor | None
    ) -> torch.Tensor:
        known = self.registry if template is None else MeshRegistry([template])
        if not known.meshes:  # they may be behind a wrapper
            known = MeshRegistry(inventory.take_inventory(self._state).parameters())
        if not known.meshes:
            return self._allocate_plain(record)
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
            return self._allocate_plain(record)
        placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
        dtype, mesh = getattr(torch, record["dtype"]), known.meshes[similar[0]]
        return distributed_tensor.empty(record["shape"], dtype=dtype, device_mesh=mesh, placements=placements)

    def _allocate_plain(self, record: TensorRecord) -> torch.Tensor:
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


def _live_tensors(stateful: Stateful) -> dict[KeyPath, torch.Tensor]:
    if isinstance(stateful, torch.optim.Optimizer):
        return {}
    try:
        return dict(state_dicts.tensors_in(stateful.state_dict()))
    except Exception:  # some objects have no state to give until they have been used or loaded
        return {}


def _can_hold(tensor: torch.Tensor, record: TensorRecord) -> bool:
    """Whether the saved tensor can be read straight into the live `tensor`."""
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


def _module_mismatches(name: str, stateful: Stateful, packed: PackedState) -> Iterator[str]:
    # A module with its own `load_state_dict` decides for itself what fits.
    if (
        not isinstance(stateful, torch.nn.Module)
        or type(stateful).load_state_dict is not torch.nn.Module.load_state_dict
    ):
        return
    tensors = dict(state_dicts.tensors_in(stateful.state_dict()))
    has_shards_by_name = not any(str(record["place"][:1]).startswith("('#") for record in packed["tensors"])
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
        for record in packed["tensors"]
        if len(record["place"]) == 1 and not _is_extra_state(record["place"]) and record["place"][0][0] != "#"
        if record["place"][0] in live or record["place"] not in tensors  # not where the live one is no dense tensor
    }
    yield from _missing_or_extra(name, live, saved)
    for key, tensor in live.items():
        # Lazy modules and quantization's observers start empty, and take their shape from what they load.
        if key in saved and not is_lazy(tensor) and tensor.shape.numel() and tuple(tensor.shape) != saved[key]:
            yield f"{name}.{key} has shape {list(tensor.shape)}, but {list(saved[key])} in the checkpoint"


def _optimizer_mismatches(name: str, stateful: Stateful, packed: PackedState) -> Iterator[str]:
    live, saved = state_dicts.optimizer_signature(stateful), packed["optimizer"]
    if live is None or saved is None:
        return
    if live[0] != saved[0]:
        yield f"{name} is {live[0]}, but {saved[0]} in the checkpoint"
    elif [*map(len, live[1])] != [*map(len, saved[1])] or any(
        shape not in (other, state_dicts.LAZY_SHAPE)
        for shape, other in zip(chain(*live[1]), chain(*saved[1]), strict=True)
    ):
        yield f"{name} optimizes other parameters, or groups them differently, than in the checkpoint"


@contextlib.contextmanager
def _preserving_dtypes(optimizers: Iterable[Any]) -> Iterator[None]:
    """Undo torch's cast of loaded state to its weight's dtype and device, which would spoil an fp32 master copy.

    This uses hooks, so that it also works for an optimizer that a wrapper loads.
    """
    loading: dict[int, Any] = {}

    def remember_saved(optimizer: Any, saved: Any) -> None:
        loading[id(optimizer)] = saved

    def undo_casts(optimizer: Any) -> None:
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
                hooks.enter_context(optimizer.register_load_state_dict_pre_hook(remember_saved))
                hooks.enter_context(optimizer.register_load_state_dict_post_hook(undo_casts, prepend=True))
        yield


def _was_cast(saved: Any, loaded: Any) -> bool:
    return not isinstance(saved, torch.Tensor) or (saved.dtype, saved.device) != (loaded.dtype, loaded.device)


@contextlib.contextmanager
def _preserving_addresses(stateful: Stateful) -> Iterator[None]:
    """Copy an optimizer's loaded state back into its old tensors, which a captured CUDA graph may still use."""
    if not isinstance(stateful, torch.optim.Optimizer):
        yield
        return

    def dicts() -> dict[int, Any]:
        states = {id(parameter): state for parameter, state in getattr(stateful, "state", {}).items()}
        return {**dict(enumerate(stateful.param_groups)), **states}

    before = {owner: dict(values) for owner, values in dicts().items() if isinstance(values, dict)}
    yield
    # Memory that several values shared before may have to hold different ones now.
    in_use = {each.data_ptr() for each in state_dicts.optimized_parameters(stateful) if _is_plain_tensor(each)}
    for owner, values in dicts().items():
        for key, old in before.get(owner, {}).items():
            new = values.get(key)
            if (
                _is_plain_tensor(old)
                and _is_plain_tensor(new)
                and _tensor_type(old) == _tensor_type(new)
                and old.data_ptr() not in in_use
            ):
                in_use.add(old.data_ptr())
                old.detach().copy_(new.detach())
                values[key] = old


def _is_plain_tensor(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and state_dicts.is_dense_tensor(value)
        and value.is_contiguous()
    )


def _tensor_type(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


def load_state_dicts(
    state: Mapping[str, Stateful],
    packed_by_name: Mapping[str, PackedState],
    loaded: Mapping[str, torch.Tensor],
    source: str,
    load: PickleLoader,
    uncast_optimizers: Sequence[Any] = (),
) -> None:
    """Load each object of `state`, from `loaded` tensors by key. `source` names their origin, for errors.

    Raises `RestoreError` if an object refuses its state, and the original error if that `is_transient`.
    """
    accelerator = state_dicts.accelerator_of(state)
    with _preserving_dtypes(uncast_optimizers):
        for name, stateful in state.items():
            if (packed := packed_by_name.get(name)) is None:  # rtj has added this object since
                continue
            try:
                own = [loaded[record["key"]] for record in packed["tensors"]]
                with _preserving_addresses(stateful):
                    stateful.load_state_dict(state_dicts.unpack(packed, own, accelerator, load))
            except Exception as error:
                if is_transient(error):
                    raise
                raise RestoreError(f"{name!r} cannot load its state from {source}: {describe(error)}") from error


def is_transient(error: BaseException) -> bool:
    """Whether a restart, perhaps on another node, may get past this error in loading."""
    return isinstance(error, _TRANSIENT) or bool(_TRANSIENT_TEXT.search(str(error)))
