"""Works out the effect of a hyperparameter that the user has edited between two starts.

Loading overwrites the script's values with the checkpoint's. So each start records what the script set before loading,
and the next start does a three-way merge of the old script's values, the new script's and the saved ones. A value that
the user did not edit stays as the run left it. Where a scheduler derives values from an edited one, the scheduler is
stepped from the start with the new settings. `schedules` decides when all this happens.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainer_sidecar.checkpoint.inventory import captured_variables

Key = tuple[str, str]  # an owner's name, such as "optimizer.param_groups[0]", and a key or an attribute of it
Values = dict[Key, Any]

_SCALARS = frozenset((bool, int, float, str, type(None)))
_CONTAINERS = (list, tuple, dict, collections.Counter)
_NOT_PLAIN = object()
_SCHEDULED = frozenset(("lr", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"))
DERIVED = frozenset(("last_epoch", "_step_count", "_last_lr", "base_lrs"))  # the attributes that a scheduler computes
_NEED_MORE_STATE = ("amsgrad", "centered", "momentum")  # turning one on needs new optimizer state
_CODE_SUFFIX = " (code)"  # marks an owner whose values are compared but can't be written
_TIMESTAMPS_FROM = 1e8  # a larger float is taken for a timestamp


class Outdated(float):
    """Marks a saved value that the run derived from an edited one. Arithmetic on it gives an `Outdated` too.

    A script that computes the value afresh in each step replaces it before the next update. If the mark is still there
    at that update, the right value can't be known, and the run is refused.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float.__float__(self),)


def _propagating(name: str) -> Any:
    def operate(self: float, other: Any) -> Any:
        result = getattr(float, name)(self, other)
        return Outdated(result) if type(result) is float else result

    return operate


for _operation in ("add", "sub", "mul", "truediv", "pow"):
    for _name in (f"__{_operation}__", f"__r{_operation}__"):
        setattr(Outdated, _name, _propagating(_name))


@dataclass
class MergeResult:
    """The values to assign, and the keys that both the user and the run have changed."""

    writes: Values = field(default_factory=dict)
    conflicts: list[Key] = field(default_factory=list)


def merge(old: Values, new: Values, saved: Values) -> MergeResult:
    """Merge three ways. `old` and `new` are what each script would have by now, and `saved` what the run has."""
    merged = MergeResult()
    for key, value in new.items():
        if key[0].endswith(_CODE_SUFFIX) or (key in old and same(old[key], value)):
            continue
        if key not in saved or (key in old and same(saved[key], old[key])) or same(saved[key], value):
            merged.writes[key] = value
        elif key in old:
            merged.conflicts.append(key)
    return merged


def changed(before: Values, now: Values) -> list[Key]:
    """Return the keys that both have, with different values."""
    return [key for key, value in now.items() if key in before and not same(before[key], value)]


def describe(keys: list[Key], before: Values, now: Values) -> str:
    """Describe the changes for the user, once for all groups, and without those that follow from another."""
    has_base = {owner for owner, name in keys if name == "initial_lr"}
    causes = [key for key in keys if key[1] not in DERIVED and not (key[1] == "lr" and key[0] in has_base)] or keys
    descriptions: dict[tuple[str, str], str] = {}
    for owner, name in causes:
        change = f"from {before[owner, name]!r:.80} to {now[owner, name]!r:.80}"
        descriptions.setdefault(
            (name, change), f"{'lr' if name == 'initial_lr' else name} of {owner.removesuffix(_CODE_SUFFIX)} {change}"
        )
    return ", ".join(descriptions.values())


def same(one: Any, other: Any) -> bool:
    """Like `==`, except that NaN equals NaN."""
    return bool(one == other) or repr(one) == repr(other)


def plain_values(owner: str, source: Mapping[Any, Any], reads_tensors: bool = True) -> Values:
    """Return copies of those values of `source` that are plain data. Reading a tensor may wait for its device."""
    values = (
        (key, _plain_copy(value, reads_tensors))
        for key, value in source.items()
        if key not in ("params", "param_names")
    )
    return {(owner, key): value for key, value in values if value is not _NOT_PLAIN and type(key) is str}


def assign(target: dict[Any, Any], name: str, value: Any) -> None:
    """Set `target[name]`. A tensor is filled in place, since a CUDA graph may have captured it."""
    old = target.get(name)
    if isinstance(old, torch.Tensor):
        old.detach().fill_(value)
    elif type(old) is list and any(isinstance(each, torch.Tensor) for each in old):
        target[name] = [
            torch.full_like(a, b) if isinstance(a, torch.Tensor) else b for a, b in zip(old, value, strict=True)
        ]
    else:
        target[name] = value if isinstance(value, Outdated) else copy.deepcopy(value)


