"""`rtj checkpoint`."""

import secrets

from rtj.api import names
from rtj.api.status import JobStatus
from rtj.cli import output
from rtj.cli.acting import standing
from rtj.cli.acting.handle import Handle
from rtj.errors import RtjError
from rtj.text import clause

_FAILURE = "CheckpointFailed"


def checkpoint(handle: Handle, wait: bool) -> None:
    before: JobStatus | None = None
    failures = handle.messages(_FAILURE) if wait else {}
    for job in handle.follow("save"):
        status = job.status
        if before and _has_saved(before, status):
            place = f" in {job.spec.checkpoint.path}" if job.spec.checkpoint.path else ""
            output.say(f"{job.name} saved step {status.checkpoint_step}{place}.")
            return
        standing.require_started(job, "save")
        if before and (new := [text for name, text in handle.messages(_FAILURE).items() if name not in failures]):
            raise RtjError(f"{job.name} trains on unsaved ({clause(new[0])}): mend its storage, and ask again.")
        # A request goes with the attempt that it was made of.
        if standing.is_training(status) and (before is None or before.attempt != status.attempt):
            standing.require_able_to_save(job)
            handle.annotate(names.SAVE_REQUEST_ANNOTATION, secrets.token_hex(8))
            before = status
            (output.note if wait else output.say)(f"Asked {job.name} to save.")
        if not wait:
            if before is None:
                raise RtjError(f"The ranks of {job.name} are starting or stopping: ask again, or let rtj wait.")
            return


def _has_saved(before: JobStatus, status: JobStatus) -> bool:
    """A save that was already under way is of an earlier step."""
    return status.checkpoint_step != before.checkpoint_step and (status.checkpoint_step or 0) >= (before.step or 1)
