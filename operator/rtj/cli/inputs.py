"""Reads files and streams up to a size limit. A mistyped path may name a checkpoint, and a pipe may never end."""

import json
import sys
from pathlib import Path
from typing import Protocol

_PIECE_BYTES = 1 << 20


class _Stream(Protocol):
    def read(self, size: int, /) -> bytes: ...


class TooLongError(Exception):
    """The input is over the limit. The message is written to follow "NAME is"."""

    def __init__(self, mebibytes: int) -> None:
        super().__init__(f"larger than the limit of {mebibytes:,} MiB")


def _read_stream(stream: _Stream, mebibytes: int) -> bytes:
    pieces, size = [], 0
    while piece := stream.read(_PIECE_BYTES):
        pieces.append(piece)
        if (size := size + len(piece)) > mebibytes << 20:
            raise TooLongError(mebibytes)
    return b"".join(pieces)


def read_text(path: Path | None, mebibytes: int, errors: str = "strict") -> str:
    """Return the text of `path`, or of standard input if it is None. UTF-8, UTF-16 and UTF-32 are detected."""
    if path is None:
        data = _read_stream(sys.stdin.buffer, mebibytes)
    elif path.stat().st_size > mebibytes << 20:
        raise TooLongError(mebibytes)
    else:
        with path.open("rb") as file:
            data = _read_stream(file, mebibytes)
    return data.decode(json.detect_encoding(data), errors)
