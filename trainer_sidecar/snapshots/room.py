"""How much memory a pod's snapshots may take, and when they must give it back. `measure` reads; the rest is pure."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from trainer_sidecar import cgroup
from trainer_sidecar.protocol.pod import Snapshotting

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
class Room:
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


def measure(order: Snapshotting, held: int, proc: Path = cgroup.SELF) -> Room:
    volume, node, container = os.statvfs(order.folder), cgroup.node_memory(proc), cgroup.container_memory(proc)
    used = container.used if container else held
    limit = container.limit - used if container and container.limit is not None else None
    request = order.request_bytes - used if order.request_bytes else None
    reserve = int(_NODE_RESERVE * node.total) if limit is None and request is None else 0
    return Room(held, volume.f_bavail * volume.f_frsize, node.available - reserve, limit, request)


def margin(held: int) -> int:
    """What must stay free for `held` bytes to go back faster than the job can fill the rest."""
    return max(held // 2, min(4 * held, _SMALL_MARGIN_BYTES))


def allowance(room: Room, limit_bytes: int | None) -> int:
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


def shortage(room: Room, limit_bytes: int | None) -> str | None:
    """Say why snapshots must give their memory back now, if they must."""
    if not room.held:
        return None
    spare, where = room.tightest
    if spare < margin(room.held):
        return f"only {max(spare, 0) / MIB:.0f} MiB were left {where}"
    if limit_bytes is None and room.request is not None and room.request < 0:
        return "the container used more memory than it requests"
    return None


def seconds_to_next_look(room: Room) -> float:
    """Short enough that half of the margin is left, if the job fills memory as fast as it can meanwhile."""
    seconds = (room.tightest[0] - margin(room.held) / 2) / _FILL_BYTES_PER_SECOND
    return min(max(seconds, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
