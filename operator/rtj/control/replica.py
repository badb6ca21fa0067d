"""The operator's own pods. The Service that sidecars dial selects the one whose label says that it leads.

One replica: every one keeps a cache and answers the webhooks, and the leader does the rest.
"""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable

from aiohttp import web

from rtj.api import names
from rtj.api.guests import is_group_key
from rtj.api.model import Json
from rtj.control import logs, metrics
from rtj.control.cache import Cache
from rtj.control.capacity_scanner import CapacityScanner
from rtj.control.config import PORT, OperatorConfig
from rtj.control.events import EventRecorder
from rtj.control.injected_reconciler import InjectedPodReconciler
from rtj.control.kopf_watch import Watches
from rtj.control.metrics import Metrics
from rtj.control.pod_writer import NetworkPolicies, PodCreator, PodGroups, PodPatcher
from rtj.control.reconciler import JobReconciler, ReconcileContext
from rtj.control.server import LifoAcceptor, Probes, listen_on
from rtj.control.sidecar_server import SidecarServer
from rtj.control.straggler_analyzer import StragglerAnalyzer
from rtj.control.webhooks import JobValidator, SidecarInjector, webhook
from rtj.control.work_queue import WorkQueue
from rtj.kube import protocol
from rtj.kube.async_client import AsyncClient
from rtj.kube.election import LeaderElection, NotLeaderError
from trainer_sidecar.protocol import constants

log = logging.getLogger(__name__)

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"  # a rollout ends the leader last, and so only once
_RETRY_SECONDS = 0.5


class RoleLabels:
    def __init__(self, api: AsyncClient, namespace: str, pod: str) -> None:
        self._api, self._namespace, self._pod = api, namespace, pod

    async def stand_by(self) -> None:
        await _insist(lambda: self._label(self._pod, names.STANDBY))

    async def step_forward(self) -> None:
        await _insist(self._take_the_label)

    async def _take_the_label(self) -> None:
        await self._label(self._pod, names.LEADER)
        for pod in await self._pods():
            if _role_of(pod) == names.LEADER and (name := pod["metadata"]["name"]) != self._pod:
                await self._label(name, names.STANDBY)

    async def _pods(self) -> list[Json]:
        path = protocol.within(self._namespace, protocol.PODS)
        return [pod async for pod in self._api.each(path, labelSelector=names.OPERATOR_SELECTOR)]

    async def _label(self, pod: str, role: str) -> None:
        metadata = {"labels": {names.ROLE_LABEL: role}, "annotations": {_DELETION_COST: str(int(role == names.LEADER))}}
        await self._api.request("PATCH", protocol.within(self._namespace, protocol.PODS, pod), {"metadata": metadata})


def _role_of(pod: Json) -> str | None:
    role: str | None = pod["metadata"]["labels"].get(names.ROLE_LABEL)
    return role


