"""`spec.runPolicy`: whether a fault costs the job a retry, delays its restart or fails it.

A crash or a hang is counted against `backoffLimit`, unless a rule says otherwise. Any other restart is free, but a job
that keeps restarting without progress backs off, and in the end the restarts that it may be causing are counted too.
Real progress resets the count.

The first explanation of a fault is not always right. So a counted restart is refunded if a node turns out to have
caused it, and a preemption is counted after all if the kubelet says that it evicted the pod for what the pod used.
"""

import re

from rtj.api import names
from rtj.api.spec import FailureRule
from rtj.api.status import Action, Cause, Incident, IncidentKind, JobStatus
from rtj.cluster.pods import Pod
from rtj.cluster.signals import SHORTEST_NOTICE_SECONDS, SignalClass
from rtj.policy import checkpoints, preemption
from rtj.policy.decision import Decision, Fault, JobFailure
from rtj.policy.observed_state import ObservedState
from rtj.text import plural

_PLANNED_KINDS = (IncidentKind.RESCALE, IncidentKind.STRAGGLER)
_MAX_RESTARTS_WITHOUT_PROGRESS = 10  # after these, restarts that the job may be causing are counted
_MIN_TRAINING_SECONDS = 60.0  # a shorter attempt shows no progress by its length alone
_SIMILAR_PROGRESS_RATIO = 1.2  # a leak or a bad batch ends attempts at about the same place each time
_VICTIM_EXIT_CODES = (1, 134)  # an exception, and the abort of NCCL's watchdog
_EXCEPTION_LINE = re.compile(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)", re.MULTILINE)
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")

_RESTARTS_WITHOUT_DELAY = 2
_FIRST_DELAY_SECONDS = 5.0
_LONGEST_DELAY_SECONDS = 300.0
_LONGEST_EXTERNAL_DELAY_SECONDS = 60.0
# For successive counted restarts with no step between them. The first three outlast an outage of a minute.
_DELAY_WITHOUT_STEP_SECONDS = (0.0, 10.0, 60.0, 120.0, 240.0, _LONGEST_DELAY_SECONDS)
_REFUND_SECONDS = 60.0
_MAX_EVICTION_CHARACTERS = 500


def apply(observed: ObservedState, decision: Decision, fault: Fault | None) -> JobFailure | None:
    """Apply `spec.runPolicy` to the open incident, which has ended an attempt: count the restart, and set its backoff.

    `fault` has the evidence that an incident does not store. It is None after an orderly stop, which has none. Return
    why the job must fail, if it must.
    """
    status, policy = decision.status, observed.job.spec.run_policy
    incident, retries = status.open_incident, status.retries
    is_external = fault.external if fault else _moves_off_a_node(incident)
    log_tail = fault.log_tail if fault else ""
    reset_backoff(observed, decision, at_fault=True)
    _record_attempt_end(observed, status, _error_digest(incident, log_tail), is_external)
    if fault and fault.job_failure:
        return fault.job_failure

    rule = (
        None if is_external else next((each for each in policy.rules if _rule_matches(each, incident, log_tail)), None)
    )
    if rule and rule.action == "Fail":
        message = f"runPolicy.rules[{policy.rules.index(rule)}] fails the job. {incident.message}"
        return JobFailure("FailedByRule", message)
    is_repeat = incident.kind is IncidentKind.CRASH and not incident.victim and retries.repeats > 1
    if policy.fail_on_repeated_error and is_repeat and rule is None:
        message = f"The job crashed in the same way at step {retries.step} twice. {incident.message}"
        return JobFailure("RepeatedError", message)

    is_own_fault = incident.kind in (IncidentKind.CRASH, IncidentKind.HANG) and incident.cause is not Cause.NODE
    counted = rule.action == "Restart" if rule else is_own_fault and not (fault and fault.excused)
    if not counted and incident.kind not in _PLANNED_KINDS:
        retries.restarts_without_progress += 1
        _back_off_after_free_restart(observed, decision, is_external)
        counted = is_crash_looping(status) and not is_external
    if not counted:
        return None
    if failure := _count_restart(observed, status, incident):
        return failure
    retries.restarts_without_step += 1
    _back_off_after_counted_restart(observed, decision, fault)
    return None


def _moves_off_a_node(incident: Incident) -> bool:
    """Return whether an orderly stop is one that the job can't have caused.

    A stop that replaces no pod may be due to a signal that the script sent itself. A stop that is recorded as a crash
    is an eviction for what the pod used.
    """
    return incident.action is Action.REPLACE and incident.kind is not IncidentKind.CRASH


