"""Adapters that run a framework's trainer on a `TrainingSession`. docs/frameworks.md is their manual.

To add a framework, make a package like `huggingface`:

1. Subclass `framework.FrameworkAdapter`. Set its `name` and `how_to_distribute`, and implement its abstract methods,
   which say how the framework saves.
2. Call that class's loop methods from the framework's hooks, in the order that its docstring gives. Where the
   framework has no hook, wrap a method of the trainer with `patches.Patches`.
3. Export a `ResilienceCallback` that gets its `Settings` from `training.settings.resolve`, and makes one adapter for
   each training.
4. In tests/integration/frameworks, add `NAME_script.py` with a `train` function, and add NAME to `ADAPTERS` in
   `fork_server.py`. `test_every_adapter.py` then covers it. Add the framework to `dev` in pyproject.toml.
"""

from __future__ import annotations

import os
from pathlib import Path

from trainer_sidecar import checkpoint

__all__ = ["newest_checkpoint"]


def newest_checkpoint(path: str | os.PathLike[str]) -> Path:
    """The newest intact checkpoint under `path`, as `load_from_checkpoint` or `from_pretrained` takes it."""
    folder = checkpoint.newest_checkpoint(path)
    found = next(folder.glob("checkpoint*"), None)
    if found is None:
        raise FileNotFoundError(f"{folder} was not saved by a ResilienceCallback")
    return found
