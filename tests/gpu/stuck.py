"""A small job, in which something happens to the last rank after ten steps. On CPUs a stuck GPU is a sleep."""

import os
import sys
import threading
import time
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

CASE = sys.argv[1]
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
FOR_EVER = 10**13  # cycles
A_SECOND = 2 * 10**9  # or a little more


def plain_step(cycles=0):
    if ON_GPU:
        torch.cuda._sleep(cycles)
    else:
        time.sleep(cycles / A_SECOND)
    if CASE == "item":  # before any collective is queued
        x[0, 0].item()
    if CASE == "compiled":  # enough launches to fill the queue within the step
        for _ in range(3000 if ON_GPU else 1):
            squash(x)
    model(x).sum().backward()
    if CASE in ("graph", "ahead") and RANKS > 1:
        dist.all_reduce(model.weight.grad)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def capture(cycles):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        plain_step()
    with torch.cuda.graph(graph, stream=side):
        plain_step(cycles)
    return graph.replay


def compute_with_a_receive_open(seconds):
    if RANK == 0:
        receiving, end = dist.irecv(torch.ones(1, device=DEVICE), 1), time.monotonic() + seconds
        while time.monotonic() < end:
            sum(range(10**6))
    dist.all_reduce(ones := torch.ones(1, device=DEVICE))
    ones.item()
    if RANK == 0:
        receiving.wait()
    else:
        dist.send(ones, 0)


if ON_GPU:
    torch.cuda.set_device(DEVICE)
dist.init_process_group("nccl" if ON_GPU else "gloo")
model, x = nn.Linear(64, 64, device=DEVICE), torch.ones(8, 64, device=DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
if CASE not in ("graph", "ahead"):
    model = nn.parallel.DistributedDataParallel(model)
if CASE == "compiled":
    squash = torch.compile(lambda x: x.tanh() + 1, backend="inductor" if ON_GPU else "eager")
if CASE == "receive":  # NCCL connects two ranks only when both are there
    (dist.send if RANK else dist.recv)(x, 1 - RANK)
make_step = capture if ON_GPU and CASE in ("graph", "ahead") else lambda cycles: partial(plain_step, cycles)
step, slow_step = make_step(0), make_step(A_SECOND if CASE == "ahead" else FOR_EVER)

for _ in range(10):
    step()
x[0, 0].item()
while CASE == "steady":
    step()
    time.sleep(0.05)
if CASE == "receive":
    compute_with_a_receive_open(int(sys.argv[2]))
elif CASE == "ahead":
    for _ in range(int(sys.argv[2])):
        slow_step()
elif RANK == RANKS - 1:
    print(f"stuck since {time.time()}", flush=True)
    threading.Event().wait() if CASE == "deadlock" else slow_step()
else:
    step()
if CASE == "compiled":
    step()
x[0, 0].item()
dist.barrier()
dist.destroy_process_group()
