"""Yields the script's batches, epoch after epoch and from any position, exactly as a plain loop would get them.

To resume, the data is reset to its state at the start of the epoch, and then brought to the position in one of three
ways. A loader of a map-style dataset skips indices. A stream with a complete `state_dict` has already loaded its own
position. Anything else is replayed: the epoch's finished batches are loaded and dropped.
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
_SHARED_WITH_STEPS = (".generator", ".sampler.generator")  # the script's steps may draw from these too
_MAX_ITEMS_IN_A_RECORD = 10_000  # longer lists are too slow to compare for every snapshot


class ResumableLoader:
    """Wraps a DataLoader or any other iterable. The loop calls `peek` for a batch, and `advance` after its step.

    `restored` are the objects that a checkpoint restores. Create the loader before they are restored, since it saves
    how the data differs from its initial state. With `must_resume`, data that can't be resumed raises ValueError.
    """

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
        self._peeked = _NOTHING
        self._split: BatchSplit | None = None
        self._replayable: ReplayableIterator | None = None
        self._at_save: Mapping[str, Any] | None = None  # the data's saved state, until the position is reached
        self._generators = AttributeGenerators(data)
        found = introspection.parts_of(data)

        holders = {id(holder) for holder in restored}
        is_plain = introspection.is_plain_loader(data)
        self._has_loaded_state = any(id(part) in holders and introspection.is_iterated(part) for part in found.values())
        # A dataset's own state is of no use behind workers, which advance copies, or a wrapper, which may read ahead.
        is_stream = is_plain and not data.num_workers and introspection.is_iterated(data.dataset)
        is_saved = id(data) in holders or (is_stream and id(data.dataset) in holders)
        self._resumes_itself = is_saved and introspection.has_complete_state_dict(data)
        if must_resume and not self._resumes_itself:
            introspection.check_resumable(data)

        self._loader, self._sampler, loaders = _adapt(data, found)
        self._workers = {
            path: LoaderWorkers(loader, stop_signal, each_batch=self._sampler is not None)
            for path, loader in loaders.items()
            if loader.num_workers and (is_plain or not self._resumes_itself)
        }
        self._attributes = AttributeTracker(found)
        self._preopened = [
            (part, introspection.preopened_iterator(part)) for part in found.values() if introspection.is_loader(part)
        ]
        sampler = introspection.distributed_sampler_of(data) if is_plain and self._sampler is not None else None
        self._samples_per_step: int | None = None
        if sampler is not None:
            self._samples_per_step = sampler.num_replicas * getattr(data.batch_sampler, "batch_size", 1)

    @property
    def survives_resizing(self) -> bool:
        """Whether the rest of an epoch can be divided among another number of ranks, with each sample once."""
        return bool(self._samples_per_step)

    def plan_split(self, global_batch: int, replicas: int) -> BatchSplit:
        """Return this rank's micro-batches of `global_batch`, or raise ValueError if the data can't be split so.

        Only a plain DistributedSampler allows any split. With other data, each of `replicas` takes whole batches.
        """
        data = self._data
        size = introspection.batch_size_of(data, replicas)
        if size is None or (self.survives_resizing and data.batch_sampler is None):
            raise ValueError(f"steps() needs data with a batch_size, such as a DataLoader, not {type(data).__name__}")
        if self.survives_resizing and (sampler := introspection.distributed_sampler_of(data)) is not None:
            if len(data.dataset) < (global_batch if drops_last(data) else 1):
                raise ValueError(f"data has {len(data.dataset)} samples, too few for a global_batch of {global_batch}")
            return BatchSplit.of(global_batch, sampler.rank, sampler.num_replicas, size)
        if global_batch % (replicas * size):
            raise ValueError(
                f"global_batch {global_batch} is not a multiple of the replicas ({replicas}) times the batch size "
                f"({size}): change one of them, or give the DataLoader a plain DistributedSampler, which works at any "
                "size"
            )
        return BatchSplit(global_batch, replicas, (size,) * (global_batch // (replicas * size)))

    def use_split(self, split: BatchSplit | None) -> None:
        """Call this as a step begins. From now on, yield the micro-batches of `split`, or else the data's batches."""
        if self.survives_resizing and split != self._split:
            self._split = split
            self.rewind(self.position)
        if self._split:
            left = len(self._data.dataset) - (self.position.samples or 0)
            if left < (self._split.global_batch if drops_last(self._data) else 1):
                self._go_to_epoch(self.position.epoch + 1)

    def finish_split_step(self) -> None:
        """Count one global batch. A step that its epoch can't fill has taken the first samples of the next."""
        if self._split:
            epochs, samples = divmod((self.position.samples or 0) + self._split.global_batch, len(self._data.dataset))
            self.position.samples = samples
            if epochs:
                self._go_to_epoch(self.position.epoch + epochs, samples)

    def rewind(self, position: DataPosition) -> None:
        if self._batches is not None:  # the workers have loaded beyond `position`
            for workers in self._workers.values():
                workers.stop()
        self.position, self._batches, self._peeked = position, None, _NOTHING

    def peek(self) -> Any:
        """Return the next batch to train on. It stays the same until `advance`."""
        if self._peeked is _NOTHING:
            if self._batches is None:
                self._batches = self.rest_of_epoch()
            self._peeked = next(self._batches, _NOTHING)
        if self._peeked is _NOTHING:
            self._go_to_epoch(self.position.epoch + bool(self.position.batches))
            self._batches = self._begin_epoch()
            self._peeked = next(self._batches, _NOTHING)
        if self._peeked is _NOTHING:
            raise ValueError(
                f"data has no batch for epoch {self.position.epoch} on rank {self._rank}: it is empty, or smaller than "
                "a batch with drop_last, or an iterator that can be iterated only once"
            )
        return self._peeked

    def advance(self) -> None:
        """Count the batch from `peek` as trained on."""
        position, self._peeked = self.position, _NOTHING
        if self._sampler is not None:
            for path, workers in self._workers.items():
                position.workers = {path: {**position.workers.get(path, {}), **workers.after_batch(position.batches)}}
        if not (position.batches or position.epoch):
            self._generators.rescan()
        position.batches += 1
        if self._samples_per_step and position.samples is not None and not self._split:
            position.samples += self._samples_per_step

    def record(self) -> dict[str, Any]:
        """Return what `restore` needs, in built-in types."""
        return {**vars(self.position), "at_save": self._at_save or self._capture(_MAX_ITEMS_IN_A_RECORD)}

    def restore(self, record: Mapping[str, Any], saved_world_size: int, world_size: int) -> None:
        fields = dict(record)
        self._at_save = fields.pop("at_save", None)
        self.position = position = DataPosition(**fields)
        if saved_world_size != world_size:  # the saved attributes describe another share of the samples
            start, self._at_save = position.at_start, None
            position.at_start = start and {**start, "attributes": {}}
            position.first_item = None
        if self._rank >= saved_world_size:  # a new rank: the saved random states are another rank's
            self.position = DataPosition(position.epoch, position.batches, position.samples)

    def rest_of_epoch(self) -> Iterator[Any]:
        """Return an iterator over the batches from `position` on. Iterating does not move `position`."""
        if self._has_loaded_state and not self._resumes_itself and (self.position.batches or self.position.epoch):
            self._attributes.undo_loading()
        self._has_loaded_state = False
        if not (self._resumes_itself and (self.position.batches or self.position.epoch)):
            # Only an iterator that the script itself had opened is valid, and only for the first epoch. Any other was
            # opened by rtj's call of `state_dict`, and has drawn its order at the wrong moment.
            for loader, from_script in self._preopened:
                if introspection.preopened_iterator(loader) not in (None, None if self.position.epoch else from_script):
                    introspection.drop_iterator(loader)
        return self._resume_epoch() if self.position.random_state else self._begin_epoch()

    def record_epoch_start(self) -> None:
        """Record in `position` the generators and attributes from which the epoch's order is about to be drawn."""
        self._generators.rescan()
        self.position.random_state = rng.capture()
        self.position.at_start = self._capture()

    def close(self) -> None:
        for workers in self._workers.values():
            workers.close()
        # Dropping a loader's iterator shuts down its workers.
        self._batches = self._loader = self._sampler = self._peeked = self._replayable = None
        self._preopened = []

    def _go_to_epoch(self, epoch: int, samples: int | None = None) -> None:
        persistent = {
            path: self.position.workers.get(path, {}) if self._sampler is not None else dict(workers.latest)
            for path, workers in self._workers.items()
            if workers.loader.persistent_workers
        }
        self.position = DataPosition(epoch, samples=samples, workers=persistent)
        self._batches = None
        self._peeked = _NOTHING

    def _begin_epoch(self) -> Iterator[Any]:
        position = self.position
        if not position.batches and not (position.samples and self._samples_per_step):
            position.samples = 0 if self._samples_per_step else None
        self._restore_state_at_save()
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
                self._attributes.reset_to(position.at_start["attributes"])
        for generator, state in zip(_outer_generators(self._data), position.generator_states, strict=False):
            generator.set_state(from_bytes(state))
        before = self._capture(_MAX_ITEMS_IN_A_RECORD)
        with rng.rewound_to(position.random_state):
            batches = self._open()
        self._restore_state_at_save(since=before)
        return batches

    def _open(self) -> Iterator[Any]:
        """Start iterating over the data, and skip the batches before `position`."""
        done, self._replayable = self.position.batches, None
        with contextlib.ExitStack() as opening:
            is_late_start = False
            for path, workers in self._workers.items():
                if self.position.epoch and workers.loader.persistent_workers and not workers.are_running:
                    is_late_start = True
                    opening.enter_context(workers.starting_late())
                workers.prepare(self.position.workers.get(path, {}))
            if self._sampler is not None:
                padding = self._sampler.start_at(self.position, self._split, self._make_replayable)
                batches: Iterator[Any] = iter(self._loader)
                skip(batches, padding)
                if done:
                    self._sampler.skip()
            elif self._resumes_itself:
                batches = iter(self._loader)
            else:
                batches = self._make_replayable(iter(self._loader))
                skip(batches, done)
            if is_late_start and not done:
                batches = _with_first_batch_loaded(batches)
        self._end_replay()
        return batches

    def _make_replayable(self, items: Iterator[Any]) -> ReplayableIterator:
        self._replayable = ReplayableIterator(items, self.position, self._warn_order_changed)
        if not self.position.batches:
            self._replayable.end_replay()
        return self._replayable

    def _end_replay(self) -> None:
        if self._replayable is not None and self.position.batches:
            self._replayable.end_replay()

    def _warn_order_changed(self) -> None:
        self._warn(
            "DataOrderChanged",
            f"Epoch {self.position.epoch} began with another batch than before the restart, so it may repeat or skip "
            "samples. Unless the data was changed, it takes its order from the clock, a set or an unseeded generator",
        )

    def _capture(self, *max_items: int) -> dict[str, Any]:
        attributes = {} if self._resumes_itself else self._attributes.changes(*max_items)
        return {"generators": self._generators.capture(), "attributes": attributes}

    def _restore_state_at_save(self, since: Mapping[str, Any] | None = None) -> None:
        """Give the data's generators and attributes the values that they had at the save.

        Those that the replay has changed `since` are left alone: they are right for the position, whereas a thread
        that reads ahead may have advanced the saved ones beyond it.
        """
        saved, self._at_save = self._at_save, None
        if not saved:
            return
        if since:
            now = self._capture(_MAX_ITEMS_IN_A_RECORD)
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
        # A wrapper with its own `state_dict` may count the epochs of its inner parts, so those are left alone.
        # Otherwise inner parts come first, so that a wrapper's `set_epoch` overrides theirs.
        data = self._data
        parts = _outer_parts(data) if self._resumes_itself else reversed(introspection.parts_of(data).values())
        for part in parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.position.epoch)


