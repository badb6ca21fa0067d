"""What ranks send each other as they save and restore: pickles that can name nothing but records of plain data.

Users' state never travels in one.

Unpickling what came from another pod: it may hold data, and can run no code of its sender's choice.

This is the standard library's unpickler in Python, since the one in C lets nobody look at a step before it is taken.
torch's `weights_only` one reads neither protocol 5 nor our persistent ids.
"""

from __future__ import annotations

import argparse
import builtins
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import pathlib
import pickle
import re
import struct
import types
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch

from trainer_sidecar import errors
from trainer_sidecar.errors import describe

MAX_MESSAGE_BYTES = 1 << 30  # a plan takes about 200 bytes for each tensor of a rank

Record = TypeVar("Record", bound=type)
Name = tuple[str, str]

_carried: dict[Name, object] = {}


class BadMessageError(ValueError):
    pass


def allow_unpickling(record: Record) -> Record:
    """Let a class travel. Making one must do nothing but keep its fields."""
    _carried[name_of(record)] = record
    return record


def name_of(thing: Any) -> Name:
    return thing.__module__, thing.__qualname__


def check_message_length(length: int) -> int:
    if not 0 < length <= MAX_MESSAGE_BYTES:
        raise BadMessageError(f"a message from another rank has {length} bytes, and the limit is {MAX_MESSAGE_BYTES}")
    return length


def dump_message(message: object) -> bytes:
    return pickle.dumps(message)


def load_message(content: bytes | memoryview) -> Any:
    try:
        return _MessageUnpickler(io.BytesIO(content)).load()
    except Exception as error:
        raise BadMessageError(f"a message from another rank was refused: {errors.describe(error):.200}") from None


def decompress_message(content: bytes) -> bytes:
    inflater = zlib.decompressobj()
    try:
        whole = inflater.decompress(content, MAX_MESSAGE_BYTES + 1)
    except zlib.error as error:
        raise BadMessageError(f"a message from another rank was refused: {error}") from None
    if len(whole) > MAX_MESSAGE_BYTES:
        raise BadMessageError(f"a message from another rank inflates beyond the limit of {MAX_MESSAGE_BYTES} bytes")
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
def message_classes() -> dict[Name, object]:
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


class _MessageUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _carried.get((module, name)) or message_classes().get((module, name))
        if found is None:
            raise pickle.UnpicklingError(f"{module}.{name} is not one of rtj's records")
        return found


_ONLY_NAMED = (bool, int, float, str, bytes, tuple, list, dict, set, frozenset)  # as by a defaultdict
_MADE = (
    *(complex, range, slice, torch.device, decimal.Decimal, fractions.Fraction),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, collections.Counter),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(types.SimpleNamespace, argparse.Namespace, pathlib.PosixPath, pathlib.PurePosixPath),
)
_WITH_ATTRIBUTES = (collections.OrderedDict, types.SimpleNamespace, argparse.Namespace)
# Only earlier protocols, or buffers out of band, have a use for these. They would get around the checks below.
_UNUSED = b"".join(
    (pickle.GLOBAL, pickle.INST, pickle.OBJ, pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.PERSID, pickle.NEXT_BUFFER)
)
_NUMBERS = re.compile(r"[biufc][0-9]{1,2}")  # numpy's other dtypes can make it follow a pointer

SAFE_GLOBALS_ADVICE = "To let a class of yours travel, pass it to torch.serialization.add_safe_globals"

_Unpickler: Any = pickle._Unpickler


class UnsafePickleError(ValueError):
    """The message reads on from the name of what was to be loaded."""


class NotPlainDataError(UnsafePickleError):
    """The pickle may be sound, but it would take code to load it."""


def load_plain_data(content: bytes | memoryview, persistent_load: Callable[[Any], Any] | None = None) -> Any:
    reader = _DataUnpickler(io.BytesIO(content))
    if persistent_load:
        reader.persistent_load = persistent_load
    try:
        return reader.load()
    except UnsafePickleError:
        raise
    except Exception as error:
        raise UnsafePickleError(f"is not a sound pickle ({describe(error):.200})") from error


