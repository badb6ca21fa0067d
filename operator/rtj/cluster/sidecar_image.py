"""Chooses the sidecar image of a new pod, so that all pods of a job run one release of rtj.

The sidecar's image supplies the supervisor and `trainer_sidecar` to the trainer, and ranks of different releases can't
train together. So a job keeps the image that it started with through upgrades of the operator, and takes the operator's
image again when it resumes from suspension.

The job's pods decide. `status.sidecarImage` only covers the times when it has none, since a job may lack that field:
an earlier operator may have started it, or the installed CRD may drop the field, because Helm does not upgrade CRDs.
"""

from collections.abc import Iterable, Sequence

from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod


def image_for_job(job: Job, pods: Sequence[Pod], operator_image: str) -> str:
    """Return the image for the job's next pods, which is also the value of `status.sidecarImage`."""
    if job.is_before_start:  # pods that are left from before its suspension and are terminating never train again
        return _choose([pod for pod in pods if _may_train(pod)], None, operator_image)
    return _choose(pods, job.status.sidecar_image, operator_image)


def image_for_injected_group(pods: Sequence[Pod], operator_image: str) -> str:
    """Return the image for a pod that joins these injected pods. A group has no status, so only its pods count."""
    return _choose(pods, None, operator_image)


def conflicting_images(pods: Iterable[Pod]) -> list[str]:
    """Return the images of the pods that may train, if they differ. A tag agrees with that tag plus any digest."""
    images = {pod.sidecar_image for pod in pods if pod.sidecar_image and _may_train(pod)}
    images -= {_without_digest(image) for image in images if "@" in image}
    return sorted(images) if len(images) > 1 else []


def unavailable_images(pods: Iterable[Pod], operator_image: str) -> list[str]:
    """Return the pinned images that pods can't pull. The operator's is left out, since a new pin would not help."""
    stuck = (pod for pod in pods if pod.pending_reason and pod.pending_reason.is_sidecar and _may_train(pod))
    return sorted({pod.sidecar_image for pod in stuck} - {operator_image})


def _choose(pods: Sequence[Pod], pinned: str | None, operator_image: str) -> str:
    """Prefer the oldest pod that may train, then `pinned`, then the newest other pod, then the operator's image."""
    known = [pod for pod in pods if pod.sidecar_image]
    staying = [pod for pod in known if _may_train(pod)]
    if not staying:
        return pinned or (max(known, key=_creation_order).sidecar_image if known else operator_image)
    image = min(staying, key=_creation_order).sidecar_image
    # A pod that is still pulling its image has no digest yet, so take that from another source.
    others = (*(pod.sidecar_image for pod in staying), pinned or "")
    return next((each for each in others if each.startswith(f"{image}@")), image)


def _creation_order(pod: Pod) -> tuple[float, str]:
    return pod.created_at, pod.name


def _may_train(pod: Pod) -> bool:
    return not (pod.deleting or pod.all_ended)


def _without_digest(image: str) -> str:
    return image.partition("@")[0]