def _adapt(data: Any, found: Mapping[str, Any]) -> tuple[Any, ResumingSampler | None, dict[str, Any]]:
    """Return the iterable to use in place of `data`, its `ResumingSampler` if it has one, and its loaders by path.

    A plain loader is copied, so that the script's own keeps its sampler.
    """
    # Without workers, Accelerate's look-ahead draws random numbers in this process, so that loader is replayed.
    is_wrapped = introspection.is_accelerate_shard(data) and data.num_workers
    base = data.base_dataloader if is_wrapped else data
    if not introspection.is_plain_loader(base):
        return data, None, {path: part for path, part in found.items() if _has_trackable_workers(part)}
    sampler = None if isinstance(base.dataset, IterableDataset) else ResumingSampler(base)
    loader = _copy(base, {} if sampler is None else {sampler.name: sampler})
    return _copy(data, {"base_dataloader": loader}) if is_wrapped else loader, sampler, {"": loader}


def _has_trackable_workers(part: Any) -> bool:
    return introspection.is_plain_loader(part) or (introspection.is_loader(part) and part.persistent_workers)


def _copy(original: Any, changes: Mapping[str, Any]) -> Any:
    made = object.__new__(type(original))
    vars(made).update(vars(original), **changes)
    return made


def _with_first_batch_loaded(batches: Iterator[Any]) -> Iterator[Any]:
    """Load the first batch now, since a wrapper opens its loader only when that batch is requested."""
    first = [next(batches, _NOTHING)]
    return iter(()) if first[0] is _NOTHING else _prepend(first, batches)


def _prepend(first: list[Any], rest: Iterator[Any]) -> Iterator[Any]:
    yield first.pop()
    yield from rest


def _outer_parts(data: Any) -> list[Any]:
    batch_sampler = getattr(data, "batch_sampler", None)
    samplers = [getattr(data, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    return list({id(part): part for part in (data, *samplers, getattr(data, "dataset", None))}.values())


def _outer_generators(data: Any) -> list[torch.Generator]:
    """Return the generators that `DataPosition.generator_states` has the states of, in the same order."""
    found = (getattr(part, "generator", None) for part in _outer_parts(data))
    return [each for each in found if isinstance(each, torch.Generator) and each is not torch.default_generator]
