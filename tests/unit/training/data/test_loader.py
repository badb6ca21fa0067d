import contextlib
import itertools
import os
import pickle
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tests.unit.training.data import loaders
from tests.unit.training.data.loaders import LOADERS, WITH_WORKERS, holders_in, plain_loop
from tests.unit.training.data.resuming import resumable
from trainer_sidecar.checkpoint.state_dicts import to_bytes
from trainer_sidecar.distributed import safe_pickle
from trainer_sidecar.training import rng
from trainer_sidecar.training.data import sampling
from trainer_sidecar.training.data.sampling import share_of_rest

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*:DeprecationWarning")

STEPS = 11


def as_step(batch):
    return torch.as_tensor(batch).tolist(), torch.rand(()).item(), random.random()  # a step draws numbers too


def take(wrapped, count):
    taken = []
    for _ in range(count):
        taken.append(as_step(wrapped.peek()))
        wrapped.advance()
    return taken


def run(make, saved, count):
    """Resume from `saved` and take `count` steps. Return what each step got, and what is saved after it."""
    rng.seed(1)
    data, warnings = make(), []
    holders = holders_in(data)
    wrapped = resumable(data, restored=holders, warn=lambda *said: warnings.append(said), must_resume=True)
    if saved:
        record, random_state, states = safe_pickle.load_plain_data(saved)
        for holder, state in zip(holders, states, strict=True):
            holder.load_state_dict(state)
        wrapped.restore(record, 1, 1)
        rng.restore(random_state)
    steps, saves = [], []
    for _ in range(count):
        steps += take(wrapped, 1)
        saves.append(pickle.dumps((wrapped.record(), rng.capture(), [each.state_dict() for each in holders]), 5))
    wrapped.close()
    assert not warnings
    return steps, saves


@pytest.mark.parametrize("kind", LOADERS | WITH_WORKERS)
def test_batches_are_those_of_a_plain_loop_however_often_it_is_resumed(kind):
    make = (LOADERS | WITH_WORKERS)[kind]
    rng.seed(1)
    expected = [as_step(batch) for batch in itertools.islice(plain_loop(make()), STEPS)]

    steps, saves = [], [None]
    for count in (1, 3, 1, 4, 2) if kind in WITH_WORKERS else [1] * STEPS:
        taken, saves = run(make, saves[-1], count)
        steps += taken

    assert steps == expected


@pytest.mark.parametrize("kind", [*LOADERS, *(pytest.param(kind, marks=pytest.mark.slow) for kind in WITH_WORKERS)])
def test_resuming_anywhere_gives_the_same_batches(kind):
    make = (LOADERS | WITH_WORKERS)[kind]
    expected, saves = run(make, None, STEPS)
    for step in range(1, STEPS):
        assert run(make, saves[step - 1], STEPS - step)[0] == expected[step:], step


@pytest.mark.parametrize("kind", ["buffered stream", "choosing sampler", "accelerate"])
def test_an_epoch_with_more_draws_than_can_be_recorded_resumes_exactly(kind, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_RECORDS", 1)
    expected, saves = run(LOADERS[kind], None, STEPS)
    assert max(len(safe_pickle.load_plain_data(saved)[0]["draws"]) for saved in saves) == 1
    assert expected[:4] != expected[4:8]
    for step in range(1, STEPS):
        assert run(LOADERS[kind], saves[step - 1], STEPS - step)[0] == expected[step:], step


def test_a_wrapper_that_saves_its_place_keeps_the_epoch_of_its_sampler():
    class Cycle:
        def __init__(self):
            self.loader = DataLoader(range(7), 7, sampler=loaders.distributed(1, 0))

        def __iter__(self):
            return loaders.forever(self.loader)

    first, second = Cycle(), Cycle()
    wrapped = resumable(first, restored=[first])
    take(wrapped, 1)
    second.loader.sampler.set_epoch(3)  # as its `load_state_dict` would
    resumable(second, wrapped.position, restored=[second]).peek()
    assert second.loader.sampler.epoch == 3


def test_a_generator_that_the_steps_share_with_the_loader_comes_back_as_saved():
    before, after = LOADERS["own generator"](), LOADERS["own generator"]()
    first, second = resumable(before), resumable(after)
    take(first, 1)
    torch.rand(3, generator=before.generator)
    second.restore(first.record(), 1, 1)
    second.peek()
    assert torch.equal(after.generator.get_state(), before.generator.get_state())


def test_ranks_with_one_seed_and_one_place_in_the_sampler_draw_alike_in_their_workers():
    def batches_of(rank):
        rng.seed(1)
        data = DataLoader(loaders.Noisy(), 4, sampler=loaders.distributed(1, 0), num_workers=1)
        with contextlib.closing(resumable(data, None, rank)) as wrapped:
            return take(wrapped, 2)

    assert batches_of(0) == batches_of(1)


def test_new_ranks_get_new_streams_that_are_equal_where_the_saved_ones_were():
    def draw(rank, saved_seed):
        rng.seed(saved_seed)
        rng.resume(rng.capture(), 5, rank, 2, None)
        return torch.rand(()).item()

    assert draw(2, 1) == draw(3, 1)
    assert len({draw(0, 1), draw(2, 1), draw(3, 2), draw(4, 1)}) == 4


def test_batches_come_in_order_and_the_scripts_loader_is_left_as_it_was():
    inner = DataLoader(range(4), 2, num_workers=1, in_order=False)
    wrapped = resumable(loaders.Prefetcher(inner))
    wrapped.peek()
    assert inner.in_order
    wrapped.close()
    assert (inner.in_order, inner.worker_init_fn) == (False, None)


def test_a_loader_that_keeps_its_iterator_is_refused_only_where_it_would_be_resumed():
    assert resumable(loaders.Endless(range(4), 2)).peek().tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"Endless keeps one iterator.*persistent_workers=True"):
        resumable(loaders.Endless(range(4), 2), must_resume=True)


