"""Carries learning rates and other hyperparameters across a restart.

Three things would otherwise go wrong. The checkpoint would overwrite a value that the user has edited, for which see
`hyperparameters`. A scheduler or GradScaler that is *unlisted*, meaning not in `state`, would start again from step 0.
And the code before and between the loops, which runs again at each start, would change the restored values a second
time. So that code is given the values that it saw the first time, and the saved values are put back when the script
reaches the loop in which they were saved.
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

_SCHEDULER_CLASS_NAME = re.compile(r"Sched|LR")  # timm's and DeepSpeed's are not LRSchedulers
_ENDS_KEPT = 2  # those of the saved loop and of the loop before it


def cannot_apply(change: str, step: int) -> StateError:
    """Return the error for an edit whose effect at `step` can't be known."""
    return StateError(
        f"The script changed {change}, and the effect at step {step} can't be worked out exactly, since it "
        "depends on the steps so far. Put the old value back and set the new one after entering "
        "Training, or start over with a new checkpoint path"
    )


class HyperparameterTracker:
    """Records the hyperparameters on entry and as each loop begins and ends, and restores them from that record.

    `optimizers` are by name. `instances` includes all schedulers and GradScalers of the process.
    """

    def __init__(
        self,
        state: Mapping[str, object],
        held: Inventory,
        optimizers: Mapping[str, Any],
        instances: Sequence[Any],
        warn: Callable[[str, str], None],
    ) -> None:
        self._warn = warn
        self._listed = {id(holder) for holder in state.values()}
        self._schedules = [OptimizerSchedule(name, optimizer) for name, optimizer in optimizers.items()]
        self._unlisted: dict[str, Any] = {}  # schedulers, by name
        self._scalers: list[Any] = []  # the unlisted GradScalers
        self._scaler_marks: list[object] = []
        self._scaler: Any = None  # the one of them that the loop uses
        self._saved_scaler: dict[str, Any] | None = None
        self._held_scalers = {id(each) for each in held.others.values()}
        self._others = {name: each for name, each in held.others.items() if not self._attach_if_scheduler(name, each)}
        self._initial: Values = {}  # as the script set them, before any loading
        self._adopt_unlisted(instances)
        self._initial = self._read_script()
        self._start: Values = {}  # as the loop began
        self._ends: dict[int, Values] = {}  # as recent loops ended, by their last step
        self._saved: Mapping[str, Any] = {}  # the checkpoint's record, until the saved loop begins
        self._resumed: Values = {}  # as loaded, with the user's edits
        self._loaded: set[str] = set()  # the names in `_unlisted` that have been restored
        self._outdated: dict[int, tuple[OptimizerSchedule, StateError, Values]] = {}  # by optimizer id, until it steps

    def record(self) -> dict[str, Any]:
        """Return what `resume` needs, in built-in types."""
        unlisted: Values = {}
        for name, scheduler in self._unlisted.items():
            for owner, attributes in hyperparameters.attributes_of(name, scheduler).items():
                unlisted |= hyperparameters.plain_values(owner, attributes, reads_tensors=False)
        first = self._initial
        for _, _, before in self._outdated.values():  # keep the old values, so the next start checks again
            first = first | before
        scaler = self._saved_scaler if self._scaler is None else self._scaler.state_dict()
        record = {"first": first, "start": self._start, "ends": self._ends, "left_out": unlisted, "scaler": scaler}
        if self._saved:  # the script has not reached the saved loop yet
            record["resumed"] = self._resumed
            record["left_out"] = self._saved["left_out"] | unlisted
            record["first"] = self._saved["first"] | first
        return record

    def resume(self, saved: Mapping[str, Any] | None, step: int) -> None:
        """Apply the user's edits to the loaded objects, or raise StateError. Call this once `state` is loaded."""
        if saved is None:
            self._warn_of_kept_values()
            return
        self._saved, self._start, self._saved_scaler = saved, saved["start"], saved["scaler"]
        self._load_unlisted(step, are_late=False)
        self._write(saved.get("resumed", {}))
        before = saved["first"]
        writes: Values = {}
        applied = []
        for schedule in self._schedules:
            now = {key: value for key, value in self._initial.items() if _is_of(schedule, key)}
            old = {key: value for key, value in before.items() if _is_of(schedule, key)}
            keys = changed(old, now)
            merged = schedule.apply_changes(old, now)
            error = cannot_apply(describe(keys, old, now), step)
            if merged.conflicts:
                raise error
            if schedule.is_outdated():
                self._outdated[id(schedule.optimizer)] = schedule, error, old
            writes |= merged.writes
            applied += keys
        for name, holder in self._others.items():
            now = {key: value for key, value in self._initial.items() if key[0] == name}
            for key in changed(before, now):
                # An attribute that the run has changed is state, and keeps its saved value.
                if any(same(vars(holder).get(key[1]), each[key]) for each in (before, now)):
                    vars(holder)[key[1]] = now[key]
                    applied.append(key)
        if applied:
            self.warn_of_change(describe(applied, before, self._initial), step)
        self._ends = {last: _overlaid(values, writes) for last, values in saved["ends"].items()}
        self._resumed = self._read()

    def enter_loop(self, last_step: int, step: int, instances: Sequence[Any]) -> None:
        """Record the values as a loop begins. After a restart, give a skipped loop the values that it ended with."""
        self._adopt_unlisted(instances)
        if not self._saved:
            self._start = self._read()
        elif last_step <= step:
            self._write(self._ends.get(last_step, {}))
            if last_step == step and step in self._ends:
                self._load_unlisted(step, are_late=True)
                self._saved = {}
        else:
            self._enter_saved_loop(step)

    def leave_loop(self, step: int) -> None:
        self._ends = dict([*(self._ends | {step: self._read()}).items()][-_ENDS_KEPT:])

    def error_before_step(self, optimizer: object) -> StateError | None:
        """Return the error to raise if `optimizer` is about to step with an `Outdated` value."""
        if self._outdated and (found := self._outdated.get(id(optimizer))):
            if found[0].is_outdated():
                return found[1]
            del self._outdated[id(optimizer)]
        return None

    def finish_step(self) -> None:
        """Find out which unlisted GradScaler the loop uses. Raises StateError if it uses several."""
        for scaler, mark in zip(self._scalers, self._scaler_marks, strict=True):
            if scaler is not self._scaler and _usage_mark(scaler) != mark:
                if self._scaler is not None:
                    raise StateError("The loop uses several GradScalers that are not in `state`: put them there")
                self._scaler = scaler

    def _enter_saved_loop(self, step: int) -> None:
        """Undo what the rerun code has done to the restored values, except for values that it newly sets."""
        now, has_made_schedulers = self._read(), not self._loaded.issuperset(self._unlisted)
        keys = changed(self._resumed, now)
        new = [key for key in keys if key not in self._start or not same(self._start[key], now[key])]
        if has_made_schedulers or any(name == "last_epoch" for _, name in keys):
            # Schedulers were created or stepped on the way here, so changes to them and to the rate are no edits.
            groups = {owner for schedule in self._schedules for owner in schedule.groups()}
            new = [
                key
                for key in new
                if key[0] in groups and key[1] != "lr" and same(self._start.get(key), self._resumed[key])
            ]
        self._write({key: self._resumed[key] for key in keys if key not in new})
        if new:
            self.warn_of_change(describe(new, self._resumed, now), step)
            self._start = self._start | {key: now[key] for key in new}
        self._load_unlisted(step, are_late=True)
        self._saved = {}

    def _load_unlisted(self, step: int, are_late: bool) -> None:
        """Restore the unlisted schedulers and GradScalers.

        Those that `are_late` were created after entering Training, from restored values. Their schedules can't be
        replayed, so editing one of their settings raises StateError.
        """
        for name in self._unlisted.keys() - self._loaded:
            saved = {key: value for key, value in self._saved["left_out"].items() if _belongs_to(key, name)}
            if are_late:
                before = {key: value for key, value in self._saved["first"].items() if _belongs_to(key, name)}
                fixed = [key for key in changed(before, self._initial) if same(saved.get(key), before[key])]
                if fixed := [key for key in fixed if key[1] not in DERIVED]:
                    raise cannot_apply(describe(fixed, before, self._initial), step)
            self._write(saved)
            self._loaded.add(name)
        if self._saved_scaler:
            counts = {key: self._saved_scaler[key] for key in ("scale", "_growth_tracker")}
            for scaler in self._scalers:  # the loop uses at most one, so setting all is harmless
                scaler.load_state_dict(scaler.state_dict() | counts)
            self._scaler_marks = [*map(_usage_mark, self._scalers)]

    def _adopt_unlisted(self, instances: Sequence[Any]) -> None:
        """Start tracking the schedulers and GradScalers among `instances` that are not in `state`."""
        schedulers = [each for each in instances if isinstance(each, LRScheduler)]
        known = {id(each) for schedule in self._schedules for each in schedule.schedulers.values()}
        known |= {id(child) for each in schedulers for child in getattr(each, "_schedulers", ())}
        for scheduler in sorted((each for each in schedulers if id(each) not in known), key=_sort_key):
            name = f"the {type(scheduler).__name__}"
            while name in self._unlisted:
                name += "'"
            self._attach_if_scheduler(name, scheduler)
        self._initial = self._read_script(only=self._unlisted) | self._initial
        scalers = [each for each in instances if isinstance(each, torch.amp.GradScaler) and each.is_enabled()]
        self._scalers = [each for each in scalers if id(each) not in self._listed | self._held_scalers]
        self._scaler_marks = [*map(_usage_mark, self._scalers)]
        if self._scaler is not None:  # the next loop may use another
            self._scaler, self._saved_scaler = None, self._scaler.state_dict()

    def _attach_if_scheduler(self, name: str, holder: Any) -> bool:
        """Add `holder` to an optimizer's schedule if it is a scheduler of that optimizer, and say whether it is."""
        if not (isinstance(holder, LRScheduler) or _SCHEDULER_CLASS_NAME.search(type(holder).__name__)):
            return False
        groups = getattr(getattr(holder, "optimizer", None), "param_groups", None)
        for schedule in self._schedules:
            if groups is schedule.optimizer.param_groups:
                schedule.schedulers[name] = holder
                if id(holder) not in self._listed:
                    self._unlisted[name] = holder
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

    def warn_of_change(self, change: str, step: int) -> None:
        self._warn("HyperparameterChanged", f"The script changed {change}. Training goes on with that from step {step}")

    def _warn_of_kept_values(self) -> None:
        """Warn of values that loading has changed, for a checkpoint that has no record of its script's values.

        Without that record, the user's edits can't be told from the run's changes.
        """
        loaded = self._read()
        cycled = {owner for owner, name in loaded if name == "max_momentum"}
        keys = [
            key for key in changed(self._initial, loaded) if key[1] not in (*DERIVED, "lr") and key[0] not in cycled
        ]
        owners = {name for schedule in self._schedules for name in schedule.groups()}
        if keys := [
            key for key in keys if key[0] in owners or key[1] in ("T_max", "total_steps", "step_size", "gamma")
        ]:
            self._warn(
                "HyperparameterKept",
                "An earlier release wrote this checkpoint, so its values are kept. Loading changed "
                f"{describe(keys, self._initial, loaded)}. To have the script's, set them after entering Training",
            )


def _is_of(schedule: OptimizerSchedule, key: Key) -> bool:
    return key[0].startswith(f"{schedule.name}.param_groups[") or any(
        _belongs_to(key, each) for each in schedule.schedulers
    )


def _belongs_to(key: Key, name: str) -> bool:
    return key[0] == name or key[0].startswith((f"{name}.", f"{name} ("))


def _overlaid(values: Values, writes: Values) -> Values:
    return {key: value for key, value in (values | writes).items() if not isinstance(value, Outdated)}


def _sort_key(scheduler: object) -> str:
    """Order schedulers by their settings, since the garbage collector lists objects in no fixed order."""
    settings = hyperparameters.plain_values("", vars(scheduler), reads_tensors=False)
    return repr([type(scheduler).__name__, *(each for each in settings.items() if each[0][1] not in DERIVED)])


def _usage_mark(scaler: Any) -> object:
    """Return a value that changes whenever `scaler` is updated. Unlike `get_scale`, it waits for no device."""
    return scaler._scale is not None and (scaler._scale._version, scaler._growth_tracker._version)
