"""Finds state that no checkpoint would have, so that the run is refused at its start and not at its first fault.

`check_classes` refuses, on entry, objects whose `state_dict` is known to be incomplete. `UnsavedOptimizerCheck`
refuses, after a step, an optimizer whose state is not saved. Both need objects that nothing in `state` refers to, which
`InstanceFinder` gets from the garbage collector, since torch has no registry of them.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainer_sidecar.checkpoint import inventory, state_dicts
from trainer_sidecar.checkpoint.dtensors import local_part
from trainer_sidecar.checkpoint.inventory import Inventory, is_instance_named
from trainer_sidecar.checkpoint.state_dicts import Stateful

_DEEPSPEED_REMEDY = (
    "Put the engine in `state`, and beside it an object whose state_dict returns optimizer.state_dict(), and whose "
    "load_state_dict calls optimizer.load_state_dict([state] * world_size, load_from_fp32_weights=True). Or leave "
    "Training out, and use engine.save_checkpoint"
)


class StateError(Exception):
    """A run of this script could not be resumed exactly."""


def check_classes(state: Mapping[str, Stateful], held: Inventory, engines: Iterable[Any]) -> None:
    """Raise StateError for an object whose `state_dict` is incomplete. `engines` are all DeepSpeed engines."""
    for name, holder in state.items():
        what = f"state[{name!r}] is a {type(holder).__name__}"
        if is_instance_named(holder, "deepspeed.", "ZeROOptimizer", "DeepSpeedZeroOptimizer", "BF16_Optimizer"):
            raise StateError(f"{what}, which can't load what its own state_dict returns. {_DEEPSPEED_REMEDY}")
        parts = (
            [holder, *getattr(holder, "chained_optimizers", ())]
            if is_instance_named(holder, "megatron.", "MegatronOptimizer")
            else []
        )
        if any(is_instance_named(each, "megatron.", "DistributedOptimizer") for each in parts):
            raise StateError(
                f"{what}, whose state_dict has neither the fp32 weights nor the moments. Put it behind an object whose "
                "state_dict has those too, or leave Training out and use Megatron's own checkpoints"
            )
    reached = {id(each) for kind in (held.others, held.optimizers) for each in kind.values()}
    parameters = {id(each) for each in held.parameters()}
    partitioned: set[int] = set()
    for engine in engines:
        if parameters.isdisjoint(map(id, engine.parameters())):
            continue
        if is_instance_named(engine.optimizer, "deepspeed.", "DeepSpeedOptimizer"):
            if id(engine.optimizer) not in reached:
                raise StateError(
                    "The model is in a DeepSpeed engine, whose optimizer keeps the fp32 weights and copies them over "
                    f"the model's in each step. No state_dict in `state` has them. {_DEEPSPEED_REMEDY}"
                )
            partitioned |= {id(each) for each in engine.parameters() if each.requires_grad}
        if engine.lr_scheduler is not None and id(engine.lr_scheduler) not in reached:
            raise StateError("The DeepSpeed engine's scheduler is not in `state`: add engine.lr_scheduler")
    for name, holder in state.items():
        if (
            isinstance(holder, torch.nn.Module)
            and inventory.has_torch_state_dict(holder)
            and _has_only_empty_weights(holder, partitioned)
        ):
            raise StateError(
                f"The trainable parameters of state[{name!r}] are empty, as under ZeRO-3, so its state_dict does not "
                "have the weights. Put it behind an object whose state_dict does"
            )


def _has_only_empty_weights(module: torch.nn.Module, saved_elsewhere: Collection[int]) -> bool:
    if any(is_instance_named(each, "torch.distributed.fsdp", "FullyShardedDataParallel") for each in module.modules()):
        return False
    trained = [each for each in module.parameters() if each.requires_grad and id(each) not in saved_elsewhere]
    return bool(trained) and all(not is_lazy(each) and not each.numel() for each in trained)


class UnsavedOptimizerCheck:
    """Raises StateError after a step in which an optimizer has stepped whose state is not saved.

    An optimizer that lives only within a step, as in meta-learning, has no state to save.
    """

    def __init__(self, state: Mapping[str, Stateful], saved: Iterable[Any]) -> None:
        self._state = state
        self._saved = {id(each): each for each in saved}
        self._earlier: weakref.WeakSet[Any] = weakref.WeakSet()  # the optimizers that existed before this step
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unused: weakref.WeakSet[Any] = weakref.WeakSet()  # those of `_earlier` that have no state yet
        self._copies: dict[str, list[tuple[torch.Tensor, int]]] = {}

    def enter_loop(self, optimizers: Iterable[Any]) -> None:
        self._earlier, self._stepped = weakref.WeakSet(optimizers), weakref.WeakSet()
        others = (each for each in self._earlier if id(each) not in self._saved)
        self._unused = weakref.WeakSet(each for each in others if not vars(each).get("state", True))
        for name, holder in self._state.items():
            if hasattr(holder, "step") and not (
                isinstance(holder, torch.nn.Module) or inventory.has_torch_state_dict(holder)
            ):
                tensors = inventory.take_inventory({name: holder}).tensors.values()
                self._copies[name] = [(each, each._version) for each in tensors if not each.is_inference()]

    def on_optimizer_step(self, optimizer: object) -> None:
        if id(optimizer) not in self._saved:
            self._stepped.add(optimizer)

    def finish_step(self) -> None:
        if self._copies:
            copies, self._copies = self._copies, {}
            for name, tensors in copies.items():
                self._check_copies(name, [tensor for tensor, version in tensors if tensor._version != version])
        if self._unused:  # no hook sees a fully compiled step, but the optimizer then has state
            self._stepped |= [each for each in self._unused if each.state]
            self._unused -= self._stepped
        if self._stepped:
            persistent = [each for each in self._stepped if each in self._earlier]
            self._earlier |= self._stepped
            self._stepped.clear()
            if persistent and (lost := self._not_saved(persistent)):
                count = len(inventory.parameters_of(lost[0]))
                raise StateError(
                    f"An optimizer that is not in `state` has stepped: {type(lost[0]).__name__}, with {count} "
                    "parameters. A restart would lose its state. Make it before entering Training, and put it there"
                )
            self._saved |= {id(each): each for each in persistent}

    def _not_saved(self, optimizers: list[Any]) -> list[Any]:
        """Return those `optimizers` that no object in `state` saves, by calling `state_dict` on the likely ones."""
        wrapped = {id(each.param_groups) for each in self._saved.values()}
        kept = [tensor for each in self._saved.values() for tensor in _state_tensors(each)]
        remaining = [
            each for each in optimizers if not _has_state_among(each, kept, id(each.param_groups) in wrapped, False)
        ]
        holders = [
            each for each in map(state_dicts.unwrap, self._state.values()) if not inventory.has_torch_state_dict(each)
        ]
        wanted = {id(each) for each in remaining}
        holders.sort(
            key=lambda holder: wanted.isdisjoint(map(id, inventory.take_inventory({"": holder}).optimizers.values()))
        )
        for holder in holders:
            if not remaining:
                break
            # If `state_dict` fails, the first save will report that.
            with _recording_state_dict_calls(remaining) as called, contextlib.suppress(Exception):
                given = [tensor for _, tensor in state_dicts.tensors_in(holder.state_dict())]
                called |= {id(each) for each in remaining if _has_state_among(each, given, False, True)}
            wrapped = {id(each.param_groups) for each in remaining if id(each) in called}
            remaining = [
                each
                for each in remaining
                if id(each) not in called and (id(each.param_groups) not in wrapped or _state_tensors(each))
            ]
        return remaining

    def _check_copies(self, name: str, changed: Sequence[torch.Tensor]) -> None:
        """Raise StateError if `state[name]` updates master weights of its own that its `state_dict` lacks."""
        if not changed:
            return
        weights = [
            local_part(each)
            for module in inventory.take_inventory(self._state).modules.values()
            for each in module.parameters()
        ]
        addresses = {each.data_ptr() for each in weights}
        copies = [
            each
            for each in map(local_part, changed)
            if each.data_ptr() not in addresses and _equals_one_of(each, weights)
        ]
        if copies:
            taken: dict[str, torch.Tensor] = {}
            state_dicts.pack(name, state_dicts.unwrap(self._state[name]), taken, avoid_device_reads=True)
            given = [each.numel() for each in taken.values()]
            if not _has_encoded_numbers(self._state[name].state_dict()) and sum(given) < sum(
                each.numel() for each in copies
            ):
                raise StateError(
                    f"state[{name!r}] updates a copy of the weights that its state_dict does not have, so a restart "
                    "would go back to the first weights. Add that copy to its state_dict and load_state_dict"
                )


def _has_encoded_numbers(value: object) -> bool:
    """Whether `value` may hold weights in another form than tensors, such as bytes, lists or arrays."""
    if isinstance(value, Mapping):
        return any(_has_encoded_numbers(each) for key, each in value.items() if key != "param_groups")
    if isinstance(value, (list, tuple)):
        return any(isinstance(each, float) or _has_encoded_numbers(each) for each in value)
    return not isinstance(value, (torch.Tensor, int, float, str, type(None)))


def _state_tensors(optimizer: Any) -> list[torch.Tensor]:
    states = [*getattr(optimizer, "state", {}).values()]
    return [local_part(tensor) for _, tensor in state_dicts.tensors_in(states) if tensor.dim() and tensor.numel()]


def _has_state_among(optimizer: Any, tensors: Sequence[torch.Tensor], if_empty: bool, may_be_copies: bool) -> bool:
    """Whether the optimizer's state tensors are among `tensors`. Return `if_empty` if it has none."""
    if not (own := _state_tensors(optimizer)):
        return if_empty
    tensors = [*map(local_part, tensors)]
    return {*map(id, own)} <= {*map(id, tensors)} or (may_be_copies and _equals_one_of(own[-1], tensors))


