"""The operator's log: one JSON object a line, with the job that the line is about.

The job is kept in a context variable. Each job is reconciled in its own task, so one `set_job` covers all of its lines.
"""

import json
import logging
import sys
import threading
from contextvars import ContextVar
from types import TracebackType
from typing import NamedTuple, Self

from rtj.api import names
from rtj.api.model import Json, format_time
from rtj.cluster.jobs import Job

log = logging.getLogger(__name__)


class JobLogFields(NamedTuple):
    uid: str
    fields: Json

    @classmethod
    def of(cls, job: Job) -> Self:
        if owner := job.injected_owner:  # injected pods have no attempts
            return cls(job.uid, {"namespace": job.namespace, "job": owner.name, "owner_kind": owner.kind})
        return cls(job.uid, {"namespace": job.namespace, "job": job.name, "attempt": job.status.attempt})


_current_job: ContextVar[JobLogFields | None] = ContextVar("job", default=None)


def set_job(job: Job | None) -> None:
    """Have the lines of this task, and of those that it starts from now on, name the job."""
    _current_job.set(JobLogFields.of(job) if job else None)


def current_job() -> JobLogFields | None:
    return _current_job.get()


class JsonFormatter(logging.Formatter):
    """A line with `extra={"fields": ...}` gets those fields instead of the current job's."""

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": format_time(record.created), "level": record.levelname.lower(), "logger": record.name}
        line |= _fields(record)
        line["message"] = record.getMessage()
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)  # ASCII, so a job's text can't break a line or control a terminal


def _fields(record: logging.LogRecord) -> Json:
    own: Json | None = getattr(record, "fields", None)
    if own is not None:
        return own
    if (reference := getattr(record, "k8s_ref", None)) and reference.get("kind") == names.KIND:
        return {"namespace": reference.get("namespace"), "job": reference.get("name")}
    return current.fields if (current := current_job()) else {}


def configure() -> None:
    """Log as JSON, including the warnings and uncaught exceptions that Python would print by itself."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)  # or it logs every event that it handles
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda caught: log.error("A thread has failed", exc_info=caught.exc_value)
    sys.unraisablehook = lambda caught: log.error(caught.err_msg or "An error was ignored", exc_info=caught.exc_value)


def _log_uncaught(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    log.critical("The operator ends: %r", error, exc_info=(kind, error, traceback))
