"""Runs passes over jobs: never two at once for one job, and none of one job waits for another's."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from rtj.kube.async_client import UNREACHABLE

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 15.0
_QUICK_SECONDS = 0.05
_REST_SECONDS = 0.2  # at the most, for each slow pass in a row
_LONGEST_ROW = 4
_DOZE_SECONDS = 0.01

Reconcile = Callable[[str], Awaitable[float | None]]  # returns in how many seconds it wants to run again


class WorkQueue:
    def __init__(self) -> None:
        self._pass: Reconcile | None = None
        self._marked: set[str] = set()
        self._urgent: set[str] = set()
        self._workers: dict[str, asyncio.Task[None]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._retry_seconds: dict[str, float] = {}

    @property
    def depth(self) -> int:
        return len(self._marked)

    def start(self, run_pass: Reconcile) -> None:
        self._pass = run_pass
        for key in list(self._marked):
            self.mark(key)

    def mark(self, key: str) -> None:
        self._marked.add(key)
        if self._pass and key not in self._workers:
            self._workers[key] = asyncio.create_task(self._work(key, self._pass))

    def hurry(self, key: str) -> None:
        self._urgent.add(key)
        self.mark(key)

    async def _work(self, key: str, run_pass: Reconcile) -> None:
        slow_passes = 0
        while key in self._marked:
            self._marked.remove(key)
            self._urgent.discard(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            began = time.thread_time()
            try:
                delay = await run_pass(key)
                self._retry_seconds.pop(key, None)
            except Exception as error:
                delay = self._retry_seconds.get(key, _FIRST_RETRY_SECONDS)
                self._retry_seconds[key] = min(2 * delay, _LONGEST_RETRY_SECONDS)
                failure = f"The pass over job {key} failed, and runs again in {delay:.1f} s"
                if isinstance(error, UNREACHABLE):  # no bug of ours, and it befalls every job at once
                    log.warning("%s: %r", failure, error)
                else:
                    log.exception("%s", failure)
            if delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.mark, key)
            # Others must get their turn, and a large job's reports are better read together than a pass apart.
            spent = time.thread_time() - began
            slow_passes = min(slow_passes + 1, _LONGEST_ROW) if spent > _QUICK_SECONDS else 0
            await self._rest(key, slow_passes * min(spent, _REST_SECONDS))
        del self._workers[key]

    async def _rest(self, key: str, seconds: float) -> None:
        until = time.monotonic() + seconds
        await asyncio.sleep(0)
        while key not in self._urgent and time.monotonic() < until:
            await asyncio.sleep(_DOZE_SECONDS)
