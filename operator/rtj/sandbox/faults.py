"""The harm that can be done to a node, and its undoing."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from rtj.sandbox.api import ApiError
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.link import Link

SPOT_TAINT = {"key": "aws-node-termination-handler/spot-itn", "value": "sandbox", "effect": "NoSchedule"}
_CORDON_TAINT_KEY = "node.kubernetes.io/unschedulable"
_EVICTION_RETRY_SECONDS = 0.5


class Faults:
    def __init__(self, link: Link) -> None:
        self._link = link

    def preempt(self, node: str, notice: float = 30) -> bool:
        """Taint and drain the node, and power it off after `notice` seconds. False if it was healed before that."""
        deadline = time.monotonic() + notice
        self.announce_preemption(node)
        drained = False
        while SPOT_TAINT in self._link.node(node)["spec"].get("taints", []):
            drained = drained or self.drain(node)
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                self.power_off(node)
                return True
            time.sleep(min(remaining, _EVICTION_RETRY_SECONDS))
        return False

    def announce_preemption(self, node: str) -> None:
        """Taint and cordon the node, as AWS's termination handler does."""
        self._set_doomed(node, True)

    def drain(self, node: str) -> bool:
        """Evict the node's pods, without waiting for them to end. False if a disruption budget held one back."""
        self._link.plan.machine(node)
        pods = self._link.api.get(f"/api/v1/pods?fieldSelector=spec.nodeName={node}")["items"]
        accepted = [self._evict(pod["metadata"]) for pod in pods if needs_eviction(pod["metadata"])]
        return all(accepted)

    def power_off(self, node: str) -> None:
        self._link.ask_hub("power_off", node)

    def partition(self, node: str) -> None:
        """Cut the node off from all others. Its pods run on, and still reach the shared folder."""
        self._link.ask_hub("unplug", node)

    def slow(self, node: str, speed: float = 0.5) -> None:
        if not 0 < speed <= 1:
            raise SandboxError(f"The speed must be above 0 and at most 1, not {speed:g}.")
        if not self._link.ask_hub("is_on", node):
            raise SandboxError(f"Node {node} is powered off: run `rtj sandbox fault heal {node}` first.")
        self._link.ask_node(node, "set_speed", speed)

    def heal(self, node: str) -> None:
        """Undo every fault, and return when the node is Ready."""
        self._set_doomed(node, False)
        if self._link.ask_hub("is_on", node):
            self._link.ask_node(node, "set_speed", 1)
            if self._link.ask_hub("plug", node):
                self._wait_for_heartbeat(node)
        else:
            self._link.ask_hub("power_on", node)
        self._link.bring_into_service(node)

    def _wait_for_heartbeat(self, node: str) -> None:
        """Ready alone proves nothing: it lingers for most of a minute after a node falls silent."""
        since, path = datetime.now(UTC), f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}"

        def has_reported() -> bool:
            lease = self._link.api.get(path)
            return lease is not None and datetime.fromisoformat(lease["spec"]["renewTime"]) > since

        self._link.wait_for(has_reported, f"{node} to reach the API server")

    def _set_doomed(self, name: str, doomed: bool) -> None:
        def write() -> bool:
            try:
                self._link.api.patch(f"/api/v1/nodes/{name}", doom_patch(self._link.node(name), doomed))
            except ApiError as error:
                if error.status == HTTPStatus.CONFLICT:
                    return False
                raise
            return True

        if self._link.node(name) is not None:
            self._link.wait_for(write, f"a chance to update {name}")
        elif doomed:
            raise SandboxError(f"Node {name} was deleted: power it off and heal it to bring it back.")

    def _evict(self, metadata: Mapping[str, Any]) -> bool:
        name, namespace = metadata["name"], metadata["namespace"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name, "namespace": namespace}}
        try:
            self._link.api.create(f"/api/v1/namespaces/{namespace}/pods/{name}/eviction", eviction)
        except ApiError as error:
            if error.status == HTTPStatus.TOO_MANY_REQUESTS:
                return False
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        return True


def doom_patch(node: Mapping[str, Any], doomed: bool) -> dict[str, Any]:
    """Return the patch that sets or lifts the spot taint and the cordon, and keeps other people's taints."""
    lifted = {SPOT_TAINT["key"]} if doomed else {SPOT_TAINT["key"], _CORDON_TAINT_KEY}
    taints = [taint for taint in node["spec"].get("taints", []) if taint["key"] not in lifted]
    return {
        "metadata": {"resourceVersion": node["metadata"]["resourceVersion"]},
        "spec": {"taints": [*taints, SPOT_TAINT] if doomed else taints, "unschedulable": doomed},
    }


def needs_eviction(metadata: Mapping[str, Any]) -> bool:
    owners = {owner["kind"] for owner in metadata.get("ownerReferences", [])}
    return "DaemonSet" not in owners and "deletionTimestamp" not in metadata
