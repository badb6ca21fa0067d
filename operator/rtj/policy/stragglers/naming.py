"""Puts an assessment into status, and tells what is new in it."""

import dataclasses
from collections.abc import Collection, Sequence

from rtj.api.stragglers import MAX_LISTED_RANKS, Score, Stragglers, Suspect, Timed
from rtj.policy.decision import Decision
from rtj.policy.stragglers.assessment import Assessment
from rtj.policy.stragglers.verdict import SlowRank


def show_scores(state: Stragglers, assessment: Assessment) -> None:
    state.scores = [Score(**dataclasses.asdict(each)) for each in assessment.scores[:MAX_LISTED_RANKS]]
    state.sections = [Score(**dataclasses.asdict(each)) for each in assessment.sections]


def name_slow_ranks(decision: Decision, assessment: Assessment, proven_by_test: str | None = None) -> None:
    """A proof stands for as long as the node stays slow, also when the operator has lost the history behind it."""
    state = decision.status.stragglers
    proven = {each.node for each in state.suspects if each.proven} | {proven_by_test}
    proven |= {slow.node for slow in assessment.verdict.suspects if slow.reason.blames_node}
    suspects: dict[str, SlowRank] = {}
    workload = []
    for slow in assessment.slow_ranks:
        is_cleared = not slow.reason.is_change and assessment.node_ranks[slow.rank] in state.cleared_node_ranks
        if (slow.node in proven and slow.reason.may_be_node) or (slow.reason.suspects_node and not is_cleared):
            suspects.setdefault(slow.node, slow)
        else:
            workload.append(slow)
    listed = sorted(suspects.values(), key=lambda slow: slow.node not in proven)[:MAX_LISTED_RANKS]
    workload = sorted(workload, key=lambda slow: slow.rank)[:MAX_LISTED_RANKS]

    _tell_news(decision, listed, workload, {slow.node for slow in assessment.slow_ranks})
    # Ranks of one node take turns at being its slowest, which is no news.
    places = {(slow.node, slow.rank) for slow in assessment.slow_ranks}
    named = {each.node: each.rank for each in state.suspects if (each.node, each.rank) in places}
    state.suspects = [
        Suspect(rank=named.get(slow.node, slow.rank), node=slow.node, section=slow.section, proven=slow.node in proven)
        for slow in sorted(listed, key=lambda slow: slow.node)
    ]
    state.workload = [Timed(rank=slow.rank, node=slow.node, section=slow.section) for slow in workload]


def describe(slow: SlowRank) -> str:
    score, whose = (slow.individual, "its earlier") if slow.reason.is_change else (slow.relative, "the fastest rank's")
    where = f"{', and lags most' if slow.is_of_whole_step else ''} in {slow.section}"
    return f"Rank {slow.rank} on {slow.node} runs at {score:.0%} of {whose} speed{where}."


def _tell_news(
    decision: Decision, suspects: Sequence[SlowRank], workload: Sequence[SlowRank], slow_nodes: Collection[str]
) -> None:
    state = decision.status.stragglers
    for slow in suspects:
        if slow.node not in {each.node for each in state.suspects}:
            decision.warn("StragglerFound", describe(slow))
    if new := [slow for slow in workload if slow.rank not in {each.rank for each in state.workload}]:
        decision.tell("UnevenWorkload", f"{describe(new[0])} That fits its work, so no node is blamed.")
    for each in state.suspects:
        if each.node not in slow_nodes and not (state.move and state.move.before):
            decision.tell("StragglerRecovered", f"Rank {each.rank} is no longer slow.")
