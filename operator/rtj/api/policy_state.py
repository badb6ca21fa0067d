"""The parts of a job's status in which the policy keeps its own state, so that a new operator can continue.

Users need none of them, though `kubectl explain` shows their docstrings. Running jobs have these keys stored, so a
field that is renamed in Python keeps its old key as an alias.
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
    """Whether the newest incident is the reason for the stop."""

    since: Timestamp
    """When the ranks were asked to stop."""

    deadline: Timestamp
    """When the ranks are killed, whether or not they have saved."""


class CurrentAttempt(Model):
    state: StoredAttemptState
    """Live while the ranks may run. Then Finished if they all trained to the end, and otherwise Ended."""

    size: int
    """The number of pods in the attempt."""

    wanted: int | None = None
    """The value of spec.replicas when the attempt began, if that was more than its size."""

    master_addr: str
    """The attempt's MASTER_ADDR: the address of its store."""

    master_port: int
    """The attempt's MASTER_PORT."""

    notice_time: Timestamp | None = None
    """When a pod of the attempt first came under a preemption notice."""

    awaiting_culprit_since: Annotated[Timestamp | None, Field(alias="troubleTime")] = None
    """Since when the operator has been waiting to learn which rank or node made the ranks fail."""

    warning_signals: Annotated[int, Field(alias="warningSigns")] = 0
    """The number of node signals on the attempt's nodes that only warn. A save is requested whenever it rises."""

    advised_saves: int = 0
    """How many saves rtj has requested: for new node signals that warn, and before it moves a straggler."""

    exited_pods: int = 0
    """The number of pods whose ranks have all exited. It is counted only while the other pods stall."""

    exit_time: Timestamp | None = None
    """When exitedPods last rose."""

    stop: Stop | None = None
    """Set once the ranks have been asked to save and stop."""

    write_time: Timestamp | None = None
    """Since when the pods have been kept only so that they can write their snapshots to the checkpoint volume."""


class Recovery(Model):
    attempt: int
    """The attempt that the incident ended."""

    since: Timestamp
    """When training paused."""

    step: int | None = None
    """The step that training had reached."""


class GoodputInputs(Model):
    since: Timestamp | None = None
    """Since when wall time has been counted. Unset while the job is suspended."""

    earlier_seconds: float = 0.0
    """The wall time before the last suspension."""

    base_step: int | None = None
    """The step from which steps are valued at stepSeconds."""

    base_seconds: float = 0.0
    """The value, in seconds, of the steps that were kept before baseStep."""

    step_seconds: float | None = None
    """The healthy step time: the lowest running median seen at this size."""

    step_samples: int = 0
    """The number of steps that stepSeconds was measured over."""

    share: float = 1.0
    """The size at which an elastic job trains, as a fraction of spec.replicas."""

    faults: int = 0
    """The number of faults that have sent the job back to a checkpoint. The time between saves is derived from it."""

    training: int = 1
    """Which of the script's `Training`s the steps belong to, from 1. It is 0 between two calls of torchrun."""


class RetryState(Model):
    step: int | None = None
    """The step at which the last attempt ended."""

    progress: Annotated[int, Field(alias="reach")] = 0
    """How far the last attempt got: its step, or its seconds of training if rtj can't see steps."""

    checkpoint_step: int | None = None
    """The newest step that had been saved or resumed from when the last attempt ended."""

    error: str | None = None
    """A digest of the error that ended the last attempt."""

    repeats: int = 0
    """How many attempts in a row have ended with the same error at the same step."""

    counted_time: Annotated[Timestamp | None, Field(alias="chargeTime")] = None
    """When a restart was last counted against backoffLimit."""

    counted_progress: Annotated[int, Field(alias="chargeReach")] = 0
    """How far the job had got when a restart was last counted."""

    restarts_without_progress: Annotated[int, Field(alias="fruitless")] = 0
    """The number of restarts that were not counted since the job last made progress."""

    restarts_without_step: Annotated[int, Field(alias="stepless")] = 0
    """The number of counted restarts since the job last finished a step."""

    pod_to_replace: str | None = None
    """A pod that is to be replaced, because its rank has failed again before finishing a step."""

    non_finite_step: int | None = None
    """The step at which the weights were last found not to be finite."""

    non_finite_time: Timestamp | None = None
    """When the weights were last found not to be finite."""

    retry_time: Timestamp | None = None
    """The end of the backoff, before which no attempt starts."""


