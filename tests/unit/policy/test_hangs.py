"""Real hangs are found and blamed on the right rank, and pauses are not taken for hangs."""

import pytest

from tests.unit.policy.simulation import Simulation
from trainer_sidecar.protocol.heartbeat import Activity, CollectiveCounts, RankState

BUSY = {"idle_seconds": 0}


DEADLOCKED = {"blocked_seconds": lambda quiet: max(0.0, quiet - 5)}


def stalls(sim):
    return [event for event in sim.events if event.reason == "Stalled"]


@pytest.mark.parametrize("uses_training", [True, False])
@pytest.mark.parametrize("activity", Activity)
def test_a_deadlocked_rank_is_named_with_its_stack_whatever_pauses_are_known(uses_training, activity):
    sim = Simulation.training(uses_training=uses_training)
    known = {"longest_quiet_seconds": 300, "longest_idle_seconds": 300}

    assert sim.stall(60, culprit=1, states={1: DEADLOCKED}, activity=activity, **known) == 20

    [incident] = sim.status.incidents
    assert (incident.kind, incident.rank, incident.node, incident.counted) == ("Hang", 1, sim.pod(1).node, True)
    assert "it is deadlocked" in incident.message
    assert "never entered collective 8 of group 0. 2 ranks wait for it." in incident.message
    assert incident.message.endswith("line 1, in <module>")
    assert (sim.status.attempt, len(sim.pods), sim.status.strikes, stalls(sim)) == (2, 3, [], [])


def test_each_stall_is_reported_once_after_20_seconds_and_costs_nothing():
    sim = Simulation.training()

    for seconds, reports in [(19, 0), (20, 1), (500, 2), (30, 3), (30, 4), (30, 5)]:
        assert sim.stall(seconds, culprit=1) == seconds
        assert len(stalls(sim)) == reports
        for pod in sim.running():
            sim.heartbeat(pod)
        sim.wait(5)

    event = stalls(sim)[0]
    assert event.warning
    assert event.message.startswith(f"Rank 1 on {sim.pod(1).node} has stalled")
    assert event.message.endswith("line 1, in <module>")
    assert (sim.kinds(), sim.status.strikes, sim.status.pauses.stall_time) == ([], [], None)


@pytest.mark.parametrize(
    "work",
    [{"longest_quiet_seconds": 50}, {"activity": Activity.STARTING, "steps": 0}, {"activity": Activity.SAVING}],
    ids=["a step as long as others", "the start", "a save"],
)
def test_ranks_at_their_usual_work_are_no_stall(work):
    sim = Simulation.training()
    sim.stall(60, states=dict.fromkeys(range(3), BUSY), **work)
    assert stalls(sim) == []


@pytest.mark.parametrize(
    ("pause", "seconds"),
    [
        ({"culprit": 1}, 600),
        ({}, 600),
        ({"culprit": 1, "pauses": 9, "longest_quiet_seconds": 10}, 600),
        ({"culprit": 1, "collective_timeout_seconds": 30}, 600),
        ({"culprit": 1, "collective_timeout_seconds": 700}, 700),
        ({"culprit": 1, "states": {1: BUSY}, "collective_timeout_seconds": 1900}, 1900),
        ({"culprit": -1, "states": {1: {"may_go_on": True}}}, 600),
        ({"culprit": -1, "world_size": 4, "joined_ranks": 1}, 600),
        ({"culprit": -1, "world_size": 0, "joined_ranks": 0}, 600),
    ],
    ids=[
        "one sleeps",
        "all sleep",
        "short pauses",
        "a short timeout",
        "a long one",
        "busy",
        "open work",
        "an outsider",
        "pods of the first release",
    ],
)
def test_without_proof_a_rank_gets_ten_minutes_or_the_scripts_longer_timeout(pause, seconds):
    sim = Simulation.training()

    assert sim.stall(3000, **pause) == seconds

    assert (sim.kinds(), sim.status.strikes) == (["Hang"], [])


def test_an_exception_that_does_not_end_the_process_is_a_crash():
    sim = Simulation.training()
    failed = {"waiting": False, "exit_code": 1, "failed_seconds": float}
    lost = "RuntimeError: Connection closed by peer [10.0.0.2]:1234"
    states = {0: failed | {"traceback": lost}, 1: failed | {"traceback": "Traceback:\nKeyError: 'out of luck'"}}

    assert sim.stall(60, culprit=1, states=states) == 15

    [incident] = sim.status.incidents
    assert (incident.kind, incident.rank, incident.exit_code, incident.counted) == ("Crash", 1, 1, True)
    assert incident.message.endswith("KeyError: 'out of luck'")


