"""Strategic merge patches that say of a node or a pod what a kubelet or a health monitor would."""

from collections.abc import Mapping
from typing import Any

_KUBELET_CONDITIONS = {"Ready", "MemoryPressure", "DiskPressure", "PIDPressure"}
_SHUTDOWN_MESSAGE = "Pod was terminated in response to imminent node shutdown."


def node_condition(kind: str, status: bool, reason: str, message: str, now: str) -> dict[str, Any]:
    condition = _condition(kind, status, reason, message, now) | {"lastHeartbeatTime": now}
    return {"status": {"conditions": [condition]}}


def without_added_conditions(node: Mapping[str, Any]) -> dict[str, Any]:
    added = {condition["type"] for condition in node["status"].get("conditions", [])} - _KUBELET_CONDITIONS
    return {"status": {"conditions": [{"type": kind, "$patch": "delete"} for kind in sorted(added)]}}


def ended_by_shutdown(pod: Mapping[str, Any], now: str) -> dict[str, Any]:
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
