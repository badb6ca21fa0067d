"""Plans and carries out moves against a slow node, as `spec.stragglers.action` asks.

A move ends the attempt after a save, and then replaces the node, restarts in place or suspends the job. A node that is
only suspected is tested first, by a swap where that is safe: two pods exchange node ranks, and the slowness either
stays with the node or follows the rank. An elastic job may scale down until the replacement is ready.

There is one move at a time, in `status.stragglers.move`. It is *pending* while it waits for a warm pod, and is
cancelled if anything more urgent comes up. It has *begun* once its `before` is set and the ranks are asked to stop. It
ends when `verification` knows its result. Start at `advance`.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from rtj.api import names
from rtj.api.policy_state import PodRank
from rtj.api.spec import JobSpec
from rtj.api.status import Action, JobStatus
from rtj.api.stragglers import Move, ScaleDown, StragglerAction, StragglerStatus
from rtj.policy import pods, quarantine
from rtj.policy.assessment import Assessment, SlowRank, SlowReason, StragglerVerdict
from rtj.policy.decision import Decision
from rtj.policy.observed_state import Members, ObservedState
from rtj.policy.stragglers import reporting, verification
from rtj.policy.stragglers.scorer import thresholds_of
from rtj.text import plural

_MAX_FUTILE_MOVES = 2
_MAX_FUTILE_TESTS = 2
_HORIZON_SECONDS = 3600.0  # the longest that a move's gain is assumed to last
_NODE_RANK_FLAG = re.compile(r"--node[-_]rank[= ]\S+")
_ONLY_TORCHRUN = re.compile(
    rf"(\S*sh -\w*c\s+(cd \S+ &&\s+)?(exec )?)?(\S*python[\d.]* -m |\S*)({names.TORCHRUN_PATTERN}) [^;&|\n`]*"
)
_FASTER = 0.95
ROUNDS_TO_ACT = 2  # an attempt's first round may still carry the last attempt's verdict
_ROUNDS_TO_RELEARN = 5  # until then, a new operator keeps the suspects that are in status
_STAYS_MESSAGE = "It stays: no node can replace it, and the job would be no faster without it."


@dataclass(frozen=True)
class MovePlan:
    """The slow rank to deal with next, and either the move for it or why there is none."""

    slow: SlowRank
    is_suspect: bool  # False if it is just as likely a heavy pipeline stage
    proven: bool
    move: Move | None = None
    obstacle: str = ""  # has no figures, so that the message changes only when the reason does


def advance(observed: ObservedState, decision: Decision, members: Members, has_notice: bool) -> bool:
    """Update `status.stragglers` from the newest assessment, and plan, begin or verify a move.

    Call this on each reconcile in which the ranks train and no stop is under way. If it returns True, a move has begun
    and its incident is recorded: the caller must ask the ranks to save and stop.
    """
    status, policy, assessment = decision.status, observed.job.spec.stragglers, observed.assessment
    state = status.stragglers
    if not policy.is_scoring:
        reset(status)
        status.stragglers = StragglerStatus()
        return False
    has_priority_work = has_notice or _has_other_changes_ahead(observed, status, members)
    if has_priority_work or policy.action is StragglerAction.REPORT:
        cancel_pending_move(status)
    if assessment is None or (assessment.attempt, assessment.thresholds) != (status.attempt, thresholds_of(policy)):
        return False
    reporting.update_scores(state, assessment)
    has_lost_history = assessment.total_rounds < _ROUNDS_TO_RELEARN and not assessment.slow_ranks
    if (
        assessment.rounds < ROUNDS_TO_ACT
        or status.recovery
        or (has_lost_history and (state.suspects or state.workload))
    ):
        return False
    move, proven = state.move, verification.verify_move(decision, assessment)
    if move and proven and move.action is StragglerAction.REPLACE and not reporting.strikes_of(status, move):
        reporting.strike_node(observed, decision, move)
    reporting.update_slow_ranks(decision, assessment, proven)
    if has_priority_work or _has_begun(state.move):
        return False
    return _apply_plan(observed, decision, members, assessment, plan_move(observed, status, members, assessment))


def _has_begun(move: Move | None) -> bool:
    return move is not None and move.before is not None


def prepare_next_attempt(observed: ObservedState, decision: Decision) -> bool:
    """Swap node ranks, or give up a replacement that has no node. Return True if the attempt must wait."""
    status, state = decision.status, decision.status.stragglers
    cancel_pending_move(status)
    move = state.move
    if move and move.swap:
        status.scheduling.relabel, move.swap = [*status.scheduling.relabel, *move.swap], []
        return True
    is_replacing = move and move.action is StragglerAction.REPLACE and move.attempt == status.attempt
    if move and is_replacing and not _has_placed_enough(observed, status, move):
        reporting.remove_strikes(status, move)  # or the job would wait for a node while a slow one stands idle
        reporting.amend_incident(
            status, Action.RESTART, "A pod was lost meanwhile, so the slow node may be used again."
        )
        state.move = None
    return decision.suspend_job


def request_suspension(observed: ObservedState, decision: Decision) -> None:
    """Ask for `spec.suspend` once a Stop move has begun, so that users resume the job as they would any other."""
    state, spec = decision.status.stragglers, observed.job.spec
    if state.move and state.move.before and state.move.action is StragglerAction.STOP:
        decision.suspend_job = not spec.suspend and spec.stragglers.action is StragglerAction.STOP
        if not decision.suspend_job:
            state.move = None


def cancel_pending_move(status: JobStatus) -> None:
    """Cancel a move that has not begun, and say so in its incident."""
    if status.stragglers.move and not status.stragglers.move.before:
        status.stragglers.move = None
        reporting.amend_incident(status, Action.REPORT, "The move was cancelled.")


def adjust_to_size(status: JobStatus, size: int) -> None:
    """Call this as an attempt of `size` pods begins. A new size resets the state, unless the move planned it."""
    state, move = status.stragglers, status.stragglers.move
    is_moving = move is not None and move.attempt == status.attempt
    if move and move.scale_down and is_moving and move.scale_down.size == size:
        state.cleared_node_ranks = []
    elif move and move.scale_down and not is_moving and move.scale_down.from_size == size:
        move.scale_down = None  # the job has grown back already, so verify it as a replacement
    elif status.current and status.current.size != size:
        futile_moves = state.futile_moves if status.current.wanted else 0  # growing back may undo a futile scale-down
        reset(status)
        state.futile_moves = futile_moves
    elif move and is_moving:
        move.scale_down = None  # a replacement became ready after all


def reset(status: JobStatus) -> None:
    """Forget the move and what earlier ones showed. Call this when the pods, the size or the program change.

    The move can't be verified any more, so its quarantine is lifted, unless the job would grow back onto the node.
    """
    cancel_pending_move(status)
    state = status.stragglers
    for strike in reporting.strikes_of(status, state.move) if state.move and not state.move.scale_down else ():
        strike.quarantined_until = None
    state.move, state.futile_moves, state.cleared_node_ranks = None, 0, []


def _has_other_changes_ahead(observed: ObservedState, status: JobStatus, members: Members) -> bool:
    leaving = quarantine.nodes_to_leave(observed, status)
    return len(members) not in observed.job.spec.sizes or any(pod.node in leaving for pod in members if pod)


def _has_placed_enough(observed: ObservedState, status: JobStatus, move: Move) -> bool:
    assert status.current
    spec, placed = observed.job.spec, sum(bool(pod and pod.node) for pod in pods.usable_pods(observed, status))
    return spec.size_for(placed) >= max(
        1, spec.size_for(move.scale_down.size if move.scale_down else status.current.size)
    )


def _apply_plan(
    observed: ObservedState, decision: Decision, members: Members, assessment: Assessment, plan: MovePlan | None
) -> bool:
    """Record and begin the plan's move, or report why there is none. Return whether a move has begun."""
    status, state = decision.status, decision.status.stragglers
    if state.move and not (plan and plan.move and _is_same_move(plan.move, state.move)):
        cancel_pending_move(status)
    message = move = None
    if plan and plan.move:
        if state.move is None:
            _record_move(observed, decision, plan, plan.move)
        move = state.move
        message = _begin_if_possible(observed, decision, members, assessment, plan)
    elif plan and plan.is_suspect:
        message = f"It is only reported: {plan.obstacle}."
        if message != state.message or not reporting.is_reported(status, plan.slow):
            reporting.record_incident(observed, decision, plan.slow, plan.proven, Action.REPORT, message)
    elif assessment.unreliable_reason:
        message = f"No slow rank can be named: {assessment.unreliable_reason}."
        if message != state.message:
            decision.warn("StragglersUnseen", message)
    state.message = message
    return _has_begun(move)


