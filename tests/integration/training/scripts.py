"""A training script that uses every kind of state, and ways to disturb it."""

import hashlib
import os
import random
import signal

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from trainer_sidecar import Training
from trainer_sidecar.checkpoint.state_dicts import tensors_in, to_bytes

SAMPLES = 60


class Noisy(Dataset):
    """Augments with all three global generators."""

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index, torch.randn(8) + index / SAMPLES + random.random() + numpy.random.rand()


class History:
    """State that grows, and differs from rank to rank."""

    def __init__(self):
        self.samples, self.losses = [], torch.zeros(0)

    def state_dict(self):
        return {"samples": self.samples, "losses": self.losses}

    def load_state_dict(self, state):
        self.samples, self.losses = state["samples"], state["losses"]


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.last = nn.Linear(width, 1)  # defined out of order, so that gradients don't arrive in reverse
        self.first = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2))
        self.middle = nn.Linear(width, width)

    def forward(self, x):
        return self.last(self.middle(self.first(x)).tanh())


def digest(*states):
    total = hashlib.sha256()
    for _, tensor in tensors_in(states):
        total.update(to_bytes(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor))
    return total.hexdigest()


def train(
    path,
    steps,
    during_step=None,
    before=None,
    width=33,
    parallel="ddp",
    workers=0,
    device="cpu",
    ddp_options=None,
    **options,
):
    rank = dist.get_rank()
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(rank)
    if parallel == "hsdp":  # nothing else makes its replicas equal
        torch.manual_seed(0)
    net = Net(width).to(device)
    if parallel == "fsdp":
        model = fully_shard(net, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    elif parallel == "hsdp":
        mesh = init_device_mesh(device, (2, dist.get_world_size() // 2), mesh_dim_names=("replicate", "shard"))
        model = fully_shard(net, mesh=mesh)
    elif parallel == "fsdp1":
        model = FullyShardedDataParallel(net, device_id=next(net.parameters()).device)
    else:
        model = DistributedDataParallel(net, **(ddp_options or {}))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
    scaler = torch.amp.GradScaler(device, growth_interval=2, enabled="sdp" not in parallel)
    history = History()
    loader = DataLoader(Noisy(), batch_size=4, sampler=DistributedSampler(Noisy()), num_workers=workers)
    state = {"model": net if parallel == "inner" else model, "optimizer": optimizer}
    state |= {"schedule": schedule, "scaler": scaler, "history": history}
    if before:
        before()
    with Training(state, loader, path=path, **{"interval": "1h", **options}) as training:
        first_step, known_samples = training.step, len(history.samples)
        for indices, x in training.batches(steps):
            loss = model(x.to(device)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
            history.samples += indices.tolist()
            history.losses = torch.cat([history.losses, loss.detach().cpu()[None]])
            if during_step:
                during_step(training)
    return {
        "first_step": first_step,
        "new_samples": history.samples[known_samples:],
        "weights": digest(dict(net.named_parameters()), optimizer.state_dict()["state"]),
        "everything": [digest(net.state_dict(), history.losses), history.samples, scaler.state_dict(), random.random()],
    }


def signal_at(step, rank, training, number=signal.SIGTERM):
    """Send a rank a signal in the given step, counted from 1."""
    if training.step + 1 == step and dist.get_rank() == rank:
        os.kill(os.getpid(), number)


def save_every_step(training):
    training.save()


def checkpoints_in(path):
    return sorted(child.name for child in path.glob("epoch-*"))


def contents_of(path):
    return {str(file): file.read_bytes() for file in path.rglob("*") if file.is_file()}
