"""`rtj profile`: sets `spec.profiling` to the chosen ranks and steps, waits for the traces, and prints their paths.

Without `--start`, the first step is estimated from the step time, so that the request reaches the ranks before they
begin it.
"""

import math
import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from rtj.api.profiling import ProfilePhase, ProfilingStatus, StepRange
from rtj.api.status import JobStatus
from rtj.cli import actions, output
from rtj.cli.actions import JobHandle
from rtj.cluster.jobs import Job
from rtj.cluster.volumes import problem_with_folder
from rtj.errors import RtjError
from rtj.text import Tone, clause, one_line, plural, table
from trainer_sidecar.protocol.profiling import matches, worker_name

_RANKS = re.compile(r"(?:rank-)?([0-9*?\[\]!-]{1,59})")
_LEAD_SECONDS = 3.0  # for the request to reach the ranks
_MAX_STATUS_AGE_SECONDS = 60.0  # an older status means that training has stalled, or that a clock is wrong
_LAST_STEP = 2**53 - 1


@dataclass(frozen=True)
class ProfileOptions:
    """The options of `rtj profile`. `workers` are patterns as in `spec.profiling.workers`."""

    workers: list[str]
    steps: int
    start: int | None
    path: str | None

    def __post_init__(self) -> None:
        if self.path is not None and not self.path.startswith("/"):
            raise RtjError(f"--path {self.path} is a folder in the pods: begin it with /, on one of their volumes.")


def parse_ranks(options: Sequence[str]) -> list[str]:
    """Turn the values of `--rank` into patterns for `spec.profiling.workers`."""
    workers = []
    for word in (word.strip() for option in options for word in option.split(",")):
        if not (match := _RANKS.fullmatch(word)) or re.search(r"^[^\[]*-", match[1]):
            raise RtjError(f"--rank {word!r} names no rank: give numbers or glob patterns, such as 0,8 or '[0-3]'.")
        workers.append(f"rank-{match[1]}")
    return list(dict.fromkeys(workers))


def capture(handle: JobHandle, options: ProfileOptions, wait: bool) -> None:
    """Request the traces, and with `wait` print them once they are written."""
    actions.require_unfinished(handle.job, "be profiled")
    if options.start is None:
        _wait_for_step_time(handle)
    steps = _steps_for(handle.job, options, time.time())
    path = {"path": options.path} if options.path else {}
    handle.patch_spec(profiling={"workers": options.workers, "steps": steps.to_json(), **path})
    spec = handle.job.spec
    folder = spec.profiling.folder(spec.checkpoint.path)
    asked = f"Asked {', '.join(options.workers)} to trace steps {steps.start} to {steps.stop - 1} into {folder}."
    (output.stderr if wait else output.stdout)(asked)
    if problem := problem_with_folder(spec, folder, "traces"):
        output.stderr(f"That folder {problem}. Choose another with --path.", Tone.WARNING)
    if not wait:
        return
    for job in handle.poll(f"trace steps {steps.start} to {steps.stop - 1}"):
        if (job.spec.profiling.workers, job.spec.profiling.steps) != (options.workers, steps):
            raise RtjError(f"Another profile of {job.name} was asked for meanwhile: ask again when that is done.")
        record = job.status.profiling
        if record and (record.workers, record.steps) == (options.workers, steps) and _is_final(record):
            _print_traces(job, record)
            return
        actions.require_active(job, "be profiled")


def _wait_for_step_time(handle: JobHandle) -> None:
    for job in handle.poll("take a step"):
        actions.require_started(job, "be profiled without --start")
        status = job.status
        if actions.is_training(status) and (not status.has_training or status.goodput_inputs.step_seconds is not None):
            return


def _steps_for(job: Job, options: ProfileOptions, now: float) -> StepRange:
    """Return the steps to trace. Raise if the job has passed them or will never reach them."""
    name, status = job.name, job.status
    start = options.start or _default_start(job, status, now)
    reached = status.step if status.live else status.saved_step
    if start <= (reached or 0):
        raise RtjError(f"{name} is past step {start}, at {reached}: give a later --start, or none.")
    if start > (status.total_steps or math.inf):
        remedy = "give an earlier --start" if options.start else "ask sooner in its next run"
        raise RtjError(f"{name} ends at step {status.total_steps}, before step {start}: {remedy}.")
    if start >= _LAST_STEP:
        raise RtjError(f"No job gets to step {start}: give an earlier --start.")
    ranks = max(job.spec.replicas, status.replicas) * job.spec.ranks_per_pod
    if not any(matches(options.workers, rank) for rank in range(ranks)):  # a flag to torchrun may make more
        output.stderr(f"By its spec, {name} has only {worker_name(0)} to {worker_name(ranks - 1)}.", Tone.WARNING)
    return StepRange(start=start, stop=min(start + options.steps, (status.total_steps or _LAST_STEP - 1) + 1))


def _default_start(job: Job, status: JobStatus, now: float) -> int:
    """Return the first step that the job will not have begun when the request reaches its ranks."""
    if not status.has_training:
        raise RtjError(
            f"The script of {job.name} has no `Training`, so its step is not known: "
            "pass --start, counting the optimizer's steps since its ranks last started."
        )
    age = min(max(now - (status.update_time or now), 0.0), _MAX_STATUS_AGE_SECONDS)
    step_seconds = status.goodput_inputs.step_seconds or _LEAD_SECONDS
    return (status.step or 0) + 1 + math.ceil((age + _LEAD_SECONDS) / step_seconds)


def _is_final(record: ProfilingStatus) -> bool:
    """Return whether the request has its result. One that is Waiting with a message will never be met."""
    return record.phase is not ProfilePhase.CAPTURING and (
        record.phase is not ProfilePhase.WAITING or bool(record.message)
    )


def _print_traces(job: Job, record: ProfilingStatus) -> None:
    if not record.traces:
        raise RtjError(f"{job.name} wrote no trace ({clause(record.message or '')}): ask for other ranks or steps.")
    rows = [(each.worker, f"{each.first_step}-{each.last_step}", each.pod, each.path) for each in record.traces]
    for line in table([("WORKER", "STEPS", "POD", "FILE"), *rows]):
        output.stdout(line)
    if (unlisted := record.traced_workers - len(record.traces)) > 0:
        output.stdout(f"There are {plural(unlisted, 'more trace')} in {record.path}.")
    first = record.traces[0]
    source, target = f"{job.namespace}/{first.pod}:{first.path}", f"./{PurePosixPath(first.path).name}"
    output.stderr(f"To fetch one: {shlex.join(['kubectl', 'cp', source, target])}")
    if record.phase is ProfilePhase.INTERRUPTED:
        raise RtjError(f"The traces are incomplete ({clause(record.message or '')}): run the command again.")
    if record.message:
        output.stderr(one_line(record.message), Tone.WARNING)
