"""Where training stands in its data. No I/O."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class Position:
    epoch: int = 0
    batches: int = 0  # that this rank has trained on in this epoch
    samples: int | None = None  # that all ranks together have, where they share one order of samples
    # The random state from which this epoch's order was drawn: the global generators, and the loader's own.
    random_state: dict[str, Any] | None = None
    generator_states: Sequence[bytes] = ()


def share_of_rest(order: Sequence[int], done: int, rank: int, replicas: int, drop_last: bool) -> list[int]:
    """This rank's part of what is left of an epoch, dealt and evened out as DistributedSampler does it."""
    rest = list(order[done:])
    if drop_last:
        del rest[len(rest) - len(rest) % replicas :]
    else:
        rest += itertools.islice(itertools.cycle(order), -len(rest) % replicas)
    return rest[rank::replicas]
