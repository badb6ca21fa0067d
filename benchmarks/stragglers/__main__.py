"""Runs the benchmark, and prints its table in Markdown."""

import argparse
from dataclasses import dataclass

from benchmarks.stragglers import traces
from rtj.policy.stragglers.judge import Judge
from rtj.policy.stragglers.scores import Scorer, Thresholds
from rtj.policy.stragglers.verdict import Reason

_MIN_PRECISION = 0.99
_MIN_RECALL = 0.95


@dataclass
class Tally:
    """Counts nodes. A healthy one counts if it was ever named, and a faulty one only if it is at the end."""

    faulty: int = 0
    found: int = 0
    wronged: int = 0

    def add(self, job: traces.Job, named_by_report: list[set[int]]) -> None:
        faulty = {job.node(rank) for rank in job.faulty}
        self.faulty += len(faulty)
        self.found += len(faulty & {job.node(rank) for rank in named_by_report[-1]})
        self.wronged += len({job.node(rank) for rank in set().union(*named_by_report)} - faulty)

    @property
    def precision(self) -> float:
        return self.found / max(1, self.found + self.wronged)

    @property
    def recall(self) -> float:
        return self.found / self.faulty

    def cells(self) -> str:
        return f"{f'{self.found} of {self.faulty}' if self.faulty else ''} | {self.wronged:,}"


def name_ranks(job: traces.Job) -> tuple[list[set[int]], list[set[int]], set[int]]:
    """Whom the judge names after each report, whom the plain rule does, and whom the judge leaves to a swap."""
    thresholds = Thresholds()
    judge, scorer = Judge(thresholds), Scorer()
    judged, flagged = [], []
    for reports in job.reports():
        judge.observe(reports)
        judged.append({slow.rank for slow in judge.verdict().suspects})
        scores = scorer.score({rank: report.seconds for rank, report in reports.items()})
        flagged.append({rank for rank, own in scores.items() if any(each.is_low(thresholds) for each in own.values())})
    flagged[0].clear()  # The plain rule is spared the warm-up.
    return judged, flagged, {slow.rank for slow in judge.verdict().workload if slow.reason is Reason.STAGE_OR_NODE}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stragglers", description=__doc__)
    parser.add_argument("--seed", type=int, default=1000)
    seed = parser.parse_args().seed

    print(f"{sum(traces.TRACES_BY_SIZE.values())} synthetic traces of each kind, seed {seed}.\n")
    print("| Traces | rtj: found | rtj: healthy named | Plain rule: found | Plain rule: healthy named |")
    print("|---|---|---|---|---|")
    totals = ours, plain = Tally(), Tally()
    left_to_a_swap = 0
    for kind in traces.KINDS:
        row = Tally(), Tally()
        for job in traces.jobs(kind, seed):
            judged, flagged, undecided = name_ranks(job)
            left_to_a_swap += bool(job.faulty & undecided and not job.faulty & judged[-1])
            for tally, total, named in zip(row, totals, (judged, flagged), strict=True):
                tally.add(job, named)
                total.add(job, named)
        print(f"| {kind} | {row[0].cells()} | {row[1].cells()} |", flush=True)
    for name, total in (("rtj", ours), ("The plain rule", plain)):
        print(f"\n{name}: precision {total.precision:.1%}, recall {total.recall:.1%}.")
    print(
        f"\nOf the {ours.faulty - ours.found} that rtj missed, it said of {left_to_a_swap} that only a swap can tell."
    )
    if ours.precision < _MIN_PRECISION or ours.recall < _MIN_RECALL:
        print(f"\nThat misses the targets: {_MIN_PRECISION:.0%} precision and {_MIN_RECALL:.0%} recall.")


if __name__ == "__main__":
    main()
