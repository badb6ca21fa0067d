"""Keeps a queued job's pods in one Kueue pod group.

Kueue admits a group once, for one size and one pod template, and deletes any extra pod. So the job starts a new group
when either changes, and creates a replacement pod only after the old one has ended.
"""

from collections.abc import Iterable

from rtj.api import names
from rtj.api.policy_state import QueueGroup
from rtj.api.status import JobStatus
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.policy.observed_state import ObservedState


def update_group(observed: ObservedState, status: JobStatus) -> None:
    """Between attempts, start a new group if the job's size, template or queue labels have changed.

    A new label waits until the job has no pods, and a changed one until none is placed, or it would replace them all.
    """
    job, group = observed.job, status.scheduling.queue_group
    if status.live or status.finished:
        return
    is_outdated = group and (group.size, group.template_hash) != (job.spec.replicas, job.spec.template_hash)
    is_unadmitted = not any(pod.node and not pod.deleting for pod in observed.pods)
    has_no_pods = all(pod.deleting for pod in observed.pods)
    if is_outdated or (group and group.labels != job.queue_labels and is_unadmitted) or (not group and has_no_pods):
        name = names.group_name(job.name, job.uid, observed.now)
        fresh = QueueGroup(
            name=name, labels=job.queue_labels, size=job.spec.replicas, template_hash=job.spec.template_hash
        )
        status.scheduling.queue_group = fresh if job.queue_labels else None


def is_in_current_group(pod: Pod, status: JobStatus) -> bool:
    group = status.scheduling.queue_group
    return pod.queue_group == (group.name if group else None)


def free_places(observed: ObservedState, status: JobStatus) -> int | None:
    """Return how many more pods the group can take, or None without a group. A pod counts while it may run."""
    if (group := status.scheduling.queue_group) is None:
        return None
    in_group = (pod for pod in observed.pods if pod.queue_group == group.name)
    return max(0, group.size - sum(not (pod.all_ended or (pod.deleting and pod.node is None)) for pod in in_group))


def pods_to_retire(job: Job | None, pods: Iterable[Pod]) -> list[Pod]:
    """Return the pods of finished groups. Kueue keeps them and their quota until they are marked as the last."""
    group = job.status.scheduling.queue_group if job and not (job.deleting or job.status.is_over) else None
    in_use = (None, group.name if group else None)
    return [pod for pod in pods if pod.queue_group not in in_use and not pod.is_retired]
