"""Evictions that the job brings on itself. They begin like any preemption: the kubelet says why only afterwards."""

from rtj.api.status import Action, Cause, Incident, IncidentKind, JobStatus
from rtj.cluster.pods import Pod
from rtj.policy import checkpoints, failure_policy
from rtj.policy.decision import Decision, JobFailure
from rtj.policy.observed_state import ObservedState

_MAX_EVICTION_CHARACTERS = 500


def count_self_inflicted_evictions(observed: ObservedState, decision: Decision) -> JobFailure | None:
    status = decision.status
    for pod in observed.pods:
        if not (pod.termination and pod.termination.reason == "Evicted" and (incident := _preemption_of(pod, status))):
            continue
        words = " ".join(pod.termination.message.split())[:_MAX_EVICTION_CHARACTERS]
        # The kubelet leaves this condition off when a pod has passed a limit of its own.
        is_under_pressure = any(signal.key == "DisruptionTarget" for signal in pod.signals)
        if is_under_pressure and not failure_policy.is_crash_looping(status):
            if words not in " ".join(incident.message.split()):
                incident.message = f"The kubelet says: {words} {incident.message}"
            continue
        incident.kind, incident.cause = IncidentKind.CRASH, Cause.MEMORY if "memory" in words else Cause.WORKLOAD
        incident.message = f"Pod {pod.name} on {pod.node} was evicted for what it used: {words}"
        if incident.cause is Cause.MEMORY or "shm" in words:
            checkpoints.turn_off_snapshots(decision)
        decision.warn(IncidentKind.CRASH.value, incident.message)
        is_still_stopping = status.live is not None and incident.attempt == status.attempt  # it is charged at the end
        if not is_still_stopping and (failure := failure_policy._count_restart(observed, status, incident)):
            incident.action = Action.FAIL
            return failure
    return None


def _preemption_of(pod: Pod, status: JobStatus) -> Incident | None:
    """Return the incident that ended the pod's last attempt, while it still reads as a preemption."""
    own = [each for each in status.incidents if each.node == pod.node and pod.name in each.message]
    return own[-1] if own and own[-1].kind is IncidentKind.PREEMPTION and not own[-1].counted else None
