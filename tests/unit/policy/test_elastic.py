"""Shrinking, growing and spares."""

import pytest

from rtj.api.spec import JobSpec
from rtj.cluster.nodes import ClusterCapacity
from rtj.cluster.pods import PendingReason, PendingStage
from tests.unit.policy.shared_cluster import NO_ROOM, SharedCluster
from tests.unit.policy.simulation import TEMPLATE, Simulation
from tests.unit.policy.timed import TimedSimulation, quarantined
from trainer_sidecar.protocol.pod import Health, HealthVerdict

ELASTIC = {"replicas": 4, "elasticPolicy": {"minReplicas": 2}}


def training(nodes, **spec):
    shared = SharedCluster(nodes)
    sim = shared.submit(**spec)
    shared.run(10)
    assert sim.status.phase == "Running"
    return shared, sim


@pytest.mark.parametrize(
    ("policy", "sizes"),
    [
        (None, [8]),
        ({}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"minReplicas": 6}, [6, 7, 8]),
        ({"minReplicas": 3, "multipleOf": 2}, [4, 6, 8]),
        ({"sizes": [16, 8, 2, 4, 2]}, [2, 4, 8]),
        ({"sizes": [2, 4, 8], "minReplicas": 3}, [4, 8]),
    ],
)
def test_allowed_sizes(policy, sizes):
    spec = JobSpec.model_validate({"replicas": 8, "template": TEMPLATE, "elasticPolicy": policy})

    assert spec.sizes == sizes
    assert [spec.size_for(pods) for pods in (0, sizes[0], 99)] == [0, sizes[0], 8]


@pytest.mark.parametrize("node_rank", range(4))
def test_a_lost_node_shrinks_the_job_at_once_and_survivors_keep_their_ranks_where_they_can(node_rank):
    sim = Simulation.training(**ELASTIC)
    before = sim.nodes()

    sim.remove(sim.pod(node_rank))
    sim.reconcile()

    assert sim.nodes() == {rank: before[3 if rank == node_rank else rank] for rank in range(3)}
    assert [(each.kind, each.replicas) for each in sim.status.incidents] == [("Preemption", 3)]
    assert [pod.node_rank for pod in sim.pending()] == [3]
    assert (sim.status.replicas, sim.status.scheduling.relabel) == (3, [])


def test_sizes_two_and_four_never_run_at_three_and_lose_no_step():
    shared, sim = training(4, replicas=4, elasticPolicy={"sizes": [2, 4]})

    shared.preempt("node2")
    shared.run(120)
    assert "Training goes on with 2 pods" in sim.status.waiting.message
    shared.heal("node2")
    shared.run(20)

    assert shared.sizes == [4, 2, 4]
    assert [(each.kind, each.steps_lost) for each in sim.status.incidents] == [("Preemption", 0), ("Rescale", 0)]
    assert (sim.status.restarts_counted, sim.status.waiting) == (0, None)


@pytest.mark.parametrize("delay", range(8))
@pytest.mark.parametrize("shape", [{}, {"elasticPolicy": {}}, {"spares": 1}])
def test_a_node_that_returns_in_the_middle_of_the_restart_adds_no_member(delay, shape):
    shared, sim = training(4, replicas=3, **shape)

    shared.power_off("node2")
    shared.run(30, until=lambda: sim.status.incidents)
    shared.run(delay)
    shared.heal("node2")
    for _ in range(60):
        shared.run(1)
        assert sum(sim.desired[uid].attempt is not None for uid in sim.pods if sim.is_linked(uid)) <= 3

    assert (max(shared.sizes), sorted(sim.nodes())) == (3, [0, 1, 2])


def test_a_job_starts_small_when_that_is_all_there_is_and_not_below_its_minimum():
    shared, sim = training(2, **ELASTIC)
    assert (shared.sizes, sim.status.incidents) == ([2], [])
    assert "Shrunk" in sim.reasons()

    shared = SharedCluster(1)
    shared.submit(**ELASTIC)
    shared.run(50)
    assert shared.sizes == []


@pytest.mark.parametrize(("late", "size"), [(20, 4), (40, 2)])
def test_a_start_waits_a_little_for_pods_that_are_on_their_way(late, size):
    sim = Simulation(**ELASTIC)
    sim.reconcile()

    sim.warm_up(sim.pod(1), sim.pod(3))
    sim.wait(late)
    sim.warm_up()

    assert (sim.status.attempt, sim.status.replicas) == (1, size)


