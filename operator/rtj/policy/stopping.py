"""The orderly end of an attempt: when to ask the ranks to save and stop, and how long to wait for them."""

import math
import signal
from collections.abc import Sequence

from rtj.api.status import Action, Cause, CurrentAttempt, IncidentKind, JobStatus, Stop
from rtj.cluster.jobs import RestartRequest
from rtj.cluster.pods import Pod
from rtj.policy import checkpoints, hangs, incidents, lineups, losses, quarantine, sizing, staffing, suspension
from rtj.policy.decision import Decision
from rtj.policy.failures import find_fault
from rtj.policy.fault import Fault
from rtj.policy.members import Members, first_rank, members_of
from rtj.policy.notices import Notice, fault_of_notice, notices_of, patience, seconds_to_stop, with_deadline
from rtj.policy.situation import Link, Situation

_WIND_DOWN_SECONDS = 5.0  # for ranks to exit, once the save is done or can no longer be
_SILENCE_SECONDS = 15.0  # after which a pod under notice is taken for powered off
_UNHURRIED_SECONDS = 24 * 3600.0
_UNSEEN_SAVE_SECONDS = 3600.0  # for a script that has stopped stepping, and may be saving by itself
_UNSEEN_SAVE = "rtj can't tell whether the script saved."


def begin(situation: Situation, decision: Decision, live: CurrentAttempt, fault: Fault | None) -> None:
    """Where no pod is being taken away, a long evaluation or save is waited for."""
    status, now, seconds = decision.status, situation.now, float(situation.job.spec.grace_seconds)
    if with_deadline(notices_of(situation, status, members_of(situation, status))):
        live.notice_time = live.notice_time or now
    elif any(run.progress or run.last_mark for run in situation.runs(status.attempt)) or _is_unheard(situation, status):
        seconds = max(seconds, _UNHURRIED_SECONDS if status.saves_on_stop else _UNSEEN_SAVE_SECONDS)
    live.stop = Stop(incident=fault is not None, since=now, deadline=now + seconds)
    if fault:
        incidents.record(situation, decision, fault)


def join_the_ranks(situation: Situation, decision: Decision, members: Members, notices: Sequence[Notice]) -> None:
    """Ranks that got the signal stop without being told. Record why, and tell the others."""
    status = decision.status
    assert status.live
    runs = [(pod, run) for pod in members if pod and (run := situation.run(pod, status.attempt)) and run.stopping]
    if not runs:
        return
    signalled = [(pod, run.signalled_rank) for pod, run in runs if run.signalled_rank is not None]
    if with_deadline(notices):
        fault = fault_of_notice(situation, status, notices[0])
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
    begin(situation, decision, status.live, fault)


def begin_if_due(situation: Situation, decision: Decision, members: Members, notices: Sequence[Notice]) -> None:
    status, spec, now = decision.status, situation.job.spec, situation.now
    live = status.live
    assert live
    deadlines = with_deadline(notices)
    if not deadlines:
        live.notice_time = None
    elif live.notice_time is None:
        live.notice_time = now
        remedy = "A spare takes its place" if status.spares else "Starting a replacement"
        decision.warn("PreemptionNotice", f"{notices[0].what}. {remedy}.")

    can_move = checkpoints.can_move(situation, status)
    notices = notices if can_move else deadlines
    leaving = quarantine.to_leave(situation, status) if can_move else set()
    suspect = next((pod for pod in members if pod and pod.node in leaving), None)
    is_as_wanted = live.size == spec.replicas and live.wanted is None and status.staffing.enough_since is None
    if is_as_wanted and not (notices or suspect or spec.suspend or status.template_hash != spec.template_hash):
        return
    roster = staffing.roster_of(situation, status)
    warm = lineups.of_warm_pods(situation, status, roster)
    # Kueue deletes a group's extra pods, so none can warm up ahead.
    all_warm = len(warm) >= max(1, spec.size_for(live.size)) or status.staffing.queue_group is not None
    has_resumed = bool(situation.progresses(status.attempt))
    if spec.suspend and not (has_resumed or deadlines) and suspension.must_save_first(situation, status):
        return
    if spec.suspend:
        decision.tell("Suspending", "Asking the ranks to save and stop.")
        begin(situation, decision, live, None)
    elif status.template_hash != spec.template_hash:
        begin(situation, decision, live, None)  # it was suspended, edited and resumed between two passes
    elif notices:
        # Ranks on a node that is only sick train on until there is somewhere to go.
        latest = math.inf if live.notice_time is None else live.notice_time + patience(situation, status, deadlines)
        if all_warm or decision.has_passed(latest, now):
            begin(situation, decision, live, fault_of_notice(situation, status, notices[0]))
    elif suspect and all_warm:
        message, rank = f"Node {suspect.node} is quarantined.", first_rank(situation, suspect.node_rank, status.attempt)
        kind = IncidentKind.NODE_UNHEALTHY
        begin(situation, decision, live, Fault(kind, message, Action.REPLACE, rank, suspect.node, cause=Cause.NODE))
    elif why := sizing.reason_to_rescale(situation, decision, roster):
        begin(situation, decision, live, Fault(IncidentKind.RESCALE, why, Action.RESTART))


