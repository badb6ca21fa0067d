import pytest

from rtj.api.spec import JobSpec
from rtj.policy.stragglers import mitigation
from tests.unit.policy.timed import TimedSimulation, quarantined

REPORT = {"action": "Report"}


def with_slow_node(**options):
    """Return a world in which node rank 1's node has just been named."""
    sim = TimedSimulation.healthy(**options)
    node = sim.pod(1).node
    sim.slow[node] = 2
    sim.rounds(2)
    return sim, node


def slow_from_the_start(culprit, **options):
    sim = TimedSimulation.training(**options)
    sim.save()
    sim.slow[culprit(sim)] = 2
    return sim


def replace_and_verify(sim):
    sim.warm_up()
    sim.obey_stop()
    sim.rounds(3)


def actions(sim):
    return [(incident.action, incident.cause, incident.node) for incident in sim.status.incidents]


def test_a_slow_node_trains_on_until_its_replacement_is_warm_and_speed_comes_back():
    sim, node = with_slow_node()
    [replacement] = sim.pending()
    assert (replacement.node_rank, replacement.avoided_nodes) == (1, {node})
    assert actions(sim) == [("Replace", "Node", node)]
    sim.rounds(20)
    assert (sim.status.attempt, quarantined(sim), len(sim.pending())) == (1, [], 1)

    replace_and_verify(sim)
    [incident] = sim.status.incidents
    assert (incident.kind, incident.rank, incident.steps_lost, incident.counted) == ("Straggler", 1, 0, False)
    assert (incident.step_seconds_before, incident.step_seconds_after) == pytest.approx((2, 1), rel=0.03)
    assert node not in sim.nodes().values()
    assert quarantined(sim) == [node]
    assert sim.reasons().count("SpeedRestored") == sim.reasons().count("StragglerFound") == 1
    sim.rounds(40)
    assert (sim.status.attempt, sim.status.stragglers.suspects, sim.status.stragglers.move) == (2, [], None)


@pytest.mark.parametrize("section", ["data", "forward", "backward"])
def test_the_rank_and_the_section_are_named(section):
    sim = TimedSimulation.healthy(stragglers=REPORT)
    sim.slow[2, section] = 10
    sim.rounds(2)
    state, [incident] = sim.status.stragglers, sim.status.incidents
    assert {(each.rank, each.section) for each in (incident, *state.suspects, state.scores[0])} == {(2, section)}
    assert (state.scores[0].relative, state.scores[0].individual) == pytest.approx((0.1, 0.1), abs=0.01)


def test_a_pause_a_rotating_delay_and_a_slowdown_of_all_restart_nothing():
    sim = TimedSimulation.healthy()
    for slow in [{1: 6}, {}, {}, *({rank % 3: 2} for rank in range(30)), *[{"all": 2}] * 20]:
        sim.slow = slow
        sim.rounds(1)
    assert (sim.status.attempt, sim.status.incidents, sim.pending()) == (1, [], [])


@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.parametrize("operator_restarts", [False, True])
def test_slowness_that_follows_its_rank_is_the_workloads(rank, operator_restarts):
    sim = slow_from_the_start(lambda _: rank)
    pods, nodes = set(sim.pods), sim.nodes()
    sim.rounds(5, until=lambda: sim.status.attempt == 2)
    for _ in range(5):
        if operator_restarts:
            sim.restart_operator()
        sim.rounds(8)
    assert sim.nodes()[rank] != nodes[rank]
    assert (set(sim.pods), sim.status.attempt, sim.status.strikes) == (pods, 2, [])
    assert actions(sim) == [("Restart", "Workload", None)]
    assert sim.status.incidents[0].steps_lost == 0
    assert ([each.rank for each in sim.status.stragglers.workload], sim.status.stragglers.suspects) == ([rank], [])


@pytest.mark.parametrize("operator_restarts", [False, True])
def test_slowness_that_stays_with_its_node_through_a_swap_is_the_nodes(operator_restarts):
    sim = slow_from_the_start(lambda sim: sim.pod(1).node)
    node = sim.pod(1).node
    sim.rounds(5, until=lambda: sim.status.attempt == 2)
    assert (sim.pod(2).node, actions(sim)) == (node, [("Restart", "Unknown", None)])
    if operator_restarts:
        sim.restart_operator()
    sim.rounds(3)
    assert [pod.node_rank for pod in sim.pending()] == [2]
    replace_and_verify(sim)
    assert actions(sim) == [("Restart", "Node", node), ("Replace", "Node", node)]
    assert quarantined(sim) == [node]


