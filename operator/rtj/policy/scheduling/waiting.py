"""Sets the Waiting condition of a job whose pods can't start, and releases its idle pods after a timeout.

Two jobs that each hold a part of the nodes that they need would wait for each other for ever. So a job that makes no
progress deletes its idle pods, and creates them again after a pause that doubles each time, or as soon as they fit.
"""

from typing import Literal

from rtj.api import names
from rtj.api.policy_state import PodRelease
from rtj.api.status import WAITING, Condition, JobStatus
from rtj.cluster.nodes import ClusterCapacity
from rtj.cluster.pods import PendingStage
from rtj.policy import checkpoints
from rtj.policy.decision import Decision
from rtj.policy.observed_state import Members, ObservedState
from rtj.policy.scheduling import reasons
from rtj.policy.scheduling.reasons import Shortage, WaitingReason, next_size, shortage_of
from rtj.text import plural

_REFRESH_SECONDS = 10.0
_NEW_REASON_SECONDS = 30.0
_REMINDER_SECONDS = 1800.0  # Kubernetes deletes an event after an hour
_FIRST_PAUSE_SECONDS = 10.0
_MAX_DOUBLINGS = 4
_SHORTEST_PAUSE_SECONDS = 5.0  # lets another waiting job take the released nodes
_MAX_JITTER = 0.25


def update_condition(observed: ObservedState, decision: Decision, usable: Members) -> None:
    """Set or clear Waiting, emit its event, and release idle pods if that is due. May ask for a capacity scan."""
    status, settings, now = decision.status, observed.settings, observed.now
    if status.scheduling.release or (decision.create and not observed.create_error):
        return  # the pods that would show the reason don't exist yet, so keep the last one
    if (shortage := shortage_of(observed, status, usable)) is None:
        clear_condition(status, now)
        return
    if not decision.due_or_requeue(shortage.since + settings.explain_seconds, now):
        return
    decision.requeue_at(now + _REFRESH_SECONDS)
    capacity = observed.cluster.capacity
    if capacity is None or capacity.time < shortage.since:
        decision.wants_capacity_scan = True
        return
    # A queue may hold the pods for days, during which the cluster need not be scanned again.
    is_queued = all(pod.pending_reason and pod.pending_reason.stage is PendingStage.GATE for pod in shortage.unstarted)
    decision.wants_capacity_scan = not is_queued and now >= capacity.time + _REFRESH_SECONDS
    explain_at = shortage.since + settings.explain_seconds_with_autoscaler
    if reasons.has_autoscaler(observed, capacity) and not decision.due_or_requeue(explain_at, now):
        return
    if (reason := reasons.find_reason(observed, status, shortage, capacity)) is None:
        clear_condition(status, now)
        return
    prefix = f"Training goes on with {plural(status.live.size, 'pod')}. " if status.live else ""
    _set_condition(status, "True", WaitingReason(reason.name, prefix + reason.message), now)
    _emit_event_if_due(decision, now)
    _release_idle_pods_if_due(observed, decision, shortage, reason, capacity)


def clear_condition(status: JobStatus, now: float) -> None:
    if status.waiting:
        _set_condition(status, "False", WaitingReason("NotWaiting", "Nothing holds up the job's pods."), now)
        status.scheduling.event_reason = None


def _set_condition(status: JobStatus, value: Literal["True", "False"], reason: WaitingReason, now: float) -> None:
    """Put the condition first, since the last one must be the phase's."""
    before = next((each for each in status.conditions if each.type == WAITING), None)
    since = before.last_transition_time if before and before.status == value else now
    new = Condition(type=WAITING, status=value, reason=reason.name, message=reason.message, last_transition_time=since)
    status.conditions = [new, *(each for each in status.conditions if each is not before)]


