"""Running a framework's save, in which collective calls may follow a write that fails on one rank.

That rank must make those calls too, or the others wait in them while it waits to tell them of the failure. So where a
write is known to be local, its error is put off until the save has ended. After any other error the ranks' calls are
compared, and if they no longer match, the rank crashes and the job restarts.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException

from trainer_sidecar.checkpoint.memory.collectives import CollectiveCounter, is_collective_error
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.errors import SaveError, describe
from trainer_sidecar.integrations.patches import Patches


class Writer:
    """`local_writes` names the methods of the framework's objects that write files and make no collective call."""

    def __init__(
        self,
        control_group: ControlGroup,
        write: Callable[[Path], None],
        local_writes: Iterable[tuple[object, str]] = (),
    ) -> None:
        self._write = write
        self._local_writes = list(local_writes)
        self._collectives = CollectiveCounter(control_group)
        self._saves = 0

    def write(self, folder: Path) -> Exception | None:
        """Return this rank's error, if the others can be told of it. Otherwise raise."""
        errors: list[Exception] = []
        self._saves += 1
        self._collectives.begin(self._saves)
        try:
            try:
                self._write_noting(errors, folder)
            finally:
                self._collectives.end()
        except CheckpointException as error:  # which all ranks raise together, and which is no `Exception`
            errors.append(SaveError("; ".join(describe(cause) for cause, _ in error.failures.values())))
        except Exception as error:
            if is_collective_error(error):
                raise
            errors.append(error)
            if not self._collectives.are_matched():
                raise RuntimeError(
                    f"the save to {folder} failed halfway, and other ranks wait in collective calls of it that this "
                    f"one has not made: {describe(errors[0])}"
                ) from error
        return errors[0] if errors else None

    def _write_noting(self, errors: list[Exception], folder: Path) -> None:
        def put_off(method: Callable[..., Any], /, *arguments: Any, **options: Any) -> None:
            try:
                method(*arguments, **options)
            except Exception as error:
                errors.append(error)

        def save(method: Callable[..., Any], /, obj: object, f: Any, *others: Any, **options: Any) -> None:
            if isinstance(f, (str, os.PathLike)) and Path(f).is_relative_to(folder):
                put_off(method, obj, f, *others, **options)
            else:
                method(obj, f, *others, **options)

        with Patches() as patches:
            patches.wrap(torch, "save", save)  # with which Accelerate and DeepSpeed write
            for owner, name in self._local_writes:
                patches.wrap(owner, name, put_off)
            self._write(folder)
