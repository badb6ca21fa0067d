"""Telling a hang from a pause, and naming the rank that the others wait for.

A false restart is worse than a slow one. So how long a job may be quiet depends on the evidence that it is stuck, and
on the pauses that it has come through before.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rtj.api.objects import Pod
from rtj.api.status import Action, Cause, IncidentKind, JobStatus
from rtj.policy import budget, load, losses
from rtj.policy.decision import Decision
from rtj.policy.fault import Blame, Fault, with_tail
from rtj.policy.members import Members, first_rank
from rtj.policy.situation import Situation
from trainer_sidecar.protocol.pulse import Activity, Pulse, RankState

_STOPPED_SECONDS = 10.0
_IDLE_PEER_SECONDS = 20.0
_STUCK_GPU_SECONDS = 40.0
_DEADLOCK_SECONDS = 120.0
_KNOWN_PAUSES_SECONDS = 180.0
_UNKNOWN_PAUSE_SECONDS = 1800.0
_PAUSES_TO_KNOW = 3
_STEPS_TO_KNOW = 5  # nothing is learned from the first
_MARGIN_WITH_EVIDENCE = 2
_MARGIN = 4
_LOOK_SECONDS = 5.0
_EVIDENCE_SECONDS = 5.0  # by then the ranks have told where they are, and a dead node's silence shows


@dataclass(frozen=True)
class _Rank:
    pod: Pod
    state: RankState
    quiet_seconds: float  # of its pod


@dataclass(frozen=True)
class _Spell:
    """What is known of the job's present quiet spell."""

    pulses: Sequence[Pulse]
    ranks: Sequence[_Rank]
    stepping: bool
    sees_all: bool

    @property
    def quiet(self) -> float:
        return min(pulse.quiet_seconds for pulse in self.pulses)

    @property
    def awaited(self) -> list[_Rank]:
        return [rank for rank in self.ranks if not (rank.state.waiting or rank.state.stalled_seconds)]

    @property
    def stalled(self) -> list[_Rank]:
        """The ranks whose GPU is stuck, or else is in a collective that can't be seen."""
        return [rank for rank in self.ranks if rank.state.stalled_seconds]

    @property
    def someone_waits(self) -> bool:
        return any(rank.state.waiting for rank in self.ranks)

    @property
    def is_ordinary(self) -> bool:
        return self.stepping and not any(state.in_pause for pulse in self.pulses for state in pulse.ranks)

    @property
    def stuck(self) -> float:
        """For how long no rank has worked, or gone from one wait to another."""
        if not self.sees_all:
            return 0.0
        stalls = [rank.state.stalled_seconds for rank in self.stalled]
        if awaited := self.awaited:
            return min(self.quiet, *(rank.state.idle_seconds for rank in awaited), *stalls)
        return min(rank.state.stalled_seconds or rank.quiet_seconds - rank.state.waiting_from for rank in self.ranks)

    @property
    def held_up(self) -> float:
        """Ranks that work while nobody waits for them are never taken for hung."""
        return self.quiet if self.someone_waits else self.stuck


def learn_pauses(situation: Situation, status: JobStatus) -> None:
    if pulses := situation.pulses(status.attempt):
        pauses = status.pauses
        quiet, idle = max(p.longest_quiet_seconds for p in pulses), max(p.longest_idle_seconds for p in pulses)
        pauses.count = max(pauses.count, *(pulse.pauses for pulse in pulses))
        pauses.longest_seconds = max(pauses.longest_seconds, round(quiet, 1))
        pauses.longest_idle_seconds = max(pauses.longest_idle_seconds, round(idle, 1))


