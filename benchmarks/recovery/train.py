"""The GPT example, as every way runs it. It logs when each part of a start ends, and kills itself when told to."""

import os
import signal
import sys
import time


def mark(event):
    with open("marks", "a") as marks:
        marks.write(f"{time.time()} {os.environ['RANK']} {event}\n")


mark("started")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.utils.data import DataLoader, DistributedSampler  # noqa: E402

sys.path.append("/examples")
from gpt.train import BATCH_SIZE, GPT, passages  # noqa: E402

from trainer_sidecar import Training  # noqa: E402

time.sleep(float(sys.argv[1]))
mark("imported")
dist.init_process_group("gloo")
mark("joined")
model = torch.nn.parallel.DistributedDataParallel(GPT())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
dataset = passages()
loader = DataLoader(dataset, batch_size=BATCH_SIZE, sampler=DistributedSampler(dataset))
mark("built")

# Launchers end the survivors with SIGTERM, and a handler for it would slow them down.
state = {"model": model, "optimizer": optimizer}
with Training(state, loader, path="checkpoints", interval="1s", stop_signal="SIGUSR1") as training:
    mark("restored")
    resumed = training.step
    for (tokens,) in training.batches(steps=10**9):
        logits = model(tokens[:, :-1])
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if training.step == resumed:
            mark("stepped")
        if training.step == resumed + 30:
            mark("settled")
        if os.path.exists(order := f"kill-{dist.get_rank()}"):
            os.unlink(order)
            mark("killed")
            os.kill(os.getpid(), signal.SIGKILL)
