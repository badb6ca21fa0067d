"""Keeps the pod's verdict, and holds ranks back until there is a good enough one."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from trainer_sidecar.protocol.health import Health, Preflight, Verdict
from trainer_sidecar.supervisor.output import log
from trainer_sidecar.supervisor.preflight import verdicts
from trainer_sidecar.supervisor.preflight.checks import Checks

_CHECKING = Health(Verdict.CHECKING)


class Gate:
    def __init__(self, checks: Checks, on_change: Callable[[], None]) -> None:
        self.health = _CHECKING
        self._checks = checks
        self._on_change = on_change
        self._running: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return self.health.verdict in (Verdict.HEALTHY, Verdict.UNKNOWN)

    def doubt(self) -> None:
        """Have the next `follow` check again."""
        if self.is_open:
            self.health = _CHECKING

    def follow(self, settings: Preflight, *, alone: bool) -> None:
        if self.health.verdict is Verdict.UNHEALTHY:
            return
        if not settings.enabled:
            if self._running:
                self._running.cancel()
            self.health, self._running = Health(), None
        elif self.health == _CHECKING and self._running is None:
            if self._checks.has_work(settings):
                self._running = asyncio.create_task(self._check(settings, alone=alone))
            else:
                self.health = verdicts.NO_DRIVER

    async def _check(self, settings: Preflight, *, alone: bool) -> None:
        try:
            health = await self._checks.run(settings, alone=alone)
        except Exception as error:  # a fault of rtj's says nothing of the node, and must not hold up the job
            health = verdicts.unknown(f"the checks could not run: {error!r}")
        log(f"preflight: {health.verdict.value}. {health.message}".strip())
        self.health, self._running = health, None
        self._on_change()
