"""Unpickles what came over the network, without running code of the sender's choice.

A pickle may name only what is on an allowlist. There are two lists, for two kinds of content:

- *Messages* between ranks hold rtj's own records, marked with `allow_unpickling`, and DCP's plans. Rank 0 reads a plan
  from every rank while training waits, so `load_message` uses the C unpickler, which is five times as fast.
- *Plain data* is a user's state in a snapshot from another pod. It may hold classes such as numpy's, which an allowlist
  alone can't make safe. So `load_plain_data` uses the Python unpickler, which lets each opcode be checked before it
  runs. torch's `weights_only` unpickler reads neither protocol 5 nor our persistent ids.

All ranks of a job run the same release, and no stored pickle names a class of rtj's, so records may move freely.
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
from typing import Any, ClassVar, TypeVar

import torch

from trainer_sidecar import errors

MAX_MESSAGE_BYTES = 1 << 30  # a plan takes about 200 bytes for each tensor of a rank
SAFE_GLOBALS_ADVICE = "To allow a class of yours, pass it to torch.serialization.add_safe_globals"

_Class = TypeVar("_Class", bound=type)
_Allowlist = dict[tuple[str, str], object]  # by module and qualified name


class UnsafePickleError(ValueError):
    """A pickle was refused. The message of `load_plain_data`'s follows the name of what was to be loaded."""


class NotPlainDataError(UnsafePickleError):
    """The pickle may be valid, but loading it would take code that is not allowed."""


def _allowlist(*things: Any) -> _Allowlist:
    return {(each.__module__, each.__qualname__): each for each in things}


@functools.cache
def _always_allowed() -> _Allowlist:
    dtypes = {("torch", name): each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
    layouts = {str(each): each for each in vars(torch).values() if isinstance(each, torch.layout)}
    return {
        **dtypes,
        ("torch", "Size"): torch.Size,
        ("torch.serialization", "_get_layout"): layouts.__getitem__,
        ("builtins", "getattr"): _enum_member,
    }


def _enum_member(kind: Any, name: str) -> enum.Enum:
    """Stands in for `getattr`, through which some releases of Python pickle an enum's members."""
    if not isinstance(kind, enum.EnumMeta):
        raise pickle.UnpicklingError("getattr is only for the members of an enum")
    member: enum.Enum = kind[name]
    return member


# Messages.

_records: _Allowlist = {}


def allow_unpickling(record: _Class) -> _Class:
    """Allow a class in messages. Constructing it must do nothing but store its fields."""
    _records.update(_allowlist(record))
    return record


def dump_message(message: object) -> bytes:
    return pickle.dumps(message)


def load_message(content: bytes | memoryview) -> Any:
    try:
        return _MessageUnpickler(io.BytesIO(content)).load()
    except Exception as error:
        raise UnsafePickleError(f"a message from another rank was refused: {errors.describe(error):.200}") from None


def check_message_length(length: int) -> int:
    """Return `length`, or raise before that much memory is allocated."""
    if not 0 < length <= MAX_MESSAGE_BYTES:
        raise UnsafePickleError(f"a message from another rank has {length} bytes, and the limit is {MAX_MESSAGE_BYTES}")
    return length


def decompress_message(content: bytes) -> bytes:
    """Like `zlib.decompress`, within the limit on a message's length."""
    try:
        whole = zlib.decompressobj().decompress(content, MAX_MESSAGE_BYTES + 1)
    except zlib.error as error:
        raise UnsafePickleError(f"a message from another rank was refused: {error}") from None
    if len(whole) > MAX_MESSAGE_BYTES:
        raise UnsafePickleError(f"a message from another rank inflates beyond the limit of {MAX_MESSAGE_BYTES} bytes")
    return whole


@functools.cache
def message_classes() -> _Allowlist:
    """Return what a message may name besides rtj's records: DCP's records, paths and exception classes."""
    from torch.distributed.checkpoint import filesystem, metadata, planner, storage

    # By kind and not by name, since torch's private classes come and go.
    dcp_records = [
        each
        for module in (filesystem, metadata, planner, storage)
        for each in vars(module).values()
        if isinstance(each, type) and each.__module__ == module.__name__
        if dataclasses.is_dataclass(each) or issubclass(each, enum.Enum)
    ]
    named = (*vars(builtins).values(), *vars(errors).values())
    exceptions = [each for each in named if isinstance(each, type) and issubclass(each, Exception)]
    return {**_allowlist(*dcp_records, *exceptions, type(pathlib.Path())), **_always_allowed()}


class _MessageUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _records.get((module, name)) or message_classes().get((module, name))
        if found is None:
            raise pickle.UnpicklingError(f"{module}.{name} is not one of rtj's records")
        return found


# Plain data.

# These may be named, as a defaultdict's factory, but not called.
_NAMED_ONLY = (bool, int, float, str, bytes, tuple, list, dict, set, frozenset)
_CALLABLE = (
    *(complex, range, slice, torch.device, decimal.Decimal, fractions.Fraction),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, collections.Counter),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(types.SimpleNamespace, argparse.Namespace, pathlib.PosixPath, pathlib.PurePosixPath),
)
_WITH_ATTRIBUTES = (collections.OrderedDict, types.SimpleNamespace, argparse.Namespace)
# Only earlier protocols and out-of-band buffers use these opcodes, and they would get around the checks below.
_FORBIDDEN_OPCODES = b"".join(
    (pickle.GLOBAL, pickle.INST, pickle.OBJ, pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.PERSID, pickle.NEXT_BUFFER)
)
_NUMERIC_DTYPE = re.compile(r"[biufc][0-9]{1,2}")  # numpy's other dtypes can make it follow a pointer

