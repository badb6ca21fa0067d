"""One step's micro-batches, for a global batch that is the same at any size.

How many different batches the ranks take at once, as the model's wrappers and meshes tell it.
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
    """This rank's part of a step. Each is loaded when it is wanted, and the loop must take them all.

        for batch in micro_batches:
            (mean_loss_of(model, batch) * micro_batches.weight).backward()

    `replicas` are the DDP wrappers that are to exchange their gradients only after the last one.
    """

    def __init__(self, feed: ResumableLoader, deal: BatchSplit, replicas: Sequence[Any]) -> None:
        self._feed = feed
        self._deal = deal
        self._replicas = replicas
        self._held_back: list[Any] = []
        self._taken = 0
        self._was_weighed = self._is_in_loop = False
        feed.use_split(deal)
        self._start = dataclasses.replace(feed.position)

    def __len__(self) -> int:
        return len(self._deal.sizes)

    def __iter__(self) -> Iterator[Any]:
        if self._taken:
            raise RuntimeError("a step's micro-batches can be run through only once")
        return self._each()

    @property
    def weight(self) -> float:
        """The factor for the current micro-batch's mean loss. It is `1 / len(self)` if all are of one size."""
        if not (self._is_in_loop or self._deal.is_even):
            raise RuntimeError("at this size each micro-batch has its own weight: read it in the loop over them")
        self._was_weighed = True
        return self._deal.weight(self._taken - 1)

    @property
    def is_last(self) -> bool:
        return self._taken == len(self)

    @property
    def defers_gradient_sync(self) -> bool:
        return bool(self._held_back)

    @property
    def is_weight_ignored(self) -> bool:
        return not (self._deal.is_even or self._was_weighed)

    def finish(self) -> None:
        self._let_gradients_go()
        if not self.is_last:
            raise RuntimeError(f"the step ended after {self._taken} of its {len(self)} micro-batches: take them all")
        self._feed.finish_split_step()

    def abandon(self) -> None:
        self._let_gradients_go()
        self._feed.rewind(self._start)

    def _each(self) -> Iterator[Any]:
        self._held_back = [each for each in self._replicas if each.require_backward_grad_sync]
        for replica in self._held_back:
            replica.require_backward_grad_sync = False
        while not self.is_last:
            batch = self._feed.peek()
            self._feed.advance()
            self._taken += 1
            if self.is_last:
                self._let_gradients_go()
            self._is_in_loop = True
            yield batch
            self._is_in_loop = False
            del batch

    def _let_gradients_go(self) -> None:
        for replica in self._held_back:
            replica.require_backward_grad_sync = True
        self._held_back = []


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
