"""Notices of preemption, and how long training may go on under one."""

from collections.abc import Sequence
from dataclasses import dataclass

from rtj.api.model import Json
from rtj.api.objects import Pod, Taint
from rtj.api.status import JobStatus
from rtj.policy.members import Members
from rtj.policy.situation import Situation

_SHORTEST_NOTICE_SECONDS = 15.0  # GKE Spot's; assumed wherever the notice is unknown

# The taints that announce a node's end, and the seconds that they promise. Advice, such as AWS's
# rebalance-recommendation or DeletionCandidateOfClusterAutoscaler, is not among them.
NOTICE_SECONDS_BY_TAINT = {
    # github.com/aws/aws-node-termination-handler, pkg/node/node.go
    "aws-node-termination-handler/spot-itn": 120.0,
    "aws-node-termination-handler/scheduled-maintenance": 120.0,
    "aws-node-termination-handler/asg-lifecycle-termination": 120.0,
    # github.com/kubernetes-sigs/karpenter, pkg/apis/v1/taints.go and v1beta1/taints.go
    "karpenter.sh/disrupted": 120.0,
    "karpenter.sh/disruption": 120.0,
    # github.com/kubernetes/autoscaler, cluster-autoscaler/FAQ.md
    "ToBeDeletedByClusterAutoscaler": 600.0,
    # GKE's host maintenance, AKS's node auto-drain, and SageMaker HyperPod's health agent
    "cloud.google.com/impending-node-termination": 120.0,
    "remediator.kubernetes.azure.com/unschedulable": 30.0,
    "sagemaker.amazonaws.com/node-health-status": _SHORTEST_NOTICE_SECONDS,
}

_MARGIN_SECONDS = 2.0
_SHARE_FOR_AN_UNMEASURED_SAVE = 0.75


@dataclass(frozen=True)
class Notice:
    pod: Pod
    what: str
    seconds: float


def notice_taints(situation: Situation, node: str | None) -> list[Taint]:
    return [taint for taint in situation.taints.get(node or "", ()) if taint.key in NOTICE_SECONDS_BY_TAINT]


def notice_for(situation: Situation, pod: Pod, since: float) -> Notice | None:
    """Return the pod's notice, with the seconds that it left at the time `since`."""
    found = [
        (f"Node {pod.node} of pod {pod.name} was tainted {taint.key}", NOTICE_SECONDS_BY_TAINT[taint.key])
        for taint in notice_taints(situation, pod.node)
    ]
    report = situation.report(pod)
    if pod.kill_time is not None:
        how = f"evicted ({pod.disruption})" if pod.disruption else "deleted"
        found.append((f"Pod {pod.name} was {how}", pod.kill_time - since))
    elif report and report.leaving:
        found.append((f"Pod {pod.name} was signalled to end", _SHORTEST_NOTICE_SECONDS))
    return Notice(pod, found[0][0], min(seconds for _, seconds in found)) if found else None


def notices_of(situation: Situation, status: JobStatus, members: Members) -> list[Notice]:
    since = (status.current.notice_time if status.current else None) or situation.now
    return [notice for pod in members if pod and (notice := notice_for(situation, pod, since))]


def seconds_to_stop(situation: Situation, status: JobStatus) -> float | None:
    """Return twice what a step and a save take, if both have been measured."""
    costs = [
        progress.step_seconds + progress.save_seconds
        for progress in situation.progresses(status.attempt)
        if progress.step_seconds is not None and progress.save_seconds is not None
    ]
    return 2 * max(costs) if costs else None


def patience(situation: Situation, status: JobStatus, notices: Sequence[Notice]) -> float:
    """Return how long to train on while replacements warm up.

    It is capped well below any notice: a taint does not say how much of its notice has already gone.
    """
    seconds = min(notice.seconds for notice in notices)
    needed = seconds_to_stop(situation, status) or seconds * _SHARE_FOR_AN_UNMEASURED_SAVE
    return max(0.0, min(situation.settings.handover_seconds, seconds - needed - _MARGIN_SECONDS))


def nodes_to_avoid(situation: Situation) -> frozenset[str]:
    """Return the nodes under notice that the scheduler would still use, because the template tolerates the taint."""
    tolerations = situation.job.spec.template["spec"].get("tolerations") or []
    return frozenset(
        node
        for node in situation.taints
        if (taints := notice_taints(situation, node))
        and all(any(_tolerates(toleration, taint) for toleration in tolerations) or _is_soft(taint) for taint in taints)
    )


def _is_soft(taint: Taint) -> bool:
    return taint.effect == "PreferNoSchedule"


def _tolerates(toleration: Json, taint: Taint) -> bool:
    return (
        toleration.get("key") in (None, "", taint.key)
        and toleration.get("effect") in (None, "", taint.effect)
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.value)
    )
