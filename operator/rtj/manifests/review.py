"""What is wrong or unwise in a job's template, as far as that shows without asking the cluster."""

from pathlib import PurePosixPath

from rtj.api import names
from rtj.api.model import Json
from rtj.api.spec import JobSpec
from rtj.manifests.pod import CREDENTIALS_VOLUME, SHARED_VOLUME, SHM_VOLUME
from trainer_sidecar.protocol import places

_GONE_WITH_THE_POD = ("emptyDir", "ephemeral")


def errors_in(spec: JobSpec) -> list[str]:
    pod = spec.template["spec"]
    errors = [f'unknown field "spec.template.{key}"' for key in spec.template if key not in ("metadata", "spec")]
    reserved = {
        "volumes": (SHARED_VOLUME, CREDENTIALS_VOLUME, SHM_VOLUME),
        "containers": (names.SIDECAR_CONTAINER,),
        "initContainers": (names.SIDECAR_CONTAINER,),
    }
    for key, taken in reserved.items():
        for index, item in enumerate(pod.get(key) or []):
            if item.get("name") in taken:
                errors.append(f"spec.template.spec.{key}[{index}].name: rtj needs the name {item['name']} for itself")
    for index, mount in enumerate(spec.trainer.get("volumeMounts") or []):
        if PurePosixPath(mount.get("mountPath", "")).is_relative_to(places.SHARED_MOUNT):
            field = f"spec.template.spec.containers[{spec.trainer_index}].volumeMounts[{index}].mountPath"
            errors.append(f"{field}: rtj needs {places.SHARED_MOUNT} for itself")
    return errors


def warnings_about(spec: JobSpec) -> list[str]:
    pod = spec.template["spec"]
    warnings = []
    if pod.get("restartPolicy") not in (None, "Never"):
        warnings.append("spec.template.spec.restartPolicy is ignored: rtj does the restarting")
    if spec.checkpoint.path and (problem := _checkpoint_problem(spec, PurePosixPath(spec.checkpoint.path))):
        warnings.append(f"spec.checkpoint.path {spec.checkpoint.path} {problem}; use a volume that every pod shares")
    return warnings


def _checkpoint_problem(spec: JobSpec, path: PurePosixPath) -> str | None:
    mounts = [
        mount for mount in spec.trainer.get("volumeMounts") or [] if path.is_relative_to(mount.get("mountPath", ""))
    ]
    if not mounts:
        return "is on no volume, so checkpoints are lost with the pod"
    mount = max(mounts, key=lambda mount: len(mount["mountPath"]))
    volumes = spec.template["spec"].get("volumes") or []
    volume: Json = next((volume for volume in volumes if volume.get("name") == mount.get("name")), {})
    kind = next((key for key in volume if key != "name"), "emptyDir")
    if kind in _GONE_WITH_THE_POD:
        return f"is on an {kind} volume, so checkpoints are lost with the pod"
    if mount.get("readOnly") or (volume[kind] or {}).get("readOnly"):
        return "is on a read-only mount, so nothing can be saved"
    return None
