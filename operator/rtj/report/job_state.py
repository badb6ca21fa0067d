"""Says what state a job is in: why it is waiting, restarting or has failed, and what the user can do about it."""

from collections.abc import Iterator

from rtj.api.policy_state import TimeBucket
from rtj.api.status import Action, JobStatus, Phase
from rtj.cluster.pods import PendingStage
from rtj.report.incidents import explain
from rtj.report.job_view import JobView
from rtj.text import Tone, duration, listing, local_time, plural, sentence

Fact = tuple[str, str]  # a label and its text

_OPERATOR_LATE_SECONDS = 15.0
_STALL_SECONDS, _STALL_STEPS = 45.0, 5
_STALE_SECONDS = 300.0  # the operator writes the status of a training job every minute
_TONES = {Phase.RUNNING: Tone.GOOD, Phase.SUCCEEDED: Tone.GOOD, Phase.FAILED: Tone.BAD, Phase.SUSPENDED: Tone.STRONG}
_REMEDIES = {
    "BackoffLimitExceeded": "Deal with the last incident's cause, or raise runPolicy.backoffLimit.",
    "RepeatedError": "Fix the error in the last incident.",
    "FailedByRule": "Deal with the last incident's cause, or change that rule.",
    "DeadlineExceeded": "Raise runPolicy.activeDeadlineSeconds.",
    "InvalidTemplate": "Correct spec.template.",
    "UnsuitableImage": "Use an image that has what is missing.",
    "InvalidPreflightCommand": "Correct preflight.command, or add it to the image.",
    "RestoreFailed": "Make the script's state fit the checkpoint, or give the job a new checkpoint.path.",
    "PathInUse": "Give the job a checkpoint.path of its own.",
    "StateRefused": "Change the script as described above.",
    "DataNotResumable": "Change the loader as described above.",
    "CommandsDisagree": "Have every pod find the same checkpoint.",
    "NonFiniteWeights": "Lower the learning rate, clip the gradients, or look at the data before that step.",
    "PodsTrainAlone": "Change the command, or set launcher.independentPods.",
}


def state(view: JobView) -> str:
    """Return the state in one word: the phase, or else New, Waiting or Terminating."""
    status = view.status
    if view.job.deleting:
        return "Terminating"
    if status.waiting and not status.live and not status.is_over:
        return "Waiting"
    return status.phase.value if status.phase else "New"


def tone(view: JobView) -> Tone:
    """Return the tone in which to print the headline."""
    return _TONES.get(view.status.phase or Phase.PENDING, Tone.WARNING)


def headline(view: JobView) -> str:
    """Return the first line of `rtj status JOB`."""
    status, name, condition = view.status, view.job.name, view.condition
    since = condition.last_transition_time if condition else view.created_at
    if status.is_over:
        end = status.completion_time or since
        outcome = "succeeded" if status.phase is Phase.SUCCEEDED else "failed"
        return (
            f"{name} {outcome} at {local_time(end, view.now)}, {duration(end - view.created_at)} after it was created."
        )
    if view.job.deleting:
        return f"{name} is being deleted."
    adjective = {"New": "new", "Pending": "starting"}.get(state(view), state(view).lower())
    if status.phase is Phase.RUNNING:
        age = duration(view.now - view.created_at)
        return f"{name} is running, in attempt {status.attempt}. It was created {age} ago."
    return f"{name} is {adjective}, since {local_time(since, view.now)} ({duration(view.now - since)})."


def reasons(view: JobView) -> list[Fact]:
    """Return the lines Why, Waiting, Now, To do and Beware, as far as they apply."""
    return list(_failure_reasons(view) if view.status.phase is Phase.FAILED else _other_reasons(view))


def _failure_reasons(view: JobView) -> Iterator[Fact]:
    status, condition = view.status, view.condition
    if condition is None:
        return
    why, last = condition.message, status.incidents[-1] if status.incidents else None
    if last and last.action is Action.FAIL:  # the condition's message repeats the incident's, with its evidence
        why = f"{why.partition('. ')[0].rstrip('.')}. {explain(last).what}"
    yield "Why", why
    again = f"Then run `kubectl delete rtj {_job_argument(view)}` and apply the job again"
    source = "snapshot" if status.stored_snapshot_step else "checkpoint"
    resumes = f": it resumes from the {source} of step {status.saved_step:,}." if status.saved_step else "."
    is_resumable = condition.reason != "RestoreFailed"
    yield "To do", f"{_REMEDIES.get(condition.reason, 'Fix that.')} {again}{resumes if is_resumable else '.'}"


