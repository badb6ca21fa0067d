"""A training's folder of checkpoints: fencing, committing and pruning. Only rank 0 changes anything on this level.

A rank that is cut off from its job may still reach storage. So every start of training takes the next *fencing token*,
a number that the stored names call an "epoch". It does so in two steps:

1. It *claims* the token before it lists the checkpoints. From then on, holders of older tokens delete nothing.
2. Once it has restored, it *pins* the checkpoints that it takes over. From then on, no other checkpoint of an older
   token counts, whenever it was committed.

The checkpoints that count are the *lineage*. The functions at the top decide from a `Listing`, without I/O, and
`CheckpointFolder` applies their decisions to a `Storage`.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer_sidecar.bounded_read import FileRejected
from trainer_sidecar.checkpoint import manifest
from trainer_sidecar.checkpoint.manifest import Manifest, Pin
from trainer_sidecar.checkpoint.storage import Storage, storage_at
from trainer_sidecar.errors import DamagedError, RestoreError, SaveError

MANIFEST = "manifest.json"
EPOCHS = "epochs"  # claims, pins and the keys below
SNAPSHOTS = f"{EPOCHS}/snapshots"  # see `memory.flush`
_WRITTEN = f"{EPOCHS}/written"  # an empty file for each checkpoint that rtj began here, which a copied one lacks
_WRITTEN_IN_USE = f"{_WRITTEN}/listed"  # keeps that prefix in existence while it lists no checkpoint
_SAVED = f"{EPOCHS}/saved"  # exists from the first commit on
_BREAK = f"{EPOCHS}/break"  # names the checkpoint that was saved after a `break`, and the job that saved it

_GROWTH = 1.02  # the next checkpoint's assumed size, over the last one's
_CHECKPOINT_NAME = re.compile(r"epoch-([0-9]{1,255})-step-([0-9]{1,255})(?:-([0-9]{1,255}))?")
_TOKEN_FILE = re.compile(r"([0-9]+)\.(claim|pin)")


@dataclass(frozen=True, order=True)
class CheckpointId:
    """Names a checkpoint's folder. Later checkpoints compare as greater."""

    fencing_token: int
    step: int
    repeat: int = 0  # a script may save one step twice, and no folder is ever written twice

    def __str__(self) -> str:
        return f"epoch-{self.fencing_token:06d}-step-{self.step:09d}" + (f"-{self.repeat}" if self.repeat else "")

    @staticmethod
    def parse(name: str) -> CheckpointId | None:
        """Return None unless `name` is exactly as rtj would write it."""
        match = _CHECKPOINT_NAME.fullmatch(name)
        if match is None:
            return None
        parsed = CheckpointId(*(int(number) for number in match.groups("0")))
        return parsed if str(parsed) == name else None


@dataclass(frozen=True)
class Listing:
    """What a checkpoint folder holds."""

    committed: frozenset[CheckpointId]
    unfinished: frozenset[CheckpointId]  # these have no manifest
    pins: Mapping[int, Sequence[CheckpointId]]  # by fencing token

    @property
    def head(self) -> int:
        """The newest fencing token whose holder got as far as training, or 0."""
        return max([0, *self.pins, *(checkpoint.fencing_token for checkpoint in self.committed)])

    def restricted_to(self, chosen: Collection[CheckpointId]) -> Listing:
        return Listing(self.committed.intersection(chosen), self.unfinished.intersection(chosen), self.pins)


def lineage(listing: Listing) -> list[CheckpointId]:
    """Return the checkpoints that may be restored, newest first."""
    # A token has commits but no pin when its checkpoints were copied here, or when the pin is damaged.
    pinned = max(listing.pins, default=0)
    since_pin = sorted((each for each in listing.committed if each.fencing_token >= pinned), reverse=True)
    present = listing.committed | listing.unfinished
    return since_pin + [checkpoint for checkpoint in listing.pins.get(pinned, ()) if checkpoint in present]


def interrupted(listing: Listing) -> list[CheckpointId]:
    """Return the saves that were begun after the newest commit and never finished."""
    newest = max([CheckpointId(listing.head, -1), *listing.committed])
    return sorted(checkpoint for checkpoint in listing.unfinished if checkpoint > newest)


def has_lost_lineage(listing: Listing) -> bool:
    """Whether the pinned checkpoints are gone while others remain, so that a start at step 0 would destroy work."""
    inherited = listing.pins.get(max(listing.pins, default=0))
    return bool(inherited and (listing.committed or listing.unfinished) and not lineage(listing))


