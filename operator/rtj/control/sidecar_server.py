"""How much one pod may say. Every job shares the operator's time.

One sidecar's WebSocket, as the hub writes to it.

The operator's end of every sidecar's WebSocket.

A report names no pod. It counts for the pod that the connection's token is bound to, so a sidecar can speak only for
its own.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from aiohttp import WSCloseCode, WSMsgType, web

from rtj.cluster.pods import Pod
from rtj.control import logs
from rtj.control.cache import Cache
from rtj.control.events import EventRecorder
from rtj.control.server import LifoAcceptor, authenticate
from rtj.control.straggler_analyzer import StragglerAnalyzer
from rtj.control.work_queue import WorkQueue
from rtj.kube.async_client import AsyncClient
from rtj.policy.decision import Event
from rtj.policy.observed_state import PodLink
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import DesiredPodState, PodReport, urgent_fields
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, ProtocolError, decode, encode

MESSAGES_PER_SECOND = 50
BURST = 1000
BYTES_PER_MESSAGE = 16 * 1024  # a larger one counts as several


@dataclass(slots=True)
class TokenBucket:
    counted_at: float
    left: float = BURST

    def spend(self, size: int, now: float) -> bool:
        """Say whether a message of that size is within it."""
        self.left = min(BURST, self.left + (now - self.counted_at) * MESSAGES_PER_SECOND)
        self.counted_at, cost = now, 1 + size // BYTES_PER_MESSAGE
        if self.left < cost:
            return False
        self.left -= cost
        return True


# Silence is counted in ticks, so that a stall of the operator itself does not pass for it.
TICK_SECONDS = 0.5
_TICKS_TO_SILENCE = 6
_FEWEST_TICKS_TO_SILENCE = 2  # one until the ping, and one for its answer


class SidecarConnection:
    """Sends only the newest orders, from a task of its own, so that a stalled pod holds up nobody."""

    def __init__(self, request: web.Request, socket: web.WebSocketResponse) -> None:
        self._request, self._socket = request, socket
        self._orders: DesiredPodState | None = None
        self._changed = asyncio.Event()
        self._unsent = self._ping_wanted = self._hanging_up = False
        self.quiet_ticks = 0
        self.ticks_to_silence = _TICKS_TO_SILENCE
        self.has_reported = False
        self.sender = asyncio.create_task(self._send())

    def order(self, orders: DesiredPodState) -> None:
        if orders != self._orders:
            self._orders, self._unsent = orders, True
            self._changed.set()

    def note_life(self) -> None:
        """A sidecar that is told to report less often may be quiet for as much longer.

        A job with a short timeout must know by then whether a pod has gone.
        """
        every, timeout = (self._orders.report_every, self._orders.hang_seconds) if self._orders else (1, 0.0)
        self.quiet_ticks = -round((every - 1) / TICK_SECONDS)
        wanted = int(timeout / TICK_SECONDS) if timeout else _TICKS_TO_SILENCE
        self.ticks_to_silence = min(_TICKS_TO_SILENCE, max(_FEWEST_TICKS_TO_SILENCE, wanted))

    def ping(self) -> None:
        self._ping_wanted = True
        self._changed.set()

    def hang_up(self) -> None:
        self._hanging_up = True
        self._changed.set()

    def cut(self) -> None:
        if transport := self._request.transport:
            transport.abort()

    async def _send(self) -> None:
        with contextlib.suppress(OSError):
            while await self._changed.wait() and not self._hanging_up:
                self._changed.clear()
                unsent, ping_wanted = self._unsent, self._ping_wanted
                self._unsent = self._ping_wanted = False
                if unsent:
                    await self._socket.send_bytes(encode(self._orders))
                if ping_wanted:
                    await self._socket.ping()
            await self._socket.close()


log = logging.getLogger(__name__)

_TICKS_TO_CUT = 30
_REVIEWS_AT_ONCE = 64
_WARNINGS_PER_REPORT = 32
_TOO_MUCH = f"a pod may send {MESSAGES_PER_SECOND} messages a second"
_POD_UID_CLAIM = "authentication.kubernetes.io/pod-uid"


class SidecarServer:
    def __init__(
        self,
        api: AsyncClient,
        door: LifoAcceptor,
        cache: Cache,
        events: EventRecorder,
        speeds: StragglerAnalyzer,
        queue: WorkQueue,
        require_lead: Callable[[], None],
    ) -> None:
        self._api = api
        self._door = door
        self._cache = cache
        self._events = events
        self._speeds = speeds
        self._queue = queue
        self._require_lead = require_lead
        self._opened_at: float | None = None
        self._allowances: dict[str, TokenBucket] = {}  # they outlast a link, or a new one would bring a new burst
        self._links: dict[str, PodLink] = {}
        self._connections: dict[str, SidecarConnection] = {}
        self._reviews = asyncio.Semaphore(_REVIEWS_AT_ONCE)
        cache.on_pod_gone = self._forget

    @property
    def listening_since(self) -> float:
        """A sidecar that was turned away is not to blame for its silence."""
        return max(self._door.open_since, self._opened_at or 0.0)

    def open(self) -> None:
        self._opened_at = time.time()

    def links_of(self, pods: Iterable[Pod]) -> dict[str, PodLink]:
        return {pod.uid: self._links[pod.uid] for pod in pods if pod.uid in self._links}

    def send(self, orders: Mapping[str, DesiredPodState]) -> None:
        self._require_lead()
        for uid, pod_orders in orders.items():
            if connection := self._connections.get(uid):
                connection.order(pod_orders)

    async def listen_for_ever(self) -> None:
        """A node that loses power closes no connection."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.tick()

    def tick(self) -> None:
        for uid, connection in self._connections.items():
            connection.quiet_ticks += 1
            if connection.quiet_ticks == (connection.ticks_to_silence + 1) // 2:
                connection.ping()
            elif connection.quiet_ticks == connection.ticks_to_silence and (pod := self._cache.pod(uid)):
                self._note_silence(pod)
            elif connection.quiet_ticks == _TICKS_TO_CUT:
                connection.cut()

    async def serve(self, request: web.Request) -> web.WebSocketResponse:
        if self._opened_at is None:
            raise web.HTTPServiceUnavailable(text="this replica does not lead")
        pod = await self._authenticate(request)
        allowed = self._allowances.setdefault(pod.uid, TokenBucket(time.monotonic()))
        if not allowed.spend(MAX_MESSAGE_BYTES, time.monotonic()):  # a dial costs as much as the largest message
            raise web.HTTPTooManyRequests(text=_TOO_MUCH, headers={"Retry-After": "1"})
        socket = web.WebSocketResponse(autoping=False, max_msg_size=MAX_MESSAGE_BYTES, compress=False)
        try:
            await socket.prepare(request)
        except ConnectionError:
            raise web.HTTPRequestTimeout from None
        if earlier := self._connections.get(pod.uid):
            earlier.hang_up()
        connection = self._connections[pod.uid] = SidecarConnection(request, socket)
        self._queue.mark(pod.job_uid)
        try:
            async for message in socket:
                if message.type is WSMsgType.ERROR:  # such as a message that is too long
                    raise ProtocolError(str(message.data))
                if not allowed.spend(len(message.data), time.monotonic()):
                    raise ProtocolError(_TOO_MUCH)
                connection.note_life()
                if self._connections.get(pod.uid) is not connection:
                    continue
                if message.type is WSMsgType.BINARY:
                    self._take(pod, decode(message.data, PodReport))
                    connection.has_reported = True
                elif connection.has_reported and (link := self._links[pod.uid]).lost_at is not None:
                    self._take(pod, link.report)
                if message.type is WSMsgType.PING:
                    with contextlib.suppress(OSError):
                        await socket.pong(message.data)
        except ProtocolError as error:
            logs.set_job(self._cache.job_of(pod))
            log.warning("Hanging up on pod %s/%s: %s", pod.namespace, pod.name, error)
            await socket.close(code=WSCloseCode.PROTOCOL_ERROR, message=str(error).encode("ascii", "replace")[:120])
        finally:
            connection.sender.cancel()
            if self._connections.get(pod.uid) is connection:
                del self._connections[pod.uid]
                self._note_silence(pod)
        return socket

    def _note_silence(self, pod: Pod) -> None:
        if link := self._links.get(pod.uid):
            self._links[pod.uid] = PodLink(link.report, lost_at=link.lost_at or time.time())
        self._queue.mark(pod.job_uid)

    async def _authenticate(self, request: web.Request) -> Pod:
        async with self._reviews:  # all sidecars dial a new operator at once, and some give up meanwhile
            if request.transport is None:
                raise web.HTTPRequestTimeout
            user = await authenticate(self._api, request, constants.TOKEN_AUDIENCE)
        [uid] = user.get("extra", {}).get(_POD_UID_CLAIM, [""])
        pod = self._cache.pod(uid)
        if pod is None or not (self._cache.job_of(pod) or (pod.deleting and self._cache.is_orphan(pod))):
            raise web.HTTPForbidden(text="the token is not bound to a pod that rtj made or injected")
        return pod

    def _take(self, pod: Pod, report: PodReport) -> None:
        before, job = self._links.get(pod.uid), self._cache.job_of(pod)
        self._links[pod.uid] = PodLink(report)
        if job and report.run and (current := self._cache.pod(pod.uid)):  # a swap changes its node rank
            self._speeds.take(job, current, report.run)
        # Passes come at their own pace for mere steps, or their cost would grow with the square of the job's size.
        if before is None or before.lost_at is not None or urgent_fields(before.report) != urgent_fields(report):
            self._queue.mark(pod.job_uid)
            if job:
                if report.run and report.run.failures and job.status.live and report.run.attempt == job.status.attempt:
                    self._queue.hurry(pod.job_uid)
                for remark in report.warnings[:_WARNINGS_PER_REPORT]:
                    self._events.emit(job, Event(remark.reason[:64], remark.message, warning=True))

    def _forget(self, pod_uid: str) -> None:
        self._links.pop(pod_uid, None)
        self._allowances.pop(pod_uid, None)
        if connection := self._connections.pop(pod_uid, None):
            connection.hang_up()
