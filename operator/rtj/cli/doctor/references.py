"""The checks of what a job's pods refer to: claims, Secrets, ConfigMaps, the service account and classes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePosixPath
from typing import Any

from rtj.api.model import Json
from rtj.api.spec import JobSpec
from rtj.cli.doctor.results import CheckResult, failed, ok, skipped, warning
from rtj.cluster.volumes import problem_with_folder
from rtj.text import listing

CLAIM, SECRET, CONFIG_MAP = "PersistentVolumeClaim", "Secret", "ConfigMap"
_SHARE = "Use a claim with the access mode ReadWriteMany, such as one on EFS, Filestore, Azure Files or NFS."
# For each field that refers to an object: the object's kind, and the subfield that holds its name.
_SOURCES = {
    "persistentVolumeClaim": (CLAIM, "claimName"),
    "secret": (SECRET, "secretName"),
    "secretRef": (SECRET, "name"),
    "secretKeyRef": (SECRET, "name"),
    "configMap": (CONFIG_MAP, "name"),
    "configMapRef": (CONFIG_MAP, "name"),
    "configMapKeyRef": (CONFIG_MAP, "name"),
}
_NAMED = {
    "serviceAccountName": "ServiceAccount",
    "priorityClassName": "PriorityClass",
    "runtimeClassName": "RuntimeClass",
}


@dataclass(frozen=True, order=True)
class Reference:
    """The kind and name of an object that a pod refers to."""

    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class Absence(Enum):
    """Why a referenced object could not be read."""

    MISSING = "missing"
    FORBIDDEN = "forbidden"


Found = Mapping[Reference, Json | Absence]


def needed_by(pod_spec: Json) -> dict[Reference, set[str]]:
    """Return the objects that the pod can't start without, each with the keys that it must have."""
    needed: dict[Reference, set[str]] = defaultdict(set)
    for field, source in _sources_in([pod_spec.get(key) for key in ("volumes", "initContainers", "containers")]):
        kind, name_field = _SOURCES[field]
        if (name := source.get(name_field) or source.get("name")) and not source.get("optional"):
            keys = (each["key"] for each in (source, *(source.get("items") or ())) if "key" in each)
            needed[Reference(kind, str(name))].update(keys)
    for field, kind in _NAMED.items():
        if pod_spec.get(field):
            needed[Reference(kind, str(pod_spec[field]))] = set()
    return dict(needed)


def pull_secrets_of(pod_spec: Json) -> list[Reference]:
    return [Reference(SECRET, str(each["name"])) for each in pod_spec.get("imagePullSecrets") or ()]


def check_objects(pod_spec: Json, found: Found, namespace: str) -> Iterator[CheckResult]:
    """Check that each referenced object exists, and that a ConfigMap has the keys that are used."""
    needed, there = needed_by(pod_spec), []
    for reference, body in found.items():
        where = "" if reference.kind.endswith("Class") else f" in the namespace {namespace}"
        if body is Absence.FORBIDDEN:
            yield skipped(f"You may not look for the {reference}.")
        elif body is Absence.MISSING and reference in needed:
            yield failed(f"There is no {reference}{where}.", "Create it, or correct its name in spec.template.")
        elif isinstance(body, Absence):
            yield warning(f"There is no {reference}{where}, to pull images with.", "Create it, if an image is private.")
        elif reference.kind == CONFIG_MAP and (keys := needed[reference] - _keys_of(body)):
            yield failed(f"The {reference} has no key {listing(sorted(keys), 'or')}.", "Add it, or correct its name.")
        else:
            there.append(str(reference))
    if there:
        yield ok(f"Found {listing(there)}.")


def check_claims(spec: JobSpec, found: Found, late_binders: set[str]) -> Iterator[CheckResult]:
    """Check that all pods can mount each claim. `late_binders` are the classes that bind only for a first pod."""
    for reference, claim in found.items():
        if reference.kind != CLAIM or isinstance(claim, Absence):
            continue
        name, asked, status = reference.name, claim.get("spec", {}), claim.get("status", {})
        modes = status.get("accessModes") or asked.get("accessModes") or []
        is_shared = "ReadWriteMany" in modes or ("ReadOnlyMany" in modes and _is_only_read(spec, name))
        is_on_one_node = spec.has_node_name and "ReadWriteOnce" in modes
        pods = spec.replicas + spec.spares
        if "deletionTimestamp" in claim["metadata"] or status.get("phase") == "Lost":
            yield failed(f"The claim {name} is being deleted, or has lost its volume.", "Make a new one.")
        elif pods > 1 and not (is_shared or is_on_one_node):
            message = f"The claim {name} is {listing(modes)}, so {pods} pods can't use it from several nodes."
            yield failed(message, _SHARE)
        elif status.get("phase") == "Pending" and asked.get("storageClassName") not in late_binders:
            remedy = f"Unless its class waits for a first pod, see why: kubectl describe pvc {name}"
            yield warning(f"The claim {name} is not bound.", remedy)
        else:
            yield ok(f"The claim {name} is {listing(modes)}.")


def check_checkpoints(spec: JobSpec) -> CheckResult:
    """Check that the checkpoint path is on a writable volume that all pods share."""
    path = spec.checkpoint.path
    if path is None:
        remedy = "Set it to a folder on a volume that every pod shares, unless the script saves by itself."
        return warning("spec.checkpoint.path is not set, so rtj saves nothing.", remedy)
    if problem := problem_with_folder(spec, path, "checkpoints"):
        return failed(f"{path} {problem}.", "Mount a writable volume there that every pod shares.")
    mounts = [each for each in spec.trainer["volumeMounts"] if PurePosixPath(path).is_relative_to(each["mountPath"])]
    name = max(mounts, key=lambda each: len(each["mountPath"]))["name"]
    if any(each["name"] == name and "hostPath" in each for each in spec.template["spec"]["volumes"]):
        return warning(
            f"{path} is on a hostPath volume.", "Make sure that every node mounts the same file system there."
        )
    return ok(f"{path} is on the volume {name}.")


def _sources_in(tree: Any) -> Iterator[tuple[str, Json]]:
    if isinstance(tree, list):
        for item in tree:
            yield from _sources_in(item)
    elif isinstance(tree, dict):
        for field, value in tree.items():
            yield from [(field, value)] if field in _SOURCES and isinstance(value, dict) else _sources_in(value)


def _keys_of(config_map: Json) -> set[str]:
    return {*config_map.get("data", ()), *config_map.get("binaryData", ())}


def _is_only_read(spec: JobSpec, claim: str) -> bool:
    pod = spec.template["spec"]
    containers = (*pod["containers"], *(pod.get("initContainers") or ()))
    written = {m["name"] for each in containers for m in each.get("volumeMounts") or () if not m.get("readOnly")}
    sources = [(each["name"], each.get("persistentVolumeClaim") or {}) for each in pod["volumes"]]
    return all(each.get("readOnly") or name not in written for name, each in sources if each.get("claimName") == claim)
