"""Trains with `Training`. Arguments: the model's (see work.py), the save interval, and gloo's timeout in seconds."""

import sys
from datetime import timedelta

import torch.distributed as dist
import work
from marks import PODS, end_step, mark_start

from trainer_sidecar import Training


def train(ping=lambda: None):
    mark_start()
    dist.init_process_group("gloo")
    model, optimizer, loader = work.build()
    with Training({"model": model, "optimizer": optimizer}, loader, path="checkpoints", interval=sys.argv[4]) as run:
        resumed, share = run.step, dist.get_world_size() / PODS
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=float(sys.argv[5])))
        for (tokens,) in run.batches(steps=10**9):
            work.learn(model, optimizer, tokens)
            end_step(run.step, resumed, share)
            ping()


if __name__ == "__main__":
    train()
