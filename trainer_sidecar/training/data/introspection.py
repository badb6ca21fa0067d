"""Finds the objects inside the script's data, and tracks the state that they hold outside any `state_dict`.

Scripts wrap loaders, samplers and datasets in many ways, so this walks their attributes instead of knowing each
wrapper. A *part* is an object that samples or indices pass through. Each object is identified by its path of
attributes, such as `.batch_sampler.sampler`, which is the same in every process that runs the script.

`AttributeGenerators` saves the random generators among those attributes, and `AttributeTracker` the counters and
shuffled lists that a sampler or a stream carries from one epoch to the next.
"""

from __future__ import annotations

import array
import collections
import copy
import functools
import logging
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainer_sidecar.checkpoint.state_dicts import from_bytes, to_bytes
from trainer_sidecar.training import rng

_MAX_OBJECTS = 500
_MAX_MEMBERS = 64  # a longer list holds samples, not parts
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.Tensor, logging.Logger, _BaseDataLoaderIter)
_NAMES_FOR_REPLICAS = ("num_replicas", "num_processes", "dp_world_size", "data_parallel_size")
_MAX_ITEMS = 2_000_000  # of a list or an array whose changes are tracked
_NUMBERS = (int, float)

Change = tuple[str, Any, bool]
"""Its form ("number", "numbers", "order" or "array"), its content, and whether the attribute was changed in place."""
Changes = dict[str, Change]


def objects_in(root: object) -> dict[str, Any]:
    """Return every object inside `root` by its path, outermost first. That includes transforms and collators."""
    return _walk(root, lambda _: True)


def parts_of(data: object) -> dict[str, Any]:
    """Return the loaders, samplers and datasets inside `data` by their paths, outermost first."""
    return _walk(data, _is_part)


def is_iterated(part: object) -> bool:
    """Whether `part` is iterated and so decides an order, as a sampler or a stream does, rather than indexed."""
    return isinstance(part, IterableDataset) or not hasattr(type(part), "__getitem__")


def is_loader(part: object) -> bool:
    return issubclass(type(part), DataLoader)  # not `isinstance`, which Accelerate's wrappers would pass


def is_plain_loader(part: Any) -> bool:
    """Whether `part` is a DataLoader that iterates with torch's own code."""
    kind = type(part)
    return is_loader(part) and kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


def is_accelerate_shard(part: Any) -> bool:
    """Whether `part` is the wrapper from `accelerator.prepare` that yields every batch of a plain DataLoader."""
    kind = type(part)
    is_shard = (kind.__module__, kind.__name__) == ("accelerate.data_loader", "DataLoaderShard")
    return is_shard and is_plain_loader(vars(part).get("base_dataloader")) and not part.skip_batches


def distributed_sampler_of(loader: Any) -> DistributedSampler[Any] | None:
    """Return the loader's sampler if it is a plain DistributedSampler, with which all ranks share one order."""
    batcher = loader.batch_sampler
    if batcher is not None and type(batcher) is not BatchSampler:
        return None
    sampler = loader.sampler if batcher is None else batcher.sampler
    is_plain = isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__
    return sampler if is_plain else None  # type: ignore[return-value]


def replicas_of(data: object) -> int | None:
    """Return among how many data-parallel replicas a sampler divides the data, if one says so."""
    counts = (vars(part).get(name) for part in parts_of(data).values() for name in _NAMES_FOR_REPLICAS)
    return next((count for count in counts if type(count) is int and count > 0), None)


def batch_size_of(data: object, replicas: int) -> int | None:
    """Return the number of samples in one of this rank's batches, if `data` says so."""
    found = [vars(part) for part in parts_of(data).values()]
    sizes = (getattr(data, "batch_size", None), *(each.get("batch_size") for each in found))
    size = next((each for each in sizes if isinstance(each, int)), None)
    # Accelerate's `split_batches` divides a batch among the replicas. Its loader of a stream has done so already.
    is_split = any(each.get("split_batches") and "dataset" not in each for each in found)
    return size // replicas if size and is_split else size


def has_complete_state_dict(data: Any) -> bool:
    """Whether the `state_dict` of `data` covers everything that has been read but has not reached the loop."""
    if any(type(each).__name__ == "BufferShuffledExamplesIterable" for each in objects_in(data).values()):
        return False  # `datasets` leaves out the rows in its shuffle buffer
    loaders = (part for part in parts_of(data).values() if is_loader(part))
    # torchdata leaves out the random state of workers, and Accelerate that of the batch which it has loaded ahead.
    is_ahead = hasattr(data, "base_dataloader")
    return not any((each.num_workers or is_ahead) and not isinstance(each.dataset, IterableDataset) for each in loaders)


