"""`rtj restart`, `rtj suspend` and `rtj resume`."""

from rtj.api import names
from rtj.api.status import Phase
from rtj.cli import output
from rtj.cli.acting import standing
from rtj.cli.acting.handle import Handle
from rtj.cluster.jobs import Job, RestartRequest
from rtj.errors import RtjError
from rtj.plurals import plural
from rtj.policy import stopping
from rtj.text import Tone, one_line


def restart(handle: Handle, at_once: bool, wait: bool) -> None:
    before = handle.job
    name, attempt = before.name, before.status.attempt
    standing.require_started(before, "restart")
    if before.status.live is None:
        raise RtjError(f"{name} is restarting already: follow it with `rtj status {name} --watch`.")
    handle.annotate(names.RESTART_REQUEST_ANNOTATION, RestartRequest(attempt, at_once).to_annotation(before.uid))
    (output.note if wait else output.say)(f"Asked {name} to {'restart at once' if at_once else 'save and restart'}.")
    if not at_once:
        _warn_about_stop(before)
    if not wait:
        return
    job = _until_training(handle, "train again", after_attempt=attempt)
    why = standing.condition_of(job.status, Phase.RESTARTING)
    if why and before.status.phase is Phase.RUNNING and job.status.attempt > attempt:
        outcome = (
            why.message.removeprefix(stopping.RESTART_MESSAGE) if why.reason == stopping.RESTART_REASON else why.message
        )
        if outcome:
            output.say(one_line(outcome))
    _tell_of_training(job)


def suspend(handle: Handle, wait: bool) -> None:
    name = handle.job.name
    standing.require_unfinished(handle.job, "be suspended")
    if not handle.job.spec.suspend:
        _warn_about_stop(handle.job)
        handle.change(suspend=True)
    if handle.job.status.phase is not Phase.SUSPENDED:
        (output.note if wait else output.say)(f"Asked {name} to save and give its pods back.")
        if not wait:
            return
    for job in handle.follow("be suspended"):
        standing.require_unfinished(job, "be suspended")
        if not job.spec.suspend:
            raise RtjError(f"{name} was resumed meanwhile: see who manages spec.suspend, and try again.")
        if job.status.phase is Phase.SUSPENDED:
            break
    step, saved = job.status.step, job.status.saved_step
    if job.status.has_training and step and step != saved and not job.status.stored_snapshot_step:
        output.say(f"{name} is suspended at step {step}, which is not saved. {standing.newest_checkpoint(job.status)}")
    else:
        output.say(f"{name} is suspended{f', saved at step {saved}' if saved else ''}.")


def resume(handle: Handle, wait: bool) -> None:
    job = handle.job
    standing.require_unfinished(job, "be resumed")
    tell = output.note if wait else output.say
    if job.spec.suspend:
        handle.change(suspend=False)
        tell(f"Asked {job.name} to go on{f' from step {step}' if (step := job.status.saved_step) else ''}.")
    else:
        tell(f"{job.name} is not suspended.")
    if wait:
        _tell_of_training(_until_training(handle, "train", after_attempt=0))


def _warn_about_stop(job: Job) -> None:
    if doubt := standing.doubt_about_stop(job):
        output.note(doubt, Tone.WARY)


def _until_training(handle: Handle, goal: str, after_attempt: int) -> Job:
    for job in handle.follow(goal):
        status = job.status
        if status.phase is Phase.SUCCEEDED or (status.finished and status.phase is Phase.RUNNING):
            break
        standing.require_active(job, goal)
        # Of a script without `Training`, only the start of its ranks is sure to be seen.
        is_back = standing.is_training(status) if status.has_training else standing.is_running(status)
        if is_back and status.attempt > after_attempt:
            break
    return job


def _tell_of_training(job: Job) -> None:
    status = job.status
    if status.live:
        output.say(f"{job.name} is running attempt {status.attempt} on {plural(status.replicas, 'pod')}.")
    else:
        output.say(f"{job.name} has finished training.")
