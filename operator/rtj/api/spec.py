"""The spec of a ResilientTrainingJob. Start at `JobSpec`, at the end.

Each field's docstring is its description in the CRD and in docs/spec.md. The defaults are applied by the operator as it
reads a job, and are not stored in the object.
"""

import bisect
import json
import math
from enum import Enum
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema

from rtj.api import names
from rtj.api.model import OPEN_OBJECT, Json, Model, rules
from rtj.api.profiling import ProfilingSpec
from rtj.api.stragglers import StragglerPolicy
from rtj.api.units import (
    MAX_QUANTITY_CHARACTERS,
    MAX_SECONDS,
    ONE,
    QUANTITY_PATTERN,
    DurationField,
    amounts_in,
    bounded_seconds,
    requests_in,
    seconds_in,
)
from trainer_sidecar.protocol.launching import LauncherKind

DEFAULT_GRACE_SECONDS = 120
MAX_RANKS_PER_POD = 1024
_MAX_INT32 = 2**31 - 1
_MAX_BYTES = 2**52  # the largest that the pods' protocol can carry

# Ranks per device, in the order in which `nprocPerNode: auto` looks for them.
_RANKS_PER_DEVICE = {"nvidia.com/gpu": 1, "amd.com/gpu": 1, "aws.amazon.com/neuroncore": 1, "aws.amazon.com/neuron": 2}
_XLA_DEVICES = {"google.com/tpu": "TPU", "aws.amazon.com/neuroncore": "NEURON", "aws.amazon.com/neuron": "NEURON"}

_NPROC_SCHEMA: Json = {
    "x-kubernetes-int-or-string": True,
    "x-kubernetes-validations": [
        {
            "rule": f"type(self) == string ? self == 'auto' : self >= 1 && self <= {MAX_RANKS_PER_POD}",
            "message": f"must be auto, or a number from 1 to {MAX_RANKS_PER_POD}",
        }
    ],
}


# This spells out only what the CEL rules need. The webhook checks the rest with a dry run of the pod, which allows
# exactly the pod fields of the cluster's own Kubernetes version.
_CONTAINERS_SCHEMA: Json = {
    "description": "The container named trainer, or the only one, is the one that trains.",
    "type": "array",
    "minItems": 1,
    "maxItems": 64,
    "items": {
        **OPEN_OBJECT,
        "required": ["name"],
        "properties": {
            "name": {"description": "The container's name.", "type": "string", "maxLength": 63},
            "command": {
                "description": "What to run: `python train.py`, torchrun, or any command that reaches torchrun.",
                "type": "array",
                "items": {"type": "string"},
            },
        },
    },
    "x-kubernetes-validations": [
        {
            "rule": "size(self) == 1 || self.exists(c, c.name == 'trainer')",
            "message": "with several containers, the one that trains must be named trainer",
        },
        {
            "rule": "self.all(c, (size(self) > 1 && c.name != 'trainer') || (has(c.command) && size(c.command) > 0))",
            "message": "the trainer container must name its command: rtj can't see an image's entrypoint",
        },
    ],
}
_TEMPLATE_SCHEMA: Json = {
    **OPEN_OBJECT,
    "required": ["spec"],
    "properties": {
        "spec": {
            **OPEN_OBJECT,
            "description": "A pod spec, as in `kubectl explain pod.spec`.",
            "required": ["containers"],
            "properties": {"containers": _CONTAINERS_SCHEMA},
        }
    },
}


class MpiSpec(Model):
    processes: int | None = Field(None, ge=1, le=1_000_000)
    """The total number of processes, spread evenly over the pods. By default each pod runs nprocPerNode."""

    flags: list[Annotated[str, Field(max_length=1024)]] = Field(default_factory=list, max_length=128)
    """Extra arguments for mpirun, one word each."""


class LauncherSpec(Model):
    model_config = rules({"!has(self.mpi) || (has(self.kind) && self.kind == 'MPI')": "mpi needs kind: MPI"})

    kind: LauncherKind = LauncherKind.AUTO
    """Torch and XLA run the command once per rank, Process runs it once per pod, and MPI runs it through mpirun. Auto
    means Torch for `python script.py`. It runs any other command once per pod, and takes over its call of torchrun."""

    warm_start: bool = True
    """Fork ranks from a process that has already imported torch."""

    independent_pods: bool = False
    """Allow each pod to train by itself, as in a sweep. Otherwise the job fails if its pods don't train together."""

    mpi: MpiSpec | None = None
    """Options for the kind MPI."""


