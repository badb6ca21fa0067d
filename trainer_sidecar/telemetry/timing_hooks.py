"""Connects the `SectionTimer` to torch: forward passes, backward passes, waits for other ranks, and saves.

The cost of a step's hooks does not grow with the model. Nothing is put on the model itself, which the script may copy
or pickle at any moment. Where waits can't be seen, as inside a compiled graph, the timings are marked unreliable.
`patches.py` lists the functions that are wrapped, and says why.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from trainer_sidecar import torch_compat
from trainer_sidecar.protocol import constants
from trainer_sidecar.telemetry import patches
from trainer_sidecar.telemetry.cuda import gpu_in_use
from trainer_sidecar.telemetry.nvrx import KernelSampler, NvrxReportForwarder
from trainer_sidecar.telemetry.patches import Function, Purpose
from trainer_sidecar.telemetry.sections import SectionTimer, enable_user_sections
from trainer_sidecar.telemetry.timeline import Clock, DeviceClock, HostClock, print_warning

_MODES = ("on", "sections", "off")
_OTHER_TRANSPORTS = ("horovod.torch", "mpi4py.MPI")
_module_tracker: Any = None


def install(torch: Any, timer: SectionTimer) -> TimingHooks | None:
    """Install the hooks that `RTJ_TIMING` asks for. Return None if timing is off."""
    mode = os.environ.get(constants.TIMING_ENV, "").strip().lower() or "on"
    if mode not in _MODES:
        print_warning(f"{constants.TIMING_ENV} must be one of {', '.join(_MODES)}, not {mode!r}; using on")
    if mode == "off":
        return None
    hooks = TimingHooks(torch, timer, None if mode == "sections" else KernelSampler(torch))
    hooks.install()
    return hooks


def is_in_backward() -> bool:
    """Whether the calling thread is running a backward pass."""
    global _module_tracker
    if _module_tracker is None:
        from torch.utils.module_tracker import ModuleTracker

        _module_tracker = ModuleTracker()  # it is never entered, so it registers no hook
    return bool(_module_tracker.is_bw)


class TimingHooks:
    """Installs the hooks. `RankTelemetry` calls the `begin_` methods from the hooks that timing shares with it."""

    def __init__(self, torch: Any, timer: SectionTimer, kernels: KernelSampler | None) -> None:
        self.kernels = kernels
        self._torch = torch
        self._timer = timer
        self._is_traced = torch.compiler.is_dynamo_compiling
        self._device: Any = None  # of the first optimizer's parameters
        self._has_patched_collectives = False

    def install(self) -> None:
        """Call this before anything is compiled, since dynamo guards on the functions that it has traced."""
        timer = self._timer
        torch_compat.hide_methods_from_dynamo(TimingHooks, _ForwardHooks, _GlobalHook, _BackwardPass, SectionTimer)
        forwards = _ForwardHooks(self._torch, timer)
        is_in_backward()  # so that its import does not happen on one of autograd's threads
        timer.reset_in_forks()
        timer.set_module_hook, timer.choose_clock = forwards.set_listening, self._choose_clock
        timer.is_in_backward = is_in_backward
        enable_user_sections(timer, self._is_traced)
        forwards.patch_dynamo()
        patches.install(Purpose.BACKWARD, self._wrap_backward)
        patches.install(Purpose.FUNCTIONAL_WAIT, self._wrap_functional_wait)
        patches.install(Purpose.FSDP1, self._wrap_fsdp1)
        self.patch_waits(Purpose.NATIVE_WAIT)
        # A mark in the stream is behind all work that was queued, so this takes away only the device's idle time.
        self.patch_waits(Purpose.STREAM_WAIT)
        patches.bracket(Purpose.GRAPH_CAPTURE_END, lambda: True, lambda: timer.set_capturing(False))
        patches.bracket(Purpose.SAVE, timer.begin_excluded, timer.end_excluded)
        NvrxReportForwarder(timer).install()
        if self.kernels:
            self.kernels.install(timer)

    def patch_waits(self, purpose: Purpose) -> None:
        patches.bracket(purpose, self._timer.begin_wait, self._timer.end_wait)

    def begin_update(self, optimizer: Any) -> None:
        if self._device is None:
            self._device = _device_of(optimizer)
        self._timer.begin_update()

    def begin_capture(self) -> None:
        self._patch_collectives()
        self._timer.set_capturing(True)

    def begin_replay(self) -> None:
        timer = self._timer
        if timer.has_captured_waits and self._has_peers():
            timer.mark_unreliable("the model may have collectives inside a CUDA graph")
        if self._torch.is_grad_enabled() and not timer.is_updating:
            timer.begin_forward()

    def _choose_clock(self) -> Clock:
        """Called at the end of the first step, when the script's devices and process groups are known."""
        self._patch_collectives()
        patches.install_postponed()
        if not self._has_peers() and os.environ.get("WORLD_SIZE", "1") != "1":
            for name in sys.modules.keys() & _OTHER_TRANSPORTS:
                self._timer.mark_unreliable(f"the ranks communicate through {name.partition('.')[0]}")
        if (gpu := self._find_gpu()) is None:
            return HostClock()
        self.patch_waits(Purpose.FSDP2_WAIT)
        return DeviceClock(self._torch.cuda, gpu)

    def _find_gpu(self) -> int | None:
        """The current device may be one that the script never chose, on which rtj must not create a context."""
        device = self._device
        if device is not None and device.type == "cuda":
            return int(device.index)
        if device is not None and device.type != "cpu":
            self._timer.mark_unreliable(f"the model is on a device of type {device.type}")
            return None
        return gpu_in_use(self._torch)  # the optimizer may be offloaded

    def _patch_collectives(self) -> None:
        """Call this late: once a method is wrapped, pybind refuses an extension's subclass that defines it."""
        if self._torch.distributed.is_available() and not self._has_patched_collectives:
            self._has_patched_collectives = True
            self.patch_waits(Purpose.COLLECTIVE_WAIT)

    def _has_peers(self) -> bool:
        distributed = self._torch.distributed
        return bool(distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1)

    def _wrap_backward(self, run: Function) -> Function:
        timer, is_traced, has_peers = self._timer, self._is_traced, self._has_peers
        engine = torch_compat.AUTOGRAD_ENGINE.find()

        def run_backward(roots: Any, *arguments: Any, **options: Any) -> Any:
            if is_traced() or not options.get("accumulate_grad") or not timer.begin_backward():
                return run(roots, *arguments, **options)
            backward = _BackwardPass(timer, engine)
            backward.attach(roots, has_peers)
            try:
                return run(roots, *arguments, **options)
            finally:
                backward.end()

        return run_backward

    def _wrap_functional_wait(self, original: Function) -> Function:
        timer, has_peers = self._timer, self._has_peers
        if (is_tracing := torch_compat.IS_TRACING_COLLECTIVES.find()) is None:
            raise AttributeError(torch_compat.IS_TRACING_COLLECTIVES)

        def mark_unreliable() -> bool:
            if has_peers():
                timer.mark_unreliable("the model has collectives inside a compiled graph")
            return True

        torch_compat.assume_constant_result(mark_unreliable)

        def wait_tensor(tensor: Any) -> Any:
            if (is_tracing() and mark_unreliable()) or not timer.begin_wait():
                return original(tensor)
            try:
                return original(tensor)
            finally:
                timer.end_wait()

        return wait_tensor

    def _wrap_fsdp1(self, original: Function) -> Function:
        def construct(*arguments: Any, **options: Any) -> None:
            original(*arguments, **options)
            if self._has_peers():
                self._timer.mark_unreliable("the model is wrapped in FSDP1")

        return construct


