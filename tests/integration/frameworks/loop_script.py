"""A plain loop on `Training`, with the same data and steps as the frameworks' scripts."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from tests.integration.frameworks.scenario import SAMPLES, Scenario, digest, samples
from trainer_sidecar import Training
from trainer_sidecar.checkpoint.saving import Save


def train(folder, events=(), steps=8, width=4, options=()):
    scenario, size = Scenario(folder, events), int(os.environ.get("WORLD_SIZE", 1))
    write = Save.write

    def watched_write(save):
        scenario.reach("save")
        return write(save)

    Save.write = watched_write
    torch.manual_seed(0)
    model = scenario.model = nn.Sequential(nn.Embedding(SAMPLES, width), nn.Dropout(0.5), nn.Linear(width, 2))
    if size > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    loader = DataLoader(samples(), batch_size=2, sampler=DistributedSampler(samples(), size, scenario.rank))
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    options = {"path": scenario.folder / "checkpoints", "interval": "1h", **dict(options)}
    with Training(state, loader, **options) as training:
        scenario.reach("start")
        for micro_batches in training.steps(steps, global_batch=4 * size):
            for batch in micro_batches:
                scenario.note("batch", [training.step, batch.tolist()])
                (model(batch).square().mean() * micro_batches.weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    scenario.note("finished")
    return digest(model)