def find_hang(situation: Situation, decision: Decision, members: Members) -> Fault | None:
    status, timeout = decision.status, situation.job.spec.hangs.timeout_seconds
    runs = [(pod, situation.run(pod, status.attempt)) for pod in members if pod and situation.is_heard(pod)]
    live = [(pod, run.pulse) for pod, run in runs if run and run.alive and run.pulse]
    if not live or timeout == math.inf:
        return None
    pulses = [pulse for _, pulse in live]
    fresh = [(pod, pulse) for pod, pulse in live if not pulse.stale_seconds]
    ranks = [_Rank(pod, state, pulse.quiet_seconds) for pod, pulse in fresh for state in pulse.ranks]

    stopped = max(ranks, key=lambda rank: rank.state.stopped_seconds, default=None)
    if stopped and _is_due(situation, decision, stopped.state.stopped_seconds, timeout or _STOPPED_SECONDS):
        return _fault(stopped, f"has been stopped by a signal for {stopped.state.stopped_seconds:.0f} s", ranks)
    if any(run is None or run.started_at is None or (run.alive and run.pulse is None) for _, run in runs):
        return None  # a pod that tells nothing of its ranks may be the one at work

    stepping = all(run and run.alive for _, run in runs) and all(p.activity is Activity.STEPPING for p in pulses)
    sees_all = len(runs) == len(members) and all(pulse.ranks and not pulse.stale_seconds for pulse in pulses)
    spell = _Spell(pulses, ranks, stepping, sees_all)
    if len(fresh) < len(live):
        return _find_frozen(situation, decision, spell, *max(live, key=lambda each: each[1].stale_seconds))
    if timeout is None:
        waited, limit = _learned_limit(situation, status, spell)
    elif stepping:
        waited, limit = spell.quiet, timeout
    else:
        waited, limit = spell.held_up, max(timeout, _UNKNOWN_PAUSE_SECONDS)
    return _blame(situation, decision, members, spell) if _is_due(situation, decision, waited, limit) else None


def _blame(situation: Situation, decision: Decision, members: Members, spell: _Spell) -> Fault | None:
    """A short timeout runs out before a dead node's peers have confirmed its loss."""
    if (hang := _name_the_culprit(spell)).node:
        return hang
    began = situation.now - spell.quiet
    silences = [(pod, losses.silent_since(situation, pod)) for pod in members if pod and situation.report(pod)]
    if lost := [pod for pod, since in silences if since is not None and abs(since - began) <= _EVIDENCE_SECONDS]:
        return losses.fault_of_loss(situation, decision.status, lost, proof="the job has hung since")
    return hang if _is_due(situation, decision, spell.quiet, _EVIDENCE_SECONDS) else None


def _find_frozen(situation: Situation, decision: Decision, spell: _Spell, pod: Pod, pulse: Pulse) -> Fault | None:
    """A supervisor that has stopped reporting would not restart its ranks, so its pod must go."""
    status, timeout = decision.status, situation.job.spec.hangs.timeout_seconds
    if spell.is_ordinary and spell.someone_waits and not spell.awaited:
        limit = timeout or max(_IDLE_PEER_SECONDS, _MARGIN_WITH_EVIDENCE * status.pauses.longest_seconds)
    else:
        limit = max(timeout or 0, _UNKNOWN_PAUSE_SECONDS, _MARGIN * status.pauses.longest_seconds)
    if not _is_due(situation, decision, min(spell.quiet, pulse.stale_seconds), limit):
        return None
    rank = first_rank(situation, pod.node_rank, status.attempt)
    message = (
        f"Rank {rank} on {pod.node} hangs: the trainer container of pod {pod.name}"
        f" has been frozen for {pulse.stale_seconds:.0f} s."
    )
    return Fault(IncidentKind.HANG, message, Action.REPLACE, rank, pod.node, cause=Cause.NODE, blame=Blame.SUSPECTED)


