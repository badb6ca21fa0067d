"""Preemption notices and unhealthy nodes: which members have to move, and how long they may train on meanwhile.

`rtj.cluster.signals` classifies taints, conditions, labels and cloud notices by the table `signals.yaml`, which is the
place to add a node signal. This module decides what those signals mean for one job. Every reason for a member to leave
its node, including the deletion of its pod, is combined into one `Notice` with the shortest deadline.

Under a notice the ranks train on for a short handover, while a replacement warms up. `stopping.plan_stop` then stops
them. A node signal that only warns leads to a save.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rtj.api.model import Json
from rtj.api.policy_state import NoticedNode
from rtj.api.status import MAX_NOTICED_NODES, Action, Cause, IncidentKind, JobStatus
from rtj.cluster.nodes import is_untolerated_taint
from rtj.cluster.pods import Pod
from rtj.cluster.signals import SHORTEST_NOTICE_SECONDS, ClassifiedSignal, NodeSignal, SignalClass, SignalKind
from rtj.policy import checkpoints
from rtj.policy.decision import Blame, Decision, Fault
from rtj.policy.observed_state import Members, ObservedState, first_rank

UNFIT = (SignalClass.DEADLINE, SignalClass.UNHEALTHY)  # the classes of signal for which a pod has to move

_MIN_WIDESPREAD_NODES = 3
_SECONDS_TO_GO_DOWN = 60.0  # until Kubernetes itself sees that a node is gone
_SENTENCES = {
    SignalKind.TAINT: "Node {node} of pod {pod} was tainted {key}",
    SignalKind.LABEL: "Node {node} of pod {pod} was labelled {key}={value}",
    SignalKind.CONDITION: "Node {node} of pod {pod} has the condition {key}={value} ({text})",
    SignalKind.ALLOCATABLE: "Node {node} of pod {pod} has {value} {key} allocatable",
    SignalKind.EVENT: "Node {node} of pod {pod} had the event {text}",
    SignalKind.CLOUD: "Node {node} of pod {pod} got the cloud's notice {key}: {value}",
    SignalKind.POD_CONDITION: "Pod {pod} is a {key} ({value})",
    SignalKind.POD_REASON: "Pod {pod} was ended ({key})",
}

_MARGIN_SECONDS = 2.0
_SHARE_FOR_AN_UNMEASURED_SAVE = 0.75
_MOVING = "Asking for a save, and moving once a replacement is warm."
_STAYING = "The job stays while a move might lose steps, as it would without a save. `rtj restart` moves it."


def describe_signal(pod: Pod, classified: ClassifiedSignal) -> str:
    signal = classified.signal
    sentence = _SENTENCES[signal.kind].format(
        node=pod.node, pod=pod.name, key=signal.key, value=signal.value, text=signal.text
    )
    return sentence.removesuffix(" ()")


def signal_name(signal: NodeSignal) -> str:
    return f"{signal.key}={signal.value}" if signal.value else signal.key


def node_signals(observed: ObservedState, node: str | None) -> list[ClassifiedSignal]:
    """Return the node's signals as they apply to this job.

    An Unhealthy signal is lowered to Advice if the job can't leave the node, or if most nodes have it. Their monitor is
    then the likelier cause, and there would be nowhere to move to.
    """
    cluster, signals = observed.cluster, []
    for classified in cluster.node_signals.get(node or "", ()):
        signal = classified.signal
        if signal.kind is SignalKind.ALLOCATABLE and signal.key not in observed.job.spec.devices:
            continue
        is_widespread = cluster.unhealthy_counts[signal.key] >= max(_MIN_WIDESPREAD_NODES, cluster.node_count // 2 + 1)
        is_only_advice = (
            is_widespread or observed.job.spec.has_node_name
        ) and classified.meaning is SignalClass.UNHEALTHY
        signals.append(replace(classified, meaning=SignalClass.ADVICE) if is_only_advice else classified)
    return signals


def _cloud_signals(observed: ObservedState, pod: Pod) -> Sequence[ClassifiedSignal]:
    """Return the cloud notices that the pod has reported. A pod could forge them, so they count for its job alone."""
    report = observed.report(pod)
    if not (report and report.cloud_notices):
        return ()
    signals = (NodeSignal(SignalKind.CLOUD, each.key, each.value[:100]) for each in report.cloud_notices)
    return observed.settings.signals.classify(signals)


def pod_signals(observed: ObservedState, pod: Pod) -> Sequence[ClassifiedSignal]:
    return observed.settings.signals.classify(pod.signals)


def signals_about(observed: ObservedState, pod: Pod, *meanings: SignalClass) -> list[ClassifiedSignal]:
    """Return the signals of the given classes on the pod, on its node and from its cloud."""
    if pod.uid not in observed.pods_with_signals:
        return []
    signals = (*node_signals(observed, pod.node), *_cloud_signals(observed, pod), *pod_signals(observed, pod))
    return [classified for classified in signals if classified.meaning in meanings]


def record_cloud_notices(observed: ObservedState, status: JobStatus) -> None:
    """Store which nodes have had a cloud notice. Such a notice is known only to the pod that fetched it."""
    noticed = {each.node: each for each in status.noticed_nodes if observed.now < each.until}
    for pod in observed.pods_with_signals.values():
        for classified in _cloud_signals(observed, pod):
            if pod.node and classified.meaning in UNFIT and len(noticed) < MAX_NOTICED_NODES:
                until = observed.now + classified.seconds + _SECONDS_TO_GO_DOWN
                noticed.setdefault(pod.node, NoticedNode(node=pod.node, until=until))
    status.noticed_nodes = list(noticed.values())


def unfit_nodes(observed: ObservedState, status: JobStatus) -> dict[str, str]:
    """Return the nodes that are going away or unhealthy but that the scheduler would still use, with the signal."""
    nodes = {each.node: "the cloud's notice" for each in status.noticed_nodes}
    pod_spec = observed.job.spec.template["spec"]
    for node in observed.cluster.node_signals:
        signals = node_signals(observed, node)
        unfit = [classified.signal for classified in signals if classified.meaning in (*UNFIT, SignalClass.DOWN)]
        if unfit and not any(_keeps_pods_off(classified.signal, pod_spec) for classified in signals):
            nodes[node] = signal_name(unfit[0])
    return nodes


def _keeps_pods_off(signal: NodeSignal, pod_spec: Json) -> bool:
    if signal.kind is SignalKind.ALLOCATABLE:
        return signal.value.startswith("0 ")
    return is_untolerated_taint(signal, pod_spec)


@dataclass(frozen=True)
class Notice:
    """Why a member has to leave its node, and how soon."""

    pod: Pod
    description: str
    seconds: float  # infinite on a node that is only unhealthy
    unhealthy: bool = False


def _notice_for(observed: ObservedState, pod: Pod, since: float) -> Notice | None:
    """Return the pod's notice, if it has one. Its `seconds` count from the time `since`."""
    found = []
    for classified in signals_about(observed, pod, *UNFIT):
        unhealthy = classified.meaning is SignalClass.UNHEALTHY
        # Once the pod is being deleted, its grace period says how long it has.
        unhurried = unhealthy or (pod.deleting and classified.signal.kind is SignalKind.POD_CONDITION)
        found.append(
            Notice(pod, describe_signal(pod, classified), math.inf if unhurried else classified.seconds, unhealthy)
        )
    report = observed.report(pod)
    if pod.kill_time is not None:
        found.append(Notice(pod, f"Pod {pod.name} was deleted", pod.kill_time - since))
    elif report and report.leaving:
        found.append(Notice(pod, f"Pod {pod.name} was signalled to end", SHORTEST_NOTICE_SECONDS))
    if not found:
        return None
    first = max(found, key=lambda notice: notice.unhealthy)
    return Notice(pod, first.description, min(notice.seconds for notice in found), first.unhealthy)


