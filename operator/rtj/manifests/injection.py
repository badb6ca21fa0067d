"""Injects the sidecar into another controller's pod, and runs its command under the supervisor.

The image is unknown, so a command is wrapped only if it shows that the image has a shell or a Python. Whatever is not
known to be safe is left out, with a warning.
"""

import copy
import re
from collections.abc import Collection
from pathlib import PurePosixPath

from rtj.api import names
from rtj.api.model import Json
from rtj.cluster.injected import has_sidecar, policies_in
from rtj.manifests.editing import ensure_dict, ensure_list, prefer_other_nodes
from rtj.manifests.sidecar import (
    CREDENTIALS_VOLUME,
    LIBRARY_PATH,
    READY_PATH,
    SHARED_VOLUME,
    START_PATH,
    SidecarConfig,
    add_sidecar,
)
from trainer_sidecar.protocol import constants

_USUAL_TRAINERS = (names.TRAINER_CONTAINER, "pytorch", "node")
_SHELLS = ("sh", "bash", "dash", "ash")
_PYTHON = re.compile(r"python[0-9.]*t?")
# These are scripts, so their images have a shell.
_SCRIPTS = re.compile(r"torchrun|accelerate|deepspeed|mpirun|mpiexec|horovodrun|ft_launcher|tune|uv|.+\.(sh|py)")
_POLLS = 1200  # for the sidecar's files: after this minute, the command runs without rtj

_SHELL_WRAPPER = (
    "trap 'exit 143' TERM; n=0; "
    f"until [ -e {READY_PATH} ] || [ $n = {_POLLS} ]; do sleep 0.05 2>/dev/null; n=$((n + 1)); done; "
    f'[ -e {READY_PATH} ] || exec "$@"; '
    f'exec "$0" {START_PATH} "$@"'
)
# For any Python, in an image that may have no shell.
_PYTHON_WRAPPER = f"""import sys
del sys.path[0]
import os, signal, time
for _ in range({_POLLS} if sys.version_info >= (3, 10) else 0):
    if os.path.exists("{READY_PATH}"):
        sys.path.insert(0, "{LIBRARY_PATH}")
        from trainer_sidecar.supervisor.main import main
        main()
    time.sleep(0.05)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])"""


def inject(pod: Json, sidecar: SidecarConfig, suspect_nodes: Collection[str] = ()) -> tuple[Json | None, list[str]]:
    """Return the new pod, or None to leave it as it is, and warnings."""
    if has_sidecar(pod["spec"]):
        return None, []
    pod = copy.deepcopy(pod)
    metadata, spec = pod["metadata"], pod["spec"]
    annotations = ensure_dict(metadata, "annotations")
    trainer = _find_trainer(spec, annotations.get(names.TRAINER_ANNOTATION))
    if trainer is None:
        return None, [f"rtj left the pod alone: {names.TRAINER_ANNOTATION} names none of its containers"]
    if reason := _reason_to_skip(pod, trainer):
        return None, [f"rtj left the pod alone: {reason}"]

    warnings = policies_in(annotations)[1]
    ensure_dict(metadata, "labels")[names.JOB_NAME_LABEL] = ""  # one watch then sees all of rtj's pods
    annotations[names.TRAINER_ANNOTATION] = trainer["name"]
    if not_watched := _wrap_command(trainer):
        _extend_python_path(trainer)
        annotations[names.NOT_WATCHED_ANNOTATION] = not_watched
        warnings.append(not_watched)
    if spec.get("hostNetwork") and spec.get("dnsPolicy", "ClusterFirst") == "ClusterFirst":
        spec["dnsPolicy"] = "ClusterFirstWithHostNet"  # the sidecar finds the operator by name
    container = add_sidecar(pod, trainer, sidecar)
    if spec.get("resources"):  # the containers' requests may already add up to the pod's
        container["resources"] = {}
    if suspect_nodes:
        prefer_other_nodes(spec, sorted(suspect_nodes))
    return pod, warnings


def _find_trainer(spec: Json, name: str | None) -> Json | None:
    containers: list[Json] = spec["containers"]
    if name:
        return next((each for each in containers if each["name"] == name), None)

    def has_devices(container: Json) -> bool:
        return any("/" in resource for resource in (container.get("resources") or {}).get("limits") or ())

    return max(containers, key=lambda each: (each["name"] in _USUAL_TRAINERS, has_devices(each)))


def _reason_to_skip(pod: Json, trainer: Json) -> str | None:
    spec = pod["spec"]
    if "kubernetes.io/config.mirror" in pod["metadata"]["annotations"]:
        return "it is a static pod"
    if "windows" in ((spec.get("os") or {}).get("name"), (spec.get("nodeSelector") or {}).get("kubernetes.io/os")):
        return "it is for Windows"
    for item in (*(spec.get("volumes") or ()), *spec["containers"]):
        if item.get("name") in (SHARED_VOLUME, CREDENTIALS_VOLUME, names.SIDECAR_CONTAINER):
            return f"it uses the name {item['name']}, which rtj needs"
    for mount in trainer.get("volumeMounts") or ():
        if PurePosixPath(mount.get("mountPath", "")).is_relative_to(constants.SHARED_MOUNT):
            return f"it mounts a volume at {constants.SHARED_MOUNT}, which rtj needs"
    return None


def _wrap_command(trainer: Json) -> str | None:
    """Put the command under the supervisor. Return a warning if that is not possible."""
    command = trainer.get("command") or [""]
    program = PurePosixPath(command[0]).name
    if (wrapper := _wrapper_for(command[0])) and not trainer.get("tty"):
        trainer["command"] = [*wrapper, *command]
        ensure_list(trainer, "env").append({"name": constants.INJECTED_ENV, "value": "1"})
        return None
    if not program:
        why, remedy = "names no command, and rtj can't see its image's entrypoint", "Give it a command"
    elif wrapper:
        why, remedy = "has a terminal", "Remove tty"
    else:
        why, remedy = f"runs {program[:60]}, so its image may have no shell or Python", "Run that through sh -c"
    return (
        f"Container {trainer['name']} {why}. It runs unchanged, without straggler scores, hang reports or a save "
        f"before eviction. {remedy} to get them."
    )


def _wrapper_for(program: str) -> list[str] | None:
    """Return a wrapper that needs only what the image must have to run `program`, or None."""
    name = PurePosixPath(program).name
    if _PYTHON.fullmatch(name):
        return [program, "-E", "-S", "-c", _PYTHON_WRAPPER]
    shell = program if name in _SHELLS else "/bin/sh" if _SCRIPTS.fullmatch(name) else None
    return [shell, "-c", _SHELL_WRAPPER, shell] if shell else None


def _extend_python_path(trainer: Json) -> None:
    """Make `trainer_sidecar` importable, if the pod sets PYTHONPATH. A new variable would replace the image's own."""
    for variable in trainer.get("env") or ():
        if variable.get("name") == "PYTHONPATH" and variable.get("value"):
            variable["value"] += f":{LIBRARY_PATH}"
