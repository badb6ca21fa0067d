import signal
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests.integration.training.ranks import run, succeed
from tests.integration.training.scripts import SAMPLES, Net, digest, save_every_step, signal_at, train
from trainer_sidecar import Training
from trainer_sidecar.checkpoint import newest_checkpoint
from trainer_sidecar.training.ddp import DdpWrappers


def outcome(attempt):
    return [(result["weights"], result["everything"]) for result in attempt.results]


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"parallel": "inner"},
        {"parallel": "fsdp"},
        {"workers": 1},
        {"ddp_options": {"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True, "broadcast_buffers": False}},
    ],
    ids=["ddp", "ddp.module", "fsdp2", "workers", "small buckets"],
)
def test_repeated_resumes_are_bit_identical(tmp_path, variant):
    undisturbed = succeed(train, path=None, steps=12, **variant)
    for steps in (1, 5, 7):  # after the first step, at the end of an epoch, and inside one
        succeed(train, path=tmp_path, steps=steps, **variant)
    resumed = succeed(train, path=tmp_path, steps=12, **variant)
    assert resumed.results[0]["first_step"] == 7
    assert outcome(resumed) == outcome(undisturbed)


def forget_gradient_order():
    DdpWrappers.replay = lambda *_: None


def test_the_model_of_these_tests_does_need_its_buckets_replayed(tmp_path):
    undisturbed = succeed(train, path=None, steps=6)
    succeed(train, path=tmp_path, steps=3)
    assert outcome(succeed(train, path=tmp_path, steps=6, before=forget_gradient_order)) != outcome(undisturbed)


def test_a_crash_and_a_stop_change_nothing(tmp_path):
    undisturbed = succeed(train, path=None, steps=30)
    crashed = run(
        train, path=tmp_path, steps=30, interval="1ms", during_step=partial(signal_at, 9, 2, number=signal.SIGKILL)
    )
    assert crashed.exit_codes[2] == -signal.SIGKILL
    assert run(train, path=tmp_path, steps=30, during_step=partial(signal_at, 14, 1)).exit_codes == [75] * 3
    assert outcome(succeed(train, path=tmp_path, steps=30)) == outcome(undisturbed)


@pytest.mark.parametrize(
    ("saved_as", "loaded_as"), [("ddp", "ddp"), ("fsdp", "fsdp"), ("fsdp", "ddp"), ("ddp", "fsdp")]
)
def test_three_ranks_resume_as_two(tmp_path, saved_as, loaded_as):
    three = succeed(sharded_or_not, path=tmp_path, parallel=saved_as)
    two = succeed(sharded_or_not, size=2, path=tmp_path, parallel=loaded_as)
    assert two.results == [three.results[0]] * 2


def sharded_or_not(path, parallel):
    torch.seed()
    net = Net(33)
    model = fully_shard(net) if parallel == "fsdp" else nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters())

    def update():
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with Training({"model": model, "optimizer": optimizer}, path=path) as training:
        for _ in training.batches(3):
            update()
    after_three_steps = digest(dict(net.named_parameters()), optimizer.state_dict()["state"])
    update()
    return after_three_steps


def test_each_sample_is_used_once_an_epoch_through_three_two_and_four_ranks(tmp_path):
    attempts = [succeed(train, size, path=tmp_path, steps=steps) for size, steps in [(3, 1), (2, 3), (4, 5)]]
    seen = [sample for attempt in attempts for result in attempt.results for sample in result["new_samples"]]
    assert sorted(seen) == list(range(SAMPLES))
    assert not attempts[2].supervisor.notes("DataOrderChanged")


def own_model_on_each_rank(path):
    torch.seed()
    model = nn.Linear(2 + dist.get_rank() % 2, 2)  # as pipeline stages are
    optimizer = torch.optim.Adam(model.parameters())
    with Training({"model": model, "optimizer": optimizer}, path=path) as training:
        for _ in training.batches(2):
            model(torch.randn(model.in_features)).sum().backward()
            optimizer.step()
    return digest(model.state_dict(), optimizer.state_dict())


def test_ranks_with_models_of_their_own_get_their_own_back(tmp_path):
    first = succeed(own_model_on_each_rank, path=tmp_path).results
    assert len(set(first)) == 3
    assert succeed(own_model_on_each_rank, path=tmp_path).results == first


def moments_of_one_layer_on_each_rank(path):
    torch.seed()
    net = nn.Sequential(*(nn.Linear(5, 5) for _ in range(3)))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(net))  # as when a loss is wrapped around the net
    optimizer = torch.optim.Adam(net[dist.get_rank()].parameters())  # as ZeRO's part is
    with Training({"net": net, "optimizer": optimizer}, path=path) as training:
        for _ in training.batches(2):
            model(torch.randn(5)).sum().backward()
            optimizer.step()
    return digest(optimizer.state_dict()), model._has_rebuilt_buckets


def test_ranks_that_divide_an_optimizer_get_their_own_part_back_and_an_outer_wrapper_its_buckets(tmp_path):
    first = succeed(moments_of_one_layer_on_each_rank, path=tmp_path).results
    assert len({moments for moments, _ in first}) == 3
    assert succeed(moments_of_one_layer_on_each_rank, path=tmp_path).results == first


def without_numpy():
    def unavailable(*_, **__):
        raise RuntimeError("Numpy is not available")

    torch.Tensor.numpy = unavailable
    sys.modules["numpy"] = sys.modules["numpy.random"] = None


def test_saving_and_resuming_need_no_numpy(tmp_path):
    succeed(train, path=tmp_path, steps=1, before=without_numpy, during_step=save_every_step)
    assert succeed(train, path=tmp_path, steps=2, before=without_numpy).results[0]["first_step"] == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_weights_load_for_inference_with_plain_torch(tmp_path):
    trained = succeed(weights_after_training, path=tmp_path).results[0]
    net = Net(33)
    dcp.load({"model": net.state_dict()}, checkpoint_id=newest_checkpoint(tmp_path))
    assert digest(net.state_dict()) == trained


def weights_after_training(path):
    model = nn.parallel.DistributedDataParallel(Net(33))
    with Training({"model": model}, path=path) as training:
        for _ in training.batches(2):
            model(torch.randn(4, 8)).sum().backward()
    return digest(model.module.state_dict())
