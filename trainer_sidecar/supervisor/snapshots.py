"""Manages the pod's snapshots from outside the ranks.

The supervisor frees the snapshots before the job runs short of memory and once they are turned off, and flushes them
to checkpoint storage before the pod goes. Ranks can't do this themselves: they may be inside a long call that holds
the GIL, and between attempts there are none.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import re
import shutil
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainer_sidecar import cgroup
from trainer_sidecar.checkpoint.memory.flush import FlushOutcome, SnapshotFlush
from trainer_sidecar.protocol import snapshot_memory, snapshot_slots
from trainer_sidecar.protocol.pod import AttemptReport, DesiredPodState, HeldSnapshot, RankFailure, SnapshotConfig
from trainer_sidecar.supervisor.output import log

_SHARED_MEMORY = "/dev/shm"
_NO_SHARED_MEMORY = re.compile(
    r"Bus error|(insufficient|unable to allocate) shared memory|(/torch_|/dev/shm/|shared memory).*No space left"
    r"|(?s:multiprocessing/(synchronize|heap|shared_memory)\.py.{0,300}No space left)"
)
_COUNT_SECONDS = 0.2  # between counts of the bytes that slots hold, which seldom change
_RETRY_SECONDS = 0.01  # between attempts to free a slot that is locked
_FALLBACK = "A fault now falls back to the newest checkpoint"


class SnapshotManager:
    """Lives in the event loop, with one thread that checks the pod's memory.

    `warn` takes an event's reason and message, and is called in the event loop. If a volume is mounted at
    `own_volume`, snapshots go there, and take none of /dev/shm.
    """

    def __init__(self, warn: Callable[[str, str], None], own_volume: str, proc: Path = cgroup.SELF) -> None:
        self._loop, self._warn, self._proc = asyncio.get_running_loop(), warn, proc
        self._own_volume = own_volume if os.path.ismount(own_volume) else None
        self._config: SnapshotConfig | None = None  # the last one that the operator sent
        self._is_disabled = False  # by the operator
        self._must_free = threading.Event()
        self._is_closed = False
        self._checkpoint_folders: dict[Path, None] = {}  # in the order of their last use
        # These three last until the next attempt.
        self._flush: SnapshotFlush | None = None
        self._outcome: FlushOutcome | None = None
        self._reported: FlushOutcome | None = None

    def apply_desired_state(self, desired: DesiredPodState) -> DesiredPodState:
        """Turn snapshots on or off, and return `desired` as the ranks are to get it.

        The result names the snapshots' folder for as long as that may hold one to resume from, even if they are off.
        """
        if config := desired.snapshots:
            if self._own_volume:
                config = replace(config, folder=os.path.join(self._own_volume, os.path.basename(config.folder)))
            is_first, self._config = self._config is None, config
            if is_first:
                threading.Thread(target=self._watch_memory, name="snapshots", daemon=True).start()
        if self._config is None:
            return desired
        was_disabled, self._is_disabled = self._is_disabled, config is None or config.limit_bytes == 0
        if self._is_disabled and not was_disabled:
            snapshot_slots.set_marker(self._folder, snapshot_slots.OFF)
        elif was_disabled and not self._is_disabled:
            self._must_free.clear()
            for name in (snapshot_slots.OFF, snapshot_slots.FREED):
                with contextlib.suppress(OSError):
                    (self._folder / name).unlink()
        return replace(desired, snapshots=None if config is None and self._must_free.is_set() else self._config)

    def observe_attempt(self, report: AttemptReport | None, desired: DesiredPodState | None) -> None:
        """Turn snapshots off if a rank lacked shared memory, and free those that are off once they have served.

        Call this in each reconcile, before any ranks start.
        """
        if self._config is None or report is None or self._must_free.is_set():
            return
        is_off = snapshot_slots.has_marker(self._folder, snapshot_slots.OFF)
        if not is_off and any(map(lacked_shared_memory, report.failures)) and self._holds_shared_memory():
            is_off = True
            snapshot_slots.set_marker(self._folder, snapshot_slots.OFF)
            self._warn("SnapshotsOff", f"Snapshots are off, since a rank ran out of shared memory. {_FALLBACK}")
        if is_off and is_past_resuming(report, desired):
            self._must_free.set()

    def add_checkpoint_folder(self, folder: str) -> None:
        """Record that a rank has resumed, and will take snapshots that belong to this checkpoint folder."""
        self._checkpoint_folders.pop(Path(folder), None)
        self._checkpoint_folders[Path(folder)] = None

    def begin_attempt(self) -> None:
        """Forget the last flush, since the new ranks will take newer snapshots."""
        self._flush = self._outcome = self._reported = None

    def flush(self, job_uid: str, on_end: Callable[[], object]) -> bool:
        """Start or poll the writing of the snapshots to storage, and return whether it has ended, well or not.

        Call this only while no ranks train. `on_end` is called in the event loop.
        """
        if self._config is None:
            return True
        if self._flush is None or self._flush.is_due_for_retry:
            folders = self._checkpoint_folders
            self._flush = SnapshotFlush(self._config, folders, job_uid, lambda: self._call_in_loop(on_end))
        self._outcome = outcome = self._flush.poll()
        if outcome and outcome != self._reported:
            self._reported = outcome
            if outcome.failure:
                self._warn("SnapshotNotWritten", f"Could not write a snapshot to {outcome.failure}")
            elif outcome.step:
                log(f"the snapshot of step {outcome.step} is on the checkpoint volume")
        return outcome is not None

    @property
    def held(self) -> HeldSnapshot:
        """For the pod report: whether deleting the pod now would lose a snapshot."""
        if self._outcome:
            return HeldSnapshot.UNWRITABLE if self._outcome.failure else HeldSnapshot.NONE
        return HeldSnapshot.UNWRITTEN if self._config and self._slots() else HeldSnapshot.NONE

    @property
    def written_step(self) -> int | None:
        """The step of the complete snapshot that storage has after a flush."""
        return self._outcome.step if self._outcome else None

    def close(self) -> None:
        """Delete the snapshots. They would last as long as the ended pod, or in the node's own /dev/shm for ever."""
        self._is_closed = True
        if self._config:
            shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _folder(self) -> Path:
        assert self._config is not None
        return Path(self._config.folder)

    def _slots(self) -> list[Path]:
        return snapshot_slots.slots_in(self._folder)

    def _holds_shared_memory(self) -> bool:
        try:
            return bool(self._slots()) and self._folder.stat().st_dev == os.stat(_SHARED_MEMORY).st_dev
        except OSError:
            return False

    def _watch_memory(self) -> None:
        held, counted_at = 0, -math.inf
        while not self._is_closed:
            if self._must_free.is_set():
                self._free_slots()
                time.sleep(_RETRY_SECONDS if self._slots() else _COUNT_SECONDS)
                continue
            if time.monotonic() >= counted_at + _COUNT_SECONDS:
                held, counted_at = snapshot_slots.allocated_bytes(self._slots()), time.monotonic()
            self._must_free.wait(self._free_if_short(held) if held else _COUNT_SECONDS)

    def _free_if_short(self, held: int) -> float:
        """Free the slots if the job needs their memory, and return the seconds until the next check."""
        config = self._config
        assert config is not None
        try:
            headroom = snapshot_memory.measure_headroom(config, held, self._proc)
        except OSError:
            return _COUNT_SECONDS
        if why := snapshot_memory.shortage(headroom, config.limit_bytes):
            self._must_free.set()
            self._free_slots()
            message = f"Snapshots gave back {held / snapshot_memory.MIB:.0f} MiB, since {why}. {_FALLBACK}"
            self._call_in_loop(lambda: self._warn("SnapshotsOff", message))
        return snapshot_memory.seconds_to_next_check(headroom)

    def _free_slots(self) -> None:
        """Use a thread for each slot, since one thread frees pages no faster than the job can take them."""
        if not (self._is_closed or snapshot_slots.has_marker(self._folder, snapshot_slots.FREED)):
            snapshot_slots.set_marker(self._folder, snapshot_slots.FREED)
        threads = [threading.Thread(target=snapshot_slots.free_slot, args=(path,)) for path in self._slots()]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _call_in_loop(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(function)


def lacked_shared_memory(failure: RankFailure) -> bool:
    return failure.exit_code == 128 + signal.SIGBUS or bool(_NO_SHARED_MEMORY.search(failure.log_tail))


def is_past_resuming(report: AttemptReport, desired: DesiredPodState | None) -> bool:
    """Whether snapshots that are off can be freed, because no attempt is still to resume from them.

    That is so once the present attempt has made a step. It is also so if its ranks failed before they had resumed:
    they may have lacked that very memory, so the next ones start without it.
    """
    if report.failures:
        return report.progress is None
    attempt = desired.attempt if desired else None
    is_live = attempt is not None and attempt.number == report.attempt and not attempt.stop and report.alive > 0
    return is_live and report.progress is not None and report.progress.latest is not None
