"""The orderly end of an attempt, in which the ranks save and exit: when to ask for one, and how long to wait.

A stop is for a preemption notice, an unhealthy or quarantined node, a new size, a suspension or a user's request to
restart. Ranks that get a signal also stop unasked. `attempt.py` begins and ends the stop.

The deadline is the pod's grace period only while a pod is being taken away. Otherwise there is no hurry, so a long
evaluation or save is waited for, unless it hangs.
"""

import math
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from rtj.api.policy_state import Stop
from rtj.api.status import Action, Cause, IncidentKind, JobStatus
from rtj.cluster.jobs import RestartRequest
from rtj.cluster.pods import Pod
from rtj.policy import checkpoints, elastic, faults, hangs, lifecycle, pods, preemption, quarantine
from rtj.policy.decision import Decision, Fault
from rtj.policy.observed_state import Members, ObservedState, PodLink, first_rank
from rtj.policy.preemption import Notice, fault_of_notice, with_deadline

RESTART_REASON, RESTART_MESSAGE = "Requested", "A user asked for a restart."

_EXIT_SECONDS = 5.0  # for ranks to exit, once the save is done or has become impossible
_POWER_OFF_SECONDS = 15.0  # of silence, after which a pod under notice is taken to have lost power
_UNHURRIED_SECONDS = 24 * 3600.0  # for a script that is known to save when it is asked to stop
_UNSEEN_SAVE_SECONDS = 3600.0  # for a script that has stopped stepping, and may be saving by itself
_LAST_SAVE_SECONDS = 3600.0
_UNSEEN_SAVE = "rtj can't tell whether the script saved."


@dataclass(frozen=True)
class StopRequest:
    """A decision to stop the ranks. Without a fault, the stop has no incident and costs no retry."""

    fault: Fault | None = None


def record_saves_on_stop(observed: ObservedState, status: JobStatus) -> None:
    """Record whether a stop would save, so that users can be told before they ask for one."""
    if stepping := [each for each in observed.progresses(status.attempt) if each.latest]:
        status.saves_on_stop = any(each.saves_on_stop for each in stepping)


# Reasons to stop.


def find_rank_initiated_stop(
    observed: ObservedState, status: JobStatus, members: Members, notices: Sequence[Notice]
) -> Fault | None:
    """Return why ranks are stopping without having been asked to, if they are. They have had a signal."""
    runs = [(pod, run) for pod in members if pod and (run := observed.run(pod, status.attempt)) and run.stopping]
    if not runs:
        return None
    if with_deadline(notices):
        return fault_of_notice(observed, status, notices[0])
    if any(pod is None or pod.termination for pod in members):
        return None  # the lost pod is the better explanation
    if signalled := [(pod, run.signalled_rank) for pod, run in runs if run.signalled_rank is not None]:
        pod, rank = signalled[0]
        message = f"Rank {rank} on {pod.node} was signalled to stop."
        return Fault(IncidentKind.PREEMPTION, message, Action.RESTART, rank, pod.node, cause=Cause.PREEMPTION)
    if any(run.alive for _, run in runs):
        return None  # the signalled rank's own report is on its way
    return Fault(IncidentKind.PREEMPTION, "A rank was signalled to stop.", Action.RESTART, cause=Cause.PREEMPTION)


def plan_stop(
    observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]
) -> StopRequest | None:
    """Return the stop that is due now, if any, and emit its event. Requeue for one that is due later."""
    request = _plan_own_stop(observed, decision, members, notices)
    return request or _plan_requested_restart(observed, decision, notices)


def restart_request(observed: ObservedState, status: JobStatus) -> RestartRequest | None:
    """Return the user's request to restart the newest attempt, if there is one. A suspension overrides it."""
    request = observed.job.restart_request
    return request if request and request.attempt == status.attempt and not observed.job.spec.suspend else None


