"""Writing the pod's snapshots to the checkpoint volume, when no attempt may come to resume from them in memory."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from trainer_sidecar.checkpoint import owners
from trainer_sidecar.checkpoint.errors import SaveError, describe
from trainer_sidecar.checkpoint.folder import Folder, read_owner
from trainer_sidecar.protocol.pod import Snapshotting
from trainer_sidecar.snapshots import stored
from trainer_sidecar.snapshots.home import Home
from trainer_sidecar.snapshots.slots import Copy

_PATIENCE_SECONDS = 30.0  # for each piece, beside its time at the least rate
_LEAST_BYTES_PER_SECOND = 5e6
_RETRY_SECONDS = 10.0


class Outcome(NamedTuple):
    step: int | None = None  # of the whole snapshot that the volume has, for the last of the folders
    failure: str | None = None  # the folder and the cause


class SnapshotWriter:
    """It starts at once, in a thread, so that a dead volume can be given up on. `on_end` is called in that thread."""

    def __init__(self, order: Snapshotting, folders: Iterable[Path], job_uid: str, on_end: Callable[[], None]) -> None:
        self._job_uid, self._on_end = job_uid, on_end
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        homes = ((Home(order, folder), folder) for folder in folders)
        self._held = [(home.path, copies, folder) for home, folder in homes if (copies := home.copies())]
        self._outcome = None if self._held else Outcome()
        self._retry_at = math.inf
        if self._held:
            threading.Thread(target=self._run, name="snapshot-writer", daemon=True).start()

    @property
    def is_due_for_retry(self) -> bool:
        """Never while the thread runs, so that threads don't pile up on a dead volume."""
        return time.monotonic() >= self._retry_at

    def poll(self) -> Outcome | None:
        """Return None while it makes progress."""
        if self._outcome is None and time.monotonic() > self._deadline:
            return Outcome(failure=f"{self._held[-1][2]}: the volume is too slow, or does not answer")
        return self._outcome

    def _run(self) -> None:
        step, failure = None, None
        for home, copies, folder in self._held:
            try:
                step = self._write(home, copies, folder)
            except Exception as error:
                step, failure = None, f"{folder}: {describe(error)}"
        if failure:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        self._outcome = Outcome(step, failure)
        self._on_end()

    def _write(self, home: Path, copies: list[Copy], folder: Path) -> int | None:
        def before_piece(length: int) -> None:
            self._deadline = time.monotonic() + _PATIENCE_SECONDS + length / _LEAST_BYTES_PER_SECOND
            if not self._is_ours(folder):  # its epochs may have begun again, so the pieces would pass for new ones
                raise SaveError("the folder was emptied, or another job has taken it over")

        return stored.write_out(home, copies, Folder(folder), before_piece)

    def _is_ours(self, folder: Path) -> bool:
        return any(
            entry.start.uid == self._job_uid and path / owners.subfolder(entry.number) == folder
            for path in (folder, folder.parent)
            for entry in read_owner(path).entries
        )
