"""A pod's folder of slots for one checkpoint path, and how much memory a rank may fill in it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from collections.abc import Collection
from pathlib import Path

from trainer_sidecar.protocol.pod import Snapshotting
from trainer_sidecar.snapshots import freeing, room, slots
from trainer_sidecar.snapshots.freeing import is_private
from trainer_sidecar.snapshots.room import MIB
from trainer_sidecar.snapshots.slots import Copy, Moment, Pair

_KINDS = ("own", "guest")


class NoRoom(Exception):
    pass


class Home:
    """`neighbours` is the number of ranks in the pod, and `seat` this rank's place among them."""

    def __init__(self, order: Snapshotting, checkpoints: Path) -> None:
        self.order = order
        self.path = Path(order.folder, hashlib.sha256(os.fsencode(checkpoints)).hexdigest()[:16])
        self.seat, self.neighbours = 0, 1
        self.has_guest = True
        self._reserved: dict[str, int] = {}
        self._lock = threading.Lock()

    @property
    def is_off(self) -> bool:
        return self.order.limit_bytes == 0 or freeing.is_marked(self.path.parent, freeing.OFF) or self.is_freed

    @property
    def is_freed(self) -> bool:
        return freeing.is_marked(self.path.parent, freeing.FREED)

    def turn_off(self) -> None:
        """For the pod's later attempts."""
        freeing.mark(self.path.parent, freeing.OFF)

    def copies(self) -> list[Copy]:
        return [copy for path in self._files() if (copy := slots.read_copy(path))]

    def keep_only(self, moment: Moment | None) -> None:
        """One rank of the pod does this, before any writes. What is left of other moments must not complete one."""
        in_use = {name for seat in range(self.neighbours) for name in self._names(seat)}
        for path in self._files():
            copy = slots.read_copy(path)
            if copy and copy.header.moment == moment:
                continue
            if path.name in in_use:
                slots.discard(path)
            else:
                path.unlink(missing_ok=True)

    def pair(self, kind: str) -> Pair:
        return Pair(self.path, f"{kind}-{self.seat}", self._reserve)

    def vacate(self) -> None:
        for name in self._names(self.seat):
            freeing.free(self.path / name)
            with contextlib.suppress(OSError):  # one that is in use goes with its last mapping
                (self.path / name).unlink()

    def _names(self, seat: int) -> Collection[str]:
        return [name for kind in _KINDS for name in slots.names_of(f"{kind}-{seat}")]

    def _files(self) -> list[Path]:
        try:
            return sorted(self.path.iterdir()) if is_private(self.path.parent) and is_private(self.path) else []
        except OSError:
            return []

    def _reserve(self, pair: str, size: int) -> None:
        with self._lock:
            if self.is_freed:
                raise freeing.Freed
            allowance = self._allowance() // self.neighbours
            # A guest's piece is about as large as the rank's own, and comes at about the same time.
            sizes = {**self._reserved, pair: size}
            if (needed := (1 + self.has_guest) * max(sizes.values())) > allowance:
                raise NoRoom(f"they need {needed / MIB:.1f} MiB a rank, and may take {allowance / MIB:.1f} MiB")
            self._reserved = sizes

    def _allowance(self) -> int:
        """For this folder. It is first asked after a step, which brings the optimizer's state and the workers."""
        for folder in (self.path.parent, self.path):
            folder.mkdir(0o700, exist_ok=True)
            if not is_private(folder):
                raise PermissionError(f"{folder} is a link, or another user owns it or may write to it")
        paths = freeing.slots_in(self.path.parent)
        of_others = freeing.bytes_in([path for path in paths if path.parent != self.path])
        now = room.measure(self.order, freeing.bytes_in(paths))
        return max(0, room.allowance(now, self.order.limit_bytes) - of_others)


def was_written_here(copy: Copy) -> bool:
    """Whether a rank of this pod wrote it, so that it has never been on the network."""
    return copy.name.startswith("own-")
