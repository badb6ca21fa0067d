"""Carries out a plan: one move at a time, after a save, and only when nothing more urgent is going on."""

from collections.abc import Sequence

from rtj.api.staffing import PodRank
from rtj.api.status import Action, JobStatus
from rtj.api.stragglers import Move, Response, Stragglers
from rtj.policy import lineups, quarantine, staffing, stopping
from rtj.policy.decision import Decision
from rtj.policy.members import Members
from rtj.policy.notices import Notice
from rtj.policy.situation import Situation
from rtj.policy.stragglers import drops, naming, plans, records, reviews
from rtj.policy.stragglers.assessment import Assessment
from rtj.policy.stragglers.panel import thresholds_of
from rtj.policy.stragglers.plans import Plan

ROUNDS_TO_ACT = 2  # an attempt's first round may still carry the last attempt's verdict
_ROUNDS_TO_FORGET = 5  # a judge that has just begun knows of no slow rank
_STAYS = "It stays: no node can replace it, and the job would be no faster without it."


def watch(situation: Situation, decision: Decision, members: Members, notices: Sequence[Notice]) -> None:
    """Call this while the ranks train."""
    status, policy, assessment = decision.status, situation.job.spec.stragglers, situation.assessment
    state = status.stragglers
    if not policy.is_scoring:
        forget(status)
        status.stragglers = Stragglers()
        return
    is_busy = bool(notices) or _has_other_changes_ahead(situation, status, members)
    if is_busy or policy.action is Response.REPORT:
        call_off(status)
    if assessment is None or (assessment.attempt, assessment.thresholds) != (status.attempt, thresholds_of(policy)):
        return
    naming.show_scores(state, assessment)
    is_new_judge = assessment.rounds_known < _ROUNDS_TO_FORGET and not assessment.slow_ranks
    if assessment.rounds < ROUNDS_TO_ACT or status.recovery or (is_new_judge and (state.suspects or state.workload)):
        return
    move, proven = state.move, reviews.review(decision, assessment)
    if move and proven and move.action is Response.REPLACE and not records.strikes_of(status, move):
        records.strike(situation, decision, move)
    naming.name_slow_ranks(decision, assessment, proven)
    if not is_busy and not (state.move and state.move.before):
        _follow(situation, decision, members, assessment, plans.plan(situation, status, members, assessment))


def between_attempts(situation: Situation, decision: Decision) -> bool:
    """Say whether the next attempt must wait for another pass."""
    status, state = decision.status, decision.status.stragglers
    call_off(status)
    move = state.move
    if move and move.swap:
        status.staffing.relabel, move.swap = [*status.staffing.relabel, *move.swap], []
        return True
    is_replacing = move and move.action is Response.REPLACE and move.attempt == status.attempt
    if move and is_replacing and not _has_placed_enough(situation, status, move):
        records.acquit(status, move)  # or the job would wait for a node while a slow one stands idle
        records.amend(status, Action.RESTART, "A pod was lost meanwhile, so the slow node may be used again.")
        state.move = None
    return decision.suspend_job


def ask_to_suspend(situation: Situation, decision: Decision) -> None:
    """Stop sets `spec.suspend`, so that users resume the job as they would any other."""
    state, spec = decision.status.stragglers, situation.job.spec
    if state.move and state.move.before and state.move.action is Response.STOP:
        decision.suspend_job = not spec.suspend and spec.stragglers.action is Response.STOP
        if not decision.suspend_job:
            state.move = None


def call_off(status: JobStatus) -> None:
    """Drop a move that has not begun."""
    if status.stragglers.move and not status.stragglers.move.before:
        status.stragglers.move = None
        records.amend(status, Action.REPORT, "That was called off.")


def follow_size(status: JobStatus, size: int) -> None:
    """Call this as an attempt begins."""
    state, move = status.stragglers, status.stragglers.move
    is_moving = move is not None and move.attempt == status.attempt
    if move and move.drop and is_moving and move.drop.size == size:
        state.cleared_node_ranks = []
    elif move and move.drop and not is_moving and move.drop.from_size == size:
        move.drop = None  # the job is whole again before the review, which is now that of a replacement
    elif status.current and status.current.size != size:
        futile_moves = state.futile_moves if status.current.wanted else 0  # growing back may undo a futile drop
        forget(status)
        state.futile_moves = futile_moves
    elif move and is_moving:
        move.drop = None  # a replacement has turned up after all


def forget(status: JobStatus) -> None:
    """For other pods, another size or another program.

    A move that can't be checked leaves no quarantine, unless the job would only grow back onto the node.
    """
    call_off(status)
    state = status.stragglers
    for strike in records.strikes_of(status, state.move) if state.move and not state.move.drop else ():
        strike.quarantined_until = None
    state.move, state.futile_moves, state.cleared_node_ranks = None, 0, []


