"""A quick checksum, to see whether replicas are equal. It reads each number once, on the device that has it.

Which ranks hold the same tensor under a key.

torch.distributed.checkpoint keeps one rank's copy of a key, or of a shard, whether or not the others' are equal to it.
So ranks compare fingerprints first, and a rank whose tensor differs from rank 0's stores it under a key of its own.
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


def checksums_by_device(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """One int64 on each device that has any of the tensors. Nothing waits for a device."""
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
        for part in [tensor] if tensor.nbytes <= _SMALL_BYTES and tensor.is_contiguous() else _folded(tensor):
            if length := part.nbytes:
                total = zlib.crc32(ctypes.string_at(part.data_ptr(), length), total)
    return total


def checksum_on_device(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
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


_PART = 8  # bytes. A DTensor with replicas has three parts: of its mesh, of its shard's place, and of its numbers
_LOCAL = re.compile(r"@local\d+$")
_OWN = re.compile(r"@(rank|local)\d+$")


def fingerprints(
    holder: Stateful,
    entry: PackedState,
    tensors: Mapping[str, torch.Tensor],
    replicated: Mapping[int, str],
    world_size: int,
) -> dict[str, bytes]:
    """`replicated` names, by address, the parameters that DDP should keep equal. A quick checksum will do for them."""
    parameters = replicable_parameters(holder)
    found = {}
    for record in entry["tensors"]:
        tensor = tensors[record["key"]]
        owner = owning_parameter(parameters, record["place"])
        digest = hashlib.sha256(f"{record['dtype']}{record['shape']}".encode())
        if isinstance(tensor, DTensor) and (layout := record.get("layout")):
            if len(layout[0][0]) < world_size or not all(map(dtensors.is_sharding, layout[1])):
                found[record["key"]] = _of_a_shard(tensor, layout)
                continue
            digest.update(to_bytes(tensor.device_mesh.mesh))
        elif isinstance(tensor, ShardedTensor):
            pass  # no two ranks have the same shard
        elif name := replicated.get((tensor if owner is None else owner).data_ptr()):
            # Under ZeRO, one key belongs to another parameter on each rank.
            digest.update(f"{name} {checksum(tensor)}".encode())
        else:
            digest.update(to_bytes(tensor))
        found[record["key"]] = digest.digest()[: 2 * _PART]
    return found


def plan_key_renames(by_rank: Sequence[Mapping[str, bytes]]) -> list[dict[str, str]]:
    """For each rank, the keys that it must change: each version of a tensor is named after its first holder.

    Where the replicas of a DTensor's shard differ, each rank of that mesh stores its part as a tensor of its own.
    """
    shards: defaultdict[tuple[str, bytes], set[bytes]] = defaultdict(set)
    for held in by_rank:
        for key, fingerprint in held.items():
            if len(fingerprint) == 3 * _PART:
                shards[key, fingerprint[:_PART]].add(fingerprint[_PART:])
    wholes = {mesh: _digest(sorted(parts)) for mesh, parts in shards.items()}
    drifted = {mesh for mesh, parts in shards.items() if len({part[:_PART] for part in parts}) < len(parts)}
    versions: dict[str, dict[bytes, str]] = {}
    changes: list[dict[str, str]] = []
    for rank, held in enumerate(by_rank):
        changes.append({})
        for key, fingerprint in held.items():
            known, mesh = versions.setdefault(key, {}), (key, fingerprint[:_PART])
            stored_as = known.setdefault(wholes.get(mesh, fingerprint), f"{key}@rank{rank}" if known else key)
            if mesh in drifted:
                stored_as = local_key(stored_as, rank)
            if stored_as != key:
                changes[rank][key] = stored_as
    return changes


def is_rank_specific_key(key: str) -> bool:
    """Whether ranks differed in the tensor that is stored under this key."""
    return bool(_OWN.search(key))


def is_local_key(key: str) -> bool:
    """Whether this key has only one rank's part of a DTensor."""
    return bool(_LOCAL.search(key))


def local_key(key: str, rank: int) -> str:
    return f"{key}@local{rank}"


def global_key(key: str) -> str:
    return _LOCAL.sub("", key)


def _of_a_shard(tensor: DTensor, layout: Layout) -> bytes:
    mesh, placements = layout
    coordinate = tensor.device_mesh.get_coordinate()
    place = coordinate and [at for at, each in zip(coordinate, placements, strict=True) if dtensors.is_sharding(each)]
    kind = str(tensor.dtype), tuple(tensor.shape), mesh[1], placements
    return _digest(mesh) + _digest((kind, place)) + _digest(checksum(dtensors.local_part(tensor)))


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()[:_PART]
