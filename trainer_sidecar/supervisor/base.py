"""The supervisor's line to the sidecar. Training goes on without it, and it comes back by itself.

Keeps a report within a message. Each of its parts is bounded, but not all of them are small at once. Pure.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainer_sidecar.protocol.pod import AttemptReport, DesiredPodState, PodReport
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, encode
from trainer_sidecar.supervisor.channel import Channel

_REDIAL_SECONDS = 0.05


class SidecarClient:
    def __init__(self, path: Path, on_orders: Callable[[DesiredPodState], None]) -> None:
        self._path = path
        self._on_orders = on_orders
        self._channel: Channel | None = None
        self._report: PodReport | None = None
        self._dial()

    def report(self, report: PodReport) -> None:
        has_pulse = report.run and report.run.alive and report.run.heartbeat  # then silence would look like a freeze
        if has_pulse or report != self._report:
            self._report = report
            if self._channel:
                self._channel.send(fit_to_message(report))

    def _dial(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            connection.connect(str(self._path))
        except OSError:
            connection.close()
            self._redial()
            return
        self._channel = Channel(connection, [DesiredPodState], lambda _, orders: self._on_orders(orders), self._redial)
        if self._report:
            self._channel.send(fit_to_message(self._report))

    def _redial(self, closed: Channel | None = None) -> None:
        self._channel = None
        asyncio.get_running_loop().call_later(_REDIAL_SECONDS, self._dial)


MAX_REPORT_BYTES = MAX_MESSAGE_BYTES - 16 * 1024  # the rest is for what the sidecar adds
_SHORT_CHARACTERS = 200  # JSON may take 12 bytes for one
_FEW_TRACES = 8


def fit_to_message(report: PodReport) -> PodReport:
    """Shed what matters least first. Which ranks have failed, and how far the job has come, always get through."""
    for shed in (_without_timings, _with_few_traces, _with_short_texts):
        if len(encode(report)) <= MAX_REPORT_BYTES:
            break
        report = shed(report)
    return report


def _without_timings(report: PodReport) -> PodReport:
    return replace(report, run=report.run and replace(report.run, timings=None))


def _with_few_traces(report: PodReport) -> PodReport:
    return replace(report, run=report.run and replace(report.run, traces=report.run.traces[:_FEW_TRACES]))


def _with_short_texts(report: PodReport) -> PodReport:
    warnings = tuple(replace(each, message=each.message[:_SHORT_CHARACTERS]) for each in report.warnings)
    return replace(report, warnings=warnings, run=report.run and _with_short_tails(report.run))


def _with_short_tails(run: AttemptReport) -> AttemptReport:
    failures = tuple(replace(each, log_tail=each.log_tail[-_SHORT_CHARACTERS:]) for each in run.failures)
    return replace(run, failures=failures)
