"""Telling a hang from a pause, and naming the rank that the others wait for.

A false restart is worse than a slow one. So how long a job may be quiet depends on the evidence that it is stuck, and
on the pauses that it has come through before.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rtj.api.objects import Pod
from rtj.api.status import Action, Cause, IncidentKind, JobStatus
from rtj.policy import budget
from rtj.policy.decision import Decision
from rtj.policy.fault import Blame, Fault, with_tail
from rtj.policy.members import Members
from rtj.policy.situation import Situation
from trainer_sidecar.protocol.pulse import Activity, Pulse, RankState

_STOPPED_SECONDS = 10.0
_IDLE_PEER_SECONDS = 20.0
_DEADLOCK_SECONDS = 120.0
_KNOWN_PAUSES_SECONDS = 180.0
_UNKNOWN_PAUSE_SECONDS = 1800.0
_PAUSES_TO_KNOW = 3
_MARGIN_WITH_EVIDENCE = 2
_MARGIN = 4
_LOOK_SECONDS = 5.0

# A function in a rank's stack that gives a long wait a good reason.
_PAUSE_FUNCTION = re.compile(r"(?im), in (?:\w*_)?(?:save|eval|validat|export|upload|download|state_dict)\w*$")


@dataclass(frozen=True)
class _Rank:
    pod: Pod
    state: RankState


def learn_pauses(situation: Situation, status: JobStatus) -> None:
    pauses = status.pauses
    for pulse in situation.pulses(status.attempt):
        pauses.count = max(pauses.count, pulse.pauses)
        pauses.longest_seconds = max(pauses.longest_seconds, round(pulse.longest_quiet_seconds, 1))
        pauses.longest_idle_seconds = max(pauses.longest_idle_seconds, round(pulse.longest_idle_seconds, 1))


def find_hang(situation: Situation, decision: Decision, members: Members) -> Fault | None:
    status, timeout = decision.status, situation.job.spec.hangs.timeout_seconds
    runs = [(pod, situation.run(pod, status.attempt)) for pod in members if pod and situation.is_heard(pod)]
    pulses = [run.pulse for _, run in runs if run and run.alive and run.pulse]
    if not pulses or timeout == math.inf:
        return None
    ranks = [_Rank(pod, state) for pod, run in runs if run and run.alive and run.pulse for state in run.pulse.ranks]

    stopped = max(ranks, key=lambda rank: rank.state.stopped_seconds, default=None)
    if stopped and _is_due(situation, decision, stopped.state.stopped_seconds, timeout or _STOPPED_SECONDS):
        return _fault(stopped, f"has been stopped by a signal for {stopped.state.stopped_seconds:.0f} s", ranks)
    if any(run is None or run.started_at is None or (run.alive and run.pulse is None) for _, run in runs):
        return None  # a pod that tells nothing of its ranks may be the one at work

    quiet = min(pulse.quiet_seconds for pulse in pulses)
    stepping = all(run and run.alive for _, run in runs) and all(p.activity is Activity.STEPPING for p in pulses)
    sees_all = len(runs) == len(members) and all(pulse.ranks for pulse in pulses)
    if timeout is None:
        waited, limit = _learned_limit(situation, status, ranks, quiet, stepping, sees_all)
    else:
        waited, limit = quiet, timeout if stepping else max(timeout, _UNKNOWN_PAUSE_SECONDS)
    if not _is_due(situation, decision, waited, limit):
        return None
    return _name_the_culprit(ranks, pulses, sees_all)


def _learned_limit(
    situation: Situation, status: JobStatus, ranks: Sequence[_Rank], quiet: float, stepping: bool, sees_all: bool
) -> tuple[float, float]:
    """Return how long the job has looked stuck, and how long it may."""
    pauses = status.pauses
    awaited = [rank.state for rank in ranks if not rank.state.waiting]
    someone_waits = len(awaited) < len(ranks)
    idle = min([quiet, *(state.idle_seconds for state in awaited)])
    ordinary = stepping and not any(_PAUSE_FUNCTION.search(rank.state.stack) for rank in ranks)

    known = ordinary and pauses.count >= _PAUSES_TO_KNOW
    plain = max(_KNOWN_PAUSES_SECONDS if known else _UNKNOWN_PAUSE_SECONDS, _MARGIN * pauses.longest_seconds)
    # Ranks that work while nobody waits for them are never taken for hung.
    options = [(quiet if someone_waits else idle if sees_all else 0.0, plain)]
    if ordinary and someone_waits and sees_all:
        if awaited:
            options.append((idle, max(_IDLE_PEER_SECONDS, _MARGIN_WITH_EVIDENCE * pauses.longest_idle_seconds)))
        else:
            options.append((quiet, max(_DEADLOCK_SECONDS, _MARGIN_WITH_EVIDENCE * pauses.longest_seconds)))
    # What "hangs" at the same step again may be a pause that has never been let run to its end.
    doubt = _MARGIN ** min(budget.hangs_at_this_step(situation, status), 5)
    return min(((waited, limit * doubt) for waited, limit in options), key=lambda option: option[1] - option[0])


def _is_due(situation: Situation, decision: Decision, waited: float, limit: float) -> bool:
    """Pulses cause no pass, so this asks for the next look."""
    decision.wake(situation.now + min(_LOOK_SECONDS, max(0.5, limit - waited)))
    return waited >= limit


def _name_the_culprit(ranks: Sequence[_Rank], pulses: Sequence[Pulse], sees_all: bool) -> Fault:
    quiet = f"no step or collective has finished for {min(pulse.quiet_seconds for pulse in pulses):.0f} s"
    behind = _behind(ranks)
    awaited = [rank for rank in ranks if not rank.state.waiting]
    # A rank that is behind in one group and waits in another is only a link in the chain.
    suspects = [rank for rank in awaited if rank.state.rank in behind]
    if not suspects and sees_all and (len(awaited) < len(ranks) or len(ranks) == 1):
        suspects = awaited or [rank for rank in ranks if rank.state.rank in behind]
    if not suspects:
        message = f"The job hangs: {quiet}, and no rank can be named."
        if shown := next((rank.state for rank in ranks if rank.state.stack), None):
            message = with_tail(f"{message} Rank {shown.rank} is at:", shown.stack)
        return Fault(IncidentKind.HANG, message, Action.RESTART, cause=Cause.UNKNOWN)
    culprit = max(suspects, key=lambda rank: (rank.state.idle_seconds, -rank.state.rank))
    details = [f"hangs: {quiet}"]
    if not culprit.state.waiting and culprit.state.idle_seconds >= _LOOK_SECONDS:
        details.append("it is idle")
    if culprit.state.rank in behind:
        details.append(behind[culprit.state.rank])
    return _fault(culprit, ", ".join(details), ranks)


def _behind(ranks: Sequence[_Rank]) -> dict[int, str]:
    """Return, by rank, the collective that others have reached and it has not."""
    furthest: dict[str, tuple[int, int]] = {}
    for rank in ranks:
        for each in rank.state.sequences:
            queued, started = furthest.get(each.group, (0, 0))
            furthest[each.group] = max(queued, each.queued), max(started, each.started)
    sequences = [(rank.state.rank, each) for rank in ranks for each in rank.state.sequences]
    # A host that is blocked behind its GPU has queued less too, so this is asked first only of ranks that don't wait.
    waiting = {rank.state.rank for rank in ranks if rank.state.waiting}
    absent = {
        rank: f"and it never entered collective {each.queued + 1} of group {each.group}"
        for rank, each in sequences
        if each.queued < furthest[each.group][0]
    }
    unstarted = {
        rank: f"and its device never started collective {each.started + 1} of group {each.group}"
        for rank, each in sequences
        if each.started < min(each.queued, furthest[each.group][1])
    }
    return absent if absent.keys() - waiting or not unstarted else unstarted


def _fault(culprit: _Rank, what: str, ranks: Sequence[_Rank]) -> Fault:
    rank, node = culprit.state.rank, culprit.pod.node
    waiting = sum(each.state.waiting and each is not culprit for each in ranks)
    headline = f"Rank {rank} on {node} {what}." + (f" {waiting} rank(s) wait for it." if waiting else "")
    message = with_tail(headline, culprit.state.stack)
    return Fault(IncidentKind.HANG, message, Action.RESTART, rank, node, cause=Cause.UNKNOWN, blame=Blame.SUSPECTED)