def test_a_swap_survives_an_operator_that_dies_between_the_two_labels():
    sim = slow_from_the_start(lambda _: 1)
    first, second = sim.pod(1), sim.pod(2)
    sim._relabel = lambda pod: pod.uid == first.uid and TimedSimulation._relabel(sim, pod)
    sim.reconcile = lambda: [sim.reconcile_once() for _ in range(5)]
    sim.rounds(5, until=lambda: sim.status.attempt == 2)
    assert (sim.desired[first.uid].node_rank, sim.desired[second.uid].node_rank, len(sim.pods)) == (2, 1, 3)
    del sim._relabel, sim.reconcile
    sim.restart_operator()
    assert (sim.pod(2).uid, sim.pod(1).uid, sim.status.scheduling.relabel) == (first.uid, second.uid, [])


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
    sim = slow_from_the_start(
        lambda sim: sim.pod(1).node if is_the_node else 1, template=command("./run.sh"), reaches_torchrun=True
    )
    node = sim.pod(1).node
    sim.rounds(3)
    sim.warm_up()
    sim.obey_stop()
    assert (sim.status.attempt, actions(sim), sim.status.strikes) == (2, [("Replace", "Unknown", None)], [])
    sim.rounds(20)
    assert actions(sim) == [("Replace", "Node", node) if is_the_node else ("Replace", "Workload", None)]
    assert quarantined(sim) == [node] * is_the_node


def test_a_rank_whose_work_grows_gets_no_node_quarantined_and_two_such_moves_are_the_last():
    sim = TimedSimulation.healthy(replicas=8)
    for rank in (1, 6):
        sim.slow[rank] = 2 + rank
        sim.rounds(2)
        sim.warm_up()
        sim.obey_stop()
        sim.rounds(6)
        assert (sim.status.strikes, sim.reasons().count("NodeQuarantined")) == ([], 0)
        assert actions(sim)[-1] == ("Replace", "Workload", None)
    sim.slow[sim.pod(3).node] = 20
    sim.rounds(10)
    assert [incident.action for incident in sim.status.incidents] == ["Replace", "Replace", "Report"]
    assert "two moves" in sim.status.stragglers.message
    assert not sim.pending()


def test_two_slow_nodes_are_replaced_in_turn():
    sim = TimedSimulation.healthy(replicas=8)
    sim.node_count = 16
    nodes = {sim.pod(2).node: 2, sim.pod(5).node: 3}
    sim.slow |= nodes
    for _ in range(12):
        sim.rounds(3)
        sim.warm_up()
        sim.obey_stop()
    assert set(quarantined(sim)) == set(nodes)
    assert not set(nodes) & set(sim.nodes().values())


def test_restart_keeps_the_pods_and_gives_up_after_two():
    sim, node = with_slow_node(stragglers={"action": "Restart"})
    sim.rounds(30)
    assert actions(sim) == [("Restart", "Unknown", None)] * 2 + [("Report", "Node", node)]
    assert (sim.status.attempt, sim.pod(1).node, sim.status.strikes) == (3, node, [])
    assert sim.status.restarts_counted == 0


def test_stop_saves_and_suspends_and_the_job_resumes_like_any_other():
    sim, node = with_slow_node(stragglers={"action": "Stop"})
    assert (sim.spec["suspend"], sim.status.phase) == (True, "Suspended")
    assert sim.status.checkpoint_step == sim.status.step
    assert (actions(sim), sim.status.incidents[0].steps_lost) == ([("Stop", "Node", node)], 0)
    for pod in list(sim.pods.values()):
        sim.remove(pod)
    sim.spec["suspend"] = False
    sim.reconcile()
    assert (sim.suspect_nodes, sim.pod(1).avoided_nodes) == ({node}, set())
    sim.warm_up()
    sim.rounds(10)
    assert (sim.spec["suspend"], sim.status.phase, sim.status.attempt) == (False, "Running", 2)


def test_a_job_that_cannot_save_on_request_is_only_reported_once():
    for sim in (TimedSimulation.training(uses_training=False), TimedSimulation.healthy()):
        sim.saves_on_stop = False
        sim.rounds(4)
        for slow in ({1: 2}, {}) * 3 + ({1: 2},):
            sim.slow = slow
            sim.rounds(6)
        assert actions(sim) == [("Report", "Node", sim.pod(1).node)]
        assert "can't save on request" in sim.status.stragglers.message
        assert (sim.status.attempt, sim.pending()) == (1, [])


def test_a_job_that_has_not_saved_yet_is_asked_to_before_it_moves():
    sim = TimedSimulation.training()
    sim.rounds(4)
    request = sim.desired[sim.pod(0).uid].checkpointing.request
    sim.slow[sim.pod(1).node] = 2
    sim.rounds(2)
    sim.warm_up()
    assert sim.desired[sim.pod(0).uid].checkpointing.request != request
    assert not any(sim.told_to_stop())
    sim.save()
    sim.reconcile()
    assert all(sim.told_to_stop())


