"""The evidence about a job in which no step or collective finishes, and the rank that it points to.

`Stall` combines the heartbeats of all members. The `diagnose` functions name the rank that holds the others up, and say
what was seen of it. `hangs.py` decides whether the stall is a hang.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from rtj.cluster.pods import Pod
from rtj.policy.decision import with_tail
from rtj.policy.observed_state import Members, ObservedState
from rtj.text import plural
from trainer_sidecar.protocol.heartbeat import Activity, Blocker, Heartbeat, RankState
from trainer_sidecar.protocol.pod import AttemptReport

_IDLE_SECONDS = 5.0
_BLOCKED = {
    Blocker.LOCK: "it is deadlocked: it waits for a lock, a queue or a thread, and no thread can end the wait",
    Blocker.DEADLOCKED_WORKER: "a worker of its data loader is deadlocked",
    Blocker.STOPPED_WORKER: "a worker of its data loader is stopped by a signal",
}


@dataclass(frozen=True)
class RankEvidence:
    """One rank's state, as its pod's heartbeat reports it."""

    pod: Pod
    state: RankState
    quiet_seconds: float  # of its pod

    @property
    def still_seconds(self) -> float:
        """For a rank that waits or whose GPU is stalled: the time since it last made progress."""
        return self.state.stalled_seconds or self.quiet_seconds - self.state.waiting_from


@dataclass(frozen=True)
class Stall:
    """The members' heartbeats, taken together. While the ranks make progress, `quiet` stays near 0."""

    runs: Sequence[AttemptReport | None]  # of the connected members
    live: Sequence[tuple[Pod, Heartbeat]]
    all_connected: bool
    seconds_since_exit: float = math.inf  # of the last pod whose ranks have all exited

    @classmethod
    def of(cls, observed: ObservedState, attempt: int, members: Members) -> Self | None:
        runs = [(pod, observed.run(pod, attempt)) for pod in members if pod and observed.is_connected(pod)]
        live = [(pod, run.heartbeat) for pod, run in runs if run and run.alive and run.heartbeat]
        return cls([run for _, run in runs], live, len(runs) == len(members)) if live else None

    @cached_property
    def heartbeats(self) -> list[Heartbeat]:
        return [heartbeat for _, heartbeat in self.live]

    @cached_property
    def ranks(self) -> list[RankEvidence]:
        fresh = ((pod, heartbeat) for pod, heartbeat in self.live if not heartbeat.stale_seconds)
        return [
            RankEvidence(pod, state, heartbeat.quiet_seconds) for pod, heartbeat in fresh for state in heartbeat.ranks
        ]

    @cached_property
    def awaited(self) -> list[RankEvidence]:
        return [rank for rank in self.ranks if rank.state.is_awaited]

    @cached_property
    def stalled(self) -> list[RankEvidence]:
        """The ranks whose GPU is stuck, or else is in a collective that can't be seen."""
        return [rank for rank in self.ranks if rank.state.stalled_seconds]

    @cached_property
    def quiet(self) -> float:
        """The seconds since any pod last finished a step or a collective, or exited."""
        return min(self.seconds_since_exit, *(heartbeat.quiet_seconds for heartbeat in self.heartbeats))

    @property
    def exited_pods(self) -> int:
        return sum(run.started_at is not None and not run.alive for run in self.runs if run)

    @property
    def steps(self) -> int:
        return max(heartbeat.steps for heartbeat in self.heartbeats)

    @property
    def has_all_heartbeats(self) -> bool:
        """Whether every connected member with running ranks sends heartbeats. One that sends none may be at work."""
        return all(run and run.started_at is not None and (run.heartbeat or not run.alive) for run in self.runs)

    @cached_property
    def sees_all_ranks(self) -> bool:
        return self.all_connected and all(
            heartbeat.ranks and not heartbeat.stale_seconds for heartbeat in self.heartbeats
        )

    @property
    def has_outside_ranks(self) -> bool:
        """Whether the process group has ranks that no pod reports, such as an inference server's."""
        heartbeats = [run.heartbeat for run in self.runs if run and run.heartbeat]
        return sum(heartbeat.joined_ranks for heartbeat in heartbeats) < max(
            heartbeat.world_size for heartbeat in heartbeats
        )

    @property
    def someone_waits(self) -> bool:
        return any(rank.state.waiting for rank in self.ranks)

    @property
    def is_starting(self) -> bool:
        return any(heartbeat.activity is Activity.STARTING for heartbeat in self.heartbeats)

    @cached_property
    def loop_seconds(self) -> float | None:
        """How long the training loop has been quiet, or None if the job is outside it.

        Ranks that have gone on to a save, and only wait there for one that has not, leave the job in the loop.
        """
        outside = [heartbeat for heartbeat in self.heartbeats if heartbeat.activity is not Activity.STEPPING]
        has_exits = not all(run and run.alive for run in self.runs)
        if has_exits or any(heartbeat.stale_seconds or not heartbeat.ranks for heartbeat in outside):
            return None
        ahead = [(heartbeat, state) for heartbeat in outside for state in heartbeat.ranks if not state.in_loop]
        is_any_inside = len(outside) < len(self.heartbeats) or any(rank.state.in_loop for rank in self.ranks)
        if not (is_any_inside and all(state.waiting for _, state in ahead)):
            return None
        return min([self.quiet, *(heartbeat.quiet_seconds - state.waiting_from for heartbeat, state in ahead)])

    @property
    def deadlock_seconds(self) -> float:
        """For how long every rank has been in a collective, or on a stuck GPU, with no progress."""
        if not self.sees_all_ranks or self.awaited or any(rank.state.may_go_on for rank in self.ranks):
            return 0.0
        if not (self.stalled or any(heartbeat.world_size for heartbeat in self.heartbeats)):
            return 0.0  # pods of the first release report no process group, nor whether a wait may still end
        return min(self.quiet, *(rank.still_seconds for rank in self.ranks))

    @property
    def idle_seconds(self) -> float:
        """For how long no rank has worked, or gone from one wait to another."""
        if not self.sees_all_ranks:
            return 0.0
        if not self.awaited:
            occupied = [rank.state.idle_seconds for rank in self.ranks if rank.state.may_go_on]
            return min(self.quiet, *(rank.still_seconds for rank in self.ranks), *occupied)
        stalls = [rank.state.stalled_seconds for rank in self.stalled]
        return min(self.quiet, *(rank.state.idle_seconds for rank in self.awaited), *stalls)

    @property
    def held_up_seconds(self) -> float:
        """For how long the job has been held up. Ranks that work while no other waits for them hold nothing up."""
        return self.quiet if self.someone_waits else self.idle_seconds


