"""`spec.hangs`: deciding whether a stall is a hang or only a pause.

A false restart is worse than a slow one. So without a timeout in the spec, a stall is at first only reported. It counts
as a hang early only on proof that it can't end by itself, such as a stopped process or a deadlock, and otherwise after
a long limit that grows with the job's own pauses. `stalls.py` sums up the evidence and names the culprit.
"""

import math
from dataclasses import replace

from rtj.api.status import Action, Cause, IncidentKind, JobStatus
from rtj.policy import failure_policy, faults, observed_state, stalls
from rtj.policy.decision import Decision, Fault
from rtj.policy.observed_state import Members, ObservedState, first_rank
from rtj.policy.stalls import Stall
from trainer_sidecar.protocol.pod import RankFailure

_STOPPED_SECONDS = 10.0
_FAILED_SECONDS = 15.0  # a process that has failed may take that long to exit
_REPORT_SECONDS = 20.0
_DEADLOCK_SECONDS = 20.0
_PROOF_SECONDS = 10.0  # the part of a limit for which the evidence itself must have held
_STUCK_GPU_SECONDS = 40.0
_SETTING_UP_SECONDS = 120.0  # ranks connect to each other inside their first collectives
_IDLE_SECONDS = 600.0
_LONGEST_SECONDS = 1800.0
_MARGIN_WITH_EVIDENCE = 2
_MARGIN = 4
_REQUEUE_SECONDS = 5.0
_EVIDENCE_SECONDS = 5.0  # by then the ranks have reported where they are, and a dead node's silence shows

_Limit = tuple[float, float]  # the seconds that a condition has lasted, and the seconds that it may last


def record_pauses(observed: ObservedState, status: JobStatus) -> None:
    """Record the longest pauses that the job has come through, from which the limits are derived."""
    if heartbeats := observed.heartbeats(status.attempt):
        pauses = status.pauses
        quiet, idle = max(p.longest_quiet_seconds for p in heartbeats), max(p.longest_idle_seconds for p in heartbeats)
        pauses.count = max(pauses.count, *(heartbeat.pauses for heartbeat in heartbeats))
        pauses.longest_seconds = max(pauses.longest_seconds, round(quiet, 1))
        pauses.longest_idle_seconds = max(pauses.longest_idle_seconds, round(idle, 1))


def check_for_hang(observed: ObservedState, decision: Decision, members: Members) -> Fault | None:
    """Return the fault if the attempt hangs. Warn of a stall that may yet end, and requeue to check again."""
    status, timeout = decision.status, observed.job.spec.hangs.timeout_seconds
    if timeout == math.inf or (stall := Stall.of(observed, status.attempt, members)) is None:
        return None
    stall = _record_exits(observed, status, stall)
    if stall.quiet < _REPORT_SECONDS:
        status.pauses.stall_time = None
    if fault := _find_stopped_rank(observed, decision, stall) or _find_lingering_crash(observed, decision, stall):
        return fault
    if not stall.has_all_heartbeats:
        return None
    if any(heartbeat.stale_seconds for heartbeat in stall.heartbeats):
        return _find_frozen_pod(observed, decision, stall)
    if fault := _find_blocked_rank(observed, decision, stall):
        return fault
    if _requeue_and_check_limit(observed, decision, *_nearest_limit(observed, status, stall)):
        return _fault_of_hang(observed, decision, members, stall)
    if timeout is None:
        _warn_of_stall(observed, decision, stall)
    return None


def _record_exits(observed: ObservedState, status: JobStatus, stall: Stall) -> Stall:
    """Record when a pod's ranks exit during a stall, and return the stall with that counted as progress.

    An exit is reported at once, and the other pods' heartbeats a second later. Until then they seem to be still waiting
    for the rank that has exited, as at a last barrier behind a long export.
    """
    live = status.live
    assert live
    if stall.ranks and stall.exited_pods > live.exited_pods:
        live.exited_pods, live.exit_time = stall.exited_pods, observed.now
    return stall if live.exit_time is None else replace(stall, seconds_since_exit=observed.now - live.exit_time)


# Proof in one rank or pod.


def _find_stopped_rank(observed: ObservedState, decision: Decision, stall: Stall) -> Fault | None:
    limit = observed.job.spec.hangs.timeout_seconds or _STOPPED_SECONDS
    rank = max(stall.ranks, key=lambda rank: rank.state.stopped_seconds, default=None)
    if rank and _requeue_and_check_limit(observed, decision, rank.state.stopped_seconds, limit):
        return _hang(stalls.diagnose_stopped(stall, rank))
    return None