@pytest.mark.parametrize(
    ("steps_left", "save_seconds", "moves"), [(100, 50, True), (100, 150, False), (None, 1900, False)]
)
def test_a_move_must_gain_more_than_it_costs(steps_left, save_seconds, moves):
    sim = TimedSimulation.healthy()
    sim.save(save_seconds)
    sim.last_step = steps_left and sim.status.step + steps_left
    sim.slow[sim.pod(1).node] = 2
    sim.rounds(2)
    assert bool(sim.pending()) == moves
    assert moves or "cost more" in sim.status.stragglers.message


def test_a_node_that_is_not_the_slowest_is_not_worth_a_move():
    sim = TimedSimulation.training(replicas=8)
    sim.slow = dict.fromkeys((4, 5, 6, 7), 2)
    sim.save()
    sim.rounds(6)
    sim.slow[sim.pod(1).node] = 1.7
    sim.rounds(6)
    assert (actions(sim), sim.pending()) == ([("Report", "Node", sim.pod(1).node)], [])


@pytest.mark.parametrize(
    "change",
    [
        lambda sim: sim.slow.clear(),
        lambda sim: sim.spec.update(stragglers=REPORT),
        lambda sim: sim.spec.update(stragglers={"relativeThreshold": 0.4, "individualThreshold": 0.4}),
        lambda sim: sim.spec.update(stragglers={"relativeScores": False, "individualScores": False}),
    ],
)
def test_a_pending_move_is_cancelled_when_its_reason_goes(change):
    sim, _ = with_slow_node()
    change(sim)
    sim.rounds(3)
    assert (sim.pending(), sim.status.stragglers.move, sim.status.attempt) == ([], None, 1)
    assert ([incident.action for incident in sim.status.incidents], sim.status.strikes) == (["Report"], [])


def test_a_new_threshold_or_action_applies_to_the_same_pods():
    sim, node = with_slow_node(stragglers={"relativeThreshold": 0.3, "individualThreshold": 0.3})
    pods = set(sim.pods)
    assert sim.status.stragglers.suspects == []
    sim.spec["stragglers"] = REPORT
    sim.rounds(3)
    assert [each.node for each in sim.status.stragglers.suspects] == [node]
    sim.spec["stragglers"] = {"action": "Restart", "reportInterval": "3s"}
    sim.rounds(1)
    assert (sim.status.attempt, set(sim.pods)) == (2, pods)
    assert {desired.report_seconds for desired in sim.desired.values()} == {3}


def test_a_preemption_does_not_wait_for_a_stragglers_replacement():
    sim, node = with_slow_node()
    sim.taint(sim.pod(2))
    sim.reconcile()
    assert [(pod.node_rank, node in pod.avoided_nodes) for pod in sim.pending()] == [(2, False)]
    sim.warm_up()
    assert all(sim.told_to_stop())


def test_a_crash_during_the_wait_restarts_on_the_slow_node_and_the_move_is_planned_again():
    sim, node = with_slow_node()
    sim.crash(0)
    assert (sim.status.attempt, sim.pod(1).node) == (2, node)
    sim.step(1)
    sim.save()
    sim.rounds(2)
    assert [incident.action for incident in sim.status.incidents] == ["Restart", "Replace"]
    assert len(sim.pending()) == 1


def test_a_pending_move_and_its_proof_outlive_the_operator():
    sim, node = with_slow_node()
    [replacement] = sim.pending()
    sim.restart_operator()
    sim.rounds(6)
    assert (sim.pending(), actions(sim)) == ([replacement], [("Replace", "Node", node)])
    replace_and_verify(sim)
    assert (sim.status.attempt, quarantined(sim)) == (2, [node])


def test_where_waits_cannot_be_told_apart_no_rank_is_named_and_the_job_says_so():
    sim = TimedSimulation.training()
    sim.slow[1] = 2
    sim.rounds(6, unreliable_reason="the model is compiled with its collectives")
    assert sim.reasons().count("StragglersUnseen") == 1
    assert "compiled" in sim.status.stragglers.message
    assert (sim.status.incidents, sim.status.stragglers.scores) == ([], [])