def hang_before_a_save(sim, saver, is_one_pod):
    """Rank 1 stays in its step, and rank 0 has gone on to a save. Return when that is taken for a hang."""
    for quiet in range(1, 61):
        ranks = RankState(0, waiting_from=2, **saver), RankState(1, idle_seconds=quiet, in_loop=True)
        saving = {"activity": Activity.SAVING, "quiet_seconds": quiet}
        sim.heartbeat(sim.pod(0), ranks=ranks if is_one_pod else ranks[:1], **saving)
        for pod in sim.running()[1:]:
            state = RankState(2, waiting=True, in_loop=True) if is_one_pod or pod.node_rank == 2 else ranks[1]
            sim.heartbeat(pod, quiet_seconds=quiet, ranks=(state,))
        sim.wait(1)
        if "Hang" in (event.reason for event in sim.events) or sim.kinds():
            return quiet
    return None


@pytest.mark.parametrize("is_one_pod", [False, True])
def test_the_timeout_holds_for_a_rank_that_hangs_just_before_a_save_and_not_for_one_that_saves(is_one_pod):
    sim = Simulation.training(hangs={"timeout": "15s"})
    assert 15 <= hang_before_a_save(sim, {"waiting": True}, is_one_pod) <= 18
    assert sim.status.incidents[0].rank == 1

    assert not hang_before_a_save(Simulation.training(hangs={"timeout": "15s"}), {"waiting": False}, is_one_pod)


@pytest.mark.parametrize("activity", Activity)
def test_a_stopped_rank_is_named_whatever_the_job_is_doing(activity):
    sim = Simulation.training()

    assert sim.stall(60, states={2: {"stopped_seconds": float, "stack": ""}}, activity=activity) == 10

    assert (sim.kinds(), sim.status.incidents[0].rank) == (["Hang"], 2)


@pytest.mark.parametrize(
    "pause",
    [
        {"culprit": 0, "activity": Activity.STARTING},
        {"culprit": 0, "activity": Activity.SAVING},
        {"culprit": 0, "activity": Activity.ENDING},
        {"culprit": 0, "states": {0: BUSY}},
        {"culprit": 0, "states": {0: BUSY, 1: {"waiting": False}}},
        {"culprit": -1, "states": {0: {"waiting_from": lambda quiet: quiet - 1}}},
    ],
    ids=["start", "save", "export", "evaluation", "one polls", "a moving wait"],
)
def test_a_pause_of_25_minutes_is_no_hang_before_any_is_known(pause):
    sim = Simulation.training()

    assert sim.stall(1500, **pause) == 1500

    assert sim.kinds() == []


def test_ranks_that_work_while_nobody_waits_are_never_hung():
    sim = Simulation.training()

    assert sim.stall(4000, states=dict.fromkeys(range(3), BUSY), pauses=5) == 4000


def test_the_time_for_an_idle_rank_is_learned_from_the_pauses_of_earlier_attempts():
    sim = Simulation.training()
    sim.heartbeat(sim.pod(0), longest_quiet_seconds=400, longest_idle_seconds=400)
    sim.crash()
    sim.step()

    assert sim.stall(2000) == 800

    assert sim.kinds()[-1] == "Hang"


@pytest.mark.parametrize(("longest", "seconds"), [(5, 1800), (500, 2000)])
def test_short_pauses_do_not_cut_short_a_rank_that_works(longest, seconds):
    sim = Simulation.training()

    assert sim.stall(2100, culprit=2, states={2: BUSY}, pauses=3, longest_quiet_seconds=longest) == seconds

    assert (sim.kinds(), sim.status.incidents[-1].rank) == (["Hang"], 2)


@pytest.mark.parametrize(
    ("timeout", "pause", "kinds"),
    [
        ("auto", {"culprit": 0, "states": {0: BUSY}}, []),
        ("auto", {"culprit": 0}, ["Hang"]),
        ("5m", {"states": dict.fromkeys(range(3), BUSY)}, []),
    ],
    ids=["rank 0 prepares the data", "rank 0 sleeps", "there never is a beat"],
)
def test_before_the_first_step_only_idle_ranks_are_hung(timeout, pause, kinds):
    sim = Simulation.training(hangs={"timeout": timeout})

    sim.stall(1810, activity=Activity.STARTING, steps=0, **pause)

    assert sim.kinds() == kinds


def test_long_busy_pauses_do_not_slow_the_verdict_on_an_idle_rank():
    assert Simulation.training().stall(2000, culprit=1, pauses=9, longest_quiet_seconds=900) == 600


