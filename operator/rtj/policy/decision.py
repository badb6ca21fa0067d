"""The policy's output, `Decision`, and the findings that policies pass to each other: `Fault` and `JobFailure`.

The operator carries a decision out in this order: it writes the status and, only if that worked, sends the desired
states, emits the events, and relabels, deletes and creates pods. So it can be killed between any two of these.
"""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from rtj.api.status import WAITING, Action, Cause, Condition, IncidentKind, JobStatus, Phase
from rtj.cluster.pods import Pod
from trainer_sidecar.protocol.pod import DesiredPodState

_MAX_TAIL_CHARACTERS = 1500


@dataclass(frozen=True)
class Event:
    """A Kubernetes event about the job."""

    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class NewPod:
    """A pod to create."""

    name: str
    node_rank: int
    first_attempt: int  # the first that the pod may join
    avoided_nodes: frozenset[str] = frozenset()
    suspect_nodes: frozenset[str] = frozenset()  # used only if no other node fits equally well


@dataclass
class Decision:
    """What the operator is to do after one reconcile."""

    status: JobStatus
    desired_states: dict[str, DesiredPodState] = field(default_factory=dict)  # by pod uid
    delete: list[Pod] = field(default_factory=list)
    create: list[NewPod] = field(default_factory=list)
    relabel: list[Pod] = field(default_factory=list)  # each with its new node rank
    wants_capacity_scan: bool = False
    suspend_job: bool = False
    delete_job: bool = False
    events: list[Event] = field(default_factory=list)
    requeue_time: float | None = None  # when to reconcile again, even if nothing changes

    def emit(self, reason: str, message: str) -> None:
        """Add an event of the type Normal."""
        self.events.append(Event(reason, message))

    def warn(self, reason: str, message: str) -> None:
        """Add an event of the type Warning."""
        self.events.append(Event(reason, message, warning=True))

    def requeue_at(self, moment: float) -> None:
        """Have the job reconciled again at `moment` at the latest."""
        self.requeue_time = moment if self.requeue_time is None else min(self.requeue_time, moment)

    def due_or_requeue(self, moment: float, now: float) -> bool:
        """Return whether `moment` has come. If it has not, requeue the job for then."""
        if now < moment < math.inf:
            self.requeue_at(moment)
        return now >= moment


class Blame(Enum):
    """How much a fault counts against its node: not at all, as one strike, or enough to quarantine it."""

    NONE = auto()
    SUSPECTED = auto()
    PROVEN = auto()


@dataclass(frozen=True)
class JobFailure:
    """Why the job fails: the reason and the message of its condition Failed."""

    reason: str
    message: str
    save_first: bool = False  # whether the ranks are healthy, and get to save before they end


@dataclass(frozen=True)
class Fault:
    """Why an attempt has to end. One policy finds it, and `attempt.py` records it as an incident.

    The fields up to `cause`, and `victim`, are stored in the incident. The others are evidence for the failure policy
    and the quarantine.
    """

    kind: IncidentKind
    message: str
    action: Action
    rank: int | None = None
    node: str | None = None
    exit_code: int | None = None
    cause: Cause | None = None
    blame: Blame = Blame.NONE
    log_tail: str = ""
    external: bool = False  # the job can't have caused it
    victim: bool = False  # `rank` only lost its connection to a peer
    certain: bool = True  # if not, a report that explains more may be on its way
    excused: bool = False  # it costs no retry, though it is a crash
    lacked_memory: bool = False  # the pod ran out of host memory, which snapshots use too
    pod: str | None = None  # the name of the culprit's pod
    job_failure: JobFailure | None = None  # set if no restart can help

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]


def with_tail(headline: str, log_tail: str) -> str:
    """Return `headline`, followed by as much of the end of a log or a stack as a message has room for."""
    tail = log_tail.rstrip().lstrip("\n")
    if len(tail) > _MAX_TAIL_CHARACTERS:
        cut = tail[-_MAX_TAIL_CHARACTERS:]
        tail = cut.partition("\n")[2] or cut
    return f"{headline}\n{tail}" if tail else headline


def set_phase(status: JobStatus, phase: Phase, reason: str, message: str, now: float) -> None:
    """Set the phase and its condition. The condition of the previous phase becomes False."""
    if status.phase is phase:
        return
    for condition in status.conditions:
        if condition.status == "True" and condition.type != WAITING:
            condition.status, condition.last_transition_time = "False", now
    entered = Condition(type=phase.value, status="True", reason=reason, message=message, last_transition_time=now)
    status.conditions = [condition for condition in status.conditions if condition.type != phase] + [entered]
    status.phase = phase