def test_a_job_that_has_lost_all_its_pods_starts_again_at_its_full_size():
    sim = Simulation.training(**ELASTIC)
    sim.pods.clear()
    sim.wait(5)

    for node_rank in range(4):
        sim.warm_up(sim.pod(node_rank))
        sim.wait(2)

    assert (sim.status.attempt, sim.status.replicas) == (2, 4)


def test_a_survivor_that_checks_its_gpus_is_waited_for_and_keeps_its_place():
    sim = Simulation.training(**ELASTIC, spares=1)
    before = sim.nodes()
    for node_rank in (0, 1):
        sim.report(sim.pod(node_rank), health=Health(HealthVerdict.CHECKING))

    sim.crash()
    sim.wait(10)
    assert sim.running() == []
    for node_rank in (0, 1):
        sim.report(sim.pod(node_rank), health=Health())
    sim.reconcile()

    assert sim.nodes() == before


def shrunk_to_two():
    sim = Simulation.training(**ELASTIC)
    for node_rank in (0, 1):
        sim.remove(sim.pod(node_rank))
    sim.reconcile()
    sim.step()
    return sim


def test_growing_waits_for_warm_pods_and_takes_those_on_their_way_in_one_restart():
    sim = shrunk_to_two()
    sim.wait(100)
    sim.warm_up(sim.pod(3))
    sim.wait(20)
    assert sim.told_to_stop() == [False] * 2

    sim.warm_up()
    sim.save_and_stop()
    sim.reconcile()

    assert (sim.status.attempt, sim.status.replicas) == (3, 4)


def test_a_job_that_can_be_whole_again_grows_at_once():
    sim = shrunk_to_two()

    sim.warm_up()

    assert sim.told_to_stop() == [True] * 2


def test_growing_waits_out_a_long_evaluation_unless_a_notice_comes():
    sim = shrunk_to_two()
    sim.can_save()
    sim.warm_up()
    sim.wait(1000)
    assert sim.told_to_stop() == [True] * 2

    sim.taint(sim.pod(0))
    sim.wait(130)

    assert sim.status.attempt == 3


def test_a_job_that_cannot_save_does_not_grow_by_itself():
    sim = shrunk_to_two()
    for pod in sim.running():
        sim._advance(pod, saves_on_stop=False, last_step=1000)

    sim.warm_up()
    sim.wait(1000)

    assert sim.told_to_stop() == [False] * 2


def test_a_node_that_comes_and_goes_is_soon_left_alone():
    shared, sim = training(4, **ELASTIC)

    for _ in range(20):
        shared.preempt("node4")
        shared.run(20)
        shared.heal("node4")
        shared.run(30)
    assert shared.sizes == [4, 3, 4, 3, 4, 3]

    shared.run(30)
    assert sim.status.replicas == 4


def seconds_to_grow_back_after_losing_each_node(seconds_whole):
    shared, sim = training(4, **ELASTIC)
    for node in ("node4", "node3", "node2"):
        shared.preempt(node)
        shared.run(20)
        shared.heal(node)
        yield shared.run(200, until=lambda: sim.status.replicas == 4 and not sim.status.recovery)
        shared.run(seconds_whole)


def test_losing_one_node_after_another_does_not_slow_growth():
    assert max(seconds_to_grow_back_after_losing_each_node(120)) < 15


def test_growth_that_never_pays_for_its_pauses_is_put_off():
    first, second, third = seconds_to_grow_back_after_losing_each_node(0)

    assert first < 15 <= second < 45 <= third


@pytest.mark.parametrize(("replicas", "size"), [(2, 2), (6, 5)])
def test_scaling_an_elastic_job_takes_what_there_is(replicas, size):
    shared, sim = training(5, **ELASTIC)

    sim.spec["replicas"] = replicas
    shared.run(20)

    assert (shared.sizes, sim.status.incidents[0].steps_lost) == ([4, size], 0)


def test_training_at_a_smaller_size_counts_as_loss():
    sim = Simulation.training(**ELASTIC)
    sim.step(90)
    sim.save()
    for node_rank in (0, 1):
        sim.remove(sim.pod(node_rank))
    sim.reconcile()
    sim.step(100)
    sim.finish()

    assert sim.status.goodput == pytest.approx(0.75, abs=0.01)


