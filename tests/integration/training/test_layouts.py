"""State that is spread over real ranks, or differs between them. One launch runs many cases.

A case is a function that returns the training's `state` and a function that makes one step.
"""

import gc
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.integration.training.ranks import succeed
from tests.unit.checkpoint.test_round_trips import Box
from tests.waiting import wait_for
from trainer_sidecar import Training
from trainer_sidecar.checkpoint import RestoreError, newest_checkpoint
from trainer_sidecar.checkpoint.memory import planning
from trainer_sidecar.checkpoint.state_dicts import tensors_in
from trainer_sidecar.protocol import constants, snapshot_slots
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.rank import LoopInfo
from trainer_sidecar.protocol.wire import encode

FAULT, STEPS = 3, 5


class Fault(Exception):
    pass


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8))
    torch.manual_seed(1 + dist.get_rank())
    return model


def update(model, optimizer):
    model(torch.randn(2, 4)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def state_and_step(model, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.1)
    return {"model": model, "optimizer": optimizer}, lambda: update(model, optimizer)


def two_dimensional_mesh(*names):
    return init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=names)


class OptimizerKeyedByName(torch.optim.Optimizer):
    def __init__(self, model, inner):
        self.model, self.inner = model, inner
        super().__init__(model.parameters(), {})

    def state_dict(self):
        return get_optimizer_state_dict(self.model, self.inner)

    def load_state_dict(self, state):
        set_optimizer_state_dict(self.model, self.inner, state)


def fsdp_over_tensor_parallel():
    mesh, model = two_dimensional_mesh("dp", "tp"), make_model()[:1]
    fully_shard(parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()}), mesh=mesh["dp"])
    state, step = state_and_step(model, torch.optim.AdamW(model.parameters(), lr=0.1, fused=True))
    return state | {"optimizer": OptimizerKeyedByName(model, state["optimizer"])}, step


class Encoded(torch.Tensor):
    """Codes and a scale, as the state of an 8-bit optimizer is."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        assert function in (torch.ops.aten.view.default, torch.ops.aten.detach.default), function
        return Encoded(function(arguments[0].codes, *arguments[1:]), arguments[0].scale)


def second_mesh_partial_and_encoded():
    mesh, box = two_dimensional_mesh("a", "b"), Box({})
    torch.manual_seed(dist.get_rank())

    def step():
        old = box.state["partial"].to_local() if box.state else 0
        codes = box.state["encoded"]._local_tensor.codes if box.state else torch.zeros(3, dtype=torch.uint8)
        box.state = {
            "a": DTensor.from_local(torch.randn(2) + old, mesh["a"], [Shard(0)]),
            "b": DTensor.from_local(torch.randn(2) + old, mesh["b"], [Shard(0)]),
            "partial": DTensor.from_local(torch.randn(2) + old, mesh["b"], [Partial()]),
            "encoded": DTensor.from_local(Encoded(codes + dist.get_rank(), torch.randn(2)), mesh["b"], [Shard(0)]),
        }

    return {"box": box}, step


def hsdp_whose_replicas_differ():
    model = make_model()
    nn.init.normal_(model[0].weight)
    return state_and_step(fully_shard(model, mesh=two_dimensional_mesh("replicate", "shard")))


def local_sgd():
    state, step = state_and_step(model := DistributedDataParallel(make_model().append(nn.BatchNorm1d(8))))

    def step_alone():
        with model.no_sync():
            step()

    return state, step_alone


def noise_on_each_rank():
    """The ranks' weights diverge, and only their checksums show it."""
    state, step = state_and_step(model := DistributedDataParallel(make_model()))
    return state, lambda: (step(), model.module[0].bias.data.add_(torch.randn(8)))


def zero(is_wrapper=True):
    model = DistributedDataParallel(make_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, FAULT, 0.5)
    state = {"model": model, "optimizer": optimizer if is_wrapper else optimizer.optim, "schedule": schedule}
    return state, lambda: (update(model, optimizer), schedule.step())


def part_of_zero():
    return zero(is_wrapper=False)


def fsdp1():
    model, cpu = make_model().append(nn.Linear(8, 1)), torch.device("cpu")
    model[0] = FullyShardedDataParallel(model[0], device_id=cpu, use_orig_params=True)
    return state_and_step(FullyShardedDataParallel(model, device_id=cpu, use_orig_params=True))


