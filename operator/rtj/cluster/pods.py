"""A pod as rtj reads it: the few fields that decisions need, taken from the API server's JSON.

The operator keeps one `Pod` for each of thousands of pods, so it is small, and its repeated strings are interned.
"""

import sys
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from rtj.api import names
from rtj.api.model import Json, parse_time
from rtj.cluster.signals import NodeSignal, signals_of_pod

_MAX_TEXT_CHARACTERS = 400
_IMAGE_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "ImageInspectError")
_CONTAINER_ERRORS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError", "CrashLoopBackOff")


class PendingStage(Enum):
    GATE = auto()
    SCHEDULER = auto()
    PREEMPTING = auto()  # the scheduler is clearing a node for it
    IMAGE = auto()
    CONTAINER = auto()


@dataclass(frozen=True, slots=True)
class PendingReason:
    """What keeps a pod from running, as far as its own status says."""

    stage: PendingStage
    subject: str = ""  # the gates, the image or the container
    text: str = ""
    is_sidecar: bool = False  # with IMAGE: the image is rtj's, and not the template's


def pending_reason_of(spec: Json, status: Json) -> PendingReason | None:
    if gates := spec.get("schedulingGates"):
        return PendingReason(PendingStage.GATE, ", ".join(gate["name"] for gate in gates))
    if not spec.get("nodeName"):
        if status.get("nominatedNodeName"):
            return PendingReason(PendingStage.PREEMPTING)
        condition = condition_in(status, "PodScheduled")
        # The rest of the message is about pods of lower priority, which most clusters don't have.
        text = condition.get("message", "").partition(" preemption: ")[0]
        return (
            PendingReason(PendingStage.SCHEDULER, text=shortened(text)) if condition.get("status") == "False" else None
        )
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container.get("state", {}).get("waiting", {})
        reason, text = waiting.get("reason"), shortened(waiting.get("message", ""))
        if reason in _IMAGE_ERRORS:
            is_sidecar = container["name"] == names.SIDECAR_CONTAINER
            return PendingReason(PendingStage.IMAGE, container.get("image", ""), text or reason, is_sidecar)
        if reason in _CONTAINER_ERRORS:
            return PendingReason(PendingStage.CONTAINER, container["name"], text or reason)
    return None


def condition_in(status: Json, kind: str) -> Json:
    return next((each for each in status.get("conditions", ()) if each["type"] == kind), {})


def shortened(text: str) -> str:
    """Put a message of Kubernetes on one line, and cut out its middle if it is long."""
    text = " ".join(text.split()).rstrip(".,")
    half = _MAX_TEXT_CHARACTERS // 2
    return text if len(text) <= _MAX_TEXT_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


@dataclass(frozen=True, slots=True)
class PodTermination:
    """How a pod's trainer container ended, or how the pod ended without it."""

    exit_code: int | None = None
    reason: str = ""
    message: str = ""


