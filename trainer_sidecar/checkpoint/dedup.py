"""Finds which tensors are equal on several ranks, so that each is stored once and no rank's own values are lost.

DCP keeps one rank's copy of a key, or of a shard, whether or not the other ranks' copies are equal to it. So ranks
compare fingerprints first, and a rank whose tensor differs from rank 0's stores it under a key with a suffix:
`@rank<N>` for a whole tensor that rank N was the first to hold, and `@local<N>` for rank N's part of a DTensor.

Tensors that should be equal anyway get a quick checksum instead of a hash. It reads each number once, on its device.
"""

from __future__ import annotations

import ctypes
import hashlib
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.tensor import DTensor

from trainer_sidecar.checkpoint import dtensors
from trainer_sidecar.checkpoint.dtensors import Layout
from trainer_sidecar.checkpoint.state_dicts import (
    PackedState,
    Stateful,
    owning_parameter,
    replicable_parameters,
    to_bytes,
)

_COLUMNS = 1021  # a prime, so that rows of a weight that have changed places don't add up alike
_SMALL_BYTES = 1 << 16
_WORDS = {1: torch.uint8, 2: torch.int16}  # by an element's size. Larger ones are read as int32

_DIGEST_BYTES = 8
_LOCAL_SUFFIX = re.compile(r"@local\d+$")
_RANK_SUFFIX = re.compile(r"@(rank|local)\d+$")


def checksums_by_device(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return one int64 checksum on each device that has any of `tensors`, without waiting for a device."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device].append(tensor)
    return [
        torch.tensor(checksum_on_host(group), device="cpu") if device.type == "cpu" else checksum_on_device(group)
        for device, group in groups.items()
    ]


def checksum(tensor: torch.Tensor) -> int:
    return checksum_on_host([tensor]) if tensor.is_cpu else int(checksum_on_device([tensor]))


def checksum_on_host(tensors: Sequence[torch.Tensor]) -> int:
    total = 0
    for tensor in tensors:
        for part in [tensor] if tensor.nbytes <= _SMALL_BYTES and tensor.is_contiguous() else _column_sums(tensor):
            if length := part.nbytes:
                total = zlib.crc32(ctypes.string_at(part.data_ptr(), length), total)
    return total


def checksum_on_device(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    words = torch.cat([part for tensor in tensors for part in _column_sums(tensor)]).long()
    weights = torch.arange(1, len(words) + 1, device=words.device) * 0x2545F4914F6CDD1D
    return (words * ((weights ^ (weights >> 29)) | 1)).sum()


def _column_sums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """View `tensor` as rows of `_COLUMNS` integers, and return the columns' sums and the remainder."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    words = flat.as_strided(flat.shape, (1,)).view(_WORDS.get(flat.element_size(), torch.int32))
    whole = len(words) - len(words) % _COLUMNS
    if whole <= _COLUMNS:
        return [words]
    return [words[:whole].view(-1, _COLUMNS).sum(0, dtype=words.dtype), words[whole:]]


def fingerprints(
    stateful: Stateful,
    packed: PackedState,
    tensors: Mapping[str, torch.Tensor],
    replicated: Mapping[int, str],
    world_size: int,
) -> dict[str, bytes]:
    """Return a fingerprint of each of an object's tensors, by key.

    `replicated` names, by address, the parameters that DDP should keep equal. A fingerprint has the length of two
    digests, except for the three of a `_shard_fingerprint`.
    """
    parameters = replicable_parameters(stateful)
    found = {}
    for record in packed["tensors"]:
        tensor = tensors[record["key"]]
        owner = owning_parameter(parameters, record["place"])
        digest = hashlib.sha256(f"{record['dtype']}{record['shape']}".encode())
        if isinstance(tensor, DTensor) and (layout := record.get("layout")):
            if len(layout[0][0]) < world_size or not all(map(dtensors.is_sharding, layout[1])):
                found[record["key"]] = _shard_fingerprint(tensor, layout)
                continue
            digest.update(to_bytes(tensor.device_mesh.mesh))
        elif isinstance(tensor, ShardedTensor):
            pass  # no two ranks have the same shard
        elif name := replicated.get((tensor if owner is None else owner).data_ptr()):
            # Under ZeRO, one key belongs to another parameter on each rank.
            digest.update(f"{name} {checksum(tensor)}".encode())
        else:
            digest.update(to_bytes(tensor))
        found[record["key"]] = digest.digest()[: 2 * _DIGEST_BYTES]
    return found


def plan_key_renames(by_rank: Sequence[Mapping[str, bytes]]) -> list[dict[str, str]]:
    """Return the keys that each rank must rename. Each version of a tensor is named after the first rank that has it.

    Where the replicas of a DTensor's shard differ, each rank of that mesh stores its part as a tensor of its own.
    """
    shards: defaultdict[tuple[str, bytes], set[bytes]] = defaultdict(set)
    for held in by_rank:
        for key, fingerprint in held.items():
            if len(fingerprint) == 3 * _DIGEST_BYTES:
                shards[key, fingerprint[:_DIGEST_BYTES]].add(fingerprint[_DIGEST_BYTES:])
    whole_digests = {mesh: _digest(sorted(parts)) for mesh, parts in shards.items()}
    diverged = {mesh for mesh, parts in shards.items() if len({part[:_DIGEST_BYTES] for part in parts}) < len(parts)}
    versions: dict[str, dict[bytes, str]] = {}
    changes: list[dict[str, str]] = []
    for rank, held in enumerate(by_rank):
        changes.append({})
        for key, fingerprint in held.items():
            known, mesh = versions.setdefault(key, {}), (key, fingerprint[:_DIGEST_BYTES])
            stored_as = known.setdefault(whole_digests.get(mesh, fingerprint), f"{key}@rank{rank}" if known else key)
            if mesh in diverged:
                stored_as = local_key(stored_as, rank)
            if stored_as != key:
                changes[rank][key] = stored_as
    return changes


def is_rank_specific_key(key: str) -> bool:
    """Whether the ranks differed in the tensor that is stored under `key`."""
    return bool(_RANK_SUFFIX.search(key))


def is_local_key(key: str) -> bool:
    """Whether `key` holds only one rank's part of a DTensor."""
    return bool(_LOCAL_SUFFIX.search(key))


def local_key(key: str, rank: int) -> str:
    return f"{key}@local{rank}"


def global_key(key: str) -> str:
    """Undo `local_key`."""
    return _LOCAL_SUFFIX.sub("", key)


def _shard_fingerprint(tensor: DTensor, layout: Layout) -> bytes:
    """For a DTensor whose shards may have replicas: digests of its mesh, of this shard's place, and of its values."""
    mesh, placements = layout
    coordinate = tensor.device_mesh.get_coordinate()
    place = coordinate and [at for at, each in zip(coordinate, placements, strict=True) if dtensors.is_sharding(each)]
    kind = str(tensor.dtype), tuple(tensor.shape), mesh[1], placements
    return _digest(mesh) + _digest((kind, place)) + _digest(checksum(dtensors.local_part(tensor)))


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()[:_DIGEST_BYTES]
