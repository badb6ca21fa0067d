"""What stragglers leave in status for good: incidents, and strikes against nodes."""

from rtj.api.status import MAX_INCIDENTS, Action, Cause, Incident, IncidentKind, JobStatus, Strike
from rtj.api.stragglers import Move, Response
from rtj.policy import quarantine
from rtj.policy.decision import Decision
from rtj.policy.fault import Blame, Fault
from rtj.policy.situation import Situation
from rtj.policy.stragglers import naming
from rtj.policy.stragglers.verdict import SlowRank

_CHARGE = "It was persistently slow."


def record(situation: Situation, decision: Decision, slow: SlowRank, proven: bool, action: Action, intent: str) -> None:
    """Ranks that were only reported have one incident each, and crowd out no other."""
    status = decision.status
    incident = Incident(
        time=situation.now,
        attempt=status.attempt,
        kind=IncidentKind.STRAGGLER,
        cause=Cause.NODE if proven else Cause.UNKNOWN,
        rank=slow.rank,
        node=slow.node if proven else None,
        section=slow.section,
        message=f"{naming.describe(slow)} {intent}",
        action=action,
    )
    kept = [each for each in status.incidents if not _reports(each, slow)]
    if len(kept) >= MAX_INCIDENTS:
        kept.remove(min(kept, key=lambda each: each.action is not Action.REPORT))
    status.incidents = [*kept, incident]
    decision.warn(incident.kind.value, incident.message)


def is_reported(status: JobStatus, slow: SlowRank) -> bool:
    return any(_reports(each, slow) for each in status.incidents)


def incident_of_move(status: JobStatus) -> Incident | None:
    """No other straggler is recorded while a move lasts."""
    return next((each for each in reversed(status.incidents) if each.kind is IncidentKind.STRAGGLER), None)


def amend(status: JobStatus, action: Action, remark: str) -> None:
    if incident := incident_of_move(status):
        incident.action, incident.message = action, f"{incident.message} {remark}"


def strike(situation: Situation, decision: Decision, move: Move) -> None:
    """A job that was stopped must be able to resume where there is no other node, so that never quarantines."""
    acquit(decision.status, move)
    blame = Blame.PROVEN if move.action is Response.REPLACE else Blame.SUSPECTED
    fault = Fault(IncidentKind.STRAGGLER, _CHARGE, Action(move.action.value), node=move.node, blame=blame)
    quarantine.strike(situation, decision, fault)


def acquit(status: JobStatus, move: Move) -> bool:
    """Say whether that has lifted a quarantine."""
    own = strikes_of(status, move)
    status.strikes = [each for each in status.strikes if each not in own]
    return any(each.quarantined_until for each in own)


def strikes_of(status: JobStatus, move: Move) -> list[Strike]:
    return [each for each in status.strikes if (each.node, each.reason) == (move.node, _CHARGE)]


def _reports(incident: Incident, slow: SlowRank) -> bool:
    return incident.action is Action.REPORT and (incident.rank == slow.rank or incident.node == slow.node)
