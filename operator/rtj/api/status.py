"""The status of a ResilientTrainingJob: all that the operator remembers, at a size that does not grow with the job."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from rtj.api.model import Model, Timestamp

MAX_INCIDENTS = 20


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
    RESCALE = "Rescale"


class Action(StrEnum):
    RESTART = "Restart"
    REPLACE = "Replace"
    FAIL = "Fail"


class AttemptState(StrEnum):
    LIVE = "Live"
    FINISHED = "Finished"
    ENDED = "Ended"


class Condition(Model):
    type: str
    """The name of a phase."""

    status: Literal["True", "False"]
    """Whether the job is in that phase."""

    reason: str
    """Why it entered the phase, in one word."""

    message: str
    """The same, in a sentence."""

    last_transition_time: Timestamp
    """When `status` last changed."""


class Incident(Model):
    time: Timestamp
    """When the operator acted on it."""

    kind: IncidentKind
    """What happened. Only a Crash counts against backoffLimit."""

    rank: int | None = None
    """The rank that failed first, or the first rank of the pod that was hit."""

    node: str | None = None
    """That rank's node."""

    exit_code: int | None = None
    """That rank's exit code: 128 + N for signal N."""

    message: str
    """What was seen, with the end of a failed rank's stderr."""

    action: Action
    """Restart in the same pods, Replace a pod, or Fail the job."""

    steps_lost: int | None = None
    """Finished steps that had to be done again. Set once training goes on, for scripts that use `Training`."""

    downtime_seconds: float | None = None
    """From the last finished step to the next. Without `Training`, from the ranks' end to their start."""


class Stop(Model):
    incident: bool
    """Whether the stop belongs to the newest incident."""

    since: Timestamp
    """When it began."""

    deadline: Timestamp
    """When the ranks are killed, saved or not."""


class CurrentAttempt(Model):
    state: AttemptState
    """Live while its ranks may run; then Finished, if they all trained to the end, or Ended."""

    size: int
    """Its number of pods."""

    master_addr: str
    """The address of its store."""

    master_port: int
    """The port of its store."""

    notice_time: Timestamp | None = None
    """Since when a pod has been under notice of preemption."""

    trouble_time: Timestamp | None = None
    """Since when ranks have been down with no culprit in sight."""

    stop: Stop | None = None
    """Set once the ranks have been asked to save and stop."""


class Recovery(Model):
    attempt: int
    """The attempt that the incident ended."""

    since: Timestamp
    """When training paused."""

    step: int | None = None
    """The step that it had reached."""


class Ledger(Model):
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


class JobStatus(Model):
    phase: Phase | None = None
    """Where the job stands."""

    conditions: list[Condition] = Field(default_factory=list)
    """One for each phase that the job has been in, for `kubectl wait --for=condition=...`."""

    attempt: int = 0
    """The number of the newest attempt, from 1. Each start of the ranks is an attempt."""

    replicas: int = 0
    """The number of pods that are training."""

    selector: str | None = None
    """The label selector of the job's pods."""

    step: int | None = None
    """The number of finished steps, for scripts that use `Training`."""

    checkpoint_step: int | None = None
    """The step of the newest checkpoint that the job saved or resumed from."""

    goodput: float | None = None
    """From 0 to 1: the kept steps at the healthy step time, over the time since pods first ran, suspensions aside."""

    restarts_counted: int = 0
    """The restarts that count against backoffLimit."""

    incidents: list[Incident] = Field(default_factory=list)
    """The last 20 incidents, oldest first."""

    start_time: Timestamp | None = None
    """When the job was created or last resumed."""

    completion_time: Timestamp | None = None
    """When the job succeeded or failed."""

    update_time: Timestamp | None = None
    """When this status was written."""

    current: CurrentAttempt | None = None
    """The operator's record of the newest attempt."""

    template_hash: str | None = None
    """The template that handsOff and stagesDone are about."""

    hands_off: bool = False
    """Whether the command has been seen to reach torchrun."""

    stages_done: int = 0
    """How many of the command's calls of torchrun have finished on every pod."""

    recovery: Recovery | None = None
    """Set from an incident until training goes on."""

    ledger: Ledger = Field(default_factory=Ledger)
    """What goodput is computed from."""

    @property
    def is_over(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def live(self) -> CurrentAttempt | None:
        return self.current if self.current and self.current.state is AttemptState.LIVE else None

    @property
    def finished(self) -> CurrentAttempt | None:
        return self.current if self.current and self.current.state is AttemptState.FINISHED else None
