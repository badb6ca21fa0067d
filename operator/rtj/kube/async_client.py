"""Requests to the API server, in plain JSON: the client's models cost several times as much per pod."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, Self, TypeVar, cast
from urllib.parse import urlencode
from urllib.request import getproxies

from aiohttp import ClientConnectionError, ClientResponse
from kubernetes.aio import client, config

from rtj.api import names
from rtj.api.model import Json

JOBS = f"/apis/{names.API_VERSION}/{names.PLURAL}"
PODS = "/api/v1/pods"
NODES = "/api/v1/nodes"
EVENTS = "/api/v1/events"
TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"

UNREACHABLE = (ClientConnectionError, TimeoutError)  # what a request raises while the API server is away

TIMEOUT_SECONDS = 30
WATCH_SECONDS = 15  # then it is made anew, from where it was
STALL_SECONDS = 20  # a watch that the server has not ended by then is given up
_TRIES_WHEN_BUSY = 5
_LONGEST_RETRY_AFTER_SECONDS = 60.0
_PAGE_SIZE = 250
_AT_ONCE = 16

Item = TypeVar("Item")


def within(namespace: str | None, collection: str, *rest: str) -> str:
    prefix, _, plural = collection.rpartition("/")
    return "/".join([prefix, *(("namespaces", namespace) if namespace else ()), plural, *rest])


def scopes(namespaces: Sequence[str]) -> Sequence[str | None]:
    """To name no namespace is to serve the whole cluster, for which None stands."""
    return namespaces or [None]


async def for_each(items: Sequence[Item], request: Callable[[Item], Awaitable[object]]) -> None:
    """A few at a time, so that one large job leaves connections for the others."""
    for start in range(0, len(items), _AT_ONCE):
        await asyncio.gather(*map(request, items[start : start + _AT_ONCE]))


class ApiError(Exception):
    def __init__(self, code: int, status: Json, retry_after: float = 0.0) -> None:
        self.code, self.retry_after = code, retry_after
        self.message: str = status.get("message", "")
        self.causes: list[Json] = (status.get("details") or {}).get("causes", [])
        super().__init__(f"{code}: {self.message}")


async def _answer(response: ClientResponse) -> Json:
    data = await response.read()
    try:
        answer: Json = json.loads(data)
    except ValueError:
        answer = {"message": data[:200].decode(errors="replace")}
    else:
        if response.status < 300:
            return answer
    asked = response.headers.get("Retry-After", "")
    raise ApiError(response.status, answer, min(float(asked), _LONGEST_RETRY_AFTER_SECONDS) if asked.isdecimal() else 0)


class AsyncClient:
    def __init__(self, api: Any, guard: Callable[[], None] = lambda: None) -> None:
        self._api, self._guard = api, guard

    def guarded_by(self, guard: Callable[[], None]) -> Self:
        """Return a client on the same connections that calls `guard`, which may raise, before each write."""
        return type(self)(self._api, guard)

    @classmethod
    def in_cluster(cls) -> Self:
        configuration = client.Configuration()
        config.load_incluster_config(configuration)
        # Else aiohttp looks for a proxy and a .netrc at each request, in threads: a quarter of a busy operator's time.
        configuration.client_session_kwargs = {"trust_env": "https" in getproxies()}
        return cls(client.ApiClient(configuration))

    async def request(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        return await self._send(method, path, body, kind, query)

    async def apply(self, path: str, body: Json, **query: str) -> Json:
        """Create or update, and leave alone the fields that others have set."""
        query = {"fieldManager": "rtj", "force": "true", "fieldValidation": "Strict", **query}
        return await self._send("PATCH", path, body, "application/apply-patch+yaml", query)

    async def _send(self, method: str, path: str, body: Json | None, content_type: str, query: Json) -> Json:
        tries = 1 if path.endswith("/eviction") else _TRIES_WHEN_BUSY  # there, a 429 is a disruption budget's no
        while True:
            try:
                return await _answer(await self._open(method, path, body, content_type, query, TIMEOUT_SECONDS))
            except ApiError as error:
                if not (error.code == 429 and error.retry_after and (tries := tries - 1)):
                    raise
                await asyncio.sleep(error.retry_after)

    async def _open(
        self, method: str, path: str, body: Json | None, content_type: str, query: Json, seconds: int
    ) -> ClientResponse:
        configuration = self._api.configuration
        headers = {"Authorization": await configuration.get_api_key_with_prefix("BearerToken"), "User-Agent": "rtj"}
        headers["Content-Type"] = content_type
        url = f"{configuration.host}{path}?{urlencode(query)}"
        if method != "GET":
            self._guard()
        wrapper = await self._api.call_api(method, url, headers, body, _request_timeout=seconds)
        return cast(ClientResponse, wrapper.response)

    async def watch(self, path: str, version: int, **query: str) -> AsyncIterator[Json]:
        """Yield the events after that version, for a while. If the server has forgotten some, the error is a 410."""
        watch = {"watch": "1", "allowWatchBookmarks": "1", "resourceVersion": version, "timeoutSeconds": WATCH_SECONDS}
        async with await self._open("GET", path, None, "application/json", query | watch, STALL_SECONDS) as response:
            if not response.ok:
                await _answer(response)
            async for line in response.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"])
                yield event

    async def each(self, path: str, **query: str) -> AsyncIterator[Json]:
        """Yield every item, with only one page in memory."""
        async for page in self.pages(path, **query):
            for item in page["items"]:
                yield item

    async def pages(self, path: str, **query: str) -> AsyncIterator[Json]:
        while True:
            page = await self.request("GET", path, None, limit=str(_PAGE_SIZE), **query)
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]
