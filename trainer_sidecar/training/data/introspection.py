"""What the user's data is made of: loaders, samplers, datasets and their helpers, found through any wrappers.

Each is known by its path of attributes, such as `.batch_sampler.sampler`, which is the same in every start.

What samplers and streams carry from epoch to epoch in their attributes: counters, and lists that they shuffle.

Only what has changed since the start is saved, so a setting that the user edits between two starts takes effect. Flags
and caches are left out on purpose: they tell of files and connections that a new process doesn't have.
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

_MOST_OBJECTS = 500
_MOST_MEMBERS = 64  # a longer list holds samples, not parts
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.Tensor, logging.Logger, _BaseDataLoaderIter)
_NAMES_FOR_REPLICAS = ("num_replicas", "num_processes", "dp_world_size", "data_parallel_size")


def objects_in(root: object) -> dict[str, Any]:
    """Also transforms, collators and the like. Outer ones come first."""
    return _walk(root, lambda _: True)


def parts_of(data: object) -> dict[str, Any]:
    """Only what samples or indices pass through. Outer ones come first."""
    return _walk(data, _is_part)


def makes_order(part: object) -> bool:
    """Whether it is run through, as a sampler or a stream is, and not indexed."""
    return isinstance(part, IterableDataset) or not hasattr(type(part), "__getitem__")


def is_loader(part: object) -> bool:
    return issubclass(type(part), DataLoader)  # Accelerate's wrappers pass `isinstance`


def is_plain_loader(part: Any) -> bool:
    kind = type(part)
    return is_loader(part) and kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


def is_accelerate_shard(part: Any) -> bool:
    """Whether it is what `accelerator.prepare` puts around a loader, which yields each of that loader's batches."""
    kind = type(part)
    is_shard = (kind.__module__, kind.__name__) == ("accelerate.data_loader", "DataLoaderShard")
    return is_shard and is_plain_loader(vars(part).get("base_dataloader")) and not part.skip_batches


def shared_order(loader: Any) -> DistributedSampler[Any] | None:
    """The loader's sampler, if all ranks take turns at one order of samples."""
    batcher = loader.batch_sampler
    if batcher is not None and type(batcher) is not BatchSampler:
        return None
    sampler = loader.sampler if batcher is None else batcher.sampler
    is_plain = isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__
    return sampler if is_plain else None  # type: ignore[return-value]


def replicas_of(data: object) -> int | None:
    """Among how many a sampler divides the data. Ranks of one tensor-parallel group count as one."""
    counts = (vars(part).get(name) for part in parts_of(data).values() for name in _NAMES_FOR_REPLICAS)
    return next((count for count in counts if type(count) is int and count > 0), None)


def batch_size_of(data: object, replicas: int) -> int | None:
    """How many samples a batch has on this rank."""
    found = [vars(part) for part in parts_of(data).values()]
    sizes = (getattr(data, "batch_size", None), *(each.get("batch_size") for each in found))
    size = next((each for each in sizes if isinstance(each, int)), None)
    # Accelerate's loader of a stream has divided it already.
    is_split = any(each.get("split_batches") and "dataset" not in each for each in found)
    return size // replicas if size and is_split else size


def saves_its_place(data: Any) -> bool:
    """Whether `state_dict` can be trusted with all that is on its way to the loop."""
    if any(type(each).__name__ == "BufferShuffledExamplesIterable" for each in objects_in(data).values()):
        return False  # `datasets` leaves out the rows in its shuffle buffer
    loaders = (part for part in parts_of(data).values() if is_loader(part))
    # torchdata leaves out the random state of workers, and Accelerate that of the batch which it has loaded ahead.
    is_ahead = hasattr(data, "base_dataloader")
    return not any((each.num_workers or is_ahead) and not isinstance(each.dataset, IterableDataset) for each in loaders)


def early_iterator(loader: object) -> object | None:
    """The one that torchdata opens to answer a `state_dict` before the first batch, and keeps for the next epoch."""
    return vars(loader)["_iterator"] if vars(loader).get("_initial_iter_for_state_dict") else None


def drop_iterator(loader: object) -> None:
    """A loader ends its workers when its iterator is dropped."""
    if early_iterator(loader) is not None:
        vars(loader)["_initial_iter_for_state_dict"] = False
    vars(loader)["_iterator"] = None