def _is_same_move(move: Move, other: Move) -> bool:
    return (move.node, move.action, move.proven) == (other.node, other.action, other.proven)


def _record_move(observed: ObservedState, decision: Decision, plan: MovePlan, move: Move) -> None:
    """Make `move` pending and record its incident. If no save has been timed yet, ask for one to learn its cost."""
    status = decision.status
    assert status.live
    status.stragglers.move = move
    if not _save_is_measured(observed, status):
        status.live.advised_saves += 1
    if move.partner is not None:
        intent = f"Node ranks {move.node_rank} and {move.partner} swap pods, to see if the slowness follows the rank."
    elif move.action is StragglerAction.REPLACE:
        test = "" if move.proven else ", to see if the slowness follows the rank"
        intent = f"It moves to another node once a pod is warm there{test}."
    else:
        intent = f"The job saves and {'is suspended' if move.action is StragglerAction.STOP else 'restarts'}."
    reporting.record_incident(observed, decision, plan.slow, plan.proven, Action(move.action.value), intent)


def _begin_if_possible(
    observed: ObservedState, decision: Decision, members: Members, assessment: Assessment, plan: MovePlan
) -> str | None:
    """Begin the move if its pods are ready. Return a message if the job must stay on the slow node."""
    status, move = decision.status, decision.status.stragglers.move
    assert move
    if not _save_is_measured(observed, status):
        return None
    warm = pods.next_members(observed, status, pods.usable_pods(observed, status))
    if len(warm) < len(members):
        if not _can_scale_down(observed, move, len(warm)):
            return None
        move.scale_down = _scale_down_if_faster(observed, status, assessment, move, len(warm))
        if move.scale_down is None:
            return _STAYS_MESSAGE if status.waiting else None
        reason = "No node is free, and" if status.waiting else "Until then,"
        reporting.amend_incident(status, Action.REPLACE, f"{reason} the job is faster on {plural(len(warm), 'pod')}.")
    _begin_move(observed, decision, members, assessment, plan)
    return None


