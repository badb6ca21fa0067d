"""Reads a file that another process wrote. It may be huge, a FIFO or a device, and must not block or fill memory."""

from __future__ import annotations

import os
import stat


class FileRejected(OSError):
    """The file is too long, or is no regular file. The message is worded to follow the file's name."""


def read_at_most(path: str | os.PathLike[str], max_bytes: int) -> bytes:
    # Opening a FIFO would wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise FileRejected("is not a regular file")
        content = bytearray()
        while max(status.st_size, len(content)) <= max_bytes:  # it may be growing
            if not (block := os.read(descriptor, 1 << 16)):
                return bytes(content)
            content += block
        raise FileRejected(f"is longer than the limit of {max_bytes} bytes")
    finally:
        os.close(descriptor)