class _DataUnpickler(_Unpickler):  # type: ignore[misc]
    dispatch: ClassVar[dict[int, Callable[..., None]]] = {
        code: load for code, load in _Unpickler.dispatch.items() if code not in _UNUSED
    }

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._vouched_for = _vouched_for()

    def find_class(self, module: str, name: str) -> Any:
        wanted = module.replace("numpy.core.", "numpy._core."), name
        found = _known().get(wanted) or self._vouched_for.get((module, name))
        if found is None or (module.partition(".")[0] == "numpy" and wanted not in _known()):
            raise NotPlainDataError(f"holds a {f'{module}.{name}':.200}")
        return found

    def _call(self) -> None:
        function, arguments = self.stack[-2:]
        if function in _ONLY_NAMED or not callable(function) or type(arguments) is not tuple:
            raise UnsafePickleError("calls what is not to be called")
        if range in map(type, arguments) and function not in self._vouched_for.values():
            raise UnsafePickleError("would spell out a range")
        self.load_reduce()

    def _new(self) -> None:
        self._check_new(self.stack[-2])
        self.load_newobj()

    def _new_with_keywords(self) -> None:
        self._check_new(self.stack[-3])
        self.load_newobj_ex()

    def _check_new(self, kind: object) -> None:
        if kind not in (*_WITH_ATTRIBUTES, *self._vouched_for.values()):
            raise UnsafePickleError("makes an object in an unusual way")

    def _build(self) -> None:
        """Unchecked, this sets any attribute of anything, even of a class."""
        target, state = self.stack[-2:]
        kind = type(target)
        if kind.__module__.partition(".")[0] == "numpy":
            _check_numpy_state(target, state)
        elif kind not in (*_WITH_ATTRIBUTES, *self._vouched_for.values()) or isinstance(target, (type, enum.Enum)):
            raise UnsafePickleError("changes what it has not made")
        self.load_build()

    def _bytearray(self) -> None:
        """The standard one takes the memory before it reads."""
        self.append(bytearray(self.read(*struct.unpack("<Q", self.read(8)))))

    dispatch[pickle.REDUCE[0]] = _call
    dispatch[pickle.NEWOBJ[0]] = _new
    dispatch[pickle.NEWOBJ_EX[0]] = _new_with_keywords
    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray


def _vouched_for() -> dict[Name, object]:
    """What the script has passed to `torch.serialization.add_safe_globals`."""
    listed: list[Any] = getattr(torch.serialization, "get_safe_globals", list)()
    things = (each[0] if isinstance(each, tuple) else each for each in listed)
    return {name_of(each): each for each in things if hasattr(each, "__qualname__")}


@functools.cache
def _known() -> dict[Name, object]:
    return {
        **{name_of(each): each for each in (*_ONLY_NAMED, *_MADE)},
        **torch_constants(),
        name_of(getattr): member_of,
        ("numpy", "dtype"): _dtype,
        ("numpy", "ndarray"): "ndarray",  # only ever an argument of `_reconstruct`
        ("numpy._core.multiarray", "scalar"): lambda dtype, content: _array(content, dtype, (), "C")[()],
        ("numpy._core.multiarray", "_reconstruct"): lambda *_: _array(bytearray(), _dtype("i1"), (0,), "C").copy(),
        ("numpy._core.numeric", "_frombuffer"): _array,
    }


def _dtype(code: str, *_: object) -> Any:
    import numpy

    if not _NUMBERS.fullmatch(code):
        raise NotPlainDataError(f"holds a numpy array of {code:.20}, and not of numbers")
    return numpy.dtype(code, False, True)


def _array(content: Any, dtype: Any, shape: Any, order: str, axes: Any = None) -> Any:
    import numpy

    if not isinstance(dtype, numpy.dtype) or not isinstance(content, (bytes, bytearray)):
        raise UnsafePickleError("holds an array without a dtype or without bytes")
    flat = numpy.frombuffer(content, dtype)
    return flat.reshape(shape).transpose(axes) if axes else flat.reshape(shape, order="F" if order == "F" else "C")


def _check_numpy_state(target: Any, state: Any) -> None:
    import numpy

    if isinstance(target, numpy.dtype):
        is_sound = type(state) is tuple and state[:1] + state[2:] == (3, None, None, None, -1, -1, 0)
    else:  # only an empty one: another's memory would be freed under its views
        is_new = type(target) is numpy.ndarray and target.base is None and not target.size
        is_sound = is_new and type(state) is tuple and len(state) == 5 and type(state[4]) is bytes
    if not is_sound:
        raise UnsafePickleError("holds an array that numpy would not have pickled so")
