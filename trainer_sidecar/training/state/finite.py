"""Finds weights that have become NaN or infinite, before they overwrite a good checkpoint.

Before each save, all ranks check all their weights. Between steps, each rank samples one tensor now and then without
waiting for its device, and asks for a save if that looks bad. Only parameters are checked: buffers hold masks, and
gradients overflow whenever a GradScaler skips a step. A parameter may be a mask too, so `-inf` is allowed in one that
is frozen, or that has it by the end of the first step.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from trainer_sidecar.checkpoint import inventory
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.errors import NonFiniteError
from trainer_sidecar.protocol.rank import NonFinite
from trainer_sidecar.training.supervisor_client import SupervisorClient

_SAMPLING_SHARE = 0.0005  # of the training time that sampling may take
_MAX_PAUSE_SECONDS = 30.0
_DEVICE_BYTES_PER_SECOND = 2e11
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NAN, _PLUS, _MINUS = "NaN", "inf", "-inf"

Weight = tuple[str, torch.Tensor]


class _Extremes:
    """The minimum and maximum of some tensors. On CUDA the work is only queued, and `result` waits for it."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        by_kind: dict[tuple[torch.device, torch.dtype], tuple[list[str], list[torch.Tensor]]] = {}
        self.device_bytes = 0
        self.frozen: set[str] = set()
        for name, weight in weights:
            if (values := _values_of(weight)) is not None:
                names, bounds = by_kind.setdefault((values.device, values.dtype), ([], []))
                names.append(name)
                self.frozen.update(() if weight.requires_grad else (name,))
                bounds += torch.aminmax(values)
                self.device_bytes += 0 if values.is_cpu else values.nbytes
        self._parts: list[tuple[list[str], torch.Tensor]] = []
        self._events: list[Any] = []
        for (device, _), (names, bounds) in by_kind.items():
            self._parts.append((names, torch.stack(bounds).to("cpu", non_blocking=device.type == "cuda")))
            if device.type == "cuda":
                self._events.append(torch.cuda.current_stream(device).record_event())

    @property
    def is_ready(self) -> bool:
        return all(event.query() for event in self._events)

    def result(self) -> dict[str, set[str]]:
        """Return which of NaN, inf and -inf each tensor holds, by name."""
        for event in self._events:
            if not event.query():
                event.synchronize()
        found = {}
        for names, part in self._parts:
            bounds = part.tolist()
            for name, least, greatest in zip(names, bounds[::2], bounds[1::2], strict=True):
                has = {_NAN: math.isnan(greatest), _PLUS: greatest == math.inf, _MINUS: least == -math.inf}
                found[name] = {kind for kind, is_there in has.items() if is_there}
        return found