def _has_other_changes_ahead(situation: Situation, status: JobStatus, members: Members) -> bool:
    leaving = quarantine.to_leave(situation, status)
    return len(members) not in situation.job.spec.sizes or any(pod.node in leaving for pod in members if pod)


def _has_placed_enough(situation: Situation, status: JobStatus, move: Move) -> bool:
    assert status.current
    spec, placed = situation.job.spec, sum(bool(pod and pod.node) for pod in staffing.roster_of(situation, status))
    return spec.size_for(placed) >= max(1, spec.size_for(move.drop.size if move.drop else status.current.size))


def _follow(
    situation: Situation, decision: Decision, members: Members, assessment: Assessment, plan: Plan | None
) -> None:
    status, state = decision.status, decision.status.stragglers
    if state.move and not (plan and plan.move and _is_same(plan.move, state.move)):
        call_off(status)
    message = None
    if plan and plan.move:
        if state.move is None:
            _prepare(situation, decision, plan, plan.move)
        message = _begin_if_possible(situation, decision, members, assessment, plan)
    elif plan and plan.is_suspect:
        message = f"It is only reported: {plan.obstacle}."
        if message != state.message or not records.is_reported(status, plan.slow):
            records.record(situation, decision, plan.slow, plan.proven, Action.REPORT, message)
    elif assessment.blind:
        message = f"No slow rank can be named: {assessment.blind}."
        if message != state.message:
            decision.warn("StragglersUnseen", message)
    state.message = message


def _is_same(move: Move, other: Move) -> bool:
    return (move.node, move.action, move.proven) == (other.node, other.action, other.proven)


def _prepare(situation: Situation, decision: Decision, plan: Plan, move: Move) -> None:
    status = decision.status
    assert status.live
    status.stragglers.move = move
    if not _save_is_measured(situation, status):
        status.live.advised_saves += 1
    if move.partner is not None:
        intent = f"Node ranks {move.node_rank} and {move.partner} swap pods, to see if the slowness follows the rank."
    elif move.action is Response.REPLACE:
        test = "" if move.proven else ", to see if the slowness follows the rank"
        intent = f"It moves to another node once a pod is warm there{test}."
    else:
        intent = f"The job saves and {'is suspended' if move.action is Response.STOP else 'restarts'}."
    records.record(situation, decision, plan.slow, plan.proven, Action(move.action.value), intent)


def _begin_if_possible(
    situation: Situation, decision: Decision, members: Members, assessment: Assessment, plan: Plan
) -> str | None:
    """Return why the job stays on a node that nothing can replace, if it does."""
    status, move = decision.status, decision.status.stragglers.move
    assert move
    if not _save_is_measured(situation, status):
        return None
    warm = lineups.of_warm_pods(situation, status, staffing.roster_of(situation, status))
    if len(warm) < len(members):
        if not drops.is_an_option(situation, move, len(warm)):
            return None
        move.drop = drops.if_faster(situation, status, assessment, move, len(warm))
        if move.drop is None:
            return _STAYS if status.waiting else None
        reason = "There is none, and" if status.waiting else "Until then,"
        records.amend(status, Action.REPLACE, f"{reason} {len(warm)} pod(s) are faster without it.")
    _begin(situation, decision, members, assessment, plan)
    return None


def _begin(situation: Situation, decision: Decision, members: Members, assessment: Assessment, plan: Plan) -> None:
    status, move, live = decision.status, decision.status.stragglers.move, decision.status.live
    assert move and live
    move.before = reviews.baseline(assessment, plan.slow)
    if move.partner is not None:
        trades = ((members[move.node_rank], move.partner), (members[move.partner], move.node_rank))
        move.swap = [PodRank(pod=pod.name, node_rank=node_rank) for pod, node_rank in trades if pod]
    stopping.begin(situation, decision, live, None)
    assert live.stop
    live.stop.incident = True  # still the newest: any other would have called the move off
    status.incidents[-1].step_seconds_before = move.before.step_seconds
    # A rank whose work has grown looks the same, so a node is quarantined only once leaving it has helped.
    # A job that shrinks can't wait for that: it would grow back onto the node.
    if move.proven and (move.drop or move.action is Response.STOP):
        records.strike(situation, decision, move)
    ask_to_suspend(situation, decision)


def _save_is_measured(situation: Situation, status: JobStatus) -> bool:
    return any(each.save_seconds is not None for each in situation.progresses(status.attempt))
