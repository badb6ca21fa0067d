"""How long a restart waits, when the restarts before it have brought nothing."""

from rtj.api.status import Action, JobStatus
from rtj.cluster.pods import Pod
from rtj.policy.decision import Decision
from rtj.policy.fault import Fault
from rtj.policy.situation import Situation

_PROMPT_RESTARTS = 2
_FIRST_DELAY_SECONDS = 5.0
_LONGEST_DELAY_SECONDS = 300.0
_LONGEST_EXTERNAL_DELAY_SECONDS = 60.0
# Of the first, second and later counted restarts with no step between. Three outlast an outage of a minute.
_STEPLESS_DELAY_SECONDS = (0.0, 10.0, 60.0, 120.0, 240.0, _LONGEST_DELAY_SECONDS)


def after_free_restart(situation: Situation, decision: Decision, fault: Fault) -> None:
    budget = decision.status.budget
    doublings = budget.fruitless - _PROMPT_RESTARTS - 1
    if doublings >= 0:
        longest = _LONGEST_EXTERNAL_DELAY_SECONDS if fault.external else _LONGEST_DELAY_SECONDS
        delay = min(longest, _FIRST_DELAY_SECONDS * 2 ** min(doublings, 10))
        budget.retry_time = situation.now + delay
        decision.warn(
            "BackingOff", f"{budget.fruitless} restarts have brought no progress. The next waits {delay:g} s."
        )


def after_counted_restart(situation: Situation, decision: Decision, fault: Fault) -> None:
    """What fails again before a step may be an outage, which takes time, or a dead mount, which takes a new pod."""
    status, budget = decision.status, decision.status.budget
    delay = _STEPLESS_DELAY_SECONDS[min(budget.stepless, len(_STEPLESS_DELAY_SECONDS)) - 1]
    if not delay:
        return
    budget.retry_time = max(budget.retry_time or 0, situation.now + delay)
    message = f"{budget.stepless} faults have come with no step between them. The next start waits {delay:g} s"
    if pod := _pod_to_replace(situation, status, fault):
        budget.pod_to_replace, status.incidents[-1].action = pod.name, Action.REPLACE
        message += f", and {pod.name} is replaced"
    decision.warn("BackingOff", f"{message}.")


def _pod_to_replace(situation: Situation, status: JobStatus, fault: Fault) -> Pod | None:
    """The culprit's, unless it is new. A job's only pod has the only snapshot, so it stays until the last retry."""
    has_retries = status.restarts_counted < situation.job.spec.run_policy.backoff_limit
    if status.replicas == 1 and status.has_unsaved_snapshot and has_retries:
        return None
    for pod in situation.pods:
        is_culprit = pod.name == fault.pod if fault.pod else pod.node == fault.node
        is_used = pod.first_attempt < status.attempt and situation.run(pod, status.attempt)
        if is_culprit and is_used and not (pod.deleting or pod.termination):
            return pod
    return None
