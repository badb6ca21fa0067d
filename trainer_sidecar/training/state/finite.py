"""Finding weights that have turned NaN or infinite, before they are saved.

Before each save all ranks read all their weights. Between steps a rank reads one tensor now and then, without waiting
for its device, and on a suspicion asks for a save. Only parameters count: buffers hold masks, and gradients overflow
whenever a GradScaler skips a step.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from trainer_sidecar.checkpoint import inventory
from trainer_sidecar.checkpoint.dtensors import local_part
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.errors import NonFiniteError
from trainer_sidecar.protocol.rank import NonFinite
from trainer_sidecar.training.supervisor_client import SupervisorClient

_SHARE = 0.0005  # of the training's time, for looks between steps
_LONGEST_PAUSE_SECONDS = 30.0
_DEVICE_BYTES_PER_SECOND = 2e11
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NAN, _PLUS, _MINUS = "NaN", "inf", "-inf"

Weight = tuple[str, torch.Tensor]


class _Reading:
    """The least and greatest value of some tensors. On CUDA it is only queued, and `result` waits for it."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        by_kind: dict[tuple[torch.device, torch.dtype], tuple[list[str], list[torch.Tensor]]] = {}
        self.device_bytes = 0
        self.frozen: set[str] = set()
        for name, weight in weights:
            if (values := _values_of(weight)) is not None:
                names, ends = by_kind.setdefault((values.device, values.dtype), ([], []))
                names.append(name)
                self.frozen.update(() if weight.requires_grad else (name,))
                ends += torch.aminmax(values)
                self.device_bytes += 0 if values.is_cpu else values.nbytes
        self._parts: list[tuple[list[str], torch.Tensor]] = []
        self._events: list[Any] = []
        for (device, _), (names, ends) in by_kind.items():
            self._parts.append((names, torch.stack(ends).to("cpu", non_blocking=device.type == "cuda")))
            if device.type == "cuda":
                self._events.append(torch.cuda.current_stream(device).record_event())

    @property
    def is_ready(self) -> bool:
        return all(event.query() for event in self._events)

    def result(self) -> dict[str, set[str]]:
        """By name, what each tensor has that is not finite."""
        for event in self._events:
            if not event.query():
                event.synchronize()
        found = {}
        for names, part in self._parts:
            ends = part.tolist()
            for name, least, greatest in zip(names, ends[::2], ends[1::2], strict=True):
                has = {_NAN: math.isnan(greatest), _PLUS: greatest == math.inf, _MINUS: least == -math.inf}
                found[name] = {kind for kind, is_there in has.items() if is_there}
        return found


