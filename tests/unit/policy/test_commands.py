"""When commands run again, and when the ranks below them may start."""

import pytest

from rtj.policy.commands import find_disagreement
from tests.unit.policy.simulation import Simulation
from trainer_sidecar.protocol.pod import RelaunchMode, RelaunchRequest, TorchrunCall


def call(sim, *checkpoints, found=None):
    """Each pod's command reaches torchrun in the round that it was told."""
    for node_rank, name in enumerate(checkpoints):
        pod, named = sim.pod(node_rank), (name,) * bool(name)
        sim.report(pod, call=TorchrunCall(sim.desired[pod.uid].round, named, named if found is None else found))
    sim.reconcile()


def desired(sim):
    return [sim.desired[sim.pod(node_rank).uid] for node_rank in range(3)]


def may_start(sim):
    [answer] = {each.attempt.may_start for each in desired(sim)}
    return answer


def restarting(**options):
    """A plain script's second attempt has begun, and the commands still wait in their first calls."""
    sim = Simulation.training(uses_training=False, reaches_torchrun=True, **options)
    for pod in sim.running():
        sim.report(pod, call=TorchrunCall(1))
    sim.crash(1)
    assert sim.status.attempt == 2
    return sim


def test_ranks_wait_until_every_command_has_run_again():
    sim = restarting()
    assert ({each.round for each in desired(sim)}, may_start(sim)) == ({2}, False)

    call(sim, "40.pt", "40.pt")
    assert not may_start(sim)
    call(sim, "40.pt", "40.pt", "40.pt")

    assert ({each.round for each in desired(sim)}, may_start(sim)) == ({0}, True)


@pytest.mark.parametrize("reaches_torchrun", [False, True])
def test_nothing_runs_while_a_pod_that_is_leaving_may_still_save(reaches_torchrun):
    sim = Simulation.training(uses_training=False, reaches_torchrun=reaches_torchrun, spares=1)
    leaving = sim.pod(0)
    sim.report(leaving, may_write=True)
    sim.delete(leaving)
    sim.reconcile()
    sim.crash(1)
    for pod in sim.running():
        sim.exit(pod, 143)
    sim.reconcile()
    assert sim.status.attempt == 2
    assert {(each.round, each.attempt.waits_for_old_ranks) for each in desired(sim)} == {(0, True)}

    sim.report(leaving, may_write=False)
    sim.reconcile()

    assert not any(each.attempt.waits_for_old_ranks for each in desired(sim))


def test_ranks_that_resume_through_rtj_wait_for_nothing_but_only_in_their_own_stage():
    sim = Simulation.training(reaches_torchrun=True)
    sim.can_save()
    for pod in sim.running():
        sim.report(pod, call=TorchrunCall(1), may_write=True)
    sim.crash(1)

    assert {(each.round, each.attempt.waits_for_old_ranks) for each in desired(sim)} == {(None, False)}
    assert may_start(sim)

    for pod in sim.running():
        sim.report_run(pod, alive=0)
        sim.report(pod, may_write=False)
    sim.reconcile()
    assert (sim.status.stages_done, {each.round for each in desired(sim)}) == (1, {2})


def test_pods_that_disagree_run_their_commands_again():
    sim = restarting()
    call(sim, "40.pt", "20.pt", "40.pt")
    assert not may_start(sim)

    sim.wait(2)
    call(sim, "40.pt", "40.pt", "40.pt")

    assert (may_start(sim), sim.status.attempt, sim.status.commands.disagreements) == (True, 2, 0)


def test_pods_that_go_on_disagreeing_fail_the_job_with_the_remedy():
    sim = restarting()
    for _ in range(3):
        call(sim, "40.pt", "", "")
        sim.wait(60)
        assert not may_start(sim)

    call(sim, "40.pt", "", "")

    assert (sim.status.phase, sim.events[-1].reason) == ("Failed", "CommandsDisagree")
    assert "node rank 0 from 40.pt, and node rank 1 from the start. Keep checkpoints" in sim.events[-1].message


@pytest.mark.parametrize(("options", "found"), [({}, ()), ({"launcher": {"independentPods": True}}, None)])
def test_files_yet_to_be_written_and_the_pods_of_a_sweep_may_differ(options, found):
    sim = restarting(**options)

    call(sim, "1201/model.pt", "1202/model.pt", "1207/model.pt", found=found)

    assert may_start(sim)


@pytest.mark.parametrize(
    ("names", "pair"),
    [
        ([], None),
        (["a/40.pt", "a/40.pt"], None),
        (["step1/rank0.pt", "step1/rank1.pt", "step1/rank2.pt"], None),
        (["step1/rank00.pt", "step1/rank08.pt"], None),
        (["step1/rank0.pt", "step2/rank1.pt"], (0, 1)),
        (["40.pt", "40.pt", "41.pt"], (0, 2)),
        (["best.pt", "last.pt"], (0, 1)),
        (["", "40.pt"], (0, 1)),
    ],
)
def test_a_pods_own_rank_in_a_name_is_no_disagreement(names, pair):
    assert find_disagreement({rank: [name] for rank, name in enumerate(names)}, ranks_per_pod=8) == pair


@pytest.mark.parametrize(
    ("remedy", "flags"), [(RelaunchMode.PER_POD, (True, False)), (RelaunchMode.COLD, (False, True))]
)
def test_a_relaunch_is_no_incident_and_its_remedy_goes_to_every_pod(remedy, flags):
    sim = Simulation()
    sim.reconcile()
    sim.warm_up()

    sim.report_run(sim.pod(1), relaunch=RelaunchRequest(remedy, "Why."))
    sim.reconcile()

    assert (sim.status.attempt, sim.status.incidents, sim.status.restarts_counted) == (2, [], 0)
    assert {(each.per_pod, each.cold) for each in desired(sim)} == {flags}


def test_relaunches_without_end_fail_the_job():
    sim = restarting()

    for _ in range(6):
        assert not sim.status.is_over
        sim.report_run(sim.pod(1), relaunch=RelaunchRequest(RelaunchMode.NEW_POD, "Why."))
        sim.reconcile()

    assert (sim.status.phase, sim.events[-1].reason) == ("Failed", "CommandCannotStart")
