"""Whether a job lacks pods, and since when it has made no headway.

How many of a job's pods the nodes have room for, and what is wrong with the other nodes.

Why a job's pods can't start, in numbers and with what to do.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from rtj.api import units
from rtj.api.model import Json
from rtj.api.spec import KUEUE_GATE, KUEUE_QUEUE_LABEL
from rtj.api.status import JobStatus
from rtj.api.units import ONE, Amounts
from rtj.cluster.nodes import ClusterCapacity, NodeCapacity, is_untolerated_taint, requests_of, template_admits_node
from rtj.cluster.pods import PendingStage, Pod, shortened
from rtj.cluster.signals import CORDON_TAINT
from rtj.policy import kueue
from rtj.policy.observed_state import Members, ObservedState
from rtj.policy.pods import nodes_to_avoid


@dataclass(frozen=True)
class Shortage:
    needed: int  # the pods that would let the job start, move or grow
    pods: list[Pod]  # those that it has, spares too
    unstarted: list[Pod]
    since: float


def shortage_of(observed: ObservedState, status: JobStatus, roster: Members) -> Shortage | None:
    """A missing spare is none, and neither is a pod that runs a long preamble."""
    spec, pods = observed.job.spec, [pod for pod in roster if pod]
    unstarted = [pod for pod in pods if pod.started_at is None and not observed.report(pod)]
    started = len(pods) - len(unstarted)
    needed = len(roster) if status.finished else next_size(observed, status, started)
    if started >= needed:
        return None
    moments = [each.last_transition_time for each in status.conditions if each.type == status.phase]
    for pod in pods:
        if pod.node_rank < spec.replicas:
            moments += filter(None, (pod.created_at, pod.scheduled_at, pod.started_at))
    return Shortage(needed, pods, unstarted, max(moments, default=observed.now))


def next_size(observed: ObservedState, status: JobStatus, started: int) -> int:
    sizes = observed.job.spec.sizes
    if status.live is None:
        return sizes[0]
    return next((size for size in sizes if size > started and size >= status.live.size), sizes[-1])


_OWN_TAINTS = "node.kubernetes.io/"  # Kubernetes sets these, and takes them off again


class Misfit(Enum):
    """Each value is what is said of one node, and of several."""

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
    nodes: int = 0
    fitting: int = 0
    places: int = 0  # for that many pods now, the job's own included
    places_ever: int = 0  # if all other pods left, and all that is passing had passed
    misfits: Counter[Misfit] = field(default_factory=Counter)
    causes: defaultdict[Misfit, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # resources, taints
    largest: Amounts = field(default_factory=Amounts)  # the most that any matching node has of each resource


def measure_fit(
    nodes: Iterable[NodeCapacity],
    pod_spec: Json,
    requests: Amounts,
    own: Mapping[str, int],
    avoided: Mapping[str, str],
    troubled: Iterable[str],
) -> JobFit:
    """`own` counts the job's placed pods by node. The taints of `troubled` nodes are signs, which come and go."""
    room, requests, troubled = JobFit(), requests + Amounts(pods=ONE), set(troubled)
    for node in nodes:
        free = node.allocatable - node.used
        misfit, causes = _misfit(node, pod_spec, requests, free, avoided)
        places = own.get(node.name, 0) + (0 if misfit else _places(free, requests))
        room.nodes += 1
        room.fitting += places > 0
        room.places += places
        if misfit and not places:
            room.misfits[misfit] += 1
            room.causes[misfit].update(causes)
        if misfit is not Misfit.UNMATCHED:
            room.largest |= node.allocatable
        is_passing = misfit is not Misfit.UNMATCHED and (misfit is not Misfit.TAINTED or node.name in troubled)
        room.places_ever += max(places, _places(node.allocatable, requests) if is_passing else 0)
    return room


def _misfit(
    node: NodeCapacity, pod_spec: Json, requests: Amounts, free: Amounts, avoided: Mapping[str, str]
) -> tuple[Misfit | None, list[str]]:
    if not template_admits_node(pod_spec, node.name, node.labels):
        return Misfit.UNMATCHED, []
    if lacking := requests - node.allocatable:
        return Misfit.TOO_SMALL, list(lacking)
    taints = [taint.key for taint in node.taints if is_untolerated_taint(taint, pod_spec)]
    if foreign := [key for key in taints if not key.startswith(_OWN_TAINTS)]:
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


NEVER_FITS, CLUSTER_BUSY = "NeverFits", "ClusterBusy"

_CLAIM = re.compile(r"(?i)persistentvolumeclaim|resourceclaim")
_REFUSED_POD = re.compile(r'^pods "[^"]*" is forbidden: ')
_NAMED = 3
_FIX_TEMPLATE = "suspend the job and correct its template"


@dataclass(frozen=True)
class WaitingReason:
    name: str
    message: str


