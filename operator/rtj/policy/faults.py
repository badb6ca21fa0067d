"""Which rank, pod or node is to blame when an attempt fails.

One failure takes many ranks with it, since their collectives fail. `check_for_fault` goes from the strongest evidence
to the weakest: a missing pod, a pod that has ended, a lost node, and then the failed ranks. Among those,
`errorPatterns.yaml` tells a culprit from a victim. If only victims have reported, the fault is not `certain`, and the
attempt waits a little for a better explanation.

A silent pod alone is not a lost node, since the trouble may be the operator's own. The loss must be confirmed by other
pods, whose sidecars probe the silent one, or by Kubernetes, and training must have stalled.
"""

import itertools
import math
import signal
from collections.abc import Sequence
from dataclasses import replace

from rtj.api.status import Action, Cause, IncidentKind, JobStatus
from rtj.cluster.error_patterns import ErrorPattern, FailureRole
from rtj.cluster.pods import Pod
from rtj.cluster.signals import SignalClass
from rtj.policy import preemption
from rtj.policy.decision import Blame, Decision, Fault, with_tail
from rtj.policy.observed_state import Members, ObservedState, first_rank
from rtj.policy.preemption import Notice, fault_of_notice, with_deadline
from rtj.text import plural
from trainer_sidecar.protocol.launching import NO_PYTHON
from trainer_sidecar.protocol.pod import TERMINATED_EXIT_CODE, AttemptReport, RankFailure

_OOM_REASON = "OOMKilled"
_FRESH_SILENCE_SECONDS = 10.0  # by then the probes have confirmed or refuted a loss

_PROBING_PEERS = 3
_MAX_PROBED = 64
_STALL_SECONDS = 3.0
_STALL_SECONDS_UNPROBED = 30.0  # a node that Kubernetes calls down may only be cut off from the control plane
_DISCONNECTED_SECONDS = 60.0
_UNCONFIRMED_SECONDS = 120.0


def check_for_fault(
    observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]
) -> Fault | None:
    """Return why the live attempt can't go on, if it can't. Requeue while the loss of a node is unconfirmed."""
    status = decision.status
    notice_of = {notice.pod.uid: notice for notice in notices}
    if None in members:
        return _fault_of_missing_pod(observed, status, members)
    pods = [pod for pod in members if pod]
    for pod in pods:
        report = observed.report(pod)
        if pod.termination or (report and report.gone) or observed.failed_preflight(pod):
            if pod.uid in notice_of:
                return fault_of_notice(observed, status, notice_of[pod.uid])
            return fault_of_pod(observed, status, pod)
    if lost := confirm_lost_members(observed, decision, members):
        if lost[0].uid in notice_of:
            return fault_of_notice(observed, status, notice_of[lost[0].uid])
        return fault_of_lost_node(observed, status, lost)
    return _fault_of_ranks(observed, status, pods, notices)


def fault_of_pod(observed: ObservedState, status: JobStatus, pod: Pod) -> Fault:
    """Return the fault of a pod whose trainer container has ended, or that failed its preflight checks."""
    termination, report = pod.termination, observed.report(pod)
    rank = first_rank(observed, pod.node_rank, status.attempt)
    fault = Fault(IncidentKind.CRASH, "", Action.REPLACE, rank, pod.node)
    if report and observed.failed_preflight(pod):
        message = with_tail(f"Pod {pod.name} failed its preflight checks on {pod.node}.", report.health.message)
        blame = Blame.SUSPECTED if report.health.may_be_transient else Blame.PROVEN
        return replace(fault, kind=IncidentKind.NODE_UNHEALTHY, message=message, cause=Cause.NODE, blame=blame)
    if termination is None and not observed.is_connected(pod):
        return replace(fault_of_lost_node(observed, status, [pod], "its trainer has ended"), certain=False)
    if termination is None:  # the sidecar reports this before the kubelet does
        message = f"The trainer container of pod {pod.name} ended."
        return replace(fault, message=message, cause=Cause.UNKNOWN, certain=False)
    if was_rejected(observed, pod):
        message = with_tail(
            f"The kubelet of {pod.node} ended pod {pod.name} ({termination.reason}).", termination.message
        )
        kind = IncidentKind.NODE_UNHEALTHY
        return replace(fault, kind=kind, message=message, cause=Cause.NODE, blame=Blame.SUSPECTED, external=True)
    if (taken := was_preempted(observed, pod)) or termination.exit_code == TERMINATED_EXIT_CODE:
        message = with_tail(f"Pod {pod.name} was ended ({termination.reason}).", termination.message)
        return replace(fault, kind=IncidentKind.PREEMPTION, message=message, cause=Cause.PREEMPTION, external=taken)
    headline = f"Pod {pod.name} on {pod.node} {_how_it_ended(termination.exit_code or 0)} ({termination.reason})."
    pattern = _classify(observed, termination.exit_code, termination.message, termination.reason == _OOM_REASON)
    # A peer's failure ends ranks, but seldom a whole container, so this pod is the culprit.
    pattern = pattern.model_copy(update={"role": FailureRole.CULPRIT})
    fault = replace(fault, exit_code=termination.exit_code, log_tail=termination.message)
    return _with_pattern(observed, fault, headline, pattern)


