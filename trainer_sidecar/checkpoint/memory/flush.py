"""Snapshots on the checkpoint volume: those that pods wrote out, since no ranks were left to make a checkpoint.

A file is one slot's content. Its name says which checkpoint was the newest, and it counts only while that one still
is, so deleting a checkpoint also takes back the steps after it. The supervisor writes them, so this imports no torch.

Writing the pod's snapshots to the checkpoint volume, when no attempt may come to resume from them in memory.
"""

from __future__ import annotations

import math
import mmap
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from trainer_sidecar.checkpoint import commit, manifest, ownership
from trainer_sidecar.checkpoint.commit import CheckpointFolder, CheckpointId, Listing, names_in, read_owner
from trainer_sidecar.errors import SaveError, describe
from trainer_sidecar.protocol import snapshot_slots
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.snapshot_memory import ShmStore, is_own_copy
from trainer_sidecar.protocol.snapshot_slots import ShardCopy, SnapshotId

_AFTER = ".after-"


def write_shards(
    home: Path, copies: Sequence[ShardCopy], folder: CheckpointFolder, on_piece: Callable[[int], None]
) -> int | None:
    """Write a pod's `copies` until the volume has a whole snapshot, and return its step if it then has.

    The job's other pods do the same meanwhile. `on_piece` gets the length of each before it is written.
    """
    listing = folder.list()
    newest, ending = _newest(listing), _ending(listing)
    floor = (newest.fencing_token, newest.step) if newest else (0, 0)
    copies = [
        copy
        for copy in copies
        if copy.header.snapshot_id[:2] > floor and copy.header.snapshot_id.fencing_token <= listing.head
    ]
    moments = {copy.header.snapshot_id for copy in copies}
    for copy in sorted(copies, key=lambda each: (each.header.snapshot_id, is_own_copy(each)), reverse=True):
        if folder.list().head != listing.head:  # training has gone on
            return None
        present = set(names_in(folder.snapshots_path))
        if _is_missing(copy, present, ending, _newest_whole(moments, present, ending)):
            on_piece(copy.header.length)
            folder.snapshots_path.mkdir(exist_ok=True)
            kind = "own" if is_own_copy(copy) else "guest"
            path = folder.snapshots_path / _name(kind, copy.header.rank, copy.header.snapshot_id, ending)
            manifest.publish(
                path, copy.header.encode().ljust(snapshot_slots.BODY_AT, b"\0"), snapshot_slots.map_body(home, copy)
            )
            manifest.sync_folder(folder.snapshots_path)
    whole = _newest_whole(moments, set(names_in(folder.snapshots_path)), ending)
    return whole.step if whole else None


def copies_in(folder: CheckpointFolder) -> list[ShardCopy]:
    """A guest's copy comes before the one that its rank's own pod wrote."""
    if not (names := sorted(names_in(folder.snapshots_path))):
        return []
    ending = _ending(folder.list())
    copies = (snapshot_slots.read_copy(folder.snapshots_path / name) for name in names if name.endswith(ending))
    marks = [name for name in names if name.startswith("resumed-")]
    return [copy._replace(recalls=_recalls(folder, copy.header.snapshot_id, marks)) for copy in copies if copy]


def is_stored(copy: ShardCopy) -> bool:
    return _AFTER in copy.name


def count_restore(folder: CheckpointFolder, copy: ShardCopy) -> None:
    """By an empty file, since not every volume can change one. A job that is applied again starts its own count."""
    (folder.snapshots_path / f"{_mark(folder, copy.header.snapshot_id)}{copy.recalls + 1}").touch()


def open_body(folder: CheckpointFolder, copy: ShardCopy) -> memoryview | None:
    """Return None if it is not as it was written."""
    try:
        body = map_body(folder, copy)
    except FileNotFoundError:
        return None
    return body if snapshot_slots.is_intact(body, copy.header) else None


def map_body(folder: CheckpointFolder, copy: ShardCopy) -> memoryview:
    with open(folder.snapshots_path / Path(copy.name).name, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))[snapshot_slots.BODY_AT :]


