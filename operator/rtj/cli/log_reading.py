"""Merges pods' logs and a job's incidents into one stream. Threads only fetch; the main one decides and prints."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

from rtj.api.model import Json
from rtj.api.status import Phase
from rtj.cli import jobs, log_sources, output, watching
from rtj.cli.log_backlog import Backlog
from rtj.cli.pod_logs import PodLog
from rtj.cluster.pods import Pod
from rtj.errors import RtjError
from rtj.kube.errors import is_transient
from rtj.kube.protocol import PODS
from rtj.kube.sync_client import SyncClient
from rtj.plurals import plural
from rtj.report import job_state
from rtj.report.job_view import JobView
from rtj.report.log_filter import LogEntry, LogQuery, PodLogFilter, incident_entries
from rtj.text import Tone
from trainer_sidecar.protocol.launching import LauncherKind
from trainer_sidecar.protocol.log_lines import TAG_RANKS_ENV

_BACKLOG = 1000  # a slow reader holds up the streams, and fills no memory
_LAST_LINES_SECONDS = 3.0  # a pod on a lost node never ends its stream
_MIXED = (
    "rtj: this pod's ranks write to one stream, so other ranks' lines may be here."
    f' With {TAG_RANKS_ENV}="true" in the trainer\'s env, the ranks that rtj starts are told apart.'
)

Item = TypeVar("Item")


def show(cluster: SyncClient, name: str, wish: LogQuery, tail: int, follow: bool) -> None:
    body = jobs.fetch(cluster, name)
    case = JobView(jobs.parsed(body), jobs.created_at(body), time.time(), jobs.history_of(cluster, body))
    reader = _Reader(cluster, case, wish, follow)
    reader.show_the_past(tail)
    if follow:
        reader.follow(body)


class _Reader:
    def __init__(self, cluster: SyncClient, case: JobView, wish: LogQuery, follow: bool) -> None:
        self._cluster, self._case, self._wish, self._will_follow = cluster, case, wish, follow
        self._seen_ranks_per_pod = log_sources.ranks_per_pod(cluster, case.job) if wish.rank != 0 else None
        self._sieves: dict[str, PodLogFilter] = {}  # by pod's uid
        self._past: list[PodLog] = []
        self._streams = 0
        self._watched: set[int | None] = set()
        self._told_until = 0.0
        self._is_deleted = self._said_mixed = False
        self._tasks: queue.Queue[Callable[[], None]] = queue.Queue(_BACKLOG)
        self._check_wish()

    def show_the_past(self, tail: int) -> None:
        cluster, job, backlog = self._cluster, self._case.job, Backlog(tail)
        self._past = log_sources.with_node_rank(cluster, job, self._node_rank)
        self._past += log_sources.formerly_with_node_rank(cluster, job, self._node_rank)
        for log in self._past:
            sieve = self._sieves[log.pod.uid] = PodLogFilter(self._wish, log.pod, self._case, self._ranks_per_pod)
            try:
                backlog.add(entry for line in log.read() if (entry := sieve.sift(*line)))
            except RtjError as error:
                if not is_transient(error):
                    raise
                output.note(f"rtj: the log of pod {log.pod.name} can't be had: {log.pod.node} does not answer.")
        if backlog.is_empty:
            output.note(f"rtj: {self._why_empty()}")
        self._print(backlog.merged_with(self._new_notices()))

    def follow(self, body: Json) -> None:
        if self._is_over:
            return
        for log in self._past:
            self._stream(log)
        self._watch_pods()
        self._spawn(watching.versions_of(self._cluster, body), self._on_job, self._on_deletion)
        while not self._is_over:
            self._tasks.get()()
        for log in log_sources.with_node_rank(self._cluster, self._case.job, self._node_rank):
            self._adopt(log)  # a short life may be over before the watch has told of it
        self._drain()
        ending = f"{self._case.job.name} was deleted." if self._is_deleted else job_state.headline(self._case)
        output.note(f"rtj: {ending}" if self._job_is_over else f"rtj: attempt {self._wish.attempt} has ended.")

    # What is wanted.

    @property
    def _ranks_per_pod(self) -> int:
        return self._seen_ranks_per_pod or self._case.job.spec.ranks_per_pod

    @property
    def _node_rank(self) -> int | None:
        return log_sources.node_rank_of(self._case.job, self._wish.rank, self._ranks_per_pod)

    @property
    def _job_is_over(self) -> bool:
        return self._is_deleted or (self._case.status.is_over and not self._case.status.live)

    @property
    def _is_over(self) -> bool:
        status, attempt = self._case.status, self._wish.attempt
        has_ended = attempt is not None and attempt <= status.attempt - (status.live is not None)
        return self._job_is_over or has_ended

    def _check_wish(self) -> None:
        job, wish, status = self._case.job, self._wish, self._case.status
        if self._node_rank is None and job.spec.replicas > log_sources.MAX_PODS:
            raise RtjError(
                f"{job.name} has {job.spec.replicas:,} pods, too many for --all-ranks: pick one with --rank."
            )
        may_come = self._will_follow and not status.is_over
        if wish.attempt and wish.attempt > status.attempt and not may_come:
            raise RtjError(f"{job.name} has had {plural(status.attempt, 'attempt')}: pass a lower --attempt, or none.")
        pods = max(job.spec.replicas, *(each.replicas for each in self._case.history.points), status.replicas)
        mpi = job.spec.launcher.mpi if job.spec.launcher.kind is LauncherKind.MPI else None
        ranks = (mpi and mpi.processes) or pods * self._ranks_per_pod
        is_sure = (
            self._seen_ranks_per_pod or not may_come or (status.phase is Phase.RUNNING and not status.reaches_torchrun)
        )
        if (
            wish.rank
            and wish.rank >= ranks
            and is_sure
            and all(wish.rank != each.rank for each in self._case.incidents)
        ):
            raise RtjError(f"{job.name} has no rank {wish.rank}: pass a --rank from 0 to {ranks - 1}.")

    def _why_empty(self) -> str:
        status, wish = self._case.status, self._wish
        whose = "the job" if wish.rank is None else f"rank {wish.rank}"
        if status.attempt < (wish.attempt or 1) and not status.is_over:
            return f"{whose} has written nothing yet. `rtj status` says how far the job has got."
        when = f" in attempt {wish.attempt}" if wish.attempt else ""
        return f"no pod has a log of {whose}{when}. Kubernetes drops a log with its pod; rtj keeps what incidents hold."

    # Following.

    def _spawn(
        self, items: Iterator[Item], on_item: Callable[[Item], None], on_end: Callable[[], None] = lambda: None
    ) -> None:
        def fetch() -> None:
            try:
                for item in items:
                    self._tasks.put(partial(on_item, item))
                self._tasks.put(on_end)
            except Exception as error:
                self._tasks.put(partial(_raise, error))

        threading.Thread(target=fetch, daemon=True).start()

    def _watch_pods(self) -> None:
        if (node_rank := self._node_rank) not in self._watched:
            self._watched.add(node_rank)
            labels = log_sources.selector(self._case.job, node_rank)
            path = self._cluster.within(PODS)
            once = partial(self._cluster.watch, path, watching.RENEW_SECONDS, labelSelector=labels)
            self._spawn(watching.again_and_again(once, is_quiet=True), self._on_pod)

    def _on_pod(self, event: Json) -> None:
        pod = Pod.from_json(event["object"])
        if pod and pod.job_uid == self._case.job.uid and event["type"] != "DELETED":
            self._adopt(PodLog(self._cluster, pod, event["object"]))

    def _adopt(self, log: PodLog) -> None:
        if log.pod.uid not in self._sieves and (log.pod.started_at or log.pod.termination):
            self._sieves[log.pod.uid] = PodLogFilter(self._wish, log.pod, self._case, self._ranks_per_pod)
            self._stream(log)

    def _stream(self, log: PodLog) -> None:
        sieve = self._sieves[log.pod.uid]

        def on_line(line: tuple[float, str]) -> None:
            if entry := sieve.sift(*line):
                self._print([entry])

        def on_end() -> None:
            self._streams -= 1

        self._streams += 1
        self._spawn(log.follow(), on_line, on_end)

    def _on_job(self, body: Json) -> None:
        self._case = replace(self._case, job=jobs.parsed(body), now=time.time())
        self._print(self._new_notices())
        status = self._case.status
        if (
            self._wish.rank
            and not self._seen_ranks_per_pod
            and status.reaches_torchrun
            and status.phase is Phase.RUNNING
        ):
            self._seen_ranks_per_pod = log_sources.ranks_per_pod(self._cluster, self._case.job) or self._ranks_per_pod
            self._watch_pods()

    def _on_deletion(self) -> None:
        self._is_deleted = True

    def _drain(self) -> None:
        """Pods that go on to another attempt never fall silent."""
        deadline = time.monotonic() + _LAST_LINES_SECONDS
        while self._streams and (left := deadline - time.monotonic()) > 0:
            try:
                self._tasks.get(timeout=left)()
            except queue.Empty:
                return
            if self._job_is_over:
                deadline = time.monotonic() + _LAST_LINES_SECONDS

    # Printing.

    def _new_notices(self) -> Iterator[LogEntry]:
        for incident, attempt in zip(self._case.incidents, self._case.attempts, strict=True):
            if incident.time > self._told_until:
                self._told_until, rank = incident.time, incident.rank
                is_shown = rank is not None and any(each.has_shown(attempt, rank) for each in self._sieves.values())
                yield from incident_entries(self._wish, incident, attempt, is_shown)

    def _print(self, entries: Iterable[LogEntry]) -> None:
        if not self._said_mixed and not self._wish.every_culprit and any(s.is_mixed for s in self._sieves.values()):
            self._said_mixed = True
            output.note(_MIXED, Tone.FAINT)
        output.show(entry.line for entry in entries)


def _raise(error: Exception) -> None:
    raise error
