"""What the user's data is made of: loaders, samplers, datasets and their helpers, found through any wrappers.

Each is known by its path of attributes, such as `.batch_sampler.sampler`, which is the same in every start.
"""

from __future__ import annotations

import collections
import functools
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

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
