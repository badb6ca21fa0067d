import pytest

from rtj.api.spec import JobSpec
from rtj.policy.stragglers import mitigation
from tests.unit.policy.timed import TimedWorld, quarantined

REPORT = {"action": "Report"}


def with_slow_node(**options):
    """Return a world in which node rank 1's node has just been named."""
    world = TimedWorld.healthy(**options)
    node = world.pod(1).node
    world.slow[node] = 2
    world.rounds(2)
    return world, node


def slow_from_the_start(culprit, **options):
    world = TimedWorld.training(**options)
    world.save()
    world.slow[culprit(world)] = 2
    return world


def replace_and_verify(world):
    world.warm_up()
    world.obey_stop()
    world.rounds(3)


def actions(world):
    return [(incident.action, incident.cause, incident.node) for incident in world.status.incidents]


def test_a_slow_node_trains_on_until_its_replacement_is_warm_and_speed_comes_back():
    world, node = with_slow_node()
    [replacement] = world.pending()
    assert (replacement.node_rank, replacement.avoided_nodes) == (1, {node})
    assert actions(world) == [("Replace", "Node", node)]
    world.rounds(20)
    assert (world.status.attempt, quarantined(world), len(world.pending())) == (1, [], 1)

    replace_and_verify(world)
    [incident] = world.status.incidents
    assert (incident.kind, incident.rank, incident.steps_lost, incident.counted) == ("Straggler", 1, 0, False)
    assert (incident.step_seconds_before, incident.step_seconds_after) == pytest.approx((2, 1), rel=0.03)
    assert node not in world.nodes().values()
    assert quarantined(world) == [node]
    assert world.reasons().count("SpeedRestored") == world.reasons().count("StragglerFound") == 1
    world.rounds(40)
    assert (world.status.attempt, world.status.stragglers.suspects, world.status.stragglers.move) == (2, [], None)


@pytest.mark.parametrize("section", ["data", "forward", "backward"])
def test_the_rank_and_the_section_are_named(section):
    world = TimedWorld.healthy(stragglers=REPORT)
    world.slow[2, section] = 10
    world.rounds(2)
    state, [incident] = world.status.stragglers, world.status.incidents
    assert {(each.rank, each.section) for each in (incident, *state.suspects, state.scores[0])} == {(2, section)}
    assert (state.scores[0].relative, state.scores[0].individual) == pytest.approx((0.1, 0.1), abs=0.01)


def test_a_pause_a_rotating_delay_and_a_slowdown_of_all_restart_nothing():
    world = TimedWorld.healthy()
    for slow in [{1: 6}, {}, {}, *({rank % 3: 2} for rank in range(30)), *[{"all": 2}] * 20]:
        world.slow = slow
        world.rounds(1)
    assert (world.status.attempt, world.status.incidents, world.pending()) == (1, [], [])


@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.parametrize("operator_restarts", [False, True])
def test_slowness_that_follows_its_rank_is_the_workloads(rank, operator_restarts):
    world = slow_from_the_start(lambda _: rank)
    pods, nodes = set(world.pods), world.nodes()
    world.rounds(5, until=lambda: world.status.attempt == 2)
    for _ in range(5):
        if operator_restarts:
            world.restart_operator()
        world.rounds(8)
    assert world.nodes()[rank] != nodes[rank]
    assert (set(world.pods), world.status.attempt, world.status.strikes) == (pods, 2, [])
    assert actions(world) == [("Restart", "Workload", None)]
    assert world.status.incidents[0].steps_lost == 0
    assert ([each.rank for each in world.status.stragglers.workload], world.status.stragglers.suspects) == ([rank], [])


@pytest.mark.parametrize("operator_restarts", [False, True])
def test_slowness_that_stays_with_its_node_through_a_swap_is_the_nodes(operator_restarts):
    world = slow_from_the_start(lambda world: world.pod(1).node)
    node = world.pod(1).node
    world.rounds(5, until=lambda: world.status.attempt == 2)
    assert (world.pod(2).node, actions(world)) == (node, [("Restart", "Unknown", None)])
    if operator_restarts:
        world.restart_operator()
    world.rounds(3)
    assert [pod.node_rank for pod in world.pending()] == [2]
    replace_and_verify(world)
    assert actions(world) == [("Restart", "Node", node), ("Replace", "Node", node)]
    assert quarantined(world) == [node]


def test_a_swap_survives_an_operator_that_dies_between_the_two_labels():
    world = slow_from_the_start(lambda _: 1)
    first, second = world.pod(1), world.pod(2)
    world._relabel = lambda pod: pod.uid == first.uid and TimedWorld._relabel(world, pod)
    world.settle = lambda: [world.run_pass() for _ in range(5)]
    world.rounds(5, until=lambda: world.status.attempt == 2)
    assert (world.orders[first.uid].node_rank, world.orders[second.uid].node_rank, len(world.pods)) == (2, 1, 3)
    del world._relabel, world.settle
    world.restart_operator()
    assert (world.pod(2).uid, world.pod(1).uid, world.status.scheduling.relabel) == (first.uid, second.uid, [])