def fault_of_failure(observed: ObservedState, pod: Pod, failure: RankFailure) -> Fault:
    """Return the fault of one failed rank, going by its exit code and its log alone."""
    pattern = _classify(observed, failure.exit_code, failure.log_tail, failure.out_of_memory)
    return _fault_of_rank(observed, pod, failure, pattern)


def image_problem(pod: Pod) -> str | None:
    """Return what the trainer's image lacks, if that kept the supervisor from starting. No retry would help."""
    message = pod.termination.message if pod.termination else ""
    if (start := message.find(NO_PYTHON)) >= 0:
        return message[start:].strip()
    if pod.termination and pod.termination.reason == "StartError" and 'exec: "/bin/sh"' in message:
        return "rtj: the image has no /bin/sh. It needs that, sleep, and Python 3.10 or newer."
    return None


def was_preempted(observed: ObservedState, pod: Pod) -> bool:
    return pod.deleting or any(
        classified.meaning is SignalClass.DEADLINE for classified in preemption.pod_signals(observed, pod)
    )


def was_rejected(observed: ObservedState, pod: Pod) -> bool:
    """Return whether the kubelet failed the pod without running it."""
    return pod.termination is not None and pod.termination.exit_code is None and not was_preempted(observed, pod)


def _fault_of_missing_pod(observed: ObservedState, status: JobStatus, members: Members) -> Fault:
    rank, others = first_rank(observed, members.index(None), status.attempt), members.count(None) - 1
    message = f"The pod of rank {rank} was deleted" + (f", with {others} more." if others else ".")
    return Fault(IncidentKind.PREEMPTION, message, Action.REPLACE, rank, cause=Cause.PREEMPTION, external=True)


def _fault_of_ranks(
    observed: ObservedState, status: JobStatus, pods: Sequence[Pod], notices: Sequence[Notice]
) -> Fault | None:
    failed = [
        (pod, failure, _classify(observed, failure.exit_code, failure.log_tail, failure.out_of_memory))
        for pod in pods
        if (run := observed.run(pod, status.attempt))
        for failure in run.failures
    ]
    if not failed:
        return None
    pod, failure, pattern = min(failed, key=lambda item: (list(FailureRole).index(item[2].role), item[1].time))
    if own := [notice for notice in notices if notice.pod is pod and pattern.role is not FailureRole.VICTIM]:
        return fault_of_notice(observed, status, own[0])
    silent = [each for each in pods if each is not pod and silent_since(observed, each) is not None]
    if pattern.role is not FailureRole.CULPRIT:
        if notices:  # a culprit elsewhere may yet show that a node which is only unhealthy was not the cause
            return replace(fault_of_notice(observed, status, notices[0]), certain=bool(with_deadline(notices)))
        if silent:
            fault = fault_of_lost_node(observed, status, silent, "its peers lost their connections")
            return replace(fault, certain=False)
    fault = _fault_of_rank(observed, pod, failure, pattern)
    # The error may have been caused by a lost node, in words that no pattern matches.
    losses_of_link = (link.lost_at for each in silent if (link := observed.links.get(each.uid)))
    just_silent = any(lost_at and observed.now < lost_at + _FRESH_SILENCE_SECONDS for lost_at in losses_of_link)
    return replace(fault, certain=fault.certain and not just_silent)


