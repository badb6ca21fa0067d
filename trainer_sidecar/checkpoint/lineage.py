"""Which checkpoints count, and which may be deleted. No I/O.

Every start of training takes the next epoch, in two moves. It *claims* the number before it looks at the checkpoints,
and from then on older epochs delete nothing. Once it has restored, it *pins* the checkpoints that it takes over, and
from then on nothing else of an older epoch counts, whenever it was committed.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

_NAME = re.compile(r"epoch-([0-9]{1,255})-step-([0-9]{1,255})(?:-([0-9]{1,255}))?")


@dataclass(frozen=True, order=True)
class CheckpointId:
    epoch: int
    step: int
    repeat: int = 0  # a script may save one step twice, and no folder is ever written twice

    def __str__(self) -> str:
        return f"epoch-{self.epoch:06d}-step-{self.step:09d}" + (f"-{self.repeat}" if self.repeat else "")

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
        return max([0, *self.pins, *(checkpoint.epoch for checkpoint in self.committed)])


def lineage(listing: Listing) -> list[CheckpointId]:
    """The checkpoints that may be restored, newest first."""
    # An epoch has commits but no pin when its folders were copied here, or when the pin is damaged.
    pinned = max(listing.pins, default=0)
    own = sorted((checkpoint for checkpoint in listing.committed if checkpoint.epoch >= pinned), reverse=True)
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


def next_id(epoch: int, step: int, taken: Collection[CheckpointId]) -> CheckpointId:
    repeats = [other.repeat + 1 for other in taken if (other.epoch, other.step) == (epoch, step)]
    return CheckpointId(epoch, step, max(repeats, default=0))


def prunable(listing: Listing, epoch: int, newest_claim: int, keep: int) -> list[CheckpointId]:
    """What `epoch` may delete just after a commit, oldest first."""
    if max(newest_claim, listing.head) > epoch:
        return []
    kept = [checkpoint for checkpoint in lineage(listing) if checkpoint in listing.committed][:keep]
    present = listing.committed | listing.unfinished
    return sorted(checkpoint for checkpoint in present if checkpoint.epoch <= epoch and checkpoint not in kept)


def to_make_room(sizes: Sequence[tuple[CheckpointId, int]], free: int, needed: int) -> list[CheckpointId]:
    """The fewest of these, from the first on, that leave room for a save. None, if all of them would not."""
    for count in range(len(sizes) + 1):
        if free + sum(size for _, size in sizes[:count]) >= needed:
            return [checkpoint for checkpoint, _ in sizes[:count]]
    return []


def only(listing: Listing, chosen: Collection[CheckpointId]) -> Listing:
    return Listing(listing.committed.intersection(chosen), listing.unfinished.intersection(chosen), listing.pins)