def command(*words, **container):
    return {"spec": {"containers": [{"name": "trainer", "image": "i", "command": list(words), **container}]}}


@pytest.mark.parametrize(
    ("template", "is_safe"),
    [
        (command("torchrun", "--node-rank=$(RANK)", "train.py"), True),
        (command("python3", "-m", "torch.distributed.run", args=["train.py"]), True),
        (command("/bin/bash", "-ec", "cd /work && exec torchrun --node_rank $RANK \\\n train.py\n"), True),
        (command("torchrun", "train.py", "--shard=$(RANK)"), False),
        (command("torchrun", "train.py", env=[{"name": "SHARD", "value": "$(PET_NODE_RANK)"}]), False),
        (command("sh", "-c", "./fetch.sh && torchrun train.py"), False),
        (command("sh", "-c", "torchrun train.py; ./upload.sh"), False),
        (command("./run.sh"), False),
    ],
)
def test_pods_swap_only_if_their_command_cannot_have_kept_its_rank(template, is_safe):
    spec = JobSpec.model_validate({"replicas": 2, "template": template})
    assert (mitigation.can_swap(spec, reaches_torchrun=True), mitigation.can_swap(spec, reaches_torchrun=False)) == (
        is_safe,
        True,
    )


@pytest.mark.parametrize("is_the_node", [True, False])
def test_where_pods_cannot_swap_a_move_to_another_node_is_the_test(is_the_node):
    world = slow_from_the_start(
        lambda world: world.pod(1).node if is_the_node else 1, template=command("./run.sh"), reaches_torchrun=True
    )
    node = world.pod(1).node
    world.rounds(3)
    world.warm_up()
    world.obey_stop()
    assert (world.status.attempt, actions(world), world.status.strikes) == (2, [("Replace", "Unknown", None)], [])
    world.rounds(20)
    assert actions(world) == [("Replace", "Node", node) if is_the_node else ("Replace", "Workload", None)]
    assert quarantined(world) == [node] * is_the_node


def test_a_rank_whose_work_grows_gets_no_node_quarantined_and_two_such_moves_are_the_last():
    world = TimedWorld.healthy(replicas=8)
    for rank in (1, 6):
        world.slow[rank] = 2 + rank
        world.rounds(2)
        world.warm_up()
        world.obey_stop()
        world.rounds(6)
        assert (world.status.strikes, world.reasons().count("NodeQuarantined")) == ([], 0)
        assert actions(world)[-1] == ("Replace", "Workload", None)
    world.slow[world.pod(3).node] = 20
    world.rounds(10)
    assert [incident.action for incident in world.status.incidents] == ["Replace", "Replace", "Report"]
    assert "two moves" in world.status.stragglers.message
    assert not world.pending()


def test_two_slow_nodes_are_replaced_in_turn():
    world = TimedWorld.healthy(replicas=8)
    world.node_count = 16
    nodes = {world.pod(2).node: 2, world.pod(5).node: 3}
    world.slow |= nodes
    for _ in range(12):
        world.rounds(3)
        world.warm_up()
        world.obey_stop()
    assert set(quarantined(world)) == set(nodes)
    assert not set(nodes) & set(world.nodes().values())


def test_restart_keeps_the_pods_and_gives_up_after_two():
    world, node = with_slow_node(stragglers={"action": "Restart"})
    world.rounds(30)
    assert actions(world) == [("Restart", "Unknown", None)] * 2 + [("Report", "Node", node)]
    assert (world.status.attempt, world.pod(1).node, world.status.strikes) == (3, node, [])
    assert world.status.restarts_counted == 0


def test_stop_saves_and_suspends_and_the_job_resumes_like_any_other():
    world, node = with_slow_node(stragglers={"action": "Stop"})
    assert (world.spec["suspend"], world.status.phase) == (True, "Suspended")
    assert world.status.checkpoint_step == world.status.step
    assert (actions(world), world.status.incidents[0].steps_lost) == ([("Stop", "Node", node)], 0)
    for pod in list(world.pods.values()):
        world.remove(pod)
    world.spec["suspend"] = False
    world.settle()
    assert (world.suspect_nodes, world.pod(1).avoided_nodes) == ({node}, set())
    world.warm_up()
    world.rounds(10)
    assert (world.spec["suspend"], world.status.phase, world.status.attempt) == (False, "Running", 2)


