"""`status.staffing`: what the operator remembers while it gathers a job's pods.

The status' record of how and when the pods run their commands.

`status.pauses`: what the operator remembers of a job's quiet spells.

`status.seconds`: where a job's time has gone.
"""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from rtj.api.model import Model, Timestamp


class StoredAttemptState(StrEnum):
    LIVE = "Live"
    FINISHED = "Finished"
    ENDED = "Ended"


class Stop(Model):
    incident: bool
    """Whether the stop belongs to the newest incident."""

    since: Timestamp
    """When it began."""

    deadline: Timestamp
    """When the ranks are killed, saved or not."""


class CurrentAttempt(Model):
    state: StoredAttemptState
    """Live while its ranks may run; then Finished, if they all trained to the end, or Ended."""

    size: int
    """Its number of pods."""

    wanted: int | None = None
    """What spec.replicas was when it began, if that was more."""

    master_addr: str
    """The address of its store."""

    master_port: int
    """The port of its store."""

    notice_time: Timestamp | None = None
    """Since when a pod has been under notice of preemption."""

    awaiting_culprit_since: Annotated[Timestamp | None, Field(alias="troubleTime")] = None
    """Since when ranks have been down with no culprit in sight."""

    warning_signals: Annotated[int, Field(alias="warningSigns")] = 0
    """How many signs on its nodes make this a good time to save."""

    advised_saves: int = 0
    """How many saves rtj has asked for: when more of them appeared, and before a straggler's move."""

    stop: Stop | None = None
    """Set once the ranks have been asked to save and stop."""

    write_time: Timestamp | None = None
    """Since when its pods have been kept only to write their snapshots out."""


class Recovery(Model):
    attempt: int
    """The attempt that the incident ended."""

    since: Timestamp
    """When training paused."""

    step: int | None = None
    """The step that it had reached."""


class GoodputInputs(Model):
    since: Timestamp | None = None
    """Since when wall time has been counting."""

    earlier_seconds: float = 0.0
    """The wall time before the last suspension."""

    base_step: int | None = None
    """The step from which steps are valued at stepSeconds."""

    base_seconds: float = 0.0
    """The value of the steps kept at earlier sizes."""

    step_seconds: float | None = None
    """The healthy step time: the lowest running median seen at this size."""

    step_samples: int = 0
    """How many steps that median is of."""

    share: float = 1.0
    """The part of its full size at which an elastic job trains."""

    faults: int = 0
    """The faults that have sent the job back to a checkpoint, from which the time between saves is derived."""

    training: int = 1
    """Which `Training` of the script the steps are of; 0 between two calls of torchrun."""


class RetryState(Model):
    step: int | None = None
    """The step at which the last attempt ended."""

    progress: Annotated[int, Field(alias="reach")] = 0
    """How far it got: that step, or its seconds of training where steps can't be seen."""

    checkpoint_step: int | None = None
    """The newest step that had been saved or resumed from at that time."""

    error: str | None = None
    """A digest of what ended it."""

    repeats: int = 0
    """How many attempts in a row have ended with that error at that step."""

    counted_time: Annotated[Timestamp | None, Field(alias="chargeTime")] = None
    """When a restart was last counted."""

    counted_progress: Annotated[int, Field(alias="chargeReach")] = 0
    """How far the job had then got."""

    restarts_without_progress: Annotated[int, Field(alias="fruitless")] = 0
    """The free restarts since the job last made progress."""

    restarts_without_step: Annotated[int, Field(alias="stepless")] = 0
    """The counted restarts since the last finished step."""

    pod_to_replace: str | None = None
    """The pod whose rank has failed again without a step."""

    non_finite_step: int | None = None
    """The step at which the weights were found not finite, until the job has got well past it."""

    non_finite_time: Timestamp | None = None
    """When that was."""

    retry_time: Timestamp | None = None
    """Until when the next attempt is held back."""


class NoticedNode(Model):
    node: str
    """The node."""

    until: Timestamp
    """Until when the job's new pods keep off it."""


class FixedSize(Model):
    replicas: int
    """The number of pods."""

    checkpoints: str
    """A digest of the template and the checkpoint path. With others, the size is free again."""

    refused: int | None = None
    """The value of spec.replicas of which the user was last told."""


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
