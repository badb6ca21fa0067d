"""Recorded steps, cut into the reports that a running job would have sent."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median

from rtj.policy.stragglers.judge import WHOLE_STEP, Judge, Report
from rtj.policy.stragglers.scores import Thresholds
from rtj.policy.stragglers.verdict import Verdict

Step = Mapping[int, tuple[str, float]]
"""Each rank's node and compute seconds."""

_REPORT_SECONDS = 10.0
_MIN_REPORTS = 12


def replay(steps: Sequence[Step], thresholds: Thresholds) -> Verdict:
    """The verdict after the last step."""
    judge = Judge(thresholds)
    for reports in _intervals(steps):
        judge.observe(reports)
    return judge.verdict()


def _intervals(steps: Sequence[Step]) -> Iterator[dict[int, Report]]:
    """A short trace gets shorter intervals, since the judge learns the noise from one report to the next."""
    if not steps:
        return
    step_seconds = median(max(seconds for _, seconds in step.values()) for step in steps)
    count = int(min(len(steps), max(_MIN_REPORTS, len(steps) * step_seconds / _REPORT_SECONDS)))
    for index in range(count):
        yield _summary(steps[at] for at in range(index * len(steps) // count, (index + 1) * len(steps) // count))


def _summary(steps: Iterable[Step]) -> dict[int, Report]:
    runs: dict[int, tuple[str, list[float]]] = {}
    for step in steps:
        for rank, (node, seconds) in step.items():
            if rank not in runs or runs[rank][0] != node:
                runs[rank] = node, []
            runs[rank][1].append(seconds)
    return {rank: Report(node, len(times), {WHOLE_STEP: median(times)}) for rank, (node, times) in runs.items()}
