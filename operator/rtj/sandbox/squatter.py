"""A static pod that holds a node's GPUs where the scheduler can't see it. Runs on the node."""

import json
import uuid
from pathlib import Path

from rtj.sandbox.commands import wait_until
from rtj.sandbox.images import PAUSE_IMAGE
from rtj.sandbox.layout import GPU_RESOURCE
from rtj.sandbox.settings import STATIC_PODS

_MANIFEST = STATIC_PODS / "squatter.json"
_TIMEOUT_SECONDS = 60


def move_in(gpus: int) -> None:
    if not _MANIFEST.exists():
        container = {"name": "squatter", "image": PAUSE_IMAGE, "resources": {"limits": {GPU_RESOURCE: gpus}}}
        # In a namespace that does not exist, the kubelet can make no mirror pod.
        metadata = {"name": "squatter", "namespace": "rtj-sandbox-nowhere", "uid": str(uuid.uuid4())}
        spec = {"containers": [container], "hostNetwork": True, "terminationGracePeriodSeconds": 1}
        draft = STATIC_PODS / ".draft"
        draft.write_text(json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
        draft.rename(_MANIFEST)
    wait_until(_pod_folder().exists, _TIMEOUT_SECONDS, "the kubelet to give its GPUs away")


def move_out() -> None:
    if _MANIFEST.exists():
        folder = _pod_folder()
        _MANIFEST.unlink()
        wait_until(lambda: not folder.exists(), _TIMEOUT_SECONDS, "the kubelet to take its GPUs back")


def _pod_folder() -> Path:
    """It exists from the pod's admission until its resources are free."""
    return Path("/var/lib/kubelet/pods", json.loads(_MANIFEST.read_text())["metadata"]["uid"])
