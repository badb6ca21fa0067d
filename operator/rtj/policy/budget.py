"""What a fault costs the job: a retry, a wait, its life, or nothing. `spec.runPolicy` has the rules."""

import re

from rtj.api import names
from rtj.api.spec import Rule
from rtj.api.status import Cause, Incident, IncidentKind, JobStatus
from rtj.policy import backoff
from rtj.policy.decision import Decision
from rtj.policy.fault import Defeat, Fault
from rtj.policy.situation import Situation

_PLANNED = (IncidentKind.RESCALE, IncidentKind.STRAGGLER)
_MAX_FRUITLESS = 10  # after which the job pays for the free restarts that it may be causing
_FRUITFUL_SECONDS = 60.0
_SAME_REACH = 1.2  # a leak or a bad batch strikes at about the same place each time
_VICTIM_EXIT_CODES = (1, 134)  # an exception, and the abort of NCCL's watchdog
_EXCEPTION_LINE = re.compile(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)", re.MULTILINE)
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")


def settle(situation: Situation, decision: Decision, fault: Fault) -> Defeat | None:
    """Charge the newest incident, once. Return why the job can't go on, if it can't."""
    status, policy = decision.status, situation.job.spec.run_policy
    budget = status.budget
    earn_back(situation, decision, at_fault=True)
    _remember(situation, status, fault)
    if fault.defeat:
        return fault.defeat

    rule = next((rule for rule in policy.rules if _matches(rule, fault)), None)
    if rule and rule.action == "Fail":
        return Defeat("FailedByRule", f"runPolicy.rules[{policy.rules.index(rule)}] fails the job. {fault.message}")
    is_repeat = fault.kind is IncidentKind.CRASH and not fault.victim and budget.repeats > 1
    if policy.fail_on_repeated_error and is_repeat and rule is None:
        return Defeat("RepeatedError", f"The job crashed in the same way at step {budget.step} twice. {fault.message}")

    is_the_jobs = fault.kind in (IncidentKind.CRASH, IncidentKind.HANG) and fault.cause is not Cause.NODE
    counted = rule.action == "Restart" if rule else is_the_jobs and not fault.excused
    if not counted and fault.kind not in _PLANNED:
        budget.fruitless += 1
        backoff.after_free_restart(situation, decision, fault)
        counted = is_going_in_circles(status) and not fault.external
    if not counted:
        return None
    if defeat := charge(situation, status, status.incidents[-1]):
        return defeat
    budget.stepless += 1
    backoff.after_counted_restart(situation, decision, fault)
    return None


def charge(situation: Situation, status: JobStatus, incident: Incident) -> Defeat | None:
    limit = situation.job.spec.run_policy.backoff_limit
    if status.restarts_counted >= limit:
        what = {IncidentKind.CRASH: "crashed", IncidentKind.HANG: "hung"}.get(incident.kind, "made no progress")
        return Defeat("BackoffLimitExceeded", f"The job {what} with its {limit} restart(s) used up. {incident.message}")
    status.restarts_counted += 1
    incident.counted = True
    status.budget.charge_time, status.budget.charge_reach = situation.now, status.budget.reach
    return None


def is_going_in_circles(status: JobStatus) -> bool:
    return status.budget.fruitless > _MAX_FRUITLESS


def earn_back(situation: Situation, decision: Decision, at_fault: bool = False) -> None:
    """Real progress is a checkpoint past the last crash. Where rtj can't see checkpoints, it is long, steady training.

    A script that starts afresh each time, and crashes at about the same place, makes none.
    """
    status, budget = decision.status, decision.status.budget
    if not status.restarts_counted:
        return
    seconds = situation.job.spec.run_policy.backoff_reset_seconds
    if _saves_are_seen(situation, status):
        is_past = (status.checkpoint_step or 0) > budget.charge_reach
        earned = is_past and situation.now >= (budget.charge_time or status.start_time or 0) + seconds
    else:
        reach = _reach(situation, status)
        # An attempt that ends sooner may have resumed by the script's own logic. One that uses `Training` has not.
        may_be_shorter = at_fault and not status.has_training
        is_past = not _is_near(reach, budget.charge_reach) and (reach > budget.charge_reach or may_be_shorter)
        earned = is_past and _training_seconds(situation, status) >= seconds
    if earned:
        decision.tell(
            "RestartsEarned", f"The job has made progress, and gets {status.restarts_counted} restart(s) back."
        )
        status.restarts_counted = 0


