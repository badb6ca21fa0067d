"""Who belongs to the live attempt.

The list is not stored, since status must stay small. It follows from a rule: an attempt starts only when each node
rank has exactly one pod that is not being deleted, and a pod made later is labelled with a later attempt. Node
ranks change only between attempts.
"""

from rtj.api.status import JobStatus
from rtj.cluster.pods import Pod
from rtj.policy.situation import Situation

Members = list[Pod | None]  # by node rank; None where the pod is no more


def members_of(situation: Situation, status: JobStatus) -> Members:
    if status.live is None:
        return []
    key = status.attempt, status.live.size
    if key not in situation.memberships:
        situation.memberships[key] = _find(situation, *key)
    return situation.memberships[key]


def _find(situation: Situation, attempt: int, size: int) -> Members:
    members: Members = [None] * size
    best: dict[int, tuple[bool, bool, bool, int]] = {}
    for pod in situation.pods:
        if pod.node_rank >= size or pod.first_attempt > attempt:
            continue
        took_part = situation.run(pod, attempt) is not None
        # A deleted pod that has not been heard from may be a member that is saving.
        if pod.deleting and not took_part and (situation.report(pod) or pod.termination):
            continue
        # A pod whose creation was seen late may turn up beside the spare that took its place.
        claim = (not pod.deleting, took_part, pod.started_at is not None, pod.first_attempt)
        if claim > best.get(pod.node_rank, (False, False, False, -1)):
            members[pod.node_rank], best[pod.node_rank] = pod, claim
    return members


def first_rank(situation: Situation, node_rank: int, attempt: int) -> int:
    """A flag to torchrun may have overridden the spec's ranks per pod, so what the pods report comes first."""
    reported = max((run.ranks for run in situation.runs(attempt)), default=0)
    return node_rank * (reported or situation.job.spec.ranks_per_pod)
