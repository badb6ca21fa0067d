"""Writes a pod's snapshot shards to checkpoint storage before the pod goes, and reads them back.

Making a checkpoint takes all ranks and the script's objects, which a failed job lacks. So each pod's supervisor stores
its slots as they are, and new pods resume from those files. This module therefore uses only the standard library.

A file's name says which checkpoint was the newest when it was written, and the file counts only while that checkpoint
still is. So deleting a checkpoint also takes back the steps after it.
"""

from __future__ import annotations

import io
import math
import mmap
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from trainer_sidecar.checkpoint import ownership
from trainer_sidecar.checkpoint.commit import SNAPSHOTS, CheckpointFolder, CheckpointId, Listing, lineage
from trainer_sidecar.checkpoint.storage import storage_at
from trainer_sidecar.errors import SaveError, describe
from trainer_sidecar.protocol import snapshot_slots
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.snapshot_memory import ShmStore
from trainer_sidecar.protocol.snapshot_slots import BODY_AT, ShardCopy, ShardHeader, SnapshotId

# Parts of the stored files' names.
_OWN, _REPLICA = "own", "guest"
_AFTER = ".after-"

_TIMEOUT_SECONDS = 30.0  # for each shard, on top of its time at the minimum rate
_MIN_BYTES_PER_SECOND = 5e6
_RETRY_SECONDS = 10.0


class FlushOutcome(NamedTuple):
    step: int | None = None  # of the complete snapshot that storage has, for the last of the folders
    failure: str | None = None  # the folder and the cause


class SnapshotFlush:
    """One attempt to write the pod's shards for each of the checkpoint `folders`.

    It starts at once, in a thread, so that the caller can give up on dead storage. That thread calls `on_end`.
    """

    def __init__(
        self, config: SnapshotConfig, folders: Iterable[Path], job_uid: str, on_end: Callable[[], None]
    ) -> None:
        self._job_uid, self._on_end = job_uid, on_end
        self._deadline = time.monotonic() + _TIMEOUT_SECONDS
        stores = ((ShmStore(config, folder), folder) for folder in folders)
        self._held = [(shm.path, copies, folder) for shm, folder in stores if (copies := shm.copies())]
        self._outcome = None if self._held else FlushOutcome()
        self._retry_at = math.inf
        if self._held:
            threading.Thread(target=self._run, name="snapshot-flush", daemon=True).start()

    @property
    def is_due_for_retry(self) -> bool:
        """Never true while the thread runs, so that threads don't pile up on dead storage."""
        return time.monotonic() >= self._retry_at

    def poll(self) -> FlushOutcome | None:
        """Return None for as long as the thread makes progress."""
        if self._outcome is None and time.monotonic() > self._deadline:
            return FlushOutcome(failure=f"{self._held[-1][2]}: the volume is too slow, or does not answer")
        return self._outcome

    def _run(self) -> None:
        step, failure = None, None
        for shm_path, copies, folder in self._held:
            try:
                step = self._write(shm_path, copies, folder)
            except Exception as error:
                step, failure = None, f"{folder}: {describe(error)}"
        if failure:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        self._outcome = FlushOutcome(step, failure)
        self._on_end()

    def _write(self, shm_path: Path, copies: list[ShardCopy], folder: Path) -> int | None:
        def before_shard(length: int) -> None:
            self._deadline = time.monotonic() + _TIMEOUT_SECONDS + length / _MIN_BYTES_PER_SECOND
            # In an emptied folder the fencing tokens begin again, so these shards could pass for new ones.
            if not self._belongs_to_job(folder):
                raise SaveError("the folder was emptied, or another job has taken it over")

        return write_shards(shm_path, copies, CheckpointFolder(folder), before_shard)

    def _belongs_to_job(self, folder: Path) -> bool:
        return any(
            record.start.uid == self._job_uid and path / ownership.subfolder(record.number) == folder
            for path in (folder, folder.parent)
            for record in ownership.read_owner(storage_at(path)).entries
        )


