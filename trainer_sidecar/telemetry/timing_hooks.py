"""Connects the timer to torch.

Notices where a forward pass begins, at a cost that does not grow with the model.

A global module hook is in place only during the gaps of a step, and takes itself away at the first call of a model.
Another is there while a model is evaluated, to see that end. Nothing is put on the model, which may be copied or
pickled at any moment. Dynamo must never see the hooks come and go, or it would recompile. So they also leave while any
compiled function runs, whose call then stands for the model's.

Marks the backward pass, and the place in it where the last gradient is done and the waiting begins.

DDP and FSDP wait in callbacks that autograd runs in turn at the pass's end. Ours is queued from its first node, and so
runs ahead of theirs. That takes one hook for each loss, however many parameters there are.

The places where a rank may wait for another, and those where it can't be seen to.

Collectives are caught below `torch.distributed`'s functions: scripts import those by name, and dynamo knows them by
identity. On gloo the host waits in `Work.wait`. On NCCL the stream waits, there or in the collective's own call.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from trainer_sidecar.protocol import constants
from trainer_sidecar.telemetry import sections
from trainer_sidecar.telemetry.cuda import gpu_in_use
from trainer_sidecar.telemetry.import_hooks import after_import
from trainer_sidecar.telemetry.nvrx import KernelSampler, NvrxReportForwarder
from trainer_sidecar.telemetry.patches import Function, bracket, hide, hide_methods, replace
from trainer_sidecar.telemetry.sections import SectionTimer
from trainer_sidecar.telemetry.timeline import Clock, DeviceClock, HostClock, print_warning

_MODES = ("on", "sections", "off")


def install(torch: Any, timer: SectionTimer) -> bool:
    """Say whether timing is on."""
    mode = os.environ.get(constants.TIMING_ENV, "").strip().lower() or "on"
    if mode not in _MODES:
        print_warning(f"{constants.TIMING_ENV} must be one of {', '.join(_MODES)}, not {mode!r}; taking it as on")
    if mode != "off":
        Hooks(torch, timer).install()
        NvrxReportForwarder(timer).install()
    if mode not in ("off", "sections"):
        sampler = KernelSampler(torch)
        sampler.watch_rivals()
        timer.profiles_next = sampler.pass_step
    return mode != "off"


class Hooks:
    def __init__(self, torch: Any, timer: SectionTimer) -> None:
        self._torch = torch
        self._timer = timer
        self._waits = Waits(torch, timer)
        self._is_traced = torch.compiler.is_dynamo_compiling
        self._device: Any = None

    def install(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        torch, timer = self._torch, self._timer
        hide_methods(Hooks, Forwards, SectionTimer)
        forwards = Forwards(torch, timer)
        timer.forget_in_forks()
        timer.listen, timer.choose_clock = forwards.listen, self._choose_clock
        timer.works_for_backward = lambda: bool(torch._C._current_graph_task_id() != -1)
        sections.connect(timer, self._is_traced)
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)
        _watch_backward(torch, timer, self._waits)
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
            self._timer.mark_unreliable(f"the model is on a device of type {device.type}")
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
                timer.mark_unreliable("the model may have collectives inside a CUDA graph")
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
        bracket(owner, name, self._timer.begin_excluded, self._timer.end_excluded)


def _device_of(optimizer: Any) -> Any:
    try:
        return next(parameter.device for group in optimizer.param_groups for parameter in group["params"])
    except Exception:
        return None


class Forwards:
    def __init__(self, torch: Any, timer: SectionTimer) -> None:
        self._torch = torch
        self._timer = timer
        self._hooks = torch.nn.modules.module._global_forward_pre_hooks
        self._end_hooks = torch.nn.modules.module._global_forward_hooks
        self._evaluated: object = None
        self._key = torch.utils.hooks.RemovableHandle(self._hooks).id
        self._compiled_calls: list[bool] = []  # whether each is an evaluation
        self._compiled_module: tuple[type, ...] = ()
        self._is_traced = torch.compiler.is_dynamo_compiling

    def listen(self, is_on: bool) -> None:
        if is_on and not self._compiled_calls:
            self._hooks[self._key] = self._before_module
        else:
            self._hooks.pop(self._key, None)
        if self._evaluated is None:
            return
        if not self._timer.is_evaluating:
            self._evaluated = None
        if self._evaluated is None or self._compiled_calls:
            self._end_hooks.pop(self._key, None)
        else:
            self._end_hooks[self._key] = self._after_module

    def watch_dynamo(self, eval_frame: ModuleType) -> None:
        self._compiled_module = (eval_frame.OptimizedModule,)

        def add_hook(original: Function) -> Function:
            def construct(context: Any, *arguments: Any, **options: Any) -> None:
                original(context, *arguments, **options)
                getattr(context, "enter_exit_hooks", []).append(self._before_compiled)

            return construct

        def overlook_ours(original: Function) -> Function:  # or a compiled module would warn of global hooks
            def has_any_global_hook() -> Any:
                if self._is_traced():
                    return original()
                ours = [(hooks, hooks.pop(self._key)) for hooks in (self._hooks, self._end_hooks) if self._key in hooks]
                found = bool(original())
                for hooks, hook in ours:
                    hooks[self._key] = hook
                return found

            return has_any_global_hook

        replace(eval_frame.OptimizeContext, "__init__", add_hook)
        replace(self._torch.nn.modules.module, "_has_any_global_hook", overlook_ours)

    def watch_export(self, convert_frame: ModuleType) -> None:
        """Export traces without a compiled function, and fails on any global hook."""
        bracket(convert_frame, "get_traced_fn", self._before_export, lambda: None)

    def _before_export(self) -> bool:
        self._timer.drop_step()
        return False

    def _before_module(self, module: Any, _: object) -> None:
        if self._is_traced() or isinstance(module, self._compiled_module):
            return
        try:
            if self._timer.on_next_forward and _has_parameters(module):
                self._announce()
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
        self._announce()
        if not self._compiled_calls and timer.awaits_forward:
            if self._torch.is_grad_enabled():
                timer.begin_forward()
            elif evaluates := not (timer.is_updating or timer.follows_backward):
                timer.begin_evaluation()
        self._compiled_calls.append(evaluates)
        self.listen(False)
        return self._after_compiled

    def _after_compiled(self) -> None:
        if self._compiled_calls.pop():
            self._timer.end_evaluation()
        self._timer.resume_listening()

    def _announce(self) -> None:
        if (then := self._timer.on_next_forward) and self._torch.is_grad_enabled():
            self._timer.await_forward(None)
            then()


def _has_parameters(module: Any) -> bool:
    return bool(module._parameters) or any(
        child is not None and _has_parameters(child) for child in module._modules.values()
    )


def _watch_backward(torch: Any, timer: SectionTimer, waits: Waits) -> None:
    is_traced, engine = torch.compiler.is_dynamo_compiling, torch.autograd.Variable._execution_engine

    def wrap(run: Function) -> Function:
        def run_backward(roots: Any, *arguments: Any, **options: Any) -> Any:
            if is_traced() or not options.get("accumulate_grad") or not timer.begin_backward():
                return run(roots, *arguments, **options)
            tail = _Tail(timer, engine)
            tail.attach(roots, waits)
            try:
                return run(roots, *arguments, **options)
            finally:
                tail.end()

        return run_backward

    hide_methods(_Tail)
    replace(torch.autograd, "_engine_run_backward", wrap)


class _Tail:
    """Of one pass. Reentrant checkpointing runs passes within a pass, and DDP may wait at the end of any."""

    def __init__(self, timer: SectionTimer, engine: Any) -> None:
        self._timer = timer
        self._engine = engine
        self._handles: list[Any] = []
        self._is_waiting = False

    def attach(self, roots: Any, waits: Waits) -> None:
        try:
            if getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
                if waits.has_peers():  # it would trace the hook
                    self._timer.mark_unreliable("the backward pass runs under compiled autograd")
                return
            for root in roots:  # any of them may be the first to run
                if node := getattr(root, "grad_fn", None) or getattr(root, "node", None):
                    self._handles.append(node.register_prehook(self._queue))
        except Exception as error:
            self._timer.disable(error)

    def end(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._timer.end_backward(self._is_waiting)

    def _queue(self, _: object) -> None:
        self._engine.queue_callback(self._begin_wait)

    def _begin_wait(self) -> None:
        self._is_waiting |= self._timer.begin_wait()


_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter"),
    *("allgather", "allgather_coalesced", "_allgather_base", "all_gather_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "alltoall"),
    *("send", "recv", "recv_anysource", "barrier", "monitored_barrier", "_end_coalescing"),
)
# With both names wrapped, pybind takes each wrapper for an override of the other, and recurses for ever.
_FORMER_NAMES = {
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}
_OTHER_TRANSPORTS = ("horovod.torch", "mpi4py.MPI")


class Waits:
    def __init__(self, torch: Any, timer: SectionTimer) -> None:
        self._torch = torch
        self._timer = timer
        self._has_backends = False

    def watch_torch(self) -> None:
        """Call this before anything is compiled, since dynamo guards on the functions that it has traced."""
        after_import("torch.distributed._functional_collectives", self._watch_functional)
        after_import("torch.distributed.fsdp.fully_sharded_data_parallel", self._watch_fsdp1)
        after_import("torch.distributed.tensor.placement_types", lambda module: self._at(module, "shard_dim_alltoall"))
        torch = self._torch
        self._at(getattr(torch.distributed, "Reducer", None), "_rebuild_buckets")
        self._at(torch.distributed, "_broadcast_coalesced")  # DDP's buffers
        # Libraries run collectives on streams of their own. A mark in the stream is behind all work that was queued,
        # so these take away only the time that the device stood idle.
        self._at(torch.cuda.Stream, "wait_event", "synchronize")
        self._at(torch.cuda.Event, "synchronize")
        self._at(torch._C, "_cuda_synchronize")

    def watch_backends(self) -> None:
        """Call this late: once a method is wrapped, pybind refuses an extension's subclass that defines it."""
        distributed = self._torch.distributed
        if distributed.is_available() and not self._has_backends:
            self._has_backends = True
            group = distributed.ProcessGroup
            self._at(group, *_COLLECTIVES, *(new if hasattr(group, new) else old for new, old in _FORMER_NAMES.items()))
            self._at(distributed.Work, "wait", "block_current_stream")
            self._at(distributed.Store, "get", "wait")
            self._at(self._torch._C.Future, "wait")

    def watch_fsdp2_streams(self) -> None:
        """On a GPU, FSDP2's waits are spread over several streams and calls. Whole methods take fewer marks."""

        def watch(module: ModuleType) -> None:
            self._at(module.FSDPParamGroup, "wait_for_unshard", "post_backward")

        for package in ("torch.distributed.fsdp._fully_shard", "torch.distributed._composable.fsdp"):
            after_import(f"{package}._fsdp_param_group", watch)

    def has_peers(self) -> bool:
        distributed = self._torch.distributed
        return bool(distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1)

    def check_transport(self) -> None:
        if not self.has_peers() and os.environ.get("WORLD_SIZE", "1") != "1":
            for name in sys.modules.keys() & _OTHER_TRANSPORTS:
                self._timer.mark_unreliable(f"the ranks talk through {name.partition('.')[0]}")

    def _at(self, owner: Any, *names: str) -> None:
        for name in names:
            bracket(owner, name, self._timer.begin_wait, self._timer.end_wait)

    def _watch_fsdp1(self, module: ModuleType) -> None:
        def wrap(original: Function) -> Function:
            def construct(*arguments: Any, **options: Any) -> None:
                original(*arguments, **options)
                if self.has_peers():
                    self._timer.mark_unreliable("the model is wrapped in FSDP1")

            return construct

        replace(module.FullyShardedDataParallel, "__init__", wrap)

    def _watch_functional(self, module: ModuleType) -> None:
        """DTensor's collectives end in `wait_tensor`, and so do all those that dynamo traces."""
        timer, has_peers, is_tracing = self._timer, self.has_peers, module._are_we_tracing

        def note_tracing() -> bool:
            if has_peers():
                timer.mark_unreliable("the model has collectives inside a compiled graph")
            return True

        note_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]  # so dynamo runs it as it traces

        def wrap(original: Function) -> Function:
            def wait_tensor(tensor: Any) -> Any:
                if (is_tracing() and note_tracing()) or not timer.begin_wait():
                    return original(tensor)
                try:
                    return original(tensor)
                finally:
                    timer.end_wait()

            return wait_tensor

        replace(module, "wait_tensor", wrap)