_Size = Annotated[int, Field(ge=1, le=names.MAX_REPLICAS)]

# These rules are on the whole spec, so that `kubectl scale` is checked too.
RULES_FOR_REPLICAS: list[Json] = [
    {
        "rule": f"!has(self.elasticPolicy) || !has(self.elasticPolicy.{field}) || {condition}",
        "fieldPath": ".replicas",
        "message": f"must be {what} elasticPolicy.{field}",
    }
    for field, condition, what in (
        ("minReplicas", "self.replicas >= self.elasticPolicy.minReplicas", "at least"),
        ("multipleOf", "self.replicas % self.elasticPolicy.multipleOf == 0", "a multiple of"),
        ("sizes", "self.replicas in self.elasticPolicy.sizes", "one of"),
    )
]


class ElasticPolicy(Model):
    model_config = rules({"!has(self.multipleOf) || !has(self.sizes)": "takes multipleOf or sizes, not both"})

    min_replicas: _Size = 1
    """The fewest pods to train with."""

    multiple_of: _Size = 1
    """Train only with a multiple of this many pods."""

    sizes: list[_Size] | None = Field(None, min_length=1, max_length=256)
    """Train only with one of these numbers of pods."""

    def sizes_up_to(self, replicas: int) -> list[int]:
        smaller = sorted(set(self.sizes)) if self.sizes else range(self.multiple_of, replicas, self.multiple_of)
        return [*(size for size in smaller if self.min_replicas <= size < replicas), replicas]


_QUANTITIES: Json = {
    "type": "object",
    "maxProperties": 32,
    "additionalProperties": {"x-kubernetes-int-or-string": True, "pattern": f"^{QUANTITY_PATTERN}$"},
}


class GangScheduler(Enum):
    """Each value is the API version of that scheduler's PodGroup."""

    VOLCANO = "scheduling.volcano.sh/v1beta1"
    SCHEDULER_PLUGINS = "scheduling.x-k8s.io/v1alpha1"


class SchedulingPolicy(Model):
    min_available: int | None = Field(None, ge=1, le=names.MAX_REPLICAS)
    """How many pods must fit before any is placed. It defaults to the job's smallest size."""

    min_resources: Annotated[Json | None, WithJsonSchema(_QUANTITIES)] = None
    """The resources that must be free before any pod is placed. It defaults to the requests of minAvailable pods."""

    queue: str | None = Field(None, min_length=1, max_length=253)
    """The Volcano queue. If it is set, the template's schedulerName defaults to volcano."""

    priority_class: str | None = Field(None, min_length=1, max_length=253)
    """The priority of Volcano's PodGroup. It defaults to the template's priorityClassName."""

    schedule_timeout_seconds: int | None = Field(None, ge=1, le=2**31 - 1)
    """How long scheduler-plugins waits for all pods to fit. It is also the default of placementTimeout."""


