"""One pod's log, read in as many requests as it takes, and no line twice.

Finds the few pods that hold a rank's output, in a job of any size.

The past lines of several pods, held until they can be put in order.

Merges pods' logs and a job's incidents into one stream. Threads only fetch; the main one decides and prints.
"""

import contextlib
import queue
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

from rtj.api import names
from rtj.api.model import Json, parse_time
from rtj.api.status import Phase
from rtj.cli import jobs, output
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.errors import RtjError
from rtj.kube.errors import ApiError, is_transient
from rtj.kube.protocol import PODS
from rtj.kube.sync_client import SyncClient
from rtj.plurals import plural
from rtj.report import job_state
from rtj.report.job_view import JobView
from rtj.report.log_filter import LogEntry, LogQuery, PodLogFilter, incident_entries
from rtj.text import Tone
from trainer_sidecar.protocol import log_lines
from trainer_sidecar.protocol.launching import LauncherKind
from trainer_sidecar.protocol.log_lines import TAG_RANKS_ENV

_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(\.\d+)?(Z|[+-]\d\d:\d\d) ")
_READ_TIMEOUT_SECONDS = 10.0  # the API server waits far longer for a node that is gone
_NO_LOG = (400, 404)  # its container has not started, or it is gone

MAX_PODS = 32
_PEEK_BYTES = str(1 << 18)

MAX_BACKLOG_MEBIBYTES = 1024
_BYTES_AROUND_A_LINE = 200

_QUEUE_SIZE = 1000  # a slow reader holds up the streams, and fills no memory
_LAST_LINES_SECONDS = 3.0  # a pod on a lost node never ends its stream
_MIXED = (
    "rtj: this pod's ranks write to one stream, so other ranks' lines may be here."
    f' With {TAG_RANKS_ENV}="true" in the trainer\'s env, the ranks that rtj starts are told apart.'
)

Item = TypeVar("Item")


class PodLog:
    def __init__(self, cluster: SyncClient, pod: Pod, body: Json) -> None:
        self.pod = pod
        self._cluster = cluster
        self._container = body["metadata"].get("annotations", {}).get(names.TRAINER_ANNOTATION, names.TRAINER_CONTAINER)
        self._time = 0.0
        # A request can only begin at a whole second, so the lines of the newest are remembered.
        self._second: str | None = None
        self._seen: set[int] = set()  # their hashes

    def read(self, **query: str) -> Generator[tuple[float, str], None, None]:
        """Yield the lines that are new, with their times."""
        query = {"container": self._container, "timestamps": "true", **query}
        query |= {"sinceTime": self._second} if self._second else {}
        path, seen = self._cluster.within(PODS, self.pod.name, "log"), frozenset(self._seen)
        silence_seconds = jobs.RENEW_SECONDS if "follow" in query else _READ_TIMEOUT_SECONDS
        try:
            for data in self._cluster.lines(path, silence_seconds, **query):
                if hash(data) not in seen:
                    yield self._take(data)
        except ApiError as error:
            if error.code not in _NO_LOG:
                raise

    def follow(self) -> Iterator[tuple[float, str]]:
        """Go on until the trainer has ended or the pod is gone.

        A stream can stall for good, as on the API server's old connection to a node that has been away.
        """
        pause = jobs.FIRST_PAUSE_SECONDS
        while True:
            began = time.monotonic()
            try:
                # Asked first: the stream of a container that has ended is its last.
                body = self._cluster.find(self._cluster.within(PODS, self.pod.name))
                pod = Pod.from_json(body) if body else None
                if pod is None or pod.uid != self.pod.uid:
                    return
                for line in self.read(follow="true"):
                    pause = jobs.FIRST_PAUSE_SECONDS
                    yield line
                if pod.termination:
                    return
            except RtjError as error:
                if not is_transient(error):
                    raise
                was_quiet = time.monotonic() - began >= jobs.RENEW_SECONDS
                pause = jobs.FIRST_PAUSE_SECONDS if was_quiet else min(2 * pause, jobs.LONGEST_PAUSE_SECONDS)
            time.sleep(pause)

    def _take(self, data: bytes) -> tuple[float, str]:
        text = data.decode(errors="replace")
        if stamp := _STAMP.match(text):  # the rest of an overlong line has none
            with contextlib.suppress(ValueError):  # but may begin with what looks like one
                self._time, text = parse_time(stamp[0].rstrip()), text[stamp.end() :]
                if (second := stamp[1] + stamp[3]) > (self._second or ""):
                    self._second, self._seen = second, set()
        self._seen.add(hash(data))
        return self._time, text


