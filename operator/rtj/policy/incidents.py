"""`status.incidents`: the record of each fault, and of what it cost.

An incident is opened when the operator acts on a fault, so that users see at once why the ranks stop. It is completed
as more becomes known: with the outcome of the save when the attempt ends, and with the downtime and the lost steps when
training goes on. `status.recovery` is set between those two moments.
"""

from rtj.api.policy_state import Recovery
from rtj.api.status import MAX_INCIDENTS, Incident, IncidentKind, JobStatus
from rtj.policy import time_accounting
from rtj.policy.decision import Decision, Fault
from rtj.policy.observed_state import ObservedState
from rtj.text import plural
from trainer_sidecar.protocol.pod import StepMark

_REQUEUE_SECONDS = 1.0
_UNKNOWN_RESUME = " rtj can't tell whether the script resumed, or began again."


def record(observed: ObservedState, decision: Decision, fault: Fault) -> None:
    """Open an incident for `fault`, and emit its event. If the job was still recovering, close the last incident."""
    status = decision.status
    if status.recovery:  # the new incident takes over the steps that are still to be redone
        _record_cost(status, observed.now, steps_lost=None if status.recovery.step is None else 0)
        status.recovery.since = observed.now
    status.incidents = [*status.incidents, _incident_of(observed, status, fault)][-MAX_INCIDENTS:]
    (decision.emit if fault.kind is IncidentKind.RESCALE else decision.warn)(fault.kind.value, fault.message)


def reclassify(observed: ObservedState, decision: Decision, fault: Fault) -> None:
    """Make the open incident that of `fault`, which has turned out to be its real cause, and emit its event."""
    status = decision.status
    incident = _incident_of(observed, status, fault)
    incident.time = status.open_incident.time  # by which the job's history knows that it is the same incident
    status.incidents = [*status.incidents[:-1], incident]
    decision.warn(fault.kind.value, fault.message)


def add_outcome(status: JobStatus, outcome: str) -> None:
    """Add a sentence to the open incident's message."""
    status.open_incident.message = f"{status.open_incident.message} {outcome}".rstrip()


def begin_recovery(observed: ObservedState, status: JobStatus) -> None:
    """Record when and at which step training paused. Reports of steps lag a little, so this is refined later."""
    step = status.step if status.has_training else None
    recovery = status.recovery or Recovery(attempt=status.attempt, since=observed.now, step=step)
    if marks := time_accounting.marks_of(observed, status):
        last = max(marks, key=lambda mark: (mark.step, mark.time))
        recovery.since, recovery.step = last.time, last.step if status.has_training else None
    recovery.attempt = status.attempt
    status.recovery = recovery


def end_recovery_if_training(observed: ObservedState, decision: Decision) -> None:
    """Once the next attempt trains, record the open incident's cost and emit Recovered."""
    status, recovery = decision.status, decision.status.recovery
    if recovery is None or status.live is None or status.attempt == recovery.attempt:
        return
    stepping = [(progress, progress.first) for progress in observed.progresses(status.attempt) if progress.first]
    starts = [run.started_at for run in observed.runs(status.attempt) if run.started_at is not None]
    firsts = [heartbeat.first_step_at for heartbeat in observed.heartbeats(status.attempt) if heartbeat.first_step_at]
    earlier = [link.report.earlier for link in observed.links.values() if link.report.earlier]
    caveat = ""
    if stepping:
        progress, first = min(stepping, key=lambda item: item[1].time)
        _advance_to_latest_mark(recovery, earlier if recovery.step is not None else [])
        lost = max(0, (recovery.step or 0) - progress.resumed_step)
        _record_cost(status, first.time, lost)
        if progress.stored_step is not None:  # it resumed from a snapshot, so the fault is no reason to save more often
            status.goodput_inputs.faults = max(0, status.goodput_inputs.faults - 1)
        outcome = f"Training goes on from step {progress.resumed_step}, with {plural(lost, 'step')} to redo,"
    elif status.steps_from_optimizer and firsts:
        recovery.since = max([recovery.since, *(mark.time for mark in earlier)])
        _record_cost(status, min(firsts), None)
        outcome, caveat = "The optimizer steps again", _UNKNOWN_RESUME
    elif status.step is None and len(starts) == status.live.size:
        _record_cost(status, max(starts), None)
        outcome, caveat = "The ranks are running again", _UNKNOWN_RESUME
    else:
        if status.steps_from_optimizer:
            decision.requeue_at(observed.now + _REQUEUE_SECONDS)  # the optimizer's steps trigger no reconcile
        return
    decision.emit("Recovered", f"{outcome} after {status.open_incident.downtime_seconds} s.{caveat}")
    status.recovery = None


def abandon_recovery(status: JobStatus, now: float) -> None:
    """Record the open incident's cost so far, for a job that ends or is suspended before another step."""
    if status.recovery:
        reached = status.recovery.step
        _record_cost(status, now, None if reached is None else max(0, reached - (status.checkpoint_step or 0)))
        status.recovery = None


def _incident_of(observed: ObservedState, status: JobStatus, fault: Fault) -> Incident:
    return Incident(
        time=observed.now,
        attempt=status.attempt,
        kind=fault.kind,
        cause=fault.cause,
        rank=fault.rank,
        victim=fault.victim or None,
        node=fault.node,
        exit_code=fault.exit_code,
        message=fault.message,
        action=fault.action,
    )


def _advance_to_latest_mark(recovery: Recovery, marks: list[StepMark]) -> None:
    for mark in marks:
        if mark.time > recovery.since and mark.step > (recovery.step or 0):
            recovery.since, recovery.step = mark.time, mark.step


def _record_cost(status: JobStatus, until: float, steps_lost: int | None) -> None:
    assert status.recovery
    status.open_incident.steps_lost = steps_lost
    status.open_incident.downtime_seconds = round(max(0.0, until - status.recovery.since), 2)
