"""Saves and restores the state of DistributedDataParallel that is in no `state_dict`.

DDP rebuilds its gradient buckets after its first backward pass, in the order in which the gradients arrived. With three
ranks or more, a gradient's place in its bucket decides the order in which it is summed, so the first step after a
resume would round differently. `DdpWrappers` saves the order, and replays it to the new reducer before that step. DDP
has no public API for either, so the order is not restored where the private methods are missing.

The wrappers also say which parameters should be equal on all ranks, which checkpoints and snapshots store only once.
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
        self.diverged: set[str] = set()  # names in `state` whose tensors a save found to differ between ranks
        self._has_stepped_unsynced = False

    def before_optimizer_step(self) -> None:
        """Remember a step that follows a pass under `no_sync`, as in local SGD: the ranks' weights then diverge."""
        self._has_stepped_unsynced |= not all(wrapper.require_forward_param_sync for wrapper in self._wrappers.values())

    def buffer_syncs(self) -> dict[str, bool]:
        """Return whether each wrapper's next forward pass broadcasts rank 0's buffers.

        It does not after a forward pass without gradients.
        """
        return {name: bool(wrapper.require_forward_param_sync) for name, wrapper in self._wrappers.items()}

    def set_buffer_syncs(self, syncs: Mapping[str, bool]) -> None:
        for name in syncs.keys() & self._wrappers.keys():
            self._wrappers[name].require_forward_param_sync = syncs[name]

    def are_alike(self, name: str) -> bool:
        """Guess whether `state[name]` is equal on all ranks. That only spares snapshots work; checksums decide."""
        return not self._has_stepped_unsynced and name not in self.diverged

    def addresses(self) -> dict[int, str]:
        """Map the address of each parameter that should be equal on all ranks to a name that all ranks share."""
        return {
            parameter.data_ptr(): f"{owner}/{name}"
            for owner, wrapper in self._wrappers.items()
            # A communication hook may let the ranks' weights diverge, as local SGD does.
            if wrapper.process_group.size() == self._world_size and not getattr(wrapper, "_comm_hooks", None)
            for name, parameter in wrapper.module.named_parameters()
            if parameter.requires_grad and name not in wrapper.parameters_to_ignore
        }

    def gradient_orders(self) -> dict[str, list[int]]:
        """Return each wrapper's parameter indices in bucket order. A collective call if buckets are due a rebuild."""
        for name, wrapper in self._wrappers.items():
            if name not in self._orders and _can_replay(wrapper) and _rebuild_buckets_if_due(wrapper):
                index_of = {id(parameter): index for index, parameter in enumerate(_reduced_parameters(wrapper))}
                buckets = wrapper.reducer._get_zeros_like_grad_buckets()
                order = [index_of.get(id(parameter), -1) for bucket in buckets for parameter in bucket.parameters()]
                self._orders[name] = order
        return self._orders

    def replay(self, orders: Mapping[str, list[int]]) -> None:
        """Rebuild the buckets from saved `gradient_orders`. A collective call, which all-reduces one set of zeros."""
        for name, wrapper in self._wrappers.items():
            if name in orders and _can_replay(wrapper) and not _rebuild_buckets_if_due(wrapper):
                count = len(_reduced_parameters(wrapper))
                if sorted(orders[name]) == list(range(count)):  # it differs if other parameters are frozen now
                    _run_fake_backward(wrapper, orders[name])


def find_wrappers(state: Mapping[str, Stateful]) -> dict[str, DistributedDataParallel]:
    """Return the DDP wrappers of the modules in `state`, under names that are the same in every start."""
    found: dict[str, DistributedDataParallel] = {}
    modules = {name: holder for name, holder in sorted(state.items()) if isinstance(holder, torch.nn.Module)}
    for name, module in modules.items():
        inside = [each for each in module.modules() if isinstance(each, DistributedDataParallel)]
        found.update({f"{name}/{index}": wrapper for index, wrapper in enumerate(inside)})
    is_sharded = any(isinstance(each, DTensor) for module in modules.values() for each in module.parameters())
    if modules and not found and not is_sharded:
        # Scripts often pass `ddp.module`, or a part of it. torch keeps no reference from a module to its wrapper, and
        # its registration hooks would have to be installed before the script wraps the model.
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


def _rebuild_buckets_if_due(wrapper: Any) -> bool:
    """Rebuild the buckets now if the next forward pass would. Return whether they have their final layout."""
    if wrapper.reducer._rebuild_buckets():
        wrapper._has_rebuilt_buckets = True
    return bool(wrapper._has_rebuilt_buckets)


def _reduced_parameters(wrapper: Any) -> list[torch.Tensor]:
    parameters, _ = wrapper._build_params_for_reducer()
    return list(parameters)


def _run_fake_backward(wrapper: Any, order: list[int]) -> None:
    """Have the reducer see zero gradients arrive in `order`, and rebuild its buckets from that."""

    def announce_gradients(_: torch.Tensor) -> None:
        for index in order:
            wrapper.reducer._autograd_hook(index)

    parameters, sparse = wrapper._build_params_for_reducer()
    gradients = [parameter.grad for parameter in parameters]
    for parameter, is_sparse in zip(parameters, sparse, strict=True):
        zeros = torch.zeros_like(parameter)
        parameter.grad = zeros.to_sparse(1) if is_sparse else zeros
    wrapper.reducer.prepare_for_forward()
    wrapper.reducer.prepare_for_backward([])
    with torch.enable_grad():  # the reducer finishes its work at the end of a backward pass, so there must be one
        trigger = torch.zeros((), requires_grad=True, device=parameters[0].device)
        trigger.register_hook(announce_gradients)
        trigger.clone().backward()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    _rebuild_buckets_if_due(wrapper)
