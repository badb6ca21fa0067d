"""What the signs on nodes and pods mean for one job."""

from collections.abc import Sequence
from dataclasses import replace

from rtj.api.model import Json
from rtj.api.status import MAX_DOOMED_NODES, DoomedNode, JobStatus
from rtj.cluster.nodes import repels
from rtj.cluster.pods import Pod
from rtj.cluster.signals import ClassifiedSignal, NodeSignal, SignalClass, SignalKind
from rtj.policy.situation import Situation

UNFIT = (SignalClass.DEADLINE, SignalClass.UNHEALTHY)

_SMALLEST_WAVE = 3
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


def describe(pod: Pod, finding: ClassifiedSignal) -> str:
    signal = finding.signal
    sentence = _SENTENCES[signal.kind].format(
        node=pod.node, pod=pod.name, key=signal.key, value=signal.value, text=signal.text
    )
    return sentence.removesuffix(" ()")


def name_of(signal: NodeSignal) -> str:
    return f"{signal.key}={signal.value}" if signal.value else signal.key


def on_node(situation: Situation, node: str | None) -> list[ClassifiedSignal]:
    """A fault that most nodes are said to have is more likely their monitor's, and leaves nowhere to move to."""
    cluster, findings = situation.cluster, []
    for finding in cluster.findings.get(node or "", ()):
        signal = finding.signal
        if signal.kind is SignalKind.ALLOCATABLE and signal.key not in situation.job.spec.devices:
            continue
        is_wave = cluster.unhealthy_counts[signal.key] >= max(_SMALLEST_WAVE, cluster.node_count // 2 + 1)
        doubted = (is_wave or situation.job.spec.is_pinned) and finding.meaning is SignalClass.UNHEALTHY
        findings.append(replace(finding, meaning=SignalClass.ADVICE) if doubted else finding)
    return findings


def from_cloud(situation: Situation, pod: Pod) -> Sequence[ClassifiedSignal]:
    """These are the pod's own word, so they count for its job alone."""
    report = situation.report(pod)
    if not (report and report.cloud_notices):
        return ()
    signals = (NodeSignal(SignalKind.CLOUD, each.key, each.value[:100]) for each in report.cloud_notices)
    return situation.settings.signals.read(signals)


def on_pod(situation: Situation, pod: Pod) -> Sequence[ClassifiedSignal]:
    return situation.settings.signals.read(pod.signals)


def about(situation: Situation, pod: Pod, *meanings: SignalClass) -> list[ClassifiedSignal]:
    if pod.uid not in situation.marked:
        return []
    findings = (*on_node(situation, pod.node), *from_cloud(situation, pod), *on_pod(situation, pod))
    return [finding for finding in findings if finding.meaning in meanings]


def remember_doomed_nodes(situation: Situation, status: JobStatus) -> None:
    """A cloud's notice leaves no mark on the node, and goes with the pod that fetched it."""
    doomed = {each.node: each for each in status.doomed_nodes if situation.now < each.until}
    for pod in situation.marked.values():
        for finding in from_cloud(situation, pod):
            if pod.node and finding.meaning in UNFIT and len(doomed) < MAX_DOOMED_NODES:
                until = situation.now + finding.seconds + _SECONDS_TO_GO_DOWN
                doomed.setdefault(pod.node, DoomedNode(node=pod.node, until=until))
    status.doomed_nodes = list(doomed.values())


def unfit_nodes(situation: Situation, status: JobStatus) -> dict[str, str]:
    """Return the nodes that are doomed or sick, and that the scheduler would still give to this job, with the sign."""
    nodes = {each.node: "the cloud's notice" for each in status.doomed_nodes}
    pod_spec = situation.job.spec.template["spec"]
    for node in situation.cluster.findings:
        findings = on_node(situation, node)
        unfit = [finding.signal for finding in findings if finding.meaning in (*UNFIT, SignalClass.DOWN)]
        if unfit and not any(_repels(finding.signal, pod_spec) for finding in findings):
            nodes[node] = name_of(unfit[0])
    return nodes


def _repels(signal: NodeSignal, pod_spec: Json) -> bool:
    return signal.value.startswith("0 ") if signal.kind is SignalKind.ALLOCATABLE else repels(signal, pod_spec)
