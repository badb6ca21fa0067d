"""The position in an epoch, and two ways to get back to it.

`ResumingSampler` takes a map-style loader there by skipping indices, without loading any sample. With a plain
DistributedSampler it can also divide the rest of the epoch among another number of ranks, or by a `BatchSplit`.

`ReplayableIterator` runs through an epoch again with the same random numbers. A replay starts from the epoch's random
state, but lacks the training steps between the items. So whenever a step has drawn from a global generator that the
data then draws from, the generator's state is recorded in the position, and the replay sets it again at that item.
Those records go into every snapshot. To bound them, after `_MAX_RECORDS` in an epoch the data gets a private stream of
that generator for the rest of the epoch.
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
from trainer_sidecar.training.data.introspection import distributed_sampler_of, is_iterated, parts_of
from trainer_sidecar.training.data.workers import Padding
from trainer_sidecar.training.rng import GeneratorStates

_MAX_RECORDS = 256
_FINGERPRINT_ITEMS = 1024  # of each tensor or list
# These samplers draw from a global generator only for their first item, or never.
_EAGER_SAMPLERS = (
    *(BatchSampler, DistributedSampler, torch_data.SequentialSampler, torch_data.RandomSampler),
    *(torch_data.SubsetRandomSampler, torch_data.WeightedRandomSampler),
)


@dataclass
class DataPosition:
    """Where a rank is in its data. The names of the fields are keys in checkpoints."""

    epoch: int = 0
    batches: int = 0
    """How many batches this rank has trained on in this epoch."""
    samples: int | None = None
    """With a plain DistributedSampler, how many samples all ranks together have trained on in this epoch."""
    random_state: dict[str, Any] | None = None
    """The global generators as the epoch began."""
    generator_states: Sequence[bytes] = ()
    """The data's own torch generators as the epoch began, in checkpoints that have no `at_start`."""
    at_start: Mapping[str, Any] | None = None
    """The data's own generators and attributes as the epoch began."""
    draws: Sequence[tuple[int, Any]] = ()
    """The records of `ReplayableIterator`: an item's index, and the generator states to set before drawing it."""
    first_item: int | None = None
    """A fingerprint of the epoch's first item."""
    workers: Mapping[str, Any] = field(default_factory=dict)
    """By a loader's path, its workers' states: after this batch, or at the epoch's start if the epoch is replayed."""


def share_of_rest(order: Sequence[int], done: int, rank: int, replicas: int, drop_last: bool) -> list[int]:
    """Return this rank's samples after the first `done` of `order`, padded or cut as DistributedSampler does it."""
    rest = list(order[done:])
    if drop_last:
        del rest[len(rest) - len(rest) % replicas :]
    else:
        rest += itertools.islice(itertools.cycle(order), -len(rest) % replicas)
    return rest[rank::replicas]


