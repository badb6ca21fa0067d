"""The supervisor of an injected pod, which belongs to another controller's job.

It runs the command once, without waiting for the operator, and exits with the command's code. Restarts are left to the
pod's own controller, so there is only ever one attempt, whose one worker is the command. Apart from reporting on the
ranks, it makes sure that SIGTERM reaches them before their launcher. No error of rtj's own may end the command.
"""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainer_sidecar.protocol import constants, rank
from trainer_sidecar.protocol.heartbeat import REPORT_SECONDS
from trainer_sidecar.protocol.pod import TERMINATED_EXIT_CODE, DesiredAttempt, DesiredPodState
from trainer_sidecar.supervisor import environment, processes
from trainer_sidecar.supervisor.attempt import Attempt
from trainer_sidecar.supervisor.base import BaseSupervisor
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.environment import VolumeLayout
from trainer_sidecar.supervisor.output import log

_POLL_SECONDS = 0.05
_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGWINCH", "SIGALRM", "SIGCONT", "SIGPWR")
_ONLY_ATTEMPT = DesiredPodState(run_id="", node_rank=0, nodes=1, attempt=DesiredAttempt(1, "", 0))


class InjectedSupervisor(BaseSupervisor):
    _attempt: Attempt

    def __init__(self, layout: VolumeLayout) -> None:
        super().__init__(layout)
        self._command_pid: int | None = None  # None once it has exited
        self._is_terminating = False
        self._has_logged_report_error = False
        self._signalled_pids: list[int] = []  # the ranks that got SIGTERM ahead of the command
        self._attempt = Attempt(_ONLY_ATTEMPT, self._workers, None, layout.runtime, self._on_change, has_spec=False)
        self._attempt.start()
        self._worker = self._attempt.add_worker(0, stderr=2)
        self._worker.stderr.close_inlet()  # the command writes to the container's own stderr

    async def run(self, command: Sequence[str], env: Mapping[str, str]) -> int:
        """Run `command` to its end, and return the pod's exit code."""
        for number in (signal.Signals[name] for name in _FORWARDED):
            self._loop.add_signal_handler(number, self._signal_command, number)
        env = {
            **environment.with_torchrun_shim(env, self._layout),
            constants.TELEMETRY_FILE_ENV: self._worker.env[constants.TELEMETRY_FILE_ENV],
            constants.ATTEMPT_ENV: str(self._attempt.number),
        }
        exited: asyncio.Future[int] = self._loop.create_future()
        self._command_pid = self._worker.pid = self._children.spawn(command, env, os.getcwd(), exited.set_result)
        while not exited.done():
            self._send_report()
            await asyncio.wait([exited], timeout=REPORT_SECONDS)
        self._command_pid, code = None, exited.result()
        while self._are_ranks_saving():
            await asyncio.sleep(_POLL_SECONDS)
        self._end_attempt(self._attempt)  # before the exit: only the pod's controller can say whether it is a failure
        self._workers.on_exit(self._worker, code)
        self._send_report()
        # A script that saves and exits with 0 has not finished. Without rtj, SIGTERM would have ended its shell.
        return TERMINATED_EXIT_CODE if self._signalled_pids and code == 0 else code

    def _on_desired_state(self, desired: DesiredPodState) -> None:
        scores = desired.scores and replace(desired.scores, attempt=self._attempt.number)
        self._attempt.apply(replace(desired, scores=scores))

    def _on_hello(self, channel: Channel, hello: rank.Hello) -> None:
        if self._workers.has_only_closed_sessions:  # the command has started its ranks again
            self._workers.close_sessions()
            self._attempt.reset_progress()
        self._accept_session(self._attempt, channel, hello)

    def _on_change(self) -> None:
        """Do nothing: the operator acts on nothing here, so the next regular report is soon enough."""

    def _on_termination(self) -> None:
        """Signal the ranks first, and the command once they have exited.

        torchrun would kill the data loaders' workers too, and the ranks after 30 s. A shell would forward nothing.
        """
        if self._is_terminating:
            return
        self._is_terminating = True
        try:
            has_ranks = self._workers.is_training or self._attempt.report().heartbeat
            pids = self._attempt.request_stop() if has_ranks else []
        except Exception as error:
            log(f"can't ask the ranks to stop: {error!r}")
            pids = []
        if self._command_pid not in pids:
            self._signalled_pids = pids
            self._terminate_command_after_ranks()
        self._send_report()

    def _terminate_command_after_ranks(self) -> None:
        if self._are_ranks_saving():
            self._loop.call_later(_POLL_SECONDS, self._terminate_command_after_ranks)
        else:
            self._signal_command(signal.SIGTERM)

    def _are_ranks_saving(self) -> bool:
        return bool(self._signalled_pids) and any(each.pid in self._signalled_pids for each in processes.scan())

    def _signal_command(self, number: int) -> None:
        if self._command_pid:
            processes.send_signal(self._command_pid, number)

    def _send_report(self) -> None:
        try:
            self._attempt.reset_if_ranks_restarted()
            self._sidecar.send(replace(self._report(), leaving=self._is_terminating))
        except Exception as error:
            if not self._has_logged_report_error:
                log(f"can't report: {error!r}")
            self._has_logged_report_error = True
