"""Messages as lines of JSON.

A message is a frozen dataclass. Its line is a JSON object with the protocol's `version`, the message's tag as `type`,
and one key for each field.

A job's pods keep their release while the operator is upgraded, so what travels between the two must stay compatible:

- Readers ignore unknown keys and fill in defaults, so a field with a default can be added without a new version.
- Such a message names its tag with `@tagged`, so that its class can be renamed.
- A field that is renamed keeps its key with `field(metadata=json_key(...))`.

A message that stays within one job is read by the release that wrote it. Its tag is the name of its class.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

VERSION = 1
MAX_MESSAGE_BYTES = 256 * 1024

_LARGEST: Any = 2**53
_PLAIN: tuple[type, ...] = (bool, int, float, str)

Message = TypeVar("Message")
_Reader = Callable[[Any], Any]
_KEY = "json_key"
_TAGS: dict[type, str] = {}


class ProtocolError(ValueError):
    """The peer sent something that is not a message of this protocol."""


def tagged(tag: str) -> Callable[[type[Message]], type[Message]]:
    """Return a class decorator that sets the `type` under which a message is sent."""

    def register(kind: type[Message]) -> type[Message]:
        _TAGS[kind] = tag
        return kind

    return register


def tag_of(kind: type) -> str:
    return _TAGS.get(kind, kind.__name__)


def json_key(key: str) -> dict[str, str]:
    """Return the `metadata` for a dataclass field that is sent as `key` instead of under its own name."""
    return {_KEY: key}


def key_of(field: dataclasses.Field[Any]) -> str:
    return str(field.metadata.get(_KEY, field.name))


@functools.cache
def _renamed_fields(kind: Any) -> dict[str, str]:
    return {field.name: key_of(field) for field in dataclasses.fields(kind) if _KEY in field.metadata}


def _to_object(value: Any) -> dict[str, Any]:
    fields: dict[str, Any] = vars(value)
    keys = _renamed_fields(value.__class__)
    return {keys.get(name, name): item for name, item in fields.items()} if keys else fields


_to_json = json.JSONEncoder(default=_to_object, separators=(",", ":"), check_circular=False).encode


def encode(message: object) -> bytes:
    body = {"version": VERSION, "type": tag_of(type(message)), **_to_object(message)}
    return _to_json(body).encode() + b"\n"


def decode(line: bytes | str, *expected: type[Message]) -> Message:
    try:
        return _decode(line, expected)
    except RecursionError:  # also raised by repr() of a value that json could only just read
        raise ProtocolError("not JSON that can be read: it is nested too deeply") from None


def _decode(line: bytes | str, expected: tuple[type[Message], ...]) -> Message:
    try:
        body = json.loads(line)
    except ValueError as error:
        raise ProtocolError(f"not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ProtocolError("not a JSON object")
    if body.get("version") != VERSION:
        raise ProtocolError(f"protocol version {body.get('version')!r:.20}, but this side speaks {VERSION}")
    for kind in expected:
        if tag_of(kind) == body.get("type"):
            try:
                return typing.cast(Message, _reader(typing.cast(type, kind))(body))
            except _Invalid as error:
                raise ProtocolError(f"{tag_of(kind)}{error.path}: {error.problem}") from None
    raise ProtocolError(f"unexpected message type {body.get('type')!r:.40}")


class _Invalid(Exception):
    """A bad value. `path` is built while the exception propagates, so that valid messages don't pay for it."""

    def __init__(self, problem: str) -> None:
        self.path, self.problem = "", problem

    @classmethod
    def value(cls, value: object) -> _Invalid:
        return cls(f"{value!r:.40} is not a valid value")


class _Field(typing.NamedTuple):
    name: str
    plain_type: type | None  # bool, int, float or str, if the field holds one
    read: _Reader

    @classmethod
    def of(cls, name: str, hint: Any) -> _Field:
        return cls(name, next((each for each in _PLAIN if hint in (each, each | None)), None), _reader(hint))


@functools.cache
def _reader(kind: Any) -> _Reader:
    """Build the function that reads a `kind`. It is cached, as the operator reads thousands of messages a second."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # always `X | None`
        read = _reader(arguments[0])
        return lambda value: None if value is None else read(value)
    if origin is tuple:
        read = _reader(arguments[0])
        return lambda value: tuple(map(read, _exactly(list, value)))
    if origin is dict:
        read = _reader(arguments[1])
        return lambda value: {key: read(item) for key, item in _exactly(dict, value).items()}
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        fields = {key_of(field): _Field.of(field.name, hints[field.name]) for field in dataclasses.fields(kind)}
        return functools.partial(_read_dataclass, kind, fields)
    if isinstance(kind, enum.EnumMeta):
        return functools.partial(_read_member, kind)
    return functools.partial(_read_number if kind in (int, float) else _exactly, kind)


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise _Invalid.value(value)
    return value


def _read_number(kind: type, value: Any) -> Any:
    if (type(value) is kind or type(value) is int) and -_LARGEST < value < _LARGEST:  # false for NaN too
        return kind(value)
    raise _Invalid.value(value)


def _read_member(kind: Any, value: Any) -> Any:
    try:
        return kind(value)
    except ValueError:
        raise _Invalid.value(value) from None


def _read_dataclass(kind: Any, fields: dict[str, _Field], value: Any) -> Any:
    arguments = {}
    for key, item in _exactly(dict, value).items():
        if key not in fields:
            continue
        name, plain_type, read = fields[key]
        if type(item) is plain_type and (type(item) is str or -_LARGEST < item < _LARGEST):
            arguments[name] = item  # most values take this path, which saves a call
            continue
        try:
            arguments[name] = read(item)
        except _Invalid as error:
            error.path = f".{key}{error.path}"
            raise
    try:
        return kind(**arguments)
    except TypeError as error:
        raise _Invalid(str(error)) from None