def hurry_if_needed(situation: Situation, decision: Decision, members: Members, notices: Sequence[Notice]) -> None:
    """Call this while the ranks stop. They may take their time only until something else calls for a deadline."""
    status, now, spec = decision.status, situation.now, situation.job.spec
    assert status.live and status.live.stop
    stop = status.live.stop
    if stop.deadline <= now + spec.grace_seconds:
        return
    if hangs.find_hang(situation, decision, members) or _ignores_the_signal(situation, decision, stop):
        stop.deadline = now
    elif with_deadline(notices):
        stop.deadline, status.live.notice_time = now + spec.grace_seconds, status.live.notice_time or now


def deadline_of(situation: Situation, status: JobStatus, notices: Sequence[Notice]) -> float | None:
    """Return when the ranks will be gone, if a pod has a deadline."""
    if status.live is None or status.live.notice_time is None or not notices:
        return None
    end = status.live.notice_time + min(notice.seconds for notice in notices)
    return round(min(end, status.live.stop.deadline if status.live.stop else end), 1)


def is_over(situation: Situation, decision: Decision, members: Members, notices: Sequence[Notice]) -> bool:
    status, now = decision.status, situation.now
    assert status.live and status.live.stop
    stop = status.live.stop
    lost = {pod.uid for pod in losses.lost_members(situation, decision, members)}
    down = [pod is None or pod.uid in lost or _is_down(situation, decision, pod, notices) for pod in members]
    if all(down):
        return True
    # With `Training` the save takes every rank. Any other script may be saving on one rank long after the rest exit.
    progresses = situation.progresses(status.attempt)
    save_is_lost = any(down) or any(run.failures for run in situation.runs(status.attempt))
    if progresses and (save_is_lost or all(progress.stopped_step is not None for progress in progresses)):
        stop.deadline = min(stop.deadline, now + _WIND_DOWN_SECONDS)
    return decision.has_passed(stop.deadline, now)


def crash_behind_stop(
    situation: Situation, decision: Decision, members: Members, notices: Sequence[Notice]
) -> Fault | None:
    """A launcher such as `mp.spawn` answers one rank's crash by signalling the others, which looks like a notice."""
    status = decision.status
    assert status.live and status.live.stop
    progresses = situation.progresses(status.attempt)
    if (
        with_deadline(notices)
        or not status.live.stop.incident
        or status.incidents[-1].kind is not IncidentKind.PREEMPTION
    ):
        return None
    if not progresses or any(progress.stopped_step is not None for progress in progresses):
        return None
    fault = find_fault(situation, decision, members, notices)
    killed_by_the_stop = (128 + signal.SIGTERM, 128 + signal.Signals[situation.job.spec.preemption.signal])
    if fault and fault.kind is IncidentKind.CRASH and fault.certain and fault.exit_code not in killed_by_the_stop:
        return fault
    return None


def tell_outcome(situation: Situation, decision: Decision) -> str:
    """Return what became of the save, and warn if steps were lost."""
    status = decision.status
    progresses = situation.progresses(status.attempt)
    stopped_at = next((each.stopped_step for each in progresses if each.stopped_step is not None), None)
    if stopped_at and stopped_at == status.checkpoint_step:
        return f"All ranks saved at step {stopped_at}."
    if not any(each.latest for each in progresses):
        return "" if status.has_training else _UNSEEN_SAVE
    problem = f"stopped at step {stopped_at} and could not save it" if stopped_at else "did not save in time"
    if not stopped_at and situation.job.restart_request == RestartRequest(status.attempt, at_once=True):
        problem = "were ended without a save"
    source = f"the checkpoint of step {status.checkpoint_step}" if status.checkpoint_step else "the start"
    source = f"the newest snapshot, or else {source}" if status.snapshot_steps else source
    outcome = f"The ranks {problem}, so training falls back to {source}."
    decision.warn("SaveMissed", outcome)
    return outcome


def _is_unheard(situation: Situation, status: JobStatus) -> bool:
    """A new operator knows only from the status that the job was training."""
    return status.step is not None and not situation.runs(status.attempt)


def _ignores_the_signal(situation: Situation, decision: Decision, stop: Stop) -> bool:
    status, grace = decision.status, situation.job.spec.grace_seconds
    if status.saves_on_stop or not decision.has_passed(stop.since + grace, situation.now):
        return False
    marks = (run.last_mark for run in situation.runs(status.attempt))
    return any(mark and mark.time > stop.since + grace / 2 for mark in marks)


def _is_down(situation: Situation, decision: Decision, pod: Pod, notices: Sequence[Notice]) -> bool:
    if pod.termination:
        return True
    if pod.kill_time is not None and decision.has_passed(pod.kill_time + _WIND_DOWN_SECONDS, situation.now):
        return True
    if (link := situation.links.get(pod.uid)) is None:
        return False
    if any(notice.pod is pod for notice in with_deadline(notices)) and _has_lost_power(situation, decision, link):
        return True
    run = situation.run(pod, decision.status.attempt)
    return link.report.gone or (run is not None and run.alive == 0)


def _has_lost_power(situation: Situation, decision: Decision, link: Link) -> bool:
    live = decision.status.live
    assert live and live.stop
    if link.lost_at is None or link.lost_at < (live.notice_time or live.stop.since):
        return False  # a link that was down before the notice says nothing of the node
    silence = max(_SILENCE_SECONDS, seconds_to_stop(situation, decision.status) or 0.0)
    return decision.has_passed(link.lost_at + silence, situation.now)
