"""Serves Prometheus metrics: the operator's own, and those that `job_metrics` derives from jobs' status.

A reconcile only times itself and updates its job's counters. Everything else is worked out when Prometheus scrapes.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.control import job_metrics
from rtj.control.cache import Cache
from rtj.control.job_metrics import IncidentCounters
from rtj.control.server import authenticate
from rtj.control.work_queue import Reconcile, WorkQueue
from rtj.kube.async_client import AsyncClient
from rtj.policy.observed_state import PodLink

PATH = "/metrics"
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
_DURATION_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 5, 30)


@dataclass
class _Families(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class Metrics:
    def __init__(
        self, cache: Cache, queue: WorkQueue, links_of: Callable[[Iterable[Pod]], Mapping[str, PodLink]]
    ) -> None:
        self._cache, self._queue, self._links_of = cache, queue, links_of
        self._counters: dict[str, IncidentCounters] = {}  # by the job's uid, oldest first
        self._registry = registry = CollectorRegistry()
        self._durations = Histogram(
            "rtj_operator_pass_duration_seconds",
            "Reconciles, including their waits for the API server",
            buckets=_DURATION_BUCKETS,
            registry=registry,
        )
        self._failures = Counter("rtj_operator_pass_failures", "Reconciles that ended in an error", registry=registry)
        ProcessCollector(registry=registry)

    def instrument(self, reconcile: Reconcile) -> Reconcile:
        async def measured(key: str) -> float | None:
            self._update_counters(key)  # every change of a job triggers a reconcile, so none is missed
            with self._durations.time(), self._failures.count_exceptions():
                return await reconcile(key)

        return measured

    async def render(self) -> bytes:
        """Return the metrics as text. That grows with the jobs, so a thread formats it, from immutable data."""
        counted = [job_metrics.JobWithTotals(job, self._counters[uid].totals) for uid, job in self._counted_jobs()]
        at_once = [*self._gauges(each.job for each in counted), *job_metrics.injected_families(self._cache.groups)]
        families = chain(self._own_families(), job_metrics.job_families(counted, time.time()), at_once)
        return await asyncio.to_thread(generate_latest, _Families(families))

    def _update_counters(self, uid: str) -> Job | None:
        if (job := self._cache.jobs.get(uid)) is None:
            self._counters.pop(uid, None)
        elif counters := self._counters.get(uid):
            counters.update(job.status)
        else:
            self._counters[uid] = IncidentCounters(job.status)
        return job

    def _counted_jobs(self) -> list[tuple[str, Job]]:
        return [(uid, job) for uid in list(self._counters) if (job := self._update_counters(uid))]

    def _own_families(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [each for each in family.samples if not each.name.endswith("_created")]
            yield family

    def _gauges(self, all_jobs: Iterable[Job]) -> Iterator[Metric]:
        pods = [pod for job in all_jobs for pod in self._cache.pods_of(job)]
        pods += [each.pod for group in self._cache.groups.by_key.values() for each in group.injected_pods.values()]
        links = sum(link.lost_at is None for link in self._links_of(pods).values())
        yield GaugeMetricFamily("rtj_operator_queue_depth", "Jobs that wait to be reconciled", self._queue.depth)
        yield GaugeMetricFamily("rtj_operator_links", "Sidecars that are connected to the operator", links)
        running = sum(pod.started_at is not None for pod in pods)
        yield GaugeMetricFamily("rtj_operator_running_pods", "Pods whose sidecar should be connected", running)


class MetricsEndpoint:
    """Serves `/metrics`. As with Kubernetes' own components, the caller needs the right to get that path."""

    def __init__(self, api: AsyncClient, metrics: Metrics, is_leader: Callable[[], bool]) -> None:
        self._api, self._metrics, self._is_leader = api, metrics, is_leader

    async def serve(self, request: web.Request) -> web.Response:
        user = await authenticate(self._api, request)
        who = {"user": user.get("username"), **{key: user.get(key) for key in ("uid", "groups", "extra")}}
        review = {"spec": {**who, "nonResourceAttributes": {"verb": "get", "path": PATH}}}
        if not (await self._api.request("POST", _ACCESS_REVIEWS, review))["status"].get("allowed"):
            raise web.HTTPForbidden(text="bind the ClusterRole rtj-metrics to this account")
        body = (
            await self._metrics.render() if self._is_leader() else b""
        )  # a standby's metrics would hide the lack of a leader
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
