"""What the policy wants done.

The operator carries it out in this order: write the status, and only if that worked, send the orders, emit the events,
and relabel, delete and create pods. So it can be killed between any two of them.
"""

import math
from dataclasses import dataclass, field

from rtj.api.status import JobStatus
from rtj.cluster.pods import Pod
from trainer_sidecar.protocol.pod import Orders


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
    disliked_nodes: frozenset[str] = frozenset()  # used only if no other fits as well


@dataclass
class Decision:
    status: JobStatus
    orders: dict[str, Orders] = field(default_factory=dict)  # by pod uid
    delete: list[Pod] = field(default_factory=list)
    create: list[NewPod] = field(default_factory=list)
    relabel: list[Pod] = field(default_factory=list)  # each with the node rank that its label is to show
    wants_survey: bool = False
    suspend_job: bool = False
    delete_job: bool = False
    events: list[Event] = field(default_factory=list)
    wake_at: float | None = None  # when to decide again, even if nothing changes

    def tell(self, reason: str, message: str) -> None:
        self.events.append(Event(reason, message))

    def warn(self, reason: str, message: str) -> None:
        self.events.append(Event(reason, message, warning=True))

    def wake(self, moment: float) -> None:
        self.wake_at = moment if self.wake_at is None else min(self.wake_at, moment)

    def has_passed(self, moment: float, now: float) -> bool:
        """Say whether `moment` has come, and if not, ask to be woken then."""
        if now < moment < math.inf:
            self.wake(moment)
        return now >= moment