def _begin_move(
    observed: ObservedState, decision: Decision, members: Members, assessment: Assessment, plan: MovePlan
) -> None:
    status, move = decision.status, decision.status.stragglers.move
    assert move
    move.before = verification.baseline(assessment, plan.slow)
    if move.partner is not None:
        trades = ((members[move.node_rank], move.partner), (members[move.partner], move.node_rank))
        move.swap = [PodRank(pod=pod.name, node_rank=node_rank) for pod, node_rank in trades if pod]
    if incident := reporting.incident_of_move(status):
        incident.step_seconds_before = move.before.step_seconds
    # A node is usually quarantined only once leaving it has helped, since a rank whose work has grown looks the same.
    # A job that scales down can't wait for that, as it would grow back onto the node. A Stop is never verified.
    if move.proven and (move.scale_down or move.action is StragglerAction.STOP):
        reporting.strike_node(observed, decision, move)
    request_suspension(observed, decision)


def _save_is_measured(observed: ObservedState, status: JobStatus) -> bool:
    return any(each.save_seconds is not None for each in observed.progresses(status.attempt))


def plan_move(observed: ObservedState, status: JobStatus, members: Members, assessment: Assessment) -> MovePlan | None:
    """Choose the move for the next slow rank, if one is possible and worth its cost."""
    state, spec = status.stragglers, observed.job.spec
    if (slow := next_candidate(state, assessment)) is None:
        return None
    is_suspect = any(each.node == slow.node for each in state.suspects)
    proven = any(each.node == slow.node and each.proven for each in state.suspects)
    if obstacle := _obstacle(observed, status, assessment, slow, proven):
        return MovePlan(slow, is_suspect, proven, obstacle=obstacle)

    action, node_rank, partner = spec.stragglers.action, assessment.node_ranks[slow.rank], None
    if not proven and can_swap(spec, status.reaches_torchrun):
        nodes = {pod.node_rank: pod.node for pod in members if pod and pod.node}
        partner = swap_partner(node_rank, nodes, assessment.verdict)
    if partner is not None:
        action = StragglerAction.RESTART
    elif not proven and (action is StragglerAction.STOP or (action is StragglerAction.RESTART and not is_suspect)):
        return MovePlan(slow, is_suspect, proven, obstacle="no swap of ranks can test its node")
    elif action is StragglerAction.REPLACE and spec.has_node_name:
        return MovePlan(slow, is_suspect, proven, obstacle="nodeName pins its pods to their node")
    elif action is StragglerAction.REPLACE and status.scheduling.queue_group:
        return MovePlan(slow, is_suspect, proven, obstacle="its Kueue pod group has no room to warm a replacement")
    move = Move(
        rank=slow.rank,
        node=slow.node,
        section=slow.section,
        action=action,
        node_rank=node_rank,
        proven=proven,
        attempt=status.attempt,
        partner=partner,
    )
    return MovePlan(slow, is_suspect, proven, move)


