"""Whether saved state fits the objects of this run, and the tensors that it is to be read into."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

import torch
from torch.distributed import tensor as distributed_tensor
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parameter import is_lazy

from trainer_sidecar.checkpoint import inventory, packing, sharing
from trainer_sidecar.checkpoint.errors import RestoreError
from trainer_sidecar.checkpoint.layouts import Layouts
from trainer_sidecar.checkpoint.packing import Entry, Place, Stateful, TensorRecord

_MISMATCHES_SHOWN = 5


def check_fit(state: Mapping[str, Stateful], entries: Mapping[str, Entry]) -> None:
    """Raise `RestoreError` if the checkpoint is of another model. Changes nothing."""
    names = ([name for name in each if not name.startswith(packing.ADDED)] for each in (state, entries))
    problems = list(_missing_or_extra("state", *names))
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
    state = {name: holder for name, holder in state.items() if name in entries}
    live = {name: _live_tensors(holder) if entries[name]["tensors"] else {} for name, holder in state.items()}
    allocator = _Allocator(state, entries, live, accelerator)
    found = {}
    for name, holder in state.items():
        parameters = packing.optimized_parameters(holder)
        for record in entries[name]["tensors"]:
            key, like = record["key"], live[name].get(record["place"])
            if isinstance(holder, torch.nn.Module) and like is not None and _can_hold(like, record):
                found[key] = like
            else:
                found[key] = allocator.allocate(record, like, packing.owning_parameter(parameters, record["place"]))
            if sharing.is_local(key) and allocator.layouts.of(found[key]) != record.get("layout"):
                raise RestoreError(f"{key} differs from rank to rank, so it can't be spread over the ranks otherwise")
    return found


def first_moved(entries: Mapping[str, Entry], tensors: Mapping[str, torch.Tensor]) -> str | None:
    """The name of a tensor that is spread over the ranks otherwise than it was saved."""
    known = Layouts()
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
        entries: Mapping[str, Entry],
        live: Mapping[str, Mapping[Place, torch.Tensor]],
        accelerator: torch.device | None,
    ) -> None:
        self._accelerator = accelerator
        self.layouts = Layouts(tensor for tensors in live.values() for tensor in tensors.values())
        for holder in state.values():
            for parameter in packing.optimized_parameters(holder):
                self.layouts.of(parameter)
        self._state = state
        # For each shape and layout in the saved model, one live tensor of each layout that has taken its place.
        self._successors: dict[object, dict[object, torch.Tensor]] = {}
        self._has_moved = self._has_model = False
        for name, holder in state.items():
            for record in entries[name]["tensors"]:
                if (like := live[name].get(record["place"])) is not None and _can_hold(like, record):
                    self._successors.setdefault(_kind(record), {})[layout := self.layouts.of(like)] = like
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
        if like is None and len(successors := self._successors.get(_kind(record), {})) == 1:
            [like] = successors.values()
        if isinstance(like, DTensor) and tuple(like.shape) == shape:
            return torch.empty_like(like, dtype=dtype, requires_grad=False)
        if record["shard_dims"] is None or not (like is None or isinstance(like, DTensor)):
            return self._plain(record)
        return self._on_a_similar_mesh(record, record["shard_dims"], like)

    def _on_a_similar_mesh(self, record: TensorRecord, dims: list[int | None], like: DTensor | None) -> torch.Tensor:
        known = self.layouts if like is None else Layouts([like])
        if not known.meshes:  # they may be behind a wrapper
            known = Layouts(inventory.take(self._state).parameters())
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
        return packing.device_for(record["device"], self._accelerator)


def _kind(record: TensorRecord) -> object:
    return record["shape"], record.get("layout") or repr(record["shard_dims"])


def _is_of_unknown_layout(record: TensorRecord) -> bool:
    return record["shard_dims"] is not None and "layout" not in record


def _live_tensors(holder: Stateful) -> dict[Place, torch.Tensor]:
    if isinstance(holder, torch.optim.Optimizer):
        return {}
    try:
        return dict(packing.tensors_in(holder.state_dict()))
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


def _is_extra_state(place: Place) -> bool:
    return bool(place) and str(place[0]).endswith("_extra_state")


def _missing_or_extra(owner: str, live: Iterable[str], saved: Iterable[str]) -> Iterator[str]:
    live, saved = dict.fromkeys(live), dict.fromkeys(saved)
    yield from (f"{owner} has {key!r}, which the checkpoint lacks" for key in live if key not in saved)
    yield from (f"the checkpoint has {key!r}, which {owner} lacks" for key in saved if key not in live)


def _module_mismatches(name: str, holder: Stateful, entry: Entry) -> Iterator[str]:
    # A module that loads in its own way is its own judge.
    if not isinstance(holder, torch.nn.Module) or type(holder).load_state_dict is not torch.nn.Module.load_state_dict:
        return
    tensors = dict(packing.tensors_in(holder.state_dict()))
    has_shards_by_name = not any(str(record["place"][:1]).startswith("('#") for record in entry["tensors"])
    live = {
        place[0]: tensor
        for place, tensor in tensors.items()
        if len(place) == 1 and not _is_extra_state(place)
        if is_lazy(tensor)
        or packing.is_dense_tensor(tensor)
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


def _optimizer_mismatches(name: str, holder: Stateful, entry: Entry) -> Iterator[str]:
    live, saved = packing.optimizer_outline(holder), entry["optimizer"]
    if live is None or saved is None:
        return
    if live[0] != saved[0]:
        yield f"{name} is {live[0]}, but {saved[0]} in the checkpoint"
    elif [*map(len, live[1])] != [*map(len, saved[1])] or any(
        shape not in (other, packing.LAZY) for shape, other in zip(chain(*live[1]), chain(*saved[1]), strict=True)
    ):
        yield f"{name} optimizes other parameters, or groups them otherwise, than in the checkpoint"
