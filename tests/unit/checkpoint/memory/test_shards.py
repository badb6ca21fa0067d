"""A shard reads back as the state dicts that it was packed from."""

from types import SimpleNamespace

import pytest
import torch

from trainer_sidecar.checkpoint import state_dicts
from trainer_sidecar.checkpoint.memory import shards, writer
from trainer_sidecar.checkpoint.memory.shards import ReplicatedState, ShardPacker
from trainer_sidecar.distributed import safe_pickle


def pack_and_read_back(packer):
    """Return each object's state, as a restore would put it together."""
    shard = packer.pack({})
    body = memoryview(bytearray(shard.length))
    shard.write_pickles(body)
    views = [
        shards.view_tensor(body[start:], location) for start, locations in shard.locations for location in locations
    ]
    writer.SlotTransfer(SimpleNamespace(unseal=lambda: None), views, shard.sources)
    contents = shards.read_contents(own := body[shard.split :])
    views = {key: shards.view_tensor(own, location) for key, location in contents.locations.items()}
    states = {
        name: state_dicts.unpack(
            entry, [views[each["key"]] for each in entry["tensors"]], None, safe_pickle.load_plain_data
        )
        for name, entry in contents.packed.items()
    }
    for name, groups in contents.settings.items():
        for group, settings in zip(states[name]["param_groups"], groups, strict=True):
            group.update(settings)
    return states


@pytest.mark.parametrize(
    "change",
    [
        "pass",
        "optimizer.param_groups[0]['lr'] = 0.5",
        "optimizer.param_groups[0]['lr'] = torch.tensor(0.5)",
        "model[0].weight.data = torch.ones(2, 2)",
        "model[0].weight.data = model[0].weight.data.t()",
        "model[1].running_mean = torch.ones(2)",
        "model[1].register_buffer('new', torch.ones(0))",
        "model[1]._non_persistent_buffers_set.add('running_var')",
        "model[0] = torch.nn.Linear(2, 2, bias=False)",
        "model.register_state_dict_post_hook(lambda _, state, *__: state.update(extra=torch.ones(1)))",
        "optimizer.add_param_group({'params': [torch.nn.Parameter(torch.ones(1))]})",
        "optimizer.state[model[0].bias]['count'] = 7",
        "optimizer.state.clear()",
    ],
)
def test_a_layout_that_is_used_again_follows_any_change_of_the_state(change):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    packer = ShardPacker(state, ReplicatedState({}, frozenset(), frozenset()))
    for _ in range(2):
        model(torch.randn(4, 2)).sum().backward()
        optimizer.step()
        pack_and_read_back(packer)

    exec(change)

    for _ in range(2):
        assert repr(pack_and_read_back(packer)) == repr({name: each.state_dict() for name, each in state.items()})
