"""Which ranks hold the same tensor under a key.

torch.distributed.checkpoint keeps one rank's copy of a key, or of a shard, whether or not the others' are equal to it.
So ranks compare fingerprints first, and a rank whose tensor differs from rank 0's stores it under a key of its own.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.tensor import DTensor

from trainer_sidecar.checkpoint import checksums, layouts
from trainer_sidecar.checkpoint.layouts import Layout
from trainer_sidecar.checkpoint.packing import Entry, Stateful, optimized_alike, owning_parameter
from trainer_sidecar.checkpoint.tensors import to_bytes

_PART = 8  # bytes. A DTensor with replicas has three parts: of its mesh, of its shard's place, and of its numbers
_LOCAL = re.compile(r"@local\d+$")
_OWN = re.compile(r"@(rank|local)\d+$")


def fingerprints(
    holder: Stateful,
    entry: Entry,
    tensors: Mapping[str, torch.Tensor],
    replicated: Mapping[int, str],
    world_size: int,
) -> dict[str, bytes]:
    """`replicated` names, by address, the parameters that DDP should keep equal. A quick checksum will do for them."""
    parameters = optimized_alike(holder)
    found = {}
    for record in entry["tensors"]:
        tensor = tensors[record["key"]]
        owner = owning_parameter(parameters, record["place"])
        digest = hashlib.sha256(f"{record['dtype']}{record['shape']}".encode())
        if isinstance(tensor, DTensor) and (layout := record.get("layout")):
            if len(layout[0][0]) < world_size or not all(map(layouts.is_sharding, layout[1])):
                found[record["key"]] = _of_a_shard(tensor, layout)
                continue
            digest.update(to_bytes(tensor.device_mesh.mesh))
        elif isinstance(tensor, ShardedTensor):
            pass  # no two ranks have the same shard
        elif name := replicated.get((tensor if owner is None else owner).data_ptr()):
            # Under ZeRO, one key belongs to another parameter on each rank.
            digest.update(f"{name} {checksums.of(tensor)}".encode())
        else:
            digest.update(to_bytes(tensor))
        found[record["key"]] = digest.digest()[: 2 * _PART]
    return found


def renames(by_rank: Sequence[Mapping[str, bytes]]) -> list[dict[str, str]]:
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


def is_own(key: str) -> bool:
    """Whether ranks differed in the tensor that is stored under this key."""
    return bool(_OWN.search(key))


def is_local(key: str) -> bool:
    """Whether this key has only one rank's part of a DTensor."""
    return bool(_LOCAL.search(key))


def local_key(key: str, rank: int) -> str:
    return f"{key}@local{rank}"


def of_the_whole(key: str) -> str:
    return _LOCAL.sub("", key)


def _of_a_shard(tensor: DTensor, layout: Layout) -> bytes:
    mesh, placements = layout
    coordinate = tensor.device_mesh.get_coordinate()
    place = coordinate and [at for at, each in zip(coordinate, placements, strict=True) if layouts.is_sharding(each)]
    kind = str(tensor.dtype), tuple(tensor.shape), mesh[1], placements
    return _digest(mesh) + _digest((kind, place)) + _digest(checksums.of(layouts.local_part(tensor)))


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()[:_PART]
