"""A DDP job with a constant global batch, which logs its samples and trains until `finish` exists."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from trainer_sidecar import Training

SAMPLES, GLOBAL_BATCH = 80, 16


def experiment():
    torch.manual_seed(0)
    data = TensorDataset(torch.arange(SAMPLES), torch.randn(SAMPLES, 8), torch.randn(SAMPLES, 1))
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    return data, net, torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.5)


def weights_after(steps):
    """Plain torch, in one process, with whole batches."""
    data, net, optimizer = experiment()
    sampler = DistributedSampler(data, 1, 0)
    for step in range(steps):
        epoch, start = divmod(step * GLOBAL_BATCH, SAMPLES)
        sampler.set_epoch(epoch)
        _, x, y = data[list(sampler)[start : start + GLOBAL_BATCH]]
        nn.functional.mse_loss(net(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(net.parameters()).tolist()


def main():
    from steering import log_event

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    data, net, optimizer = experiment()
    model = nn.parallel.DistributedDataParallel(net)
    loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data))
    with Training({"model": model, "optimizer": optimizer}, loader) as training:
        log_event("resumed", size=dist.get_world_size())
        for micro_batches in training.steps(10**9, global_batch=GLOBAL_BATCH):
            samples = []
            for indices, x, y in micro_batches:
                (nn.functional.mse_loss(model(x), y) / len(micro_batches)).backward()
                samples += indices.tolist()
            optimizer.step()
            optimizer.zero_grad()
            log_event("step", step=training.step + 1, samples=samples)
            time.sleep(0.1)
            finish = torch.tensor(os.path.exists("finish"))
            dist.broadcast(finish, src=0)
            if finish:
                break
    log_event("trained", weights=nn.utils.parameters_to_vector(net.parameters()).tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