def _plan_own_stop(
    observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]
) -> StopRequest | None:
    status, spec, live = decision.status, observed.job.spec, decision.status.live
    assert live
    deadlines = with_deadline(notices)
    if spec.suspend:
        has_resumed = bool(observed.progresses(status.attempt))
        if not (has_resumed or deadlines) and lifecycle.must_save_first(observed, status):
            return None
        decision.emit("Suspending", "Asking the ranks to save and stop.")
        return StopRequest()
    if status.template_hash != spec.template_hash:
        return StopRequest()  # the job was suspended, edited and resumed between two reconciles

    # A job that would lose steps by moving does so only when it must.
    can_move = checkpoints.can_move(observed, status)
    notices = notices if can_move else deadlines
    nodes_to_leave = quarantine.nodes_to_leave(observed, status) if can_move else set()
    quarantined = next((pod for pod in members if pod and pod.node in nodes_to_leave), None)
    has_wanted_size = live.size == spec.replicas and live.wanted is None and status.scheduling.enough_since is None
    if has_wanted_size and not (notices or quarantined):
        return None

    usable = pods.usable_pods(observed, status)
    warm = pods.next_members(observed, status, usable)
    # Kueue deletes a group's extra pods, so no replacement can warm up ahead of the stop.
    can_restart_now = len(warm) >= max(1, spec.size_for(live.size)) or status.scheduling.queue_group is not None
    if notices:
        latest = math.inf  # ranks on a node that is only unhealthy train on until there is somewhere to go
        if live.notice_time is not None:
            latest = live.notice_time + preemption.handover_seconds(observed, status, deadlines)
        is_due = can_restart_now or decision.due_or_requeue(latest, observed.now)
        return StopRequest(fault_of_notice(observed, status, notices[0])) if is_due else None
    if quarantined and can_restart_now:
        node, rank = quarantined.node, first_rank(observed, quarantined.node_rank, status.attempt)
        message = f"Node {node} is quarantined."
        return StopRequest(Fault(IncidentKind.NODE_UNHEALTHY, message, Action.REPLACE, rank, node, cause=Cause.NODE))
    if reason := elastic.plan_rescale(observed, decision, usable):
        return StopRequest(Fault(IncidentKind.RESCALE, reason, Action.RESTART))
    return None


def _plan_requested_restart(
    observed: ObservedState, decision: Decision, notices: Sequence[Notice]
) -> StopRequest | None:
    status = decision.status
    if (request := restart_request(observed, status)) is None:
        return None
    if not (request.at_once or observed.runs(status.attempt)):
        return None  # a new operator has yet to learn whether the script can save
    how = "Ending the ranks without a save" if request.at_once else "Asking the ranks to save and stop"
    decision.emit("RestartRequested", f"{RESTART_MESSAGE} {how}.")
    # A pod that has to move does so now, and its incident says why.
    return StopRequest(fault_of_notice(observed, status, notices[0]) if notices else None)


# The deadline.


def first_deadline(observed: ObservedState, status: JobStatus, notices: Sequence[Notice]) -> float:
    """Return the deadline of a stop that begins now."""
    runs, seconds = observed.runs(status.attempt), float(observed.job.spec.grace_seconds)
    # A new operator has no reports yet, and knows only from the status that the job was training.
    is_training = any(run.progress or run.last_mark for run in runs) or (not runs and status.step is not None)
    if is_training and not with_deadline(notices):
        seconds = max(seconds, _UNHURRIED_SECONDS if status.saves_on_stop else _UNSEEN_SAVE_SECONDS)
    return observed.now + seconds


def limit_last_save(observed: ObservedState, stop: Stop) -> None:
    """Shorten the deadline for the last save of a failed job, in which nothing checks for hangs any more."""
    stop.deadline = min(stop.deadline, observed.now + max(_LAST_SAVE_SECONDS, observed.job.spec.grace_seconds))


def shorten_deadline(observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]) -> None:
    """Bring the deadline forward if a user asks for that, the ranks hang or ignore the signal, or a notice comes."""
    status, now, grace = decision.status, observed.now, observed.job.spec.grace_seconds
    assert status.live and status.live.stop
    stop = status.live.stop
    if (request := restart_request(observed, status)) and request.at_once:
        stop.deadline = min(stop.deadline, now)
    if stop.deadline <= now + grace:
        return
    if hangs.check_for_hang(observed, decision, members) or _trains_on_after_signal(observed, decision, stop):
        stop.deadline = now
    elif with_deadline(notices):
        stop.deadline = now + grace
        preemption.start_notice_timer(status, notices, now)


def preemption_deadline(observed: ObservedState, status: JobStatus, notices: Sequence[Notice]) -> float | None:
    """Return the time at which the ranks will be killed, if a pod is under notice."""
    if status.live is None or status.live.notice_time is None or not notices:
        return None
    end = status.live.notice_time + min(notice.seconds for notice in notices)
    return round(min(end, status.live.stop.deadline if status.live.stop else end), 1)


