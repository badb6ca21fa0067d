"""Works out why a job's pods can't start, and describes that with numbers and a remedy.

`shortage_of` says which pods the job lacks, and `find_reason` why. The scheduler's own message does not say whether a
job could ever fit, so `measure_fit` counts how many of its pods each node could take, now and if it were empty.
`rtj doctor` uses that count too.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from rtj.api import units
from rtj.api.model import Json
from rtj.api.names import KUEUE_GATE, KUEUE_QUEUE_LABEL
from rtj.api.status import JobStatus
from rtj.api.units import ONE, Amounts
from rtj.cluster.nodes import ClusterCapacity, NodeCapacity, is_untolerated_taint, requests_of, template_admits_node
from rtj.cluster.pods import PendingStage, Pod, shortened
from rtj.cluster.signals import CORDON_TAINT
from rtj.policy import kueue
from rtj.policy.observed_state import Members, ObservedState
from rtj.policy.pods import nodes_to_avoid
from rtj.text import plural

_KUBERNETES_TAINT_PREFIX = "node.kubernetes.io/"  # Kubernetes adds and removes these itself
NEVER_FITS, CLUSTER_BUSY = "NeverFits", "ClusterBusy"
_CLAIM = re.compile(r"(?i)persistentvolumeclaim|resourceclaim")
_REFUSED_POD = re.compile(r'^pods "[^"]*" is forbidden: ')
_MAX_CAUSES_NAMED = 3
_FIX_TEMPLATE = "suspend the job and correct its template"


@dataclass(frozen=True)
class Shortage:
    needed: int  # how many pods the job needs to start, move or grow
    pods: list[Pod]  # those that it has, including spares
    unstarted: list[Pod]
    since: float  # when a pod was last created, placed or started, or the phase last changed


def shortage_of(observed: ObservedState, status: JobStatus, usable: Members) -> Shortage | None:
    """Return what the job lacks, if anything. A missing spare doesn't count, nor a pod that is running its command."""
    spec, pods = observed.job.spec, [pod for pod in usable if pod]
    unstarted = [pod for pod in pods if pod.started_at is None and not observed.report(pod)]
    started = len(pods) - len(unstarted)
    needed = len(usable) if status.finished else next_size(observed, status, started)
    if started >= needed:
        return None
    progress_times = [each.last_transition_time for each in status.conditions if each.type == status.phase]
    for pod in pods:
        if pod.node_rank < spec.replicas:
            progress_times += filter(None, (pod.created_at, pod.scheduled_at, pod.started_at))
    return Shortage(needed, pods, unstarted, max(progress_times, default=observed.now))


def next_size(observed: ObservedState, status: JobStatus, started: int) -> int:
    """Return the smallest size that the job could start at or, if it is training, move or grow to."""
    sizes = observed.job.spec.sizes
    if status.live is None:
        return sizes[0]
    return next((size for size in sizes if size > started and size >= status.live.size), sizes[-1])


class Misfit(Enum):
    """Why a node can't take a pod. Each value has the words for one node and for several."""

    FULL = "is full", "are full"
    TAINTED = "is tainted", "are tainted"
    CORDONED = "is cordoned", "are cordoned"
    NOT_READY = "is not ready", "are not ready"
    QUARANTINED = "is quarantined", "are quarantined"
    AVOIDED = "is avoided as unfit", "are avoided as unfit"
    TOO_SMALL = "is too small", "are too small"
    UNMATCHED = "doesn't match its node selector or affinity", "don't match its node selector or affinity"