class OptimizerSchedule:
    """An optimizer's parameter groups and the schedulers that act on them, read and written as `Values`."""

    def __init__(self, name: str, optimizer: Any) -> None:
        self.name, self.optimizer = name, optimizer
        self.schedulers: dict[str, Any] = {}  # without those nested in another

    def groups(self) -> dict[str, dict[str, Any]]:
        return {f"{self.name}.param_groups[{index}]": group for index, group in enumerate(self.optimizer.param_groups)}

    def read(self) -> Values:
        values: Values = {}
        for owner, source in self._owners().items():
            values |= plain_values(owner, source)
        return values

    def read_code(self) -> Values:
        """Return what shapes the schedule but is in no `state_dict`: classes, and the numbers in `lr_lambdas`."""
        values: Values = {}
        for name, outermost in self.schedulers.items():
            for owner, scheduler in nested_schedulers(name, outermost):
                values[owner + _CODE_SUFFIX, "class"] = type(scheduler).__name__
                for index, function in enumerate(getattr(scheduler, "lr_lambdas", ())):
                    values |= plain_values(
                        f"{owner}.lr_lambdas[{index}]{_CODE_SUFFIX}", _numbers_used_by(function), False
                    )
        return values

    def write(self, values: Values) -> None:
        owners = self._owners()
        for (owner, name), value in values.items():
            if owner in owners:
                assign(owners[owner], name, value)

    def apply_changes(self, before: Values, now: Values) -> MergeResult:
        """Apply the script's edits from `before` to `now` to the loaded objects. On any conflict, write nothing."""
        keys, saved, groups = changed(before, now), self.read(), self.groups()
        old, new = before, now
        is_scheduled = any(
            key[0] not in groups or key[1] in _SCHEDULED or not same(saved.get(key), before[key]) for key in keys
        )
        if is_scheduled and self.schedulers and all(map(_can_replay, self.schedulers.values())):
            try:
                old, new = self._replay_both(before, now, saved)
            except Exception:  # such as a schedule that now ends before this step
                return MergeResult(conflicts=keys)
            finally:
                self.write(saved)
        merged = merge(old, new, saved)
        if old is before:
            merged.conflicts = [key for key in merged.conflicts if key[1] != "_last_lr"]
            if (
                any(owner not in groups and name != "_last_lr" for owner, name in keys)
                and not self._is_driven_by_metric()
            ):
                merged.conflicts += [(owner, "lr") for owner in groups]  # the rate comes from the old schedule
        settable = [key for key in merged.conflicts if key[0] in groups and type(groups[key[0]].get(key[1])) is float]
        merged.writes |= {key: Outdated(saved[key]) for key in settable}
        merged.conflicts = [key for key in merged.conflicts if key not in settable]
        merged.conflicts += [key for key in keys if self._needs_more_state(key, before, now)]
        if not merged.conflicts:
            self.write(merged.writes)
            self._move_step_counts(merged.writes)
        return merged

    def is_outdated(self) -> bool:
        return any(type(value) is Outdated for group in self.optimizer.param_groups for value in group.values())

    def _owners(self) -> dict[str, dict[str, Any]]:
        owners = self.groups()
        for name, scheduler in self.schedulers.items():
            owners |= attributes_of(name, scheduler)
        return owners

    def _replay_both(self, before: Values, now: Values, saved: Values) -> tuple[Values, Values]:
        """Return the values that the schedulers reach at their saved step, from the old start and from the new."""
        counts = [_steps_taken(name, saved) - _steps_taken(name, before) for name in self.schedulers]
        if any(
            owner.endswith(_CODE_SUFFIX) for owner, _ in changed(before, now)
        ):  # so the old schedule can't be replayed
            rates = [saved[owner, "lr"] for owner in self.groups()]
            if not any(saved.get((name, "_last_lr")) == rates for name in self.schedulers):
                raise ValueError("something else has set the rate")
            scheduled = {key: value for key, value in saved.items() if key[0] not in self.groups() or key[1] == "lr"}
            return before | scheduled, self._replay(now, counts, in_turn=False)
        old = self._replay(before, counts, in_turn=False)
        in_turn = len(counts) > 1 and any(name == "lr" for _, name in changed(old, saved))
        return self._replay(before, counts, in_turn) if in_turn else old, self._replay(now, counts, in_turn)

    def _replay(self, start: Values, counts: list[int], in_turn: bool) -> Values:
        """Step each scheduler its `counts` times from `start`: side by side, or with `in_turn` one after another."""
        self.write(start)
        schedulers = list(zip(self.schedulers.values(), counts, strict=True))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that the optimizer has not stepped
            for together in (
                [[each] for each in sorted(schedulers, key=lambda each: each[1])] if in_turn else [schedulers]
            ):
                for number in range(max(count for _, count in together)):
                    for scheduler, count in together:
                        if number < count:
                            scheduler.step()
        return {key: value for key, value in self.read().items() if key in start}

    def _is_driven_by_metric(self) -> bool:
        """ReduceLROnPlateau's settings affect only future rates, so editing them leaves the current rate valid."""
        return all(isinstance(each, ReduceLROnPlateau) for each in self.schedulers.values())

    def _needs_more_state(self, key: Key, before: Values, now: Values) -> bool:
        is_turned_on = key[1] in _NEED_MORE_STATE and not before.get(key) and bool(now.get(key))
        return is_turned_on and bool(self.optimizer.state) and not isinstance(self.optimizer, torch.optim.SGD)

    def _move_step_counts(self, writes: Values) -> None:
        """An optimizer that is now `fused` or `capturable` needs its step counts on the parameters' device."""
        for owner, group in self.groups().items():
            if writes.get((owner, "fused")) or writes.get((owner, "capturable")):
                for parameter in group["params"]:
                    if torch.is_tensor((state := self.optimizer.state.get(parameter, {})).get("step")):
                        state["step"] = state["step"].to(parameter.device, torch.float32)


