"""Precision and recall on synthetic traces. Prints tables in Markdown."""

import argparse
from dataclasses import dataclass

from benchmarks.stragglers import swapping, traces
from rtj.policy.assessment import Thresholds
from rtj.policy.stragglers.detector import StragglerDetector
from rtj.policy.stragglers.scorer import SectionScore, SectionScorer

_MIN_PRECISION = 0.99
_MIN_RECALL = 0.95
_RULES = ("rtj, with swaps", "rtj, timings alone", "The plain rule")


@dataclass
class Tally:
    """Counts nodes. A healthy one counts if it was ever named, and a faulty one only if it is at the end."""

    faulty: int = 0
    found: int = 0
    falsely_named: int = 0

    def add(self, faulty: set[str], named_by_report: list[set[str]]) -> None:
        self.faulty += len(faulty)
        self.found += len(faulty & named_by_report[-1])
        self.falsely_named += len(set().union(*named_by_report) - faulty)

    @property
    def precision(self) -> float:
        return self.found / max(1, self.found + self.falsely_named)

    @property
    def recall(self) -> float:
        return self.found / self.faulty

    def cell(self) -> str:
        return f"{self.found if self.faulty else '-'} / {self.falsely_named:,}"


def is_low(score: SectionScore, thresholds: Thresholds) -> bool:
    """NVRx's plain rule, which names a rank for any score under its threshold."""
    pairs = (score.relative, thresholds.relative), (score.individual, thresholds.individual)
    return any(value is not None and value < (threshold or 0) for value, threshold in pairs)


def name_nodes(job: traces.Job) -> tuple[list[set[str]], list[set[str]], bool]:
    """Return the nodes that rtj names after each report, those that the plain rule does, and if rtj might swap."""
    thresholds = Thresholds()
    detector, scorer = StragglerDetector(thresholds), SectionScorer()
    detected, flagged, may_need_swap = [], [], False
    for reports in job.reports():
        detector.observe(reports)
        verdict = detector.verdict()
        detected.append({slow.node for slow in verdict.suspects})
        may_need_swap |= any(slow.reason.may_be_node for slow in verdict.suspects + verdict.workload)
        scores = scorer.score({rank: report.seconds for rank, report in reports.items()})
        flagged.append(
            {job.node(rank) for rank, own in scores.items() if any(is_low(each, thresholds) for each in own.values())}
        )
    flagged[0].clear()  # don't count the warm-up against the plain rule
    return detected, flagged, may_need_swap


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stragglers", description=__doc__)
    parser.add_argument("--seed", type=int, default=1000)
    seed = parser.parse_args().seed

    print(f"{sum(traces.TRACES_BY_SIZE.values())} synthetic traces of each kind, seed {seed}.")
    print("Each cell has the faulty nodes found, and the healthy nodes named.\n")
    print(f"| Traces | {' | '.join(_RULES)} | Swaps |\n|---|---|---|---|---|")
    totals = [Tally() for _ in _RULES]
    for kind in traces.KINDS:
        row, swaps = [Tally() for _ in _RULES], 0
        for job in traces.jobs(kind, seed):
            detected, flagged, may_need_swap = name_nodes(job)
            tested = swapping.run(job) if may_need_swap else swapping.Outcome(detected)
            swaps += tested.swaps
            for tally, total, named in zip(row, totals, (tested.named, detected, flagged), strict=True):
                tally.add(job.faulty, named)
                total.add(job.faulty, named)
        print(f"| {kind} | {' | '.join(tally.cell() for tally in row)} | {swaps} |", flush=True)
    print(f"| **Precision** | {' | '.join(f'{total.precision:.1%}' for total in totals)} | |")
    print(f"| **Recall** | {' | '.join(f'{total.recall:.1%}' for total in totals)} | |")
    for rule, total in zip(_RULES[:2], totals, strict=False):
        if total.precision < _MIN_PRECISION or total.recall < _MIN_RECALL:
            print(f"\n{rule} misses the targets: {_MIN_PRECISION:.0%} precision and {_MIN_RECALL:.0%} recall.")
