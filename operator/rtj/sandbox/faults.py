"""Injects faults into the sandbox's nodes, and undoes them.

`Faults` runs in the caller's process. It acts through the API server where a cloud or a health monitor would, and calls
the control plane's or the node's process for power, network and signals. Where the real mechanism needs something that
the sandbox lacks, such as systemd or a device plugin, it writes the status that the kubelet would write.
"""

import signal
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from rtj.kube.errors import ApiError
from rtj.sandbox import chart
from rtj.sandbox.api import Api
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.layout import GPU_RESOURCE, OPERATOR_NODE
from rtj.sandbox.rpc import SandboxClient

SPOT_TAINT = {"key": "aws-node-termination-handler/spot-itn", "value": "sandbox", "effect": "NoSchedule"}
_CORDON_TAINT_KEY = "node.kubernetes.io/unschedulable"
_EVICTION_RETRY_SECONDS = 0.5

_PIN_ANNOTATION = "sandbox.rtj.dev/allocatable-gpus"
_POLICY_NAME = "rtj-sandbox-gpus"
_POLICY_RULE = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes/status"]}
_MATCHES_PIN = (
    f"!has(object.metadata.annotations) || !('{_PIN_ANNOTATION}' in object.metadata.annotations)"
    f" || dyn(object.status).allocatable['{GPU_RESOURCE}'] == object.metadata.annotations['{_PIN_ANNOTATION}']"
)
_POLICY = {
    "validatingadmissionpolicies": {
        "matchConstraints": {"resourceRules": [_POLICY_RULE]},
        "validations": [{"expression": _MATCHES_PIN}],
    },
    "validatingadmissionpolicybindings": {"policyName": _POLICY_NAME, "validationActions": ["Deny"]},
}

_KUBELET_CONDITIONS = {"Ready", "MemoryPressure", "DiskPressure", "PIDPressure"}
_SHUTDOWN_MESSAGE = "Pod was terminated in response to imminent node shutdown."


