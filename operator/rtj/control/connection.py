"""One sidecar's WebSocket, as the hub writes to it."""

import asyncio
import contextlib

from aiohttp import web

from trainer_sidecar.protocol.pod import Orders
from trainer_sidecar.protocol.wire import encode

# Silence is counted in ticks, so that a stall of the operator itself does not pass for it.
TICK_SECONDS = 0.5
_TICKS_TO_SILENCE = 6
_FEWEST_TICKS_TO_SILENCE = 2  # one until the ping, and one for its answer


class Connection:
    """Sends only the newest orders, from a task of its own, so that a stalled pod holds up nobody."""

    def __init__(self, request: web.Request, socket: web.WebSocketResponse) -> None:
        self._request, self._socket = request, socket
        self._orders: Orders | None = None
        self._changed = asyncio.Event()
        self._unsent = self._ping_wanted = self._hanging_up = False
        self.quiet_ticks = 0
        self.ticks_to_silence = _TICKS_TO_SILENCE
        self.has_reported = False
        self.sender = asyncio.create_task(self._send())

    def order(self, orders: Orders) -> None:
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
