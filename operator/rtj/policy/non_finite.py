"""Weights that are no longer finite. Hardware may be to blame, so the job goes back once."""

from rtj.api.status import Action, Cause, IncidentKind, JobStatus
from rtj.policy.fault import Defeat, Fault
from rtj.policy.situation import Situation


def judge(situation: Situation, status: JobStatus) -> Fault | None:
    """Return the fault if the ranks report one, and remember the first."""
    steps = [run.progress.non_finite_step for run in situation.runs(status.attempt) if run.progress]
    if (step := min((each for each in steps if each is not None), default=None)) is None:
        return None
    budget, message = status.budget, f"The weights were no longer finite by step {step}."
    if budget.non_finite_step is None or _is_long_past(situation, status):
        budget.non_finite_step, budget.non_finite_time = step, situation.now
        message += " Hardware may be to blame, so training goes back once, to finite ones."
        return Fault(IncidentKind.CRASH, message, Action.RESTART, cause=Cause.UNKNOWN, excused=True)
    kept = f"The checkpoint of step {status.checkpoint_step} is kept." if status.checkpoint_step else "None were saved."
    again = f"Training had already gone back once, from step {budget.non_finite_step}."
    defeat = Defeat("NonFiniteWeights", f"{message} {again} {kept}")
    return Fault(IncidentKind.CRASH, message, Action.FAIL, cause=Cause.CODE, defeat=defeat)


def _is_long_past(situation: Situation, status: JobStatus) -> bool:
    budget, seconds = status.budget, situation.job.spec.run_policy.backoff_reset_seconds
    has_saved_since = (status.checkpoint_step or 0) > (budget.non_finite_step or 0)
    return has_saved_since and situation.now >= (budget.non_finite_time or 0) + seconds
