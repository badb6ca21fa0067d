"""How long training stands still for a noticed preemption, with a spare or by shrinking, and for growing back."""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from benchmarks.recovery.preemptions import SCRIPT, preempt
from benchmarks.recovery.run import PATIENCE_SECONDS, Run
from benchmarks.recovery.ways import ELASTIC, PODS, RECREATE, WITH_A_SPARE, Way
from rtj.sandbox import Sandbox

RECREATING = "A preemption, recreating the pods"


class Pause(NamedTuple):
    seconds: float
    steps_lost: int


def measure(sandbox: Sandbox, tries: int, ways: Collection[str]) -> dict[str, list[Pause]]:
    """The rows take turns, so that a drift of the machine hits all alike. Each try has a new job."""
    trials = [_recreating] * ("recreate" in ways) + [_with_a_spare, _shrinking_and_growing] * ("rtj" in ways)
    results = defaultdict(list)
    for turn in range(tries):
        for trial in trials:
            try:
                for what, pause in trial(sandbox, turn):
                    print(f"{what}: {pause.seconds:.2f} s", file=sys.stderr)
                    results[what].append(pause)
            finally:
                for node in sandbox.workers:
                    sandbox.faults.heal(node)
    return results


def _recreating(sandbox: Sandbox, turn: int) -> Iterator[tuple[str, Pause]]:
    with RECREATE.running(sandbox, SCRIPT) as run:
        run.wait_for("settled", PODS, since=0)
        yield RECREATING, _pause(run, PODS, lambda: _preempt(run, RECREATE, turn))


def _with_a_spare(sandbox: Sandbox, turn: int) -> Iterator[tuple[str, Pause]]:
    with WITH_A_SPARE.running(sandbox, SCRIPT) as run:
        run.wait_for("settled", PODS, since=0)
        run.kubectl("wait", "--for=jsonpath={.status.spares}=1", f"rtj/{run.name}", f"--timeout={PATIENCE_SECONDS}s")
        yield "A preemption, with a spare", _pause(run, PODS, lambda: _preempt(run, WITH_A_SPARE, turn))


def _shrinking_and_growing(sandbox: Sandbox, turn: int) -> Iterator[tuple[str, Pause]]:
    idle = sandbox.workers[PODS:]
    sandbox.kubectl("cordon", *idle)
    try:
        with ELASTIC.running(sandbox, SCRIPT) as run:
            run.wait_for("settled", PODS, since=0)
            yield "A preemption that shrinks the job", _pause(run, PODS - 1, lambda: _preempt(run, ELASTIC, turn))
            yield "Growing back", _pause(run, PODS, lambda: sandbox.kubectl("uncordon", *idle))
            yield "A save and a warm restart in place", _pause(run, PODS, lambda: run.instruct("stop", turn % PODS))
            status = json.loads(run.kubectl("get", "rtj", run.name, "--output=json"))["status"]
            assert [each.get("replicas") for each in status["incidents"]] == [PODS - 1, PODS, None], status["incidents"]
    finally:
        sandbox.kubectl("uncordon", *idle)


def _preempt(run: Run, way: Way, turn: int) -> None:
    preempt(run, way, run.place(turn % PODS), index=PODS)


def _pause(run: Run, ranks_after: int, cause: Callable[[], object]) -> Pause:
    began, lost = time.time(), run.steps_done_again()
    cause()
    run.wait_for("settled", ranks_after, since=began)
    return Pause(run.longest_pause(since=began), run.steps_done_again() - lost)
