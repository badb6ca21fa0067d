"""The operator's end of every sidecar's WebSocket: it receives pod reports, and sends desired states.

A report names no pod. It counts for the pod that the connection's token is bound to, so a sidecar can speak only for
its own. A node that loses power closes no connection, so the server also pings quiet sidecars and marks silent ones as
lost.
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

log = logging.getLogger(__name__)

MESSAGES_PER_SECOND = 50
BURST = 1000
BYTES_PER_MESSAGE = 16 * 1024  # a larger one counts as several

# Silence is counted in ticks, so that a stall of the operator itself is not mistaken for it.
TICK_SECONDS = 0.5
_TICKS_TO_SILENCE = 6
_FEWEST_TICKS_TO_SILENCE = 2  # one before the ping, and one for its answer
_TICKS_TO_ABORT = 30

_REVIEWS_AT_ONCE = 64
_WARNINGS_PER_REPORT = 32
_RATE_LIMIT_MESSAGE = f"a pod may send {MESSAGES_PER_SECOND} messages a second"
_POD_UID_CLAIM = "authentication.kubernetes.io/pod-uid"


@dataclass(slots=True)
class TokenBucket:
    """Limits how much one pod may send, since all jobs share the operator's time."""

    counted_at: float
    left: float = BURST

    def spend(self, size: int, now: float) -> bool:
        """Take the tokens for a message of `size` bytes. Return False if there are too few."""
        self.left = min(BURST, self.left + (now - self.counted_at) * MESSAGES_PER_SECOND)
        self.counted_at, cost = now, 1 + size // BYTES_PER_MESSAGE
        if self.left < cost:
            return False
        self.left -= cost
        return True


class SidecarConnection:
    """Sends only the newest desired state, from its own task, so that a stalled pod delays no other."""

    def __init__(self, request: web.Request, socket: web.WebSocketResponse) -> None:
        self._request, self._socket = request, socket
        self._desired: DesiredPodState | None = None
        self._changed = asyncio.Event()
        self._unsent = self._ping_wanted = self._is_closing = False
        self.quiet_ticks = 0
        self.ticks_to_silence = _TICKS_TO_SILENCE
        self.has_reported = False
        self.sender = asyncio.create_task(self._send())

    def set_desired_state(self, state: DesiredPodState) -> None:
        if state != self._desired:
            self._desired, self._unsent = state, True
            self._changed.set()

    def reset_silence(self) -> None:
        """Start counting quiet ticks again.

        A sidecar that is told to report less often may be quiet for that much longer. A job with a short hang timeout
        gets fewer ticks, since it must know by that timeout whether a pod is lost.
        """
        every, timeout = (self._desired.report_every, self._desired.hang_seconds) if self._desired else (1, 0.0)
        self.quiet_ticks = -round((every - 1) / TICK_SECONDS)
        wanted = int(timeout / TICK_SECONDS) if timeout else _TICKS_TO_SILENCE
        self.ticks_to_silence = min(_TICKS_TO_SILENCE, max(_FEWEST_TICKS_TO_SILENCE, wanted))

    def ping(self) -> None:
        self._ping_wanted = True
        self._changed.set()

    def close(self) -> None:
        self._is_closing = True
        self._changed.set()

    def abort(self) -> None:
        if transport := self._request.transport:
            transport.abort()

    async def _send(self) -> None:
        with contextlib.suppress(OSError):
            while await self._changed.wait() and not self._is_closing:
                self._changed.clear()
                unsent, ping_wanted = self._unsent, self._ping_wanted
                self._unsent = self._ping_wanted = False
                if unsent:
                    await self._socket.send_bytes(encode(self._desired))
                if ping_wanted:
                    await self._socket.ping()
            await self._socket.close()


