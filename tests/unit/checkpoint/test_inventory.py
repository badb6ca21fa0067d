"""Detecting the FSDP2 that sums gradients instead of averaging them."""

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.torch_version import TorchVersion

from trainer_sidecar.checkpoint.inventory import sums_gradients


class Sharded(FSDPModule, torch.nn.Linear):
    """What `fully_shard` makes of a module's class."""


@pytest.mark.parametrize(("version", "sums"), [("2.8.0+cpu", True), ("2.10.0", False)])
def test_fsdp2_on_cpus_fixes_the_size_only_where_torch_sums_its_gradients(monkeypatch, version, sums):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    plain, inner = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    inner.__class__ = Sharded

    assert (sums_gradients([plain]), sums_gradients([torch.nn.Sequential(plain, inner)])) == (False, sums)