def find_reason(
    observed: ObservedState, status: JobStatus, shortage: Shortage, survey: ClusterCapacity
) -> WaitingReason | None:
    """Return None while enough pods are merely slow, as in a long pull."""
    stuck = [pod for pod in shortage.unstarted if _is_stuck(pod, survey)]
    if len(shortage.pods) - len(stuck) >= shortage.needed:
        return None
    at = {
        stage: [pod for pod in stuck if pod.pending_reason and pod.pending_reason.stage is stage]
        for stage in PendingStage
    }
    # What a user has to mend comes before what may pass.
    if reason := _of_placed_pods(at[PendingStage.IMAGE], at[PendingStage.CONTAINER], stuck, survey):
        return reason
    if len(shortage.pods) < shortage.needed and (reason := _of_missing_pods(observed, status, shortage)):
        return reason
    if at[PendingStage.GATE]:
        return _of_gates(observed, status, at[PendingStage.GATE])
    if at[PendingStage.SCHEDULER]:
        return _of_scheduler(observed, status, shortage, at[PendingStage.SCHEDULER], survey)
    if not stuck:
        return None
    scheduler = observed.job.spec.template["spec"].get("schedulerName") or "the scheduler"
    queue = ", and that the job's PodGroup is admitted: kubectl describe podgroups" if observed.job.spec.gang else ""
    return WaitingReason("NoScheduler", f"{_pods(stuck)} had no answer from {scheduler}. Check that it runs{queue}.")


def fit_of(observed: ObservedState, status: JobStatus, pods: Sequence[Pod], survey: ClusterCapacity) -> JobFit:
    pod_spec = observed.job.spec.template["spec"]
    return measure_fit(
        survey.nodes or (),
        pod_spec,
        requests_of(pod_spec, observed.settings.sidecar_requests),
        own=Counter(pod.node for pod in pods if pod.node),
        avoided=nodes_to_avoid(observed, status, set()),
        troubled=observed.cluster.node_signals,
    )


def explain_poor_fit(observed: ObservedState, room: JobFit, needed: int) -> tuple[WaitingReason, str]:
    """Return why fewer pods fit than are needed, and the remedy."""
    counts, details = describe_fit(observed, room), _details(observed, room)
    if room.places_ever < needed:
        outlook = f"It can never fit these nodes, which could hold {room.places_ever} of its pods."
        return WaitingReason(NEVER_FITS, f"{counts} {outlook}{details}"), _remedy(room)
    outlook = f"The cluster is busy now: {needed - room.places} more pod(s) must fit."
    smaller = "" if observed.job.spec.elastic_policy else ", or allow fewer pods with elasticPolicy"
    return WaitingReason(CLUSTER_BUSY, f"{counts} {outlook}{details}"), f"Wait, or free nodes{smaller}."


def describe_fit(observed: ObservedState, room: JobFit) -> str:
    return f"{_asks(observed)}; {_count_nodes(room)}."


def has_autoscaler(observed: ObservedState, survey: ClusterCapacity) -> bool:
    return survey.has_autoscaler if observed.settings.autoscaler is None else observed.settings.autoscaler


def _is_stuck(pod: Pod, survey: ClusterCapacity) -> bool:
    if pod.pending_reason:
        return pod.pending_reason.stage is not PendingStage.PREEMPTING
    return pod.node is None or (pod.ip is None and pod.uid in survey.setup_errors)


def _of_placed_pods(
    without_image: Sequence[Pod], without_container: Sequence[Pod], stuck: Sequence[Pod], survey: ClusterCapacity
) -> WaitingReason | None:
    if without_image and (pending_reason := without_image[0].pending_reason):
        message = f"{_pods(without_image)} can't pull the image {pending_reason.subject}: {pending_reason.text}."
        return WaitingReason("ImagePullFailed", f"{message} Push it, add imagePullSecrets, or {_FIX_TEMPLATE}.")
    if without_container and (pending_reason := without_container[0].pending_reason):
        message = (
            f"{_pods(without_container)} can't start the container {pending_reason.subject}: {pending_reason.text}."
        )
        return WaitingReason("ContainerNotStarted", f"{message} Make what it lacks, or {_FIX_TEMPLATE}.")
    if unprepared := [pod for pod in stuck if pod.node and pod.uid in survey.setup_errors]:
        first = unprepared[0]
        message = f"{_pods(unprepared)} can't be set up. {first.node} says: {survey.setup_errors[first.uid]}."
        return WaitingReason(
            "PodSetupFailed", f"{message} Check that each volume exists and can be mounted on many nodes."
        )
    return None


def _of_missing_pods(observed: ObservedState, status: JobStatus, shortage: Shortage) -> WaitingReason | None:
    has = f"The job has {len(shortage.pods)} of the {shortage.needed} pods that it needs"
    if observed.create_error:
        answer = shortened(_REFUSED_POD.sub("", observed.create_error))
        if "quota" in answer:
            advice = "Raise the namespace's ResourceQuota, free some of it, or ask for less."
            return WaitingReason("QuotaExceeded", f"{has}, and the API server refuses more: {answer}. {advice}")
        return WaitingReason("PodsRefused", f"{has}, and more are refused: {answer}. Mend that, or {_FIX_TEMPLATE}.")
    if kueue.free_places(observed, status) == 0:
        old = [pod for pod in observed.pods if pod not in shortage.pods and not pod.all_ended]
        if silent := [pod for pod in old if pod.node and not observed.is_connected(pod)]:
            message = f"{has}. Kueue takes no replacement while pod {silent[0].name} may still run on {silent[0].node}."
            return WaitingReason("QueueHoldsPod", f"{message} If that node is gone for good, delete it.")
    return None


