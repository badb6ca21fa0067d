"""Restores the changes that a run makes to its objects' structure, which no `state_dict` brings back.

A restarted script builds its modules and optimizers as they were at step 0. Meanwhile the run may have replaced a
buffer (`TensorShapes`), frozen a layer (`ModuleFlags`) or added a parameter group (`AddedParamGroups`). An optimizer
may also train tensors that no module in `state` has (`UnownedParameters`).
"""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from trainer_sidecar.checkpoint import state_dicts
from trainer_sidecar.checkpoint.state_dicts import PackedState
from trainer_sidecar.training.state import hyperparameters
from trainer_sidecar.training.state.schedules import cannot_apply
from trainer_sidecar.training.state.unsaved import StateError

_WRAPPER_PREFIXES = re.compile(r"_checkpoint_wrapped_module\.|_fsdp_wrapped_module\.")  # which a state_dict leaves out
_REMEDY = "so a restart could not load it. Do that before entering Training, or use a new Training from here on"


class TensorShapes:
    """Gives the modules' tensors their saved shapes and dtypes before loading.

    That is done only if `digests` shows that the script creates the same tensors as the saved run did. Otherwise the
    user has edited the model, and the script's shapes stand.
    """

    def __init__(self, modules: Mapping[str, Module]) -> None:
        self._modules = {name: module for name, module in modules.items() if not _has_fsdp1(module)}
        self._names = {name: _parameter_names(module) for name, module in self._modules.items()}
        self.digests = {name: _digest(module) for name, module in self._modules.items()}
        self._undo: list[Callable[[], object]] = []

    def check(self) -> None:
        """Raise StateError if a module has gained or lost parameters, unless it has its own way to load them."""
        for name, module in self._modules.items():
            decides_itself = type(module).load_state_dict is not Module.load_state_dict or _has_fsdp1(module)
            if not decides_itself and (differing := self._names[name] ^ _parameter_names(module)):
                raise StateError(f"state[{name!r}] has gained or lost the parameter {min(differing)!r}, {_REMEDY}")

    def prepare(self, digests: Mapping[str, str], entries: Mapping[str, PackedState]) -> None:
        """Reallocate the tensors that differ from their saved records, after undoing any earlier call."""
        self.undo()
        for name, module in self._modules.items():
            # A hook may rename or convert what is saved.
            has_hooks = any(
                each._state_dict_hooks or type(each).state_dict is not Module.state_dict for each in module.modules()
            )
            if name in entries and digests.get(name) == self.digests[name] and not has_hooks:
                owners = dict(module.named_modules(remove_duplicate=False))
                for record in entries[name]["tensors"]:
                    if len(record["place"]) == 1 and record["shard_dims"] is None:
                        path, _, key = str(record["place"][0]).rpartition(".")
                        if (owner := owners.get(path)) is not None:
                            self._match_saved_tensor(owner, key, record)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _match_saved_tensor(self, owner: Module, key: str, record: state_dicts.TensorRecord) -> None:
        shape, dtype = record["shape"], getattr(torch, record["dtype"])
        if isinstance(owner, torch.jit.ScriptModule):
            return
        old = owner._parameters.get(key, owner._buffers.get(key))
        if old is None:
            if key in owner._buffers or (_has_default_state_dict(owner) and not hasattr(owner, key) and key[0] != "#"):
                device = state_dicts.device_for(record["device"], state_dicts.accelerator_of({"": owner}))
                had = key in owner._buffers
                self._undo.append(lambda: owner._buffers.update({key: None}) if had else owner._buffers.pop(key))
                owner._buffers[key] = torch.empty(shape, dtype=dtype, device=device)
        elif _has_default_state_dict(owner) and _is_plain(old) and (tuple(old.shape), old.dtype) != (shape, dtype):
            self._undo.append(functools.partial(setattr, old, "data", old.data))
            old.data = torch.empty(shape, dtype=dtype, device=old.device)


