"""Which of a job's pods would train in its next attempt, in the order of their node ranks there."""

from collections.abc import Callable

from rtj.api.status import JobStatus
from rtj.cluster.pods import Pod
from rtj.policy.members import Members
from rtj.policy.situation import Situation


def of_warm_pods(situation: Situation, status: JobStatus, roster: Members) -> list[Pod]:
    return counting_on(situation, status, roster, lambda pod: False)


def counting_on(situation: Situation, status: JobStatus, roster: Members, is_due: Callable[[Pod], bool]) -> list[Pod]:
    """Return the largest allowed lineup of the pods that are warm or due, or none.

    Pods keep their node ranks where they can, and those beyond the lineup's end fill its gaps.
    """
    warm = {pod.node_rank: pod for pod in roster if pod and situation.is_ready(pod, status)}
    usable = warm | {pod.node_rank: pod for pod in roster if pod and pod.node_rank not in warm and is_due(pod)}
    if status.finished:  # pods in the middle of a command can't be done without
        return [pod for pod in roster if pod] if len(usable) == len(roster) else []
    size = situation.job.spec.size_for(len(usable))
    stand_ins = (pod for node_rank, pod in usable.items() if node_rank >= size)
    return [usable.get(node_rank) or next(stand_ins) for node_rank in range(size)]
