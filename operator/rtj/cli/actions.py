"""`rtj checkpoint`, `restart`, `suspend` and `resume`.

Users may not write a job's status, so each command only changes the job's spec or an annotation, and the operator acts
on that. The command then polls the status until the change has had its effect. The `require_*` functions refuse a
request that the job's state rules out. `rtj profile` shares them, and `JobHandle`.
"""

import math
import secrets
import time
from collections.abc import Iterator

from rtj.api import names
from rtj.api.model import Json
from rtj.api.policy_state import TimeBucket
from rtj.api.status import Condition, JobStatus, Phase
from rtj.cli import jobs, output
from rtj.cluster.jobs import Job, RestartRequest
from rtj.errors import RtjError
from rtj.kube.errors import ApiError, is_transient
from rtj.kube.protocol import EVENTS, JOBS
from rtj.kube.sync_client import SyncClient
from rtj.policy import stopping
from rtj.text import Tone, clause, duration, one_line, plural
from trainer_sidecar.protocol.durations import parse_duration

_SHORTEST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 2.0
_PAUSE_SHARE = 0.05  # of the time waited so far

_SAVE_FAILED_REASON = "CheckpointFailed"


def parse_timeout(timeout: str) -> float:
    """Return the seconds in a value of `--timeout`. 0 means no limit."""
    try:
        return (0.0 if timeout == "0" else parse_duration(timeout)) or math.inf
    except ValueError:
        raise RtjError(f"--timeout {timeout} is not a duration: use 90s, 10m or 1h, or 0 for no limit.") from None


class JobHandle:
    """One job that a command patches and polls. `job` is the newest version that was read."""

    def __init__(self, cluster: SyncClient, name: str, timeout_seconds: float) -> None:
        self._cluster, self._timeout_seconds = cluster, timeout_seconds
        self._path = cluster.within(JOBS, name)
        self._began, self._has_patched = time.monotonic(), False
        self.job = jobs.parse(jobs.fetch(cluster, name))

    def annotate(self, key: str, value: str) -> None:
        self._patch({"metadata": {"uid": self.job.uid, "annotations": {key: value}}})

    def patch_spec(self, **spec: object) -> None:
        self._patch({"metadata": {"uid": self.job.uid}, "spec": spec})

    def event_messages(self, reason: str) -> dict[str, str]:
        """Return the messages of the job's events with this reason, by event name. Empty if they can't be read."""
        selector = f"involvedObject.uid={self.job.uid},reason={reason}"
        try:
            events = self._cluster.get(self._cluster.within(EVENTS), fieldSelector=selector)["items"]
        except RtjError:
            return {}
        return {each["metadata"]["name"]: each.get("message", "") for each in events}

    def poll(self, goal: str) -> Iterator[Job]:
        """Yield the job now and after each poll, and raise at the timeout. Print why the job waits, if it does.

        `goal` completes the error's "has yet to ...".
        """
        reason = None
        while True:
            yield self.job
            waiting = self.job.status.waiting
            if waiting and waiting.reason != reason:
                output.stderr(f"Waiting: {one_line(waiting.message)}", Tone.WARNING)
            reason = waiting and waiting.reason
            waited = time.monotonic() - self._began
            if waited >= self._timeout_seconds:
                request = "the request stands" if self._has_patched else "nothing was changed"
                raise RtjError(
                    f"After {duration(self._timeout_seconds)}, {self.job.name} has yet to {goal}, and {request}: "
                    f"look with `rtj status {self.job.name}`, or with `rtj doctor` if nothing moves."
                )
            time.sleep(min(max(_SHORTEST_PAUSE_SECONDS, _PAUSE_SHARE * waited), _LONGEST_PAUSE_SECONDS))
            self._refresh()

    def _patch(self, patch: Json) -> None:
        self.job = jobs.parse(self._cluster.request("PATCH", self._path, patch))
        self._has_patched = True

    def _refresh(self) -> None:
        try:
            job = jobs.parse(self._cluster.get(self._path))
        except RtjError as error:
            if is_transient(error) and time.monotonic() < self._began + self._timeout_seconds:
                return
            if not (isinstance(error, ApiError) and error.code == 404):
                raise
            job = None
        if job is None or job.uid != self.job.uid:
            raise RtjError(f"{self.job.name} was deleted meanwhile: `rtj status` lists the remaining jobs.")
        self.job = job


