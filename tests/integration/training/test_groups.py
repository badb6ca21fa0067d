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
from trainer_sidecar.checkpoint.team import Team


def gloo_loops():
    return sum(path.read_text() == "gloo_tcp_loop\n" for path in Path("/proc/self/task").glob("*/comm"))


def sum_of_ones():
    dist.all_reduce(one := torch.ones(1))
    return one.item()


def form_a_team_and_end_it(environment, on_ranks):
    if int(os.environ["RANK"]) in on_ranks:
        os.environ.update(environment)
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    sum_of_ones()
    team = Team()
    assert team.agree(lambda: team.rank, sum) == 3
    loops = gloo_loops()
    team.close()
    return loops, sum_of_ones()


@pytest.mark.parametrize(
    ("environment", "on_ranks", "loops"),
    [
        ({}, [], [1, 1, 1]),
        ({"TORCH_GLOO_LAZY_INIT": "1"}, [0, 1, 2], [2, 2, 2]),
        ({"GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER": "1"}, [0, 1, 2], [2, 2, 2]),
        ({"TORCH_GLOO_LAZY_INIT": "0"}, [1], [1, 2, 1]),  # as with a pod of an earlier release
        ({"GLOO_SOCKET_IFNAME": "lo,lo"}, [0, 1, 2], [2, 2, 2]),
    ],
)
def test_it_shares_the_scripts_thread_where_that_is_safe_and_its_end_spares_the_scripts_group(
    environment, on_ranks, loops
):
    attempt = succeed(form_a_team_and_end_it, backend=None, environment=environment, on_ranks=on_ranks)
    assert attempt.results == [[each, 3] for each in loops]


def outlive_the_scripts_group():
    team = Team()
    dist.barrier()
    dist.destroy_process_group()
    return team.agree(lambda: team.rank, sum)


def test_it_outlives_the_scripts_group():
    assert succeed(outlive_the_scripts_group).results == [3, 3, 3]


def form_a_team():
    team = Team()
    return team.agree(lambda: team.rank, sum), gloo_loops()


def test_it_has_a_device_of_its_own_where_the_script_has_no_gloo_for_the_cpu():
    assert succeed(form_a_team, backend="cuda:gloo").results == [[3, 2]] * 3


def test_ranks_reach_each_other_where_host_names_resolve_to_loopback():
    command = ["unshare", "--map-root-user", "--net", "--uts", sys.executable, Path(__file__).with_name("two_hosts.py")]
    env = {"PATH": f"{os.environ['PATH']}:/usr/sbin", "PYTHONPATH": str(Path(__file__).parents[3])}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout.endswith("total 3\n"), done.stderr
