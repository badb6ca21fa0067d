"""The status of a ResilientTrainingJob: all that the operator remembers, at a size that does not grow with the job.

This module has what users read, and `policy_state.py` has the policy's own state. The docstrings of the fields become
the CRD's descriptions, which `kubectl explain` shows.
"""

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
WAITING = "Waiting"  # the only condition type that is not a phase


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
    """Why, as one word in CamelCase."""

    message: str
    """Why, as a sentence."""

    last_transition_time: Timestamp
    """When `status` last changed."""


class Incident(Model):
    time: Timestamp
    """When the operator acted on the fault."""

    attempt: int | None = None
    """The number of the newest attempt at that time."""

    kind: IncidentKind
    """What happened."""

    cause: Cause | None = None
    """What was to blame."""

    counted: bool = False
    """Whether the restart was counted against backoffLimit."""

    rank: int | None = None
    """The rank that failed first, was slow or was waited for. For a fault of a whole pod, its first rank."""

    victim: bool | None = None
    """Set if no culprit was found, and `rank` only lost its connection to a peer."""

    node: str | None = None
    """The node of `rank`. For a straggler, it is set only if the node is to blame."""

    section: str | None = None
    """The part of the step in which a straggler was slow."""

    exit_code: int | None = None
    """The exit code of `rank`: 128 + N if it was killed by signal N."""

    message: str
    """What was seen, with the end of a failed rank's stderr or a hung rank's stack."""

    action: Action
    """What rtj did: Restart in the same pods, Replace a pod, Fail the job, Stop (suspend) it, or only Report."""

    replicas: int | None = None
    """The number of pods that the job went on with, if that changed."""

    steps_lost: int | None = None
    """Finished steps that had to be done again. Set once training goes on, for scripts that use `Training`."""

    downtime_seconds: float | None = None
    """The time from the last finished step to the next. If rtj can't see steps, until the ranks ran again."""

    step_seconds_before: float | None = None
    """The job's step time with the straggler."""

    step_seconds_after: float | None = None
    """The job's step time after rtj acted on the straggler."""


class TimeBreakdown(Model):
    kept: float = 0.0
    """Time in steps that were kept, and in whatever the script does between and after them."""

    redone: float = 0.0
    """Time in steps that were lost, and had to be done again."""

    waiting: float = 0.0
    """Time in which a pod that the job needed had no node."""

    starting: float = 0.0
    """Time from scheduled pods to the first step, when the job is created or resumed, or calls torchrun again."""

    noticing: float = 0.0
    """Time from the last step before a fault until rtj acted on the fault."""

    restarting: float = 0.0
    """Time from acting on a fault until training went on, apart from waiting and loading."""

    saving: float = 0.0
    """Time for which saves and snapshots held training up."""

    loading: float = 0.0
    """Time in loading a snapshot or a checkpoint."""

    slowed: float = 0.0
    """Time that steps took beyond the healthy step time, in slow stretches for which a straggler was named."""


class Strike(Model):
    node: str
    """The node's name."""

    time: Timestamp
    """When the fault was blamed on the node."""

    reason: str
    """What the fault was."""

    quarantined_until: Timestamp | None = None
    """Set if the node is quarantined: until then, new pods of the namespace's jobs avoid it."""


class SavedFolder(Model):
    path: str
    """The folder's path."""

    step: int
    """The step of the newest checkpoint in the folder."""

    attempt: int
    """The first attempt that saved in the folder or resumed from it."""


