"""Running through an epoch again with the same random numbers, where data draws them from the global generators.

A replay starts from the epoch's random state, but lacks the steps between the items. So wherever a step has drawn from
a generator that the data then draws from, the generator's state is noted in the position, and the replay sets it there.

Those notes go into every snapshot. Once an epoch has `_MOST_NOTES`, the data gets a stream of its own from that
generator for the rest of the epoch, which needs no more of them.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from trainer_sidecar.callback import generators, randomness
from trainer_sidecar.callback.generators import States
from trainer_sidecar.callback.positions import Position
from trainer_sidecar.checkpoint.tensors import to_bytes

_MOST_NOTES = 256
_SAMPLED = 1024  # items of a tensor or list that go into a fingerprint


class Draws(Iterator[Any]):
    """The epoch's `items`. Until `end_replay`, the caller must have rewound the global generators."""

    def __init__(self, items: Iterator[Any], position: Position, on_other_order: Callable[[], None]) -> None:
        self._items = items
        self._position = position
        self._on_other_order = on_other_order
        self._number = 0
        self._notes: dict[int, States] | None = dict(position.draws)  # during the replay
        self._noted = 0
        self._left: States = {}  # each generator as the data left it
        self._private: set[str] = set()

    def __next__(self) -> Any:
        try:
            item = self._draw() if self._notes is None else self._replay(self._notes.get(self._number))
        finally:
            self._number += 1
        if self._number == 1:
            before, self._position.first_item = self._position.first_item, _fingerprint(item)
            if before not in (None, self._position.first_item):
                self._on_other_order()
        return item

    def end_replay(self) -> None:
        self._notes = None
        self._position.draws = tuple(self._position.draws[: self._noted])
        self._left = generators.capture_global()

    def _replay(self, note: States | None) -> Any:
        if note is None:
            return next(self._items)
        generators.restore_global(note)
        try:
            return next(self._items)
        finally:
            self._count(note)

    def _draw(self) -> Any:
        before = generators.capture_global()
        scripts = {name: before[name] for name in self._private}
        generators.restore_global({name: self._left[name] for name in self._private})
        try:
            return next(self._items)
        finally:
            after = generators.capture_global()
            drawn = [name for name in before if name not in self._private and after[name] != before[name]]
            note = {name: before[name] for name in drawn if before[name] != self._left.get(name)}
            self._left.update({name: after[name] for name in (*drawn, *self._private)})
            if note:
                self._position.draws = (*self._position.draws, (self._number, note))
                if self._count(note):
                    seeded = generators.capture_global()
                    self._left.update({name: seeded[name] for name in note})
                    scripts.update({name: after[name] for name in note})
            generators.restore_global(scripts)

    def _count(self, note: States) -> bool:
        """If there are enough notes, seed this one's generators for the data alone."""
        self._noted += 1
        if self._noted < _MOST_NOTES:
            return False
        self._private.update(note)
        for name, state in note.items():
            generators.seed_global(name, randomness.derive_seed(state))
        return True


def _fingerprint(item: Any, total: int = 0) -> int:
    """Of what is on the CPU, so that no device is waited for."""
    if isinstance(item, Mapping):
        item = list(item.values())
    if isinstance(item, (list, tuple)):
        for member in item[:_SAMPLED]:
            total = _fingerprint(member, total)
    elif type(item) is torch.Tensor and item.is_cpu and item.layout is torch.strided and not item.is_nested:
        total = zlib.crc32(to_bytes(item.flatten()[:_SAMPLED]), total)
    elif isinstance(item, (int, float, str)):
        total = zlib.crc32(repr(item).encode(), total)
    return total
