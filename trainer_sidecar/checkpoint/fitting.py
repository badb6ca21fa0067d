"""Whether saved state fits the objects of this run, and the tensors that it is to be read into."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch.distributed import tensor as distributed_tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parameter import is_lazy

from trainer_sidecar.checkpoint import packing
from trainer_sidecar.checkpoint.errors import RestoreError
from trainer_sidecar.checkpoint.packing import Entry, Place, Stateful, TensorRecord

_MISMATCHES_SHOWN = 5


def check_fit(state: Mapping[str, Stateful], entries: Mapping[str, Entry]) -> None:
    """Raise `RestoreError` if the checkpoint is of another model. Changes nothing."""
    problems = list(_missing_or_extra("state", state, entries))
    for name, holder in state.items():
        if name in entries:
            problems += _module_mismatches(name, holder, entries[name])
            problems += _optimizer_mismatches(name, holder, entries[name])
    if problems:
        more = len(problems) - _MISMATCHES_SHOWN
        raise RestoreError("; ".join(problems[:_MISMATCHES_SHOWN]) + (f"; and {more} more" if more > 0 else ""))


def destinations(
    state: Mapping[str, Stateful], entries: Mapping[str, Entry], accelerator: torch.device | None
) -> dict[str, torch.Tensor]:
    """A tensor for each key, laid out for this run's ranks. A module's own are used, to spare the memory."""
    found = {}
    meshes: list[DeviceMesh] = []
    for name, holder in sorted(state.items(), key=lambda item: not isinstance(item[1], torch.nn.Module)):
        records = entries[name]["tensors"]
        live = _live_tensors(holder) if records else {}
        parameters = packing.optimized_parameters(holder)
        for record in records:
            like = live.get(record["place"], packing.owning_parameter(parameters, record["place"]))
            if isinstance(like, DTensor) and like.device_mesh not in meshes:
                meshes.append(like.device_mesh)
            if isinstance(holder, torch.nn.Module) and like is not None and _can_hold(like, record):
                found[record["key"]] = like
            else:
                found[record["key"]] = _allocate(record, like, meshes, accelerator)
    return found


def _live_tensors(holder: Stateful) -> dict[Place, torch.Tensor]:
    if isinstance(holder, torch.optim.Optimizer):
        return {}
    try:
        return dict(packing.tensors_in(holder.state_dict()))
    except Exception:  # some objects have no state to give until they have been used or loaded
        return {}


def _can_hold(tensor: torch.Tensor, record: TensorRecord) -> bool:
    if is_lazy(tensor) or tensor.is_meta or _is_extra_state(record["place"]):
        return False
    return tuple(tensor.shape) == record["shape"]


def _allocate(
    record: TensorRecord, like: torch.Tensor | None, meshes: list[DeviceMesh], accelerator: torch.device | None
) -> torch.Tensor:
    shape, dtype, shard_dims = record["shape"], getattr(torch, record["dtype"]), record["shard_dims"]
    if isinstance(like, DTensor) and tuple(like.shape) == shape:
        return torch.empty_like(like, dtype=dtype, requires_grad=False)
    if shard_dims is not None and (like is None or isinstance(like, DTensor)):
        candidates = meshes if like is None else [like.device_mesh]
        mesh = next((mesh for mesh in candidates if mesh.ndim == len(shard_dims)), None)
        if mesh is not None:
            placements = [Replicate() if dim is None else Shard(dim) for dim in shard_dims]
            return distributed_tensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
    return torch.empty(shape, dtype=dtype, device=packing.device_for(record["device"], accelerator))


def _is_extra_state(place: Place) -> bool:
    return str(place[0]).endswith("_extra_state")


def _missing_or_extra(owner: str, live: Iterable[str], saved: Iterable[str]) -> Iterator[str]:
    live, saved = dict.fromkeys(live), dict.fromkeys(saved)
    yield from (f"{owner} has {key!r}, which the checkpoint lacks" for key in live if key not in saved)
    yield from (f"the checkpoint has {key!r}, which {owner} lacks" for key in saved if key not in live)


def _module_mismatches(name: str, holder: Stateful, entry: Entry) -> Iterator[str]:
    # A module that loads in its own way is its own judge.
    if not isinstance(holder, torch.nn.Module) or type(holder).load_state_dict is not torch.nn.Module.load_state_dict:
        return
    live = {
        place[0]: tensor
        for place, tensor in packing.tensors_in(holder.state_dict())
        if len(place) == 1 and not _is_extra_state(place) and (is_lazy(tensor) or packing.is_dense_tensor(tensor))
    }
    saved = {
        record["place"][0]: record["shape"]
        for record in entry["tensors"]
        if len(record["place"]) == 1 and not _is_extra_state(record["place"]) and record["place"][0][0] != "#"
    }
    yield from _missing_or_extra(name, live, saved)
    for key, tensor in live.items():
        # Lazy modules and quantization's observers start empty, and take their shape from what they load.
        if key in saved and not is_lazy(tensor) and tensor.numel() and tuple(tensor.shape) != saved[key]:
            yield f"{name}.{key} has shape {list(tensor.shape)}, but {list(saved[key])} in the checkpoint"


def _optimizer_mismatches(name: str, holder: Stateful, entry: Entry) -> Iterator[str]:
    live, saved = packing.optimizer_outline(holder), entry["optimizer"]
    if live is None or saved is None:
        return
    if live[0] != saved[0]:
        yield f"{name} is {live[0]}, but {saved[0]} in the checkpoint"
    elif live[1] != saved[1]:
        yield f"{name} optimizes other parameters, or groups them otherwise, than in the checkpoint"
