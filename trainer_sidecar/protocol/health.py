"""What a pod finds out about its own node."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from trainer_sidecar.protocol.wire import json_key


@dataclass(frozen=True)
class Preflight:
    """The checks before a pod's first attempt, and before the next one after a fault."""

    enabled: bool = True
    command: tuple[str, ...] = ()
    timeout_seconds: float = 120.0


class Verdict(str, enum.Enum):
    CHECKING = "Checking"
    HEALTHY = "Healthy"
    UNKNOWN = "Unknown"  # nothing failed, but the GPUs could not be asked
    UNHEALTHY = "Unhealthy"  # final for the pod
    MISCONFIGURED = "Misconfigured"  # the user's command can't be run, so any attempt gets a `Run.fatal`


@dataclass(frozen=True)
class Health:
    verdict: Verdict = Verdict.UNKNOWN
    message: str = ""
    # With UNHEALTHY: a new pod on the same node may be healthy, so the node is only suspected.
    may_pass: bool = field(default=False, metadata=json_key("may_pass"))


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
