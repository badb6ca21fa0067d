"""What a pod finds out about its own node.

Between a pod's supervisor and the operator, by way of the sidecar.

Each side sends its whole state, never a change, so the newest message is all that a reconnected or restarted peer
needs. Times are Unix times on the pod's clock.

A *stage* is one run of training within the user's command: its first call of torchrun is stage 1, its second stage 2.
A command that does not call torchrun has one stage.

A command may look for a checkpoint before it calls torchrun, and what it found is out of date once ranks have run. A
*round* is a time in which none do. Ranks that don't resume through rtj start only from calls of the present round.

Which reports are routine: those that differ from the last only in steps, timings, and a pulse in good time.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from trainer_sidecar.protocol.heartbeat import Heartbeat
from trainer_sidecar.protocol.profiling import ProfileRequest, Trace
from trainer_sidecar.protocol.timings import Scores, Timings
from trainer_sidecar.protocol.wire import json_key, tagged


@dataclass(frozen=True)
class PreflightConfig:
    """The checks before a pod's first attempt, and before the next one after a fault."""

    enabled: bool = True
    command: tuple[str, ...] = ()
    timeout_seconds: float = 120.0


class HealthVerdict(str, enum.Enum):
    CHECKING = "Checking"
    HEALTHY = "Healthy"
    UNKNOWN = "Unknown"  # nothing failed, but the GPUs could not be asked
    UNHEALTHY = "Unhealthy"  # final for the pod
    MISCONFIGURED = "Misconfigured"  # the user's command can't be run, so any attempt gets a `Run.fatal`


@dataclass(frozen=True)
class Health:
    verdict: HealthVerdict = HealthVerdict.UNKNOWN
    message: str = ""
    # With UNHEALTHY: a new pod on the same node may be healthy, so the node is only suspected.
    may_be_transient: bool = field(default=False, metadata=json_key("may_pass"))


@dataclass(frozen=True)
class CloudNotice:
    """An answer of the cloud's metadata service. The operator's table of signals says what it means.

    aws/spot                its action: terminate, stop or hibernate
    aws/rebalance           its noticeTime
    gcp/preempted           TRUE
    gcp/maintenance-event   such as TERMINATE_ON_HOST_MAINTENANCE
    azure/scheduled-event   its EventType, such as Preempt or Freeze
    """

    key: str
    value: str


TERMINATED_EXIT_CODE = 143  # the supervisor's, when it was told to leave with its work unfinished


@dataclass(frozen=True)
class DesiredAttempt:
    number: int
    master_addr: str
    master_port: int
    may_start: bool = True  # false while some member's command has yet to reach torchrun
    stop: bool = False  # save, then end the ranks
    hosts: tuple[str, ...] = ()  # every member's address, for the launchers that need them, once all are known
    shell_ports: tuple[int, ...] = ()  # and each one's `Report.shell_port`
    shell_key: str = ""  # opens those ports, for this job and attempt alone
    waits_for_old_ranks: bool = False  # on some pod, they may still be writing a checkpoint


@dataclass(frozen=True)
class CheckpointConfig:
    path: str | None = None
    interval_seconds: float | None = None
    keep: int = 3
    request: str = ""  # each new value asks for one save
    fault_seconds: float | None = None  # the mean time between the job's faults
    deadline: float | None = None  # when the ranks will be gone, saved or not, if some pod has such a time


@dataclass(frozen=True)
class SnapshotConfig:
    folder: str  # in memory, and this pod's alone
    node: str
    overhead: float = 0.01  # the share of training's time that snapshots may take
    limit_bytes: int | None = None  # for the pod; None leaves it to what is spare
    request_bytes: int | None = None  # the memory that the trainer's container asks for


@tagged("Orders")
@dataclass(frozen=True)
class DesiredPodState:
    run_id: str
    node_rank: int
    nodes: int
    attempt: DesiredAttempt | None = None  # ranks of any other attempt are killed
    # The store port of the newest attempt, which may have ended before this pod heard of it.
    last_store_port: int = field(default=0, metadata=json_key("spent_port"))
    stages_done: int = 0
    prestart: bool = False  # the command is known to reach torchrun, so it may run ahead of any attempt
    hold_seconds: float = 0.0  # how long training may go on after the pod's SIGTERM
    leave: bool = False  # exit once no rank is left
    stop_signal: str = "SIGTERM"
    checkpointing: CheckpointConfig = CheckpointConfig()
    preflight: PreflightConfig = field(default_factory=PreflightConfig)
    probe: tuple[str, ...] = ()  # for the sidecar: the addresses of peers that the operator no longer hears from
    report_seconds: float = 0.0  # the length of an interval of `Timings`; 0 asks for none
    scores: Scores | None = None  # for the first pod only
    profiling: ProfileRequest | None = None
    snapshots: SnapshotConfig | None = None
    report_every: int = 1  # for the sidecar: of the routine reports, one a second, it passes on one in so many
    hang_seconds: float = 0.0  # the job's own timeout for a hang; 0 if it has none
    job: str = ""  # its namespace and name, which a re-created job shares while its `run_id` is new
    round: int | None = None  # 0 between rounds; None where it doesn't matter when the command ran
    per_pod: bool = False  # the script starts ranks of its own
    cold: bool = False  # the script can't be forked
    own_store: bool = False  # the script binds the attempt's port itself
    write_snapshot: bool = False  # to the checkpoint volume, since the pod may be given back


@dataclass(frozen=True)
class RankFailure:
    rank: int
    exit_code: int  # 128 + N for signal N
    time: float
    log_tail: str = ""
    out_of_memory: bool = False  # the container's cgroup counted an OOM kill during the run


