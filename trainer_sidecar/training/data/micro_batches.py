"""Gradient accumulation for `Training.steps`, whose global batch is the same at any world size.

`MicroBatches` is what the script iterates over in each step. `count_replicas` reads from the model how many
data-parallel replicas share that global batch, for data whose sampler doesn't say.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from trainer_sidecar.training.data.loader import ResumableLoader
from trainer_sidecar.training.data.sampling import BatchSplit
from trainer_sidecar.training.ddp import find_wrappers


class MicroBatches:
    """This rank's micro-batches of one step. Each is loaded on demand, and the loop must take them all.

        for batch in micro_batches:
            (mean_loss_of(model, batch) * micro_batches.weight).backward()

    The DDP `wrappers` synchronize their gradients only in the last micro-batch's backward pass.
    """

    def __init__(self, loader: ResumableLoader, split: BatchSplit, wrappers: Sequence[Any]) -> None:
        self._loader = loader
        self._split = split
        self._wrappers = wrappers
        self._deferred: list[Any] = []
        self._taken = 0
        self._was_weight_read = self._is_in_loop = False
        loader.use_split(split)
        self._start = dataclasses.replace(loader.position)

    def __len__(self) -> int:
        return len(self._split.sizes)

    def __iter__(self) -> Iterator[Any]:
        if self._taken:
            raise RuntimeError("a step's micro-batches can be iterated only once")
        return self._iterate()

    @property
    def weight(self) -> float:
        """The factor for the current micro-batch's mean loss. It is `1 / len(self)` if all are of one size."""
        if not (self._is_in_loop or self._split.is_even):
            raise RuntimeError("at this size each micro-batch has its own weight: read it in the loop over them")
        self._was_weight_read = True
        return self._split.weight(self._taken - 1)

    @property
    def is_last(self) -> bool:
        return self._taken == len(self)

    @property
    def defers_gradient_sync(self) -> bool:
        return bool(self._deferred)

    @property
    def is_weight_ignored(self) -> bool:
        """Whether the micro-batches differ in size, and the loop has not read `weight`."""
        return not (self._split.is_even or self._was_weight_read)

    def finish(self) -> None:
        """End the step, and move the loader past its global batch. Raises if the loop skipped a micro-batch."""
        self._enable_gradient_sync()
        if not self.is_last:
            raise RuntimeError(f"the step ended after {self._taken} of its {len(self)} micro-batches: take them all")
        self._loader.finish_split_step()

    def abandon(self) -> None:
        """Rewind the loader to the start of this step, which the script has left before its update."""
        self._enable_gradient_sync()
        self._loader.rewind(self._start)

    def _iterate(self) -> Iterator[Any]:
        self._deferred = [each for each in self._wrappers if each.require_backward_grad_sync]
        for wrapper in self._deferred:
            wrapper.require_backward_grad_sync = False
        while not self.is_last:
            batch = self._loader.peek()
            self._loader.advance()
            self._taken += 1
            if self.is_last:
                self._enable_gradient_sync()
            self._is_in_loop = True
            yield batch
            self._is_in_loop = False
            del batch

    def _enable_gradient_sync(self) -> None:
        for wrapper in self._deferred:
            wrapper.require_backward_grad_sync = True
        self._deferred = []


_DATA_DIMENSION = re.compile(r"dp|data|batch|replic|shard", re.IGNORECASE)


def count_replicas(state: Mapping[str, Any], world_size: int) -> int:
    """Return how many different batches the ranks take at once, going by DDP, FSDP2 or the DTensors' meshes."""
    modules = [holder for holder in state.values() if isinstance(holder, torch.nn.Module)]
    averaged_over = [wrapper.process_group.size() for wrapper in find_wrappers(state).values()]
    averaged_over += [size for module in modules for each in module.modules() for size in _fsdp_sizes(each)]
    if averaged_over:
        return int(max(averaged_over))
    meshes = {each.device_mesh for module in modules for each in module.parameters() if isinstance(each, DTensor)}
    return max(world_size // max(map(_ranks_of_a_replica, meshes), default=1), 1)


def _fsdp_sizes(module: Any) -> Iterator[int]:
    """Yield the sizes of the meshes over which FSDP2 averages the gradients of `module`. No public API has them."""
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        yield from (group.mesh_info.mesh.size() for group in groups if group)


def _ranks_of_a_replica(mesh: Any) -> int:
    """Return the product of the mesh's dimensions that are not data-parallel, going by their names."""
    ranks = 1
    for name, size in zip(mesh.mesh_dim_names or [""] * mesh.ndim, mesh.shape, strict=True):
        ranks *= 1 if _DATA_DIMENSION.search(name) else size
    return ranks