def _of_gates(observed: ObservedState, status: JobStatus, gated: Sequence[Pod]) -> WaitingReason:
    gates, group = gated[0].pending_reason.subject if gated[0].pending_reason else "", status.scheduling.queue_group
    if KUEUE_GATE not in gates:
        return WaitingReason("SchedulingGated", f"{_pods(gated)} can't be placed until the gate {gates} is removed.")
    queue = f"The queue {group.labels[KUEUE_QUEUE_LABEL]}" if group else "Kueue"
    workload = f"workload {group.name}" if group else "workloads"
    message = f"{_asks(observed)}. {queue} has not admitted them. See why with: kubectl describe {workload}"
    return WaitingReason("NotAdmitted", message)


def _of_scheduler(
    observed: ObservedState, status: JobStatus, shortage: Shortage, refused: Sequence[Pod], survey: ClusterCapacity
) -> WaitingReason:
    verdict = refused[0].pending_reason.text if refused[0].pending_reason else ""
    if _CLAIM.search(verdict):
        message = f"{_pods(refused)} can't be placed for a claim: {verdict}."
        return WaitingReason("ClaimNotReady", f"{message} Create it, see that it is bound, or {_FIX_TEMPLATE}.")
    room = fit_of(observed, status, shortage.pods, survey)
    hope = " An autoscaler may yet add nodes." if has_autoscaler(observed, survey) else ""
    if survey.nodes is None or room.places >= shortage.needed:
        message = f"{_asks(observed)}, and {len(refused)} can't be placed. The scheduler says: {verdict}."
        return WaitingReason("Unschedulable", f"{message}{hope} Check their affinities, ports, volumes and queue.")
    reason, remedy = explain_poor_fit(observed, room, shortage.needed)
    return WaitingReason(reason.name, f"{reason.message}{hope} {remedy}")


def _asks(observed: ObservedState) -> str:
    spec = observed.job.spec
    requests = requests_of(spec.template["spec"])
    devices_first = sorted(requests, key=lambda name: ("/" not in name, name != "cpu", name))
    each = _joined([units.describe_amount(name, requests[name]) for name in devices_first])
    least = f" (at least {spec.sizes[0]})" if spec.sizes[0] < spec.replicas else ""
    return f"The job asks for {spec.replicas} pod{'s' * (spec.replicas > 1)}{least}{f' of {each}' if each else ''}"


def _count_nodes(room: JobFit) -> str:
    fit = f"{room.fitting} of {room.nodes} nodes fit"
    if room.places != room.fitting:
        fit += f", with room for {room.places} pods"
    misfits = [f"{count} {misfit.value[count > 1]}" for misfit in Misfit if (count := room.misfits[misfit])]
    return f"{fit}: {', '.join(misfits)}" if misfits else fit


def _details(observed: ObservedState, room: JobFit) -> str:
    def commonest(misfit: Misfit) -> list[str]:
        return [cause for cause, _ in room.causes[misfit].most_common(_NAMED)]

    details = [
        f" The {what} nodes lack {_joined([units.describe_resource(name) for name in commonest(misfit)])}."
        for misfit, what in ((Misfit.FULL, "full"), (Misfit.TOO_SMALL, "small"))
        if room.misfits[misfit]
    ]
    sidecar = observed.settings.sidecar_requests
    for name in requests_of(observed.job.spec.template["spec"], sidecar) - room.largest:
        if room.misfits[Misfit.TOO_SMALL]:
            added = f", and rtj's sidecar takes {units.describe_amount(name, sidecar[name])}" if sidecar[name] else ""
            details.append(f" No node has over {units.describe_amount(name, room.largest[name])}{added}.")
    if taints := commonest(Misfit.TAINTED):
        details.append(f" It doesn't tolerate {_joined(taints)}.")
    return "".join(details)


def _remedy(room: JobFit) -> str:
    options = {
        "lower replicas or allow fewer with elasticPolicy": room.places_ever > 0,
        "ask for less in each pod": room.misfits[Misfit.TOO_SMALL] > 0 and not room.places_ever,
        "add a toleration": room.misfits[Misfit.TAINTED] > 0,
        "widen the selector": room.misfits[Misfit.UNMATCHED] > 0,
    }
    return f"{_joined(['Add nodes', *(option for option, helps in options.items() if helps)], 'or')}."


def _pods(pods: Sequence[Pod]) -> str:
    return f"Pod {pods[0].name}" if len(pods) == 1 else f"{len(pods)} pods"


def _joined(items: Sequence[str], word: str = "and") -> str:
    return f"{', '.join(items[:-1])} {word} {items[-1]}" if len(items) > 1 else "".join(items)