class ModuleFlags:
    """Saves and restores a loop's changes to `requires_grad` of parameters and to `training` of modules."""

    def __init__(self, modules: Mapping[str, Module]) -> None:
        self._modules = modules
        self._names: list[str] = []
        self._parameters: list[torch.Tensor] = []
        self._submodules: list[Module] = []
        self._start: list[bool] = []
        self.outside_loop: dict[str, bool] | None = None  # the changes of the last loop, until the next begins

    def enter_loop(self, apply: bool) -> None:
        """Record the flags as the loop begins. With `apply`, then make the changes in `outside_loop` again."""
        roots = self._modules.items()
        parameters = {f"{name}/{key}": each for name, root in roots for key, each in root.named_parameters()}
        submodules = {f"{name}:{key}": each for name, root in roots for key, each in root.named_modules()}
        self._names = [*parameters, *submodules]
        self._parameters = [*parameters.values()]
        self._submodules = [*submodules.values()]
        self._start = self._read()
        if apply:
            for name, flag in (self.outside_loop or {}).items():
                if name in parameters:
                    parameters[name].requires_grad = flag
                elif name in submodules:
                    submodules[name].training = flag

    def changes(self) -> dict[str, bool]:
        if self.outside_loop is not None:
            return self.outside_loop
        if (now := self._read()) == self._start:
            return {}
        return {name: flag for name, flag, old in zip(self._names, now, self._start, strict=True) if flag != old}

    def _read(self) -> list[bool]:
        return [each.requires_grad for each in self._parameters] + [each.training for each in self._submodules]


class AddedParamGroups:
    """Saves and restores the parameter groups that a run adds to one optimizer. It wraps `add_param_group`.

    A restart adds them again before loading. A group that was added between loops is then detached until the script
    adds it again, so that the script finds the optimizer as it did the first time.
    """

    def __init__(
        self,
        name: str,
        optimizer: Any,
        parameters: Mapping[str, torch.Tensor],
        warn_of_change: Callable[[str], None],
        reporting_refusal: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._name = name
        self._optimizer = optimizer
        self._parameters = parameters
        self._warn_of_change = warn_of_change
        self._sizes = self._group_sizes()
        self._added: list[dict[str, Any]] = []  # each group's parameter names and values, and if a loop added it
        self._restored: dict[tuple[int, ...], int] = {}  # indices in `_added` by parameter ids, until added again
        self._detached: list[dict[str, Any]] = []
        self._original_add = optimizer.add_param_group
        self._instance_add = vars(optimizer).get("add_param_group")

        def add_param_group(param_group: dict[str, Any]) -> None:
            with reporting_refusal():
                self._add_group(param_group)

        self._patched_add = vars(optimizer)["add_param_group"] = add_param_group
        self.is_in_loop = False
        self.step = 0

    def record(self) -> list[dict[str, Any]]:
        """Return the added groups for `prepare`. Raises StateError if an original group's size has changed."""
        self.reattach()
        sizes, first = self._group_sizes(), len(self._sizes)
        if sizes[:first] != self._sizes:
            raise StateError(f"The parameters in the groups of {self._name} have changed, {_REMEDY}")
        for group in self._optimizer.param_groups[first + len(self._added) :]:
            self._record_group(group, {})
        return self._added

    def prepare(self, added: Sequence[dict[str, Any]]) -> None:
        """Add the saved groups to the optimizer before loading, after undoing any earlier call."""
        self.undo()
        if all(name in self._parameters for group in added for name in group["names"]):
            taken = {id(each) for group in self._optimizer.param_groups for each in group["params"]}
            for group in added:
                parameters = [self._parameters[name] for name in group["names"]]
                if taken.isdisjoint(map(id, parameters)):  # otherwise the script now has it from the start
                    self._restored[tuple(map(id, parameters))] = len(self._added)
                    is_named = "param_names" in self._optimizer.param_groups[0]
                    self._original_add(
                        {"params": [*zip(group["names"], parameters, strict=True)] if is_named else parameters}
                    )
                    self._added.append(group)

    def undo(self) -> None:
        if self._added:
            del self._optimizer.param_groups[len(self._sizes) :]
            if state_dicts.is_zero_optimizer(self._optimizer):
                del self._optimizer.optim.param_groups[len(self._sizes) :]
                self._optimizer._clear_cache()
            self._added, self._restored = [], {}

    def detach_late_groups(self) -> None:
        """After loading, remove the first group that was added outside a loop, and all after it."""
        later = next((index for index, group in enumerate(self._added) if not group["is_in_loop"]), None)
        if later is not None and not state_dicts.is_zero_optimizer(self._optimizer):
            self._detached = self._optimizer.param_groups[len(self._sizes) + later :]
            del self._optimizer.param_groups[len(self._sizes) + later :]

    def reattach(self, up_to: int | None = None) -> None:
        """Give the optimizer its detached groups back: all, or those up to the index `up_to`."""
        groups = self._optimizer.param_groups
        while self._detached and (up_to is None or len(groups) <= up_to):
            groups.append(self._detached.pop(0))

    def close(self) -> None:
        self.reattach()
        if vars(self._optimizer).get("add_param_group") is self._patched_add:
            del vars(self._optimizer)["add_param_group"]
            if self._instance_add:
                vars(self._optimizer)["add_param_group"] = self._instance_add

    def _add_group(self, param_group: dict[str, Any]) -> None:
        """Add a new group. For a restored one, only apply the values that the user has edited."""
        given = param_group["params"]
        if not isinstance(given, (torch.Tensor, set)):
            given = param_group["params"] = list(given)
        parameters = [
            each[1] if isinstance(each, tuple) else each for each in ([given] if torch.is_tensor(given) else given)
        ]
        values = hyperparameters.plain_values(f"a group of {self._name}", self._optimizer.defaults | param_group)
        if (index := self._restored.pop(tuple(map(id, parameters)), None)) is None:
            self.reattach()
            self._original_add(param_group)
            self._record_group(self._optimizer.param_groups[-1], values)
            return
        self.reattach(up_to=len(self._sizes) + index)
        group, before = self._optimizer.param_groups[len(self._sizes) + index], self._added[index]["values"]
        if keys := hyperparameters.changed(before, values):
            change = hyperparameters.describe(keys, before, values)
            merged = hyperparameters.merge(before, values, hyperparameters.plain_values(keys[0][0], group))
            if merged.conflicts or ("initial_lr" in group and (keys[0][0], "lr") in keys):
                raise cannot_apply(change, self.step)
            for (_, name), value in merged.writes.items():
                hyperparameters.assign(group, name, value)
            self._added[index] = self._added[index] | {"values": values}
            self._warn_of_change(change)

    def _record_group(self, group: Mapping[str, Any], values: hyperparameters.Values) -> None:
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        if not all(id(each) in names for each in group["params"]):
            raise StateError(
                f"{self._name} has been given parameters that no module in `state` had at first, {_REMEDY}"
            )
        found = [names[id(each)] for each in group["params"]]
        self._added.append({"names": found, "values": values, "is_in_loop": self.is_in_loop})

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]