def _other_reasons(view: JobView) -> Iterator[Fact]:
    status, now, condition = view.status, view.now, view.condition
    if status.is_over or view.job.deleting:
        return
    if status.phase is None:
        late = " Check that it runs, with `rtj doctor`." if now > view.created_at + _OPERATOR_LATE_SECONDS else ""
        yield "Why", f"The operator has not picked it up yet.{late}"
    elif status.phase is Phase.SUSPENDED:
        if status.incidents and status.incidents[-1].action is Action.STOP:
            yield "Why", f"stragglers.action is Stop. {explain(status.incidents[-1]).what}"
        yield "To do", f"It holds no pods. `rtj resume {_job_argument(view)}` starts it again."
    elif status.phase is Phase.RESTARTING and condition:
        is_incident = status.incidents and status.incidents[-1].kind == condition.reason
        yield "Why", explain(status.incidents[-1]).what if is_incident else condition.message.partition("\n")[0]
    if status.waiting:
        yield "Waiting", status.waiting.message
    if activity := _current_activity(view):
        yield "Now", activity
    if status.live and status.update_time and now > status.update_time + _STALE_SECONDS:
        age = duration(now - status.update_time)
        yield "Beware", f"This status is {age} old. Check that the operator runs, with `rtj doctor`."


def _current_activity(view: JobView) -> str:
    """Say what the job is doing, if that is anything other than taking steps."""
    status, now, live = view.status, view.now, view.status.live
    if live and live.stop:
        return f"The ranks have been asked to save and stop{', for the suspension' * view.job.spec.suspend}."
    if live and live.awaiting_culprit_since:
        return "Ranks have failed, and rtj is finding out which failed first."
    if live and live.notice_time:
        notice = next((each for each in reversed(view.warnings) if each.get("reason") == "PreemptionNotice"), {})
        node_signal = notice.get("message", "").rpartition(". ")[0]
        detail = f" ({node_signal})" if node_signal else ""
        return f"A pod is about to be taken away{detail}. Training goes on until another is warm."
    if status.finished:
        return "Training has finished, and the rest of the command is running."
    if status.phase not in (Phase.PENDING, Phase.RESTARTING):
        return _describe_stall(status)
    if live:
        return f"The ranks of attempt {status.attempt} are starting."
    if (retry := status.retries.retry_time or 0) > now:
        restarts = max(status.retries.restarts_without_progress, status.retries.restarts_without_step)
        return f"{restarts} restarts brought no progress, so the next waits until {local_time(retry, now)}."
    if release := status.scheduling.release:
        return f"It has released its idle pods, and creates them again by {local_time(release.until, now)}."
    return "" if status.waiting or view.pods is None else _describe_pods(view)


def _describe_stall(status: JobStatus) -> str:
    """Mention a long time without a step. Each step resets the time cursor, so `open_seconds` is that time."""
    time_cursor, step_seconds = status.time_cursor, status.goodput_inputs.step_seconds
    if not (status.live and time_cursor and time_cursor.bucket is TimeBucket.KEPT and step_seconds):
        return ""
    if time_cursor.open_seconds < max(_STALL_SECONDS, _STALL_STEPS * step_seconds):
        return ""
    return f"No step has finished for {duration(time_cursor.open_seconds)}: a pause, such as an evaluation, or a hang."


def _describe_pods(view: JobView) -> str:
    """Count the pods by how far they have started, and quote why one of them is pending."""
    pods = [pod for pod in view.pods or () if pod.job_uid == view.job.uid and not (pod.deleting or pod.termination)]
    unplaced = sum(pod.node is None for pod in pods)
    running = sum(pod.started_at is not None for pod in pods)
    groups = {
        "yet to be created": max(0, view.job.spec.replicas - len(pods)),
        "waiting for a node": unplaced,
        "pulling the image or starting": len(pods) - unplaced - running,
        "warming up or ready": running,
    }
    parts = [
        f"{plural(number, 'pod')} {'is' if number == 1 else 'are'} {what}" for what, number in groups.items() if number
    ]
    pending_reason = next((pod.pending_reason for pod in pods if pod.pending_reason and pod.pending_reason.text), None)
    if pending_reason is None:
        return sentence(listing(parts))
    who = "scheduler" if pending_reason.stage is PendingStage.SCHEDULER else "kubelet"
    return f"{sentence(listing(parts))} The {who} says: {pending_reason.text}."


def _job_argument(view: JobView) -> str:
    """Return the job's name as a command needs it, with -n unless it is in the context's namespace."""
    return view.job.name if view.job.namespace == view.usual_namespace else f"{view.job.name} -n {view.job.namespace}"