@dataclass(frozen=True, slots=True)
class Pod:
    namespace: str
    name: str
    uid: str
    job_uid: str
    node_rank: int
    first_attempt: int  # the first attempt that it may join
    template_hash: str
    created_at: float
    node: str | None = None
    ip: str | None = None
    avoided_nodes: frozenset[str] = frozenset()
    operator_ca: str = ""
    kill_time: float | None = None  # set on a pod that is being deleted: the end of its grace period
    started_at: float | None = None  # when its trainer container started
    signals: tuple[NodeSignal, ...] = ()
    termination: PodTermination | None = None
    all_ended: bool = False  # no container is left running
    scheduled_at: float | None = None
    pending_reason: PendingReason | None = None
    queue_group: str | None = None  # if rtj has put it in a Kueue pod group
    is_retired: bool = False  # Kueue was told that its group gets no more pods
    job_name: str = ""
    sidecar_image: str = ""  # with its digest, if that is known

    @property
    def deleting(self) -> bool:
        return self.kill_time is not None

    @classmethod
    def from_json(cls, body: Json) -> Self | None:
        """Return None for a pod that rtj did not make."""
        metadata = body["metadata"]
        labels = metadata.get("labels", {})
        owners = [owner["uid"] for owner in metadata.get("ownerReferences", []) if owner["kind"] == names.KIND]
        numbers = [labels.get(name, "") for name in (names.NODE_RANK_LABEL, names.FIRST_ATTEMPT_LABEL)]
        if not owners or "/" in owners[0] or not all(number.isdecimal() for number in numbers):
            return None
        return cls.of_job(body, owners[0], int(numbers[0]), int(numbers[1]))

    @classmethod
    def of_job(cls, body: Json, job_uid: str, node_rank: int, first_attempt: int) -> Self:
        """Read a pod whose job and node rank the caller knows, such as an injected one."""
        metadata, status = body["metadata"], body.get("status", {})
        labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
        name = annotations.get(names.TRAINER_ANNOTATION, names.TRAINER_CONTAINER)
        trainer = [item for item in status.get("containerStatuses", []) if item["name"] == name]
        started = trainer[0].get("state", {}).get("running", {}).get("startedAt") if trainer else None
        node, template_hash = body["spec"].get("nodeName"), labels.get(names.TEMPLATE_HASH_LABEL, "")
        scheduled = condition_in(status, "PodScheduled").get("lastTransitionTime") if node else None
        is_grouped = annotations.get(names.KUEUE_ROLE_ANNOTATION) == template_hash
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            job_uid=job_uid,
            node_rank=node_rank,
            first_attempt=first_attempt,
            template_hash=template_hash,
            created_at=parse_time(metadata["creationTimestamp"]),
            node=node,
            ip=status.get("podIP"),
            avoided_nodes=frozenset(annotations.get(names.AVOIDED_NODES_ANNOTATION, "").split()),
            operator_ca=sys.intern(annotations.get(names.OPERATOR_CA_ANNOTATION, "")),
            kill_time=parse_time(metadata["deletionTimestamp"]) if "deletionTimestamp" in metadata else None,
            started_at=parse_time(started) if started else None,
            signals=tuple(signals_of_pod(status)),
            termination=_termination(status, _exits(trainer)),
            all_ended=status.get("phase") in ("Succeeded", "Failed"),
            scheduled_at=parse_time(scheduled) if scheduled else None,
            pending_reason=None if started else pending_reason_of(body["spec"], status),
            queue_group=labels.get(names.KUEUE_GROUP_LABEL) if is_grouped else None,
            is_retired=annotations.get(names.KUEUE_RETRIABLE_ANNOTATION) == "false",
            job_name=sys.intern(labels.get(names.JOB_NAME_LABEL, "")),
            sidecar_image=sys.intern(_sidecar_image(body)),
        )


def _termination(status: Json, exits: list[Json]) -> PodTermination | None:
    if not exits and status.get("phase") not in ("Succeeded", "Failed"):
        return None
    inits = [item for item in status.get("initContainerStatuses", []) if item["name"] != names.SIDECAR_CONTAINER]
    exits += [{**item, "reason": "InitContainerError"} for item in _exits(inits) if item["exitCode"]]
    first = exits[0] if exits else {}
    # The pod's own reason, such as Evicted, explains its containers' exits.
    return PodTermination(
        exit_code=first.get("exitCode"),
        reason=status.get("reason") or first.get("reason", ""),
        message=status.get("message") or first.get("message", ""),
    )


def _exits(container_statuses: list[Json]) -> list[Json]:
    return [item["state"]["terminated"] for item in container_statuses if "terminated" in item.get("state", {})]


def _sidecar_image(body: Json) -> str:
    """Return the image name that gives a new pod the same sidecar as this one.

    A tag can be overwritten, so the digest from the kubelet's imageID is added, but only if it names the repository
    that rtj asked for. Otherwise the image was loaded onto the node or came from a mirror, and the digest may not be
    pullable under this name. CRI-O's digest is not used, since it may be that of one architecture's image alone.
    """
    container = _sidecar_in(body["spec"].get("initContainers"))
    annotations = body["metadata"].get("annotations", {})
    image: str = annotations.get(names.SIDECAR_IMAGE_ANNOTATION) or container.get("image", "")
    status = _sidecar_in(body.get("status", {}).get("initContainerStatuses"))
    image_id = status.get("imageID", "").rpartition("://")[2]  # Docker adds docker-pullable://
    pulled_from, _, digest = image_id.partition("@")
    is_cri_o = status.get("containerID", "").startswith("cri-o://")
    if "@" in image or not digest or is_cri_o or container.get("imagePullPolicy") == "Never":
        return image
    return f"{image}@{digest}" if _repository(pulled_from) == _repository(image) else image


def _sidecar_in(containers: list[Json] | None) -> Json:
    return next((each for each in containers or () if each.get("name") == names.SIDECAR_CONTAINER), {})


def _repository(image: str) -> str:
    """Strip the tag, and the prefix that container runtimes add to a short name."""
    folder, slash, name = image.rpartition("/")  # a registry's port has a colon too
    return f"{folder}{slash}{name.partition(':')[0]}".removeprefix("docker.io/").removeprefix("library/")
