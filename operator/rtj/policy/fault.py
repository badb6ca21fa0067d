"""Why an attempt ends, as found by one policy and judged by the others."""

from dataclasses import dataclass
from enum import Enum, auto

from rtj.api.status import Action, Cause, IncidentKind

_MAX_TAIL_CHARACTERS = 1500


class Blame(Enum):
    """How much a fault says against its node."""

    NONE = auto()
    SUSPECTED = auto()
    PROVEN = auto()


@dataclass(frozen=True)
class Defeat:
    """Why the job fails."""

    reason: str
    message: str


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
    defeat: Defeat | None = None  # no restart can mend it

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]


def with_tail(headline: str, log_tail: str) -> str:
    tail = log_tail.rstrip().lstrip("\n")
    if len(tail) > _MAX_TAIL_CHARACTERS:
        cut = tail[-_MAX_TAIL_CHARACTERS:]
        tail = cut.partition("\n")[2] or cut
    return f"{headline}\n{tail}" if tail else headline