def next_candidate(state: StragglerStatus, assessment: Assessment) -> SlowRank | None:
    """Return the slow rank to deal with: the current move's, a proven node's, a suspect, or one to test."""
    suspects = {each.node: each.proven for each in state.suspects}
    candidates = [
        slow
        for slow in assessment.slow_ranks
        if (slow.node in suspects and slow.reason.may_be_node)
        or (
            slow.reason is SlowReason.STAGE_OR_NODE and assessment.node_ranks[slow.rank] not in state.cleared_node_ranks
        )
    ]
    moving, named = state.move.node if state.move else None, {each.rank for each in state.suspects}
    return min(
        candidates,
        key=lambda slow: (slow.node != moving, not suspects.get(slow.node), slow.rank not in named),
        default=None,
    )


def _obstacle(observed: ObservedState, status: JobStatus, assessment: Assessment, slow: SlowRank, proven: bool) -> str:
    state, progresses = status.stragglers, observed.progresses(status.attempt)
    if observed.job.spec.stragglers.action is StragglerAction.REPORT:
        return "stragglers.action is Report"
    if not progresses or not all(each.saves_on_stop for each in progresses):
        return "the job can't save on request"
    if reason := reason_to_give_up(state, proven):
        return reason
    gain = seconds_saved_per_step(assessment, slow.node) * _steps_ahead(observed, status, assessment.step_seconds)
    if gain <= (1 if proven else 2) * _move_cost_seconds(observed, status):
        return "a move would cost more time than it can gain"
    return ""


def reason_to_give_up(state: StragglerStatus, proven: bool) -> str:
    """Return why no more moves are tried, or an empty string."""
    if state.futile_moves >= _MAX_FUTILE_MOVES:
        return "two moves in a row have not helped"
    if not proven and len(state.cleared_node_ranks) >= _MAX_FUTILE_TESTS:
        return "two tests of other nodes have found only uneven work"
    return ""


def seconds_saved_per_step(assessment: Assessment, node: str) -> float:
    """Return how much shorter a step would be if `node` were as fast as the slowest healthy rank."""
    compute = assessment.compute_seconds
    own = {slow.rank for slow in assessment.slow_ranks if slow.node == node}
    unhealthy = own | {slow.rank for slow in assessment.verdict.suspects}
    healthy = max((seconds for rank, seconds in compute.items() if rank not in unhealthy), default=math.inf)
    return max(0.0, max(compute[rank] for rank in own) - healthy)


