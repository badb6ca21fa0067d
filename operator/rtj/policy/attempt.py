"""The state machine of an attempt: one numbered start of all ranks.

    NOT_STARTED ──▶ RUNNING ◀──▶ AWAITING_CULPRIT
                     ▲ │ │              │
                     │ │ └─▶ STOPPING ◀─┤
                     │ ▼        ▼       ▼
                     └ FINISHED or ENDED

The state has no field of its own. `state_of` derives it from
`status.current`, so a new operator continues where the last one was. `TRANSITIONS` lists every change of state, and
`_transition` is the only code that makes one. The other policies return what they have found (a `Fault`, a
`StopRequest` or a `JobFailure`), and this module acts on it.

`advance` runs the handler of the present state. If that leads to a later state, its handler runs in the same
reconcile, and `start_if_ready` follows. So one write of the status can record a crash and start the next attempt.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

from rtj.api.policy_state import CommandState, CurrentAttempt, Stop, StoredAttemptState
from rtj.api.status import Action, IncidentKind, JobStatus, Phase
from rtj.cluster.pods import Pod
from rtj.policy import (
    checkpoints,
    commands,
    elastic,
    failure_policy,
    faults,
    hangs,
    incidents,
    lifecycle,
    pods,
    preemption,
    quarantine,
    stopping,
    time_accounting,
)
from rtj.policy.decision import Decision, Fault, JobFailure, set_phase
from rtj.policy.observed_state import Members, ObservedState, members_of
from rtj.policy.preemption import Notice
from rtj.policy.stragglers import mitigation
from rtj.text import plural
from trainer_sidecar.protocol.pod import AttemptReport, HealthVerdict

_CULPRIT_WAIT_SECONDS = 5.0
_LAST_CULPRIT_WAIT_SECONDS = 30.0  # with no retry left: a retry can be refunded, but a failed job stays failed
_COMMANDS_DIFFER = JobFailure(
    "CommandsDiffer",
    "The command has ended on some pods, while others wait in torchrun. Every pod must make the same calls.",
)


class AttemptState(Enum):
    NOT_STARTED = auto()  # the job has had no attempt yet
    RUNNING = auto()  # the ranks start or train, also while a pod under notice waits for its replacement
    AWAITING_CULPRIT = auto()  # ranks have failed, and the report that explains why may still be on its way
    STOPPING = auto()  # the ranks have been asked to save and exit
    FINISHED = auto()  # every rank trained to the end, and the pods run the rest of their command
    ENDED = auto()  # cut short


class Trigger(Enum):
    PODS_READY = auto()  # enough pods are warm for a new attempt
    UNEXPLAINED_FAULT = auto()  # a fault that is not `certain`
    FAULT_CLEARED = auto()  # that fault is no longer seen
    FAULT = auto()
    STOP_REQUESTED = auto()
    RANKS_STOPPED = auto()  # or the stop's deadline has passed
    RANKS_FINISHED = auto()
    RELAUNCH_REQUESTED = auto()  # the command has to be started in another way
    COMMAND_FAILED = auto()  # before or after its call of torchrun
    TEMPLATE_CHANGED = auto()
    JOB_FAILED = auto()


_FROM_ANY_LIVE_STATE = {
    Trigger.STOP_REQUESTED: AttemptState.STOPPING,  # from STOPPING only for the last save of a failed job
    Trigger.RANKS_FINISHED: AttemptState.FINISHED,
    Trigger.FAULT: AttemptState.ENDED,
    Trigger.RELAUNCH_REQUESTED: AttemptState.ENDED,
    Trigger.JOB_FAILED: AttemptState.ENDED,
}
TRANSITIONS: dict[AttemptState, dict[Trigger, AttemptState]] = {
    AttemptState.NOT_STARTED: {
        Trigger.PODS_READY: AttemptState.RUNNING,
        Trigger.COMMAND_FAILED: AttemptState.NOT_STARTED,
    },
    AttemptState.RUNNING: {Trigger.UNEXPLAINED_FAULT: AttemptState.AWAITING_CULPRIT, **_FROM_ANY_LIVE_STATE},
    AttemptState.AWAITING_CULPRIT: {Trigger.FAULT_CLEARED: AttemptState.RUNNING, **_FROM_ANY_LIVE_STATE},
    AttemptState.STOPPING: {Trigger.RANKS_STOPPED: AttemptState.ENDED, **_FROM_ANY_LIVE_STATE},
    AttemptState.FINISHED: {
        Trigger.PODS_READY: AttemptState.RUNNING,  # for the command's next call of torchrun
        Trigger.COMMAND_FAILED: AttemptState.ENDED,
        Trigger.TEMPLATE_CHANGED: AttemptState.ENDED,
    },
    AttemptState.ENDED: {Trigger.PODS_READY: AttemptState.RUNNING, Trigger.COMMAND_FAILED: AttemptState.ENDED},
}


def state_of(status: JobStatus) -> AttemptState:
    """Return the state of the job's newest attempt."""
    if status.current is None:
        return AttemptState.NOT_STARTED
    if status.live is None:
        return AttemptState.FINISHED if status.finished else AttemptState.ENDED
    if status.live.stop:
        return AttemptState.STOPPING
    return AttemptState.RUNNING if status.live.awaiting_culprit_since is None else AttemptState.AWAITING_CULPRIT


