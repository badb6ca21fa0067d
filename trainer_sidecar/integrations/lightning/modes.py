"""What hooks and callbacks have switched since training began, and Lightning's checkpoints leave out.

They do it once, as an epoch starts, so after a resume nothing would unfreeze a backbone or change a dropout rate again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

# Other flags and whole numbers often describe a cache, which a new process doesn't have.
_FLAGS = ("training", "track_running_stats")


class Modes:
    """Tracks `requires_grad`, train and eval modes, public floats of modules, and `accumulate_grad_batches`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._initial = self._values()

    def changes(self) -> dict[str, Any]:
        return {key: value for key, value in self._values().items() if self._initial.get(key, value) != value}

    def apply(self, changes: Mapping[str, Any]) -> None:
        for key, owner, name in self._attributes():
            if key in changes:
                setattr(owner, name, changes[key])

    def _values(self) -> dict[str, Any]:
        return {key: getattr(owner, name) for key, owner, name in self._attributes()}

    def _attributes(self) -> Iterator[tuple[str, object, str]]:
        yield "accumulate_grad_batches", self._trainer, "accumulate_grad_batches"
        model = self._trainer.lightning_module
        for path, parameter in model.named_parameters():
            yield f"{path}.requires_grad", parameter, "requires_grad"
        for path, module in model.named_modules():
            for name, value in list(vars(module).items()):
                if name in _FLAGS or (type(value) is float and not name.startswith("_")):
                    yield f"{path}.{name}", module, name