def _steps_ahead(observed: ObservedState, status: JobStatus, step_seconds: float) -> float:
    """Return the number of steps that a move would speed up."""
    ends = [each.last_step for each in observed.progresses(status.attempt) if each.last_step is not None]
    in_horizon = _HORIZON_SECONDS / step_seconds if step_seconds > 0 else 0.0
    return max(0.0, min([in_horizon, *(end - (status.step or 0) for end in ends)]))


def _move_cost_seconds(observed: ObservedState, status: JobStatus) -> float:
    """Return the time of a save, plus what this attempt took from its start to the end of its first step."""
    runs = [(run.started_at, run.progress) for run in observed.runs(status.attempt) if run.progress and run.started_at]
    start = max((progress.first.time - started for started, progress in runs if progress.first), default=0.0)
    return start + max((progress.save_seconds or 0.0 for _, progress in runs), default=0.0)


def can_swap(spec: JobSpec, reaches_torchrun: bool) -> bool:
    """Whether the job's pods can exchange node ranks without being recreated.

    They can't if the template reads the node rank's label. Nor can they if the command does more than call torchrun:
    it waits in that call across attempts, and may have used its first node rank, say to download data.
    """
    if names.NODE_RANK_LABEL in json.dumps(spec.template):
        return False
    if not reaches_torchrun:
        return True
    words = [*spec.trainer["command"], *(spec.trainer.get("args") or [])]
    line = _NODE_RANK_FLAG.sub("", " ".join(words).replace("\\\n", " ")).strip()
    values = [str(each.get("value")) for each in spec.trainer.get("env") or []]
    return bool(_ONLY_TORCHRUN.fullmatch(line)) and not any("RANK" in text for text in (line, *values))


def swap_partner(node_rank: int, nodes: Mapping[int, str], verdict: StragglerVerdict) -> int | None:
    """Return the nearest node rank whose node has no slow rank.

    Nearness keeps the rank order close to the network's. Node rank 0 is the last choice, since users read its log.
    """
    slow_nodes = {slow.node for slow in verdict.suspects + verdict.workload}
    healthy = [other for other, node in nodes.items() if node not in slow_nodes]
    return min(healthy, key=lambda other: (other == 0, abs(other - node_rank)), default=None)


def _can_scale_down(observed: ObservedState, move: Move, size: int) -> bool:
    """A quarantine must be possible, since nothing else keeps the job from growing back onto the node."""
    return size > 0 and move.proven and move.action is StragglerAction.REPLACE and quarantine.is_possible(observed)


def _scale_down_if_faster(
    observed: ObservedState, status: JobStatus, assessment: Assessment, move: Move, size: int
) -> ScaleDown | None:
    """Plan to go on with `size` pods, if that pays. Samples a second are assumed proportional to healthy pods."""
    assert status.live
    share, now = size / status.live.size, assessment.step_seconds
    then = (now - seconds_saved_per_step(assessment, move.node)) / share  # for as many samples as a step has now
    if then >= _FASTER * now:
        return None
    steps = _steps_ahead(observed, status, now)
    if status.waiting is None:
        steps = min(steps, _seconds_until_replaced(observed, status) / now)
    if (now - then) * steps <= _move_cost_seconds(observed, status):
        return None
    has_constant_batch = any(progress.constant_batch for progress in observed.progresses(status.attempt))
    even = round(now if has_constant_batch else now * share, 6)
    return ScaleDown(size=size, from_size=status.live.size, even_step_seconds=even)


def _seconds_until_replaced(observed: ObservedState, status: JobStatus) -> float:
    """Estimate when the replacement is warm. A pod that is overdue is assumed to need that long again."""
    incident = reporting.incident_of_move(status)
    waited = observed.now - incident.time if incident else 0.0
    return abs((status.scheduling.warm_up_seconds or 0.0) - waited)
