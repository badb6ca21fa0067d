"""`rtj logs`: prints a rank's output through all of its pods and attempts, with the job's incidents in between.

It reads the logs of the rank's few pods (`pod_logs`) into a `Backlog`, and prints the lines in order of time.
With `--follow` it then streams the logs, and watches the job and its pods. Each stream has a thread that only fetches
and puts tasks on a queue. The main thread runs the tasks, so it alone changes state and prints. `rtj.report.log_filter`
decides which lines belong to the rank.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

from rtj.api.model import Json
from rtj.api.status import Phase
from rtj.cli import jobs, output, pod_logs
from rtj.cli.pod_logs import MAX_PODS, PodLog
from rtj.cluster.pods import Pod
from rtj.errors import RtjError
from rtj.kube.errors import is_transient
from rtj.kube.protocol import PODS
from rtj.kube.sync_client import SyncClient
from rtj.report import job_state
from rtj.report.job_view import JobView
from rtj.report.log_filter import LogEntry, LogQuery, PodLogFilter, incident_entries
from rtj.text import Tone, plural
from trainer_sidecar.protocol.launching import LauncherKind
from trainer_sidecar.protocol.log_lines import TAG_RANKS_ENV

MAX_BACKLOG_MEBIBYTES = 1024
_LINE_OVERHEAD_BYTES = 200

_QUEUE_SIZE = 1000  # if stdout is read slowly, the streams block rather than fill memory
_LAST_LINES_SECONDS = 3.0  # a pod on a lost node never ends its stream
_MIXED_RANKS_NOTE = (
    "rtj: this pod's ranks write to one stream, so other ranks' lines may be here."
    f' With {TAG_RANKS_ENV}="true" in the trainer\'s env, the ranks that rtj starts are told apart.'
)

Item = TypeVar("Item")


class Backlog:
    """The past lines of several pods, held in memory until they can be sorted by time."""

    def __init__(self, tail: int) -> None:
        """Keep the last `tail` lines, or all if `tail` is negative."""
        self._tail = tail
        self._logs: list[deque[LogEntry]] = []
        self._bytes = 0
        self.is_empty = True

    def add(self, entries: Iterable[LogEntry]) -> None:
        """Add one pod's log. Its order is kept even where its timestamps run backwards."""
        latest, log = 0.0, deque[LogEntry]()
        self._logs.append(log)
        for entry in entries:
            latest, self.is_empty = max(latest, entry.time), False
            log.append(entry._replace(time=latest))
            self._bytes += _size(entry)
            if 0 <= self._tail < len(log):
                self._bytes -= _size(log.popleft())
            if self._bytes > MAX_BACKLOG_MEBIBYTES << 20:
                raise RtjError(
                    f"These logs take more than the limit of {MAX_BACKLOG_MEBIBYTES:,} MiB to put in order: "
                    "ask for less with --tail, --rank or --attempt."
                )

    def merged_with(self, incident_lines: Iterable[LogEntry]) -> list[LogEntry]:
        """Return the lines and the `incident_lines` in order of time, cut to the tail."""
        entries = sorted(
            [*(entry for log in self._logs for entry in log), *incident_lines], key=lambda entry: entry.time
        )
        return entries if self._tail < 0 else entries[max(0, len(entries) - self._tail) :]


def _size(entry: LogEntry) -> int:
    return len(entry.line.text) + _LINE_OVERHEAD_BYTES


def show(cluster: SyncClient, name: str, query: LogQuery, tail: int, follow: bool) -> None:
    """Print the job's past output, and with `follow` its new output until the job or the queried attempt ends."""
    body = jobs.fetch(cluster, name)
    view = JobView(jobs.parse(body), jobs.created_at(body), time.time(), jobs.history_of(cluster, body))
    printer = _LogPrinter(cluster, view, query, follow)
    printer.print_past(tail)
    if follow:
        printer.print_until_over(body)