class FiniteCheck:
    """Create it before the restore. `state` has modules, optimizers, and objects that hold some."""

    def __init__(self, control_group: ControlGroup, reporter: SupervisorClient, state: Mapping[str, object]) -> None:
        self._control_group, self._reporter, self._state = control_group, reporter, state
        self._held = inventory.take_inventory(state)
        self._allowed = _Reading(self._weights()).result()  # what the script itself put there
        self._masks: _Reading | None = None
        self._has_stepped = False
        self._trained: list[Weight] = []
        self._rotation: list[Weight] = []  # those that have yet to have their turn
        self._look: tuple[int, _Reading] | None = None
        self._next_look = self._next_listing = 0.0
        self._suspected_step: int | None = None

    def sample(self, step: int) -> bool:
        """Call after each step. If it returns True, have all ranks `check` soon. It never waits for a device."""
        if self._look is None:
            if time.monotonic() < self._next_look:
                return False
            self._begin_look(step)
        if self._look is None or not self._look[1].is_ready:
            return False
        (step, reading), self._look = self._look, None
        if self._fault_in(reading) is None:
            return False
        self._suspected_step = self._suspected_step or step
        return True

    def check(self, step: int) -> None:
        """A collective call, before each save. Raises `NonFiniteError` on all ranks."""
        if found := self.find(step):
            raise self.report(*found)

    def find(self, step: int) -> tuple[int, str] | None:
        """A collective call. Return the step by which some rank's weights were not finite, and what it has."""
        if not self._control_group.is_up_to_date:
            return None

        def find_own() -> tuple[int, str] | None:
            self._held = inventory.take_inventory(self._state)  # an object may have made a module since
            reading = _Reading(self._weights())
            if not self._has_stepped:
                self._allow_masks(reading)
            fault = self._fault_in(reading)
            since, self._suspected_step = self._suspected_step or step, None
            return (since, f"{fault} on rank {self._control_group.rank}") if fault else None

        return self._control_group.gather_broadcast(find_own, lambda found: min(filter(None, found), default=None))

    def report(self, step: int, fault: str) -> NonFiniteError:
        message = f"The weights were no longer finite after step {step}, and are not saved: {fault}"
        self._reporter.send(NonFinite(step))
        self._reporter.warn("NonFiniteWeights", message)
        return NonFiniteError(message)

    def _begin_look(self, step: int) -> None:
        if not self._has_stepped:  # a model may set its masks in its first pass
            self._has_stepped = True
            self._masks = _Reading(each for each in self._weights() if _is_cheap(each[1]))
        began, now = time.thread_time(), time.monotonic()
        if not self._rotation:
            if now >= self._next_listing:  # the script may have unfrozen or replaced some
                self._trained = [each for each in self._weights() if each[1].requires_grad and _is_cheap(each[1])]
                self._next_listing = now + _LONGEST_PAUSE_SECONDS
            self._rotation = self._trained.copy()
        seconds = 0.0
        if self._rotation and not _is_plainly_finite((weight := self._rotation.pop())[1]):
            self._look = step, _Reading([weight])
            seconds = self._look[1].device_bytes / _DEVICE_BYTES_PER_SECOND
        self._next_look = now + min((seconds + time.thread_time() - began) / _SHARE, _LONGEST_PAUSE_SECONDS)

    def _fault_in(self, reading: _Reading) -> str | None:
        if self._masks is not None:  # queued before `reading`
            masks, self._masks = self._masks, None
            self._allow_masks(masks)
        for name, kinds in reading.result().items():
            allowed = self._allowed.setdefault(name, kinds & {_MINUS})
            if _NAN not in kinds:
                allowed.discard(_NAN)  # it was memory that had yet to be filled
            if new := kinds - allowed - ({_MINUS} if name in reading.frozen else set()):
                return f"{name} holds {min(new)}"
        return None

    def _allow_masks(self, reading: _Reading) -> None:
        for name, kinds in reading.result().items():
            self._allowed.setdefault(name, set()).update(kinds & {_MINUS})

    def _weights(self) -> Iterator[Weight]:
        named: list[Weight] = []
        for name, module in self._held.modules.items():
            named += ((f"{name}.{key}", each) for key, each in module.named_parameters())
        for name, optimizer in self._held.optimizers.items():
            trained = enumerate(inventory.parameters_of(optimizer))
            named += ((f"parameter {index} of {name}", each) for index, each in trained)
        seen = set()
        for name, weight in named:
            if id(weight) not in seen:
                seen.add(id(weight))
                yield name, weight


def _is_cheap(weight: torch.Tensor) -> bool:
    """On other devices, such as XLA's, a reading would hold the step up."""
    return weight.device.type in ("cpu", "cuda", "meta")


def _is_plainly_finite(weight: torch.Tensor) -> bool:
    """Quicker than a `_Reading`, where there is no device to wait for."""
    return weight.is_cpu and ((values := _values_of(weight)) is None or math.isfinite(values.sum()))


def _values_of(weight: torch.Tensor) -> torch.Tensor | None:
    """None for a tensor that has no floating-point values on this rank."""
    values = local_part(weight)
    if type(values) not in (torch.Tensor, torch.nn.Parameter) or values.layout != torch.strided:
        return None
    if values.is_meta or values.is_nested or not values.numel():
        return None
    if _is_cheap(values) and not values.untyped_storage().nbytes():  # freed, as by FSDP
        return None
    values = values.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values if values.dtype in _DTYPES else None
