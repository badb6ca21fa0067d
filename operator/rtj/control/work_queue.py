"""Schedules reconciles, like controller-runtime's work queue. A key is a job's uid, or that of a group of injected
pods.

Each key has its own task, so a key is never reconciled twice at once and never waits for another key. A reconcile that
raises is retried with exponential backoff.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from rtj.kube.async_client import UNREACHABLE

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 15.0
_SLOW_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 0.2  # for each slow reconcile in a row
_MAX_SLOW_IN_A_ROW = 4
_POLL_SECONDS = 0.01

Reconcile = Callable[[str], Awaitable[float | None]]  # returns in how many seconds it wants to run again


class WorkQueue:
    def __init__(self) -> None:
        self._reconcile: Reconcile | None = None
        self._queued: set[str] = set()
        self._urgent: set[str] = set()
        self._workers: dict[str, asyncio.Task[None]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._retry_seconds: dict[str, float] = {}

    @property
    def depth(self) -> int:
        return len(self._queued)

    def start(self, reconcile: Reconcile) -> None:
        self._reconcile = reconcile
        for key in list(self._queued):
            self.add(key)

    def add(self, key: str) -> None:
        self._queued.add(key)
        if self._reconcile and key not in self._workers:
            self._workers[key] = asyncio.create_task(self._work(key, self._reconcile))

    def add_urgent(self, key: str) -> None:
        """Queue the key, and skip any pause after its last reconcile."""
        self._urgent.add(key)
        self.add(key)

    async def _work(self, key: str, reconcile: Reconcile) -> None:
        slow_in_a_row = 0
        while key in self._queued:
            self._queued.remove(key)
            self._urgent.discard(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            began = time.thread_time()
            try:
                delay = await reconcile(key)
                self._retry_seconds.pop(key, None)
            except Exception as error:
                delay = self._retry_seconds.get(key, _FIRST_RETRY_SECONDS)
                self._retry_seconds[key] = min(2 * delay, _LONGEST_RETRY_SECONDS)
                failure = f"Reconciling {key} failed, and will be retried in {delay:.1f} s"
                if isinstance(error, UNREACHABLE):  # not a bug, and it happens to every job at once
                    log.warning("%s: %r", failure, error)
                else:
                    log.exception("%s", failure)
            if delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
            # Pause after slow reconciles, so that other jobs get CPU time and a large job's reports are batched.
            spent = time.thread_time() - began
            slow_in_a_row = min(slow_in_a_row + 1, _MAX_SLOW_IN_A_ROW) if spent > _SLOW_SECONDS else 0
            await self._pause(key, slow_in_a_row * min(spent, _MAX_PAUSE_SECONDS))
        del self._workers[key]

    async def _pause(self, key: str, seconds: float) -> None:
        until = time.monotonic() + seconds
        await asyncio.sleep(0)
        while key not in self._urgent and time.monotonic() < until:
            await asyncio.sleep(_POLL_SECONDS)
