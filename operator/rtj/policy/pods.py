"""Which pods a job keeps, deletes and creates, and which node rank each has.

Each reconcile picks one usable pod for each node rank (`usable_pods`), deletes the pods that are neither usable nor
members (`plan_deletions`), and creates one for each node rank that has none (`plan_creations`). So the replacement for
a member under notice warms up while that member still trains. Spares have the node ranks after the last replica's.

As an attempt starts, warm spares trade node ranks with pods that are not ready. Several labels can't be changed
atomically, so the new node ranks go into the status first, and `plan_relabeling` then updates the labels.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from rtj.api import names
from rtj.api.policy_state import PodRank
from rtj.api.status import Action, Cause, JobStatus
from rtj.api.stragglers import StragglerAction
from rtj.cluster.pods import Pod
from rtj.cluster.signals import SignalClass
from rtj.policy import checkpoints, failure_policy, faults, kueue, preemption, quarantine
from rtj.policy.decision import Decision, NewPod
from rtj.policy.faults import fault_of_pod, was_preempted, was_rejected
from rtj.policy.observed_state import Members, ObservedState, members_of

_SHORTEST_LIFE_SECONDS = 5.0  # so that pods which are rejected or fail at once are not replaced in a tight loop
_REQUEUE_SECONDS = 5.0
_NODES_NAMED = 5


def usable_pods(observed: ObservedState, status: JobStatus) -> Members:
    """Return, by node rank, the oldest pod that is fit for the next attempt, or None."""
    finished, spec, release = status.finished, observed.job.spec, status.scheduling.release
    places = finished.size if finished else release.kept if release else spec.replicas + spec.spares
    usable: Members = [None] * places
    abandoned = faults.abandoned_pods(observed, status, members_of(observed, status))
    avoided = nodes_to_avoid(observed, status, abandoned)
    # Between attempts a quarantined node may still be used: it is left only once a replacement is warm.
    leaving = (quarantine.nodes_to_leave(observed, status) if status.live else set()) | _slow_nodes(status)
    # A job that would lose steps by moving stays on nodes that are only unhealthy.
    stays = status.live is not None and not checkpoints.can_move(observed, status)
    staying = {pod.uid for pod in members_of(observed, status) if pod} if stays else set()
    for pod in sorted(observed.pods, key=lambda pod: (pod.first_attempt, pod.created_at), reverse=True):
        # The rest of the command, such as an upload, is not cut short for a taint.
        must_move = not finished and (
            _has_unfit_signal(observed, pod) or pod.node in leaving or _is_blamed(pod, status)
        )
        if must_move and pod.uid in staying:
            must_move = bool(preemption.signals_about(observed, pod, SignalClass.DEADLINE))
        has_stale_affinity = pod.node is None and not pod.avoided_nodes <= avoided.keys()
        lost = pod.uid in abandoned
        fit = (
            _is_healthy_and_current(observed, pod)
            and kueue.is_in_current_group(pod, status)
            and not (must_move or has_stale_affinity or lost)
        )
        if pod.node_rank < len(usable) and (fit or (finished and _is_finishing(observed, status, pod, lost))):
            usable[pod.node_rank] = pod
    return usable


def plan_deletions(observed: ObservedState, decision: Decision) -> tuple[Members, list[int]]:
    """Delete the pods that are of no use. Return the usable pods, and the node ranks that need a new pod."""
    status = decision.status
    usable, members = usable_pods(observed, status), members_of(observed, status)
    wanted = {pod.uid for pod in (*usable, *members) if pod}
    abandoned, held_ranks = faults.abandoned_pods(observed, status, members), set()
    for pod in observed.pods:
        if pod.deleting:
            continue
        if pod.uid in wanted:
            # No event says that a quarantine has expired, or that a pod has been silent for too long.
            if (pod.node is None and pod.avoided_nodes) or (pod.node and not observed.is_connected(pod)):
                decision.requeue_at(observed.now + _REQUEUE_SECONDS)
        elif _wait_before_replacing(observed, decision, pod, abandoned):
            held_ranks.add(pod.node_rank)
        else:
            _delete_and_report(observed, decision, pod)
    vacant = [node_rank for node_rank, kept in enumerate(usable) if kept is None and node_rank not in held_ranks]
    return [None if node_rank in held_ranks else pod for node_rank, pod in enumerate(usable)], vacant


def plan_creations(observed: ObservedState, decision: Decision, vacant: list[int]) -> None:
    """Create a pod for each of the `vacant` node ranks, unless the job is backing off or can't have more."""
    status, job = decision.status, observed.job
    vacant = vacant[: kueue.free_places(observed, status)]
    if not vacant or job.spec.suspend or observed.template_error or failure_policy.wait_for_backoff(observed, decision):
        return
    taken = {pod.name for pod in observed.pods}
    reasons = nodes_to_avoid(observed, status, faults.abandoned_pods(observed, status, members_of(observed, status)))
    avoided = frozenset(reasons)
    if avoided and not observed.create_error:
        decision.emit("AvoidingNodes", f"New pods keep off {_describe_nodes(reasons)}.")
    suspect = quarantine.suspect_nodes(observed, status) - avoided
    for node_rank in vacant:
        tries = (names.pod_name(job.name, job.uid, node_rank, status.attempt + 1, n) for n in itertools.count())
        name = next(name for name in tries if name not in taken)
        decision.create.append(NewPod(name, node_rank, status.attempt + 1, avoided, suspect))