class UnownedParameters(Module):
    """Holds tensors that an optimizer trains and no module in `state` has, such as a loss's temperature.

    If one belongs to another of the process's `modules`, that module's buffers are saved with it.
    """

    def __init__(self, parameters: Sequence[Any], modules: Sequence[Module]) -> None:
        super().__init__()
        owners = {id(each): module for module in modules for each in _own_parameters(module)}
        for index, parameter in enumerate(parameters):
            self._parameters[str(index)] = parameter
            if (owner := owners.get(id(parameter))) is not None:
                buffers = dict(owner.named_buffers(recurse=False))
                kept = buffers.keys() - owner._non_persistent_buffers_set
                self._buffers.update({f"{index}-{key}": buffers[key] for key in sorted(kept)})


def _own_parameters(module: Module) -> list[Any]:
    """Works on any module in the process, even one whose `__init__` has not finished."""
    return list(vars(module).get("_parameters", {}).values())


def _has_fsdp1(module: Module) -> bool:
    """FSDP1 replaces its modules' parameters during each pass, so their names and shapes say nothing."""
    return any(type(each).__name__ == "FullyShardedDataParallel" for each in module.modules())


def _parameter_names(module: Module) -> set[str]:
    return {_WRAPPER_PREFIXES.sub("", name) for name, _ in module.named_parameters(remove_duplicate=False)}


def _digest(module: Module) -> str:
    def tensors() -> Iterator[object]:
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            yield name, tensor.dtype, None if is_lazy(tensor) else tuple(tensor.shape)

    return hashlib.sha256(repr([*tensors()]).encode()).hexdigest()[:16]


def _is_plain(tensor: torch.Tensor) -> bool:
    return state_dicts.is_dense_tensor(tensor) and not isinstance(tensor, DTensor)


def _has_default_state_dict(module: Module) -> bool:
    kind = type(module)
    return kind._save_to_state_dict is Module._save_to_state_dict and kind.get_extra_state is Module.get_extra_state