class Faults:
    """The faults of one running sandbox, as `Sandbox.faults`. Nodes are given by name."""

    def __init__(self, client: SandboxClient) -> None:
        self._client = client

    def preempt(self, node: str, notice: float = 30) -> bool:
        """Taint and drain the node, and power it off after `notice` seconds. Return False if it was healed first."""
        deadline = time.monotonic() + notice
        self.announce_preemption(node)
        drained = False
        while SPOT_TAINT in self._client.node(node)["spec"].get("taints", []):
            drained = drained or self.drain(node)
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                self.power_off(node)
                return True
            time.sleep(min(remaining, _EVICTION_RETRY_SECONDS))
        return False

    def announce_preemption(self, node: str) -> None:
        """Taint and cordon the node, as AWS's termination handler does."""
        self._set_preempted(node, True)

    def drain(self, node: str) -> bool:
        """Evict the node's pods without waiting for them. Return False if a disruption budget refused one."""
        accepted = [self._evict(pod["metadata"]) for pod in self._pods_on(node) if needs_eviction(pod["metadata"])]
        return all(accepted)

    def power_off(self, node: str) -> None:
        """Disconnect the node, then kill everything on it. Its disk stays."""
        self._client.call_control_plane("power_off", node)

    def partition(self, node: str) -> None:
        """Disconnect the node from all others. Its pods keep running, and still reach the shared folder."""
        self._client.call_control_plane("disconnect", node)

    def slow(self, node: str, speed: float = 0.5) -> None:
        """Let the node's containers run for only the share `speed` of the time."""
        if not 0 < speed <= 1:
            raise SandboxError(f"The speed must be above 0 and at most 1, not {speed:g}.")
        self._require_on(node)
        self._client.call_node(node, "set_speed", speed)

    def cut_from_operator(self, node: str) -> None:
        """Drop all packets between the node's pods and the operator's, and no others."""
        config = self._client.config
        self._call_worker(
            node, "block_traffic", config.machine(node).pod_range, config.machine(OPERATOR_NODE).pod_range
        )

    def reject_pods(self, node: str) -> None:
        """Have the kubelet reject every pod that asks for a GPU, while the scheduler sees them all free."""
        if not self._client.config.gpus:
            raise SandboxError("Only a node with GPUs can reject pods: start the sandbox with --gpus 1 or more.")
        self._call_worker(node, "hold_gpus", self._client.config.gpus)

    def set_condition(self, node: str, kind: str, status: bool, reason: str = "Sandbox", message: str = "") -> None:
        """Set a node condition, as a health monitor does. The kubelet soon overwrites its own, such as Ready."""
        patch = _node_condition_patch(kind, status, reason, message, _now())
        self._client.api.patch_by_key(f"/api/v1/nodes/{self._client.config.machine(node).name}/status", patch)

    def drop_gpus(self, node: str, left: int = 0) -> None:
        """Lower the node's allocatable GPUs to `left`. Its capacity stays, and its pods keep running."""
        self._require_worker(node)
        if not 0 <= left < self._client.config.gpus:
            raise SandboxError(f"Node {node} can't drop to {left} GPUs: it has {self._client.config.gpus}.")
        _pin_allocatable_gpus(self._client, node, left)

    def kill_container(self, node: str, pod: str, container: str, number: int = signal.SIGKILL) -> None:
        """Send the signal `number` to a container's first process. The container may be a sidecar."""
        self._require_on(node)
        self._client.call_node(node, "kill_container", self._container_id(node, pod, container), int(number))

    def leader(self) -> str:
        """Return the operator's pod that holds the Lease, or "" if none does."""
        lease = self._client.api.get(f"/apis/coordination.k8s.io/v1/namespaces/{chart.NAMESPACE}/leases/rtj")
        return str(lease["spec"].get("holderIdentity", "")) if lease else ""

    def kill_operator(self, pod: str, number: int = signal.SIGKILL) -> None:
        """Signal one of the operator's pods. The kubelet restarts a killed one, and SIGSTOP imitates a lost node."""
        self.kill_container(OPERATOR_NODE, pod, "operator", number)

    def kill_for_memory(self, node: str, pod: str, container: str) -> None:
        """Kill a container so that the kubelet reports it as OOMKilled."""
        self._call_worker(node, "kill_for_memory", self._container_id(node, pod, container))

    def shut_down(self, node: str, grace: float = 15) -> None:
        """Imitate the kubelet's graceful node shutdown. The real one needs systemd."""
        self.announce_shutdown(node)
        self.stop_containers(node, grace)
        self.finish_shutdown(node)

    def announce_shutdown(self, node: str) -> None:
        """Freeze the kubelet, and report the node as not Ready because it is shutting down."""
        self._call_worker(node, "freeze_kubelet")
        self.set_condition(node, "Ready", False, "KubeletNotReady", "node is shutting down")

    def stop_containers(self, node: str, grace: float = 0) -> None:
        """End all containers, with SIGTERM first if `grace` is above 0. The frozen kubelet reports none of it."""
        self._call_worker(node, "freeze_kubelet")
        pods = self._pods_on(node)
        mains, sidecars = (
            [container for pod in pods for container in _running_containers(pod, key).values()]
            for key in ("containerStatuses", "initContainerStatuses")
        )
        self._call_worker(node, "stop_containers", mains, sidecars, grace)

    def finish_shutdown(self, node: str) -> None:
        """Report the node's pods as Failed by the shutdown, and power it off."""
        for pod in self._pods_on(node):
            if pod["status"]["phase"] not in ("Succeeded", "Failed"):
                path = "/api/v1/namespaces/{namespace}/pods/{name}/status".format_map(pod["metadata"])
                try:
                    self._client.api.patch_by_key(path, _pod_shutdown_patch(pod, _now()))
                except ApiError as error:
                    if error.code != HTTPStatus.NOT_FOUND:
                        raise
        self.power_off(node)

    def heal(self, node: str) -> None:
        """Undo every fault, and return when the node is Ready."""
        self._set_preempted(node, False)
        if (found := self._client.node(node)) is not None:
            _unpin_allocatable_gpus(self._client, node)
            self._client.api.patch_by_key(f"/api/v1/nodes/{node}/status", _remove_added_conditions_patch(found))
        if self._client.call_control_plane("is_on", node):
            self._client.call_node(node, "set_speed", 1)
            if node != OPERATOR_NODE:
                self._client.call_node(node, "undo_faults")
            if self._client.call_control_plane("connect", node):
                self._wait_for_lease_renewal(node)
        else:
            self._client.call_control_plane("power_on", node)
        self._client.bring_into_service(node)

    def _require_on(self, node: str) -> None:
        if not self._client.call_control_plane("is_on", node):
            raise SandboxError(f"Node {node} is powered off: run `rtj sandbox fault heal {node}` first.")

    def _require_worker(self, node: str) -> None:
        if self._client.config.machine(node).name == OPERATOR_NODE:
            raise SandboxError("This fault is for workers, not for the operator's node.")

    def _call_worker(self, node: str, request: str, *arguments: object) -> None:
        self._require_worker(node)
        self._require_on(node)
        self._client.call_node(node, request, *arguments)

    def _pods_on(self, node: str) -> list[Any]:
        name = self._client.config.machine(node).name
        return list(self._client.api.get(f"/api/v1/pods?fieldSelector=spec.nodeName={name}")["items"])

    def _container_id(self, node: str, pod: str, container: str) -> str:
        for each in self._pods_on(node):
            running = _running_containers(each, "containerStatuses") | _running_containers(
                each, "initContainerStatuses"
            )
            if each["metadata"]["name"] == pod and container in running:
                return running[container]
        raise SandboxError(f"Node {node} runs no container {container} of a pod {pod}.")

    def _wait_for_lease_renewal(self, node: str) -> None:
        """Wait until the kubelet reaches the API server again. Ready stays True for most of a minute without that."""
        since, path = datetime.now(UTC), f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}"

        def has_reported() -> bool:
            lease = self._client.api.get(path)
            return lease is not None and datetime.fromisoformat(lease["spec"]["renewTime"]) > since

        self._client.wait_for(has_reported, f"{node} to reach the API server")

    def _set_preempted(self, name: str, preempted: bool) -> None:
        def write() -> bool:
            try:
                self._client.api.patch(f"/api/v1/nodes/{name}", preemption_patch(self._client.node(name), preempted))
            except ApiError as error:
                if error.code == HTTPStatus.CONFLICT:
                    return False
                raise
            return True

        if self._client.node(name) is not None:
            self._client.wait_for(write, f"a chance to update {name}")
        elif preempted:
            raise SandboxError(f"Node {name} was deleted: power it off and heal it to bring it back.")

    def _evict(self, metadata: Mapping[str, Any]) -> bool:
        name, namespace = metadata["name"], metadata["namespace"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name, "namespace": namespace}}
        try:
            self._client.api.create(f"/api/v1/namespaces/{namespace}/pods/{name}/eviction", eviction)
        except ApiError as error:
            if error.code == HTTPStatus.TOO_MANY_REQUESTS:
                return False
            if error.code != HTTPStatus.NOT_FOUND:
                raise
        return True


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _running_containers(pod: Mapping[str, Any], key: str) -> dict[str, str]:
    """Return the ids of the running containers in one of the status's lists, by name."""
    running = (container for container in pod["status"].get(key, []) if "running" in container["state"])
    return {container["name"]: container["containerID"].removeprefix("containerd://") for container in running}


