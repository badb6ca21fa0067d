"""What the pod has to say: the supervisor's newest report, with the sidecar's own findings added."""

from __future__ import annotations

import asyncio
import dataclasses

from trainer_sidecar.protocol.health import CloudNotice
from trainer_sidecar.protocol.pod import Remark, Report


class Bulletin:
    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self._report: Report | None = None
        self._gone = False
        self._unreachable: tuple[str, ...] = ()
        self._cloud_notices: tuple[CloudNotice, ...] = ()
        self._warnings: tuple[Remark, ...] = ()

    def current(self) -> Report | None:
        """There is none before the supervisor's first, which the operator takes for a sign that the trainer runs."""
        if self._report is None:
            return None
        return dataclasses.replace(
            self._report,
            gone=self._gone,
            unreachable=self._unreachable,
            cloud_notices=self._cloud_notices,
            warnings=self._report.warnings + self._warnings,
        )

    def set_report(self, report: Report) -> None:
        self._report, self._gone = report, False
        self.changed.set()

    def set_gone(self) -> None:
        self._gone = True
        self.changed.set()

    def set_unreachable(self, addresses: tuple[str, ...]) -> None:
        self._unreachable = addresses
        self.changed.set()

    def set_cloud(self, notices: tuple[CloudNotice, ...], warnings: tuple[Remark, ...]) -> None:
        self._cloud_notices, self._warnings = notices, warnings
        self.changed.set()
