"""Batches from the user's data, epoch after epoch, from any position: the same ones as a plain loop gets.

To resume, the data is put back as it was when the epoch began, and is brought forward in one of three ways. A loader of
a map-style dataset skips indices. A stream that saves its own place is left to that. All else is replayed.
"""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

from trainer_sidecar.checkpoint.state_dicts import from_bytes
from trainer_sidecar.training import rng
from trainer_sidecar.training.data import introspection
from trainer_sidecar.training.data.introspection import AttributeGenerators, AttributeTracker
from trainer_sidecar.training.data.sampling import (
    BatchSplit,
    DataPosition,
    ReplayableIterator,
    ResumingSampler,
    drops_last,
    skip,
)
from trainer_sidecar.training.data.workers import LoaderWorkers

_NOTHING: Any = object()
_SHARED_WITH_STEPS = (".generator", ".sampler.generator")  # a script that made one may well draw from it too
_MOST_ITEMS_IN_A_RECORD = 10_000  # of a list that is compared for every snapshot


class ResumableLoader:
    """`restored` are the objects that checkpoints restore. Make this before they are."""

    def __init__(
        self,
        data: Any,
        rank: int,
        stop_signal: signal.Signals,
        restored: Iterable[object] = (),
        warn: Callable[[str, str], None] = lambda *_: None,
        must_resume: bool = False,
    ) -> None:
        self.position = DataPosition()
        self.replicas = introspection.replicas_of(data)
        self._data = data
        self._rank = rank
        self._warn = warn
        self._batches: Iterator[Any] | None = None
        self._held = _NOTHING
        self._deal: BatchSplit | None = None
        self._draws: ReplayableIterator | None = None
        self._saved: Mapping[str, Any] | None = None  # the data's state at the save, until the epoch is back there
        self._generators = AttributeGenerators(data)
        found = introspection.parts_of(data)

        holders = {id(holder) for holder in restored}
        is_plain = introspection.is_plain_loader(data)
        self._is_loaded = any(id(part) in holders and introspection.makes_order(part) for part in found.values())
        # Workers advance their own copies of a dataset, and a wrapper may be ahead of the loop.
        is_stream = is_plain and not data.num_workers and introspection.makes_order(data.dataset)
        is_saved = id(data) in holders or (is_stream and id(data.dataset) in holders)
        self._resumes_itself = is_saved and introspection.saves_its_place(data)
        if must_resume and not self._resumes_itself:
            introspection.check_resumable(data)

        self._loader, self._indices, loaders = _adapt(data, found)
        self._workers = {
            path: LoaderWorkers(loader, stop_signal, each_batch=self._indices is not None)
            for path, loader in loaders.items()
            if loader.num_workers and (is_plain or not self._resumes_itself)
        }
        self._attributes = AttributeTracker(found)
        self._early = [
            (part, introspection.early_iterator(part)) for part in found.values() if introspection.is_loader(part)
        ]
        sampler = introspection.shared_order(data) if is_plain and self._indices is not None else None
        self._samples_per_step: int | None = None
        if sampler is not None:
            self._samples_per_step = sampler.num_replicas * getattr(data.batch_sampler, "batch_size", 1)

    @property
    def survives_resizing(self) -> bool:
        return bool(self._samples_per_step)

    def plan_split(self, global_batch: int, replicas: int) -> BatchSplit:
        """Only a shared order can be dealt out. With other data, each of `replicas` takes whole batches."""
        data = self._data
        size = introspection.batch_size_of(data, replicas)
        if size is None or (self.survives_resizing and data.batch_sampler is None):
            raise ValueError(f"steps() needs data with a batch_size, such as a DataLoader, not {type(data).__name__}")
        if self.survives_resizing and (sampler := introspection.shared_order(data)) is not None:
            if len(data.dataset) < (global_batch if drops_last(data) else 1):
                raise ValueError(f"data has {len(data.dataset)} samples, too few for a global_batch of {global_batch}")
            return BatchSplit.of(global_batch, sampler.rank, sampler.num_replicas, size)
        if global_batch % (replicas * size):
            raise ValueError(
                f"global_batch {global_batch} is no multiple of {replicas} replica(s) with batches of {size}: "
                "change one of them, or give the DataLoader a plain DistributedSampler, which works at any size"
            )
        return BatchSplit(global_batch, replicas, (size,) * (global_batch // (replicas * size)))

    def use_split(self, deal: BatchSplit | None) -> None:
        """Call this as a step begins: from here on, batches are the micro-batches of `deal`, or the loader's own."""
        if self.survives_resizing and deal != self._deal:
            self._deal = deal
            self.rewind(self.position)
        if self._deal:
            left = len(self._data.dataset) - (self.position.samples or 0)
            if left < (self._deal.global_batch if drops_last(self._data) else 1):
                self._go_to_epoch(self.position.epoch + 1)

    def finish_split_step(self) -> None:
        """A step that an epoch can't fill takes the first samples of the next."""
        if self._deal:
            epochs, samples = divmod((self.position.samples or 0) + self._deal.global_batch, len(self._data.dataset))
            self.position.samples = samples
            if epochs:
                self._go_to_epoch(self.position.epoch + epochs, samples)

    def rewind(self, position: DataPosition) -> None:
        if self._batches is not None:  # they are ahead
            for workers in self._workers.values():
                workers.stop()
        self.position, self._batches, self._held = position, None, _NOTHING

    def peek(self) -> Any:
        """The next batch to train on. It stays the same until `advance`."""
        if self._held is _NOTHING:
            if self._batches is None:
                self._batches = self.rest_of_epoch()
            self._held = next(self._batches, _NOTHING)
        if self._held is _NOTHING:
            self._go_to_epoch(self.position.epoch + bool(self.position.batches))
            self._batches = self._begin_epoch()
            self._held = next(self._batches, _NOTHING)
        if self._held is _NOTHING:
            raise ValueError(
                f"data has no batch for epoch {self.position.epoch} on rank {self._rank}: it is empty, or smaller than "
                "a batch with drop_last, or an iterator that can be run through only once"
            )
        return self._held

    def advance(self) -> None:
        position, self._held = self.position, _NOTHING
        if self._indices is not None:
            for path, workers in self._workers.items():
                position.workers = {path: {**position.workers.get(path, {}), **workers.after_batch(position.batches)}}
        if not (position.batches or position.epoch):
            self._generators.rescan()
        position.batches += 1
        if self._samples_per_step and position.samples is not None and not self._deal:
            position.samples += self._samples_per_step

    def record(self) -> dict[str, Any]:
        """For `restore`, in built-in types."""
        return {**vars(self.position), "at_save": self._saved or self._capture(_MOST_ITEMS_IN_A_RECORD)}

    def restore(self, record: Mapping[str, Any], saved_world_size: int, world_size: int) -> None:
        fields = dict(record)
        self._saved = fields.pop("at_save", None)
        self.position = position = DataPosition(**fields)
        if saved_world_size != world_size:  # each rank has other samples, and its objects other lengths and ranks
            start, self._saved = position.at_start, None
            position.at_start = start and {**start, "attributes": {}}
            position.first_item = None
        if self._rank >= saved_world_size:  # the random states are another rank's
            self.position = DataPosition(position.epoch, position.batches, position.samples)

    def rest_of_epoch(self) -> Iterator[Any]:
        """The batches from `position` on. Drawing from them doesn't move it."""
        if self._is_loaded and not self._resumes_itself and (self.position.batches or self.position.epoch):
            self._attributes.undo_loading()
        self._is_loaded = False
        if not (self._resumes_itself and (self.position.batches or self.position.epoch)):
            for loader, scripts in self._early:  # rtj has caused any other, which has the order of another moment
                if introspection.early_iterator(loader) not in (None, None if self.position.epoch else scripts):
                    introspection.drop_iterator(loader)
        return self._resume_epoch() if self.position.random_state else self._begin_epoch()

    def record_epoch_start(self) -> None:
        """Keep all from which the epoch's order is about to be drawn."""
        self._generators.rescan()
        self.position.random_state = rng.capture()
        self.position.at_start = self._capture()

    def close(self) -> None:
        for workers in self._workers.values():
            workers.close()
        # A loader ends its workers when its iterator is dropped.
        self._batches = self._loader = self._indices = self._held = self._draws = None
        self._early = []

    def _go_to_epoch(self, epoch: int, samples: int | None = None) -> None:
        lasting = {
            path: self.position.workers.get(path, {}) if self._indices is not None else dict(workers.latest)
            for path, workers in self._workers.items()
            if workers.loader.persistent_workers
        }
        self.position, self._batches, self._held = DataPosition(epoch, samples=samples, workers=lasting), None, _NOTHING

    def _begin_epoch(self) -> Iterator[Any]:
        position = self.position
        if not position.batches and not (position.samples and self._samples_per_step):
            position.samples = 0 if self._samples_per_step else None
        self._put_back_saved()
        self._set_epoch()
        self.record_epoch_start()
        return self._open()

    def _resume_epoch(self) -> Iterator[Any]:
        position = self.position
        assert position.random_state is not None
        self._set_epoch()
        if position.at_start:
            self._generators.restore(position.at_start["generators"])
            if not self._resumes_itself:
                self._attributes.return_to(position.at_start["attributes"])
        for generator, state in zip(_outer_generators(self._data), position.generator_states, strict=False):
            generator.set_state(from_bytes(state))
        before = self._capture(_MOST_ITEMS_IN_A_RECORD)
        with rng.rewound_to(position.random_state):
            batches = self._open()
        self._put_back_saved(since=before)
        return batches

    def _open(self) -> Iterator[Any]:
        done, self._draws = self.position.batches, None
        with contextlib.ExitStack() as opening:
            is_late_start = False
            for path, workers in self._workers.items():
                if self.position.epoch and workers.loader.persistent_workers and not workers.are_running:
                    is_late_start = True
                    opening.enter_context(workers.starting_late())
                workers.prepare(self.position.workers.get(path, {}))
            if self._indices is not None:
                padding = self._indices.start_over(self.position, self._deal, self._watch)
                batches: Iterator[Any] = iter(self._loader)
                skip(batches, padding)
                if done:
                    self._indices.skip()
            elif self._resumes_itself:
                batches = iter(self._loader)
            else:
                batches = self._watch(iter(self._loader))
                skip(batches, done)
            if is_late_start and not done:
                batches = _begun(batches)
        self._end_replay()
        return batches

    def _watch(self, items: Iterator[Any]) -> ReplayableIterator:
        self._draws = ReplayableIterator(items, self.position, self._warn_of_other_order)
        if not self.position.batches:
            self._draws.end_replay()
        return self._draws

    def _end_replay(self) -> None:
        if self._draws is not None and self.position.batches:
            self._draws.end_replay()

    def _warn_of_other_order(self) -> None:
        self._warn(
            "DataOrderChanged",
            f"Epoch {self.position.epoch} began with another batch than before the restart, so it may repeat or skip "
            "samples. Unless the data was changed, it takes its order from the clock, a set or an unseeded generator",
        )

    def _capture(self, *most_items: int) -> dict[str, Any]:
        attributes = {} if self._resumes_itself else self._attributes.changes(*most_items)
        return {"generators": self._generators.capture(), "attributes": attributes}

    def _put_back_saved(self, since: Mapping[str, Any] | None = None) -> None:
        """What has moved `since` is where the replay needs it, which for a thread that reads ahead is not as saved."""
        saved, self._saved = self._saved, None
        if not saved:
            return
        if since:
            now = self._capture(_MOST_ITEMS_IN_A_RECORD)
            saved = {
                kind: {
                    path: value
                    for path, value in saved[kind].items()
                    if path in _SHARED_WITH_STEPS or now[kind].get(path) == since[kind].get(path)
                }
                for kind in now
            }
        self._generators.restore(saved["generators"])
        self._attributes.apply(saved["attributes"])

    def _set_epoch(self) -> None:
        # A wrapper that saves its place may count the epochs within it, and any wrapper has the last word.
        found = (
            _outer_parts(self._data) if self._resumes_itself else reversed(introspection.parts_of(self._data).values())
        )
        for part in found:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.position.epoch)


def _adapt(data: Any, found: Mapping[str, Any]) -> tuple[Any, ResumingSampler | None, dict[str, Any]]:
    """What to run through in place of `data`, the indices if they come from us, and the loaders within, by path."""
    is_wrapped = introspection.is_accelerate_shard(data) and data.num_workers  # or its look ahead draws in this process
    base = data.base_dataloader if is_wrapped else data
    if not introspection.is_plain_loader(base):
        return data, None, {path: part for path, part in found.items() if _has_workers_to_follow(part)}
    indices = None if isinstance(base.dataset, IterableDataset) else ResumingSampler(base)
    loader = _copy(base, {} if indices is None else {indices.name: indices})
    return _copy(data, {"base_dataloader": loader}) if is_wrapped else loader, indices, {"": loader}


def _has_workers_to_follow(part: Any) -> bool:
    return introspection.is_plain_loader(part) or (introspection.is_loader(part) and part.persistent_workers)


def _copy(original: Any, changes: Mapping[str, Any]) -> Any:
    made = object.__new__(type(original))
    vars(made).update(vars(original), **changes)
    return made


def _begun(batches: Iterator[Any]) -> Iterator[Any]:
    """A wrapper opens its loader only when the first batch is wanted."""
    first = [next(batches, _NOTHING)]
    return iter(()) if first[0] is _NOTHING else _then(first, batches)


def _then(first: list[Any], rest: Iterator[Any]) -> Iterator[Any]:
    yield first.pop()
    yield from rest


def _outer_parts(data: Any) -> list[Any]:
    batch_sampler = getattr(data, "batch_sampler", None)
    samplers = [getattr(data, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    return list({id(part): part for part in (data, *samplers, getattr(data, "dataset", None))}.values())


def _outer_generators(data: Any) -> list[torch.Generator]:
    """Those that a checkpoint of an earlier release has the states of, in its order."""
    found = (getattr(part, "generator", None) for part in _outer_parts(data))
    return [each for each in found if isinstance(each, torch.Generator) and each is not torch.default_generator]