class JobStatus(Model):
    phase: Phase | None = None
    """The job's phase."""

    conditions: list[Condition] = Field(default_factory=list)
    """One condition for each phase that the job has been in, for `kubectl wait`. Waiting says why pods can't start."""

    attempt: int = 0
    """The number of the newest attempt, from 1. Each start of the ranks is an attempt."""

    replicas: int = 0
    """The number of pods that are training."""

    spares: int | None = None
    """The number of warm pods that are not training, if the job asks for spares."""

    selector: str | None = None
    """The label selector of the job's pods."""

    step: int | None = None
    """The number of finished steps. Without `Training`, the optimizer's steps since the ranks last started."""

    steps_from_optimizer: bool | None = None
    """Set if the script has no `Training`. Then rtj can't tell whether the script resumes or starts over."""

    total_steps: int | None = None
    """The step at which the script's loop ends, for scripts that use `Training`."""

    checkpoint_step: int | None = None
    """The step of the newest checkpoint that the job saved or resumed from."""

    stored_snapshot_step: int | None = None
    """The step of a snapshot newer than the checkpoint, which pods wrote to the checkpoint volume as they exited."""

    saved_folders: list[SavedFolder] | None = None
    """The folders in which the job has checkpoints. If one turns out empty, the job fails rather than start over."""

    fixed_size: FixedSize | None = None
    """Set if ranks have weights of their own, so that the checkpoints can't be loaded at another size."""

    saves_on_stop: bool | None = None
    """Whether a request to stop would lose no step, for scripts that use `Training`."""

    goodput: float | None = None
    """From 0 to 1: kept steps times the healthy step time, over the time since pods first ran, suspensions aside."""

    seconds: TimeBreakdown | None = None
    """Where the time has gone since the job was created, suspensions aside."""

    snapshot_steps: int | None = None
    """The number of steps between two snapshots in memory, while snapshots are being taken."""

    snapshots_off: bool | None = None
    """Set once a pod has run out of memory. No snapshots are taken until the template changes."""

    restarts_counted: int = 0
    """The number of restarts that count against backoffLimit."""

    incidents: list[Incident] = Field(default_factory=list)
    """The last 20 incidents, oldest first."""

    stragglers: StragglerStatus = Field(default_factory=StragglerStatus)
    """The worst scores, the slow ranks, and what is being done about them."""

    profiling: ProfilingStatus | None = None
    """The progress of spec.profiling, and where the traces are."""

    defaults: Annotated[Json, WithJsonSchema(OPEN_OBJECT)] | None = None
    """The cluster's defaults as they were when the job was created or last resumed. The spec overrides them."""

    sidecar_image: str | None = None
    """The sidecar's image in all pods of the job. It is chosen when the job is created or resumed."""

    strikes: list[Strike] = Field(default_factory=list)
    """The recent faults that were blamed on the job's nodes, oldest first."""

    noticed_nodes: Annotated[list[NoticedNode], Field(alias="doomedNodes")] = Field(default_factory=list)
    """The nodes for which a pod of this job has had a notice from the cloud."""

    start_time: Timestamp | None = None
    """When the job was created or last resumed."""

    completion_time: Timestamp | None = None
    """When the job succeeded or failed."""

    update_time: Timestamp | None = None
    """When this status was written."""

    current: CurrentAttempt | None = None
    """Internal: the newest attempt."""

    scheduling: Annotated[SchedulingState, Field(alias="staffing")] = Field(default_factory=SchedulingState)
    """Internal: changes of node ranks, the Kueue pod group, and the state of waiting for pods."""

    template_hash: str | None = None
    """Internal: a digest of the template to which handsOff, stagesDone and commands apply."""

    reaches_torchrun: Annotated[bool, Field(alias="handsOff")] = False
    """Internal: whether the command has been seen to call torchrun."""

    stages_done: int = 0
    """Internal: how many of the command's calls of torchrun have finished on every pod."""

    commands: CommandState = Field(default_factory=CommandState)
    """Internal: how and when the pods run their commands."""

    recovery: Recovery | None = None
    """Internal: set from an incident until training goes on."""

    goodput_inputs: Annotated[GoodputInputs, Field(alias="ledger")] = Field(default_factory=GoodputInputs)
    """Internal: what goodput is computed from."""

    time_cursor: Annotated[TimeCursor | None, Field(alias="books")] = None
    """Internal: how far status.seconds has been counted."""

    pauses: Pauses = Field(default_factory=Pauses)
    """Internal: the job's pauses, from which the timeout for hangs is derived."""

    retries: Annotated[RetryState, Field(alias="budget")] = Field(default_factory=RetryState)
    """Internal: how the last attempts ended, from which the backoff is derived."""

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
        """Whether a snapshot in memory should be newer than the newest checkpoint."""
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
        """The condition Waiting, while it is true."""
        return next((each for each in self.conditions if each.type == WAITING and each.status == "True"), None)

    @property
    def live(self) -> CurrentAttempt | None:
        """The newest attempt, if its ranks may be running."""
        return self.current if self.current and self.current.state is StoredAttemptState.LIVE else None

    @property
    def finished(self) -> CurrentAttempt | None:
        """The newest attempt, if all of its ranks trained to the end."""
        return self.current if self.current and self.current.state is StoredAttemptState.FINISHED else None
