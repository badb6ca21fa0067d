"""What rtj's callback and timing add to a step: `python -m benchmarks.stragglers.overhead`.

One rank trains a deep, narrow transformer, with torch's fake backend in place of its peers, so that no wait blurs the
figure. Steps with all of rtj in place take turns with steps that have all of it taken out, since two processes differ
by more than what is looked for. The figure is the CPU time of the training thread.
"""

import argparse
import contextlib
import gc
import itertools
import multiprocessing
import os
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as optimizers
from torch.testing._internal.distributed.fake_pg import FakeStore

from trainer_sidecar import Training
from trainer_sidecar.protocol import constants
from trainer_sidecar.telemetry import patches
from trainer_sidecar.telemetry.rank import telemetry
from trainer_sidecar.telemetry.sections import timer

RANKS = 8
LAYERS = 24
WIDTH = 8
LEAN = "FSDP2, lean"  # as many collectives as the transformer has, in a step that is shorter and varies less
PATIENCE = {"DDP": 1, "FSDP2": 4, LEAN: 1}
TRIMMED = 0.1  # of the turns, at each end


class Switch:
    """Installs rtj's hooks as a rank's start-up does, and can take them out for a while."""

    def __init__(self) -> None:
        self._patches: list[tuple[object, str, object, object]] = []
        vars(patches)["setattr"] = self._note_patch
        telemetry.install_hooks()

    def _note_patch(self, owner: object, name: str, wrapper: object) -> None:
        self._patches.append((owner, name, vars(owner).get(name) or getattr(owner, name), wrapper))
        setattr(owner, name, wrapper)

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        is_excluded = timer.begin_excluded()  # or steps would seem longer, and more of them be timed
        tables = [
            optimizers._global_optimizer_pre_hooks,
            optimizers._global_optimizer_post_hooks,
            nn.modules.module._global_forward_pre_hooks,
        ]
        hooks = [dict(table) for table in tables]
        for table in tables:
            table.clear()
        for owner, name, original, _ in reversed(self._patches):
            setattr(owner, name, original)
        yield
        for owner, name, _, wrapper in self._patches:
            setattr(owner, name, wrapper)
        for table, own in zip(tables, hooks, strict=True):
            table.update(own)
        if is_excluded:
            timer.end_excluded()


class Later:
    """Holds the optimizer, which can be made only after `Training` is entered."""

    optimizer: torch.optim.Optimizer | None = None

    def state_dict(self) -> dict[str, object]:
        return self.optimizer.state_dict() if self.optimizer else {}

    def load_state_dict(self, state: dict[str, object]) -> None:
        if self.optimizer:
            self.optimizer.load_state_dict(state)


def make_model() -> nn.Sequential:
    return nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 1, WIDTH, dropout=0.0) for _ in range(LAYERS)))


def make_lean_model() -> nn.Sequential:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def wrap(model: nn.Sequential, parallelism: str) -> nn.Module:
    if parallelism == "DDP":
        wrapped = DistributedDataParallel(model)
        wrapped.register_comm_hook(None, noop_hook)  # the fake backend returns no buckets
        return wrapped
    for part in (*model, model):
        fully_shard(part)
    return model


def seconds_of(step: Callable[[], None]) -> float:
    gc.collect()
    began = time.thread_time()
    step()
    return time.thread_time() - began


def take_turns(folder: str, parallelism: str, script: str, seconds: float) -> list[tuple[float, float]]:
    """Return a step's seconds with rtj and without, for each turn."""
    os.environ[constants.TELEMETRY_FILE_ENV] = f"{folder}/0"
    torch.set_num_threads(1)
    switch, later = Switch(), Later()
    with contextlib.ExitStack() as stack:
        batches: Iterator[object] = itertools.count()
        if script == "Training":  # before the group exists, whose other ranks would never answer
            training = Training({"optimizer": later}, path=f"{folder}/{parallelism}", interval="1h")
            batches = stack.enter_context(training).batches(10**9)
            next(batches)
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
        model = wrap(make_lean_model() if parallelism == LEAN else make_model(), parallelism)
        optimizer = later.optimizer = torch.optim.SGD(model.parameters(), lr=0.0, foreach=True)
        batch = torch.ones(1, 1, WIDTH)

        def step() -> None:
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        def step_with_rtj() -> None:
            next(batches)
            step()

        for _ in range(5):
            step_with_rtj()
        gc.freeze()
        gc.disable()  # a collection would fall on one side, and cost more than what is looked for
        pairs: list[tuple[float, float]] = []
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline or len(pairs) < 2:
            with_rtj = seconds_of(step_with_rtj)
            with switch.off():
                pairs.append((with_rtj, seconds_of(step)))
        return pairs


def trimmed_mean(values: list[float]) -> tuple[float, float]:
    """Return it with half the width of its 95% confidence interval."""
    cut = int(TRIMMED * len(values))
    kept = sorted(values)[cut : len(values) - cut]
    spread = statistics.stdev([kept[0]] * cut + kept + [kept[-1]] * cut)
    return statistics.fmean(kept), 1.96 * spread * len(values) ** 0.5 / len(kept)


def measure(folder: str, parallelism: str, script: str, seconds: float) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as rank:
        pairs = rank.submit(take_turns, folder, parallelism, script, seconds).result()
    differences = [with_rtj - without for with_rtj, without in pairs]
    added, margin = trimmed_mean(differences)
    step = statistics.median(without for _, without in pairs)
    figures = f"{step * 1e3:.0f} ms | {added * 1e6:.0f} ± {margin * 1e6:.0f} µs | {added / 0.1:.2%}"
    return f"| {parallelism} | {script} | {len(pairs)} | {figures} |"


def listen_as_the_supervisor(path: str) -> None:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()

    def drain(connection: socket.socket) -> None:
        while connection.recv(65536):
            pass

    def accept() -> None:
        while True:
            threading.Thread(target=drain, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    os.environ.update({constants.SUPERVISOR_SOCKET_ENV: path, constants.ATTEMPT_ENV: "1"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="for a row of DDP; more give a narrower interval")
    parser.add_argument("--models", nargs="+", choices=PATIENCE, default=list(PATIENCE))
    options = parser.parse_args()
    with torch.device("meta"):
        model = make_model()
    print(f"{len(list(model.modules()))} modules, {len(list(model.parameters()))} parameter tensors\n")
    print("| Model | Script | Turns | A step | Added by rtj | Of a 100 ms step |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        listen_as_the_supervisor(f"{folder}/supervisor")
        for parallelism in options.models:
            for script in ("plain", "Training"):
                print(measure(folder, parallelism, script, PATIENCE[parallelism] * options.seconds), flush=True)


if __name__ == "__main__":
    main()
