"""Finds the pods that have held a rank, and reads or streams their logs from the API server, for `rtj logs`."""

import contextlib
import re
import time
from collections.abc import Generator, Iterator

from rtj.api import names
from rtj.api.model import Json, parse_time
from rtj.cli import jobs
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.errors import RtjError
from rtj.kube.errors import ApiError, is_transient
from rtj.kube.protocol import PODS
from rtj.kube.sync_client import SyncClient
from trainer_sidecar.protocol import log_lines
from trainer_sidecar.protocol.launching import LauncherKind

_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(\.\d+)?(Z|[+-]\d\d:\d\d) ")
_READ_TIMEOUT_SECONDS = 10.0  # the API server waits far longer for a node that is gone
_NO_LOG_CODES = (400, 404)  # its container has not started, or it is gone

MAX_PODS = 32
_PEEK_BYTES = str(1 << 18)


class PodLog:
    """The log of one pod's trainer container. Each request continues where the last ended, and repeats no line."""

    def __init__(self, cluster: SyncClient, pod: Pod, body: Json) -> None:
        self.pod = pod
        self._cluster = cluster
        self._container = body["metadata"].get("annotations", {}).get(names.TRAINER_ANNOTATION, names.TRAINER_CONTAINER)
        self._time = 0.0
        # sinceTime takes whole seconds, so the next request repeats the lines of the newest second.
        self._second: str | None = None
        self._seen: set[int] = set()  # the hashes of those lines

    def read(self, **query: str) -> Generator[tuple[float, str], None, None]:
        """Make one request, and yield the time and text of each line that was not yielded before."""
        query = {"container": self._container, "timestamps": "true", **query}
        query |= {"sinceTime": self._second} if self._second else {}
        path, seen = self._cluster.within(PODS, self.pod.name, "log"), frozenset(self._seen)
        silence_seconds = jobs.RENEW_SECONDS if "follow" in query else _READ_TIMEOUT_SECONDS
        try:
            for data in self._cluster.lines(path, silence_seconds, **query):
                if hash(data) not in seen:
                    yield self._parse_line(data)
        except ApiError as error:
            if error.code not in _NO_LOG_CODES:
                raise

    def stream(self) -> Iterator[tuple[float, str]]:
        """Yield new lines until the trainer has ended or the pod is gone.

        A quiet stream is reopened, since it may have stalled for good. That happens on the API server's old connection
        to a node that has been unreachable.
        """
        pause = jobs.FIRST_PAUSE_SECONDS
        while True:
            began = time.monotonic()
            try:
                # Read the pod first: if its trainer had ended by then, the stream below has the whole log.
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

    def _parse_line(self, data: bytes) -> tuple[float, str]:
        """Split a line into its time and text, and remember it so that the next request can skip it."""
        text = data.decode(errors="replace")
        if stamp := _TIMESTAMP.match(text):  # the continuation of an overlong line has no timestamp
            with contextlib.suppress(ValueError):  # but it may begin with text that looks like one
                self._time, text = parse_time(stamp[0].rstrip()), text[stamp.end() :]
                if (second := stamp[1] + stamp[3]) > (self._second or ""):
                    self._second, self._seen = second, set()
        self._seen.add(hash(data))
        return self._time, text


def selector(job: Job, node_rank: int | None) -> str:
    of_job = f"{names.JOB_NAME_LABEL}={job.name}"
    return of_job if node_rank is None else f"{of_job},{names.NODE_RANK_LABEL}={node_rank}"


def node_rank_of(job: Job, rank: int | None, ranks_per_pod: int) -> int | None:
    """Return the node rank of the pod that has the output of `rank`, or None if all pods are needed."""
    if job.spec.launcher.kind is LauncherKind.MPI:
        return 0  # mpirun gathers the output of all
    return None if rank is None else rank // ranks_per_pod


def with_node_rank(cluster: SyncClient, job: Job, node_rank: int | None) -> list[PodLog]:
    bodies = cluster.each(cluster.within(PODS), labelSelector=selector(job, node_rank))
    return [PodLog(cluster, pod, each) for each in bodies if (pod := Pod.from_json(each)) and pod.job_uid == job.uid]


def formerly_with_node_rank(cluster: SyncClient, job: Job, node_rank: int | None) -> list[PodLog]:
    """Return the logs of a few pods whose node rank has changed, as in a swap or a resize.

    A pod's name holds the node rank that it was created with. Pods that began with `node_rank` come first.
    """
    if node_rank is None or job.status.attempt < 2:
        return []
    moved = []
    for metadata in cluster.metadata(cluster.within(PODS), labelSelector=selector(job, None)):
        first, now = metadata["name"].split("-")[-2:][0], metadata["labels"].get(names.NODE_RANK_LABEL)
        if now not in (first, str(node_rank)):
            moved.append((first != str(node_rank), metadata["name"]))
    bodies = (cluster.find(cluster.within(PODS, name)) for _, name in sorted(moved)[: MAX_PODS // 4])
    pods = [(Pod.from_json(each), each) for each in bodies if each]
    return [PodLog(cluster, pod, body) for pod, body in pods if pod and pod.job_uid == job.uid]


def read_ranks_per_pod(cluster: SyncClient, job: Job) -> int | None:
    """Return the ranks per pod from the first pod's log. A flag to torchrun may override the number in the spec."""
    for log in with_node_rank(cluster, job, 0):
        try:
            with contextlib.closing(log.read(limitBytes=_PEEK_BYTES)) as lines:
                for _, text in lines:
                    if (start := log_lines.parse_marker(text)) and start.ranks:
                        return start.ranks
        except RtjError as error:
            if not is_transient(error):
                raise
    return None
