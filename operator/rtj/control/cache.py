"""The operator's cache of jobs, pods and nodes, with the indexes that a reconcile needs.

Informers and the responses to the operator's own writes fill it. Each change queues the jobs that it concerns.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rtj.api.model import Json
from rtj.api.spec import JobSpec
from rtj.cluster.injected import InjectedPod
from rtj.cluster.jobs import Job, Owner
from rtj.cluster.nodes import ClusterCapacity, template_admits_node
from rtj.cluster.pods import Pod
from rtj.cluster.signals import ClassifiedSignal, SignalTable, signal_of_event, signals_of_node
from rtj.cluster.volumes import checkpoint_key
from rtj.kube.informer import Store
from rtj.policy.injected import InjectedGroupState
from rtj.policy.observed_state import ClusterState

_MAX_POOLS = 1000
_EMPTY_GROUP_SECONDS = 600.0  # how long a group outlives its pods, so that its next pods avoid its slow nodes
_SLOW_NODE_SECONDS = 3600.0


@dataclass(frozen=True, slots=True)
class _NodeTraits:
    devices: frozenset[str]
    labels: dict[str, str]


@dataclass(frozen=True, slots=True)
class _NodeView:
    """What is kept of a node, or of an event about one."""

    uid: str
    node: str
    signals: tuple[ClassifiedSignal, ...]
    traits: _NodeTraits | None = None


class NodeCache:
    """The classified signals of each node, and the nodes that each job could use."""

    def __init__(self, table: SignalTable, on_signals_changed: Callable[[str], None]) -> None:
        self._table = table
        self._on_signals_changed = on_signals_changed
        self._views: defaultdict[str, dict[str, _NodeView]] = defaultdict(dict)
        self._pools: dict[str, frozenset[str]] = {}  # by template hash
        self.nodes = Store(self._read_node, self._node_changed)
        self.events = Store(self._read_event, self._view_changed)
        self.signals_by_node: dict[str, tuple[ClassifiedSignal, ...]] = {}

    def pool_of(self, spec: JobSpec) -> frozenset[str]:
        """Return the nodes that have the job's kinds of device, and that its template admits."""
        if spec.template_hash not in self._pools:
            if len(self._pools) >= _MAX_POOLS:
                self._pools.clear()
            # A node that was recreated under its name may be seen before the old one's deletion is.
            newest = {
                node: view.traits for node, views in self._views.items() for view in views.values() if view.traits
            }
            self._pools[spec.template_hash] = frozenset(
                node
                for node, traits in newest.items()
                if traits.devices.issuperset(spec.devices)
                and template_admits_node(spec.template["spec"], node, traits.labels)
            )
        return self._pools[spec.template_hash]

    def _read_node(self, body: Json) -> _NodeView:
        metadata, capacity = body["metadata"], body.get("status", {}).get("capacity", {})
        devices = frozenset(name for name, count in capacity.items() if "/" in name and count != "0")
        labels = {sys.intern(key): sys.intern(value) for key, value in metadata.get("labels", {}).items()}
        signals = self._table.classify(signals_of_node(body))
        return _NodeView(metadata["uid"], metadata["name"], signals, _NodeTraits(devices, labels))

    def _read_event(self, body: Json) -> _NodeView | None:
        signals = self._table.classify([signal_of_event(body)])
        return _NodeView(body["metadata"]["uid"], body["involvedObject"]["name"], signals) if signals else None

    def _node_changed(self, before: _NodeView | None, after: _NodeView | None) -> None:
        self._view_changed(before, after)
        if (before and before.traits) != (after and after.traits):
            self._pools.clear()

    def _view_changed(self, before: _NodeView | None, after: _NodeView | None) -> None:
        if before:
            del self._views[before.node][before.uid]
        if after:
            self._views[after.node][after.uid] = after
        for node in {view.node for view in (before, after) if view}:
            signals = tuple(signal for view in self._views[node].values() for signal in view.signals)
            if not self._views[node]:
                del self._views[node]
            if signals != self.signals_by_node.pop(node, ()):
                self._on_signals_changed(node)
            if signals:
                self.signals_by_node[node] = signals


class SlowNodeEviction(NamedTuple):
    """A pod that is, or was, being evicted from a slow node."""

    node: str
    seen_at: float


@dataclass
class InjectedGroup:
    injected_pods: dict[str, InjectedPod] = field(default_factory=dict)  # by uid
    record: InjectedGroupState = field(default_factory=InjectedGroupState)
    owner: Owner | None = None  # the object that its events are about
    job: Job | None = None  # the job that stands for the group, from its first reconcile on
    # By pod uid. They come from annotations, so every replica knows them.
    slow_node_evictions: dict[str, SlowNodeEviction] = field(default_factory=dict)

    def slow_nodes(self, now: float) -> list[str]:
        """Return the nodes that the group's pods were recently evicted from for being slow."""
        return sorted(
            {each.node for each in self.slow_node_evictions.values() if now < each.seen_at + _SLOW_NODE_SECONDS}
        )


