"""Preempts nodes with notice, and counts the steps that one way does again."""

import contextlib
import time

from benchmarks.recovery.run import Place, Run
from benchmarks.recovery.ways import PODS, Way
from rtj.sandbox import Sandbox

NOTICE_SECONDS = 30
# No periodic save falls between a start and its preemption, so a missed save loses 30 steps or more.
SCRIPT = "train.py 0 60s SIGTERM"


def steps_lost(sandbox: Sandbox, way: Way, tries: int) -> list[int]:
    """Return the steps lost in each try. There are fewer than `tries` if the way stops recovering."""
    losses: list[int] = []
    with contextlib.suppress(TimeoutError), way.running(sandbox, SCRIPT) as run:
        run.wait_for("settled", PODS, since=0)
        while len(losses) < tries:
            victim, began = way.victim(run, len(losses)), time.time()
            try:
                preempt(run, way, victim, index=PODS + len(losses))
                run.wait_for("settled", PODS, since=began)
            finally:
                sandbox.faults.heal(victim.node)
            run.kubectl("delete", "pod", victim.pod, "--ignore-not-found")
            losses.append(run.steps_done_again() - sum(losses))
    return losses


def preempt(run: Run, way: Way, victim: Place, index: int) -> None:
    faults, deadline = run.sandbox.faults, time.monotonic() + NOTICE_SECONDS
    faults.announce_preemption(victim.node)
    faults.drain(victim.node)
    way.replace_pod(run, index)
    while time.monotonic() < deadline and run.kubectl("get", "pod", victim.pod, "--ignore-not-found"):
        time.sleep(0.5)
    faults.power_off(victim.node)
