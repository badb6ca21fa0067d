"""Shrinking, growing and spares."""

import pytest

from rtj.api.spec import JobSpec
from rtj.cluster.nodes import ClusterCapacity
from rtj.cluster.pods import PendingReason, PendingStage
from tests.unit.policy.crowded import NO_ROOM, Crowd
from tests.unit.policy.timed import TimedWorld, quarantined
from tests.unit.policy.world import TEMPLATE, World
from trainer_sidecar.protocol.pod import Health, HealthVerdict

ELASTIC = {"replicas": 4, "elasticPolicy": {"minReplicas": 2}}


def training(nodes, **spec):
    crowd = Crowd(nodes)
    world = crowd.submit(**spec)
    crowd.run(10)
    assert world.status.phase == "Running"
    return crowd, world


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
    world = World.training(**ELASTIC)
    before = world.nodes()

    world.remove(world.pod(node_rank))
    world.settle()

    assert world.nodes() == {rank: before[3 if rank == node_rank else rank] for rank in range(3)}
    assert [(each.kind, each.replicas) for each in world.status.incidents] == [("Preemption", 3)]
    assert [pod.node_rank for pod in world.pending()] == [3]
    assert (world.status.replicas, world.status.scheduling.relabel) == (3, [])


def test_sizes_two_and_four_never_run_at_three_and_lose_no_step():
    crowd, world = training(4, replicas=4, elasticPolicy={"sizes": [2, 4]})

    crowd.preempt("node2")
    crowd.run(120)
    assert "Training goes on with 2 pods" in world.status.waiting.message
    crowd.heal("node2")
    crowd.run(20)

    assert crowd.sizes == [4, 2, 4]
    assert [(each.kind, each.steps_lost) for each in world.status.incidents] == [("Preemption", 0), ("Rescale", 0)]
    assert (world.status.restarts_counted, world.status.waiting) == (0, None)


@pytest.mark.parametrize("delay", range(8))
@pytest.mark.parametrize("shape", [{}, {"elasticPolicy": {}}, {"spares": 1}])
def test_a_node_that_returns_in_the_middle_of_the_restart_adds_no_member(delay, shape):
    crowd, world = training(4, replicas=3, **shape)

    crowd.power_off("node2")
    crowd.run(30, until=lambda: world.status.incidents)
    crowd.run(delay)
    crowd.heal("node2")
    for _ in range(60):
        crowd.run(1)
        assert sum(world.orders[uid].attempt is not None for uid in world.pods if world.is_linked(uid)) <= 3

    assert (max(crowd.sizes), sorted(world.nodes())) == (3, [0, 1, 2])


def test_a_job_starts_small_when_that_is_all_there_is_and_not_below_its_minimum():
    crowd, world = training(2, **ELASTIC)
    assert (crowd.sizes, world.status.incidents) == ([2], [])
    assert "Shrunk" in world.reasons()

    crowd = Crowd(1)
    crowd.submit(**ELASTIC)
    crowd.run(50)
    assert crowd.sizes == []


@pytest.mark.parametrize(("late", "size"), [(20, 4), (40, 2)])
def test_a_start_waits_a_little_for_pods_that_are_on_their_way(late, size):
    world = World(**ELASTIC)
    world.settle()

    world.warm_up(world.pod(1), world.pod(3))
    world.wait(late)
    world.warm_up()

    assert (world.status.attempt, world.status.replicas) == (1, size)


def test_a_job_that_has_lost_all_its_pods_starts_again_at_its_full_size():
    world = World.training(**ELASTIC)
    world.pods.clear()
    world.wait(5)

    for node_rank in range(4):
        world.warm_up(world.pod(node_rank))
        world.wait(2)

    assert (world.status.attempt, world.status.replicas) == (2, 4)


def test_a_survivor_that_checks_its_gpus_is_waited_for_and_keeps_its_place():
    world = World.training(**ELASTIC, spares=1)
    before = world.nodes()
    for node_rank in (0, 1):
        world.report(world.pod(node_rank), health=Health(HealthVerdict.CHECKING))

    world.crash()
    world.wait(10)
    assert world.running() == []
    for node_rank in (0, 1):
        world.report(world.pod(node_rank), health=Health())
    world.settle()

    assert world.nodes() == before


