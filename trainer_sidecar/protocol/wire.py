"""Messages as lines of JSON.

A message is a frozen dataclass. Readers ignore unknown fields and fill in defaults, so a field with a default can be
added without a new version: pods outlive the operator that made them.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import math
import types
import typing
from typing import Any, TypeVar

VERSION = 1
MAX_MESSAGE_BYTES = 256 * 1024

Message = TypeVar("Message")


class ProtocolError(ValueError):
    """The peer sent something that is not a message of this protocol."""


def encode(message: object) -> bytes:
    body = {"version": VERSION, "type": type(message).__name__, **vars(message)}
    return json.dumps(body, default=vars, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes | str, *expected: type[Message]) -> Message:
    try:
        body = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ProtocolError("not a JSON object")
    if body.get("version") != VERSION:
        raise ProtocolError(f"protocol version {body.get('version')!r:.20}, but this side speaks {VERSION}")
    for kind in expected:
        if kind.__name__ == body.get("type"):
            return typing.cast(Message, _build(kind, body, kind.__name__))
    raise ProtocolError(f"unexpected message type {body.get('type')!r:.40}")


_field_types = functools.cache(typing.get_type_hints)


def _build(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # always `X | None`
        return None if value is None else _build(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_build(arguments[0], item, where) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _build(arguments[1], item, where) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        known = _field_types(kind)
        fields = {name: _build(known[name], item, f"{where}.{name}") for name, item in value.items() if name in known}
        try:
            return kind(**fields)
        except TypeError as error:
            raise ProtocolError(f"{where}: {error}") from None
    if isinstance(kind, enum.EnumMeta) and any(value == member for member in kind):  # type: ignore[var-annotated]
        return kind(value)
    if kind in (int, float) and type(value) in (int, kind) and abs(value) < 2**53 and math.isfinite(value):
        return kind(value)
    if kind in (str, bool) and type(value) is kind:
        return value
    raise ProtocolError(f"{where}: {value!r:.40} is not a valid value")
