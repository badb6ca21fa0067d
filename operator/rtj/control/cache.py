"""The cluster as the operator knows it. A change marks the jobs that it concerns."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from rtj.cluster.jobs import Job
from rtj.cluster.nodes import ClusterCapacity
from rtj.cluster.pods import Pod
from rtj.cluster.signals import SignalTable
from rtj.cluster.volumes import checkpoint_key
from rtj.control.guests import Groups
from rtj.control.nodes import Nodes
from rtj.control.store import Store
from rtj.policy.situation import Cluster


class Cache:
    def __init__(self, signals: SignalTable, mark_job: Callable[[str], None]) -> None:
        self._mark_job = mark_job
        self._pods_by_job: defaultdict[str, dict[str, Pod]] = defaultdict(dict)
        self._jobs_with_strikes: dict[str, Job] = {}
        self._jobs_by_folder: defaultdict[tuple[str, str], dict[str, Job]] = defaultdict(dict)
        self._pods_by_job_name: defaultdict[tuple[str, str], dict[str, Pod]] = defaultdict(dict)
        self._training_jobs = 0
        self.jobs = Store(Job.from_json, self._job_changed)
        self.pods = Store(Pod.from_json, self._pod_changed)
        self.nodes = Nodes(signals, self._findings_changed)
        self.on_pod_gone: Callable[[str], None] = lambda uid: None
        self.groups = Groups(mark_job, lambda uid: self.on_pod_gone(uid))

    def all_work(self) -> set[str]:
        """Return every key that a pass may have something to do for."""
        return {*self.jobs.uids(), *self._pods_by_job, *self.groups.by_key}

    def pod(self, uid: str) -> Pod | None:
        """A job's, or a guest."""
        return self.pods.get(uid) or self.groups.pod(uid)

    def pods_of(self, job: Job) -> list[Pod]:
        # Anyone may write a job's uid into a pod of their own namespace.
        return [pod for pod in self._pods_by_job.get(job.uid, {}).values() if pod.namespace == job.namespace]

    def orphans_of(self, job_uid: str) -> list[Pod]:
        return [] if self.jobs.get(job_uid) else list(self._pods_by_job.get(job_uid, {}).values())

    def is_orphan(self, pod: Pod) -> bool:
        return self.pods.get(pod.uid) is not None and self.jobs.get(pod.job_uid) is None

    def job_of(self, pod: Pod) -> Job | None:
        job = self.jobs.get(pod.job_uid) or self.groups.job_of(pod)
        return job if job and job.namespace == pod.namespace else None

    def cluster_around(self, job: Job, listening_since: float, survey: ClusterCapacity | None = None) -> Cluster:
        pool = self.nodes.pool_of(job.spec)
        used = {pod.node for pod in self.pods_of(job)}
        findings = {node: each for node, each in self.nodes.findings.items() if node in pool or node in used}
        # Only a namespace's own: a tenant's reports must not take nodes from another.
        strikes = [
            [strike for strike in other.strikes if strike.node in pool]
            for other in self._jobs_with_strikes.values()
            if other.namespace == job.namespace and other.uid != job.uid
        ]
        pod_count = self.pods.count + self.groups.guests.count
        return Cluster(
            findings,
            len(pool),
            strikes,
            listening_since,
            survey,
            pod_count,
            self._training_jobs,
            path_sharers=self._path_sharers(job),
            predecessors=() if job.status.attempt else self._predecessors(job),
        )

    def _path_sharers(self, job: Job) -> list[Job]:
        sharers = self._jobs_by_folder.get(folder, {}) if (folder := _folder_of(job)) else {}
        return [other for other in sharers.values() if other.uid != job.uid]

    def _predecessors(self, job: Job) -> list[Pod]:
        pods = self._pods_by_job_name.get((job.namespace, job.name), {})
        return [pod for pod in pods.values() if not self.jobs.get(pod.job_uid)]

    def _job_changed(self, before: Job | None, after: Job | None) -> None:
        self._training_jobs += bool(after and after.status.live) - bool(before and before.status.live)
        if before:
            self._jobs_with_strikes.pop(before.uid, None)
        if after and after.status.strikes:
            self._jobs_with_strikes[after.uid] = after
        if before and (folder := _folder_of(before)):
            _remove(self._jobs_by_folder, folder, before.uid)
        if after and (folder := _folder_of(after)):
            self._jobs_by_folder[folder][after.uid] = after
        if job := after or before:
            self._mark_job(job.uid)

    def _pod_changed(self, before: Pod | None, after: Pod | None) -> None:
        if before:
            _remove(self._pods_by_job, before.job_uid, before.uid)
            _remove(self._pods_by_job_name, (before.namespace, before.job_name), before.uid)
            self._mark_job(before.job_uid)
        if after:
            self._pods_by_job[after.job_uid][after.uid] = after
            self._pods_by_job_name[after.namespace, after.job_name][after.uid] = after
            self._mark_job(after.job_uid)
        elif before:
            self.on_pod_gone(before.uid)

    def _findings_changed(self, node: str) -> None:
        for job_uid, pods in self._pods_by_job.items():
            if any(pod.node == node or node in pod.avoided_nodes for pod in pods.values()):
                self._mark_job(job_uid)
        for key in self.groups.keys_on(node):
            self._mark_job(key)


def _remove(index: dict[Any, dict[str, Any]], key: object, uid: str) -> None:
    del index[key][uid]
    if not index[key]:
        del index[key]


def _folder_of(job: Job) -> tuple[str, str] | None:
    key = None if job.status.is_over or job.deleting else checkpoint_key(job.spec)
    return None if key is None else (job.namespace, key)
