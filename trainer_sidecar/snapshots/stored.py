"""Snapshots on the checkpoint volume: those that pods wrote out, since no ranks were left to make a checkpoint.

A file is one slot's content. Its name says which checkpoint was the newest, and it counts only while that one still
is, so deleting a checkpoint also takes back the steps after it. The supervisor writes them, so this imports no torch.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from trainer_sidecar.checkpoint import files, lineage
from trainer_sidecar.checkpoint.folder import Folder, names_in
from trainer_sidecar.checkpoint.lineage import CheckpointId, Listing
from trainer_sidecar.snapshots import slots
from trainer_sidecar.snapshots.home import was_written_here
from trainer_sidecar.snapshots.slots import Copy, Moment

_AFTER = ".after-"


def write_out(home: Path, copies: Sequence[Copy], folder: Folder, on_piece: Callable[[int], None]) -> int | None:
    """Write a pod's `copies` until the volume has a whole snapshot, and return its step if it then has.

    The job's other pods do the same meanwhile. `on_piece` gets the length of each before it is written.
    """
    listing = folder.list()
    newest, ending = _newest(listing), _ending(listing)
    floor = (newest.epoch, newest.step) if newest else (0, 0)
    copies = [copy for copy in copies if copy.header.moment[:2] > floor and copy.header.moment.epoch <= listing.head]
    moments = {copy.header.moment for copy in copies}
    for copy in sorted(copies, key=lambda each: (each.header.moment, was_written_here(each)), reverse=True):
        if folder.list().head != listing.head:  # training has gone on
            return None
        present = set(names_in(folder.snapshots_path))
        if _is_missing(copy, present, ending, _newest_whole(moments, present, ending)):
            on_piece(copy.header.length)
            folder.snapshots_path.mkdir(exist_ok=True)
            kind = "own" if was_written_here(copy) else "guest"
            path = folder.snapshots_path / _name(kind, copy.header.rank, copy.header.moment, ending)
            files.publish(path, copy.header.encode().ljust(slots.BODY_AT, b"\0"), slots.map_body(home, copy))
            files.sync_folder(folder.snapshots_path)
    whole = _newest_whole(moments, set(names_in(folder.snapshots_path)), ending)
    return whole.step if whole else None


def copies_in(folder: Folder) -> list[Copy]:
    """A guest's copy comes before the one that its rank's own pod wrote."""
    if not (names := sorted(names_in(folder.snapshots_path))):
        return []
    ending = _ending(folder.list())
    copies = (slots.read_copy(folder.snapshots_path / name) for name in names if name.endswith(ending))
    marks = [name for name in names if name.startswith("resumed-")]
    return [copy._replace(recalls=_recalls(folder, copy.header.moment, marks)) for copy in copies if copy]


def is_stored(copy: Copy) -> bool:
    return _AFTER in copy.name


def count_recall(folder: Folder, copy: Copy) -> None:
    """By an empty file, since not every volume can change one. A job that is applied again starts its own count."""
    (folder.snapshots_path / f"{_mark(folder, copy.header.moment)}{copy.recalls + 1}").touch()


def open_body(folder: Folder, copy: Copy) -> memoryview | None:
    """Return None if it is not as it was written."""
    try:
        body = map_body(folder, copy)
    except FileNotFoundError:
        return None
    return body if slots.is_intact(body, copy.header) else None


def map_body(folder: Folder, copy: Copy) -> memoryview:
    with open(folder.snapshots_path / Path(copy.name).name, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))[slots.BODY_AT :]


def _is_missing(copy: Copy, present: Collection[str], ending: str, whole: Moment | None) -> bool:
    """A rank's own copy is wanted even beside a guest's, since only it may hold more than plain data."""
    moment, rank = copy.header.moment, copy.header.rank
    kinds = ("own",) if was_written_here(copy) else ("own", "guest")
    return not (whole and whole > moment) and all(_name(kind, rank, moment, ending) not in present for kind in kinds)


def _newest_whole(moments: Collection[Moment], present: Collection[str], ending: str) -> Moment | None:
    def has(moment: Moment, rank: int) -> bool:
        return any(_name(kind, rank, moment, ending) in present for kind in ("own", "guest"))

    return max((each for each in moments if all(has(each, rank) for rank in range(each.world_size))), default=None)


def _newest(listing: Listing) -> CheckpointId | None:
    return next(iter(lineage.lineage(listing)), None)


def _ending(listing: Listing) -> str:
    return f"{_AFTER}{_newest(listing) or 'none'}"


def _name(kind: str, rank: int, moment: Moment, ending: str) -> str:
    return f"{kind}-{rank:05d}.{CheckpointId(moment.epoch, moment.step)}{ending}"


def _mark(folder: Folder, moment: Moment) -> str:
    return f"resumed-{folder.job_uid}.{CheckpointId(moment.epoch, moment.step)}."


def _recalls(folder: Folder, moment: Moment, marks: Collection[str]) -> int:
    return sum(name.startswith(_mark(folder, moment)) for name in marks)