def check_resumable(data: object) -> None:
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
    while queue and len(found) < _MOST_OBJECTS:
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
        if len(value) <= _MOST_MEMBERS:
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
                if attributes.get(name) is None:  # the owner creates it on first use
                    attributes[name] = rng.new_generator(state)
                if rng.kind_of(attributes[name]) == state[0]:
                    rng.restore_generator(attributes[name], state)
        self.rescan()


Change = tuple[str, Any, bool]  # its form, its content, and whether it was made in place
Changes = dict[str, Change]

_MOST_ITEMS = 2_000_000
_NUMBERS = (int, float)


class AttributeTracker:
    """Compares the attributes of `parts` with what they were when this was made."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts
        self._first = {
            path: {name: (value, _copy(value, makes_order(part))) for name, value in vars(part).items()}
            for path, part in parts.items()
        }

    def changes(self, most_items: int = _MOST_ITEMS) -> Changes:
        found: Changes = {}
        for path, part, name, original, first in self._each():
            now = vars(part).get(name)
            change = _change(first, now, most_items) if now is not first else None
            # A dataset that is indexed has no say in the order, unless somebody shuffles it.
            if change and (change[0] == "order" or makes_order(part)):
                found[path] = (*change, now is original)
        return found

    def numbers_set_by_epoch(self) -> Changes:
        return {
            path: ("number", vars(part)[name], False)
            for path, part, name, _, _ in self._each()
            if hasattr(type(part), "set_epoch") and type(vars(part).get(name)) in _NUMBERS
        }

    def apply(self, changes: Mapping[str, Change]) -> None:
        for path, part, name, original, first in self._each():
            if path in changes:
                form, content, is_in_place = changes[path]
                if (value := _changed(first, form, content)) is not None:
                    vars(part)[name] = _filled(original, value) if is_in_place else value

    def return_to(self, changes: Mapping[str, Change]) -> None:
        """Like `apply`, but undo all other changes too."""
        others = self.changes().keys() - changes.keys()
        for path, part, name, original, first in self._each():
            if path in others:
                vars(part)[name] = _filled(original, first)
        self.apply(changes)

    def undo_loading(self) -> None:
        """Put back attributes of any kind, which `load_state_dict` may have set."""
        for _, part, name, original, first in self._each():
            if makes_order(part):
                vars(part)[name] = _filled(original, first)

    def _each(self) -> Iterator[tuple[str, Any, str, Any, Any]]:
        for path, part in self._parts.items():
            for name, (original, first) in self._first[path].items():
                yield f"{path}.{name}", part, name, original, first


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
    if (type(value) is list or (with_arrays and _is_array(value))) and _count(value) <= _MOST_ITEMS:
        return value.clone() if torch.is_tensor(value) else copy.copy(value)
    return value


def _filled(original: Any, value: Any) -> Any:
    """`original` with the content of `value`, for those who hold it too. A number is just replaced."""
    if original is value or not (type(original) is list or _is_array(original)):
        return value
    original[slice(None) if type(original) is list else ...] = value
    return original


def _change(first: Any, now: Any, most_items: int) -> tuple[str, Any] | None:
    if type(first) in _NUMBERS and type(now) in _NUMBERS:
        return ("number", now) if now != first else None
    if type(now) is not type(first) or not (type(now) is list or _is_array(now)) or _count(now) > most_items:
        return None
    if type(now) is not list:
        is_alike = (now.shape, now.dtype) == (first.shape, first.dtype)
        return ("array", content) if is_alike and (content := _bytes(now)) != _bytes(first) else None
    if len(now) == len(first):
        if all(map(operator.is_, now, first)):
            return None
        places = {id(item): place for place, item in enumerate(first)}
        if all(id(item) in places for item in now):
            return "order", array.array("I", [places[id(item)] for item in now]).tobytes()
    return ("numbers", list(now)) if all(type(item) in _NUMBERS for item in now) else None


def _changed(first: Any, form: str, content: Any) -> Any:
    """None if it doesn't fit, as after the user has changed the data."""
    if form == "number":
        return content if type(first) in _NUMBERS else None
    if form == "array":
        if not (_is_array(first) and first.nbytes == len(content)):
            return None
        if torch.is_tensor(first):
            return from_bytes(content, first.dtype).reshape(first.shape)
        return sys.modules["numpy"].frombuffer(content, first.dtype).reshape(first.shape).copy()
    if type(first) is not list:
        return None
    if form == "numbers":
        return list(content)
    order = array.array("I", content)
    return [first[place] for place in order] if len(order) == len(first) else None
