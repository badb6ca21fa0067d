"""Going on smaller, until a slow node is replaced."""

from rtj.api.status import JobStatus
from rtj.api.stragglers import Drop, Move, Response
from rtj.policy import quarantine
from rtj.policy.situation import Situation
from rtj.policy.stragglers import plans, records
from rtj.policy.stragglers.assessment import Assessment

_FASTER = 0.95


def is_an_option(situation: Situation, move: Move, size: int) -> bool:
    """Only a quarantine keeps the job from growing back onto the node."""
    return size > 0 and move.proven and move.action is Response.REPLACE and quarantine.is_possible(situation)


def if_faster(situation: Situation, status: JobStatus, assessment: Assessment, move: Move, size: int) -> Drop | None:
    """Speed is samples a second, and is taken to follow the number of healthy pods."""
    assert status.live
    share, now = size / status.live.size, assessment.step_seconds
    then = (now - plans.seconds_saved_per_step(assessment, move.node)) / share  # for the samples of today's step
    if then >= _FASTER * now:
        return None
    steps = plans.steps_ahead(situation, status, now)
    if status.waiting is None:
        steps = min(steps, _seconds_until_replaced(situation, status) / now)
    if (now - then) * steps <= plans.cost_seconds(situation, status):
        return None
    keeps_its_batch = any(progress.constant_batch for progress in situation.progresses(status.attempt))
    even = round(now if keeps_its_batch else now * share, 6)
    return Drop(size=size, from_size=status.live.size, even_step_seconds=even)


def _seconds_until_replaced(situation: Situation, status: JobStatus) -> float:
    """A pod that is overdue is taken to need as long again."""
    incident = records.incident_of_move(status)
    waited = situation.now - incident.time if incident else 0.0
    return abs((status.staffing.warm_up_seconds or 0.0) - waited)