@pytest.mark.parametrize(("state", "seconds"), [({}, [600, 2400]), (DEADLOCKED, [20, 20])])
def test_a_hang_at_the_same_step_gets_longer_each_time_unless_it_is_proven_and_uses_up_the_retries(state, seconds):
    sim = Simulation.training(runPolicy={"backoffLimit": 1})
    waits = []
    for _ in range(2):
        waits.append(sim.stall(3000, culprit=1, states={1: state}))
        if not sim.status.is_over:
            while not sim.status.live:
                sim.wait(5)
            sim.step(10)

    assert (waits, sim.status.conditions[-1].reason) == (seconds, "BackoffLimitExceeded")


def test_another_rank_that_hangs_at_that_step_gets_no_longer():
    sim = Simulation.training()
    sim.stall(700, culprit=1)
    sim.step(10)

    assert sim.stall(700, culprit=2) == 600


@pytest.mark.parametrize(
    ("timeout", "pause", "seconds"),
    [
        ("5s", {"states": dict.fromkeys(range(3), BUSY)}, 5),
        ("2m", {"culprit": 1}, 120),
        ("5s", {"culprit": 1, "activity": Activity.SAVING}, 1800),
        ("never", {"states": {2: {"stopped_seconds": float}}}, 2000),
    ],
)
def test_the_specs_timeout_overrides_what_is_learned(timeout, pause, seconds):
    assert Simulation.training(hangs={"timeout": timeout}).stall(2000, **pause) == seconds


@pytest.mark.parametrize(("timeout", "seconds"), [("auto", 0), ("never", 0), ("90s", 90)])
def test_pods_are_told_a_timeout_so_that_they_report_when_it_runs_out(timeout, seconds):
    assert {desired.hang_seconds for desired in Simulation.training(hangs={"timeout": timeout}).desired.values()} == {
        seconds
    }


@pytest.mark.parametrize(("steps_since", "is_lost"), [(0, True), (30, False)])
def test_a_short_timeout_blames_a_pod_that_fell_silent_as_the_job_stopped(steps_since, is_lost):
    sim = Simulation.training(hangs={"timeout": "3s"})
    sim.silence(pod := sim.pod(1))
    sim.step(steps_since)

    sim.stall(60)

    (incident,) = sim.status.incidents
    expected = ("NodeLost", pod.node, False) if is_lost else ("Hang", None, True)
    assert (incident.kind, incident.node, incident.counted) == expected


def test_a_short_timeout_waits_for_evidence_only_while_it_can_name_no_rank():
    assert Simulation.training(hangs={"timeout": "3s"}).stall(60, culprit=1) == 3
    assert Simulation.training(hangs={"timeout": "3s"}).stall(60) == 5


def test_on_a_gpu_the_rank_whose_device_never_started_the_collective_is_named():
    sim = Simulation.training()
    states = {
        rank: {"waiting": True, "sequences": (CollectiveCounts("0", 9 + rank, 7 + (rank != 2), 7),)}
        for rank in range(3)
    }

    for state in states.values():
        state["waits_on_gpu"] = True

    assert sim.stall(600, states=states) == 20

    assert sim.status.incidents[0].rank == 2
    assert "never started collective 8" in sim.status.incidents[0].message


def test_a_rank_that_waits_in_another_group_is_only_a_link_in_the_chain():
    sim = Simulation.training()
    states = {
        0: {"waiting": True, "sequences": (CollectiveCounts("a", 5, 5, 4),)},
        1: {"waiting": True, "sequences": (CollectiveCounts("a", 4, 4, 4), CollectiveCounts("b", 3, 3, 2))},
        2: {"sequences": (CollectiveCounts("b", 2, 2, 2),)},
    }

    sim.stall(600, states=states)

    assert sim.status.incidents[0].rank == 2


def test_no_culprit_is_invented_when_all_wait_in_the_same_collective():
    sim = Simulation.training()

    assert sim.stall(600, culprit=-1, longest_quiet_seconds=300) == 20

    [incident] = sim.status.incidents
    assert (incident.kind, incident.rank, sim.status.strikes) == ("Hang", None, [])
    assert "no rank can be named" in incident.message


@pytest.mark.parametrize(("replicas", "rank"), [(3, 1), (2, None)])
def test_mismatched_collectives_name_the_odd_rank_out_if_there_is_one(replicas, rank):
    sim = Simulation.training(replicas=replicas)
    elsewhere = {"sequences": (CollectiveCounts("0", 7, 7, 7), CollectiveCounts("1", 1, 1, 0))}
    others = {"sequences": (CollectiveCounts("0", 8, 8, 7), CollectiveCounts("1", 0, 0, 0))}

    assert sim.stall(600, culprit=-1, states={0: others, 1: elsewhere, 2: others}) == 20

    [incident] = sim.status.incidents
    assert (incident.rank, "collectives that don't match" in incident.message) == (rank, True)


