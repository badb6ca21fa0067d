"""Reaching a DTensor's local part."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from trainer_sidecar.checkpoint.dtensors import local_tensor


def test_the_local_part_of_a_parameter_is_no_view():
    """A quantized weight may not support views, and each would add to the cost of every snapshot."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        weight = torch.nn.Parameter(DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)]))

        assert local_tensor(weight) is local_tensor(weight)
    finally:
        dist.destroy_process_group()
