"""The two JSON documents of the format: a checkpoint's manifest and an epoch's pin."""

from __future__ import annotations

import json
import zlib
from dataclasses import asdict, dataclass
from typing import Any

from trainer_sidecar.checkpoint.errors import DamagedError, RestoreError

FORMAT_VERSION = 1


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
    return json.dumps({**body, "crc32": _checksum(body)}, indent=1).encode() + b"\n"


def decode_manifest(text: bytes) -> Manifest:
    body = _unseal(text)
    try:
        files = tuple(FileRecord(file["name"], file["size"], file["crc32"]) for file in body["files"])
        return Manifest(body["step"], body["world_size"], files)
    except (KeyError, TypeError) as error:
        raise DamagedError(f"is not a manifest ({error!r})") from None


def decode_pin(text: bytes) -> Pin:
    body = _unseal(text)
    try:
        return Pin(tuple(body["inherits"]))
    except (KeyError, TypeError) as error:
        raise DamagedError(f"is not a pin ({error!r})") from None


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
    if body.pop("crc32", None) != _checksum(body):
        raise DamagedError("does not match its own checksum")
    return body
