"""Adds rtj's sidecar container to a pod, with its volumes.

The sidecar copies `trainer_sidecar` to a volume that it shares with the trainer, and relays messages to the operator.
Only the sidecar mounts the token and the CA, so the user's code has no credentials.
"""

import copy
from dataclasses import dataclass, field

from rtj.api import names
from rtj.api.model import Json
from rtj.manifests.editing import ensure_dict, ensure_list
from trainer_sidecar.protocol import constants

SHARED_VOLUME = "rtj"
CREDENTIALS_VOLUME = "rtj-credentials"
# What the sidecar puts on the shared volume, as the trainer sees it.
LIBRARY_PATH = f"{constants.SHARED_MOUNT}/{constants.LIBRARY}"
START_PATH = f"{LIBRARY_PATH}/trainer_sidecar/supervisor/start.sh"
READY_PATH = f"{constants.SHARED_MOUNT}/{constants.READY_FILE}"
_IMAGE_USER = 65532
# PID 1 ignores a signal for which it has no handler yet, and a pod that is deleted as it starts gets SIGTERM just then.
# A shell sets its handler at once. Python would be too late, and the pod would hold its GPUs for the grace period.
_RUN_UNTIL_SIGTERM = "trap 'kill $!; exit 0' TERM; python -m trainer_sidecar.sidecar & wait $!"


@dataclass(frozen=True)
class SidecarConfig:
    """The chart's settings for sidecars. `image` is the operator's, unless a job has pinned another."""

    image: str
    operator_url: str
    operator_ca: str
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: list[Json] = field(default_factory=list)
    resources: Json = field(default_factory=dict)
    cloud_provider: str = ""
    cloud_endpoint: str = ""


def add_sidecar(pod: Json, trainer: Json, sidecar: SidecarConfig) -> Json:
    """Edit the pod and its trainer container in place, and return the sidecar's container."""
    spec = pod["spec"]
    annotations = ensure_dict(pod["metadata"], "annotations")
    annotations[names.OPERATOR_CA_ANNOTATION] = sidecar.operator_ca
    annotations[names.SIDECAR_IMAGE_ANNOTATION] = sidecar.image
    ensure_list(trainer, "volumeMounts").append({"name": SHARED_VOLUME, "mountPath": constants.SHARED_MOUNT})
    ensure_list(spec, "volumes").append({"name": SHARED_VOLUME, "emptyDir": {}})
    security: Json = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    if not (spec.get("securityContext") or {}).get("runAsUser"):
        security["runAsUser"] = _IMAGE_USER
    container: Json = {
        "name": names.SIDECAR_CONTAINER,
        "image": sidecar.image,
        "imagePullPolicy": sidecar.image_pull_policy,
        "restartPolicy": "Always",
        "command": ["/bin/sh", "-c", _RUN_UNTIL_SIGTERM],
        "env": [{"name": constants.OPERATOR_URL_ENV, "value": sidecar.operator_url}],
        "resources": copy.deepcopy(sidecar.resources),
        "securityContext": security,
        "volumeMounts": [
            {"name": SHARED_VOLUME, "mountPath": constants.SHARED_MOUNT},
            {"name": CREDENTIALS_VOLUME, "mountPath": constants.CREDENTIALS_MOUNT, "readOnly": True},
        ],
    }
    if sidecar.cloud_provider:
        cloud = {
            constants.CLOUD_PROVIDER_ENV: sidecar.cloud_provider,
            constants.CLOUD_ENDPOINT_ENV: sidecar.cloud_endpoint,
        }
        container["env"] += [{"name": name, "value": value} for name, value in cloud.items()]
    token = {"audience": constants.TOKEN_AUDIENCE, "expirationSeconds": 3600, "path": constants.TOKEN_FILE}
    ca = {
        "path": constants.CA_FILE,
        "fieldRef": {"fieldPath": f"metadata.annotations['{names.OPERATOR_CA_ANNOTATION}']"},
    }
    sources = [{"serviceAccountToken": token}, {"downwardAPI": {"items": [ca]}}]
    ensure_list(spec, "initContainers").append(container)
    ensure_list(spec, "volumes").append({"name": CREDENTIALS_VOLUME, "projected": {"sources": sources}})
    for secret in sidecar.image_pull_secrets:
        if secret not in ensure_list(spec, "imagePullSecrets"):
            spec["imagePullSecrets"].append(dict(secret))
    return container
