"""A node that the sandbox slows down. tests/scenarios has the stragglers that need no real node."""

from tests.jobs.stragglers import start_healthy, wait_for_review


def test_a_node_that_gets_slow_is_replaced_with_no_step_lost(job):
    start_healthy(job)
    node = job.node(1)
    job.cluster.faults.slow(node, speed=0.25)
    incident = wait_for_review(job)
    assert incident.items() >= {"kind": "Straggler", "rank": 1, "node": node, "action": "Replace"}.items()
    assert incident["stepSecondsAfter"] < incident["stepSecondsBefore"]
    assert node not in job.nodes()
    assert [strike["node"] for strike in job.status["strikes"] if "quarantinedUntil" in strike] == [node]
    job.assert_no_step_lost()
