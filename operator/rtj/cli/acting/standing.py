"""Whether a job is in a state to do what is asked of it. Pure."""

from rtj.api.policy_state import TimeBucket
from rtj.api.status import Condition, JobStatus, Phase
from rtj.cluster.jobs import Job
from rtj.errors import RtjError


def condition_of(status: JobStatus, phase: Phase) -> Condition | None:
    return next((each for each in status.conditions if each.type == phase), None)


def is_running(status: JobStatus) -> bool:
    return status.phase is Phase.RUNNING and status.live is not None and status.live.stop is None


def is_training(status: JobStatus) -> bool:
    """Its ranks are past their start. By then a script that uses `Training` has a step."""
    return is_running(status) and (
        status.time_cursor.bucket is TimeBucket.KEPT if status.time_cursor else status.step is not None
    )


def require_unfinished(job: Job, deed: str) -> None:
    """`deed` completes "so it can't"."""
    name, status = job.name, job.status
    if job.deleting:
        raise RtjError(f"{name} is being deleted, so it can't {deed}: apply it again once it is gone.")
    if status.is_over:
        ending = "succeeded" if status.phase is Phase.SUCCEEDED else f"failed (`rtj status {name}` says why)"
        sequel = f"go on from step {status.saved_step}" if status.saved_step else "run it again"
        raise RtjError(f"{name} has {ending}, so it can't {deed}: to {sequel}, delete it and apply it again.")


def require_active(job: Job, deed: str) -> None:
    require_unfinished(job, deed)
    if job.spec.suspend:
        raise RtjError(f"{job.name} is suspended, so it can't {deed}: go on with `rtj resume {job.name}`.")


def require_started(job: Job, deed: str) -> None:
    """It has ranks, or is about to have them again."""
    require_active(job, deed)
    name, status = job.name, job.status
    if status.live:
        return
    if status.finished:
        raise RtjError(f"{name} has finished training, so it can't {deed}: wait for the rest of its command.")
    if status.waiting:
        why = status.waiting.reason
        raise RtjError(f"{name} is waiting for pods ({why}), so it can't {deed}: `rtj status {name}` says what to do.")
    if status.phase is None:
        raise RtjError(f"The operator has yet to take {name} up, so it can't {deed}: if that lasts, run `rtj doctor`.")
    if status.phase is not Phase.RESTARTING:
        raise RtjError(f"{name} is still starting, so it can't {deed}: try again once it trains.")


def require_able_to_save(job: Job) -> None:
    name, status = job.name, job.status
    if not status.has_training:
        raise RtjError(
            f"The script of {name} has entered no `Training`, so it saves only by its own logic: "
            "use that or one of rtj's callbacks in it, or ask again once it has got there."
        )
    # The script may name a path itself.
    if not (job.spec.checkpoint.path or status.checkpoint_step or status.saves_on_stop is not False):
        raise RtjError(f"{name} has nowhere to save to: suspend it, and set spec.checkpoint.path.")


def doubt_about_stop(job: Job) -> str | None:
    """Return why a stop may lose steps."""
    status = job.status
    if not is_training(status):
        return None
    if not status.has_training:
        return f"The script has no `Training`: it gets {job.spec.preemption.signal}, and saves by its own logic."
    if status.saves_on_stop is False:
        return f"The script may be unable to save as it stops. {newest_checkpoint(status)}"
    return None


def newest_checkpoint(status: JobStatus) -> str:
    step = status.checkpoint_step
    return f"Its newest checkpoint is of step {step}." if step else "It has no checkpoint."