def test_a_job_that_cannot_save_on_request_is_only_reported_once():
    for world in (TimedWorld.training(uses_training=False), TimedWorld.healthy()):
        world.saves_on_stop = False
        world.rounds(4)
        for slow in ({1: 2}, {}) * 3 + ({1: 2},):
            world.slow = slow
            world.rounds(6)
        assert actions(world) == [("Report", "Node", world.pod(1).node)]
        assert "can't save on request" in world.status.stragglers.message
        assert (world.status.attempt, world.pending()) == (1, [])


def test_a_job_that_has_not_saved_yet_is_asked_to_before_it_moves():
    world = TimedWorld.training()
    world.rounds(4)
    request = world.orders[world.pod(0).uid].checkpointing.request
    world.slow[world.pod(1).node] = 2
    world.rounds(2)
    world.warm_up()
    assert world.orders[world.pod(0).uid].checkpointing.request != request
    assert not any(world.told_to_stop())
    world.save()
    world.settle()
    assert all(world.told_to_stop())


@pytest.mark.parametrize(
    ("steps_left", "save_seconds", "moves"), [(100, 50, True), (100, 150, False), (None, 1900, False)]
)
def test_a_move_must_gain_more_than_it_costs(steps_left, save_seconds, moves):
    world = TimedWorld.healthy()
    world.save(save_seconds)
    world.last_step = steps_left and world.status.step + steps_left
    world.slow[world.pod(1).node] = 2
    world.rounds(2)
    assert bool(world.pending()) == moves
    assert moves or "cost more" in world.status.stragglers.message


def test_a_node_that_is_not_the_slowest_is_not_worth_a_move():
    world = TimedWorld.training(replicas=8)
    world.slow = dict.fromkeys((4, 5, 6, 7), 2)
    world.save()
    world.rounds(6)
    world.slow[world.pod(1).node] = 1.7
    world.rounds(6)
    assert (actions(world), world.pending()) == ([("Report", "Node", world.pod(1).node)], [])


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.slow.clear(),
        lambda world: world.spec.update(stragglers=REPORT),
        lambda world: world.spec.update(stragglers={"relativeThreshold": 0.4, "individualThreshold": 0.4}),
        lambda world: world.spec.update(stragglers={"relativeScores": False, "individualScores": False}),
    ],
)
def test_a_pending_move_is_cancelled_when_its_reason_goes(change):
    world, _ = with_slow_node()
    change(world)
    world.rounds(3)
    assert (world.pending(), world.status.stragglers.move, world.status.attempt) == ([], None, 1)
    assert ([incident.action for incident in world.status.incidents], world.status.strikes) == (["Report"], [])


def test_a_new_threshold_or_action_applies_to_the_same_pods():
    world, node = with_slow_node(stragglers={"relativeThreshold": 0.3, "individualThreshold": 0.3})
    pods = set(world.pods)
    assert world.status.stragglers.suspects == []
    world.spec["stragglers"] = REPORT
    world.rounds(3)
    assert [each.node for each in world.status.stragglers.suspects] == [node]
    world.spec["stragglers"] = {"action": "Restart", "reportInterval": "3s"}
    world.rounds(1)
    assert (world.status.attempt, set(world.pods)) == (2, pods)
    assert {orders.report_seconds for orders in world.orders.values()} == {3}


def test_a_preemption_does_not_wait_for_a_stragglers_replacement():
    world, node = with_slow_node()
    world.taint(world.pod(2))
    world.settle()
    assert [(pod.node_rank, node in pod.avoided_nodes) for pod in world.pending()] == [(2, False)]
    world.warm_up()
    assert all(world.told_to_stop())


def test_a_crash_during_the_wait_restarts_on_the_slow_node_and_the_move_is_planned_again():
    world, node = with_slow_node()
    world.crash(0)
    assert (world.status.attempt, world.pod(1).node) == (2, node)
    world.step(1)
    world.save()
    world.rounds(2)
    assert [incident.action for incident in world.status.incidents] == ["Restart", "Replace"]
    assert len(world.pending()) == 1


def test_a_pending_move_and_its_proof_outlive_the_operator():
    world, node = with_slow_node()
    [replacement] = world.pending()
    world.restart_operator()
    world.rounds(6)
    assert (world.pending(), actions(world)) == ([replacement], [("Replace", "Node", node)])
    replace_and_verify(world)
    assert (world.status.attempt, quarantined(world)) == (2, [node])


def test_where_waits_cannot_be_told_apart_no_rank_is_named_and_the_job_says_so():
    world = TimedWorld.training()
    world.slow[1] = 2
    world.rounds(6, unreliable_reason="the model is compiled with its collectives")
    assert world.reasons().count("StragglersUnseen") == 1
    assert "compiled" in world.status.stragglers.message
    assert (world.status.incidents, world.status.stragglers.scores) == ([], [])