def pipeline_stages():
    model = make_model()
    nn.init.constant_(model[0].weight, dist.get_rank() // (dist.get_world_size() // 2))
    return {"model": model}, lambda: None


def pipeline_stages_behind_a_wrapper():
    state, step = pipeline_stages()
    box = Box()
    box.state_dict, box.load_state_dict = state["model"].state_dict, state["model"].load_state_dict
    return {"box": box}, step


def own_statistics():
    model = nn.Sequential(make_model(), nn.BatchNorm1d(8))
    return {"model": model, "box": Box(torch.randn(8))}, lambda: model(torch.randn(2, 4))


def describe_tensors(value):
    def describe(tensor):
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        numbers = [local.codes.tolist(), local.scale.tolist()] if isinstance(local, Encoded) else local.tolist()
        layout = (tensor.placements, tensor.device_mesh.mesh) if isinstance(tensor, DTensor) else None
        return repr(layout), str(tensor.dtype), numbers

    return [describe(tensor) for _, tensor in tensors_in(value)]


def train_case(root, case, source, fault=None, steps=STEPS):
    """Resume `case` from `source`, and raise in step `fault` if given. Return the first step and the final state."""
    os.environ.pop(constants.SNAPSHOTS_ENV, None)
    folder = root / f"{case.__name__}-{source}"
    if source == "memory":
        os.environ[constants.SNAPSHOTS_ENV] = encode(SnapshotConfig(str(folder / "pod"), "node")).decode()
        planning.interval_steps = lambda *_: 1
    state, step = case()
    try:
        with Training(state, path=source and folder / "checkpoints", interval="1h") as training:
            first = training.step
            for number in training.batches(steps):
                if number == fault:
                    if source == "memory":
                        wait_for(lambda: len(own_shards_in(folder, fault)) == dist.get_world_size(), "the snapshot")
                    dist.barrier()
                    raise Fault
                step()
                if number + 1 == fault and source == "storage":
                    training.save()
    except Fault:
        return dist.barrier()
    optimizer = getattr(state.get("optimizer"), "inner", None) or state.get("optimizer")
    moments = getattr(optimizer, "optim", optimizer).state if optimizer else {}
    ended = describe_tensors(
        [[each.state_dict() for name, each in state.items() if name != "optimizer"], [*moments.values()]]
    )
    dist.barrier()
    return first, ended


def own_shards_in(folder, step):
    copies = (snapshot_slots.read_copy(path) for path in folder.glob("pod/*/own-*"))
    return [each.header for each in copies if each and each.header.snapshot_id.step == step]


SOURCES = ["storage", "memory"]


def resume_at_the_same_size(root, cases):
    gc.freeze()  # as in a warm rank
    results = {}
    for case in cases:
        results[case.__name__] = {"undisturbed": train_case(root, case, None)}
        for source in SOURCES:
            train_case(root, case, source, FAULT)
            results[case.__name__][source] = train_case(root, case, source)
    return results


def train_until_the_fault(root, runs):
    gc.freeze()
    for case, source in runs:
        train_case(root, case, source, FAULT)


def first_steps(root, runs):
    def first_step(case, source):
        try:
            return train_case(root, case, source)[0]
        except RestoreError as error:
            return str(error)

    gc.freeze()
    return [first_step(case, source) for case, source in runs]


@pytest.mark.parametrize(
    ("size", "cases"),
    [
        (4, [fsdp_over_tensor_parallel]),
        (2, [second_mesh_partial_and_encoded, local_sgd, part_of_zero]),
        pytest.param(4, [second_mesh_partial_and_encoded, hsdp_whose_replicas_differ], marks=pytest.mark.slow),
        pytest.param(3, [noise_on_each_rank, zero], marks=pytest.mark.slow),
    ],
)
def test_each_rank_gets_back_the_numbers_placements_and_meshes_that_it_had(tmp_path, size, cases):
    for results in succeed(resume_at_the_same_size, size, root=tmp_path, cases=cases).results:
        for case, runs in results.items():
            for source in SOURCES:
                # Checksums show that this snapshot is not what the ranks had, and nothing is in storage yet.
                first = 0 if (case, source) == ("noise_on_each_rank", "memory") else FAULT
                assert runs[source] == [first, runs["undisturbed"][1]], (case, source)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_fsdp1_resumes_from_shards_and_loads_by_its_names(tmp_path):
    runs = succeed(resume_at_the_same_size, 2, root=tmp_path, cases=[fsdp1]).results[0]["fsdp1"]

    assert runs["storage"] == runs["memory"] == [FAULT, runs["undisturbed"][1]]
    path = newest_checkpoint(tmp_path / "fsdp1-storage" / "checkpoints")
    assert len(dcp.FileSystemReader(path).read_metadata().state_dict_metadata["model.0.weight"].chunks) == 2
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 1))
    dcp.load({"model": model.state_dict()}, checkpoint_id=path)
    assert [each.tolist() for each in model.parameters()] == [numbers for _, _, numbers in runs["undisturbed"][1][:6]]


@pytest.mark.parametrize(
    ("case", "own"),
    [
        (pipeline_stages, "model.0.weight"),
        pytest.param(pipeline_stages_behind_a_wrapper, "box.0.weight", marks=pytest.mark.slow),
        pytest.param(zero, "optimizer.state.0", marks=pytest.mark.slow),
        pytest.param(own_statistics, None, marks=pytest.mark.slow),
    ],
)
def test_a_resize_is_refused_where_ranks_have_weights_or_moments_of_their_own(tmp_path, case, own):
    runs = [(case, "memory"), (case, "storage")]  # the supervisor keeps the last run's report
    first = succeed(train_until_the_fault, 4, root=tmp_path, runs=runs)

    for memory, storage in succeed(first_steps, 2, root=tmp_path, runs=runs).results:
        refusal = f"4 ranks that each have their own {own}"
        assert refusal in storage if own else storage == FAULT
        if case is zero:  # its snapshot fits no rank, and nothing was saved yet
            assert memory == 0
        else:
            assert refusal in memory if own else memory == FAULT
    assert any(each.fixes_size for each in first.supervisor.of(LoopInfo)) == bool(own)
