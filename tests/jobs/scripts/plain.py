"""A DDP script that knows nothing of rtj, and trains for ever."""

import itertools
import time

import torch
import torch.distributed as dist
from steering import log_event, run_instruction

torch.set_num_threads(1)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in itertools.count(1):
    run_instruction(globals())
    time.sleep(0.1)
    model(torch.ones(2, 8)).pow(2).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    log_event("step", step=step)
