"""One pod's log, read in as many requests as it takes, and no line twice."""

import contextlib
import re
import time
from collections.abc import Generator, Iterator

from rtj.api import names
from rtj.api.model import Json, parse_time
from rtj.cli import watching
from rtj.cluster.pods import Pod
from rtj.errors import RtjError
from rtj.kube.errors import ApiError, is_transient
from rtj.kube.protocol import PODS
from rtj.kube.sync_client import SyncClient

_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(\.\d+)?(Z|[+-]\d\d:\d\d) ")
_PATIENCE_SECONDS = 10.0  # the API server waits far longer for a node that is gone
_NO_LOG = (400, 404)  # its container has not started, or it is gone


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
        silence_seconds = watching.RENEW_SECONDS if "follow" in query else _PATIENCE_SECONDS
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
        pause = watching.FIRST_PAUSE_SECONDS
        while True:
            began = time.monotonic()
            try:
                # Asked first: the stream of a container that has ended is its last.
                body = self._cluster.find(self._cluster.within(PODS, self.pod.name))
                pod = Pod.from_json(body) if body else None
                if pod is None or pod.uid != self.pod.uid:
                    return
                for line in self.read(follow="true"):
                    pause = watching.FIRST_PAUSE_SECONDS
                    yield line
                if pod.termination:
                    return
            except RtjError as error:
                if not is_transient(error):
                    raise
                was_quiet = time.monotonic() - began >= watching.RENEW_SECONDS
                pause = watching.FIRST_PAUSE_SECONDS if was_quiet else min(2 * pause, watching.LONGEST_PAUSE_SECONDS)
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