@dataclass(frozen=True)
class Diagnosis:
    """The rank that holds the job up, if one can be named, and the message that says so."""

    culprit: RankEvidence | None
    headline: str
    stack: str = ""

    @property
    def message(self) -> str:
        return with_tail(self.headline, self.stack)


def diagnose_stopped(stall: Stall, rank: RankEvidence) -> Diagnosis:
    return _with_culprit(stall, rank, f"has been stopped by a signal for {rank.state.stopped_seconds:.0f} s")


def diagnose_blocked(stall: Stall, rank: RankEvidence) -> Diagnosis:
    return _with_culprit(
        stall,
        rank,
        f"hangs: {_describe_quiet(stall)}, {_BLOCKED[rank.state.blocker]}",
        _missed_collectives(stall.ranks),
    )


def diagnose(stall: Stall, verb: str) -> Diagnosis:
    """Name the culprit of a stall. `verb` is what the message says of it, or of the job: "hangs" or "has stalled"."""
    ranks, awaited, behind = stall.ranks, stall.awaited, _missed_collectives(stall.ranks)
    what = f"{verb}: {_describe_quiet(stall)}"
    if stall.stalled and stall.sees_all_ranks and not awaited:
        return _diagnose_stuck_gpu(stall, what)
    # A rank that is behind in one group and waits in another is only a link in the chain.
    suspects = [rank for rank in awaited if rank.state.rank in behind]
    if not suspects and stall.sees_all_ranks and (stall.someone_waits or stall.stalled or len(ranks) == 1):
        suspects = awaited or [rank for rank in ranks if rank.state.may_go_on]
        suspects = suspects or _minority_ranks(ranks, behind)
    if stall.deadlock_seconds:
        what += ", every rank waits for another" + (" in collectives that don't match" if behind else "")
    if not suspects:
        return _without_culprit(what, ranks)
    culprit = max(suspects, key=lambda rank: (rank.state.blocked_seconds, rank.state.idle_seconds, -rank.state.rank))
    is_idle = not culprit.state.waiting and culprit.state.idle_seconds >= _IDLE_SECONDS
    return _with_culprit(stall, culprit, what + (", it is idle" if is_idle else ""), behind)


def _minority_ranks(ranks: Sequence[RankEvidence], behind: dict[int, str]) -> list[RankEvidence]:
    """Where ranks are in different collectives, return those of the smallest group, which are taken to be wrong."""
    counts = Counter(behind.values())
    rarest = [absence for absence, count in counts.items() if count == min(counts.values())]
    return [rank for rank in ranks if [behind.get(rank.state.rank)] == rarest]


def _diagnose_stuck_gpu(stall: Stall, what: str) -> Diagnosis:
    """Name the one stalled rank without a collective queued. Those with one may only be waiting in it."""
    suspects = [rank for rank in stall.stalled if not rank.state.waiting] or stall.stalled
    if len(suspects) > 1:
        return _without_culprit(f"{what}, the GPUs of {len(stall.stalled)} ranks stand still", stall.stalled)
    [culprit] = suspects
    return _with_culprit(
        stall, culprit, f"{what}, and its GPU has been stuck for {culprit.state.stalled_seconds:.0f} s"
    )


def _describe_quiet(stall: Stall) -> str:
    return f"no step or collective has finished for {stall.quiet:.0f} s"


def _with_culprit(stall: Stall, culprit: RankEvidence, what: str, behind: dict[int, str] | None = None) -> Diagnosis:
    rank = culprit.state.rank
    what += f", {behind[rank]}" if behind and rank in behind else ""
    waiting = sum(each.state.waiting and each is not culprit for each in stall.ranks)
    headline = f"Rank {rank} on {culprit.pod.node} {what}."
    if waiting:
        headline += f" {plural(waiting, 'rank')} {'waits' if waiting == 1 else 'wait'} for it."
    return Diagnosis(culprit, headline, culprit.state.stack)


def _without_culprit(what: str, ranks: Sequence[RankEvidence]) -> Diagnosis:
    headline = f"The job {what}, and no rank can be named."
    if shown := next((rank.state for rank in ranks if rank.state.stack), None):
        return Diagnosis(None, f"{headline} Rank {shown.rank} is at:", shown.stack)
    return Diagnosis(None, headline)


def _missed_collectives(ranks: Sequence[RankEvidence]) -> dict[int, str]:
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
