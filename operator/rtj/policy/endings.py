"""How a job ends, and what is then left of it: `spec.runPolicy`."""

from rtj.api.status import AttemptState, Phase
from rtj.policy import goodput, incidents, snapshots, stopping
from rtj.policy.decision import Decision
from rtj.policy.phases import enter
from rtj.policy.situation import Situation

_EXIT_SECONDS = 15.0  # for an ended job's pods to exit by themselves, and so keep their logs
_UNLINKED_EXIT_SECONDS = 60.0  # the sidecar ends last, and a busy kubelet is slow to tell that its pod has
_LAST_SAVE_SECONDS = 3600.0


def succeed(situation: Situation, decision: Decision) -> None:
    message = "Every rank finished training, and every pod's command exited 0."
    _end(situation, decision, Phase.SUCCEEDED, "Completed", message)
    decision.tell("Succeeded", message)


def fail(situation: Situation, decision: Decision, reason: str, message: str, save_first: bool = False) -> None:
    if live := decision.status.live:
        if save_first:
            stopping.begin(situation, decision, live, None)
            assert live.stop
            longest = max(_LAST_SAVE_SECONDS, situation.job.spec.grace_seconds)  # nothing looks for hangs any more
            live.stop.deadline = min(live.stop.deadline, situation.now + longest)
        else:
            live.state = AttemptState.ENDED
    _end(situation, decision, Phase.FAILED, reason, message)
    decision.warn(reason, message)


def enforce_limits(situation: Situation, decision: Decision) -> bool:
    """Fail a job that can't start or has run out of time, and say whether it did."""
    status, limit = decision.status, situation.job.spec.run_policy.active_deadline_seconds
    if situation.refusal and status.attempt == 0:
        fail(situation, decision, "InvalidTemplate", situation.refusal)
    elif limit and status.start_time and decision.has_passed(status.start_time + limit, situation.now):
        message = f"The job was active for longer than its activeDeadlineSeconds of {limit}."
        fail(situation, decision, "DeadlineExceeded", message, save_first=True)
    return status.is_over


def clean_up(situation: Situation, decision: Decision) -> None:
    policy, now = situation.job.spec.run_policy, situation.now
    ended_at = decision.status.completion_time or now
    if (live := decision.status.live) and live.stop and decision.has_passed(live.stop.deadline, now):
        live.state = AttemptState.ENDED
    status = decision.status
    if status.live and status.saves_on_stop and any(run.alive for run in situation.runs(status.attempt)):
        return  # the last save is under way
    if snapshots.waits_for_writing(situation, decision):
        return
    # While no operator led, a pod may have missed its order to exit. It has yet to link to a new one.
    since = max(ended_at, situation.cluster.listening_since)
    for pod in situation.pods:
        if pod.deleting or policy.clean_pod_policy == "None":
            continue
        may_link = since > ended_at and pod.started_at is not None
        will_exit = may_link or pod.termination is not None or situation.report(pod) is not None
        is_linked = (link := situation.links.get(pod.uid)) is not None and link.lost_at is None
        deadline = since + (_EXIT_SECONDS if is_linked else _UNLINKED_EXIT_SECONDS)
        overstays = not pod.all_ended and (not will_exit or decision.has_passed(deadline, now))
        if overstays or policy.clean_pod_policy == "All":
            decision.delete.append(pod)
    if policy.ttl_seconds_after_finished is not None:
        decision.delete_job = decision.has_passed(ended_at + policy.ttl_seconds_after_finished, now)


def _end(situation: Situation, decision: Decision, phase: Phase, reason: str, message: str) -> None:
    status = decision.status
    incidents.abandon_recovery(status, situation.now)
    goodput.stop_clock(status, situation.now)
    status.completion_time = situation.now
    enter(status, phase, reason, message, situation.now)
