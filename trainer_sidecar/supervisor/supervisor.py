"""The supervisor of a job's pod. It brings the pod's processes into line with the desired state, and reports on them.

It is level-triggered, as the operator is. An event (a desired state, an exit, a signal or a timer) only records what
happened and schedules `_reconcile`, which looks at the whole state and does what is due. Start reading there.
"""

from __future__ import annotations

import asyncio
import contextlib
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainer_sidecar.protocol import constants, rank
from trainer_sidecar.protocol.heartbeat import REPORT_SECONDS
from trainer_sidecar.protocol.pod import (
    TERMINATED_EXIT_CODE,
    DesiredAttempt,
    DesiredPodState,
    HealthVerdict,
    PodReport,
    RelaunchRequest,
    StepMark,
)
from trainer_sidecar.supervisor import messages, processes
from trainer_sidecar.supervisor.attempt import Attempt
from trainer_sidecar.supervisor.base import BaseSupervisor
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.environment import VolumeLayout
from trainer_sidecar.supervisor.launchers.launcher import choose_launcher
from trainer_sidecar.supervisor.output import Tee, log
from trainer_sidecar.supervisor.preflight.gate import PreflightChecks, PreflightGate
from trainer_sidecar.supervisor.preflight.verdicts import ends_by_fault
from trainer_sidecar.supervisor.processes import PodExit
from trainer_sidecar.supervisor.snapshots import SnapshotManager
from trainer_sidecar.supervisor.spawner import SupervisorContext
from trainer_sidecar.supervisor.store import NextStorePort

_OPERATOR_ANSWER_SECONDS = 0.5  # after SIGTERM, how long the operator has to ask that training go on
_KILL_SECONDS = 60.0  # a process that survives SIGKILL for this long is stuck in a driver, so the pod is given up
_TERMINATION_LOG = "/dev/termination-log"


