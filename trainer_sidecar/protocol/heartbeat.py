"""The heartbeat in a pod's report, from which the operator tells a hang from a stall that will end.

*Progress* is a finished step or collective, a send or receive on gloo, or a replay of a CUDA graph, in any of the pod's
ranks. A *stall* is the time without any. Durations are measured on the pod's own monotonic clock, so clocks that
disagree do no harm.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

REPORT_SECONDS = 1.0  # the supervisor asks for a heartbeat at least this often
_SAMPLES_PER_TIMEOUT = 6  # a rank describes a stall after 3, so the description is there when the timeout expires
_SHORTEST_TIMEOUT_SECONDS = 1.0
_LONGEST_PERIOD_SECONDS = 0.5


def sampling_period(hang_seconds: float) -> float:
    """Return the seconds between a rank's samples, given the job's hang timeout. The supervisor derives its own."""
    return min(_LONGEST_PERIOD_SECONDS, max(hang_seconds, _SHORTEST_TIMEOUT_SECONDS) / _SAMPLES_PER_TIMEOUT)


class Activity(str, enum.Enum):
    """What a pod's ranks are doing, taken together."""

    STARTING = "Starting"  # up to the end of the first step
    STEPPING = "Stepping"
    SAVING = "Saving"  # or validating, or writing a trace. A script's own saves are not detected
    ENDING = "Ending"  # past the training loop, or a rank has exited


class Blocker(str, enum.Enum):
    """What a rank waits for that will never come."""

    LOCK = "Lock"  # or a queue, an event or a thread, and no other thread is left that could end the wait
    DEADLOCKED_WORKER = "DeadlockedWorker"  # of its data loader
    STOPPED_WORKER = "StoppedWorker"


@dataclass(frozen=True)
class CollectiveCounts:
    """How many collectives of one process group a rank has queued, started and finished."""

    group: str  # the same on all of the group's ranks, and for no other group
    queued: int
    started: int  # on a GPU the host runs ahead, so this can be below `queued`
    finished: int


@dataclass(frozen=True)
class RankState:
    """The evidence about one rank during a stall."""

    rank: int
    stopped_seconds: float = 0.0  # how long it has been stopped by a signal, without running at all
    idle_seconds: float = 0.0  # how long it and the processes below it have done next to no computing or I/O
    waiting: bool = False  # it is in a collective, send or receive that has not finished
    sequences: tuple[CollectiveCounts, ...] = ()  # empty where they can't be read, or may be out of date
    stack: str = ""  # of its main thread, as in a traceback; sent only for the pod's likeliest culprits
    waiting_from: float = 0.0  # the pod's `quiet_seconds` when its present wait began, or when data last moved
    stalled_seconds: float = 0.0  # how long its host and its GPU have stood still, outside any known wait for a rank
    waits_on_gpu: bool = False
    may_go_on: bool = False  # it is `waiting`, but it sleeps, reads or has a busy thread, so it may yet move
    in_loop: bool = False  # it is in its training loop, whatever the pod's other ranks do
    blocked_seconds: float = 0.0  # how long it has been held up by `blocker`
    blocker: Blocker = Blocker.LOCK
    exit_code: int = 0  # with which its script has failed, although the process lives on
    failed_seconds: float = 0.0  # since that failure, or since it last moved data in bulk
    traceback: str = ""  # of that failure, or else the end of its stderr

    @property
    def is_awaited(self) -> bool:
        """Whether its host could be what the other ranks wait for."""
        return not (self.waiting or self.stalled_seconds)


@dataclass(frozen=True)
class Heartbeat:
    """One pod's progress, and its ranks' states if it has stalled."""

    activity: Activity = Activity.STARTING
    steps: int = 0  # finished in this attempt
    training_seconds: float = 0.0  # from the first step's end to the last progress
    quiet_seconds: float = 0.0  # since the last progress, or else since the ranks started
    pauses: int = 0  # how many stalls, far longer than a usual step, have ended by themselves
    longest_quiet_seconds: float = 0.0  # of the stalls after the first step that have ended
    longest_idle_seconds: float = 0.0  # that a rank was idle and not waiting in such a stall, outside saves
    ranks: tuple[RankState, ...] = ()  # the live ranks; sent only in a stall, or if one is stopped or has failed
    stale_seconds: float = 0.0  # how long the supervisor has been silent. The sidecar sets it, and adds it to the stall
    overdue: bool = False  # the training loop has made no progress for the job's `hangs.timeout`
    first_step_at: float | None = None  # the Unix time at which the first of `steps` was finished
    last_step_at: float | None = None
    world_size: int = 0  # of the ranks' default process group; 0 while they have had none
    spans_pods: bool = False  # the ranks have worked with other pods' ranks, through a process group or otherwise
    joined_ranks: int = 0  # how many of `world_size` this pod has run
    collective_timeout_seconds: float = 0.0  # the longest that the script has set itself
