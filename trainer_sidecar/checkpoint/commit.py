"""Which checkpoints count, and which may be deleted. No I/O.

Every start of training takes the next epoch, in two moves. It *claims* the number before it looks at the checkpoints,
and from then on older epochs delete nothing. Once it has restored, it *pins* the checkpoints that it takes over, and
from then on nothing else of an older epoch counts, whenever it was committed.

The checkpoint folder: its epochs, commits and deletions. Only rank 0 works on this level.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer_sidecar.bounded_read import FileRejected, read_at_most
from trainer_sidecar.checkpoint import manifest, ownership
from trainer_sidecar.checkpoint.manifest import Manifest, Pin
from trainer_sidecar.errors import DamagedError, RestoreError, SaveError

_NAME = re.compile(r"epoch-([0-9]{1,255})-step-([0-9]{1,255})(?:-([0-9]{1,255}))?")


@dataclass(frozen=True, order=True)
class CheckpointId:
    fencing_token: int
    step: int
    repeat: int = 0  # a script may save one step twice, and no folder is ever written twice

    def __str__(self) -> str:
        return f"epoch-{self.fencing_token:06d}-step-{self.step:09d}" + (f"-{self.repeat}" if self.repeat else "")

    @staticmethod
    def parse(name: str) -> CheckpointId | None:
        match = _NAME.fullmatch(name)
        if match is None:
            return None
        parsed = CheckpointId(*(int(number) for number in match.groups("0")))
        return parsed if str(parsed) == name else None


@dataclass(frozen=True)
class Listing:
    """What a checkpoint folder holds."""

    committed: frozenset[CheckpointId]
    unfinished: frozenset[CheckpointId]  # these have no manifest
    pins: Mapping[int, Sequence[CheckpointId]]

    @property
    def head(self) -> int:
        """The newest epoch that got as far as training, or 0."""
        return max([0, *self.pins, *(checkpoint.fencing_token for checkpoint in self.committed)])


def lineage(listing: Listing) -> list[CheckpointId]:
    """The checkpoints that may be restored, newest first."""
    # An epoch has commits but no pin when its folders were copied here, or when the pin is damaged.
    pinned = max(listing.pins, default=0)
    own = sorted((checkpoint for checkpoint in listing.committed if checkpoint.fencing_token >= pinned), reverse=True)
    present = listing.committed | listing.unfinished
    return own + [checkpoint for checkpoint in listing.pins.get(pinned, ()) if checkpoint in present]


def interrupted(listing: Listing) -> list[CheckpointId]:
    """The saves that were begun after the newest commit, and never finished."""
    newest = max([CheckpointId(listing.head, -1), *listing.committed])
    return sorted(checkpoint for checkpoint in listing.unfinished if checkpoint > newest)


def is_severed(listing: Listing) -> bool:
    """Whether the pinned checkpoints are gone while others remain, so that a fresh start would destroy work."""
    inherited = listing.pins.get(max(listing.pins, default=0))
    return bool(inherited and (listing.committed or listing.unfinished) and not lineage(listing))


def next_id(fencing_token: int, step: int, taken: Collection[CheckpointId]) -> CheckpointId:
    repeats = [other.repeat + 1 for other in taken if (other.fencing_token, other.step) == (fencing_token, step)]
    return CheckpointId(fencing_token, step, max(repeats, default=0))


def prunable(listing: Listing, fencing_token: int, newest_claim: int, keep: int) -> list[CheckpointId]:
    """What `epoch` may delete just after a commit, oldest first."""
    if max(newest_claim, listing.head) > fencing_token:
        return []
    kept = [checkpoint for checkpoint in lineage(listing) if checkpoint in listing.committed][:keep]
    present = listing.committed | listing.unfinished
    return sorted(
        checkpoint for checkpoint in present if checkpoint.fencing_token <= fencing_token and checkpoint not in kept
    )


def to_make_room(sizes: Sequence[tuple[CheckpointId, int]], free: int, needed: int) -> list[CheckpointId]:
    """The fewest of these, from the first on, that leave room for a save. None, if all of them would not."""
    for count in range(len(sizes) + 1):
        if free + sum(size for _, size in sizes[:count]) >= needed:
            return [checkpoint for checkpoint, _ in sizes[:count]]
    return []


def only(listing: Listing, chosen: Collection[CheckpointId]) -> Listing:
    return Listing(listing.committed.intersection(chosen), listing.unfinished.intersection(chosen), listing.pins)


MANIFEST = "manifest.json"
EPOCHS = "epochs"
_WRITTEN = "written"  # in `EPOCHS`: an empty file for each checkpoint that rtj began here, which no copy brings along
_SAVED = "saved"  # in `EPOCHS`, from the first commit on
_BREAK = "break"  # in `EPOCHS`: names the checkpoint that was saved after a `break`, and the job that saved it
_SNAPSHOTS = "snapshots"  # in `EPOCHS`: see `snapshots.stored`
_MARGIN = 1.02  # of the next checkpoint's size over the last one's
_EPOCH_FILE = re.compile(r"([0-9]+)\.(claim|pin)")


class CheckpointFolder:
    """It deletes only checkpoints that the same `writer` began in this very folder."""

    def __init__(self, path: Path, writer: str = "", job_uid: str = "") -> None:
        self.path = path
        self.is_after_break = False  # of the saves from now on
        self.job_uid = job_uid
        self.keep: int | None = None  # if it is set, `begin` makes room
        self._writer = hashlib.sha256(os.fsencode(writer)).hexdigest()[:12]
        self._seemed_to_fit = self._was_full = self._has_quota = False
        self._epoch: int | None = None
        self._pinned = False
        self._head_at_start = 0
        self._inherits: Sequence[CheckpointId] = ()

    @property
    def fencing_token(self) -> int | None:
        return self._epoch

    @property
    def snapshots_path(self) -> Path:
        return self.path / EPOCHS / _SNAPSHOTS

    def open(self) -> Listing:
        """Fence off older epochs, then look. A folder that can't be written can still be restored from."""
        with contextlib.suppress(OSError):  # `take_over` tries again, and reports it
            self._claim()
        listing = self.list()
        self._head_at_start = listing.head
        return listing

    def has_saved(self) -> bool:
        """Whether a checkpoint was ever committed here, or resumed from."""
        return _exists(self.path / EPOCHS / _SAVED) or any(self._newest_pin().values())

    def break_of_earlier_run(self) -> CheckpointId | None:
        """A start that the user made goes back to before a `break`, so that the script can decide on it again."""
        try:
            name, _, uid = read_at_most(self.path / EPOCHS / _BREAK, 1 << 12).decode(errors="replace").partition(" ")
        except (FileNotFoundError, FileRejected):
            return None
        checkpoint = CheckpointId.parse(name)
        return checkpoint if checkpoint in self.own() and not (uid and uid == self.job_uid) else None

    def take_over(self, inherits: Sequence[CheckpointId]) -> None:
        self._inherits = inherits
        self._own_epoch()

    def release_claim(self) -> None:
        """Give up a claim that led to no training."""
        if self._epoch is not None and not self._pinned:
            with contextlib.suppress(OSError):
                self._epoch_file(self._epoch, "claim").unlink()
            self._epoch = None

    def begin(self, step: int) -> CheckpointId:
        checkpoint = next_id(self._own_epoch(), step, self._checkpoints())
        if self.keep:
            with contextlib.suppress(OSError, DamagedError, RestoreError):  # the save may yet fit
                self._make_room(self.keep)
        self._note_as_own(checkpoint)
        if self.is_after_break:
            manifest.publish(self.path / EPOCHS / _BREAK, f"{checkpoint} {self.job_uid}".encode())
        self.path_of(checkpoint).mkdir()
        return checkpoint

    def handle_full_storage(self) -> None:
        """A save has run out of room, so the next `begin` makes more."""
        self._was_full = self._seemed_to_fit
        self.remove_snapshots()

    def commit(self, checkpoint: CheckpointId, contents: Manifest) -> None:
        folder = self.path_of(checkpoint)
        for record in contents.files:
            if not (folder / record.name).exists():
                raise SaveError(f"rank 0 cannot see {record.name}: the folder must be on a volume that all ranks share")
        self._refuse_if_superseded()
        manifest.sync_folder(folder)
        manifest.publish(folder / MANIFEST, manifest.encode(contents))
        manifest.sync_folder(folder)
        manifest.sync_folder(self.path)
        with contextlib.suppress(OSError):
            (self.path / EPOCHS / _SAVED).touch(exist_ok=False)

    def prune(self, keep: int) -> None:
        assert self._epoch is not None
        for checkpoint in self._prunable(keep):
            self.remove(checkpoint)
        self.remove_snapshots()
        for kind in ("claim", "pin"):
            for fencing_token in self._epochs(kind):
                if fencing_token < self._epoch:
                    self._epoch_file(fencing_token, kind).unlink(missing_ok=True)

    def remove(self, checkpoint: CheckpointId) -> None:
        folder = self.path_of(checkpoint)
        (folder / MANIFEST).unlink(missing_ok=True)  # first, so that half a checkpoint never looks committed
        shutil.rmtree(folder, ignore_errors=True)
        if not _exists(folder):
            self._own_file(checkpoint).unlink(missing_ok=True)

    def remove_snapshots(self) -> None:
        with contextlib.suppress(OSError):
            if self._epoch is not None and _exists(self.snapshots_path) and self._is_newest_claim():
                shutil.rmtree(self.snapshots_path)

    def own(self) -> frozenset[CheckpointId]:
        names = (name.partition(".") for name in names_in(self.path / EPOCHS / _WRITTEN))
        return frozenset(each for name, _, by in names if by == self._writer and (each := CheckpointId.parse(name)))

    def path_of(self, checkpoint: CheckpointId) -> Path:
        return self.path / str(checkpoint)

    def list(self) -> Listing:
        present = self._checkpoints()
        committed = frozenset(checkpoint for checkpoint in present if _exists(self.path_of(checkpoint) / MANIFEST))
        return Listing(committed, present - committed, self._newest_pin())

    def read_manifest(self, checkpoint: CheckpointId) -> Manifest:
        path = self.path_of(checkpoint) / MANIFEST
        try:
            return manifest.decode_manifest(read_at_most(path, manifest.MAX_BYTES))
        except FileNotFoundError:
            raise DamagedError(f"{MANIFEST} is missing") from None
        except (DamagedError, FileRejected) as error:
            raise DamagedError(f"{MANIFEST} {error}") from None
        except RestoreError as error:
            raise RestoreError(f"{path} {error}") from None

    def _prunable(self, keep: int) -> Sequence[CheckpointId]:
        assert self._epoch is not None
        newest_claim = max(self._epochs("claim"), default=0)
        return prunable(only(self.list(), self.own()), self._epoch, newest_claim, keep)

    def _make_room(self, keep: int) -> None:
        """Delete now what would go after the commit, and more if that is not enough, but never the newest."""
        was_full, self._was_full = self._was_full, False
        self._remove_unfinished()
        if not (counting := lineage(self.list())):
            return
        needed = int(_MARGIN * sum(record.size for record in self.read_manifest(counting[0]).files))
        free = shutil.disk_usage(self.path).free
        if free < needed:
            doomed = to_make_room([(each, self._size_of(each)) for each in self._prunable(1)], free, needed)
            self._seemed_to_fit = bool(doomed)
        else:
            self._seemed_to_fit = True
            self._has_quota |= was_full  # which the volume's free space doesn't show
            doomed = [*self._prunable(max(keep - 1, 1))] if self._has_quota else []
            doomed = doomed or ([*self._prunable(1)][:1] if was_full else [])
        for checkpoint in doomed:
            self.remove(checkpoint)

    def _remove_unfinished(self) -> None:
        """Only the newest epoch may, since an older one would take a save that is under way."""
        if self._is_newest_claim():
            for checkpoint in self.own() - self.list().committed - set(self._inherits):
                self.remove(checkpoint)

    def _is_newest_claim(self) -> bool:
        return self._epoch is None or self._epoch >= max(self._epochs("claim"), default=0)

    def _size_of(self, checkpoint: CheckpointId) -> int:
        return sum(file.stat().st_size for file in self.path_of(checkpoint).rglob("*"))

    def _adopt_unlisted(self) -> None:
        """Before rtj listed what it wrote, that was the pinned epoch's checkpoints and those that it took over."""
        if _exists(self.path / EPOCHS / _WRITTEN):
            return
        listing = self.list()
        (self.path / EPOCHS / _WRITTEN).mkdir(parents=True, exist_ok=True)
        for pinned, inherits in listing.pins.items():
            for checkpoint in listing.committed | listing.unfinished:
                if checkpoint.fencing_token == pinned or checkpoint in inherits or checkpoint in listing.unfinished:
                    self._note_as_own(checkpoint)

    def _note_as_own(self, checkpoint: CheckpointId) -> None:
        (self.path / EPOCHS / _WRITTEN).mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self._own_file(checkpoint).touch(exist_ok=False)

    def _own_file(self, checkpoint: CheckpointId) -> Path:
        return self.path / EPOCHS / _WRITTEN / f"{checkpoint}.{self._writer}"

    def _own_epoch(self) -> int:
        self._refuse_if_superseded()
        if not self._pinned:
            with contextlib.suppress(OSError):  # a partial save may have left no room even for the pin
                self._adopt_unlisted()
                self._remove_unfinished()
        fencing_token = self._claim() if self._epoch is None else self._epoch
        if not (self._pinned and _exists(self._epoch_file(fencing_token, "pin"))):
            (self.path / EPOCHS).mkdir(parents=True, exist_ok=True)
            manifest.publish(
                self._epoch_file(fencing_token, "pin"), manifest.encode(Pin(tuple(map(str, self._inherits))))
            )
            manifest.sync_folder(self.path / EPOCHS)
            self._pinned = True
        return fencing_token

    def _claim(self) -> int:
        (self.path / EPOCHS).mkdir(parents=True, exist_ok=True)
        used = [
            *self._epochs("claim"),
            *self._epochs("pin"),
            *(checkpoint.fencing_token for checkpoint in self._checkpoints()),
        ]
        fencing_token = max(used, default=0) + 1
        while True:
            try:
                self._epoch_file(fencing_token, "claim").touch(exist_ok=False)
            except FileExistsError:
                fencing_token += 1
            else:
                self._epoch = fencing_token
                return fencing_token

    def _refuse_if_superseded(self) -> None:
        newest = max(self._epochs("pin"), default=0)
        if newest > (self._head_at_start if self._epoch is None else self._epoch):
            raise SaveError(f"a later start of training (epoch {newest}) has taken over the folder")

    def _newest_pin(self) -> dict[int, Sequence[CheckpointId]]:
        for fencing_token in sorted(self._epochs("pin"), reverse=True):
            path = self._epoch_file(fencing_token, "pin")
            try:
                names = manifest.decode_pin(read_at_most(path, manifest.MAX_BYTES)).inherits
            except (DamagedError, FileRejected, FileNotFoundError):
                continue
            except RestoreError as error:
                raise RestoreError(f"{path} {error}") from None
            return {fencing_token: [checkpoint for checkpoint in map(CheckpointId.parse, names) if checkpoint]}
        return {}

    def _checkpoints(self) -> frozenset[CheckpointId]:
        return frozenset(checkpoint for checkpoint in map(CheckpointId.parse, names_in(self.path)) if checkpoint)

    def _epochs(self, kind: str) -> Sequence[int]:
        matches = map(_EPOCH_FILE.fullmatch, names_in(self.path / EPOCHS))
        return [int(match[1]) for match in matches if match and match[2] == kind]

    def _epoch_file(self, fencing_token: int, kind: str) -> Path:
        return self.path / EPOCHS / f"{fencing_token:06d}.{kind}"


def newest_checkpoint(path: str | os.PathLike[str]) -> Path:
    """The folder of the checkpoint that training would resume from. Checks every file, and writes nothing."""
    folder = CheckpointFolder(Path(path))
    for checkpoint in lineage(folder.list()):
        with contextlib.suppress(DamagedError):
            for record in folder.read_manifest(checkpoint).files:
                manifest.verify_file(folder.path_of(checkpoint), record)
            return folder.path_of(checkpoint)
    raise FileNotFoundError(f"{path} holds no intact checkpoint")


def read_owner(path: Path) -> ownership.PathOwner:
    try:
        return ownership.decode_owner(read_at_most(path / ownership.OWNER_FILE, ownership._MAX_OWNER_BYTES))
    except (FileNotFoundError, FileRejected):
        return ownership.PathOwner()


# Unlike pathlib's, these two don't take a failing volume for an empty one.
def names_in(path: Path) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []


def _exists(path: Path) -> bool:
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True
