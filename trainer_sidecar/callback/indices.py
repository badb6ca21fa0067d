"""Which samples a loader of a map-style dataset has left in an epoch, so that it goes there without loading any."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DistributedSampler

from trainer_sidecar.callback.parts import makes_order, parts_of, shared_order
from trainer_sidecar.callback.positions import Deal, Position, share_of_rest
from trainer_sidecar.callback.worker_states import Padding

# These draw from a global generator with their first item, or never.
_DRAW_AT_ONCE = (
    *(BatchSampler, DistributedSampler, torch_data.SequentialSampler, torch_data.RandomSampler),
    *(torch_data.SubsetRandomSampler, torch_data.WeightedRandomSampler),
)


class Indices:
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

    def start_over(self, position: Position, deal: Deal | None, watch: Callable[[Iterator[Any]], Any]) -> int:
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


def _dealt(sampler: DistributedSampler[Any], deal: Deal, epoch: int, done: int, drop_last: bool) -> Iterator[list[int]]:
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