def test_a_stream_that_never_has_the_same_order_gets_a_warning():
    class Unseeded(IterableDataset):
        def __iter__(self):
            return iter([os.urandom(8).hex()] * 3)

    first, reasons = resumable(Unseeded()), []
    first.peek(), first.advance()
    resumable(Unseeded(), first.position, warn=lambda reason, _: reasons.append(reason)).peek()
    assert reasons == ["DataOrderChanged"]


def test_a_position_with_generator_states_resumes():
    first = resumable(LOADERS["own generator"]())
    order = [[int(each) for each in step[0]] for step in take(first, 3)]
    old = {"epoch": 0, "batches": 2, "samples": None, "random_state": first.position.random_state}
    wrapped = resumable(DataLoader(range(7), 2, shuffle=True, generator=torch.Generator()))
    wrapped.restore({**old, "generator_states": [to_bytes(loaders.seeded().get_state())] * 2}, 1, 1)
    assert wrapped.peek().tolist() == order[2]


@pytest.mark.parametrize(
    ("make", "micro_batches"),
    [
        (lambda: loaders.Prefetcher(DataLoader(range(7), 2, sampler=loaders.distributed(2, 1))), 4),
        (lambda: loaders.prepared(DataLoader(range(7), 2), 4), 2),
        (lambda: loaders.prepared(DataLoader(range(7), 4), 2, split_batches=True), 4),
        (lambda: loaders.prepared(DataLoader(loaders.Stream(), 4), 2, split_batches=True), 4),
    ],
)
def test_a_global_batch_is_divided_among_the_samplers_replicas(make, micro_batches):
    wrapped = resumable(make())
    assert len(wrapped.plan_split(16, wrapped.replicas).sizes) == micro_batches


@pytest.mark.parametrize("kind", ["shuffled", "batch sampler", "distributed"])
def test_skipped_batches_are_not_loaded(kind):
    first = resumable(LOADERS[kind]())
    take(first, 1)
    loader = LOADERS[kind]()
    batch = resumable(loader, first.position).peek()
    assert len(loader.dataset.loaded) == len(batch)


def test_a_stream_that_restores_itself_is_not_skipped_again():
    first = resumable([1, 2, 3])
    take(first, 1)
    rest = [2, 3]
    assert resumable(rest, first.position, restored=[rest]).peek() == 2


@pytest.mark.parametrize("data", [[], iter([1]), DataLoader(range(3), 4, drop_last=True)])
def test_data_without_batches_is_an_error_and_not_an_endless_loop(data):
    with pytest.raises(ValueError, match="data has no batch"):
        take(resumable(data), 2)


@given(st.integers(1, 30), st.integers(1, 8), st.booleans())
def test_a_whole_epoch_is_divided_as_torch_divides_it(length, replicas, drop_last):
    for rank in range(replicas):
        sampler = DistributedSampler(range(length), replicas, rank, shuffle=False, drop_last=drop_last)
        assert share_of_rest(range(length), 0, rank, replicas, drop_last) == list(sampler)


@settings(max_examples=30)
@given(st.integers(8, 60), st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), min_size=2, max_size=5))
def test_no_change_of_world_or_batch_size_skips_or_repeats_samples(length, layouts):
    seen, position = [], None
    while len(seen) < length:
        replicas, batch_size = layouts[len(seen) % len(layouts)]
        for rank in range(replicas):
            loader = DataLoader(range(length), batch_size, sampler=DistributedSampler(range(length), replicas, rank))
            wrapped = resumable(loader, position, rank)
            seen += take(wrapped, 1)[0][0]
        position = wrapped.position
    assert set(seen) == set(range(length))
    assert len(seen) - length < replicas  # what evens out the last step
