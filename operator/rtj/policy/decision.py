"""What the policy wants done.

The operator carries it out in this order: write the status, and only if that worked, send the orders, emit the events,
and relabel, delete and create pods. So it can be killed between any two of them.

Why an attempt ends, as found by one policy and judged by the others.

The phase, and the conditions that mirror it.
"""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from rtj.api.status import WAITING, Action, Cause, Condition, IncidentKind, JobStatus, Phase
from rtj.cluster.pods import Pod
from trainer_sidecar.protocol.pod import DesiredPodState


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class NewPod:
    name: str
    node_rank: int
    first_attempt: int
    avoided_nodes: frozenset[str] = frozenset()
    suspect_nodes: frozenset[str] = frozenset()  # used only if no other fits as well


@dataclass
class Decision:
    status: JobStatus
    desired_states: dict[str, DesiredPodState] = field(default_factory=dict)  # by pod uid
    delete: list[Pod] = field(default_factory=list)
    create: list[NewPod] = field(default_factory=list)
    relabel: list[Pod] = field(default_factory=list)  # each with the node rank that its label is to show
    wants_survey: bool = False
    suspend_job: bool = False
    delete_job: bool = False
    events: list[Event] = field(default_factory=list)
    requeue_time: float | None = None  # when to decide again, even if nothing changes

    def emit(self, reason: str, message: str) -> None:
        self.events.append(Event(reason, message))

    def warn(self, reason: str, message: str) -> None:
        self.events.append(Event(reason, message, warning=True))

    def requeue_at(self, moment: float) -> None:
        self.requeue_time = moment if self.requeue_time is None else min(self.requeue_time, moment)

    def due_or_requeue(self, moment: float, now: float) -> bool:
        """Say whether `moment` has come, and if not, ask to be woken then."""
        if now < moment < math.inf:
            self.requeue_at(moment)
        return now >= moment


_MAX_TAIL_CHARACTERS = 1500


class Blame(Enum):
    """How much a fault says against its node."""

    NONE = auto()
    SUSPECTED = auto()
    PROVEN = auto()


@dataclass(frozen=True)
class JobFailure:
    """Why the job fails."""

    reason: str
    message: str
    save_first: bool = False  # whether the ranks are healthy, and get to save before they end


@dataclass(frozen=True)
class Fault:
    kind: IncidentKind
    message: str
    action: Action
    rank: int | None = None
    node: str | None = None
    exit_code: int | None = None
    cause: Cause | None = None
    blame: Blame = Blame.NONE
    log_tail: str = ""
    external: bool = False  # the job can't have brought it on itself
    victim: bool = False
    certain: bool = True  # otherwise a better explanation may be on its way
    excused: bool = False  # it costs no retry, though it is a crash
    lacked_memory: bool = False  # the pod's, which snapshots use too
    pod: str | None = None  # the name of the culprit's
    job_failure: JobFailure | None = None  # no restart can mend it

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]


def with_tail(headline: str, log_tail: str) -> str:
    tail = log_tail.rstrip().lstrip("\n")
    if len(tail) > _MAX_TAIL_CHARACTERS:
        cut = tail[-_MAX_TAIL_CHARACTERS:]
        tail = cut.partition("\n")[2] or cut
    return f"{headline}\n{tail}" if tail else headline


def set_phase(status: JobStatus, phase: Phase, reason: str, message: str, now: float) -> None:
    if status.phase is phase:
        return
    for condition in status.conditions:
        if condition.status == "True" and condition.type != WAITING:
            condition.status, condition.last_transition_time = "False", now
    entered = Condition(type=phase.value, status="True", reason=reason, message=message, last_transition_time=now)
    status.conditions = [condition for condition in status.conditions if condition.type != phase] + [entered]
    status.phase = phase
