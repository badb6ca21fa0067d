"""How many different batches the ranks take at once, as the model's wrappers and meshes tell it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from trainer_sidecar.callback.buckets import find_wrappers

_DATA_DIMENSION = re.compile(r"dp|data|batch|replic|shard", re.IGNORECASE)


def count_replicas(state: Mapping[str, Any], world_size: int) -> int:
    modules = [holder for holder in state.values() if isinstance(holder, torch.nn.Module)]
    averaged_over = [wrapper.process_group.size() for wrapper in find_wrappers(state).values()]
    averaged_over += [size for module in modules for each in module.modules() for size in _fsdp_sizes(each)]
    if averaged_over:
        return int(max(averaged_over))
    meshes = {each.device_mesh for module in modules for each in module.parameters() if isinstance(each, DTensor)}
    return max(world_size // max(map(_ranks_of_a_replica, meshes), default=1), 1)


def _fsdp_sizes(module: Any) -> Iterator[int]:
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        yield from (group.mesh_info.mesh.size() for group in groups if group)


def _ranks_of_a_replica(mesh: Any) -> int:
    ranks = 1
    for name, size in zip(mesh.mesh_dim_names or [""] * mesh.ndim, mesh.shape, strict=True):
        ranks *= 1 if _DATA_DIMENSION.search(name) else size
    return ranks
