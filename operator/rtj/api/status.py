"""The status of a ResilientTrainingJob: all that the operator remembers, at a size that does not grow with the job."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema

from rtj.api.model import OPEN_OBJECT, Json, Model, Timestamp
from rtj.api.policy_state import CommandState, Pauses, SchedulingState, TimeBreakdown, TimeCursor
from rtj.api.profiling import ProfilingStatus
from rtj.api.stragglers import StragglerStatus

MAX_INCIDENTS = 20
MAX_DOOMED_NODES = 100
WAITING = "Waiting"  # the one condition that is no phase


class Phase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class IncidentKind(StrEnum):
    CRASH = "Crash"
    PREEMPTION = "Preemption"
    NODE_LOST = "NodeLost"
    NODE_UNHEALTHY = "NodeUnhealthy"
    HANG = "Hang"
    STRAGGLER = "Straggler"
    RESCALE = "Rescale"


class Cause(StrEnum):
    CODE = "Code"
    MEMORY = "Memory"
    NODE = "Node"
    PREEMPTION = "Preemption"
    WORKLOAD = "Workload"
    UNKNOWN = "Unknown"


class Action(StrEnum):
    RESTART = "Restart"
    REPLACE = "Replace"
    FAIL = "Fail"
    STOP = "Stop"
    REPORT = "Report"


class StoredAttemptState(StrEnum):
    LIVE = "Live"
    FINISHED = "Finished"
    ENDED = "Ended"


class Condition(Model):
    type: str
    """The name of a phase, or Waiting."""

    status: Literal["True", "False"]
    """Whether the job is in that phase, or is waiting for pods that can't start."""

    reason: str
    """Why, in one word."""

    message: str
    """The same, in a sentence."""

    last_transition_time: Timestamp
    """When `status` last changed."""


class Incident(Model):
    time: Timestamp
    """When the operator acted on it."""

    attempt: int | None = None
    """The newest attempt at that time."""

    kind: IncidentKind
    """What happened."""

    cause: Cause | None = None
    """What was to blame."""

    counted: bool = False
    """Whether the restart was charged to backoffLimit."""

    rank: int | None = None
    """The rank that failed first, was slow or was waited for, or the first rank of the pod that was hit."""

    victim: bool | None = None
    """Set if no culprit was seen, and that rank only lost touch with a peer."""

    node: str | None = None
    """That rank's node. For a straggler, only if the node is to blame."""

    section: str | None = None
    """The part of the step in which a straggler was slow."""

    exit_code: int | None = None
    """That rank's exit code: 128 + N for signal N."""

    message: str
    """What was seen, with the end of a failed rank's stderr or a hung rank's stack."""

    action: Action
    """Restart in the same pods, Replace a pod, Fail the job, Stop (suspend) it, or only Report."""

    replicas: int | None = None
    """The number of pods that the job went on with, if that changed."""

    steps_lost: int | None = None
    """Finished steps that had to be done again. Set once training goes on, for scripts that use `Training`."""

    downtime_seconds: float | None = None
    """From the last finished step to the next. Where no step can be seen, from the ranks' end to their start."""

    step_seconds_before: float | None = None
    """The step time with a straggler."""

    step_seconds_after: float | None = None
    """The step time after the move."""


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

    warning_signs: int = 0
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

    reach: int = 0
    """How far it got: that step, or its seconds of training where steps can't be seen."""

    checkpoint_step: int | None = None
    """The newest step that had been saved or resumed from at that time."""

    error: str | None = None
    """A digest of what ended it."""

    repeats: int = 0
    """How many attempts in a row have ended with that error at that step."""

    charge_time: Timestamp | None = None
    """When a restart was last counted."""

    charge_reach: int = 0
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


class Strike(Model):
    node: str
    """The node."""

    time: Timestamp
    """When the fault was laid at its door."""

    reason: str
    """What the fault was."""

    quarantined_until: Timestamp | None = None
    """Set if new pods of the namespace's jobs are to keep off the node."""


class DoomedNode(Model):
    node: str
    """The node."""

    until: Timestamp
    """Until when the job's new pods keep off it."""


class SavedFolder(Model):
    path: str
    """The folder."""

    step: int
    """The step of its newest checkpoint."""

    attempt: int
    """The attempt in which it first had one."""


class FixedSize(Model):
    replicas: int
    """The number of pods."""

    checkpoints: str
    """A digest of the template and the checkpoint path. With others, the size is free again."""

    refused: int | None = None
    """The value of spec.replicas of which the user was last told."""