class _LogPrinter:
    """The state of one `rtj logs` command."""

    def __init__(self, cluster: SyncClient, view: JobView, query: LogQuery, follow: bool) -> None:
        self._cluster, self._view, self._query, self._follow = cluster, view, query, follow
        self._seen_ranks_per_pod = pod_logs.read_ranks_per_pod(cluster, view.job) if query.rank != 0 else None
        self._filters: dict[str, PodLogFilter] = {}  # by pod's uid
        self._past: list[PodLog] = []
        self._streams = 0
        self._watched: set[int | None] = set()
        self._incidents_printed_until = 0.0
        self._is_deleted = self._noted_mixed = False
        self._tasks: queue.Queue[Callable[[], None]] = queue.Queue(_QUEUE_SIZE)
        self._validate_query()

    def print_past(self, tail: int) -> None:
        cluster, job, backlog = self._cluster, self._view.job, Backlog(tail)
        self._past = pod_logs.with_node_rank(cluster, job, self._node_rank)
        self._past += pod_logs.formerly_with_node_rank(cluster, job, self._node_rank)
        for log in self._past:
            log_filter = self._filters[log.pod.uid] = PodLogFilter(
                self._query, log.pod, self._view, self._ranks_per_pod
            )
            try:
                backlog.add(entry for line in log.read() if (entry := log_filter.filter_line(*line)))
            except RtjError as error:
                if not is_transient(error):
                    raise
                output.stderr(f"rtj: the log of pod {log.pod.name} can't be read: {log.pod.node} does not answer.")
        if backlog.is_empty:
            output.stderr(f"rtj: {self._why_empty()}")
        self._print(backlog.merged_with(self._new_incident_entries()))

    def print_until_over(self, body: Json) -> None:
        if self._is_over:
            return
        for log in self._past:
            self._start_stream(log)
        self._watch_pods()
        self._fetch_in_thread(jobs.watch_job(self._cluster, body), self._on_job, self._on_deletion)
        while not self._is_over:
            self._tasks.get()()
        for log in pod_logs.with_node_rank(self._cluster, self._view.job, self._node_rank):
            self._stream_if_new(log)  # a short-lived pod may end before the watch reports it
        self._drain()
        ending = f"{self._view.job.name} was deleted." if self._is_deleted else job_state.headline(self._view)
        output.stderr(f"rtj: {ending}" if self._job_is_over else f"rtj: attempt {self._query.attempt} has ended.")

    @property
    def _ranks_per_pod(self) -> int:
        return self._seen_ranks_per_pod or self._view.job.spec.ranks_per_pod

    @property
    def _node_rank(self) -> int | None:
        return pod_logs.node_rank_of(self._view.job, self._query.rank, self._ranks_per_pod)

    @property
    def _job_is_over(self) -> bool:
        return self._is_deleted or (self._view.status.is_over and not self._view.status.live)

    @property
    def _is_over(self) -> bool:
        status, attempt = self._view.status, self._query.attempt
        has_ended = attempt is not None and attempt <= status.attempt - (status.live is not None)
        return self._job_is_over or has_ended

    def _validate_query(self) -> None:
        """Raise if the query names too many pods, or an attempt or a rank that the job can't have."""
        job, query, status = self._view.job, self._query, self._view.status
        if self._node_rank is None and job.spec.replicas > MAX_PODS:
            raise RtjError(
                f"{job.name} has {job.spec.replicas:,} pods, too many for --all-ranks: pick one with --rank."
            )
        may_come = self._follow and not status.is_over
        if query.attempt and query.attempt > status.attempt and not may_come:
            raise RtjError(f"{job.name} has had {plural(status.attempt, 'attempt')}: pass a lower --attempt, or none.")
        pods = max(job.spec.replicas, *(each.replicas for each in self._view.history.points), status.replicas)
        mpi = job.spec.launcher.mpi if job.spec.launcher.kind is LauncherKind.MPI else None
        ranks = (mpi and mpi.processes) or pods * self._ranks_per_pod
        is_sure = (
            self._seen_ranks_per_pod or not may_come or (status.phase is Phase.RUNNING and not status.reaches_torchrun)
        )
        if (
            query.rank
            and query.rank >= ranks
            and is_sure
            and all(query.rank != each.rank for each in self._view.incidents)
        ):
            raise RtjError(f"{job.name} has no rank {query.rank}: pass a --rank from 0 to {ranks - 1}.")

    def _why_empty(self) -> str:
        status, query = self._view.status, self._query
        whose = "the job" if query.rank is None else f"rank {query.rank}"
        if status.attempt < (query.attempt or 1) and not status.is_over:
            return f"{whose} has written nothing yet. `rtj status` says how far the job has got."
        when = f" in attempt {query.attempt}" if query.attempt else ""
        return f"no pod has a log of {whose}{when}. A log is deleted with its pod, and only incidents keep some lines."

    # Streaming.

    def _fetch_in_thread(
        self, items: Iterator[Item], on_item: Callable[[Item], None], on_end: Callable[[], None] = lambda: None
    ) -> None:
        """Iterate over `items` in a new thread. `on_item`, `on_end` and any error are run on the main thread."""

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
            labels = pod_logs.selector(self._view.job, node_rank)
            path = self._cluster.within(PODS)
            once = partial(self._cluster.watch, path, jobs.RENEW_SECONDS, labelSelector=labels)
            self._fetch_in_thread(jobs.retry_stream(once, is_quiet=True), self._on_pod)

    def _on_pod(self, event: Json) -> None:
        pod = Pod.from_json(event["object"])
        if pod and pod.job_uid == self._view.job.uid and event["type"] != "DELETED":
            self._stream_if_new(PodLog(self._cluster, pod, event["object"]))

    def _stream_if_new(self, log: PodLog) -> None:
        if log.pod.uid not in self._filters and (log.pod.started_at or log.pod.termination):
            self._filters[log.pod.uid] = PodLogFilter(self._query, log.pod, self._view, self._ranks_per_pod)
            self._start_stream(log)

    def _start_stream(self, log: PodLog) -> None:
        log_filter = self._filters[log.pod.uid]

        def on_line(line: tuple[float, str]) -> None:
            if entry := log_filter.filter_line(*line):
                self._print([entry])

        def on_end() -> None:
            self._streams -= 1

        self._streams += 1
        self._fetch_in_thread(log.stream(), on_line, on_end)

    def _on_job(self, body: Json) -> None:
        self._view = replace(self._view, job=jobs.parse(body), now=time.time())
        self._print(self._new_incident_entries())
        status = self._view.status
        if (
            self._query.rank
            and not self._seen_ranks_per_pod
            and status.reaches_torchrun
            and status.phase is Phase.RUNNING
        ):
            self._seen_ranks_per_pod = pod_logs.read_ranks_per_pod(self._cluster, self._view.job) or self._ranks_per_pod
            self._watch_pods()

    def _on_deletion(self) -> None:
        self._is_deleted = True

    def _drain(self) -> None:
        """Print the streams' last lines, with a deadline: a pod that joins the next attempt goes on writing."""
        deadline = time.monotonic() + _LAST_LINES_SECONDS
        while self._streams and (left := deadline - time.monotonic()) > 0:
            try:
                self._tasks.get(timeout=left)()
            except queue.Empty:
                return
            if self._job_is_over:
                deadline = time.monotonic() + _LAST_LINES_SECONDS

    # Printing.

    def _new_incident_entries(self) -> Iterator[LogEntry]:
        for incident, attempt in zip(self._view.incidents, self._view.attempts, strict=True):
            if incident.time > self._incidents_printed_until:
                self._incidents_printed_until, rank = incident.time, incident.rank
                is_shown = rank is not None and any(each.has_shown(attempt, rank) for each in self._filters.values())
                yield from incident_entries(self._query, incident, attempt, is_shown)

    def _print(self, entries: Iterable[LogEntry]) -> None:
        if not self._noted_mixed and not self._query.every_culprit and any(s.is_mixed for s in self._filters.values()):
            self._noted_mixed = True
            output.stderr(_MIXED_RANKS_NOTE, Tone.FAINT)
        output.print_lines(entry.line for entry in entries)


def _raise(error: Exception) -> None:
    raise error