def _find_lingering_crash(observed: ObservedState, decision: Decision, stall: Stall) -> Fault | None:
    """Return the crash of a rank whose script has raised, but whose process a thread or exit handler keeps alive."""
    failed = [rank for rank in stall.ranks if rank.state.exit_code]
    if not failed or not _requeue_and_check_limit(
        observed, decision, max(rank.state.failed_seconds for rank in failed), _FAILED_SECONDS
    ):
        return None
    return _fault_of_lingering_crash(observed, stall)


def _fault_of_lingering_crash(observed: ObservedState, stall: Stall) -> Fault | None:
    crashes = [
        faults.fault_of_failure(
            observed, rank.pod, RankFailure(state.rank, state.exit_code, observed.now, state.traceback)
        )
        for rank in sorted(stall.ranks, key=lambda rank: -rank.state.failed_seconds)
        if (state := rank.state).exit_code
    ]
    if (fault := min(crashes, key=lambda fault: (fault.victim, not fault.certain), default=None)) is None:
        return None
    note = " A thread or an exit handler kept its process alive."
    return replace(fault, message=fault.message.replace(fault.headline, fault.headline + note, 1), certain=True)


def _find_blocked_rank(observed: ObservedState, decision: Decision, stall: Stall) -> Fault | None:
    limit = max(_DEADLOCK_SECONDS, observed.job.spec.hangs.timeout_seconds or 0)
    blocked = [rank for rank in stall.ranks if rank.state.blocked_seconds >= _PROOF_SECONDS]
    if blocked and _requeue_and_check_limit(observed, decision, stall.quiet, limit):
        rank = max(blocked, key=lambda rank: (rank.state.is_awaited, rank.state.blocked_seconds))
        return _fault_of_lingering_crash(observed, stall) or _hang(stalls.diagnose_blocked(stall, rank))
    return None


def _find_frozen_pod(observed: ObservedState, decision: Decision, stall: Stall) -> Fault | None:
    """Return the fault of a pod whose supervisor has stopped reporting. It can't restart its ranks, so the pod goes."""
    status, timeout = decision.status, observed.job.spec.hangs.timeout_seconds
    pod, heartbeat = max(stall.live, key=lambda each: each[1].stale_seconds)
    if stall.loop_seconds is not None and stall.someone_waits and not stall.awaited:
        limit = timeout or max(_DEADLOCK_SECONDS, _MARGIN_WITH_EVIDENCE * status.pauses.longest_seconds)
    else:
        limit = max(timeout or 0, _LONGEST_SECONDS, _MARGIN * status.pauses.longest_seconds)
    if not _requeue_and_check_limit(observed, decision, min(stall.quiet, heartbeat.stale_seconds), limit):
        return None
    rank = first_rank(observed, pod.node_rank, status.attempt)
    message = (
        f"Rank {rank} on {pod.node} hangs: the trainer container of pod {pod.name}"
        f" has been frozen for {heartbeat.stale_seconds:.0f} s."
    )
    return Fault(IncidentKind.HANG, message, Action.REPLACE, rank, pod.node, cause=Cause.NODE)


# How long the whole job may stand still.


def _nearest_limit(observed: ObservedState, status: JobStatus, stall: Stall) -> _Limit:
    """Return the limit that runs out first."""
    timeout = observed.job.spec.hangs.timeout_seconds
    if timeout and stall.loop_seconds is not None:
        return stall.loop_seconds, timeout
    factor = _MARGIN ** min(_repeated_hangs(observed, status, stall), 5)
    limits = [*_limits_without_proof(status, stall, factor), _limit_of_deadlock(status, stall, factor)]
    return min(((waited, max(limit, timeout or 0)) for waited, limit in limits), key=lambda each: each[1] - each[0])


def _limits_without_proof(status: JobStatus, stall: Stall, factor: int) -> list[_Limit]:
    pauses, scripts_own = status.pauses, max(heartbeat.collective_timeout_seconds for heartbeat in stall.heartbeats)
    # Before the first step, one rank may prepare the data for hours.
    waited = stall.idle_seconds if stall.is_starting else stall.held_up_seconds
    limits = [(waited, max(_LONGEST_SECONDS, _MARGIN * pauses.longest_seconds))]
    if stall.loop_seconds is not None:
        longest = pauses.longest_seconds if stall.stalled else pauses.longest_idle_seconds
        limits.append((stall.idle_seconds, max(_IDLE_SECONDS, _MARGIN_WITH_EVIDENCE * longest)))
    return [(waited, max(limit * factor, scripts_own)) for waited, limit in limits]


