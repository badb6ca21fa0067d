"""An event on a job."""

from rtj.api import names
from rtj.api.model import Json, format_time
from rtj.api.objects import Job

_MAX_MESSAGE_CHARACTERS = 1024


def build_event(job: Job, key: str, reason: str, message: str, warning: bool, now: float) -> Json:
    """`key` goes into the name, so that the API server refuses a repeat."""
    if len(message) > _MAX_MESSAGE_CHARACTERS:  # a traceback's point is at its end
        half = _MAX_MESSAGE_CHARACTERS // 2 - 3
        message = f"{message[:half]} ... {message[-half:]}"
    time = format_time(now)
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{job.name}.{key}", "namespace": job.namespace},
        "involvedObject": {
            "apiVersion": names.API_VERSION,
            "kind": names.KIND,
            "namespace": job.namespace,
            "name": job.name,
            "uid": job.uid,
        },
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": "rtj"},
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    }
