"""Finds the errors in a job, and what deserves a warning, as far as that is possible without asking the cluster.

The webhook, `rtj doctor` and `rtj convert` use all of it. The operator checks `errors_in` again before it creates pods,
since the webhook fails open.
"""

import fnmatch
import re
from collections import Counter
from pathlib import PurePosixPath

from rtj.api import names
from rtj.api.model import MAX_DEPTH, is_too_deep
from rtj.api.names import VOLCANO
from rtj.api.spec import MAX_RANKS_PER_POD, GangScheduler, JobSpec
from rtj.cluster.jobs import Job
from rtj.cluster.volumes import locate, problem_with_folder
from rtj.manifests.pod import SHM_VOLUME, SNAPSHOTS_VOLUME
from rtj.manifests.sidecar import CREDENTIALS_VOLUME, SHARED_VOLUME
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.launching import MPIRUN, LauncherKind
from trainer_sidecar.protocol.profiling import breaks_the_rank, long_flag, worker_name

_FLAG = re.compile(r"-{0,2}[a-z][a-z0-9-]{0,63}")
_MAX_RANKS_MATCHED = 16_384  # a warning is not worth more of the shared operator's time


def errors_in(job: Job) -> list[str]:
    """Return the errors that keep the job's pods from being created."""
    spec = job.spec
    if is_too_deep({"template": spec.template}):
        return [f"spec.template is nested deeper than the limit of {MAX_DEPTH} levels"]
    return [*_errors_in_template(spec), *_errors_in_size(job), *_errors_in_gang(spec), *errors_in_profiling(spec)]


def _errors_in_size(job: Job) -> list[str]:
    spec, errors = job.spec, []
    fields = [name for name, is_set in (("elasticPolicy", spec.elastic_policy), ("spares", spec.spares)) if is_set]
    env = [each for container in spec.template["spec"]["containers"] for each in container.get("env") or ()]
    fixed = [each.get("name") for each in env if names.NODE_RANK_LABEL in str(each.get("valueFrom"))]
    for name in fields:
        if job.queue_labels or job.status.scheduling.queue_group:
            errors.append(f"spec.{name} can't work with a Kueue queue, which admits a fixed number of pods at once")
        if spec.xla_device == "TPU":
            errors.append(f"spec.{name} can't work on TPUs, whose slices have a fixed shape")
        if fixed:
            errors.append(
                f"spec.{name} gives running pods other node ranks, which {fixed[0]} would not follow: "
                f"use $(PET_NODE_RANK) or GROUP_RANK instead of the label {names.NODE_RANK_LABEL}"
            )
    return errors


def _errors_in_gang(spec: JobSpec) -> list[str]:
    policy, pod = spec.run_policy.scheduling_policy, spec.template["spec"]
    if policy is None:
        return []
    if spec.gang is None:
        if policy.to_json().keys() == {"scheduleTimeoutSeconds"}:
            return []  # rtj's own timeout
        problem = f" needs spec.template.spec.schedulerName: {VOLCANO}, or the name of your scheduler-plugins scheduler"
    elif spec.has_node_name:
        problem = " can't work with spec.template.spec.nodeName, which bypasses the scheduler"
    elif policy.queue and pod.get("schedulerName") == "default-scheduler":
        problem = ".queue is Volcano's, but spec.template.spec.schedulerName is default-scheduler"
    elif policy.priority_class and spec.gang is not GangScheduler.VOLCANO:
        problem = ".priorityClass is Volcano's: use spec.template.spec.priorityClassName"
    else:
        return []
    return [f"spec.runPolicy.schedulingPolicy{problem}"]


def errors_at_apply(job: Job) -> list[str]:
    """Return the errors that only the webhook refuses. `kubectl scale` can cause them, and must not stop a job."""
    return [*_errors_in_ranks(job.spec), *_errors_in_processes(job.spec), *_errors_in_min_available(job.spec)]


def _errors_in_ranks(spec: JobSpec) -> list[str]:
    if spec.nproc_per_node != "auto" or spec.ranks_per_pod <= MAX_RANKS_PER_POD:
        return []
    return [
        f"the trainer's devices make {spec.ranks_per_pod:,} ranks a pod, more than the limit of {MAX_RANKS_PER_POD:,}: "
        "ask for fewer, or set spec.nprocPerNode"
    ]


def _errors_in_processes(spec: JobSpec) -> list[str]:
    mpi, fewest, most = spec.launcher.mpi, spec.replicas, spec.replicas * spec.ranks_per_pod
    if mpi is None or mpi.processes is None or fewest <= mpi.processes <= most:
        return []
    return [f"spec.launcher.mpi.processes must be from replicas to replicas times nprocPerNode: {fewest} to {most}"]