def _selector(job: Job, node_rank: int | None) -> str:
    of_job = f"{names.JOB_NAME_LABEL}={job.name}"
    return of_job if node_rank is None else f"{of_job},{names.NODE_RANK_LABEL}={node_rank}"


def _node_rank_of(job: Job, rank: int | None, ranks_per_pod: int) -> int | None:
    """None is all of them."""
    if job.spec.launcher.kind is LauncherKind.MPI:
        return 0  # mpirun gathers the output of all
    return None if rank is None else rank // ranks_per_pod


def _logs_with_node_rank(cluster: SyncClient, job: Job, node_rank: int | None) -> list[PodLog]:
    bodies = cluster.each(cluster.within(PODS), labelSelector=_selector(job, node_rank))
    return [PodLog(cluster, pod, each) for each in bodies if (pod := Pod.from_json(each)) and pod.job_uid == job.uid]


def _logs_formerly_with_node_rank(cluster: SyncClient, job: Job, node_rank: int | None) -> list[PodLog]:
    """Pods trade node ranks in a swap or a resize. A pod's name has the one that it was made with."""
    if node_rank is None or job.status.attempt < 2:
        return []
    moved = []
    for metadata in cluster.metadata(cluster.within(PODS), labelSelector=_selector(job, None)):
        first, now = metadata["name"].split("-")[-2:][0], metadata["labels"].get(names.NODE_RANK_LABEL)
        if now not in (first, str(node_rank)):
            moved.append((first != str(node_rank), metadata["name"]))
    bodies = (cluster.find(cluster.within(PODS, name)) for _, name in sorted(moved)[: MAX_PODS // 4])
    pods = [(Pod.from_json(each), each) for each in bodies if each]
    return [PodLog(cluster, pod, body) for pod, body in pods if pod and pod.job_uid == job.uid]


def _read_ranks_per_pod(cluster: SyncClient, job: Job) -> int | None:
    """A flag to torchrun overrides the spec, so only a log can tell."""
    for log in _logs_with_node_rank(cluster, job, 0):
        try:
            with contextlib.closing(log.read(limitBytes=_PEEK_BYTES)) as lines:
                for _, text in lines:
                    if (start := log_lines.parse_marker(text)) and start.ranks:
                        return start.ranks
        except RtjError as error:
            if not is_transient(error):
                raise
    return None


class Backlog:
    def __init__(self, tail: int) -> None:
        """A negative `tail` keeps all."""
        self._tail = tail
        self._logs: list[deque[LogEntry]] = []
        self._bytes = 0
        self.is_empty = True

    def add(self, entries: Iterable[LogEntry]) -> None:
        """Take one pod's log. Its times can run backwards, and its own order is the true one."""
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

    def merged_with(self, notices: Iterable[LogEntry]) -> list[LogEntry]:
        entries = sorted([*(entry for log in self._logs for entry in log), *notices], key=lambda entry: entry.time)
        return entries if self._tail < 0 else entries[max(0, len(entries) - self._tail) :]


def _size(entry: LogEntry) -> int:
    return len(entry.line.text) + _BYTES_AROUND_A_LINE


def show(cluster: SyncClient, name: str, wish: LogQuery, tail: int, follow: bool) -> None:
    body = jobs.fetch(cluster, name)
    case = JobView(jobs.parse(body), jobs.created_at(body), time.time(), jobs.history_of(cluster, body))
    reader = _LogPrinter(cluster, case, wish, follow)
    reader.show_the_past(tail)
    if follow:
        reader.follow(body)


class _LogPrinter:
    def __init__(self, cluster: SyncClient, case: JobView, wish: LogQuery, follow: bool) -> None:
        self._cluster, self._case, self._wish, self._will_follow = cluster, case, wish, follow
        self._seen_ranks_per_pod = _read_ranks_per_pod(cluster, case.job) if wish.rank != 0 else None
        self._sieves: dict[str, PodLogFilter] = {}  # by pod's uid
        self._past: list[PodLog] = []
        self._streams = 0
        self._watched: set[int | None] = set()
        self._told_until = 0.0
        self._is_deleted = self._said_mixed = False
        self._tasks: queue.Queue[Callable[[], None]] = queue.Queue(_QUEUE_SIZE)
        self._check_wish()

    def show_the_past(self, tail: int) -> None:
        cluster, job, backlog = self._cluster, self._case.job, Backlog(tail)
        self._past = _logs_with_node_rank(cluster, job, self._node_rank)
        self._past += _logs_formerly_with_node_rank(cluster, job, self._node_rank)
        for log in self._past:
            sieve = self._sieves[log.pod.uid] = PodLogFilter(self._wish, log.pod, self._case, self._ranks_per_pod)
            try:
                backlog.add(entry for line in log.read() if (entry := sieve.sift(*line)))
            except RtjError as error:
                if not is_transient(error):
                    raise
                output.stderr(f"rtj: the log of pod {log.pod.name} can't be had: {log.pod.node} does not answer.")
        if backlog.is_empty:
            output.stderr(f"rtj: {self._why_empty()}")
        self._print(backlog.merged_with(self._new_notices()))

    def follow(self, body: Json) -> None:
        if self._is_over:
            return
        for log in self._past:
            self._stream(log)
        self._watch_pods()
        self._spawn(jobs.watch_job(self._cluster, body), self._on_job, self._on_deletion)
        while not self._is_over:
            self._tasks.get()()
        for log in _logs_with_node_rank(self._cluster, self._case.job, self._node_rank):
            self._adopt(log)  # a short life may be over before the watch has told of it
        self._drain()
        ending = f"{self._case.job.name} was deleted." if self._is_deleted else job_state.headline(self._case)
        output.stderr(f"rtj: {ending}" if self._job_is_over else f"rtj: attempt {self._wish.attempt} has ended.")

    # What is wanted.

    @property
    def _ranks_per_pod(self) -> int:
        return self._seen_ranks_per_pod or self._case.job.spec.ranks_per_pod

    @property
    def _node_rank(self) -> int | None:
        return _node_rank_of(self._case.job, self._wish.rank, self._ranks_per_pod)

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
        if self._node_rank is None and job.spec.replicas > MAX_PODS:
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
            labels = _selector(self._case.job, node_rank)
            path = self._cluster.within(PODS)
            once = partial(self._cluster.watch, path, jobs.RENEW_SECONDS, labelSelector=labels)
            self._spawn(jobs.retry_stream(once, is_quiet=True), self._on_pod)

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
        self._case = replace(self._case, job=jobs.parse(body), now=time.time())
        self._print(self._new_notices())
        status = self._case.status
        if (
            self._wish.rank
            and not self._seen_ranks_per_pod
            and status.reaches_torchrun
            and status.phase is Phase.RUNNING
        ):
            self._seen_ranks_per_pod = _read_ranks_per_pod(self._cluster, self._case.job) or self._ranks_per_pod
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
            output.stderr(_MIXED, Tone.FAINT)
        output.print_lines(entry.line for entry in entries)


def _raise(error: Exception) -> None:
    raise error
