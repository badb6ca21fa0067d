"""What `Supervisor` and `InjectedSupervisor` share: the worker group, and the sockets to the ranks and to the sidecar.

`BaseSupervisor` accepts the ranks' connections and routes their messages. `SidecarClient` sends the pod's report to the
sidecar and receives the desired state. Subclasses decide when processes start and end.
"""

from __future__ import annotations

import abc
import asyncio
import signal
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from trainer_sidecar.protocol import rank
from trainer_sidecar.protocol.pod import AttemptReport, DesiredPodState, Diagnostic, PodReport
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, encode
from trainer_sidecar.supervisor.attempt import Attempt
from trainer_sidecar.supervisor.channel import Channel, listen
from trainer_sidecar.supervisor.environment import VolumeLayout
from trainer_sidecar.supervisor.processes import Children
from trainer_sidecar.supervisor.worker_group import WorkerGroup

MAX_REPORT_BYTES = MAX_MESSAGE_BYTES - 16 * 1024  # the rest is for what the sidecar adds

_RECONNECT_SECONDS = 0.05
_MAX_WARNINGS, _MAX_WARNING_CHARACTERS = 10, 1000
_SHORTENED_CHARACTERS = 200  # JSON may take 12 bytes for one character
_FEW_TRACES = 8


class BaseSupervisor(abc.ABC):
    """No handler runs before the subclass returns to the event loop, so it may finish its own set-up first."""

    _accepted_messages: ClassVar[tuple[type, ...]] = rank.FROM_RANK

    def __init__(self, layout: VolumeLayout) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_signal_handler(signal.SIGTERM, self._on_termination)
        self._layout = layout
        self._children = Children()
        self._workers = WorkerGroup(layout.runtime)
        self._attempt: Attempt | None = None
        self._warnings: deque[Diagnostic] = deque(maxlen=_MAX_WARNINGS)
        listen(layout.supervisor_socket, self._on_connection)
        self._sidecar = SidecarClient(layout.sidecar_socket, self._on_desired_state)

    @abc.abstractmethod
    def _on_desired_state(self, desired: DesiredPodState) -> None: ...

    @abc.abstractmethod
    def _on_termination(self) -> None:
        """Handle the pod's SIGTERM."""

    @abc.abstractmethod
    def _on_hello(self, channel: Channel, hello: rank.Hello) -> None:
        """Call `_accept_session`, or close the channel."""

    @abc.abstractmethod
    def _on_change(self) -> None:
        """Called after any event that may have changed the pod's report."""

    def _on_connection(self, connection: socket.socket) -> None:
        self._workers.drain_sessions()  # the end of a process's last session must come before the start of its next
        Channel(connection, self._accepted_messages, self._on_message, lambda channel: self._on_change()).drain()

    def _on_message(self, channel: Channel, message: Any) -> None:
        if isinstance(message, rank.Hello):
            self._on_hello(channel, message)
        elif isinstance(message, rank.RankWarning):
            self._warn(message.reason, message.message)
        else:
            self._workers.on_message(channel, message)

    def _accept_session(self, attempt: Attempt, channel: Channel, hello: rank.Hello) -> None:
        self._workers.add_session(channel, hello)
        channel.send(attempt.save_settings)

    def _end_attempt(self, attempt: Attempt) -> None:
        attempt.end()
        self._workers.close_sessions()

    def _warn(self, reason: str, message: str) -> None:
        """Add a warning to the pod's report. The operator makes an event of it."""
        self._warnings.append(Diagnostic(reason, message[:_MAX_WARNING_CHARACTERS]))
        self._on_change()

    def _report(self) -> PodReport:
        """Return a report of the attempt and the warnings, for the subclass to add to."""
        if self._attempt is None:
            return PodReport(warnings=tuple(self._warnings))
        return PodReport(run=self._attempt.report(), warnings=(*self._warnings, *self._attempt.warnings))


class SidecarClient:
    """The connection to the sidecar. It reconnects by itself, and training goes on while it is down."""

    def __init__(self, path: Path, on_desired_state: Callable[[DesiredPodState], None]) -> None:
        self._path = path
        self._on_desired_state = on_desired_state
        self._channel: Channel | None = None
        self._report: PodReport | None = None
        self._connect()

    def send(self, report: PodReport) -> None:
        """Send `report` if it is new. One with a live heartbeat is always sent: silence would look like a freeze."""
        if report.has_live_heartbeat or report != self._report:
            self._report = report
            if self._channel:
                self._channel.send(fit_to_message(report))

    def _connect(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            connection.connect(str(self._path))
        except OSError:
            connection.close()
            self._reconnect_soon()
            return
        self._channel = Channel(
            connection, [DesiredPodState], lambda _, desired: self._on_desired_state(desired), self._reconnect_soon
        )
        if self._report:
            self._channel.send(fit_to_message(self._report))

    def _reconnect_soon(self, closed: Channel | None = None) -> None:
        self._channel = None
        asyncio.get_running_loop().call_later(_RECONNECT_SECONDS, self._connect)


def fit_to_message(report: PodReport) -> PodReport:
    """Drop the least important parts of `report` until it fits in a message.

    Each part has a limit, but their sum can be too large. The failed ranks and the job's progress are always kept.
    """
    for shrink in (_without_timings, _with_few_traces, _with_short_texts):
        if len(encode(report)) <= MAX_REPORT_BYTES:
            break
        report = shrink(report)
    return report


def _without_timings(report: PodReport) -> PodReport:
    return replace(report, run=report.run and replace(report.run, timings=None))


def _with_few_traces(report: PodReport) -> PodReport:
    return replace(report, run=report.run and replace(report.run, traces=report.run.traces[:_FEW_TRACES]))


def _with_short_texts(report: PodReport) -> PodReport:
    warnings = tuple(replace(each, message=each.message[:_SHORTENED_CHARACTERS]) for each in report.warnings)
    return replace(report, warnings=warnings, run=report.run and _with_short_log_tails(report.run))


def _with_short_log_tails(run: AttemptReport) -> AttemptReport:
    failures = tuple(replace(each, log_tail=each.log_tail[-_SHORTENED_CHARACTERS:]) for each in run.failures)
    return replace(run, failures=failures)
