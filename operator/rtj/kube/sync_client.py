"""The `rtj` command's blocking API client, which acts as the kubeconfig's user.

Importing it takes a while, so commands import it only when they run.
"""

import contextlib
import json
import ssl
from collections.abc import Iterator
from urllib.parse import urlencode

import urllib3
from kubernetes.client.rest import RESTClientObject
from urllib3 import exceptions

from rtj.api.model import Json
from rtj.errors import RtjError
from rtj.kube import errors, kubeconfig, protocol
from rtj.kube.errors import ApiError, UnreachableError
from rtj.text import clause

MAX_ANSWER_MEBIBYTES = 256
MAX_LINE_MEBIBYTES = 8  # a watch event is one line, and etcd takes objects of 1.5 MiB

_CONNECT_SECONDS = 10.0
_WATCH_SECONDS = 120  # then the caller watches again, so a stalled connection can't go unnoticed for long
_MAX_BUFFERED_BYTES = 8192
_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"


class SyncClient:
    """Every failure is a `RtjError`. Threads may share one."""

    def __init__(self, access: kubeconfig.ClusterAccess, namespace: str | None, timeout_seconds: float) -> None:
        self.namespace = namespace or access.namespace
        self.usual_namespace = access.namespace  # the context's, which needs no -n
        self.context = access.context
        self.server: str = access.configuration.host
        self._access = access
        self._timeout_seconds = timeout_seconds
        access.configuration.keep_alive = True  # a log may be silent for hours
        if not access.configuration.verify_ssl:  # the kubeconfig asks for that
            urllib3.disable_warnings(exceptions.InsecureRequestWarning)
        try:
            self._pool: urllib3.PoolManager = RESTClientObject(access.configuration).pool_manager
        except (ImportError, ValueError):
            raise RtjError("The proxy can't be used: give an http:// one, or install PySocks for SOCKS.") from None

    def within(self, collection: str, *rest: str, namespace: str | None = None) -> str:
        """Return the path of a collection, such as `PODS`, or of something in it, in the chosen namespace."""
        return protocol.within(namespace or self.namespace, collection, *rest)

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
        """Yield events for `seconds`. Without a `resourceVersion`, they begin with an ADDED for all that exists."""
        query = protocol.watch_query(seconds, query)
        for line in self.lines(path, seconds + min(seconds, self._timeout_seconds), **query):
            event = self._parse(line)
            if refusal := protocol.error_in_watch_event(event):
                raise errors.explain_status(*refusal, path, self.server)
            yield event

    def lines(self, path: str, silence_seconds: float | None, **query: str) -> Iterator[bytes]:
        """Yield the lines of a streamed response as they arrive. Give up after `silence_seconds` without data."""
        with self._open("GET", path, query, silence_seconds) as response:
            pending = bytearray()
            while data := response.read1(1 << 16):
                *ended, rest = data.split(b"\n")
                for part in ended:
                    yield bytes(pending + part)
                    pending.clear()
                pending += rest
                if len(pending) > _MAX_BUFFERED_BYTES and (end := pending.rfind(b"\r")) > 0:
                    yield bytes(pending[:end])  # a progress bar may not end its line for days
                    del pending[:end]
                if len(pending) > MAX_LINE_MEBIBYTES << 20:
                    yield bytes(pending)
                    pending.clear()
            if pending:
                yield bytes(pending)

    def _items(self, path: str, query: dict[str, str], accept: str) -> Iterator[Json]:
        page_query: dict[str, str] | None = protocol.first_page_query(query)
        while page_query:
            with self._open("GET", path, page_query, self._timeout_seconds, accept=accept) as response:
                page = self._parse(self._read(response))
            yield from page.get("items") or ()
            page_query = protocol.next_page_query(page_query, page)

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
            headers["Content-Type"] = protocol.content_type(method)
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
        except (exceptions.HTTPError, OSError) as error:
            raise _explain_network_error(error, self.server) from None

    def _read(self, response: urllib3.BaseHTTPResponse) -> bytes:
        data = bytearray()
        while chunk := response.read(1 << 20):
            data += chunk
            if len(data) > MAX_ANSWER_MEBIBYTES << 20:
                raise RtjError(
                    f"An answer of {self.server} is larger than the limit of {MAX_ANSWER_MEBIBYTES:,} MiB: "
                    "check the kubeconfig, and any proxy."
                )
        return bytes(data)

    def _parse(self, data: bytes) -> Json:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(answer := json.loads(data), dict):
                return answer
        raise errors.not_an_api_server(self.server)


def connect(namespace: str | None, context: str | None, file: str | None, timeout_seconds: float = 30.0) -> SyncClient:
    """Return a client for the values of -n, --context and --kubeconfig. No request is sent yet."""
    return SyncClient(kubeconfig.load(file, context), namespace, timeout_seconds)


def _explain_network_error(error: Exception, server: str) -> RtjError:
    if any(isinstance(each, ssl.SSLCertVerificationError) for each in (error, *error.args)):
        return RtjError(f"The kubeconfig does not vouch for the certificate of {server}: fetch a fresh kubeconfig.")
    if isinstance(error, exceptions.LocationValueError):
        return RtjError(f"The kubeconfig's server, {server}, is not a URL: repair the kubeconfig.")
    remedy = "check the network, and that the context is the one you mean"
    return UnreachableError(f"Can't reach the cluster at {server} ({_network_cause(error)}): {remedy}.")


def _network_cause(error: Exception) -> str:
    if isinstance(error, exceptions.NameResolutionError):
        return "no such host"
    if isinstance(error, exceptions.ProxyError):
        return "the proxy failed"
    if isinstance(error, exceptions.NewConnectionError):
        return (getattr(error.__cause__, "strerror", None) or "no connection").lower()
    if isinstance(error, exceptions.TimeoutError | TimeoutError):
        return "no answer in time"
    return f"TLS: {clause(str(error))}" if isinstance(error, exceptions.SSLError) else "the connection broke"
