"""The private names of torch that rtj relies on, and the torch versions and builds that have them.

torch may rename any of these in any release. `tests/unit/telemetry/test_patches.py` resolves each one on the installed
torch, so a new release fails one test that names what has moved. The functions that rtj replaces are listed in
`telemetry/patches.py`. Importing this module does not import torch.
"""

from __future__ import annotations

import enum
import functools
import importlib.util
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

Version = tuple[int, int]


class Build(enum.Enum):
    """What torch must have been built or installed with for a name to exist."""

    ANY = enum.auto()
    DISTRIBUTED = enum.auto()  # implied for every name under `torch.distributed`
    CUDA = enum.auto()  # or ROCm
    NCCL = enum.auto()
    CUPTI_PYTHON = enum.auto()  # NVIDIA's package `cupti`


class TorchName(NamedTuple):
    """An attribute of a module, which may be dotted, as in `ProcessGroup.allreduce`.

    `since` is the oldest torch in which the name has been seen, and `before` is the first that lacks it.
    """

    module: str
    attribute: str
    since: Version = (0, 0)
    before: Version | None = None
    build: Build = Build.ANY

    def __str__(self) -> str:
        return f"{self.module}.{self.attribute}"

    def find(self) -> Any:
        """Return the object, or None if it does not exist or its module has not been imported."""
        try:
            return functools.reduce(getattr, self.attribute.split("."), sys.modules[self.module])
        except (KeyError, AttributeError):
            return None

    def is_expected(self) -> bool:
        """Whether the imported torch ought to have this name."""
        build = self.build
        if build is Build.ANY and self.module.startswith("torch.distributed"):
            build = Build.DISTRIBUTED
        oldest, newest = _version_range(torch_version())
        return self.since <= oldest and (self.before is None or newest < self.before) and _is_built_with(build)


def torch_version() -> str:
    return str(getattr(sys.modules.get("torch"), "__version__", "unknown"))


def _version_range(version: str) -> tuple[Version, Version]:
    """A nightly or a vendor's build, such as 2.13.0a0, may be anything from the previous release to its own."""
    if not (match := re.match(r"(\d+)\.(\d+)[.\d]*(a|dev)?", version)):
        return (0, 0), (sys.maxsize, 0)
    major, minor = int(match[1]), int(match[2])
    return (major, minor - bool(match[3])), (major, minor)


def _is_built_with(build: Build) -> bool:
    if build is Build.ANY:
        return True
    if build is Build.CUDA:
        return bool(sys.modules["torch"].backends.cuda.is_built())
    if build is Build.CUPTI_PYTHON:
        return importlib.util.find_spec("cupti") is not None
    distributed = sys.modules["torch.distributed"]
    return bool(distributed.is_available() and (build is Build.DISTRIBUTED or distributed.is_nccl_available()))


# Dynamo.
DISABLE_DYNAMO = TorchName("torch", "_disable_dynamo")  # unlike `torch.compiler.disable`, it imports dynamo lazily
COMPILED_MODULE = TorchName("torch._dynamo.eval_frame", "OptimizedModule")
COMPILED_AUTOGRAD_ENABLED = TorchName("torch._dynamo.compiled_autograd", "compiled_autograd_enabled")
IS_TRACING_COLLECTIVES = TorchName("torch.distributed._functional_collectives", "_are_we_tracing")
_SET_FRAME_STRATEGY = TorchName("torch._C", "_dynamo.eval_frame.set_code_exec_strategy")
_FRAME_STRATEGY = TorchName("torch._C", "_dynamo.eval_frame._FrameExecStrategy")
_FRAME_ACTION = TorchName("torch._C", "_dynamo.eval_frame._FrameAction")

# Autograd and its profiler.
AUTOGRAD_ENGINE = TorchName("torch.autograd", "Variable._execution_engine")
PROFILER_ENABLED = TorchName("torch.autograd", "_profiler_enabled")

