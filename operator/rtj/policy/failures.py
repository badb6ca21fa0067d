"""Whose fault it was: of all the ranks and pods that went down together, the one that started it."""

import signal
from collections.abc import Sequence
from dataclasses import replace

from rtj.api.status import Action, Cause, IncidentKind, JobStatus
from rtj.cluster.error_patterns import ErrorPattern, Role
from rtj.cluster.pods import Pod
from rtj.cluster.signals import SignalClass
from rtj.policy import findings, losses
from rtj.policy.decision import Decision
from rtj.policy.fault import Blame, Fault, with_tail
from rtj.policy.members import Members, first_rank
from rtj.policy.notices import Notice, fault_of_notice, with_deadline
from rtj.policy.situation import Situation
from trainer_sidecar.protocol.launching import NO_PYTHON
from trainer_sidecar.protocol.pod import TERMINATED_EXIT_CODE, Failure

_OOM_REASON = "OOMKilled"
_FRESH_SILENCE_SECONDS = 10.0  # the probes have had their say by then


def find_fault(situation: Situation, decision: Decision, members: Members, notices: Sequence[Notice]) -> Fault | None:
    """Return why the live attempt can't go on, if it can't."""
    status = decision.status
    notice_of = {notice.pod.uid: notice for notice in notices}
    if None in members:
        return _fault_of_vanished(situation, status, members)
    pods = [pod for pod in members if pod]
    for pod in pods:
        report = situation.report(pod)
        if pod.termination or (report and report.gone) or situation.failed_preflight(pod):
            if pod.uid in notice_of:
                return fault_of_notice(situation, status, notice_of[pod.uid])
            return fault_of_pod(situation, status, pod)
    if lost := losses.lost_members(situation, decision, members):
        if lost[0].uid in notice_of:
            return fault_of_notice(situation, status, notice_of[lost[0].uid])
        return losses.fault_of_loss(situation, status, lost)
    return _fault_of_ranks(situation, status, pods, notices)


def fault_of_pod(situation: Situation, status: JobStatus, pod: Pod) -> Fault:
    """Explain a pod whose trainer container is gone, or that failed its checks."""
    rank, termination, report = (
        first_rank(situation, pod.node_rank, status.attempt),
        pod.termination,
        situation.report(pod),
    )
    fault = Fault(IncidentKind.CRASH, "", Action.REPLACE, rank, pod.node)
    if report and situation.failed_preflight(pod):
        message = with_tail(f"Pod {pod.name} failed its preflight checks on {pod.node}.", report.health.message)
        blame = Blame.SUSPECTED if report.health.may_pass else Blame.PROVEN
        return replace(fault, kind=IncidentKind.NODE_UNHEALTHY, message=message, cause=Cause.NODE, blame=blame)
    if termination is None and not situation.is_heard(pod):
        return replace(losses.fault_of_loss(situation, status, [pod], "its trainer has ended"), certain=False)
    if termination is None:  # the sidecar is quicker to tell than the kubelet
        message = f"The trainer container of pod {pod.name} ended."
        return replace(fault, message=message, cause=Cause.UNKNOWN, certain=False)
    if was_turned_away(situation, pod):
        message = with_tail(
            f"The kubelet of {pod.node} ended pod {pod.name} ({termination.reason}).", termination.message
        )
        kind = IncidentKind.NODE_UNHEALTHY
        return replace(fault, kind=kind, message=message, cause=Cause.NODE, blame=Blame.SUSPECTED, external=True)
    if (taken := was_taken_away(situation, pod)) or termination.exit_code == TERMINATED_EXIT_CODE:
        message = with_tail(f"Pod {pod.name} was ended ({termination.reason}).", termination.message)
        return replace(fault, kind=IncidentKind.PREEMPTION, message=message, cause=Cause.PREEMPTION, external=taken)
    headline = f"Pod {pod.name} on {pod.node} {_how_it_ended(termination.exit_code or 0)} ({termination.reason})."
    pattern = _classify(situation, termination.exit_code, termination.message, termination.reason == _OOM_REASON)
    # Its peers are not in the habit of taking a whole container with them.
    pattern = pattern.model_copy(update={"role": Role.CULPRIT})
    fault = replace(fault, exit_code=termination.exit_code, log_tail=termination.message)
    return _explained(situation, fault, headline, pattern)


def fault_of_failure(situation: Situation, pod: Pod, failure: Failure) -> Fault:
    pattern = _classify(situation, failure.exit_code, failure.log_tail, failure.out_of_memory)
    return _fault_of_rank(situation, pod, failure, pattern)