def _transition(
    status: JobStatus,
    trigger: Trigger,
    *,
    new_attempt: CurrentAttempt | None = None,
    since: float | None = None,
    stop: Stop | None = None,
) -> None:
    """Store the state to which `trigger` leads. The keyword arguments are the data of that state, if it has any."""
    target = TRANSITIONS[state_of(status)][trigger]
    if new_attempt:
        status.attempt, status.replicas, status.current = status.attempt + 1, new_attempt.size, new_attempt
    elif current := status.current:
        match target:
            case AttemptState.RUNNING | AttemptState.AWAITING_CULPRIT:
                current.awaiting_culprit_since = since
            case AttemptState.STOPPING:
                current.stop = stop
            case AttemptState.FINISHED:
                current.state = StoredAttemptState.FINISHED
            case AttemptState.ENDED:
                current.state = StoredAttemptState.ENDED
    assert state_of(status) is target


# What `decide` calls.


def track_template(observed: ObservedState, status: JobStatus) -> None:
    """Record whether the command reaches torchrun. Between attempts, start afresh if the template has been edited."""
    template_hash = observed.job.spec.template_hash
    if status.template_hash != template_hash and not status.live:
        status.template_hash, status.reaches_torchrun, status.stages_done = template_hash, False, 0
        status.snapshots_off = None
        status.commands = CommandState()
        mitigation.reset(status)
        if status.finished:
            _transition(status, Trigger.TEMPLATE_CHANGED)
    reports = (observed.report(pod) for pod in observed.pods if pod.template_hash == status.template_hash)
    status.reaches_torchrun |= any(report and report.reaches_torchrun for report in reports)


def advance(observed: ObservedState, decision: Decision) -> None:
    """Take the newest attempt as far as the observed state allows. This may end the job, but starts no attempt."""
    status = decision.status
    if status.live:
        _in_any_live_state(observed, decision)
    members = members_of(observed, status)
    notices = preemption.notices_of(observed, status, members)
    if state_of(status) in (AttemptState.RUNNING, AttemptState.AWAITING_CULPRIT):
        _while_running(observed, decision, members, notices)
    if state_of(status) is AttemptState.STOPPING:
        _while_stopping(observed, decision, members, notices)
    if not status.live and not status.is_over:
        _between_attempts(observed, decision)
    if not status.is_over and (failure := failure_policy.count_self_inflicted_evictions(observed, decision)):
        fail_job(observed, decision, failure)