def _count_restart(observed: ObservedState, status: JobStatus, incident: Incident) -> JobFailure | None:
    """Count the incident against `backoffLimit`. Return why the job must fail, if it has no retry left."""
    limit = observed.job.spec.run_policy.backoff_limit
    if status.restarts_counted >= limit:
        what = {IncidentKind.CRASH: "crashed", IncidentKind.HANG: "hung"}.get(incident.kind, "made no progress")
        return JobFailure(
            "BackoffLimitExceeded", f"The job {what} with its {plural(limit, 'restart')} used up. {incident.message}"
        )
    status.restarts_counted += 1
    incident.counted = True
    status.retries.counted_time, status.retries.counted_progress = observed.now, status.retries.progress
    return None


def is_crash_looping(status: JobStatus) -> bool:
    return status.retries.restarts_without_progress > _MAX_RESTARTS_WITHOUT_PROGRESS


def reset_backoff(observed: ObservedState, decision: Decision, at_fault: bool = False) -> None:
    """Give the job its retries back if it has made real progress since the last counted restart.

    Real progress is a checkpoint past the last crash or, where rtj can't see checkpoints, long and steady training. A
    script that starts afresh each time, and crashes at about the same place, makes none. `at_fault` is set when an
    attempt has just ended.
    """
    status, retries = decision.status, decision.status.retries
    if not status.restarts_counted:
        return
    seconds = observed.job.spec.run_policy.backoff_reset_seconds
    if _has_visible_checkpoints(observed, status):
        is_past = (status.checkpoint_step or 0) > retries.counted_progress
        earned = is_past and observed.now >= (retries.counted_time or status.start_time or 0) + seconds
    else:
        progress = _progress_of(observed, status)
        # An attempt that ends sooner may have resumed by the script's own logic. One that uses `Training` has not.
        may_be_shorter = at_fault and not status.has_training
        is_past = not _is_similar(progress, retries.counted_progress) and (
            progress > retries.counted_progress or may_be_shorter
        )
        earned = is_past and _training_seconds(observed, status) >= seconds
    if earned:
        restarts = plural(status.restarts_counted, "restart")
        decision.emit("RestartsEarned", f"The job has made progress, and gets {restarts} back.")
        status.restarts_counted = 0


def wait_for_backoff(observed: ObservedState, decision: Decision) -> bool:
    """Return whether the next attempt is still held back, and if so requeue."""
    return not decision.due_or_requeue(decision.status.retries.retry_time or 0, observed.now)


def hangs_at_this_step(observed: ObservedState, status: JobStatus) -> int:
    """Return how many attempts in a row have ended in a hang at the present step."""
    retries, step = status.retries, observed.reported_step(status.attempt) or 0
    return retries.repeats if (retries.error, retries.step) == (IncidentKind.HANG, step) else 0


def _record_attempt_end(observed: ObservedState, status: JobStatus, error: str, is_external: bool) -> None:
    """Update `status.retries` with where and how the attempt ended, and whether it made progress."""
    retries, step = status.retries, observed.reported_step(status.attempt) or 0
    progress, is_long = _progress_of(observed, status), _training_seconds(observed, status) >= _MIN_TRAINING_SECONDS
    is_elsewhere = is_long and not _is_similar(progress, retries.progress)
    # Snapshots carry a job forward between its checkpoints.
    kept = max([status.checkpoint_step or 0, *(each.resumed_step for each in observed.progresses(status.attempt))])
    if _has_visible_checkpoints(observed, status):
        progressed = kept > (retries.checkpoint_step or 0)
    else:
        progressed = is_elsewhere or (is_long and is_external)
    if progressed:
        retries.restarts_without_progress = 0
    if is_long or any(run.last_mark and run.last_mark.step for run in observed.runs(status.attempt)):
        retries.restarts_without_step = 0
    is_repeat = (error, step) == (retries.error, retries.step) and (step > 0 or not is_elsewhere)
    retries.repeats = retries.repeats + 1 if is_repeat else 1
    retries.step, retries.progress, retries.error, retries.checkpoint_step = step, progress, error, kept or None


def _progress_of(observed: ObservedState, status: JobStatus) -> int:
    """Return how far the attempt has got: in steps, or in seconds of training where steps can't be seen."""
    if status.has_training:
        return status.step or 0
    return observed.reported_step(status.attempt) or round(_training_seconds(observed, status))


def _is_similar(progress: int, other: int) -> bool:
    return max(progress, other) <= _SIMILAR_PROGRESS_RATIO * min(progress, other)


def _rule_matches(rule: FailureRule, incident: Incident, log_tail: str) -> bool:
    if incident.kind in (IncidentKind.PREEMPTION, *_PLANNED_KINDS):
        return False
    if incident.victim and rule.message is None and incident.exit_code in _VICTIM_EXIT_CODES:
        return False
    text_matches = rule.message is None or rule.message in incident.message or rule.message in log_tail
    return text_matches and (rule.exit_codes is None or incident.exit_code in rule.exit_codes)


