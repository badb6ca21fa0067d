"""Runs one case as a training script, either with a plain loop or under `Training`."""

import contextlib
import hashlib
import itertools
import os
import random

import numpy
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.integration.training.differential import ingredients
from tests.integration.training.differential.ingredients import RANKS, STEPS, WIDTH, local
from tests.unit.training.data import loaders
from tests.waiting import wait_for
from trainer_sidecar import Training
from trainer_sidecar.checkpoint.memory import planning, writer
from trainer_sidecar.checkpoint.state_dicts import to_bytes
from trainer_sidecar.protocol import constants, snapshot_slots
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.wire import encode

GLOBAL_BATCH = 16
RATE = 0.02
THAWS_AT = 3
OVERFLOWS_AT = 4


class Struck(Exception):
    pass


class Script:
    def __init__(self, case):
        self.case, self.layout = case, ingredients.LAYOUTS[case.layout]
        replicas = self.layout.replicas
        replica = dist.get_rank() // (RANKS // replicas)
        torch.manual_seed(case.seed)
        self.net = ingredients.Net(has_statistics=not self.layout.is_sharded).to(ingredients.DTYPES[case.dtype])
        self.model = self.layout.wrap(self.net)
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(case.seed + replica)

        self.optimizer = ingredients.OPTIMIZERS[case.optimizer](list(self.model.parameters()), lr=RATE)
        self.scheduler = ingredients.SCHEDULERS[case.scheduler](self.optimizer)
        self.scaler = torch.amp.GradScaler("cpu", 64.0, growth_interval=2, enabled=case.extra == "scaler")
        averages = {"ema": ingredients.Average, "swa": torch.optim.swa_utils.AveragedModel}
        self.average = averages[case.extra](self.net) if case.extra in averages else None
        self.data = ingredients.LOADERS[case.loader](replicas, replica)
        self.micro_batches = GLOBAL_BATCH // (2 * replicas) if case.loader.startswith("global batch") else None
        state = {
            "model": self.net if self.layout.hands_over_the_module else self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "scaler": self.scaler,
            "average": self.average,
            **{f"data{index}": holder for index, holder in enumerate(loaders.holders_in(self.data))},
        }
        self.state = {name: holder for name, holder in state.items() if holder is not None}
        self.second_optimizer = None
        if case.flaw == "the optimizer is not in state":
            del self.state["optimizer"]
        elif case.flaw == "a second optimizer is not in state":
            self.second_optimizer = torch.optim.Adam(list(self.model.parameters())[:1])
        elif case.flaw == "the loader keeps its iterator":
            self.data = loaders.Endless(range(64), 2)

    def backward(self, step, batch, weight=1.0):
        numbers = torch.as_tensor(batch, dtype=torch.float64).reshape(-1, 1)
        x = (numbers * torch.arange(2 * WIDTH)).sin().reshape(-1, WIDTH).to(ingredients.DTYPES[self.case.dtype])
        with self.layout.around_backward(self.model):
            with torch.autocast("cpu", enabled=self.case.dtype == "autocast"):
                self.loss = (self.model(x) - x).square().mean()
            overflows = self.case.extra == "scaler" and step == OVERFLOWS_AT
            self.scaler.scale(self.loss * (float("inf") if overflows else weight)).backward()

    def update(self, step):
        if self.case.optimizer == "a group added later" and step >= THAWS_AT and len(self.optimizer.param_groups) == 1:
            self.optimizer.add_param_group({"params": list(self.model.parameters())[2:], "lr": RATE / 3})
        self.layout.before_update(self.model)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.second_optimizer:
            self.second_optimizer.step()
        self.model.zero_grad()
        self.layout.after_update(self.model, step)
        if self.case.scheduler == "plateau":
            ingredients.average([loss := self.loss.detach().float()])
            self.scheduler.step(loss.item())
        elif self.scheduler:
            self.scheduler.step()
        if self.average:
            self.average.update_parameters(self.net)

    def outcome(self):
        """Return this rank's final state by name, so that a failure can say which part differs."""
        optimizer = getattr(self.optimizer, "optim", self.optimizer)
        parameters = list(self.model.parameters())
        states = [sorted(optimizer.state.get(each, {}).items()) for each in parameters]
        return {
            "weights": digest(parameters),
            "buffers": digest(self.net.buffers()),
            "optimizer": digest(value for state in states for _, value in state),
            "rates": [float(group["lr"]) for group in self.optimizer.param_groups],
            "scaler": self.scaler.state_dict(),
            "average": self.average and digest(torch.utils._pytree.tree_leaves(self.average.state_dict())),
            "draws": [torch.rand(()).item(), random.random(), numpy.random.rand()],
        }


def digest(tensors):
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(f"{tensor.dtype} {getattr(tensor, 'placements', '')}".encode() + to_bytes(local(tensor)))
    return total.hexdigest()[:16]


def run_plainly(case):
    """Run the case without rtj."""
    script = Script(case)
    batches, count = loaders.plain_loop(script.data), script.micro_batches or 1
    for step in range(STEPS):
        for index, batch in enumerate(itertools.islice(batches, count), 1):
            waits = index < count and isinstance(script.model, DistributedDataParallel)
            with script.model.no_sync() if waits else contextlib.nullcontext():
                script.backward(step, batch, 1 / count)
        script.update(step)
    return {"outcome": script.outcome()}


def run_with_rtj(case, folder, fault):
    """Run one start, up to `fault` if there is one. Each rank acts as a pod, with a folder for its shared memory."""
    rank = dist.get_rank()
    os.environ[constants.SNAPSHOTS_ENV] = encode(SnapshotConfig(str(folder / f"pod-{rank}"), f"node-{rank}")).decode()
    # Or it would depend on the machine which steps have a snapshot.
    planning.interval_steps, writer._MIN_IDLE_WAIT_SECONDS = lambda *_: 1, 60.0
    script, told = Script(case), {}

    def strike(step, is_after_the_update):
        if fault and (step, is_after_the_update) == (fault.strikes_at, fault.is_after_the_update):
            if fault.source != "storage":
                wait_for(lambda: count_copies(folder, step) == 2 * RANKS, f"the snapshots of step {step}", 20)
            dist.barrier()
            raise Struck

    try:
        with Training(script.state, script.data, path=folder / "checkpoints", interval="1h") as training:
            told["first step"] = told["last step"] = training.step
            accumulates = script.micro_batches is not None
            for item in training.steps(STEPS, global_batch=GLOBAL_BATCH) if accumulates else training.batches(STEPS):
                step = told["last step"] = training.step
                for batch in item if accumulates else [item]:
                    script.backward(step, batch, item.weight if accumulates else 1.0)
                strike(step, False)
                script.update(step)
                strike(step, True)
                if fault and fault.source == "storage" and step + 1 == fault.resumes_at:
                    training.save()
    except Struck:
        return told
    except Exception as error:
        return {**told, "error": f"{type(error).__name__}: {error}"}
    return {**told, "outcome": script.outcome()}


def count_copies(folder, step):
    copies = (snapshot_slots.read_copy(path) for path in folder.glob("pod-*/*/*"))
    return sum(copy.header.snapshot_id.step == step for copy in copies if copy)