@dataclass(frozen=True)
class BatchSplit:
    """One rank's micro-batches of a global batch.

    All ranks get the same number of micro-batches, since each one may run a collective.
    """

    global_batch: int
    replicas: int
    sizes: tuple[int, ...]  # 0 for a filler, which has one sample and a weight of 0

    @classmethod
    def of(cls, global_batch: int, rank: int, replicas: int, batch_size: int) -> BatchSplit:
        """Split `global_batch` into micro-batches of at most `batch_size`."""
        most = -(-global_batch // replicas)
        fewest = -(-most // batch_size)
        # Accept up to twice as many micro-batches if that makes them all the same size.
        even = (count for count in range(fewest, 2 * fewest + 1) if global_batch % (replicas * count) == 0)
        count, own = next(even, fewest), len(range(rank, global_batch, replicas))
        return cls(global_batch, replicas, tuple(len(range(index, own, count)) for index in range(count)))

    @property
    def is_even(self) -> bool:
        return self.global_batch % (self.replicas * len(self.sizes)) == 0

    def weight(self, index: int) -> float:
        """Return the loss factor that makes every sample count equally once the ranks average their gradients."""
        return self.sizes[index] * self.replicas / self.global_batch

    def micro_batches(self, samples: Sequence[int], rank: int) -> Iterator[list[int]]:
        """Yield this rank's micro-batches of one global batch of `samples`."""
        own = iter(samples[rank :: self.replicas])
        for size in self.sizes:
            yield list(itertools.islice(own, size)) or [samples[0]]


class ResumingSampler:
    """Replaces the sampler in a copy of `loader`, and yields only the indices after a position.

    It calls the real sampler exactly as the loader would, so that the same random numbers are drawn.
    """

    def __init__(self, loader: Any) -> None:
        self.name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._loader = loader
        self._sampler = getattr(loader, self.name)
        self._distributed = distributed_sampler_of(loader)
        self._rest: Callable[[], Iterator[Any]] = lambda: iter(())
        samplers = filter(is_iterated, parts_of(self._sampler).values())
        self._draws_lazily = not self._distributed and any(type(each) not in _EAGER_SAMPLERS for each in samplers)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def start_at(
        self, position: DataPosition, split: BatchSplit | None, make_replayable: Callable[[Iterator[Any]], Any]
    ) -> int:
        """Make the next iteration start at `position`, and return how many items of `Padding` it yields first.

        Workers take batches in turn. The padding makes the next batch go to the same worker as in an undisturbed run.
        """
        self._position = position
        self._split = split
        self._make_replayable = make_replayable
        self._done = position.batches
        workers = self._loader.num_workers
        self._padding = (self._done - 1) % workers + 1 if self._done and workers else 0
        return self._padding

    def skip(self) -> None:
        """Skip to the position now, instead of when the first item is requested."""
        self._rest()

    def __iter__(self) -> Iterator[Any]:
        source = iter(()) if self._distributed and (self._split or self._position.samples) else iter(self._sampler)
        self._rest = rest = functools.cache(lambda: self._remaining(source))
        return self._padded(rest)

    def _padded(self, rest: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        yield from itertools.chain([Padding] * self._padding, rest())

    def _remaining(self, source: Iterator[Any]) -> Iterator[Any]:
        sampler, position = self._distributed, self._position
        if sampler and self._split:
            return _split_batches(sampler, self._split, position.epoch, position.samples or 0, drops_last(self._loader))
        if sampler and position.samples:
            order = _whole_order(sampler, position.epoch)
            share = share_of_rest(order, position.samples, sampler.rank, sampler.num_replicas, sampler.drop_last)
            batcher = self._loader.batch_sampler
            return iter(share if batcher is None else BatchSampler(share, batcher.batch_size, batcher.drop_last))
        source = self._make_replayable(source) if self._draws_lazily else source
        skip(source, self._done)
        return source


def skip(items: Iterator[Any], count: int) -> None:
    next(itertools.islice(items, count, count), None)


def drops_last(loader: Any) -> bool:
    return bool(loader.batch_sampler.drop_last or loader.batch_sampler.sampler.drop_last)


def _split_batches(
    sampler: DistributedSampler[Any], split: BatchSplit, epoch: int, done: int, drop_last: bool
) -> Iterator[list[int]]:
    """Yield this rank's micro-batches for the remaining steps that begin in `epoch`."""
    order = _whole_order(sampler, epoch)
    later = itertools.chain.from_iterable(_whole_order(sampler, each) for each in itertools.count(epoch + 1))
    for start in range(done, len(order) - (split.global_batch - 1 if drop_last else 0), split.global_batch):
        samples = order[start : start + split.global_batch]
        samples += itertools.islice(later, split.global_batch - len(samples))
        yield from split.micro_batches(samples, sampler.rank)


def _whole_order(sampler: DistributedSampler[Any], epoch: int) -> list[int]:
    alone: DistributedSampler[Any] = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    alone.set_epoch(epoch)
    return list(alone)


class ReplayableIterator(Iterator[Any]):
    """Iterates over an epoch's `items`, replaying `position.draws` until `end_replay` and adding to them afterwards.

    During the replay, the caller must have rewound the global generators to the epoch's start.
    """

    def __init__(self, items: Iterator[Any], position: DataPosition, on_order_changed: Callable[[], None]) -> None:
        self._items = items
        self._position = position
        self._on_order_changed = on_order_changed
        self._index = 0
        self._records: dict[int, GeneratorStates] | None = dict(position.draws)  # None once the replay has ended
        self._record_count = 0
        self._after_data: GeneratorStates = {}  # each generator's state after the data last drew from it
        self._private: set[str] = set()  # the generators of which the data has a private stream

    def __next__(self) -> Any:
        try:
            item = self._draw() if self._records is None else self._replay(self._records.get(self._index))
        finally:
            self._index += 1
        if self._index == 1:
            before, self._position.first_item = self._position.first_item, _fingerprint(item)
            if before not in (None, self._position.first_item):
                self._on_order_changed()
        return item

    def end_replay(self) -> None:
        self._records = None
        self._position.draws = tuple(self._position.draws[: self._record_count])
        self._after_data = rng.capture_global()

    def _replay(self, record: GeneratorStates | None) -> Any:
        if record is None:
            return next(self._items)
        rng.restore_global(record)
        try:
            return next(self._items)
        finally:
            self._count_record(record)

    def _draw(self) -> Any:
        """Return the next item, and record each generator that both it and a step since the last item drew from."""
        before = rng.capture_global()
        of_script = {name: before[name] for name in self._private}
        rng.restore_global({name: self._after_data[name] for name in self._private})
        try:
            return next(self._items)
        finally:
            after = rng.capture_global()
            drawn = [name for name in before if name not in self._private and after[name] != before[name]]
            record = {name: before[name] for name in drawn if before[name] != self._after_data.get(name)}
            self._after_data.update({name: after[name] for name in (*drawn, *self._private)})
            if record:
                self._position.draws = (*self._position.draws, (self._index, record))
                if self._count_record(record):
                    seeded = rng.capture_global()
                    self._after_data.update({name: seeded[name] for name in record})
                    of_script.update({name: after[name] for name in record})
            rng.restore_global(of_script)

    def _count_record(self, record: GeneratorStates) -> bool:
        """Count `record`. From `_MAX_RECORDS` on, seed private streams for its generators, and return True."""
        self._record_count += 1
        if self._record_count < _MAX_RECORDS:
            return False
        self._private.update(record)
        for name, state in record.items():
            rng.seed_global(name, rng.derive_seed(state))
        return True


def _fingerprint(item: Any, total: int = 0) -> int:
    """Return a checksum of `item`. Tensors on a device are left out, since reading them would wait for it."""
    if isinstance(item, Mapping):
        item = list(item.values())
    if isinstance(item, (list, tuple)):
        for member in item[:_FINGERPRINT_ITEMS]:
            total = _fingerprint(member, total)
    elif type(item) is torch.Tensor and item.is_cpu and item.layout is torch.strided and not item.is_nested:
        total = zlib.crc32(to_bytes(item.flatten()[:_FINGERPRINT_ITEMS]), total)
    elif isinstance(item, (int, float, str)):
        total = zlib.crc32(repr(item).encode(), total)
    return total
