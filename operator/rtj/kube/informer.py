"""An informer, as in client-go: it lists a collection in pages, then watches it, and keeps `Store`s up to date.

A store is also fed the responses to the operator's own writes, in no fixed order with the watch. Resource versions keep
an older state from replacing a newer one, so a reconcile always sees what the last one did.
"""

import asyncio
import logging
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Container
from typing import Any, Generic, TypeVar

from rtj.api.model import Json
from rtj.kube import protocol
from rtj.kube.async_client import AsyncClient
from rtj.kube.errors import ApiError

log = logging.getLogger(__name__)

View = TypeVar("View")

_REMEMBERED_DELETIONS = 20_000
_RETRY_SECONDS = 1.0
_STALE_SECONDS = 180.0
_GONE = 410


class Store(Generic[View]):
    """The newest known state of one kind of object, by uid, as the views that `read` makes of its JSON."""

    def __init__(
        self, read: Callable[[Json], View | None], on_change: Callable[[View | None, View | None], None]
    ) -> None:
        self._read = read
        self._on_change = on_change
        self._views: dict[str, View] = {}
        self._versions: dict[str, int] = {}
        self._namespaces: dict[str, str] = {}
        self._deleted: OrderedDict[str, None] = OrderedDict()

    @property
    def count(self) -> int:
        return len(self._views)

    def get(self, uid: str) -> View | None:
        return self._views.get(uid)

    def uids(self) -> list[str]:
        return list(self._views)

    def version(self, uid: str) -> int:
        return self._versions[uid]

    def put(self, body: Json) -> None:
        metadata = body["metadata"]
        uid, version = metadata["uid"], int(metadata["resourceVersion"])
        if uid in self._deleted or version <= self._versions.get(uid, 0):
            return
        self._versions[uid], self._namespaces[uid] = version, sys.intern(metadata.get("namespace", ""))
        try:
            view = self._read(body)
        except Exception:  # whatever one tenant has written, the watch must go on
            log.exception("Ignoring %s/%s, which can't be read", metadata.get("namespace"), metadata["name"])
            view = None
        self._set(uid, view)

    def remove(self, uid: str) -> None:
        self._deleted[uid] = None
        if len(self._deleted) > _REMEMBERED_DELETIONS:
            self._deleted.popitem(last=False)
        self._versions.pop(uid, None)
        self._namespaces.pop(uid, None)
        self._set(uid, None)

    def keep_only(self, listed: Container[str], version: int, namespace: str | None = None) -> None:
        """Remove the objects that a complete list at `version` lacks. No event reports those deletions."""
        for uid in [uid for uid, seen in self._versions.items() if uid not in listed and seen <= version]:
            if namespace in (None, self._namespaces[uid]):
                self.remove(uid)

    def _set(self, uid: str, view: View | None) -> None:
        before = self._views.pop(uid, None)
        if view is not None:
            self._views[uid] = view
        if view != before:
            self._on_change(before, view)


class Informer:
    def __init__(
        self,
        api: AsyncClient,
        collection: str,
        *stores: Store[Any],
        namespace: str | None = None,
        clock: Callable[[], float] = time.monotonic,
        **query: str,
    ) -> None:
        self._api, self._stores, self._query = api, stores, query
        self._namespace, self._path = namespace, protocol.within(namespace, collection)
        self._clock, self._updated_at = clock, clock()
        self._version: int | None = None  # the resource version to resume the watch from
        self._listed_version = 0
        self._went_back = False

    def fatal_problem(self) -> str | None:
        """Describe a problem that only a restart of the operator is likely to fix, or return None."""
        if self._went_back:
            return f"{self._path} has gone back in time, as after a restore of etcd"
        quiet = self._clock() - self._updated_at
        return f"{self._path} has had no update for {quiet:.0f} s" if quiet > _STALE_SECONDS else None

    async def list(self) -> int:
        """List the collection into the stores, and return its resource version."""
        listed, version, earlier = set(), 0, self._listed_version
        async for page in self._api.pages(self._path, **self._query):
            version = int(page["metadata"]["resourceVersion"])
            for body in page["items"]:
                listed.add(body["metadata"]["uid"])
                self.handle_event("ADDED", body)
        for store in self._stores:
            store.keep_only(listed, version, self._namespace)
        self._went_back |= version < earlier  # the stores would take every change for an old one
        self._version, self._listed_version, self._updated_at = version, version, self._clock()
        return version

    async def sync(self) -> None:
        """List the collection, retrying until that succeeds."""
        while True:
            try:
                await self.list()
                return
            except Exception as error:
                await self._back_off_after(error)

    def handle_event(self, change: str | None, body: Json) -> None:
        """Apply one watch event to the stores."""
        self._updated_at = self._clock()
        for store in self._stores:
            if change == "DELETED":
                store.remove(body["metadata"]["uid"])
            elif change != "BOOKMARK":
                store.put(body)

    async def watch_forever(self) -> None:
        while True:
            try:
                async for event in self._api.watch(self._path, self._version or await self.list(), **self._query):
                    self.handle_event(event["type"], event["object"])
                    self._version = int(event["object"]["metadata"]["resourceVersion"])
                self._updated_at = self._clock()
            except Exception as error:
                if isinstance(error, ApiError) and error.code == _GONE:
                    self._version = None
                await self._back_off_after(error)

    async def _back_off_after(self, error: Exception) -> None:
        log.warning("Reading %s failed, and will be retried: %r", self._path, error)
        await asyncio.sleep(max(_RETRY_SECONDS, error.retry_after if isinstance(error, ApiError) else 0))
