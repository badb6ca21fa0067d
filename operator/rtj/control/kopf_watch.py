"""Filling the cache.

kopf watches jobs, with an `on.event` handler alone: its other kinds write annotations or finalizers. Pods and nodes are
too many for it, since it lists them in one piece and takes over a millisecond for each change.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import kopf

from rtj.api import names
from rtj.control.cache import Cache
from rtj.kube import async_client, protocol
from rtj.kube.async_client import AsyncClient
from rtj.kube.informer import Informer

_RESYNC_SECONDS = 60.0
_RELIST_SETTLE_SECONDS = 1.0
_KOPF_RETRY_SECONDS = 1.0


class Watches:
    def __init__(self, api: AsyncClient, cache: Cache, namespaces: Sequence[str]) -> None:
        self._namespaces = namespaces
        scopes = protocol.scopes(namespaces)
        pod_stores = cache.pods, cache.groups.guests
        self._followed = [
            Informer(api, protocol.NODES, cache.nodes.nodes),
            Informer(
                api,
                protocol.EVENTS,
                cache.nodes.events,
                namespace="default",
                fieldSelector="involvedObject.kind=Node",
            ),
            *(
                Informer(api, protocol.PODS, *pod_stores, namespace=each, labelSelector=names.JOB_NAME_LABEL)
                for each in scopes
            ),
        ]
        self._jobs = {each: Informer(api, protocol.JOBS, cache.jobs, namespace=each) for each in scopes}
        self._feeds = [*self._followed, *self._jobs.values()]
        self._relisted = asyncio.Event()

    def trouble(self) -> str | None:
        return next(filter(None, (feed.trouble() for feed in self._feeds)), None)

    async def fill(self) -> None:
        for feed in self._feeds:
            await feed.fill()

    def for_ever(self, take_signals: Callable[[], None]) -> list[Coroutine[Any, Any, None]]:
        following = (feed.follow_for_ever() for feed in self._followed)
        return [self._run_kopf(take_signals), self._resync_for_ever(), *following]

    async def _resync_for_ever(self) -> None:
        """When kopf lists again, it tells nothing of what vanished meanwhile."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._relisted.wait(), _RESYNC_SECONDS)
            await asyncio.sleep(_RELIST_SETTLE_SECONDS)
            self._relisted.clear()
            for feed in self._jobs.values():
                await feed.fill()

    async def _run_kopf(self, take_signals: Callable[[], None]) -> None:
        async def on_startup(**_: Any) -> None:
            """kopf's own shutdown would leave passes running for seconds on a dead watch."""
            await asyncio.sleep(0)  # it sets its handler in the turn that started this
            take_signals()

        async def on_event(event: Any, namespace: str | None, **_: Any) -> None:
            self._jobs[namespace if self._namespaces else None].take(event["type"], event["object"])
            if event["type"] is None:
                self._relisted.set()

        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(kopf.login_with_service_account)
        kopf.on.startup(registry=registry)(on_startup)
        kopf.on.event(names.GROUP, names.VERSION, names.PLURAL, registry=registry)(on_event)
        settings = kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True
        settings.watching.server_timeout = async_client.WATCH_SECONDS
        settings.watching.client_timeout = async_client.STALL_SECONDS
        settings.networking.request_timeout = async_client.TIMEOUT_SECONDS
        settings.networking.error_backoffs = itertools.repeat(_KOPF_RETRY_SECONDS)
        scope: dict[str, Any] = {"namespaces": self._namespaces} if self._namespaces else {"clusterwide": True}
        await kopf.operator(registry=registry, settings=settings, standalone=True, **scope)
