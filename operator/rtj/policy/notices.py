"""Members that have to move, and how long training may go on meanwhile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rtj.api.status import Action, Cause, IncidentKind, JobStatus
from rtj.cluster.pods import Pod
from rtj.cluster.signals import SHORTEST_NOTICE_SECONDS, ClassifiedSignal, SignalClass, SignalKind
from rtj.policy import checkpoints, findings
from rtj.policy.decision import Decision
from rtj.policy.fault import Blame, Fault
from rtj.policy.members import Members, first_rank
from rtj.policy.situation import Situation

_MARGIN_SECONDS = 2.0
_SHARE_FOR_AN_UNMEASURED_SAVE = 0.75
_MOVING = "Asking for a save, and moving once a replacement is warm."
_STAYING = "The job stays while a move might lose steps, as it would without a save. `rtj restart` moves it."


@dataclass(frozen=True)
class Notice:
    pod: Pod
    what: str
    seconds: float  # infinite on a node that is only sick
    sick: bool = False


def notice_for(situation: Situation, pod: Pod, since: float) -> Notice | None:
    """Return the pod's notice, with the seconds that it left at the time `since`."""
    found = []
    for finding in findings.about(situation, pod, *findings.UNFIT):
        sick = finding.meaning is SignalClass.UNHEALTHY
        # Once the pod is being deleted, its grace period says how long it has.
        unhurried = sick or (pod.deleting and finding.signal.kind is SignalKind.POD_CONDITION)
        found.append(Notice(pod, findings.describe(pod, finding), math.inf if unhurried else finding.seconds, sick))
    report = situation.report(pod)
    if pod.kill_time is not None:
        found.append(Notice(pod, f"Pod {pod.name} was deleted", pod.kill_time - since))
    elif report and report.leaving:
        found.append(Notice(pod, f"Pod {pod.name} was signalled to end", SHORTEST_NOTICE_SECONDS))
    if not found:
        return None
    first = max(found, key=lambda notice: notice.sick)
    return Notice(pod, first.what, min(notice.seconds for notice in found), first.sick)


def notices_of(situation: Situation, status: JobStatus, members: Members) -> list[Notice]:
    """The most urgent comes first."""
    since = (status.current.notice_time if status.current else None) or situation.now
    pods = (pod for pod in members if pod and pod.uid in situation.may_have_notice)
    notices = [notice for pod in pods if (notice := notice_for(situation, pod, since))]
    return sorted(notices, key=lambda notice: notice.seconds)


def with_deadline(notices: Sequence[Notice]) -> list[Notice]:
    return [notice for notice in notices if notice.seconds < math.inf]


def fault_of_notice(situation: Situation, status: JobStatus, notice: Notice) -> Fault:
    kind, cause = (
        (IncidentKind.NODE_UNHEALTHY, Cause.NODE) if notice.sick else (IncidentKind.PREEMPTION, Cause.PREEMPTION)
    )
    rank = first_rank(situation, notice.pod.node_rank, status.attempt)
    blame = Blame.SUSPECTED if notice.sick else Blame.NONE
    return Fault(
        kind, f"{notice.what}.", Action.REPLACE, rank, notice.pod.node, cause=cause, blame=blame, external=True
    )


def warning_signs(situation: Situation, members: Members) -> list[tuple[Pod, ClassifiedSignal]]:
    meanings = (SignalClass.ADVICE, SignalClass.UNHEALTHY)
    return [(pod, each) for pod in members if pod for each in findings.about(situation, pod, *meanings)]


def save_on_advice(situation: Situation, decision: Decision, members: Members, notices: Sequence[Notice]) -> None:
    """Ask for one save when a new sign says that a node may not last. A stop that is coming saves anyway."""
    live = decision.status.live
    assert live
    signals = warning_signs(situation, members)
    if len(signals) > live.warning_signs and not with_deadline(notices):
        live.advised_saves += 1
        pod, finding = max(signals, key=lambda item: item[1].meaning is SignalClass.UNHEALTHY)
        what = findings.describe(pod, finding)
        if finding.meaning is SignalClass.UNHEALTHY:
            plan = _MOVING if checkpoints.can_move(situation, decision.status) else _STAYING
            decision.warn("NodeSick", f"{what}. {plan}")
        else:
            decision.tell("SaveAdvised", f"{what}. Asking for a save, and training on.")
    live.warning_signs = len(signals)


def seconds_to_stop(situation: Situation, status: JobStatus) -> float | None:
    """Return twice what a step and a save take, if both have been measured."""
    costs = [
        progress.step_seconds + progress.save_seconds
        for progress in situation.progresses(status.attempt)
        if progress.step_seconds is not None and progress.save_seconds is not None
    ]
    return 2 * max(costs) if costs else None


def patience(situation: Situation, status: JobStatus, notices: Sequence[Notice]) -> float:
    """Return how long to train on under notices with a deadline, while replacements warm up.

    It is capped well below any notice: a taint does not say how much of its notice has already gone.
    """
    seconds = min(notice.seconds for notice in notices)
    needed = seconds_to_stop(situation, status) or seconds * _SHARE_FOR_AN_UNMEASURED_SAVE
    return max(0.0, min(situation.settings.handover_seconds, seconds - needed - _MARGIN_SECONDS))
