"""Counts the steps of a script without `Training`, through torch's global optimizer hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trainer_sidecar.telemetry.patches import hide

_MAX_OPTIMIZERS = 100_000  # some scripts have one for each parameter, and some make new ones for ever


class OptimizerStepCounter:
    """A step is counted as its first optimizer finishes, and lasts until one of its updates is made again.

    An update is known by its optimizer and its first parameter: DeepSpeed calls one optimizer once for each group.
    """

    def __init__(self) -> None:
        self._is_updating = False
        self._in_this_step: set[tuple[int, int]] = set()
        self._fewest = 0  # optimizers in any step so far
        self.is_step_over = False  # as far as earlier steps tell, the newest update was its step's last

    def begin_update(self, *_: object) -> None:
        self._is_updating = True

    def end_update(self, optimizer: Any) -> bool:
        """Say whether this is a new step."""
        self.is_step_over = False
        if not self._is_updating:  # the outer one of nested calls, as in a subclass
            return False
        self._is_updating = False
        first = next((each for group in optimizer.param_groups for each in group["params"]), None)
        update = id(optimizer), id(first)
        is_new = update in self._in_this_step or not 0 < len(self._in_this_step) < _MAX_OPTIMIZERS
        if is_new:
            self._fewest = min(self._fewest or _MAX_OPTIMIZERS, len(self._in_this_step))
            self._in_this_step.clear()
        self._in_this_step.add(update)
        self.is_step_over = len(self._in_this_step) == (self._fewest or 1)
        return is_new


class CompiledUpdateFlag:
    """Set by compiled code, which can replay an assignment but can't call us without breaking its graph."""

    has_updated = False


def watch(
    torch: Any,
    on_update: Callable[[bool], None],
    compiled: CompiledUpdateFlag,
    between_steps: Callable[[], None] = lambda: None,
) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    counter = OptimizerStepCounter()
    is_compiling = torch.compiler.is_compiling

    def note(optimizer: object) -> None:
        on_update(counter.end_update(optimizer))
        if counter.is_step_over:
            between_steps()

    note_between_graphs = torch._disable_dynamo(note)  # too slow for a step that isn't compiled
    hide(note, with_callees=True)

    def after_update(optimizer: object, *_: object) -> None:
        if not is_compiling():
            note(optimizer)
        elif type(optimizer).__module__.startswith("torch.optim."):  # these break the graph anyway
            note_between_graphs(optimizer)
        else:  # a break may be an error
            compiled.has_updated = True

    register_optimizer_step_pre_hook(counter.begin_update)
    register_optimizer_step_post_hook(after_update)