def test_a_pod_that_is_not_connected_may_be_the_one_at_work():
    sim = Simulation.training()
    sim.silence(sim.pod(1))

    assert sim.stall(1500, culprit=1, pauses=3) == 1500


def test_a_pod_without_heartbeats_may_be_the_one_at_work():
    sim = Simulation.training()
    sim.heartbeat(sim.pod(0), quiet_seconds=9999)

    sim.wait(60)

    assert sim.kinds() == []


def freeze(sim, seconds, peers):
    """Pod 1's heartbeat ages. `peers` is given the seconds so far, and a rank."""
    for age in range(5, seconds + 1, 5):
        for rank in (0, 2):
            sim.heartbeat(sim.pod(rank), **peers(age, rank))
        sim.heartbeat(sim.pod(1), quiet_seconds=age, stale_seconds=age)
        sim.wait(5)
        if sim.kinds():
            return age
    return None


def test_a_frozen_container_that_the_others_wait_for_is_named_and_replaced():
    sim = Simulation.training()
    frozen = sim.pod(1)

    assert freeze(sim, 60, lambda age, rank: {"quiet_seconds": age, "ranks": (RankState(rank, waiting=True),)}) == 20

    assert (sim.kinds(), sim.status.incidents[0].rank, sim.status.restarts_counted) == (["Hang"], 1, 0)
    assert sim.pod(1).uid != frozen.uid


def test_a_silent_supervisor_is_left_alone_while_the_others_step_or_work():
    assert not freeze(Simulation.training(), 2000, lambda age, rank: {"steps": age})
    assert not freeze(
        Simulation.training(),
        600,
        lambda age, rank: {"quiet_seconds": age, "ranks": (RankState(rank, waiting=rank > 0),)},
    )


STALLED = {"idle_seconds": 0, "waiting": False, "stalled_seconds": float}


@pytest.mark.parametrize("has_queued", [False, True])
@pytest.mark.parametrize("replicas", [1, 3])
def test_a_stuck_gpu_is_named_although_its_host_spins(replicas, has_queued):
    sim, last = Simulation.training(replicas=replicas), replicas - 1

    assert sim.stall(600, culprit=last, states={last: STALLED | {"waiting": has_queued}}) == 40

    [incident] = sim.status.incidents
    assert (incident.kind, incident.rank) == ("Hang", last)
    assert "its GPU has been stuck for 40 s" in incident.message


@pytest.mark.parametrize(
    ("states", "rank"),
    [
        (dict.fromkeys(range(3), STALLED), None),
        ({0: STALLED | {"waiting": True}, 1: STALLED, 2: STALLED | {"waiting": True}}, 1),
        ({0: STALLED, 1: STALLED, 2: DEADLOCKED}, 2),
    ],
    ids=["all alike", "one has not queued it", "one is deadlocked"],
)
def test_a_gpu_that_may_be_in_an_unseen_collective_is_not_blamed(states, rank):
    sim = Simulation.training()

    assert sim.stall(600, states=states) <= 40

    assert (sim.kinds(), sim.status.incidents[0].rank) == (["Hang"], rank)


@pytest.mark.parametrize(
    "pause",
    [
        {"states": {0: STALLED, 1: STALLED, 2: BUSY}},
        {"states": {rank: STALLED | {"stalled_seconds": lambda quiet: quiet % 10 + 1} for rank in range(3)}},
        {"culprit": 0, "states": {0: STALLED}, "activity": Activity.STARTING},
        {"culprit": 0, "states": {0: STALLED}, "longest_quiet_seconds": 800},
    ],
    ids=["a peer works", "long kernels end", "the first step", "steps are that long"],
)
def test_a_gpu_that_is_long_at_its_work_is_no_hang(pause):
    assert Simulation.training().stall(1500, **pause) == 1500


@pytest.mark.parametrize(("activity", "seconds"), [(Activity.ENDING, 60), (Activity.STARTING, 3000)])
def test_a_rank_that_exits_after_long_work_may_be_seen_before_the_others_stop_waiting(activity, seconds):
    sim = Simulation.training()
    sim.stall(seconds, culprit=0, states={0: BUSY}, activity=activity)

    sim.exit(sim.pod(0))
    sim.wait(1)
    sim.finish()

    assert (sim.kinds(), sim.status.attempt) == ([], 1)


def test_ranks_that_go_on_waiting_for_one_that_has_exited_hang():
    sim = Simulation.training()
    sim.stall(60, culprit=0, states={0: BUSY}, activity=Activity.ENDING)

    sim.exit(sim.pod(0))

    assert sim.stall(60, culprit=0, activity=Activity.ENDING) <= 21
    assert sim.kinds() == ["Hang"]
