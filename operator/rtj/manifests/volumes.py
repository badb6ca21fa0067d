"""Whether what the trainer writes to a folder outlasts its pod."""

from rtj.api.spec import JobSpec
from rtj.api.volumes import GONE_WITH_THE_POD, locate


def problem_with_folder(spec: JobSpec, folder: str, contents: str) -> str | None:
    location = locate(spec, folder)
    if location is None:
        return f"is on no volume, so {contents} are lost with the pod"
    if location.kind in GONE_WITH_THE_POD:
        return f"is on an {location.kind} volume, so {contents} are lost with the pod"
    return "is on a read-only mount, so nothing can be saved" if location.is_read_only else None
