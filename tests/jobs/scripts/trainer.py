"""A small DDP job that a test can watch and steer through its working folder.

It appends what it does to `log`, runs the code in `do-<rank>` once at the start of a step, and trains until `finish`
exists.
"""

import argparse
import os
import random
import signal  # noqa: F401 (for the test's code)
import sys
import time
from datetime import timedelta
from pathlib import Path

WARM = "torch" in sys.modules

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from steering import ATTEMPT, RANK, log_event, run_instruction  # noqa: E402
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset  # noqa: E402

from trainer_sidecar import Training  # noqa: E402


class Lineage:
    """The attempts that this state has passed through. `while_saving` is the test's code, run during each save."""

    def __init__(self):
        self.attempts, self.while_saving = [ATTEMPT], ""

    def state_dict(self):
        exec(self.while_saving)
        return {"attempts": self.attempts}

    def load_state_dict(self, state):
        self.attempts = [*state["attempts"], ATTEMPT]


parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=8)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--timeouts", type=int, nargs="+")
parser.add_argument("--mpi", action="store_true")
options = parser.parse_args()

log_event("start", store=f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}", warm=WARM)
if options.mpi:
    from mpi4py import MPI

    log_event("mpi", total=MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank), host=os.uname().nodename)
torch.set_num_threads(1)
dist.init_process_group("gloo", timeout=timedelta(seconds=options.timeouts[RANK] if options.timeouts else 1800))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(options.width, 1))
optimizer = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.linspace(0, 1, 240 * options.width).view(240, -1))
loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data), num_workers=options.workers)
lineage = Lineage()

with Training(state={"model": model, "optimizer": optimizer, "lineage": lineage}, data=loader) as training:
    log_event("resumed", step=training.step, lineage=lineage.attempts, size=dist.get_world_size())
    for (batch,) in training.batches(steps=10**9):
        run_instruction(globals())
        time.sleep(random.uniform(0.03, 0.09))
        model(batch).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        log_event("step", step=training.step + 1)
        finish = torch.tensor(os.path.exists("finish"))
        dist.broadcast(finish, src=0)
        if finish:
            break

dist.destroy_process_group()
log_event("trained")
if (epilogue := Path(f"epilogue-{RANK}")).exists():
    exec(epilogue.read_text())