def write_shards(
    shm_path: Path, copies: Sequence[ShardCopy], folder: CheckpointFolder, before_shard: Callable[[int], None]
) -> int | None:
    """Write a pod's `copies`, newest first, until storage has a complete snapshot. Return its step, if it has one.

    The job's other pods do the same meanwhile. `before_shard` gets the length of each shard that is to be written.
    """
    listing = folder.list()
    newest, suffix = _newest_checkpoint(listing), _suffix(listing)
    saved = (newest.fencing_token, newest.step) if newest else (0, 0)
    ids = {copy.header.snapshot_id for copy in copies}
    ids = {each for each in ids if each[:2] > saved and each.fencing_token <= listing.head}
    copies = [copy for copy in copies if copy.header.snapshot_id in ids]
    for copy in sorted(copies, key=lambda each: (each.header.snapshot_id, each.is_own), reverse=True):
        if folder.list().head != listing.head:  # another attempt has begun to train
            return None
        header, present = copy.header, set(folder.storage.list(SNAPSHOTS))
        if _is_needed(copy, present, suffix, _newest_complete(ids, present, suffix)):
            before_shard(header.length)
            name = _file_name(_OWN if copy.is_own else _REPLICA, header.rank, header.snapshot_id, suffix)
            head = header.encode().ljust(BODY_AT, b"\0")
            folder.storage.put(f"{SNAPSHOTS}/{name}", head, snapshot_slots.map_body(shm_path, copy))
    complete = _newest_complete(ids, set(folder.storage.list(SNAPSHOTS)), suffix)
    return complete.step if complete else None


def stored_copies(folder: CheckpointFolder) -> list[ShardCopy]:
    """Return the shards in storage that follow the newest checkpoint. A replica comes before its rank's own copy."""
    if not (names := sorted(folder.storage.list(SNAPSHOTS))):
        return []
    suffix, copies = _suffix(folder.list()), []
    markers = [name for name in names if name.startswith("resumed-")]
    for name in names:
        if name.endswith(suffix) and (header := _read_header(folder, name)):
            prefix = _restore_marker_prefix(folder, header.snapshot_id)
            copies.append(ShardCopy(name, header, sum(marker.startswith(prefix) for marker in markers)))
    return copies


def is_stored(copy: ShardCopy) -> bool:
    """Whether `copy` is in storage rather than in a slot."""
    return _AFTER in copy.name


def count_restore(folder: CheckpointFolder, copy: ShardCopy) -> None:
    """Count a restore by an empty file, since not all storage can change one. Each job uid has its own count."""
    prefix = _restore_marker_prefix(folder, copy.header.snapshot_id)
    folder.storage.create_if_absent(f"{SNAPSHOTS}/{prefix}{copy.restores + 1}")


def open_body(folder: CheckpointFolder, copy: ShardCopy) -> memoryview | None:
    """Return a stored shard's body, or None if it is gone or damaged."""
    try:
        body = map_body(folder, copy)
    except FileNotFoundError:
        return None
    return body if copy.header.matches(body) else None


def map_body(folder: CheckpointFolder, copy: ShardCopy) -> memoryview:
    """Return a stored shard's body without verifying it. A local file is mapped, so that it takes only page cache."""
    with folder.storage.open(f"{SNAPSHOTS}/{Path(copy.name).name}") as file:
        try:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))[BODY_AT:]
        except io.UnsupportedOperation:
            return memoryview(bytearray(file.read()))[BODY_AT:]


def _read_header(folder: CheckpointFolder, name: str) -> ShardHeader | None:
    try:
        with folder.storage.open(f"{SNAPSHOTS}/{name}") as file:
            head = file.read(BODY_AT)
    except OSError:
        return None
    return ShardHeader.decode(head) if len(head) == BODY_AT else None


def _is_needed(copy: ShardCopy, present: Collection[str], suffix: str, complete: SnapshotId | None) -> bool:
    """A rank's own copy is needed even beside a replica, since only it may hold more than plain data."""
    snapshot_id, rank = copy.header.snapshot_id, copy.header.rank
    if complete and complete > snapshot_id:
        return False
    kinds = (_OWN,) if copy.is_own else (_OWN, _REPLICA)
    return all(_file_name(kind, rank, snapshot_id, suffix) not in present for kind in kinds)


def _newest_complete(ids: Collection[SnapshotId], present: Collection[str], suffix: str) -> SnapshotId | None:
    def has_shard(snapshot_id: SnapshotId, rank: int) -> bool:
        return any(_file_name(kind, rank, snapshot_id, suffix) in present for kind in (_OWN, _REPLICA))

    return max((each for each in ids if all(has_shard(each, rank) for rank in range(each.world_size))), default=None)


def _newest_checkpoint(listing: Listing) -> CheckpointId | None:
    return next(iter(lineage(listing)), None)


def _suffix(listing: Listing) -> str:
    return f"{_AFTER}{_newest_checkpoint(listing) or 'none'}"


def _file_name(kind: str, rank: int, snapshot_id: SnapshotId, suffix: str) -> str:
    return f"{kind}-{rank:05d}.{CheckpointId(snapshot_id.fencing_token, snapshot_id.step)}{suffix}"


def _restore_marker_prefix(folder: CheckpointFolder, snapshot_id: SnapshotId) -> str:
    return f"resumed-{folder.job_uid}.{CheckpointId(snapshot_id.fencing_token, snapshot_id.step)}."
