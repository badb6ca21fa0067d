"""A DDP job whose sections take as long as a test says.

`factors` holds a Python expression of `RANK`, `step` and `section`. The work is many short sleeps: a slowed node
stretches them, and a busy machine hardly does.
"""

import time
from pathlib import Path

import torch
import torch.distributed as dist
from steering import RANK, log_event, run_instruction

from trainer_sidecar import Training


def work(section):
    factor = eval(Path("factors").read_text(), {"RANK": RANK, "step": training.step, "section": section})
    for _ in range(10):
        time.sleep(0.002 * factor)


class Work(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        work("forward")
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        work("backward")
        return gradient


class Model(torch.nn.Linear):
    def forward(self, batch):
        return Work.apply(super().forward(batch))


torch.set_num_threads(1)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(Model(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with Training(state={"model": model, "optimizer": optimizer}) as training:
    for _ in training.batches(steps=10**9):
        run_instruction(globals())
        work("data")
        model(torch.ones(2, 8)).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        log_event("step", step=training.step + 1, report=training.scores and training.scores.number)
        finish = torch.tensor(Path("finish").exists())
        dist.broadcast(finish, src=0)
        if finish:
            break
