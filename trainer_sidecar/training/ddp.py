"""Giving a resumed DDP model the gradient buckets that it had.

DDP lays out its buckets again after its first backward pass, in the order in which the gradients arrived. With three
ranks or more, where a gradient lies decides the order in which it is summed, so the first step after a resume would
round differently. We save the order, and play it to the new reducer before that step. This needs DDP's private API.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from trainer_sidecar.checkpoint.state_dicts import Stateful
from trainer_sidecar.training.state.unsaved import instances_of

_REDUCER_METHODS = ("_autograd_hook", "_get_zeros_like_grad_buckets", "_rebuild_buckets")


class DdpWrappers:
    """The DDP wrappers in and around the modules of `state`."""

    def __init__(self, state: Mapping[str, Stateful], world_size: int) -> None:
        self._world_size = world_size
        self._wrappers: dict[str, Any] = find_wrappers(state) if world_size > 1 else {}
        self._orders: dict[str, list[int]] = {}
        self.unlike: set[str] = set()  # the objects of `state` that a save has found to differ between ranks
        self._has_updated_alone = False

    def note_update(self) -> None:
        """An optimizer steps. After a pass under `no_sync`, as in local SGD, the replicas then drift apart."""
        self._has_updated_alone |= not all(wrapper.require_forward_param_sync for wrapper in self._wrappers.values())

    def buffer_syncs(self) -> dict[str, bool]:
        """Whether the next forward pass broadcasts rank 0's buffers. After one without gradients, it does not."""
        return {name: bool(wrapper.require_forward_param_sync) for name, wrapper in self._wrappers.items()}

    def set_buffer_syncs(self, syncs: Mapping[str, bool]) -> None:
        for name in syncs.keys() & self._wrappers.keys():
            self._wrappers[name].require_forward_param_sync = syncs[name]

    def are_alike(self, name: str) -> bool:
        """Only a guess, which spares snapshots some work. Checksums decide."""
        return not self._has_updated_alone and name not in self.unlike

    def addresses(self) -> dict[int, str]:
        """Where the parameters lie that should be equal on all ranks, and what all ranks call them."""
        return {
            parameter.data_ptr(): f"{owner}/{name}"
            for owner, wrapper in self._wrappers.items()
            # A communication hook may let the replicas drift apart, as local SGD does.
            if wrapper.process_group.size() == self._world_size and not getattr(wrapper, "_comm_hooks", None)
            for name, parameter in wrapper.module.named_parameters()
            if parameter.requires_grad and name not in wrapper.parameters_to_ignore
        }

    def gradient_orders(self) -> dict[str, list[int]]:
        """A collective call, if the buckets are due to be laid out again."""
        for name, wrapper in self._wrappers.items():
            if name not in self._orders and _can_replay(wrapper) and _settle(wrapper):
                index_of = {id(parameter): index for index, parameter in enumerate(_reduced_parameters(wrapper))}
                buckets = wrapper.reducer._get_zeros_like_grad_buckets()
                order = [index_of.get(id(parameter), -1) for bucket in buckets for parameter in bucket.parameters()]
                self._orders[name] = order
        return self._orders

    def replay(self, orders: Mapping[str, list[int]]) -> None:
        """A collective call, which all-reduces one set of zeros."""
        for name, wrapper in self._wrappers.items():
            if name in orders and _can_replay(wrapper) and not _settle(wrapper):
                count = len(_reduced_parameters(wrapper))
                if sorted(orders[name]) == list(range(count)):  # unless other parameters are frozen now
                    _play(wrapper, orders[name])


def find_wrappers(state: Mapping[str, Stateful]) -> dict[str, DistributedDataParallel]:
    found: dict[str, DistributedDataParallel] = {}
    modules = {name: holder for name, holder in sorted(state.items()) if isinstance(holder, torch.nn.Module)}
    for name, module in modules.items():
        inside = [each for each in module.modules() if isinstance(each, DistributedDataParallel)]
        found.update({f"{name}/{index}": wrapper for index, wrapper in enumerate(inside)})
    is_sharded = any(isinstance(each, DTensor) for module in modules.values() for each in module.parameters())
    if modules and not found and not is_sharded:
        # Scripts often hand over `ddp.module`, or a part of it, which has no reference to its wrapper.
        wrappers = instances_of(DistributedDataParallel)
        for name, module in modules.items():
            own = set(module.parameters())
            around = [each for each in wrappers if hasattr(each, "module") and not own.isdisjoint(each.parameters())]
            if len(around) == 1:
                found[f"{name}/0"] = around[0]
    return found


def _can_replay(wrapper: Any) -> bool:
    if wrapper.static_graph or wrapper.find_unused_parameters or getattr(wrapper, "_use_python_reducer", False):
        return False
    reducer = getattr(wrapper, "reducer", None)
    return hasattr(wrapper, "_build_params_for_reducer") and all(hasattr(reducer, name) for name in _REDUCER_METHODS)


def _settle(wrapper: Any) -> bool:
    """Do now what the next forward pass would do first. Return whether the buckets have their final layout."""
    if wrapper.reducer._rebuild_buckets():
        wrapper._has_rebuilt_buckets = True
    return bool(wrapper._has_rebuilt_buckets)


def _reduced_parameters(wrapper: Any) -> list[torch.Tensor]:
    parameters, _ = wrapper._build_params_for_reducer()
    return list(parameters)


def _play(wrapper: Any, order: list[int]) -> None:
    def announce_gradients(_: torch.Tensor) -> None:
        for index in order:
            wrapper.reducer._autograd_hook(index)

    parameters, sparse = wrapper._build_params_for_reducer()
    kept = [parameter.grad for parameter in parameters]
    for parameter, is_sparse in zip(parameters, sparse, strict=True):
        zeros = torch.zeros_like(parameter)
        parameter.grad = zeros.to_sparse(1) if is_sparse else zeros
    wrapper.reducer.prepare_for_forward()
    wrapper.reducer.prepare_for_backward([])
    with torch.enable_grad():  # the reducer finishes its work at the end of a backward pass, so there must be one
        trigger = torch.zeros((), requires_grad=True, device=parameters[0].device)
        trigger.register_hook(announce_gradients)
        trigger.clone().backward()
    for parameter, gradient in zip(parameters, kept, strict=True):
        parameter.grad = gradient
    _settle(wrapper)
