"""FSDP1 in a snapshot: each rank's flat shards as they are, since its `state_dict` would gather the whole model."""

from __future__ import annotations

import sys
from collections.abc import Mapping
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
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(holder, torch.nn.Module):
        return holder
    modules = list(holder.modules())
    handles = [each._handle for each in modules if isinstance(each, fsdp.FullyShardedDataParallel) and each._handle]
    if handles and all(type(each).get_extra_state is torch.nn.Module.get_extra_state for each in modules):
        return FlatShards(holder, handles)
    return holder
