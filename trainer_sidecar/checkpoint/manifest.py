"""The two JSON documents of the format: a checkpoint's manifest and an epoch's pin."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from dataclasses import asdict, dataclass
from typing import Any

from trainer_sidecar.checkpoint.errors import DamagedError, RestoreError, SaveError

FORMAT_VERSION = 1
MAX_BYTES = 64 << 20  # a manifest takes about 160 bytes a rank


@dataclass(frozen=True)
class FileRecord:
    name: str
    size: int
    crc32: int


@dataclass(frozen=True)
class Manifest:
    step: int
    world_size: int
    files: tuple[FileRecord, ...]


@dataclass(frozen=True)
class Pin:
    """The checkpoints that an epoch took over: the one that it resumed from, then older ones."""

    inherits: tuple[str, ...]


def encode(document: Manifest | Pin) -> bytes:
    body = {"version": FORMAT_VERSION, **asdict(document)}
    text = json.dumps({**body, "crc32": _checksum(body)}, indent=1).encode() + b"\n"
    if len(text) > MAX_BYTES:  # it could never be read back
        raise SaveError(f"the list of files takes {len(text)} bytes, and the limit is {MAX_BYTES}")
    return text


def decode_manifest(text: bytes) -> Manifest:
    body = _unseal(text)
    try:
        files = tuple(
            FileRecord(_name(file["name"]), _count(file["size"]), _count(file["crc32"]))
            for file in _list(body["files"])
        )
        return Manifest(_count(body["step"]), _count(body["world_size"], least=1), files)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise DamagedError(f"is not a manifest ({error!r:.200})") from None


def decode_pin(text: bytes) -> Pin:
    body = _unseal(text)
    try:
        return Pin(tuple(map(_name, _list(body["inherits"]))))
    except (KeyError, ValueError, RecursionError) as error:
        raise DamagedError(f"is not a pin ({error!r:.200})") from None


def _list(value: object) -> list[Any]:
    if type(value) is not list:
        raise ValueError(f"{value!r:.40} is no list")
    return value


def _count(value: object, least: int = 0) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{value!r:.40} is no whole number from {least} on")
    return value


def _name(value: object) -> str:
    if type(value) is str and b"\0" not in os.fsencode(value) and {"", ".."}.isdisjoint(value.split("/")):
        return value
    raise ValueError(f"{value!r:.40} is no name within the folder")


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def _unseal(text: bytes) -> dict[str, Any]:
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        raise DamagedError("is not valid JSON") from None
    if not isinstance(body, dict) or not isinstance(body.get("version"), int):
        raise DamagedError("names no format version")
    # Before the checksum, which a later format may compute differently: newer work must never pass for damage.
    if body["version"] > FORMAT_VERSION:
        raise RestoreError(
            f"has format version {body['version']}, and this release of rtj reads up to {FORMAT_VERSION}: upgrade rtj"
        )
    with contextlib.suppress(RecursionError):
        if body.pop("crc32", None) == _checksum(body):
            return body
    raise DamagedError("does not match its own checksum")