def shrunk_to_two():
    world = World.training(**ELASTIC)
    for node_rank in (0, 1):
        world.remove(world.pod(node_rank))
    world.settle()
    world.step()
    return world


def test_growing_waits_for_warm_pods_and_takes_those_on_their_way_in_one_restart():
    world = shrunk_to_two()
    world.wait(100)
    world.warm_up(world.pod(3))
    world.wait(20)
    assert world.told_to_stop() == [False] * 2

    world.warm_up()
    world.save_and_stop()
    world.settle()

    assert (world.status.attempt, world.status.replicas) == (3, 4)


def test_a_job_that_can_be_whole_again_grows_at_once():
    world = shrunk_to_two()

    world.warm_up()

    assert world.told_to_stop() == [True] * 2


def test_growing_waits_out_a_long_evaluation_unless_a_notice_comes():
    world = shrunk_to_two()
    world.can_save()
    world.warm_up()
    world.wait(1000)
    assert world.told_to_stop() == [True] * 2

    world.taint(world.pod(0))
    world.wait(130)

    assert world.status.attempt == 3


def test_a_job_that_cannot_save_does_not_grow_by_itself():
    world = shrunk_to_two()
    for pod in world.running():
        world._advance(pod, saves_on_stop=False, last_step=1000)

    world.warm_up()
    world.wait(1000)

    assert world.told_to_stop() == [False] * 2


def test_a_node_that_comes_and_goes_is_soon_left_alone():
    crowd, world = training(4, **ELASTIC)

    for _ in range(20):
        crowd.preempt("node4")
        crowd.run(20)
        crowd.heal("node4")
        crowd.run(30)
    assert crowd.sizes == [4, 3, 4, 3, 4, 3]

    crowd.run(30)
    assert world.status.replicas == 4


def seconds_to_grow_back_after_losing_each_node(seconds_whole):
    crowd, world = training(4, **ELASTIC)
    for node in ("node4", "node3", "node2"):
        crowd.preempt(node)
        crowd.run(20)
        crowd.heal(node)
        yield crowd.run(200, until=lambda: world.status.replicas == 4 and not world.status.recovery)
        crowd.run(seconds_whole)


def test_losing_one_node_after_another_does_not_slow_growth():
    assert max(seconds_to_grow_back_after_losing_each_node(120)) < 15


def test_growth_that_never_pays_for_its_pauses_is_put_off():
    first, second, third = seconds_to_grow_back_after_losing_each_node(0)

    assert first < 15 <= second < 45 <= third


@pytest.mark.parametrize(("replicas", "size"), [(2, 2), (6, 5)])
def test_scaling_an_elastic_job_takes_what_there_is(replicas, size):
    crowd, world = training(5, **ELASTIC)

    world.spec["replicas"] = replicas
    crowd.run(20)

    assert (crowd.sizes, world.status.incidents[0].steps_lost) == ([4, size], 0)


def test_training_at_a_smaller_size_counts_as_loss():
    world = World.training(**ELASTIC)
    world.step(90)
    world.save()
    for node_rank in (0, 1):
        world.remove(world.pod(node_rank))
    world.settle()
    world.step(100)
    world.finish()

    assert world.status.goodput == pytest.approx(0.75, abs=0.01)


def test_a_spare_takes_a_noticed_pods_place_at_once_and_is_refilled():
    world = World.training(spares=1)
    spare = world.pod(3)
    assert (len(world.running()), world.status.spares) == (3, 1)

    world.taint(world.pod(0))
    world.settle()
    assert world.told_to_stop() == [True] * 3
    world.save_and_stop()
    world.settle()
    world.step()

    assert (world.pod(0).uid, world.orders[spare.uid].attempt.master_addr) == (spare.uid, spare.ip)
    assert (world.status.incidents[0].steps_lost, world.status.spares, world.pod(3).node) == (0, 0, None)
    assert "SparePromoted" in world.reasons()
    world.warm_up()
    assert (world.status.attempt, world.status.spares) == (2, 1)


