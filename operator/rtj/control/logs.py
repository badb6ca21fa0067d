"""The operator's log: one JSON object a line, which names the job that it is about."""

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
        if owner := job.injected_owner:  # whose attempts are not rtj's
            return cls(job.uid, {"namespace": job.namespace, "job": owner.name, "owner_kind": owner.kind})
        return cls(job.uid, {"namespace": job.namespace, "job": job.name, "attempt": job.status.attempt})


_subject: ContextVar[JobLogFields | None] = ContextVar("subject", default=None)


def set_job(job: Job | None) -> None:
    """Have the lines of this task, and of those that it starts from now on, name the job."""
    _subject.set(JobLogFields.of(job) if job else None)


def current_job() -> JobLogFields | None:
    return _subject.get()


class JsonFormatter(logging.Formatter):
    """A line's own fields go in `extra={"fields": ...}`, and then it is about no other job."""

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": format_time(record.created), "level": record.levelname.lower(), "logger": record.name}
        line |= _fields(record)
        line["message"] = record.getMessage()
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)  # ASCII, so a job's text can neither break a line nor steer a terminal


def _fields(record: logging.LogRecord) -> Json:
    own: Json | None = getattr(record, "fields", None)
    if own is not None:
        return own
    if (kopfs := getattr(record, "k8s_ref", None)) and kopfs.get("kind") == names.KIND:
        return {"namespace": kopfs.get("namespace"), "job": kopfs.get("name")}
    return current.fields if (current := current_job()) else {}


def configure() -> None:
    """What Python itself would print goes the same way."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)  # or it logs every event that it handles
    logging.captureWarnings(True)
    sys.excepthook = _log_the_end
    threading.excepthook = lambda caught: log.error("A thread has failed", exc_info=caught.exc_value)
    sys.unraisablehook = lambda caught: log.error(caught.err_msg or "An error was ignored", exc_info=caught.exc_value)


def _log_the_end(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    log.critical("The operator ends: %r", error, exc_info=(kind, error, traceback))
