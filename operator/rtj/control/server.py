"""Takes in connections, at the pace at which they can be answered.

Thousands of sidecars dial a new operator at once, and each gives up after a few seconds. Served in order, all would
be answered just too late, and for ever. So the newest are served first, and the oldest are dropped unread.

Who a request is from, by the API server's word.

The kubelet's probes. They have a port of their own, or an operator that is busy with sidecars would be killed.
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
_PER_TURN = 32  # of the event loop
_PATIENCE_SECONDS = 5.0  # a sidecar's
_FULL_SECONDS = 0.1


class LifoAcceptor:
    def __init__(self, tls: ssl.SSLContext, clock: Callable[[], float] = time.time) -> None:
        self._tls, self._clock = tls, clock
        self._waiting: deque[tuple[float, socket.socket]] = deque()
        self._greetings: set[asyncio.Task[None]] = set()
        self.open_since = clock()  # nobody has been turned away since

    async def admit_for_ever(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        loop, knocked = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(listener, knocked.set)
        self.open_since = self._clock()
        try:
            while self._waiting or await knocked.wait():
                knocked.clear()
                is_full = not self._accept_all(listener)
                self._drop_the_late()
                for _ in range(min(_PER_TURN, len(self._waiting))):
                    greeting = asyncio.create_task(self._greet(self._waiting.pop()[1], protocol))
                    self._greetings.add(greeting)
                    greeting.add_done_callback(self._greetings.discard)
                await asyncio.sleep(_FULL_SECONDS if is_full else 0)
        finally:
            loop.remove_reader(listener)

    def _accept_all(self, listener: socket.socket) -> bool:
        """uvloop's own server takes one connection a turn, however long the turns are."""
        try:
            while True:
                self._waiting.append((self._clock(), listener.accept()[0]))
        except OSError as error:
            return isinstance(error, BlockingIOError | ConnectionAbortedError)

    def _drop_the_late(self) -> None:
        while self._waiting and self._waiting[0][0] < self._clock() - _PATIENCE_SECONDS:
            self._waiting.popleft()[1].close()
            self.open_since = self._clock()

    async def _greet(self, connection: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(protocol, connection, ssl=self._tls)


def listen_on(port: int) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server(("", port), family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    listener.setblocking(False)
    return listener


async def authenticate(api: AsyncClient, request: web.Request, audience: str | None = None) -> Json:
    """Return the user. Without an audience, the token must be one for the API server itself."""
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
    def __init__(self, trouble: Callable[[], str | None]) -> None:
        self._trouble = trouble
        self.is_serving = False

    async def open(self) -> None:
        app = web.Application()
        app.router.add_get("/healthz", self.liveness)
        app.router.add_get("/readyz", self.readiness)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, port=PROBES_PORT).start()

    async def liveness(self, request: web.Request) -> web.Response:
        trouble = self._trouble()
        return web.Response(status=500 if trouble else 200, text=trouble or "ok")

    async def readiness(self, request: web.Request) -> web.Response:
        return web.Response(text="ok") if self.is_serving else web.Response(status=503, text="filling the cache")
