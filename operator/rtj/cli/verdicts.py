"""The judge's verdict, in words and as JSON."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby

from rtj.plurals import plural
from rtj.policy.assessment import SlowRank, SlowReason, StragglerVerdict
from rtj.policy.stragglers.detector import MIN_STEPS, RecordedStep

_MAX_LISTED = 8
_WHY = {
    SlowReason.GOT_SLOWER: "It got slower and stayed so, while the other nodes did not.",
    SlowReason.GOT_SLOWER_WITH_OTHERS: "It got slower and stayed so. Another node did too, so look for a shared cause.",
    SlowReason.STAYS_WITH_NODE: "The slowness stayed with the node when its ranks changed.",
    SlowReason.STANDS_OUT: "No pattern across ranks explains it. Swap its ranks with another node's to be sure.",
    SlowReason.STAGE: "They form a regular set, as the ranks of a heavier pipeline stage do.",
    SlowReason.STAGE_OR_NODE: "That fits a heavier pipeline stage. If the job has none, swap ranks to test the node.",
    SlowReason.SHARED: "Too many ranks are equally slow for faults to explain it.",
    SlowReason.FOLLOWS_RANK: "The slowness followed the rank from one node to another.",
}


def as_json(verdict: StragglerVerdict) -> str:
    suspects, workload = ([slow.rank for slow in ranks] for ranks in (verdict.suspects, verdict.workload))
    return json.dumps({"suspects": suspects, "workload": workload})


def as_text(verdict: StragglerVerdict, steps: Sequence[RecordedStep]) -> str:
    ranks = {rank for step in steps for rank in step}
    lines = [f"Read {plural(len(steps), 'step')} of {plural(len(ranks), 'rank')}."]
    if len(steps) < MIN_STEPS or len(ranks) < 2:
        return f"{lines[0]} That is too little to judge: it takes {MIN_STEPS} steps of 2 ranks."
    for group in _groups(verdict.suspects, by_node=True):
        lines += [f"Suspect {group[0].node}: {_speed(group)}.", f"  {_WHY[group[0].reason]}"]
    for group in _groups(verdict.workload, by_node=False):
        lines += [f"The workload: {_speed(group)}.", f"  {_WHY[group[0].reason]}"]
    if not verdict.suspects:
        lines.append("No node is suspect." if verdict.workload else "No rank is persistently slower than the others.")
    return "\n".join(lines)


def _groups(ranks: Sequence[SlowRank], by_node: bool) -> Iterator[list[SlowRank]]:
    groups: dict[tuple[str, SlowReason], list[SlowRank]] = {}
    for slow in ranks:
        groups.setdefault((slow.node if by_node else "", slow.reason), []).append(slow)
    return iter(groups.values())


def _speed(group: list[SlowRank]) -> str:
    who = f"rank {group[0].rank} runs" if len(group) == 1 else f"ranks {_listed([each.rank for each in group])} run"
    if all(each.reason.is_change or each.individual < each.relative for each in group):
        scores, whose = [each.individual for each in group], "its earlier" if len(group) == 1 else "their earlier"
    else:
        scores, whose = [each.relative for each in group], "the fastest rank's"
    lowest, highest = f"{min(scores):.0%}", f"{max(scores):.0%}"
    return f"{who} at {lowest if lowest == highest else f'{lowest} to {highest}'} of {whose} speed"


def _listed(ranks: list[int]) -> str:
    parts = []
    for _, pairs in groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    if len(parts) > _MAX_LISTED:
        return f"{', '.join(parts[:_MAX_LISTED])} and more ({len(ranks)} in all)"
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else parts[0]