def test_only_the_first_pod_gets_the_scores_and_status_keeps_the_worst_five():
    sim = TimedSimulation.healthy(replicas=16, stragglers={"scoresToLog": 3, **REPORT})
    sim.slow[9] = 2
    sim.rounds(2)
    [scores] = [desired.scores for desired in sim.desired.values() if desired.scores]
    assert scores == sim.desired[sim.pod(0).uid].scores
    assert (len(scores.worst), len(scores.best), len(sim.status.stragglers.scores)) == (3, 3, 5)
    assert (scores.worst[0].rank, scores.suspects, scores.metrics()["stragglers/worst_rank"]) == (9, (9,), 9)


def test_a_score_that_is_switched_off_is_neither_shown_nor_acted_on():
    sim = slow_from_the_start(lambda _: 1, stragglers={"relativeScores": False})
    sim.rounds(10)
    assert {each.relative for each in sim.status.stragglers.scores} == {None}
    assert sim.status.incidents == []


@pytest.mark.parametrize("is_the_node", [True, False])
def test_noise_does_not_pass_for_the_result_of_a_move(is_the_node):
    for seed in range(10):
        sim = slow_from_the_start(
            lambda sim: sim.pod(1).node if is_the_node else 1,
            template=command("./run.sh"),
            reaches_torchrun=True,
            replicas=4,
            seed=seed,
        )
        node, sim.noise = sim.pod(1).node, 0.15
        sim.rounds(40, until=sim.pending)
        sim.warm_up()
        sim.obey_stop()
        sim.rounds(8)
        assert (sim.status.attempt, quarantined(sim)) == (2, [node] * is_the_node)


def test_a_move_waits_for_a_long_save_but_not_for_a_hang_or_under_notice():
    for trouble in (lambda sim: sim.deadlock(300, culprit=0), lambda sim: sim.taint(sim.pod(0))):
        sim, _ = with_slow_node()
        sim.warm_up()
        sim.wait(1000)
        assert sim.status.live.stop
        trouble(sim)
        sim.wait(121)
        assert not (sim.status.live and sim.status.live.stop)


def test_a_job_whose_replacement_is_lost_as_it_saves_continues_on_the_slow_node():
    sim, node = with_slow_node()
    [replacement] = sim.pending()
    sim.warm_up()
    sim.remove(replacement)
    sim.reconcile()
    sim.obey_stop()
    assert (sim.status.attempt, sim.pod(1).node, sim.status.strikes) == (2, node, [])


def test_a_job_that_is_pinned_to_its_node_is_only_reported():
    sim, _ = with_slow_node(template={"spec": {**command("python", "train.py")["spec"], "nodeName": "big"}})
    assert (sim.pending(), sim.status.incidents[0].action) == ([], "Report")


@pytest.mark.parametrize("change", [{"suspend": True}, {"replicas": 2}])
def test_a_move_that_cannot_be_checked_leaves_no_quarantine(change):
    sim, _ = with_slow_node()
    sim.warm_up()
    sim.obey_stop()
    sim.spec.update(change)
    sim.reconcile()
    sim.obey_stop()
    assert (quarantined(sim), sim.status.stragglers.move) == ([], None)


def test_a_move_is_not_checked_against_the_commands_next_program():
    sim = slow_from_the_start(lambda _: 1, template=command("./run.sh"), reaches_torchrun=True)
    sim.rounds(3)
    sim.warm_up()
    sim.obey_stop()
    sim.finish()
    assert (sim.status.stragglers.move, sim.status.strikes) == (None, [])


def test_a_patch_does_not_act_on_a_verdict_under_the_old_thresholds():
    sim, _ = with_slow_node(stragglers=REPORT)
    sim.spec["stragglers"] = {"action": "Stop", "relativeThreshold": 0.3, "individualThreshold": 0.3}
    sim.reconcile()
    sim.rounds(3)
    assert (sim.spec["suspend"], sim.status.stragglers.suspects) == (False, [])


def test_reported_nodes_that_take_turns_at_being_the_slowest_have_one_incident_each():
    sim = TimedSimulation.healthy(replicas=16, stragglers=REPORT)
    sim.slow = {sim.pod(3).node: 2, sim.pod(9).node: 2}
    sim.rounds(60)
    assert len(sim.status.incidents) == sim.reasons().count("Straggler") == 2


def test_a_job_that_is_stopped_again_and_again_can_still_resume_on_the_node():
    sim, node = with_slow_node(stragglers={"action": "Stop"})
    for _ in range(3):
        for pod in list(sim.pods.values()):
            sim.remove(pod)
        sim.spec["suspend"] = False
        sim.wait(100)
        sim.warm_up(sim.pod(1), node=node)
        sim.warm_up()
        sim.step(1)
        sim.save()
        sim.rounds(4)
    assert ([incident.action for incident in sim.status.incidents], quarantined(sim)) == (["Stop"] * 4, [])
