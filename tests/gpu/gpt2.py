"""Hugging Face's GPT-2, trained from scratch on the help texts that come with Python. The tests and benchmarks run it.

Each rank notes what it does in FOLDER/journal-RANK, and acts out the fault that is named in FOLDER/fault-RANK. An
attempt that finds FOLDER/finish as it starts ends training a few steps later.
"""

# ruff: noqa: E402
import threading
import time

STARTED = time.time()

import argparse
import contextlib
import hashlib
import itertools
import json
import os
import re
import signal
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel

RANK = int(os.environ["RANK"])
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")  # all ranks share the one GPU
SMALL = {"vocab_size": 512, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 0}
LOG_EVERY = 4  # steps. In between, the host runs ahead of the device
LAST_STEPS = 4


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=10**9)
    parser.add_argument("--parallel", choices=["ddp", "fsdp2"], default="ddp")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--batch", type=int, default=4, help="sequences of a rank in one pass")
    parser.add_argument("--passes", type=int, default=1, help="forward and backward passes in a step")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--plain", action="store_true", help="use nothing of rtj's")
    parser.add_argument("--save-at", type=int, help="with --plain, the step after which to save")
    return parser.parse_args()


def note(event, **fields):
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
    with (arguments.folder / f"journal-{RANK}").open("a") as journal:
        journal.write(json.dumps({"attempt": attempt, "event": event, "time": time.time(), **fields}) + "\n")


def passages(config):
    """A token is a word or a sign, numbered by how common it is."""
    words = re.findall(r"\w+|\S", " ".join(topics[name] for name in sorted(topics)))
    numbers = {word: number for number, (word, _) in enumerate(Counter(words).most_common(config.vocab_size - 1), 1)}
    tokens = torch.tensor([numbers.get(word, 0) for word in words])
    return TensorDataset(tokens.unfold(0, config.n_positions + 1, config.n_positions // 64 or 1))


def build_model(config):
    with DEVICE:
        model = GPT2LMHeadModel(config)
    if arguments.compile:
        for block in model.transformer.h:
            block.compile(fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    if arguments.parallel == "ddp":
        return DistributedDataParallel(model)
    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for part in (*model.transformer.h, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


def act_out_fault():
    request = arguments.folder / f"fault-{RANK}"
    if not request.exists():
        return
    fault = request.read_text()
    request.unlink()
    note("fault", fault=fault)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "illegal-access" and ON_GPU:
        wild = torch._C._construct_storage_from_data_pointer(1 << 20, DEVICE, 4096)
        torch.empty(0, device=DEVICE).set_(wild).add_(1)
    elif fault == "illegal-access":
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
    elif fault == "stuck" and ON_GPU:
        torch.cuda._sleep(10**13)
    elif fault == "stuck":
        with (lock := threading.Lock()):
            lock.acquire()


def train_step(step, tokens, first_step):
    for index, part in enumerate(tokens.to(DEVICE, non_blocking=True).chunk(arguments.passes), 1):
        holds_back = arguments.parallel == "ddp" and index < arguments.passes
        with model.no_sync() if holds_back else contextlib.nullcontext():
            with torch.autocast(DEVICE.type, torch.bfloat16):
                logits = model(part[:, :-1]).logits
                loss = F.cross_entropy(logits.flatten(0, 1), part[:, 1:].flatten())
            del logits
            act_out_fault()
            (loss / arguments.passes).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    step_ends.append(torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if ON_GPU else time.time())
    if step == first_step or step % LOG_EVERY == 0:
        note("step", step=step, loss=loss.item(), compilations=compilations())


def compilations():
    counters = torch._dynamo.utils.counters
    return {"graphs": counters["stats"]["unique_graphs"], "breaks": sum(counters["graph_break"].values())}


def train_with_rtj():
    from trainer_sidecar import Training

    with Training(state={"model": model, "optimizer": optimizer}, data=loader) as training:
        note("loaded", step=(done := training.step))
        last = done + LAST_STEPS if (arguments.folder / "finish").exists() else arguments.steps
        for (tokens,) in training.batches(last):
            train_step(training.step + 1, tokens, done + 1)
    return last


def train_without_rtj():
    done, checkpoint = 0, arguments.folder / "checkpoint"
    if (checkpoint / ".metadata").exists():
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=checkpoint)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        done = arguments.save_at
    note("loaded", step=done)

    def batches():
        for epoch in itertools.count():
            loader.sampler.set_epoch(epoch)
            yield from loader

    for step, (tokens,) in enumerate(itertools.islice(batches(), done, arguments.steps), done + 1):
        train_step(step, tokens, done + 1)
        if step == arguments.save_at:
            weights, moments = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=checkpoint)
    return arguments.steps


def digest():
    total = hashlib.sha256()
    for parameter in model.parameters():
        whole = parameter.full_tensor() if isinstance(parameter, DTensor) else parameter
        total.update(whole.detach().cpu().numpy().tobytes())
    return total.hexdigest()


arguments = parse_arguments()
note("started", time=STARTED)
note("imported")
if arguments.deterministic:
    torch.use_deterministic_algorithms(True)
if ON_GPU:
    os.environ["NCCL_HOSTID"] = f"rank-{RANK}"
    torch.cuda.set_device(DEVICE)
    torch.zeros(1, device=DEVICE).item()
note("context")
dist.init_process_group("nccl" if ON_GPU else "gloo")
dist.all_reduce(joined := torch.ones(1, device=DEVICE))
note("joined", ranks=int(joined.item()), backend=dist.get_backend())

torch.manual_seed(0)
config = GPT2Config(use_cache=False, eos_token_id=0, **({} if ON_GPU else SMALL))
model = build_model(config)
torch.manual_seed(RANK)  # each rank drops out differently
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4 if ON_GPU else 3e-3, fused=ON_GPU)
dataset = passages(config)
batch_size, sampler = arguments.batch * arguments.passes, DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size, sampler=sampler, drop_last=True, pin_memory=ON_GPU)
note("built", parameters=sum(parameter.numel() for parameter in model.parameters()))

step_ends = []
steps = train_without_rtj() if arguments.plain else train_with_rtj()
weights = digest()
seconds = [one.elapsed_time(other) / 1000 if ON_GPU else other - one for one, other in itertools.pairwise(step_ends)]
note("finished", step=steps, weights=weights, step_seconds=seconds)
dist.destroy_process_group()
if not ON_GPU:
    # The model keeps gloo's threads alive. One that frees the last collective as Python shuts down aborts the process.
    os._exit(0)
