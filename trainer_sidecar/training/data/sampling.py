"""Where training stands in its data. No I/O.

Which samples a loader of a map-style dataset has left in an epoch, so that it goes there without loading any.

Running through an epoch again with the same random numbers, where data draws them from the global generators.

A replay starts from the epoch's random state, but lacks the steps between the items. So wherever a step has drawn from
a generator that the data then draws from, the generator's state is noted in the position, and the replay sets it there.

Those notes go into every snapshot. Once an epoch has `_MOST_NOTES`, the data gets a stream of its own from that
generator for the rest of the epoch, which needs no more of them.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DistributedSampler

from trainer_sidecar.checkpoint.state_dicts import to_bytes
from trainer_sidecar.training import rng
from trainer_sidecar.training.data.introspection import makes_order, parts_of, shared_order
from trainer_sidecar.training.data.workers import Padding
from trainer_sidecar.training.rng import GeneratorStates


@dataclass
class DataPosition:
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
class BatchSplit:
    """One rank's part of a global batch. All ranks have as many micro-batches, since each may hold a collective."""

    global_batch: int
    replicas: int
    sizes: tuple[int, ...]  # 0 for a micro-batch that only keeps the others company

    @classmethod
    def of(cls, global_batch: int, rank: int, replicas: int, batch_size: int) -> BatchSplit:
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


# These draw from a global generator with their first item, or never.
_DRAW_AT_ONCE = (
    *(BatchSampler, DistributedSampler, torch_data.SequentialSampler, torch_data.RandomSampler),
    *(torch_data.SubsetRandomSampler, torch_data.WeightedRandomSampler),
)


class ResumingSampler:
    """Stands in for the sampler of `loader`, in a copy of that loader. It calls the real one as the loader would."""

    def __init__(self, loader: Any) -> None:
        self.name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._loader = loader
        self._sampler = getattr(loader, self.name)
        self._shared = shared_order(loader)
        self._rest: Callable[[], Iterator[Any]] = lambda: iter(())
        samplers = filter(makes_order, parts_of(self._sampler).values())
        self._draws_late = not self._shared and any(type(each) not in _DRAW_AT_ONCE for each in samplers)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def start_over(self, position: DataPosition, deal: BatchSplit | None, watch: Callable[[Iterator[Any]], Any]) -> int:
        """Return how many items of padding come first: enough for the next batch to go to the worker whose it was."""
        self._position, self._deal, self._watch, self._done = position, deal, watch, position.batches
        workers = self._loader.num_workers
        self._padding = (self._done - 1) % workers + 1 if self._done and workers else 0
        return self._padding

    def skip(self) -> None:
        """Go to the position now, and not when the first item is wanted."""
        self._rest()

    def __iter__(self) -> Iterator[Any]:
        source = iter(()) if self._shared and (self._deal or self._position.samples) else iter(self._sampler)
        self._rest = rest = functools.cache(lambda: self._remaining(source))
        return self._each(rest)

    def _each(self, rest: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        yield from itertools.chain([Padding] * self._padding, rest())

    def _remaining(self, source: Iterator[Any]) -> Iterator[Any]:
        sampler, position = self._shared, self._position
        if sampler and self._deal:
            return _dealt(sampler, self._deal, position.epoch, position.samples or 0, drops_last(self._loader))
        if sampler and position.samples:
            order = _whole_order(sampler, position.epoch)
            share = share_of_rest(order, position.samples, sampler.rank, sampler.num_replicas, sampler.drop_last)
            batcher = self._loader.batch_sampler
            return iter(share if batcher is None else BatchSampler(share, batcher.batch_size, batcher.drop_last))
        source = self._watch(source) if self._draws_late else source
        skip(source, self._done)
        return source


def skip(items: Iterator[Any], count: int) -> None:
    next(itertools.islice(items, count, count), None)


def drops_last(loader: Any) -> bool:
    return bool(loader.batch_sampler.drop_last or loader.batch_sampler.sampler.drop_last)


def _dealt(
    sampler: DistributedSampler[Any], deal: BatchSplit, epoch: int, done: int, drop_last: bool
) -> Iterator[list[int]]:
    """The micro-batches of the steps that begin in this epoch."""
    order = _whole_order(sampler, epoch)
    later = itertools.chain.from_iterable(_whole_order(sampler, each) for each in itertools.count(epoch + 1))
    for start in range(done, len(order) - (deal.global_batch - 1 if drop_last else 0), deal.global_batch):
        samples = order[start : start + deal.global_batch]
        samples += itertools.islice(later, deal.global_batch - len(samples))
        yield from deal.micro_batches(samples, sampler.rank)


def _whole_order(sampler: DistributedSampler[Any], epoch: int) -> list[int]:
    alone: DistributedSampler[Any] = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    alone.set_epoch(epoch)
    return list(alone)


_MOST_NOTES = 256
_SAMPLED = 1024  # items of a tensor or list that go into a fingerprint


class ReplayableIterator(Iterator[Any]):
    """The epoch's `items`. Until `end_replay`, the caller must have rewound the global generators."""

    def __init__(self, items: Iterator[Any], position: DataPosition, on_other_order: Callable[[], None]) -> None:
        self._items = items
        self._position = position
        self._on_other_order = on_other_order
        self._number = 0
        self._notes: dict[int, GeneratorStates] | None = dict(position.draws)  # during the replay
        self._noted = 0
        self._left: GeneratorStates = {}  # each generator as the data left it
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
        self._left = rng.capture_global()

    def _replay(self, note: GeneratorStates | None) -> Any:
        if note is None:
            return next(self._items)
        rng.restore_global(note)
        try:
            return next(self._items)
        finally:
            self._count(note)

    def _draw(self) -> Any:
        before = rng.capture_global()
        scripts = {name: before[name] for name in self._private}
        rng.restore_global({name: self._left[name] for name in self._private})
        try:
            return next(self._items)
        finally:
            after = rng.capture_global()
            drawn = [name for name in before if name not in self._private and after[name] != before[name]]
            note = {name: before[name] for name in drawn if before[name] != self._left.get(name)}
            self._left.update({name: after[name] for name in (*drawn, *self._private)})
            if note:
                self._position.draws = (*self._position.draws, (self._number, note))
                if self._count(note):
                    seeded = rng.capture_global()
                    self._left.update({name: seeded[name] for name in note})
                    scripts.update({name: after[name] for name in note})
            rng.restore_global(scripts)

    def _count(self, note: GeneratorStates) -> bool:
        """If there are enough notes, seed this one's generators for the data alone."""
        self._noted += 1
        if self._noted < _MOST_NOTES:
            return False
        self._private.update(note)
        for name, state in note.items():
            rng.seed_global(name, rng.derive_seed(state))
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
