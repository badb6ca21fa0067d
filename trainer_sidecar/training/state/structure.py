"""What a run changes about its objects that no `state_dict` brings back: groups of parameters, shapes and flags."""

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
from trainer_sidecar.training.state.schedules import cannot_follow
from trainer_sidecar.training.state.unsaved import StateError

_WRAPPERS = re.compile(r"_checkpoint_wrapped_module\.|_fsdp_wrapped_module\.")  # which a state_dict leaves out
_REMEDY = "so a restart could not load it. Do that before entering Training, or use a new Training from here on"


class TensorShapes:
    """Gives the modules' tensors the shapes and dtypes that the run gave them, unless the script makes others now."""

    def __init__(self, modules: Mapping[str, Module]) -> None:
        self._modules = {name: module for name, module in modules.items() if not _is_flattened(module)}
        self._names = {name: _parameter_names(module) for name, module in self._modules.items()}
        self.digests = {name: _digest(module) for name, module in self._modules.items()}
        self._undo: list[Callable[[], object]] = []

    def check(self) -> None:
        for name, module in self._modules.items():
            is_judge = type(module).load_state_dict is not Module.load_state_dict or _is_flattened(module)
            if not is_judge and (differing := self._names[name] ^ _parameter_names(module)):
                raise StateError(f"state[{name!r}] has gained or lost the parameter {min(differing)!r}, {_REMEDY}")

    def prepare(self, digests: Mapping[str, str], entries: Mapping[str, PackedState]) -> None:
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
                            self._conform(owner, key, record)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _conform(self, owner: Module, key: str, record: state_dicts.TensorRecord) -> None:
        shape, dtype = record["shape"], getattr(torch, record["dtype"])
        if isinstance(owner, torch.jit.ScriptModule):
            return
        old = owner._parameters.get(key, owner._buffers.get(key))
        if old is None:
            if key in owner._buffers or (_saves_as_stock(owner) and not hasattr(owner, key) and key[0] != "#"):
                device = state_dicts.device_for(record["device"], state_dicts.accelerator_of({"": owner}))
                had = key in owner._buffers
                self._undo.append(lambda: owner._buffers.update({key: None}) if had else owner._buffers.pop(key))
                owner._buffers[key] = torch.empty(shape, dtype=dtype, device=device)
        elif _saves_as_stock(owner) and _is_plain(old) and (tuple(old.shape), old.dtype) != (shape, dtype):
            self._undo.append(functools.partial(setattr, old, "data", old.data))
            old.data = torch.empty(shape, dtype=dtype, device=old.device)


class ModuleFlags:
    """Which parameters a loop has frozen or thawed, and which modules it has put into another mode."""

    def __init__(self, modules: Mapping[str, Module]) -> None:
        self._modules = modules
        self._names: list[str] = []
        self._parameters: list[torch.Tensor] = []
        self._parts: list[Module] = []
        self._start: list[bool] = []
        self.held: dict[str, bool] | None = None  # outside the loop

    def enter_loop(self, apply: bool) -> None:
        roots = self._modules.items()
        parameters = {f"{name}/{key}": each for name, root in roots for key, each in root.named_parameters()}
        parts = {f"{name}:{key}": each for name, root in roots for key, each in root.named_modules()}
        self._names, self._parameters, self._parts = [*parameters, *parts], [*parameters.values()], [*parts.values()]
        self._start = self._read()
        if apply:
            for name, flag in (self.held or {}).items():
                if name in parameters:
                    parameters[name].requires_grad = flag
                elif name in parts:
                    parts[name].training = flag

    def changes(self) -> dict[str, bool]:
        if self.held is not None:
            return self.held
        if (now := self._read()) == self._start:
            return {}
        return {name: flag for name, flag, old in zip(self._names, now, self._start, strict=True) if flag != old}

    def _read(self) -> list[bool]:
        return [each.requires_grad for each in self._parameters] + [each.training for each in self._parts]


