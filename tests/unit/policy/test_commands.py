"""When commands run again, and when the ranks below them may start."""

import pytest

from rtj.policy.commands import find_disagreement
from tests.unit.policy.world import World
from trainer_sidecar.protocol.pod import RelaunchMode, RelaunchRequest, TorchrunCall


def call(world, *checkpoints, found=None):
    """Each pod's command reaches torchrun in the round that it was told."""
    for node_rank, name in enumerate(checkpoints):
        pod, named = world.pod(node_rank), (name,) * bool(name)
        world.report(pod, call=TorchrunCall(world.orders[pod.uid].round, named, named if found is None else found))
    world.settle()


def orders(world):
    return [world.orders[world.pod(node_rank).uid] for node_rank in range(3)]


def may_start(world):
    [answer] = {each.attempt.may_start for each in orders(world)}
    return answer


def restarting(**options):
    """A plain script's second attempt has begun, and the commands still wait in their first calls."""
    world = World.training(uses_training=False, reaches_torchrun=True, **options)
    for pod in world.running():
        world.report(pod, call=TorchrunCall(1))
    world.crash(1)
    assert world.status.attempt == 2
    return world


def test_ranks_wait_until_every_command_has_run_again():
    world = restarting()
    assert ({each.round for each in orders(world)}, may_start(world)) == ({2}, False)

    call(world, "40.pt", "40.pt")
    assert not may_start(world)
    call(world, "40.pt", "40.pt", "40.pt")

    assert ({each.round for each in orders(world)}, may_start(world)) == ({0}, True)


@pytest.mark.parametrize("reaches_torchrun", [False, True])
def test_nothing_runs_while_a_pod_that_is_leaving_may_still_save(reaches_torchrun):
    world = World.training(uses_training=False, reaches_torchrun=reaches_torchrun, spares=1)
    leaving = world.pod(0)
    world.report(leaving, may_write=True)
    world.delete(leaving)
    world.settle()
    world.crash(1)
    for pod in world.running():
        world.exit(pod, 143)
    world.settle()
    assert world.status.attempt == 2
    assert {(each.round, each.attempt.waits_for_old_ranks) for each in orders(world)} == {(0, True)}

    world.report(leaving, may_write=False)
    world.settle()

    assert not any(each.attempt.waits_for_old_ranks for each in orders(world))


def test_ranks_that_resume_through_rtj_wait_for_nothing_but_only_in_their_own_stage():
    world = World.training(reaches_torchrun=True)
    world.can_save()
    for pod in world.running():
        world.report(pod, call=TorchrunCall(1), may_write=True)
    world.crash(1)

    assert {(each.round, each.attempt.waits_for_old_ranks) for each in orders(world)} == {(None, False)}
    assert may_start(world)

    for pod in world.running():
        world.report_run(pod, alive=0)
        world.report(pod, may_write=False)
    world.settle()
    assert (world.status.stages_done, {each.round for each in orders(world)}) == (1, {2})


def test_pods_that_disagree_run_their_commands_again():
    world = restarting()
    call(world, "40.pt", "20.pt", "40.pt")
    assert not may_start(world)

    world.wait(2)
    call(world, "40.pt", "40.pt", "40.pt")

    assert (may_start(world), world.status.attempt, world.status.commands.disagreements) == (True, 2, 0)


def test_pods_that_go_on_disagreeing_fail_the_job_with_the_remedy():
    world = restarting()
    for _ in range(3):
        call(world, "40.pt", "", "")
        world.wait(60)
        assert not may_start(world)

    call(world, "40.pt", "", "")

    assert (world.status.phase, world.events[-1].reason) == ("Failed", "CommandsDisagree")
    assert "node rank 0 from 40.pt, and node rank 1 from the start. Keep checkpoints" in world.events[-1].message


@pytest.mark.parametrize(("options", "found"), [({}, ()), ({"launcher": {"independentPods": True}}, None)])
def test_files_yet_to_be_written_and_the_pods_of_a_sweep_may_differ(options, found):
    world = restarting(**options)

    call(world, "1201/model.pt", "1202/model.pt", "1207/model.pt", found=found)

    assert may_start(world)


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
    world = World()
    world.settle()
    world.warm_up()

    world.report_run(world.pod(1), relaunch=RelaunchRequest(remedy, "Why."))
    world.settle()

    assert (world.status.attempt, world.status.incidents, world.status.restarts_counted) == (2, [], 0)
    assert {(each.per_pod, each.cold) for each in orders(world)} == {flags}


def test_relaunches_without_end_fail_the_job():
    world = restarting()

    for _ in range(6):
        assert not world.status.is_over
        world.report_run(world.pod(1), relaunch=RelaunchRequest(RelaunchMode.NEW_POD, "Why."))
        world.settle()

    assert (world.status.phase, world.events[-1].reason) == ("Failed", "CommandCannotStart")