async def _insist(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await step()
        except Exception as error:
            log.warning("The operator's pods can't be read or labelled, so it tries again: %r", error)
            await asyncio.sleep(_RETRY_SECONDS)


_MAX_REQUEST_BYTES = 8 * 1024 * 1024  # an admission review holds a job twice


class Replica:
    def __init__(self, config: OperatorConfig) -> None:
        self._config = config
        sidecar, settings, defaults = config.sidecar, config.settings, config.job_defaults
        # The Lease has connections of its own, so that no renewal waits behind a large job's requests.
        election = self._election = LeaderElection(AsyncClient.in_cluster(), config.own_namespace, config.own_name)
        reader = self._reader = AsyncClient.in_cluster()
        api = reader.guarded_by(election.require_lead)

        queue = self._queue = WorkQueue()
        cache = self._cache = Cache(settings.signals, queue.mark)
        events = self._events = EventRecorder(api)
        speeds = StragglerAnalyzer(queue.mark)
        surveyor = self._surveyor = CapacityScanner(api, queue.mark, config.namespaces)
        self._door, self._watches = LifoAcceptor(config.tls), Watches(reader, cache, config.namespaces)
        hub = self._hub = SidecarServer(reader, self._door, cache, events, speeds, queue, election.require_lead)
        groups, policies = PodGroups(api, settings.sidecar_requests), NetworkPolicies(api, config.extra_job_ingress)
        patches = PodPatcher(api, cache, sidecar.operator_ca)
        maker = PodCreator(api, cache, events, groups, policies, sidecar)
        context = ReconcileContext(api, cache, hub, events, speeds, patches, settings, defaults)
        self._reconciler = JobReconciler(context, surveyor, maker, sidecar.image)
        self._host = InjectedPodReconciler(context)
        self._meter = Metrics(cache, queue, hub.links_of)
        self._measured_pass = self._meter.measuring(self._act)
        self._probes = Probes(self._watches.trouble)
        self._is_acting = False
        self._leaving: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Return when the lead was won and has been lost."""
        self._take_signals()
        await self._probes.open()
        await self._watches.fill()
        self._queue.start(self._run_pass)
        runner = web.AppRunner(self._application(), access_log=None)
        await runner.setup()
        assert runner.server
        for_ever = (
            self._door.admit_for_ever(listen_on(PORT), runner.server),
            *self._watches.for_ever(self._take_signals),
            self._events.send_for_ever(),
            self._hub.listen_for_ever(),
            self._surveyor.survey_for_ever(),
            self._serve_a_term(),
        )
        self._probes.is_serving = True
        ended, _ = await asyncio.wait(map(asyncio.create_task, for_ever), return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
        if self._leaving:
            await self._leaving

    def _application(self) -> web.Application:
        config, api = self._config, self._reader
        groups = PodGroups(api, config.settings.sidecar_requests)
        admission = JobValidator(api, groups, config.sidecar, config.job_defaults, config.namespaces)
        injector = SidecarInjector(self._cache.groups, config.sidecar)
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.router.add_get("/healthz", self._probes.liveness)
        app.router.add_get(constants.LINK_PATH, self._hub.serve)
        app.router.add_get(metrics.PATH, metrics.MetricsEndpoint(api, self._meter, lambda: self._is_acting).serve)
        app.router.add_post("/validate/{token}", webhook(config.webhook_token, admission.respond))
        app.router.add_post("/inject/{token}", webhook(config.webhook_token, injector.respond))
        return app

    async def _serve_a_term(self) -> None:
        place = self._config.own_namespace, self._config.own_name
        await RoleLabels(self._reader, *place).stand_by()
        await self._election.win()
        log.info("Leading")
        async with asyncio.TaskGroup() as tasks:
            roles = RoleLabels(self._reader.guarded_by(self._election.require_lead), *place)
            taking_over = tasks.create_task(self._take_over(roles))
            await self._election.hold()
            taking_over.cancel()

    async def _take_over(self, roles: RoleLabels) -> None:
        self._hub.open()
        await roles.step_forward()
        await self._watches.fill()  # a watch may lag, and a pass would take the last leader's newest pods for lost
        self._is_acting = True
        for key in self._cache.all_work():
            self._queue.mark(key)

    async def _run_pass(self, key: str) -> float | None:
        if not (self._is_acting and self._election.is_leading):
            return self._cache.groups.forget_if_idle(key)
        try:
            return await self._measured_pass(key)
        except NotLeaderError:
            return None

    async def _act(self, key: str) -> float | None:
        group = self._cache.groups.by_key.get(key)
        logs.set_job(group.job if group else self._cache.jobs.get(key))  # each key has a task of its own
        return await (self._host if is_group_key(key) else self._reconciler).reconcile(key)

    def _take_signals(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._begin_to_leave)

    def _begin_to_leave(self) -> None:
        self._leaving = self._leaving or asyncio.create_task(self._leave())

    async def _leave(self) -> None:
        """There is nothing to save."""
        await self._election.resign()
        os._exit(0)
