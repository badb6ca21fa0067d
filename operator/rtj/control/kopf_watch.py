"""Keeps the cache up to date: kopf watches jobs, and rtj's own informers watch the rest. No other module uses kopf.

kopf gets only an `on.event` handler, since its other kinds write annotations or finalizers. Pods and nodes are too many
for it: it lists them in one piece, and takes over a millisecond for each change.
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
_RELIST_DELAY_SECONDS = 1.0
_KOPF_RETRY_SECONDS = 1.0


class Watches:
    def __init__(self, api: AsyncClient, cache: Cache, namespaces: Sequence[str]) -> None:
        self._namespaces = namespaces
        scopes = protocol.scopes(namespaces)
        pod_stores = cache.pods, cache.groups.injected_pods
        self._watching = [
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
        self._informers = [*self._watching, *self._jobs.values()]
        self._relisted = asyncio.Event()

    def fatal_problem(self) -> str | None:
        return next(filter(None, (informer.fatal_problem() for informer in self._informers)), None)

    async def sync(self) -> None:
        for informer in self._informers:
            await informer.sync()

    def tasks(self, handle_sigterm: Callable[[], None]) -> list[Coroutine[Any, Any, None]]:
        watches = (informer.watch_forever() for informer in self._watching)
        return [self._run_kopf(handle_sigterm), self._resync_forever(), *watches]

    async def _resync_forever(self) -> None:
        """List jobs periodically, and after kopf does: kopf reports no deletions that its watch missed."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._relisted.wait(), _RESYNC_SECONDS)
            await asyncio.sleep(_RELIST_DELAY_SECONDS)
            self._relisted.clear()
            for informer in self._jobs.values():
                await informer.sync()

    async def _run_kopf(self, handle_sigterm: Callable[[], None]) -> None:
        async def on_startup(**_: Any) -> None:
            """Take SIGTERM back from kopf, whose slow shutdown would leave reconciles running on a stale cache."""
            await asyncio.sleep(0)  # kopf sets its handler in the turn of the event loop that started this
            handle_sigterm()

        async def on_event(event: Any, namespace: str | None, **_: Any) -> None:
            self._jobs[namespace if self._namespaces else None].handle_event(event["type"], event["object"])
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
