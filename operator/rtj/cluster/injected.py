"""An injected pod as rtj reads it: one that another controller runs, and that has had rtj's sidecar added.

The pods of one owner form a group, which takes the place of a job: its key is used where a job's uid would be.
Annotations on the pod take the place of the spec.
"""

from dataclasses import dataclass
from typing import Self

from rtj.api import names
from rtj.api.model import Json
from rtj.api.units import is_duration
from rtj.cluster.jobs import Owner
from rtj.cluster.pods import Pod

JOBSET_API_VERSION = "jobset.x-k8s.io/v1alpha2"
_JOBSET_NAME_LABEL = "jobset.sigs.k8s.io/jobset-name"
_JOBSET_UID_LABEL = "jobset.sigs.k8s.io/jobset-uid"
# By annotation: the spec's field that it sets, and the words that it takes instead of a duration.
_DURATION_ANNOTATIONS = {
    names.REPORT_INTERVAL_ANNOTATION: ("stragglers", "reportInterval", ()),
    names.HANG_TIMEOUT_ANNOTATION: ("hangs", "timeout", ("auto", "never")),
}


@dataclass(frozen=True, slots=True)
class InjectedPod:
    pod: Pod  # its job_uid is the key of its group
    owner: Owner
    policies: Json  # as in a job's spec
    evicts_stragglers: bool = False
    not_watched_reason: str = ""  # why its command could not be wrapped
    is_on_slow_node: bool = False

    @classmethod
    def from_json(cls, body: Json) -> Self | None:
        metadata = body["metadata"]
        if metadata.get("labels", {}).get(names.JOB_NAME_LABEL) != "" or not has_sidecar(body["spec"]):
            return None
        annotations, owner = metadata.get("annotations", {}), owner_of(metadata)
        return cls(
            pod=Pod.of_job(body, group_key(metadata["namespace"], owner), node_rank=0, first_attempt=1),
            owner=owner,
            policies=policies_in(annotations)[0],
            evicts_stragglers=annotations.get(names.EVICT_ANNOTATION) == "true",
            not_watched_reason=annotations.get(names.NOT_WATCHED_ANNOTATION, "")[:500],
            is_on_slow_node=names.SLOW_NODE_ANNOTATION in annotations,
        )


def has_sidecar(pod_spec: Json) -> bool:
    return any(each.get("name") == names.SIDECAR_CONTAINER for each in pod_spec.get("initContainers") or ())


def owner_of(metadata: Json) -> Owner:
    """Return the owner of the pod's group: its JobSet, whose Jobs train together, else its controller, else itself."""
    labels = metadata.get("labels") or {}
    if jobset := labels.get(_JOBSET_NAME_LABEL):
        return Owner(JOBSET_API_VERSION, "JobSet", jobset, labels.get(_JOBSET_UID_LABEL, ""))
    return controller_of(metadata) or Owner("v1", "Pod", metadata.get("name", ""), metadata.get("uid", ""))


def controller_of(metadata: Json) -> Owner | None:
    owners = (each for each in metadata.get("ownerReferences") or () if each.get("controller"))
    return next((Owner(each["apiVersion"], each["kind"], each["name"], each["uid"]) for each in owners), None)


def group_key(namespace: str, owner: Owner) -> str:
    """Return the group's key. It has slashes, so it can't be mistaken for a job's uid."""
    return f"{namespace}/{owner.kind}/{owner.name}/{owner.uid}"


def is_group_key(key: str) -> bool:
    return "/" in key


def policies_in(annotations: Json) -> tuple[Json, list[str]]:
    """Return what the annotations set, and what is wrong with them."""
    policies, problems = {}, []
    for name, (policy, field, words) in _DURATION_ANNOTATIONS.items():
        if (text := annotations.get(name)) is None:
            continue
        if text in words or is_duration(text):
            policies[policy] = {field: text}
        else:
            problems.append(f"{name} is ignored: it must be {' or '.join([*words, 'a time such as 30s'])}")
    return policies, problems
