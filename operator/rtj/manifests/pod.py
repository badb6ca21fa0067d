"""Builds a training pod: the user's template, with the sidecar added and the command run under the supervisor.

A running job keeps the sidecar image that it started with, so this must go on building pods that start the images of
earlier releases. Add commands, variables and paths, but don't change them. tests/unit/stored checks that.
"""

import copy
from collections.abc import Collection

from rtj.api import names
from rtj.api.model import Json
from rtj.api.spec import JobSpec
from rtj.cluster.jobs import Job
from rtj.manifests.editing import ensure_dict, ensure_list, exclude_nodes, prefer_other_nodes
from rtj.manifests.pod_group import join_groups
from rtj.manifests.sidecar import READY_PATH, START_PATH, SidecarConfig, add_sidecar
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.launching import MpiOptions
from trainer_sidecar.protocol.wire import encode

SHM_VOLUME, SNAPSHOTS_VOLUME = "rtj-shm", "rtj-snapshots"
_SHM_PATH = "/dev/shm"
_MAX_AVOIDED_NODES = 100

# Polling starts the trainer a second or two sooner than a startup probe or a postStart hook on the sidecar would.
_WAIT_THEN_SUPERVISE = (
    f"trap 'exit 143' TERM; until [ -e {READY_PATH} ]; do sleep 0.05; done; exec /bin/sh {START_PATH} \"$@\""
)


def build_pod(
    job: Job,
    sidecar: SidecarConfig,
    name: str,
    node_rank: int,
    first_attempt: int,
    avoided_nodes: Collection[str] = (),
    suspect_nodes: Collection[str] = (),
) -> Json:
    pod: Json = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(job.spec.template)}
    metadata, spec = ensure_dict(pod, "metadata"), pod["spec"]
    metadata.update(name=name, namespace=job.namespace, ownerReferences=[job.owner_reference])
    ensure_dict(metadata, "labels").update(
        {
            names.JOB_NAME_LABEL: job.name,
            names.NODE_RANK_LABEL: str(node_rank),
            names.FIRST_ATTEMPT_LABEL: str(first_attempt),
            names.TEMPLATE_HASH_LABEL: job.spec.template_hash,
        }
    )
    annotations = ensure_dict(metadata, "annotations")
    annotations[names.TRAINER_ANNOTATION] = job.spec.trainer["name"]
    annotations.setdefault("kubectl.kubernetes.io/default-container", job.spec.trainer["name"])
    join_groups(job, metadata["labels"], annotations, spec)

    spec["restartPolicy"] = "Never"
    if spec.get("terminationGracePeriodSeconds") is None:
        spec["terminationGracePeriodSeconds"] = job.spec.grace_seconds
    if spec.get("hostNetwork"):
        spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")  # the sidecar finds the operator by name
    _run_under_supervisor(job, spec)
    add_sidecar(pod, spec["containers"][job.spec.trainer_index], sidecar)
    if spec.get("nodeName"):  # the kubelet would reject a pod whose affinity excludes its own node
        return pod
    if avoided := sorted(avoided_nodes)[:_MAX_AVOIDED_NODES]:
        annotations[names.AVOIDED_NODES_ANNOTATION] = " ".join(avoided)
        exclude_nodes(spec, avoided)
    if suspects := sorted(suspect_nodes)[:_MAX_AVOIDED_NODES]:
        prefer_other_nodes(spec, suspects)
    return pod


def _run_under_supervisor(job: Job, spec: Json) -> None:
    trainer = spec["containers"][job.spec.trainer_index]
    trainer["command"] = ["/bin/sh", "-c", _WAIT_THEN_SUPERVISE, "rtj", *trainer["command"]]
    trainer.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    env = ensure_list(trainer, "env")
    if (device := job.spec.xla_device) and not any(each.get("name") == "PJRT_DEVICE" for each in env):
        env.append({"name": "PJRT_DEVICE", "value": device})
    env += [{"name": name, "value": value} for name, value in _launch_variables(job.spec).items()]
    mounts, volumes = ensure_list(trainer, "volumeMounts"), ensure_list(spec, "volumes")
    # Snapshots get their own volume, so they take no space in /dev/shm. The kubelet removes it with the pod.
    mounts.append({"name": SNAPSHOTS_VOLUME, "mountPath": constants.SNAPSHOTS_MOUNT})
    volumes.append({"name": SNAPSHOTS_VOLUME, "emptyDir": {"medium": "Memory"}})
    # A container's own /dev/shm is 64 MiB, too little for data loaders and NCCL.
    if not spec.get("hostIPC") and not any(str(mount.get("mountPath")).rstrip("/") == _SHM_PATH for mount in mounts):
        mounts.append({"name": SHM_VOLUME, "mountPath": _SHM_PATH})
        volumes.append({"name": SHM_VOLUME, "emptyDir": {"medium": "Memory"}})


def _launch_variables(spec: JobSpec) -> dict[str, str]:
    launcher = spec.launcher
    variables = {
        constants.NPROC_ENV: str(spec.ranks_per_pod),
        constants.WARM_START_ENV: str(launcher.warm_start).lower(),
        constants.LAUNCHER_ENV: launcher.kind.value,
    }
    if launcher.mpi:
        options = MpiOptions(launcher.mpi.processes, tuple(launcher.mpi.flags))
        variables[constants.MPI_ENV] = encode(options).decode().rstrip()
    return variables
