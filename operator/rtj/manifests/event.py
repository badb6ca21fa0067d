"""An event on a job, or on the owner of guests."""

from rtj.api import names
from rtj.api.model import Json, format_time
from rtj.cluster.jobs import Job, Owner

_MAX_MESSAGE_CHARACTERS = 1024


def build_event(job: Job, key: str, reason: str, message: str, warning: bool, now: float) -> Json:
    """`key` goes into the name, so that the API server refuses a repeat."""
    if len(message) > _MAX_MESSAGE_CHARACTERS:  # a traceback's point is at its end
        half = _MAX_MESSAGE_CHARACTERS // 2 - 3
        message = f"{message[:half]} ... {message[-half:]}"
    time, about = format_time(now), job.stands_for or Owner(names.API_VERSION, names.KIND, job.name, job.uid)
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{job.name[:200].rstrip('.-')}.{key}", "namespace": job.namespace},
        "involvedObject": {
            "apiVersion": about.api_version,
            "kind": about.kind,
            "namespace": job.namespace,
            "name": about.name,
            "uid": about.uid,
        },
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": "rtj"},
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    }
