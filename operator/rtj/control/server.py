"""The operator's listeners: the acceptor of TLS connections, bearer token authentication, and the kubelet's probes.

Sidecars, the webhooks and Prometheus share one TLS port. The probes have a plain port of their own, so that an operator
that is busy with sidecars still answers the kubelet in time.
"""

import asyncio
import contextlib
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable

from aiohttp import web

from rtj.api.model import Json
from rtj.kube import async_client, protocol
from rtj.kube.async_client import AsyncClient

_BACKLOG = 4096
_HANDSHAKES_PER_TURN = 32  # of the event loop
_SIDECAR_TIMEOUT_SECONDS = 5.0  # after which a sidecar has given up
_ACCEPT_RETRY_SECONDS = 0.1


class LifoAcceptor:
    """Accepts connections, and serves the newest first.

    Thousands of sidecars connect to a new operator at once, and each gives up after a few seconds. In order of arrival,
    every one would be answered just too late, and would retry for ever. So the oldest are dropped unread.
    """

    def __init__(self, tls: ssl.SSLContext, clock: Callable[[], float] = time.time) -> None:
        self._tls, self._clock = tls, clock
        self._waiting: deque[tuple[float, socket.socket]] = deque()
        self._handshakes: set[asyncio.Task[None]] = set()
        self.open_since = clock()  # no connection has been dropped since

    async def accept_forever(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(listener, readable.set)
        self.open_since = self._clock()
        try:
            while self._waiting or await readable.wait():
                readable.clear()
                has_failed = not self._accept_all(listener)
                self._drop_expired()
                for _ in range(min(_HANDSHAKES_PER_TURN, len(self._waiting))):
                    handshake = asyncio.create_task(self._handshake(self._waiting.pop()[1], protocol))
                    self._handshakes.add(handshake)
                    handshake.add_done_callback(self._handshakes.discard)
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS if has_failed else 0)
        finally:
            loop.remove_reader(listener)

    def _accept_all(self, listener: socket.socket) -> bool:
        """Accept all pending connections, and return False on an error such as too many open files.

        uvloop's own server accepts only one in each turn of the event loop, however long the turns are.
        """
        try:
            while True:
                self._waiting.append((self._clock(), listener.accept()[0]))
        except OSError as error:
            return isinstance(error, BlockingIOError | ConnectionAbortedError)

    def _drop_expired(self) -> None:
        while self._waiting and self._waiting[0][0] < self._clock() - _SIDECAR_TIMEOUT_SECONDS:
            self._waiting.popleft()[1].close()
            self.open_since = self._clock()

    async def _handshake(self, connection: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(protocol, connection, ssl=self._tls)


def listen_on(port: int) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server(("", port), family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    listener.setblocking(False)
    return listener


async def authenticate(api: AsyncClient, request: web.Request, audience: str | None = None) -> Json:
    """Return the request's user, by a TokenReview. Without `audience`, the token must be for the API server."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme != "Bearer" or not token:
        raise web.HTTPUnauthorized(text="a bearer token is needed")
    review = {"spec": {"token": token, "audiences": [audience] if audience else None}}
    try:
        verdict = (await api.request("POST", protocol.TOKEN_REVIEWS, review))["status"]
    except async_client.UNREACHABLE:
        raise web.HTTPServiceUnavailable(text="the API server can't be asked about the token") from None
    if not verdict.get("authenticated") or (audience and audience not in verdict.get("audiences", [])):
        raise web.HTTPUnauthorized(text=f"the token is not valid for {audience or 'the API server'}")
    user: Json = verdict["user"]
    return user


PROBES_PORT = 8081


class Probes:
    def __init__(self, fatal_problem: Callable[[], str | None]) -> None:
        self._fatal_problem = fatal_problem
        self.is_serving = False

    async def open(self) -> None:
        app = web.Application()
        app.router.add_get("/healthz", self.liveness)
        app.router.add_get("/readyz", self.readiness)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, port=PROBES_PORT).start()

    async def liveness(self, request: web.Request) -> web.Response:
        fatal_problem = self._fatal_problem()
        return web.Response(status=500 if fatal_problem else 200, text=fatal_problem or "ok")

    async def readiness(self, request: web.Request) -> web.Response:
        return web.Response(text="ok") if self.is_serving else web.Response(status=503, text="filling the cache")