def _fault_of_rank(observed: ObservedState, pod: Pod, failure: RankFailure, pattern: ErrorPattern) -> Fault:
    headline = f"Rank {failure.rank} on {pod.node} {_how_it_ended(failure.exit_code)}"
    headline += " after losing touch with a peer." if pattern.role is FailureRole.VICTIM else "."
    fault = Fault(
        IncidentKind.CRASH, "", Action.RESTART, failure.rank, pod.node, failure.exit_code, log_tail=failure.log_tail
    )
    return _with_pattern(observed, replace(fault, pod=pod.name), headline, pattern)


def _classify(observed: ObservedState, exit_code: int | None, log_tail: str, out_of_memory: bool) -> ErrorPattern:
    return observed.settings.error_patterns.classify(exit_code, _OOM_REASON if out_of_memory else log_tail)


def _with_pattern(observed: ObservedState, fault: Fault, headline: str, pattern: ErrorPattern) -> Fault:
    gpu_memory = observed.settings.error_patterns.rows["gpu-memory"]
    fault = replace(
        fault,
        message=with_tail(f"{headline} {pattern.advice}".rstrip(), fault.log_tail),
        cause=pattern.cause,
        blame=Blame.SUSPECTED if pattern.role is FailureRole.UNCLEAR else Blame.NONE,
        victim=pattern.role is FailureRole.VICTIM,
        certain=pattern.role is FailureRole.CULPRIT,
        lacked_memory=pattern.cause is Cause.MEMORY and pattern.patterns != gpu_memory.patterns,
    )
    if pattern.cause is Cause.NODE and not fault.victim:
        return replace(fault, kind=IncidentKind.NODE_UNHEALTHY, action=Action.REPLACE, blame=Blame.PROVEN)
    return fault


def _how_it_ended(exit_code: int) -> str:
    if exit_code - 128 in list(signal.Signals):
        return f"was killed by {signal.Signals(exit_code - 128).name}"
    return f"exited with code {exit_code}"


def silent_since(observed: ObservedState, pod: Pod) -> float | None:
    """Return since when a running pod has not been connected, or None if it is connected or not running."""
    if pod.termination or pod.ip is None:
        return None
    if link := observed.links.get(pod.uid):
        return link.lost_at
    return None if pod.started_at is None else max(pod.started_at, observed.cluster.listening_since)


def probing_peers(observed: ObservedState) -> list[Pod]:
    """Return the few connected pods whose sidecars probe the silent ones."""
    peers = (
        pod for pod in observed.oldest_first if observed.is_connected(pod) and not (pod.deleting or pod.termination)
    )
    return list(itertools.islice(peers, _PROBING_PEERS))


def addresses_to_probe(observed: ObservedState, members: Members) -> tuple[str, ...]:
    """Return the addresses of the silent pods, after those of the probing peers, which serve as a control."""
    member_uids = {pod.uid for pod in members if pod}
    wanted = (pod for pod in observed.pods if not pod.deleting or pod.uid in member_uids)
    silent = sorted(pod.ip for pod in wanted if pod.ip and silent_since(observed, pod) is not None)
    controls = [pod.ip for pod in probing_peers(observed) if pod.ip] if silent else []
    return (*controls, *silent)[:_MAX_PROBED]


