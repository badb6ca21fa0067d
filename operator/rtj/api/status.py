"""The status of a ResilientTrainingJob: all that the operator remembers, at a size that does not grow with the job."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema

from rtj.api.model import OPEN_OBJECT, Json, Model, Timestamp
from rtj.api.policy_state import (
    CommandState,
    CurrentAttempt,
    FixedSize,
    GoodputInputs,
    NoticedNode,
    Pauses,
    Recovery,
    RetryState,
    SchedulingState,
    StoredAttemptState,
    TimeCursor,
)
from rtj.api.profiling import ProfilingStatus
from rtj.api.stragglers import StragglerStatus

MAX_INCIDENTS = 20
MAX_NOTICED_NODES = 100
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


class Strike(Model):
    node: str
    """The node."""

    time: Timestamp
    """When the fault was laid at its door."""

    reason: str
    """What the fault was."""

    quarantined_until: Timestamp | None = None
    """Set if new pods of the namespace's jobs are to keep off the node."""


class SavedFolder(Model):
    path: str
    """The folder."""

    step: int
    """The step of its newest checkpoint."""

    attempt: int
    """The attempt in which it first had one."""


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

    noticed_nodes: Annotated[list[NoticedNode], Field(alias="doomedNodes")] = Field(default_factory=list)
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