def _emit_event_if_due(decision: Decision, now: float) -> None:
    scheduling, waiting = decision.status.scheduling, decision.status.waiting
    assert waiting
    pause = _REMINDER_SECONDS if waiting.reason == scheduling.event_reason else _NEW_REASON_SECONDS
    if now >= (scheduling.event_time or 0) + pause:
        scheduling.event_reason, scheduling.event_time = waiting.reason, now
        decision.warn(WAITING, waiting.message)


def _release_idle_pods_if_due(
    observed: ObservedState, decision: Decision, shortage: Shortage, reason: WaitingReason, capacity: ClusterCapacity
) -> None:
    status, spec, now = decision.status, observed.job.spec, observed.now
    kept = status.live.size if status.live else 0
    idle = [pod for pod in shortage.pods if pod.node and pod.node_rank >= kept]
    is_moving = status.live is not None and shortage.needed <= kept  # it needs the idle pods to leave a node
    if status.finished or is_moving or len(idle) <= (spec.spares if status.live else 0):
        return
    if not status.live and any(checkpoints.may_hold_unsaved_steps(observed, status, pod) for pod in idle):
        return
    timeout = _release_timeout(observed, decision, capacity)
    if not decision.due_or_requeue(shortage.since + timeout * _jitter(observed, decision), now):
        return
    pause = _FIRST_PAUSE_SECONDS * 2 ** min(status.scheduling.releases, _MAX_DOUBLINGS) * _jitter(observed, decision)
    for_room = reason.name in (reasons.CLUSTER_BUSY, reasons.NEVER_FITS)
    status.scheduling.release = PodRelease(time=now, until=now + pause, kept=kept, for_room=for_room)
    status.scheduling.releases += 1
    decision.create = []
    if status.scheduling.releases == 1:
        message = f"Released {plural(len(idle), 'pod')} that stood idle for {timeout:g} s. The job will ask again."
        decision.warn("PodsReleased", message)


def end_release_if_due(observed: ObservedState, decision: Decision) -> None:
    """Let the job create its pods again once the pause is over or they would fit.

    The pause ends even if they would not, since only a pending pod triggers an autoscaler or a preemption.
    """
    status, release, now = decision.status, decision.status.scheduling.release, observed.now
    if release is None:
        return
    training = status.live.size if status.live else 0
    is_outdated = training != release.kept or training >= observed.job.spec.replicas
    if is_outdated or decision.due_or_requeue(release.until, now) or _has_room(observed, decision, release):
        status.scheduling.release = None


def _has_room(observed: ObservedState, decision: Decision, release: PodRelease) -> bool:
    """Whether a fresh capacity scan, which this asks for, shows that the released pods would fit."""
    status, capacity = decision.status, observed.cluster.capacity
    earliest = release.time + _SHORTEST_PAUSE_SECONDS * _jitter(observed, decision)
    if not (release.for_room and decision.due_or_requeue(earliest, observed.now)):
        return False
    decision.wants_capacity_scan = True
    decision.requeue_at(observed.now + _SHORTEST_PAUSE_SECONDS)
    if capacity is None or capacity.time < earliest:
        return False
    training = [pod for pod in observed.pods if not pod.deleting]
    return reasons.fit_of(observed, status, training, capacity).places >= next_size(observed, status, release.kept)


def _release_timeout(observed: ObservedState, decision: Decision, capacity: ClusterCapacity) -> float:
    """Wait longer if an autoscaler may add nodes, or if the job has been training and would lose its other nodes."""
    status, settings = decision.status, observed.settings
    has_been_training = status.replicas > 0 and not (status.scheduling.releases and status.live is None)
    waits_longer = has_been_training or reasons.has_autoscaler(observed, capacity)
    default = settings.patient_release_seconds if waits_longer else settings.release_seconds
    return observed.job.spec.run_policy.placement_seconds or default


def _jitter(observed: ObservedState, decision: Decision) -> float:
    """Return a factor just over 1 that differs between jobs, so that competing jobs don't act together."""
    draw = names.digest(observed.job.uid, decision.status.scheduling.releases, length=4)
    return 1 + _MAX_JITTER * int(draw, 16) / 16**4