class JobStatus(Model):
    phase: Phase | None = None
    """Where the job stands."""

    conditions: list[Condition] = Field(default_factory=list)
    """One for each phase that the job has been in, for `kubectl wait`. Waiting says why pods can't start."""

    attempt: int = 0
    """The number of the newest attempt, from 1. Each start of the ranks is an attempt."""

    replicas: int = 0
    """The number of pods that are training."""

    spares: int | None = None
    """The number of warm pods that are not training, if the job asks for spares."""

    selector: str | None = None
    """The label selector of the job's pods."""

    step: int | None = None
    """The number of finished steps. Without `Training`, those of the optimizer since the ranks last started."""

    steps_from_optimizer: bool | None = None
    """Set if the script has no `Training`, so that rtj can't tell whether it resumes."""

    total_steps: int | None = None
    """The step at which the script's loop ends, for scripts that use `Training`."""

    checkpoint_step: int | None = None
    """The step of the newest checkpoint that the job saved or resumed from."""

    stored_snapshot_step: int | None = None
    """The step of a newer snapshot, which pods wrote to the checkpoint volume since no ranks could save it."""

    saved_folders: list[SavedFolder] | None = None
    """Where the job is known to have checkpoints. It fails rather than start over in one of these."""

    fixed_size: FixedSize | None = None
    """Set if ranks have weights of their own, so that the checkpoints load at no other size."""

    saves_on_stop: bool | None = None
    """Whether a request to stop would lose no step, for scripts that use `Training`."""

    goodput: float | None = None
    """From 0 to 1: the kept steps at the healthy step time, over the time since pods first ran, suspensions aside."""

    seconds: TimeBreakdown | None = None
    """Where the time has gone since the job was created, suspensions aside."""

    snapshot_steps: int | None = None
    """The steps between snapshots in memory, while they are being taken."""

    snapshots_off: bool | None = None
    """Set once a pod has run out of memory, until the template changes."""

    restarts_counted: int = 0
    """The restarts that count against backoffLimit."""

    incidents: list[Incident] = Field(default_factory=list)
    """The last 20 incidents, oldest first."""

    stragglers: StragglerStatus = Field(default_factory=StragglerStatus)
    """The worst scores, the slow ranks, and what is being done about them."""

    profiling: ProfilingStatus | None = None
    """Where the traces are."""

    defaults: Annotated[Json, WithJsonSchema(OPEN_OBJECT)] | None = None
    """The cluster's defaults as they were when the job was created or last resumed. They lie under its spec."""

    sidecar_image: str | None = None
    """The sidecar's image in all pods of the job. It is chosen when the job is created or resumed."""

    strikes: list[Strike] = Field(default_factory=list)
    """The recent faults of the job's nodes, oldest first."""

    doomed_nodes: list[DoomedNode] = Field(default_factory=list)
    """The nodes whose cloud has given notice to a pod of this job."""

    start_time: Timestamp | None = None
    """When the job was created or last resumed."""

    completion_time: Timestamp | None = None
    """When the job succeeded or failed."""

    update_time: Timestamp | None = None
    """When this status was written."""

    current: CurrentAttempt | None = None
    """The operator's record of the newest attempt."""

    scheduling: Annotated[SchedulingState, Field(alias="staffing")] = Field(default_factory=SchedulingState)
    """Its record of pods that are being gathered."""

    template_hash: str | None = None
    """The template that handsOff and stagesDone are about."""

    reaches_torchrun: Annotated[bool, Field(alias="handsOff")] = False
    """Whether the command has been seen to reach torchrun."""

    stages_done: int = 0
    """How many of the command's calls of torchrun have finished on every pod."""

    commands: CommandState = Field(default_factory=CommandState)
    """Its record of how and when the pods run their commands."""

    recovery: Recovery | None = None
    """Set from an incident until training goes on."""

    goodput_inputs: Annotated[GoodputInputs, Field(alias="ledger")] = Field(default_factory=GoodputInputs)
    """What goodput is computed from."""

    time_cursor: Annotated[TimeCursor | None, Field(alias="books")] = None
    """How far status.seconds has been counted."""

    pauses: Pauses = Field(default_factory=Pauses)
    """What the timeout for hangs is learned from."""

    retries: Annotated[RetryState, Field(alias="budget")] = Field(default_factory=RetryState)
    """What tells a job that makes progress from one that goes round in circles."""

    @property
    def is_over(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def has_training(self) -> bool:
        """Whether the script has entered `Training`, or has a callback."""
        return self.step is not None and not self.steps_from_optimizer

    @property
    def saved_step(self) -> int | None:
        """The step from which new pods would resume."""
        return self.stored_snapshot_step or self.checkpoint_step

    @property
    def has_unsaved_snapshot(self) -> bool:
        if not (self.step and self.snapshot_steps):
            return False
        return self.step - self.step % self.snapshot_steps > (self.checkpoint_step or 0)

    @property
    def open_incident(self) -> Incident:
        """The newest incident, whose outcome and cost are still being filled in.

        There is one whenever `recovery` is set, or `current.stop.incident` is.
        """
        return self.incidents[-1]

    @property
    def waiting(self) -> Condition | None:
        return next((each for each in self.conditions if each.type == WAITING and each.status == "True"), None)

    @property
    def live(self) -> CurrentAttempt | None:
        return self.current if self.current and self.current.state is StoredAttemptState.LIVE else None

    @property
    def finished(self) -> CurrentAttempt | None:
        return self.current if self.current and self.current.state is StoredAttemptState.FINISHED else None
