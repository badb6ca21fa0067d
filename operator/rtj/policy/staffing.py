"""Which pods the next attempt will have: those to keep, to delete and to create."""

import itertools

from rtj.api import names
from rtj.api.objects import Pod
from rtj.api.status import JobStatus
from rtj.policy.decision import Decision, NewPod
from rtj.policy.failures import fault_of_pod, is_blameless
from rtj.policy.members import Members, members_of
from rtj.policy.notices import nodes_to_avoid, notice_taints
from rtj.policy.situation import Situation

_SHORTEST_LIFE_SECONDS = 5.0  # pods that are turned away, doomed or broken from birth are replaced no faster


def roster_of(situation: Situation, status: JobStatus) -> Members:
    """Return the pod to keep for each node rank, the oldest that is fit to train."""
    finished = status.finished
    roster: Members = [None] * (finished.size if finished else situation.job.spec.replicas)
    avoided = nodes_to_avoid(situation)
    for pod in sorted(situation.pods, key=lambda pod: (pod.first_attempt, pod.created_at), reverse=True):
        # The rest of the command, such as an upload, is not cut short for a taint.
        doomed = not finished and notice_taints(situation, pod.node)
        needlessly_picky = pod.node is None and not pod.avoided_nodes <= avoided
        fit = _is_sound(situation, pod) and not doomed and not needlessly_picky
        if pod.node_rank < len(roster) and (fit or (finished and _is_finishing(situation, status, pod))):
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
            if pod.ending and _answers_for_itself(pod, status):
                decision.warn("PodFailed", fault_of_pod(situation, status, pod).message)

    taken = {pod.name for pod in situation.pods}
    avoided = nodes_to_avoid(situation)
    for node_rank, kept in enumerate(roster):
        if kept is None and node_rank not in held_ranks and not (job.spec.suspend or situation.refusal):
            tries = (names.pod_name(job.name, job.uid, node_rank, status.attempt + 1, n) for n in itertools.count())
            name = next(name for name in tries if name not in taken)
            decision.create.append(NewPod(name, node_rank, status.attempt + 1, avoided))
    return [None if node_rank in held_ranks else pod for node_rank, pod in enumerate(roster)]


def chargeable(situation: Situation, status: JobStatus) -> list[Pod]:
    """Return the pods that are needed, and failed by their own fault outside an attempt, and are not yet on record."""
    vacant = {node_rank for node_rank, pod in enumerate(roster_of(situation, status)) if pod is None}
    failed = [pod for pod in situation.pods if pod.ending and not is_blameless(pod) and pod.node_rank in vacant]
    return [pod for pod in failed if _answers_for_itself(pod, status) and pod.template_hash == status.template_hash]


def _answers_for_itself(pod: Pod, status: JobStatus) -> bool:
    return pod.first_attempt > status.attempt or status.finished is not None


def _is_finishing(situation: Situation, status: JobStatus, pod: Pod) -> bool:
    """A pod that is told to end uses its grace period for the rest of its command."""
    report = situation.report(pod)
    if report is None or situation.run(pod, status.attempt) is None or report.ready_stage == status.stages_done + 1:
        return False
    overdue = pod.kill_time is not None and situation.now >= pod.kill_time
    return report.done or not (report.gone or pod.ending or overdue)


def _is_sound(situation: Situation, pod: Pod) -> bool:
    report = situation.report(pod)
    leaving = pod.deleting or pod.ending or (report and (report.leaving or report.gone))
    return not leaving and pod.template_hash == situation.job.spec.template_hash


def _must_wait(situation: Situation, decision: Decision, pod: Pod) -> bool:
    """Say whether it is too early to replace a pod that is of no use."""
    if not _answers_for_itself(pod, decision.status):
        return False
    report = situation.report(pod)
    if pod.ending is None and report and report.gone and not report.leaving:
        return True  # the kubelet has yet to say how it ended
    if pod.ending is None and not notice_taints(situation, pod.node):
        return False
    return not decision.has_passed(pod.created_at + _SHORTEST_LIFE_SECONDS, situation.now)