@dataclass(frozen=True)
class Diagnostic:
    reason: str
    message: str


@dataclass(frozen=True)
class StepMark:
    """`step` steps were finished at `time`."""

    step: int
    time: float
    saving_seconds: float = 0.0  # for which saves and snapshots had held this run up by then


@dataclass(frozen=True)
class TrainingProgress:
    """What `Training` or a framework's callback has told; any other script has none."""

    resumed_step: int
    first: StepMark | None = None
    latest: StepMark | None = None
    step_seconds: float | None = None  # the median of the recent steps
    saved_step: int | None = None
    save_seconds: float | None = None
    stopped_step: int | None = None
    saves_on_stop: bool = False  # a request to stop would lose no step
    last_step: int | None = None  # at which the loop ends, if that is known
    constant_batch: bool = False  # a step has as many samples at any size
    resumed_at: float | None = None
    load_seconds: float = 0.0
    stored_step: int | None = None  # of the newest checkpoint as it resumed, which may have been from a snapshot
    snapshot_steps: int | None = None  # between snapshots; told by rank 0 alone
    training: int = 1  # which of this run's `Training`s all of the above is about
    saved_steps: dict[str, int] = field(default_factory=dict)  # by folder: the newest checkpoint of each of them
    fresh_folders: tuple[str, ...] = ()  # of those that found nothing to resume from
    non_finite_step: int | None = None  # by which the weights were no longer finite
    fixes_size: bool = False  # ranks have weights of their own, so another size is refused; told by rank 0 alone


class RelaunchMode(str, enum.Enum):
    PER_POD = "PerPod"
    COLD = "Cold"
    OWN_STORE = "OwnStore"
    NEW_POD = "NewPod"


@dataclass(frozen=True)
class RelaunchRequest:
    """The attempt was started in a way that the command can't work with. No step was made, so it is no fault."""

    remedy: RelaunchMode
    reason: str


@dataclass(frozen=True)
class TorchrunCall:
    """The call of torchrun in which a command waits."""

    round: int  # in which the command ran; 0 if in none
    named: tuple[str, ...] = ()  # its arguments and variables that look like a place to resume from
    found: tuple[str, ...] = ()  # those of them that are not a path with nothing in it


@dataclass(frozen=True)
class AttemptReport:
    """One pod's part in one attempt."""

    attempt: int
    started_at: float | None = None
    ranks: int = 0
    alive: int = 0
    stopping: bool = False  # a rank was asked to stop, by anyone
    signalled_rank: int | None = None
    failures: tuple[RankFailure, ...] = ()
    fatal: Diagnostic | None = None
    progress: TrainingProgress | None = None
    heartbeat: Heartbeat | None = field(default=None, metadata=json_key("pulse"))
    timings: Timings | None = None
    traces: tuple[Trace, ...] = ()
    relaunch: RelaunchRequest | None = field(default=None, metadata=json_key("false_start"))

    @property
    def last_mark(self) -> StepMark | None:
        """Without `Training`, steps are the optimizers', and count from the attempt's start."""
        if self.progress:
            return self.progress.latest
        heartbeat = self.heartbeat
        return StepMark(heartbeat.steps, heartbeat.last_step_at) if heartbeat and heartbeat.last_step_at else None


class HeldSnapshot(str, enum.Enum):
    NONE = "None"  # or none that the checkpoint volume lacks
    UNWRITTEN = "Unwritten"
    UNWRITABLE = "Unwritable"


@tagged("Report")
@dataclass(frozen=True)
class PodReport:
    ready_stage: int | None = None  # the stage whose ranks could be started at once
    store_port: int = 0  # held for the store of the next attempt that this pod leads
    reaches_torchrun: bool = field(default=False, metadata=json_key("hands_off"))  # the command reaches torchrun
    done: bool = False  # the whole command has succeeded
    leaving: bool = False  # the pod got SIGTERM
    gone: bool = False  # set by the sidecar: the supervisor is no more
    run: AttemptReport | None = None
    earlier: StepMark | None = None  # the last step of the runs before `run`
    warnings: tuple[Diagnostic, ...] = ()
    health: Health = field(default_factory=Health)
    shell_port: int = 0  # where mpirun's daemons are started
    unreachable: tuple[str, ...] = ()  # set by the sidecar: those of `Orders.probe` that have not answered for a while
    cloud_notices: tuple[CloudNotice, ...] = ()  # set by the sidecar
    call: TorchrunCall | None = None  # None too where the command is only a launcher, which has nothing to find
    may_write: bool = False  # processes of `run` are left, and may be writing a checkpoint
    snapshot: HeldSnapshot = HeldSnapshot.NONE
    written_step: int | None = None  # of the snapshot that was whole on the volume when this pod had written its part

    @property
    def has_live_heartbeat(self) -> bool:
        """Whether ranks are running and being sampled. If so, the supervisor sends another report within a second."""
        return bool(self.run and self.run.alive and self.run.heartbeat)


_ROUTINE_PROGRESS = dict.fromkeys(("latest", "step_seconds", "saved_step", "save_seconds"))


def urgent_fields(report: PodReport) -> object:
    """Return what is equal for two reports, unless the second must be acted on at once."""
    if (run := report.run) is None:
        return report
    progress = run.progress and vars(run.progress) | _ROUTINE_PROGRESS
    overdue = run.heartbeat and run.heartbeat.overdue
    return vars(report) | {"run": vars(run) | {"progress": progress, "heartbeat": overdue, "timings": None}}