class InjectedGroups:
    """Injected pods, grouped by their owner."""

    def __init__(self, enqueue: Callable[[str], None], on_pod_gone: Callable[[str], None]) -> None:
        self._enqueue, self._on_pod_gone = enqueue, on_pod_gone
        self.injected_pods = Store(InjectedPod.from_json, self._pod_changed)
        self.by_key: dict[str, InjectedGroup] = {}

    def pod(self, uid: str) -> Pod | None:
        if (injected := self.injected_pods.get(uid)) is None:
            return None
        return replace(injected.pod, node_rank=self.by_key[injected.pod.job_uid].record.node_ranks.get(uid, -1))

    def job_of(self, pod: Pod) -> Job | None:
        group = self.by_key.get(pod.job_uid)
        return group.job if group else None

    def keys_on(self, node: str) -> Iterator[str]:
        return (
            key for key, group in self.by_key.items() if any(g.pod.node == node for g in group.injected_pods.values())
        )

    def forget_if_idle(self, key: str) -> float | None:
        """Drop the group if it has no pods and no recent eviction. Otherwise return when to try again, if at all."""
        if (group := self.by_key.get(key)) is None or group.injected_pods:
            return None
        newest = max((each.seen_at for each in group.slow_node_evictions.values()), default=0.0)
        if (left := newest + _EMPTY_GROUP_SECONDS - time.time()) > 0:
            return left
        del self.by_key[key]
        return None

    def _pod_changed(self, before: InjectedPod | None, after: InjectedPod | None) -> None:
        if before:
            del self.by_key[before.pod.job_uid].injected_pods[before.pod.uid]
            self._enqueue(before.pod.job_uid)
        if after:
            group = self.by_key.setdefault(after.pod.job_uid, InjectedGroup())
            group.injected_pods[after.pod.uid] = after
            if after.is_on_slow_node and after.pod.node:
                group.slow_node_evictions.setdefault(after.pod.uid, SlowNodeEviction(after.pod.node, time.time()))
            else:
                group.slow_node_evictions.pop(after.pod.uid, None)
            self._enqueue(after.pod.job_uid)
        elif before:
            self._on_pod_gone(before.pod.uid)


class Cache:
    def __init__(self, table: SignalTable, enqueue: Callable[[str], None]) -> None:
        self._enqueue = enqueue
        self._pods_by_job: defaultdict[str, dict[str, Pod]] = defaultdict(dict)
        self._jobs_with_strikes: dict[str, Job] = {}
        self._jobs_by_folder: defaultdict[tuple[str, str], dict[str, Job]] = defaultdict(dict)
        self._pods_by_job_name: defaultdict[tuple[str, str], dict[str, Pod]] = defaultdict(dict)
        self._training_jobs = 0
        self.jobs = Store(Job.from_json, self._job_changed)
        self.pods = Store(Pod.from_json, self._pod_changed)
        self.nodes = NodeCache(table, self._signals_changed)
        self.on_pod_gone: Callable[[str], None] = lambda uid: None
        self.groups = InjectedGroups(enqueue, lambda uid: self.on_pod_gone(uid))

    def all_keys(self) -> set[str]:
        """Return every key that may need a reconcile."""
        return {*self.jobs.uids(), *self._pods_by_job, *self.groups.by_key}

    def pod(self, uid: str) -> Pod | None:
        """Return a job's pod or an injected one."""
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

    def cluster_state_for(
        self, job: Job, listening_since: float, capacity: ClusterCapacity | None = None
    ) -> ClusterState:
        """Return what the policy needs to know of the nodes and of other jobs."""
        pool = self.nodes.pool_of(job.spec)
        used = {pod.node for pod in self.pods_of(job)}
        signals = {node: each for node, each in self.nodes.signals_by_node.items() if node in pool or node in used}
        # Only this namespace's strikes count: one tenant's reports must not take nodes from another.
        strikes = [
            [strike for strike in other.strikes if strike.node in pool]
            for other in self._jobs_with_strikes.values()
            if other.namespace == job.namespace and other.uid != job.uid
        ]
        pod_count = self.pods.count + self.groups.injected_pods.count
        return ClusterState(
            signals,
            len(pool),
            strikes,
            listening_since,
            capacity,
            pod_count,
            self._training_jobs,
            path_sharers=self._path_sharers(job),
            predecessors=() if job.status.attempt else self._predecessors(job),
        )

    def _path_sharers(self, job: Job) -> list[Job]:
        sharers = self._jobs_by_folder.get(folder, {}) if (folder := _folder_of(job)) else {}
        return [other for other in sharers.values() if other.uid != job.uid]

    def _predecessors(self, job: Job) -> list[Pod]:
        """Return the pods that remain of a deleted job with the same name."""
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
            self._enqueue(job.uid)

    def _pod_changed(self, before: Pod | None, after: Pod | None) -> None:
        if before:
            _remove(self._pods_by_job, before.job_uid, before.uid)
            _remove(self._pods_by_job_name, (before.namespace, before.job_name), before.uid)
            self._enqueue(before.job_uid)
        if after:
            self._pods_by_job[after.job_uid][after.uid] = after
            self._pods_by_job_name[after.namespace, after.job_name][after.uid] = after
            self._enqueue(after.job_uid)
        elif before:
            self.on_pod_gone(before.uid)

    def _signals_changed(self, node: str) -> None:
        for job_uid, pods in self._pods_by_job.items():
            if any(pod.node == node or node in pod.avoided_nodes for pod in pods.values()):
                self._enqueue(job_uid)
        for key in self.groups.keys_on(node):
            self._enqueue(key)


def _remove(index: dict[Any, dict[str, Any]], key: object, uid: str) -> None:
    del index[key][uid]
    if not index[key]:
        del index[key]


def _folder_of(job: Job) -> tuple[str, str] | None:
    key = None if job.status.is_over or job.deleting else checkpoint_key(job.spec)
    return None if key is None else (job.namespace, key)
