"""What follows any save, whoever writes it: the supervisor and the log hear of it, and old checkpoints go."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from pathlib import Path

from trainer_sidecar.callback.reporter import Reporter
from trainer_sidecar.checkpoint.errors import RestoreError, SaveError
from trainer_sidecar.checkpoint.folder import Folder
from trainer_sidecar.checkpoint.team import RankError, Team
from trainer_sidecar.protocol.rank import Saved

_NO_ROOM = tuple(f"[Errno {number}]" for number in (errno.ENOSPC, errno.EDQUOT))


class Saver:
    def __init__(self, team: Team, reporter: Reporter) -> None:
        self.saved_step = 0
        self.save_seconds: float | None = None  # from a save's beginning to its commit
        self.whole_save_seconds: float | None = None  # of the last one that was committed
        self.failure: SaveError | None = None  # of the last save, unless it worked
        self._team = team
        self._reporter = reporter

    def _save_with(self, write: Callable[[], Path], folder: Folder, step: int, keep: int) -> bool:
        began, folder.keep = time.monotonic(), keep
        try:
            path = write()
        except SaveError as error:
            self._note_failure(error, folder, step, began)
            return False
        self._note_commit(path, folder, step, keep, began)
        return True

    def _note_failure(self, error: SaveError, folder: Folder, step: int, began: float) -> None:
        self.save_seconds = self.save_seconds or time.monotonic() - began
        self.failure = error
        if any(text in str(error) for text in _NO_ROOM):
            folder.note_full()
        self._reporter.warn("CheckpointFailed", f"Could not save step {step} to {folder.path}: {error}", topic="save")

    def _note_commit(self, path: Path, folder: Folder, step: int, keep: int, began: float) -> None:
        self.saved_step, self.save_seconds = step, time.monotonic() - began
        self.whole_save_seconds, self.failure = self.save_seconds, None
        self._reporter.send(Saved(step, self.save_seconds))
        self._reporter.log(f"Saved step {step} to {path} in {self.save_seconds:.2f} s")
        if self._team.rank == 0:
            try:
                folder.prune(keep)
            except (OSError, RestoreError) as error:
                self._reporter.warn("PruningFailed", f"Could not delete old checkpoints: {error}", topic="prune")


def may_pass(error: SaveError) -> bool:
    """Whether the volume may be to blame, and not what rtj itself has found wrong with the state or the folder."""
    cause = error.__cause__
    return not (isinstance(cause, RankError) and cause.kind is SaveError) or "[Errno" in str(error)
