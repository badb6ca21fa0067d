"""The operator's API client, on aiohttp. The official client supplies only the credentials and the connections."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, Self, TypeVar, cast
from urllib.parse import urlencode
from urllib.request import getproxies

from aiohttp import ClientConnectionError, ClientResponse
from kubernetes.aio import client, config

from rtj.api.model import Json
from rtj.kube import protocol
from rtj.kube.errors import ApiError

UNREACHABLE = (ClientConnectionError, TimeoutError)  # what a request raises while the API server is down

TIMEOUT_SECONDS = 30
WATCH_SECONDS = 15  # after which the server ends a watch, and the caller resumes it
STALL_SECONDS = 20  # a watch that the server has not ended by then is abandoned
_TRIES_WHEN_THROTTLED = 5
_MAX_RETRY_AFTER_SECONDS = 60.0
_BATCH_SIZE = 16

Item = TypeVar("Item")


async def for_each(items: Sequence[Item], request: Callable[[Item], Awaitable[object]]) -> None:
    """Await `request` for every item, a few at a time, so that one large job leaves connections for the others."""
    for start in range(0, len(items), _BATCH_SIZE):
        await asyncio.gather(*map(request, items[start : start + _BATCH_SIZE]))


class AsyncClient:
    """Raises `ApiError` for a refusal. A 429 is first retried a few times, when its Retry-After says."""

    def __init__(self, api: Any, guard: Callable[[], None] = lambda: None) -> None:
        self._api, self._guard = api, guard

    @classmethod
    def in_cluster(cls) -> Self:
        configuration = client.Configuration()
        config.load_incluster_config(configuration)
        # With trust_env, aiohttp looks for a proxy and a .netrc at each request: a quarter of a busy operator's time.
        configuration.client_session_kwargs = {"trust_env": "https" in getproxies()}
        return cls(client.ApiClient(configuration))

    def guarded_by(self, guard: Callable[[], None]) -> Self:
        """Return a client on the same connections that calls `guard`, which may raise, before each write."""
        return type(self)(self._api, guard)

    async def request(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        return await self._send(method, path, body, protocol.content_type(method), query)

    async def apply(self, path: str, body: Json, **query: str) -> Json:
        """Create or update with server-side apply, which leaves alone the fields that others have set."""
        query = {"fieldManager": "rtj", "force": "true", "fieldValidation": "Strict", **query}
        return await self._send("PATCH", path, body, "application/apply-patch+yaml", query)

    async def each(self, path: str, **query: str) -> AsyncIterator[Json]:
        """Yield every item of a collection, with only one page in memory."""
        async for page in self.pages(path, **query):
            for item in page["items"]:
                yield item

    async def pages(self, path: str, **query: str) -> AsyncIterator[Json]:
        page_query: dict[str, str] | None = protocol.first_page_query(query)
        while page_query:
            page = await self.request("GET", path, None, **page_query)
            yield page
            page_query = protocol.next_page_query(page_query, page)

    async def watch(self, path: str, version: int, **query: str) -> AsyncIterator[Json]:
        """Yield the events after `version`, for `WATCH_SECONDS`. Raise a 410 if the server no longer has them all."""
        query = protocol.watch_query(
            WATCH_SECONDS, query | {"allowWatchBookmarks": "1", "resourceVersion": str(version)}
        )
        async with await self._open("GET", path, None, "application/json", query, STALL_SECONDS) as response:
            if not response.ok:
                await _parse(response)
            async for line in response.content:
                event = json.loads(line)
                if refusal := protocol.error_in_watch_event(event):
                    raise ApiError(*refusal)
                yield event

    async def _send(self, method: str, path: str, body: Json | None, content_type: str, query: Json) -> Json:
        # For an eviction, a 429 means that a disruption budget forbids it.
        tries = 1 if path.endswith("/eviction") else _TRIES_WHEN_THROTTLED
        while True:
            try:
                return await _parse(await self._open(method, path, body, content_type, query, TIMEOUT_SECONDS))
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


async def _parse(response: ClientResponse) -> Json:
    data = await response.read()
    if response.status < 300:
        with contextlib.suppress(ValueError):
            return cast(Json, json.loads(data))
    header = response.headers.get("Retry-After", "")
    retry_after = min(float(header), _MAX_RETRY_AFTER_SECONDS) if header.isdecimal() else 0
    raise ApiError.from_response(response.status, data, retry_after)