def _device_of(optimizer: Any) -> Any:
    try:
        return next(parameter.device for group in optimizer.param_groups for parameter in group["params"])
    except Exception:
        return None


class _BackwardPass:
    """Finds the point in one backward pass at which the last gradient is done, and the waiting begins.

    DDP and FSDP wait in callbacks that autograd runs in turn at the end of the pass. Ours is queued from the pass's
    first node, and so runs ahead of theirs. That takes one hook for each loss, however many parameters there are.
    Reentrant checkpointing runs passes within a pass, and DDP may wait at the end of any of them.
    """

    def __init__(self, timer: SectionTimer, engine: Any) -> None:
        self._timer = timer
        self._engine = engine
        self._handles: list[Any] = []
        self._is_waiting = False

    def attach(self, roots: Any, has_peers: Callable[[], bool]) -> None:
        try:
            if torch_compat.COMPILED_AUTOGRAD_ENABLED.find():  # it would trace the hook
                if has_peers():
                    self._timer.mark_unreliable("the backward pass runs under compiled autograd")
                return
            self._queue_callback = self._engine.queue_callback
            for root in roots:  # any of them may be the first to run
                if node := getattr(root, "grad_fn", None) or getattr(root, "node", None):
                    self._handles.append(node.register_prehook(self._on_first_node))
        except Exception as error:
            self._timer.disable(error)

    def end(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._timer.end_backward(self._is_waiting)

    def _on_first_node(self, _: object) -> None:
        self._queue_callback(self._begin_wait)

    def _begin_wait(self) -> None:
        self._is_waiting |= self._timer.begin_wait()


class _GlobalHook:
    """A global module hook that can be switched on and off."""

    def __init__(self, register: Callable[[Function], Any], hook: Function) -> None:
        self._register = register
        self._hook = hook
        self._handles: list[Any] = []  # at most one, unless two threads raced to register

    @property
    def is_on(self) -> bool:
        return bool(self._handles)

    def switch(self, is_on: bool) -> None:
        if is_on and not self._handles:
            self._handles.append(self._register(self._hook))
        elif not is_on and self._handles:
            handles, self._handles = self._handles, []
            for handle in handles:
                handle.remove()


class _ForwardHooks:
    """Notices where a forward pass or an evaluation begins.

    A global pre-hook is in place only during the gaps of a step, and is removed at the first call of a model. A second
    hook is in place while a model is evaluated, to see the evaluation end. Dynamo would recompile if it saw the hooks
    come and go. So they are also removed while any compiled function runs, whose call then stands for the model's.
    """

    def __init__(self, torch: Any, timer: SectionTimer) -> None:
        self._torch = torch
        self._timer = timer
        modules = torch.nn.modules.module
        self._pre_hook = _GlobalHook(modules.register_module_forward_pre_hook, self._before_module)
        self._post_hook = _GlobalHook(modules.register_module_forward_hook, self._after_module)
        self._evaluated: object = None
        self._compiled_calls: list[bool] = []  # for each that is running, whether it is an evaluation
        self._compiled_module: type | tuple[()] = ()
        self._is_traced = torch.compiler.is_dynamo_compiling

    def set_listening(self, is_on: bool) -> None:
        self._pre_hook.switch(is_on and not self._compiled_calls)
        if self._evaluated is None:
            return
        if not self._timer.is_evaluating:
            self._evaluated = None
        self._post_hook.switch(self._evaluated is not None and not self._compiled_calls)

    def patch_dynamo(self) -> None:
        patches.install(Purpose.COMPILED_CALL, self._wrap_optimize_context)
        patches.install(Purpose.GLOBAL_HOOK_CHECK, self._wrap_global_hook_check)
        patches.call_before(Purpose.EXPORT, self._timer.drop_step)

    def _wrap_optimize_context(self, original: Function) -> Function:
        self._compiled_module = torch_compat.COMPILED_MODULE.find() or ()

        def construct(context: Any, *arguments: Any, **options: Any) -> None:
            original(context, *arguments, **options)
            if hasattr(context, "enter_exit_hooks"):
                context.enter_exit_hooks.append(self._before_compiled)
            else:
                patches.missing.add("torch._dynamo.eval_frame.OptimizeContext.enter_exit_hooks")

        return construct

    def _wrap_global_hook_check(self, original: Function) -> Function:
        def has_any_global_hook() -> Any:
            if self._is_traced():
                return original()
            ours = [hook for hook in (self._pre_hook, self._post_hook) if hook.is_on]
            for hook in ours:
                hook.switch(False)
            found = bool(original())
            for hook in ours:
                hook.switch(True)
            return found

        return has_any_global_hook

    def _before_module(self, module: Any, *_: object) -> None:
        if self._is_traced() or isinstance(module, self._compiled_module):
            return
        try:
            if self._timer.on_next_forward and _has_parameters(module):
                self._run_forward_callback()
            if not (self._timer.awaits_forward and _has_parameters(module)):  # a transform of the data, or a metric
                return
            if self._torch.is_grad_enabled():
                self._timer.begin_forward()
            elif not self._timer.is_updating:
                self._evaluated = module
                self._timer.begin_evaluation()
        except Exception as error:
            self._timer.disable(error)

    def _after_module(self, module: Any, *_: object) -> None:
        if not self._is_traced() and module is self._evaluated:
            self._timer.end_evaluation()

    def _before_compiled(self) -> Callable[[], None]:
        timer, evaluates = self._timer, False
        self._run_forward_callback()
        if not self._compiled_calls and timer.awaits_forward:
            if self._torch.is_grad_enabled():
                timer.begin_forward()
            elif evaluates := not (timer.is_updating or timer.is_after_backward):
                timer.begin_evaluation()
        self._compiled_calls.append(evaluates)
        self.set_listening(False)
        return self._after_compiled

    def _after_compiled(self) -> None:
        if self._compiled_calls.pop():
            self._timer.end_evaluation()
        self._timer.update_module_hook()

    def _run_forward_callback(self) -> None:
        if (callback := self._timer.on_next_forward) and self._torch.is_grad_enabled():
            self._timer.call_before_next_forward(None)
            callback()


def _has_parameters(module: Any) -> bool:
    return next(iter(module.parameters()), None) is not None
