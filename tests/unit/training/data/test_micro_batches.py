"""`Training.steps` in one process. Other ranks are simulated by passing their rank to the sampler."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

from tests.unit.training.data.resuming import resumable
from trainer_sidecar import Training
from trainer_sidecar.training.data.micro_batches import MicroBatches
from trainer_sidecar.training.data.sampling import BatchSplit

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*:DeprecationWarning")


def loader(samples, batch_size, replicas=1, rank=0, **options):
    return DataLoader(range(samples), batch_size, sampler=DistributedSampler(range(samples), replicas, rank), **options)


def order(samples, epoch):
    sampler = DistributedSampler(range(samples), 1, 0)
    sampler.set_epoch(epoch)
    return list(sampler)


@settings(database=None, deadline=None, derandomize=True)
@given(
    samples=st.integers(1, 30),
    batch_size=st.integers(1, 5),
    global_batch=st.integers(1, 20),
    phases=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4)), min_size=1, max_size=4),
)
def test_at_any_sizes_each_step_has_the_same_samples_and_each_counts_alike(samples, batch_size, global_batch, phases):
    stream, position, steps = [], None, []
    for replicas, count in phases:
        rank_loaders = [
            resumable(loader(samples, batch_size, replicas, rank), position, rank) for rank in range(replicas)
        ]
        for _ in range(count):
            parts = [MicroBatches(each, each.plan_split(global_batch, replicas), []) for each in rank_loaders]
            weighted = [(batch.tolist(), part.weight) for part in parts for batch in part]
            for part in parts:
                part.finish()
            assert len({len(part) for part in parts}) == 1
            assert all(0 < len(batch) <= batch_size for batch, _ in weighted)
            assert all(
                weight / len(batch) == pytest.approx(replicas / global_batch) for batch, weight in weighted if weight
            )
            steps.append(sorted(sample for batch, weight in weighted if weight for sample in batch))
        position = rank_loaders[0].position

    for epoch in range(len(steps) * global_batch // samples + 1):
        stream += order(samples, epoch)
    assert steps == [sorted(stream[step * global_batch :][:global_batch]) for step in range(len(steps))]


@pytest.mark.parametrize(
    ("replicas", "sizes"), [(4, (8, 8, 8)), (3, (8,) * 4), (8, (6, 6)), (5, (7, 7, 6)), (12, (8,)), (24, (4,))]
)
def test_micro_batches_are_of_one_size_where_they_can_be(replicas, sizes):
    assert BatchSplit.of(96, 0, replicas, batch_size=8).sizes == sizes


def drawn(steps):
    return [[batch.tolist() for batch in micro_batches] for micro_batches in steps]


def test_drop_last_leaves_out_what_cannot_fill_a_step():
    with Training({}, loader(10, 4, drop_last=True)) as training:
        steps = drawn(training.steps(3, global_batch=4))

    assert steps == [[order(10, 0)[:4]], [order(10, 0)[4:8]], [order(10, 1)[:4]]]


def test_batches_and_steps_go_on_from_each_other():
    with Training({}, loader(10, 2)) as training:
        seen = [batch.tolist() for batch in training.batches(1)]
        seen += [batch for step in drawn(training.steps(3, global_batch=6)) for batch in step]
        seen += [batch.tolist() for batch in training.batches(7)]

    assert [sample for batch in seen for sample in batch] == order(10, 0) + order(10, 1) + order(10, 2)[:2]


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + torch.rand(()).item()


@pytest.mark.parametrize(
    "data",
    [
        lambda: DataLoader(Noisy(), 2, sampler=DistributedSampler(Noisy(), 1, 0)),
        lambda: DataLoader(Noisy(), 2, sampler=DistributedSampler(Noisy(), 1, 0), num_workers=1),
        lambda: DataLoader(Noisy(), 2, shuffle=True),
    ],
    ids=["shared order", "workers", "other sampler"],
)
def test_a_resumed_run_draws_what_an_undisturbed_one_does(tmp_path, data):
    def run(steps, path):
        torch.manual_seed(0)
        with Training({}, data(), path=path) as training:
            return drawn(training.steps(steps, global_batch=4))

    assert [step for steps in (1, 3, 5, 7) for step in run(steps, tmp_path)] == run(7, None)


@pytest.mark.parametrize("data", [loader(10, 2), DataLoader(range(10), 2, shuffle=True)])
def test_a_step_that_is_left_before_its_update_comes_again(data):
    with Training({}, data) as training:
        for micro_batches in training.steps(9, global_batch=4):
            left = drawn([micro_batches])
            if training.step == 1:
                break
        assert drawn(training.steps(2, global_batch=4)) == left


@pytest.mark.parametrize(
    ("data", "global_batch", "said"),
    [
        (None, 4, "needs data to draw samples from"),
        ([1, 2], 4, "needs data with a batch_size"),
        (loader(10, 2), 0, "global_batch must be a whole number, 1 or more"),
        (loader(3, 2, drop_last=True), 4, "3 samples, too few"),
        (DataLoader(range(10), 3), 4, "not a multiple of the replicas"),
    ],
)
def test_what_cannot_be_split_is_refused(data, global_batch, said):
    with Training({}, data) as training, pytest.raises(ValueError, match=said):
        training.steps(1, global_batch=global_batch)


def test_a_loop_that_skips_micro_batches_is_an_error():
    with pytest.raises(RuntimeError, match="after 1 of its 2"), Training({}, loader(10, 2)) as training:
        for micro_batches in training.steps(2, global_batch=4):
            next(iter(micro_batches))


def test_uneven_micro_batches_that_are_not_weighted_get_one_warning(capfd):
    with Training({}, loader(10, 2)) as training:
        drawn(training.steps(3, global_batch=7))

    assert capfd.readouterr().err.count("micro_batches.weight") == 0  # seven of one sample each
    with Training({}, loader(50, 8)) as training:
        drawn(training.steps(3, global_batch=11))

    assert capfd.readouterr().err.count("micro_batches.weight") == 1