def _errors_in_min_available(spec: JobSpec) -> list[str]:
    policy, sizes = spec.run_policy.scheduling_policy, spec.sizes
    if policy is None or policy.min_available is None or sizes[0] <= policy.min_available <= sizes[-1]:
        return []
    allowed = f"from {sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else str(sizes[0])
    return [f"spec.runPolicy.schedulingPolicy.minAvailable must be a number of pods that can train: {allowed}"]


def _errors_in_template(spec: JobSpec) -> list[str]:
    pod = spec.template["spec"]
    errors = [f'unknown field "spec.template.{key}"' for key in spec.template if key not in ("metadata", "spec")]
    reserved = {
        "volumes": (SHARED_VOLUME, CREDENTIALS_VOLUME, SHM_VOLUME, SNAPSHOTS_VOLUME),
        "containers": (names.SIDECAR_CONTAINER,),
        "initContainers": (names.SIDECAR_CONTAINER,),
    }
    for key, taken in reserved.items():
        for index, item in enumerate(pod.get(key) or []):
            if item.get("name") in taken:
                errors.append(f"spec.template.spec.{key}[{index}].name: rtj needs the name {item['name']} for itself")
    for index, mount in enumerate(spec.trainer.get("volumeMounts") or []):
        if PurePosixPath(mount.get("mountPath", "")).is_relative_to(constants.SHARED_MOUNT):
            field = f"spec.template.spec.containers[{spec.trainer_index}].volumeMounts[{index}].mountPath"
            errors.append(f"{field}: rtj needs {constants.SHARED_MOUNT} for itself")
    return errors


def warnings_about(spec: JobSpec) -> list[str]:
    pod = spec.template["spec"]
    warnings = warnings_about_profiling(spec)
    words = " ".join([*spec.trainer["command"], *(spec.trainer.get("args") or ())])
    if spec.launcher.kind is LauncherKind.AUTO and spec.replicas > 1 and MPIRUN.search(words):
        warnings.append("each pod will run an mpirun of its own; for one across the pods, set spec.launcher.kind: MPI")
    if pod.get("restartPolicy") not in (None, "Never"):
        warnings.append("spec.template.spec.restartPolicy is ignored: rtj does the restarting")
    if spec.checkpoint.path and (problem := problem_with_folder(spec, spec.checkpoint.path, "checkpoints")):
        warnings.append(f"spec.checkpoint.path {spec.checkpoint.path} {problem}; use a volume that every pod shares")
    elif spec.checkpoint.path and (location := locate(spec, spec.checkpoint.path)) and not location.is_shared:
        warnings.append(
            f"spec.checkpoint.path {spec.checkpoint.path} is on a hostPath volume: unless every node has the same "
            "files there, the job fails when it has to move"
        )
    return warnings


def errors_in_profiling(spec: JobSpec) -> list[str]:
    profiling, errors = spec.profiling, []
    # The API server refuses these two, but it never sees the cluster's defaults.
    if (profiling.workers is None) != (profiling.steps is None):
        errors.append("spec.profiling: workers and steps must be set together")
    if profiling.steps and profiling.steps.stop <= profiling.steps.start:
        errors.append("spec.profiling.steps: stop must be greater than start")
    for name, value in profiling.options.items():
        if not _FLAG.fullmatch(name) or "\0" in value:
            errors.append(f"spec.profiling.options: {name[:80]!r} is no flag of nsys with its value, as trace: cuda is")
        elif breaks_the_rank(name, value):
            errors.append(f"spec.profiling.options.{name}: with this, nsys would end the rank's training")
    return errors


def warnings_about_profiling(spec: JobSpec) -> list[str]:
    profiling, ranks = spec.profiling, spec.replicas * spec.ranks_per_pod
    if not profiling.workers:
        return []
    workers = [worker_name(rank) for rank in range(ranks)] if ranks <= _MAX_RANKS_MATCHED else []
    warnings = [
        f"spec.profiling.workers: {pattern} matches none of {worker_name(0)} to {worker_name(ranks - 1)}"
        for pattern in profiling.workers
        if workers and not any(map(re.compile(fnmatch.translate(pattern)).match, workers))
    ]
    spellings = Counter(map(long_flag, profiling.options))
    warnings += [f"spec.profiling.options names {flag} twice" for flag, count in spellings.items() if count > 1]
    folder = profiling.folder(spec.checkpoint.path)
    if problem := problem_with_folder(spec, folder, "traces"):
        warnings.append(f"the folder for traces, {folder}, {problem}; set spec.profiling.path to one on a volume")
    return warnings