def _equals_one_of(tensor: torch.Tensor, others: Iterable[torch.Tensor]) -> bool:
    alike = (each for each in others if each.shape == tensor.shape and each.is_floating_point())
    return any(torch.equal(tensor.detach().to(each), each.detach()) for each in alike)


@contextlib.contextmanager
def _recording_state_dict_calls(optimizers: Sequence[Any]) -> Iterator[set[int]]:
    """Yield a set that collects the ids of those `optimizers` whose `state_dict` is called in the block."""
    called: set[int] = set()

    def recording(optimizer: Any) -> Any:
        method = optimizer.state_dict

        def state_dict(*arguments: Any, **keywords: Any) -> Any:
            called.add(id(optimizer))
            return method(*arguments, **keywords)

        return state_dict

    own = [vars(each).get("state_dict") for each in optimizers]
    for each in optimizers:
        vars(each)["state_dict"] = recording(each)
    try:
        yield called
    finally:
        for each, method in zip(optimizers, own, strict=True):
            del vars(each)["state_dict"]
            if method:
                vars(each)["state_dict"] = method


class InstanceFinder:
    """Finds the process's optimizers, schedulers, GradScalers and DeepSpeed engines.

    A search takes about 50 ms, and less in a warm rank. It is repeated only if the classes' reference counts show that
    there may be a new instance.
    """

    def __init__(self) -> None:
        self._found: list[weakref.ref[Any]] = []
        self._other_references: list[int] = []

    def find(self) -> list[Any]:
        engine = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", Optimizer)
        bases = Optimizer, LRScheduler, torch.amp.GradScaler, engine
        found = [each for reference in self._found if (each := reference()) is not None]
        if _count_other_references(bases, found) != self._other_references:
            found = instances_of(*bases)
            self._found, self._other_references = [*map(weakref.ref, found)], _count_other_references(bases, found)
        return found


def instances_of(*bases: type) -> list[Any]:
    """Return all live instances of `bases` and their subclasses, except those frozen by `gc.freeze`."""
    objects = gc.get_objects()
    return list(itertools.compress(objects, map(set(_with_subclasses(bases)).__contains__, map(type, objects))))


def _count_other_references(bases: tuple[type, ...], found: list[Any]) -> list[int]:
    """Return each class's reference count, less the one reference that each instance in `found` holds."""
    known = [id(type(each)) for each in found]
    return [sys.getrefcount(kind) - known.count(id(kind)) for kind in _with_subclasses(bases)]


def _with_subclasses(bases: tuple[type, ...]) -> list[type]:
    kinds = list(bases)
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return kinds