def notices_of(observed: ObservedState, status: JobStatus, members: Members) -> list[Notice]:
    """Return the members' notices, the most urgent first."""
    since = (status.current.notice_time if status.current else None) or observed.now
    pods = (pod for pod in members if pod and pod.uid in observed.may_have_notice)
    notices = [notice for pod in pods if (notice := _notice_for(observed, pod, since))]
    return sorted(notices, key=lambda notice: notice.seconds)


def with_deadline(notices: Sequence[Notice]) -> list[Notice]:
    return [notice for notice in notices if notice.seconds < math.inf]


def update_notice_time(observed: ObservedState, decision: Decision, notices: Sequence[Notice]) -> None:
    """Record when a member first came under a notice with a deadline, and emit PreemptionNotice then."""
    status, live = decision.status, decision.status.live
    assert live
    if not with_deadline(notices):
        live.notice_time = None
    elif live.notice_time is None:
        live.notice_time = observed.now
        remedy = "A spare takes its place" if status.spares else "Starting a replacement"
        decision.warn("PreemptionNotice", f"{notices[0].description}. {remedy}.")


def start_notice_timer(status: JobStatus, notices: Sequence[Notice], now: float) -> None:
    """Record the time of a notice that is first seen when the ranks are already stopping. It gets no event."""
    if status.live and with_deadline(notices):
        status.live.notice_time = status.live.notice_time or now


