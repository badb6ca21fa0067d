"""The names that rtj gives to Kubernetes objects, labels and annotations, and those of others that it relies on."""

import hashlib
import re

GROUP = "rtj.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "ResilientTrainingJob"
PLURAL = "resilienttrainingjobs"

# On a job's pods. Injected pods have an empty job name, so that one watch sees both kinds.
JOB_NAME_LABEL = f"{GROUP}/job-name"
NODE_RANK_LABEL = f"{GROUP}/node-rank"
FIRST_ATTEMPT_LABEL = f"{GROUP}/first-attempt"  # the attempt that the pod was made for
TEMPLATE_HASH_LABEL = f"{GROUP}/template-hash"
TRAINER_ANNOTATION = f"{GROUP}/trainer"  # the trainer container's name, since a service mesh may add others
AVOIDED_NODES_ANNOTATION = f"{GROUP}/avoided-nodes"
SIDECAR_IMAGE_ANNOTATION = f"{GROUP}/sidecar-image"  # as rtj asked for it, before any webhook rewrote it
OPERATOR_CA_ANNOTATION = f"{GROUP}/operator-ca"

# On a job, as requests from its user. `rtj.cluster.jobs` reads them.
SAVE_REQUEST_ANNOTATION = f"{GROUP}/save-request"  # each new value asks for a checkpoint
RESTART_REQUEST_ANNOTATION = f"{GROUP}/restart-request"
RELEASED_NODES_ANNOTATION = f"{GROUP}/released-nodes"

# On injected pods.
EVICT_ANNOTATION = f"{GROUP}/evict-stragglers"
REPORT_INTERVAL_ANNOTATION = f"{GROUP}/report-interval"
HANG_TIMEOUT_ANNOTATION = f"{GROUP}/hang-timeout"
NOT_WATCHED_ANNOTATION = f"{GROUP}/not-watched"
SLOW_NODE_ANNOTATION = f"{GROUP}/slow-node"  # set before an eviction, so that every replica learns the node

# The names by which Volcano and Kueue know a group of pods.
VOLCANO = "volcano"
KUEUE_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
KUEUE_PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"
KUEUE_GROUP_LABEL = "kueue.x-k8s.io/pod-group-name"
KUEUE_COUNT_ANNOTATION = "kueue.x-k8s.io/pod-group-total-count"
KUEUE_ROLE_ANNOTATION = "kueue.x-k8s.io/role-hash"
KUEUE_RETRIABLE_ANNOTATION = "kueue.x-k8s.io/retriable-in-group"
KUEUE_GATE = "kueue.x-k8s.io/admission"

# On the operator's pods.
OPERATOR_SELECTOR = "app.kubernetes.io/name=rtj"
ROLE_LABEL = f"{GROUP}/role"
LEADER, STANDBY = "leader", "standby"

UNSERVED_NAMESPACE = "rtj does not serve the namespace"  # `rtj doctor` looks for this in the webhook's refusal

TRAINER_CONTAINER = "trainer"
SIDECAR_CONTAINER = "rtj-sidecar"

# How torchrun is spelled in a command, as a program or as a module of Python.
TORCHRUN_PATTERN = r"torchrun|torch\.distributed\.(?:run|launch)"
TORCHRUN_CALL = re.compile(rf"(?<![\w.-])({TORCHRUN_PATTERN})(?![\w/-])")

MAX_JOB_NAME_LENGTH = 63  # it is a label's value
MAX_REPLICAS = 10_000
MAX_SPARES = 1000


def digest(*parts: object, length: int = 10) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:length]


def pod_name(job_name: str, job_uid: str, node_rank: int, first_attempt: int, retry: int) -> str:
    """Return a pod's name. A retried request gets the same name, and a replacement pod a new one.

    The name is short enough to be a host name uncut, since NCCL treats pods with the same host name as one machine.
    """
    stem = _stem(job_name, 56 - max(4, len(str(node_rank))))
    return f"{stem}-{node_rank}-{digest(job_uid, first_attempt, retry, length=5)}"


def group_name(job_name: str, job_uid: str, *distinguishers: object) -> str:
    """Return a name for a group of the job's pods, which fits a label's value."""
    return f"{_stem(job_name, 54)}-{digest(job_uid, *distinguishers, length=8)}"


def _stem(job_name: str, length: int) -> str:
    return job_name.replace(".", "-")[:length].rstrip("-")
