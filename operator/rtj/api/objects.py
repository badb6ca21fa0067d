"""The little that rtj needs of jobs and pods, read from their JSON."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from rtj.api import names, scheduling
from rtj.api.defaults import with_defaults
from rtj.api.model import Json, parse_time
from rtj.api.requests import RestartRequest, releases_from_annotation
from rtj.api.spec import JobSpec
from rtj.api.status import JobStatus, Phase, Strike
from rtj.cluster.pods import Ending as Ending
from rtj.cluster.pods import Pod as Pod


@dataclass(frozen=True, slots=True)
class Owner:
    api_version: str
    kind: str
    name: str
    uid: str


@dataclass(frozen=True)
class Job:
    namespace: str
    name: str
    uid: str
    spec: JobSpec
    status: JobStatus = field(default_factory=JobStatus)
    deleting: bool = False
    save_request: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    stands_for: Owner | None = None  # set on what a group of guests is seen as
    restart_request: RestartRequest | None = None
    releases: Mapping[str, float] = field(default_factory=dict)  # by node: strikes up to then no longer count
    created_at: float = 0.0

    def has_released(self, strike: Strike) -> bool:
        return strike.time <= self.releases.get(strike.node, -math.inf)

    @property
    def strikes(self) -> list[Strike]:
        """Released ones stay in the status of a job that is over."""
        return [each for each in self.status.strikes if not self.has_released(each)]

    @property
    def owner_reference(self) -> Json:
        kind = {"apiVersion": names.API_VERSION, "kind": names.KIND}
        return {**kind, "name": self.name, "uid": self.uid, "controller": True}

    @property
    def takes_new_defaults(self) -> bool:
        """A job keeps the defaults that it started with, until it is suspended."""
        return self.status.phase in (None, Phase.SUSPENDED)

    @property
    def queue_labels(self) -> dict[str, str]:
        """What makes the job's pods a Kueue pod group. A template that names a group of its own is left to that."""
        metadata = self.spec.template.get("metadata")
        own = metadata.get("labels") if isinstance(metadata, dict) else None
        labels = {**self.labels, **(own if isinstance(own, dict) else {})}
        if not labels.get(scheduling.KUEUE_QUEUE_LABEL) or scheduling.KUEUE_GROUP_LABEL in labels:
            return {}
        wanted = (scheduling.KUEUE_QUEUE_LABEL, scheduling.KUEUE_PRIORITY_LABEL)
        return {key: str(labels[key]) for key in wanted if key in labels}

    @classmethod
    def from_json(cls, body: Json) -> Self:
        metadata, status = body["metadata"], JobStatus.model_validate(body.get("status", {}))
        uid, annotations = metadata.get("uid", ""), metadata.get("annotations", {})
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=uid,
            spec=JobSpec.model_validate(with_defaults(body["spec"], status.defaults)),
            status=status,
            deleting="deletionTimestamp" in metadata,
            save_request=annotations.get(names.SAVE_REQUEST_ANNOTATION, "")[:256],
            labels=metadata.get("labels", {}),
            restart_request=RestartRequest.from_annotation(annotations.get(names.RESTART_REQUEST_ANNOTATION, ""), uid),
            releases=releases_from_annotation(annotations.get(names.RELEASED_NODES_ANNOTATION, "")),
            created_at=parse_time(metadata.get("creationTimestamp") or 0.0),
        )
