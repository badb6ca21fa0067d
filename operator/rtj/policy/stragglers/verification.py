"""What a move has shown, once the ranks have trained for a while after it."""

import math
from statistics import median_low

from rtj.api.status import Cause
from rtj.api.stragglers import Baseline, Move, ScaleDown, StragglerAction
from rtj.policy.assessment import Assessment, SlowRank, SlowReason
from rtj.policy.decision import Decision
from rtj.policy.stragglers import reporting

_ROUNDS_TO_REVIEW = 3
_ROUNDS_FOR_A_TEST = 8  # in a noisy job the judge takes longer to name a rank again
_FASTER = 0.95


def baseline(assessment: Assessment, slow: SlowRank) -> Baseline:
    lag = _lag(assessment, slow.rank)
    score = slow.individual if slow.reason.is_change else slow.relative
    cured = lag * math.sqrt(min(1.0, max(score, 1 / lag)))
    return Baseline(step_seconds=round(assessment.step_seconds, 6), cured_lag=round(cured, 3))


def verify_move(decision: Decision, assessment: Assessment) -> str | None:
    """Return the node that a test has just proven slow, if any."""
    status, move = decision.status, decision.status.stragglers.move
    if move is None or move.before is None or status.attempt == move.attempt:
        return None
    if not move.drop and _stayed_with_node(move, assessment):
        _close(decision, assessment, Cause.NODE, "SlownessStayed", f"The slowness stayed with {move.node}.")
        return move.node
    if assessment.rounds < _ROUNDS_TO_REVIEW:
        return None
    if move.drop:
        _review_drop(decision, assessment, move, move.drop)
        return None
    slow = next((each for each in assessment.slow_ranks if each.rank == move.rank), None)
    is_named = slow is not None and (slow.reason is SlowReason.FOLLOWS_RANK or slow.reason.may_be_node)
    if slow and is_named and slow.node != move.node:
        _blame_the_work(decision, assessment, move)
        return None
    is_cured = not is_named and _has_helped(assessment, move, move.before)
    if assessment.rounds < _ROUNDS_FOR_A_TEST and not (is_named or (move.proven and is_cured)):
        return None
    if not is_cured:
        status.stragglers.futile_moves += 1
        outcome = f"The move did not help.{_acquit(decision, move)}"
        _close(decision, assessment, Cause.UNKNOWN, "MoveDidNotHelp", outcome)
        return None
    status.stragglers.futile_moves = 0
    is_replaced = move.action is StragglerAction.REPLACE
    cause = Cause.NODE if is_replaced else Cause.UNKNOWN  # a restart that cures it points to the process
    _close(decision, assessment, cause, "SpeedRestored", f"Rank {move.rank} is no longer slow.")
    return move.node if is_replaced else None


def _stayed_with_node(move: Move, assessment: Assessment) -> bool:
    """Say whether the ranks that were healthy elsewhere are slow on the node, and not merely heavy as well."""
    is_relieved = all(slow.rank != move.rank for slow in assessment.slow_ranks)
    return any(
        slow.reason.is_change or (slow.reason.may_be_node and is_relieved)
        for slow in assessment.slow_ranks
        if slow.node == move.node and assessment.node_ranks[slow.rank] == move.partner
    )


def _review_drop(decision: Decision, assessment: Assessment, move: Move, drop: ScaleDown) -> None:
    """Ranks have other numbers now, so only the job's speed tells."""
    state = decision.status.stragglers
    if assessment.step_seconds < drop.even_step_seconds:
        state.futile_moves = 0
        _close(decision, assessment, Cause.NODE, "SpeedRestored", f"The job is faster without {move.node}.")
    else:
        state.futile_moves += 1
        outcome = f"The job is no faster without {move.node}.{_acquit(decision, move)}"
        _close(decision, assessment, Cause.UNKNOWN, "MoveDidNotHelp", outcome)


def _has_helped(assessment: Assessment, move: Move, before: Baseline) -> bool:
    is_faster = assessment.step_seconds < _FASTER * before.step_seconds
    is_held_up_by_another = any(slow.node != move.node for slow in assessment.verdict.suspects)
    return _lag(assessment, move.rank) < before.cured_lag and (is_faster or is_held_up_by_another)


def _lag(assessment: Assessment, rank: int) -> float:
    compute = assessment.compute_seconds
    typical = median_low(compute.values()) if compute else 0.0
    return compute[rank] / typical if typical > 0 and compute.get(rank, 0.0) > 0 else 1.0


def _blame_the_work(decision: Decision, assessment: Assessment, move: Move) -> None:
    state = decision.status.stragglers
    state.cleared_node_ranks.append(move.node_rank)
    state.futile_moves += move.partner is None
    outcome = f"The slowness followed rank {move.rank} to another node, so it is the workload's."
    _close(decision, assessment, Cause.WORKLOAD, "SlownessFollowed", outcome + _acquit(decision, move))


def _acquit(decision: Decision, move: Move) -> str:
    return f" The quarantine of {move.node} is lifted." if reporting.remove_strikes(decision.status, move) else ""


def _close(decision: Decision, assessment: Assessment, cause: Cause, reason: str, outcome: str) -> None:
    status, move = decision.status, decision.status.stragglers.move
    assert move and move.before
    status.stragglers.move = None
    outcome += f" A step took {move.before.step_seconds:.3g} s before, and takes {assessment.step_seconds:.3g} s."
    if incident := reporting.incident_of_move(status):
        incident.step_seconds_after = round(assessment.step_seconds, 6)
        incident.cause, incident.node = cause, move.node if cause is Cause.NODE else None
        incident.message += f" {outcome}"
    (decision.warn if reason == "MoveDidNotHelp" else decision.emit)(reason, outcome)