_PythonUnpickler: Any = pickle._Unpickler


def load_plain_data(content: bytes | memoryview, persistent_load: Callable[[Any], Any] | None = None) -> Any:
    """Raises `NotPlainDataError` for a class that is not allowed, and `UnsafePickleError` for any other fault."""
    unpickler = _PlainDataUnpickler(io.BytesIO(content))
    if persistent_load:
        unpickler.persistent_load = persistent_load
    try:
        return unpickler.load()
    except UnsafePickleError:
        raise
    except Exception as error:
        raise UnsafePickleError(f"is not a valid pickle ({errors.describe(error):.200})") from error


class _PlainDataUnpickler(_PythonUnpickler):  # type: ignore[misc]
    dispatch: ClassVar[dict[int, Callable[..., None]]] = {
        code: load for code, load in _PythonUnpickler.dispatch.items() if code not in _FORBIDDEN_OPCODES
    }

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._safe_globals = _safe_globals()

    def find_class(self, module: str, name: str) -> Any:
        current_name = module.replace("numpy.core.", "numpy._core."), name
        found = _plain_classes().get(current_name) or self._safe_globals.get((module, name))
        if found is None or (module.partition(".")[0] == "numpy" and current_name not in _plain_classes()):
            raise NotPlainDataError(f"holds a {f'{module}.{name}':.200}")
        return found

    def _checked_reduce(self) -> None:
        function, arguments = self.stack[-2:]
        if function in _NAMED_ONLY or not callable(function) or type(arguments) is not tuple:
            raise UnsafePickleError("makes a call that is not allowed")
        if range in map(type, arguments) and function not in self._safe_globals.values():
            raise UnsafePickleError("would expand a range")
        self.load_reduce()

    def _checked_newobj(self) -> None:
        self._check_constructible(self.stack[-2])
        self.load_newobj()

    def _checked_newobj_ex(self) -> None:
        self._check_constructible(self.stack[-3])
        self.load_newobj_ex()

    def _check_constructible(self, kind: object) -> None:
        if kind not in (*_WITH_ATTRIBUTES, *self._safe_globals.values()):
            raise UnsafePickleError("makes an object in an unusual way")

    def _checked_build(self) -> None:
        """Unchecked, BUILD sets any attribute of anything, even of a class."""
        target, state = self.stack[-2:]
        kind = type(target)
        if kind.__module__.partition(".")[0] == "numpy":
            _check_numpy_state(target, state)
        elif kind not in (*_WITH_ATTRIBUTES, *self._safe_globals.values()) or isinstance(target, (type, enum.Enum)):
            raise UnsafePickleError("changes an object that it has not made")
        self.load_build()

    def _load_bytearray(self) -> None:
        """The standard handler allocates the stated length before it reads."""
        self.append(bytearray(self.read(*struct.unpack("<Q", self.read(8)))))

    dispatch[pickle.REDUCE[0]] = _checked_reduce
    dispatch[pickle.NEWOBJ[0]] = _checked_newobj
    dispatch[pickle.NEWOBJ_EX[0]] = _checked_newobj_ex
    dispatch[pickle.BUILD[0]] = _checked_build
    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray


def _safe_globals() -> _Allowlist:
    """Return what the script has passed to `torch.serialization.add_safe_globals`."""
    things = (each[0] if isinstance(each, tuple) else each for each in torch.serialization.get_safe_globals())
    return _allowlist(*(each for each in things if hasattr(each, "__qualname__")))


@functools.cache
def _plain_classes() -> _Allowlist:
    """numpy's constructors are replaced by checked ones."""
    return {
        **_allowlist(*_NAMED_ONLY, *_CALLABLE),
        **_always_allowed(),
        ("numpy", "dtype"): _dtype,
        ("numpy", "ndarray"): "ndarray",  # only ever an argument of `_reconstruct`
        ("numpy._core.multiarray", "scalar"): lambda dtype, content: _array(content, dtype, (), "C")[()],
        ("numpy._core.multiarray", "_reconstruct"): lambda *_: _array(bytearray(), _dtype("i1"), (0,), "C").copy(),
        ("numpy._core.numeric", "_frombuffer"): _array,
    }


def _dtype(code: str, *_: object) -> Any:
    import numpy

    if not _NUMERIC_DTYPE.fullmatch(code):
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
        is_valid = type(state) is tuple and state[:1] + state[2:] == (3, None, None, None, -1, -1, 0)
    else:  # only an empty array: any other's memory would be freed under its views
        is_new = type(target) is numpy.ndarray and target.base is None and not target.size
        is_valid = is_new and type(state) is tuple and len(state) == 5 and type(state[4]) is bytes
    if not is_valid:
        raise UnsafePickleError("holds an array that numpy would not have pickled that way")
