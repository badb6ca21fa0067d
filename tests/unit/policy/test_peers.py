"""What the desired state says of the other members, for each launcher."""

import pytest

from tests.unit.policy.world import World


def attempts_in(world):
    return [world.orders[world.pod(rank).uid].attempt for rank in range(3)]


def test_mpis_first_pod_learns_the_hosts_and_all_share_a_key_for_one_attempt_of_one_job():
    world, other = World.training(launcher={"kind": "MPI"}), World(launcher={"kind": "MPI"})
    other.uid = "another"
    other.settle()
    other.warm_up()
    first = attempts_in(world)
    world.crash()
    world.wait(5)

    assert [each.hosts for each in first] == [tuple(world.pod(rank).ip for rank in range(3)), (), ()]
    keys = [{each.shell_key for each in attempts} for attempts in (first, attempts_in(world), attempts_in(other))]
    assert [len(each) for each in keys] == [1, 1, 1]
    assert len(set.union(*keys)) == 3


@pytest.mark.parametrize(("kind", "hosts"), [("XLA", 3), ("Torch", 0)])
def test_other_launchers_get_no_key_and_only_xla_the_hosts(kind, hosts):
    world = World.training(launcher={"kind": kind})

    assert [(len(each.hosts), each.shell_key) for each in attempts_in(world)] == [(hosts, "")] * 3
