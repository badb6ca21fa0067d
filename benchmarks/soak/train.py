"""The soak's training script. It logs to its working folder, and finds there the faults that it is to act out."""

import argparse
import json
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from trainer_sidecar import Training

POD = os.uname().nodename
# rtj gives a rank that stands still in an attempt's first steps half an hour.
SETTLED_STEPS = 10


class Pace(nn.Module):
    """Takes time but hardly any CPU. A slow node stretches many short sleeps, as it would work, but not a long one."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.naps = round(seconds / 0.004)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        for _ in range(self.naps):
            time.sleep(0.004)
        return batch


def log_event(event: str, **details: object) -> None:
    entry = {"event": event, "time": time.time(), "pod": POD, "rank": dist.get_rank(), **details}
    with open("log", "a") as log:
        log.write(json.dumps(entry | {"attempt": os.environ.get("RTJ_ATTEMPT")}) + "\n")


def touch_heartbeat() -> None:
    Path(f"heartbeat@{POD}@{os.environ['NODE']}").touch()


def run_instruction(step: int) -> None:
    for order in Path().glob(f"order@{POD}@*"):
        try:
            order.unlink()  # the soak withdraws it by unlinking too, so only one of the two succeeds
        except FileNotFoundError:
            continue
        kind = order.name.rpartition("@")[2]
        log_event(kind, step=step)
        if kind == "rank-error":
            raise ValueError("ordered by the soak")
        if kind == "rank-hang":
            with (lock := threading.Lock()):
                lock.acquire()
        signals = {"rank-kill": signal.SIGKILL, "rank-signal": signal.SIGTERM, "rank-freeze": signal.SIGSTOP}
        os.kill(os.getpid(), signals[kind])


def main(steps: int, pace: float, elastic: bool) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    if elastic:
        torch.set_default_dtype(torch.float64)  # or rounding alone would outgrow the tolerance in so many steps
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(500, 8), torch.randn(500, 1))
    # Dropout shows a wrong random state, but depends on the size.
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0 if elastic else 0.1), nn.Linear(8, 1), Pace(pace))
    model = nn.parallel.DistributedDataParallel(net)
    # It learns too slowly to converge, which would wipe out the trace of a wrong step.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.5)
    loader = DataLoader(data, batch_size=6, sampler=DistributedSampler(data))
    torch.manual_seed(dist.get_rank())

    began = time.time()
    with Training({"model": model, "optimizer": optimizer}, loader) as training:
        log_event("resumed", began=began, step=training.step, size=dist.get_world_size())
        for done, work in enumerate(training.steps(steps, global_batch=12) if elastic else training.batches(steps)):
            if done >= SETTLED_STEPS:
                touch_heartbeat()
                run_instruction(training.step)
            for x, y in work if elastic else [work]:
                (nn.functional.mse_loss(model(x), y) * (work.weight if elastic else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    log_event("trained", weights=nn.utils.parameters_to_vector(net.parameters()).tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--pace", type=float, required=True, help="seconds that a step sleeps")
    parser.add_argument("--elastic", action="store_true")
    main(**vars(parser.parse_args()))
