"""The table of every function in torch that rtj replaces, and the code that installs the replacements.

Each row of `PATCHES` names a target, the torch versions and builds that have it, and a `Purpose`. The module that needs
a purpose calls `install`, `bracket` or `call_before` with it. Each target is then wrapped once, as soon as the script
has imported its module.

A target that this torch should have, but lacks, goes on the list `missing`. The rank publishes that list, the job gets
a `TorchPatchMissing` event, and the rank's timings are marked unreliable, since a wait might now pass for computing.
The few targets in NVRx and safetensors are in the table too. They hide no wait, so a missing one is a line in the log.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

from trainer_sidecar.telemetry.import_hooks import after_import
from trainer_sidecar.torch_compat import Build, TorchName, Version, hide_from_dynamo

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]


@enum.unique
class Purpose(enum.Enum):
    """Why a group of targets is patched."""

    # Timing: waits for other ranks must not count as computing.
    COLLECTIVE_WAIT = "On gloo the host waits in these calls, and on NCCL the stream does."
    NATIVE_WAIT = "DDP and DTensor run these collectives in native code, which bypasses the other patches."
    FUNCTIONAL_WAIT = "DTensor's collectives end here, and so do all that dynamo traces."
    STREAM_WAIT = "Libraries run collectives on streams of their own, and wait for them here."
    FSDP2_WAIT = "On a GPU, FSDP2's waits span several streams and calls. Whole methods take fewer marks."
    FSDP1 = "FSDP1's waits can't be seen, so its timings are marked unreliable."
    # Timing: where a step's sections begin and end.
    BACKWARD = "No hook announces the start of a backward pass, or its last gradient."
    COMPILED_CALL = "The global module hooks must be absent while compiled code runs, or dynamo recompiles it."
    GLOBAL_HOOK_CHECK = "A compiled module would warn the user about rtj's global module hooks."
    EXPORT = "Export traces without a compiled function, and fails on any global module hook."
    SAVE = "A script's own saves are no part of a step."
    # Timing and hang detection.
    GRAPH_CAPTURE_BEGIN = "No event may be recorded or read while a CUDA graph is captured."
    GRAPH_CAPTURE_END = "Timing resumes after a capture."
    GRAPH_REPLAY = "A CUDA graph may hold a whole step, and its replay calls no hook and records no collective."
    DEFAULT_GROUP = "A process that joins a process group is a rank, and the group gives its number."
    COLLECTIVE_TIMEOUT = "A stall is not called a hang, without proof, before the script's own timeout."
    # Profilers.
    PROFILER_START = "A process can have one profiler, and the script's own comes first."
    PROFILER_STOP = "rtj may profile again once the script's profiler has stopped."
    CUPTI_USER = "CUPTI serves one user in a process, so rtj releases it for these."
    NVRX_REPORT = "What the script's own NVRx measures is passed on to the operator."
    # Starting ranks, in `supervisor/bootstrap`.
    TORCHRUN = "The supervisor starts the ranks in torchrun's place."
    SPAWN = "A command that was started once for each rank may turn out to start ranks itself."
    RENDEZVOUS = "A second process group must not read the addresses of the first from the supervisor's store."
    OWN_STORE = "A script may host a store of its own on any port but the supervisor's."
    BUILD_LOCK = "A rank that was killed while it built an extension leaves a lock behind."


class Patch(NamedTuple):
    """A row of the table. It is installed wherever its target exists, even in a torch that is not expected to have it.

    With `is_exported`, the parent package has the target under the same name, and gets the wrapper too.
    `renamed_to` is the newer name of a native method, which is then patched instead. With both names wrapped, pybind
    takes each wrapper for an override of the other, and recurses for ever.
    """

    purpose: Purpose
    target: TorchName
    is_exported: bool = False
    renamed_to: str = ""


def _rows(
    purpose: Purpose,
    module: str,
    *attributes: str,
    since: Version = (0, 0),
    before: Version | None = None,
    build: Build = Build.ANY,
    is_exported: bool = False,
) -> list[Patch]:
    return [Patch(purpose, TorchName(module, each, since, before, build), is_exported) for each in attributes]


def _collectives(*methods: str, since: Version = (0, 0)) -> list[Patch]:
    """These are below `torch.distributed`'s functions, which scripts import by name and dynamo knows by identity."""
    return _rows(Purpose.COLLECTIVE_WAIT, _DIST, *(f"ProcessGroup.{each}" for each in methods), since=since)


def _renamed_collective(old: str, new: str, since: Version) -> list[Patch]:
    return [_collectives(old)[0]._replace(renamed_to=new), *_collectives(new, since=since)]


_DIST = "torch.distributed"
_C10D = "torch.distributed.distributed_c10d"
_DCP_SAVER = "torch.distributed.checkpoint.state_dict_saver"
_FSDP2_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
NVRX_PACKAGES = ("nvidia_resiliency_ext.attribution.straggler", "nvidia_resiliency_ext.straggler")  # the second to 0.4