class NoticedNode(Model):
    node: str
    """The node's name."""

    until: Timestamp
    """Until when the job's new pods avoid the node."""


class FixedSize(Model):
    replicas: int
    """The number of pods."""

    checkpoints: str
    """A digest of the template and the checkpoint path. If either changes, the size is no longer fixed."""

    refused: int | None = None
    """The value of spec.replicas for which the event SizeFixed was last emitted."""


class PodRank(Model):
    pod: str
    """The pod's name."""

    node_rank: int
    """The pod's new node rank."""


class PodRelease(Model):
    time: Timestamp
    """When the idle pods were deleted."""

    until: Timestamp
    """When the pods are created again, at the latest."""

    kept: int
    """The number of pods that go on training meanwhile."""

    for_room: bool
    """Whether the nodes were full. If so, the pods are created again as soon as there is room."""


class QueueGroup(Model):
    name: str
    """The name of the pod group, and of Kueue's Workload."""

    labels: dict[str, str]
    """Kueue's labels for the queue, and for the priority class if there is one."""

    size: int
    """The number of pods in the group."""

    template_hash: str
    """A digest of the template of the group's pods."""


class SchedulingState(Model):
    relabel: list[PodRank] = Field(default_factory=list)
    """The pods that have a new node rank, and whose label has not been updated yet."""

    enough_since: Timestamp | None = None
    """Since when enough pods have been warm for the job to start or grow, while it waits for more or for stability."""

    warm_up_seconds: float | None = None
    """How long pods took from getting a node to being warm, the last time that all of the job's pods were new."""

    release: PodRelease | None = None
    """Set while the job has deleted idle pods, so that other jobs can use their nodes."""

    releases: int = 0
    """How often the job has deleted its idle pods since its last attempt began."""

    event_reason: Annotated[str | None, Field(alias="toldReason")] = None
    """The reason in the newest Waiting event."""

    event_time: Annotated[Timestamp | None, Field(alias="toldTime")] = None
    """When the newest Waiting event was emitted."""

    queue_group: QueueGroup | None = None
    """The Kueue pod group that new pods join."""


class CommandState(Model):
    round: int = 1
    """Rises whenever the commands must run again, since what they found, such as the newest checkpoint, may be old."""

    started: int = 0
    """The newest attempt in which the pods' calls of torchrun agreed, so that the ranks could start."""

    resuming_stage: int = 0
    """The call of torchrun, from 1, whose ranks resume through rtj. The command need not run again for those."""

    disagreements: int = 0
    """How many rounds in a row the pods have disagreed about where to resume."""

    retry_time: Timestamp | None = None
    """When the commands run again after a disagreement."""

    false_starts: int = 0
    """How many attempts in a row were ended, without a fault, to start the command in another way."""

    per_pod: bool = False
    """Whether the script starts its own ranks, and so is run once in each pod."""

    cold: bool = False
    """Whether the ranks start cold, because the script turned out to be unsafe to fork after they had started."""

    own_store: bool = False
    """Whether the script opens its own store on MASTER_PORT, so that rtj leaves that port free."""


class Pauses(Model):
    count: int = 0
    """The most pauses, such as saves and evaluations, that one attempt has had."""

    longest_seconds: float = 0.0
    """The length of the longest pause."""

    longest_idle_seconds: float = 0.0
    """The longest time for which a rank was idle during a pause."""

    stall_time: Timestamp | None = None
    """When the present stall began. Set once the event Stalled has been emitted."""


class TimeBucket(StrEnum):
    KEPT = "kept"
    WAITING = "waiting"
    STARTING = "starting"
    RESTARTING = "restarting"


class TimeCursor(Model):
    until: Timestamp
    """The time up to which status.seconds is final."""

    bucket: Annotated[TimeBucket, Field(alias="use")]
    """The field of status.seconds in which the time since `until` is counted, until more is known."""

    open_seconds: float = 0.0
    """How much time since `until` has been counted."""

    attempt: int = 0
    """The newest attempt whose loading has been counted."""

    step: int | None = None
    """The step that had been reached at `until`."""

    saving_seconds: float = 0.0
    """The time that the attempt had spent on saves by `until`."""

    lag_seconds: float = 0.0
    """The time that the latest slow steps took beyond the healthy step time, while no straggler is named."""

    step_seconds: float | None = None
    """The time for which each of the latest steps was counted as kept: at most the healthy step time."""
