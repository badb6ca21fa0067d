"""Finds the few pods that hold a rank's output, in a job of any size."""

import contextlib

from rtj.api import names
from rtj.cli.pod_logs import PodLog
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.errors import RtjError
from rtj.kube.errors import is_transient
from rtj.kube.protocol import PODS
from rtj.kube.sync_client import SyncClient
from trainer_sidecar.protocol import log_lines
from trainer_sidecar.protocol.launching import LauncherKind

MAX_PODS = 32
_PEEK_BYTES = str(1 << 18)


def selector(job: Job, node_rank: int | None) -> str:
    of_job = f"{names.JOB_NAME_LABEL}={job.name}"
    return of_job if node_rank is None else f"{of_job},{names.NODE_RANK_LABEL}={node_rank}"


def node_rank_of(job: Job, rank: int | None, ranks_per_pod: int) -> int | None:
    """None is all of them."""
    if job.spec.launcher.kind is LauncherKind.MPI:
        return 0  # mpirun gathers the output of all
    return None if rank is None else rank // ranks_per_pod


def with_node_rank(cluster: SyncClient, job: Job, node_rank: int | None) -> list[PodLog]:
    bodies = cluster.each(cluster.within(PODS), labelSelector=selector(job, node_rank))
    return [PodLog(cluster, pod, each) for each in bodies if (pod := Pod.from_json(each)) and pod.job_uid == job.uid]


def formerly_with_node_rank(cluster: SyncClient, job: Job, node_rank: int | None) -> list[PodLog]:
    """Pods trade node ranks in a swap or a resize. A pod's name has the one that it was made with."""
    if node_rank is None or job.status.attempt < 2:
        return []
    moved = []
    for metadata in cluster.metadata(cluster.within(PODS), labelSelector=selector(job, None)):
        first, now = metadata["name"].split("-")[-2:][0], metadata["labels"].get(names.NODE_RANK_LABEL)
        if now not in (first, str(node_rank)):
            moved.append((first != str(node_rank), metadata["name"]))
    bodies = (cluster.find(cluster.within(PODS, name)) for _, name in sorted(moved)[: MAX_PODS // 4])
    pods = [(Pod.from_json(each), each) for each in bodies if each]
    return [PodLog(cluster, pod, body) for pod, body in pods if pod and pod.job_uid == job.uid]


def ranks_per_pod(cluster: SyncClient, job: Job) -> int | None:
    """A flag to torchrun overrides the spec, so only a log can tell."""
    for log in with_node_rank(cluster, job, 0):
        try:
            with contextlib.closing(log.read(limitBytes=_PEEK_BYTES)) as lines:
                for _, text in lines:
                    if (start := log_lines.parse_marker(text)) and start.ranks:
                        return start.ranks
        except RtjError as error:
            if not is_transient(error):
                raise
    return None