def _limit_of_deadlock(status: JobStatus, stall: Stall, factor: int) -> _Limit:
    """Return the limit for when every rank is in a collective, the same one or not, or on a stuck GPU."""
    seconds, has_gpus = stall.deadlock_seconds, stall.stalled or any(rank.state.waits_on_gpu for rank in stall.ranks)
    if not seconds or (stall.has_outside_ranks and not stall.stalled) or (stall.is_starting and has_gpus):
        return 0.0, math.inf
    if not has_gpus:
        limit = _SETTING_UP_SECONDS if stall.is_starting else _DEADLOCK_SECONDS
        return min(stall.quiet, seconds + _DEADLOCK_SECONDS - _PROOF_SECONDS), limit
    # A GPU that is only slow looks the same, so the job's own pauses count.
    knows_a_step = stall.steps > 1 or any(heartbeat.training_seconds for heartbeat in stall.heartbeats)
    least = _STUCK_GPU_SECONDS if stall.stalled else _DEADLOCK_SECONDS
    least = least if knows_a_step else _SETTING_UP_SECONDS
    return seconds, factor * max(least, _MARGIN_WITH_EVIDENCE * status.pauses.longest_seconds)


def _repeated_hangs(observed: ObservedState, status: JobStatus, stall: Stall) -> int:
    """Return how often the same rank has hung at this step. It may be in a pause that was never allowed to end."""
    repeats = failure_policy.hangs_at_this_step(observed, status)
    awaited = {rank.state.rank for rank in stall.awaited or stall.stalled}
    is_another_rank = repeats and awaited and status.open_incident.rank not in (None, *awaited)
    return 0 if is_another_rank else repeats


def _requeue_and_check_limit(observed: ObservedState, decision: Decision, waited: float, limit: float) -> bool:
    """Return whether `waited` has reached `limit`. Always requeue, since routine heartbeats trigger no reconcile."""
    interval = max(_REQUEUE_SECONDS, observed_state.min_requeue_seconds(observed))
    decision.requeue_at(observed.now + min(interval, max(0.5, limit - waited)))
    return waited >= limit


# Reporting.


def _warn_of_stall(observed: ObservedState, decision: Decision, stall: Stall) -> None:
    """Emit Stalled once for each stall, unless the ranks may just be in a long step or preparing for the first."""
    pauses = decision.status.pauses
    if (
        pauses.stall_time is not None
        or not stall.ranks
        or not _requeue_and_check_limit(observed, decision, stall.quiet, _REPORT_SECONDS)
    ):
        return
    is_unusual = stall.someone_waits or (
        stall.steps > 1 and stall.quiet >= _MARGIN_WITH_EVIDENCE * pauses.longest_seconds
    )
    if stall.idle_seconds >= _PROOF_SECONDS or (stall.loop_seconds is not None and is_unusual):
        pauses.stall_time = observed.now - stall.quiet
        decision.warn("Stalled", stalls.diagnose(stall, "has stalled").message)


def _fault_of_hang(observed: ObservedState, decision: Decision, members: Members, stall: Stall) -> Fault | None:
    """Return the fault of a stall that has passed its limit, or None while evidence of a culprit may still come.

    A short timeout expires before peers have confirmed the loss of a node, so a pod that fell silent then is blamed.
    """
    if (hang := _fault_of_lingering_crash(observed, stall) or _hang(stalls.diagnose(stall, "hangs"))).node:
        return hang
    began = observed.now - stall.quiet
    silences = [(pod, faults.silent_since(observed, pod)) for pod in members if pod and observed.report(pod)]
    if lost := [pod for pod, since in silences if since is not None and abs(since - began) <= _EVIDENCE_SECONDS]:
        return faults.fault_of_lost_node(observed, decision.status, lost, proof="the job has hung since")
    return hang if _requeue_and_check_limit(observed, decision, stall.quiet, _EVIDENCE_SECONDS) else None


def _hang(diagnosis: stalls.Diagnosis) -> Fault:
    """Return the fault. It is no strike against the node: the script and its data are likelier causes."""
    rank, node = (diagnosis.culprit.state.rank, diagnosis.culprit.pod.node) if diagnosis.culprit else (None, None)
    return Fault(IncidentKind.HANG, diagnosis.message, Action.RESTART, rank, node, cause=Cause.UNKNOWN)