class Supervisor(BaseSupervisor):
    _accepted_messages = (*rank.FROM_RANK, messages.Handoff, messages.NeedsColdStart, messages.Exiting, RelaunchRequest)

    def __init__(self, command: Sequence[str], env: Mapping[str, str], layout: VolumeLayout) -> None:
        super().__init__(layout)
        self._exit_code: asyncio.Future[int] = self._loop.create_future()
        self._next_reconcile: asyncio.TimerHandle | None = None
        self._desired: DesiredPodState | None = None
        self._terminated_at: float | None = None
        self._is_attempt_cleaned_up = False
        self._attempt_ended_by_fault = False
        self._last_mark_of_earlier_attempts: StepMark | None = None
        self._snapshots = SnapshotManager(self._warn, constants.SNAPSHOTS_MOUNT)
        self._next_store_port = NextStorePort()
        warm_start = env.get(constants.WARM_START_ENV) != "false"
        context = SupervisorContext(layout, self._children, warm_start, self._on_change, self._warn)
        self._choose_launcher = partial(choose_launcher, context, command, env)
        self._launcher, self._is_per_pod = self._choose_launcher(), False
        self._preflight = PreflightGate(PreflightChecks(self._children, env, layout), self._on_change)

    async def run(self) -> int:
        """Supervise the pod until it is to exit, and return its exit code."""
        self._schedule_reconcile()
        try:
            return await self._exit_code
        finally:
            self._loop.remove_signal_handler(signal.SIGCHLD)  # or a killed fork server would be replaced
            for process in processes.own_descendants():
                processes.send_signal(process.pid, signal.SIGKILL)
            self._snapshots.close()
            Tee.flush_all()

    def _reconcile(self) -> None:
        desired = self._desired

        # Turn snapshots off if they have cost the ranks their shared memory. This must come before new ranks start.
        self._snapshots.observe_attempt(self._attempt.report() if self._attempt else None, desired)

        # End an attempt that is no longer desired. Nothing new starts until its processes are gone.
        if desired and self._clean_up_outdated_attempt(desired):
            # Get ready for an attempt: run the command up to its torchrun, start the fork server, check the GPUs.
            self._update_launcher(desired)
            self._update_preflight(desired)

            # Start or stop the ranks of the desired attempt.
            if desired.attempt:
                attempt = self._get_or_create_attempt(desired, desired.attempt)
                self._start_or_stop_workers(attempt, desired, desired.attempt)
            else:
                self._discard_used_store_port(desired)

        # Write the snapshots to the checkpoint volume if the pod is about to go.
        pod_exit = self._due_exit()
        is_flushed = self._flush_snapshots_if_due(is_exiting=pod_exit is not None)

        # Report, and only then exit, so that the operator learns how the attempt ended.
        self._sidecar.send(self._report())
        if pod_exit and is_flushed:
            self._exit(pod_exit)

    # The steps of `_reconcile`, in its order.

    def _clean_up_outdated_attempt(self, desired: DesiredPodState) -> bool:
        """End the attempt and kill its workers, unless `desired` names it. Return False while any of them is left."""
        attempt = self._attempt
        if attempt is None or self._is_attempt_cleaned_up:
            return True
        has_finished = desired.stages_done >= attempt.stage
        if not attempt.has_ended:
            if desired.attempt and desired.attempt.number == attempt.number:
                return True
            self._attempt_ended_by_fault = not has_finished and ends_by_fault(attempt.report(), desired.stop_signal)
            self._end_attempt(attempt)

        # What finished training has left running is spared, as the rest of the command may need it.
        needs_killing = attempt.has_started and (attempt.alive or not has_finished)
        spawner = self._launcher.spawner
        if needs_killing and not self._workers.kill(spawner.fork_server_pid if spawner else None):
            waited = time.monotonic() - (attempt.ended_at or 0)
            if waited > _KILL_SECONDS:
                self._exit(PodExit(1, f"a process of attempt {attempt.number} can't be killed"))
            self._schedule_reconcile(max(0.005, waited / 10))
            return False

        self._is_attempt_cleaned_up = True
        if self._attempt_ended_by_fault:  # not earlier: the old ranks held the GPUs, and `kill` would kill a check
            self._preflight.request_recheck()
        return True

    def _update_launcher(self, desired: DesiredPodState) -> None:
        if desired.per_pod and not self._is_per_pod:
            if self._launcher.spawner:
                self._launcher.spawner.close()
            self._launcher, self._is_per_pod = self._choose_launcher(per_pod=True), True
        self._launcher.apply(desired)

    def _update_preflight(self, desired: DesiredPodState) -> None:
        if not desired.leave and not self._is_terminating:
            self._preflight.apply(desired.preflight, alone=self._launcher.ready_stage is not None)

    def _get_or_create_attempt(self, desired: DesiredPodState, wanted: DesiredAttempt) -> Attempt:
        if self._attempt:
            if self._attempt.number >= wanted.number:
                return self._attempt
            if last_mark := self._attempt.report().last_mark:
                self._last_mark_of_earlier_attempts = last_mark
        self._snapshots.begin_attempt()
        listener = self._next_store_port.take(wanted.master_port) if desired.node_rank == 0 else None
        self._attempt = Attempt(desired, self._workers, listener, self._layout.runtime, self._on_change)
        self._is_attempt_cleaned_up = False
        return self._attempt

    def _start_or_stop_workers(self, attempt: Attempt, desired: DesiredPodState, wanted: DesiredAttempt) -> None:
        if attempt.has_ended:
            return
        attempt.apply(desired)
        hold_seconds = self._seconds_left_to_train(desired)
        if hold_seconds:
            self._schedule_reconcile(hold_seconds)
        may_start = self._preflight.is_open and not (self._is_terminating or wanted.waits_for_old_ranks)
        if wanted.stop or (self._is_terminating and not hold_seconds):
            attempt.request_stop()
        elif self._preflight.health.verdict is HealthVerdict.MISCONFIGURED:
            attempt.fail_job("InvalidPreflightCommand", self._preflight.health.message)
        elif may_start and not attempt.has_started:
            self._launcher.start(attempt)

    def _seconds_left_to_train(self, desired: DesiredPodState) -> float:
        """Return how much longer training may go on after the pod's SIGTERM, or 0 if there has been none."""
        if self._terminated_at is None:
            return 0.0
        return max(0.0, self._terminated_at + max(desired.hold_seconds, _OPERATOR_ANSWER_SECONDS) - time.monotonic())

    def _discard_used_store_port(self, desired: DesiredPodState) -> None:
        """Offer a new port if the old one went to an attempt that ended before this pod heard of it."""
        if listener := self._next_store_port.take(desired.last_store_port):
            listener.close()

    def _due_exit(self) -> PodExit | None:
        """Return how the pod is to exit, or None while it has work to do."""
        if self._launcher.failure:
            return self._launcher.failure
        if (self._attempt and self._attempt.alive) or (self._is_terminating and self._launcher.delays_exit):
            return None
        if not (self._is_terminating or (self._desired and self._desired.leave)):
            return None
        if self._launcher.done:
            return PodExit(0)
        failure_code = self._attempt.first_failure_code if self._attempt and not self._is_terminating else None
        return PodExit(failure_code or TERMINATED_EXIT_CODE)

    def _flush_snapshots_if_due(self, is_exiting: bool) -> bool:
        """Return False while the snapshots are still being written."""
        desired, attempt = self._desired, self._attempt
        if desired is None or not (is_exiting or desired.write_snapshot):
            return True
        if self._launcher.failure:
            if desired.nodes > 1:  # a peer has replicas of the shards, and the job's restart waits for this exit
                return True
            if attempt and attempt.alive and not attempt.is_abandoned:  # live ranks would change the shards
                attempt.is_abandoned = True
                self._end_attempt(attempt)
                self._workers.kill(fork_server_pid=None)
        return self._snapshots.flush(desired.run_id, self._on_change)

    def _report(self) -> PodReport:
        return replace(
            super()._report(),
            ready_stage=self._launcher.ready_stage,
            store_port=self._next_store_port.number,
            reaches_torchrun=self._launcher.reaches_torchrun,
            done=self._launcher.done,
            leaving=self._is_terminating,
            earlier=self._last_mark_of_earlier_attempts,
            health=self._preflight.health,
            shell_port=self._launcher.shell_port,
            call=self._launcher.call,
            may_write=self._attempt is not None and self._attempt.may_write and not self._is_attempt_cleaned_up,
            snapshot=self._snapshots.held,
            written_step=self._snapshots.written_step,
        )

    def _exit(self, pod_exit: PodExit) -> None:
        if pod_exit.message:
            log(f"giving up this pod, with exit code {pod_exit.code}")
            with contextlib.suppress(OSError), open(_TERMINATION_LOG, "r+") as file:
                file.write(pod_exit.message[-2000:])
        if not self._exit_code.done():
            self._exit_code.set_result(pod_exit.code)

    # Events.

    @property
    def _is_terminating(self) -> bool:
        return self._terminated_at is not None

    def _on_desired_state(self, desired: DesiredPodState) -> None:
        self._desired = self._snapshots.apply_desired_state(desired)
        self._loop.add_signal_handler(signal.Signals[desired.stop_signal], self._on_termination)
        self._on_change()

    def _on_termination(self) -> None:
        if self._terminated_at is None:
            log("the pod was told to end")
            self._terminated_at = time.monotonic()
            self._on_change()

    def _on_hello(self, channel: Channel, hello: rank.Hello) -> None:
        if self._attempt and self._attempt.number == hello.attempt and not self._attempt.has_ended:
            self._accept_session(self._attempt, channel, hello)
        else:
            channel.close()

    def _on_message(self, channel: Channel, message: Any) -> None:
        if isinstance(message, messages.Handoff):
            self._launcher.on_handoff(channel, message)
            self._on_change()
        elif isinstance(message, messages.NeedsColdStart):
            if self._launcher.spawner:
                self._launcher.spawner.switch_to_cold_starts(message.reason)
        elif isinstance(message, messages.Exiting):
            self._children.limit_teardown(message.pid, message.code)
        elif isinstance(message, RelaunchRequest):
            if not (self._attempt and self._attempt.request_relaunch(message)):
                channel.send(messages.Release())
        else:
            if isinstance(message, rank.Resumed) and message.folder:
                self._snapshots.add_checkpoint_folder(message.folder)
            super()._on_message(channel, message)

    def _warn(self, reason: str, message: str) -> None:
        log(message)
        super()._warn(reason, message)

    def _on_change(self) -> None:
        self._schedule_reconcile()

    def _schedule_reconcile(self, seconds: float = 0.0) -> None:
        """Have `_reconcile` run in `seconds` at the latest."""
        due = self._loop.time() + seconds
        if self._next_reconcile is None or due < self._next_reconcile.when():
            if self._next_reconcile:
                self._next_reconcile.cancel()
            self._next_reconcile = self._loop.call_at(due, self._on_timer)

    def _on_timer(self) -> None:
        self._next_reconcile = None
        if self._exit_code.done():
            return
        try:
            self._reconcile()
        except Exception as error:  # exit, since a supervisor that can't reconcile would leave the job hanging
            self._exit_code.set_exception(error)
        seconds_to_sample = self._attempt.seconds_to_next_sample if self._attempt else REPORT_SECONDS
        self._schedule_reconcile(min(REPORT_SECONDS, seconds_to_sample))
