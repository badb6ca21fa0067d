"""The GPT example, as every way runs it. Arguments: extra seconds to start, the save interval, the stop signal."""

import sys
import time

from marks import end_step, mark, mark_start

mark_start()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.utils.data import DataLoader, DistributedSampler  # noqa: E402

sys.path.append("/examples")
from gpt.train import BATCH_SIZE, GPT, passages  # noqa: E402

from trainer_sidecar import Training  # noqa: E402

start_seconds, interval, stop_signal = sys.argv[1:]
time.sleep(float(start_seconds))
mark("imported")
dist.init_process_group("gloo")
mark("joined")
model = torch.nn.parallel.DistributedDataParallel(GPT())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
dataset = passages()
loader = DataLoader(dataset, batch_size=BATCH_SIZE, sampler=DistributedSampler(dataset))
mark("built")

state = {"model": model, "optimizer": optimizer}
with Training(state, loader, path="checkpoints", interval=interval, stop_signal=stop_signal) as training:
    mark("restored")
    resumed = training.step
    for (tokens,) in training.batches(steps=10**9):
        logits = model(tokens[:, :-1])
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        end_step(training.step, resumed)
