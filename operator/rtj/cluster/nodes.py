"""Whether a pod fits a node, judged as the scheduler does: by selectors, affinity, taints and resources.

`ClusterCapacity` says how much of each node is in use. Working that out takes a list of every pod, so the operator does
it only while a job is waiting.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from rtj.api.model import Json
from rtj.api.units import Amounts, amounts_in, requests_in
from rtj.cluster.signals import NodeSignal, SignalKind, signals_of_node

SCHEDULED_PODS_SELECTOR = "status.phase!=Succeeded,status.phase!=Failed,spec.nodeName!="  # pods that hold resources
# The cluster has an autoscaler if one of these paths exists.
AUTOSCALERS = ("/apis/karpenter.sh", "/api/v1/namespaces/kube-system/configmaps/cluster-autoscaler-status")


def template_admits_node(pod_spec: Json, node: str, labels: Mapping[str, str]) -> bool:
    """Say whether the pod's nodeName, nodeSelector and required node affinity allow this node."""
    try:
        affinity = (pod_spec.get("affinity") or {}).get("nodeAffinity") or {}
        terms = (affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}).get("nodeSelectorTerms")
        return (
            (pod_spec.get("nodeName") or node) == node
            and (pod_spec.get("nodeSelector") or {}).items() <= labels.items()
            and (not terms or any(_matches_term(term, node, labels) for term in terms))
        )
    except (TypeError, AttributeError, LookupError, ValueError):
        return True  # the API server will say what is wrong, when it refuses the pod


def is_untolerated_taint(signal: NodeSignal, pod_spec: Json) -> bool:
    is_hard_taint = signal.kind is SignalKind.TAINT and signal.text != "PreferNoSchedule"
    return is_hard_taint and not any(_tolerates(each, signal) for each in pod_spec.get("tolerations") or ())


def _tolerates(toleration: Json, taint: NodeSignal) -> bool:
    return (
        toleration.get("key") in (None, "", taint.key)
        and toleration.get("effect") in (None, "", taint.text)
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.value)
    )


def _matches_term(term: Json, node: str, labels: Mapping[str, str]) -> bool:
    by_label = all(_matches(each, labels.get(each["key"])) for each in term.get("matchExpressions") or ())
    return by_label and all(_matches(each, node) for each in term.get("matchFields") or ())


def _matches(requirement: Json, value: str | None) -> bool:
    operator: str = requirement["operator"]
    values: list[str] = requirement.get("values") or []
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    if value is None or not value.isdecimal():
        return False
    return int(value) > int(values[0]) if operator == "Gt" else int(value) < int(values[0])


def requests_of(pod_spec: Json, last_sidecar: Amounts | None = None) -> Amounts:
    """Add up a pod's requests, plus `last_sidecar` for a sidecar that is yet to be added.

    Init containers run one at a time, each beside the native sidecars before it.
    """
    running, peak = Amounts(), Amounts()
    for container in pod_spec.get("initContainers") or ():
        own = requests_in(container.get("resources"))
        if container.get("restartPolicy") == "Always":
            running += own
        else:
            peak |= running + own
    running += last_sidecar or Amounts()
    for container in pod_spec["containers"]:
        running += requests_in(container.get("resources"))
    return (running | peak | requests_in(pod_spec.get("resources"))) + amounts_in(pod_spec.get("overhead"))


@dataclass(frozen=True, slots=True)
class NodeCapacity:
    name: str
    allocatable: Amounts
    used: Amounts = field(default_factory=Amounts)
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: Sequence[NodeSignal] = ()

    @classmethod
    def from_json(cls, body: Json) -> Self:
        return cls(
            name=body["metadata"]["name"],
            allocatable=amounts_in(body.get("status", {}).get("allocatable")),
            labels=body["metadata"].get("labels", {}),
            taints=tuple(signal for signal in signals_of_node(body) if signal.kind is SignalKind.TAINT),
        )


@dataclass(frozen=True)
class ClusterCapacity:
    time: float  # when the scan began
    nodes: Sequence[NodeCapacity] | None = None  # None if they could not be listed
    has_autoscaler: bool = False
    setup_errors: Mapping[str, str] = field(default_factory=dict)  # by pod uid: a failed mount or sandbox
