"""Which pods a job has: those to keep, to delete and to create. Spares have the node ranks after the last replica's."""

import itertools

from rtj.api import names
from rtj.api.status import Action, Cause, JobStatus
from rtj.api.stragglers import StragglerAction
from rtj.cluster.pods import Pod
from rtj.cluster.signals import SignalClass
from rtj.policy import budget, checkpoints, findings, kueue, lineups, losses, quarantine, refunds
from rtj.policy.decision import Decision, NewPod
from rtj.policy.failures import fault_of_pod, was_taken_away, was_turned_away
from rtj.policy.members import Members, members_of
from rtj.policy.situation import Situation

_SHORTEST_LIFE_SECONDS = 5.0  # pods that are turned away, doomed or broken from birth are replaced no faster
_REVIEW_SECONDS = 5.0
_NODES_NAMED = 5


def roster_of(situation: Situation, status: JobStatus) -> Members:
    """Return the pod to keep for each node rank, the oldest that is fit to train."""
    finished, spec, release = status.finished, situation.job.spec, status.staffing.release
    places = finished.size if finished else release.kept if release else spec.replicas + spec.spares
    roster: Members = [None] * places
    given_up = losses.given_up(situation, status, members_of(situation, status))
    avoided = nodes_to_avoid(situation, status, given_up)
    # A node that is only suspected is trained on until there is something better.
    leaving = (quarantine.to_leave(situation, status) if status.live else set()) | _slow_nodes(status)
    # A job that a move would set back stays on nodes that are only sick.
    stays = status.live is not None and not checkpoints.can_move(situation, status)
    staying = {pod.uid for pod in members_of(situation, status) if pod} if stays else set()
    for pod in sorted(situation.pods, key=lambda pod: (pod.first_attempt, pod.created_at), reverse=True):
        # The rest of the command, such as an upload, is not cut short for a taint.
        doomed = not finished and (_is_doomed(situation, pod) or pod.node in leaving or _is_condemned(pod, status))
        if doomed and pod.uid in staying:
            doomed = bool(findings.about(situation, pod, SignalClass.DEADLINE))
        needlessly_picky = pod.node is None and not pod.avoided_nodes <= avoided.keys()
        lost = pod.uid in given_up
        fit = (
            _is_sound(situation, pod)
            and kueue.is_in_current_group(pod, status)
            and not (doomed or needlessly_picky or lost)
        )
        if pod.node_rank < len(roster) and (fit or (finished and _is_finishing(situation, status, pod, lost))):
            roster[pod.node_rank] = pod
    return roster


def weed(situation: Situation, decision: Decision) -> tuple[Members, list[int]]:
    """Delete the pods that are of no use. Return the roster, and the node ranks that need a new pod."""
    status = decision.status
    roster, members = roster_of(situation, status), members_of(situation, status)
    wanted = {pod.uid for pod in (*roster, *members) if pod}
    given_up, held_ranks = losses.given_up(situation, status, members), set()
    for pod in situation.pods:
        if pod.deleting:
            continue
        if pod.uid in wanted:
            # Nothing tells this job when a quarantine expires, or when a silence has lasted too long.
            if (pod.node is None and pod.avoided_nodes) or (pod.node and not situation.is_heard(pod)):
                decision.wake(situation.now + _REVIEW_SECONDS)
        elif _must_wait(situation, decision, pod, given_up):
            held_ranks.add(pod.node_rank)
        else:
            _dismiss(situation, decision, pod)
    vacant = [node_rank for node_rank, kept in enumerate(roster) if kept is None and node_rank not in held_ranks]
    return [None if node_rank in held_ranks else pod for node_rank, pod in enumerate(roster)], vacant


def hire(situation: Situation, decision: Decision, vacant: list[int]) -> None:
    status, job = decision.status, situation.job
    vacant = vacant[: kueue.free_places(situation, status)]
    if not vacant or job.spec.suspend or situation.refusal or budget.is_waiting(situation, decision):
        return
    taken = {pod.name for pod in situation.pods}
    reasons = nodes_to_avoid(situation, status, losses.given_up(situation, status, members_of(situation, status)))
    avoided = frozenset(reasons)
    if avoided and not situation.denial:
        decision.tell("AvoidingNodes", f"New pods keep off {_listed(reasons)}.")
    disliked = quarantine.suspects(situation, status) - avoided
    for node_rank in vacant:
        tries = (names.pod_name(job.name, job.uid, node_rank, status.attempt + 1, n) for n in itertools.count())
        name = next(name for name in tries if name not in taken)
        decision.create.append(NewPod(name, node_rank, status.attempt + 1, avoided, disliked))


