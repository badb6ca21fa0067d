"""Describes how a DTensor is spread over the ranks, in built-in types, and builds DTensors from such descriptions.

A checkpoint stores a `Layout` for each DTensor. A `DeviceMesh` can't be stored or made again without collective calls,
so a restore looks for a live mesh with the same description.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, placement_types
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from trainer_sidecar.errors import RestoreError

Mesh = tuple[tuple[int, ...], tuple[int, ...], tuple[str, ...] | None]  # its ranks, its shape, its dimensions' names
Layout = tuple[Mesh, tuple[tuple[Any, ...], ...]]  # with each placement's kind and arguments

_PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))


class MeshRegistry:
    """Maps between live meshes and their descriptions. It keeps the meshes alive, so use one per save or restore."""

    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        self._described: dict[int, Mesh] = {}
        self._held: list[DeviceMesh] = []
        self.meshes: dict[Mesh, DeviceMesh] = {}
        self._unused_meshes: dict[Mesh, DeviceMesh] | None = None
        for tensor in tensors:
            self.layout_of(tensor)

    def layout_of(self, tensor: torch.Tensor) -> Layout | None:
        """Return the layout of a DTensor, and add its mesh to `meshes`. Return None for any other tensor."""
        if not isinstance(tensor, DTensor):
            return None
        mesh = tensor.device_mesh
        if id(mesh) not in self._described:
            self._described[id(mesh)] = described = _describe_mesh(mesh)
            self._held.append(mesh)
            self.meshes.setdefault(described, mesh)
        return self._described[id(mesh)], tuple(map(_describe_placement, tensor.placements))

    def find(self, mesh: Mesh) -> DeviceMesh | None:
        """Return a live mesh with this description.

        An object may have no tensor on its mesh until it has been used, so this falls back to all of the process's.
        """
        if mesh in self.meshes:
            return self.meshes[mesh]
        if self._unused_meshes is None:
            made = (each for each in gc.get_objects() if issubclass(type(each), DeviceMesh))
            self._unused_meshes = {
                _describe_mesh(each): each for each in made if getattr(each, "_dim_group_names", None)
            }
        return self._unused_meshes.get(mesh)

    def assemble(self, local: torch.Tensor, layout: Layout, shape: Sequence[int], stride: Sequence[int]) -> DTensor:
        """Wrap this rank's `local` part in a DTensor, without a copy or a collective call."""
        if (mesh := self.find(layout[0])) is None:
            raise RestoreError(
                f"it has a tensor on a mesh of ranks {list(layout[0][0])}, and this run has no such mesh"
            )
        meta = TensorMeta(torch.Size(shape), tuple(stride), local.dtype)
        # Not `from_local`, which would move a shard that is offloaded to the host.
        return DTensor(local, DTensorSpec(mesh, _placements_of(layout), meta), requires_grad=False)


def _placements_of(layout: Layout) -> tuple[Any, ...]:
    def make(kind: str, *arguments: Any) -> Any:
        if kind == "strided":
            return placement_types._StridedShard(arguments[0], split_factor=arguments[1])
        return {"shard": Shard, "replicate": Replicate, "partial": Partial}[kind](*arguments)

    return tuple(make(*each) for each in layout[1])


def is_sharding(placement: tuple[Any, ...]) -> bool:
    return placement[0] in ("shard", "strided")


def is_partial(layout: Layout | None) -> bool:
    """Whether the ranks hold terms of a reduction that has not been done yet."""
    return layout is not None and any(each[0] == "partial" for each in layout[1])


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """Return the very tensor that a DTensor wraps.

    `to_local` makes a view, of a parameter even without gradients. That is slow, and not every subclass supports it.
    """
    return tensor._local_tensor


def plain_local_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return this rank's part as a plain tensor, or None if a subclass encodes it, as in 8-bit optimizer state."""
    local: Any = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    if type(local) in _PLAIN_TYPES:
        return local  # type: ignore[no-any-return]
    names = local.__tensor_flatten__()[0] if hasattr(local, "__tensor_flatten__") else []
    first, *others = [getattr(local, name) for name in names] or [None]
    is_same = first is not None and (first.shape, first.dtype) == (local.shape, local.dtype)
    return plain_local_tensor(first) if is_same and all(each.numel() <= 1 for each in others) else None


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part as a plain tensor, or `tensor` itself if it is encoded."""
    plain = plain_local_tensor(tensor)
    return tensor if plain is None else plain


def _describe_mesh(mesh: DeviceMesh) -> Mesh:
    ranks, names = mesh.mesh, mesh.mesh_dim_names
    return tuple(ranks.flatten().tolist()), tuple(ranks.shape), tuple(map(str.__str__, names)) if names else None


def _describe_placement(placement: Any) -> tuple[Any, ...]:
    if hasattr(placement, "split_factor"):
        return "strided", placement.dim, int(placement.split_factor)
    if isinstance(placement, Shard):
        return "shard", placement.dim
    if isinstance(placement, Replicate):
        return ("replicate",)
    if type(placement) is Partial:
        return "partial", placement.reduce_op
    raise TypeError(f"a DTensor with the placement {placement!r} could not be restored: redistribute it first")
