"""How much memory a pod's snapshots may take, and when they must give it back. `measure` reads; the rest is pure.

A pod's folder of slots for one checkpoint path, and how much memory a rank may fill in it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from trainer_sidecar import cgroup
from trainer_sidecar.protocol import snapshot_slots
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.snapshot_slots import ShardCopy, SlotPair, SnapshotId, is_private

MIB = 1 << 20
_SHARE_OF_SPARE = 1 / 2  # the rest is for the training, whose use may yet grow
_SHARE_UNASKED = 1 / 4  # of the node's, for a pod that has asked for none
_NODE_RESERVE = 1 / 10  # which such a pod leaves alone: the kubelet evicts it before the node is full
_SMALL_MARGIN_BYTES = 256 * MIB
_SLACK = 1.5  # margins that stay free as snapshots begin, so that they don't end with the next batch
_FILL_BYTES_PER_SECOND = 4 << 30
_SHORTEST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class Headroom:
    """In bytes. Beside what snapshots hold, each field says how much more fits."""

    held: int
    volume: int
    node: int
    limit: int | None = None
    request: int | None = None

    @property
    def tightest(self) -> tuple[int, str]:
        """Of the bounds that the job can't pass and live."""
        bounds = [(self.volume, "on the volume of shared memory"), (self.node, "on the node")]
        return min(bounds if self.limit is None else [*bounds, (self.limit, "under the container's memory limit")])


def measure_headroom(order: SnapshotConfig, held: int, proc: Path = cgroup.SELF) -> Headroom:
    volume, node, container = os.statvfs(order.folder), cgroup.node_memory(proc), cgroup.container_memory(proc)
    used = container.used if container else held
    limit = container.limit - used if container and container.limit is not None else None
    request = order.request_bytes - used if order.request_bytes else None
    reserve = int(_NODE_RESERVE * node.total) if limit is None and request is None else 0
    return Headroom(held, volume.f_bavail * volume.f_frsize, node.available - reserve, limit, request)


def margin(held: int) -> int:
    """What must stay free for `held` bytes to go back faster than the job can fill the rest."""
    return max(held // 2, min(4 * held, _SMALL_MARGIN_BYTES))


def allowance(room: Headroom, limit_bytes: int | None) -> int:
    """The most that the pod's snapshots may hold. The user's `limit_bytes` replaces the shares and the request."""
    spare = room.tightest[0] + room.held
    if limit_bytes is not None:
        wanted = float(limit_bytes)
    elif room.request is not None:
        wanted = _SHARE_OF_SPARE * min(spare, room.request + room.held)
    elif room.limit is not None:
        wanted = _SHARE_OF_SPARE * spare
    else:
        wanted = min(_SHARE_OF_SPARE * spare, _SHARE_UNASKED * (room.node + room.held))
    # The most that leaves `_SLACK` margins free: `margin`, inverted.
    safe = min(spare / (1 + _SLACK / 2), max(spare / (1 + 4 * _SLACK), spare - _SLACK * _SMALL_MARGIN_BYTES))
    return max(0, int(min(wanted, safe)))


def shortage(room: Headroom, limit_bytes: int | None) -> str | None:
    """Say why snapshots must give their memory back now, if they must."""
    if not room.held:
        return None
    spare, where = room.tightest
    if spare < margin(room.held):
        return f"only {max(spare, 0) / MIB:.0f} MiB were left {where}"
    if limit_bytes is None and room.request is not None and room.request < 0:
        return "the container used more memory than it requests"
    return None


def seconds_to_next_check(room: Headroom) -> float:
    """Short enough that half of the margin is left, if the job fills memory as fast as it can meanwhile."""
    seconds = (room.tightest[0] - margin(room.held) / 2) / _FILL_BYTES_PER_SECOND
    return min(max(seconds, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)


_KINDS = ("own", "guest")


class SnapshotTooLargeError(Exception):
    pass


class ShmStore:
    """`neighbours` is the number of ranks in the pod, and `seat` this rank's place among them."""

    def __init__(self, order: SnapshotConfig, checkpoints: Path) -> None:
        self.order = order
        self.path = Path(order.folder, hashlib.sha256(os.fsencode(checkpoints)).hexdigest()[:16])
        self.local_rank, self.local_world_size = 0, 1
        self.has_guest = True
        self._reserved: dict[str, int] = {}
        self._lock = threading.Lock()

    @property
    def is_off(self) -> bool:
        return (
            self.order.limit_bytes == 0
            or snapshot_slots.has_marker(self.path.parent, snapshot_slots.OFF)
            or self.is_freed
        )

    @property
    def is_freed(self) -> bool:
        return snapshot_slots.has_marker(self.path.parent, snapshot_slots.FREED)

    def turn_off(self) -> None:
        """For the pod's later attempts."""
        snapshot_slots.set_marker(self.path.parent, snapshot_slots.OFF)

    def copies(self) -> list[ShardCopy]:
        return [copy for path in self._files() if (copy := snapshot_slots.read_copy(path))]

    def invalidate_all_except(self, snapshot_id: SnapshotId | None) -> None:
        """One rank of the pod does this, before any writes. What is left of other moments must not complete one."""
        in_use = {name for local_rank in range(self.local_world_size) for name in self._names(local_rank)}
        for path in self._files():
            copy = snapshot_slots.read_copy(path)
            if copy and copy.header.snapshot_id == snapshot_id:
                continue
            if path.name in in_use:
                snapshot_slots.invalidate_slot(path)
            else:
                path.unlink(missing_ok=True)

    def pair(self, kind: str) -> SlotPair:
        return SlotPair(self.path, f"{kind}-{self.local_rank}", self._reserve)

    def delete_slots(self) -> None:
        for name in self._names(self.local_rank):
            snapshot_slots.free_slot(self.path / name)
            with contextlib.suppress(OSError):  # one that is in use goes with its last mapping
                (self.path / name).unlink()

    def _names(self, local_rank: int) -> Collection[str]:
        return [name for kind in _KINDS for name in snapshot_slots.slot_names(f"{kind}-{local_rank}")]

    def _files(self) -> list[Path]:
        try:
            return sorted(self.path.iterdir()) if is_private(self.path.parent) and is_private(self.path) else []
        except OSError:
            return []

    def _reserve(self, pair: str, size: int) -> None:
        with self._lock:
            if self.is_freed:
                raise snapshot_slots.SnapshotsFreedError
            allowance = self._allowance() // self.local_world_size
            # A guest's piece is about as large as the rank's own, and comes at about the same time.
            sizes = {**self._reserved, pair: size}
            if (needed := (1 + self.has_guest) * max(sizes.values())) > allowance:
                raise SnapshotTooLargeError(
                    f"they need {needed / MIB:.1f} MiB a rank, and may take {allowance / MIB:.1f} MiB"
                )
            self._reserved = sizes

    def _allowance(self) -> int:
        """For this folder. It is first asked after a step, which brings the optimizer's state and the workers."""
        for folder in (self.path.parent, self.path):
            folder.mkdir(0o700, exist_ok=True)
            if not is_private(folder):
                raise PermissionError(f"{folder} is a link, or another user owns it or may write to it")
        paths = snapshot_slots.slots_in(self.path.parent)
        of_others = snapshot_slots.allocated_bytes([path for path in paths if path.parent != self.path])
        now = measure_headroom(self.order, snapshot_slots.allocated_bytes(paths))
        return max(0, allowance(now, self.order.limit_bytes) - of_others)


def is_own_copy(copy: ShardCopy) -> bool:
    """Whether a rank of this pod wrote it, so that it has never been on the network."""
    return copy.name.startswith("own-")
