"""The report that the sidecar sends to the operator: the supervisor's newest, with the sidecar's own findings added.

`changed` is set when there is something to send. An urgent change always sets it, and a routine report does once in
`report_every` times. If the supervisor falls silent while ranks are running, the sidecar goes on reporting for it, with
a heartbeat that grows older, so that a frozen container shows as a stall.
"""

from __future__ import annotations

import asyncio
import dataclasses
import random

from trainer_sidecar.protocol.pod import AttemptReport, CloudNotice, Diagnostic, PodReport, urgent_fields

_STALE_SECONDS = 3  # the supervisor sends a live heartbeat every second


class LatestReport:
    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.report_every = 1
        self._report_count = random.randrange(1 << 16)  # so that pods forward their routine reports at different times
        self._urgent_fields: object = None
        self._report: PodReport | None = None
        self._gone = False
        self._age_seconds = 0
        self._unreachable: tuple[str, ...] = ()
        self._cloud_notices: tuple[CloudNotice, ...] = ()
        self._warnings: tuple[Diagnostic, ...] = ()

    def current(self) -> PodReport | None:
        """Return None until the supervisor has reported, since the operator takes a report to mean that it runs."""
        if self._report is None:
            return None
        return dataclasses.replace(
            self._report,
            run=self._aged_attempt() or self._report.run,
            gone=self._gone,
            unreachable=self._unreachable,
            cloud_notices=self._cloud_notices,
            warnings=self._report.warnings + self._warnings,
        )

    def set_report(self, report: PodReport) -> None:
        urgent, self._report_count = urgent_fields(report), self._report_count + 1
        is_routine = (
            urgent == self._urgent_fields and report.has_live_heartbeat and not (self._gone or self._aged_attempt())
        )
        self._report, self._urgent_fields, self._gone, self._age_seconds = report, urgent, False, 0
        if not is_routine or self._report_count % max(1, self.report_every) == 0:
            self.changed.set()

    async def tick_every_second(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.tick()

    def tick(self) -> None:
        """Age the report by a second. Ticks are counted, so time in which the sidecar was frozen too adds nothing."""
        self._age_seconds += 1
        if self._aged_attempt():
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

    def _aged_attempt(self) -> AttemptReport | None:
        """Return the attempt's report with the supervisor's silence added, if that silence is too long."""
        report, age = self._report, self._age_seconds
        if not (report and report.has_live_heartbeat) or self._gone or age < _STALE_SECONDS:
            return None
        assert report.run and report.run.heartbeat
        heartbeat = report.run.heartbeat
        aged = dataclasses.replace(heartbeat, quiet_seconds=heartbeat.quiet_seconds + age, stale_seconds=age)
        return dataclasses.replace(report.run, heartbeat=aged)
