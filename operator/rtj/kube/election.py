"""Which replica of the operator may lead. Times are each replica's own: no two clocks are ever compared.

Takes the Lease, renews it and gives it back. The client's own election bounds no renewal, and never resigns.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from rtj.api.model import Json
from rtj.kube import protocol
from rtj.kube.async_client import AsyncClient
from rtj.kube.errors import ApiError

LEASE_SECONDS = 10
RENEW_SECONDS = 2.0
RETRY_SECONDS = 0.5
_RENEW_DEADLINE_SECONDS = 8.0  # the rest of the Lease is for requests that are on their way


@dataclass(frozen=True)
class ObservedLease:
    """One state of the Lease, and since when it has been seen."""

    holder: str
    version: str
    seconds: float
    since: float


def after_looking(before: ObservedLease | None, now: ObservedLease) -> ObservedLease:
    return before if before and before.version == now.version else now


def may_claim(sighting: ObservedLease, own_name: str, now: float) -> bool:
    """A Lease in the pod's own name is that of its earlier process, which has ended."""
    return sighting.holder in ("", own_name) or now >= sighting.since + sighting.seconds


@dataclass(frozen=True)
class RenewDeadline:
    ends_at: float = -math.inf

    @classmethod
    def asked_at(cls, time: float) -> "RenewDeadline":
        """Count from the request, not from its answer: others may have seen the Lease in between."""
        return cls(time + _RENEW_DEADLINE_SECONDS)

    def lasts(self, now: float) -> bool:
        return now < self.ends_at


log = logging.getLogger(__name__)

_LEASES = "/apis/coordination.k8s.io/v1/leases"
_NAME = "rtj"
_ANSWER_SECONDS = 4.0
_LAST_WORD_SECONDS = 2.0


class NotLeaderError(Exception):
    pass


class LeaderElection:
    def __init__(self, api: AsyncClient, namespace: str, pod: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._api, self._namespace, self._pod, self._clock = api, namespace, pod, clock
        self._path = protocol.within(namespace, _LEASES, _NAME)
        self._sighting: ObservedLease | None = None
        self._term = RenewDeadline()
        self._writing = asyncio.Lock()
        self._has_resigned = False

    @property
    def is_leading(self) -> bool:
        """By the clock, so it is false as soon as a frozen process wakes up."""
        return not self._has_resigned and self._term.lasts(self._clock())

    def require_lead(self) -> None:
        if not self.is_leading:
            raise NotLeaderError

    async def win(self) -> None:
        while not await self.try_to_win():
            await asyncio.sleep(RETRY_SECONDS)

    async def hold(self) -> None:
        """Return when the lead is lost."""
        is_renewed = True
        while self.is_leading:
            await asyncio.sleep(RENEW_SECONDS if is_renewed else RETRY_SECONDS)
            is_renewed = await self.try_to_renew()

    async def try_to_win(self) -> bool:
        return await self._try(self._claim, _ANSWER_SECONDS) and self.is_leading

    async def try_to_renew(self) -> bool:
        return await self._try(self._renew, min(_ANSWER_SECONDS, self._term.ends_at - self._clock()))

    async def resign(self) -> None:
        """The standby then need not wait for the Lease to run out."""
        self._has_resigned = True
        await self._try(self._give_back, _LAST_WORD_SECONDS)

    async def _try(self, step: Callable[[], Awaitable[None]], seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds), self._writing:
                await step()
        except Exception as error:
            if not (isinstance(error, ApiError) and error.code == 409):
                log.warning("The Lease can't be reached: %r", error)
            return False
        return True

    async def _claim(self) -> None:
        lease = await self._read()
        spec = lease.get("spec", {})
        holder, seconds = spec.get("holderIdentity", ""), spec.get("leaseDurationSeconds", LEASE_SECONDS)
        if holder not in ("", self._pod, self._sighting and self._sighting.holder):
            log.info("Standing by, while %s leads: kubectl logs -n %s service/rtj", holder, self._namespace)
        seen = ObservedLease(holder, lease["metadata"].get("resourceVersion", ""), seconds, self._clock())
        self._sighting = after_looking(self._sighting, seen)
        if not self._has_resigned and may_claim(self._sighting, self._pod, self._clock()):
            transitions = spec.get("leaseTransitions", -1) + 1
            self._term = await self._sign(lease, acquireTime=_timestamp(), leaseTransitions=transitions)

    async def _renew(self) -> None:
        lease = await self._read()  # the answer to the last renewal may have been lost
        if lease.get("spec", {}).get("holderIdentity") != self._pod:
            self._term = RenewDeadline()
        elif self.is_leading:
            term = await self._sign(lease)
            if self.is_leading:  # a term that has lapsed stays so, since passes were dropped meanwhile
                self._term = term

    async def _give_back(self) -> None:
        lease = await self._read()
        if lease.get("spec", {}).get("holderIdentity") == self._pod:
            await self._write(lease, holderIdentity="")

    async def _sign(self, lease: Json, **spec: object) -> RenewDeadline:
        term = RenewDeadline.asked_at(self._clock())
        spec |= {"holderIdentity": self._pod, "leaseDurationSeconds": LEASE_SECONDS}
        await self._write(lease, renewTime=_timestamp(), **spec)
        return term

    async def _read(self) -> Json:
        try:
            return await self._api.request("GET", self._path)
        except ApiError as error:
            if error.code != 404:
                raise
        # If it was deleted, its holder does not know yet.
        holder = self._sighting.holder if self._sighting and not self.is_leading else ""
        return {"metadata": {"name": _NAME}, "spec": {"holderIdentity": holder}}

    async def _write(self, lease: Json, **spec: object) -> None:
        body = {**lease, "spec": lease.get("spec", {}) | spec}
        if "resourceVersion" in lease["metadata"]:
            await self._api.request("PUT", self._path, body)
        else:
            await self._api.request("POST", protocol.within(self._namespace, _LEASES), body)


def _timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