def test_a_spare_takes_a_noticed_pods_place_at_once_and_is_refilled():
    sim = Simulation.training(spares=1)
    spare = sim.pod(3)
    assert (len(sim.running()), sim.status.spares) == (3, 1)

    sim.taint(sim.pod(0))
    sim.reconcile()
    assert sim.told_to_stop() == [True] * 3
    sim.save_and_stop()
    sim.reconcile()
    sim.step()

    assert (sim.pod(0).uid, sim.desired[spare.uid].attempt.master_addr) == (spare.uid, spare.ip)
    assert (sim.status.incidents[0].steps_lost, sim.status.spares, sim.pod(3).node) == (0, 0, None)
    assert "SparePromoted" in sim.reasons()
    sim.warm_up()
    assert (sim.status.attempt, sim.status.spares) == (2, 1)


def test_an_operator_killed_in_the_middle_of_a_promotion_finishes_it():
    sim = Simulation.training(spares=1)
    spare = sim.pod(3)
    sim.remove(sim.pod(1))

    sim.reconcile_once(killed_after_status=True)
    sim.restart_operator()
    sim.step()

    assert (sim.status.attempt, sim.nodes()[1], len(sim.pods)) == (2, spare.node, 4)


@pytest.mark.parametrize("lost", [1, 2])
def test_lost_pods_are_replaced_at_once_whether_or_not_a_spare_covers_them(lost):
    sim = Simulation.training(spares=1)
    for node_rank in range(lost):
        sim.remove(sim.pod(node_rank))

    sim.reconcile()

    assert len(sim.pods) == 4


@pytest.mark.parametrize("unplaced", [1, 3])
def test_a_spare_never_blocks_the_start_even_by_taking_the_last_node(unplaced):
    sim = Simulation(spares=1)
    sim.reconcile()
    sim.change_pod(sim.pod(unplaced), pending_reason=NO_ROOM)

    sim.warm_up(*(sim.pod(node_rank) for node_rank in range(4) if node_rank != unplaced))
    sim.capacity = ClusterCapacity(sim.now + 100)
    sim.wait(2000)

    assert (sorted(sim.nodes()), sim.status.waiting) == ([0, 1, 2], None)


DEATHS = {
    "crashed": lambda sim, pod: sim.end(pod, 1),
    "evicted": lambda sim, pod: sim.delete(pod),
    "vanished": lambda sim, pod: sim.remove(pod),
    "tainted": lambda sim, pod: sim.taint(pod),
    "powered off": lambda sim, pod: sim.power_off(pod),
    "unhealthy": lambda sim, pod: sim.report(pod, health=Health(HealthVerdict.UNHEALTHY)),
}


@pytest.mark.parametrize("death", DEATHS)
def test_a_dying_spare_is_replaced_and_disturbs_nothing(death):
    sim = Simulation.training(spares=1, runPolicy={"backoffLimit": 0})
    spare = sim.pod(3)

    DEATHS[death](sim, spare)
    sim.wait(10)
    sim.warm_up()

    assert sim.pod(3).uid != spare.uid
    assert (sim.status.attempt, sim.status.incidents, sim.told_to_stop()) == (1, [], [False] * 3)


def test_a_spare_that_fails_before_the_start_is_not_counted_and_a_replica_is():
    sim = Simulation(spares=1, runPolicy={"backoffLimit": 0})
    sim.reconcile()

    sim.end(sim.pod(3), 1, "InitContainerError")
    sim.wait(10)
    assert sim.status.phase == "Pending"

    sim.end(sim.pod(0), 1, "InitContainerError")
    sim.reconcile()
    assert sim.status.phase == "Failed"


def test_a_spare_never_runs_what_follows_training():
    sim = Simulation.training(reaches_torchrun=True, spares=1)
    spare = sim.pod(3)

    sim.finish()
    for node_rank in range(3):
        sim.report(sim.pod(node_rank), done=True, ready_stage=None)
    sim.reconcile()

    assert sim.status.phase == "Succeeded"
    assert (sim.desired[spare.uid].stages_done, sim.desired[spare.uid].leave) == (0, True)


def test_a_spare_replaces_a_slow_node_at_once():
    sim = TimedSimulation.healthy(spares=1)
    spare = sim.pod(3)

    sim.slow[sim.pod(1).node] = 2
    sim.rounds(8)

    assert (sim.nodes()[1], sim.status.incidents[0].steps_lost) == (spare.node, 0)


