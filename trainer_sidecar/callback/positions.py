"""Where training stands in its data. No I/O."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Position:
    epoch: int = 0
    batches: int = 0  # that this rank has trained on in this epoch
    samples: int | None = None  # that all ranks together have, where they share one order of samples
    # What this epoch's order was drawn from: the global generators, and the data's own generators and attributes.
    random_state: dict[str, Any] | None = None
    generator_states: Sequence[bytes] = ()  # in checkpoints of earlier releases, instead of `at_start`
    at_start: Mapping[str, Any] | None = None
    draws: Sequence[tuple[int, Any]] = ()  # the notes of `Draws`
    first_item: int | None = None  # its fingerprint
    # By the loader's path, what its workers start from: as of this batch, or if the epoch is replayed, of its start.
    workers: Mapping[str, Any] = field(default_factory=dict)


def share_of_rest(order: Sequence[int], done: int, rank: int, replicas: int, drop_last: bool) -> list[int]:
    """This rank's part of what is left of an epoch, dealt and evened out as DistributedSampler does it."""
    rest = list(order[done:])
    if drop_last:
        del rest[len(rest) - len(rest) % replicas :]
    else:
        rest += itertools.islice(itertools.cycle(order), -len(rest) % replicas)
    return rest[rank::replicas]


@dataclass(frozen=True)
class Deal:
    """One rank's part of a global batch. All ranks have as many micro-batches, since each may hold a collective."""

    global_batch: int
    replicas: int
    sizes: tuple[int, ...]  # 0 for a micro-batch that only keeps the others company

    @classmethod
    def of(cls, global_batch: int, rank: int, replicas: int, batch_size: int) -> Deal:
        most = -(-global_batch // replicas)
        fewest = -(-most // batch_size)
        # Micro-batches of one size are worth a few more of them.
        even = (count for count in range(fewest, 2 * fewest + 1) if global_batch % (replicas * count) == 0)
        count, own = next(even, fewest), len(range(rank, global_batch, replicas))
        return cls(global_batch, replicas, tuple(len(range(index, own, count)) for index in range(count)))

    @property
    def is_even(self) -> bool:
        return self.global_batch % (self.replicas * len(self.sizes)) == 0

    def weight(self, index: int) -> float:
        """Ranks average their gradients, and each sample is to count alike."""
        return self.sizes[index] * self.replicas / self.global_batch

    def micro_batches(self, samples: Sequence[int], rank: int) -> Iterator[list[int]]:
        own = iter(samples[rank :: self.replicas])
        for size in self.sizes:
            yield list(itertools.islice(own, size)) or [samples[0]]
