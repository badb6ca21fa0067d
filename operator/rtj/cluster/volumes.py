"""Finds the volume that a folder of the trainer container is on, and whether what is written there outlasts the pod."""

import json
from dataclasses import dataclass
from pathlib import PurePosixPath

from rtj.api.model import Json
from rtj.api.spec import JobSpec

_EPHEMERAL_KINDS = ("emptyDir", "ephemeral")
_NODE_LOCAL_KINDS = (*_EPHEMERAL_KINDS, "hostPath")


@dataclass(frozen=True)
class VolumeLocation:
    kind: str  # of the volume, such as persistentVolumeClaim
    is_read_only: bool
    key: str | None  # identifies the folder across a namespace's pods; None if that is not possible

    @property
    def is_shared(self) -> bool:
        return self.kind not in _NODE_LOCAL_KINDS


def locate(spec: JobSpec, folder: str) -> VolumeLocation | None:
    """Return where the folder is, or None if it is on no volume."""
    path = PurePosixPath(folder)
    mounts = [
        mount for mount in spec.trainer.get("volumeMounts") or [] if path.is_relative_to(mount.get("mountPath", ""))
    ]
    if not mounts:
        return None
    mount = max(mounts, key=lambda mount: len(mount["mountPath"]))
    volumes = spec.template["spec"].get("volumes") or []
    volume: Json = next((volume for volume in volumes if volume.get("name") == mount.get("name")), {})
    kind = next((key for key in volume if key != "name"), "emptyDir")
    source = {**(volume.get(kind) or {})}  # a malformed source raises TypeError, which callers expect
    is_read_only = bool(source.pop("readOnly", False) or mount.get("readOnly"))
    within = PurePosixPath(mount.get("subPath") or "", path.relative_to(mount["mountPath"]))
    is_known = kind not in _NODE_LOCAL_KINDS and not mount.get("subPathExpr")
    return VolumeLocation(
        kind, is_read_only, json.dumps([kind, source, str(within)], sort_keys=True) if is_known else None
    )


def checkpoint_key(spec: JobSpec) -> str | None:
    """Return a key that is equal for two jobs of a namespace if they would save to the same folder."""
    try:
        location = locate(spec, spec.checkpoint.path) if spec.checkpoint.path else None
    except (TypeError, AttributeError, LookupError, ValueError):  # the API server will refuse the pod, and say why
        return None
    return location.key if location else None


def problem_with_folder(spec: JobSpec, folder: str, contents: str) -> str | None:
    """Return why `contents` can't be kept in the folder, as the end of a sentence about it, or None."""
    location = locate(spec, folder)
    if location is None:
        return f"is on no volume, so {contents} are lost with the pod"
    if location.kind in _EPHEMERAL_KINDS:
        return f"is on an {location.kind} volume, so {contents} are lost with the pod"
    return "is on a read-only mount, so nothing can be saved" if location.is_read_only else None
