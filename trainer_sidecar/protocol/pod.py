"""The messages between the operator and a pod's supervisor, which the sidecar relays.

The operator sends a `DesiredPodState`, and the pod sends a `PodReport`. Each is a whole state and never a change, so
the newest message is all that a peer needs after it has reconnected or restarted. Times are Unix times on the pod's
clock. Pods of earlier releases use these messages too: read `wire.py` before you change them.

A *stage* is one run of training within the user's command: its first call of torchrun is stage 1, its second stage 2.
A command that does not call torchrun has one stage.

A *round* is a period in which no rank of the job runs. A command may look for a checkpoint before it calls torchrun,
and what it has found is out of date once ranks have run. So ranks that don't resume through rtj start only from calls
of torchrun that were made in the current round.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from trainer_sidecar.protocol.heartbeat import Heartbeat
from trainer_sidecar.protocol.profiling import ProfileRequest, Trace
from trainer_sidecar.protocol.timings import Scores, Timings
from trainer_sidecar.protocol.wire import json_key, tagged

TERMINATED_EXIT_CODE = 143  # the exit code of a supervisor that was told to leave with its work unfinished


# From the operator to the pod.


@dataclass(frozen=True)
class PreflightConfig:
    """The checks before a pod's first attempt, and before the next one after a fault."""

    enabled: bool = True
    command: tuple[str, ...] = ()
    timeout_seconds: float = 120.0


@dataclass(frozen=True)
class DesiredAttempt:
    number: int
    master_addr: str
    master_port: int
    may_start: bool = True  # false while some member's command has yet to reach torchrun
    stop: bool = False  # ask the ranks to save and exit
    hosts: tuple[str, ...] = ()  # every member's address, for the launchers that need them, once all are known
    shell_ports: tuple[int, ...] = ()  # each member's `PodReport.shell_port`
    shell_key: str = ""  # signs the commands sent to those ports, for this job and attempt alone
    waits_for_old_ranks: bool = False  # ranks of an earlier attempt may still be writing a checkpoint, on some pod


@dataclass(frozen=True)
class CheckpointConfig:
    path: str | None = None
    interval_seconds: float | None = None
    keep: int = 3
    request: str = ""  # each new value asks for one save
    fault_seconds: float | None = None  # the mean time between the job's faults
    deadline: float | None = None  # when the ranks will be gone, saved or not, if any pod has such a deadline


@dataclass(frozen=True)
class SnapshotConfig:
    folder: str  # in memory, and this pod's alone
    node: str
    overhead: float = 0.01  # the share of the training time that snapshots may take
    limit_bytes: int | None = None  # for the pod; with None, the spare memory sets the limit
    request_bytes: int | None = None  # the memory that the trainer's container asks for


@tagged("Orders")
@dataclass(frozen=True)
class DesiredPodState:
    """What the operator wants of one pod. It derives this from the job's spec and status."""

    run_id: str  # the job's uid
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
    report_every: int = 1  # for the sidecar: it forwards one in this many routine reports, which come once a second
    hang_seconds: float = 0.0  # the job's own timeout for a hang; 0 if it has none
    job: str = ""  # the job's namespace/name. A re-created job has the same, but a new `run_id`
    round: int | None = None  # 0 between rounds; None where it doesn't matter when the command ran
    per_pod: bool = False  # the script starts ranks of its own
    cold: bool = False  # the script can't be forked
    own_store: bool = False  # the script binds the attempt's port itself
    write_snapshot: bool = False  # write it to the checkpoint volume, since the pod may be deleted


# From the pod to the operator.


class HealthVerdict(str, enum.Enum):
    CHECKING = "Checking"
    HEALTHY = "Healthy"
    UNKNOWN = "Unknown"  # nothing failed, but the GPUs could not be queried
    UNHEALTHY = "Unhealthy"  # final for the pod
    MISCONFIGURED = "Misconfigured"  # the user's check can't be run, so any attempt reports a `fatal`


@dataclass(frozen=True)
class Health:
    """The result of the preflight checks."""

    verdict: HealthVerdict = HealthVerdict.UNKNOWN
    message: str = ""
    # With UNHEALTHY: a new pod on the same node may be healthy, so the node is only suspected.
    may_be_transient: bool = field(default=False, metadata=json_key("may_pass"))


@dataclass(frozen=True)
class CloudNotice:
    """A notice from the cloud's metadata service. The operator's table of node signals says what it means.

    aws/spot                its action: terminate, stop or hibernate
    aws/rebalance           its noticeTime
    gcp/preempted           TRUE
    gcp/maintenance-event   such as TERMINATE_ON_HOST_MAINTENANCE
    azure/scheduled-event   its EventType, such as Preempt or Freeze
    """

    key: str
    value: str


@dataclass(frozen=True)
class RankFailure:
    rank: int
    exit_code: int  # 128 + N for signal N
    time: float
    log_tail: str = ""
    out_of_memory: bool = False  # the container's cgroup counted an OOM kill during the attempt


@dataclass(frozen=True)
class Diagnostic:
    """A warning or an error for the user. `reason` is in CamelCase, as an event's is."""

    reason: str
    message: str


@dataclass(frozen=True)
class StepMark:
    """`step` steps were finished at `time`."""

    step: int
    time: float
    saving_seconds: float = 0.0  # how long saves and snapshots had held this attempt up by then