class FiniteCheck:
    """Checks the parameters of the modules and optimizers in `state`. Create it before restoring them."""

    def __init__(self, control_group: ControlGroup, supervisor: SupervisorClient, state: Mapping[str, object]) -> None:
        self._control_group, self._supervisor, self._state = control_group, supervisor, state
        self._held = inventory.take_inventory(state)
        self._allowed = _Extremes(self._weights()).result()  # the script's own initial values
        self._masks: _Extremes | None = None
        self._has_stepped = False
        self._trained: list[Weight] = []
        self._rotation: list[Weight] = []  # those still to be sampled in this round
        self._pending: tuple[int, _Extremes] | None = None
        self._next_sample_time = self._next_listing_time = 0.0
        self._suspected_step: int | None = None

    def sample(self, step: int) -> bool:
        """Call this after each step. If it returns True, have all ranks `check` soon. It waits for no device."""
        if self._pending is None:
            if time.monotonic() < self._next_sample_time:
                return False
            self._begin_sample(step)
        if self._pending is None or not self._pending[1].is_ready:
            return False
        (step, extremes), self._pending = self._pending, None
        if self._describe_non_finite(extremes) is None:
            return False
        self._suspected_step = self._suspected_step or step
        return True

    def check(self, step: int) -> None:
        """A collective call, before each save. Raises `NonFiniteError` on all ranks."""
        if found := self.find(step):
            raise self.report(*found)

    def find(self, step: int) -> tuple[int, str] | None:
        """A collective call. If any rank has a non-finite weight, return the earliest known step and a description."""

        def find_own() -> tuple[int, str] | None:
            self._held = inventory.take_inventory(self._state)  # an object may have made a module since
            extremes = _Extremes(self._weights())
            if not self._has_stepped:
                self._allow_masks(extremes)
            fault = self._describe_non_finite(extremes)
            since, self._suspected_step = self._suspected_step or step, None
            return (since, f"{fault} on rank {self._control_group.rank}") if fault else None

        return self._control_group.gather_broadcast(find_own, lambda found: min(filter(None, found), default=None))

    def report(self, step: int, fault: str) -> NonFiniteError:
        """Report non-finite weights to the supervisor, and return the error to raise."""
        message = f"The weights were no longer finite after step {step}, and are not saved: {fault}"
        self._supervisor.send(NonFinite(step))
        self._supervisor.warn("NonFiniteWeights", message)
        return NonFiniteError(message)

    def _begin_sample(self, step: int) -> None:
        if not self._has_stepped:  # a model may set its masks in its first pass
            self._has_stepped = True
            self._masks = _Extremes(each for each in self._weights() if _is_cheap_to_read(each[1]))
        began, now = time.thread_time(), time.monotonic()
        if not self._rotation:
            if now >= self._next_listing_time:  # the script may have unfrozen or replaced some
                self._trained = [
                    each for each in self._weights() if each[1].requires_grad and _is_cheap_to_read(each[1])
                ]
                self._next_listing_time = now + _MAX_PAUSE_SECONDS
            self._rotation = self._trained.copy()
        seconds = 0.0
        if self._rotation and not _is_finite_on_cpu((weight := self._rotation.pop())[1]):
            self._pending = step, _Extremes([weight])
            seconds = self._pending[1].device_bytes / _DEVICE_BYTES_PER_SECOND
        self._next_sample_time = now + min((seconds + time.thread_time() - began) / _SAMPLING_SHARE, _MAX_PAUSE_SECONDS)

    def _describe_non_finite(self, extremes: _Extremes) -> str | None:
        if self._masks is not None:  # queued before `reading`
            masks, self._masks = self._masks, None
            self._allow_masks(masks)
        for name, kinds in extremes.result().items():
            allowed = self._allowed.setdefault(name, kinds & {_MINUS})
            if _NAN not in kinds:
                allowed.discard(_NAN)  # the initial NaN was uninitialized memory
            if new := kinds - allowed - ({_MINUS} if name in extremes.frozen else set()):
                return f"{name} holds {min(new)}"
        return None

    def _allow_masks(self, extremes: _Extremes) -> None:
        for name, kinds in extremes.result().items():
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


def _is_cheap_to_read(weight: torch.Tensor) -> bool:
    """On other devices, such as XLA's, reading a tensor would hold up the step."""
    return weight.device.type in ("cpu", "cuda", "meta")


def _is_finite_on_cpu(weight: torch.Tensor) -> bool:
    """A shortcut that is faster than `_Extremes`. False means only that a full reading is needed."""
    return weight.is_cpu and ((values := _values_of(weight)) is None or math.isfinite(values.sum()))


def _values_of(weight: torch.Tensor) -> torch.Tensor | None:
    """Return this rank's floating-point values of `weight`, or None if it has none."""
    with torch.no_grad():
        values = weight.to_local() if isinstance(weight, DTensor) else weight
    if type(values) not in (torch.Tensor, torch.nn.Parameter) or values.layout != torch.strided:
        return None
    if values.is_meta or values.is_nested or not values.numel():
        return None
    if _is_cheap_to_read(values) and not values.untyped_storage().nbytes():  # freed, as by FSDP
        return None
    values = values.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values if values.dtype in _DTYPES else None
