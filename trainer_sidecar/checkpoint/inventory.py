"""Finds the modules, optimizers and tensors that the objects of a training's state hold, however they wrap them.

`take_inventory` walks attributes, containers and closures, within limits on depth and size, and avoids running the
objects' own code. `WeightFilter` uses it to tell weights from other saved tensors, because the world size may change
only if the ranks' weights are equal or are DTensors.
"""

from __future__ import annotations

import functools
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainer_sidecar.checkpoint.state_dicts import PackedState, Stateful, TensorRecord
from trainer_sidecar.errors import RestoreError

_MAX_DEPTH = 6
_MAX_ITEMS = 20_000  # a longer container is data
_MAX_OBJECTS = 100_000
_LEAVES = (type, types.ModuleType, str, bytes, int, float, type(None), torch.utils.data.DataLoader)
_MODULE_INTERNALS = frozenset(vars(Module()))


@dataclass
class Inventory:
    """What was found, each by its dotted path from the state, such as `trainer.model`."""

    modules: dict[str, Module] = field(default_factory=dict)  # not their submodules
    optimizers: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # outside of modules and optimizers
    others: dict[str, Any] = field(default_factory=dict)  # anything else that has a `state_dict`

    def parameters(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = [each for module in self.modules.values() for each in module.parameters()]
        found += (each for optimizer in self.optimizers.values() for each in parameters_of(optimizer))
        return found + [each for each in self.tensors.values() if each.requires_grad]


def take_inventory(state: Mapping[str, object]) -> Inventory:
    found = Inventory()
    seen: dict[int, object] = {}
    queue: deque[tuple[str, Any, int]] = deque((name, state[name], 0) for name in sorted(state))
    while queue and len(seen) < _MAX_OBJECTS:
        name, value, depth = queue.popleft()
        kind = type(value)  # `isinstance` would run a proxy's code
        if issubclass(kind, _LEAVES) or id(value) in seen:
            continue
        seen[id(value)] = value
        for base, place in ((torch.Tensor, found.tensors), (Module, found.modules), (Optimizer, found.optimizers)):
            if issubclass(kind, base):
                place[name] = value
                break
        else:
            if hasattr(kind, "state_dict"):
                found.others[name] = value
        if depth < _MAX_DEPTH and not issubclass(kind, torch.Tensor) and not has_torch_state_dict(value):
            queue += ((f"{name}.{key}", each, depth + 1) for key, each in _children(value))
    return found


def has_torch_state_dict(stateful: object) -> bool:
    """Whether `stateful` uses torch's own `state_dict`, which saves no other object that it refers to."""
    kind: Any = type(stateful)
    if issubclass(kind, Module):
        has_more = kind.get_extra_state is not Module.get_extra_state or "state_dict" in vars(stateful)
        return kind.state_dict is Module.state_dict and not has_more
    return issubclass(kind, LRScheduler) or kind.__module__.startswith(("torch.optim.", "torch.amp."))


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def is_instance_named(value: object, package: str, *names: str) -> bool:
    """Like `isinstance`, for the classes `names` of a `package` that need not be installed."""
    return any(kind.__name__ in names and kind.__module__.startswith(package) for kind in type(value).__mro__)


def captured_variables(function: object) -> Iterator[tuple[str, Any]]:
    """Yield the names and values that `function` has bound, or reads from its closure and its module."""
    if isinstance(function, functools.partial):
        yield from ((str(index), each) for index, each in enumerate(function.args))
        yield from function.keywords.items()
        function = function.func
    if isinstance(function, types.MethodType):
        yield "self", function.__self__
        function = function.__func__
    if isinstance(function, types.FunctionType):
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        yield from zip(
            reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
        )
        yield from ((name, function.__globals__[name]) for name in code.co_names if name in function.__globals__)


def _children(value: Any) -> Iterable[tuple[object, object]]:
    """Return the items, attributes or captured variables of `value`, each with its key."""
    kind = type(value)
    if issubclass(kind, (dict, list, tuple, deque)):
        if len(value) > _MAX_ITEMS:
            return ()
        pairs = list(dict.items(value) if issubclass(kind, dict) else enumerate(value))
        return [(key if isinstance(key, (str, int)) else index, each) for index, (key, each) in enumerate(pairs)]
    if issubclass(kind, (types.FunctionType, types.MethodType, functools.partial)):
        return captured_variables(value)
    parts = dict(vars(value)) if kind.__dictoffset__ else {}
    for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
        slots = (name for name, each in vars(base).items() if isinstance(each, types.MemberDescriptorType))
        parts.update({name: getattr(value, name, None) for name in slots})
    if issubclass(kind, Optimizer):
        parts = {
            key: each for key, each in parts.items() if key not in ("state", "param_groups") and "_hooks" not in key
        }
    elif issubclass(kind, Module):
        parts = {key: each for key, each in parts.items() if key not in _MODULE_INTERNALS}
    parts |= {key: each for key, each in vars(kind).items() if issubclass(type(each), torch.Tensor)}
    return [*parts.items(), *captured_variables(getattr(kind, "state_dict", None))]


class WeightFilter:
    """Picks the weights and their optimizer state out of saved tensors.

    Buffers, such as BatchNorm's statistics, are left out, as is whatever else a rank keeps for itself.
    """

    def __init__(self, state: Mapping[str, Stateful]) -> None:
        self._state = state
        self._shapes: dict[str, set[tuple[int, ...]]] = {}
        self._buffers: dict[str, set[str]] = {}
        self._with_optimizers: set[str] = set()
        for name, stateful in state.items():
            held = take_inventory({name: stateful})
            parameters = (each for each in held.parameters() if not torch.nn.parameter.is_lazy(each))
            self._shapes[name] = {tuple(each.shape) for each in parameters}
            modules = [each for module in held.modules.values() for each in module.modules()]
            self._buffers[name] = {key for each in modules for key, _ in each._buffers.items()} | {"_extra_state"}
            self._buffers[name] -= {key for each in modules for key, _ in each._parameters.items()}
            if held.optimizers:
                self._with_optimizers.add(name)

    def weights_in(self, packed_by_name: Mapping[str, PackedState]) -> Iterator[tuple[str, TensorRecord]]:
        """Yield the record of each weight, with the name that the script knows it by."""
        for name, packed in packed_by_name.items():
            for record in packed["tensors"] if name in self._state else ():
                if self._is_weight(name, record):
                    yield ".".join(map(str, (name, *record["place"]))), record

    def _is_weight(self, name: str, record: TensorRecord) -> bool:
        if any(str(part).rpartition(".")[2] in self._buffers[name] for part in record["place"]):
            return False
        if isinstance(self._state[name], (torch.nn.Module, torch.optim.Optimizer)):
            return True
        is_encoded = name in self._with_optimizers and str(record["place"][:1]).startswith("('#")
        return is_encoded or (record["shape"] in self._shapes[name] and "float" in record["dtype"])


def sums_gradients(modules: Iterable[torch.nn.Module]) -> bool:
    """Whether FSDP2 sums gradients instead of averaging them, as torch 2.8's does over gloo.

    The world size then scales the learning rate, and so must not change.
    """
    if torch.__version__ >= "2.9":
        return False
    sharded = (each for outer in modules for each in outer.modules() if is_instance_named(each, "torch", "FSDPModule"))
    return any(weight.device.type == "cpu" for each in sharded for weight in each.parameters())


def resize_error(source: object, weight: str, saved_size: int, size: int) -> RestoreError:
    """Return the error for a restore at another world size, where `weight` differs between the saved ranks."""
    return RestoreError(
        f"{source} is of {saved_size} ranks that each have their own {weight}, so going on with {size} would drop some "
        f"of them, or give a rank another's. Run it on {saved_size} ranks, without an elasticPolicy. Only weights and "
        "optimizer state that are equal on all ranks, or are DTensors on all of them, can change size"
    )
