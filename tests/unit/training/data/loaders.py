"""Data of many kinds, for the tests of exact resuming. Each batch is a tensor of numbers that show its random draws."""

import random

import numpy.random
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    get_worker_info,
)

SAMPLES = 7


class Noisy(Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.loaded.append(index)
        return index + (torch.rand(()).item() + random.random() + numpy.random.rand()) / 3


class Jitter:
    """A transform with generators of its own, of which one is made on first use."""

    def __init__(self):
        self.numpy, self.python, self.late = numpy.random.default_rng(3), random.Random(4), None

    def __call__(self, value):
        self.late = self.late or torch.Generator().manual_seed(5)
        return value + (self.numpy.random() + self.python.random() + torch.rand((), generator=self.late).item()) / 3


class Transformed(Noisy):
    def __init__(self):
        self.transforms, self.epoch, self.offset = [Jitter()], 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.transforms[0](index) + self.epoch / 8 + self.offset


def set_up_worker(worker):
    random.seed(worker)
    get_worker_info().dataset.offset = worker / 16


class Stream(IterableDataset):
    def __iter__(self):
        yield from torch.randperm(SAMPLES).tolist()


class Buffered(IterableDataset):
    """Draws its order from the global generators, which the steps use too."""

    def __iter__(self):
        rows = list(range(SAMPLES))
        while rows:
            yield rows.pop((torch.randint(99, ()).item() + random.randrange(99)) % len(rows))


class Shards(IterableDataset):
    """Carries a counter and an order from epoch to epoch."""

    def __init__(self):
        self.files, self.passes = [str(each) for each in range(SAMPLES)], 0

    def __iter__(self):
        seed = worker.seed if (worker := get_worker_info()) else 0
        random.Random(seed + self.passes).shuffle(self.files)
        yield from (int(name) + random.random() for name in self.files)
        self.passes += 1


class Resumable(IterableDataset):
    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < SAMPLES:
            self.at += 1
            yield self.at
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class BufferShuffledExamplesIterable(Resumable):
    """Mimics the class in `datasets`, whose state is its source's, without the rows in the buffer."""

    def __iter__(self):
        buffer, choices = [], random.Random(1)
        for row in super().__iter__():
            buffer.append(row)
            if len(buffer) == 4:
                yield buffer.pop(choices.randrange(4))
        yield from buffer


class Choosing(Sampler):
    def __iter__(self):
        return (torch.randint(SAMPLES, ()).item() for _ in range(SAMPLES))


class Buckets(Sampler):
    """Shuffles as soon as it is asked for an iterator, and in place."""

    def __init__(self):
        self.order = numpy.arange(SAMPLES)

    def __iter__(self):
        numpy.random.shuffle(self.order)
        return iter([self.order[start : start + 2].tolist() for start in range(0, SAMPLES, 2)])


class Counting(Sampler):
    """Saves its own position, as torchdata's StatefulDistributedSampler does."""

    def __init__(self):
        self.yielded, self.start = 0, None

    def __iter__(self):
        self.yielded, self.start = self.start or 0, None
        for index in range(self.yielded, SAMPLES):
            self.yielded += 1
            yield index

    def state_dict(self):
        return {"yielded": self.yielded}

    def load_state_dict(self, state):
        self.start = state["yielded"]


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        batches = iter(self.loader)
        ahead = next(batches)
        for batch in batches:
            yield ahead
            ahead = batch
        yield ahead


class Endless(DataLoader):
    """Keeps one iterator across epochs, as timm's MultiEpochsDataLoader does."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.iterator = super().__iter__()

    def __iter__(self):
        return (next(self.iterator) for _ in range(len(self)))


def forever(loader):
    while True:
        yield from loader


def seeded():
    return torch.Generator().manual_seed(5)


def prepared(loader, replicas=2, rank=1, **options):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, num_processes=replicas, process_index=rank, **options)


def distributed(replicas=2, rank=1):
    return DistributedSampler(range(SAMPLES), replicas, rank)


PERSISTENT = {"num_workers": 2, "persistent_workers": True}

LOADERS = {
    "in order": lambda: DataLoader(Noisy(), 2),
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "unbatched": lambda: DataLoader(Noisy(), None, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 2, shuffle=True, generator=seeded()),
    "batch sampler": lambda: DataLoader(Noisy(), batch_sampler=BatchSampler(RandomSampler(range(SAMPLES)), 3, True)),
    "distributed": lambda: DataLoader(Noisy(), 3, sampler=distributed()),
    "transform": lambda: DataLoader(Transformed(), 2, shuffle=True),
    "choosing sampler": lambda: DataLoader(Noisy(), 2, sampler=Choosing()),
    "buckets": lambda: DataLoader(Noisy(), batch_sampler=Buckets()),
    "sampler in state": lambda: DataLoader(Noisy(), 2, sampler=Counting()),
    "stream": lambda: DataLoader(Stream(), 2),
    "buffered stream": lambda: DataLoader(Buffered(), 2),
    "shards": lambda: DataLoader(Shards(), 2),
    "stream in state": lambda: DataLoader(Resumable(), 1),
    "lossy stream in state": lambda: DataLoader(BufferShuffledExamplesIterable(), 2),
    "wrapped stream in state": lambda: Prefetcher(DataLoader(Resumable(), 2)),
    "wrapped": lambda: Prefetcher(DataLoader(Noisy(), 1, sampler=distributed())),
    "accelerate": lambda: prepared(DataLoader(Noisy(), 1, shuffle=True)),
    "generator": lambda: forever(DataLoader(Noisy(), 2, shuffle=True, generator=seeded())),
    "list": lambda: [1, 2, 3],
}
WITH_WORKERS = {
    "workers": lambda: DataLoader(Noisy(), 2, shuffle=True, num_workers=2, worker_init_fn=set_up_worker),
    "persistent workers": lambda: DataLoader(
        Transformed(), 2, shuffle=True, worker_init_fn=set_up_worker, **PERSISTENT
    ),
    "choosing for workers": lambda: DataLoader(Noisy(), 2, sampler=Choosing(), num_workers=1, prefetch_factor=1),
    "buckets for workers": lambda: DataLoader(Noisy(), batch_sampler=Buckets(), **PERSISTENT),
    "stream in workers": lambda: DataLoader(Stream(), 4, num_workers=2),
    "shards in persistent workers": lambda: DataLoader(Shards(), 3, drop_last=True, **PERSISTENT),
    "wrapped persistent workers": lambda: Prefetcher(DataLoader(Noisy(), 2, shuffle=True, **PERSISTENT)),
    "accelerate's workers": lambda: prepared(DataLoader(Noisy(), 1, shuffle=True, **PERSISTENT)),
}


def holders_in(data):
    """Return the parts of `data` that a script would put in `state`."""
    loader = getattr(data, "loader", data)
    found = (getattr(loader, "sampler", None), getattr(loader, "dataset", None))
    return [each for each in found if hasattr(each, "load_state_dict")]


def plain_loop(data):
    """The batches of a script without rtj."""
    loader = getattr(data, "loader", data)
    for epoch in range(10**6):
        for part in (getattr(loader, "sampler", None), getattr(loader, "dataset", None)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        yield from data
