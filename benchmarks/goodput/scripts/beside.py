"""Each rank shares a core with the same rank of another job, so that both jobs meet the machine at the same speed.

After the model's arguments comes `plain` or `rtj`. Each rank logs the time and its CPU seconds after each step.
"""

import os
import sys
import time

import torch.distributed as dist
import work

core = sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]
for thread in os.listdir("/proc/self/task"):
    os.sched_setaffinity(int(thread), {core})

dist.init_process_group("gloo")
model, optimizer, loader = work.build()


def train(batches):
    with open(f"times-{dist.get_rank()}", "w", buffering=1) as log:
        for (tokens,) in batches:
            work.learn(model, optimizer, tokens)
            log.write(f"{time.time()} {time.process_time()}\n")


if sys.argv[4] == "plain":
    train(work.for_ever(loader))
else:
    from trainer_sidecar import Training

    with Training({"model": model, "optimizer": optimizer}, loader, path="checkpoints") as run:
        train(run.batches(steps=10**9))