def _learned_limit(situation: Situation, status: JobStatus, spell: _Spell) -> tuple[float, float]:
    """Return how long the job has looked stuck, and how long it may."""
    pauses, steps = status.pauses, max(pulse.steps for pulse in spell.pulses)
    # Before the first step, one rank may prepare the data for hours.
    starting = any(pulse.activity is Activity.STARTING for pulse in spell.pulses)
    longest = _MARGIN * pauses.longest_seconds
    options = [(spell.stuck if starting else spell.held_up, max(_UNKNOWN_PAUSE_SECONDS, longest))]
    if spell.is_ordinary and spell.sees_all:
        if pauses.count >= _PAUSES_TO_KNOW:
            options.append((spell.stuck, max(_KNOWN_PAUSES_SECONDS, longest)))
        if not spell.awaited:
            knows_a_step = steps > 1 or any(pulse.training_seconds for pulse in spell.pulses)
            least = _STUCK_GPU_SECONDS if spell.stalled and knows_a_step else _DEADLOCK_SECONDS
            options.append((spell.stuck, max(least, _MARGIN_WITH_EVIDENCE * pauses.longest_seconds)))
        # A loop without steps has run for a minute.
        elif (spell.someone_waits or spell.stalled) and not 0 < steps < _STEPS_TO_KNOW:
            options.append((spell.stuck, max(_IDLE_PEER_SECONDS, _MARGIN_WITH_EVIDENCE * pauses.longest_idle_seconds)))
    doubt = _MARGIN ** min(_repeats(situation, status, spell), 5)
    return min(((waited, limit * doubt) for waited, limit in options), key=lambda option: option[1] - option[0])


def _repeats(situation: Situation, status: JobStatus, spell: _Spell) -> int:
    """A rank that "hangs" at the same step again may be in a pause that has never been let run to its end."""
    repeats = budget.hangs_at_this_step(situation, status)
    awaited = {rank.state.rank for rank in spell.awaited or spell.stalled}
    is_another_rank = repeats and awaited and status.incidents[-1].rank not in (None, *awaited)
    return 0 if is_another_rank else repeats


def _is_due(situation: Situation, decision: Decision, waited: float, limit: float) -> bool:
    """A pulse causes no pass unless it becomes overdue, so this asks for the next look."""
    look = max(_LOOK_SECONDS, load.look_seconds(situation))
    decision.wake(situation.now + min(look, max(0.5, limit - waited)))
    return waited >= limit


def _name_the_culprit(spell: _Spell) -> Fault:
    ranks, awaited, behind = spell.ranks, spell.awaited, _behind(spell.ranks)
    quiet = f"no step or collective has finished for {spell.quiet:.0f} s"
    if spell.stalled and spell.sees_all and not awaited:
        return _name_the_stuck_gpu(spell, quiet)
    # A rank that is behind in one group and waits in another is only a link in the chain.
    suspects = [rank for rank in awaited if rank.state.rank in behind]
    if not suspects and spell.sees_all and (spell.someone_waits or spell.stalled or len(ranks) == 1):
        suspects = awaited or [rank for rank in ranks if rank.state.rank in behind]
    if not suspects:
        return _unnamed(quiet, ranks)
    culprit = max(suspects, key=lambda rank: (rank.state.idle_seconds, -rank.state.rank))
    details = [f"hangs: {quiet}"]
    if not culprit.state.waiting and culprit.state.idle_seconds >= _LOOK_SECONDS:
        details.append("it is idle")
    if culprit.state.rank in behind:
        details.append(behind[culprit.state.rank])
    return _fault(culprit, ", ".join(details), ranks)


def _name_the_stuck_gpu(spell: _Spell, quiet: str) -> Fault:
    """Of several stalled ranks, those with a collective queued may only be waiting in it."""
    suspects = [rank for rank in spell.stalled if not rank.state.waiting] or spell.stalled
    if len(suspects) > 1:
        return _unnamed(f"{quiet}, the GPUs of {len(spell.stalled)} ranks stand still", spell.stalled)
    [culprit] = suspects
    return _fault(
        culprit, f"hangs: {quiet}, and its GPU has been stuck for {culprit.state.stalled_seconds:.0f} s", spell.ranks
    )


def _unnamed(what: str, ranks: Sequence[_Rank]) -> Fault:
    message = f"The job hangs: {what}, and no rank can be named."
    if shown := next((rank.state for rank in ranks if rank.state.stack), None):
        message = with_tail(f"{message} Rank {shown.rank} is at:", shown.stack)
    return Fault(IncidentKind.HANG, message, Action.RESTART, cause=Cause.UNKNOWN)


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
