"""Resuming from a snapshot in memory, and choosing the steps at which to take new ones.

A snapshot is whole only if all ranks took it at the same step, so they share one interval. Each rank proposes the
interval that it can afford, and the consensus adopts the longest. A rank that can take no more snapshots proposes
`NEVER`, after which all ranks save a checkpoint and free their memory.

`trainer_sidecar.checkpoint.memory` copies, replicates and loads the shards.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping

from trainer_sidecar.checkpoint.commit import CheckpointFolder
from trainer_sidecar.checkpoint.memory import planning, reader
from trainer_sidecar.checkpoint.memory.planning import NEVER, SnapshotPlacement
from trainer_sidecar.checkpoint.memory.writer import SnapshotWriter
from trainer_sidecar.checkpoint.restoring import CheckpointSelector, Restored
from trainer_sidecar.checkpoint.state_dicts import Stateful
from trainer_sidecar.distributed.membership import Membership
from trainer_sidecar.protocol.rank import SnapshotInterval
from trainer_sidecar.protocol.snapshot_memory import ShmStore
from trainer_sidecar.telemetry.rank import Pause, telemetry
from trainer_sidecar.training.adapter import Adapter, Place
from trainer_sidecar.training.state.finite import FiniteCheck
from trainer_sidecar.training.supervisor_client import SupervisorClient

_EARLY_SNAPSHOTS = 10  # the first ones cost more than the rest, so the interval may shorten after each of them
_SHORTEN_EVERY_SECONDS = 30.0  # after those, since each change takes a vote


class SnapshotScheduler:
    """The snapshots of `adapter` during one membership. `store` is None where the pod keeps no snapshots.

    Creating one is a collective call, as are `restore` and `start`. `request_save` asks for a checkpoint.
    """

    def __init__(
        self,
        membership: Membership,
        client: SupervisorClient,
        store: ShmStore | None,
        adapter: Adapter,
        request_save: Callable[[], None],
    ) -> None:
        self._control_group, self._consensus = membership.control_group, membership.consensus
        self._client, self._store, self._adapter, self._request_save = client, store, adapter, request_save
        self._state = adapter.state_to_load()
        self._placement = self._plan_placement(self._state)
        self._writer: SnapshotWriter | None = None  # from `start` on
        self._fencing_token = self._last_step = self._reported_interval = self._snapshots_taken = 0
        self._steps_since, self._seconds_since = 0, 0.0  # since the last snapshot
        self._shortened_at = -math.inf
        self._has_requested_save = False

    def restore(self, selector: CheckpointSelector, finite: FiniteCheck) -> Restored | None:
        """Load the newest whole snapshot, if it is newer than the newest checkpoint and its weights are finite."""
        if not (self._placement and (store := self._store)):
            return None
        group, adapter, warn = self._control_group, self._adapter, self._client.warn
        snapshot = reader.restore_snapshot(
            group,
            store,
            selector,
            self._state,
            adapter.before_load,
            warn,
            adapter.prepare_to_load,
            # A framework's checkpoint keeps only rank 0's weights, and its DDP hands those out after any resume.
            compare_weights=adapter.native_format is None,
        )
        # The ranks may have been killed before they found their weights non-finite.
        if snapshot is None or (fault := finite.find(snapshot.step)) is None:
            return snapshot
        if store.local_rank == 0:
            store.invalidate_all_except(None)
        selector.folder.remove_snapshots()
        if not group.gather_broadcast(lambda: None, lambda _: selector.scan()[1] is not None):
            raise finite.report(*fault)  # with no checkpoint, only a new process has the initial weights again
        warn("SnapshotSkipped", f"The snapshot of step {snapshot.step} is not used: {fault[1]}")
        return None

    def start(self, folder: CheckpointFolder, step: int) -> None:
        """Get ready to take snapshots, now that the state is loaded and this attempt has its fencing token."""
        self._last_step = step
        if self._placement and (state := self._adapter.state()) is not self._state:  # placeholders have been replaced
            self._drop_placement()
            self._state, self._placement = state, self._plan_placement(state)
        if self._placement and self._store:
            group, warn = self._control_group, self._client.warn_from_any_rank
            self._fencing_token = group.gather_broadcast(lambda: None, lambda _: folder.fencing_token or 0)
            self._writer = SnapshotWriter(group, self._store, self._placement, self._state, warn)
            self._placement = None  # the writer closes its connections

    def snapshot_if_due(self, step: int, step_seconds: float, saved_step: int) -> None:
        """Call this after passing a step's boundary, which is where a new interval takes effect."""
        if (writer := self._writer) is None:
            return
        interval = NEVER if writer.is_off else self._consensus.snapshot_interval
        previous, self._last_step = self._last_step, step
        self._steps_since += 1
        self._seconds_since += step_seconds
        if self._control_group.rank == 0 and interval != self._reported_interval:
            self._reported_interval = interval
            self._client.send(SnapshotInterval(None if interval == NEVER else interval))
        if interval == NEVER:
            self._fall_back_to_checkpoints(writer, saved_step)
            return
        if self._snapshots_taken:  # the cost of the last one is known by now
            self._propose_interval(writer.affordable_interval, interval)
        if step // interval != previous // interval:  # Lightning's step may skip a multiple: it counts each optimizer
            with telemetry.paused(Pause.SNAPSHOT):
                mean_seconds = self._seconds_since / self._steps_since
                writer.take(self._fencing_token, step, mean_seconds, lambda: self._adapter.position(Place.BEFORE_STEP))
            self._snapshots_taken += 1
            self._steps_since, self._seconds_since = 0, 0.0

    def close(self, *, keep_snapshots: bool, has_failed: bool) -> bool:
        """End the writer's threads and connections. With `keep_snapshots`, its shards stay in the pod's memory.

        Returns False if a thread is stuck, and so may yet write to that memory.
        """
        self._drop_placement()
        writer, self._writer = self._writer, None
        return writer is None or writer.close(is_needed=keep_snapshots, has_failed=has_failed)

    def _plan_placement(self, state: Mapping[str, Stateful]) -> SnapshotPlacement | None:
        """A collective call. It returns None on all ranks if any rank can't take snapshots."""
        if self._store and (reason := self._adapter.why_no_snapshots()):
            self._store = None
            self._client.warn(
                "SnapshotsOff", f"No snapshots are taken, since {reason}. A fault falls back to the newest checkpoint"
            )
        if ddp := self._adapter.ddp_wrappers():
            return planning.plan_placement(self._control_group, self._store, state, ddp.addresses(), ddp.are_alike)
        return planning.plan_placement(self._control_group, self._store, state, {})

    def _drop_placement(self) -> None:
        placement, self._placement = self._placement, None
        if placement and placement.receiver:
            placement.receiver.close()

    def _fall_back_to_checkpoints(self, writer: SnapshotWriter, saved_step: int) -> None:
        """Saves were rare because there were snapshots, so ask for one now. Once it is made, free the memory."""
        self._consensus.propose_snapshot_interval(NEVER, call_vote=False)
        if writer.newest_step <= saved_step:
            writer.free_memory()
        elif not self._has_requested_save:
            self._has_requested_save = True
            self._request_save()

    def _propose_interval(self, affordable: int, current: int) -> None:
        """The vote takes the maximum, so any rank may call one to lengthen the interval. Only rank 0 shortens it."""
        now = time.monotonic()
        may_shorten = self._steps_since == 1 and (
            self._snapshots_taken <= _EARLY_SNAPSHOTS or now >= self._shortened_at + _SHORTEN_EVERY_SECONDS
        )
        shortens = affordable < current and self._control_group.rank == 0 and may_shorten
        if shortens:
            self._shortened_at = now
        self._consensus.propose_snapshot_interval(affordable, call_vote=shortens or affordable > current)
