"""A pod's memory for snapshots: how much they may take, when they must be freed, and the folder that holds them.

Snapshots must never be the cause of an OOM kill or an eviction. Ranks take at most the `allowance`, and the supervisor
frees the slots as soon as there is a `shortage`. The two rules share one `_margin`, so what is allowed is never a
shortage at once. `measure_headroom` reads the system, and the rules are pure.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from dataclasses import dataclass
from pathlib import Path

from trainer_sidecar import cgroup
from trainer_sidecar.protocol import snapshot_slots
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.snapshot_slots import ShardCopy, SlotPair, SnapshotId, SnapshotsFreedError, is_private

MIB = 1 << 20
_SHARE_OF_SPARE = 1 / 2  # the rest is for the training, whose use may still grow
_SHARE_OF_NODE = 1 / 4  # for a pod that has neither a memory request nor a limit
_NODE_RESERVE = 1 / 10  # such a pod leaves this alone, since the kubelet evicts it before the node is full
_SMALL_MARGIN_BYTES = 256 * MIB
_MARGINS_AT_START = 1.5  # stay free when snapshots begin, so that the next batch doesn't end them
_FILL_BYTES_PER_SECOND = 4 << 30  # the fastest that a job is assumed to allocate
_MIN_CHECK_SECONDS = 0.02
_MAX_CHECK_SECONDS = 1.0


@dataclass(frozen=True)
class Headroom:
    """The bytes that snapshots hold, and how many more fit under each bound."""

    held: int
    volume: int
    node: int
    limit: int | None = None  # the container's
    request: int | None = None

    @property
    def tightest(self) -> tuple[int, str]:
        """The least headroom under a bound that the job can't exceed and survive, and that bound in words."""
        bounds = [(self.volume, "on the volume of shared memory"), (self.node, "on the node")]
        return min(bounds if self.limit is None else [*bounds, (self.limit, "under the container's memory limit")])


def measure_headroom(config: SnapshotConfig, held: int, proc: Path = cgroup.SELF) -> Headroom:
    volume, node, container = os.statvfs(config.folder), cgroup.node_memory(proc), cgroup.container_memory(proc)
    used = container.used if container else held
    limit = container.limit - used if container and container.limit is not None else None
    request = config.request_bytes - used if config.request_bytes else None
    reserve = int(_NODE_RESERVE * node.total) if limit is None and request is None else 0
    return Headroom(held, volume.f_bavail * volume.f_frsize, node.available - reserve, limit, request)