def start_if_ready(observed: ObservedState, decision: Decision, usable: Members) -> bool:
    """Start the next attempt if enough of the `usable` pods are warm, or end the job if their commands have ended.

    Return whether an attempt has started, or will in the next reconcile.
    """
    status, previous = decision.status, decision.status.current
    are_done = [bool(report and report.done) for report in map(observed.report, usable)]
    if usable and all(are_done):
        lifecycle.succeed(observed, decision)
        return False
    if any(are_done) and any(observed.is_ready(pod, status) for pod in usable):
        fail_job(observed, decision, _COMMANDS_DIFFER)
        return False
    members = elastic.plan_members(observed, decision, usable)
    if not members or failure_policy.wait_for_backoff(observed, decision):
        return False
    if checkpoints.wait_for_predecessor(observed, decision):
        return False
    if decision.delete:  # `members_of` relies on deleted pods being seen as deleted before an attempt starts
        return True
    master, report = members[0], observed.report(members[0])
    assert master.ip and report
    if previous and (previous.master_addr, previous.master_port) == (master.ip, report.store_port):
        return True  # the pod has yet to learn that the last attempt used this port, and to offer another
    _start(observed, decision, members, master.ip, report.store_port)
    return True


def is_training(observed: ObservedState, status: JobStatus) -> bool:
    """Return whether every member has started its ranks, and no stop or recovery is under way."""
    if status.live is None or status.live.stop or status.recovery:
        return False
    return sum(run.started_at is not None for run in observed.runs(status.attempt)) == status.live.size


def fail_job(observed: ObservedState, decision: Decision, failure: JobFailure) -> None:
    """Fail the job, and end its live attempt: at once, or after a last save if `failure` allows one."""
    status = decision.status
    if status.live and failure.save_first:
        stopping.limit_last_save(observed, _begin_stop(observed, status, has_incident=False))
    elif status.live:
        _transition(status, Trigger.JOB_FAILED)
    lifecycle.fail(observed, decision, failure)


def end_last_save_if_due(observed: ObservedState, decision: Decision) -> None:
    """End the attempt of a failed job once the time for its last save has run out."""
    live = decision.status.live
    if live and live.stop and decision.due_or_requeue(live.stop.deadline, observed.now):
        _transition(decision.status, Trigger.RANKS_STOPPED)


# The handlers of the states.


def _in_any_live_state(observed: ObservedState, decision: Decision) -> None:
    """Act on the reports that end an attempt whether or not it is stopping."""
    status = decision.status
    members = members_of(observed, status)
    runs = [observed.run(pod, status.attempt) for pod in members]
    has_finished = all(run and _has_finished(run) for run in runs)
    commands.record_resuming_stage(observed, status)
    if relaunch := commands.find_relaunch(observed, status):
        if failure := commands.record_relaunch(observed, decision, relaunch):
            fail_job(observed, decision, failure)
        else:
            _transition(status, Trigger.RELAUNCH_REQUESTED)
    elif failure := (
        commands.advance_round(observed, decision, members)
        or next((JobFailure(run.fatal.reason, run.fatal.message) for run in runs if run and run.fatal), None)
        or commands.find_pods_training_alone(observed, status, has_finished)
    ):
        fail_job(observed, decision, failure)
    elif fault := failure_policy.check_non_finite_weights(observed, status):
        _end_by_fault(observed, decision, fault)
    elif has_finished:
        _finish(observed, decision)
    elif any(report and report.done for report in map(observed.report, members)):
        fail_job(observed, decision, _COMMANDS_DIFFER)


def _while_running(observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]) -> None:
    """Handle RUNNING and AWAITING_CULPRIT: end the attempt on a fault, or begin a stop if there is a reason to."""
    status = decision.status
    # Ranks that got a signal are stopping already, and their exits must not be taken for crashes.
    if fault := stopping.find_rank_initiated_stop(observed, status, members, notices):
        _stop_for(observed, decision, fault)
        return

    if fault := _check_for_fault_or_hang(observed, decision, members, notices):
        if not fault.certain and state_of(status) is AttemptState.RUNNING:
            _transition(status, Trigger.UNEXPLAINED_FAULT, since=observed.now)
        if fault.certain or not _wait_for_culprit(observed, decision, fault):
            _end_by_fault(observed, decision, fault)
        return
    if state_of(status) is AttemptState.AWAITING_CULPRIT:
        _transition(status, Trigger.FAULT_CLEARED)

    preemption.request_save_on_warning(observed, decision, members, notices)
    preemption.update_notice_time(observed, decision, notices)
    if request := stopping.plan_stop(observed, decision, members, notices):
        _stop_for(observed, decision, request.fault)
    elif mitigation.advance(observed, decision, members, has_notice=bool(notices)):
        _begin_stop(observed, status, has_incident=True)  # the move's incident is the open one