def chargeable(situation: Situation, status: JobStatus) -> list[Pod]:
    """Return the pods that are needed, and failed outside an attempt in a way that the job may cause, unrecorded."""
    failed = [
        pod
        for pod in situation.pods
        if (pod.termination or situation.failed_preflight(pod))
        and not (was_taken_away(situation, pod) or was_turned_away(situation, pod))
        and _answers_for_itself(pod, status)
        and pod.template_hash == status.template_hash
    ]
    roster = roster_of(situation, status) if failed else []
    if lineups.of_warm_pods(situation, status, roster):
        return []
    needed = len(roster) if status.finished else min(len(roster), situation.job.spec.replicas)
    return [pod for pod in failed if pod.node_rank < needed and roster[pod.node_rank] is None]


def nodes_to_avoid(situation: Situation, status: JobStatus, given_up: set[str]) -> dict[str, str]:
    """Return them with the reason."""
    # The scheduler trusts a dead node for most of a minute. It is back when its kubelet has removed the old pod.
    dead = {
        pod.node: "silent"
        for pod in situation.pods
        if pod.node
        and losses.silent_since(situation, pod) is not None
        and (pod.deleting or pod.uid in given_up or _is_condemned(pod, status))
    }
    quarantined = dict.fromkeys(quarantine.quarantined(situation, status), "quarantined")
    return dict.fromkeys(_slow_nodes(status), "slow") | dead | findings.unfit_nodes(situation, status) | quarantined


def _slow_nodes(status: JobStatus) -> set[str]:
    """Return the node that a straggler is to leave, until the next attempt has started without it."""
    move = status.stragglers.move
    return {move.node} if move and move.action is StragglerAction.REPLACE and move.attempt == status.attempt else set()


def _listed(reasons: dict[str, str]) -> str:
    named = ", ".join(f"{node} ({reasons[node]})" for node in sorted(reasons)[:_NODES_NAMED])
    return f"{named} and {len(reasons) - _NODES_NAMED} more" if len(reasons) > _NODES_NAMED else named


def _dismiss(situation: Situation, decision: Decision, pod: Pod) -> None:
    """What no incident has told of is told here."""
    status = decision.status
    decision.delete.append(pod)
    is_unfit = situation.failed_preflight(pod) or was_turned_away(situation, pod)
    stood_by = status.current is not None and pod.node_rank >= status.current.size
    is_untold = pod.termination and (stood_by or _answers_for_itself(pod, status))
    if (is_unfit or is_untold) and not _is_condemned(pod, status):
        fault = fault_of_pod(situation, status, pod)
        decision.warn("PodFailed", fault.message)
        refunds.refund(situation, decision, fault)
        quarantine.strike(situation, decision, fault)


def _is_condemned(pod: Pod, status: JobStatus) -> bool:
    """Say whether the incident that the job is recovering from was laid at this pod or its node."""
    if status.live or status.recovery is None or pod.first_attempt > status.attempt:
        return False
    if pod.name == status.budget.pod_to_replace:
        return True
    incident = status.incidents[-1]
    is_of_node = incident.cause is Cause.NODE and incident.action is Action.REPLACE
    return is_of_node and pod.node is not None and incident.node == pod.node


def _is_doomed(situation: Situation, pod: Pod) -> bool:
    return bool(findings.about(situation, pod, *findings.UNFIT))


def _answers_for_itself(pod: Pod, status: JobStatus) -> bool:
    return pod.first_attempt > status.attempt or status.finished is not None


def _is_finishing(situation: Situation, status: JobStatus, pod: Pod, lost: bool) -> bool:
    """A pod that is told to end uses its grace period for the rest of its command."""
    report = situation.report(pod)
    if report is None or situation.run(pod, status.attempt) is None or report.ready_stage == status.stages_done + 1:
        return False
    overdue = pod.kill_time is not None and situation.now >= pod.kill_time
    return report.done or not (report.gone or pod.termination or overdue or lost)


def _is_sound(situation: Situation, pod: Pod) -> bool:
    report = situation.report(pod)
    leaving = pod.deleting or pod.termination or (report and (report.leaving or report.gone))
    return not (leaving or situation.failed_preflight(pod)) and pod.template_hash == situation.job.spec.template_hash


def _must_wait(situation: Situation, decision: Decision, pod: Pod, given_up: set[str]) -> bool:
    """Say whether it is too early to replace a pod that is of no use."""
    status = decision.status
    if pod.name == status.budget.pod_to_replace:  # it holds its node until a new one may be made
        return budget.is_waiting(situation, decision)
    if not _answers_for_itself(pod, status):
        return False
    report = situation.report(pod)
    if pod.termination is None and report and report.gone and not report.leaving:
        # The kubelet has yet to say how it ended, if it ever will.
        return pod.uid not in given_up
    if situation.failed_preflight(pod) or was_turned_away(situation, pod):
        life = _SHORTEST_LIFE_SECONDS * max(1, len(status.strikes) - 1)  # slower and slower, if it is so everywhere
    elif (
        pod.termination
        or _is_doomed(situation, pod)
        or pod.node in quarantine.to_leave(situation, status) | _slow_nodes(status)
    ):
        life = _SHORTEST_LIFE_SECONDS
    else:
        return False
    return not decision.has_passed(pod.created_at + life, situation.now)
