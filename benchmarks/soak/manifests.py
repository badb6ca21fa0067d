"""Builds the manifest of each kind of job that the soak runs."""

from typing import Any

from rtj.api import names
from rtj.sandbox import WORKSPACE_IMAGE

NODES, GPUS = 5, 3  # room for all jobs with two nodes broken, and a node's fault hits several
# Each lane runs one job at a time, of its kinds in turn.
LANES = (("plain", "storage"), ("spare",), ("elastic",))
_PACE_SECONDS = 0.1
_SPECS: dict[str, dict[str, Any]] = {
    "plain": {"replicas": 2},
    "storage": {"replicas": 2, "hangs": {"timeout": "20s"}},
    "spare": {"replicas": 2, "spares": 1},
    "elastic": {"replicas": 3, "elasticPolicy": {"minReplicas": 2}},
}


def manifest(name: str, kind: str, steps: int, is_reference: bool) -> dict[str, Any]:
    """Return a job. A reference job runs at full speed and full size, with nothing that could move it."""
    pace = 0 if is_reference else _PACE_SECONDS
    launcher = "torchrun" if kind == "storage" else "python"
    script = ["train.py", f"--steps={steps}", f"--pace={pace}", *(["--elastic"] if kind == "elastic" else [])]
    trainer = {
        "name": names.TRAINER_CONTAINER,
        "image": WORKSPACE_IMAGE,
        "command": [launcher, *script],
        "workingDir": f"/shared/{name}",
        "env": [
            {"name": "OMP_NUM_THREADS", "value": "1"},
            {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ],
        "resources": {"limits": {"nvidia.com/gpu": 1}},
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    }
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {names.JOB_NAME_LABEL: name}}}
    preference = {"weight": 100, "podAffinityTerm": apart}
    pod = {
        "containers": [trainer],
        "volumes": [{"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}],
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}},
        "terminationGracePeriodSeconds": 30,
    }
    checkpoint = {"path": f"/shared/{name}/checkpoints", "interval": "3s", "snapshots": {"enabled": kind != "storage"}}
    spec = {
        "checkpoint": checkpoint,
        "stragglers": {"reportInterval": "4s", "action": "Report" if is_reference else "Replace"},
        "runPolicy": {"backoffLimit": 100},
        "template": {"spec": pod},
        **({"replicas": full_size(kind)} if is_reference else _SPECS[kind]),
    }
    return {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": name}, "spec": spec}


def full_size(kind: str) -> int:
    return int(_SPECS[kind]["replicas"])