def checkpoint(handle: JobHandle, wait: bool) -> None:
    """Ask the job to save, once its ranks are training. With `wait`, return when it has saved."""
    before: JobStatus | None = None
    failures = handle.event_messages(_SAVE_FAILED_REASON) if wait else {}
    for job in handle.poll("save"):
        status = job.status
        if before and _has_saved(before, status):
            place = f" in {job.spec.checkpoint.path}" if job.spec.checkpoint.path else ""
            output.stdout(f"{job.name} saved step {status.checkpoint_step}{place}.")
            return
        require_started(job, "save")
        if before and (
            new := [text for name, text in handle.event_messages(_SAVE_FAILED_REASON).items() if name not in failures]
        ):
            raise RtjError(f"{job.name} could not save ({clause(new[0])}): fix its storage, and try again.")
        # A request is lost when its attempt ends, so ask again in a new attempt.
        if is_training(status) and (before is None or before.attempt != status.attempt):
            _require_able_to_save(job)
            handle.annotate(names.SAVE_REQUEST_ANNOTATION, secrets.token_hex(8))
            before = status
            (output.stderr if wait else output.stdout)(f"Asked {job.name} to save.")
        if not wait:
            if before is None:
                raise RtjError(f"The ranks of {job.name} are starting or stopping: try again, or leave out --no-wait.")
            return


def _has_saved(before: JobStatus, status: JobStatus) -> bool:
    """Return whether `status` shows the requested save. One that was under way in `before` is of an earlier step."""
    return status.checkpoint_step != before.checkpoint_step and (status.checkpoint_step or 0) >= (before.step or 1)


def restart(handle: JobHandle, at_once: bool, wait: bool) -> None:
    before = handle.job
    name, attempt = before.name, before.status.attempt
    require_started(before, "restart")
    if before.status.live is None:
        raise RtjError(f"{name} is restarting already: follow it with `rtj status {name} --watch`.")
    handle.annotate(names.RESTART_REQUEST_ANNOTATION, RestartRequest(attempt, at_once).to_annotation(before.uid))
    (output.stderr if wait else output.stdout)(
        f"Asked {name} to {'restart at once' if at_once else 'save and restart'}."
    )
    if not at_once:
        _warn_about_stop(before)
    if not wait:
        return
    job = _wait_until_training(handle, "train again", after_attempt=attempt)
    why = _condition_of(job.status, Phase.RESTARTING)
    if why and before.status.phase is Phase.RUNNING and job.status.attempt > attempt:
        outcome = (
            why.message.removeprefix(stopping.RESTART_MESSAGE) if why.reason == stopping.RESTART_REASON else why.message
        )
        if outcome:
            output.stdout(one_line(outcome))
    _print_training_state(job)


def suspend(handle: JobHandle, wait: bool) -> None:
    name = handle.job.name
    require_unfinished(handle.job, "be suspended")
    if not handle.job.spec.suspend:
        _warn_about_stop(handle.job)
        handle.patch_spec(suspend=True)
    if handle.job.status.phase is not Phase.SUSPENDED:
        (output.stderr if wait else output.stdout)(f"Asked {name} to save and release its pods.")
        if not wait:
            return
    for job in handle.poll("be suspended"):
        require_unfinished(job, "be suspended")
        if not job.spec.suspend:
            raise RtjError(f"{name} was resumed meanwhile: see who manages spec.suspend, and try again.")
        if job.status.phase is Phase.SUSPENDED:
            break
    step, saved = job.status.step, job.status.saved_step
    if job.status.has_training and step and step != saved and not job.status.stored_snapshot_step:
        output.stdout(
            f"{name} is suspended at step {step}, which is not saved. {_describe_newest_checkpoint(job.status)}"
        )
    else:
        output.stdout(f"{name} is suspended{f', saved at step {saved}' if saved else ''}.")


def resume(handle: JobHandle, wait: bool) -> None:
    job = handle.job
    require_unfinished(job, "be resumed")
    print_line = output.stderr if wait else output.stdout
    if job.spec.suspend:
        handle.patch_spec(suspend=False)
        print_line(f"Asked {job.name} to resume{f' from step {step}' if (step := job.status.saved_step) else ''}.")
    else:
        print_line(f"{job.name} is not suspended.")
    if wait:
        _print_training_state(_wait_until_training(handle, "train", after_attempt=0))


