"""Everything about a `Training`'s `state` that must be saved besides the objects' own `state_dict`s.

A restarted script builds its objects anew, and runs its code before and between the loops again. `TrackedState` makes
the result equal to an undisturbed run's, through one tracker for each kind of difference:

- `structure`: tensor shapes, `requires_grad` and training modes, added parameter groups, and unowned parameters
- `schedules`: learning rates and other hyperparameters, including those that the user has edited
- `reruns`: what the code outside the loops does a second time to restored objects
- `unsaved`: state that no checkpoint would have, for which the run is refused
- `training.ddp`: DDP's gradient buckets and buffer broadcasts

The *saved loop* is the call of `batches` or `steps` in which, or at whose end, the checkpoint was written. A restarted
script skips the loops before it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainer_sidecar.checkpoint import inventory, state_dicts
from trainer_sidecar.checkpoint.restoring import Restored
from trainer_sidecar.checkpoint.saving import Save
from trainer_sidecar.checkpoint.state_dicts import PackedState, Stateful
from trainer_sidecar.training.ddp import DdpWrappers
from trainer_sidecar.training.state import unsaved
from trainer_sidecar.training.state.reruns import RerunUndo
from trainer_sidecar.training.state.schedules import HyperparameterTracker
from trainer_sidecar.training.state.structure import AddedParamGroups, ModuleFlags, TensorShapes, UnownedParameters
from trainer_sidecar.training.state.unsaved import InstanceFinder, StateError, instances_of
from trainer_sidecar.training.supervisor_client import SupervisorClient

_UNOWNED_PARAMETERS = f"{state_dicts.RTJ_PREFIX}weights"


def check_state(state: Mapping[str, Stateful]) -> None:
    """Raise TypeError unless `state` maps strings to objects with `state_dict` and `load_state_dict`."""
    if not isinstance(state, Mapping):
        raise TypeError(f'state must be a dict such as {{"model": model}}, not {type(state).__name__}')
    for name, holder in state.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in state must be strings, not {name!r}")
        if not all(callable(getattr(holder, method, None)) for method in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"state[{name!r}] is a {type(holder).__name__}, which lacks state_dict or load_state_dict: "
                "pass the object itself, or wrap the value in one that has both"
            )


class TrackedState(Mapping[str, Stateful]):
    """The objects to save, by name: those of `state`, and any parameters that only an optimizer holds.

    Any method may refuse the run, by reporting `StateRefused` to the supervisor and raising `StateError`. Without a
    checkpoint path, `is_checkpointed` is False, and nothing is inspected or refused.
    """

    def __init__(
        self, state: Mapping[str, Stateful], world_size: int, supervisor: SupervisorClient, is_checkpointed: bool
    ) -> None:
        self._given, self._supervisor = state, supervisor
        self._entered = dict(state)
        self._holders = dict(state) if is_checkpointed else {}
        self._is_checkpointed = is_checkpointed
        self._cleanup = contextlib.ExitStack()
        self._step = 0
        self._buffer_syncs: dict[str, bool] | None = None  # as the last loop left them, until the next begins
        self._is_resuming = self._was_at_loop_end = False
        held = inventory.take_inventory(self._holders)
        self._has_weights = bool(held.modules or held.optimizers)
        self._finder = InstanceFinder()
        instances = self._finder.find() if self._has_weights else []
        with self._reporting_refusal():
            engines = [each for each in instances if isinstance(each, torch.nn.Module) and hasattr(each, "optimizer")]
            unsaved.check_classes(self._holders, held, engines)
        self._optimizers = list(held.optimizers.values())
        inner = {id(each) for each in self._optimizers}
        self._zero_optimizers = [
            each
            for each in instances
            if state_dicts.is_zero_optimizer(each) and id(getattr(each, "optim", None)) in inner
        ]
        # Whether the run could not continue exactly at another world size, as far as rank 0 knows.
        self.fixes_size = world_size > 1 and (
            bool(self._zero_optimizers) or inventory.sums_gradients(held.modules.values())
        )
        optimizers = _outermost(held.optimizers, self._zero_optimizers)
        if unowned := _unowned_parameters(self._holders):
            self._holders[_UNOWNED_PARAMETERS] = UnownedParameters(unowned, instances_of(torch.nn.Module))
        self.ddp = DdpWrappers(self._holders, world_size)
        modules = {name: state_dicts.unwrap(each) for name, each in held.modules.items()}
        parameters = {f"{name}/{key}": each for name, one in modules.items() for key, each in one.named_parameters()}
        self._shapes = TensorShapes({name: module for name, module in modules.items() if name in self._holders})
        self._flags = ModuleFlags(modules)
        self._schedules = HyperparameterTracker(self._holders, held, optimizers, instances, supervisor.warn)
        self._groups = {
            name: AddedParamGroups(name, each, parameters, self._warn_of_change, self._reporting_refusal)
            for name, each in optimizers.items()
        }
        named = [each for each in self._holders.values() if isinstance(each, Optimizer)]
        self._unsaved = unsaved.UnsavedOptimizerCheck(
            self._holders, [*named, *map(state_dicts.unwrap, named), *self._zero_optimizers_around(named)]
        )
        self._reruns = RerunUndo(self._holders, self._optimizers, self._reattach_groups)
        for groups in self._groups.values():
            self._cleanup.callback(groups.close)
        if is_checkpointed:
            self._install_optimizer_hook()

    def __getitem__(self, name: str) -> Stateful:
        return (self._holders or self._entered)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders or self._entered)

    def __len__(self) -> int:
        return len(self._holders or self._entered)

    def prepare(self, progress: Mapping[str, Any], entries: Mapping[str, PackedState]) -> Sequence[Any]:
        """Before loading, give the objects the shapes and parameter groups that the checkpoint's have.

        Return the optimizers whose state must keep its saved dtypes, instead of being cast to their weights'.
        """
        saved = progress.get("script")
        self._shapes.prepare(saved["shapes"] if saved else {}, entries)
        for name, groups in self._groups.items():
            groups.prepare(saved["groups"].get(name, ()) if saved else ())
        if not saved:  # the weights' saved dtypes are unknown, and torch's own optimizers need the cast
            return [each for each in self._optimizers if not inventory.has_torch_state_dict(each)]
        return self._optimizers if saved["types"] == self._weight_types() else ()

    def resume(self, restored: Restored | None) -> None:
        """Restore the trackers from `restored`. Call this after loading, or with None if there was nothing to load."""
        if restored is None:
            self.prepare({}, {})  # undoes the preparation for a snapshot that was then rejected
            self._reruns.resume(None)
            return
        self._step, saved = restored.step, restored.progress.get("script")
        for zero in self._zero_optimizers:
            _copy_group_settings(zero.optim.param_groups, zero.param_groups)
        with self._reporting_refusal():
            self._schedules.resume(saved and saved["schedules"], restored.step)
        self._reruns.resume(saved and saved["reruns"])
        if saved:
            self._is_resuming, self._was_at_loop_end = True, restored.progress["at_loop_end"]
            self._flags.outside_loop, self._buffer_syncs = saved["flags"], saved["buffer_syncs"]
            self.ddp.set_buffer_syncs(saved["buffer_syncs"])
            before, now = (
                sorted({each.split()[0] for each in types}) for types in (saved["types"], self._weight_types())
            )
            if before and now and before != now:
                self._warn_of_change(f"the weights' dtype from {' and '.join(before)} to {' and '.join(now)}")
            self.fixes_size |= saved["fixes_size"] or restored.progress.get("fixes_size", False)
            self.ddp.diverged |= set(saved["unlike"])
            for groups in self._groups.values():
                groups.step = restored.step
                groups.detach_late_groups()

    def enter_loop(self, last_step: int, step: int) -> None:
        """Call this as a loop up to `last_step` begins at `step`, even if it has no step left to run."""
        if not self._is_checkpointed:
            return
        trains = last_step > step
        is_saved_loop = self._is_resuming and (trains or (last_step == step and self._was_at_loop_end))
        self._is_resuming &= not is_saved_loop
        for groups in self._groups.values():
            groups.is_in_loop = trains
            if is_saved_loop and trains:
                groups.reattach()
        instances = self._finder.find() if self._has_weights else []
        with self._reporting_refusal():
            if trains:
                self._reruns.enter_loop()
            else:
                self._reruns.skip_loop(is_saved_loop)
            self._schedules.enter_loop(last_step, step, instances)
        if trains or is_saved_loop:
            self._flags.enter_loop(apply=is_saved_loop)
        if is_saved_loop:
            self.ddp.set_buffer_syncs(self._buffer_syncs or {})
        if trains:
            self._check_loadable()
            self._flags.outside_loop = self._buffer_syncs = None
            self._unsaved.enter_loop(each for each in instances if isinstance(each, Optimizer))

    def leave_loop(self, step: int, is_early: bool = False) -> None:
        """Record the state as the loop leaves it, since a restart runs the code that follows again."""
        self._flags.outside_loop, self._buffer_syncs = self._flags.changes(), self.ddp.buffer_syncs()
        self._schedules.leave_loop(step)
        self._reruns.leave_loop(is_early)
        for groups in self._groups.values():
            groups.is_in_loop = False

    def finish_step(self) -> None:
        if self._is_checkpointed:
            try:  # a context manager would be too slow for every step
                self._unsaved.finish_step()
                self._schedules.finish_step()
            except StateError as error:
                self._supervisor.fatal("StateRefused", str(error))
                raise

    def before_save(self) -> None:
        self._check_loadable()
        with self._reporting_refusal():
            self._reruns.before_save()

    def _check_loadable(self) -> None:
        """Refuse to save a state that this script could not load as it starts."""
        with self._reporting_refusal():
            self._shapes.check()
            for name in self._given.keys() | self._entered.keys():
                if self._given.get(name) is not self._entered.get(name):
                    raise StateError(
                        f"state[{name!r}] was added, removed or replaced after entering Training, so a restart could "
                        "not load it. Make it before entering, or use a new Training from here on"
                    )

    def record(self) -> dict[str, Any]:
        """Return what `prepare` and `resume` need, in built-in types. Call this before each save and snapshot."""
        for zero in self._zero_optimizers:  # schedulers change the wrapper's groups, which it copies only as it steps
            _copy_group_settings(zero.param_groups, zero.optim.param_groups)
        with self._reporting_refusal():
            added = {name: found for name, groups in self._groups.items() if (found := groups.record())}
        return {
            "shapes": self._shapes.digests,
            "groups": added,
            "types": self._weight_types(),
            "flags": self._flags.changes(),
            "buffer_syncs": self._buffer_syncs or self.ddp.buffer_syncs(),
            "fixes_size": self.fixes_size,
            "unlike": sorted(map(str.__str__, self.ddp.diverged)),
            "reruns": self._reruns.record(),
            "schedules": self._schedules.record(),
        }

    def after_save(self, save: Save) -> None:
        """Remember what `save` found to differ between the ranks."""
        self.ddp.diverged |= save.diverged
        self.fixes_size |= save.rank_specific_weight is not None  # with local SGD, only some saves find equal weights

    def close(self) -> None:
        self._cleanup.close()

    @contextlib.contextmanager
    def _reporting_refusal(self) -> Iterator[None]:
        try:
            yield
        except StateError as error:
            self._supervisor.fatal("StateRefused", str(error))
            raise

    def _reattach_groups(self) -> None:
        for groups in self._groups.values():
            groups.reattach()

    def _warn_of_change(self, change: str) -> None:
        self._schedules.warn_of_change(change, self._step)

    def _weight_types(self) -> list[str]:
        firsts = (group["params"][0] for each in self._optimizers for group in each.param_groups if group["params"])
        return sorted({f"{each.dtype} {each.device.type}" for each in firsts})

    def _zero_optimizers_around(self, named: Sequence[Any]) -> list[Any]:
        return [zero for zero in self._zero_optimizers if any(zero.optim is each for each in named)]

    def _install_optimizer_hook(self) -> None:
        """Run the checks before the step of any optimizer in the process."""

        def on_step(optimizer: object) -> None:
            self._unsaved.on_optimizer_step(optimizer)
            self.ddp.before_optimizer_step()
            if error := self._schedules.error_before_step(optimizer):
                with self._reporting_refusal():
                    raise error

        # The public `torch.compiler.disable` would import dynamo at once, which takes seconds. The wrapper is too slow
        # for a step that isn't compiled.
        on_step_outside_graph: Any = _disable_dynamo(on_step)
        is_compiling = torch.compiler.is_compiling

        def hook(optimizer: object, *_: object) -> None:
            if not is_compiling():
                on_step(optimizer)
            elif type(optimizer).__module__.startswith("torch.optim."):  # others may forbid a graph break
                on_step_outside_graph(optimizer)

        self._cleanup.callback(register_optimizer_step_pre_hook(hook).remove)


def _copy_group_settings(sources: Sequence[dict[str, Any]], targets: Sequence[dict[str, Any]]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update({key: value for key, value in source.items() if key != "params"})


def _outermost(optimizers: Mapping[str, Any], zero_optimizers: Sequence[Any]) -> dict[str, Any]:
    """Return one optimizer for each list of groups: the ZeRO wrapper of a shard, and never a mere proxy."""
    wrappers = {id(zero.optim): zero for zero in zero_optimizers}
    found: dict[int, tuple[str, Any]] = {}
    for name, each in optimizers.items():
        optimizer = wrappers.get(id(each), each)
        if "param_groups" in vars(optimizer):
            found.setdefault(id(optimizer.param_groups), (name, optimizer))
    return dict(found.values())


def _unowned_parameters(state: Mapping[str, Stateful]) -> list[torch.Tensor]:
    """Return the tensors that an optimizer of `state` trains, and that no other object of `state` saves."""
    held = inventory.take_inventory({name: each for name, each in state.items() if not isinstance(each, Optimizer)})
    known = {id(each) for module in held.modules.values() for each in module.parameters()}
    known |= {id(each) for each in held.tensors.values()}
    trained = {id(each): each for name in sorted(state) for each in state_dicts.optimized_parameters(state[name])}
    return [each for key, each in trained.items() if key not in known]
