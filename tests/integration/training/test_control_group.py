"""The gloo group on which ranks save and restore, beside the script's."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.integration.training.ranks import succeed
from trainer_sidecar.distributed.control_group import ControlGroup


def form_control_group():
    return ControlGroup(dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size())


def sum_of_ones():
    dist.all_reduce(one := torch.ones(1))
    return one.item()


def form_and_close(environment):
    os.environ.update(environment)
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    sum_of_ones()
    group = form_control_group()
    assert group.gather_broadcast(lambda: group.rank, sum) == 3
    group.close()
    return sum_of_ones()


@pytest.mark.parametrize("environment", [{}, {"TORCH_GLOO_LAZY_INIT": "1"}, {"GLOO_SOCKET_IFNAME": "lo,lo"}])
def test_closing_it_spares_the_scripts_group(environment):
    assert succeed(form_and_close, backend=None, environment=environment).results == [3, 3, 3]


def outlive_the_scripts_group():
    group = form_control_group()
    dist.barrier()
    dist.destroy_process_group()
    return group.gather_broadcast(lambda: group.rank, sum)


def test_it_outlives_the_scripts_group():
    assert succeed(outlive_the_scripts_group).results == [3, 3, 3]


def sum_ranks():
    group = form_control_group()
    return group.gather_broadcast(lambda: group.rank, sum)


def test_it_forms_where_the_script_has_no_gloo_for_the_cpu():
    assert succeed(sum_ranks, backend="cuda:gloo").results == [3, 3, 3]


def test_ranks_reach_each_other_where_host_names_resolve_to_loopback():
    command = ["unshare", "--map-root-user", "--net", "--uts", sys.executable, Path(__file__).with_name("two_hosts.py")]
    env = {"PATH": f"{os.environ['PATH']}:/usr/sbin", "PYTHONPATH": str(Path(__file__).parents[3])}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout.endswith("total 3\n"), done.stderr
