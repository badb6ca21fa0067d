"""A constant global batch, on real ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.integration.training.ranks import run, succeed
from trainer_sidecar import Training

SAMPLES, GLOBAL_BATCH = 50, 16


def accumulate(path, steps, parallel="ddp", early_update=False):
    torch.manual_seed(0)
    data = TensorDataset(torch.arange(SAMPLES), torch.randn(SAMPLES, 8), torch.randn(SAMPLES, 1))
    net = nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 1))
    model = fully_shard(net) if parallel == "fsdp" else DistributedDataParallel(net)
    samples, exchanges = [], []
    if parallel == "counted":
        model.register_comm_hook(None, lambda _, bucket: exchanges.append(1) or allreduce_hook(None, bucket))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data))
    with Training({"model": model, "optimizer": optimizer}, loader, path=path, interval="1h") as training:
        for micro_batches in training.steps(steps, global_batch=GLOBAL_BATCH):
            for indices, x, y in micro_batches:
                (nn.functional.mse_loss(model(x), y) * micro_batches.weight).backward()
                samples += [(training.step, index) for index in indices.tolist()]
                if early_update:
                    optimizer.step()
            optimizer.step()
            optimizer.zero_grad()
    whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in net.parameters()]
    dist.barrier()
    return {"weights": nn.utils.parameters_to_vector(whole).tolist(), "samples": samples, "exchanges": len(exchanges)}


def weights(attempt):
    return torch.tensor(attempt.results[0]["weights"])


def samples(*attempts):
    return sorted(each for attempt in attempts for result in attempt.results for each in result["samples"])


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_four_two_and_four_ranks_end_with_the_weights_of_a_fixed_size(tmp_path, parallel):
    fixed = succeed(accumulate, 4, path=None, steps=25, parallel=parallel)

    stretches = [
        succeed(accumulate, size, path=tmp_path, steps=steps, parallel=parallel)
        for size, steps in [(4, 4), (2, 15), (4, 25)]
    ]

    torch.testing.assert_close(weights(stretches[-1]), weights(fixed), rtol=0, atol=1e-6)
    assert samples(*stretches) == samples(fixed)
    assert not torch.allclose(weights(stretches[1]), weights(fixed), atol=1e-2)


def test_three_two_and_three_ranks_use_each_sample_once_an_epoch_though_three_do_not_divide_the_batch(tmp_path):
    alone = succeed(accumulate, 1, path=None, steps=25)

    stretches = [succeed(accumulate, size, path=tmp_path, steps=steps) for size, steps in [(3, 2), (2, 7), (3, 25)]]

    assert sorted(index for _, index in samples(*stretches)) == sorted([*range(SAMPLES)] * 8)
    assert samples(*stretches) == samples(alone)
    torch.testing.assert_close(weights(stretches[-1]), weights(alone), rtol=0, atol=1e-6)


def test_a_resume_at_the_same_size_is_bit_identical(tmp_path):
    succeed(accumulate, path=tmp_path, steps=4)

    assert torch.equal(
        weights(succeed(accumulate, path=tmp_path, steps=8)), weights(succeed(accumulate, path=None, steps=8))
    )


def test_ddp_exchanges_gradients_once_a_step_and_an_update_before_that_is_an_error():
    assert succeed(accumulate, 2, path=None, steps=5, parallel="counted").results[0]["exchanges"] == 5
    assert "sync_once=False" in run(accumulate, 2, path=None, steps=5, early_update=True).errors[0]
