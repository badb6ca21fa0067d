"""Leader election on a Lease, with a deadline that fences a deposed leader's writes.

The official client's election puts no time limit on a renewal and never resigns, so it can't say whether a replica that
was frozen may still write. Here a leader may act for 8 s after each renewal that it requested, and others wait 10 s
after they last saw the Lease change. Each replica uses only its own clock, so clocks need not agree.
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

log = logging.getLogger(__name__)

_LEASES = "/apis/coordination.k8s.io/v1/leases"
_NAME = "rtj"
_REQUEST_SECONDS = 4.0
_RESIGN_SECONDS = 2.0

LEASE_SECONDS = 10
RENEW_SECONDS = 2.0
RETRY_SECONDS = 0.5
_RENEW_DEADLINE_SECONDS = 8.0  # the rest of the Lease is for requests that are still in flight


@dataclass(frozen=True)
class ObservedLease:
    """One version of the Lease, and since when this replica has seen it."""

    holder: str
    version: str
    seconds: float
    since: float


def after_reading(before: ObservedLease | None, now: ObservedLease) -> ObservedLease:
    """Keep the earlier observation while the Lease is unchanged, so that its expiry is counted from the first."""
    return before if before and before.version == now.version else now


def may_claim(lease: ObservedLease, own_name: str, now: float) -> bool:
    """Say whether the Lease is free or expired. One in this pod's name was its earlier process's, which has ended."""
    return lease.holder in ("", own_name) or now >= lease.since + lease.seconds


@dataclass(frozen=True)
class RenewDeadline:
    """Until when the leader may act without another renewal."""

    ends_at: float = -math.inf

    @classmethod
    def after_request_at(cls, time: float) -> "RenewDeadline":
        """Count from the request, not its response, since others may have started their wait in between."""
        return cls(time + _RENEW_DEADLINE_SECONDS)

    def is_ahead_of(self, now: float) -> bool:
        return now < self.ends_at


class NotLeaderError(Exception):
    """This replica tried to act after its renew deadline."""


class LeaderElection:
    def __init__(self, api: AsyncClient, namespace: str, pod: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._api, self._namespace, self._pod, self._clock = api, namespace, pod, clock
        self._path = protocol.within(namespace, _LEASES, _NAME)
        self._observed: ObservedLease | None = None
        self._deadline = RenewDeadline()
        self._writing = asyncio.Lock()
        self._has_resigned = False

    @property
    def is_leading(self) -> bool:
        """Whether this replica may act. It reads the clock, so it is false as soon as a frozen process wakes up."""
        return not self._has_resigned and self._deadline.is_ahead_of(self._clock())

    def require_lead(self) -> None:
        if not self.is_leading:
            raise NotLeaderError

    async def win(self) -> None:
        while not await self.try_to_win():
            await asyncio.sleep(RETRY_SECONDS)

    async def hold(self) -> None:
        """Renew the Lease until leadership is lost, and then return."""
        is_renewed = True
        while self.is_leading:
            await asyncio.sleep(RENEW_SECONDS if is_renewed else RETRY_SECONDS)
            is_renewed = await self.try_to_renew()

    async def try_to_win(self) -> bool:
        return await self._try(self._claim, _REQUEST_SECONDS) and self.is_leading

    async def try_to_renew(self) -> bool:
        return await self._try(self._renew, min(_REQUEST_SECONDS, self._deadline.ends_at - self._clock()))

    async def resign(self) -> None:
        """Release the Lease, so that a standby need not wait for it to expire."""
        self._has_resigned = True
        await self._try(self._release, _RESIGN_SECONDS)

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
        if holder not in ("", self._pod, self._observed and self._observed.holder):
            log.info("Standing by, while %s leads: kubectl logs -n %s service/rtj", holder, self._namespace)
        seen = ObservedLease(holder, lease["metadata"].get("resourceVersion", ""), seconds, self._clock())
        self._observed = after_reading(self._observed, seen)
        if not self._has_resigned and may_claim(self._observed, self._pod, self._clock()):
            transitions = spec.get("leaseTransitions", -1) + 1
            self._deadline = await self._write_as_holder(lease, acquireTime=_timestamp(), leaseTransitions=transitions)

    async def _renew(self) -> None:
        lease = await self._read()  # the answer to the last renewal may have been lost
        if lease.get("spec", {}).get("holderIdentity") != self._pod:
            self._deadline = RenewDeadline()
        elif self.is_leading:
            deadline = await self._write_as_holder(lease)
            if self.is_leading:  # a missed deadline is final, since reconciles were dropped meanwhile
                self._deadline = deadline

    async def _release(self) -> None:
        lease = await self._read()
        if lease.get("spec", {}).get("holderIdentity") == self._pod:
            await self._write(lease, holderIdentity="")

    async def _write_as_holder(self, lease: Json, **spec: object) -> RenewDeadline:
        deadline = RenewDeadline.after_request_at(self._clock())
        spec |= {"holderIdentity": self._pod, "leaseDurationSeconds": LEASE_SECONDS}
        await self._write(lease, renewTime=_timestamp(), **spec)
        return deadline

    async def _read(self) -> Json:
        try:
            return await self._api.request("GET", self._path)
        except ApiError as error:
            if error.code != 404:
                raise
        # If the Lease was deleted, its holder may not know yet, so wait for it to expire as usual.
        holder = self._observed.holder if self._observed and not self.is_leading else ""
        return {"metadata": {"name": _NAME}, "spec": {"holderIdentity": holder}}

    async def _write(self, lease: Json, **spec: object) -> None:
        body = {**lease, "spec": lease.get("spec", {}) | spec}
        if "resourceVersion" in lease["metadata"]:
            await self._api.request("PUT", self._path, body)
        else:
            await self._api.request("POST", protocol.within(self._namespace, _LEASES), body)


def _timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