# Process groups and their flight recorders.
WORLD = TorchName("torch.distributed.distributed_c10d", "_world")
DEFAULT_TIMEOUT = TorchName("torch.distributed.distributed_c10d", "_get_default_timeout")
DUMP_GLOO_TRACE = TorchName("torch._C", "_distributed_c10d._dump_fr_trace_json", build=Build.DISTRIBUTED)
DUMP_NCCL_TRACE = TorchName("torch._C", "_distributed_c10d._dump_nccl_trace_json", build=Build.NCCL)
HAS_RPC_AGENT = TorchName("torch._C", "_distributed_rpc._is_current_rpc_agent_set", build=Build.DISTRIBUTED)

# Names that their users import directly or reach through an instance, by the package that uses them. Attributes that
# exist only on instances, such as DDP's `_comm_hooks`, can't be listed: the tests of their users cover those.
USED_DIRECTLY = {
    "telemetry": (
        TorchName("torch.distributed.distributed_c10d", "_world.pg_names"),
        TorchName("torch.distributed.distributed_c10d", "_world.pg_group_ranks"),
        TorchName("torch.distributed", "ProcessGroup._get_backend"),
        TorchName("torch.distributed", "ProcessGroup._device_types"),
        TorchName("torch.distributed", "ProcessGroupGloo._get_sequence_number_for_group"),
        TorchName("torch.distributed", "ProcessGroupNCCL._get_sequence_number_for_group", build=Build.NCCL),
        TorchName("torch.distributed", "ProcessGroupNCCL.uid", build=Build.NCCL),
    ),
    "distributed": (
        TorchName("torch.distributed.distributed_c10d", "_get_default_store"),
        TorchName("torch.serialization", "_get_layout"),
    ),
    "checkpoint": (
        TorchName("torch.distributed.distributed_c10d", "_world.pg_map"),
        TorchName("torch.distributed._shard.sharded_tensor.api", "ShardedTensor"),
        TorchName("torch.distributed.tensor.placement_types", "_StridedShard"),
        TorchName("torch.distributed.tensor._dtensor_spec", "DTensorSpec"),
        TorchName("torch.distributed.tensor._dtensor_spec", "TensorMeta"),
    ),
    "training": (
        TorchName("torch._compile", "_disable_dynamo"),
        TorchName("torch.distributed", "Reducer._autograd_hook"),
        TorchName("torch.distributed", "Reducer._get_zeros_like_grad_buckets"),
        TorchName("torch.distributed", "Reducer._rebuild_buckets"),
        TorchName("torch.distributed.fsdp", "FSDPModule._get_fsdp_state"),
        TorchName("torch.nn", "Module._save_to_state_dict"),
        TorchName("torch.nn.parallel", "DistributedDataParallel._build_params_for_reducer"),
        TorchName("torch.utils.data", "DataLoader._get_iterator"),
        TorchName("torch.utils.data", "_DatasetKind"),
        TorchName("torch.utils.data.dataloader", "_BaseDataLoaderIter"),
        TorchName("torch.utils.data._utils.worker", "_IterableDatasetStopIteration"),
        TorchName("torch.utils.data._utils.worker", "_worker_loop"),
    ),
    "supervisor": (TorchName("torch.distributed.rendezvous", "_torchelastic_use_agent_store"),),
}


def hide_from_dynamo(function: Callable[..., Any], *, with_callees: bool) -> None:
    """Keep dynamo from compiling `function` when it is called between graphs.

    Unlike `torch.compiler.disable`, this adds no cost to a call, and dynamo can still inline the function.
    """
    actions = _FRAME_ACTION.find()
    strategy = _FRAME_STRATEGY.find()(actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT)
    _SET_FRAME_STRATEGY.find()(function.__code__, strategy)


def hide_methods_from_dynamo(*classes: type) -> None:
    for each in classes:
        for member in vars(each).values():
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, FunctionType):
                hide_from_dynamo(function, with_callees=True)


def assume_constant_result(function: Callable[..., Any]) -> None:
    """Make dynamo run `function` while it traces. The public function of this name would import dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
