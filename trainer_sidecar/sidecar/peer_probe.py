"""Which peers may be probed, and what the probes prove. Pure.

Finds out whether the nodes of silent peers are alive.

Nothing listens on the port. The refusal comes from the peer's kernel, so it comes however busy or stuck its pod is.
"""

from __future__ import annotations

import asyncio
import errno
import ipaddress
import logging
import socket
from collections.abc import Awaitable, Callable, Iterable

MAX_PEERS = 64
SILENT_ROUNDS = 8

_ANSWERS = {errno.ECONNREFUSED, errno.ECONNRESET}
_SILENCES = {errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH}


def probeable_addresses(addresses: Iterable[str]) -> list[str]:
    """Return the IP literals: a name would make DNS a witness."""
    return [address for address in dict.fromkeys(addresses) if _is_literal(address)][:MAX_PEERS]


def _is_literal(address: str) -> bool:
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return False
    return "%" not in address


class UnansweredRounds:
    """How long one peer has not answered. It counts rounds, not seconds, so only time spent listening adds up."""

    def __init__(self) -> None:
        self._rounds = 0
        self._asked = False

    @property
    def is_conclusive(self) -> bool:
        return self._rounds >= SILENT_ROUNDS

    def begin_round(self) -> None:
        self._asked = True

    def connect_ended(self, error: OSError | None) -> None:
        if error is None or error.errno in _ANSWERS:
            self._rounds, self._asked = 0, False
        elif error.errno not in _SILENCES:
            self._asked = False  # the fault is on this side

    def end_round(self, *, on_time: bool) -> None:
        """After a stall, an answer may be waiting unread."""
        if self._asked and on_time:
            self._rounds += 1


log = logging.getLogger(__name__)

PORT = 29399
_ROUND_SECONDS = 0.5
_ROUNDS_PER_CONNECT = 4  # a slow answer still counts, and a peer takes no more descriptors than this


async def connect_to(address: str, port: int = PORT) -> None:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as connection:
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, (address, port))


class PeerProber:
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
        peers = probeable_addresses(addresses)
        for address in self._watches.keys() - peers:
            self._watches.pop(address).cancel()
            self._note(address, unreachable=False)
        for address in peers:
            if address not in self._watches:
                self._watches[address] = asyncio.create_task(self._watch(address))

    async def _watch(self, address: str) -> None:
        clock = asyncio.get_running_loop().time
        silence = UnansweredRounds()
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

    async def _ask(self, address: str, silence: UnansweredRounds) -> None:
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
