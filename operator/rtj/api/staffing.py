"""`status.staffing`: what the operator remembers while it gathers a job's pods."""

from typing import Annotated

from pydantic import Field

from rtj.api.model import Model, Timestamp


class PodRank(Model):
    pod: str
    """The pod's name."""

    node_rank: int
    """Its new node rank."""


class Release(Model):
    time: Timestamp
    """When the idle pods were given back."""

    until: Timestamp
    """When they are asked for again, at the latest."""

    kept: int
    """How many pods train on meanwhile."""

    for_room: bool
    """Whether the nodes had no room, so that the job asks again as soon as they have."""


class QueueGroup(Model):
    name: str
    """The name of the pod group, and of Kueue's Workload."""

    labels: dict[str, str]
    """The queue, and the priority class if there is one."""

    size: int
    """Its number of pods."""

    template_hash: str
    """The template of its pods."""


class Staffing(Model):
    relabel: list[PodRank] = Field(default_factory=list)
    """Pods with a new node rank, whose label has yet to follow."""

    enough_since: Timestamp | None = None
    """Since when enough pods have been warm to start or to grow, while the job waits a little."""

    warm_up_seconds: float | None = None
    """How long a pod took from getting a node to being warm, when all of the job's pods were last new."""

    release: Release | None = None
    """Set while the job has given back pods that it could not use."""

    releases: int = 0
    """How often it has done so since its last attempt began."""

    told_reason: Annotated[str | None, Field(alias="toldReason")] = None
    """The reason in the newest event about waiting."""

    told_time: Annotated[Timestamp | None, Field(alias="toldTime")] = None
    """When that event was sent."""

    queue_group: QueueGroup | None = None
    """The Kueue pod group that new pods join."""
