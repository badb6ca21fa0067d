"""Taking a charge back, when the infrastructure turns out to have been behind the fault."""

from rtj.api.status import Action, Cause, Incident, IncidentKind, JobStatus
from rtj.cluster.signals import SHORTEST_NOTICE_SECONDS, SignalClass
from rtj.policy import findings
from rtj.policy.decision import Decision
from rtj.policy.fault import Fault
from rtj.policy.situation import Situation

_REFUND_SECONDS = 60.0


def refund(situation: Situation, decision: Decision, fault: Fault) -> None:
    """Take back the last charge if `fault`, which is not yet on record, explains it."""
    status, last = decision.status, _last_fault(decision.status)
    if not (last and status.restarts_counted and fault.cause in (Cause.NODE, Cause.PREEMPTION)):
        return
    # A node that is being taken away is gone soon after it has killed a rank. If the job trained on, it was not that.
    has_trained_on = fault.cause is Cause.PREEMPTION and status.recovery is None
    is_recent = situation.now < last.time + (SHORTEST_NOTICE_SECONDS if has_trained_on else _REFUND_SECONDS)
    had_no_culprit = last.victim and fault.external and is_recent
    same_node = last.node == fault.node and last.kind is not IncidentKind.NODE_UNHEALTHY
    explains = fault.cause is Cause.NODE or (fault.external and last.cause is Cause.UNKNOWN)
    if last.counted and (had_no_culprit or (same_node and explains and (is_recent or status.recovery))):
        last.counted = False
        status.restarts_counted -= 1
        decision.tell("RestartRefunded", f"The last restart was not the job's fault after all. {fault.headline}")


def refund_for_late_signs(situation: Situation, decision: Decision) -> None:
    """A kubelet or a health agent may speak only after the ranks have failed."""
    last = _last_fault(decision.status)
    if last is None or not last.counted or situation.now >= last.time + _REFUND_SECONDS:
        return
    signals = [(last.node, each) for each in findings.on_node(situation, last.node) if each.meaning in findings.UNFIT]
    signals += [(pod.node, each) for pod in situation.pods for each in findings.about(situation, pod, *findings.UNFIT)]
    for node, finding in signals:
        cause = Cause.NODE if finding.meaning is SignalClass.UNHEALTHY else Cause.PREEMPTION
        message = f"Node {node} shows {findings.name_of(finding.signal)}."
        fault = Fault(IncidentKind.NODE_UNHEALTHY, message, Action.REPLACE, node=node, cause=cause, external=True)
        refund(situation, decision, fault)


def _last_fault(status: JobStatus) -> Incident | None:
    return next((each for each in reversed(status.incidents) if each.kind is not IncidentKind.STRAGGLER), None)