def fault_of_notice(observed: ObservedState, status: JobStatus, notice: Notice) -> Fault:
    kind, cause = (
        (IncidentKind.NODE_UNHEALTHY, Cause.NODE) if notice.unhealthy else (IncidentKind.PREEMPTION, Cause.PREEMPTION)
    )
    rank = first_rank(observed, notice.pod.node_rank, status.attempt)
    blame = Blame.SUSPECTED if notice.unhealthy else Blame.NONE
    return Fault(
        kind, f"{notice.description}.", Action.REPLACE, rank, notice.pod.node, cause=cause, blame=blame, external=True
    )


def warning_signals(observed: ObservedState, members: Members) -> list[tuple[Pod, ClassifiedSignal]]:
    """Return the members' signals that say a node may not last, but set no deadline."""
    meanings = (SignalClass.ADVICE, SignalClass.UNHEALTHY)
    return [(pod, each) for pod in members if pod for each in signals_about(observed, pod, *meanings)]


def request_save_on_warning(
    observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]
) -> None:
    """Ask for one save when a new warning signal appears, unless a stop is coming, which saves anyway."""
    live = decision.status.live
    assert live
    signals = warning_signals(observed, members)
    if len(signals) > live.warning_signals and not with_deadline(notices):
        live.advised_saves += 1
        pod, classified = max(signals, key=lambda item: item[1].meaning is SignalClass.UNHEALTHY)
        what = describe_signal(pod, classified)
        if classified.meaning is SignalClass.UNHEALTHY:
            plan = _MOVING if checkpoints.can_move(observed, decision.status) else _STAYING
            decision.warn("NodeSick", f"{what}. {plan}")
        else:
            decision.emit("SaveAdvised", f"{what}. Asking for a save, and training on.")
    live.warning_signals = len(signals)


def seconds_to_stop(observed: ObservedState, status: JobStatus) -> float | None:
    """Return twice the time of a step and a save, if both have been measured."""
    costs = [
        progress.step_seconds + progress.save_seconds
        for progress in observed.progresses(status.attempt)
        if progress.step_seconds is not None and progress.save_seconds is not None
    ]
    return 2 * max(costs) if costs else None


def handover_seconds(observed: ObservedState, status: JobStatus, notices: Sequence[Notice]) -> float:
    """Return how long to train on under notices with a deadline, while replacements warm up.

    It is capped well below the shortest notice, since a taint does not say how much of its notice has already passed.
    """
    seconds = min(notice.seconds for notice in notices)
    needed = seconds_to_stop(observed, status) or seconds * _SHARE_FOR_AN_UNMEASURED_SAVE
    return max(0.0, min(observed.settings.handover_seconds, seconds - needed - _MARGIN_SECONDS))