def test_only_the_first_pod_gets_the_scores_and_status_keeps_the_worst_five():
    world = TimedWorld.healthy(replicas=16, stragglers={"scoresToLog": 3, **REPORT})
    world.slow[9] = 2
    world.rounds(2)
    [scores] = [orders.scores for orders in world.orders.values() if orders.scores]
    assert scores == world.orders[world.pod(0).uid].scores
    assert (len(scores.worst), len(scores.best), len(world.status.stragglers.scores)) == (3, 3, 5)
    assert (scores.worst[0].rank, scores.suspects, scores.metrics()["stragglers/worst_rank"]) == (9, (9,), 9)


def test_a_score_that_is_switched_off_is_neither_shown_nor_acted_on():
    world = slow_from_the_start(lambda _: 1, stragglers={"relativeScores": False})
    world.rounds(10)
    assert {each.relative for each in world.status.stragglers.scores} == {None}
    assert world.status.incidents == []


@pytest.mark.parametrize("is_the_node", [True, False])
def test_noise_does_not_pass_for_the_result_of_a_move(is_the_node):
    for seed in range(10):
        world = slow_from_the_start(
            lambda world: world.pod(1).node if is_the_node else 1,
            template=command("./run.sh"),
            reaches_torchrun=True,
            replicas=4,
            seed=seed,
        )
        node, world.noise = world.pod(1).node, 0.15
        world.rounds(40, until=world.pending)
        world.warm_up()
        world.obey_stop()
        world.rounds(8)
        assert (world.status.attempt, quarantined(world)) == (2, [node] * is_the_node)


def test_a_move_waits_for_a_long_save_but_not_for_a_hang_or_under_notice():
    for trouble in (lambda world: world.deadlock(300, culprit=0), lambda world: world.taint(world.pod(0))):
        world, _ = with_slow_node()
        world.warm_up()
        world.wait(1000)
        assert world.status.live.stop
        trouble(world)
        world.wait(121)
        assert not (world.status.live and world.status.live.stop)


def test_a_job_whose_replacement_is_lost_as_it_saves_continues_on_the_slow_node():
    world, node = with_slow_node()
    [replacement] = world.pending()
    world.warm_up()
    world.remove(replacement)
    world.settle()
    world.obey_stop()
    assert (world.status.attempt, world.pod(1).node, world.status.strikes) == (2, node, [])


def test_a_job_that_is_pinned_to_its_node_is_only_reported():
    world, _ = with_slow_node(template={"spec": {**command("python", "train.py")["spec"], "nodeName": "big"}})
    assert (world.pending(), world.status.incidents[0].action) == ([], "Report")


@pytest.mark.parametrize("change", [{"suspend": True}, {"replicas": 2}])
def test_a_move_that_cannot_be_checked_leaves_no_quarantine(change):
    world, _ = with_slow_node()
    world.warm_up()
    world.obey_stop()
    world.spec.update(change)
    world.settle()
    world.obey_stop()
    assert (quarantined(world), world.status.stragglers.move) == ([], None)


def test_a_move_is_not_checked_against_the_commands_next_program():
    world = slow_from_the_start(lambda _: 1, template=command("./run.sh"), reaches_torchrun=True)
    world.rounds(3)
    world.warm_up()
    world.obey_stop()
    world.finish()
    assert (world.status.stragglers.move, world.status.strikes) == (None, [])


def test_a_patch_does_not_act_on_a_verdict_under_the_old_thresholds():
    world, _ = with_slow_node(stragglers=REPORT)
    world.spec["stragglers"] = {"action": "Stop", "relativeThreshold": 0.3, "individualThreshold": 0.3}
    world.settle()
    world.rounds(3)
    assert (world.spec["suspend"], world.status.stragglers.suspects) == (False, [])


def test_reported_nodes_that_take_turns_at_being_the_slowest_have_one_incident_each():
    world = TimedWorld.healthy(replicas=16, stragglers=REPORT)
    world.slow = {world.pod(3).node: 2, world.pod(9).node: 2}
    world.rounds(60)
    assert len(world.status.incidents) == world.reasons().count("Straggler") == 2


def test_a_job_that_is_stopped_again_and_again_can_still_resume_on_the_node():
    world, node = with_slow_node(stragglers={"action": "Stop"})
    for _ in range(3):
        for pod in list(world.pods.values()):
            world.remove(pod)
        world.spec["suspend"] = False
        world.wait(100)
        world.warm_up(world.pod(1), node=node)
        world.warm_up()
        world.step(1)
        world.save()
        world.rounds(4)
    assert ([incident.action for incident in world.status.incidents], quarantined(world)) == (["Stop"] * 4, [])
