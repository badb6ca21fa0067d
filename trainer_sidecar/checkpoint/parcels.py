"""What ranks send each other as they save and restore: pickles that can name nothing but records of plain data.

Users' state never travels in one.
"""

from __future__ import annotations

import builtins
import dataclasses
import enum
import functools
import io
import pickle
import zlib
from pathlib import Path
from typing import Any, TypeVar

from trainer_sidecar.checkpoint import errors

MAX_BYTES = 1 << 30  # a plan takes about 200 bytes for each tensor of a rank

Record = TypeVar("Record", bound=type)
Name = tuple[str, str]

_carried: dict[Name, object] = {}


class BadParcel(ValueError):
    pass


def carried(record: Record) -> Record:
    """Let a class travel. Making one must do nothing but keep its fields."""
    _carried[name_of(record)] = record
    return record


def name_of(thing: Any) -> Name:
    return thing.__module__, thing.__qualname__


def check_length(length: int) -> int:
    if not 0 < length <= MAX_BYTES:
        raise BadParcel(f"a message from another rank has {length} bytes, and the limit is {MAX_BYTES}")
    return length


def wrap(message: object) -> bytes:
    return pickle.dumps(message)


def unwrap(content: bytes | memoryview) -> Any:
    try:
        return _Reader(io.BytesIO(content)).load()
    except Exception as error:
        raise BadParcel(f"a message from another rank was refused: {errors.describe(error):.200}") from None


def inflate(content: bytes) -> bytes:
    inflater = zlib.decompressobj()
    try:
        whole = inflater.decompress(content, MAX_BYTES + 1)
    except zlib.error as error:
        raise BadParcel(f"a message from another rank was refused: {error}") from None
    if len(whole) > MAX_BYTES:
        raise BadParcel(f"a message from another rank inflates beyond the limit of {MAX_BYTES} bytes")
    return whole


def member_of(kind: Any, name: str) -> enum.Enum:
    """Stands in for `getattr`, through which some releases of Python pickle an enum's members."""
    if not isinstance(kind, enum.EnumMeta):
        raise pickle.UnpicklingError("getattr is only for the members of an enum")
    member: enum.Enum = kind[name]
    return member


@functools.cache
def torch_constants() -> dict[Name, object]:
    import torch  # late, since `newest_checkpoint` needs none

    dtypes = {("torch", name): each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
    layouts = {str(each): each for each in vars(torch).values() if isinstance(each, torch.layout)}
    return {**dtypes, ("torch", "Size"): torch.Size, ("torch.serialization", "_get_layout"): layouts.__getitem__}


@functools.cache
def of_libraries() -> dict[Name, object]:
    from torch.distributed.checkpoint import filesystem, metadata, planner, storage

    # By kind and not by name, since torch's private ones come and go.
    records = [
        each
        for module in (filesystem, metadata, planner, storage)
        for each in vars(module).values()
        if isinstance(each, type) and each.__module__ == module.__name__
        if dataclasses.is_dataclass(each) or issubclass(each, enum.Enum)
    ]
    named = (*vars(builtins).values(), *vars(errors).values())
    failures = [each for each in named if isinstance(each, type) and issubclass(each, Exception)]
    classes = {name_of(each): each for each in (*records, *failures, type(Path()))}
    return {**classes, **torch_constants(), name_of(getattr): member_of}


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _carried.get((module, name)) or of_libraries().get((module, name))
        if found is None:
            raise pickle.UnpicklingError(f"{module}.{name} is not one of rtj's records")
        return found