def _while_stopping(observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]) -> None:
    """Handle STOPPING: once the ranks have exited or the deadline has passed, end the attempt and record why."""
    status = decision.status
    assert status.live and status.live.stop
    has_incident = status.live.stop.incident
    stopping.shorten_deadline(observed, decision, members, notices)
    if stopping.wait_for_ranks(observed, decision, members, notices):
        return
    if crash := stopping.find_crash_behind_stop(observed, decision, members, notices):
        _end_by_fault(observed, decision, crash, replaces_incident=True)
        return
    _transition(status, Trigger.RANKS_STOPPED)
    outcome = stopping.report_save_outcome(observed, decision)
    if has_incident:
        incidents.add_outcome(status, outcome)
        _restart_or_fail(observed, decision)
    elif stopping.restart_request(observed, status):
        message = f"{stopping.RESTART_MESSAGE} {outcome}".rstrip()
        set_phase(status, Phase.RESTARTING, stopping.RESTART_REASON, message, observed.now)


def _between_attempts(observed: ObservedState, decision: Decision) -> None:
    """Handle NOT_STARTED, FINISHED and ENDED: a command can also fail on its way to torchrun, or after it."""
    status = decision.status
    track_template(observed, status)
    failed = pods.failed_before_or_after_attempt(observed, status)
    if not failed:
        return
    if problem := faults.image_problem(failed[0]):
        fail_job(observed, decision, JobFailure("UnsuitableImage", problem))
        return
    fault = faults.fault_of_pod(observed, status, failed[0])
    # Use up the number of the attempt that these pods were made for, so that their failure is counted only once.
    status.attempt = max(status.attempt, *(pod.first_attempt for pod in failed))
    _end_by_fault(observed, decision, fault)


# The transitions, each with all that goes with it.


def _start(observed: ObservedState, decision: Decision, members: Sequence[Pod], address: str, port: int) -> None:
    status, size, replicas = decision.status, len(members), observed.job.spec.replicas
    elastic.report_size_and_spares(observed, decision, members)
    elastic.record_warm_up_time(observed, status, members)
    pods.assign_node_ranks(observed, status, members)
    if status.current and status.current.size != size:
        time_accounting.reset_step_time(status)
    mitigation.adjust_to_size(status, size)
    new_attempt = CurrentAttempt(
        state=StoredAttemptState.LIVE,
        size=size,
        wanted=replicas if size < replicas else None,
        master_addr=address,
        master_port=port,
        warning_signals=len(preemption.warning_signals(observed, [*members])),
    )
    _transition(status, Trigger.PODS_READY, new_attempt=new_attempt)
    status.retries.retry_time = status.retries.pod_to_replace = None
    status.scheduling.enough_since, status.scheduling.releases = None, 0
    caveat = _describe_unknown_health(observed, members)
    decision.emit("AttemptStarted", f"Attempt {status.attempt} starts on {plural(size, 'pod')}.{caveat}")


def _stop_for(observed: ObservedState, decision: Decision, fault: Fault | None) -> None:
    """Begin a stop. Its incident is recorded now, so that users can see why the ranks are stopping."""
    _begin_stop(observed, decision.status, has_incident=fault is not None)
    if fault:
        _record_fault(observed, decision, fault)


def _begin_stop(observed: ObservedState, status: JobStatus, has_incident: bool) -> Stop:
    notices = preemption.notices_of(observed, status, members_of(observed, status))
    preemption.start_notice_timer(status, notices, observed.now)
    stop = Stop(incident=has_incident, since=observed.now, deadline=stopping.first_deadline(observed, status, notices))
    _transition(status, Trigger.STOP_REQUESTED, stop=stop)
    return stop


