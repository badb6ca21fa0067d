"""Stalls and hangs of real ranks under the real policy, at the default times."""

import contextlib
import signal
import sys
import time
from pathlib import Path

import pytest

from rtj.cluster.injected import InjectedPod
from rtj.cluster.jobs import Owner
from rtj.cluster.pods import Pod
from rtj.policy.injected import InjectedGroupState, as_job, decide_for_group
from rtj.policy.observed_state import ClusterState, ObservedState, PodLink
from tests.integration.supervisor.pod import Pod as Supervisor
from tests.rig.rig import Rig
from tests.waiting import wait_for
from trainer_sidecar.protocol import constants
from trainer_sidecar.supervisor import processes
from trainer_sidecar.supervisor.processes import send_signal

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("stalling.py")
ENV = {"OMP_NUM_THREADS": "1"}


class Injected(Supervisor):
    def wait(self, condition, what):
        """It offers no store, and its run begins at once."""
        return super().wait(lambda report: report.run, what)

    def close(self):
        for pid in [
            self.process.pid,
            *(each.pid for each in processes.descendants(processes.scan(), self.process.pid)),
        ]:
            send_signal(pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture
def finish(folder):
    def finish(case, **spec):
        with Rig(folder, ["python", SCRIPT, case], ENV, replicas=2, **spec) as job:
            try:
                job.wait(lambda: job.status.is_over, "the end", incidents=1, timeout=200)
            finally:
                print(job.log)
        assert (job.status.phase, job.status.strikes) == ("Succeeded", [])
        return job

    return finish


def since_the_fault(folder, moment):
    return moment - float((folder / "struck").read_text())


@pytest.mark.parametrize("case", ["sleep", "call", "upload", "lock", "worker-call", "worker-lock"])
def test_a_stall_is_reported_once_and_left_to_end(finish, folder, case):
    job = finish(case)

    [(moment, event)] = [each for each in job.events if each[1].reason == "Stalled"]
    assert (job.status.incidents, (folder / "came-back").exists()) == ([], True)
    assert event.message.startswith("Rank 1 on")
    assert "stalling.py" in event.message
    assert case != "upload" or "it is idle" not in event.message
    assert 19 < since_the_fault(folder, moment) < 27


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        ("deadlock", "Hang", "it is deadlocked"),
        ("event", "Hang", "it is deadlocked"),
        ("worker-deadlock", "Hang", "a worker of its data loader is deadlocked"),
        ("mismatch", "Hang", "every rank waits for another"),
        ("raise", "Crash", "RuntimeError: out of luck"),
        ("exit", "Crash", "exited with code 3"),
    ],
)
def test_what_can_not_end_is_named_and_restarted_within_30_seconds(finish, folder, case, kind, words):
    [incident] = finish(case).status.incidents

    named, resumed = (
        since_the_fault(folder, each) for each in (incident.time, float((folder / "resumed").read_text()))
    )
    print(f"{case}: named after {named:.1f} s, and stepping after {resumed:.1f} s")
    assert (incident.kind, incident.rank, words in incident.message) == (kind, 1, True), incident.message
    assert resumed < 30


def test_the_timeout_holds_for_a_rank_that_hangs_just_before_a_save(finish, folder):
    [incident] = finish("save", hangs={"timeout": "15s"}).status.incidents

    assert (incident.kind, incident.rank) == ("Hang", 1)
    assert 14 < since_the_fault(folder, incident.time) < 20


@pytest.mark.parametrize(
    ("case", "timeout", "reason", "seconds"),
    [
        ("save", "15s", "Hang", 22),
        ("deadlock", "auto", "Hang", 27),
        ("sleep", "auto", "Stalled", 27),
        ("raise", "auto", "Crash", 22),
    ],
)
def test_an_injected_pod_tells_of_the_same(folder, case, timeout, reason, seconds):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        SCRIPT,
        case,
    ]
    supervisor = Injected(folder, "pod", command, ENV | {constants.INJECTED_ENV: "1"})
    owner, record = Owner("batch/v1", "Job", "job", "uid"), InjectedGroupState()
    pod = Pod("ns", "pod", "pod", "ns/Job/job/uid", 0, 1, "", time.time(), node="node1")
    injected = InjectedPod(pod, owner, {"hangs": {"timeout": timeout}})

    def look():
        nonlocal record
        job, links = as_job(injected, owner, record, {}), {pod.uid: PodLink(supervisor.report, None)}
        outcome = decide_for_group(
            ObservedState(job, [pod], time.time(), links, ClusterState({}, 1)), [injected], record
        )
        record = outcome.record
        return outcome.decision.events

    with contextlib.closing(supervisor):
        [event] = wait_for(look, "an event", 150, pause=0.5)

        assert (event.reason, event.message.startswith("Rank 1 on node1")) == (reason, True), event.message
        assert since_the_fault(folder, time.time()) < seconds