def _error_digest(incident: Incident, log_tail: str) -> str:
    """Return a value that is equal for repeats of one error. It ignores numbers, such as addresses, sizes and ranks."""
    if incident.kind is not IncidentKind.CRASH:
        return incident.kind.value
    exceptions = _EXCEPTION_LINE.findall(log_tail)
    return names.digest(incident.exit_code, _NUMBER.sub("", exceptions[-1]) if exceptions else "")


def _has_visible_checkpoints(observed: ObservedState, status: JobStatus) -> bool:
    return status.checkpoint_step is not None or bool(observed.job.spec.checkpoint.path and status.has_training)


def _training_seconds(observed: ObservedState, status: JobStatus) -> float:
    """Return how long the attempt has trained. For a program without heartbeats, that is its running time."""
    runs = observed.runs(status.attempt)
    if heartbeats := [run.heartbeat for run in runs if run.heartbeat]:
        return max(heartbeat.training_seconds for heartbeat in heartbeats)
    starts = [run.started_at for run in runs if run.started_at is not None]
    return observed.now - max(starts) if starts else 0.0


def _back_off_after_free_restart(observed: ObservedState, decision: Decision, is_external: bool) -> None:
    retries = decision.status.retries
    doublings = retries.restarts_without_progress - _RESTARTS_WITHOUT_DELAY - 1
    if doublings >= 0:
        longest = _LONGEST_EXTERNAL_DELAY_SECONDS if is_external else _LONGEST_DELAY_SECONDS
        delay = min(longest, _FIRST_DELAY_SECONDS * 2 ** min(doublings, 10))
        retries.retry_time = observed.now + delay
        decision.warn(
            "BackingOff",
            f"{retries.restarts_without_progress} restarts have brought no progress. The next waits {delay:g} s.",
        )


def _back_off_after_counted_restart(observed: ObservedState, decision: Decision, fault: Fault | None) -> None:
    """Delay the next attempt, and replace the culprit's pod, if the job has failed again before finishing a step.

    The cause may be an outage, which takes time to pass, or a dead mount, which takes a new pod.
    """
    status, retries = decision.status, decision.status.retries
    delay = _DELAY_WITHOUT_STEP_SECONDS[min(retries.restarts_without_step, len(_DELAY_WITHOUT_STEP_SECONDS)) - 1]
    if not delay:
        return
    retries.retry_time = max(retries.retry_time or 0, observed.now + delay)
    message = (
        f"{retries.restarts_without_step} faults have come with no step between them. The next start waits {delay:g} s"
    )
    if fault and (pod := _pod_to_replace(observed, status, fault)):
        retries.pod_to_replace, status.open_incident.action = pod.name, Action.REPLACE
        message += f", and {pod.name} is replaced"
    decision.warn("BackingOff", f"{message}.")


def _pod_to_replace(observed: ObservedState, status: JobStatus, fault: Fault) -> Pod | None:
    """Return the culprit's pod, unless it is new. A job's only pod is replaced last: it has the snapshot."""
    has_retries = status.restarts_counted < observed.job.spec.run_policy.backoff_limit
    if status.replicas == 1 and status.has_unsaved_snapshot and has_retries:
        return None
    for pod in observed.pods:
        is_culprit = pod.name == fault.pod if fault.pod else pod.node == fault.node
        is_used = pod.first_attempt < status.attempt and observed.run(pod, status.attempt)
        if is_culprit and is_used and not (pod.deleting or pod.termination):
            return pod
    return None


def refund_if_explained(observed: ObservedState, decision: Decision, fault: Fault) -> None:
    """Refund the last counted restart if `fault`, which has not been recorded yet, shows that a node caused it."""
    status, last = decision.status, _last_non_straggler_incident(decision.status)
    if not (last and status.restarts_counted and fault.cause in (Cause.NODE, Cause.PREEMPTION)):
        return
    # A preempted node is gone soon after it kills a rank. If the job has since trained on, the preemption came later.
    has_trained_on = fault.cause is Cause.PREEMPTION and status.recovery is None
    is_recent = observed.now < last.time + (SHORTEST_NOTICE_SECONDS if has_trained_on else _REFUND_SECONDS)
    had_no_culprit = last.victim and fault.external and is_recent
    same_node = last.node == fault.node and last.kind is not IncidentKind.NODE_UNHEALTHY
    explains = fault.cause is Cause.NODE or (fault.external and last.cause is Cause.UNKNOWN)
    if last.counted and (had_no_culprit or (same_node and explains and (is_recent or status.recovery))):
        last.counted = False
        status.restarts_counted -= 1
        decision.emit("RestartRefunded", f"The last restart was not the job's fault after all. {fault.headline}")


