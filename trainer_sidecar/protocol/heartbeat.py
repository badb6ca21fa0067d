"""Signs of life in one pod's ranks, from which the operator tells a hang from a pause.

A *beat* is a finished step or collective, a send or receive on gloo, or a replay of a CUDA graph, in any of the pod's
ranks. All times are durations on the pod's own monotonic clock, so clocks that disagree do no harm.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Activity(str, enum.Enum):
    STARTING = "Starting"  # up to the end of the first step
    STEPPING = "Stepping"
    SAVING = "Saving"  # or validating, or writing a trace; a script's own saves are not known
    ENDING = "Ending"  # past the training loop, or a rank has exited


class Blocker(str, enum.Enum):
    """What a rank waits for that will never come."""

    LOCK = "Lock"  # or a queue, an event or a thread, and no other thread is left that could end the wait
    DEADLOCKED_WORKER = "DeadlockedWorker"  # of its data loader
    STOPPED_WORKER = "StoppedWorker"


@dataclass(frozen=True)
class CollectiveCounts:
    """How many collectives of one process group a rank has got how far with."""

    group: str  # the same on all of the group's ranks, and for no other group
    queued: int
    started: int  # on a GPU the host runs ahead, so this can be below `queued`
    finished: int


@dataclass(frozen=True)
class RankState:
    rank: int
    stopped_seconds: float = 0.0  # how long it has been stopped by a signal, without running at all
    idle_seconds: float = 0.0  # how long it and the processes below it have done next to no computing or I/O
    waiting: bool = False  # it is in a collective, send or receive that has not finished
    sequences: tuple[CollectiveCounts, ...] = ()  # empty where they can't be read, or may be out of date
    stack: str = ""  # of its main thread, as in a traceback; sent only for the pod's likeliest culprits
    waiting_from: float = (
        0.0  # the pod's `quiet_seconds` when it came to the wait that it is in now, or data last moved
    )
    stalled_seconds: float = 0.0  # how long its host and its GPU have stood still, outside any known wait for a rank
    waits_on_gpu: bool = False
    may_go_on: bool = (
        False  # it is `waiting`, but may not be held up by that: it sleeps, reads, or has a thread at work
    )
    in_loop: bool = False  # it is stepping, whatever the pod's other ranks do
    blocked_seconds: float = 0.0  # how long it has been held up by `blocker`
    blocker: Blocker = Blocker.LOCK
    exit_code: int = 0  # with which its script has failed, although the process lives on
    failed_seconds: float = 0.0  # since then, or since it last moved data in bulk
    traceback: str = ""  # of that failure, or else the end of its stderr

    @property
    def is_awaited(self) -> bool:
        """Whether it could be the rank that holds up the others from its host."""
        return not (self.waiting or self.stalled_seconds)


@dataclass(frozen=True)
class Heartbeat:
    activity: Activity = Activity.STARTING
    steps: int = 0  # finished in this attempt
    training_seconds: float = 0.0  # from the first step's end to the last beat
    quiet_seconds: float = 0.0  # since the last beat, or else since the ranks started
    pauses: int = 0  # how many quiet spells, far longer than a usual step, ended in a beat
    longest_quiet_seconds: float = 0.0  # of the spells after the first step that ended in a beat
    longest_idle_seconds: float = 0.0  # the most that a rank was idle and not waiting in such a spell, saves aside
    ranks: tuple[
        RankState, ...
    ] = ()  # the live ranks; sent only after some quiet seconds, or if one is stopped or has failed
    stale_seconds: float = 0.0  # set by the sidecar, which adds it to `quiet_seconds`: the supervisor's silence
    overdue: bool = False  # the training loop has been quiet for `Orders.hang_seconds`
    first_step_at: float | None = None  # the Unix time at which the first of `steps` was finished
    last_step_at: float | None = None
    world_size: int = 0  # of the ranks' default process group; 0 while they have had none
    spans_pods: bool = False  # a process group has had more ranks than this pod runs, or see `telemetry/sampler.py`
    joined_ranks: int = 0  # how many of `world_size` this pod has run
    collective_timeout_seconds: float = 0.0  # the longest that the script has set itself
