"""Routine traffic slows down as the cluster grows, and urgent traffic does not."""

from dataclasses import replace

import pytest

from rtj.policy import observed_state
from rtj.policy.decide import decide
from tests.unit.policy.simulation import Simulation
from trainer_sidecar.protocol.pod import RankFailure


def among(sim, pods, jobs=1):
    observed = sim.observed()
    return replace(observed, cluster=replace(observed.cluster, pod_count=pods, training_jobs=jobs))


@pytest.mark.parametrize(
    ("pods", "interval", "every"), [(1000, "10s", 1), (3000, "10s", 3), (50_000, "10s", 5), (5000, "2s", 1)]
)
def test_pods_report_less_often_in_a_large_cluster_but_twice_in_each_interval_of_timings(pods, interval, every):
    sim = Simulation.training(stragglers={"reportInterval": interval})

    assert {desired.report_every for desired in decide(among(sim, pods)).desired_states.values()} == {every}


@pytest.mark.parametrize(("pods", "jobs", "seconds"), [(500, 50, 5), (4000, 500, 50), (5000, 1, 12.5)])
def test_progress_is_written_less_often_in_a_large_cluster(pods, jobs, seconds):
    assert observed_state.status_seconds(among(Simulation.training(), pods, jobs)) == seconds


def test_a_crash_is_acted_on_at_once_however_large_the_cluster():
    sim = Simulation.training()
    sim.report_run(sim.pod(1), alive=0, failures=(RankFailure(1, 137, sim.now),))

    assert decide(among(sim, 50_000, 5000)).status.attempt == 2