def preemption_patch(node: Mapping[str, Any], preempted: bool) -> dict[str, Any]:
    """Return the patch that adds or removes the spot taint and the cordon. It leaves other taints in place."""
    removed = {SPOT_TAINT["key"]} if preempted else {SPOT_TAINT["key"], _CORDON_TAINT_KEY}
    taints = [taint for taint in node["spec"].get("taints", []) if taint["key"] not in removed]
    return {
        "metadata": {"resourceVersion": node["metadata"]["resourceVersion"]},
        "spec": {"taints": [*taints, SPOT_TAINT] if preempted else taints, "unschedulable": preempted},
    }


def needs_eviction(metadata: Mapping[str, Any]) -> bool:
    """Return whether a drain evicts the pod. It skips DaemonSet pods and pods that are being deleted."""
    owners = {owner["kind"] for owner in metadata.get("ownerReferences", [])}
    return "DaemonSet" not in owners and "deletionTimestamp" not in metadata


def _pin_allocatable_gpus(client: SandboxClient, node: str, count: int) -> None:
    """Set the node's allocatable GPUs below its capacity, as a device plugin does after an XID error.

    The sandbox's GPUs have no device plugin, so the kubelet would reset the number within 10 s. An admission policy
    refuses any status write that disagrees with an annotation on the node. The node stays Ready through its lease.
    """
    for resource, spec in _POLICY.items():
        path = f"/apis/admissionregistration.k8s.io/v1/{resource}"
        if client.api.get(f"{path}/{_POLICY_NAME}") is None:
            client.api.create(path, {"metadata": {"name": _POLICY_NAME}, "spec": spec})
    client.wait_for(lambda: _is_pin_enforced(client.api, node), "the admission policy")
    client.api.patch(f"/api/v1/nodes/{node}/status", _pin_patch(pinned=count, allocatable=count))