def nested_schedulers(name: str, scheduler: Any) -> Iterator[tuple[str, Any]]:
    """Yield `scheduler` and those inside it, as in SequentialLR, with their names."""
    yield name, scheduler
    for index, child in enumerate(getattr(scheduler, "_schedulers", ())):
        yield from nested_schedulers(f"{name}._schedulers[{index}]", child)


def attributes_of(name: str, outermost: Any) -> dict[str, dict[str, Any]]:
    """Return the `__dict__` of each nested scheduler and of its `lr_lambdas`, by owner."""
    found = {}
    for owner, scheduler in nested_schedulers(name, outermost):
        found[owner] = vars(scheduler)
        for index, function in enumerate(getattr(scheduler, "lr_lambdas", ())):
            if attributes := getattr(function, "__dict__", None):
                found[f"{owner}.lr_lambdas[{index}]"] = attributes
    return found


def arguments_of(name: str, holder: object) -> Values:
    """Return the float arguments that an object such as an average was created with, or a GradScaler's settings.

    Other values are left out: a seed, an id or a time may differ from start to start and still be state.
    """
    attributes = getattr(holder, "__dict__", {})
    if isinstance(holder, torch.amp.GradScaler):
        names = {"_growth_factor", "_backoff_factor", "_growth_interval"}
        return {(name, key): value for key, value in attributes.items() if key in names}
    with contextlib.suppress(TypeError, ValueError):
        names = set(inspect.signature(type(holder)).parameters)
        fractions = {
            key: value for key, value in attributes.items() if type(value) is float and abs(value) < _TIMESTAMPS_FROM
        }
        return {(name, key): value for key, value in fractions.items() if key.lstrip("_") in names}
    return {}


def _can_replay(scheduler: object) -> bool:
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def _steps_taken(name: str, values: Values) -> int:
    """Return a scheduler's `last_epoch`. A ChainedScheduler has none, so its first child's is used."""
    while (name, "last_epoch") not in values and any(owner.startswith(f"{name}.") for owner, _ in values):
        name += "._schedulers[0]"
    return int(values[name, "last_epoch"])


def _numbers_used_by(function: Any) -> dict[str, Any]:
    variables = dict(captured_variables(function))
    code = getattr(getattr(function, "func", function), "__code__", None)
    numbers = {name: value for name, value in variables.items() if type(value) in (int, float)}
    if code is not None:
        numbers["constants"] = [each for each in code.co_consts if type(each) in (int, float)]
        for name, value in variables.items():  # as in `arguments.warmup` and `settings["warmup"]`
            fields = value if type(value) is dict else {} if inspect.ismodule(value) else getattr(value, "__dict__", {})
            used = (key for key in (*code.co_names, *code.co_consts) if type(key) is str)
            numbers |= {f"{name}.{key}": fields[key] for key in used if type(fields.get(key)) in (int, float)}
    return numbers


def _plain_copy(value: Any, reads_tensors: bool) -> Any:
    kind = type(value)
    if kind in _SCALARS or (kind.__module__ == "numpy" and kind.__name__.startswith(("float", "int"))):
        return value
    if kind is torch.Tensor and reads_tensors and value.numel() == 1:
        return value.item()
    if kind not in _CONTAINERS:
        return _NOT_PLAIN
    is_mapping = isinstance(value, dict)
    items = [_plain_copy(each, reads_tensors) for each in (value.values() if is_mapping else value)]
    keys = [_plain_copy(each, False) for each in value] if is_mapping else []
    if any(each is _NOT_PLAIN for each in (*keys, *items)):
        return _NOT_PLAIN
    return kind(dict(zip(keys, items, strict=True)) if is_mapping else items)
