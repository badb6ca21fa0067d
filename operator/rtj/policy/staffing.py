"""Which pods the next attempt will have: those to keep, to delete and to create."""

import itertools

from rtj.api import names
from rtj.api.objects import Pod
from rtj.api.status import AttemptState, JobStatus
from rtj.policy.decision import Decision, NewPod
from rtj.policy.failures import is_blameless
from rtj.policy.members import Members, members_of
from rtj.policy.notices import nodes_to_avoid, notice_taints
from rtj.policy.situation import Situation

_REJECTED_POD_SECONDS = 5.0  # a kubelet that turns pods away gets no more than one in this time


def roster_of(situation: Situation, status: JobStatus) -> Members:
    """Return the pod to keep for each node rank, the oldest that is fit to train."""
    finished = status.current if _has_finished(status) else None
    roster: Members = [None] * (finished.size if finished else situation.job.spec.replicas)
    avoided = nodes_to_avoid(situation)
    for pod in sorted(situation.pods, key=lambda pod: (pod.first_attempt, pod.created_at), reverse=True):
        # The rest of the command, such as an upload, is not cut short for a taint.
        doomed = not finished and notice_taints(situation, pod.node)
        needlessly_picky = pod.node is None and not pod.avoided_nodes <= avoided
        if pod.node_rank < len(roster) and _is_sound(situation, pod) and not doomed and not needlessly_picky:
            roster[pod.node_rank] = pod
    return roster


def staff(situation: Situation, decision: Decision) -> Members:
    status, job = decision.status, situation.job
    roster = roster_of(situation, status)
    wanted = {pod.uid for pod in (*roster, *members_of(situation, status)) if pod}
    held_ranks = set()
    for pod in situation.pods:
        if pod.uid in wanted or pod.deleting:
            continue
        if _must_wait(situation, decision, pod):
            held_ranks.add(pod.node_rank)
        else:
            decision.delete.append(pod)

    taken = {pod.name for pod in situation.pods}
    avoided = nodes_to_avoid(situation)
    for node_rank, kept in enumerate(roster):
        if kept is None and node_rank not in held_ranks and not (job.spec.suspend or situation.refusal):
            tries = (names.pod_name(job.name, job.uid, node_rank, status.attempt + 1, n) for n in itertools.count())
            name = next(name for name in tries if name not in taken)
            decision.create.append(NewPod(name, node_rank, status.attempt + 1, avoided))
    return [None if node_rank in held_ranks else pod for node_rank, pod in enumerate(roster)]


def is_chargeable(pod: Pod, status: JobStatus) -> bool:
    """Say whether the pod failed by its own fault outside an attempt, and that is not yet on record."""
    return pod.ending is not None and not is_blameless(pod) and _answers_for_itself(pod, status)


def _answers_for_itself(pod: Pod, status: JobStatus) -> bool:
    return pod.first_attempt > status.attempt or _has_finished(status)


def _has_finished(status: JobStatus) -> bool:
    return status.current is not None and status.current.state is AttemptState.FINISHED


def _is_sound(situation: Situation, pod: Pod) -> bool:
    report = situation.report(pod)
    leaving = pod.deleting or pod.ending or (report and (report.leaving or report.gone))
    return not leaving and pod.template_hash == situation.job.spec.template_hash


def _must_wait(situation: Situation, decision: Decision, pod: Pod) -> bool:
    """Say whether it is too early to replace a pod that is of no use."""
    if not _answers_for_itself(pod, decision.status):
        return False
    if pod.ending is None:  # the kubelet has yet to say how it ended
        report = situation.report(pod)
        return report is not None and report.gone and not report.leaving
    if is_blameless(pod):
        return not decision.has_passed(pod.created_at + _REJECTED_POD_SECONDS, situation.now)
    return True  # it is charged for when the live attempt is over