def _unpin_allocatable_gpus(client: SandboxClient, node: str) -> None:
    client.api.patch(f"/api/v1/nodes/{node}", {"metadata": {"annotations": {_PIN_ANNOTATION: None}}})


def _is_pin_enforced(api: Api, node: str) -> bool:
    """Return whether the admission policy is in force yet, by a dry run of a write that it must refuse."""
    try:
        api.patch(f"/api/v1/nodes/{node}/status?dryRun=All", _pin_patch(pinned=0, allocatable=1))
    except ApiError as error:
        if error.code == HTTPStatus.UNPROCESSABLE_ENTITY:
            return True
        raise
    return False


def _pin_patch(pinned: int, allocatable: int) -> dict[str, object]:
    return {
        "metadata": {"annotations": {_PIN_ANNOTATION: str(pinned)}},
        "status": {"allocatable": {GPU_RESOURCE: str(allocatable)}},
    }


def _node_condition_patch(kind: str, status: bool, reason: str, message: str, now: str) -> dict[str, Any]:
    """Return a strategic merge patch that sets one condition of a node."""
    condition = _condition(kind, status, reason, message, now) | {"lastHeartbeatTime": now}
    return {"status": {"conditions": [condition]}}


def _remove_added_conditions_patch(node: Mapping[str, Any]) -> dict[str, Any]:
    """Return a strategic merge patch that deletes all conditions but the kubelet's own."""
    added = {condition["type"] for condition in node["status"].get("conditions", [])} - _KUBELET_CONDITIONS
    return {"status": {"conditions": [{"type": kind, "$patch": "delete"} for kind in sorted(added)]}}


def _pod_shutdown_patch(pod: Mapping[str, Any], now: str) -> dict[str, Any]:
    """Return a strategic merge patch with the status that the kubelet gives a pod in a node shutdown."""

    def ended(container: Mapping[str, Any]) -> Mapping[str, Any]:
        if "running" not in container["state"]:
            return container
        end = {"exitCode": 137, "reason": "Error", "finishedAt": now, **container["state"]["running"]}
        return {**container, "ready": False, "started": False, "state": {"terminated": end}}

    conditions = [
        _condition("DisruptionTarget", True, "TerminationByKubelet", _SHUTDOWN_MESSAGE, now),
        *(_condition(kind, False, "PodFailed", "", now) for kind in ("Ready", "ContainersReady")),
    ]
    status = {"phase": "Failed", "reason": "Terminated", "message": _SHUTDOWN_MESSAGE, "conditions": conditions}
    for key in ("initContainerStatuses", "containerStatuses"):
        status[key] = [ended(container) for container in pod["status"].get(key, [])]
    return {"status": status}


def _condition(kind: str, status: bool, reason: str, message: str, now: str) -> dict[str, str]:
    return {"type": kind, "status": str(status), "reason": reason, "message": message, "lastTransitionTime": now}
