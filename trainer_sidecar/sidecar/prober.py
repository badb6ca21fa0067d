"""Finds out whether the nodes of silent peers are alive.

Nothing listens on the port. The refusal comes from the peer's kernel, so it comes however busy or stuck its pod is.
"""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Iterable

from trainer_sidecar.sidecar.silence import Silence, peers_among

log = logging.getLogger(__name__)

PORT = 29399
_ROUND_SECONDS = 0.5
_ROUNDS_PER_CONNECT = 4  # a slow answer still counts, and a peer takes no more descriptors than this


async def connect_to(address: str, port: int = PORT) -> None:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as connection:
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, (address, port))


class Prober:
    def __init__(
        self,
        on_change: Callable[[tuple[str, ...]], None],
        connect: Callable[[str], Awaitable[None]] = connect_to,
        round_seconds: float = _ROUND_SECONDS,
    ) -> None:
        self._on_change = on_change
        self._connect = connect
        self._round_seconds = round_seconds
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._unreachable: set[str] = set()

    def follow(self, addresses: Iterable[str]) -> None:
        """Probe these, and forget all that is known of any other."""
        peers = peers_among(addresses)
        for address in self._watches.keys() - peers:
            self._watches.pop(address).cancel()
            self._note(address, unreachable=False)
        for address in peers:
            if address not in self._watches:
                self._watches[address] = asyncio.create_task(self._watch(address))

    async def _watch(self, address: str) -> None:
        clock = asyncio.get_running_loop().time
        silence = Silence()
        connects: list[asyncio.Task[None]] = []
        try:
            while True:
                began = clock()
                silence.begin_round()
                if len(connects) == _ROUNDS_PER_CONNECT:
                    connects.pop(0).cancel()
                connects.append(asyncio.create_task(self._ask(address, silence)))
                await asyncio.sleep(self._round_seconds)
                silence.end_round(on_time=clock() - began < 2 * self._round_seconds)
                self._note(address, unreachable=silence.is_conclusive)
        finally:
            for connect in connects:
                connect.cancel()

    async def _ask(self, address: str, silence: Silence) -> None:
        try:
            await self._connect(address)
        except OSError as error:
            silence.connect_ended(error)
        else:
            silence.connect_ended(None)
        if not silence.is_conclusive:
            self._note(address, unreachable=False)

    def _note(self, address: str, *, unreachable: bool) -> None:
        if unreachable != (address in self._unreachable):
            if unreachable:
                log.info("The peer at %s does not answer", address)
            self._unreachable ^= {address}
            self._on_change(tuple(sorted(self._unreachable)))
