"""The orderly end of an attempt: when to ask the ranks to save and stop, and how long to wait for them.

A restart that a user asks for. It is no fault, so it has no incident and costs no retry.
"""

import math
import signal
from collections.abc import Sequence

from rtj.api.status import Action, Cause, CurrentAttempt, IncidentKind, JobStatus, Phase, Stop
from rtj.cluster.jobs import RestartRequest
from rtj.cluster.pods import Pod
from rtj.policy import checkpoints, elastic, faults, hangs, incidents, pods, quarantine, suspension
from rtj.policy.decision import Decision, Fault, set_phase
from rtj.policy.faults import find_fault
from rtj.policy.observed_state import Members, ObservedState, PodLink, first_rank, members_of
from rtj.policy.preemption import Notice, fault_of_notice, handover_seconds, notices_of, seconds_to_stop, with_deadline

_WIND_DOWN_SECONDS = 5.0  # for ranks to exit, once the save is done or can no longer be
_SILENCE_SECONDS = 15.0  # after which a pod under notice is taken for powered off
_UNHURRIED_SECONDS = 24 * 3600.0
_UNSEEN_SAVE_SECONDS = 3600.0  # for a script that has stopped stepping, and may be saving by itself
_UNSEEN_SAVE = "rtj can't tell whether the script saved."


def begin(observed: ObservedState, decision: Decision, live: CurrentAttempt, fault: Fault | None) -> None:
    """Where no pod is being taken away, a long evaluation or save is waited for."""
    status, now, seconds = decision.status, observed.now, float(observed.job.spec.grace_seconds)
    if with_deadline(notices_of(observed, status, members_of(observed, status))):
        live.notice_time = live.notice_time or now
    elif any(run.progress or run.last_mark for run in observed.runs(status.attempt)) or _has_yet_to_hear_pods(
        observed, status
    ):
        seconds = max(seconds, _UNHURRIED_SECONDS if status.saves_on_stop else _UNSEEN_SAVE_SECONDS)
    live.stop = Stop(incident=fault is not None, since=now, deadline=now + seconds)
    if fault:
        incidents.record(observed, decision, fault)


def join_the_ranks(observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]) -> None:
    """Ranks that got the signal stop without being told. Record why, and tell the others."""
    status = decision.status
    assert status.live
    runs = [(pod, run) for pod in members if pod and (run := observed.run(pod, status.attempt)) and run.stopping]
    if not runs:
        return
    signalled = [(pod, run.signalled_rank) for pod, run in runs if run.signalled_rank is not None]
    if with_deadline(notices):
        fault = fault_of_notice(observed, status, notices[0])
    elif any(pod is None or pod.termination for pod in members):
        return  # a lost pod says more
    elif signalled:
        pod, rank = signalled[0]
        message = f"Rank {rank} on {pod.node} was signalled to stop."
        fault = Fault(IncidentKind.PREEMPTION, message, Action.RESTART, rank, pod.node, cause=Cause.PREEMPTION)
    elif any(run.alive for _, run in runs):
        return  # the signalled rank's own report is on its way
    else:
        fault = Fault(IncidentKind.PREEMPTION, "A rank was signalled to stop.", Action.RESTART, cause=Cause.PREEMPTION)
    begin(observed, decision, status.live, fault)


def begin_if_due(observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]) -> None:
    status, spec, now = decision.status, observed.job.spec, observed.now
    live = status.live
    assert live
    deadlines = with_deadline(notices)
    if not deadlines:
        live.notice_time = None
    elif live.notice_time is None:
        live.notice_time = now
        remedy = "A spare takes its place" if status.spares else "Starting a replacement"
        decision.warn("PreemptionNotice", f"{notices[0].what}. {remedy}.")

    can_move = checkpoints.can_move(observed, status)
    notices = notices if can_move else deadlines
    leaving = quarantine.nodes_to_leave(observed, status) if can_move else set()
    suspect = next((pod for pod in members if pod and pod.node in leaving), None)
    is_as_wanted = live.size == spec.replicas and live.wanted is None and status.scheduling.enough_since is None
    if is_as_wanted and not (notices or suspect or spec.suspend or status.template_hash != spec.template_hash):
        return
    usable = pods.usable_pods(observed, status)
    warm = pods.next_members(observed, status, usable)
    # Kueue deletes a group's extra pods, so none can warm up ahead.
    all_warm = len(warm) >= max(1, spec.size_for(live.size)) or status.scheduling.queue_group is not None
    has_resumed = bool(observed.progresses(status.attempt))
    if spec.suspend and not (has_resumed or deadlines) and suspension.must_save_first(observed, status):
        return
    if spec.suspend:
        decision.emit("Suspending", "Asking the ranks to save and stop.")
        begin(observed, decision, live, None)
    elif status.template_hash != spec.template_hash:
        begin(observed, decision, live, None)  # it was suspended, edited and resumed between two passes
    elif notices:
        # Ranks on a node that is only sick train on until there is somewhere to go.
        latest = (
            math.inf if live.notice_time is None else live.notice_time + handover_seconds(observed, status, deadlines)
        )
        if all_warm or decision.due_or_requeue(latest, now):
            begin(observed, decision, live, fault_of_notice(observed, status, notices[0]))
    elif suspect and all_warm:
        message, rank = f"Node {suspect.node} is quarantined.", first_rank(observed, suspect.node_rank, status.attempt)
        kind = IncidentKind.NODE_UNHEALTHY
        begin(observed, decision, live, Fault(kind, message, Action.REPLACE, rank, suspect.node, cause=Cause.NODE))
    elif why := elastic.reason_to_rescale(observed, decision, usable):
        begin(observed, decision, live, Fault(IncidentKind.RESCALE, why, Action.RESTART))


