"""Giving pods other node ranks. Several labels can't change at one stroke, so status changes first, and they follow."""

import dataclasses
from collections.abc import Sequence

from rtj.api.staffing import PodRank
from rtj.api.status import JobStatus
from rtj.cluster.pods import Pod
from rtj.policy.decision import Decision
from rtj.policy.situation import Situation


def assign(situation: Situation, status: JobStatus, lineup: Sequence[Pod]) -> None:
    """A pod trades places with the one that it stands in for, so a replacement on its way becomes the new spare."""
    trades = {pod.node_rank: node_rank for node_rank, pod in enumerate(lineup) if pod.node_rank != node_rank}
    trades |= {new: old for old, new in trades.items()}
    status.staffing.relabel += [
        PodRank(pod=pod.name, node_rank=trades[pod.node_rank])
        for pod in situation.pods
        if pod.node_rank in trades and not pod.deleting
    ]


def follow(situation: Situation, decision: Decision) -> Situation:
    """Return the situation as it is once the pods have their new labels."""
    staffing = decision.status.staffing
    if not staffing.relabel:
        return situation
    wanted = {each.pod: each.node_rank for each in staffing.relabel}
    pods = [dataclasses.replace(pod, node_rank=wanted.get(pod.name, pod.node_rank)) for pod in situation.pods]
    decision.relabel = [new for new, old in zip(pods, situation.pods, strict=True) if new.node_rank != old.node_rank]
    if not decision.relabel:
        staffing.relabel = []
    return dataclasses.replace(situation, pods=pods)