def _margin(held: int) -> int:
    """Return what must stay free so that `held` bytes can be freed faster than the job can fill the rest."""
    return max(held // 2, min(4 * held, _SMALL_MARGIN_BYTES))


def allowance(headroom: Headroom, limit_bytes: int | None) -> int:
    """Return the most that the pod's snapshots may hold. The user's `limit_bytes` replaces the default shares."""
    spare = headroom.tightest[0] + headroom.held
    if limit_bytes is not None:
        wanted = float(limit_bytes)
    elif headroom.request is not None:
        wanted = _SHARE_OF_SPARE * min(spare, headroom.request + headroom.held)
    elif headroom.limit is not None:
        wanted = _SHARE_OF_SPARE * spare
    else:
        wanted = min(_SHARE_OF_SPARE * spare, _SHARE_OF_NODE * (headroom.node + headroom.held))
    # The largest amount that leaves so many margins free. This is `_margin`, inverted.
    margins = _MARGINS_AT_START
    safe = min(spare / (1 + margins / 2), max(spare / (1 + 4 * margins), spare - margins * _SMALL_MARGIN_BYTES))
    return max(0, int(min(wanted, safe)))


def shortage(headroom: Headroom, limit_bytes: int | None) -> str | None:
    """Return why the snapshots must be freed now, or None if they may stay."""
    if not headroom.held:
        return None
    spare, where = headroom.tightest
    if spare < _margin(headroom.held):
        return f"only {max(spare, 0) / MIB:.0f} MiB were left {where}"
    if limit_bytes is None and headroom.request is not None and headroom.request < 0:
        return "the container used more memory than it requests"
    return None


def seconds_to_next_check(headroom: Headroom) -> float:
    """Return a pause after which half of the margin is left, even if the job fills memory as fast as it can."""
    seconds = (headroom.tightest[0] - _margin(headroom.held) / 2) / _FILL_BYTES_PER_SECOND
    return min(max(seconds, _MIN_CHECK_SECONDS), _MAX_CHECK_SECONDS)


class SnapshotTooLargeError(Exception):
    """The slots would take more than this rank's share of the allowance."""


class ShmStore:
    """A pod's slots for one checkpoint folder, as one of its ranks sees them.

    Each local rank has two pairs of slots: one for its own shards, and one for the replicas that a peer sends it.
    """

    def __init__(self, config: SnapshotConfig, checkpoint_folder: Path) -> None:
        self.config = config
        self._pod_folder = Path(config.folder)
        self.path = self._pod_folder / hashlib.sha256(os.fsencode(checkpoint_folder)).hexdigest()[:16]
        self.local_rank, self.local_world_size = 0, 1
        self.holds_replica = True
        self._reserved: dict[str, int] = {}  # bytes, by pair
        self._lock = threading.Lock()

    @property
    def is_off(self) -> bool:
        is_marked = snapshot_slots.has_marker(self._pod_folder, snapshot_slots.OFF)
        return self.config.limit_bytes == 0 or is_marked or self.is_freed

    @property
    def is_freed(self) -> bool:
        return snapshot_slots.has_marker(self._pod_folder, snapshot_slots.FREED)

    def turn_off(self) -> None:
        """Keep the pod's later attempts from taking snapshots."""
        snapshot_slots.set_marker(self._pod_folder, snapshot_slots.OFF)

    def own_slots(self) -> SlotPair:
        return SlotPair(self.path, f"own-{self.local_rank}", self._reserve)

    def replica_slots(self) -> SlotPair:
        return SlotPair(self.path, f"replica-{self.local_rank}", self._reserve)

    def copies(self) -> list[ShardCopy]:
        """Return the sealed shards of all local ranks."""
        return [copy for path in self._files() if (copy := snapshot_slots.read_copy(path))]

    def invalidate_all_except(self, snapshot_id: SnapshotId | None) -> None:
        """Invalidate every shard except those of the snapshot that is being restored.

        Call it on local rank 0 before any write, so that stale shards can't later add up to a complete snapshot.
        """
        reused = {name for local_rank in range(self.local_world_size) for name in _slot_names(local_rank)}
        for path in self._files():
            copy = snapshot_slots.read_copy(path)
            if copy and copy.header.snapshot_id == snapshot_id:
                continue
            if path.name in reused:
                snapshot_slots.invalidate_slot(path)
            else:
                path.unlink(missing_ok=True)

    def delete_slots(self) -> None:
        """Delete this rank's slots."""
        for name in _slot_names(self.local_rank):
            snapshot_slots.free_slot(self.path / name)
            with contextlib.suppress(OSError):  # the pages of one that is locked go with its last mapping
                (self.path / name).unlink()

    def _files(self) -> list[Path]:
        try:
            return sorted(self.path.iterdir()) if is_private(self._pod_folder) and is_private(self.path) else []
        except OSError:
            return []

    def _reserve(self, pair: str, size: int) -> None:
        with self._lock:
            if self.is_freed:
                raise SnapshotsFreedError
            self._make_folders()
            share = self._allowance() // self.local_world_size
            # A replica is about as large as the rank's own shard, and arrives at about the same time.
            sizes = {**self._reserved, pair: size}
            if (needed := (1 + self.holds_replica) * max(sizes.values())) > share:
                raise SnapshotTooLargeError(
                    f"they need {needed / MIB:.1f} MiB a rank, and may take {share / MIB:.1f} MiB"
                )
            self._reserved = sizes

    def _make_folders(self) -> None:
        for folder in (self._pod_folder, self.path):
            folder.mkdir(0o700, exist_ok=True)
            if not is_private(folder):
                raise PermissionError(f"{folder} is a link, or another user owns it or may write to it")

    def _allowance(self) -> int:
        """Return the pod's allowance, less what its other trainings hold.

        It is first measured after a step, when the optimizer's state and the loader's workers exist.
        """
        paths = snapshot_slots.slots_in(self._pod_folder)
        held_by_others = snapshot_slots.allocated_bytes([path for path in paths if path.parent != self.path])
        headroom = measure_headroom(self.config, snapshot_slots.allocated_bytes(paths))
        return max(0, allowance(headroom, self.config.limit_bytes) - held_by_others)


def _slot_names(local_rank: int) -> list[str]:
    return [name for kind in ("own", "replica") for name in snapshot_slots.slot_names(f"{kind}-{local_rank}")]
