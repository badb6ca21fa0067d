"""Whose fault it was: of all the ranks and pods that went down together, the one that started it."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from rtj.api.objects import Pod
from rtj.api.status import Action, IncidentKind, JobStatus
from rtj.policy.members import Members, first_rank
from rtj.policy.notices import Notice
from rtj.policy.situation import Situation
from trainer_sidecar.protocol.pod import TERMINATED_EXIT_CODE, Failure

# What gloo, NCCL and the store raise in a rank whose peer has gone.
VICTIM_PATTERNS = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Read error",
    "Timed out waiting",
    "Failed to recv, got 0 bytes",
    "Watchdog caught collective operation timeout",
    "ncclRemoteError",
    "NCCL communicator was aborted",
    "connectFullMesh failed",
    "gloo/transport/tcp/pair.cc",
    "DistNetworkError",
)
_SHUTDOWN_REASONS = ("Terminated", "NodeShutdown", "Shutdown")
_MAX_TAIL_CHARACTERS = 1500


@dataclass(frozen=True)
class Fault:
    kind: IncidentKind
    message: str
    action: Action
    rank: int | None = None
    node: str | None = None
    exit_code: int | None = None
    certain: bool = True  # otherwise a better explanation may be on its way


def find_fault(situation: Situation, status: JobStatus, members: Members, notices: Sequence[Notice]) -> Fault | None:
    """Return why the live attempt can't go on, if it can't."""
    notice_of = {notice.pod.uid: notice for notice in notices}
    for node_rank, pod in enumerate(members):
        if pod is None:
            rank = first_rank(situation, node_rank, status.attempt)
            return Fault(IncidentKind.PREEMPTION, f"The pod of rank {rank} was deleted.", Action.REPLACE, rank)
        report = situation.report(pod)
        if pod.ending or (report and report.gone):
            if pod.uid in notice_of:
                return fault_of_notice(situation, status, notice_of[pod.uid])
            return fault_of_pod(situation, status, pod)

    failed = [
        (pod, failure)
        for pod in members
        if pod and (run := situation.run(pod, status.attempt))
        for failure in run.failures
    ]
    if not failed:
        return None
    pod, failure = min(failed, key=lambda item: (is_victim(item[1]), item[1].time))
    if pod.uid in notice_of or (notices and is_victim(failure)):
        return fault_of_notice(situation, status, notice_of.get(pod.uid, notices[0]))
    headline = f"Rank {failure.rank} on {pod.node} {_how_it_ended(failure.exit_code)}"
    if is_victim(failure):
        headline += " after losing touch with a peer"
    message = _with_tail(f"{headline}.", failure.log_tail)
    certain = not is_victim(failure)
    return Fault(IncidentKind.CRASH, message, Action.RESTART, failure.rank, pod.node, failure.exit_code, certain)


def fault_of_notice(situation: Situation, status: JobStatus, notice: Notice) -> Fault:
    rank = first_rank(situation, notice.pod.node_rank, status.attempt)
    return Fault(IncidentKind.PREEMPTION, f"{notice.what}.", Action.REPLACE, rank, notice.pod.node)


def fault_of_pod(situation: Situation, status: JobStatus, pod: Pod) -> Fault:
    """Explain a pod whose trainer container is gone."""
    rank, ending = first_rank(situation, pod.node_rank, status.attempt), pod.ending
    if ending is None:  # the sidecar is quicker to tell than the kubelet
        message = f"The trainer container of pod {pod.name} ended."
        return Fault(IncidentKind.CRASH, message, Action.REPLACE, rank, pod.node, certain=False)
    if is_blameless(pod):
        message = _with_tail(f"Pod {pod.name} was ended ({pod.disruption or ending.reason}).", ending.message)
        return Fault(IncidentKind.PREEMPTION, message, Action.REPLACE, rank, pod.node)
    headline = f"Pod {pod.name} on {pod.node} {_how_it_ended(ending.exit_code or 0)} ({ending.reason})."
    message = _with_tail(headline, ending.message)
    return Fault(IncidentKind.CRASH, message, Action.REPLACE, rank, pod.node, ending.exit_code)


def is_blameless(pod: Pod) -> bool:
    """Say whether an ended pod was taken away or turned away, as opposed to having failed."""
    assert pod.ending
    return (
        pod.deleting
        or pod.disruption is not None
        or pod.ending.reason in _SHUTDOWN_REASONS
        or pod.ending.exit_code in (None, TERMINATED_EXIT_CODE)
    )


def is_victim(failure: Failure) -> bool:
    last_error = failure.log_tail.rpartition("Traceback (most recent call last)")[2]
    return any(pattern in last_error for pattern in VICTIM_PATTERNS)


def _how_it_ended(exit_code: int) -> str:
    if exit_code - 128 in list(signal.Signals):
        return f"was killed by {signal.Signals(exit_code - 128).name}"
    return f"exited with code {exit_code}"


def _with_tail(headline: str, log_tail: str) -> str:
    tail = log_tail.strip()
    if len(tail) > _MAX_TAIL_CHARACTERS:
        cut = tail[-_MAX_TAIL_CHARACTERS:]
        tail = cut.partition("\n")[2] or cut
    return f"{headline}\n{tail}" if tail else headline
