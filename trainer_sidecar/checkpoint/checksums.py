"""A quick checksum, to see whether replicas are equal. It reads each number once, on the device that has it."""

from __future__ import annotations

import ctypes
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

_COLUMNS = 1021  # a prime, so that rows of a weight that have changed places don't add up alike
_SMALL_BYTES = 1 << 16
_WORDS = {1: torch.uint8, 2: torch.int16}  # by an element's size. Larger ones are read as int32


def by_device(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """One int64 on each device that has any of the tensors. Nothing waits for a device."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device].append(tensor)
    return [
        torch.tensor(on_host(group), device="cpu") if device.type == "cpu" else on_device(group)
        for device, group in groups.items()
    ]


def of(tensor: torch.Tensor) -> int:
    return on_host([tensor]) if tensor.is_cpu else int(on_device([tensor]))


def on_host(tensors: Sequence[torch.Tensor]) -> int:
    total = 0
    for tensor in tensors:
        for part in [tensor] if tensor.nbytes <= _SMALL_BYTES and tensor.is_contiguous() else _folded(tensor):
            if length := part.nbytes:
                total = zlib.crc32(ctypes.string_at(part.data_ptr(), length), total)
    return total


def on_device(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    words = torch.cat([part for tensor in tensors for part in _folded(tensor)]).long()
    weights = torch.arange(1, len(words) + 1, device=words.device) * 0x2545F4914F6CDD1D
    return (words * ((weights ^ (weights >> 29)) | 1)).sum()


def _folded(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The sums of its columns, and what fills no row."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    words = flat.as_strided(flat.shape, (1,)).view(_WORDS.get(flat.element_size(), torch.int32))
    whole = len(words) - len(words) % _COLUMNS
    if whole <= _COLUMNS:
        return [words]
    return [words[:whole].view(-1, _COLUMNS).sum(0, dtype=words.dtype), words[whole:]]
