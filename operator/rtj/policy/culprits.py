"""Naming the rank that holds a job up, and saying what was seen of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rtj.policy.fault import with_tail
from rtj.policy.stalls import Rank, Stall
from trainer_sidecar.protocol.heartbeat import Blocker

_IDLE_SECONDS = 5.0
_BLOCKED = {
    Blocker.LOCK: "it is deadlocked: it waits for a lock, a queue or a thread, and no thread can end the wait",
    Blocker.DEADLOCKED_WORKER: "a worker of its data loader is deadlocked",
    Blocker.STOPPED_WORKER: "a worker of its data loader is stopped by a signal",
}


@dataclass(frozen=True)
class Finding:
    culprit: Rank | None
    headline: str
    stack: str = ""

    @property
    def message(self) -> str:
        return with_tail(self.headline, self.stack)


def of_stopped(stall: Stall, rank: Rank) -> Finding:
    return _named(stall, rank, f"has been stopped by a signal for {rank.state.stopped_seconds:.0f} s")


def of_blocked(stall: Stall, rank: Rank) -> Finding:
    return _named(stall, rank, f"hangs: {_quiet(stall)}, {_BLOCKED[rank.state.blocker]}", _behind(stall.ranks))


def of_stall(stall: Stall, verb: str) -> Finding:
    """`verb` is what the culprit, or the job, is said to do."""
    ranks, awaited, behind = stall.ranks, stall.awaited, _behind(stall.ranks)
    what = f"{verb}: {_quiet(stall)}"
    if stall.stalled and stall.sees_all and not awaited:
        return _of_stuck_gpu(stall, what)
    # A rank that is behind in one group and waits in another is only a link in the chain.
    suspects = [rank for rank in awaited if rank.state.rank in behind]
    if not suspects and stall.sees_all and (stall.someone_waits or stall.stalled or len(ranks) == 1):
        suspects = awaited or [rank for rank in ranks if rank.state.may_go_on]
        suspects = suspects or _odd_ones_out(ranks, behind)
    if stall.jam_seconds:
        what += ", every rank waits for another" + (" in collectives that don't match" if behind else "")
    if not suspects:
        return _unnamed(what, ranks)
    culprit = max(suspects, key=lambda rank: (rank.state.blocked_seconds, rank.state.idle_seconds, -rank.state.rank))
    is_idle = not culprit.state.waiting and culprit.state.idle_seconds >= _IDLE_SECONDS
    return _named(stall, culprit, what + (", it is idle" if is_idle else ""), behind)


def _odd_ones_out(ranks: Sequence[Rank], behind: dict[int, str]) -> list[Rank]:
    """Where ranks are in different collectives, each is missing from another's. The fewest are taken to be wrong."""
    counts = Counter(behind.values())
    rarest = [absence for absence, count in counts.items() if count == min(counts.values())]
    return [rank for rank in ranks if [behind.get(rank.state.rank)] == rarest]


def _of_stuck_gpu(stall: Stall, what: str) -> Finding:
    """Of several stalled ranks, those with a collective queued may only be waiting in it."""
    suspects = [rank for rank in stall.stalled if not rank.state.waiting] or stall.stalled
    if len(suspects) > 1:
        return _unnamed(f"{what}, the GPUs of {len(stall.stalled)} ranks stand still", stall.stalled)
    [culprit] = suspects
    return _named(stall, culprit, f"{what}, and its GPU has been stuck for {culprit.state.stalled_seconds:.0f} s")


def _quiet(stall: Stall) -> str:
    return f"no step or collective has finished for {stall.quiet:.0f} s"


def _named(stall: Stall, culprit: Rank, what: str, behind: dict[int, str] | None = None) -> Finding:
    rank = culprit.state.rank
    what += f", {behind[rank]}" if behind and rank in behind else ""
    waiting = sum(each.state.waiting and each is not culprit for each in stall.ranks)
    headline = f"Rank {rank} on {culprit.pod.node} {what}." + (f" {waiting} rank(s) wait for it." if waiting else "")
    return Finding(culprit, headline, culprit.state.stack)


def _unnamed(what: str, ranks: Sequence[Rank]) -> Finding:
    headline = f"The job {what}, and no rank can be named."
    if shown := next((rank.state for rank in ranks if rank.state.stack), None):
        return Finding(None, f"{headline} Rank {shown.rank} is at:", shown.stack)
    return Finding(None, headline)


def _behind(ranks: Sequence[Rank]) -> dict[int, str]:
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