def failed_before_or_after_attempt(observed: ObservedState, status: JobStatus) -> list[Pod]:
    """Return the needed pods whose command or checks failed outside an attempt, and that no incident covers yet.

    Pods that were preempted, or that their kubelet rejected, are left out: the job can't have caused that.
    """
    failed = [
        pod
        for pod in observed.pods
        if (pod.termination or observed.failed_preflight(pod))
        and not (was_preempted(observed, pod) or was_rejected(observed, pod))
        and _is_outside_attempts(pod, status)
        and pod.template_hash == status.template_hash
    ]
    usable = usable_pods(observed, status) if failed else []
    if next_members(observed, status, usable):
        return []
    needed = len(usable) if status.finished else min(len(usable), observed.job.spec.replicas)
    return [pod for pod in failed if pod.node_rank < needed and usable[pod.node_rank] is None]


def nodes_to_avoid(observed: ObservedState, status: JobStatus, abandoned: set[str]) -> dict[str, str]:
    """Return the nodes that new pods must keep off, each with the reason."""
    # The scheduler trusts a dead node for most of a minute. The node is back once its kubelet removes the old pod.
    dead = {
        pod.node: "silent"
        for pod in observed.pods
        if pod.node
        and faults.silent_since(observed, pod) is not None
        and (pod.deleting or pod.uid in abandoned or _is_blamed(pod, status))
    }
    quarantined = dict.fromkeys(quarantine.quarantined_nodes(observed, status), "quarantined")
    return dict.fromkeys(_slow_nodes(status), "slow") | dead | preemption.unfit_nodes(observed, status) | quarantined


def _slow_nodes(status: JobStatus) -> set[str]:
    """Return the node that a straggler is to leave, until the next attempt has started without it."""
    move = status.stragglers.move
    return {move.node} if move and move.action is StragglerAction.REPLACE and move.attempt == status.attempt else set()


def _describe_nodes(reasons: dict[str, str]) -> str:
    named = ", ".join(f"{node} ({reasons[node]})" for node in sorted(reasons)[:_NODES_NAMED])
    return f"{named} and {len(reasons) - _NODES_NAMED} more" if len(reasons) > _NODES_NAMED else named


def _delete_and_report(observed: ObservedState, decision: Decision, pod: Pod) -> None:
    """Delete the pod, and report its failure if no incident covers that.

    That emits PodFailed, refunds the last retry where the failure explains it, and records a strike against the node.
    """
    status = decision.status
    decision.delete.append(pod)
    is_unfit = observed.failed_preflight(pod) or was_rejected(observed, pod)
    was_spare = status.current is not None and pod.node_rank >= status.current.size
    is_unreported = pod.termination and (was_spare or _is_outside_attempts(pod, status))
    if (is_unfit or is_unreported) and not _is_blamed(pod, status):
        fault = fault_of_pod(observed, status, pod)
        decision.warn("PodFailed", fault.message)
        failure_policy.refund_if_explained(observed, decision, fault)
        quarantine.record_strike(observed, decision, fault)


def _is_blamed(pod: Pod, status: JobStatus) -> bool:
    """Return whether the incident that the job is recovering from calls for replacing this pod, or its node's pods."""
    if status.live or status.recovery is None or pod.first_attempt > status.attempt:
        return False
    if pod.name == status.retries.pod_to_replace:
        return True
    incident = status.open_incident
    is_of_node = incident.cause is Cause.NODE and incident.action is Action.REPLACE
    return is_of_node and pod.node is not None and incident.node == pod.node


def _has_unfit_signal(observed: ObservedState, pod: Pod) -> bool:
    return bool(preemption.signals_about(observed, pod, *preemption.UNFIT))