@dataclass
class JobFit:
    """How many of a job's pods fit the cluster, and what is wrong with the nodes that take none."""

    nodes: int = 0
    fitting: int = 0  # nodes that can take a pod
    places: int = 0  # pods that fit now, including those that are placed
    places_ever: int = 0  # the same if all other pods left and all temporary taints were gone
    misfits: Counter[Misfit] = field(default_factory=Counter)
    causes: defaultdict[Misfit, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # resources, taints
    largest: Amounts = field(default_factory=Amounts)  # the most that any matching node has of each resource


def measure_fit(
    nodes: Iterable[NodeCapacity],
    pod_spec: Json,
    requests: Amounts,
    own: Mapping[str, int],
    avoided: Mapping[str, str],
    signalled: Iterable[str],
) -> JobFit:
    """Count how many pods with `requests` fit on `nodes`.

    `own` counts the job's placed pods by node. `signalled` nodes have a node signal, so their taints are temporary.
    """
    fit, requests, signalled = JobFit(), requests + Amounts(pods=ONE), set(signalled)
    for node in nodes:
        free = node.allocatable - node.used
        misfit, causes = _misfit(node, pod_spec, requests, free, avoided)
        places = own.get(node.name, 0) + (0 if misfit else _places(free, requests))
        fit.nodes += 1
        fit.fitting += places > 0
        fit.places += places
        if misfit and not places:
            fit.misfits[misfit] += 1
            fit.causes[misfit].update(causes)
        if misfit is not Misfit.UNMATCHED:
            fit.largest |= node.allocatable
        may_fit_later = misfit is not Misfit.UNMATCHED and (misfit is not Misfit.TAINTED or node.name in signalled)
        fit.places_ever += max(places, _places(node.allocatable, requests) if may_fit_later else 0)
    return fit


def _misfit(
    node: NodeCapacity, pod_spec: Json, requests: Amounts, free: Amounts, avoided: Mapping[str, str]
) -> tuple[Misfit | None, list[str]]:
    if not template_admits_node(pod_spec, node.name, node.labels):
        return Misfit.UNMATCHED, []
    if lacking := requests - node.allocatable:
        return Misfit.TOO_SMALL, list(lacking)
    taints = [taint.key for taint in node.taints if is_untolerated_taint(taint, pod_spec)]
    if foreign := [key for key in taints if not key.startswith(_KUBERNETES_TAINT_PREFIX)]:
        return Misfit.TAINTED, foreign
    if taints:
        return Misfit.CORDONED if CORDON_TAINT in taints else Misfit.NOT_READY, []
    if reason := avoided.get(node.name):
        return Misfit.QUARANTINED if reason == "quarantined" else Misfit.AVOIDED, [reason]
    if lacking := requests - free:
        return Misfit.FULL, list(lacking)
    return None, []


def _places(supply: Amounts, requests: Amounts) -> int:
    return min(supply[name] // amount for name, amount in requests.items())


@dataclass(frozen=True)
class WaitingReason:
    name: str
    message: str


def find_reason(
    observed: ObservedState, status: JobStatus, shortage: Shortage, capacity: ClusterCapacity
) -> WaitingReason | None:
    """Return why the job waits, or None while enough pods are merely slow, as in a long image pull."""
    stuck = [pod for pod in shortage.unstarted if _is_stuck(pod, capacity)]
    if len(shortage.pods) - len(stuck) >= shortage.needed:
        return None
    by_stage = {
        stage: [pod for pod in stuck if pod.pending_reason and pod.pending_reason.stage is stage]
        for stage in PendingStage
    }
    # Problems that the user must fix come before those that may go away by themselves.
    if reason := _reason_of_placed_pods(
        by_stage[PendingStage.IMAGE], by_stage[PendingStage.CONTAINER], stuck, capacity
    ):
        return reason
    if len(shortage.pods) < shortage.needed and (reason := _reason_of_missing_pods(observed, status, shortage)):
        return reason
    if by_stage[PendingStage.GATE]:
        return _reason_of_gated_pods(observed, status, by_stage[PendingStage.GATE])
    if by_stage[PendingStage.SCHEDULER]:
        return _reason_of_unschedulable_pods(observed, status, shortage, by_stage[PendingStage.SCHEDULER], capacity)
    if not stuck:
        return None
    scheduler = observed.job.spec.template["spec"].get("schedulerName") or "the scheduler"
    queue = ", and that the job's PodGroup is admitted: kubectl describe podgroups" if observed.job.spec.gang else ""
    return WaitingReason(
        "NoScheduler", f"{_describe_pods(stuck)} had no answer from {scheduler}. Check that it runs{queue}."
    )


def fit_of(observed: ObservedState, status: JobStatus, pods: Sequence[Pod], capacity: ClusterCapacity) -> JobFit:
    pod_spec = observed.job.spec.template["spec"]
    return measure_fit(
        capacity.nodes or (),
        pod_spec,
        requests_of(pod_spec, observed.settings.sidecar_requests),
        own=Counter(pod.node for pod in pods if pod.node),
        avoided=nodes_to_avoid(observed, status, set()),
        signalled=observed.cluster.node_signals,
    )


def explain_poor_fit(observed: ObservedState, fit: JobFit, needed: int) -> tuple[WaitingReason, str]:
    """Return why fewer pods fit than are needed, and the remedy."""
    counts, details = describe_fit(observed, fit), _details(observed, fit)
    if fit.places_ever < needed:
        outlook = f"It can never fit these nodes, which could hold {fit.places_ever} of its pods."
        return WaitingReason(NEVER_FITS, f"{counts} {outlook}{details}"), _remedy(fit)
    outlook = f"The cluster is busy now: {plural(needed - fit.places, 'more pod')} must fit."
    smaller = "" if observed.job.spec.elastic_policy else ", or allow fewer pods with elasticPolicy"
    return WaitingReason(CLUSTER_BUSY, f"{counts} {outlook}{details}"), f"Wait, or free nodes{smaller}."


def describe_fit(observed: ObservedState, fit: JobFit) -> str:
    return f"{_describe_request(observed)}; {_describe_nodes(fit)}."


def has_autoscaler(observed: ObservedState, capacity: ClusterCapacity) -> bool:
    return capacity.has_autoscaler if observed.settings.autoscaler is None else observed.settings.autoscaler


def _is_stuck(pod: Pod, capacity: ClusterCapacity) -> bool:
    if pod.pending_reason:
        return pod.pending_reason.stage is not PendingStage.PREEMPTING
    return pod.node is None or (pod.ip is None and pod.uid in capacity.setup_errors)


def _reason_of_placed_pods(
    without_image: Sequence[Pod], without_container: Sequence[Pod], stuck: Sequence[Pod], capacity: ClusterCapacity
) -> WaitingReason | None:
    if without_image and (cause := without_image[0].pending_reason):
        message = f"{_describe_pods(without_image)} can't pull the image {cause.subject}: {cause.text}."
        return WaitingReason("ImagePullFailed", f"{message} Push it, add imagePullSecrets, or {_FIX_TEMPLATE}.")
    if without_container and (cause := without_container[0].pending_reason):
        message = f"{_describe_pods(without_container)} can't start the container {cause.subject}: {cause.text}."
        return WaitingReason("ContainerNotStarted", f"{message} Create what is missing, or {_FIX_TEMPLATE}.")
    if unprepared := [pod for pod in stuck if pod.node and pod.uid in capacity.setup_errors]:
        first = unprepared[0]
        message = (
            f"{_describe_pods(unprepared)} can't be set up. {first.node} says: {capacity.setup_errors[first.uid]}."
        )
        return WaitingReason(
            "PodSetupFailed", f"{message} Check that each volume exists and can be mounted on many nodes."
        )
    return None


def _reason_of_missing_pods(observed: ObservedState, status: JobStatus, shortage: Shortage) -> WaitingReason | None:
    has = f"The job has {len(shortage.pods)} of the {shortage.needed} pods that it needs"
    if observed.create_error:
        answer = shortened(_REFUSED_POD.sub("", observed.create_error))
        if "quota" in answer:
            advice = "Raise the namespace's ResourceQuota, free some of it, or ask for less."
            return WaitingReason("QuotaExceeded", f"{has}, and the API server refuses more: {answer}. {advice}")
        return WaitingReason("PodsRefused", f"{has}, and more are refused: {answer}. Fix that, or {_FIX_TEMPLATE}.")
    if kueue.free_places(observed, status) == 0:
        old = [pod for pod in observed.pods if pod not in shortage.pods and not pod.all_ended]
        if silent := [pod for pod in old if pod.node and not observed.is_connected(pod)]:
            message = f"{has}. Kueue takes no replacement while pod {silent[0].name} may still run on {silent[0].node}."
            return WaitingReason("QueueHoldsPod", f"{message} If that node is gone for good, delete it.")
    return None


def _reason_of_gated_pods(observed: ObservedState, status: JobStatus, gated: Sequence[Pod]) -> WaitingReason:
    gates, group = gated[0].pending_reason.subject if gated[0].pending_reason else "", status.scheduling.queue_group
    if KUEUE_GATE not in gates:
        return WaitingReason(
            "SchedulingGated", f"{_describe_pods(gated)} can't be placed until the gate {gates} is removed."
        )
    queue = f"The queue {group.labels[KUEUE_QUEUE_LABEL]}" if group else "Kueue"
    workload = f"workload {group.name}" if group else "workloads"
    message = f"{_describe_request(observed)}. {queue} has not admitted them. See why with: kubectl describe {workload}"
    return WaitingReason("NotAdmitted", message)


def _reason_of_unschedulable_pods(
    observed: ObservedState, status: JobStatus, shortage: Shortage, refused: Sequence[Pod], capacity: ClusterCapacity
) -> WaitingReason:
    objection = refused[0].pending_reason.text if refused[0].pending_reason else ""
    if _CLAIM.search(objection):
        message = f"{_describe_pods(refused)} can't be placed because of a claim: {objection}."
        return WaitingReason("ClaimNotReady", f"{message} Create it, check that it is bound, or {_FIX_TEMPLATE}.")
    fit = fit_of(observed, status, shortage.pods, capacity)
    autoscaler = " An autoscaler may yet add nodes." if has_autoscaler(observed, capacity) else ""
    if capacity.nodes is None or fit.places >= shortage.needed:
        message = f"{_describe_request(observed)}, and {len(refused)} can't be placed. The scheduler says: {objection}."
        return WaitingReason(
            "Unschedulable", f"{message}{autoscaler} Check their affinities, ports, volumes and queue."
        )
    reason, remedy = explain_poor_fit(observed, fit, shortage.needed)
    return WaitingReason(reason.name, f"{reason.message}{autoscaler} {remedy}")


def _describe_request(observed: ObservedState) -> str:
    spec = observed.job.spec
    requests = requests_of(spec.template["spec"])
    devices_first = sorted(requests, key=lambda name: ("/" not in name, name != "cpu", name))
    each = _joined([units.describe_amount(name, requests[name]) for name in devices_first])
    least = f" (at least {spec.sizes[0]})" if spec.sizes[0] < spec.replicas else ""
    return f"The job asks for {plural(spec.replicas, 'pod')}{least}{f' of {each}' if each else ''}"


def _describe_nodes(fit: JobFit) -> str:
    counts = f"{fit.fitting} of {fit.nodes} nodes fit"
    if fit.places != fit.fitting:
        counts += f", with room for {plural(fit.places, 'pod')}"
    misfits = [f"{count} {misfit.value[count > 1]}" for misfit in Misfit if (count := fit.misfits[misfit])]
    return f"{counts}: {', '.join(misfits)}" if misfits else counts


def _details(observed: ObservedState, fit: JobFit) -> str:
    def commonest(misfit: Misfit) -> list[str]:
        return [cause for cause, _ in fit.causes[misfit].most_common(_MAX_CAUSES_NAMED)]

    details = [
        f" The {what} nodes lack {_joined([units.describe_resource(name) for name in commonest(misfit)])}."
        for misfit, what in ((Misfit.FULL, "full"), (Misfit.TOO_SMALL, "small"))
        if fit.misfits[misfit]
    ]
    sidecar = observed.settings.sidecar_requests
    for name in requests_of(observed.job.spec.template["spec"], sidecar) - fit.largest:
        if fit.misfits[Misfit.TOO_SMALL]:
            added = f", and rtj's sidecar takes {units.describe_amount(name, sidecar[name])}" if sidecar[name] else ""
            details.append(f" No node has over {units.describe_amount(name, fit.largest[name])}{added}.")
    if taints := commonest(Misfit.TAINTED):
        details.append(f" It doesn't tolerate {_joined(taints)}.")
    return "".join(details)


def _remedy(fit: JobFit) -> str:
    options = {
        "lower replicas or allow fewer with elasticPolicy": fit.places_ever > 0,
        "ask for less in each pod": fit.misfits[Misfit.TOO_SMALL] > 0 and not fit.places_ever,
        "add a toleration": fit.misfits[Misfit.TAINTED] > 0,
        "widen the selector": fit.misfits[Misfit.UNMATCHED] > 0,
    }
    return f"{_joined(['Add nodes', *(option for option, helps in options.items() if helps)], 'or')}."


def _describe_pods(pods: Sequence[Pod]) -> str:
    return f"Pod {pods[0].name}" if len(pods) == 1 else f"{len(pods)} pods"


def _joined(items: Sequence[str], word: str = "and") -> str:
    return f"{', '.join(items[:-1])} {word} {items[-1]}" if len(items) > 1 else "".join(items)
