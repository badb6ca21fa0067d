"""Pods that fall silent. Silence alone may be the operator's own trouble, so others must confirm a loss."""

import itertools
import math
from collections.abc import Sequence

from rtj.api.status import Action, Cause, IncidentKind, JobStatus
from rtj.cluster.pods import Pod
from rtj.cluster.signals import SignalClass
from rtj.policy import findings
from rtj.policy.decision import Decision
from rtj.policy.fault import Blame, Fault
from rtj.policy.members import Members, first_rank
from rtj.policy.situation import Situation
from trainer_sidecar.protocol.pod import Run

_WITNESSES = 3
_MAX_PROBED = 64
_STALL_SECONDS = 3.0
_STALL_SECONDS_UNPROBED = 30.0  # a node that Kubernetes calls down may only be cut off from the control plane
_UNHEARD_SECONDS = 60.0
_UNCONFIRMED_SECONDS = 120.0


def silent_since(situation: Situation, pod: Pod) -> float | None:
    """Return since when a pod that should be speaking has not been heard."""
    if pod.termination or pod.ip is None:
        return None
    if link := situation.links.get(pod.uid):
        return link.lost_at
    return None if pod.started_at is None else max(pod.started_at, situation.cluster.listening_since)


def witnesses(situation: Situation) -> list[Pod]:
    heard = (pod for pod in situation.oldest_first if situation.is_heard(pod) and not (pod.deleting or pod.termination))
    return list(itertools.islice(heard, _WITNESSES))


def addresses_to_probe(situation: Situation, members: Members) -> tuple[str, ...]:
    member_uids = {pod.uid for pod in members if pod}
    wanted = (pod for pod in situation.pods if not pod.deleting or pod.uid in member_uids)
    silent = sorted(pod.ip for pod in wanted if pod.ip and silent_since(situation, pod) is not None)
    controls = [pod.ip for pod in witnesses(situation) if pod.ip] if silent else []
    return (*controls, *silent)[:_MAX_PROBED]


def lost_members(situation: Situation, decision: Decision, members: Members) -> list[Pod]:
    """While training advances nothing is lost, whatever else is said."""
    unreachable = _unreachable(situation)
    silent = [(pod, since) for pod in members if pod and (since := silent_since(situation, pod)) is not None]
    doubted = [(pod, since) for pod, since in silent if pod.ip in unreachable or _is_down(situation, pod)]
    if not doubted:
        return []
    decision.wake(situation.now + 1)  # steps cause no pass, and neither does their absence
    # Peers that don't confirm it may be able to reach it, or be training on with it behind the same cut.
    patience = _UNCONFIRMED_SECONDS if len({pod.node for pod in members if pod}) > 1 else 0.0
    stalls_needed = [
        (pod, _STALL_SECONDS if pod.ip in unreachable else _STALL_SECONDS_UNPROBED)
        for pod, since in doubted
        if (pod.ip in unreachable or situation.now >= since + patience) and not _may_be_paused(situation, pod, since)
    ]
    runs = (situation.run(pod, decision.status.attempt) for pod in members if pod and situation.is_heard(pod))
    stall = min((_quiet_seconds(situation, run) for run in runs if run and run.alive), default=math.inf)
    return [pod for pod, needed in stalls_needed if stall >= needed]


def given_up(situation: Situation, status: JobStatus, members: Members) -> set[str]:
    """Return the uids of the pods that are not training, and that no attempt should wait for."""
    member_uids = {pod.uid for pod in members if pod}
    unreachable = _unreachable(situation)
    # A pod that can't get orders is of no use, unless all that it has left is the rest of its command.
    others_are_heard = bool(witnesses(situation)) and not status.finished
    uids = set()
    for pod in situation.pods:
        if pod.uid in member_uids or pod.termination or situation.is_heard(pod):
            continue
        since = silent_since(situation, pod)
        unheard = since is not None and others_are_heard and situation.now >= since + _UNHEARD_SECONDS
        if unheard or (since is not None and pod.ip in unreachable) or _is_down(situation, pod):
            uids.add(pod.uid)
    return uids


def fault_of_loss(situation: Situation, status: JobStatus, lost: Sequence[Pod], proof: str | None = None) -> Fault:
    pod, nodes = lost[0], {pod.node for pod in lost}
    if proof is None:
        unreachable = pod.ip in _unreachable(situation)
        proof = "its peers can't reach it" if unreachable else "Kubernetes has lost touch with it too"
    others = f" So were {len(nodes) - 1} more node(s)." if len(nodes) > 1 else ""
    message = f"Node {pod.node} was lost: pod {pod.name} fell silent, and {proof}.{others}"
    rank = first_rank(situation, pod.node_rank, status.attempt)
    blame = Blame.NONE if others else Blame.SUSPECTED  # many at once is no fault of any one
    return Fault(
        IncidentKind.NODE_LOST, message, Action.REPLACE, rank, pod.node, cause=Cause.NODE, blame=blame, external=True
    )


def _unreachable(situation: Situation) -> frozenset[str]:
    """A witness that can't reach the other witnesses either may be behind a firewall, and proves nothing."""
    heard = witnesses(situation)
    verdicts = [frozenset(situation.links[pod.uid].report.unreachable) for pod in heard]
    verdicts = [verdict for verdict in verdicts if verdict.isdisjoint(pod.ip for pod in heard)]
    return frozenset.intersection(*verdicts) if verdicts else frozenset()


def _may_be_paused(situation: Situation, pod: Pod, since: float) -> bool:
    return any(situation.now < since + each.seconds for each in findings.about(situation, pod, SignalClass.PAUSE))


def _is_down(situation: Situation, pod: Pod) -> bool:
    """Sidecars get some time to find a new operator: a node's kubelet may be down while its pods train on."""
    has_had_time = situation.now >= situation.cluster.listening_since + _STALL_SECONDS_UNPROBED
    return has_had_time and any(
        finding.meaning is SignalClass.DOWN for finding in findings.on_node(situation, pod.node)
    )


def _quiet_seconds(situation: Situation, run: Run) -> float:
    if run.pulse:
        return run.pulse.quiet_seconds
    return situation.now - run.progress.latest.time if run.progress and run.progress.latest else math.inf