def confirm_lost_members(observed: ObservedState, decision: Decision, members: Members) -> list[Pod]:
    """Return the silent members whose loss is confirmed, and requeue while one is in doubt.

    While training advances no member is lost, whatever the probes or Kubernetes say.
    """
    unreachable = _unreachable_addresses(observed)
    silent = [(pod, since) for pod in members if pod and (since := silent_since(observed, pod)) is not None]
    suspects = [(pod, since) for pod, since in silent if pod.ip in unreachable or _is_node_down(observed, pod)]
    if not suspects:
        return []
    decision.requeue_at(observed.now + 1)  # neither steps nor their absence trigger a reconcile
    # If no probe confirms the loss, peers may still reach the pod, or be training with it behind the same partition.
    unconfirmed_seconds = _UNCONFIRMED_SECONDS if len({pod.node for pod in members if pod}) > 1 else 0.0
    stalls_needed = [
        (pod, _STALL_SECONDS if pod.ip in unreachable else _STALL_SECONDS_UNPROBED)
        for pod, since in suspects
        if (pod.ip in unreachable or observed.now >= since + unconfirmed_seconds)
        and not _may_be_paused(observed, pod, since)
    ]
    runs = (observed.run(pod, decision.status.attempt) for pod in members if pod and observed.is_connected(pod))
    stall = min((_quiet_seconds(observed, run) for run in runs if run and run.alive), default=math.inf)
    return [pod for pod, needed in stalls_needed if stall >= needed]


def abandoned_pods(observed: ObservedState, status: JobStatus, members: Members) -> set[str]:
    """Return the uids of the silent pods that are not members, and that no attempt should wait for."""
    member_uids = {pod.uid for pod in members if pod}
    unreachable = _unreachable_addresses(observed)
    # A pod that can't get its desired state is of no use, unless it has only the rest of its command left to run.
    others_are_connected = bool(probing_peers(observed)) and not status.finished
    uids = set()
    for pod in observed.pods:
        if pod.uid in member_uids or pod.termination or observed.is_connected(pod):
            continue
        since = silent_since(observed, pod)
        is_overdue = since is not None and others_are_connected and observed.now >= since + _DISCONNECTED_SECONDS
        if is_overdue or (since is not None and pod.ip in unreachable) or _is_node_down(observed, pod):
            uids.add(pod.uid)
    return uids


def fault_of_lost_node(
    observed: ObservedState, status: JobStatus, lost: Sequence[Pod], proof: str | None = None
) -> Fault:
    pod, nodes = lost[0], {pod.node for pod in lost}
    if proof is None:
        unreachable = pod.ip in _unreachable_addresses(observed)
        proof = "its peers can't reach it" if unreachable else "Kubernetes has lost touch with it too"
    others = f" {plural(len(nodes), 'node')} were lost in all." if len(nodes) > 1 else ""
    message = f"Node {pod.node} was lost: pod {pod.name} fell silent, and {proof}.{others}"
    rank = first_rank(observed, pod.node_rank, status.attempt)
    blame = Blame.NONE if others else Blame.SUSPECTED  # when many nodes are lost at once, none of them is to blame
    return Fault(
        IncidentKind.NODE_LOST, message, Action.REPLACE, rank, pod.node, cause=Cause.NODE, blame=blame, external=True
    )


def _unreachable_addresses(observed: ObservedState) -> frozenset[str]:
    """Return the addresses that no probing peer can reach.

    A peer that can't reach the other peers either may be behind a firewall, so its probes are ignored.
    """
    peers = probing_peers(observed)
    results = [frozenset(observed.links[pod.uid].report.unreachable) for pod in peers]
    results = [result for result in results if result.isdisjoint(pod.ip for pod in peers)]
    return frozenset.intersection(*results) if results else frozenset()


def _may_be_paused(observed: ObservedState, pod: Pod, since: float) -> bool:
    return any(
        observed.now < since + each.seconds for each in preemption.signals_about(observed, pod, SignalClass.PAUSE)
    )


def _is_node_down(observed: ObservedState, pod: Pod) -> bool:
    """Return whether Kubernetes reports the pod's node as down.

    A kubelet may be down while its pods train on, so their sidecars first get time to connect to a new operator.
    """
    has_had_time = observed.now >= observed.cluster.listening_since + _STALL_SECONDS_UNPROBED
    return has_had_time and any(
        classified.meaning is SignalClass.DOWN for classified in preemption.node_signals(observed, pod.node)
    )


def _quiet_seconds(observed: ObservedState, run: AttemptReport) -> float:
    if run.heartbeat:
        return run.heartbeat.quiet_seconds
    return observed.now - run.progress.latest.time if run.progress and run.progress.latest else math.inf
