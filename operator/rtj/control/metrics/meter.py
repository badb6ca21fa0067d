"""Takes the measurements. A pass pays only for its stopwatch and its job's tally: a scrape works out the rest."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.control.cache import Cache
from rtj.control.metrics import guests, jobs
from rtj.control.metrics.tally import Tally
from rtj.control.queue import Pass, WorkQueue
from rtj.policy.situation import Link

_PASS_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 5, 30)


@dataclass
class _Families(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class Meter:
    def __init__(self, cache: Cache, queue: WorkQueue, links_of: Callable[[Iterable[Pod]], Mapping[str, Link]]) -> None:
        self._cache, self._queue, self._links_of = cache, queue, links_of
        self._tallies: dict[str, Tally] = {}  # by the job's uid, oldest first
        self._registry = registry = CollectorRegistry()
        self._passes = Histogram(
            "rtj_operator_pass_duration_seconds",
            "Passes over jobs, with their waits for the API server",
            buckets=_PASS_BUCKETS,
            registry=registry,
        )
        self._failures = Counter("rtj_operator_pass_failures", "Passes that ended in an error", registry=registry)
        ProcessCollector(registry=registry)

    def measuring(self, run_pass: Pass) -> Pass:
        async def measured(key: str) -> float | None:
            self._follow(key)  # every change of a job brings a pass, so the tally misses none
            with self._passes.time(), self._failures.count_exceptions():
                return await run_pass(key)

        return measured

    async def render(self) -> bytes:
        """The text grows with the jobs, so a thread writes it, from what no pass will change."""
        tallied = [jobs.Tallied(job, self._tallies[uid].totals) for uid, job in self._followed_jobs()]
        at_once = [*self._gauges(each.job for each in tallied), *guests.families(self._cache.groups)]
        families = chain(self._own(), jobs.families(tallied, time.time()), at_once)
        return await asyncio.to_thread(generate_latest, _Families(families))

    def _follow(self, uid: str) -> Job | None:
        if (job := self._cache.jobs.get(uid)) is None:
            self._tallies.pop(uid, None)
        elif tally := self._tallies.get(uid):
            tally.follow(job.status)
        else:
            self._tallies[uid] = Tally(job.status)
        return job

    def _followed_jobs(self) -> list[tuple[str, Job]]:
        return [(uid, job) for uid in list(self._tallies) if (job := self._follow(uid))]

    def _own(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [each for each in family.samples if not each.name.endswith("_created")]
            yield family

    def _gauges(self, all_jobs: Iterable[Job]) -> Iterator[Metric]:
        pods = [pod for job in all_jobs for pod in self._cache.pods_of(job)]
        pods += [guest.pod for group in self._cache.groups.by_key.values() for guest in group.guests.values()]
        links = sum(link.lost_at is None for link in self._links_of(pods).values())
        yield GaugeMetricFamily("rtj_operator_queue_depth", "Jobs that wait for a pass", self._queue.depth)
        yield GaugeMetricFamily("rtj_operator_links", "Sidecars that the operator hears from", links)
        running = sum(pod.started_at is not None for pod in pods)
        yield GaugeMetricFamily("rtj_operator_running_pods", "Pods whose sidecar should have a link", running)
