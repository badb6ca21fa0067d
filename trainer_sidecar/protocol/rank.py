"""Between a rank's callback and its supervisor, on the Unix socket named by `constants.SUPERVISOR_SOCKET_ENV`.

The rank says `Hello` first. The supervisor sends `SaveSettings` then, and again whenever they change, and in the
first pod `timings.Scores` too. A request to stop is not a message: it is the job's signal, sent to the process that
said hello.

After a `Stepped`, the supervisor may read nothing for a second. Any new connection makes it read at once.
"""

from __future__ import annotations

from dataclasses import dataclass, field

STOPPED_EXIT_CODE = 75  # EX_TEMPFAIL: training is unfinished, run it again


@dataclass(frozen=True)
class Hello:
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
    name: str = field(default="", compare=False)  # with `folder`, it tells this `Training` from a run's others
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
    """`step` steps are finished. The last took `seconds`, from one boundary to the next, without any save."""

    step: int
    seconds: float
    saving_seconds: float = 0.0  # in all, up to this step
    sent_at: float = field(default=0.0, compare=False)  # set by the link, so that the message may be read late


@dataclass(frozen=True)
class SnapshotInterval:
    snapshot_steps: int | None  # None once they have been given up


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
    """The ranks are settling on a stop step. `signalled` says that this rank is one that got the signal."""

    signalled: bool


@dataclass(frozen=True)
class Stopped:
    """The rank stopped at the agreed step, and is about to exit. `Saved` came first, if the save worked."""

    step: int


@dataclass(frozen=True)
class SessionEnded:
    """The `Training` block ended without an error."""


@dataclass(frozen=True)
class RankWarning:
    """Something that the user should know. It becomes a warning event on the job, with `reason` in CamelCase."""

    reason: str
    message: str


@dataclass(frozen=True)
class Fatal:
    """The rank is about to fail in a way that no restart can mend."""

    reason: str
    message: str


@dataclass(frozen=True)
class SaveSettings:
    interval_seconds: float | None = None  # None is `auto`
    keep: int = 3
    requests: int = 0  # how many saves were asked for during this attempt
    has_spec: bool = True  # without one, as in an injected pod, only `requests` counts
    fault_seconds: float | None = None
    deadline: float | None = None  # the Unix time at which the ranks will be gone, saved or not


FROM_RANK = (
    Hello,
    Resumed,
    LoopInfo,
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
ProgressMessage = Resumed | LoopInfo | SnapshotInterval | Stepped | Saved | NonFinite | Stopped
