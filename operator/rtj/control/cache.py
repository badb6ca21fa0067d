"""What the operator keeps of nodes: which jobs they suit, and the few signs on them that mean something.

The guests, grouped by their owner.

The cluster as the operator knows it. A change marks the jobs that it concerns.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rtj.api.guests import Guest
from rtj.api.model import Json
from rtj.api.spec import JobSpec
from rtj.cluster.jobs import Job, Owner
from rtj.cluster.nodes import ClusterCapacity, template_admits_node
from rtj.cluster.pods import Pod
from rtj.cluster.signals import ClassifiedSignal, SignalTable, signal_of_event, signals_of_node
from rtj.cluster.volumes import checkpoint_key
from rtj.kube.informer import Store
from rtj.policy.injected import InjectedGroupState
from rtj.policy.observed_state import ClusterState

_MAX_POOLS = 1000


@dataclass(frozen=True, slots=True)
class _Traits:
    devices: frozenset[str]
    labels: dict[str, str]


@dataclass(frozen=True, slots=True)
class _View:
    """Of a node, or of an event about one."""

    uid: str
    node: str
    signals_by_node: tuple[ClassifiedSignal, ...]
    traits: _Traits | None = None


class NodeCache:
    def __init__(self, signals: SignalTable, on_findings_changed: Callable[[str], None]) -> None:
        self._signals = signals
        self._on_findings_changed = on_findings_changed
        self._views: defaultdict[str, dict[str, _View]] = defaultdict(dict)
        self._pools: dict[str, frozenset[str]] = {}  # by template hash
        self.nodes = Store(self._read_node, self._node_changed)
        self.events = Store(self._read_event, self._view_changed)
        self.signals_by_node: dict[str, tuple[ClassifiedSignal, ...]] = {}

    def pool_of(self, spec: JobSpec) -> frozenset[str]:
        """Return the nodes that have the job's kinds of device, and that its template admits."""
        if spec.template_hash not in self._pools:
            if len(self._pools) >= _MAX_POOLS:
                self._pools.clear()
            # A node that has come back under its name may be seen before the old one is seen to be gone.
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

    def _read_node(self, body: Json) -> _View:
        metadata, capacity = body["metadata"], body.get("status", {}).get("capacity", {})
        devices = frozenset(name for name, count in capacity.items() if "/" in name and count != "0")
        labels = {sys.intern(key): sys.intern(value) for key, value in metadata.get("labels", {}).items()}
        signals_by_node = self._signals.classify(signals_of_node(body))
        return _View(metadata["uid"], metadata["name"], signals_by_node, _Traits(devices, labels))

    def _read_event(self, body: Json) -> _View | None:
        signals_by_node = self._signals.classify([signal_of_event(body)])
        return (
            _View(body["metadata"]["uid"], body["involvedObject"]["name"], signals_by_node) if signals_by_node else None
        )

    def _node_changed(self, before: _View | None, after: _View | None) -> None:
        self._view_changed(before, after)
        if (before and before.traits) != (after and after.traits):
            self._pools.clear()

    def _view_changed(self, before: _View | None, after: _View | None) -> None:
        if before:
            del self._views[before.node][before.uid]
        if after:
            self._views[after.node][after.uid] = after
        for node in {view.node for view in (before, after) if view}:
            signals_by_node = tuple(finding for view in self._views[node].values() for finding in view.signals_by_node)
            if not self._views[node]:
                del self._views[node]
            if signals_by_node != self.signals_by_node.pop(node, ()):
                self._on_findings_changed(node)
            if signals_by_node:
                self.signals_by_node[node] = signals_by_node


_LINGER_SECONDS = 600.0  # a group's next pods keep off the nodes that its last were evicted from
_SLOW_SECONDS = 3600.0


class SlowNodeEviction(NamedTuple):
    """A pod that is, or was, being evicted from a slow node."""

    node: str
    seen_at: float


@dataclass
class InjectedGroup:
    guests: dict[str, Guest] = field(default_factory=dict)  # by uid
    record: InjectedGroupState = field(default_factory=InjectedGroupState)
    owner: Owner | None = None  # the object that its events are about
    job: Job | None = None  # what it is seen as, from its first pass on
    ousters: dict[str, SlowNodeEviction] = field(
        default_factory=dict
    )  # by uid, from annotations, which every replica sees

    def nodes_to_shun(self, now: float) -> list[str]:
        return sorted({each.node for each in self.ousters.values() if now < each.seen_at + _SLOW_SECONDS})


class InjectedGroups:
    def __init__(self, mark: Callable[[str], None], on_pod_gone: Callable[[str], None]) -> None:
        self._mark, self._on_pod_gone = mark, on_pod_gone
        self.guests = Store(Guest.from_json, self._guest_changed)
        self.by_key: dict[str, InjectedGroup] = {}

    def pod(self, uid: str) -> Pod | None:
        if (guest := self.guests.get(uid)) is None:
            return None
        return replace(guest.pod, node_rank=self.by_key[guest.pod.job_uid].record.node_ranks.get(uid, -1))

    def job_of(self, pod: Pod) -> Job | None:
        group = self.by_key.get(pod.job_uid)
        return group.job if group else None

    def keys_on(self, node: str) -> Iterator[str]:
        return (key for key, group in self.by_key.items() if any(g.pod.node == node for g in group.guests.values()))

    def forget_if_idle(self, key: str) -> float | None:
        """Return in how many seconds to try again."""
        if (group := self.by_key.get(key)) is None or group.guests:
            return None
        newest = max((each.seen_at for each in group.ousters.values()), default=0.0)
        if (left := newest + _LINGER_SECONDS - time.time()) > 0:
            return left
        del self.by_key[key]
        return None

    def _guest_changed(self, before: Guest | None, after: Guest | None) -> None:
        if before:
            del self.by_key[before.pod.job_uid].guests[before.pod.uid]
            self._mark(before.pod.job_uid)
        if after:
            group = self.by_key.setdefault(after.pod.job_uid, InjectedGroup())
            group.guests[after.pod.uid] = after
            if after.is_on_slow_node and after.pod.node:
                group.ousters.setdefault(after.pod.uid, SlowNodeEviction(after.pod.node, time.time()))
            else:
                group.ousters.pop(after.pod.uid, None)
            self._mark(after.pod.job_uid)
        elif before:
            self._on_pod_gone(before.pod.uid)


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
        self.nodes = NodeCache(signals, self._findings_changed)
        self.on_pod_gone: Callable[[str], None] = lambda uid: None
        self.groups = InjectedGroups(mark_job, lambda uid: self.on_pod_gone(uid))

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

    def cluster_state_for(
        self, job: Job, listening_since: float, survey: ClusterCapacity | None = None
    ) -> ClusterState:
        pool = self.nodes.pool_of(job.spec)
        used = {pod.node for pod in self.pods_of(job)}
        signals_by_node = {
            node: each for node, each in self.nodes.signals_by_node.items() if node in pool or node in used
        }
        # Only a namespace's own: a tenant's reports must not take nodes from another.
        strikes = [
            [strike for strike in other.strikes if strike.node in pool]
            for other in self._jobs_with_strikes.values()
            if other.namespace == job.namespace and other.uid != job.uid
        ]
        pod_count = self.pods.count + self.groups.guests.count
        return ClusterState(
            signals_by_node,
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
