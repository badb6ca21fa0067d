"""The names that rtj puts on Kubernetes objects."""

import hashlib
import re

GROUP = "rtj.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "ResilientTrainingJob"
PLURAL = "resilienttrainingjobs"

JOB_NAME_LABEL = f"{GROUP}/job-name"
NODE_RANK_LABEL = f"{GROUP}/node-rank"
FIRST_ATTEMPT_LABEL = f"{GROUP}/first-attempt"  # the attempt that the pod was made for
TEMPLATE_HASH_LABEL = f"{GROUP}/template-hash"
TRAINER_ANNOTATION = f"{GROUP}/trainer"  # a mesh may add containers later
AVOIDED_NODES_ANNOTATION = f"{GROUP}/avoided-nodes"
SIDECAR_IMAGE_ANNOTATION = f"{GROUP}/sidecar-image"  # as rtj asked for it, before any webhook rewrote it
OPERATOR_CA_ANNOTATION = f"{GROUP}/operator-ca"
SAVE_REQUEST_ANNOTATION = f"{GROUP}/save-request"  # on a job: each new value asks for a checkpoint
RESTART_REQUEST_ANNOTATION = f"{GROUP}/restart-request"  # on a job, as is the next: see `rtj.cluster.jobs`
RELEASED_NODES_ANNOTATION = f"{GROUP}/released-nodes"

# On other controllers' pods.
EVICT_ANNOTATION = f"{GROUP}/evict-stragglers"
REPORT_INTERVAL_ANNOTATION = f"{GROUP}/report-interval"
HANG_TIMEOUT_ANNOTATION = f"{GROUP}/hang-timeout"
NOT_WATCHED_ANNOTATION = f"{GROUP}/not-watched"
SLOW_NODE_ANNOTATION = f"{GROUP}/slow-node"  # on a pod that is being evicted, for the replica that admits the next

# On the operator's pods.
OPERATOR_SELECTOR = "app.kubernetes.io/name=rtj"
ROLE_LABEL = f"{GROUP}/role"
LEADER, STANDBY = "leader", "standby"

UNSERVED_NAMESPACE = "rtj does not serve the namespace"  # how the webhook's refusal begins, for `rtj doctor`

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
    """Return a name that a repeated request repeats, and a replacement does not.

    It fits a host name whole: NCCL takes two pods with one host name for one machine.
    """
    stem = _stem(job_name, 56 - max(4, len(str(node_rank))))
    return f"{stem}-{node_rank}-{digest(job_uid, first_attempt, retry, length=5)}"


def group_name(job_name: str, job_uid: str, *occasion: object) -> str:
    """Return a name for a group of the job's pods, which fits a label's value."""
    return f"{_stem(job_name, 54)}-{digest(job_uid, *occasion, length=8)}"


def _stem(job_name: str, length: int) -> str:
    return job_name.replace(".", "-")[:length].rstrip("-")