class SnapshotSpec(Model):
    enabled: bool = True
    """Copy the training state to memory, in each rank's pod and in a peer's, so that a fault costs few steps."""

    overhead: float = Field(0.01, ge=0.0001, le=1)
    """The share of training time that snapshots may take. They are taken as often as that allows."""

    memory_limit: str | None = Field(None, pattern=f"^{QUANTITY_PATTERN}$", max_length=32)
    """The memory for snapshots in each pod, such as 8Gi. By default half of the unused memory request."""

    @property
    def limit_bytes(self) -> int | None:
        limit = amounts_in({"memory": self.memory_limit}).get("memory")
        return None if limit is None else min(limit // ONE, _MAX_BYTES)


class CheckpointSpec(Model):
    path: str | None = Field(None, pattern="^/", max_length=1024)
    """A folder on a volume that every pod mounts, for this job alone. Without one, rtj saves nothing."""

    interval: Annotated[str, DurationField("auto")] = "auto"
    """The time between saves, such as 90s, 10m or 1h. auto derives it from a save's cost and the fault rate."""

    keep: int = Field(3, ge=1, le=10_000)
    """How many of the newest checkpoints to keep."""

    snapshots: SnapshotSpec = Field(default_factory=SnapshotSpec)
    """Copies of recent state in memory. A change applies from the next attempt."""

    @property
    def interval_seconds(self) -> float | None:
        return seconds_in(self.interval)


class PreemptionSpec(Model):
    signal: Literal["SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGHUP"] = "SIGTERM"
    """The signal that asks a rank to save and stop."""


class HangSpec(Model):
    timeout: Annotated[str, DurationField("auto", "never")] = "auto"
    """How long training may go without a step or a collective. auto reports a stall after 20 s, and restarts
    the ranks early only if there is proof that the stall can't end."""

    @property
    def timeout_seconds(self) -> float | None:
        return seconds_in(self.timeout)


class PreflightSpec(Model):
    enabled: bool = True
    """Check a pod's GPUs before it first trains, and before it is used again after a fault."""

    command: list[Annotated[str, Field(max_length=2048)]] = Field(default_factory=list, max_length=32)
    """Your own check, run in the trainer container. A pod that fails it is replaced. Exit code 126 or 127, which
    means that the command could not be run, fails the job."""

    timeout: Annotated[str, DurationField()] = "2m"
    """Checks that take longer than this count as failed."""

    @property
    def timeout_seconds(self) -> float:
        return bounded_seconds(self.timeout)


class FailureRule(Model):
    model_config = rules({"has(self.exitCodes) || has(self.message)": "needs exitCodes, a message, or both"})

    action: Literal["Fail", "Restart", "RestartFree"]
    """Fail the job at once, restart it as after any crash, or restart it without counting against backoffLimit."""

    exit_codes: list[Annotated[int, Field(ge=1, le=255)]] | None = Field(None, min_length=1, max_length=255)
    """The culprit's exit code must be one of these. Death by signal N counts as 128 + N."""

    message: str | None = Field(None, min_length=1, max_length=256)
    """The incident's message, or the end of the culprit's stderr, must contain this text."""


class RunPolicy(Model):
    backoff_limit: int = Field(3, ge=0, le=1_000_000)
    """How many restarts after crashes and hangs the job may have. Infrastructure faults don't count."""

    backoff_reset_after: Annotated[str, DurationField("never")] = "10m"
    """Reset the count of restarts after this long without a counted one, if the job has made progress."""

    rules: list[FailureRule] = Field(default_factory=list, max_length=32)
    """What to do about particular errors. The first rule that matches the rank at fault applies."""

    fail_on_repeated_error: bool = False
    """Fail the job when it crashes with the same error at the same step twice in a row."""

    clean_pod_policy: Literal["None", "Running", "All"] = "Running"
    """Which pods to delete when the job ends. Running deletes only those still running, so the others' logs stay."""

    active_deadline_seconds: int | None = Field(None, ge=1, le=_MAX_INT32)
    """Save and fail the job this long after it was created or last resumed."""

    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=_MAX_INT32)
    """Delete the job and its pods this long after it ends. Checkpoints stay."""

    placement_timeout: Annotated[str, DurationField("auto", "never")] = "auto"
    """How long idle pods wait for others that can't start. They are then deleted for a while, to free their GPUs."""

    scheduling_policy: SchedulingPolicy | None = None
    """Create a PodGroup for gang scheduling, with Volcano or scheduler-plugins as the template's schedulerName."""

    @property
    def placement_seconds(self) -> float | None:
        seconds = seconds_in(self.placement_timeout)
        return seconds or (self.scheduling_policy.schedule_timeout_seconds if self.scheduling_policy else None)

    @property
    def backoff_reset_seconds(self) -> float:
        return seconds_in(self.backoff_reset_after) or math.inf


