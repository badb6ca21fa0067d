"""When pods run their commands, and when the ranks below them may start."""

from dataclasses import replace

from rtj.api.objects import Pod
from rtj.api.status import JobStatus
from rtj.policy.members import Members
from rtj.policy.situation import Situation
from trainer_sidecar.protocol.pod import Orders


def steer(situation: Situation, status: JobStatus, pod: Pod, orders: Orders) -> Orders:
    return replace(orders, prestart=status.hands_off and pod.template_hash == status.template_hash)


def may_start(situation: Situation, status: JobStatus, members: Members) -> bool:
    """No rank dials the store while another pod is still busy with its preamble."""
    reports = [situation.report(pod) for pod in members]
    return all(report and report.hands_off and report.ready_stage == status.stages_done + 1 for report in reports)
