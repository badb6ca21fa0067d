"""FSDP1, whose `state_dict` gathers the whole model on every rank unless it is told otherwise.

A snapshot takes each rank's flat shards as they are. A save takes ShardedTensors, under the model's own names.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from trainer_sidecar.checkpoint import packing
from trainer_sidecar.checkpoint.packing import Entry, Stateful


class FlatShards:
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

    def fits(self, entry: Entry) -> bool:
        live = {(name,): tuple(tensor.shape) for name, tensor in self.state_dict().items()}
        return live == {record["place"]: record["shape"] for record in entry["tensors"]}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        for handle in self._handles:
            if hasattr(handle.flat_param, "_local_shard") and not handle.needs_unshard():
                handle.reshard(True)  # or the next forward pass would use what it gathered before
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])


def holder_of(wrapped: Stateful) -> Any:
    """What a snapshot takes of an object of `state`."""
    holder = packing.unwrap(wrapped)
    handles = [each._handle for each in _units_of(holder) if each._handle]
    if handles and all(type(each).get_extra_state is torch.nn.Module.get_extra_state for each in holder.modules()):
        return FlatShards(holder, handles)
    return holder


@contextlib.contextmanager
def sharded_state_dicts(holders: Iterable[Any], world_size: int) -> Iterator[bool]:
    """Yield whether any was switched. Shards that have replicas are left to be compared as wholes."""
    with contextlib.ExitStack() as stack:
        switched = False
        for holder in holders:
            if (units := _units_of(holder)) and all(_can_shard(each, world_size) for each in units):
                fsdp = sys.modules["torch.distributed.fsdp"]
                kind = fsdp.StateDictType.SHARDED_STATE_DICT
                stack.enter_context(fsdp.FullyShardedDataParallel.state_dict_type(holder, kind))
                switched = True
        yield switched


def _can_shard(unit: Any, world_size: int) -> bool:
    is_on_all = unit.sharding_strategy.name in ("FULL_SHARD", "SHARD_GRAD_OP") and unit.world_size == world_size
    return is_on_all and unit._state_dict_type.name == "FULL_STATE_DICT" and unit._device_mesh is None


def _units_of(holder: object) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(holder, torch.nn.Module):
        return []
    return [each for each in holder.modules() if isinstance(each, fsdp.FullyShardedDataParallel)]