def _is_outside_attempts(pod: Pod, status: JobStatus) -> bool:
    """Return whether the pod has yet to join an attempt, or is running the rest of its command after one."""
    return pod.first_attempt > status.attempt or status.finished is not None


def _is_finishing(observed: ObservedState, status: JobStatus, pod: Pod, lost: bool) -> bool:
    """Return whether the pod is running, or has run, the rest of its command. A deleted pod uses its grace period."""
    report = observed.report(pod)
    if report is None or observed.run(pod, status.attempt) is None or report.ready_stage == status.stages_done + 1:
        return False
    overdue = pod.kill_time is not None and observed.now >= pod.kill_time
    return report.done or not (report.gone or pod.termination or overdue or lost)


def _is_healthy_and_current(observed: ObservedState, pod: Pod) -> bool:
    report = observed.report(pod)
    leaving = pod.deleting or pod.termination or (report and (report.leaving or report.gone))
    return not (leaving or observed.failed_preflight(pod)) and pod.template_hash == observed.job.spec.template_hash


def _wait_before_replacing(observed: ObservedState, decision: Decision, pod: Pod, abandoned: set[str]) -> bool:
    """Return whether it is too early to replace a pod that is of no use, and if so requeue."""
    status = decision.status
    if pod.name == status.retries.pod_to_replace:  # it holds its node until the backoff ends
        return failure_policy.wait_for_backoff(observed, decision)
    if not _is_outside_attempts(pod, status):
        return False
    report = observed.report(pod)
    if pod.termination is None and report and report.gone and not report.leaving:
        # The kubelet has yet to say how it ended, if it ever will.
        return pod.uid not in abandoned
    if observed.failed_preflight(pod) or was_rejected(observed, pod):
        life = _SHORTEST_LIFE_SECONDS * max(1, len(status.strikes) - 1)  # ever slower, if node after node fails
    elif (
        pod.termination
        or _has_unfit_signal(observed, pod)
        or pod.node in quarantine.nodes_to_leave(observed, status) | _slow_nodes(status)
    ):
        life = _SHORTEST_LIFE_SECONDS
    else:
        return False
    return not decision.due_or_requeue(pod.created_at + life, observed.now)


def next_members(observed: ObservedState, status: JobStatus, usable: Members) -> list[Pod]:
    """Return the pods that an attempt would have if it started now, by their node ranks in it, or none if too few."""
    return next_members_including(observed, status, usable, lambda pod: False)


def next_members_including(
    observed: ObservedState, status: JobStatus, usable: Members, is_expected: Callable[[Pod], bool]
) -> list[Pod]:
    """Like `next_members`, but also count the pods that are not yet warm and for which `is_expected` is true.

    The size is the largest that the spec allows. Pods keep their node ranks where they can, and those with node ranks
    beyond that size fill the gaps.
    """
    warm = {pod.node_rank: pod for pod in usable if pod and observed.is_ready(pod, status)}
    candidates = warm | {pod.node_rank: pod for pod in usable if pod and pod.node_rank not in warm and is_expected(pod)}
    if status.finished:  # every pod is in the middle of the command, so none can be left out
        return [pod for pod in usable if pod] if len(candidates) == len(usable) else []
    size = observed.job.spec.size_for(len(candidates))
    substitutes = (pod for node_rank, pod in candidates.items() if node_rank >= size)
    return [candidates.get(node_rank) or next(substitutes) for node_rank in range(size)]


def assign_node_ranks(observed: ObservedState, status: JobStatus, members: Sequence[Pod]) -> None:
    """Store the trades of node ranks that `members` needs. A replacement that is still starting becomes the spare."""
    trades = {pod.node_rank: node_rank for node_rank, pod in enumerate(members) if pod.node_rank != node_rank}
    trades |= {new: old for old, new in trades.items()}
    status.scheduling.relabel += [
        PodRank(pod=pod.name, node_rank=trades[pod.node_rank])
        for pod in observed.pods
        if pod.node_rank in trades and not pod.deleting
    ]


def plan_relabeling(observed: ObservedState, decision: Decision) -> ObservedState:
    """Relabel the pods whose stored node rank differs from their label. Return the state as it will be afterwards."""
    scheduling = decision.status.scheduling
    if not scheduling.relabel:
        return observed
    wanted = {each.pod: each.node_rank for each in scheduling.relabel}
    pods = [dataclasses.replace(pod, node_rank=wanted.get(pod.name, pod.node_rank)) for pod in observed.pods]
    decision.relabel = [new for new, old in zip(pods, observed.pods, strict=True) if new.node_rank != old.node_rank]
    if not decision.relabel:
        scheduling.relabel = []
    return dataclasses.replace(observed, pods=pods)