def preopened_iterator(loader: object) -> object | None:
    """Return the iterator that torchdata opens for a `state_dict` before any batch, and reuses for the next epoch."""
    return vars(loader)["_iterator"] if vars(loader).get("_initial_iter_for_state_dict") else None


def drop_iterator(loader: object) -> None:
    """Drop the iterator that `loader` holds, which shuts down its workers."""
    if preopened_iterator(loader) is not None:
        vars(loader)["_initial_iter_for_state_dict"] = False
    vars(loader)["_iterator"] = None


def check_resumable(data: object) -> None:
    """Raise ValueError if a loader inside `data` runs one iterator across epochs."""
    for part in filter(is_loader, parts_of(data).values()):
        if any(isinstance(value, _BaseDataLoaderIter) for name, value in vars(part).items() if name != "_iterator"):
            raise ValueError(
                f"data cannot be resumed exactly: a {type(part).__name__} keeps one iterator running from epoch to "
                "epoch. Use a plain DataLoader with persistent_workers=True, which keeps its workers too"
            )


def _is_part(value: object) -> bool:
    kind = type(value)
    return (hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")) and not isinstance(value, torch.nn.Module)


def _walk(root: object, is_wanted: Callable[[object], bool]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    seen, queue = {id(root)}, collections.deque([("", root)])
    while queue and len(found) < _MAX_OBJECTS:
        path, value = queue.popleft()
        if isinstance(getattr(value, "__dict__", None), dict) and not isinstance(value, _OPAQUE):
            found[path] = value
        for name, member in _members(value):
            if id(member) not in seen and not isinstance(member, _OPAQUE) and is_wanted(member):
                seen.add(id(member))
                queue.append((f"{path}.{name}", member))
    return found


def _members(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, (list, tuple, dict)):
        if len(value) <= _MAX_MEMBERS:
            yield from value.items() if isinstance(value, dict) else enumerate(value)
    elif isinstance(value, types.MethodType):
        yield "__self__", value.__self__
    elif isinstance(value, functools.partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif isinstance(attributes := getattr(value, "__dict__", None), dict):
        yield from list(attributes.items())


class AttributeGenerators:
    """Saves and restores the random generators that `root`, or any object inside it, has as attributes."""

    def __init__(self, root: object) -> None:
        self._root = root
        self.rescan()

    def rescan(self) -> None:
        """Search `root` again, for generators that were created since the last search."""
        self._locations = [
            (f"{path}.{name}", owner, name)
            for path, owner in objects_in(self._root).items()
            for name, value in list(vars(owner).items())
            if rng.kind_of(value)
        ]

    def capture(self) -> rng.GeneratorStates:
        found = ((path, vars(owner).get(name)) for path, owner, name in self._locations)
        return {path: rng.capture_generator(kind, each) for path, each in found if (kind := rng.kind_of(each))}

    def restore(self, states: Mapping[str, rng.GeneratorState]) -> None:
        owners = objects_in(self._root) if states else {}
        for path, state in states.items():
            parent, _, name = path.rpartition(".")
            if parent in owners:
                attributes = vars(owners[parent])
                if attributes.get(name) is None:  # the owner creates it on initial use
                    attributes[name] = rng.new_generator(state)
                if rng.kind_of(attributes[name]) == state[0]:
                    rng.restore_generator(attributes[name], state)
        self.rescan()


class AttributeTracker:
    """Saves and restores how the numbers, lists and arrays of `parts` have changed since this was created.

    Only changes are saved, so a setting that the user edits between two starts takes effect. Flags and caches are left
    out on purpose: they describe files and connections that a new process doesn't have.
    """

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts
        self._initial = {
            path: {name: (value, _copy(value, is_iterated(part))) for name, value in vars(part).items()}
            for path, part in parts.items()
        }

    def changes(self, max_items: int = _MAX_ITEMS) -> Changes:
        """Return the changes by path, leaving out lists and arrays of more than `max_items`."""
        found: Changes = {}
        for path, part, name, original, initial in self._tracked():
            now = vars(part).get(name)
            change = _encode_change(initial, now, max_items) if now is not initial else None
            # An indexed dataset affects the order only if its items are shuffled.
            if change and (change[0] == "order" or is_iterated(part)):
                found[path] = (*change, now is original)
        return found

    def numbers_set_by_epoch(self) -> Changes:
        """Return every number of the parts that have a `set_epoch`, whether it has changed or not."""
        return {
            path: ("number", vars(part)[name], False)
            for path, part, name, _, _ in self._tracked()
            if hasattr(type(part), "set_epoch") and type(vars(part).get(name)) in _NUMBERS
        }

    def apply(self, changes: Mapping[str, Change]) -> None:
        for path, part, name, original, initial in self._tracked():
            if path in changes:
                form, content, is_in_place = changes[path]
                if (value := _decode_change(initial, form, content)) is not None:
                    vars(part)[name] = _fill_in_place(original, value) if is_in_place else value

    def reset_to(self, changes: Mapping[str, Change]) -> None:
        """Apply `changes`, and undo all others."""
        others = self.changes().keys() - changes.keys()
        for path, part, name, original, initial in self._tracked():
            if path in others:
                vars(part)[name] = _fill_in_place(original, initial)
        self.apply(changes)

    def undo_loading(self) -> None:
        """Reset every attribute of the iterated parts, of any type, since `load_state_dict` may have set it."""
        for _, part, name, original, initial in self._tracked():
            if is_iterated(part):
                vars(part)[name] = _fill_in_place(original, initial)

    def _tracked(self) -> Iterator[tuple[str, Any, str, Any, Any]]:
        """Yield each attribute's path, owner and name, the object that it first held, and a copy of that object."""
        for path, part in self._parts.items():
            for name, (original, initial) in self._initial[path].items():
                yield f"{path}.{name}", part, name, original, initial


def _is_array(value: Any) -> bool:
    if type(value) is torch.Tensor:  # a shared one is how `set_epoch` reaches workers
        return value.is_cpu and value.layout is torch.strided and not (value.requires_grad or value.is_shared())
    numpy = sys.modules.get("numpy")
    return bool(numpy and type(value) is numpy.ndarray and value.dtype.kind in "biuf" and value.flags.writeable)


def _count(value: Any) -> int:
    return len(value) if isinstance(value, list) else value.numel() if torch.is_tensor(value) else value.size


def _bytes(value: Any) -> bytes:
    return to_bytes(value) if torch.is_tensor(value) else value.tobytes()


def _copy(value: Any, with_arrays: bool) -> Any:
    if (type(value) is list or (with_arrays and _is_array(value))) and _count(value) <= _MAX_ITEMS:
        return value.clone() if torch.is_tensor(value) else copy.copy(value)
    return value


def _fill_in_place(original: Any, value: Any) -> Any:
    """Copy `value` into the list or array `original`, since others may hold it too. Return the value to assign."""
    if original is value or not (type(original) is list or _is_array(original)):
        return value
    original[slice(None) if type(original) is list else ...] = value
    return original


def _encode_change(initial: Any, now: Any, max_items: int) -> tuple[str, Any] | None:
    if type(initial) in _NUMBERS and type(now) in _NUMBERS:
        return ("number", now) if now != initial else None
    if type(now) is not type(initial) or not (type(now) is list or _is_array(now)) or _count(now) > max_items:
        return None
    if type(now) is not list:
        is_alike = (now.shape, now.dtype) == (initial.shape, initial.dtype)
        return ("array", content) if is_alike and (content := _bytes(now)) != _bytes(initial) else None
    if len(now) == len(initial):
        if all(map(operator.is_, now, initial)):
            return None
        indices = {id(item): index for index, item in enumerate(initial)}
        if all(id(item) in indices for item in now):
            return "order", array.array("I", [indices[id(item)] for item in now]).tobytes()
    return ("numbers", list(now)) if all(type(item) in _NUMBERS for item in now) else None


def _decode_change(initial: Any, form: str, content: Any) -> Any:
    """Return the changed value, or None if the change no longer fits, as when the user has edited the data."""
    if form == "number":
        return content if type(initial) in _NUMBERS else None
    if form == "array":
        if not (_is_array(initial) and initial.nbytes == len(content)):
            return None
        if torch.is_tensor(initial):
            return from_bytes(content, initial.dtype).reshape(initial.shape)
        return sys.modules["numpy"].frombuffer(content, initial.dtype).reshape(initial.shape).copy()
    if type(initial) is not list:
        return None
    if form == "numbers":
        return list(content)
    order = array.array("I", content)
    return [initial[index] for index in order] if len(order) == len(initial) else None
