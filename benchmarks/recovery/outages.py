"""Powers nodes off and hangs ranks, and times how long one way takes to notice and to step again."""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.recovery.run import PATIENCE_SECONDS, Place, Run
from benchmarks.recovery.ways import PODS, Way
from rtj.sandbox import Sandbox

TRAINING_SCRIPT = "train.py 0 1s SIGUSR1"
PLAIN_SCRIPT = "plain.py"


class Outage(NamedTuple):
    """Seconds from the fault. None if it did not happen in time."""

    noticed: float | None
    stepped: float | None
    named_culprit: bool


def power_off(run: Run, way: Way, victim: Place) -> Outage:
    began = time.time()
    try:
        run.sandbox.faults.power_off(victim.node)
        outage = _watch(run, way, "NodeLost", victim, began)
    finally:
        run.sandbox.faults.heal(victim.node)
    # rtj avoids the node for as long as the lost pod is there.
    run.kubectl("delete", "pod", victim.pod, "--ignore-not-found")
    return outage


def hang(run: Run, way: Way, victim: Place) -> Outage:
    return _watch(run, way, "Hang", victim, run.instruct("hang", victim.rank))


def measure(
    sandbox: Sandbox, way: Way, fault: Callable[[Run, Way, Place], Outage], tries: int, script: str
) -> list[Outage]:
    """Return one `Outage` for each try, or fewer if the way stops recovering."""
    outages: list[Outage] = []
    with contextlib.suppress(TimeoutError), way.running(sandbox, script) as run:
        began = 0.0
        while len(outages) < tries and (not outages or outages[-1].stepped is not None):
            run.wait_for("settled", PODS, since=began)
            began = time.time()
            outages.append(fault(run, way, way.victim(run, len(outages))))
    return outages


def _watch(run: Run, way: Way, kind: str, victim: Place, began: float) -> Outage:
    stepped = None
    with contextlib.suppress(TimeoutError):
        # No rank finishes a step alone.
        stepped = run.wait_for("stepped", 1, since=began) - began
    sign = way.first_sign(run, kind, victim, began)
    if sign is None or sign.time - began > PATIENCE_SECONDS:
        return Outage(None, stepped, named_culprit=False)
    print(f"  after {sign.time - began:.1f} s: {sign.text[:200]}", file=sys.stderr)
    return Outage(sign.time - began, stepped, named_culprit=sign.rank == victim.rank)