def lack_of_image(pod: Pod) -> str | None:
    """Say what the trainer's image lacks, if that kept the supervisor from starting. No retry would help."""
    message = pod.termination.message if pod.termination else ""
    if (start := message.find(NO_PYTHON)) >= 0:
        return message[start:].strip()
    if pod.termination and pod.termination.reason == "StartError" and 'exec: "/bin/sh"' in message:
        return "rtj: the image has no /bin/sh. It needs that, sleep, and Python 3.10 or newer."
    return None


def was_taken_away(situation: Situation, pod: Pod) -> bool:
    return pod.deleting or any(finding.meaning is SignalClass.DEADLINE for finding in findings.on_pod(situation, pod))


def was_turned_away(situation: Situation, pod: Pod) -> bool:
    """Say whether the kubelet failed the pod without running it."""
    return pod.termination is not None and pod.termination.exit_code is None and not was_taken_away(situation, pod)


def _fault_of_vanished(situation: Situation, status: JobStatus, members: Members) -> Fault:
    rank, others = first_rank(situation, members.index(None), status.attempt), members.count(None) - 1
    message = f"The pod of rank {rank} was deleted" + (f", with {others} more." if others else ".")
    return Fault(IncidentKind.PREEMPTION, message, Action.REPLACE, rank, cause=Cause.PREEMPTION, external=True)


def _fault_of_ranks(
    situation: Situation, status: JobStatus, pods: Sequence[Pod], notices: Sequence[Notice]
) -> Fault | None:
    failed = [
        (pod, failure, _classify(situation, failure.exit_code, failure.log_tail, failure.out_of_memory))
        for pod in pods
        if (run := situation.run(pod, status.attempt))
        for failure in run.failures
    ]
    if not failed:
        return None
    pod, failure, pattern = min(failed, key=lambda item: (list(Role).index(item[2].role), item[1].time))
    if own := [notice for notice in notices if notice.pod is pod and pattern.role is not Role.VICTIM]:
        return fault_of_notice(situation, status, own[0])
    silent = [each for each in pods if each is not pod and losses.silent_since(situation, each) is not None]
    if pattern.role is not Role.CULPRIT:
        if notices:  # a node that is only sick may yet be cleared by a culprit elsewhere
            return replace(fault_of_notice(situation, status, notices[0]), certain=bool(with_deadline(notices)))
        if silent:
            fault = losses.fault_of_loss(situation, status, silent, "its peers lost their connections")
            return replace(fault, certain=False)
    fault = _fault_of_rank(situation, pod, failure, pattern)
    # What a lost node makes its peers raise may be an error that no pattern knows.
    losses_of_link = (link.lost_at for each in silent if (link := situation.links.get(each.uid)))
    just_silent = any(lost_at and situation.now < lost_at + _FRESH_SILENCE_SECONDS for lost_at in losses_of_link)
    return replace(fault, certain=fault.certain and not just_silent)


def _fault_of_rank(situation: Situation, pod: Pod, failure: Failure, pattern: ErrorPattern) -> Fault:
    headline = f"Rank {failure.rank} on {pod.node} {_how_it_ended(failure.exit_code)}"
    headline += " after losing touch with a peer." if pattern.role is Role.VICTIM else "."
    fault = Fault(
        IncidentKind.CRASH, "", Action.RESTART, failure.rank, pod.node, failure.exit_code, log_tail=failure.log_tail
    )
    return _explained(situation, replace(fault, pod=pod.name), headline, pattern)


def _classify(situation: Situation, exit_code: int | None, log_tail: str, out_of_memory: bool) -> ErrorPattern:
    return situation.settings.error_patterns.classify(exit_code, _OOM_REASON if out_of_memory else log_tail)


def _explained(situation: Situation, fault: Fault, headline: str, pattern: ErrorPattern) -> Fault:
    gpu_memory = situation.settings.error_patterns.rows["gpu-memory"]
    fault = replace(
        fault,
        message=with_tail(f"{headline} {pattern.advice}".rstrip(), fault.log_tail),
        cause=pattern.cause,
        blame=Blame.SUSPECTED if pattern.role is Role.UNCLEAR else Blame.NONE,
        victim=pattern.role is Role.VICTIM,
        certain=pattern.role is Role.CULPRIT,
        lacked_memory=pattern.cause is Cause.MEMORY and pattern.patterns != gpu_memory.patterns,
    )
    if pattern.cause is Cause.NODE and not fault.victim:
        return replace(fault, kind=IncidentKind.NODE_UNHEALTHY, action=Action.REPLACE, blame=Blame.PROVEN)
    return fault


def _how_it_ended(exit_code: int) -> str:
    if exit_code - 128 in list(signal.Signals):
        return f"was killed by {signal.Signals(exit_code - 128).name}"
    return f"exited with code {exit_code}"
