"""Rates and other settings across a restart: changed ones, those of objects left out of `state`, those between loops.

Code before and between the loops runs again at each start. Each time it is given the settings that it saw at first,
and the loop that saved then gets back what it had.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from trainer_sidecar.checkpoint.inventory import Inventory
from trainer_sidecar.training.state import hyperparameters
from trainer_sidecar.training.state.hyperparameters import (
    DERIVED,
    Key,
    OptimizerSchedule,
    Outdated,
    Values,
    changed,
    describe,
    same,
)
from trainer_sidecar.training.state.unsaved import StateError

_OWN_SCHEDULER = re.compile(r"Sched|LR")  # as timm's and DeepSpeed's are called, which are no LRScheduler
_ENDS_KEPT = 2  # of the loop that saved, and of the one before


def cannot_follow(change: str, step: int) -> StateError:
    return StateError(
        f"The script changed {change}, and what that comes to at step {step} can't be worked out exactly, since it "
        "depends on what the run has done. Put the old value back, and set the one that you want now after entering "
        "Training. Or start over with a new checkpoint path"
    )


class HyperparameterTracker:
    """`optimizers` are by name. `nearby` are the schedulers and GradScalers of the whole process."""

    def __init__(
        self,
        state: Mapping[str, object],
        held: Inventory,
        optimizers: Mapping[str, Any],
        nearby: Sequence[Any],
        warn: Callable[[str, str], None],
    ) -> None:
        self._warn = warn
        self._named = {id(holder) for holder in state.values()}
        self._schedules = [OptimizerSchedule(name, optimizer) for name, optimizer in optimizers.items()]
        self._left_out: dict[str, Any] = {}  # schedulers that are not themselves in `state`
        self._scalers: list[Any] = []  # the same
        self._scaler_marks: list[object] = []
        self._scaler: Any = None  # the one of them that the loop uses
        self._saved_scaler: dict[str, Any] | None = None
        self._held_scalers = {id(each) for each in held.others.values()}
        self._others = {name: each for name, each in held.others.items() if not self._attach(name, each)}
        self._first: Values = {}  # as the script set them
        self._look_around(nearby)
        self._first = self._read_script()
        self._start: Values = {}  # as the loop began
        self._ends: dict[int, Values] = {}  # by a loop's last step
        self._saved: Mapping[str, Any] = {}  # until the loop that saved is entered
        self._resumed: Values = {}
        self._loaded: set[str] = set()  # of `_left_out`
        self._outdated: dict[
            int, tuple[OptimizerSchedule, StateError, Values]
        ] = {}  # by optimizer, until its next update

    def record(self) -> dict[str, Any]:
        left_out: Values = {}
        for name, scheduler in self._left_out.items():
            for owner, attributes in hyperparameters.attributes_of(name, scheduler).items():
                left_out |= hyperparameters.plain_values(owner, attributes, reads_tensors=False)
        first = self._first
        for _, _, before in self._outdated.values():  # the next start must check it again
            first = first | before
        scaler = self._saved_scaler if self._scaler is None else self._scaler.state_dict()
        record = {"first": first, "start": self._start, "ends": self._ends, "left_out": left_out, "scaler": scaler}
        if self._saved:  # the script is not yet where it saved
            record["resumed"] = self._resumed
            record["left_out"] = self._saved["left_out"] | left_out
            record["first"] = self._saved["first"] | first
        return record

    def resume(self, saved: Mapping[str, Any] | None, step: int) -> None:
        """Call this once `state` is loaded."""
        if saved is None:
            self._warn_of_differences()
            return
        self._saved, self._start, self._saved_scaler = saved, saved["start"], saved["scaler"]
        self._load_left_out(step, are_late=False)
        self._write(saved.get("resumed", {}))
        before = saved["first"]
        writes: Values = {}
        told = []
        for schedule in self._schedules:
            now = {key: value for key, value in self._first.items() if _is_of(schedule, key)}
            old = {key: value for key, value in before.items() if _is_of(schedule, key)}
            keys = changed(old, now)
            merged = schedule.follow(old, now)
            error = cannot_follow(describe(keys, old, now), step)
            if merged.conflicts:
                raise error
            if schedule.is_outdated():
                self._outdated[id(schedule.optimizer)] = schedule, error, old
            writes |= merged.writes
            told += keys
        for name, holder in self._others.items():
            now = {key: value for key, value in self._first.items() if key[0] == name}
            for key in changed(before, now):
                # One that the run changes is state, whatever it began as.
                if any(same(vars(holder).get(key[1]), each[key]) for each in (before, now)):
                    vars(holder)[key[1]] = now[key]
                    told.append(key)
        if told:
            self.tell(describe(told, before, self._first), step)
        self._ends = {last: _overlaid(values, writes) for last, values in saved["ends"].items()}
        self._resumed = self._read()

    def enter_loop(self, last_step: int, step: int, nearby: Sequence[Any]) -> None:
        self._look_around(nearby)
        if not self._saved:
            self._start = self._read()
        elif last_step <= step:
            self._write(self._ends.get(last_step, {}))
            if last_step == step and step in self._ends:
                self._load_left_out(step, are_late=True)
                self._saved = {}
        else:
            self._go_on(step)

    def leave_loop(self, step: int) -> None:
        self._ends = dict([*(self._ends | {step: self._read()}).items()][-_ENDS_KEPT:])

    def objection_to_update(self, optimizer: object) -> StateError | None:
        if self._outdated and (found := self._outdated.get(id(optimizer))):
            if found[0].is_outdated():
                return found[1]
            del self._outdated[id(optimizer)]
        return None

    def finish_step(self) -> None:
        for scaler, mark in zip(self._scalers, self._scaler_marks, strict=True):
            if scaler is not self._scaler and _mark(scaler) != mark:
                if self._scaler is not None:
                    raise StateError("The loop uses several GradScalers that are not in `state`: put them there")
                self._scaler = scaler

    def _go_on(self, step: int) -> None:
        """The loop that saved begins."""
        now, has_made_schedulers = self._read(), not self._loaded.issuperset(self._left_out)
        keys = changed(self._resumed, now)
        new = [key for key in keys if key not in self._start or not same(self._start[key], now[key])]
        if has_made_schedulers or any(name == "last_epoch" for _, name in keys):
            # What the schedulers have made of it meanwhile is of no account.
            groups = {owner for schedule in self._schedules for owner in schedule.groups()}
            new = [
                key
                for key in new
                if key[0] in groups and key[1] != "lr" and same(self._start.get(key), self._resumed[key])
            ]
        self._write({key: self._resumed[key] for key in keys if key not in new})
        if new:
            self.tell(describe(new, self._resumed, now), step)
            self._start = self._start | {key: now[key] for key in new}
        self._load_left_out(step, are_late=True)
        self._saved = {}

    def _load_left_out(self, step: int, are_late: bool) -> None:
        """One that is made after entering is made from restored values, so its schedule can't be gone through again."""
        for name in self._left_out.keys() - self._loaded:
            saved = {key: value for key, value in self._saved["left_out"].items() if _belongs_to(key, name)}
            if are_late:
                before = {key: value for key, value in self._saved["first"].items() if _belongs_to(key, name)}
                fixed = [key for key in changed(before, self._first) if same(saved.get(key), before[key])]
                if fixed := [key for key in fixed if key[1] not in DERIVED]:
                    raise cannot_follow(describe(fixed, before, self._first), step)
            self._write(saved)
            self._loaded.add(name)
        if self._saved_scaler:
            counts = {key: self._saved_scaler[key] for key in ("scale", "_growth_tracker")}
            for scaler in self._scalers:  # any others are idle
                scaler.load_state_dict(scaler.state_dict() | counts)
            self._scaler_marks = [*map(_mark, self._scalers)]

    def _look_around(self, nearby: Sequence[Any]) -> None:
        schedulers = [each for each in nearby if isinstance(each, LRScheduler)]
        known = {id(each) for schedule in self._schedules for each in schedule.schedulers.values()}
        known |= {id(child) for each in schedulers for child in getattr(each, "_schedulers", ())}
        for scheduler in sorted((each for each in schedulers if id(each) not in known), key=_order):
            name = f"the {type(scheduler).__name__}"
            while name in self._left_out:
                name += "'"
            self._attach(name, scheduler)
        self._first = self._read_script(only=self._left_out) | self._first
        scalers = [each for each in nearby if isinstance(each, torch.amp.GradScaler) and each.is_enabled()]
        self._scalers = [each for each in scalers if id(each) not in self._named | self._held_scalers]
        self._scaler_marks = [*map(_mark, self._scalers)]
        if self._scaler is not None:  # the next loop may have another
            self._scaler, self._saved_scaler = None, self._scaler.state_dict()

    def _attach(self, name: str, holder: Any) -> bool:
        """Say whether it is a scheduler of one of the optimizers."""
        if not (isinstance(holder, LRScheduler) or _OWN_SCHEDULER.search(type(holder).__name__)):
            return False
        groups = getattr(getattr(holder, "optimizer", None), "param_groups", None)
        for schedule in self._schedules:
            if groups is schedule.optimizer.param_groups:
                schedule.schedulers[name] = holder
                if id(holder) not in self._named:
                    self._left_out[name] = holder
                return True
        return False

    def _read(self) -> Values:
        return {key: value for schedule in self._schedules for key, value in schedule.read().items()}

    def _read_script(self, only: Iterable[str] | None = None) -> Values:
        if only is not None:
            values = self._read() if only else {}
            return {key: value for key, value in values.items() if any(_belongs_to(key, name) for name in only)}
        values = self._read()
        for schedule in self._schedules:
            values |= schedule.read_code()
        for name, holder in self._others.items():
            values |= hyperparameters.arguments_of(name, holder)
        return values

    def _write(self, values: Values) -> None:
        for schedule in self._schedules:
            schedule.write(values)

    def tell(self, change: str, step: int) -> None:
        self._warn("HyperparameterChanged", f"The script changed {change}. Training goes on with that from step {step}")

    def _warn_of_differences(self) -> None:
        """The checkpoint does not say what its script set, so nothing tells the user's changes from the run's."""
        loaded = self._read()
        cycled = {owner for owner, name in loaded if name == "max_momentum"}
        keys = [key for key in changed(self._first, loaded) if key[1] not in (*DERIVED, "lr") and key[0] not in cycled]
        owners = {name for schedule in self._schedules for name in schedule.groups()}
        if keys := [
            key for key in keys if key[0] in owners or key[1] in ("T_max", "total_steps", "step_size", "gamma")
        ]:
            self._warn(
                "HyperparameterKept",
                f"An earlier release wrote this checkpoint, so its values stand. Loading changed "
                f"{describe(keys, self._first, loaded)}. To have the script's, set them after entering Training",
            )


def _is_of(schedule: OptimizerSchedule, key: Key) -> bool:
    return key[0].startswith(f"{schedule.name}.param_groups[") or any(
        _belongs_to(key, each) for each in schedule.schedulers
    )


def _belongs_to(key: Key, name: str) -> bool:
    return key[0] == name or key[0].startswith((f"{name}.", f"{name} ("))


def _overlaid(values: Values, writes: Values) -> Values:
    return {key: value for key, value in (values | writes).items() if not isinstance(value, Outdated)}


def _order(scheduler: object) -> str:
    """The garbage collector lists objects in no fixed order."""
    settings = hyperparameters.plain_values("", vars(scheduler), reads_tensors=False)
    return repr([type(scheduler).__name__, *(each for each in settings.items() if each[0][1] not in DERIVED)])


def _mark(scaler: Any) -> object:
    """This changes when it is used."""
    return scaler._scale is not None and (scaler._scale._version, scaler._growth_tracker._version)
