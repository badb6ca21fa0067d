"""Works out from the heartbeat records which processes are ranks, and what the pod as a whole is doing. Pure.

The supervisor can't simply take the processes that it started: each may be a shell, a launcher that starts ranks of its
own, or several scripts in a row.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from trainer_sidecar.protocol.heartbeat import Activity
from trainer_sidecar.protocol.telemetry_file import HeartbeatRecord, LoopPhase, RankCertainty

_ADVANCES_OF_A_LOOP = 120  # a minute's worth at least, since a script's set-up runs collectives too


@dataclass
class TorchProcess:
    """A process with a telemetry file.

    The supervisor started this process, or an ancestor of it, as rank `spawned_rank`. A script that starts ranks of its
    own gives them other numbers, which are their `rank`.
    """

    spawned_rank: int
    pid: int
    start_ticks: int
    path: str
    record: HeartbeatRecord
    alive: bool = True

    @property
    def rank(self) -> int:
        return int(self.record.rank)

    @property
    def trains(self) -> bool:
        return self.record.evidence >= RankCertainty.TRAINS


def ranks_among(processes: Iterable[TorchProcess]) -> list[TorchProcess]:
    """Return the live ranks, without launchers such as the caller of `mp.spawn`, or a rank's helpers."""
    live = [process for process in processes if process.alive]
    training = {process.spawned_rank for process in live if process.trains}
    chosen: dict[tuple[int, int], TorchProcess] = {}
    for process in sorted(live, key=lambda each: (-each.record.evidence, each.record.created_at)):
        if process.trains or process.spawned_rank not in training:
            chosen.setdefault((process.spawned_rank, process.rank), process)
    return list(chosen.values())


def steps_of(processes: Iterable[TorchProcess]) -> int:
    """Return the furthest rank's steps. A shell may have run several scripts as that rank."""
    steps: Counter[tuple[int, int]] = Counter()
    for process in processes:
        steps[process.spawned_rank, process.rank] += int(process.record.steps)
    return max(steps.values(), default=0)


def step_times(processes: Iterable[TorchProcess]) -> tuple[float | None, float | None]:
    """Return the Unix times of the first step and the last."""
    records = [process.record for process in processes if process.record.steps]
    first = min((record.first_step_time for record in records), default=0)
    return first or None, max((record.last_step_time for record in records), default=0) or None


def world_of(processes: Collection[TorchProcess]) -> tuple[int, int]:
    """Return the size of the largest default process group, and how many of its ranks this pod has run."""
    size = int(max(process.record.world_size for process in processes))
    return size, len({process.rank for process in processes if 0 < process.record.world_size == size})


def spans_pods(processes: Collection[TorchProcess]) -> bool:
    """Whether a process group has had ranks outside this pod. It seems so until the pod's last rank has joined."""
    ranks: defaultdict[float, set[int]] = defaultdict(set)
    for process in processes:
        ranks[process.record.world_size].add(process.rank)
    return any(size > len(own) for size, own in ranks.items()) or any(each.record.has_other_peers for each in processes)


def have_restarted(processes: Collection[TorchProcess]) -> bool:
    """Whether every live rank began after the last of the earlier ones had ended."""
    ends = [process.record.sampled_at for process in processes if process.trains and not process.alive]
    starts = [process.record.created_at for process in processes if process.trains and process.alive]
    return bool(ends and starts) and min(starts) > max(ends)


def is_looping(record: HeartbeatRecord) -> bool:
    """Whether the process is in its training loop."""
    if record.phase != LoopPhase.NO_SESSION:
        return record.phase == LoopPhase.STEPPING
    return record.steps > 0 or record.advances >= _ADVANCES_OF_A_LOOP


def activity_of(processes: Collection[TorchProcess]) -> Activity:
    ranks = ranks_among(processes)
    phases = {process.record.phase for process in ranks}
    if has_lost_a_rank(processes):
        return Activity.ENDING
    if LoopPhase.SAVING in phases:
        return Activity.SAVING
    if any(process.trains and process.record.phase == LoopPhase.ENDING for process in ranks):
        return Activity.ENDING
    return Activity.STEPPING if any(is_looping(process.record) for process in ranks) else Activity.STARTING


def has_lost_a_rank(processes: Collection[TorchProcess]) -> bool:
    """Whether a rank has exited below a process that lives on, and no later script has taken its place."""
    ranks = ranks_among(processes)
    live = {(process.spawned_rank, process.rank) for process in ranks}
    newest: defaultdict[int, float] = defaultdict(float)
    for process in ranks:
        newest[process.spawned_rank] = max(newest[process.spawned_rank], process.record.created_at)
    return any(
        process.trains
        and (process.spawned_rank, process.rank) not in live
        and newest[process.spawned_rank] < max(process.record.sampled_at, process.record.progress_at)
        for process in processes
    )
