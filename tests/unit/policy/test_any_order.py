"""A6, for any faults in any order."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.policy.world import VICTIM, World


def on_running(act):
    return lambda world, pod: act(world, pod) if pod in world.running() else None


HAPPENINGS = {
    "crash": on_running(lambda world, pod: world.exit(pod, 1)),
    "victim": on_running(lambda world, pod: world.exit(pod, 1, VICTIM)),
    "signal": on_running(lambda world, pod: world.report_run(pod, stopping=True, signalled_rank=pod.node_rank)),
    "container killed": lambda world, pod: world.end(pod, 137),
    "evicted": lambda world, pod: pod.deleting or world.delete(pod, 30),
    "vanished": lambda world, pod: world.remove(pod),
    "tainted": lambda world, pod: pod.node and world.taint(pod),
    "untainted": lambda world, pod: world.taints.clear(),
    "suspended": lambda world, pod: world.spec.update(suspend=True),
    "resumed": lambda world, pod: world.spec.update(suspend=False),
    "scaled": lambda world, pod: world.spec.update(replicas=2 + pod.node_rank),
    "warm": lambda world, pod: world.warm_up(),
    "pass": lambda world, pod: world.run_pass(),
    "half a pass": lambda world, pod: world.run_pass(killed_after_status=True),
    "operator restart": lambda world, pod: world.restart_operator(),
    "time": lambda world, pod: world.wait(7),
}


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(list(HAPPENINGS)), st.integers(0, 9)), max_size=25))
def test_a6_the_job_converges_and_never_runs_two_attempts(happenings):
    world = World.training(runPolicy={"backoffLimit": 1000})

    for name, index in happenings:
        if pods := list(world.pods.values()):
            HAPPENINGS[name](world, pods[index % len(pods)])
        assert len({world.run(pod).attempt for pod in world.running()}) <= 1
        ranks = [pod.node_rank for pod in world.running()]
        assert len(ranks) == len(set(ranks))
        assert world.status.restarts_counted <= world.status.attempt

    world.spec.update(suspend=False, replicas=3)
    for _ in range(4):
        world.wait(130)
        world.warm_up()
    world.step()
    assert (world.status.phase, len(world.running())) == ("Running", 3)
