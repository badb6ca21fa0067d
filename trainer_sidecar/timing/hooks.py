"""Connects the timer to torch."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

from trainer_sidecar.cuda import gpu_in_use
from trainer_sidecar.protocol import places
from trainer_sidecar.timing import backwards, sections
from trainer_sidecar.timing.clocks import Clock, DeviceClock, HostClock
from trainer_sidecar.timing.forwards import Forwards
from trainer_sidecar.timing.imports import after_import
from trainer_sidecar.timing.kernels import KernelSampler
from trainer_sidecar.timing.ledger import complain
from trainer_sidecar.timing.nvrx import Bridge
from trainer_sidecar.timing.patching import Function, bracket, hide, hide_methods, replace
from trainer_sidecar.timing.timer import Timer
from trainer_sidecar.timing.waits import Waits

_MODES = ("on", "sections", "off")


def install(torch: Any, timer: Timer) -> bool:
    """Say whether timing is on."""
    mode = os.environ.get(places.TIMING_ENV, "").strip().lower() or "on"
    if mode not in _MODES:
        complain(f"{places.TIMING_ENV} must be one of {', '.join(_MODES)}, not {mode!r}; taking it as on")
    if mode != "off":
        Hooks(torch, timer).install()
        Bridge(timer).install()
    if mode not in ("off", "sections"):
        sampler = KernelSampler(torch)
        sampler.watch_rivals()
        timer.profiles_next = sampler.pass_step
    return mode != "off"


class Hooks:
    def __init__(self, torch: Any, timer: Timer) -> None:
        self._torch = torch
        self._timer = timer
        self._waits = Waits(torch, timer)
        self._is_traced = torch.compiler.is_dynamo_compiling
        self._device: Any = None

    def install(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        torch, timer = self._torch, self._timer
        hide_methods(Hooks, Forwards, Timer)
        forwards = Forwards(torch, timer)
        timer.forget_in_forks()
        timer.listen, timer.choose_clock = forwards.listen, self._choose_clock
        timer.works_for_backward = lambda: bool(torch._C._current_graph_task_id() != -1)
        sections.connect(timer, self._is_traced)
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)
        backwards.watch(torch, timer, self._waits)
        after_import("torch._dynamo.eval_frame", forwards.watch_dynamo)
        after_import("torch._dynamo.convert_frame", forwards.watch_export)
        self._waits.watch_torch()
        self._watch_graphs(torch.cuda.CUDAGraph)
        # `torch.save` itself also pickles tensors for other processes.
        self._set_aside(torch.serialization, "_save")
        after_import("torch.distributed.checkpoint", self._watch_distributed_saves)
        after_import("safetensors.torch", lambda module: self._set_aside(module, "serialize_file"))

    def _choose_clock(self) -> Clock:
        self._waits.watch_backends()
        self._waits.check_transport()
        if (gpu := self._find_gpu()) is None:
            return HostClock()
        self._waits.watch_fsdp2_streams()
        return DeviceClock(self._torch.cuda, gpu)

    def _find_gpu(self) -> int | None:
        """The current device may be one that the script never chose, which must not get a context from us."""
        device = self._device
        if device is not None and device.type == "cuda":
            return int(device.index)
        if device is not None and device.type != "cpu":
            self._timer.go_blind(f"the model is on a device of type {device.type}")
            return None
        return gpu_in_use(self._torch)  # the optimizer may be offloaded

    def _before_update(self, optimizer: Any, *_: object) -> None:
        if self._is_traced():
            return
        if self._device is None:
            self._device = _device_of(optimizer)
        self._timer.begin_update()

    def _after_update(self, *_: object) -> None:
        if not self._is_traced():
            self._timer.end_update()

    def _watch_graphs(self, graph: type) -> None:
        timer = self._timer

        def begin_capture(original: Function) -> Function:
            def capture_begin(*arguments: Any, **options: Any) -> None:
                self._waits.watch_backends()
                timer.set_capturing(True)
                try:
                    original(*arguments, **options)
                except BaseException:
                    timer.set_capturing(False)
                    raise

            return capture_begin

        def before_replay() -> bool:
            if timer.has_captured_waits and self._waits.has_peers():
                timer.go_blind("the model may have collectives inside a CUDA graph")
            if self._torch.is_grad_enabled() and not timer.is_updating:
                timer.begin_forward()
            return False

        hide(before_replay, with_callees=True)
        replace(graph, "capture_begin", begin_capture)
        bracket(graph, "capture_end", lambda: True, lambda: timer.set_capturing(False))
        bracket(graph, "replay", before_replay, lambda: None)

    def _watch_distributed_saves(self, package: ModuleType) -> None:
        saver = package.state_dict_saver
        for name in ("save", "async_save", "save_state_dict"):
            if hasattr(saver, name):
                self._set_aside(saver, name)
                setattr(package, name, getattr(saver, name))

    def _set_aside(self, owner: object, name: str) -> None:
        bracket(owner, name, self._timer.begin_aside, self._timer.end_aside)


def _device_of(optimizer: Any) -> Any:
    try:
        return next(parameter.device for group in optimizer.param_groups for parameter in group["params"])
    except Exception:
        return None
