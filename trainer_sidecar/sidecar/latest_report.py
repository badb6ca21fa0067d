"""What the pod has to say: the supervisor's newest report, with the sidecar's own findings added."""

from __future__ import annotations

import asyncio
import dataclasses
import random

from trainer_sidecar.protocol.pod import AttemptReport, CloudNotice, Diagnostic, PodReport, urgent_fields

_STALE_SECONDS = 3  # a live run's pulse is sent every second


class LatestReport:
    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.report_every = 1
        self._reports = random.randrange(1 << 16)  # so that pods take turns
        self._gist: object = None
        self._report: PodReport | None = None
        self._gone = False
        self._age_seconds = 0
        self._unreachable: tuple[str, ...] = ()
        self._cloud_notices: tuple[CloudNotice, ...] = ()
        self._warnings: tuple[Diagnostic, ...] = ()

    def current(self) -> PodReport | None:
        """There is none before the supervisor's first, which the operator takes for a sign that the trainer runs."""
        if self._report is None:
            return None
        return dataclasses.replace(
            self._report,
            run=self._stale_run() or self._report.run,
            gone=self._gone,
            unreachable=self._unreachable,
            cloud_notices=self._cloud_notices,
            warnings=self._report.warnings + self._warnings,
        )

    def set_report(self, report: PodReport) -> None:
        gist, self._reports = urgent_fields(report), self._reports + 1
        is_routine = gist == self._gist and _has_pulse(report.run) and not (self._gone or self._stale_run())
        self._report, self._gist, self._gone, self._age_seconds = report, gist, False, 0
        if not is_routine or self._reports % max(1, self.report_every) == 0:
            self.changed.set()

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.tick()

    def tick(self) -> None:
        """Seconds are counted, so that time in which the sidecar was frozen too is no evidence."""
        self._age_seconds += 1
        if self._stale_run():
            self.changed.set()

    def set_gone(self) -> None:
        self._gone = True
        self.changed.set()

    def set_unreachable(self, addresses: tuple[str, ...]) -> None:
        self._unreachable = addresses
        self.changed.set()

    def set_cloud(self, notices: tuple[CloudNotice, ...], warnings: tuple[Diagnostic, ...]) -> None:
        self._cloud_notices, self._warnings = notices, warnings
        self.changed.set()

    def _stale_run(self) -> AttemptReport | None:
        run, age = self._report.run if self._report else None, self._age_seconds
        if not _has_pulse(run) or self._gone or age < _STALE_SECONDS:
            return None
        assert run and run.heartbeat
        heartbeat = dataclasses.replace(
            run.heartbeat, quiet_seconds=run.heartbeat.quiet_seconds + age, stale_seconds=age
        )
        return dataclasses.replace(run, heartbeat=heartbeat)


def _has_pulse(run: AttemptReport | None) -> bool:
    """Then another report follows within a second."""
    return bool(run and run.alive and run.heartbeat)