def test_an_operator_killed_in_the_middle_of_a_promotion_finishes_it():
    world = World.training(spares=1)
    spare = world.pod(3)
    world.remove(world.pod(1))

    world.run_pass(killed_after_status=True)
    world.restart_operator()
    world.step()

    assert (world.status.attempt, world.nodes()[1], len(world.pods)) == (2, spare.node, 4)


@pytest.mark.parametrize("lost", [1, 2])
def test_lost_pods_are_replaced_at_once_whether_or_not_a_spare_covers_them(lost):
    world = World.training(spares=1)
    for node_rank in range(lost):
        world.remove(world.pod(node_rank))

    world.settle()

    assert len(world.pods) == 4


@pytest.mark.parametrize("unplaced", [1, 3])
def test_a_spare_never_blocks_the_start_even_by_taking_the_last_node(unplaced):
    world = World(spares=1)
    world.settle()
    world.change_pod(world.pod(unplaced), pending_reason=NO_ROOM)

    world.warm_up(*(world.pod(node_rank) for node_rank in range(4) if node_rank != unplaced))
    world.survey = ClusterCapacity(world.now + 100)
    world.wait(2000)

    assert (sorted(world.nodes()), world.status.waiting) == ([0, 1, 2], None)


DEATHS = {
    "crashed": lambda world, pod: world.end(pod, 1),
    "evicted": lambda world, pod: world.delete(pod),
    "vanished": lambda world, pod: world.remove(pod),
    "tainted": lambda world, pod: world.taint(pod),
    "powered off": lambda world, pod: world.power_off(pod),
    "unhealthy": lambda world, pod: world.report(pod, health=Health(HealthVerdict.UNHEALTHY)),
}


@pytest.mark.parametrize("death", DEATHS)
def test_a_dying_spare_is_replaced_and_disturbs_nothing(death):
    world = World.training(spares=1, runPolicy={"backoffLimit": 0})
    spare = world.pod(3)

    DEATHS[death](world, spare)
    world.wait(10)
    world.warm_up()

    assert world.pod(3).uid != spare.uid
    assert (world.status.attempt, world.status.incidents, world.told_to_stop()) == (1, [], [False] * 3)


def test_a_spare_that_fails_before_the_start_is_not_counted_and_a_replica_is():
    world = World(spares=1, runPolicy={"backoffLimit": 0})
    world.settle()

    world.end(world.pod(3), 1, "InitContainerError")
    world.wait(10)
    assert world.status.phase == "Pending"

    world.end(world.pod(0), 1, "InitContainerError")
    world.settle()
    assert world.status.phase == "Failed"


def test_a_spare_never_runs_what_follows_training():
    world = World.training(reaches_torchrun=True, spares=1)
    spare = world.pod(3)

    world.finish()
    for node_rank in range(3):
        world.report(world.pod(node_rank), done=True, ready_stage=None)
    world.settle()

    assert world.status.phase == "Succeeded"
    assert (world.orders[spare.uid].stages_done, world.orders[spare.uid].leave) == (0, True)


def test_a_spare_replaces_a_slow_node_at_once():
    world = TimedWorld.healthy(spares=1)
    spare = world.pod(3)

    world.slow[world.pod(1).node] = 2
    world.rounds(8)

    assert (world.nodes()[1], world.status.incidents[0].steps_lost) == (spare.node, 0)


@pytest.mark.parametrize("rounds_to_warm", [1, 8], ids=["before its review", "after it"])
def test_a_slow_node_is_left_at_once_where_its_replacement_takes_long_and_the_job_grows_back(rounds_to_warm):
    world = TimedWorld.healthy(warm_up_seconds=9, **ELASTIC)
    slow = world.pod(1).node
    world.slow[slow] = 2

    world.rounds(2)
    assert (len(world.running()), slow in world.nodes().values()) == (3, False)
    assert "Until then, the job is faster on 3 pods." in world.status.incidents[0].message

    world.rounds(rounds_to_warm)
    world.warm_up()
    world.rounds(10)
    moved, grown = world.status.incidents
    assert (len(world.running()), quarantined(world), world.reasons().count("SpeedRestored")) == (4, [slow], 1)
    assert (moved.steps_lost, grown.steps_lost, grown.kind) == (0, 0, "Rescale")
    assert moved.step_seconds_after == pytest.approx(1, rel=0.03)