def next_id(fencing_token: int, step: int, taken: Collection[CheckpointId]) -> CheckpointId:
    repeats = [other.repeat + 1 for other in taken if (other.fencing_token, other.step) == (fencing_token, step)]
    return CheckpointId(fencing_token, step, max(repeats, default=0))


def prunable(listing: Listing, fencing_token: int, newest_claim: int, keep: int) -> list[CheckpointId]:
    """Return what the holder of `fencing_token` may delete just after a commit, oldest first."""
    if max(newest_claim, listing.head) > fencing_token:
        return []
    kept = [checkpoint for checkpoint in lineage(listing) if checkpoint in listing.committed][:keep]
    present = listing.committed | listing.unfinished
    return sorted(each for each in present if each.fencing_token <= fencing_token and each not in kept)


def choose_to_make_room(sizes: Sequence[tuple[CheckpointId, int]], free: int, needed: int) -> list[CheckpointId]:
    """Return the shortest prefix of `sizes` whose deletion leaves `needed` bytes free, or nothing if none does."""
    for count in range(len(sizes) + 1):
        if free + sum(size for _, size in sizes[:count]) >= needed:
            return [checkpoint for checkpoint, _ in sizes[:count]]
    return []


class CheckpointFolder:
    """One start of training's handle on its checkpoints.

    A start calls `claim_and_list`, restores, and calls `take_over`. Each save is then `begin`, `commit` and `prune`.
    Only checkpoints that the same `job` began in this very folder are ever deleted.
    """

    def __init__(self, path: Path, job: str = "", job_uid: str = "") -> None:
        self.path = path
        self.storage = storage_at(path)
        self.job_uid = job_uid
        self.is_after_break = False  # whether the saves from now on follow a `break` out of the training loop
        self.keep: int | None = None  # if this is set, `begin` deletes old checkpoints early when storage is full
        self._job_digest = hashlib.sha256(os.fsencode(job)).hexdigest()[:12]
        self._token: int | None = None
        self._is_pinned = False
        self._head_at_start = 0
        self._inherits: Sequence[CheckpointId] = ()
        self._seemed_to_fit = False  # by the free space, as the last save began
        self._failed_unexpectedly = False  # that save ran out of room all the same
        self._has_quota = False  # there is a limit that the free space doesn't show

    @property
    def fencing_token(self) -> int | None:
        return self._token

    @property
    def snapshots_path(self) -> Path:
        return self.path / SNAPSHOTS

    def path_of(self, checkpoint: CheckpointId) -> Path:
        return self.path / str(checkpoint)

    def storage_of(self, checkpoint: CheckpointId) -> Storage:
        return storage_at(self.path_of(checkpoint))

    # Reading.

    def list(self) -> Listing:
        present = self._checkpoints()
        committed = frozenset(each for each in present if self._exists(f"{each}/{MANIFEST}"))
        return Listing(committed, present - committed, self._newest_pin())

    def read_manifest(self, checkpoint: CheckpointId) -> Manifest:
        key = f"{checkpoint}/{MANIFEST}"
        try:
            return manifest.decode_manifest(self.storage.read(key, manifest.MAX_BYTES))
        except FileNotFoundError:
            raise DamagedError(f"{MANIFEST} is missing") from None
        except (DamagedError, FileRejected) as error:
            raise DamagedError(f"{MANIFEST} {error}") from None
        except RestoreError as error:
            raise RestoreError(f"{self.path / key} {error}") from None

    def has_saved(self) -> bool:
        """Whether a checkpoint was ever committed here, or resumed from."""
        return self._exists(_SAVED) or any(self._newest_pin().values())

    def written_by_this_job(self) -> frozenset[CheckpointId]:
        names = (name.partition(".") for name in self.storage.list(_WRITTEN))
        return frozenset(each for name, _, by in names if by == self._job_digest and (each := CheckpointId.parse(name)))

    def break_of_earlier_run(self) -> CheckpointId | None:
        """Return the checkpoint that was saved after a `break`, unless this very job saved it.

        A run that the user starts resumes from the checkpoint before, so that the script can decide again.
        """
        try:
            name, _, uid = self.storage.read(_BREAK, 1 << 12).decode(errors="replace").partition(" ")
        except (FileNotFoundError, FileRejected):
            return None
        checkpoint = CheckpointId.parse(name)
        return checkpoint if checkpoint in self.written_by_this_job() and not (uid and uid == self.job_uid) else None

    # Fencing.

    def claim_and_list(self) -> Listing:
        """Claim the next fencing token, then list the folder. One that can't be written can still be restored from."""
        with contextlib.suppress(OSError):  # `take_over` tries again, and reports the error
            self._claim()
        listing = self.list()
        self._head_at_start = listing.head
        return listing

    def take_over(self, inherits: Sequence[CheckpointId]) -> None:
        """Pin `inherits` as the only checkpoints of older tokens that count."""
        self._inherits = inherits
        self._ensure_pinned()

    def release_claim(self) -> None:
        """Give up a claim that led to no training, so that a start that is still running may prune again."""
        if self._token is not None and not self._is_pinned:
            with contextlib.suppress(OSError):
                self.storage.delete(_token_key(self._token, "claim"))
            self._token = None

    def _claim(self) -> int:
        used = [*self._tokens("claim"), *self._tokens("pin"), *(each.fencing_token for each in self._checkpoints())]
        token = max(used, default=0) + 1
        while not self.storage.create_if_absent(_token_key(token, "claim")):
            token += 1
        self._token = token
        return token

    def _ensure_pinned(self) -> int:
        """Return the fencing token, after writing its claim and its pin if storage has refused or lost them."""
        self._raise_if_superseded()
        if not self._is_pinned:
            with contextlib.suppress(OSError):  # a partial save may have left no room even for the pin
                self._adopt_unlisted()
                self._remove_unfinished()
        token = self._claim() if self._token is None else self._token
        if not (self._is_pinned and self._exists(_token_key(token, "pin"))):
            self.storage.put(_token_key(token, "pin"), manifest.encode(Pin(tuple(map(str, self._inherits)))))
            self._is_pinned = True
        return token

    def _raise_if_superseded(self) -> None:
        newest = max(self._tokens("pin"), default=0)
        if newest > (self._head_at_start if self._token is None else self._token):
            raise SaveError(f"a later start of training (fencing token {newest}) has taken over the folder")

    def _has_newest_claim(self) -> bool:
        return self._token is None or self._token >= max(self._tokens("claim"), default=0)

    def _newest_pin(self) -> dict[int, Sequence[CheckpointId]]:
        """Return the newest intact pin by its token, or nothing."""
        for token in sorted(self._tokens("pin"), reverse=True):
            key = _token_key(token, "pin")
            try:
                names = manifest.decode_pin(self.storage.read(key, manifest.MAX_BYTES)).inherits
            except (DamagedError, FileRejected, FileNotFoundError):
                continue
            except RestoreError as error:
                raise RestoreError(f"{self.path / key} {error}") from None
            return {token: [checkpoint for checkpoint in map(CheckpointId.parse, names) if checkpoint]}
        return {}

    def _tokens(self, kind: str) -> Sequence[int]:
        matches = map(_TOKEN_FILE.fullmatch, self.storage.list(EPOCHS))
        return [int(match[1]) for match in matches if match and match[2] == kind]

    # Saving.

    def begin(self, step: int) -> CheckpointId:
        """Name a new checkpoint, and record that this job writes it. Old ones may be deleted to make room."""
        checkpoint = next_id(self._ensure_pinned(), step, self._checkpoints())
        if self.keep:
            with contextlib.suppress(OSError, DamagedError, RestoreError):  # the save may still fit
                self._make_room(self.keep)
        self.storage.create_if_absent(self._written_key(checkpoint))
        if self.is_after_break:
            self.storage.put(_BREAK, f"{checkpoint} {self.job_uid}".encode())
        self.storage_of(checkpoint).create_root()  # before the other ranks look for it, as NFS caches its absence
        return checkpoint

    def commit(self, checkpoint: CheckpointId, contents: Manifest) -> None:
        """Write the manifest, which makes the checkpoint count. Its other files must be durable already."""
        for record in contents.files:
            if not self._exists(f"{checkpoint}/{record.name}"):
                raise SaveError(f"rank 0 cannot see {record.name}: the folder must be on a volume that all ranks share")
        self._raise_if_superseded()
        self.storage.put(f"{checkpoint}/{MANIFEST}", manifest.encode(contents))
        with contextlib.suppress(OSError):
            self.storage.create_if_absent(_SAVED)

    def handle_full_storage(self) -> None:
        """After a save has run out of room, delete the stored snapshots, and have the next `begin` delete more."""
        self._failed_unexpectedly = self._seemed_to_fit
        self.remove_snapshots()

    # Deleting.

    def prune(self, keep: int) -> None:
        """After a commit, delete all but the newest `keep` checkpoints, the stored snapshots and older tokens."""
        assert self._token is not None
        for checkpoint in self._prunable(keep):
            self.remove(checkpoint)
        self.remove_snapshots()
        for kind in ("claim", "pin"):
            for token in self._tokens(kind):
                if token < self._token:
                    self.storage.delete(_token_key(token, kind))

    def remove(self, checkpoint: CheckpointId) -> None:
        self.storage.delete(f"{checkpoint}/{MANIFEST}")  # first, so that half a checkpoint never looks committed
        try:
            self.storage.delete_prefix(str(checkpoint))
        except OSError:
            return  # it stays on record, so the next `prune` tries again
        self.storage.delete(self._written_key(checkpoint))

    def remove_snapshots(self) -> None:
        with contextlib.suppress(OSError):
            if self._token is not None and self._has_prefix(SNAPSHOTS) and self._has_newest_claim():
                self.storage.delete_prefix(SNAPSHOTS)

    def _prunable(self, keep: int) -> Sequence[CheckpointId]:
        assert self._token is not None
        newest_claim = max(self._tokens("claim"), default=0)
        return prunable(self.list().restricted_to(self.written_by_this_job()), self._token, newest_claim, keep)

    def _make_room(self, keep: int) -> None:
        """If the save won't fit, delete what would go after its commit, and more if need be, but never the newest."""
        failed_unexpectedly, self._failed_unexpectedly = self._failed_unexpectedly, False
        self._remove_unfinished()
        if not (restorable := lineage(self.list())):
            return
        needed = int(_GROWTH * sum(record.size for record in self.read_manifest(restorable[0]).files))
        free = self.storage.free_bytes()
        if free is not None and free < needed:
            sizes = [(each, sum(self.storage.walk(str(each)).values())) for each in self._prunable(1)]
            to_delete = choose_to_make_room(sizes, free, needed)
            self._seemed_to_fit = bool(to_delete)
        else:
            self._seemed_to_fit = True
            self._has_quota |= failed_unexpectedly
            to_delete = [*self._prunable(max(keep - 1, 1))] if self._has_quota else []
            to_delete = to_delete or ([*self._prunable(1)][:1] if failed_unexpectedly else [])
        for checkpoint in to_delete:
            self.remove(checkpoint)

    def _remove_unfinished(self) -> None:
        """Only the newest token's holder may, since any other could delete a save that is under way."""
        if self._has_newest_claim():
            for checkpoint in self.written_by_this_job() - self.list().committed - set(self._inherits):
                self.remove(checkpoint)

    def _adopt_unlisted(self) -> None:
        """In a folder from before `_WRITTEN` existed, record the checkpoints that rtj must have written."""
        if self._has_prefix(_WRITTEN):
            return
        listing = self.list()
        self.storage.create_if_absent(_WRITTEN_IN_USE)
        for pinned, inherits in listing.pins.items():
            for checkpoint in listing.committed | listing.unfinished:
                if checkpoint.fencing_token == pinned or checkpoint in inherits or checkpoint in listing.unfinished:
                    self.storage.create_if_absent(self._written_key(checkpoint))

    def _written_key(self, checkpoint: CheckpointId) -> str:
        return f"{_WRITTEN}/{checkpoint}.{self._job_digest}"

    def _checkpoints(self) -> frozenset[CheckpointId]:
        return frozenset(checkpoint for checkpoint in map(CheckpointId.parse, self.storage.list()) if checkpoint)

    def _exists(self, key: str) -> bool:
        return self.storage.size(key) is not None

    def _has_prefix(self, prefix: str) -> bool:
        parent, _, name = prefix.rpartition("/")
        return name in self.storage.list(parent)


def _token_key(fencing_token: int, kind: str) -> str:
    return f"{EPOCHS}/{fencing_token:06d}.{kind}"


def newest_checkpoint(path: str | os.PathLike[str]) -> Path:
    """Return the folder of the checkpoint that training would resume from. Verifies every file, and writes nothing."""
    folder = CheckpointFolder(Path(path))
    for checkpoint in lineage(folder.list()):
        with contextlib.suppress(DamagedError):
            storage = folder.storage_of(checkpoint)
            for record in folder.read_manifest(checkpoint).files:
                manifest.verify_file(storage, record)
            return storage.download_folder()
    raise FileNotFoundError(f"{path} holds no intact checkpoint")
