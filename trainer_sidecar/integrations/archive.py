"""A framework's way into and out of the job's checkpoints, and what the supervisor and the log hear of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException

from trainer_sidecar.checkpoint.loading import is_transient
from trainer_sidecar.checkpoint.native import NativeCheckpoints
from trainer_sidecar.checkpoint.restoring import Restored
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.errors import RestoreError, describe
from trainer_sidecar.integrations.writing import Writer
from trainer_sidecar.training.checkpointer import Saver
from trainer_sidecar.training.path_ownership import PathOwnership
from trainer_sidecar.training.supervisor_client import SupervisorClient


class Archive(Saver):
    """`find`, `take_over` and `save` are collective calls."""

    def __init__(
        self, control_group: ControlGroup, reporter: SupervisorClient, ownership: PathOwnership, framework: str
    ) -> None:
        super().__init__(control_group, reporter)
        self.found: Restored | None = None
        self._ownership = ownership
        self._framework = framework
        self._checkpoints: NativeCheckpoints | None = None

    def find(self) -> None:
        if (folder := self._ownership.acquire(self._control_group)) is None:
            self._reporter.warn(
                "NoCheckpointPath",
                "No checkpoint path is set, so rtj saves nothing and every restart begins anew. "
                "Set checkpoint.path in the job, RTJ_CHECKPOINT_PATH, or ResilienceCallback(path=...)",
            )
            return
        self._checkpoints = NativeCheckpoints(self._control_group, folder, self._framework, self._reporter.warn)
        with self._failing_the_job():
            self.found = self._checkpoints.find()

    def load(self, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Call one of the framework's methods that load `found`, and fail the job if no restart would do better."""
        assert self.found is not None
        with self._failing_the_job():
            try:
                return method(*arguments, **options)
            except (Exception, CheckpointException) as error:
                if isinstance(error, RestoreError) or _may_pass(error):
                    raise
                raise RestoreError(f"cannot load {self.found.path}: {describe(error)}") from error

    def take_over(self, step: int) -> None:
        """The framework has loaded all that it is going to, and stands at `step`."""
        found = self.found
        with self._failing_the_job():
            if found and found.step != step:
                raise RestoreError(f"{found.path} is of step {found.step}, but the trainer would go on from {step}")
        if self._checkpoints:
            self._checkpoints.take_over()
            nothing = f"No checkpoint in {self._checkpoints.folder.path}: starting at step {step}"
            self._reporter.log(f"Resumed at step {step} from {found.path}" if found else nothing)
        if found and found.world_size != self._control_group.size:
            self._reporter.warn(
                "DataOrderChanged",
                f"Resumed on {self._control_group.size} ranks instead of {found.world_size}, so samples may be "
                "repeated or skipped around this step",
            )
        self.saved_step = step
        self._ownership.report_resumed(step, is_fresh=found is None)

    def save(self, step: int, writer: Writer, progress: Mapping[str, Any], keep: int) -> bool:
        if (checkpoints := self._checkpoints) is None:
            return False
        return self._save_with(lambda: checkpoints.save(step, writer.write, progress), checkpoints.folder, step, keep)

    def close(self) -> None:
        if self._checkpoints:
            self._checkpoints.folder.release_claim()

    @contextlib.contextmanager
    def _failing_the_job(self) -> Iterator[None]:
        try:
            yield
        except RestoreError as error:
            self._reporter.fatal("RestoreFailed", str(error))
            raise


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, CheckpointException):
        return any(_may_pass(cause) for cause, _ in error.failures.values())
    return is_transient(error)
