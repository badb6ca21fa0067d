"""rtj's one pair of global optimizer hooks, which find the steps of a script that has no training session."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trainer_sidecar import torch_compat

_MAX_OPTIMIZERS = 100_000  # some scripts have one for each parameter, and some make new ones for ever


class OptimizerStepCounter:
    """Tells steps from updates, of which a step may have several.

    A step is counted as its first update finishes, and lasts until one of its updates is made again. An update is
    identified by its optimizer and its first parameter, because DeepSpeed calls one optimizer once for each group.
    """

    def __init__(self) -> None:
        self._is_updating = False
        self._in_this_step: set[tuple[int, int]] = set()
        self._fewest_updates = 0  # in any step so far
        self.is_step_over = False  # to judge by earlier steps, the newest update was the last of its step

    def begin_update(self) -> None:
        self._is_updating = True

    def end_update(self, optimizer: Any) -> bool:
        """Return whether this update begins a new step."""
        self.is_step_over = False
        if not self._is_updating:  # the outer one of nested calls, as in a subclass
            return False
        self._is_updating = False
        first = next((each for group in optimizer.param_groups for each in group["params"]), None)
        update = id(optimizer), id(first)
        is_new = update in self._in_this_step or not 0 < len(self._in_this_step) < _MAX_OPTIMIZERS
        if is_new:
            self._fewest_updates = min(self._fewest_updates or _MAX_OPTIMIZERS, len(self._in_this_step))
            self._in_this_step.clear()
        self._in_this_step.add(update)
        self.is_step_over = len(self._in_this_step) == (self._fewest_updates or 1)
        return is_new


class CompiledUpdateFlag:
    """Set by compiled code, which can replay an assignment, but can't call rtj without breaking its graph."""

    has_updated = False


def install_optimizer_hooks(
    torch: Any,
    compiled: CompiledUpdateFlag,
    before_update: Callable[[Any], None],
    after_update: Callable[[bool, bool], None],
) -> None:
    """Call back around every optimizer's `step`.

    `before_update` gets the optimizer. `after_update` gets whether the update begins a new step, and whether it is the
    last of its step. An update that is compiled into one graph only sets `compiled`.
    """
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    counter = OptimizerStepCounter()
    is_traced, is_compiling = torch.compiler.is_dynamo_compiling, torch.compiler.is_compiling

    def pre_hook(optimizer: object, *_: object) -> None:
        counter.begin_update()
        if not is_traced():
            before_update(optimizer)

    def end_update(optimizer: object) -> None:
        is_new_step = counter.end_update(optimizer)
        after_update(is_new_step, counter.is_step_over)

    end_update_between_graphs = torch_compat.DISABLE_DYNAMO.find()(end_update)  # too slow for an eager step

    def post_hook(optimizer: object, *_: object) -> None:
        if not is_compiling():
            end_update(optimizer)
        elif type(optimizer).__module__.startswith("torch.optim."):  # these break the graph anyway
            end_update_between_graphs(optimizer)
        else:  # under `fullgraph`, a break would be an error
            compiled.has_updated = True

    for function in (pre_hook, end_update, post_hook):
        torch_compat.hide_from_dynamo(function, with_callees=True)
    register_optimizer_step_pre_hook(pre_hook)
    register_optimizer_step_post_hook(post_hook)
