"""How a DTensor lies on the ranks, in built-in types, and DTensors made from that."""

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

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))


class MeshRegistry:
    """Describes and finds each mesh once. It holds them, so it should live for one save or one restore."""

    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        self._described: dict[int, Mesh] = {}
        self._held: list[DeviceMesh] = []
        self.meshes: dict[Mesh, DeviceMesh] = {}
        self._others: dict[Mesh, DeviceMesh] | None = None
        for tensor in tensors:
            self.of(tensor)

    def of(self, tensor: torch.Tensor) -> Layout | None:
        if not isinstance(tensor, DTensor):
            return None
        mesh = tensor.device_mesh
        if id(mesh) not in self._described:
            self._described[id(mesh)] = described = _describe_mesh(mesh)
            self._held.append(mesh)
            self.meshes.setdefault(described, mesh)
        return self._described[id(mesh)], tuple(map(_describe_placement, tensor.placements))

    def find(self, mesh: Mesh) -> DeviceMesh | None:
        """An object may have no tensor on its mesh until it has been used, so all of the process's are looked at."""
        if mesh in self.meshes:
            return self.meshes[mesh]
        if self._others is None:
            made = (each for each in gc.get_objects() if issubclass(type(each), DeviceMesh))
            self._others = {_describe_mesh(each): each for each in made if getattr(each, "_dim_group_names", None)}
        return self._others.get(mesh)

    def assemble(self, local: torch.Tensor, layout: Layout, shape: Sequence[int], stride: Sequence[int]) -> DTensor:
        if (mesh := self.find(layout[0])) is None:
            raise RestoreError(
                f"it has a tensor on a mesh of ranks {list(layout[0][0])}, and this run has no such mesh"
            )
        meta = TensorMeta(torch.Size(shape), tuple(stride), local.dtype)
        # Not `from_local`, which would move a shard that is offloaded to the host.
        return DTensor(local, DTensorSpec(mesh, placements_of(layout), meta), requires_grad=False)


def placements_of(layout: Layout) -> tuple[Any, ...]:
    def make(kind: str, *arguments: Any) -> Any:
        if kind == "strided":
            return placement_types._StridedShard(arguments[0], split_factor=arguments[1])
        return {"shard": Shard, "replicate": Replicate, "partial": Partial}[kind](*arguments)

    return tuple(make(*each) for each in layout[1])


def is_sharding(placement: tuple[Any, ...]) -> bool:
    return placement[0] in ("shard", "strided")


def is_partial(layout: Layout | None) -> bool:
    return layout is not None and any(each[0] == "partial" for each in layout[1])


def plain_local_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's part as a plain tensor, or None if it is encoded, as 8-bit optimizer state is."""
    local: Any = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    if type(local) in _PLAIN:
        return local  # type: ignore[no-any-return]
    names = local.__tensor_flatten__()[0] if hasattr(local, "__tensor_flatten__") else []
    first, *others = [getattr(local, name) for name in names] or [None]
    is_same = first is not None and (first.shape, first.dtype) == (local.shape, local.dtype)
    return plain_local_tensor(first) if is_same and all(each.numel() <= 1 for each in others) else None


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    numbers = plain_local_tensor(tensor)
    return tensor if numbers is None else numbers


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