def _trains_on_after_signal(observed: ObservedState, decision: Decision, stop: Stop) -> bool:
    status, grace = decision.status, observed.job.spec.grace_seconds
    if status.saves_on_stop or not decision.due_or_requeue(stop.since + grace, observed.now):
        return False
    marks = (run.last_mark for run in observed.runs(status.attempt))
    return any(mark and mark.time > stop.since + grace / 2 for mark in marks)


# The end of the stop.


def wait_for_ranks(observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]) -> bool:
    """Return whether to go on waiting for the ranks to exit, and if so requeue for the deadline.

    Once the save is done or has become impossible, the deadline moves to a few seconds from now.
    """
    status, now = decision.status, observed.now
    assert status.live and status.live.stop
    stop = status.live.stop
    lost = {pod.uid for pod in faults.confirm_lost_members(observed, decision, members)}
    stopped = [pod is None or pod.uid in lost or _has_stopped(observed, decision, pod, notices) for pod in members]
    if all(stopped):
        return False
    # With `Training` the save takes every rank. Any other script may be saving on one rank long after the rest exit.
    progresses = observed.progresses(status.attempt)
    cannot_save = any(stopped) or any(run.failures for run in observed.runs(status.attempt))
    if progresses and (cannot_save or all(progress.stopped_step is not None for progress in progresses)):
        stop.deadline = min(stop.deadline, now + _EXIT_SECONDS)
    return not decision.due_or_requeue(stop.deadline, now)


def find_crash_behind_stop(
    observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]
) -> Fault | None:
    """Return the crash that was mistaken for a preemption, if there was one.

    When one rank crashes, a launcher such as `mp.spawn` sends the others SIGTERM, which at first looks like a notice.
    """
    status = decision.status
    assert status.live and status.live.stop
    is_preemption = status.live.stop.incident and status.open_incident.kind is IncidentKind.PREEMPTION
    if with_deadline(notices) or not is_preemption:
        return None
    progresses = observed.progresses(status.attempt)
    if not progresses or any(progress.stopped_step is not None for progress in progresses):
        return None
    fault = faults.check_for_fault(observed, decision, members, notices)
    killed_by_the_stop = (128 + signal.SIGTERM, 128 + signal.Signals[observed.job.spec.preemption.signal])
    if fault and fault.kind is IncidentKind.CRASH and fault.certain and fault.exit_code not in killed_by_the_stop:
        return fault
    return None


def report_save_outcome(observed: ObservedState, decision: Decision) -> str:
    """Return a sentence on what became of the save, and emit SaveMissed if steps were lost."""
    status = decision.status
    progresses = observed.progresses(status.attempt)
    stopped_at = next((each.stopped_step for each in progresses if each.stopped_step is not None), None)
    if stopped_at and stopped_at == status.checkpoint_step:
        return f"All ranks saved at step {stopped_at}."
    if not any(each.latest for each in progresses):
        return "" if status.has_training else _UNSEEN_SAVE
    problem = f"stopped at step {stopped_at} and could not save it" if stopped_at else "did not save in time"
    if not stopped_at and observed.job.restart_request == RestartRequest(status.attempt, at_once=True):
        problem = "were ended without a save"
    source = f"the checkpoint of step {status.checkpoint_step}" if status.checkpoint_step else "the start"
    source = f"the newest snapshot, or else {source}" if status.snapshot_steps else source
    outcome = f"The ranks {problem}, so training falls back to {source}."
    decision.warn("SaveMissed", outcome)
    return outcome


def _has_stopped(observed: ObservedState, decision: Decision, pod: Pod, notices: Sequence[Notice]) -> bool:
    if pod.termination:
        return True
    if pod.kill_time is not None and decision.due_or_requeue(pod.kill_time + _EXIT_SECONDS, observed.now):
        return True
    if (link := observed.links.get(pod.uid)) is None:
        return False
    if any(notice.pod is pod for notice in with_deadline(notices)) and _has_lost_power(observed, decision, link):
        return True
    run = observed.run(pod, decision.status.attempt)
    return link.report.gone or (run is not None and run.alive == 0)


def _has_lost_power(observed: ObservedState, decision: Decision, link: PodLink) -> bool:
    live = decision.status.live
    assert live and live.stop
    if link.lost_at is None or link.lost_at < (live.notice_time or live.stop.since):
        return False  # a link that was down before the notice says nothing about the node
    silence = max(_POWER_OFF_SECONDS, preemption.seconds_to_stop(observed, decision.status) or 0.0)
    return decision.due_or_requeue(link.lost_at + silence, observed.now)
