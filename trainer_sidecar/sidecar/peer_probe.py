"""Probes the peers that the operator no longer hears from, to find out whether their nodes are alive.

A probe is a TCP connection to a port on which nothing listens. The refusal comes from the peer's kernel, so it arrives
however busy or stuck the peer's pod is. A peer is reported as unreachable after `SILENT_ROUNDS` rounds without an
answer.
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
_NO_ANSWERS = {errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH}


def probeable_addresses(addresses: Iterable[str]) -> list[str]:
    """Return the IP literals among `addresses`. With a name, a DNS failure would look like a dead peer."""
    return [address for address in dict.fromkeys(addresses) if _is_literal(address)][:MAX_PEERS]


def _is_literal(address: str) -> bool:
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return False
    return "%" not in address


class UnansweredRounds:
    """How long one peer has not answered. Rounds are counted, not seconds, so a stall of this pod adds nothing."""

    def __init__(self) -> None:
        self._rounds = 0
        self._awaits_answer = False

    @property
    def is_conclusive(self) -> bool:
        return self._rounds >= SILENT_ROUNDS

    def begin_round(self) -> None:
        self._awaits_answer = True

    def connect_ended(self, error: OSError | None) -> None:
        if error is None or error.errno in _ANSWERS:
            self._rounds, self._awaits_answer = 0, False
        elif error.errno not in _NO_ANSWERS:
            self._awaits_answer = False  # the fault is on this side

    def end_round(self, *, on_time: bool) -> None:
        """A round that ended late does not count, since an answer may be waiting unread."""
        if self._awaits_answer and on_time:
            self._rounds += 1


log = logging.getLogger(__name__)

PORT = 29399
_ROUND_SECONDS = 0.5
_ROUNDS_PER_CONNECT = 4  # how long a connect may take, and so the most descriptors that one peer needs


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
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._unreachable: set[str] = set()

    def set_peers(self, addresses: Iterable[str]) -> None:
        """Probe `addresses`, and stop probing and forget any other peer."""
        peers = probeable_addresses(addresses)
        for address in self._tasks.keys() - peers:
            self._tasks.pop(address).cancel()
            self._set_unreachable(address, unreachable=False)
        for address in peers:
            if address not in self._tasks:
                self._tasks[address] = asyncio.create_task(self._probe_forever(address))

    async def _probe_forever(self, address: str) -> None:
        clock = asyncio.get_running_loop().time
        rounds = UnansweredRounds()
        connects: list[asyncio.Task[None]] = []
        try:
            while True:
                began = clock()
                rounds.begin_round()
                if len(connects) == _ROUNDS_PER_CONNECT:
                    connects.pop(0).cancel()
                connects.append(asyncio.create_task(self._probe_once(address, rounds)))
                await asyncio.sleep(self._round_seconds)
                rounds.end_round(on_time=clock() - began < 2 * self._round_seconds)
                self._set_unreachable(address, unreachable=rounds.is_conclusive)
        finally:
            for connect in connects:
                connect.cancel()

    async def _probe_once(self, address: str, rounds: UnansweredRounds) -> None:
        try:
            await self._connect(address)
        except OSError as error:
            rounds.connect_ended(error)
        else:
            rounds.connect_ended(None)
        if not rounds.is_conclusive:
            self._set_unreachable(address, unreachable=False)

    def _set_unreachable(self, address: str, *, unreachable: bool) -> None:
        if unreachable != (address in self._unreachable):
            if unreachable:
                log.info("The peer at %s does not answer", address)
            self._unreachable ^= {address}
            self._on_change(tuple(sorted(self._unreachable)))
