"""Checks what a move has shown, once the ranks have trained for a few rounds after it.

A rank whose own work has grown looks just like a slow node, and only a move tells them apart. So a node is blamed here,
if leaving it helped or the slowness stayed with it in a swap. Otherwise its strike is removed, and the move counts
towards giving up.
"""

import math
from statistics import median_low

from rtj.api.status import Cause
from rtj.api.stragglers import Baseline, Move, ScaleDown, StragglerAction
from rtj.policy.assessment import Assessment, SlowRank, SlowReason
from rtj.policy.decision import Decision
from rtj.policy.stragglers import reporting

_ROUNDS_TO_VERIFY = 3
_ROUNDS_FOR_A_TEST = 8  # in a noisy job the detector takes longer to name a rank again
_FASTER = 0.95


def baseline(assessment: Assessment, slow: SlowRank) -> Baseline:
    """Return the figures from before a move, with which `verify_move` will compare."""
    lag = _lag(assessment, slow.rank)
    score = slow.individual if slow.reason.is_change else slow.relative
    cured = lag * math.sqrt(min(1.0, max(score, 1 / lag)))
    return Baseline(step_seconds=round(assessment.step_seconds, 6), cured_lag=round(cured, 3))


def verify_move(decision: Decision, assessment: Assessment) -> str | None:
    """End the move if its result is known, and complete its incident. Return the node that it proved slow."""
    status, move = decision.status, decision.status.stragglers.move
    if move is None or move.before is None or status.attempt == move.attempt:
        return None
    if not move.scale_down and _stayed_with_node(move, assessment):
        _finish_move(decision, assessment, Cause.NODE, "SlownessStayed", f"The slowness stayed with {move.node}.")
        return move.node
    if assessment.rounds < _ROUNDS_TO_VERIFY:
        return None
    if move.scale_down:
        _verify_scale_down(decision, assessment, move, move.scale_down)
        return None
    slow = next((each for each in assessment.slow_ranks if each.rank == move.rank), None)
    is_named = slow is not None and (slow.reason is SlowReason.FOLLOWS_RANK or slow.reason.may_be_node)
    if slow and is_named and slow.node != move.node:
        _blame_workload(decision, assessment, move)
        return None
    is_cured = not is_named and _has_helped(assessment, move, move.before)
    if assessment.rounds < _ROUNDS_FOR_A_TEST and not (is_named or (move.proven and is_cured)):
        return None
    if not is_cured:
        status.stragglers.futile_moves += 1
        outcome = f"The move did not help.{_lift_quarantine(decision, move)}"
        _finish_move(decision, assessment, Cause.UNKNOWN, "MoveDidNotHelp", outcome)
        return None
    status.stragglers.futile_moves = 0
    is_replaced = move.action is StragglerAction.REPLACE
    cause = Cause.NODE if is_replaced else Cause.UNKNOWN  # if a restart cured it, the process was the cause
    _finish_move(decision, assessment, cause, "SpeedRestored", f"Rank {move.rank} is no longer slow.")
    return move.node if is_replaced else None


def _stayed_with_node(move: Move, assessment: Assessment) -> bool:
    """Whether the ranks that were swapped onto the node got slow there, rather than having heavy work too."""
    is_relieved = all(slow.rank != move.rank for slow in assessment.slow_ranks)
    return any(
        slow.reason.is_change or (slow.reason.may_be_node and is_relieved)
        for slow in assessment.slow_ranks
        if slow.node == move.node and assessment.node_ranks[slow.rank] == move.partner
    )


def _verify_scale_down(decision: Decision, assessment: Assessment, move: Move, scale_down: ScaleDown) -> None:
    """Compare only the job's speed, since the ranks have been renumbered."""
    state = decision.status.stragglers
    if assessment.step_seconds < scale_down.even_step_seconds:
        state.futile_moves = 0
        _finish_move(decision, assessment, Cause.NODE, "SpeedRestored", f"The job is faster without {move.node}.")
    else:
        state.futile_moves += 1
        outcome = f"The job is no faster without {move.node}.{_lift_quarantine(decision, move)}"
        _finish_move(decision, assessment, Cause.UNKNOWN, "MoveDidNotHelp", outcome)


def _has_helped(assessment: Assessment, move: Move, before: Baseline) -> bool:
    is_faster = assessment.step_seconds < _FASTER * before.step_seconds
    is_held_up_by_another = any(slow.node != move.node for slow in assessment.verdict.suspects)
    return _lag(assessment, move.rank) < before.cured_lag and (is_faster or is_held_up_by_another)


def _lag(assessment: Assessment, rank: int) -> float:
    """Return the rank's compute time over the typical rank's."""
    compute = assessment.compute_seconds
    typical = median_low(compute.values()) if compute else 0.0
    return compute[rank] / typical if typical > 0 and compute.get(rank, 0.0) > 0 else 1.0


def _blame_workload(decision: Decision, assessment: Assessment, move: Move) -> None:
    state = decision.status.stragglers
    state.cleared_node_ranks.append(move.node_rank)
    state.futile_moves += move.partner is None
    outcome = f"The slowness followed rank {move.rank} to another node, so it is the workload's."
    _finish_move(decision, assessment, Cause.WORKLOAD, "SlownessFollowed", outcome + _lift_quarantine(decision, move))


def _lift_quarantine(decision: Decision, move: Move) -> str:
    """Remove the node's strikes. Return a sentence for the incident if it was quarantined."""
    return f" The quarantine of {move.node} is lifted." if reporting.remove_strikes(decision.status, move) else ""


def _finish_move(decision: Decision, assessment: Assessment, cause: Cause, reason: str, outcome: str) -> None:
    status, move = decision.status, decision.status.stragglers.move
    assert move and move.before
    status.stragglers.move = None
    outcome += f" A step took {move.before.step_seconds:.3g} s before, and takes {assessment.step_seconds:.3g} s."
    if incident := reporting.incident_of_move(status):
        incident.step_seconds_after = round(assessment.step_seconds, 6)
        incident.cause, incident.node = cause, move.node if cause is Cause.NODE else None
        incident.message += f" {outcome}"
    (decision.warn if reason == "MoveDidNotHelp" else decision.emit)(reason, outcome)
