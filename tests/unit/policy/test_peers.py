"""What the desired state says of the other members, for each launcher."""

import pytest

from tests.unit.policy.simulation import Simulation


def attempts_in(sim):
    return [sim.desired[sim.pod(rank).uid].attempt for rank in range(3)]


def test_mpis_first_pod_learns_the_hosts_and_all_share_a_key_for_one_attempt_of_one_job():
    sim, other = Simulation.training(launcher={"kind": "MPI"}), Simulation(launcher={"kind": "MPI"})
    other.uid = "another"
    other.reconcile()
    other.warm_up()
    first = attempts_in(sim)
    sim.crash()
    sim.wait(5)

    assert [each.hosts for each in first] == [tuple(sim.pod(rank).ip for rank in range(3)), (), ()]
    keys = [{each.shell_key for each in attempts} for attempts in (first, attempts_in(sim), attempts_in(other))]
    assert [len(each) for each in keys] == [1, 1, 1]
    assert len(set.union(*keys)) == 3


@pytest.mark.parametrize(("kind", "hosts"), [("XLA", 3), ("Torch", 0)])
def test_other_launchers_get_no_key_and_only_xla_the_hosts(kind, hosts):
    sim = Simulation.training(launcher={"kind": kind})

    assert [(len(each.hosts), each.shell_key) for each in attempts_in(sim)] == [(hosts, "")] * 3
