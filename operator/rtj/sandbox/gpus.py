"""Fewer allocatable GPUs than the node's capacity, as a device plugin reports after an XID.

Pretend GPUs have no plugin, so the kubelet would reset allocatable to capacity within 10 s. An admission policy refuses
that write. The node stays Ready, by its lease.
"""

from http import HTTPStatus

from rtj.sandbox.api import Api, ApiError
from rtj.sandbox.layout import GPU_RESOURCE
from rtj.sandbox.link import Link

_PIN = "sandbox.rtj.dev/allocatable-gpus"
_NAME = "rtj-sandbox-gpus"
_RULE = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes/status"]}
_IS_KEPT = (
    f"!has(object.metadata.annotations) || !('{_PIN}' in object.metadata.annotations)"
    f" || dyn(object.status).allocatable['{GPU_RESOURCE}'] == object.metadata.annotations['{_PIN}']"
)
_POLICY = {
    "validatingadmissionpolicies": {
        "matchConstraints": {"resourceRules": [_RULE]},
        "validations": [{"expression": _IS_KEPT}],
    },
    "validatingadmissionpolicybindings": {"policyName": _NAME, "validationActions": ["Deny"]},
}


def pin(link: Link, node: str, count: int) -> None:
    for resource, spec in _POLICY.items():
        path = f"/apis/admissionregistration.k8s.io/v1/{resource}"
        if link.api.get(f"{path}/{_NAME}") is None:
            link.api.create(path, {"metadata": {"name": _NAME}, "spec": spec})
    link.wait_for(lambda: _is_enforced(link.api, node), "the admission policy")
    link.api.patch(f"/api/v1/nodes/{node}/status", _patch(pinned=count, allocatable=count))


def unpin(link: Link, node: str) -> None:
    link.api.patch(f"/api/v1/nodes/{node}", {"metadata": {"annotations": {_PIN: None}}})


def _is_enforced(api: Api, node: str) -> bool:
    try:
        api.patch(f"/api/v1/nodes/{node}/status?dryRun=All", _patch(pinned=0, allocatable=1))
    except ApiError as error:
        if error.status == HTTPStatus.UNPROCESSABLE_ENTITY:
            return True
        raise
    return False


def _patch(pinned: int, allocatable: int) -> dict[str, object]:
    return {
        "metadata": {"annotations": {_PIN: str(pinned)}},
        "status": {"allocatable": {GPU_RESOURCE: str(allocatable)}},
    }
