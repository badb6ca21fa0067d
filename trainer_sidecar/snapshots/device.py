"""Copying tensors to a slot, in order with the training's own work on their device."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from trainer_sidecar.snapshots import freeing
from trainer_sidecar.snapshots.slots import Slot

_PORTABLE = 1
_HELD_BACK_BYTES = 1 << 20  # with more state than this on the host, a step there waits for the device anyway

# By address, with each one's device. This also keeps them mapped, as they must be for as long as they are pinned.
_pinned: dict[int, tuple[memoryview, torch.device]] = {}


class Transfer:
    """On CUDA the copies are only queued, behind the step that made the state and ahead of the one that changes it.

    A stream of their own would be faster, and would tear the state in any update that no hook announces.

    The slot's old piece stays whole until the device gets to the copies, which may be steps later. Until then, it may
    be the only step that a slower rank has too.
    """

    def __init__(self, slot: Slot, destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        devices = {source.device for source in sources if source.is_cuda}
        self.is_queued = bool(devices)
        self._held_back: list[tuple[torch.Tensor, torch.Tensor]] = []
        streams = [torch.cuda.current_stream(device) for device in devices]
        begins = [stream.record_event(_event()) for stream in streams]
        is_in_order = len(devices) == 1 and sum(each.nbytes for each in sources if not each.is_cuda) <= _HELD_BACK_BYTES
        with torch.no_grad():
            if is_in_order:
                head = torch.frombuffer(slot.head, dtype=torch.uint8)
                head.copy_(torch.zeros_like(head, device=streams[0].device), non_blocking=True)
            else:
                slot.unseal()
            if sources and all(source.is_cpu for source in sources):
                torch._foreach_copy_(destinations, sources)
            else:
                for destination, source in zip(destinations, sources, strict=True):
                    if is_in_order and not source.is_cuda:
                        self._held_back.append((destination, source.clone()))
                    else:
                        destination.copy_(source, non_blocking=source.is_cuda)
        self._spans = [(begin, stream.record_event(_event())) for begin, stream in zip(begins, streams, strict=True)]

    def finish(self) -> float | None:
        """Return the device's seconds, or None if the state may come from a collective that was aborted halfway."""
        for _, end in self._spans:
            end.synchronize()
        if self._spans and _has_communicator_error():
            return None
        for destination, source in self._held_back:
            destination.copy_(source)
        return max((float(begin.elapsed_time(end)) / 1000 for begin, end in self._spans), default=0.0)


def pin(slots: Sequence[Slot], device: torch.device) -> str | None:
    """Lock the slots' pages, or say why CUDA won't. Into other pages, a copy is slower and blocks the host."""
    with torch.cuda.device(device):  # or this thread would make a context on the first GPU
        for slot in slots:
            with freeing.in_use(slot.path):
                if error := int(_runtime().cudaHostRegister(_address_of(slot), len(slot.whole), _PORTABLE)):
                    return f"error {error}"
            _pinned[_address_of(slot)] = slot.whole, device
    return None


def unpin(slots: Sequence[Slot]) -> None:
    """It waits for the device."""
    for address in [_address_of(slot) for slot in slots if slot.whole]:
        if address in _pinned:
            with torch.cuda.device(_pinned[address][1]):
                _runtime().cudaHostUnregister(address)
            del _pinned[address]


def _address_of(slot: Slot) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(slot.whole))


def _runtime() -> Any:
    return torch.cuda.cudart()


def _event() -> Any:
    return torch.cuda.Event(enable_timing=True, blocking=True)


def _has_communicator_error() -> bool:
    for group in list(dist.distributed_c10d._world.pg_map):
        for device in (each for each in group._device_types if each.type == "cuda"):
            get_error = getattr(group._get_backend(device), "get_error", None)
            if get_error and int(get_error()):
                return True
    return False
