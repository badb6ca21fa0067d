"""Which peers may be probed, and what the probes prove. Pure."""

from __future__ import annotations

import errno
import ipaddress
from collections.abc import Iterable

MAX_PEERS = 64
SILENT_ROUNDS = 8

_ANSWERS = {errno.ECONNREFUSED, errno.ECONNRESET}
_SILENCES = {errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH}


def peers_among(addresses: Iterable[str]) -> list[str]:
    """Return the IP literals: a name would make DNS a witness."""
    return [address for address in dict.fromkeys(addresses) if _is_literal(address)][:MAX_PEERS]


def _is_literal(address: str) -> bool:
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return False
    return "%" not in address


class Silence:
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
