"""The job's own phases: its start, `spec.suspend`, its success or failure, and what is deleted afterwards.

`attempt.py` stops or ends the ranks. The functions here then change the job's phase, and close its open incident and
its clock.
"""

from rtj.api.policy_state import SchedulingState
from rtj.api.status import JobStatus, Phase
from rtj.policy import checkpoints, incidents, pods, time_accounting
from rtj.policy.decision import Decision, JobFailure, set_phase
from rtj.policy.observed_state import ObservedState
from rtj.text import plural

_EXIT_SECONDS = 15.0  # for the pods of a job that is over to exit by themselves
_DISCONNECTED_EXIT_SECONDS = 60.0  # the sidecar exits last, and a busy kubelet is slow to report that the pod has ended


def suspend(observed: ObservedState, decision: Decision) -> None:
    """Delete the job's pods, and enter the phase Suspended. The ranks have stopped, and saved what they could."""
    status = decision.status
    decision.delete += [pod for pod in observed.pods if not pod.deleting]
    if status.phase is Phase.SUSPENDED:
        return
    if status.has_unsaved_snapshot and not status.stored_snapshot_step:
        source = f"the checkpoint of step {status.checkpoint_step}" if status.checkpoint_step else "the start"
        decision.warn("SnapshotsLost", f"The job could not save step {status.step}, and will resume from {source}.")
    incidents.abandon_recovery(status, observed.now)
    time_accounting.stop_clock(status, observed.now)
    status.start_time, status.replicas, status.spares, status.scheduling = None, 0, None, SchedulingState()
    message = "The job is suspended" + (f", saved at step {status.saved_step}." if status.saved_step else ".")
    set_phase(status, Phase.SUSPENDED, "Suspended", message, observed.now)
    decision.emit("Suspended", message)


def resume(observed: ObservedState, decision: Decision) -> None:
    """Enter the phase Pending, for a new job or a resumed one."""
    status = decision.status
    reason = "Resumed" if status.phase else "Created"
    message = f"Waiting for {plural(observed.job.spec.replicas, 'pod')}."
    status.start_time = observed.now
    set_phase(status, Phase.PENDING, reason, message, observed.now)
    decision.emit(reason, message)


def must_save_first(observed: ObservedState, status: JobStatus) -> bool:
    """Return whether a suspension has to wait, because the job's newest steps are only in snapshots.

    A job that is restarting from a snapshot finishes that restart and then saves, provided that it still has all its
    pods.
    """
    if not (status.recovery and status.has_unsaved_snapshot) or status.retries.restarts_without_step > 1:
        return False
    if status.template_hash != observed.job.spec.template_hash:
        return False
    if status.live:
        return True
    usable = pods.usable_pods(observed, status)[: observed.job.spec.replicas]
    return all(pod and observed.is_connected(pod) for pod in usable)  # a replacement may never find a node


def succeed(observed: ObservedState, decision: Decision) -> None:
    message = "Every rank finished training, and every pod's command exited 0."
    _end(observed, decision, Phase.SUCCEEDED, "Completed", message)
    decision.emit("Succeeded", message)


def fail(observed: ObservedState, decision: Decision, failure: JobFailure) -> None:
    """Put the job in the phase Failed. Call `attempt.fail_job` instead, which also ends a live attempt."""
    _end(observed, decision, Phase.FAILED, failure.reason, failure.message)
    decision.warn(failure.reason, failure.message)


def check_limits(observed: ObservedState, decision: Decision) -> JobFailure | None:
    """Return why the job must fail, if its template is invalid or its deadline has passed. Requeue for the deadline."""
    status, limit = decision.status, observed.job.spec.run_policy.active_deadline_seconds
    if observed.template_error and status.attempt == 0:
        return JobFailure("InvalidTemplate", observed.template_error)
    if limit and status.start_time and decision.due_or_requeue(status.start_time + limit, observed.now):
        message = f"The job was active for longer than its activeDeadlineSeconds of {limit}."
        return JobFailure("DeadlineExceeded", message, save_first=True)
    return None


def clean_up(observed: ObservedState, decision: Decision) -> None:
    """Delete the pods of a job that is over, and later the job, as `spec.runPolicy` says.

    A last save and the writing of snapshots come first. Pods get time to exit by themselves, which keeps their logs.
    """
    policy, now = observed.job.spec.run_policy, observed.now
    ended_at = decision.status.completion_time or now
    status = decision.status
    if status.live and status.saves_on_stop and any(run.alive for run in observed.runs(status.attempt)):
        return  # the last save is under way
    if checkpoints.wait_for_snapshot_writes(observed, decision):
        return
    # A pod may have missed being told to exit while there was no leader, and has yet to connect to the new one.
    since = max(ended_at, observed.cluster.listening_since)
    for pod in observed.pods:
        if pod.deleting or policy.clean_pod_policy == "None":
            continue
        may_connect = since > ended_at and pod.started_at is not None
        will_exit = may_connect or pod.termination is not None or observed.report(pod) is not None
        deadline = since + (_EXIT_SECONDS if observed.is_connected(pod) else _DISCONNECTED_EXIT_SECONDS)
        is_overdue = not pod.all_ended and (not will_exit or decision.due_or_requeue(deadline, now))
        if is_overdue or policy.clean_pod_policy == "All":
            decision.delete.append(pod)
    if policy.ttl_seconds_after_finished is not None:
        decision.delete_job = decision.due_or_requeue(ended_at + policy.ttl_seconds_after_finished, now)


def _end(observed: ObservedState, decision: Decision, phase: Phase, reason: str, message: str) -> None:
    status = decision.status
    incidents.abandon_recovery(status, observed.now)
    time_accounting.stop_clock(status, observed.now)
    status.completion_time = observed.now
    set_phase(status, phase, reason, message, observed.now)