class AddedParamGroups:
    """The groups that a run adds to one optimizer.

    A restart makes them again before loading. One that was added between loops is then taken out until the script
    comes to add it, so that the script finds the optimizer as it did at first.
    """

    def __init__(
        self,
        name: str,
        optimizer: Any,
        parameters: Mapping[str, torch.Tensor],
        tell: Callable[[str], None],
        refusing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._name, self._optimizer, self._parameters, self._tell = name, optimizer, parameters, tell
        self._sizes = self._count()
        self._added: list[dict[str, Any]] = []  # each with its parameters' names, the values given, and where
        self._restored: dict[tuple[int, ...], int] = {}  # until the script adds them, by their parameters
        self._waiting: list[dict[str, Any]] = []
        self._add = optimizer.add_param_group
        self._own_method = vars(optimizer).get("add_param_group")

        def add_param_group(param_group: dict[str, Any]) -> None:
            with refusing():
                self._add_group(param_group)

        self._method = vars(optimizer)["add_param_group"] = add_param_group
        self.is_in_loop = False
        self.step = 0

    def record(self) -> list[dict[str, Any]]:
        self.put_back()
        sizes, first = self._count(), len(self._sizes)
        if sizes[:first] != self._sizes:
            raise StateError(f"The parameters in the groups of {self._name} have changed, {_REMEDY}")
        for group in self._optimizer.param_groups[first + len(self._added) :]:
            self._note(group, {})
        return self._added

    def prepare(self, added: Sequence[dict[str, Any]]) -> None:
        self.undo()
        if all(name in self._parameters for group in added for name in group["names"]):
            taken = {id(each) for group in self._optimizer.param_groups for each in group["params"]}
            for group in added:
                parameters = [self._parameters[name] for name in group["names"]]
                if taken.isdisjoint(map(id, parameters)):  # or the script now adds it from the start
                    self._restored[tuple(map(id, parameters))] = len(self._added)
                    is_named = "param_names" in self._optimizer.param_groups[0]
                    self._add({"params": [*zip(group["names"], parameters, strict=True)] if is_named else parameters})
                    self._added.append(group)

    def undo(self) -> None:
        if self._added:
            del self._optimizer.param_groups[len(self._sizes) :]
            if state_dicts.is_zero_optimizer(self._optimizer):
                del self._optimizer.optim.param_groups[len(self._sizes) :]
                self._optimizer._clear_cache()
            self._added, self._restored = [], {}

    def take_out(self) -> None:
        later = next((at for at, group in enumerate(self._added) if not group["is_in_loop"]), None)
        if later is not None and not state_dicts.is_zero_optimizer(self._optimizer):
            self._waiting = self._optimizer.param_groups[len(self._sizes) + later :]
            del self._optimizer.param_groups[len(self._sizes) + later :]

    def put_back(self, up_to: int | None = None) -> None:
        groups = self._optimizer.param_groups
        while self._waiting and (up_to is None or len(groups) <= up_to):
            groups.append(self._waiting.pop(0))

    def close(self) -> None:
        self.put_back()
        if vars(self._optimizer).get("add_param_group") is self._method:
            del vars(self._optimizer)["add_param_group"]
            if self._own_method:
                vars(self._optimizer)["add_param_group"] = self._own_method

    def _add_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        if not isinstance(given, (torch.Tensor, set)):
            given = param_group["params"] = list(given)
        parameters = [
            each[1] if isinstance(each, tuple) else each for each in ([given] if torch.is_tensor(given) else given)
        ]
        values = hyperparameters.plain_values(f"a group of {self._name}", self._optimizer.defaults | param_group)
        if (at := self._restored.pop(tuple(map(id, parameters)), None)) is None:
            self.put_back()
            self._add(param_group)
            self._note(self._optimizer.param_groups[-1], values)
            return
        self.put_back(up_to=len(self._sizes) + at)
        group, before = self._optimizer.param_groups[len(self._sizes) + at], self._added[at]["values"]
        if keys := hyperparameters.changed(before, values):
            change = hyperparameters.describe(keys, before, values)
            merged = hyperparameters.merge(before, values, hyperparameters.plain_values(keys[0][0], group))
            if merged.conflicts or ("initial_lr" in group and (keys[0][0], "lr") in keys):
                raise cannot_follow(change, self.step)
            for (_, name), value in merged.writes.items():
                hyperparameters.assign(group, name, value)
            self._added[at] = self._added[at] | {"values": values}
            self._tell(change)

    def _note(self, group: Mapping[str, Any], values: hyperparameters.Values) -> None:
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        if not all(id(each) in names for each in group["params"]):
            raise StateError(f"{self._name} has got parameters that no module in `state` had at first, {_REMEDY}")
        found = [names[id(each)] for each in group["params"]]
        self._added.append({"names": found, "values": values, "is_in_loop": self.is_in_loop})

    def _count(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]


class UnownedParameters(Module):
    """What the optimizers of `state` train and none of its modules has, such as a loss's temperature."""

    def __init__(self, parameters: Sequence[Any], modules: Sequence[Module]) -> None:
        super().__init__()
        owners = {id(each): module for module in modules for each in _own_parameters(module)}
        for at, parameter in enumerate(parameters):
            self._parameters[str(at)] = parameter
            if (owner := owners.get(id(parameter))) is not None:
                buffers = dict(owner.named_buffers(recurse=False))
                kept = buffers.keys() - owner._non_persistent_buffers_set
                self._buffers.update({f"{at}-{key}": buffers[key] for key in sorted(kept)})


def _own_parameters(module: Module) -> list[Any]:
    """Of any module in the process, which may be half made."""
    return list(vars(module).get("_parameters", {}).values())


def _is_flattened(module: Module) -> bool:
    """FSDP1 swaps its modules' parameters as it goes."""
    return any(type(each).__name__ == "FullyShardedDataParallel" for each in module.modules())


def _parameter_names(module: Module) -> set[str]:
    return {_WRAPPERS.sub("", name) for name, _ in module.named_parameters(remove_duplicate=False)}


def _digest(module: Module) -> str:
    def tensors() -> Iterator[object]:
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            yield name, tensor.dtype, None if is_lazy(tensor) else tuple(tensor.shape)

    return hashlib.sha256(repr([*tensors()]).encode()).hexdigest()[:16]


def _is_plain(tensor: torch.Tensor) -> bool:
    return state_dicts.is_dense_tensor(tensor) and not isinstance(tensor, DTensor)


def _saves_as_stock(module: Module) -> bool:
    kind = type(module)
    return kind._save_to_state_dict is Module._save_to_state_dict and kind.get_extra_state is Module.get_extra_state
