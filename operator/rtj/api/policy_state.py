"""`status.staffing`: what the operator remembers while it gathers a job's pods.

The status' record of how and when the pods run their commands.

`status.pauses`: what the operator remembers of a job's quiet spells.

`status.seconds`: where a job's time has gone.
"""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from rtj.api.model import Model, Timestamp


class PodRank(Model):
    pod: str
    """The pod's name."""

    node_rank: int
    """Its new node rank."""


class PodRelease(Model):
    time: Timestamp
    """When the idle pods were given back."""

    until: Timestamp
    """When they are asked for again, at the latest."""

    kept: int
    """How many pods train on meanwhile."""

    for_room: bool
    """Whether the nodes had no room, so that the job asks again as soon as they have."""


class QueueGroup(Model):
    name: str
    """The name of the pod group, and of Kueue's Workload."""

    labels: dict[str, str]
    """The queue, and the priority class if there is one."""

    size: int
    """Its number of pods."""

    template_hash: str
    """The template of its pods."""


class SchedulingState(Model):
    relabel: list[PodRank] = Field(default_factory=list)
    """Pods with a new node rank, whose label has yet to follow."""

    enough_since: Timestamp | None = None
    """Since when enough pods have been warm to start or to grow, while the job waits a little."""

    warm_up_seconds: float | None = None
    """How long a pod took from getting a node to being warm, when all of the job's pods were last new."""

    release: PodRelease | None = None
    """Set while the job has given back pods that it could not use."""

    releases: int = 0
    """How often it has done so since its last attempt began."""

    event_reason: Annotated[str | None, Field(alias="toldReason")] = None
    """The reason in the newest event about waiting."""

    event_time: Annotated[Timestamp | None, Field(alias="toldTime")] = None
    """When that event was sent."""

    queue_group: QueueGroup | None = None
    """The Kueue pod group that new pods join."""


class CommandState(Model):
    round: int = 1
    """Goes up whenever what a command has found, such as the newest checkpoint, may be out of date."""

    started: int = 0
    """The newest attempt whose calls of torchrun were compared, and whose ranks were then let start."""

    resuming_stage: int = 0
    """The call of torchrun whose ranks resume through rtj, so that the command need not run again."""

    disagreements: int = 0
    """How many rounds in a row the pods have disagreed about where to resume."""

    retry_time: Timestamp | None = None
    """When their commands run again."""

    false_starts: int = 0
    """How many attempts in a row were ended, without a fault, to start the command in another way."""

    per_pod: bool = False
    """Whether the script has turned out to start ranks of its own, and so runs once per pod."""

    cold: bool = False
    """Whether it has turned out that the script can't be forked, after its ranks had met."""

    own_store: bool = False
    """Whether the script has found a port in use, so that MASTER_PORT is left to it."""


class Pauses(Model):
    count: int = 0
    """The most pauses, such as saves and evaluations, that one attempt has come through."""

    longest_seconds: float = 0.0
    """The longest of them."""

    longest_idle_seconds: float = 0.0
    """The longest that a rank did nothing in one."""

    stall_time: Timestamp | None = None
    """When the present stall began, once it has been reported."""


class TimeBucket(StrEnum):
    KEPT = "kept"
    WAITING = "waiting"
    STARTING = "starting"
    RESTARTING = "restarting"


class TimeBreakdown(Model):
    kept: float = 0.0
    """Steps that were kept, with whatever the script does between and after them."""

    redone: float = 0.0
    """Steps that were lost, and had to be done again."""

    waiting: float = 0.0
    """Waiting for capacity: a pod that the job needs had no node."""

    starting: float = 0.0
    """From placed pods to the first step, when the job is created or resumed, or reaches another torchrun."""

    noticing: float = 0.0
    """From the last step before a fault until rtj acted on it."""

    restarting: float = 0.0
    """From then until training went on, less waiting and loading."""

    saving: float = 0.0
    """Training held up by saves and snapshots."""

    loading: float = 0.0
    """Loading a snapshot or a checkpoint."""

    slowed: float = 0.0
    """What steps took beyond the healthy step time, in stretches in which a straggler was named."""


class TimeCursor(Model):
    until: Timestamp
    """The time up to which status.seconds is final."""

    bucket: Annotated[TimeBucket, Field(alias="use")]
    """What the time since then is counted as, until more is known."""

    open_seconds: float = 0.0
    """How much of that time has been counted."""

    attempt: int = 0
    """The newest attempt whose loading has been counted."""

    step: int | None = None
    """The step that had been reached at `until`."""

    saving_seconds: float = 0.0
    """What that attempt's saves had taken by then."""

    lag_seconds: float = 0.0
    """What the latest run of slow steps has taken beyond the healthy step time, with no straggler named yet."""

    step_seconds: float | None = None
    """What the latest steps were counted at, each."""
