"""Computes goodput and each fault's cost from the script's own log of steps, in the same way for rtj and its peers."""

import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from benchmarks.recovery.run import Step

_PAUSE_STEPS = 3  # a step that takes longer than this many was held up
_NEARBY_SECONDS = 20.0


class Fault(NamedTuple):
    kind: str
    time: float
    slow_until: float = 0.0  # the end of the last step on a node that it slowed


class Loss(NamedTuple):
    kind: str
    seconds: float
    steps: int  # done again


class Result(NamedTuple):
    goodput: float
    step_seconds: float
    losses: list[Loss]


def tally(log: Sequence[Step], faults: Sequence[Fault], begin: float, end: float) -> Result:
    """Return the goodput of a run, and the time lost to each fault.

    A step is valued at the mean of the undisturbed steps just before its fault, since the machine's speed drifts. A
    step is disturbed if it is held up, done again or short of ranks, or if it ran on a slow node. Its excess is charged
    to the newest fault.
    """
    log = [step for step in log if begin <= step.end <= end]
    usual = statistics.median(step.end - previous.end for previous, step in pairwise(log))
    unfinished = [Step(log[-1].number, end)] if end - log[-1].end > _PAUSE_STEPS * usual else []
    calm: dict[float, float] = {}
    disturbed: list[list[tuple[float, float, int]]] = [[] for _ in faults]
    again, reached = [0] * len(faults), log[0].number
    for previous, step in pairwise([*log, *unfinished]):
        blamed, seconds = sum(fault.time <= step.end for fault in faults) - 1, step.end - previous.end
        is_held = seconds > _PAUSE_STEPS * usual or step.number != reached + 1 or step.share < 1
        if blamed >= 0 and (is_held or previous.end < faults[blamed].slow_until):
            disturbed[blamed].append((seconds, step.share, max(step.number - reached, 0)))
            again[blamed] += max(previous.number + 1 - step.number, 0) if step not in unfinished else 0
        else:
            calm[step.end] = seconds
        reached = max(reached, step.number)
    losses = [
        Loss(fault.kind, _lost(steps, _healthy_seconds(calm, fault.time)), redone)
        for fault, steps, redone in zip(faults, disturbed, again, strict=True)
    ]
    wall = [*log, *unfinished][-1].end - log[0].end
    return Result(1 - sum(loss.seconds for loss in losses) / wall, statistics.fmean(calm.values()), losses)


def _healthy_seconds(calm: Mapping[float, float], before: float) -> float:
    nearby = [seconds for end, seconds in calm.items() if before - _NEARBY_SECONDS <= end <= before]
    return statistics.fmean(nearby or calm.values())


def _lost(steps: Sequence[tuple[float, float, int]], healthy: float) -> float:
    """Fewer ranks step faster here, since they get the absent one's CPU. On GPUs they would not."""
    return sum(
        seconds - new_steps * share * (healthy if share == 1 else min(healthy, seconds))
        for seconds, share, new_steps in steps
    )