def is_waiting(situation: Situation, decision: Decision) -> bool:
    return not decision.has_passed(decision.status.budget.retry_time or 0, situation.now)


def step_of(situation: Situation, status: JobStatus) -> int:
    """Without `Training`, steps count from the attempt's start."""
    if situation.progresses(status.attempt):
        return status.step or 0
    return max((pulse.steps for pulse in situation.pulses(status.attempt)), default=0)


def hangs_at_this_step(situation: Situation, status: JobStatus) -> int:
    budget = status.budget
    return budget.repeats if (budget.error, budget.step) == (IncidentKind.HANG, step_of(situation, status)) else 0


def _remember(situation: Situation, status: JobStatus, fault: Fault) -> None:
    budget, step, error = status.budget, step_of(situation, status), _digest(fault)
    reach, is_long = _reach(situation, status), _training_seconds(situation, status) >= _FRUITFUL_SECONDS
    is_elsewhere = is_long and not _is_near(reach, budget.reach)
    # Snapshots carry a job forward between its checkpoints.
    kept = max([status.checkpoint_step or 0, *(each.resumed_step for each in situation.progresses(status.attempt))])
    if _saves_are_seen(situation, status):
        progressed = kept > (budget.checkpoint_step or 0)
    else:
        progressed = is_elsewhere or (is_long and fault.external)
    if progressed:
        budget.fruitless = 0
    if is_long or any(run.last_mark and run.last_mark.step for run in situation.runs(status.attempt)):
        budget.stepless = 0
    is_repeat = (error, step) == (budget.error, budget.step) and (step > 0 or not is_elsewhere)
    budget.repeats = budget.repeats + 1 if is_repeat else 1
    budget.step, budget.reach, budget.error, budget.checkpoint_step = step, reach, error, kept or None


def _reach(situation: Situation, status: JobStatus) -> int:
    if status.has_training:
        return status.step or 0
    return step_of(situation, status) or round(_training_seconds(situation, status))


def _is_near(reach: int, other: int) -> bool:
    return max(reach, other) <= _SAME_REACH * min(reach, other)


def _matches(rule: Rule, fault: Fault) -> bool:
    if fault.external or fault.kind in (IncidentKind.PREEMPTION, *_PLANNED):
        return False
    if fault.victim and rule.message is None and fault.exit_code in _VICTIM_EXIT_CODES:
        return False
    text_matches = rule.message is None or rule.message in fault.message or rule.message in fault.log_tail
    return text_matches and (rule.exit_codes is None or fault.exit_code in rule.exit_codes)


def _digest(fault: Fault) -> str:
    """Addresses, sizes and ranks differ from one time to the next."""
    if fault.kind is not IncidentKind.CRASH:
        return fault.kind.value
    exceptions = _EXCEPTION_LINE.findall(fault.log_tail)
    return names.digest(fault.exit_code, _NUMBER.sub("", exceptions[-1]) if exceptions else "")


def _saves_are_seen(situation: Situation, status: JobStatus) -> bool:
    return status.checkpoint_step is not None or bool(situation.job.spec.checkpoint.path and status.has_training)


def _training_seconds(situation: Situation, status: JobStatus) -> float:
    """Of a program whose steps can't be seen, only its running time is known."""
    runs = situation.runs(status.attempt)
    if pulses := [run.pulse for run in runs if run.pulse]:
        return max(pulse.training_seconds for pulse in pulses)
    starts = [run.started_at for run in runs if run.started_at is not None]
    return situation.now - max(starts) if starts else 0.0