def _is_missing(copy: ShardCopy, present: Collection[str], ending: str, whole: SnapshotId | None) -> bool:
    """A rank's own copy is wanted even beside a guest's, since only it may hold more than plain data."""
    snapshot_id, rank = copy.header.snapshot_id, copy.header.rank
    kinds = ("own",) if is_own_copy(copy) else ("own", "guest")
    return not (whole and whole > snapshot_id) and all(
        _name(kind, rank, snapshot_id, ending) not in present for kind in kinds
    )


def _newest_whole(moments: Collection[SnapshotId], present: Collection[str], ending: str) -> SnapshotId | None:
    def has(snapshot_id: SnapshotId, rank: int) -> bool:
        return any(_name(kind, rank, snapshot_id, ending) in present for kind in ("own", "guest"))

    return max((each for each in moments if all(has(each, rank) for rank in range(each.world_size))), default=None)


def _newest(listing: Listing) -> CheckpointId | None:
    return next(iter(commit.lineage(listing)), None)


def _ending(listing: Listing) -> str:
    return f"{_AFTER}{_newest(listing) or 'none'}"


def _name(kind: str, rank: int, snapshot_id: SnapshotId, ending: str) -> str:
    return f"{kind}-{rank:05d}.{CheckpointId(snapshot_id.fencing_token, snapshot_id.step)}{ending}"


def _mark(folder: CheckpointFolder, snapshot_id: SnapshotId) -> str:
    return f"resumed-{folder.job_uid}.{CheckpointId(snapshot_id.fencing_token, snapshot_id.step)}."


def _recalls(folder: CheckpointFolder, snapshot_id: SnapshotId, marks: Collection[str]) -> int:
    return sum(name.startswith(_mark(folder, snapshot_id)) for name in marks)


_PATIENCE_SECONDS = 30.0  # for each piece, beside its time at the least rate
_LEAST_BYTES_PER_SECOND = 5e6
_RETRY_SECONDS = 10.0


class FlushOutcome(NamedTuple):
    step: int | None = None  # of the whole snapshot that the volume has, for the last of the folders
    failure: str | None = None  # the folder and the cause


class SnapshotFlush:
    """It starts at once, in a thread, so that a dead volume can be given up on. `on_end` is called in that thread."""

    def __init__(
        self, order: SnapshotConfig, folders: Iterable[Path], job_uid: str, on_end: Callable[[], None]
    ) -> None:
        self._job_uid, self._on_end = job_uid, on_end
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        homes = ((ShmStore(order, folder), folder) for folder in folders)
        self._held = [(home.path, copies, folder) for home, folder in homes if (copies := home.copies())]
        self._outcome = None if self._held else FlushOutcome()
        self._retry_at = math.inf
        if self._held:
            threading.Thread(target=self._run, name="snapshot-writer", daemon=True).start()

    @property
    def is_due_for_retry(self) -> bool:
        """Never while the thread runs, so that threads don't pile up on a dead volume."""
        return time.monotonic() >= self._retry_at

    def poll(self) -> FlushOutcome | None:
        """Return None while it makes progress."""
        if self._outcome is None and time.monotonic() > self._deadline:
            return FlushOutcome(failure=f"{self._held[-1][2]}: the volume is too slow, or does not answer")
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
        self._outcome = FlushOutcome(step, failure)
        self._on_end()

    def _write(self, home: Path, copies: list[ShardCopy], folder: Path) -> int | None:
        def before_piece(length: int) -> None:
            self._deadline = time.monotonic() + _PATIENCE_SECONDS + length / _LEAST_BYTES_PER_SECOND
            if not self._is_ours(folder):  # its epochs may have begun again, so the pieces would pass for new ones
                raise SaveError("the folder was emptied, or another job has taken it over")

        return write_shards(home, copies, CheckpointFolder(folder), before_piece)

    def _is_ours(self, folder: Path) -> bool:
        return any(
            entry.start.uid == self._job_uid and path / ownership.subfolder(entry.number) == folder
            for path in (folder, folder.parent)
            for entry in read_owner(path).entries
        )
