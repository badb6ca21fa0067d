"""Ranks that crash are named, counted and restarted in their pods."""

import os
import signal

import pytest

from tests.jobs.steered import KILL

# The rank closes its connections first, so its peers fail well before it does. It does that after the step's first
# collective: until then they may be between steps, where they would wait for its vote and notice nothing.
FAIL_AFTER_THE_VICTIMS = """
import traceback
model(batch).sum().backward()
try:
    raise ValueError("bad batch")
except ValueError:
    traceback.print_exc()
after_a_victim = "until grep -q 'exited with code 1$' node*.log; do sleep 0.05; done; sleep 1; exit 42"
closes_its_sockets = f"import os; os.closerange(3, 1024); os.execlp('sh', 'sh', '-c', {after_a_victim!r})"
os.execvp("python", ["python", "-c", closes_its_sockets])
"""


def test_five_killed_ranks_are_five_warm_restarts_in_the_same_pods(job):
    job.apply(
        ("sh", "-c", "echo once >> preamble; torchrun trainer.py"), runPolicy={"backoffLimit": 5}
    ).wait_for_steps()
    pods = job.pod_uids()

    for kills, rank in enumerate((1, 0, 2, 1, 0), start=1):
        job.run_in_rank(rank, KILL)
        incident = job.wait_for_recovery(kills)
        assert (incident["kind"], incident["rank"], incident["exitCode"]) == ("Crash", rank, 137)

    assert job.pod_uids() == pods
    status = job.finish()
    assert (status["attempt"], status["restartsCounted"]) == (6, 5)
    stores = [{start["store"] for start in job.log("start", attempt=attempt)} for attempt in range(1, 7)]
    assert [len(each) for each in stores] == [1] * 6
    assert len(set.union(*stores)) == 6
    assert {start["warm"] for start in job.log("start")} == {True}
    assert (job.folder / "preamble").read_text() == "once\n" * 3


def test_a_restart_waits_for_no_collective_timeout(job):
    job.apply(("python", "trainer.py", "--timeouts", "20", "5", "60")).wait_for_steps()

    job.run_in_rank(1, "log_event('frozen', pid=os.getpid()); os.kill(os.getpid(), signal.SIGSTOP)")
    [frozen] = job.wait_for(lambda: job.log("frozen"), "rank 1 to freeze")
    os.kill(frozen["pid"], signal.SIGKILL)

    assert job.wait_for_recovery()["rank"] == 1
    assert job.finish()["attempt"] == 2
    logs = job.output()
    assert "Timed out" not in logs


def test_the_culprit_is_on_record_two_restarts_later(job):
    job.apply().wait_for_steps()
    with job.recovering():
        job.run_in_rank(1, FAIL_AFTER_THE_VICTIMS)
    assert job.status["restartsCounted"] == 1

    for _ in range(2):
        with job.recovering():
            job.run_in_rank(2, KILL)

    first = job.status["incidents"][-3]
    assert (first["kind"], first["rank"], first["node"], first["exitCode"]) == ("Crash", 1, job.node(1), 42)
    assert "Traceback" in first["message"]
    assert "ValueError: bad batch" in first["message"]
    logs = job.output()
    assert "exited with code 1\n" in logs, "it had a victim; on gloo the other may stay blocked"
    assert "exited with code 42" in " ".join(event["message"] for event in job.events("Crash"))


ALONE = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_meant", [False, True])
def test_pods_that_each_train_alone_fail_the_job_unless_it_means_it(job, is_meant):
    job.apply(("python", "-c", ALONE), replicas=2, launcher={"independentPods": is_meant})

    status = job.wait_for_phase("Succeeded" if is_meant else "Failed")

    assert status["conditions"][-1]["reason"] == ("Completed" if is_meant else "PodsTrainAlone")