def refund_for_late_signals(observed: ObservedState, decision: Decision) -> None:
    """Refund the last counted restart if a node signal explains it. Kubelets and health agents can be late."""
    last = _last_non_straggler_incident(decision.status)
    if last is None or not last.counted or observed.now >= last.time + _REFUND_SECONDS:
        return
    signals = [
        (last.node, each) for each in preemption.node_signals(observed, last.node) if each.meaning in preemption.UNFIT
    ]
    signals += [
        (pod.node, each) for pod in observed.pods for each in preemption.signals_about(observed, pod, *preemption.UNFIT)
    ]
    for node, classified in signals:
        cause = Cause.NODE if classified.meaning is SignalClass.UNHEALTHY else Cause.PREEMPTION
        message = f"Node {node} shows {preemption.signal_name(classified.signal)}."
        fault = Fault(IncidentKind.NODE_UNHEALTHY, message, Action.REPLACE, node=node, cause=cause, external=True)
        refund_if_explained(observed, decision, fault)


def _last_non_straggler_incident(status: JobStatus) -> Incident | None:
    return next((each for each in reversed(status.incidents) if each.kind is not IncidentKind.STRAGGLER), None)


def check_non_finite_weights(observed: ObservedState, status: JobStatus) -> Fault | None:
    """Return the fault if the ranks report weights that are not finite, and record the first such step.

    Hardware may be to blame, so the job goes back to finite weights once, for free. The second time it fails.
    """
    steps = [run.progress.non_finite_step for run in observed.runs(status.attempt) if run.progress]
    if (step := min((each for each in steps if each is not None), default=None)) is None:
        return None
    retries, message = status.retries, f"The weights were no longer finite by step {step}."
    if retries.non_finite_step is None or _is_well_past_non_finite_step(observed, status):
        retries.non_finite_step, retries.non_finite_time = step, observed.now
        message += " Hardware may be to blame, so training goes back once, to finite ones."
        return Fault(IncidentKind.CRASH, message, Action.RESTART, cause=Cause.UNKNOWN, excused=True)
    kept = f"The checkpoint of step {status.checkpoint_step} is kept." if status.checkpoint_step else "None were saved."
    again = f"Training had already gone back once, from step {retries.non_finite_step}."
    failure = JobFailure("NonFiniteWeights", f"{message} {again} {kept}")
    return Fault(IncidentKind.CRASH, message, Action.FAIL, cause=Cause.CODE, job_failure=failure)


def _is_well_past_non_finite_step(observed: ObservedState, status: JobStatus) -> bool:
    retries, seconds = status.retries, observed.job.spec.run_policy.backoff_reset_seconds
    has_saved_since = (status.checkpoint_step or 0) > (retries.non_finite_step or 0)
    return has_saved_since and observed.now >= (retries.non_finite_time or 0) + seconds


def count_self_inflicted_evictions(observed: ObservedState, decision: Decision) -> JobFailure | None:
    """Turn a preemption into a crash if the kubelet evicted the pod for what the pod used, and count it.

    An eviction begins like any preemption: the kubelet says why only afterwards. Return why the job must fail, if it
    must.
    """
    status = decision.status
    for pod in observed.pods:
        if not (pod.termination and pod.termination.reason == "Evicted" and (incident := _preemption_of(pod, status))):
            continue
        cause_text = " ".join(pod.termination.message.split())[:_MAX_EVICTION_CHARACTERS]
        # The kubelet leaves this condition off when a pod has passed a limit of its own.
        is_under_pressure = any(signal.key == "DisruptionTarget" for signal in pod.signals)
        if is_under_pressure and not is_crash_looping(status):
            if cause_text not in " ".join(incident.message.split()):
                incident.message = f"The kubelet says: {cause_text} {incident.message}"
            continue
        incident.kind, incident.cause = IncidentKind.CRASH, Cause.MEMORY if "memory" in cause_text else Cause.WORKLOAD
        incident.message = f"Pod {pod.name} on {pod.node} was evicted for what it used: {cause_text}"
        if incident.cause is Cause.MEMORY or "shm" in cause_text:
            checkpoints.turn_off_snapshots(decision)
        decision.warn(IncidentKind.CRASH.value, incident.message)
        is_still_stopping = status.live is not None and incident.attempt == status.attempt  # `apply` counts it then
        if not is_still_stopping and (failure := _count_restart(observed, status, incident)):
            incident.action = Action.FAIL
            return failure
    return None


def _preemption_of(pod: Pod, status: JobStatus) -> Incident | None:
    """Return the incident that ended the pod's last attempt, if it is still recorded as a preemption."""
    own = [each for each in status.incidents if each.node == pod.node and pod.name in each.message]
    return own[-1] if own and own[-1].kind is IncidentKind.PREEMPTION and not own[-1].counted else None