def _finish(observed: ObservedState, decision: Decision) -> None:
    status = decision.status
    _transition(status, Trigger.RANKS_FINISHED)
    status.stages_done += 1
    status.goodput_inputs.training = 0
    mitigation.reset(status)
    incidents.abandon_recovery(status, observed.now)
    if status.reaches_torchrun:
        decision.emit("TrainingFinished", "Every rank has finished. The rest of the command runs now.")
        set_phase(status, Phase.RUNNING, "Finishing", "The rest of the command is running.", observed.now)
    else:
        lifecycle.succeed(observed, decision)


def _end_by_fault(observed: ObservedState, decision: Decision, fault: Fault, replaces_incident: bool = False) -> None:
    """End the attempt without waiting for a save, record `fault`, and restart or fail the job."""
    status = decision.status
    if fault.lacked_memory:  # if snapshots may have used up the memory, the restart costs the job no retry
        fault = replace(fault, excused=checkpoints.turn_off_snapshots(decision))
    if status.live:
        status.goodput_inputs.faults += 1
    _transition(status, Trigger.FAULT if status.live else Trigger.COMMAND_FAILED)
    if replaces_incident:
        incidents.reclassify(observed, decision, fault)
    else:
        _record_fault(observed, decision, fault)
    if fault.kind is IncidentKind.PREEMPTION:
        incidents.add_outcome(status, stopping.report_save_outcome(observed, decision))
    _restart_or_fail(observed, decision, fault)


def _record_fault(observed: ObservedState, decision: Decision, fault: Fault) -> None:
    failure_policy.refund_if_explained(observed, decision, fault)  # first, since it is about the previous incident
    incidents.record(observed, decision, fault)
    quarantine.record_strike(observed, decision, fault)


def _restart_or_fail(observed: ObservedState, decision: Decision, fault: Fault | None = None) -> None:
    """Apply `spec.runPolicy` to the open incident. `fault` is given unless the attempt ended in an orderly stop."""
    status, incident = decision.status, decision.status.open_incident
    if failure := failure_policy.apply(observed, decision, fault):
        incident.action = Action.FAIL
        fail_job(observed, decision, failure)
        return
    incidents.begin_recovery(observed, status)
    status.scheduling.enough_since = None  # it was timing the wait to grow
    set_phase(status, Phase.RESTARTING, incident.kind.value, incident.message.partition("\n")[0], observed.now)


def _check_for_fault_or_hang(
    observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]
) -> Fault | None:
    if fault := faults.check_for_fault(observed, decision, members, notices):
        return fault
    hang = hangs.check_for_hang(observed, decision, members)
    # A node under notice is the likeliest cause of a hang on that node, or of one without a culprit.
    causes = [notice for notice in notices if hang and hang.node in (None, notice.pod.node)]
    return preemption.fault_of_notice(observed, decision.status, causes[0]) if causes else hang


def _wait_for_culprit(observed: ObservedState, decision: Decision, fault: Fault) -> bool:
    """Return whether to go on waiting for a better explanation than `fault`, and if so requeue."""
    status = decision.status
    assert status.live and status.live.awaiting_culprit_since is not None
    is_last = not fault.external and status.restarts_counted >= observed.job.spec.run_policy.backoff_limit
    seconds = _LAST_CULPRIT_WAIT_SECONDS if is_last else _CULPRIT_WAIT_SECONDS
    return not decision.due_or_requeue(status.live.awaiting_culprit_since + seconds, observed.now)


def _has_finished(run: AttemptReport) -> bool:
    return run.started_at is not None and not (run.alive or run.failures or run.stopping)


def _describe_unknown_health(observed: ObservedState, members: Sequence[Pod]) -> str:
    healths = [report.health for report in map(observed.report, members) if report]
    reasons = [health.message for health in healths if health.verdict is HealthVerdict.UNKNOWN and health.message]
    return f" The health of the GPUs is unknown on {len(reasons)}: {reasons[0][:200].rstrip('.')}." if reasons else ""
