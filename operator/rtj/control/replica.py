"""One replica of the operator, which wires all of its parts together.

Every replica keeps a cache and answers the webhooks. The one that holds the Lease also serves sidecars and reconciles.
"""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable

from aiohttp import web

from rtj.api import names
from rtj.api.model import Json
from rtj.cluster.injected import is_group_key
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

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"  # a rollout ends the leader last: one failover
_RETRY_SECONDS = 0.5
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
        cache = self._cache = Cache(settings.signals, queue.add)
        events = self._events = EventRecorder(api)
        stragglers = StragglerAnalyzer(queue.add)
        scanner = self._scanner = CapacityScanner(api, queue.add, config.namespaces)
        self._acceptor, self._watches = LifoAcceptor(config.tls), Watches(reader, cache, config.namespaces)
        sidecars = self._sidecars = SidecarServer(
            reader, self._acceptor, cache, events, stragglers, queue, election.require_lead
        )
        groups, policies = PodGroups(api, settings.sidecar_requests), NetworkPolicies(api, config.extra_job_ingress)
        patcher = PodPatcher(api, cache, sidecar.operator_ca)
        creator = PodCreator(api, cache, events, groups, policies, sidecar)
        context = ReconcileContext(api, cache, sidecars, events, stragglers, patcher, settings, defaults, sidecar.image)
        self._job_reconciler = JobReconciler(context, scanner, creator)
        self._injected_reconciler = InjectedPodReconciler(context)
        self._metrics = Metrics(cache, queue, sidecars.links_of)
        self._measured_reconcile = self._metrics.instrument(self._reconcile)
        self._probes = Probes(self._watches.fatal_problem)
        self._is_reconciling = False
        self._shutdown: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Serve, and return once this replica has become the leader and then lost the Lease."""
        self._handle_sigterm()
        await self._probes.open()
        await self._watches.sync()
        self._queue.start(self._reconcile_if_leading)
        runner = web.AppRunner(self._application(), access_log=None)
        await runner.setup()
        assert runner.server
        tasks = (
            self._acceptor.accept_forever(listen_on(PORT), runner.server),
            *self._watches.tasks(self._handle_sigterm),
            self._events.send_forever(),
            self._sidecars.tick_forever(),
            self._scanner.scan_forever(),
            self._lead_until_deposed(),
        )
        self._probes.is_serving = True
        ended, _ = await asyncio.wait(map(asyncio.create_task, tasks), return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
        if self._shutdown:
            await self._shutdown

    def _application(self) -> web.Application:
        config, api = self._config, self._reader
        groups = PodGroups(api, config.settings.sidecar_requests)
        validator = JobValidator(api, groups, config.sidecar, config.job_defaults, config.namespaces)
        injector = SidecarInjector(self._cache.groups, config.sidecar)
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.router.add_get("/healthz", self._probes.liveness)
        app.router.add_get(constants.LINK_PATH, self._sidecars.serve)
        app.router.add_get(
            metrics.PATH, metrics.MetricsEndpoint(api, self._metrics, lambda: self._is_reconciling).serve
        )
        app.router.add_post("/validate/{token}", webhook(config.webhook_token, validator.respond))
        app.router.add_post("/inject/{token}", webhook(config.webhook_token, injector.respond))
        return app

    async def _lead_until_deposed(self) -> None:
        await RoleLabels(self._reader, self._config).label_as_standby()
        await self._election.win()
        log.info("Leading")
        async with asyncio.TaskGroup() as tasks:
            taking_over = tasks.create_task(self._take_over())
            await self._election.hold()
            taking_over.cancel()

    async def _take_over(self) -> None:
        self._sidecars.open()
        await RoleLabels(self._reader.guarded_by(self._election.require_lead), self._config).label_as_leader()
        await self._watches.sync()  # a lagging watch would make the last leader's newest pods look lost
        self._is_reconciling = True
        for key in self._cache.all_keys():
            self._queue.add(key)

    async def _reconcile_if_leading(self, key: str) -> float | None:
        if not (self._is_reconciling and self._election.is_leading):
            return self._cache.groups.forget_if_idle(key)
        try:
            return await self._measured_reconcile(key)
        except NotLeaderError:
            return None

    async def _reconcile(self, key: str) -> float | None:
        group = self._cache.groups.by_key.get(key)
        logs.set_job(group.job if group else self._cache.jobs.get(key))  # each key has a task of its own
        return await (self._injected_reconciler if is_group_key(key) else self._job_reconciler).reconcile(key)

    def _handle_sigterm(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._start_shutdown)

    def _start_shutdown(self) -> None:
        self._shutdown = self._shutdown or asyncio.create_task(self._shut_down())

    async def _shut_down(self) -> None:
        """Release the Lease and exit. All that matters is already in jobs' status."""
        await self._election.resign()
        os._exit(0)


class RoleLabels:
    """Labels the operator's own pods. The Service that sidecars connect to selects the one labelled as leader."""

    def __init__(self, api: AsyncClient, config: OperatorConfig) -> None:
        self._api, self._namespace, self._pod = api, config.own_namespace, config.own_name

    async def label_as_standby(self) -> None:
        await _retry_forever(lambda: self._label(self._pod, names.STANDBY))

    async def label_as_leader(self) -> None:
        await _retry_forever(self._move_leader_label)

    async def _move_leader_label(self) -> None:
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


async def _retry_forever(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await step()
        except Exception as error:
            log.warning("The operator's pods can't be read or labelled, and that will be retried: %r", error)
            await asyncio.sleep(_RETRY_SECONDS)
