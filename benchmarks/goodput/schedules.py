"""The schedules of faults, and the code that injects each fault into a running job."""

import random
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.goodput.losses import Fault, Result, tally
from benchmarks.goodput.ways import MALLOC
from benchmarks.recovery.preemptions import preempt
from benchmarks.recovery.run import Place, Run
from benchmarks.recovery.ways import PODS, RecreatePods, Rtj, Way
from rtj.sandbox import Sandbox

SCHEDULES = {
    "kills": ("kill",) * 5,
    "mix": ("kill", "preemption", "kill", "poweroff", "preemption", "hang", "kill", "preemption", "slow"),
}
_LEAD_SECONDS = 5.0  # of each fault's minute, at the most, come before it
_HEAL_SECONDS = 15.0  # before the next minute, a node that was lost comes back as a free one
_STALL_SECONDS = 10.0


class Outcome(NamedTuple):
    result: Result
    rescues: list[str]  # the kinds of fault after which the way had to be started afresh
    own_account: str


def run_schedule(sandbox: Sandbox, way: Way, script: str, kinds: Sequence[str], seed: int, apart: float) -> Outcome:
    chance, faults, rescues = random.Random(seed), [], []
    with way.running(sandbox, script, GLIBC_TUNABLES=MALLOC) as run:
        run.wait_for("settled", PODS, since=0)
        begin = time.time()
        for turn, kind in enumerate(kinds):
            end = begin + (turn + 1) * apart
            _sleep_until(end - apart + chance.uniform(1, _LEAD_SECONDS))
            victim = way.victim(run, chance.randrange(6))
            faults.append(Fault(kind, time.time()))
            print(f"  {kind} of {victim}", file=sys.stderr)
            try:
                _inject(run, way, kind, victim, index=2 * PODS + turn)
                _sleep_until(end - (0 if kind == "slow" else _HEAL_SECONDS))
                if kind == "slow":
                    faults[-1] = faults[-1]._replace(slow_until=run.last_step_on(victim.node))
                if run.step_log()[-1].end < time.time() - _STALL_SECONDS and not isinstance(way, Rtj):
                    rescues.append(kind)  # or this fault would be charged to all that follow
                    way.recreate(run, "--force")
            finally:
                sandbox.faults.heal(victim.node)
        _sleep_until(begin + len(kinds) * apart)
        result = tally(run.step_log(), faults, begin, begin + len(kinds) * apart)
        return Outcome(result, rescues, way.own_account(run))


def _inject(run: Run, way: Way, kind: str, victim: Place, index: int) -> None:
    if kind in ("kill", "hang"):
        run.leave_instruction(kind, victim.rank)
        way.after_kill(run)
    elif kind == "preemption":
        preempt(run, way, victim, index)
    elif kind == "slow":
        run.sandbox.faults.slow(victim.node, speed=0.5)
    else:
        run.sandbox.faults.power_off(victim.node)
        if not isinstance(way, Rtj):
            _replace_lost_pod(run, way, victim, index)


def _replace_lost_pod(run: Run, way: Way, victim: Place, index: int) -> None:
    """Give a peer a replacement pod at once. Kubernetes alone would take over five minutes."""
    run.sandbox.kubectl("cordon", victim.node)
    if isinstance(way, RecreatePods):
        way.recreate(run, "--force")
    else:
        run.kubectl("delete", "pod", victim.pod, "--force")
        way.replace_pod(run, index)


def _sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.time()))
