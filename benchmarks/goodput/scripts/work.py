"""The GPT example's model, data and step. Every script's first arguments are the width, layers and batch size."""

import sys

import torch
from torch.utils.data import DataLoader, DistributedSampler

sys.path.append("/examples")
from gpt import train as gpt

gpt.WIDTH, gpt.LAYERS, _BATCH_SIZE = map(int, sys.argv[1:4])


def build(wrap=torch.nn.parallel.DistributedDataParallel, **place):
    model, dataset = wrap(gpt.GPT()), gpt.passages()
    loader = DataLoader(dataset, _BATCH_SIZE, sampler=DistributedSampler(dataset, **place), drop_last=True)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3), loader


def for_ever(loader):
    while True:
        yield from loader


def learn(model, optimizer, tokens):
    optimizer.zero_grad()
    logits = model(tokens[:, :-1])
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()