@pytest.mark.parametrize("rounds_to_warm", [1, 8], ids=["before its review", "after it"])
def test_a_slow_node_is_left_at_once_where_its_replacement_takes_long_and_the_job_grows_back(rounds_to_warm):
    sim = TimedSimulation.healthy(warm_up_seconds=9, **ELASTIC)
    slow = sim.pod(1).node
    sim.slow[slow] = 2

    sim.rounds(2)
    assert (len(sim.running()), slow in sim.nodes().values()) == (3, False)
    assert "Until then, the job is faster on 3 pods." in sim.status.incidents[0].message

    sim.rounds(rounds_to_warm)
    sim.warm_up()
    sim.rounds(10)
    moved, grown = sim.status.incidents
    assert (len(sim.running()), quarantined(sim), sim.reasons().count("SpeedRestored")) == (4, [slow], 1)
    assert (moved.steps_lost, grown.steps_lost, grown.kind) == (0, 0, "Rescale")
    assert moved.step_seconds_after == pytest.approx(1, rel=0.03)


def test_leaving_a_slow_node_soon_after_growing_does_not_put_off_the_next_growth():
    sim = TimedSimulation.healthy(warm_up_seconds=9, **ELASTIC)
    sim.node_count = 16
    for _ in range(2):
        sim.slow[sim.pod(1).node] = 2
        sim.rounds(8, until=lambda: len(sim.running()) == 3)
        sim.warm_up()
        sim.wait(1)
        assert all(sim.told_to_stop())
        sim.obey_stop()
        sim.status.incidents[-1].downtime_seconds = 60
        sim.rounds(6)

    assert sim.kinds() == ["Straggler", "Rescale"] * 2


def test_a_replacement_that_is_quick_is_waited_for_until_it_is_overdue():
    sim = TimedSimulation.healthy(warm_up_seconds=2, **ELASTIC)
    sim.slow[sim.pod(1).node] = 2

    sim.rounds(2)
    assert (len(sim.pending()), sim.status.attempt) == (1, 1)

    sim.rounds(1)
    assert (len(sim.running()), sim.status.attempt) == (3, 2)


def test_a_node_that_was_left_for_its_ranks_own_work_is_cleared_though_the_job_grew_back_first():
    sim = TimedSimulation.healthy(warm_up_seconds=9, **ELASTIC)
    sim.slow[1] = 2
    sim.rounds(2)
    assert len(sim.running()) == 3

    sim.warm_up()
    sim.rounds(10)

    assert (len(sim.running()), quarantined(sim)) == (4, [])
    assert "lifted" in sim.status.incidents[0].message


def with_a_slow_node_and_no_other(factor, **spec):
    sim = TimedSimulation.healthy(**spec)
    slow = sim.pod(1).node
    sim.slow[slow] = factor
    sim.rounds(8, until=sim.pending)
    sim.change_pod(sim.pending()[0], pending_reason=PendingReason(PendingStage.SCHEDULER))
    sim.capacity = ClusterCapacity(sim.now + 10**6)
    return sim, slow


@pytest.mark.parametrize(
    ("factor", "policy", "size"),
    [(2, {"minReplicas": 2}, 3), (1.6, {"sizes": [2, 4]}, 4), (3, {"sizes": [2, 4]}, 2), (3, None, 4)],
)
def test_a_straggler_that_cannot_be_replaced_is_dropped_only_if_the_job_is_then_faster(factor, policy, size):
    sim, slow = with_a_slow_node_and_no_other(factor, replicas=4, elasticPolicy=policy)

    sim.rounds(15)

    assert (len(sim.running()), slow in sim.nodes().values()) == (size, size == 4)
    if size < 4:
        assert "SpeedRestored" in sim.reasons()
        assert [pod.avoided_nodes for pod in sim.pending()] == [{slow}]
        assert (sim.status.incidents[0].replicas, sim.status.incidents[0].steps_lost) == (size, 0)
    elif policy:
        assert "no faster without it" in sim.status.stragglers.message


def test_with_no_node_to_move_to_a_drop_has_the_rest_of_the_job_to_pay_for_a_slow_save():
    sim, _ = with_a_slow_node_and_no_other(2, **ELASTIC)
    sim.save(seconds=200)

    sim.rounds(15, until=lambda: sim.status.attempt == 2)

    assert "No node is free, and the job is faster on 3 pods." in sim.status.incidents[0].message


def test_a_drop_that_does_not_help_gives_the_node_back():
    sim, _ = with_a_slow_node_and_no_other(2, **ELASTIC)
    sim.rounds(8, until=lambda: sim.status.attempt == 2)

    sim.slow["all"] = 2
    sim.rounds(10)

    assert "MoveDidNotHelp" in sim.reasons()
    assert [pod.avoided_nodes for pod in sim.pending()] == [set()]
