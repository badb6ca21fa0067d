"""The models, optimizers and data from which the differential test builds its scripts. None of them uses rtj."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

from tests.unit.training.data import loaders

RANKS = 4
STEPS = 10
WIDTH = 8


class Net(nn.Module):
    def __init__(self, has_statistics):
        super().__init__()
        self.down = nn.Linear(WIDTH, WIDTH)  # defined out of order, so that gradients don't arrive in reverse
        self.up = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH) if has_statistics else nn.Identity()

    def forward(self, x):
        return nn.functional.dropout(self.down(self.up(self.norm(x)).tanh()), 0.2)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


# Parallel layouts.


@functools.cache
def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def split(net, over):
    return parallelize_module(net, over, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def compressed(net):
    model = DistributedDataParallel(net)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


def average(tensors, group=None):
    for tensor in tensors:
        dist.all_reduce(local(tensor).detach().div_(dist.get_world_size(group)), group=group)


def of_its_own(net):
    with torch.no_grad():
        net.up.weight.add_(dist.get_rank() % 2)
    return DistributedDataParallel(net, process_group=mesh(dp=2, tp=2)["dp"].get_group())


@dataclass(frozen=True)
class Layout:
    wrap: Callable
    replicas: int = RANKS
    is_sharded: bool = False
    hands_over_the_module: bool = False
    around_backward: Callable = lambda model: contextlib.nullcontext()
    before_update: Callable = lambda model: None
    after_update: Callable = lambda model, step: None


LAYOUTS = {
    "ddp": Layout(DistributedDataParallel),
    "ddp's module": Layout(DistributedDataParallel, hands_over_the_module=True),
    "ddp with a hook": Layout(compressed),
    "ddp with unused": Layout(functools.partial(DistributedDataParallel, find_unused_parameters=True)),
    "local sgd": Layout(
        DistributedDataParallel,
        around_backward=lambda model: model.no_sync(),
        after_update=lambda model, step: step % 5 == 4 and average(model.parameters()),
    ),
    "experts": Layout(of_its_own, replicas=2),
    "fsdp1": Layout(
        functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True),
        is_sharded=True,
    ),
    "fsdp2": Layout(lambda net: fully_shard(net, mesh=mesh(dp=4)), is_sharded=True),
    "hsdp": Layout(lambda net: fully_shard(net, mesh=mesh(replicate=2, shard=2)), is_sharded=True),
    "tp": Layout(lambda net: split(net, mesh(tp=4)), replicas=1, is_sharded=True),
    "tp and dp": Layout(
        lambda net: split(net, mesh(dp=2, tp=2)["tp"]),
        replicas=2,
        is_sharded=True,
        before_update=lambda net: average((each.grad for each in net.parameters()), mesh(dp=2, tp=2)["dp"].get_group()),
    ),
    "tp and fsdp2": Layout(
        lambda net: fully_shard(split(net, mesh(dp=2, tp=2)["tp"]), mesh=mesh(dp=2, tp=2)["dp"]),
        replicas=2,
        is_sharded=True,
    ),
}


# Optimizers.


class MasterWeights(optim.Optimizer):
    """Keeps its weights and momentum in fp32, whatever the model's dtype."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                state = self.state[each]
                if not state:
                    state.update(master=each.float().clone(), momentum=torch.zeros_like(each, dtype=torch.float32))
                state["master"].sub_(state["momentum"].mul_(0.9).add_(each.grad), alpha=group["lr"])
                each.copy_(state["master"])


class ByName(optim.AdamW):
    """Its state is keyed by name, as torchtitan's is."""

    def state_dict(self):
        saved = super().state_dict()
        return {**saved, "state": {f"weight{index}": each for index, each in saved["state"].items()}}

    def load_state_dict(self, saved):
        state = {int(name.removeprefix("weight")): each for name, each in saved["state"].items()}
        super().load_state_dict({**saved, "state": state})


def zero(parameters, lr):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

    return ZeroRedundancyOptimizer(parameters, optim.AdamW, lr=lr)


def in_groups(parameters, lr):
    return optim.NAdam([{"params": parameters[:1], "lr": lr / 2}, {"params": parameters[1:]}], lr)


OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, momentum=0.9, nesterov=True),
    "adamw": optim.AdamW,
    "fused adam": functools.partial(optim.Adam, fused=True),
    "amsgrad": functools.partial(optim.Adam, amsgrad=True),
    "rmsprop": functools.partial(optim.RMSprop, centered=True, momentum=0.5),
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
    "nadam in groups": in_groups,
    "master weights": MasterWeights,
    "by name": ByName,
    "zero": zero,
    "a group added later": lambda parameters, lr: optim.AdamW(parameters[:2], lr),
}


def warm_up_and_decay(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), lr_scheduler.ExponentialLR(optimizer, 0.8)]
    return lr_scheduler.SequentialLR(optimizer, phases, [3])


SCHEDULERS = {
    "none": lambda optimizer: None,
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.7),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEPS),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3, 2),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, STEPS + 1, cycle_momentum=False),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / math.sqrt(1 + step)),
    "sequential": warm_up_and_decay,
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
}

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp64": torch.float64, "autocast": torch.float32}


class Average:
    """An average of the weights, in fp32."""

    def __init__(self, model):
        self.weights = [each.detach().float().clone() for each in model.parameters()]

    def update_parameters(self, model):
        for mean, each in zip(self.weights, model.parameters(), strict=True):
            mean.lerp_(each.detach().float(), 0.1)

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, saved):
        self.weights = saved["weights"]


EXTRAS = ("none", "scaler", "ema", "swa")


# Data. Each takes the number of replicas, and this rank's.


def dealt(replicas, replica, **options):
    sampler = DistributedSampler(range(loaders.SAMPLES), replicas, replica)
    return DataLoader(loaders.Transformed(), 2, sampler=sampler, **options)


def accumulated(replicas, replica):
    return DataLoader(range(48), 2, sampler=DistributedSampler(range(48), replicas, replica))


def for_any_rank(make):
    return lambda *_: make()


# Accelerate takes seconds to import, and workers to start. `tests/unit/callback/test_feed.py` tries them all.
LOADERS = {
    **{name: for_any_rank(make) for name, make in loaders.LOADERS.items() if name not in ("accelerate", "list")},
    "distributed": dealt,
    "distributed to workers": functools.partial(dealt, num_workers=1, persistent_workers=True),
    "global batch": accumulated,
    "global batch, wrapped": lambda *place: loaders.Prefetcher(accumulated(*place)),
    "global batch of a stream": lambda *_: DataLoader(loaders.Buffered(), 2, drop_last=True),
}
