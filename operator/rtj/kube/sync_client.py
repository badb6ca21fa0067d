"""Requests to the API server as the user, in plain JSON. Import it inside a command: it takes a while."""

import contextlib
import json
from collections.abc import Iterator
from urllib.parse import quote, urlencode

import urllib3
from kubernetes.client.rest import RESTClientObject

from rtj.api import names
from rtj.api.model import Json
from rtj.cli import inputs
from rtj.errors import RtjError
from rtj.kube import errors, kubeconfig
from rtj.kube.errors import ApiError

JOBS = f"/apis/{names.API_VERSION}/{names.PLURAL}"
PODS = "/api/v1/pods"
NODES = "/api/v1/nodes"
EVENTS = "/api/v1/events"

MAX_ANSWER_MEBIBYTES = 256
MAX_LINE_MEBIBYTES = 8  # an event of a watch is one line, and etcd takes objects of 1.5 MiB

_CONNECT_SECONDS = 10.0
_WATCH_SECONDS = 120  # then it is made anew, so a stall can't last
_PAGE_SIZE = 250
_LONGEST_HELD_BYTES = 8192
_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"


class SyncClient:
    """Every failure is a `RtjError`. Threads may share one."""

    def __init__(self, access: kubeconfig.Access, namespace: str | None, timeout_seconds: float) -> None:
        self.namespace = namespace or access.namespace
        self.usual_namespace = access.namespace
        self.context = access.context
        self.server: str = access.configuration.host
        self._access = access
        self._timeout_seconds = timeout_seconds
        access.configuration.keep_alive = True  # a log may be silent for hours
        if not access.configuration.verify_ssl:  # the kubeconfig asks for that
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        try:
            self._pool: urllib3.PoolManager = RESTClientObject(access.configuration).pool_manager
        except (ImportError, ValueError):
            raise RtjError("The proxy can't be used: give an http:// one, or install PySocks for SOCKS.") from None

    def within(self, collection: str, *rest: str, namespace: str | None = None) -> str:
        """Return the path of a collection, such as `PODS`, or of something in it, in the chosen namespace."""
        prefix, _, plural = collection.rpartition("/")
        parts = ["namespaces", namespace or self.namespace, plural, *rest]
        return "/".join([prefix, *(quote(part, safe="") for part in parts)])

    def get(self, path: str, **query: str) -> Json:
        return self.request("GET", path, None, **query)

    def find(self, path: str, **query: str) -> Json | None:
        """Return None for what does not exist, or what the user may not read."""
        try:
            return self.get(path, **query)
        except ApiError as error:
            if error.code in (403, 404):
                return None
            raise

    def request(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        """A PATCH is a merge patch."""
        with self._open(method, path, query, self._timeout_seconds, body) as response:
            return self._parse(self._read(response))

    def each(self, path: str, **query: str) -> Iterator[Json]:
        """Yield every item, with only one page in memory."""
        return self._items(path, query, "application/json")

    def names(self, path: str, **query: str) -> list[str]:
        return [metadata["name"] for metadata in self.metadata(path, **query)]

    def metadata(self, path: str, **query: str) -> Iterator[Json]:
        return (item["metadata"] for item in self._items(path, query, _ONLY_METADATA))

    def watch(self, path: str, seconds: int = _WATCH_SECONDS, /, **query: str) -> Iterator[Json]:
        """Yield events for a while. Without a `resourceVersion`, they begin with an ADDED for all that exists."""
        query = {"watch": "1", "timeoutSeconds": str(seconds), **query}
        for line in self.lines(path, seconds + min(seconds, self._timeout_seconds), **query):
            event = self._parse(line)
            if event["type"] == "ERROR":
                raise errors.explain_status(event["object"].get("code", 500), event["object"], path, self.server)
            yield event

    def lines(self, path: str, silence_seconds: float | None, **query: str) -> Iterator[bytes]:
        """Yield the lines of a long answer as they come."""
        with self._open("GET", path, query, silence_seconds) as response:
            pending = bytearray()
            while data := response.read1(1 << 16):
                *ended, rest = data.split(b"\n")
                for part in ended:
                    yield bytes(pending + part)
                    pending.clear()
                pending += rest
                if len(pending) > _LONGEST_HELD_BYTES and (end := pending.rfind(b"\r")) > 0:
                    yield bytes(pending[:end])  # a progress bar may not end its line for days
                    del pending[:end]
                if len(pending) > MAX_LINE_MEBIBYTES << 20:
                    yield bytes(pending)
                    pending.clear()
            if pending:
                yield bytes(pending)

    def _items(self, path: str, query: dict[str, str], accept: str) -> Iterator[Json]:
        query = {"limit": str(_PAGE_SIZE), **query}
        while True:
            with self._open("GET", path, query, self._timeout_seconds, accept=accept) as response:
                page = self._parse(self._read(response))
            yield from page.get("items") or ()
            if not (token := page.get("metadata", {}).get("continue")):
                return
            query["continue"] = token

    @contextlib.contextmanager
    def _open(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        read_seconds: float | None,
        body: Json | None = None,
        accept: str = "application/json, */*",
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        headers = urllib3.HTTPHeaderDict([("Accept", accept), ("User-Agent", "rtj-cli"), *self._access.impersonation])
        if authorization := self._access.authorization():
            headers["Authorization"] = authorization
        if body is not None:
            headers["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            response = self._pool.request(
                method,
                f"{self.server}{path}?{urlencode(query)}".rstrip("?"),
                body=None if body is None else json.dumps(body),
                headers=headers,
                timeout=urllib3.Timeout(connect=min(_CONNECT_SECONDS, self._timeout_seconds), read=read_seconds),
                retries=False,  # nor redirects, which would carry the credentials elsewhere
                preload_content=False,
            )
            with response:
                if response.status >= 300:
                    raise errors.explain_response(response.status, self._read(response), path, self.server)
                yield response
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise errors.of_network(error, self.server) from None

    def _read(self, response: urllib3.BaseHTTPResponse) -> bytes:
        try:
            return inputs.read_stream(response, MAX_ANSWER_MEBIBYTES)
        except inputs.TooLongError as error:
            raise RtjError(f"An answer of {self.server} is {error}: check the kubeconfig, and any proxy.") from None

    def _parse(self, data: bytes) -> Json:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(answer := json.loads(data), dict):
                return answer
        raise errors.of_stranger(self.server)


def connect(namespace: str | None, context: str | None, file: str | None, timeout_seconds: float = 30.0) -> SyncClient:
    """Take the values of -n, --context and --kubeconfig. Nothing is sent yet."""
    return SyncClient(kubeconfig.load(file, context), namespace, timeout_seconds)
