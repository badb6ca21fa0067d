"""The cluster as the operator knows it. A change marks the jobs that it concerns."""

from collections import defaultdict
from collections.abc import Callable

from rtj.api.objects import Job, Node, Pod, Taint
from rtj.control.store import Store
from rtj.policy.notices import NOTICE_SECONDS_BY_TAINT


class Cache:
    def __init__(self, mark_job: Callable[[str], None]) -> None:
        self._mark_job = mark_job
        self._pods_by_job: defaultdict[str, dict[str, Pod]] = defaultdict(dict)
        self.jobs = Store(Job.from_json, self._job_changed)
        self.pods = Store(Pod.from_json, self._pod_changed)
        self.nodes = Store(Node.from_json, self._node_changed)
        self.taints: dict[str, tuple[Taint, ...]] = {}  # only those that matter, by node
        self.on_pod_gone: Callable[[str], None] = lambda uid: None

    def pods_of(self, job: Job) -> list[Pod]:
        # Anyone may write a job's uid into a pod of their own namespace.
        return [pod for pod in self._pods_by_job.get(job.uid, {}).values() if pod.namespace == job.namespace]

    def job_of(self, pod: Pod) -> Job | None:
        job = self.jobs.get(pod.job_uid)
        return job if job and job.namespace == pod.namespace else None

    def _job_changed(self, before: Job | None, after: Job | None) -> None:
        if job := after or before:
            self._mark_job(job.uid)

    def _pod_changed(self, before: Pod | None, after: Pod | None) -> None:
        if before:
            del self._pods_by_job[before.job_uid][before.uid]
            self._mark_job(before.job_uid)
        if after:
            self._pods_by_job[after.job_uid][after.uid] = after
            self._mark_job(after.job_uid)
        elif before:
            self.on_pod_gone(before.uid)
        if before and not self._pods_by_job[before.job_uid]:
            del self._pods_by_job[before.job_uid]

    def _node_changed(self, before: Node | None, after: Node | None) -> None:
        node = after or before
        assert node
        taints = tuple(taint for taint in (after.taints if after else ()) if taint.key in NOTICE_SECONDS_BY_TAINT)
        if taints == self.taints.get(node.name, ()):
            return
        if taints:
            self.taints[node.name] = taints
        else:
            del self.taints[node.name]
        for job_uid, pods in self._pods_by_job.items():
            if any(pod.node == node.name or node.name in pod.avoided_nodes for pod in pods.values()):
                self._mark_job(job_uid)
