"""What the sheets of a run's processes say together: who the ranks are, and what the pod is doing. Pure."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from trainer_sidecar.protocol.heartbeat import Activity
from trainer_sidecar.protocol.rank_file import HeartbeatRecord, LoopPhase, RankEvidence

_ADVANCES_OF_A_LOOP = 120  # a minute's worth at least, since setting up takes collectives too


@dataclass
class TorchProcess:
    """A process with a sheet. `slot` stands for the process that the supervisor started: this one, or one above it."""

    slot: int
    pid: int
    started: int
    path: str
    record: HeartbeatRecord
    alive: bool = True

    @property
    def rank(self) -> int:
        return int(self.record.rank)

    @property
    def trains(self) -> bool:
        return self.record.evidence >= RankEvidence.TRAINS


def ranks_among(members: Iterable[TorchProcess]) -> list[TorchProcess]:
    """Leave out launchers, such as the caller of `mp.spawn`, and helpers that share their rank's number."""
    live = [member for member in members if member.alive]
    training_slots = {member.slot for member in live if member.trains}
    chosen: dict[tuple[int, int], TorchProcess] = {}
    for member in sorted(live, key=lambda each: (-each.record.evidence, each.record.created_at)):
        if member.trains or member.slot not in training_slots:
            chosen.setdefault((member.slot, member.rank), member)
    return list(chosen.values())


def steps_of(members: Iterable[TorchProcess]) -> int:
    """Return the furthest rank's steps. A shell may have run several scripts as that rank."""
    steps: Counter[tuple[int, int]] = Counter()
    for member in members:
        steps[member.slot, member.rank] += int(member.record.steps)
    return max(steps.values(), default=0)


def step_times(members: Iterable[TorchProcess]) -> tuple[float | None, float | None]:
    """Return the Unix times of the first step and the last."""
    sheets = [member.record for member in members if member.record.steps]
    first = min((record.first_step_time for record in sheets), default=0)
    return first or None, max((record.last_step_time for record in sheets), default=0) or None


def world_of(members: Collection[TorchProcess]) -> tuple[int, int]:
    """Return the size of the largest default process group, and how many of its ranks this pod has run."""
    size = int(max(member.record.world_size for member in members))
    return size, len({member.rank for member in members if 0 < member.record.world_size == size})


def spans_pods(members: Collection[TorchProcess]) -> bool:
    """Say whether a process group has had ranks that this pod has not. So it seems until the last of its own joins."""
    ranks: defaultdict[float, set[int]] = defaultdict(set)
    for member in members:
        ranks[member.record.world_size].add(member.rank)
    return any(size > len(own) for size, own in ranks.items()) or any(each.record.has_other_peers for each in members)


def have_started_again(members: Collection[TorchProcess]) -> bool:
    """Say whether every live rank began after the last of the earlier ones had ended."""
    ends = [member.record.sampled_at for member in members if member.trains and not member.alive]
    births = [member.record.created_at for member in members if member.trains and member.alive]
    return bool(ends and births) and min(births) > max(ends)


def is_looping(record: HeartbeatRecord) -> bool:
    if record.phase != LoopPhase.NO_SESSION:
        return record.phase == LoopPhase.STEPPING
    return record.steps > 0 or record.advances >= _ADVANCES_OF_A_LOOP


def activity_of(members: Collection[TorchProcess]) -> Activity:
    ranks = ranks_among(members)
    phases = {member.record.phase for member in ranks}
    if has_lost_a_rank(members):
        return Activity.ENDING
    if LoopPhase.SAVING in phases:
        return Activity.SAVING
    if any(member.trains and member.record.phase == LoopPhase.ENDING for member in ranks):
        return Activity.ENDING
    return Activity.STEPPING if any(is_looping(member.record) for member in ranks) else Activity.STARTING


def has_lost_a_rank(members: Collection[TorchProcess]) -> bool:
    """A rank has exited below a process that lives on, and no later script has taken its place."""
    ranks = ranks_among(members)
    live = {(member.slot, member.rank) for member in ranks}
    newest: defaultdict[int, float] = defaultdict(float)
    for member in ranks:
        newest[member.slot] = max(newest[member.slot], member.record.created_at)
    return any(
        member.trains
        and (member.slot, member.rank) not in live
        and newest[member.slot] < max(member.record.sampled_at, member.record.progress_at)
        for member in members
    )
