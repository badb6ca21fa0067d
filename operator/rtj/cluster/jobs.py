"""A ResilientTrainingJob as rtj reads it: its spec with the cluster's defaults, its status, and its user's requests.

Users can't write a job's status, so they make requests in annotations. Each request names its target, such as an
attempt and the job's uid. So nothing has to record that it was carried out, and a copy of the job ignores it.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from rtj.api import names
from rtj.api.defaults import with_defaults
from rtj.api.model import Json, format_time, parse_time
from rtj.api.spec import JobSpec
from rtj.api.status import JobStatus, Phase, Strike

_RESTART = re.compile(r"([0-9]{1,9})@(\S+)( now)?")


@dataclass(frozen=True, slots=True)
class RestartRequest:
    attempt: int  # the one to end
    at_once: bool = False  # without waiting for a save

    def to_annotation(self, job_uid: str) -> str:
        return f"{self.attempt}@{job_uid}{' now' if self.at_once else ''}"

    @classmethod
    def from_annotation(cls, text: str, job_uid: str) -> Self | None:
        match = _RESTART.fullmatch(text)
        return cls(int(match[1]), bool(match[3])) if match and match[2] == job_uid else None


def releases_to_annotation(releases: Mapping[str, float]) -> str:
    """Encode the nodes released from quarantine, each with the time of its newest released strike.

    Using the strike's own time keeps the user's clock out of it.
    """
    return json.dumps({node: format_time(time) for node, time in sorted(releases.items())})


def releases_from_annotation(text: str) -> dict[str, float]:
    try:
        return {node: parse_time(str(time)) for node, time in json.loads(text or "{}").items()}
    except (ValueError, AttributeError, OverflowError, RecursionError):
        return {}  # a mistake in an annotation must not make the job unreadable


@dataclass(frozen=True, slots=True)
class Owner:
    """The object that controls a pod, as in an owner reference."""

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
    injected_owner: Owner | None = None  # set if this stands for a group of injected pods
    restart_request: RestartRequest | None = None
    releases: Mapping[str, float] = field(default_factory=dict)  # by node: strikes up to this time don't count
    created_at: float = 0.0

    def has_released(self, strike: Strike) -> bool:
        return strike.time <= self.releases.get(strike.node, -math.inf)

    @property
    def strikes(self) -> list[Strike]:
        """The strikes that still count. A finished job's status keeps released ones too."""
        return [each for each in self.status.strikes if not self.has_released(each)]

    @property
    def owner_reference(self) -> Json:
        kind = {"apiVersion": names.API_VERSION, "kind": names.KIND}
        return {**kind, "name": self.name, "uid": self.uid, "controller": True}

    @property
    def is_before_start(self) -> bool:
        """Whether the job is new or suspended. Its next start takes the present defaults and sidecar image."""
        return self.status.phase in (None, Phase.SUSPENDED)

    @property
    def queue_labels(self) -> dict[str, str]:
        """The labels that put the job's pods in a Kueue queue. Empty if the template names its own pod group."""
        metadata = self.spec.template.get("metadata")
        own = metadata.get("labels") if isinstance(metadata, dict) else None
        labels = {**self.labels, **(own if isinstance(own, dict) else {})}
        if not labels.get(names.KUEUE_QUEUE_LABEL) or names.KUEUE_GROUP_LABEL in labels:
            return {}
        wanted = (names.KUEUE_QUEUE_LABEL, names.KUEUE_PRIORITY_LABEL)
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