@dataclass(frozen=True)
class TrainingProgress:
    """What a session (`Training` or a framework's callback) has reported. Other scripts report none of this."""

    resumed_step: int
    first: StepMark | None = None
    latest: StepMark | None = None
    step_seconds: float | None = None  # the median of the recent steps
    saved_step: int | None = None
    save_seconds: float | None = None
    stopped_step: int | None = None
    saves_on_stop: bool = False  # a request to stop would lose no step
    last_step: int | None = None  # the step at which the loop ends, if that is known
    constant_batch: bool = False  # a step has the same number of samples at any world size
    resumed_at: float | None = None
    load_seconds: float = 0.0
    stored_step: int | None = None  # the newest checkpoint's at the time of resuming, which may have used a snapshot
    snapshot_steps: int | None = None  # the steps between snapshots; reported by rank 0 alone
    training: int = 1  # which of the attempt's sessions the fields above describe, from 1
    saved_steps: dict[str, int] = field(default_factory=dict)  # by folder: each session's newest checkpoint
    fresh_folders: tuple[str, ...] = ()  # the folders of the sessions that found nothing to resume from
    non_finite_step: int | None = None  # the step by which the weights were no longer finite
    fixes_size: bool = False  # ranks have weights of their own, so no other world size can resume; from rank 0 alone


class RelaunchMode(str, enum.Enum):
    """What is to be different next time. The first three are the flags of `DesiredPodState` with these names."""

    PER_POD = "PerPod"
    COLD = "Cold"
    OWN_STORE = "OwnStore"
    NEW_POD = "NewPod"


@dataclass(frozen=True)
class RelaunchRequest:
    """Asks for a new attempt, as the command can't work the way it was started. No step is lost, so it is no fault."""

    mode: RelaunchMode
    reason: str


@dataclass(frozen=True)
class TorchrunCall:
    """The call of torchrun in which the pod's command is blocked."""

    round: int  # the round in which the command ran; 0 if it ran in none
    named: tuple[str, ...] = ()  # its arguments and variables that look like a place to resume from
    found: tuple[str, ...] = ()  # those of them that are not a missing or empty path


@dataclass(frozen=True)
class AttemptReport:
    """One pod's part in one attempt."""

    attempt: int
    started_at: float | None = None
    ranks: int = 0  # how many the pod has started
    alive: int = 0
    stopping: bool = False  # a rank was asked to stop, by anyone
    signalled_rank: int | None = None  # the first rank that got a stop signal from outside rtj
    failures: tuple[RankFailure, ...] = ()
    fatal: Diagnostic | None = None  # an error that no restart can mend
    progress: TrainingProgress | None = None
    heartbeat: Heartbeat | None = field(default=None, metadata=json_key("pulse"))
    timings: Timings | None = None
    traces: tuple[Trace, ...] = ()
    relaunch: RelaunchRequest | None = field(default=None, metadata=json_key("false_start"))

    @property
    def last_mark(self) -> StepMark | None:
        """The newest step. Without a session, steps are those of the optimizers, counted from the attempt's start."""
        if self.progress:
            return self.progress.latest
        heartbeat = self.heartbeat
        return StepMark(heartbeat.steps, heartbeat.last_step_at) if heartbeat and heartbeat.last_step_at else None


class HeldSnapshot(str, enum.Enum):
    """Whether the pod holds a snapshot that would be lost with it."""

    NONE = "None"  # or none that the checkpoint volume lacks
    UNWRITTEN = "Unwritten"
    UNWRITABLE = "Unwritable"


@tagged("Report")
@dataclass(frozen=True)
class PodReport:
    """The whole state of one pod."""

    ready_stage: int | None = None  # the stage whose ranks could be started at once
    store_port: int = 0  # reserved for the store of the next attempt in which this pod has node rank 0
    reaches_torchrun: bool = field(default=False, metadata=json_key("hands_off"))  # the command reaches torchrun
    done: bool = False  # the whole command has succeeded
    leaving: bool = False  # the pod got SIGTERM
    gone: bool = False  # set by the sidecar: the supervisor has disconnected
    run: AttemptReport | None = None  # the newest attempt that the pod has heard of
    earlier: StepMark | None = None  # the last step of the attempts before `run`
    warnings: tuple[Diagnostic, ...] = ()
    health: Health = field(default_factory=Health)
    shell_port: int = 0  # the port through which mpirun starts its daemon in this pod
    unreachable: tuple[str, ...] = ()  # set by the sidecar: the peers in `DesiredPodState.probe` that don't answer
    cloud_notices: tuple[CloudNotice, ...] = ()  # set by the sidecar
    call: TorchrunCall | None = None  # None also if the command is only a launcher, which looks for no checkpoint
    may_write: bool = False  # processes of `run` are left, and may be writing a checkpoint
    snapshot: HeldSnapshot = HeldSnapshot.NONE
    written_step: int | None = None  # the step of the snapshot on the volume, if whole after this pod wrote its shards

    @property
    def has_live_heartbeat(self) -> bool:
        """Whether ranks are running and being sampled. If so, the supervisor sends another report within a second."""
        return bool(self.run and self.run.alive and self.run.heartbeat)


_ROUTINE_PROGRESS = dict.fromkeys(("latest", "step_seconds", "saved_step", "save_seconds"))


def urgent_fields(report: PodReport) -> object:
    """Return a value that differs between two reports only if the second must be acted on at once.

    Any other report is *routine*: it differs only in steps, timings, and a heartbeat that is not overdue.
    """
    if (run := report.run) is None:
        return report
    progress = run.progress and vars(run.progress) | _ROUTINE_PROGRESS
    overdue = run.heartbeat and run.heartbeat.overdue
    return vars(report) | {"run": vars(run) | {"progress": progress, "heartbeat": overdue, "timings": None}}