PATCHES: tuple[Patch, ...] = (
    *_collectives("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "alltoall"),
    *_collectives("allgather", "allgather_coalesced", "_allgather_base", "reduce_scatter", "_reduce_scatter_base"),
    *_collectives("send", "recv", "recv_anysource", "barrier", "monitored_barrier", "_end_coalescing"),
    *_collectives("all_gather_single", "reduce_scatter_single", since=(2, 13)),
    *_collectives("gather_single", since=(2, 14)),
    *_renamed_collective("allgather_into_tensor_coalesced", "all_gather_single_coalesced", since=(2, 13)),
    *_renamed_collective("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced", since=(2, 13)),
    *_renamed_collective("alltoall_base", "all_to_all_single", since=(2, 13)),
    *_rows(Purpose.COLLECTIVE_WAIT, _DIST, "Work.wait", "Store.get", "Store.wait"),
    *_rows(Purpose.COLLECTIVE_WAIT, _DIST, "Work.block_current_stream", since=(2, 10)),
    *_rows(Purpose.COLLECTIVE_WAIT, "torch._C", "Future.wait"),
    *_rows(Purpose.NATIVE_WAIT, _DIST, "Reducer._rebuild_buckets", "_broadcast_coalesced"),
    *_rows(Purpose.NATIVE_WAIT, "torch.distributed.tensor.placement_types", "shard_dim_alltoall"),
    *_rows(Purpose.FUNCTIONAL_WAIT, "torch.distributed._functional_collectives", "wait_tensor"),
    *_rows(Purpose.STREAM_WAIT, "torch.cuda", "Stream.wait_event", "Stream.synchronize", "Event.synchronize"),
    *_rows(Purpose.STREAM_WAIT, "torch._C", "_cuda_synchronize", build=Build.CUDA),
    *_rows(Purpose.FSDP2_WAIT, _FSDP2_GROUP, "FSDPParamGroup.wait_for_unshard", "FSDPParamGroup.post_backward"),
    *_rows(Purpose.FSDP1, "torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel.__init__"),
    *_rows(Purpose.BACKWARD, "torch.autograd", "_engine_run_backward"),
    *_rows(Purpose.COMPILED_CALL, "torch._dynamo.eval_frame", "OptimizeContext.__init__"),
    *_rows(Purpose.GLOBAL_HOOK_CHECK, "torch.nn.modules.module", "_has_any_global_hook"),
    *_rows(Purpose.EXPORT, "torch._dynamo.convert_frame", "get_traced_fn", since=(2, 10)),
    *_rows(Purpose.SAVE, "torch.serialization", "_save"),  # `torch.save` also pickles tensors for other processes
    *_rows(Purpose.SAVE, _DCP_SAVER, "save", "async_save", "save_state_dict", is_exported=True),
    *_rows(Purpose.SAVE, "safetensors.torch", "serialize_file"),
    *_rows(Purpose.GRAPH_CAPTURE_BEGIN, "torch.cuda", "CUDAGraph.capture_begin"),
    *_rows(Purpose.GRAPH_CAPTURE_END, "torch.cuda", "CUDAGraph.capture_end"),
    *_rows(Purpose.GRAPH_REPLAY, "torch.cuda", "CUDAGraph.replay"),
    *_rows(Purpose.DEFAULT_GROUP, _C10D, "_update_default_pg"),
    *_rows(Purpose.COLLECTIVE_TIMEOUT, _C10D, "_new_process_group_helper", "_set_pg_timeout", is_exported=True),
    *_rows(Purpose.COLLECTIVE_TIMEOUT, _C10D, "monitored_barrier", is_exported=True),
    *_rows(Purpose.COLLECTIVE_TIMEOUT, _C10D, "set_timeout", since=(2, 14), is_exported=True),
    *_rows(Purpose.PROFILER_START, "torch.autograd.profiler", "_prepare_profiler"),
    *_rows(Purpose.PROFILER_STOP, "torch.autograd.profiler", "_disable_profiler"),
    *_rows(Purpose.CUPTI_USER, "torch.autograd.profiler", "_enable_profiler"),
    *_rows(Purpose.CUPTI_USER, "torch.profiler._cupti_monitor", "CuptiMonitor.__init__", since=(2, 13), before=(2, 14)),
    *_rows(
        Purpose.CUPTI_USER,
        "torch.profiler._cupti.monitor",
        "CuptiMonitor.__new__",
        since=(2, 14),
        build=Build.CUPTI_PYTHON,
    ),
    *(Patch(Purpose.CUPTI_USER, TorchName(f"{each}.cupti", "CuptiManager.__init__")) for each in NVRX_PACKAGES),
    *(
        Patch(Purpose.NVRX_REPORT, TorchName(f"{each}.reporting", "ReportGenerator.generate_report"))
        for each in NVRX_PACKAGES
    ),
    *_rows(Purpose.TORCHRUN, "torch.distributed.launcher.api", "launch_agent"),
    *_rows(Purpose.SPAWN, "torch.multiprocessing.spawn", "start_processes", is_exported=True),
    *_rows(Purpose.RENDEZVOUS, _C10D, "rendezvous"),  # by this name, only `init_process_group` calls it
    *_rows(Purpose.OWN_STORE, "torch.distributed.rendezvous", "_create_c10d_store"),
    *_rows(Purpose.BUILD_LOCK, "torch.utils.file_baton", "FileBaton.try_acquire"),
)

_PURPOSE_ATTRIBUTE = "_rtj_purpose"  # set on each wrapper


class MissingTargets:
    """The targets that could not be patched in this process. `on_change` is called after each new one."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.on_change: Callable[[], None] = lambda: None

    def add(self, name: str) -> None:
        if name not in self.names:
            self.names.append(name)
            self.on_change()


missing = MissingTargets()
_postponed: list[tuple[Patch, Any, Wrap]] = []


def install(purpose: Purpose, wrap: Wrap, *, wrap_method: Wrap | None = None) -> None:
    """Replace each target of `purpose` with `wrap(original)`, now or when its module is imported. Never raises.

    `wrap_method`, if given, is used for the targets that are methods. Dynamo does not compile the wrappers as frames.
    """
    for patch in PATCHES:
        if patch.purpose is purpose:
            is_method = "." in patch.target.attribute
            _install_after_import(patch, wrap_method if wrap_method and is_method else wrap)


def install_postponed() -> None:
    """Patch the modules that were only half imported at `install`, as is one that was the first to import torch."""
    while _postponed:
        _replace(*_postponed.pop())


def bracket(purpose: Purpose, begin: Callable[[], bool], end: Callable[[], None]) -> None:
    """Call `begin` before each target, and `end` after it if `begin` returned True. Neither is called in a trace."""
    is_traced = sys.modules["torch"].compiler.is_dynamo_compiling

    def wrap_function(original: Function) -> Function:
        def bracketed(*arguments: Any, **options: Any) -> Any:
            if is_traced() or not begin():
                return original(*arguments, **options)
            try:
                return original(*arguments, **options)
            finally:
                end()

        return bracketed

    def wrap_method(original: Function) -> Function:
        def bracketed(self: Any, *arguments: Any, **options: Any) -> Any:  # pybind looks for a `self` in the frame
            if is_traced() or not begin():
                return original(self, *arguments, **options)
            try:
                return original(self, *arguments, **options)
            finally:
                end()

        return bracketed

    install(purpose, wrap_function, wrap_method=wrap_method)


def call_before(purpose: Purpose, callback: Callable[[], None]) -> None:
    def begin() -> bool:
        callback()
        return False

    bracket(purpose, begin, lambda: None)


def _install_after_import(patch: Patch, wrap: Wrap) -> None:
    target = patch.target
    if not _is_in_torch(target) and target.module in sys.modules and target.find() is None:
        _postponed.append((patch, sys.modules[target.module], wrap))
        return
    after_import(target.module, lambda module: _replace(patch, module, wrap))
    # A module that torch has renamed would never be imported, so its absence must be looked for.
    with contextlib.suppress(Exception):
        if _is_in_torch(target) and not _module_exists(target.module) and target.is_expected():
            missing.add(str(target))


def _replace(patch: Patch, module: Any, wrap: Wrap) -> None:
    *path, name = patch.target.attribute.split(".")
    try:
        owner = functools.reduce(getattr, path, module)
        if patch.renamed_to and hasattr(owner, patch.renamed_to):
            return
        original = getattr(owner, name)
        if getattr(original, _PURPOSE_ATTRIBUTE, None) == patch.purpose.name:
            return
        wrapper: Any = functools.wraps(original)(wrap(original))
        vars(wrapper)[_PURPOSE_ATTRIBUTE] = patch.purpose.name
        # By this name, pybind knows not to take the wrapper for a subclass's override and call it again.
        wrapper.__code__ = wrapper.__code__.replace(co_name=name)
        with contextlib.suppress(Exception):  # ranks must start even so. `RankTelemetry` reports this failure
            hide_from_dynamo(wrapper, with_callees=False)
        setattr(owner, name, wrapper)
        package = sys.modules.get(patch.target.module.rpartition(".")[0])
        if patch.is_exported and getattr(package, name, None) is original:
            setattr(package, name, wrapper)
    except Exception:
        if not _is_in_torch(patch.target):
            print(f"rtj: could not patch {patch.target}, so the timings may be less exact", file=sys.stderr)
        elif patch.target.is_expected():
            missing.add(str(patch.target))


def _is_in_torch(target: TorchName) -> bool:
    return target.module.partition(".")[0] == "torch"


def _module_exists(name: str) -> bool:
    """Whether torch has the module `name`. `importlib.util.find_spec` would import the packages above it."""
    roots = getattr(sys.modules.get("torch"), "__path__", ())
    if name in sys.modules or not roots:  # before torch is imported, there is no folder to look in
        return True
    _, *packages, leaf = name.split(".")
    folders = [os.path.join(root, *packages) for root in roots]
    return PathFinder.find_spec(leaf, folders) is not None
