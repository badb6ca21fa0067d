"""Where a job stands: why it is waiting, restarting or has failed, and what to do about it."""

from collections.abc import Iterator

from rtj.api.policy_state import TimeBucket
from rtj.api.status import Action, JobStatus, Phase
from rtj.cluster.pods import PendingStage
from rtj.plurals import plural
from rtj.report.incidents import explain
from rtj.report.job_view import JobView
from rtj.text import Tone, duration, listing, local_time, sentence, without_brackets

Fact = tuple[str, str]  # a label and its text

_UNNOTICED_SECONDS = 15.0
_PAUSE_SECONDS, _PAUSE_STEPS = 45.0, 5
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
    "StateRefused": "Change the script as that says.",
    "DataNotResumable": "Change the loader as that says.",
    "CommandsDisagree": "Have every pod find the same checkpoint.",
    "NonFiniteWeights": "Lower the learning rate, clip the gradients, or look at the data before that step.",
    "PodsTrainAlone": "Change the command, or set launcher.independentPods.",
}


def state(case: JobView) -> str:
    """In a word."""
    status = case.status
    if case.job.deleting:
        return "Terminating"
    if status.waiting and not status.live and not status.is_over:
        return "Waiting"
    return status.phase.value if status.phase else "New"


def tone(case: JobView) -> Tone:
    return _TONES.get(case.status.phase or Phase.PENDING, Tone.WARY)


def headline(case: JobView) -> str:
    status, name, condition = case.status, case.job.name, case.condition
    since = condition.last_transition_time if condition else case.created_at
    if status.is_over:
        end = status.completion_time or since
        outcome = "succeeded" if status.phase is Phase.SUCCEEDED else "failed"
        return (
            f"{name} {outcome} at {local_time(end, case.now)}, {duration(end - case.created_at)} after it was created."
        )
    if case.job.deleting:
        return f"{name} is being deleted."
    words = {"New": "new", "Pending": "starting"}.get(state(case), state(case).lower())
    if status.phase is Phase.RUNNING:
        age = duration(case.now - case.created_at)
        return f"{name} is running, in attempt {status.attempt}. It was created {age} ago."
    return f"{name} is {words}, since {local_time(since, case.now)} ({duration(case.now - since)})."


def reasons(case: JobView) -> list[Fact]:
    facts = _failure_reasons(case) if case.status.phase is Phase.FAILED else _other_reasons(case)
    return [(label, without_brackets(text)) for label, text in facts]


def _failure_reasons(case: JobView) -> Iterator[Fact]:
    status, condition = case.status, case.condition
    if condition is None:
        return
    why, last = condition.message, status.incidents[-1] if status.incidents else None
    if last and last.action is Action.FAIL:  # the message ends with the incident's, evidence and all
        why = f"{why.partition('. ')[0].rstrip('.')}. {explain(last).what}"
    yield "Why", why
    again = f"Then run `kubectl delete rtj {_job_argument(case)}` and apply the job again"
    source = "snapshot" if status.stored_snapshot_step else "checkpoint"
    resumes = f": it resumes from the {source} of step {status.saved_step:,}." if status.saved_step else "."
    is_resumable = condition.reason != "RestoreFailed"
    yield "To do", f"{_REMEDIES.get(condition.reason, 'Put that right.')} {again}{resumes if is_resumable else '.'}"


def _other_reasons(case: JobView) -> Iterator[Fact]:
    status, now, condition = case.status, case.now, case.condition
    if status.is_over or case.job.deleting:
        return
    if status.phase is None:
        late = " Check that it runs, with `rtj doctor`." if now > case.created_at + _UNNOTICED_SECONDS else ""
        yield "Why", f"The operator has not picked it up yet.{late}"
    elif status.phase is Phase.SUSPENDED:
        if status.incidents and status.incidents[-1].action is Action.STOP:
            yield "Why", f"stragglers.action is Stop. {explain(status.incidents[-1]).what}"
        yield "To do", f"It holds no pods. `rtj resume {_job_argument(case)}` makes it go on."
    elif status.phase is Phase.RESTARTING and condition:
        is_incident = status.incidents and status.incidents[-1].kind == condition.reason
        yield "Why", explain(status.incidents[-1]).what if is_incident else condition.message.partition("\n")[0]
    if status.waiting:
        yield "Waiting", status.waiting.message
    if doing := _current_activity(case):
        yield "Now", doing
    if status.live and status.update_time and now > status.update_time + _STALE_SECONDS:
        age = duration(now - status.update_time)
        yield "Beware", f"This is {age} old. Check that the operator runs, with `rtj doctor`."


def _current_activity(case: JobView) -> str:
    status, now, live = case.status, case.now, case.status.live
    if live and live.stop:
        return f"The ranks have been asked to save and stop{', for the suspension' * case.job.spec.suspend}."
    if live and live.awaiting_culprit_since:
        return "Ranks have gone down, and rtj is finding out which was first."
    if live and live.notice_time:
        notice = next((each for each in reversed(case.warnings) if each.get("reason") == "PreemptionNotice"), {})
        sign = notice.get("message", "").rpartition(". ")[0]
        return f"A pod is about to be taken away{f' ({sign})' if sign else ''}. Training goes on until another is warm."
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
        return f"It has given back its idle pods, and asks again by {local_time(release.until, now)}."
    return "" if status.waiting or case.pods is None else _describe_pods(case)


def _describe_stall(status: JobStatus) -> str:
    """The books are closed at each step, so what is open is the time since the last."""
    time_cursor, step_seconds = status.time_cursor, status.goodput_inputs.step_seconds
    if not (status.live and time_cursor and time_cursor.bucket is TimeBucket.KEPT and step_seconds):
        return ""
    if time_cursor.open_seconds < max(_PAUSE_SECONDS, _PAUSE_STEPS * step_seconds):
        return ""
    return f"No step has finished for {duration(time_cursor.open_seconds)}: a pause, such as an evaluation, or a hang."


def _describe_pods(case: JobView) -> str:
    pods = [pod for pod in case.pods or () if pod.job_uid == case.job.uid and not (pod.deleting or pod.termination)]
    unplaced = sum(pod.node is None for pod in pods)
    running = sum(pod.started_at is not None for pod in pods)
    groups = {
        "yet to be created": max(0, case.job.spec.replicas - len(pods)),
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


def _job_argument(case: JobView) -> str:
    """What names the job in a command."""
    return case.job.name if case.job.namespace == case.usual_namespace else f"{case.job.name} -n {case.job.namespace}"
