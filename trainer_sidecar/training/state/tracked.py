"""The `state` of a `Training`: what may be in it, and all that it takes for a resumed run to be exact."""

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

_LOOSE = f"{state_dicts.RTJ_PREFIX}weights"


def check_state(state: Mapping[str, Stateful]) -> None:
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
    """The objects to save, by name. Any method may refuse the run: it tells the supervisor, and raises `StateError`.

    Without a checkpoint path nothing is kept, so nothing is looked at or refused.
    """

    def __init__(
        self, state: Mapping[str, Stateful], world_size: int, reporter: SupervisorClient, is_kept: bool
    ) -> None:
        self._given, self._reporter = state, reporter
        self._entered = dict(state)
        self._holders = dict(state) if is_kept else {}
        self._is_kept = is_kept
        self._cleanup = contextlib.ExitStack()
        self._step = 0
        self._buffer_syncs: dict[str, bool] | None = None  # outside the loop
        self._is_resuming = self._was_at_loop_end = False
        held = inventory.take_inventory(self._holders)
        self._has_weights = bool(held.modules or held.optimizers)
        self._nearby = InstanceFinder()
        nearby = self._nearby.find() if self._has_weights else []
        with self._refusing():
            engines = [each for each in nearby if isinstance(each, torch.nn.Module) and hasattr(each, "optimizer")]
            unsaved.check_classes(self._holders, held, engines)
        self._optimizers = list(held.optimizers.values())
        inner = {id(each) for each in self._optimizers}
        self._zeros = [
            each for each in nearby if state_dicts.is_zero_optimizer(each) and id(getattr(each, "optim", None)) in inner
        ]
        # Whether another size would not go on exactly, as far as rank 0 has seen.
        self.fixes_size = world_size > 1 and (bool(self._zeros) or inventory.sums_gradients(held.modules.values()))
        optimizers = _outermost(held.optimizers, self._zeros)
        if loose := _loose_weights(self._holders):
            self._holders[_LOOSE] = UnownedParameters(loose, instances_of(torch.nn.Module))
        self.ddp = DdpWrappers(self._holders, world_size)
        modules = {name: state_dicts.unwrap(each) for name, each in held.modules.items()}
        parameters = {f"{name}/{key}": each for name, one in modules.items() for key, each in one.named_parameters()}
        self._shapes = TensorShapes({name: module for name, module in modules.items() if name in self._holders})
        self._flags = ModuleFlags(modules)
        self._schedules = HyperparameterTracker(self._holders, held, optimizers, nearby, reporter.warn)
        self._groups = {
            name: AddedParamGroups(name, each, parameters, self._tell, self._refusing)
            for name, each in optimizers.items()
        }
        named = [each for each in self._holders.values() if isinstance(each, Optimizer)]
        self._updates = unsaved.UnsavedOptimizerCheck(
            self._holders, [*named, *map(state_dicts.unwrap, named), *self._zeros_in(named)]
        )
        self._reruns = RerunUndo(self._holders, self._optimizers, self._put_groups_back)
        for groups in self._groups.values():
            self._cleanup.callback(groups.close)
        if is_kept:
            self._watch_updates()

    def __getitem__(self, name: str) -> Stateful:
        return (self._holders or self._entered)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders or self._entered)

    def __len__(self) -> int:
        return len(self._holders or self._entered)

    def prepare(self, progress: Mapping[str, Any], entries: Mapping[str, PackedState]) -> Sequence[Any]:
        """See `restoring.Prepare`."""
        saved = progress.get("script")
        self._shapes.prepare(saved["shapes"] if saved else {}, entries)
        for name, groups in self._groups.items():
            groups.prepare(saved["groups"].get(name, ()) if saved else ())
        if not saved:  # torch's own optimizers need state of their weights' type, whatever that was
            return [each for each in self._optimizers if not inventory.has_torch_state_dict(each)]
        return self._optimizers if saved["types"] == self._types() else ()

    def resume(self, restored: Restored | None) -> None:
        """Call this when `state` is loaded, or when there was nothing to load."""
        if restored is None:
            self.prepare({}, {})  # a snapshot may have been tried
            self._reruns.resume(None)
            return
        self._step, saved = restored.step, restored.progress.get("script")
        for zero in self._zeros:
            _copy_group_settings(zero.optim.param_groups, zero.param_groups)
        with self._refusing():
            self._schedules.resume(saved and saved["schedules"], restored.step)
        self._reruns.resume(saved and saved["reruns"])
        if saved:
            self._is_resuming, self._was_at_loop_end = True, restored.progress["at_loop_end"]
            self._flags.held, self._buffer_syncs = saved["flags"], saved["buffer_syncs"]
            self.ddp.set_buffer_syncs(saved["buffer_syncs"])
            before, now = (sorted({each.split()[0] for each in types}) for types in (saved["types"], self._types()))
            if before and now and before != now:
                self._tell(f"the weights' dtype from {' and '.join(before)} to {' and '.join(now)}")
            self.fixes_size |= saved["fixes_size"] or restored.progress.get("fixes_size", False)
            self.ddp.unlike |= set(saved["unlike"])
            for groups in self._groups.values():
                groups.step = restored.step
                groups.take_out()

    def enter_loop(self, last_step: int, step: int) -> None:
        if not self._is_kept:
            return
        trains = last_step > step
        is_the_saved_loop = self._is_resuming and (trains or (last_step == step and self._was_at_loop_end))
        self._is_resuming &= not is_the_saved_loop
        for groups in self._groups.values():
            groups.is_in_loop = trains
            if is_the_saved_loop and trains:
                groups.put_back()
        nearby = self._nearby.find() if self._has_weights else []
        with self._refusing():
            if trains:
                self._reruns.enter_loop()
            else:
                self._reruns.skip_loop(is_the_saved_loop)
            self._schedules.enter_loop(last_step, step, nearby)
        if trains or is_the_saved_loop:
            self._flags.enter_loop(apply=is_the_saved_loop)
        if is_the_saved_loop:
            self.ddp.set_buffer_syncs(self._buffer_syncs or {})
        if trains:
            self._check()
            self._flags.held = self._buffer_syncs = None
            self._updates.enter_loop(each for each in nearby if isinstance(each, Optimizer))

    def leave_loop(self, step: int, is_early: bool = False) -> None:
        """What the script does from here on, a restart does again."""
        self._flags.held, self._buffer_syncs = self._flags.changes(), self.ddp.buffer_syncs()
        self._schedules.leave_loop(step)
        self._reruns.leave_loop(is_early)
        for groups in self._groups.values():
            groups.is_in_loop = False

    def finish_step(self) -> None:
        if self._is_kept:
            try:  # not `_refusing`, which is too slow for every step
                self._updates.finish_step()
                self._schedules.finish_step()
            except StateError as error:
                self._reporter.fatal("StateRefused", str(error))
                raise

    def before_save(self) -> None:
        self._check()
        with self._refusing():
            self._reruns.before_save()

    def _check(self) -> None:
        """Refuse to save what this script could not load as it starts."""
        with self._refusing():
            self._shapes.check()
            for name in self._given.keys() | self._entered.keys():
                if self._given.get(name) is not self._entered.get(name):
                    raise StateError(
                        f"state[{name!r}] was added, removed or replaced after entering Training, so a restart could "
                        "not load it. Make it before entering, or use a new Training from here on"
                    )

    def record(self) -> dict[str, Any]:
        """Call this before each save and snapshot. It returns what `prepare` and `resume` need, as plain data."""
        for zero in self._zeros:  # schedulers act on the wrapper, which passes that on only as it steps
            _copy_group_settings(zero.param_groups, zero.optim.param_groups)
        with self._refusing():
            added = {name: found for name, groups in self._groups.items() if (found := groups.record())}
        return {
            "shapes": self._shapes.digests,
            "groups": added,
            "types": self._types(),
            "flags": self._flags.changes(),
            "buffer_syncs": self._buffer_syncs or self.ddp.buffer_syncs(),
            "fixes_size": self.fixes_size,
            "unlike": sorted(map(str.__str__, self.ddp.unlike)),
            "reruns": self._reruns.record(),
            "schedules": self._schedules.record(),
        }

    def after_save(self, save: Save) -> None:
        self.ddp.unlike |= save.diverged
        self.fixes_size |= save.rank_specific_weight is not None  # local SGD's replicas are equal only now and then

    def close(self) -> None:
        self._cleanup.close()

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except StateError as error:
            self._reporter.fatal("StateRefused", str(error))
            raise

    def _put_groups_back(self) -> None:
        for groups in self._groups.values():
            groups.put_back()

    def _tell(self, change: str) -> None:
        self._schedules.tell(change, self._step)

    def _types(self) -> list[str]:
        firsts = (group["params"][0] for each in self._optimizers for group in each.param_groups if group["params"])
        return sorted({f"{each.dtype} {each.device.type}" for each in firsts})

    def _zeros_in(self, named: Sequence[Any]) -> list[Any]:
        return [zero for zero in self._zeros if any(zero.optim is each for each in named)]

    def _watch_updates(self) -> None:
        def note(optimizer: object) -> None:
            self._updates.note(optimizer)
            self.ddp.note_update()
            if error := self._schedules.objection_to_update(optimizer):
                with self._refusing():
                    raise error

        note_between_graphs: Any = _disable_dynamo(note)  # too slow for a step that isn't compiled
        is_compiling = torch.compiler.is_compiling

        def before_update(optimizer: object, *_: object) -> None:
            if not is_compiling():
                note(optimizer)
            elif type(optimizer).__module__.startswith("torch.optim."):  # with others, a break may be an error
                note_between_graphs(optimizer)

        self._cleanup.callback(register_optimizer_step_pre_hook(before_update).remove)


def _copy_group_settings(sources: Sequence[dict[str, Any]], targets: Sequence[dict[str, Any]]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update({key: value for key, value in source.items() if key != "params"})


def _outermost(optimizers: Mapping[str, Any], zeros: Sequence[Any]) -> dict[str, Any]:
    """One for each list of groups: a ZeroRedundancyOptimizer for its part, and what a wrapper stands for."""
    wrappers = {id(zero.optim): zero for zero in zeros}
    found: dict[int, tuple[str, Any]] = {}
    for name, each in optimizers.items():
        optimizer = wrappers.get(id(each), each)
        if "param_groups" in vars(optimizer):
            found.setdefault(id(optimizer.param_groups), (name, optimizer))
    return dict(found.values())


def _loose_weights(state: Mapping[str, Stateful]) -> list[torch.Tensor]:
    held = inventory.take_inventory({name: each for name, each in state.items() if not isinstance(each, Optimizer)})
    known = {id(each) for module in held.modules.values() for each in module.parameters()}
    known |= {id(each) for each in held.tensors.values()}
    trained = {id(each): each for name in sorted(state) for each in state_dicts.optimized_parameters(state[name])}
    return [each for key, each in trained.items() if key not in known]