def test_leaving_a_slow_node_soon_after_growing_does_not_put_off_the_next_growth():
    world = TimedWorld.healthy(warm_up_seconds=9, **ELASTIC)
    world.node_count = 16
    for _ in range(2):
        world.slow[world.pod(1).node] = 2
        world.rounds(8, until=lambda: len(world.running()) == 3)
        world.warm_up()
        world.wait(1)
        assert all(world.told_to_stop())
        world.obey_stop()
        world.status.incidents[-1].downtime_seconds = 60
        world.rounds(6)

    assert world.kinds() == ["Straggler", "Rescale"] * 2


def test_a_replacement_that_is_quick_is_waited_for_until_it_is_overdue():
    world = TimedWorld.healthy(warm_up_seconds=2, **ELASTIC)
    world.slow[world.pod(1).node] = 2

    world.rounds(2)
    assert (len(world.pending()), world.status.attempt) == (1, 1)

    world.rounds(1)
    assert (len(world.running()), world.status.attempt) == (3, 2)


def test_a_node_that_was_left_for_its_ranks_own_work_is_cleared_though_the_job_grew_back_first():
    world = TimedWorld.healthy(warm_up_seconds=9, **ELASTIC)
    world.slow[1] = 2
    world.rounds(2)
    assert len(world.running()) == 3

    world.warm_up()
    world.rounds(10)

    assert (len(world.running()), quarantined(world)) == (4, [])
    assert "lifted" in world.status.incidents[0].message


def with_a_slow_node_and_no_other(factor, **spec):
    world = TimedWorld.healthy(**spec)
    slow = world.pod(1).node
    world.slow[slow] = factor
    world.rounds(8, until=world.pending)
    world.change_pod(world.pending()[0], pending_reason=PendingReason(PendingStage.SCHEDULER))
    world.survey = ClusterCapacity(world.now + 10**6)
    return world, slow


@pytest.mark.parametrize(
    ("factor", "policy", "size"),
    [(2, {"minReplicas": 2}, 3), (1.6, {"sizes": [2, 4]}, 4), (3, {"sizes": [2, 4]}, 2), (3, None, 4)],
)
def test_a_straggler_that_cannot_be_replaced_is_dropped_only_if_the_job_is_then_faster(factor, policy, size):
    world, slow = with_a_slow_node_and_no_other(factor, replicas=4, elasticPolicy=policy)

    world.rounds(15)

    assert (len(world.running()), slow in world.nodes().values()) == (size, size == 4)
    if size < 4:
        assert "SpeedRestored" in world.reasons()
        assert [pod.avoided_nodes for pod in world.pending()] == [{slow}]
        assert (world.status.incidents[0].replicas, world.status.incidents[0].steps_lost) == (size, 0)
    elif policy:
        assert "no faster without it" in world.status.stragglers.message


def test_with_no_node_to_move_to_a_drop_has_the_rest_of_the_job_to_pay_for_a_slow_save():
    world, _ = with_a_slow_node_and_no_other(2, **ELASTIC)
    world.save(seconds=200)

    world.rounds(15, until=lambda: world.status.attempt == 2)

    assert "No node is free, and the job is faster on 3 pods." in world.status.incidents[0].message


def test_a_drop_that_does_not_help_gives_the_node_back():
    world, _ = with_a_slow_node_and_no_other(2, **ELASTIC)
    world.rounds(8, until=lambda: world.status.attempt == 2)

    world.slow["all"] = 2
    world.rounds(10)

    assert "MoveDidNotHelp" in world.reasons()
    assert [pod.avoided_nodes for pod in world.pending()] == [set()]