def _warn_about_stop(job: Job) -> None:
    if warning := _stop_warning(job):
        output.stderr(warning, Tone.WARNING)


def _wait_until_training(handle: JobHandle, goal: str, after_attempt: int) -> Job:
    for job in handle.poll(goal):
        status = job.status
        if status.phase is Phase.SUCCEEDED or (status.finished and status.phase is Phase.RUNNING):
            break
        require_active(job, goal)
        # A script without `Training` may never report a step, so the start of its ranks must do.
        is_back = is_training(status) if status.has_training else _is_running(status)
        if is_back and status.attempt > after_attempt:
            break
    return job


def _print_training_state(job: Job) -> None:
    status = job.status
    if status.live:
        output.stdout(f"{job.name} is running attempt {status.attempt} on {plural(status.replicas, 'pod')}.")
    else:
        output.stdout(f"{job.name} has finished training.")


def _condition_of(status: JobStatus, phase: Phase) -> Condition | None:
    return next((each for each in status.conditions if each.type == phase), None)


def _is_running(status: JobStatus) -> bool:
    return status.phase is Phase.RUNNING and status.live is not None and status.live.stop is None


def is_training(status: JobStatus) -> bool:
    """Return whether the ranks are past their startup. By then a script that uses `Training` has reported a step."""
    return _is_running(status) and (
        status.time_cursor.bucket is TimeBucket.KEPT if status.time_cursor else status.step is not None
    )


def require_unfinished(job: Job, action: str) -> None:
    """Raise if the job has ended or is being deleted. `action` completes the error's "so it can't ..."."""
    name, status = job.name, job.status
    if job.deleting:
        raise RtjError(f"{name} is being deleted, so it can't {action}: apply it again once it is gone.")
    if status.is_over:
        outcome = "succeeded" if status.phase is Phase.SUCCEEDED else f"failed (`rtj status {name}` says why)"
        next_step = f"go on from step {status.saved_step}" if status.saved_step else "run it again"
        raise RtjError(f"{name} has {outcome}, so it can't {action}: to {next_step}, delete it and apply it again.")


def require_active(job: Job, action: str) -> None:
    """Raise if the job has ended, is being deleted or is suspended."""
    require_unfinished(job, action)
    if job.spec.suspend:
        raise RtjError(f"{job.name} is suspended, so it can't {action}: run `rtj resume {job.name}` first.")


def require_started(job: Job, action: str) -> None:
    """Raise unless the job has running ranks or is restarting them."""
    require_active(job, action)
    name, status = job.name, job.status
    if status.live:
        return
    if status.finished:
        raise RtjError(f"{name} has finished training, so it can't {action}: wait for the rest of its command.")
    if status.waiting:
        why = status.waiting.reason
        raise RtjError(
            f"{name} is waiting for pods ({why}), so it can't {action}: `rtj status {name}` says what to do."
        )
    if status.phase is None:
        raise RtjError(f"The operator has not seen {name} yet, so it can't {action}: if that lasts, run `rtj doctor`.")
    if status.phase is not Phase.RESTARTING:
        raise RtjError(f"{name} is still starting, so it can't {action}: try again once it trains.")


def _require_able_to_save(job: Job) -> None:
    name, status = job.name, job.status
    if not status.has_training:
        raise RtjError(
            f"The script of {name} has not entered a `Training`, so it saves only by its own logic: "
            "use `Training` or one of rtj's callbacks in it, or try again once it has reached them."
        )
    # The script may pass a path to `Training` itself.
    if not (job.spec.checkpoint.path or status.checkpoint_step or status.saves_on_stop is not False):
        raise RtjError(f"{name} has nowhere to save to: suspend it, and set spec.checkpoint.path.")


def _stop_warning(job: Job) -> str | None:
    """Return why stopping the ranks now may lose steps, or None."""
    status = job.status
    if not is_training(status):
        return None
    if not status.has_training:
        return f"The script has no `Training`: it gets {job.spec.preemption.signal}, and saves by its own logic."
    if status.saves_on_stop is False:
        return f"The script may be unable to save as it stops. {_describe_newest_checkpoint(status)}"
    return None


def _describe_newest_checkpoint(status: JobStatus) -> str:
    step = status.checkpoint_step
    return f"Its newest checkpoint is of step {step}." if step else "It has no checkpoint."
