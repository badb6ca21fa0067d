"""Messages between a training session and its supervisor, on the Unix socket named by `SUPERVISOR_SOCKET_ENV`.

The socket carries events. Steps go through the telemetry file instead, so that a step wakes nobody.

The rank sends `Hello` first. The supervisor answers with `SaveSettings`, and sends them again whenever they change. In
the first pod it sends `timings.Scores` too. A request to stop is not a message: it is the job's stop signal, sent to
the process that said hello.
"""

from __future__ import annotations

from dataclasses import dataclass, field

STOPPED_EXIT_CODE = 75  # EX_TEMPFAIL: training is unfinished, run it again


@dataclass(frozen=True)
class Hello:
    """The first message on a connection. It also says that the process is ready for the stop signal."""

    attempt: int
    rank: int
    pid: int


@dataclass(frozen=True)
class Resumed:
    """Training is about to go on after `step` finished steps: 0 on a first start."""

    step: int
    load_seconds: float = field(default=0.0, compare=False)
    stored_step: int | None = None  # of the newest checkpoint, if that is an earlier one
    folder: str = field(default="", compare=False)  # of its checkpoints, if it has any
    name: str = field(default="", compare=False)  # with `folder`, it tells this session from the attempt's others
    is_fresh: bool = field(default=False, compare=False)  # it found neither a checkpoint nor a snapshot


@dataclass(frozen=True)
class LoopInfo:
    """Sent after `Resumed`, and again whenever it changes, as after a save that failed."""

    saves_on_stop: bool
    last_step: int | None = None  # at which the loop ends
    constant_batch: bool = False
    fixes_size: bool = False


@dataclass(frozen=True)
class Stepped:
    """`step` steps were finished at the Unix time `time`. It is a message only if there is no telemetry file."""

    step: int
    seconds: float  # that the last one took, without pauses
    saving_seconds: float = 0.0  # for which saves and snapshots had held the session up by then
    time: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class FirstStep:
    """The session has finished its first step. The later ones are in the telemetry file `path`, under `session`."""

    first: Stepped
    path: str = ""  # empty if the file could not be created
    session: int = 0


@dataclass(frozen=True)
class SnapshotInterval:
    snapshot_steps: int | None  # between snapshots; None once they have been turned off


@dataclass(frozen=True)
class Saved:
    """The checkpoint of `step` is committed."""

    step: int
    seconds: float


@dataclass(frozen=True)
class NonFinite:
    """The weights were no longer finite after `step` steps, and the rank is about to raise."""

    step: int


@dataclass(frozen=True)
class Stopping:
    """The ranks are agreeing on a step to stop at. `signalled` says whether this rank got the signal itself."""

    signalled: bool


@dataclass(frozen=True)
class Stopped:
    """The rank stopped at the agreed step, and is about to exit. `Saved` came first, if the save worked."""

    step: int


@dataclass(frozen=True)
class SessionEnded:
    """The session ended without an error."""


@dataclass(frozen=True)
class RankWarning:
    """Something that the user should know. It becomes a warning event on the job, with `reason` in CamelCase."""

    reason: str
    message: str


@dataclass(frozen=True)
class Fatal:
    """The rank is about to fail in a way that no restart can fix."""

    reason: str
    message: str


@dataclass(frozen=True)
class SaveSettings:
    """From the supervisor: the checkpoint settings that can change while the job runs."""

    interval_seconds: float | None = None  # None is `auto`
    keep: int = 3
    requests: int = 0  # how many saves were asked for during this attempt
    has_spec: bool = True  # without one, as in an injected pod, only `requests` counts
    fault_seconds: float | None = None  # the job's expected time between faults, for the `auto` interval
    deadline: float | None = None  # the Unix time at which the ranks will be gone, saved or not


FROM_RANK = (
    Hello,
    Resumed,
    LoopInfo,
    FirstStep,
    Stepped,
    SnapshotInterval,
    Saved,
    NonFinite,
    Stopping,
    Stopped,
    SessionEnded,
    RankWarning,
    Fatal,
)
ProgressMessage = Resumed | LoopInfo | SnapshotInterval | FirstStep | Stepped | Saved | NonFinite | Stopped