def hurry_if_needed(observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]) -> None:
    """Call this while the ranks stop. They may take their time only until something else calls for a deadline."""
    status, now, spec = decision.status, observed.now, observed.job.spec
    assert status.live and status.live.stop
    stop = status.live.stop
    if stop.deadline <= now + spec.grace_seconds:
        return
    if hangs.find_hang(observed, decision, members) or _ignores_the_signal(observed, decision, stop):
        stop.deadline = now
    elif with_deadline(notices):
        stop.deadline, status.live.notice_time = now + spec.grace_seconds, status.live.notice_time or now


def preemption_deadline(observed: ObservedState, status: JobStatus, notices: Sequence[Notice]) -> float | None:
    """Return when the ranks will be gone, if a pod has a deadline."""
    if status.live is None or status.live.notice_time is None or not notices:
        return None
    end = status.live.notice_time + min(notice.seconds for notice in notices)
    return round(min(end, status.live.stop.deadline if status.live.stop else end), 1)


def have_ranks_stopped(
    observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]
) -> bool:
    status, now = decision.status, observed.now
    assert status.live and status.live.stop
    stop = status.live.stop
    lost = {pod.uid for pod in faults.confirm_lost_members(observed, decision, members)}
    down = [pod is None or pod.uid in lost or _has_stopped(observed, decision, pod, notices) for pod in members]
    if all(down):
        return True
    # With `Training` the save takes every rank. Any other script may be saving on one rank long after the rest exit.
    progresses = observed.progresses(status.attempt)
    save_is_lost = any(down) or any(run.failures for run in observed.runs(status.attempt))
    if progresses and (save_is_lost or all(progress.stopped_step is not None for progress in progresses)):
        stop.deadline = min(stop.deadline, now + _WIND_DOWN_SECONDS)
    return decision.due_or_requeue(stop.deadline, now)


def crash_behind_stop(
    observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]
) -> Fault | None:
    """A launcher such as `mp.spawn` answers one rank's crash by signalling the others, which looks like a notice."""
    status = decision.status
    assert status.live and status.live.stop
    progresses = observed.progresses(status.attempt)
    if (
        with_deadline(notices)
        or not status.live.stop.incident
        or status.incidents[-1].kind is not IncidentKind.PREEMPTION
    ):
        return None
    if not progresses or any(progress.stopped_step is not None for progress in progresses):
        return None
    fault = find_fault(observed, decision, members, notices)
    killed_by_the_stop = (128 + signal.SIGTERM, 128 + signal.Signals[observed.job.spec.preemption.signal])
    if fault and fault.kind is IncidentKind.CRASH and fault.certain and fault.exit_code not in killed_by_the_stop:
        return fault
    return None


def report_save_outcome(observed: ObservedState, decision: Decision) -> str:
    """Return what became of the save, and warn if steps were lost."""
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


def _has_yet_to_hear_pods(observed: ObservedState, status: JobStatus) -> bool:
    """A new operator knows only from the status that the job was training."""
    return status.step is not None and not observed.runs(status.attempt)


def _ignores_the_signal(observed: ObservedState, decision: Decision, stop: Stop) -> bool:
    status, grace = decision.status, observed.job.spec.grace_seconds
    if status.saves_on_stop or not decision.due_or_requeue(stop.since + grace, observed.now):
        return False
    marks = (run.last_mark for run in observed.runs(status.attempt))
    return any(mark and mark.time > stop.since + grace / 2 for mark in marks)


def _has_stopped(observed: ObservedState, decision: Decision, pod: Pod, notices: Sequence[Notice]) -> bool:
    if pod.termination:
        return True
    if pod.kill_time is not None and decision.due_or_requeue(pod.kill_time + _WIND_DOWN_SECONDS, observed.now):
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
        return False  # a link that was down before the notice says nothing of the node
    silence = max(_SILENCE_SECONDS, seconds_to_stop(observed, decision.status) or 0.0)
    return decision.due_or_requeue(link.lost_at + silence, observed.now)


RESTART_REASON, RESTART_MESSAGE = "Requested", "A user asked for a restart."


def record_saves_on_stop(observed: ObservedState, status: JobStatus) -> None:
    """So that users can be told beforehand whether a stop would save."""
    if stepping := [each for each in observed.progresses(status.attempt) if each.latest]:
        status.saves_on_stop = any(each.saves_on_stop for each in stepping)


def begin_if_asked(observed: ObservedState, decision: Decision, notices: Sequence[Notice]) -> None:
    """A stop that is under way for another reason meets the request too."""
    status, request = decision.status, observed.job.restart_request
    live = status.live
    assert live
    if request is None or request.attempt != status.attempt or observed.job.spec.suspend:
        return
    if live.stop is None:
        if not (request.at_once or observed.runs(status.attempt)):
            return  # a new operator has yet to hear whether the script can save
        how = "Ending the ranks without a save" if request.at_once else "Asking the ranks to save and stop"
        decision.emit("RestartRequested", f"{RESTART_MESSAGE} {how}.")
        # A pod that has to move does so now, and its incident says why.
        begin(observed, decision, live, fault_of_notice(observed, status, notices[0]) if notices else None)
    assert live.stop
    if request.at_once:
        live.stop.deadline = min(live.stop.deadline, observed.now)


def follow_stop(observed: ObservedState, status: JobStatus, outcome: str) -> None:
    """Call this when a stop without an incident has ended the attempt."""
    request = observed.job.restart_request
    if request and request.attempt == status.attempt and not observed.job.spec.suspend:
        set_phase(status, Phase.RESTARTING, RESTART_REASON, f"{RESTART_MESSAGE} {outcome}".rstrip(), observed.now)
