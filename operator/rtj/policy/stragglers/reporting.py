"""Writes what is known about stragglers into the job's status and events: scores, suspects, incidents and strikes."""

import dataclasses
from collections.abc import Collection, Sequence

from rtj.api.status import MAX_INCIDENTS, Action, Cause, Incident, IncidentKind, JobStatus, Strike
from rtj.api.stragglers import MAX_LISTED_RANKS, Move, RankSection, Score, StragglerAction, StragglerStatus, Suspect
from rtj.policy import quarantine
from rtj.policy.assessment import Assessment, SlowRank
from rtj.policy.decision import Blame, Decision, Fault
from rtj.policy.observed_state import ObservedState

_STRIKE_REASON = "It was persistently slow."  # stored in status, where it identifies these strikes


def update_scores(state: StragglerStatus, assessment: Assessment) -> None:
    state.scores = [Score(**dataclasses.asdict(each)) for each in assessment.scores[:MAX_LISTED_RANKS]]
    state.sections = [Score(**dataclasses.asdict(each)) for each in assessment.sections]


def update_slow_ranks(decision: Decision, assessment: Assessment, proven_by_test: str | None = None) -> None:
    """Update `suspects` and `workload`, and emit an event for each change.

    A node stays proven for as long as it stays slow, even if the operator has restarted and lost the history that
    proved it. `proven_by_test` is a node that a move has just proven slow.
    """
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

    _emit_changes(decision, listed, workload, {slow.node for slow in assessment.slow_ranks})
    # A node's ranks take turns at being its slowest. Keep the one that is listed, to avoid needless writes.
    still_slow = {(slow.node, slow.rank) for slow in assessment.slow_ranks}
    named = {each.node: each.rank for each in state.suspects if (each.node, each.rank) in still_slow}
    state.suspects = [
        Suspect(rank=named.get(slow.node, slow.rank), node=slow.node, section=slow.section, proven=slow.node in proven)
        for slow in sorted(listed, key=lambda slow: slow.node)
    ]
    state.workload = [RankSection(rank=slow.rank, node=slow.node, section=slow.section) for slow in workload]


def describe(slow: SlowRank) -> str:
    score, whose = (slow.individual, "its earlier") if slow.reason.is_change else (slow.relative, "the fastest rank's")
    where = f"{', and lags most' if slow.is_of_whole_step else ''} in {slow.section}"
    return f"Rank {slow.rank} on {slow.node} runs at {score:.0%} of {whose} speed{where}."


def _emit_changes(
    decision: Decision, suspects: Sequence[SlowRank], workload: Sequence[SlowRank], slow_nodes: Collection[str]
) -> None:
    state = decision.status.stragglers
    for slow in suspects:
        if slow.node not in {each.node for each in state.suspects}:
            decision.warn("StragglerFound", describe(slow))
    if new := [slow for slow in workload if slow.rank not in {each.rank for each in state.workload}]:
        decision.emit("UnevenWorkload", f"{describe(new[0])} That fits its work, so no node is blamed.")
    for each in state.suspects:
        if each.node not in slow_nodes and not (state.move and state.move.before):
            decision.emit("StragglerRecovered", f"Rank {each.rank} is no longer slow.")


def record_incident(
    observed: ObservedState, decision: Decision, slow: SlowRank, proven: bool, action: Action, intent: str
) -> None:
    """Add an incident and emit its event. `intent` says what will be done.

    A rank that is only reported has at most one incident, which is the first to go when the list is full.
    """
    status = decision.status
    incident = Incident(
        time=observed.now,
        attempt=status.attempt,
        kind=IncidentKind.STRAGGLER,
        cause=Cause.NODE if proven else Cause.UNKNOWN,
        rank=slow.rank,
        node=slow.node if proven else None,
        section=slow.section,
        message=f"{describe(slow)} {intent}",
        action=action,
    )
    kept = [each for each in status.incidents if not _is_report_of(each, slow)]
    if len(kept) >= MAX_INCIDENTS:
        kept.remove(min(kept, key=lambda each: each.action is not Action.REPORT))
    status.incidents = [*kept, incident]
    decision.warn(incident.kind.value, incident.message)


def is_reported(status: JobStatus, slow: SlowRank) -> bool:
    """Whether the rank or its node already has an incident with the action Report."""
    return any(_is_report_of(each, slow) for each in status.incidents)


def incident_of_move(status: JobStatus) -> Incident | None:
    """Return the newest straggler incident. It is the move's, since no other is recorded while a move lasts."""
    return next((each for each in reversed(status.incidents) if each.kind is IncidentKind.STRAGGLER), None)


def amend_incident(status: JobStatus, action: Action, remark: str) -> None:
    """Change the action of the move's incident, and append `remark` to its message."""
    if incident := incident_of_move(status):
        incident.action, incident.message = action, f"{incident.message} {remark}"


def strike_node(observed: ObservedState, decision: Decision, move: Move) -> None:
    """Record a strike against the move's node, in place of any earlier one for slowness.

    Only Replace quarantines the node. A job that was stopped must be able to resume where there is no other.
    """
    remove_strikes(decision.status, move)
    blame = Blame.PROVEN if move.action is StragglerAction.REPLACE else Blame.SUSPECTED
    fault = Fault(IncidentKind.STRAGGLER, _STRIKE_REASON, Action(move.action.value), node=move.node, blame=blame)
    quarantine.record_strike(observed, decision, fault)


def remove_strikes(status: JobStatus, move: Move) -> bool:
    """Remove the strikes for slowness against the move's node. Return whether that lifted a quarantine."""
    own = strikes_of(status, move)
    status.strikes = [each for each in status.strikes if each not in own]
    return any(each.quarantined_until for each in own)


def strikes_of(status: JobStatus, move: Move) -> list[Strike]:
    return [each for each in status.strikes if (each.node, each.reason) == (move.node, _STRIKE_REASON)]


def _is_report_of(incident: Incident, slow: SlowRank) -> bool:
    return incident.action is Action.REPORT and (incident.rank == slow.rank or incident.node == slow.node)