class JobSpec(Model):
    replicas: int = Field(ge=1, le=names.MAX_REPLICAS)
    """The number of pods. A change makes a running job save and go on at the new size."""

    elastic_policy: ElasticPolicy | None = None
    """Train with fewer pods while some are unavailable, and grow back to replicas. Without it the size is fixed."""

    spares: int = Field(0, ge=0, le=names.MAX_SPARES)
    """Extra pods that are kept warm, to replace a lost pod at once."""

    nproc_per_node: Annotated[int | Literal["auto"], WithJsonSchema(_NPROC_SCHEMA)] = "auto"
    """Ranks per pod. auto is the trainer's GPU count, else its Neuron cores, else 1. torchrun's flag overrides it."""

    suspend: bool = False
    """Save, and delete the pods until this is false again."""

    launcher: LauncherSpec = LauncherSpec()
    """How the command is run to start the ranks."""

    checkpoint: CheckpointSpec = CheckpointSpec()
    """Where and how often checkpoints are saved."""

    preemption: PreemptionSpec = PreemptionSpec()
    """How the ranks are told that a pod is about to be taken away."""

    hangs: HangSpec = HangSpec()
    """When a job that makes no progress is restarted."""

    stragglers: StragglerPolicy = StragglerPolicy()
    """When a rank counts as slow, and what is done about it."""

    preflight: PreflightSpec = PreflightSpec()
    """How a pod is checked before it trains."""

    profiling: ProfilingSpec = ProfilingSpec()
    """Which ranks to profile, and over which steps."""

    run_policy: RunPolicy = RunPolicy()
    """When the job is restarted or fails, how it is scheduled, and what is cleaned up when it ends."""

    template: Annotated[Json, WithJsonSchema(_TEMPLATE_SCHEMA)]
    """The pod to run. rtj adds its sidecar and sets restartPolicy to Never; the grace period defaults to 120 s."""

    @property
    def trainer_index(self) -> int:
        containers = [container["name"] for container in self.template["spec"]["containers"]]
        # If none has that name, the job has only one container, which comes after any that the cluster's defaults add.
        return containers.index(names.TRAINER_CONTAINER if names.TRAINER_CONTAINER in containers else containers[-1])

    @property
    def trainer(self) -> Json:
        trainer: Json = self.template["spec"]["containers"][self.trainer_index]
        return trainer

    @cached_property
    def sizes(self) -> list[int]:
        """The numbers of pods that may train, in rising order."""
        return self.elastic_policy.sizes_up_to(self.replicas) if self.elastic_policy else [self.replicas]

    def size_for(self, pods: int) -> int:
        """Return the largest size that so many pods allow, or 0."""
        index = bisect.bisect_right(self.sizes, pods)
        return self.sizes[index - 1] if index else 0

    @property
    def gang(self) -> GangScheduler | None:
        policy, scheduler = self.run_policy.scheduling_policy, self.template["spec"].get("schedulerName")
        if policy is None:
            return None
        if scheduler == names.VOLCANO or policy.queue:
            return GangScheduler.VOLCANO
        return GangScheduler.SCHEDULER_PLUGINS if scheduler else None

    @property
    def has_node_name(self) -> bool:
        return bool(self.template["spec"].get("nodeName"))

    @property
    def grace_seconds(self) -> int:
        seconds = self.template["spec"].get("terminationGracePeriodSeconds")
        return max(0, min(seconds, MAX_SECONDS)) if isinstance(seconds, int) else DEFAULT_GRACE_SECONDS

    @property
    def memory_request_bytes(self) -> int | None:
        """The trainer container's memory request, or else the pod-level one."""
        requests = (requests_in(each.get("resources")) for each in (self.trainer, self.template["spec"]))
        try:
            return next((min(each["memory"] // ONE, _MAX_BYTES) for each in requests if each["memory"]), None)
        except (TypeError, AttributeError):  # the API server will say what is wrong, when it refuses the pod
            return None

    @property
    def ranks_per_pod(self) -> int:
        if self.nproc_per_node != "auto":
            return self.nproc_per_node
        return next((self.devices[name] * each for name, each in _RANKS_PER_DEVICE.items() if name in self.devices), 1)

    @property
    def xla_device(self) -> str | None:
        """The value of PJRT_DEVICE that the trainer's resources call for."""
        if self.launcher.kind is not LauncherKind.XLA:
            return None
        return next((device for name, device in _XLA_DEVICES.items() if name in self.devices), None)

    @cached_property
    def devices(self) -> dict[str, int]:
        """The trainer's extended resources, such as GPUs."""
        resources = self.trainer.get("resources") or {}
        try:
            asked = {**(resources.get("requests") or {}), **(resources.get("limits") or {})}
        except (TypeError, AttributeError):  # the API server will say what is wrong, when it refuses the pod
            return {}
        return {name: int(count) for name, count in asked.items() if "/" in name and _is_count(count) and int(count)}

    @cached_property
    def template_hash(self) -> str:
        """A digest of what shapes a pod. Pods with another hash are outdated.

        It leaves out the models' defaults and rtj's sidecar, so that an upgrade of rtj does not change it.
        """
        launcher = self.launcher.model_dump(exclude_defaults=True)
        parts = [self.template, launcher, self.nproc_per_node, *([self.gang.value] if self.gang else [])]
        return names.digest(json.dumps(parts, sort_keys=True))


def _is_count(quantity: object) -> bool:
    return str(quantity).isdecimal() and len(str(quantity)) <= MAX_QUANTITY_CHARACTERS
