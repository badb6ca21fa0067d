"""A plain DDP script that knows nothing of rtj, and saves and resumes by its own logic."""

import itertools
import os

import torch
import torch.distributed as dist
from marks import end_step, mark_start

mark_start()
dist.init_process_group("gloo")
layer = torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoder(layer, 2))
optimizer = torch.optim.AdamW(model.parameters())

resumed = 0
if os.path.exists("saved.pt"):
    weights, moments, resumed = torch.load("saved.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)

for step in itertools.count(resumed):
    batch = torch.randn(12, 64, 64)
    torch.nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 9 and dist.get_rank() == 0:
        torch.save((model.state_dict(), optimizer.state_dict(), step + 1), "saving.pt")
        os.replace("saving.pt", "saved.pt")
    end_step(step, resumed)