class SidecarServer:
    def __init__(
        self,
        api: AsyncClient,
        acceptor: LifoAcceptor,
        cache: Cache,
        events: EventRecorder,
        stragglers: StragglerAnalyzer,
        queue: WorkQueue,
        require_lead: Callable[[], None],
    ) -> None:
        self._api = api
        self._acceptor = acceptor
        self._cache = cache
        self._events = events
        self._stragglers = stragglers
        self._queue = queue
        self._require_lead = require_lead
        self._opened_at: float | None = None
        self._buckets: dict[str, TokenBucket] = {}  # by pod, so that reconnecting brings no new burst
        self._links: dict[str, PodLink] = {}
        self._connections: dict[str, SidecarConnection] = {}
        self._reviews = asyncio.Semaphore(_REVIEWS_AT_ONCE)
        cache.on_pod_gone = self._forget

    @property
    def listening_since(self) -> float:
        """Since when every sidecar could connect. Silence before that is the operator's fault, not a pod's."""
        return max(self._acceptor.open_since, self._opened_at or 0.0)

    def open(self) -> None:
        self._opened_at = time.time()

    def links_of(self, pods: Iterable[Pod]) -> dict[str, PodLink]:
        return {pod.uid: self._links[pod.uid] for pod in pods if pod.uid in self._links}

    def send(self, states: Mapping[str, DesiredPodState]) -> None:
        self._require_lead()
        for uid, state in states.items():
            if connection := self._connections.get(uid):
                connection.set_desired_state(state)

    async def tick_forever(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.tick()

    def tick(self) -> None:
        for uid, connection in self._connections.items():
            connection.quiet_ticks += 1
            if connection.quiet_ticks == (connection.ticks_to_silence + 1) // 2:
                connection.ping()
            elif connection.quiet_ticks == connection.ticks_to_silence and (pod := self._cache.pod(uid)):
                self._mark_lost(pod)
            elif connection.quiet_ticks == _TICKS_TO_ABORT:
                connection.abort()

    async def serve(self, request: web.Request) -> web.WebSocketResponse:
        """Handle one sidecar's connection until it closes."""
        if self._opened_at is None:
            raise web.HTTPServiceUnavailable(text="this replica does not lead")
        pod = await self._authenticate(request)
        bucket = self._buckets.setdefault(pod.uid, TokenBucket(time.monotonic()))
        if not bucket.spend(MAX_MESSAGE_BYTES, time.monotonic()):  # connecting costs as much as the largest message
            raise web.HTTPTooManyRequests(text=_RATE_LIMIT_MESSAGE, headers={"Retry-After": "1"})
        socket = web.WebSocketResponse(autoping=False, max_msg_size=MAX_MESSAGE_BYTES, compress=False)
        try:
            await socket.prepare(request)
        except ConnectionError:
            raise web.HTTPRequestTimeout from None
        if earlier := self._connections.get(pod.uid):
            earlier.close()
        connection = self._connections[pod.uid] = SidecarConnection(request, socket)
        self._queue.add(pod.job_uid)
        try:
            async for message in socket:
                if message.type is WSMsgType.ERROR:  # such as a message that is too long
                    raise ProtocolError(str(message.data))
                if not bucket.spend(len(message.data), time.monotonic()):
                    raise ProtocolError(_RATE_LIMIT_MESSAGE)
                connection.reset_silence()
                if self._connections.get(pod.uid) is not connection:
                    continue
                if message.type is WSMsgType.BINARY:
                    self._handle_report(pod, decode(message.data, PodReport))
                    connection.has_reported = True
                elif connection.has_reported and (link := self._links[pod.uid]).lost_at is not None:
                    self._handle_report(pod, link.report)
                if message.type is WSMsgType.PING:
                    with contextlib.suppress(OSError):
                        await socket.pong(message.data)
        except ProtocolError as error:
            logs.set_job(self._cache.job_of(pod))
            log.warning("Closing the connection of pod %s/%s: %s", pod.namespace, pod.name, error)
            await socket.close(code=WSCloseCode.PROTOCOL_ERROR, message=str(error).encode("ascii", "replace")[:120])
        finally:
            connection.sender.cancel()
            if self._connections.get(pod.uid) is connection:
                del self._connections[pod.uid]
                self._mark_lost(pod)
        return socket

    def _mark_lost(self, pod: Pod) -> None:
        if link := self._links.get(pod.uid):
            self._links[pod.uid] = PodLink(link.report, lost_at=link.lost_at or time.time())
        self._queue.add(pod.job_uid)

    async def _authenticate(self, request: web.Request) -> Pod:
        async with self._reviews:  # all sidecars connect to a new operator at once, and some give up meanwhile
            if request.transport is None:
                raise web.HTTPRequestTimeout
            user = await authenticate(self._api, request, constants.TOKEN_AUDIENCE)
        [uid] = user.get("extra", {}).get(_POD_UID_CLAIM, [""])
        pod = self._cache.pod(uid)
        if pod is None or not (self._cache.job_of(pod) or (pod.deleting and self._cache.is_orphan(pod))):
            raise web.HTTPForbidden(text="the token is not bound to a pod that rtj made or injected")
        return pod

    def _handle_report(self, pod: Pod, report: PodReport) -> None:
        before, job = self._links.get(pod.uid), self._cache.job_of(pod)
        self._links[pod.uid] = PodLink(report)
        if job and report.run and (current := self._cache.pod(pod.uid)):  # a swap changes its node rank
            self._stragglers.add_timings(job, current, report.run)
        # Steps alone don't trigger a reconcile, or the cost would grow with the square of the job's size.
        if before is None or before.lost_at is not None or urgent_fields(before.report) != urgent_fields(report):
            self._queue.add(pod.job_uid)
            if job:
                if report.run and report.run.failures and job.status.live and report.run.attempt == job.status.attempt:
                    self._queue.add_urgent(pod.job_uid)
                for warning in report.warnings[:_WARNINGS_PER_REPORT]:
                    self._events.emit(job, Event(warning.reason[:64], warning.message, warning=True))

    def _forget(self, pod_uid: str) -> None:
        self._links.pop(pod_uid, None)
        self._buckets.pop(pod_uid, None)
        if connection := self._connections.pop(pod_uid, None):
            connection.close()
