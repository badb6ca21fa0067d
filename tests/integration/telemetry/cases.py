"""Two ranks go through many kinds of loop, with rank 1 slow in one place after another. Each reads back its steps."""

import contextlib
import copy
import io
import json
import os
import pickle
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import all_reduce
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from trainer_sidecar import Training, section
from trainer_sidecar.protocol.telemetry_file import StepReader, TimingMetadata, read_message
from trainer_sidecar.telemetry.patches import Purpose
from trainer_sidecar.telemetry.rank import telemetry
from trainer_sidecar.telemetry.sections import timer

DELAY = 0.04
STEPS = 4
RANK = int(os.environ["RANK"])
reader = StepReader(telemetry.file.path)
timer.publisher.should_time = lambda step: True  # short steps with many waits would only be sampled
results = {}
slow_in = None


def delay(place):
    if RANK == 1 and place == slow_in:
        time.sleep(DELAY)


class Delay(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        delay("forward")
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        delay("backward")
        return gradient


class Model(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.reentrant = reentrant

    def forward(self, x):
        if self.reentrant is None:
            x = self.first(x)
        else:  # the last gradients come from a backward pass within the backward pass
            x = checkpoint(self.first, x.requires_grad_(), use_reentrant=self.reentrant)
        return self.last(self.norm(Delay.apply(x)))


class Optimizer(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        delay("optimizer")


def load():
    x = nn.Identity()(torch.randn(3, 4))  # a transform is no forward pass
    delay("data")
    return x


def usual(model, optimizer):
    model(load()).sum().backward()
    delay("clipping")
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def accumulating(model, optimizer):
    with model.no_sync():
        model(torch.randn(3, 4)).sum().backward()
    usual(model, optimizer)


def in_a_closure(model, optimizer):
    optimizer.step(torch.enable_grad()(lambda: model(load()).sum().backward()))


def with_two_losses(model, optimizer):
    other_loss = torch.ones(1, requires_grad=True).sum()
    torch.autograd.backward([other_loss, model(load()).sum()])
    optimizer.step()


def by_hand(model, optimizer):
    x = load()
    with section("talk"):
        dist.barrier()
        delay("talk")
        dist.broadcast(x, 1)
    loss = model(x).sum()
    (dist.send if RANK else dist.recv)(loss.detach().clone(), 1 - RANK)
    loss.backward()
    for work in [dist.all_reduce(each.grad, async_op=True) for each in model.parameters()]:
        work.wait()
    optimizer.step()
    all_reduce(loss.detach())


def evaluating(model, optimizer, count=[0]):  # noqa: B006
    count[0] += 1
    for _ in range(2 * (count[0] % 2)):
        delay("pause")
        with torch.inference_mode():
            model.module(torch.randn(3, 4))
    usual(model, optimizer)


class SlowToSave:
    def __reduce__(self):
        delay("pause")
        return int, ()


def saving(model, optimizer):
    torch.save(SlowToSave(), io.BytesIO())
    dcp.save({f"of-{RANK}": SlowToSave()}, checkpoint_id="saved")
    usual(model, optimizer)


def ddp():
    return DistributedDataParallel(Model())


def with_options():
    model = Model(reentrant=False)
    model.unused = nn.Linear(1, 1)
    model = DistributedDataParallel(model, find_unused_parameters=True)
    model.register_comm_hook(None, allreduce_hook)
    return model


def fsdp2():
    model = Model()
    for part in (model.first, model.last, model):
        fully_shard(part)
    return model


def run(name, make, step, places, numbers=range):
    global slow_in
    model = make()
    optimizer = Optimizer(model.parameters(), lr=0.01)
    step(model, optimizer)
    for slow_in in places:
        reader.new_timed_steps()
        for _ in numbers(STEPS):
            step(model, optimizer)
        record(f"{name} {slow_in}")
    slow_in = None


def record(name):
    names = read_message(telemetry.file.path, TimingMetadata).sections
    steps = reader.new_timed_steps()[1:]  # the first began in the case before
    results[name] = [
        {"disturbed": each.is_disturbed, "step": each.seconds, **dict(zip(names, each.sections, strict=False))}
        for each in steps
    ]


def compiled():
    """A loop that compiles, and then evaluates, copies and exports its model."""
    global slow_in
    graphs = []
    compile_whole = torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    fast, optimizer = compile_whole(model), torch.optim.SGD(model.parameters(), lr=0.01)

    @compile_whole
    def loss_of(x):
        with section("inside"):
            return model(x).sum()

    slow_in = "data"
    reader.new_timed_steps()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for _ in range(STEPS):
            (fast(load()).sum() + loss_of(torch.randn(3, 4))).backward()
            loss_of(torch.randn(3, 4)).backward()
            optimizer.step()
    record("compiled data")
    with torch.no_grad(), contextlib.suppress(RuntimeError):
        model(torch.randn(3, 4))
        model(torch.randn(3, 5))
    results["clean"] = b"trainer_sidecar" not in pickle.dumps(copy.deepcopy(model))
    torch.export.export(model, (torch.randn(3, 4),), strict=True)
    optimizer.step()
    results["graphs"], results["unreliable before"] = (
        len(graphs),
        read_message(telemetry.file.path, TimingMetadata).unreliable_reason,
    )

    @compile_whole
    def reduced(x):
        all_reduce(x)
        return x

    results["reduced"] = reduced(torch.ones(1)).item()


class PicklesItself(nn.Linear):
    def forward(self, x):
        return pickle.dumps(self)  # as a signal's handler might


class GroupInPython(dist.ProcessGroup):
    """It has a backend of its own, or torch may deadlock: such a group queues work with the GIL held, and gloo's
    thread, which holds the queue's lock, needs the GIL to free the work of the last backward pass.
    """

    def __init__(self):
        super().__init__(RANK, 2)
        cpu, gloo = torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO
        self._register_backend(cpu, gloo, dist.new_group()._get_backend(cpu))
        self._set_default_backend(gloo)


def edge_cases():
    assert timer.awaits_forward
    with torch.no_grad():
        results["clean in evaluation"] = b"trainer_sidecar" not in PicklesItself(1, 1)(None)
    gathered = torch.zeros(2)
    dist.all_to_all_single(gathered, torch.full([2], float(RANK)), group=GroupInPython())
    results["exchanged"] = gathered.tolist()


def main():
    global slow_in
    dist.init_process_group("gloo")
    three = ("data", "forward", "backward")
    run("ddp", ddp, usual, (*three, "optimizer"))
    run("fsdp2", fsdp2, usual, (*three, "optimizer", "clipping"))
    run("options", with_options, accumulating, ("data", "backward"))
    run("reentrant", lambda: DistributedDataParallel(Model(reentrant=True)), usual, ["backward"])
    run("closure", ddp, in_a_closure, three)
    run("two losses", ddp, with_two_losses, ["data"])
    edge_cases()
    run("unwrapped", Model, by_hand, (*three, "optimizer", "talk"))
    run("evaluating", ddp, evaluating, ["pause"])
    run("saving", ddp, saving, ["pause"])
    compiled()
    with Training({}) as training:

        def batches(count):
            return training.batches(training.step + count)

        run("training ddp", ddp, usual, three, batches)
        telemetry._timing.patch_waits(Purpose.FSDP2_WAIT)  # as on a GPU
        run("training fsdp2", fsdp2, usual, three, batches)
        Path(f"{RANK}.new").write_text(json.dumps(results))
        os.rename(f"{RANK}.new", f"{RANK}.json")
        model, slow_in = ddp(), "forward"
        optimizer = Optimizer(model.parameters(), lr=0.01)
        for _ in batches(10**6):
            with training.section("all"):
                usual(model, optimizer)


main()
