"""Provides the sandbox that a benchmark runs on."""

import compileall
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trainer_sidecar
from rtj.sandbox import Sandbox


@contextlib.contextmanager
def given_or_temporary(folder: str | None, **settings: Any) -> Iterator[Sandbox]:
    """Yield the running sandbox in `folder`, and leave it up. Without a folder, start one with `settings`."""
    compileall.compile_dir(Path(trainer_sidecar.__file__).parent, quiet=1)  # as pip has done for the peers
    if folder:
        yield Sandbox(folder)
        return
    sandbox = Sandbox(tempfile.mkdtemp(prefix="rtj-bench-"))
    try:
        sandbox.up(**settings)
        yield sandbox
    finally:
        sandbox.down(purge=True)
