"""The supervisor's care of the pod's snapshots: it frees them before the job runs short and once they are off, and has
them written out before the pod goes.

Ranks can't do this themselves. They may be inside a long call that keeps the GIL, and between attempts there are none.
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
_COUNT_SECONDS = 0.2  # between counts of what is held, which seldom changes
_RETRY_SECONDS = 0.01  # for a slot that is in use
_FALLBACK = "A fault now falls back to the newest checkpoint"


class SnapshotManager:
    """`warn` takes a reason and a message, and is called in the event loop.

    Where a volume is mounted at `own_volume`, snapshots go there, and take none of /dev/shm.
    """

    def __init__(self, warn: Callable[[str, str], None], own_volume: str, proc: Path = cgroup.SELF) -> None:
        self._loop, self._warn, self._proc = asyncio.get_running_loop(), warn, proc
        self._own_volume = own_volume if os.path.ismount(own_volume) else None
        self._order: SnapshotConfig | None = None  # the last one
        self._is_ordered_off = False
        self._must_free = threading.Event()
        self._is_closed = False
        self._checkpoint_folders: dict[Path, None] = {}  # in the order of their last use
        self._writer: SnapshotFlush | None = None  # until the next attempt
        self._outcome: FlushOutcome | None = None  # of `_writer`
        self._told: FlushOutcome | None = None

    def apply_desired_state(self, orders: DesiredPodState) -> DesiredPodState:
        """Return the orders as ranks are to have them: with the folder, for as long as it may hold a snapshot."""
        if order := orders.snapshots:
            if self._own_volume:
                order = replace(order, folder=os.path.join(self._own_volume, os.path.basename(order.folder)))
            is_first, self._order = self._order is None, order
            if is_first:
                threading.Thread(target=self._watch, name="snapshots", daemon=True).start()
        if self._order is None:
            return orders
        was_off, self._is_ordered_off = self._is_ordered_off, order is None or order.limit_bytes == 0
        if self._is_ordered_off and not was_off:
            snapshot_slots.set_marker(self._folder, snapshot_slots.OFF)
        elif was_off and not self._is_ordered_off:
            self._must_free.clear()
            for name in (snapshot_slots.OFF, snapshot_slots.FREED):
                with contextlib.suppress(OSError):
                    (self._folder / name).unlink()
        return replace(orders, snapshots=None if order is None and self._must_free.is_set() else self._order)

    def observe_attempt(self, run: AttemptReport | None, orders: DesiredPodState | None) -> None:
        """Call this in each pass, before any ranks start."""
        if self._order is None or run is None or self._must_free.is_set():
            return
        is_off = snapshot_slots.has_marker(self._folder, snapshot_slots.OFF)
        if not is_off and any(map(lacked_shared_memory, run.failures)) and self._holds_shared_memory():
            is_off = True
            snapshot_slots.set_marker(self._folder, snapshot_slots.OFF)
            self._warn("SnapshotsOff", f"Snapshots are off, since a rank ran out of shared memory. {_FALLBACK}")
        if is_off and is_past_resuming(run, orders):
            self._must_free.set()

    def add_checkpoint_folder(self, folder: str) -> None:
        """A rank has resumed, and will take snapshots that belong to this checkpoint folder."""
        self._checkpoint_folders.pop(Path(folder), None)
        self._checkpoint_folders[Path(folder)] = None

    def begin_attempt(self) -> None:
        self._writer = self._outcome = self._told = None

    def flush(self, job_uid: str, on_end: Callable[[], object]) -> bool:
        """Call this while no ranks train, until it says that it is done. `on_end` is called in the event loop."""
        if self._order is None:
            return True
        if self._writer is None or self._writer.is_due_for_retry:
            self._writer = SnapshotFlush(self._order, self._checkpoint_folders, job_uid, lambda: self._call(on_end))
        self._outcome = outcome = self._writer.poll()
        if outcome and outcome != self._told:
            self._told = outcome
            if outcome.failure:
                self._warn("SnapshotNotWritten", f"Could not write a snapshot to {outcome.failure}")
            elif outcome.step:
                log(f"the snapshot of step {outcome.step} is on the checkpoint volume")
        return outcome is not None

    @property
    def held(self) -> HeldSnapshot:
        if self._outcome:
            return HeldSnapshot.UNWRITABLE if self._outcome.failure else HeldSnapshot.NONE
        return HeldSnapshot.UNWRITTEN if self._order and snapshot_slots.slots_in(self._folder) else HeldSnapshot.NONE

    @property
    def written_step(self) -> int | None:
        return self._outcome.step if self._outcome else None

    def close(self) -> None:
        """A volume lasts as long as the ended pod, and the node's own /dev/shm for ever."""
        self._is_closed = True
        if self._order:
            shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _folder(self) -> Path:
        assert self._order is not None
        return Path(self._order.folder)

    def _holds_shared_memory(self) -> bool:
        try:
            return (
                bool(snapshot_slots.slots_in(self._folder))
                and self._folder.stat().st_dev == os.stat(_SHARED_MEMORY).st_dev
            )
        except OSError:
            return False

    def _watch(self) -> None:
        held, counted_at = 0, -math.inf
        while not self._is_closed:
            if self._must_free.is_set():
                self._free()
                time.sleep(_RETRY_SECONDS if snapshot_slots.slots_in(self._folder) else _COUNT_SECONDS)
                continue
            if time.monotonic() >= counted_at + _COUNT_SECONDS:
                held, counted_at = (
                    snapshot_slots.allocated_bytes(snapshot_slots.slots_in(self._folder)),
                    time.monotonic(),
                )
            self._must_free.wait(self._look(held) if held else _COUNT_SECONDS)

    def _look(self, held: int) -> float:
        """Return the seconds until the next look."""
        order = self._order
        assert order is not None
        try:
            now = snapshot_memory.measure_headroom(order, held, self._proc)
        except OSError:
            return _COUNT_SECONDS
        if why := snapshot_memory.shortage(now, order.limit_bytes):
            self._must_free.set()
            self._free()
            message = f"Snapshots gave back {held / snapshot_memory.MIB:.0f} MiB, since {why}. {_FALLBACK}"
            self._call(lambda: self._warn("SnapshotsOff", message))
        return snapshot_memory.seconds_to_next_check(now)

    def _call(self, function: Callable[[], object]) -> None:
        """From another thread."""
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(function)

    def _free(self) -> None:
        """All slots at once: one thread frees pages no faster than one of the job's takes them."""
        if not (self._is_closed or snapshot_slots.has_marker(self._folder, snapshot_slots.FREED)):
            snapshot_slots.set_marker(self._folder, snapshot_slots.FREED)
        threads = [
            threading.Thread(target=snapshot_slots.free_slot, args=(path,))
            for path in snapshot_slots.slots_in(self._folder)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def lacked_shared_memory(failure: RankFailure) -> bool:
    return failure.exit_code == 128 + signal.SIGBUS or bool(_NO_SHARED_MEMORY.search(failure.log_tail))


def is_past_resuming(run: AttemptReport, orders: DesiredPodState | None) -> bool:
    """Say whether no attempt is left to resume from snapshots that are off.

    Ranks that failed before they resumed may have lacked that very memory, so the next ones start without it.
    """
    if run.failures:
        return run.progress is None
    attempt = orders.attempt if orders else None
    is_live = attempt is not None and attempt.number == run.attempt and not attempt.stop and run.alive > 0
    return is_live and run.progress is not None and run.progress.latest is not None
