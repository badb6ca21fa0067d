"""Runs passes over jobs: never two at once for one job, and none of one job waits for another's."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 15.0

Pass = Callable[[str], Awaitable[float | None]]  # returns in how many seconds it wants to run again


class WorkQueue:
    def __init__(self) -> None:
        self._pass: Pass | None = None
        self._marked: set[str] = set()
        self._workers: dict[str, asyncio.Task[None]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._retry_seconds: dict[str, float] = {}

    def start(self, run_pass: Pass) -> None:
        self._pass = run_pass
        for key in list(self._marked):
            self.mark(key)

    def mark(self, key: str) -> None:
        self._marked.add(key)
        if self._pass and key not in self._workers:
            self._workers[key] = asyncio.create_task(self._work(key, self._pass))

    async def _work(self, key: str, run_pass: Pass) -> None:
        while key in self._marked:
            self._marked.remove(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            try:
                delay = await run_pass(key)
                self._retry_seconds.pop(key, None)
            except Exception:
                delay = self._retry_seconds.get(key, _FIRST_RETRY_SECONDS)
                self._retry_seconds[key] = min(2 * delay, _LONGEST_RETRY_SECONDS)
                log.exception("The pass over job %s failed, and runs again in %.1f s", key, delay)
            if delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.mark, key)
            await asyncio.sleep(0)  # a pass need not wait for anything, and others must get their turn
        del self._workers[key]
